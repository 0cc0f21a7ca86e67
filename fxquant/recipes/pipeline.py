"""The passes that a config stands for, in order."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

from fxquant.config.model import Config
from fxquant.config.presets import as_config
from fxquant.errors import ConfigError
from fxquant.ir.runner import Pass
from fxquant.passes.annotate import Annotate
from fxquant.passes.canonicalize import Canonicalize
from fxquant.passes.check_hints import CheckHints
from fxquant.passes.expand_attention import ExpandAttention
from fxquant.passes.fit_scales import FitScales
from fxquant.passes.fit_target import FitTarget
from fxquant.passes.fold_batch_norm import FoldBatchNorm
from fxquant.passes.fold_qdq import FoldQDQ
from fxquant.passes.freeze import Freeze
from fxquant.passes.insert_observers import InsertObservers
from fxquant.passes.insert_qdq import InsertQDQ
from fxquant.passes.plan_all_operators import PlanAllOperators
from fxquant.passes.quantize_constants import QuantizeConstants
from fxquant.recipes import best


@dataclass(frozen=True)
class Pipeline:
    """What `prepare` and `convert` run. If `prepare` does not insert the observers, `convert` replays the data."""

    prepare: tuple[Pass, ...]
    convert: tuple[Pass, ...]

    def __iter__(self) -> Iterator[Pass]:
        return iter((*self.prepare, *self.convert))

    def __str__(self) -> str:
        return "\n".join(
            f"{stage}: {', '.join(map(repr, getattr(self, stage)))}" for stage in ("prepare", "convert")
        )

    @property
    def replays_data(self) -> bool:
        return not any(isinstance(step, InsertObservers) for step in self.prepare)

    @property
    def only_quantizes(self) -> bool:
        """Whether `convert` has no pass of the user's that may change what the model computes."""
        return all(s.preserves_outputs or type(s).__module__.startswith("fxquant.") for s in self.convert)

    def cut(self, *, before: str) -> tuple[tuple[Pass, ...], Pipeline]:
        """(the passes of `prepare` that come before the one named, a pipeline of all the rest)"""
        for index, step in enumerate(self.prepare):
            if step.name == before:
                return self.prepare[:index], Pipeline(self.prepare[index:], self.convert)
        raise ConfigError(f"The pipeline's prepare stage lacks the pass {before!r}.")

    def insert(self, step: Pass, *, after: str) -> Pipeline:
        """A pipeline with `step` right after the pass named `after`."""
        if not isinstance(step, Pass):
            raise ConfigError(f"A pass must be an instance of a subclass of fq.Pass, not {step!r}.")
        for stage in ("prepare", "convert"):
            steps = getattr(self, stage)
            for index, other in enumerate(steps):
                if other.name == after:
                    return dataclasses.replace(
                        self, **{stage: (*steps[: index + 1], step, *steps[index + 1 :])}
                    )
        raise ConfigError(f"There is no pass {after!r}; allowed values are {', '.join(map(repr, self))}.")


def pipeline(config: Config | str) -> Pipeline:
    config = as_config(config)
    front: list[Pass] = [
        Canonicalize(),
        FoldBatchNorm(),
        ExpandAttention(),
        Annotate(),
        FitTarget(),
        FitScales(),
    ]
    back: list[Pass] = [InsertQDQ(), FoldQDQ(), Freeze()]
    if config.all_operators:
        front.append(PlanAllOperators())
        back.insert(-1, QuantizeConstants())
    if config.algo_config == "auto":
        return Pipeline(tuple(front), (best.BestRecipe(), *back))
    early, late = best.passes_for(config.algorithms)
    return Pipeline((*front, *([CheckHints()] if config.algorithms else []), *early), (*late, *back))
