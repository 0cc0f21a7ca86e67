"""The passes that a config stands for, in order."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fxquant.config.model import Config
from fxquant.config.presets import as_config
from fxquant.errors import ConfigError, suggest
from fxquant.ir.program import Program
from fxquant.ir.runner import Context, Nested, Pass, check_order, flattened, is_built_in, run_passes
from fxquant.passes.annotate import Annotate
from fxquant.passes.calibrate import Calibrate
from fxquant.passes.canonicalize import Canonicalize
from fxquant.passes.check_hints import CheckHints
from fxquant.passes.expand_attention import ExpandAttention
from fxquant.passes.fit_scales import FitScales
from fxquant.passes.fold_batch_norm import FoldBatchNorm
from fxquant.passes.fold_qdq import FoldQDQ
from fxquant.passes.freeze import Freeze
from fxquant.passes.insert_qdq import InsertQDQ
from fxquant.passes.mix_formats import MixFormats
from fxquant.passes.plan_all_operators import PlanAllOperators
from fxquant.passes.quantize_constants import QuantizeConstants
from fxquant.passes.simplify_for_integers import SimplifyForIntegers
from fxquant.recipes.best import best_recipe
from fxquant.recipes.steps import passes_for


@dataclass(frozen=True)
class Pipeline:
    """What `prepare` and `convert` run. It is refused where a pass would lack what it requires."""

    prepare: tuple[Pass, ...]
    convert: tuple[Pass, ...]

    def __post_init__(self) -> None:
        check_order(self)
        if early := _requiring_data(self.prepare):
            raise ConfigError(
                f"The pass {early[0].name!r} requires data, which only the passes of convert see. "
                "Insert it after one of those; print(pipeline) lists them."
            )

    def __iter__(self) -> Iterator[Pass]:
        return iter((*self.prepare, *self.convert))

    def __str__(self) -> str:
        return "\n".join(["prepare:", *_outline(self.prepare), "convert:", *_outline(self.convert)])

    @property
    def replays_data(self) -> bool:
        """Whether the observers are inserted only in `convert`, so that the batches must be kept until then."""
        return not any("observers" in step.ensures for step in flattened(self.prepare))

    @property
    def requires_data(self) -> bool:
        """Whether a pass reads the batches itself, so that they must be kept in any case."""
        return bool(_requiring_data(self.convert))

    @property
    def convert_on_kept_data(self) -> tuple[Pass, ...]:
        """`convert`, for batches that were kept and have not streamed through the observers."""
        return self.convert if self.replays_data else (Calibrate(), *self.convert)

    @property
    def only_quantizes(self) -> bool:
        """Whether `convert` has no pass of the user's that may change what the model computes."""
        return all(step.preserves_outputs or is_built_in(step) for step in flattened(self.convert))

    def cut(self, *, before: str) -> tuple[tuple[Pass, ...], Pipeline]:
        """(the passes of `prepare` that come before the one named, a pipeline of all the rest)"""
        for index, step in enumerate(self.prepare):
            if step.name == before:
                return self.prepare[:index], Pipeline(self.prepare[index:], self.convert)
        raise ConfigError(f"The pipeline's prepare stage lacks the pass {before!r}.")

    def insert(self, step: Pass, *, after: str) -> Pipeline:
        """Adds a pass. It takes effect once, also where the pass before it is not chosen, or is undone.

        Args:
            step: An instance of a subclass of `Pass`.
            after: A pass's name. `step` goes right after the first pass of that name, nested or not.

        Returns:
            A new pipeline.

        Raises:
            ConfigError: No pass has that name, `step` is no `Pass`, or what it requires does not hold there.
        """
        if not isinstance(step, Pass):
            raise ConfigError(f"A pass must be an instance of a subclass of fq.Pass, not {step!r}.")
        if prepare := _inserted(self.prepare, step, after):
            return Pipeline(prepare, self.convert)
        if convert := _inserted(self.convert, step, after):
            return Pipeline(self.prepare, convert)
        names = dict.fromkeys(name for other in flattened(self) for name in other.known_as())
        raise ConfigError(
            f"There is no pass {after!r}.{suggest(str(after), names)} Allowed values are {', '.join(names)}."
        )

    def with_own_passes_of(self, other: Pipeline) -> Pipeline:
        """With the user's passes of `other` that need no data, each after the nearest pass that both have."""
        result, last = self, None
        names = {name for step in flattened(self) for name in step.known_as()}
        for step in flattened(other):
            if is_built_in(step):
                last = step.name if step.name in names else last
            elif last is not None and "data" not in step.requires:
                result, last = result.insert(step, after=last), step.name
        return result


def _requiring_data(steps: Sequence[Pass]) -> list[Pass]:
    return [step for step in flattened(steps) if "data" in step.requires]


def _outline(steps: Sequence[Pass], indent: str = "  ") -> Iterator[str]:
    for step in steps:
        if isinstance(step, Nested) and step.steps:
            yield f"{indent}{step.name}:"
            yield from _outline(step.steps, indent + "  ")
        else:
            yield f"{indent}{step!r}"


def _inserted(steps: tuple[Pass, ...], new: Pass, after: str) -> tuple[Pass, ...] | None:
    for index, step in enumerate(steps):
        inner = _inserted(step.steps, new, after) if isinstance(step, Nested) else None
        # What follows the last step of an attempt need not be tried with it.
        if after in step.known_as() or (isinstance(step, Nested) and inner == (*step.steps, new)):
            return (*steps[: index + 1], new, *steps[index + 1 :])
        if isinstance(step, Nested) and inner:
            return (*steps[:index], dataclasses.replace(step, steps=inner), *steps[index + 1 :])
    return None


def pipeline(config: Config | str) -> Pipeline:
    """Lists the passes that a config stands for.

    Args:
        config: A `Config`, or a preset's name.

    Returns:
        The pipeline, which prints its passes. Add your own with `insert`, and give it to `quantize` as `pipeline`.

    Raises:
        ConfigError: `config` is neither a config nor a preset's name.
    """
    config = as_config(config)
    early, late = ([], [best_recipe()]) if config.algo_config == "auto" else passes_for(config.algorithms)
    if config.mix and late:  # otherwise the recipe takes no data
        late = [MixFormats(), FitScales(), *late]
    return Pipeline((*canonicalizing(config), *planning(config), *early), (*late, *freezing(config)))


def canonicalizing(config: Config) -> list[Pass]:
    steps = [Canonicalize(), FoldBatchNorm(), ExpandAttention()]
    return [*steps, SimplifyForIntegers()] if config.all_operators else steps


def planning(config: Config) -> list[Pass]:
    """These change no weight, and also run on a model without values."""
    steps = [Annotate(), FitScales()]
    if config.all_operators:
        steps.append(PlanAllOperators())
    if config.algorithms:
        steps.append(CheckHints())
    return steps


def freezing(config: Config) -> list[Pass]:
    constants = [QuantizeConstants()] if config.all_operators else []
    return [InsertQDQ(), FoldQDQ(), *constants, Freeze()]


def canonical(program: Program, config: Config) -> Program:
    """The captured program, changed in place by the passes that come before any planning."""
    return run_passes(program, canonicalizing(config), Context(config, device=program.device))
