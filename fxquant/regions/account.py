"""What the user is told of a model of regions: what stays Python and why, and what that costs."""

from __future__ import annotations

import dataclasses
import textwrap
from collections.abc import Iterator, Mapping, Sequence

from torch import Tensor, fx, nn

from fxquant.analysis.residual import find_streams
from fxquant.analysis.scale_groups import entry_of, find_scale_groups
from fxquant.config.algorithms import AlgoConfig, EqualizationConfig, RotationConfig, ScalingConfig
from fxquant.config.model import Config
from fxquant.ir.annotations import is_inside
from fxquant.ir.dataflow import LAYOUT_OPS
from fxquant.ir.layers import layer_of, plan_of
from fxquant.ir.program import Event, Program
from fxquant.ir.table import LayerTable
from fxquant.recipes.choice import algorithms_for
from fxquant.regions.module import outer_modules, tensors_of
from fxquant.regions.partitioning import Refusal
from fxquant.regions.watching import Observations

_STEP = "regions"
_NAMED, _LONGEST_CAUSE = 2, 300  # in the warning; the report has all


class Account:
    """`programs` are the annotated regions, in the order of their calls. It keeps no part of the float model."""

    def __init__(
        self,
        seen: Observations,
        programs: Mapping[str, Program],
        refusals: Mapping[str, Refusal],
        config: Config,
        untraced: Sequence[str],
    ) -> None:
        self.programs, self.refusals, self.config = programs, refusals, config
        outside = {
            path: m
            for path, m in outer_modules(seen.model, programs).items()
            if not is_inside(path, untraced)
        }
        self.attending = [path or "the model" for path, module in outside.items() if module in seen.attending]
        self.has_outer_norm = any("Norm" in type(module).__name__ for module in outside.values())
        self.coverage = _coverage(seen.model, programs)

    def events(self) -> list[Event]:
        return [
            Event(_STEP, "note", "the model", self.coverage),
            *(
                Event(
                    _STEP,
                    "fallback" if refusal.is_untraceable else "note",
                    path or "the model",
                    f"runs as Python: {refusal.reason}",
                )
                for path, refusal in self.refusals.items()
            ),
            *(
                Event(_STEP, "note", path, "traced as a region")
                for path, p in self.programs.items()
                if p.module_classes
            ),
        ]

    def costs(self, *, has_data: bool) -> list[Event]:
        """The rewrites that the recipe would make in one graph, and cannot make across Python."""
        algorithms = [
            algorithm
            for program in self.programs.values()
            for algorithm in algorithms_for(program, self.config, has_data=has_data)
        ]
        lost = (cost for a in {repr(a): a for a in algorithms}.values() for cost in self._losses(a))
        return [Event(_STEP, "fallback", name, f"lost: {detail}") for name, detail in dict(lost).items()]

    def warning(self) -> str | None:
        """None where the model was cut by design, and all that could be traced was."""
        failed = [refusal.reason for refusal in self.refusals.values() if refusal.is_untraceable]
        if not failed:
            return None
        modules = _some([repr(path) if path else "the model itself" for path in self.refusals], _NAMED + 1)
        # The first is why there are regions at all, and the last why they are no larger.
        by_line = {reason.partition(", at ")[2] or reason: reason for reason in (failed[0], failed[-1])}
        causes = "; ".join(textwrap.shorten(reason, _LONGEST_CAUSE) for reason in by_line.values())
        sure = [event.subject for event in self.costs(has_data=False)]
        costs = [
            *sure,
            *(f"{e.subject} if there is data" for e in self.costs(has_data=True) if e.subject not in sure),
        ]
        price = f" That costs {', and '.join(costs)}." if costs else ""
        return f"{self.coverage}. Python still runs in {modules}: {causes}.{price} fq.inspect(model) has the details."

    def _losses(self, algorithm: AlgoConfig) -> Iterator[tuple[str, str]]:
        if isinstance(algorithm, RotationConfig):
            if algorithm.r1 and not algorithm.online_r1_rotation and self._cuts_a_stream():
                yield "the residual stream's rotation (r1)", "the stream passes through Python"
            detail = f"attention runs as Python in {_some(self.attending)}"
            if algorithm.r2 and self.attending:
                yield "the rotation of values (r2)", detail
            if algorithm.r3 and self.attending:
                yield "the rotation of queries and keys (r3)", detail
        elif isinstance(algorithm, ScalingConfig) and (layers := self._unscaled(algorithm)):
            name = "equalization" if isinstance(algorithm, EqualizationConfig) else "smoothing"
            yield (
                f"{name} ({algorithm.name}) of {_some(layers)}",
                "no scale folds into the Python that gives the input",
            )

    def _cuts_a_stream(self) -> bool:
        streams = [stream for program in self.programs.values() for stream in find_streams(program)]
        return any(stream.obstacle for stream in streams) if streams else self.has_outer_norm

    def _unscaled(self, algorithm: ScalingConfig) -> list[str]:
        """The layers that read a region's input, and get no scale at run time. The first region's is the model's."""
        return [
            layer_of(layer).name
            for program in list(self.programs.values())[1:]
            for group, _ in find_scale_groups(program).unfoldable
            for layer in group.layers
            if _is_input(entry_of(layer).all_input_nodes[0]) and self._needs_folding(algorithm, layer)
        ]

    def _needs_folding(self, algorithm: ScalingConfig, layer: fx.Node) -> bool:
        plan, is_online = plan_of(layer), algorithm.online_scales
        if is_online is None:
            is_online = plan.input is not None and self.config.runs_online_ops
        gains = plan.input is not None or (plan.weight is not None and plan.weight.grid.format.bits < 8)
        return gains and (not is_online or isinstance(algorithm, EqualizationConfig))


def localize(programs: Mapping[str, Program]) -> None:
    """A pass calls its program "the model". That it had nothing to do there is a fallback only if it is so in all."""
    everywhere = set.intersection(*(set(program.events) for program in programs.values()))
    for path, program in programs.items():
        for index, event in enumerate(program.events):
            if event.subject == "the model" and event.outcome == "fallback" and event not in everywhere:
                program.events[index] = dataclasses.replace(event, outcome="skipped", subject=path)


def float_weights(
    model: nn.Module, programs: Mapping[str, Program], table: LayerTable, untraced: Sequence[str]
) -> list[Event]:
    """The matrices outside the `untraced` modules that the plan does not know, as no graph reads them."""
    carried = {name: x for program in programs.values() for name, x in program.carried.weights.items()}
    planned = {entry.name for entry in table.layers}
    outer = {
        name: x
        for name, x in tensors_of(outer_modules(model, programs)).items()
        if isinstance(x, nn.Parameter)
        and name.removesuffix(".weight") not in planned
        and not is_inside(name, untraced)
    }
    return [
        Event(_STEP, "fallback", name, detail)
        for tensors, detail in (
            (carried, "stays float, and is carried: its region's graph never reads it"),
            (outer, "stays float: only Python outside the regions reads it; eager mode may quantize it"),
        )
        for name, x in tensors.items()
        if _is_matrix(x)
    ]


def _coverage(model: nn.Module, programs: Mapping[str, Program]) -> str:
    weights = dict(model.named_parameters(remove_duplicate=False))

    def share(regions: Sequence[Program]) -> float:
        read = {weights.get(name) for p in regions for origin in p.origins.values() for name in origin.names}
        return sum(x.numel() for x in read if x is not None) / sum(x.numel() for x in model.parameters())

    larger = [program for program in programs.values() if program.module_classes]
    whole, lone = share(list(programs.values())), len(programs) - len(larger)
    rest = f" ({whole - share(larger):.1%} in single layers)" if lone else ""
    return f"{whole:.1%} of the weights are in {len(programs)} traced regions{rest}"


def _some(names: Sequence[str], most: int = _NAMED) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def _is_input(node: fx.Node) -> bool:
    while node.target in LAYOUT_OPS:
        node = node.all_input_nodes[0]
    return node.op == "placeholder"


def _is_matrix(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and sum(size > 1 for size in tensor.shape) > 1
