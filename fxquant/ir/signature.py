"""How a call maps onto a graph's placeholders, and its results back."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from fxquant.ir.guards import Formula, Guard


class TensorType(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class Input:
    """One placeholder. Each of `dims` is a fixed size, or the name of a size that may vary."""

    name: str
    dtype: torch.dtype
    dims: tuple[int | str, ...]
    # For an input that a call may leave out: the value to fill it with, and the input whose shape it has.
    default: tuple[int, str] | None = None
    # Inputs agree on a dimension that they share, but at these axes a size of 1 stands for any.
    broadcasts: tuple[int, ...] = ()

    @property
    def marks_another(self) -> bool:
        """Whether this is a mask, or the like, whose sizes are another input's."""
        return self.default is not None or "mask" in self.name


@dataclass(frozen=True)
class Layout:
    """How one of the model's results lies in memory."""

    order: tuple[int, ...]  # its axes, from the largest stride to the smallest
    channels_last: tuple[int, ...]  # the same, where the pictures that came in had their channels last
    base: int | None = None  # what it shares memory with: a place among the inputs and then the results
    view: tuple[Formula, ...] | None = None  # its offset and strides, if it is shared or not dense
    is_base: bool = False  # it is that very tensor
    copies_strided: bool = False  # it shares an input's memory only if that is contiguous
    is_constant: bool = False  # no input's values reach it, so the graph may return a weight for it


@dataclass(frozen=True)
class Signature:
    """The inputs of a graph, in the order of its placeholders, and the structure of calls and results.

    `arguments` and `output` are the JSON-like trees of `models.trees`. A causal language model has
    neither: its graph is (input_ids, attention_mask, position_ids, logits_to_keep, *past) -> (logits,
    *present), where `past` and `present` pair up in order, each layer's keys before its values.
    """

    inputs: tuple[Input, ...]
    # Two assignments of sizes to the named dimensions, at which the graph is known to run. Every dimension
    # differs between the two, and no two dimensions agree in both. Any further ones are only for types, and
    # may be large: they tell apart the sizes inside the graph that the first two do not.
    probes: tuple[dict[str, int], ...]
    positional: tuple[str, ...] = ()  # the names that positional arguments take
    arguments: dict[str, Any] = field(default_factory=dict)
    defaults: dict[str, Any] = field(default_factory=dict)  # what arguments mean when they are left out
    output: Any = None
    guards: tuple[Guard, ...] = ()  # what the dimensions of each call must meet
    layouts: tuple[
        Layout | None, ...
    ] = ()  # of each result; None for a number, or one of the model's weights
    writes: tuple[int, ...] = ()  # the inputs that the model writes to; their new values are the last outputs
    is_causal_lm: bool = False
    cache_size: int = 0  # how many of the last inputs and outputs are KV-cache tensors

    @property
    def is_file(self) -> bool:
        """Whether inputs and outputs are the named tensors of a file, not the arguments of a `forward`."""
        return isinstance(self.output, dict) and "outputs" in self.output

    def input_types(self, probe: dict[str, int]) -> list[TensorType]:
        return [
            TensorType(tuple(probe[dim] if isinstance(dim, str) else dim for dim in entry.dims), entry.dtype)
            for entry in self.inputs
        ]
