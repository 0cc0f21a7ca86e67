"""The table of a whole model's layers, on which its plan is settled once, however the model is run."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from fxquant.ir.layers import Layer, LayerPlan, Quantizer
from fxquant.ir.metadata import Metadata
from fxquant.ir.program import Carried, Event
from fxquant.ir.signature import TensorType


class ActivationType(NamedTuple):
    shape: tuple[int | None, ...]  # None for a size that varies
    dtype: torch.dtype


@dataclass(eq=False)
class LayerEntry:
    """One call of a layer. Planning fills in `plan` and `scale_group`."""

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
    plan: LayerPlan = LayerPlan()
    scale_group: str | None = None  # equal for the layers that must share a tensor-wide scale

    @property
    def name(self) -> str:
        return self.layer.name

    @property
    def is_quantized(self) -> bool:
        plan = self.plan
        return bool(plan.weight or plan.bias or plan.output or any(plan.inputs))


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
    events: list[Event] = field(default_factory=list)  # what planning had to say

    @property
    def quantized(self) -> list[LayerEntry]:
        return [entry for entry in self.layers if entry.is_quantized]

    def fused_sets(self) -> list[list[LayerEntry]]:
        """Linear layers of one parent module that read the same value, such as q, k and v. Servers join them."""
        sets = collections.defaultdict(list)
        for entry in self.layers:
            if entry.layer.kind == "linear" and entry.layer.role is None and entry.reads is not None:
                sets[entry.reads, entry.name.rpartition(".")[0]].append(entry)
        return [entries for entries in sets.values() if len(entries) > 1]

    def look_up(self, names: Iterable[str]) -> list[LayerEntry | None]:
        """The entries of a part of the model, whose calls of a layer are matched with the table's in order."""
        calls: dict[str, collections.deque[LayerEntry]] = collections.defaultdict(collections.deque)
        for entry in self.layers:
            calls[entry.name].append(entry)
        found: list[LayerEntry | None] = []
        for name in names:
            left = calls[name]
            found.append(left.popleft() if len(left) > 1 else next(iter(left), None))
        return found
