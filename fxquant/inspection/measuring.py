"""Each layer's errors, and its effect on the model's output.

One run of each model and one backward pass give every layer's errors and an estimate of its effect. The layers
that come out on top are then run for real, each quantized alone in the float model.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Generic

import torch
from torch import Tensor

from fxquant.calibration.acceptance import samples_in
from fxquant.calibration.divergence import Divergence, energy
from fxquant.calibration.gradients import Tape, effect_of, recording
from fxquant.compat.torch_api import tensors_in
from fxquant.config.fields import JsonObject
from fxquant.errors import FxQuantError, first_line
from fxquant.inspection import spread
from fxquant.inspection.pairs import Batch, Pair, Part, PartCall
from fxquant.inspection.summary import LayerSummary
from fxquant.numerics.verdicts import Verdict, verdict_of
from fxquant.runs.progress import progress

BROKEN = 1e30  # stands for an error that is NaN or infinite, as it sorts and is valid JSON
_LEAST_PROBES, _LEAST_MEASURED = 8, 3
# Multiplications to spend on measuring effects, and what the Python around one layer's call is worth in them.
_WORK, _CALL_WORK = 3e11, 3e7


@dataclass(frozen=True)
class Comparison:
    """The two models' outputs over all the data."""

    metric: str  # what `divergence` and the layers' effects are
    divergence: float
    kl: float | None  # in nats for each prediction; None where the outputs are no scores
    top1_agreement: float | None
    output_error: float  # relative L2
    batches: int
    notes: tuple[str, ...] = ()
    may_be_values: bool = False  # only their shape says that the outputs are scores

    def verdict_after(self, gain: float) -> Verdict:
        """Once that share of the divergence is removed. Where the outputs' kind is a guess, the worse one."""
        error = self.output_error * (1 - gain) ** 0.5
        return (
            verdict_of(None if self.kl is None else self.kl * (1 - gain), error, self.may_be_values)
            or "severe"
        )


@dataclass
class _Tally:
    # The energy of the error, and of the output.
    alone: list[float] = field(default_factory=lambda: [0.0, 0.0])
    accumulated: list[float] = field(default_factory=lambda: [0.0, 0.0])
    estimate: float = 0.0
    calls: int = 0
    measured: float | None = None
    inputs: spread.GridHistogram | None = None
    weights: spread.GridHistogram | None = None
    peaks: Tensor | None = None


class Measurement(Generic[Batch]):
    def __init__(
        self, pair: Pair[Batch], batches: Sequence[Batch], hf_class: str | None, outputs: str | None
    ) -> None:
        self.pair, self.batches, self.is_guess = pair, batches, not (hf_class or outputs)
        with torch.no_grad():
            self.divergence = Divergence.choose(
                pair.run_float(batches[0], lambda call: call.y), hf_class, outputs
            )
        self.tallies = {part: _Tally() for part in pair.parts}
        self.probes, self.generator = -(-_LEAST_PROBES // len(batches)), torch.Generator().manual_seed(0)
        self.total = self.mass = self.agreements = self.work = 0.0
        self.output_energies = [0.0, 0.0]
        self.gradient_failure: str | None = None

    def run(self, measured: int | None) -> Comparison:
        """`measured` is how many layers' effects to run for real; by default as many as are cheap."""
        for batch in progress(self.batches, "Comparing"):
            with recording() as tape:
                self._compare(batch, tape)
        self._measure_effects(measured)
        is_scores, mass = self.divergence.is_scores, max(self.mass, 1e-30)
        divergence = _finite(self.total / mass)
        notes = list(self.pair.notes)
        if self.gradient_failure:
            notes.append(
                f"The model's gradients fail ({self.gradient_failure}), so every layer was run alone."
            )
        return Comparison(
            self.divergence.name,
            divergence,
            divergence if is_scores else None,
            self.agreements / mass if is_scores else None,
            _relative(self.output_energies) or 0.0,
            len(self.batches),
            tuple(notes),
            is_scores and self.is_guess,
        )

    def _compare(self, batch: Batch, tape: Tape) -> None:
        drifted: dict[Part, collections.deque[Tensor]] = collections.defaultdict(collections.deque)
        with torch.no_grad():
            got = self.divergence.compared(
                self.pair.run_quantized(batch, lambda part, y: drifted[part].append(y))
            )

        def listen(tally: _Tally, change: Tensor, gradient: Tensor) -> None:
            tally.estimate += effect_of(
                change, gradient, samples_in(tensors_in(batch)), is_causal=self.pair.is_causal
            )

        def visit(call: PartCall) -> Tensor:
            with torch.no_grad():
                change = self._tally(call, drifted[call.part].popleft() if drifted[call.part] else None)
            if change is None or self.gradient_failure:
                return call.y
            return tape.watch(call.y, functools.partial(listen, self.tallies[call.part], change))

        wanted = self.divergence.compared(self.pair.run_float(batch, visit))
        with torch.no_grad():
            self._score(got, wanted)
        try:
            for left in reversed(range(self.probes)):
                tape.pull(wanted, self.divergence.probe(wanted, self.generator), again=left > 0)
        except RuntimeError as error:
            if isinstance(error, FxQuantError):
                raise
            self.gradient_failure = first_line(error)

    def _score(self, got: list[Tensor], wanted: list[Tensor]) -> None:
        got = [x.to(wanted[0].device) for x in got]
        self.mass += self.divergence.mass(wanted)
        self.total += self.divergence.between(got, wanted)
        for ours, theirs in zip(got, wanted, strict=True):
            is_real = theirs > torch.finfo(theirs.dtype).min / 2  # and not a masked score
            _add(self.output_energies, ours.where(is_real, 0), theirs.where(is_real, 0))
        if self.divergence.is_scores:
            self.agreements += int((got[0].argmax(dim=-1) == wanted[0].argmax(dim=-1)).sum())

    def _tally(self, call: PartCall, drifted: Tensor | None) -> Tensor | None:
        """Returns by how much quantizing this part alone changes its output."""
        part, tally, x, y = call.part, self.tallies[call.part], call.x, call.y
        if not y.numel():
            return None
        has_channels = x is not None and x.numel() and x.dim() >= -part.channel_axis
        depth = math.prod(part.weights[0][0].shape[1:]) if part.weights and part.kind != "embedding" else 1
        self.work, tally.calls = self.work + y.numel() * depth + _CALL_WORK, tally.calls + 1
        if drifted is not None and drifted.shape == y.shape:
            _add(tally.accumulated, drifted, y)
        if x is not None and has_channels:
            self._watch_input(part, tally, x.detach())
        if not part.is_quantized:
            return None
        alone = call.alone()
        _add(tally.alone, part.clamp(alone), part.clamp(y))
        return alone - y

    def _watch_input(self, part: Part, tally: _Tally, x: Tensor) -> None:
        rounding = part.rounding
        grid, params = (rounding.grid, rounding.params_for(x)) if rounding else (None, None)
        if tally.inputs is None:
            tally.inputs = spread.GridHistogram.around(
                x, grid, params, is_fixed=not (rounding and rounding.is_dynamic)
            )
        tally.inputs.add(x, grid, params)
        if part.kind != "matmul":  # whose last axis may run over tokens
            peaks = spread.channel_peaks(x, part.channel_axis)
            if tally.peaks is not None and tally.peaks.shape != peaks.shape:  # so may an operator's
                tally.peaks = None
            tally.peaks = peaks if tally.peaks is None else torch.maximum(peaks, tally.peaks)

    def _effect(self, part: Part) -> float:
        tally = self.tallies[part]
        total = tally.estimate / self.probes if tally.measured is None else tally.measured
        return _finite(total / max(self.mass, 1e-30))

    @torch.no_grad()
    def _measure_effects(self, asked: int | None) -> None:
        parts = [part for part in self.pair.parts if part.is_quantized and self.tallies[part].calls]
        count = max(int(_WORK / max(self.work, 1)), _LEAST_MEASURED) if asked is None else asked
        count = len(parts) if self.gradient_failure else count
        chosen = sorted(parts, key=self._effect, reverse=True)[:count]
        if not chosen:
            return
        totals = dict.fromkeys(chosen, 0.0)
        for batch in progress(self.batches, "Measuring effects"):
            wanted = self._with_only(None, batch)
            for part in chosen:
                totals[part] += self.divergence.between(self._with_only(part, batch), wanted)
        for part, total in totals.items():
            self.tallies[part].measured = total
        # An estimate can overshoot for a large error, so none may come first unconfirmed.
        while self.tallies[first := max(parts, key=self._effect)].measured is None:
            runs = ((self._with_only(first, batch), self._with_only(None, batch)) for batch in self.batches)
            self.tallies[first].measured = sum(self.divergence.between(*run) for run in runs)

    def _with_only(self, part: Part | None, batch: Batch) -> list[Tensor]:
        outputs = self.pair.run_float(batch, lambda call: call.alone() if call.part is part else call.y)
        return self.divergence.compared(outputs)

    @torch.no_grad()
    def layers(self, summaries: Sequence[LayerSummary]) -> list[LayerSummary]:
        """The summaries with their figures, and then one for each part that had none, such as a cache."""
        parts = {part.name: part for part in self.pair.parts}
        known = {layer.name for layer in summaries}
        others = [_unlisted(part) for part in self.pair.parts if part.name not in known]
        return [
            self._filled(layer, parts[layer.name]) if layer.name in parts else layer
            for layer in (*summaries, *others)
        ]

    def _filled(self, layer: LayerSummary, part: Part) -> LayerSummary:
        tally, energies = self.tallies[part], [0.0, 0.0]
        tally.weights = None
        for weight, codes in part.weights:
            _add(energies, codes.dequantize(), weight)
            tally.weights = tally.weights or spread.GridHistogram.around(
                weight, codes.grid, codes.params, is_fixed=len(part.weights) == 1
            )
            tally.weights.add(weight, codes.grid, codes.params)
        channels, ratio = ((), None) if tally.peaks is None else spread.outliers(tally.peaks)
        was_run = tally.calls > 0
        return dataclasses.replace(
            layer,
            weight_error=_relative(energies) if part.is_quantized else 0.0,
            error_alone=(_relative(tally.alone) or 0.0) if was_run else None,
            error_accumulated=_relative(tally.accumulated),
            clipped_weights=tally.weights.clipped_share if tally.weights else None,
            clipped_inputs=tally.inputs.clipped_share if tally.inputs else None,
            outlier_channels=channels,
            outlier_ratio=ratio,
            effect=self._effect(part) if was_run else None,
            is_effect_measured=tally.measured is not None or (was_run and not part.is_quantized),
        )

    def histograms(self) -> dict[str, JsonObject]:
        return {
            part.name: {
                side: own.to_dict() for side in ("weights", "inputs") if (own := getattr(tally, side))
            }
            for part, tally in self.tallies.items()
        }


def _unlisted(part: Part) -> LayerSummary:
    timing = "dynamic" if part.rounding and part.rounding.is_dynamic else "static"
    inputs = f"{timing} {part.rounding.grid.describe()}" if part.rounding else "-"
    return LayerSummary(
        part.name, part.kind, part.weights[0][1].grid.describe() if part.weights else "-", inputs
    )


def _add(energies: list[float], got: Tensor, wanted: Tensor) -> None:
    energies[0] += energy(got.to(wanted.device).float() - wanted.float())
    energies[1] += energy(wanted)


def _relative(energies: Sequence[float]) -> float | None:
    return _finite(math.sqrt(energies[0] / max(energies[1], 1e-60))) if any(energies) else None


def _finite(value: float) -> float:
    return min(value, BROKEN) if math.isfinite(value) else BROKEN
