"""The passes that a config stands for, in order."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

from fxquant.api import recipes
from fxquant.config.algorithms import RotationConfig
from fxquant.config.model import Config
from fxquant.config.presets import as_config
from fxquant.errors import ConfigError
from fxquant.ir.layers import kind_of, layer_nodes, plan_of
from fxquant.ir.program import Program
from fxquant.ir.runner import Context, Pass, run_passes
from fxquant.passes.annotate import Annotate
from fxquant.passes.canonicalize import Canonicalize
from fxquant.passes.check_hints import CheckHints
from fxquant.passes.expand_attention import ExpandAttention
from fxquant.passes.fit_target import FitTarget
from fxquant.passes.fold_batch_norm import FoldBatchNorm
from fxquant.passes.fold_qdq import FoldQDQ
from fxquant.passes.freeze import Freeze
from fxquant.passes.insert_observers import InsertObservers
from fxquant.passes.insert_qdq import InsertQDQ
from fxquant.passes.plan_all_operators import PlanAllOperators
from fxquant.passes.quantize_constants import QuantizeConstants
from fxquant.passes.rotate import Rotate

# Wins back more than the eighth bit, needs no data, and costs 32 float products for each input value.
_SMALL_ROTATION = RotationConfig(r1=False, r2=True, r4=True, rotation_size=32)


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


class _BestRecipe(recipes.BestRecipe):
    """The presets' recipe, with what differs for models from ONNX files."""

    def run(self, program: Program, context: Context) -> None:
        if program.signature.is_file and context.config.runs_online_ops and _has_narrow_products(program):
            run_passes(program, [Rotate(_SMALL_ROTATION)], context, announces=False)
        if not (program.metadata.get("sizes_follow_data") and len(context.batches)):
            super().run(program, context)
            return
        # Speech or boxes do not line up with the float model's. Batches in a plain list are not judged on.
        unjudged = dataclasses.replace(context, batches=list(context.batches))
        super().run(program, unjudged)
        context.solved = unjudged.solved
        detail = "not compared with plain rounding: the outputs' sizes follow the data"
        self.record(program, "note", "the recipe", detail)


def _has_narrow_products(program: Program) -> bool:
    """Whether dynamic inputs meet the 7-bit weights that ONNX Runtime's fast kernel needs."""
    plans = [plan_of(node) for node in layer_nodes(program) if kind_of(node) == "linear"]
    return any(p.input and p.input.is_dynamic and p.weight and p.weight.grid.reduce_range for p in plans)


def pipeline(config: Config | str) -> Pipeline:
    config = as_config(config)
    front: list[Pass] = [Canonicalize(), FoldBatchNorm(), ExpandAttention(), Annotate(), FitTarget()]
    back: list[Pass] = [InsertQDQ(), FoldQDQ(), Freeze()]
    if config.all_operators:
        front.append(PlanAllOperators())
        back.insert(-1, QuantizeConstants())
    if config.algo_config == "auto":
        return Pipeline(tuple(front), (_BestRecipe(), *back))
    early, late = recipes.passes_for(config.algorithms)
    return Pipeline((*front, *([CheckHints()] if config.algorithms else []), *early), (*late, *back))
