"""The table of a whole model's layers, on which its plan is settled once, however the model is run."""

from __future__ import annotations

import collections
import copy
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, fx, nn

from fxquant.config.fields import class_name
from fxquant.config.spec import QuantizationSpec
from fxquant.ir.layers import Kind, Layer, LayerPlan, Quantizer
from fxquant.ir.metadata import Metadata
from fxquant.ir.program import Carried, Event, Program
from fxquant.ir.signature import Signature, TensorType

_SHORT_CONVOLUTION = class_name(nn.Conv1d)
_LEAST_HEAD_WIDTH = 8


class ActivationType(NamedTuple):
    shape: tuple[int | None, ...]  # None for a size that varies
    dtype: torch.dtype


@dataclass(eq=False)
class LayerEntry:
    """A layer: in a graph, each call of it is one. A stack of experts is one layer, whose weight has three axes."""

    layer: Layer
    classes: tuple[str, ...]  # those that type rules see, the most specific first
    weight: TensorType | None  # attention's products have none
    inputs: tuple[ActivationType | None, ...] = ()  # its float operands
    output: ActivationType | None = None
    has_bias: bool = False  # a constant one
    lacks_bias: bool = False  # it could take one
    reads: Hashable = None  # equal for the layers that read one value
    reads_residual: bool = False  # no layer lies between an embedding and its input
    is_tied: bool = False  # something else reads its weight too
    why_activations_stay_float: str | None = None
    is_guessed: bool = False  # it was not seen at work, so its role and what it reads follow from its module

    # Planning fills these in.
    plan: LayerPlan = LayerPlan()
    scale_group: str | None = None  # equal for the layers that must share a tensor-wide scale
    why_weight_stays_float: str | None = None
    input_run: int | None = None  # a target that reorders its inputs keeps runs of so many together
    adjustments: list[str] = field(default_factory=list)  # what the target changed, in words for people

    @property
    def name(self) -> str:
        return self.layer.name

    @property
    def is_quantized(self) -> bool:
        plan = self.plan
        return bool(plan.weight or plan.bias or plan.output or any(plan.inputs))

    def adjust(self, plan: LayerPlan, detail: str) -> None:
        self.plan = plan
        self.adjustments.append(detail)

    def keep_float(self, reason: str) -> None:
        self.adjust(LayerPlan(), f"stays float: {reason}")
        self.why_weight_stays_float = reason


@dataclass(eq=False)
class CacheEntry:
    """The keys or the values of one attention layer. Planning fills in `quantizer`."""

    name: str
    value: ActivationType
    producers: Sequence[LayerEntry]
    quantizer: Quantizer | None = None


@dataclass
class LayerTable:
    layers: list[LayerEntry]
    caches: list[CacheEntry] = field(default_factory=list)
    module_classes: dict[str, tuple[str, ...]] = field(default_factory=dict)
    metadata: Metadata = field(default_factory=Metadata)
    carried: Carried = field(default_factory=Carried)
    is_causal_lm: bool = False
    # The linear layers' float weights, by name. A scale group's members may lie in different programs.
    weights: dict[str, Tensor] = field(default_factory=dict)
    signature: Signature | None = None  # of a model that is one graph

    operators: list[str] = field(default_factory=list)  # the names of those between the layers

    # Planning fills these in.
    results: dict[str, QuantizationSpec | None] = field(
        default_factory=dict
    )  # of the operators that rules name
    group_size: int | None = None  # what "auto" stands for
    events: list[Event] = field(default_factory=list)

    @property
    def quantized(self) -> list[LayerEntry]:
        return [entry for entry in self.layers if entry.is_quantized]

    @property
    def quantizes_cache(self) -> bool:
        return any(cache.quantizer for cache in self.caches)

    def empty_program(self) -> Program:
        """One with an empty graph, which says only what the model is and what it carries."""
        program = Program(fx.Graph(), {}, Signature((), ({}, {})), module_classes=self.module_classes)
        program.metadata, program.carried = copy.copy(self.metadata), self.carried
        program.graph.output([])
        return program

    def fused_sets(self) -> list[list[LayerEntry]]:
        """Linear layers of one parent module that read the same value, such as q, k and v. Servers join them."""
        sets = collections.defaultdict(list)
        for entry in self.layers:
            if entry.layer.kind == "linear" and entry.layer.role is None and entry.reads is not None:
                sets[entry.reads, entry.name.rpartition(".")[0]].append(entry)
        convolving = {
            path.rpartition(".")[0] for path, own in self.module_classes.items() if _SHORT_CONVOLUTION in own
        }
        parts = (
            part
            for (_, parent), entries in sets.items()
            for part in (_with_gates_apart(entries) if parent in convolving else [entries])
        )
        return [entries for entries in parts if len(entries) > 1]

    def fused_with(self) -> dict[str, str]:
        """For each layer of `fused_sets`, the first of its set."""
        return {entry.name: entries[0].name for entries in self.fused_sets() for entry in entries}

    def scale_groups(self) -> dict[str, list[LayerEntry]]:
        groups = collections.defaultdict(list)
        for entry in self.layers:
            if entry.scale_group is not None:
                groups[entry.scale_group].append(entry)
        return dict(groups)

    def calls(self) -> dict[tuple[str, Kind], list[LayerEntry]]:
        """The entries of each layer. A table that is also used as a head has one name, and two kinds."""
        calls = collections.defaultdict(list)
        for entry in self.layers:
            calls[entry.name, entry.layer.kind].append(entry)
        return dict(calls)

    def look_up(self, layers: Iterable[Layer]) -> list[LayerEntry | None]:
        """The entries of a part of the model, whose calls of a layer are matched with the table's in order."""
        calls, found = self.calls(), list[LayerEntry | None]()
        for layer in layers:
            left = calls.get((layer.name, layer.kind), [])
            found.append(left.pop(0) if len(left) > 1 else next(iter(left), None))
        return found


def _with_gates_apart(entries: list[LayerEntry]) -> list[list[LayerEntry]]:
    """A recurrence's two gates have one output for each head. Servers join them with each other, and with no more."""
    heights = {entry: entry.weight.shape[0] for entry in entries if entry.weight}
    least = min(heights.values(), default=0)
    gates = [entry for entry, height in heights.items() if height < least * _LEAST_HEAD_WIDTH]
    if [heights[entry] for entry in gates] != [least, least]:
        return [entries]
    return [[entry for entry in entries if entry not in gates], gates]
