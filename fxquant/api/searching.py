"""search: a format for each layer, to a budget."""

from __future__ import annotations

import dataclasses
import math
import re
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from fxquant.calibration.storage import Batches
from fxquant.config.algorithms import AlgoConfig, RotationConfig, SolverConfig
from fxquant.config.model import Config
from fxquant.data.batches import peek
from fxquant.errors import ConfigError, DataError, FxQuantWarning, InputError
from fxquant.inspection import candidates as formats
from fxquant.inspection.divergence import Divergence
from fxquant.inspection.gradients import run_visiting
from fxquant.inspection.inputs import graph_inputs
from fxquant.inspection.knapsack import Knapsack
from fxquant.inspection.mixing import Mixture, annotated
from fxquant.inspection.sensitivity import Sensitivity
from fxquant.ir.layers import decode_weights
from fxquant.ir.runner import Context, run_passes
from fxquant.models import as_module, pretrained
from fxquant.passes.calibrate import Calibrate
from fxquant.passes.rotate import Rotate
from fxquant.recipes.foreseeing import algorithms_for, canonical, differentiable
from fxquant.recipes.pipeline import pipeline
from fxquant.runs.modes import plain_modes
from fxquant.workflow import sources

_MOST_TOKENS = 8192  # of a language model's data; sensitivities settle long before a solver's Hessians do
_TRIALS, _AIM, _NEAR_ENOUGH = 4, 0.9, 0.7
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30}


@plain_modes()
def search(
    model: Any,
    candidates: Sequence[formats.Candidate] | None,
    data: Iterable[Any],
    *,
    bits: float | None = None,
    size: int | str | None = None,
    max_kl: float | None = None,
    base: Config | str | None = None,
    target: str | None = None,
    outputs: str | None = None,
    example_inputs: Any = None,
) -> Config:
    """A config that gives each layer one of `candidates`, for the least divergence within the budget.

    The budget is one of `bits` (the mean width of the codes in the layers that have a choice), `size` (the bytes
    of all weights, or text such as "80MB") and `max_kl`. Exclusions, algorithms and the rest come from `base`,
    by default the first candidate. With no candidates they are the base's format at other widths.
    """
    check_budget(bits, size, max_kl)
    searched = Search(model, candidates, data, base, target, outputs, example_inputs)
    if bits is not None:
        return searched.to_bits(bits)
    return searched.to_size(parse_size(size)) if size is not None else searched.to_divergence(max_kl or 0.0)


def check_budget(bits: Any, size: Any, max_kl: Any) -> None:
    given = {name: v for name, v in (("bits", bits), ("size", size), ("max_kl", max_kl)) if v is not None}
    if len(given) != 1:
        raise ConfigError(f"The search needs exactly one of bits, size and max_kl, and got {len(given)}.")
    ((name, value),) = given.items()
    value = parse_size(value) if name == "size" and isinstance(value, str) else value
    if isinstance(value, bool) or not isinstance(value, (int, float)) or not 0 < value < math.inf:
        raise ConfigError(f"{name} is {given[name]!r}; it must be a number above 0.")


def parse_size(size: float | str) -> int:
    if not isinstance(size, str):
        return int(size)
    found = re.fullmatch(r"(\d+\.?\d*|\.\d+) *([kmgt]|[kmg]i|)b?", size.strip().lower())
    if found is None:
        raise ConfigError(f"The size {size!r} cannot be read. Write bytes, or such as 80MB, 1.5GB or 4GiB.")
    return round(float(found[1]) * _UNITS[found[2]])


class Search:
    """Measures on first need, and then answers any number of budgets."""

    def __init__(
        self,
        model: Any,
        candidates: Sequence[formats.Candidate] | None,
        data: Iterable[Any] | None,
        base: Config | str | None = None,
        target: str | None = None,
        outputs: str | None = None,
        example_inputs: Any = None,
    ) -> None:
        self.base, configs = formats.resolve(candidates, base, target)
        if data is None:
            raise DataError("The search measures the layers on data. Pass a few calibration batches.")
        first, data = peek(data)
        self.canonical = differentiable(
            pretrained.load(model, "auto") if sources.is_named(model) else model,
            first if example_inputs is None else example_inputs,
        )
        if self.canonical.device.type == "meta":
            raise InputError("The search needs the model's weights, and this one is on the meta device.")
        canonical(self.canonical, self.base)
        self.mixture = Mixture(self.canonical, configs, is_asked_for=candidates is not None)
        self.batches = graph_inputs(as_module(self.canonical.copy()), data)
        hf_class = self.canonical.metadata.hf_class
        self.divergence = Divergence.choose(run_visiting(self.canonical, self.batches[0]), hf_class, outputs)
        self._losses: list[list[float]] | None = None

    @property
    def losses(self) -> list[list[float]]:
        """The divergence that each unit of the mixture is expected to cause under each candidate."""
        if self._losses is None:
            mixture, algorithms = self.mixture, self._algorithms()
            # Activations are rounded after any rotation, which makes them far easier to round.
            rotations = [
                Rotate(algorithm) for algorithm in algorithms if isinstance(algorithm, RotationConfig)
            ]
            context = Context(self.base, device=self.canonical.device)
            run_passes(mixture.program, rotations, context, announces=False)
            measured = Sensitivity(
                mixture.program,
                {node: set(mixture.options(node)) for unit in mixture.units for node in unit},
                self._sample(),
                self.divergence,
                has_feedback=any(isinstance(algorithm, SolverConfig) for algorithm in algorithms),
                seed=self.base.seed,
            ).measure()
            self._losses = mixture.losses(measured)
        return self._losses

    def to_bits(self, bits: float) -> Config:
        costs, count = self.mixture.costs(in_bytes=False), max(self.mixture.parameters, 1)
        budget, least = math.floor(bits * count + 1e-6), sum(map(min, costs))
        if budget < least:
            raise ConfigError(
                f"The narrowest candidates take {least / count:.3g} bits, more than {bits:g}. "
                "Raise the budget, or add a narrower candidate."
            )
        config = self.mixture.config(Knapsack(costs, self.losses, budget).within_cost(budget))
        self.mixture.nbytes(config)
        return config

    def to_size(self, size: int) -> Config:
        mixture, costs = self.mixture, self.mixture.costs(in_bytes=True)
        least = mixture.nbytes(mixture.config([own.index(min(own)) for own in costs]))
        if size < least:
            raise ConfigError(
                f"With the narrowest candidates the weights take {least:,} bytes, more than {size:,}. "
                "Raise the budget, or add a narrower candidate."
            )
        budget = size - least + sum(map(min, costs))
        knapsack = Knapsack(costs, self.losses, budget)
        # Biases and activations' scales follow the choice too, so the true size has the last word.
        while (excess := mixture.nbytes(config := mixture.config(knapsack.within_cost(budget))) - size) > 0:
            if budget <= knapsack.least:
                return mixture.config([own.index(min(own)) for own in costs])
            budget -= max(excess, knapsack.step)
        return config

    def to_divergence(self, most: float) -> Config:
        """Estimates rank mixtures well but miss the level, so each is quantized and scored before it is trusted."""
        knapsack = Knapsack(self.mixture.costs(in_bytes=True), self.losses)
        scores: dict[tuple[int, ...], float] = {}
        wanted = _AIM * most
        for _ in range(_TRIALS):
            choice = tuple(knapsack.within_loss(wanted))
            if choice in scores:
                break
            scores[choice] = self._score(self.mixture.config(choice))
            if _NEAR_ENOUGH * most <= scores[choice] <= most:
                break
            expected = sum(own[index] for own, index in zip(self.losses, choice, strict=True))
            wanted = expected * _AIM * most / max(scores[choice], 1e-30)
        if min(scores.values()) > most and (finest := tuple(knapsack.within_loss(0.0))) not in scores:
            scores[finest] = self._score(self.mixture.config(finest))
        if min(scores.values()) > most:
            raise ConfigError(
                f"With the finest candidates the {self.divergence.name} is {min(scores.values()):.3g}, more than "
                f"{most:g}. Raise max_kl, or add a finer candidate, such as 'w8a16' or 'float'."
            )
        fitting = [self.mixture.config(choice) for choice, score in scores.items() if score <= most]
        return min(fitting, key=self.mixture.nbytes)

    def _algorithms(self) -> list[AlgoConfig]:
        narrowest = self.mixture.config([own.index(min(own)) for own in self.mixture.costs(in_bytes=False)])
        return algorithms_for(annotated(self.mixture.hollow, narrowest), narrowest)

    def _sample(self) -> Batches:
        if not self.canonical.signature.is_causal_lm:
            return self.batches
        stride = -(-sum(inputs[0].numel() for inputs in self.batches) // _MOST_TOKENS)
        return self.batches[::stride]

    def _score(self, config: Config) -> float:
        """The divergence on a quarter of the batches, after quantizing on the others; on all, if under four."""
        count = len(self.batches)
        held = range(1, count, 4) if count >= 4 else range(count)
        fitted = [index for index in range(count) if count < 4 or index not in held]
        self.mixture.nbytes(config)
        context = Context(config, self.batches.pick(fitted), device=self.canonical.device)
        steps = pipeline(config)
        if not steps.replays_data:  # observers would stream; here the batches are at hand
            steps = dataclasses.replace(steps, convert=(Calibrate(), *steps.convert))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FxQuantWarning)
            quantized = decode_weights(run_passes(self.canonical.copy(), steps, context))
        total = mass = 0.0
        for inputs in self.batches.pick(held):
            got, wanted = (
                self.divergence.compared(run_visiting(p, inputs)) for p in (quantized, self.canonical)
            )
            total, mass = total + self.divergence.between(got, wanted), mass + self.divergence.mass(wanted)
        return total / max(mass, 1e-30)
