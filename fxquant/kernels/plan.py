"""Plans: lists of native steps for one set of input shapes, with every buffer placed in advance.

Operators describe their work to a `PlanBuilder` in terms of `View`s, checking shapes as they go. A call then only
fills in a few addresses, so all the checking is paid for once for each shape.
"""

from __future__ import annotations

import functools
import math
from array import array
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from fxquant.errors import InputError
from fxquant.kernels import layout
from fxquant.kernels.build import Library
from fxquant.kernels.layout import C, Encoded, Fields
from fxquant.kernels.memory import ALIGNMENT, Block, address_of, plain, round_up, workspace
from fxquant.numerics.strides import extent


class PlanSlot(NamedTuple):
    """A word that is filled in on each call."""

    number: int


_WORKSPACE = 1  # slot 0 always holds zero


@dataclass(eq=False)
class Buffer:
    nbytes: int
    slot: int | None = None  # for an input or an output
    block: Block | None = None  # for a constant
    first_step: int = -1
    last_step: int = -1
    start: int = 0  # in the workspace
    updates: Buffer | None = None  # one that its first step may overwrite with it


class View(NamedTuple):
    buffer: Buffer
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    def through(self, function: Callable[[Tensor], Tensor | Sequence[Tensor]]) -> Any:
        """The result of one of PyTorch's view operators, which also checks its arguments."""
        room = torch.empty(self.offset + extent(self.shape, self.strides), device="meta")
        result = function(room.as_strided(self.shape, self.strides, self.offset))

        def wrap(x: Tensor) -> View:
            return View(self.buffer, self.dtype, tuple(x.shape), x.stride(), int(x.storage_offset()))

        return wrap(result) if isinstance(result, Tensor) else [wrap(part) for part in result]

    def permute(self, *order: int) -> View:
        shape, strides = (tuple(values[axis] for axis in order) for values in (self.shape, self.strides))
        return View(self.buffer, self.dtype, shape, strides, self.offset)

    def expand(self, shape: Sequence[int]) -> View:
        return self if self.shape == tuple(shape) else self.through(lambda x: x.expand(shape))

    def is_dense(self) -> bool:
        axes = zip(self.shape, self.strides, dense_strides(self.shape), strict=True)
        return 0 in self.shape or all(size == 1 or stride == dense for size, stride, dense in axes)

    def row_stride(self) -> int | None:
        """The distance between rows, if this is a matrix with dense rows once leading axes are merged."""
        if self.shape[-1] > 1 and self.strides[-1] != 1:
            return None
        outer = [(n, step) for n, step in zip(self.shape[:-1], self.strides, strict=False) if n != 1]
        if any(far != n * near for (_, far), (n, near) in zip(outer, outer[1:], strict=False)):
            return None
        return outer[-1][1] if outer else self.shape[-1]


Pointer = PlanSlot | View | Block | Tensor
Templates = dict[Hashable, Encoded]


class Operator(Protocol):
    @property
    def plan(self) -> Callable[..., object]:
        """`plan(builder, *arguments)` adds the steps, and returns a `View`, a number, or a list of these."""


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * max(shape[axis], 1)
    return tuple(strides)


def constant(x: Tensor) -> View:
    """A copy of `x` that any number of plans may read."""
    return View(Buffer(0, block=Block.of(x)), x.dtype, tuple(x.shape), dense_strides(x.shape))


class PlanBuilder:
    def __init__(self, library: Library, templates: Templates | None = None) -> None:
        """Plans that share `templates` encode each operator's settings once, and share its small constants."""
        self.library = library
        self.templates = {} if templates is None else templates
        self.words: list[int] = []
        self.deferred: list[tuple[int, Pointer]] = []
        self.slots = _WORKSPACE + 1
        self.steps = 0

    def slot(self) -> PlanSlot:
        self.slots += 1
        return PlanSlot(self.slots - 1)

    def input(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> View:
        return View(Buffer(0, slot=self.slot().number), dtype, tuple(shape), tuple(strides))

    def empty(self, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> View:
        return View(Buffer(math.prod(shape) * dtype.itemsize), dtype, tuple(shape), dense_strides(shape))

    def emit(self, kind: str, fields: Fields, template: Encoded | None = None) -> None:
        """Adds a step. A pointer is given as a `View`, a `Block`, or a small tensor, which is copied."""
        words, deferred = layout.encode(f"{kind}_step", fields, template)
        self.words.append(getattr(C, f"STEP_{kind.upper()}"))
        for index, value in deferred:
            self.deferred.append((len(self.words) + index, value))
            if isinstance(value, View):
                value.buffer.last_step = self.steps
                if value.buffer.first_step < 0:
                    value.buffer.first_step = self.steps
        self.words += words
        self.steps += 1

    def template(self, kind: str, fields: Callable[..., Fields], *arguments: Hashable) -> Encoded:
        """The part of a step that other plans have too. `fields(builder, *arguments)` is asked only once."""
        if (key := (fields, *arguments)) not in self.templates:
            words, deferred = layout.encode(f"{kind}_step", fields(self, *arguments))
            blocks = [(index, Block.of(x) if isinstance(x, Tensor) else x) for index, x in deferred]
            self.templates[key] = Encoded(words, blocks)
        return self.templates[key]


def _place(buffers: list[Buffer]) -> int:
    """Gives each temporary the first gap that is free for its lifetime, and returns the bytes used."""
    live: list[Buffer] = []
    total = 0
    for buffer in buffers:
        live = sorted((b for b in live if b.last_step >= buffer.first_step), key=lambda b: b.start)
        for other in live:
            if buffer.start + buffer.nbytes <= other.start:
                break
            buffer.start = round_up(other.start + other.nbytes, ALIGNMENT)
        live.append(buffer)
        total = max(total, round_up(buffer.start + buffer.nbytes, ALIGNMENT))
    return total


class Schedule:
    """Finished steps. A plan holds no state between calls, so any number of threads may run it at once."""

    def __init__(
        self, builder: PlanBuilder, outputs: Sequence[View | int], inputs: Sequence[object] = ()
    ) -> None:
        """Each output is a number, or a view of a buffer that `builder.empty` made."""
        self.library = builder.library
        self._buffers = [[x.buffer if isinstance(x, View) else None for x in xs] for xs in (inputs, outputs)]
        views = [output for output in outputs if isinstance(output, View)]
        owners = {view.buffer: view for view in views}
        for buffer in owners:
            buffer.slot = builder.slot().number
        self.allocations = [
            (buffer.nbytes // view.dtype.itemsize, view.dtype) for buffer, view in owners.items()
        ]
        order = {buffer: index for index, buffer in enumerate(owners)}
        self.outputs = [
            (order[out.buffer], out.shape, out.strides, out.offset) if isinstance(out, View) else out
            for out in outputs
        ]
        used = {value.buffer: None for _, value in builder.deferred if isinstance(value, View)}
        self.temporary_bytes = _place([b for b in used if b.slot is None and b.block is None])
        self.constants: list[Block] = []  # kept alive, as the steps hold their addresses
        self.words = array("q", builder.words)
        self.sources = array("h", bytes(2 * len(self.words)))
        for index, value in builder.deferred:
            self.sources[index], self.words[index] = self._resolve(value)
        self.scratch_bytes = self.library.native.fxq_scratch_bytes(*self.words.buffer_info())

    def _resolve(self, value: Pointer) -> tuple[int, int]:
        if isinstance(value, PlanSlot):
            return value.number, 0
        if isinstance(value, (Block, Tensor)):
            self.constants.append(value if isinstance(value, Block) else Block.of(value))
            return 0, self.constants[-1].address
        buffer, offset = value.buffer, value.offset * value.dtype.itemsize
        if buffer.block is not None:
            return 0, self._resolve(buffer.block)[1] + offset
        return (_WORKSPACE, buffer.start + offset) if buffer.slot is None else (buffer.slot, offset)

    def may_overwrite(self, source: int, output: int) -> bool:
        """Whether that input may be the very tensor that this output is written to."""
        read, written = self._buffers[0][source], self._buffers[1][output]
        if read is None or written is None:
            return False
        return read.last_step < written.first_step + (written.updates is read)

    def allocate(self) -> Results:
        # Under a mode or a transform, even a new tensor may have no memory.
        blocks = [plain(torch.empty(count, dtype=dtype, device="cpu")) for count, dtype in self.allocations]
        storages: list[torch.UntypedStorage] = []
        addresses = [address_of(block, storages) for block in blocks]
        outputs = [
            blocks[out[0]].as_strided(*out[1:]) if isinstance(out, tuple) else out for out in self.outputs
        ]
        return Results(self, outputs, addresses, storages)


class Results(NamedTuple):
    """Room for a plan's outputs."""

    plan: Schedule
    outputs: list[Any]
    addresses: list[int]
    storages: list[torch.UntypedStorage]


class BoundSchedule:
    """A plan with every address settled. Only the thread that made it may run it."""

    def __init__(self, results: Results, inputs: Iterable[int] = (), held: object = None) -> None:
        """`inputs` fills the slots that the builder gave out, and `held` keeps their memory alive."""
        plan, threads = results.plan, min(results.plan.library.threads(), C.MAX_THREADS)
        memory = workspace(plan.temporary_bytes + threads * plan.scratch_bytes)
        slots = array("q", (0, memory.address))
        slots.extend(inputs)
        slots.extend(results.addresses)
        self.results, self._held = results, (held, memory, slots)
        self._run = functools.partial(
            plan.library.native.fxq_run,
            plan.words.buffer_info()[0],
            *plan.sources.buffer_info(),
            slots.buffer_info()[0],
            slots[_WORKSPACE] + plan.temporary_bytes,
            plan.scratch_bytes,
            threads,
            plan.library.thread_pool,
        )

    def run(self) -> list[Any]:
        status = self._run()
        if status == 1:
            raise OutOfRangeError("An index is out of range for an embedding: check the ids and positions.")
        if status:
            raise RuntimeError("PyTorch's thread pool could not run fxquant's kernels.")
        return self.results.outputs


class OutOfRangeError(InputError, IndexError):
    """What PyTorch's embedding reports as an IndexError."""
