"""What to change when a loss matters, ranked by what each change buys for its bytes and minutes."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from fxquant.config.fields import JsonObject
from fxquant.config.model import Config
from fxquant.config.presets import preset
from fxquant.errors import ConfigError
from fxquant.inspection import commands, duration, text
from fxquant.inspection.commands import Request
from fxquant.inspection.measuring import Comparison
from fxquant.inspection.suggestion import Suggestion
from fxquant.inspection.summary import LayerSummary, Summary
from fxquant.ir.metadata import DataSource

_MOST_PIECES = 4
# Quantizing once more weighs as much as this share of the model's bytes.
_COST_OF_A_RUN = 0.1
# The share of the divergence that each change should remove. These are rules of thumb; those for the recipe, real
# text, half a bit and the 4-bit schemes follow the language models of docs/benchmarks.md.
_RECIPE_FOR_ROUNDING, _RECIPE_FOR_A_SOLVER, _REAL_FOR_OWN_TEXT, _DATA_FOR_NONE = 0.65, 0.4, 0.25, 0.5
_HALVED_GROUPS, _HALF_A_BIT, _DEFAULT_FOR_FAST, _MAX_FOR_DEFAULT = 0.15, 0.55, 0.25, 0.2
_LEAST_GROUP = 32
# Each scheme's next finer one. Where no gain is given, each further bit leaves a quarter of the divergence.
_FINER: dict[str, tuple[str, float | None]] = {
    "w2a16": ("w3a16", None),
    "w3a16": ("w4a16", None),
    "w4a16": ("w8a16", None),
    "w4a4": ("w4a8", 0.7),
    "w4a8": ("w8a8-dynamic", 0.85),
    "w8a8": ("w8a8-dynamic", 0.5),
    "w8a8-dynamic": ("w8a16", 0.5),
    "fp8": ("fp8-dynamic", 0.2),
    "fp8-dynamic": ("w8a16", 0.8),
    "mxfp4": ("nvfp4", 0.35),
    "nvfp4": ("fp8-dynamic", 0.9),
    "mxfp6": ("mxint8", None),
    "gguf-q2_k": ("gguf-q3_k_m", None),
    **dict.fromkeys(("gguf-q3_k", "gguf-q3_k_m"), ("gguf-q4_k_m", None)),
    **dict.fromkeys(("gguf-q4_0", "gguf-q4_1", "gguf-q4_k", "gguf-q4_k_m"), ("gguf-q5_k_m", None)),
    **dict.fromkeys(("gguf-iq4_nl", "gguf-iq4_xs", "gguf-mxfp4"), ("gguf-q5_k_m", None)),
    **dict.fromkeys(("gguf-q5_k", "gguf-q5_k_m"), ("gguf-q6_k", None)),
    "gguf-q6_k": ("gguf-q8_0", None),
}


@dataclass(frozen=True)
class Advice:
    """One change that would lower the loss. Its figures are estimates."""

    reason: str
    command: str  # a command line; or Python that changes `config`, if the config has rules of its own
    gain: float  # the share of the divergence that it should remove
    added_bytes: int
    seconds: float  # to quantize again, on this machine's CPU
    config: Config | None = None  # None where the command searches for one

    @property
    def summary(self) -> str:
        size = f"{text.size(self.added_bytes)} more" if self.added_bytes > 0 else "no more bytes"
        return f"{self.reason} About {self.gain:.0%} less loss, for {size} and {duration.in_words(self.seconds)}."

    def to_dict(self) -> JsonObject:
        fields = {name: value for name, value in vars(self).items() if name != "config"}
        return fields | {"summary": self.summary}

    def __str__(self) -> str:
        return "\n".join([self.summary, *(f"  {text.printable(line)}" for line in self.command.split("\n"))])


class Situation(NamedTuple):
    """A quantized model, and how it was made."""

    summary: Summary
    comparison: Comparison
    config: Config | None
    data_source: DataSource | None
    suggestion: Suggestion | None
    model: str  # the float model, as a command names it
    flags: tuple[str, ...]
    writes_text: bool
    is_file: bool


def advice_for(situation: Situation) -> tuple[Advice, ...]:
    """First the changes that would reach a better verdict."""
    verdict_after = situation.comparison.verdict_after
    if verdict_after(0.0) == "negligible":
        return ()
    run = duration.seconds_to_quantize(situation.summary.layers, writes_text=situation.data_source == "self")

    def rank(advice: Advice) -> tuple[bool, float]:
        cost = max(advice.added_bytes, 0) / situation.summary.nbytes + _COST_OF_A_RUN * advice.seconds / run
        is_stuck = verdict_after(advice.gain) == verdict_after(0.0) == "severe"
        return is_stuck, -advice.gain / cost

    return tuple(sorted(_Adviser(situation, run).pieces(), key=rank)[:_MOST_PIECES])


class _Adviser:
    def __init__(self, situation: Situation, run_seconds: float) -> None:
        self.situation, self.run_seconds = situation, run_seconds
        self.request = commands.request_for(situation.config) if situation.config else None
        quantized = [layer for layer in situation.summary.layers if layer.weight not in ("float", "-")]
        formats = {layer.weight for layer in quantized}
        usual = max(sorted(formats), key=lambda own: sum(x.weight == own for x in quantized), default="")
        # Those that the scheme's own rule decides, without the embedding and the head.
        self.body: list[LayerSummary] = [layer for layer in quantized if layer.weight == usual]
        self.parameters = sum(layer.parameters for layer in self.body)

    def pieces(self) -> Iterator[Advice]:
        yield from self._float_layers()
        if self.request is not None:
            changes = (self._recipe, self._effort, self._data, self._groups, self._scheme, self._mix)
            yield from filter(None, (change(self.request) for change in changes))

    def _advice(
        self, reason: str, request: Request, gain: float, added: float = 0, suffix: str = "", *others: str
    ) -> Advice | None:
        try:
            config = request.config()
        except ConfigError:  # its target has no such scheme
            return None
        if self.situation.data_source == "given" and "--calib" not in others:
            others = (*others, "--calib", commands.DATA)
        seconds = duration.seconds_to_quantize(
            self.situation.summary.layers,
            0 if request.algorithms == () else duration.TOKENS,
            writes_text=self.situation.data_source == "self" and request.algorithms != (),
            effort=request.effort,
        )
        command = request.command(self.situation.model, *self.situation.flags, *others, suffix=suffix)
        return Advice(reason, command, gain, round(added), seconds, config)

    def _float_layers(self) -> Iterator[Advice]:
        suggestion, config, request = self.situation.suggestion, self.situation.config, self.request
        if suggestion is None:
            return
        gain, added = suggestion.share, suggestion.added_bytes
        if request is None:
            changed = config and suggestion.apply(config)
            yield Advice(suggestion.change, suggestion.code, gain, added, self.run_seconds, changed)
            return
        cache = None if suggestion.drops_kv_cache else request.kv_cache
        request = dataclasses.replace(
            request, exclude=(*request.exclude, *suggestion.exclude), kv_cache=cache
        )
        yield from filter(None, [self._advice(suggestion.change, request, gain, added, "-spared")])

    def _recipe(self, request: Request) -> Advice | None:
        if request.algorithms is None:
            return None
        gain = _RECIPE_FOR_A_SOLVER if request.algorithms else _RECIPE_FOR_ROUNDING
        reason = f"Use the default recipe in place of {', '.join(request.algorithms) or 'plain rounding'}."
        data = () if self.situation.writes_text else ("--calib", commands.DATA)
        return self._advice(reason, dataclasses.replace(request, algorithms=None), gain, 0, "-recipe", *data)

    def _effort(self, request: Request) -> Advice | None:
        has_data = self.situation.data_source in ("given", "self")
        if request.algorithms is not None or request.effort == "max" or request.eager or not has_data:
            return None
        effort, gain = (
            ("default", _DEFAULT_FOR_FAST) if request.effort == "fast" else ("max", _MAX_FOR_DEFAULT)
        )
        changed = dataclasses.replace(request, effort=effort)
        return self._advice(f"Use the effort {effort}.", changed, gain, 0, f"-{effort}")

    def _data(self, request: Request) -> Advice | None:
        source = self.situation.data_source
        if request.algorithms == () or source not in ("self", "none"):
            return None
        gain = _REAL_FOR_OWN_TEXT if source == "self" else _DATA_FOR_NONE
        reason = "Calibrate on data like that which the model will see."
        return self._advice(reason, request, gain, 0, "-calibrated", "--calib", commands.DATA)

    def _groups(self, request: Request) -> Advice | None:
        weight = preset(request.scheme).global_quant_config.weight
        found = re.search(r"group of (\d+)", self.body[0].weight) if self.body else None
        if not (weight and weight.group_size == "auto" and found and int(found[1]) >= 2 * _LEAST_GROUP):
            return None
        size = int(found[1]) // 2
        scales = sum(layer.nbytes for layer in self.body) - self.parameters * _bits(request.scheme) / 8
        changed = dataclasses.replace(request, group_size=size)
        return self._advice(f"Use groups of {size}.", changed, _HALVED_GROUPS, scales, f"-g{size}")

    def _scheme(self, request: Request) -> Advice | None:
        if request.scheme not in _FINER:
            return None
        scheme, gain = _FINER[request.scheme]
        more_bits = _bits(scheme) - _bits(request.scheme)
        weight = preset(scheme).global_quant_config.weight
        size = request.group_size if weight and weight.group_size == "auto" else None
        changed = dataclasses.replace(request, scheme=scheme, group_size=size)
        gain = gain or min(1 - 4.0**-more_bits, 0.95)
        return self._advice(f"Use the finer scheme {scheme}.", changed, gain, self.parameters * more_bits / 8)

    def _mix(self, request: Request) -> Advice | None:
        """Only where each layer may have any width, and the search can run."""
        has_data = self.situation.data_source in ("given", "self") and not self.situation.is_file
        if not re.fullmatch(r"w[234]a16", request.scheme) or request.target or request.eager or not has_data:
            return None
        bits = str(_bits(request.scheme) + 0.5)
        reason = f"Give more bits to the layers that need them, {bits} on average."
        advice = self._advice(reason, request, _HALF_A_BIT, self.parameters / 16, "-mixed", "--bits", bits)
        return advice and dataclasses.replace(advice, seconds=2 * advice.seconds, config=None)


def _bits(scheme: str) -> int:
    weight = preset(scheme).global_quant_config.weight
    assert weight is not None
    return weight.element.format.bits
