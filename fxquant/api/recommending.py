"""recommend: what to ship for a runtime."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import shlex
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch

from fxquant.api.data import batches_for, written_batches
from fxquant.api.evaluating import evaluate
from fxquant.api.named_models import NamedModel, open_float, usual_dtype
from fxquant.api.planning import plans
from fxquant.api.searching import parse_size
from fxquant.api.workflow import quantize
from fxquant.config.runtimes import Hardware, ModelKind, Runtime, runtime_and_hardware
from fxquant.config.targets import all_targets, get_target
from fxquant.data import own_text
from fxquant.data.amounts import Amount
from fxquant.data.batches import Batch
from fxquant.data.dataloader import Data
from fxquant.data.traits import Traits
from fxquant.errors import ConfigError, FxQuantWarning, InputError
from fxquant.inspection import commands, duration
from fxquant.inspection.commands import Request
from fxquant.inspection.forecast import Forecast
from fxquant.inspection.recommendation import Choice, Recommendation
from fxquant.models import hub, pretrained, side_files
from fxquant.numerics import verdicts
from fxquant.runs.devices import Device
from fxquant.workflow import sources

_MOST_CONTEXT = 1 << 24
# Beside the weights and the cache, a runtime needs room for activations and for itself.
_USABLE_MEMORY = 0.9


def recommend(
    model: str | os.PathLike[str],
    runtime: str,
    *,
    hardware: str | None = None,
    memory: int | str | None = None,
    context: int = 4096,
    measure: bool | int = False,
    data: Data | None = None,
    held_out: Data | None = None,
    samples: int | None = None,
    seq_len: int | None = None,
    device: Device = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> Recommendation:
    """Lists the schemes that a runtime accelerates for this model, with their sizes and commands.

    It reads no weights unless it is asked to measure.

    Args:
        model: A transformers model's hub name or folder.
        runtime: "vllm", "llama.cpp", "transformers", "onnxruntime", "mlx", or "cpu" for fxquant's own kernels.
        hardware: Such as "cpu", "apple", "a100", "h100" or "mi300". By default, the runtime's usual one.
        memory: The bytes that the model may take there, or text such as "8GB". The finest scheme that fits is first.
        context: The tokens for which the cache is sized.
        measure: How many of the leading schemes to quantize and score; True is three.
        data: What to calibrate those on. A language model can write its own.
        held_out: What to score them on. A language model can write that too.
        samples: As in `quantize`.
        seq_len: As in `quantize`.
        device: As in `quantize`.
        revision: A branch, tag or commit on the hub.
        trust_remote_code: Lets the model's own Python code run.

    Returns:
        The choices, the recommended one first.

    Raises:
        ConfigError: The runtime or hardware is unknown, or the runtime cannot run this model.
        InputError: `model` is no name or folder, or `measure` lacks data.
        LoadError: The model's config cannot be read.
    """
    consumer, machine = runtime_and_hardware(runtime, hardware)
    room = None if memory is None else parse_size(memory)
    if not (isinstance(context, int) and 0 < context <= _MOST_CONTEXT) or (room is not None and room <= 0):
        raise ConfigError(f"memory must be above 0, and context from 1 to {_MOST_CONTEXT:,} tokens.")
    if not sources.is_named(model):
        raise InputError(
            "fq.recommend prints commands, so it takes a transformers model's hub name or folder."
        )
    name = os.fspath(hub.at(model, revision))
    adviser = _Recommender(name, consumer, machine, context, trust_remote_code)
    if measure and not adviser.generates and (data is None or held_out is None):
        raise InputError(
            "Only a language model writes its own data. To measure this one, give data and held-out data."
        )
    found = adviser.recommendation(room)
    if not measure:
        return found
    named = open_float(name, adviser.dtype, trust_remote_code)
    count = 3 if measure is True else measure
    with _quietly():
        tried = list(
            _measured(found.choices[:count], named, data, held_out, Amount(samples, seq_len), device)
        )
    choices = sorted([*tried, *found.choices[count:]], key=lambda x: (x.fits is False, x.verdict == "severe"))
    return dataclasses.replace(found, choices=tuple(choices))


class _Recommender:
    def __init__(
        self, name: str, runtime: Runtime, hardware: Hardware, context: int, trust_remote_code: bool
    ) -> None:
        self.name, self.runtime, self.hardware, self.context = name, runtime, hardware, context
        self.trust_remote_code, self.dtype = trust_remote_code, usual_dtype(name, trust_remote_code)
        self.flags = ["--trust-remote-code"] if trust_remote_code else []
        if runtime.computes_in_16_bits or (hardware.kind != "cpu" and not runtime.only_generates):
            own = pretrained.skeleton(
                sources.base_of(name), "auto", trust_remote_code=trust_remote_code
            ).dtype
            self.dtype = "float16" if own is torch.float16 else "bfloat16"
            self.flags += ["--dtype", self.dtype]
        self.outline = pretrained.skeleton(
            sources.base_of(name), self.dtype, trust_remote_code=trust_remote_code
        )
        self.generates = Traits(self.outline).is_causal_lm
        if runtime.only_generates and not self.generates:
            raise ConfigError(
                f"For {runtime.name} there is advice only on causal language models, and {name} is none. "
                "Ask for onnxruntime, transformers or cpu."
            )

    def recommendation(self, memory: int | None) -> Recommendation:
        kind: ModelKind = "decoder" if self.generates else "other"
        if (
            sum(x.numel() for x in self.outline.parameters() if x.dim() == 4)
            > self.outline.num_parameters() / 2
        ):
            kind = "convolutional"
        requests = [
            Request(scheme, target.name if target.is_format else None)
            for target in all_targets()
            for scheme in target.accelerated(self.runtime.name, self.hardware, kind)
        ]
        if not requests:
            raise ConfigError(
                f"No scheme makes {self.name} faster with {self.runtime.name} on {self.hardware.name}. "
                "For a GPU, export w8a8 with the target 'tensorrt'."
            )
        forecasts = plans(self.outline, [request.config() for request in requests])
        pairs = list(zip(requests, forecasts, strict=True))
        left_out = tuple(dict.fromkeys(f"{r.scheme}: {own.refusals[0]}" for r, own in pairs if own.refusals))
        beside = self._side_bytes()
        choices = [self._choice(request, own, beside, memory) for request, own in pairs if not own.refusals]
        if not choices:
            raise ConfigError(f"{self.runtime.name} cannot run {self.name}. {left_out[0].partition(': ')[2]}")
        if memory is not None:
            choices.sort(key=lambda x: (not x.fits, -x.nbytes if x.fits else x.nbytes))
        facts = self.runtime.name, self.hardware.name, self.context, forecasts[0].float_bytes
        return Recommendation(*facts, tuple(choices), left_out, memory)

    def _choice(self, request: Request, forecast: Forecast, beside: int, memory: int | None) -> Choice:
        config, target = request.config(), get_target(request.target)
        inputs = config.global_quant_config.input_tensors
        needs_data = not self.generates and inputs is not None and not inputs.is_dynamic
        command = request.command(self.name, *self.flags, *(["--calib", commands.DATA] if needs_data else []))
        in_16_bits = self.runtime.only_generates or self.dtype != "float32"
        cache_bytes = forecast.cache_values(self.context) * (2 if in_16_bits else 4)
        nbytes = forecast.file_bytes + (0 if target.is_format and target.side_files == "none" else beside)
        speeds_up = "prompts and decoding" if inputs else "decoding"
        notes = forecast.warnings
        if self.generates and not forecast.caches:
            notes = (*notes, "The size of its cache is not known, and is not counted.")
        tokens = duration.TOKENS if forecast.recipe else 0
        return Choice(
            request.scheme,
            forecast.format,
            config,
            command,
            self.runtime.usage.format(shlex.split(command)[-1]),
            speeds_up if self.generates else ("products" if inputs else "small batches"),
            nbytes,
            cache_bytes,
            duration.seconds_to_quantize(forecast.layers, tokens, writes_text=self.generates),
            None if memory is None else nbytes + cache_bytes <= _USABLE_MEMORY * memory,
            notes,
        )

    def _side_bytes(self) -> int:
        """Of the tokenizer and the like, which lie beside the weights."""
        place = str(sources.base_of(self.name))
        folder = Path(place) if Path(place).is_dir() else hub.fetch_side_files(place)
        return sum(map(len, side_files.read(folder).values()))


def _measured(
    choices: tuple[Choice, ...],
    named: NamedModel,
    data: Data | None,
    held_out: Data | None,
    amount: Amount,
    device: Device,
) -> Iterator[Choice]:
    """All get the same data, which is read or written once."""
    model, preprocessor = named.model, named.preprocessor

    def batches_of(source: Data | None, amount: Amount, seed: int) -> list[Batch]:
        if source is None or own_text.is_asked_for(source):
            return list(written_batches(model, preprocessor, amount, seed))
        return list(batches_for(source, preprocessor, amount, model))

    batches = batches_of(data, amount, 0)
    others = batches_of(held_out, Amount(None, amount.length, held_out=True), own_text.HELD_OUT_SEED)
    for choice in choices:
        scores = evaluate(quantize(model, choice.config, batches, device=device), others, model)
        error = verdicts.error_at(scores.sqnr_db)
        yield dataclasses.replace(
            choice, kl_divergence=scores.kl_divergence, output_error=error, verdict=scores.verdict
        )


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The choices have the warnings that matter."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FxQuantWarning)
        yield
