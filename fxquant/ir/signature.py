"""How a call maps onto a graph's placeholders, and its results back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor

from fxquant.ir.guards import Formula, Guard, evaluate

Item = TypeVar("Item")
# Sparse attention chooses its tokens by an "index", with a row for each group of them. The "tail" has those of
# the last group, until it is full.
StateKind = Literal["key", "value", "conv", "recurrent", "index", "tail"]
KV_AXIS = 2  # keys and values are [batch, heads, tokens, width]
COUNTS = (
    "total+1"  # the length of sparse attention's mask, which counts the tokens up to each place from 0 on
)
GROWING_AXES: dict[StateKind, int] = {"key": KV_AXIS, "value": KV_AXIS, "index": 1}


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
    # For a timestep, which a call may give as one value for all of the batch: what the model makes of a Python number.
    number_dtype: torch.dtype | None = None

    @property
    def marks_another(self) -> bool:
        """Whether this is a mask, or the like, whose sizes are another input's."""
        return self.default is not None or "mask" in self.name


@dataclass(frozen=True)
class State:
    """A tensor that one step of a decoder returns (the *present*) and the next one takes (the *past*).

    Its first axis is the batch, and only that and `axis` vary in size. Before the first step it is zero.
    """

    name: str  # that of its input, which has its type
    layer: int
    kind: StateKind
    axis: int | None  # it grows along this with the tokens; None if each step replaces the tensor
    # A token sees only this many, itself included. The graph takes all the same, and earlier ones may be zeros.
    window: int | None = None
    stream: str = ""  # the name of an index and its tail
    group_size: int = 1  # the tokens that share one row of `axis`

    @property
    def place(self) -> tuple[int, StateKind, str]:
        """Where a cache keeps it."""
        return self.layer, self.kind, self.stream

    @property
    def dimension(self) -> str:
        """The name of the size of `axis`."""
        return "past" if self.group_size == 1 else f"past/{self.group_size}"

    def rows(self, tokens: int) -> int:
        return -(-tokens // self.group_size)


class DecoderInputs(NamedTuple, Generic[Item]):
    """What a causal language model's graph takes before its state: as tensors, placeholders or `Input`s."""

    input_ids: Item
    attention_mask: Item  # it covers the earlier steps' tokens too
    position_ids: Item
    logits_to_keep: Item

    @staticmethod
    def of(inputs: Sequence[Item]) -> DecoderInputs[Item]:
        return DecoderInputs(*inputs[: len(DecoderInputs._fields)])


def decoder_sizes(batch: int, length: int, past: int, kept: int) -> dict[str, int]:
    """The named dimensions of a causal language model's step."""
    return {"batch": batch, "length": length, "kept": kept, "past": past, "total": past + length}


@dataclass(frozen=True)
class Layout:
    """How one of the model's results lies in memory."""

    order: tuple[int, ...]  # its axes, from the largest stride to the smallest
    channels_last: tuple[int, ...]  # the same, where the images that came in had their channels last
    base: int | None = None  # what it shares memory with: a place among the inputs and then the results
    view: tuple[Formula, ...] | None = None  # its offset and strides, if it is shared or not dense
    is_base: bool = False  # it is that very tensor
    copies_strided: bool = False  # it shares an input's memory only if that is contiguous
    is_constant: bool = False  # no input's values reach it, so the graph may return a weight for it


@dataclass(frozen=True)
class Signature:
    """The inputs of a graph, in the order of its placeholders, and the structure of calls and results.

    `arguments` and `output` are the JSON-like trees of `models.trees`. A causal language model has
    neither: its graph is (*`DecoderInputs`, *past) -> (logits, *present). An encoder-decoder's step has state
    too, and starts with ids and their mask as well.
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
    # Of each result; None for a number, or one of the model's weights.
    layouts: tuple[Layout | None, ...] = ()
    writes: tuple[int, ...] = ()  # the inputs that the model writes to; their new values are the last outputs
    is_causal_lm: bool = False
    unread: tuple[str, ...] = ()  # keywords that calls may pass, and that the module never looks at
    has_diffusers_options: bool = False  # calls may ask for a tuple, and pass empty dicts of keywords
    states: tuple[State, ...] = ()  # the last inputs are their pasts, and the last outputs their presents

    @property
    def is_file(self) -> bool:
        """Whether inputs and outputs are the named tensors of a file, not the arguments of a `forward`."""
        return isinstance(self.output, dict) and "outputs" in self.output

    def input_types(self, probe: dict[str, int]) -> list[TensorType]:
        return [
            TensorType(tuple(probe[dim] if isinstance(dim, str) else dim for dim in entry.dims), entry.dtype)
            for entry in self.inputs
        ]

    def probed(self, dimension: str) -> tuple[int, ...]:
        """Its size at each probe, which is how types know it."""
        return tuple(probe[dimension] for probe in self.probes)

    def split_state(self, items: Sequence[Item]) -> tuple[list[Item], list[Item]]:
        """A graph's inputs or outputs, as the call's own and the state's."""
        start = len(items) - len(self.states)
        return list(items[:start]), list(items[start:])

    @property
    def state_inputs(self) -> list[Input]:
        return self.split_state(self.inputs)[1]

    def state_types(self, batch: int, past: int) -> list[TensorType]:
        """After `past` tokens."""
        return [
            TensorType(
                (batch, *[s.rows(past) if isinstance(dim, str) else dim for dim in e.dims[1:]]), e.dtype
            )
            for s, e in zip(self.states, self.state_inputs, strict=True)
        ]

    @property
    def derived(self) -> dict[str, Formula]:
        """A decoder's dimensions that follow from the others."""
        if not (self.states or self.is_causal_lm):
            return {}
        found: dict[str, Formula] = {"total": ("+", "past", "length")}
        if any(COUNTS in entry.dims for entry in self.inputs):
            found[COUNTS] = ("+", found["total"], 1)
        for state in self.states:
            if state.group_size > 1:
                found[state.dimension] = ("//", ("+", "past", state.group_size - 1), state.group_size)
        return found

    def complete(self, sizes: Mapping[str, int]) -> dict[str, int]:
        return {**sizes, **{name: evaluate(formula, sizes) for name, formula in self.derived.items()}}

    def initial_state(self, batch: int, device: torch.device) -> list[Tensor]:
        return [torch.zeros(shape, dtype=dtype, device=device) for shape, dtype in self.state_types(batch, 0)]

    def with_initial_state(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """A first step's inputs. They may lack the state, or have another program's: quantization changes its type."""
        own = list(inputs[: len(self.inputs) - len(self.states)])
        return own + self.initial_state(len(own[0]), own[0].device) if self.states else own
