"""The steps of a lowered causal language model, on a static cache and as a CUDA graph.

The prompt goes through the model's ordinary graph. Its state then moves into the buffers of a `_Workspace`, whose
step is recorded once and replayed for every token, in later calls too.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import threading
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from fxquant.backends.gpu import trials
from fxquant.backends.gpu.static_step import NotStaticError, StaticStep
from fxquant.compat import cuda_graphs
from fxquant.compat.torch_api import operator_name
from fxquant.errors import first_line, warn
from fxquant.ir import ops
from fxquant.ir.program import Event, Program
from fxquant.ir.signature import KV_AXIS, DecoderInputs
from fxquant.models.decoding import GPU_GENERATOR, DecodingLoop
from fxquant.models.lookahead import Context
from fxquant.runs.modes import plain_modes

# Room is made for at least this many tokens, and at first for no more new ones: max_length is often far beyond the end.
_ROOM = 256
# What is kept between calls. A larger cache takes so long to fill that a new recording does not count.
_IDLE_BYTES, _IDLE_COUNT = 1 << 30, 8
_BUILDING = threading.Lock()
_EITHER = "a static cache or a CUDA graph"
_UNUSUAL_CALL = (
    "this call needs transformers' own loop, as beams, drafts, hooks, a chunked prompt and use_cache=False do"
)


class GraphedCausalLM(DecodingLoop):
    @functools.cached_property
    def _decoder(self) -> _Decoder | None:
        try:
            with plain_modes():
                return _Decoder(self.program)
        except NotStaticError as error:
            _report(self.program, _EITHER, str(error))
            return None

    @property
    def has_own_steps(self) -> bool:
        with _BUILDING:
            return self._decoder is not None

    def prepare_inputs_for_generation(self, input_ids: Tensor, *args: object, **kwargs: object) -> object:
        """Only transformers' own loops come here."""
        if vars(self).get("_decoder", True) is not None:
            _report(self.program, _EITHER, _UNUSUAL_CALL)
        return super().prepare_inputs_for_generation(input_ids, *args, **kwargs)

    @contextlib.contextmanager
    def start_decoding(
        self, past: Sequence[Tensor], fresh: int, steps: int, *, is_bounded: bool
    ) -> Iterator[_Decoding]:
        decoder = self._decoder
        assert decoder is not None
        decoding = _Decoding(decoder, self.run_graph, past, is_bounded)
        del past
        yield decoding
        if decoding.workspace is not None:
            decoder.keep(decoding.workspace)


def _report(program: Program, lacking: str, cause: str) -> None:
    event = Event("generate", "fallback", f"without {lacking}", cause)
    if event not in program.events:
        program.events.append(event)
        warn(f"generate() runs without {lacking}, which is several times slower: {cause}.")


class _Decoder:
    """What all of a model's generations share."""

    def __init__(self, program: Program) -> None:
        self.program, self.step = program, StaticStep(program)
        self.records = cuda_graphs.can_record(program.device)
        self._is_checked = False
        self._idle: list[_Workspace] = []
        self._lock = threading.Lock()

    def workspace(self, mask: Tensor, least: int, most: int, is_bounded: bool) -> _Workspace:
        """With room for `least` tokens of the `most` that there may be. It is the caller's until it is kept."""
        capacity = min(1 << (least - 1).bit_length(), most)
        capacity += -capacity % _ROOM
        largest = 2 * capacity if self.step.reads_whole_buffers else math.inf
        with self._lock:
            for idle in reversed(self._idle):
                if (len(idle.ids), idle.is_bounded) == (
                    len(mask),
                    is_bounded,
                ) and least <= idle.capacity <= largest:
                    self._idle.remove(idle)
                    return idle
        with plain_modes():
            return _Workspace(self, mask, capacity, is_bounded)

    def keep(self, workspace: _Workspace) -> None:
        with self._lock:
            if workspace.nbytes <= _IDLE_BYTES:
                self._idle.append(workspace)
            while len(self._idle) > _IDLE_COUNT or sum(idle.nbytes for idle in self._idle) > _IDLE_BYTES:
                del self._idle[0]

    def take_first_step(self, workspace: _Workspace) -> Tensor:
        """It compiles the kernels, and shows whether the step can be recorded. The model's first recording takes
        that step again, and must agree."""
        if not self.records:
            workspace.run()
            return workspace.logits
        before = None if self._is_checked else [x.clone() for x in workspace.changing()]
        with cuda_graphs.HostWatch(self.program.device, ops.REFERENCE) as watch:
            workspace.run()
        logits = workspace.logits
        if watch.found:
            self._stop_recording(f"{operator_name(watch.found[0])} makes the host take part in each step")
            return logits
        replay = self._record(workspace.run)
        if replay and (before is None or self._agrees(workspace, replay, before, logits)):
            workspace.replay = replay
        return logits

    def _record(self, run: Callable[[], None]) -> Callable[[], None] | None:
        try:
            with GPU_GENERATOR:
                return cuda_graphs.record(run, self.program.device)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            self._stop_recording(f"its step could not be recorded ({first_line(error)})")
            return None

    def _agrees(
        self, workspace: _Workspace, replay: Callable[[], None], before: Sequence[Tensor], logits: Tensor
    ) -> bool:
        workspace.rewind(before)
        replay()
        self._is_checked = trials.is_close(*(x.nan_to_num(0, 0, 0) for x in (workspace.logits, logits)))
        if not self._is_checked:
            self._stop_recording("its recorded step gives other logits")
            workspace.rewind(before)
            workspace.run()
        return self._is_checked

    def _stop_recording(self, cause: str) -> None:
        self.records = False
        _report(self.program, "a CUDA graph", cause)


class _Workspace:
    """Every tensor that a step reads or writes. None of them ever moves.

    A window that the kernel appends to is a ring, if it `is_bounded`: token t is at t modulo the buffer's length.
    """

    def __init__(self, decoder: _Decoder, mask: Tensor, capacity: int, is_bounded: bool) -> None:
        step, batch = decoder.step, len(mask)
        self.step, self.capacity, self.is_bounded = step, capacity, is_bounded
        self.ids, self.length = mask.new_zeros(batch, 1), mask.new_zeros(1)
        self.state: list[Tensor] = []
        types = decoder.program.signature.state_types(batch, capacity)
        for entry, (shape, dtype) in zip(step.states, types, strict=True):
            if is_bounded and entry.window and entry in step.in_kernel:
                shape = (*shape[:KV_AXIS], min(entry.window, capacity), *shape[KV_AXIS + 1 :])
            self.state.append(mask.new_empty(shape, dtype=dtype))
        self.unseen = step.split.unseen(mask)
        self.context = [
            value.repeat([capacity if (axis, "total") in axes else 1 for axis in range(value.dim())])
            for value, axes in zip(self.unseen, step.split.axes, strict=True)
        ]
        pairs = list(zip(step.states, self.state, strict=True))
        self.buffers = [x for entry, x in pairs if entry.axis is not None]
        self.replaced = [x for entry, x in pairs if entry.axis is None]
        self.nbytes = sum(tensor.nbytes for tensor in self.state)
        self.logits = torch.empty(0)
        self.replay: Callable[[], None] | None = None

    def load(self, state: Sequence[Tensor], length: int) -> None:
        self.length.fill_(length)
        for static, unseen in zip(self.context, self.unseen, strict=True):
            static.copy_(unseen)
        for entry, buffer, tensor in zip(self.step.states, self.state, state, strict=True):
            if entry.axis is not None and entry not in self.step.in_kernel:
                buffer.zero_()  # no mask hides an infinity
            if entry.axis is not None and length > (slots := buffer.shape[entry.axis]):
                buffer.copy_(tensor.narrow(entry.axis, -slots, slots).roll(length, entry.axis))
            else:
                _corner(buffer, tensor.shape).copy_(tensor)

    def filled(self, length: int) -> list[Tensor]:
        """The state, with its tokens in their order."""
        pairs = zip(self.step.states, self.state, strict=True)
        return [x if entry.axis is None else _in_order(x, entry.axis, length) for entry, x in pairs]

    def set_context(self, context: Context) -> None:
        for static, value in zip(self.context, context, strict=True):
            _corner(static, value.shape).copy_(value)

    def run(self) -> None:
        inputs = (self.ids, self.length, *self.buffers, *self.replaced, *self.context)
        self.logits, *presents = self.step.split.body(*inputs)
        storages = {x.untyped_storage().data_ptr() for x in self.replaced}
        presents = [x.clone() if x.untyped_storage().data_ptr() in storages else x for x in presents]
        for past, present in zip(self.replaced, presents, strict=True):
            past.copy_(present)
        self.length += 1

    def changing(self) -> list[Tensor]:
        """What must be put back to take a step again. An append only writes its slot anew."""
        return [self.length, *self.replaced]

    def rewind(self, before: Sequence[Tensor]) -> None:
        for tensor, old in zip(self.changing(), before, strict=True):
            tensor.copy_(old)


def _in_order(ring: Tensor, axis: int, length: int) -> Tensor:
    return ring.roll(-length, axis) if length > ring.shape[axis] else ring.narrow(axis, 0, length)


def _corner(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x if x.shape == shape else x[tuple(map(slice, shape))]


class _Decoding:
    """A `models.decoding.Decoding`."""

    def __init__(
        self,
        decoder: _Decoder,
        run_graph: Callable[[Sequence[Tensor]], Sequence[Tensor]],
        past: Sequence[Tensor],
        is_bounded: bool,
    ) -> None:
        self.decoder, self.run_graph, self.is_bounded = decoder, run_graph, is_bounded
        self.workspace: _Workspace | None = None
        self.tensors, self.length = list(past), 0  # the state, until a workspace has it

    def prefill(self, inputs: DecoderInputs[Tensor]) -> Tensor:
        logits, *self.tensors = self.run_graph([*inputs, *self.tensors])
        self.length = inputs.attention_mask.shape[1]
        return logits

    def steps(self, tokens: Tensor, mask: Tensor, last_position: Tensor, count: int) -> Iterator[Tensor]:
        end = self.length + count
        contexts = itertools.chain.from_iterable(self.decoder.step.split.contexts(mask, last_position, count))
        if count:
            self._prepare(next(contexts), mask, end)
        while self.length < end:
            logits = self._step(tokens)
            self.length += 1
            if self.length < end:  # while the GPU is busy with this step
                self._prepare(next(contexts), mask, end)
            yield logits

    def _prepare(self, context: Context, mask: Tensor, end: int) -> None:
        old = self.workspace
        if old is None or old.capacity == self.length:
            self.workspace = self.decoder.workspace(mask, min(self.length + _ROOM, end), end, self.is_bounded)
            self.workspace.load(self.tensors if old is None else old.filled(self.length), self.length)
            self.tensors = []
        assert self.workspace is not None
        self.workspace.set_context(context)

    def _step(self, tokens: Tensor) -> Tensor:
        workspace = self.workspace
        assert workspace is not None
        workspace.ids.copy_(tokens, non_blocking=True)
        if workspace.replay is not None:
            workspace.replay()
            return workspace.logits
        with plain_modes():
            return self.decoder.take_first_step(workspace)

    def state(self) -> tuple[list[Tensor], int]:
        if self.workspace is None:
            return self.tensors, self.length
        tensors = [x.clone(memory_format=torch.contiguous_format) for x in self.workspace.filled(self.length)]
        # This waits for the copies, before a call on another stream can take the workspace.
        return tensors, int(self.workspace.length)
