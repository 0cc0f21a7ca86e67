"""The steps of a lowered causal language model, on a KV cache that grows in place.

Where one native call goes from the ids to the logits, the calls of many steps are prepared together: Python is
several times slower just after the weights have swept it out of the CPU's caches.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Iterable, Iterator, Sequence

from torch import Tensor, fx
from transformers import DynamicCache

from fxquant.backends.cpu.attention import OPEN_CACHE, OpenCache
from fxquant.backends.cpu.nodes import index_of
from fxquant.backends.cpu.partition import Partition
from fxquant.ir.ops import aten
from fxquant.ir.pattern import Op, match
from fxquant.ir.program import Program, replaced_states
from fxquant.ir.signature import DecoderInputs, decoder_sizes
from fxquant.kernels.cache import KVCache
from fxquant.models.decoding import DecodingLoop
from fxquant.models.lookahead import Context, SplitDecoder

# Room is made for at most this many new tokens at first, as max_length is often far beyond the real end.
_FIRST_ROOM = 256
# A longer prompt is read in pieces, or its mask would grow with the square of its length.
CHUNK_TOKENS = 512


class LoweredCausalLM(DecodingLoop):
    @functools.cached_property
    def _decoder(self) -> _NativeDecoder:
        return _NativeDecoder(self.program, self.graph_module)

    @property
    def has_own_steps(self) -> bool:
        return self.takes_windows and all(s.kind != "index" for s in self.program.signature.states)

    @property
    def takes_windows(self) -> bool:
        return OPEN_CACHE in self.program.modules

    def start_decoding(
        self, past: Sequence[Tensor], fresh: int, steps: int, *, is_bounded: bool
    ) -> contextlib.nullcontext[_NativeDecoding]:
        return contextlib.nullcontext(_NativeDecoding(self._decoder, past, steps, is_bounded))

    def store_state(self, cache: DynamicCache, present: Sequence[Tensor], length: int) -> None:
        super().store_state(cache, present, length)
        if KVCache.overlaps_earlier(present):
            super().store_state(cache, [tensor.clone() for tensor in present], length)


class _NativeDecoder:
    def __init__(self, program: Program, root: fx.GraphModule) -> None:
        (cache,) = root.graph.find_nodes(op="call_module", target=OPEN_CACHE)
        opener = program.modules[OPEN_CACHE]
        assert isinstance(opener, OpenCache)
        self.layout, self.states = opener.layout, program.signature.states
        self.guards = program.signature.guards
        self.split = SplitDecoder(program, root, [cache])
        self.only_call = _only_call(program, root)
        if self.only_call is not None:
            partition = root.get_submodule(str(self.only_call.target))
            assert isinstance(partition, Partition)
            self.function = partition.function
            sources = self.only_call.all_input_nodes
            self.arguments = self.split.up_to(sources)
            self.logits_at = index_of(program.results[0].args[0])
            # For each replaced state, its place among the call's arguments and among its results.
            self.updates = [
                (sources.index(_passed_on(nodes.past)), index_of(nodes.present))
                for nodes in replaced_states(program)
            ]


def _passed_on(past: fx.Node) -> fx.Node:
    """A state, or the view of it that is all that is read."""
    users = list(past.users)
    return users[0] if [user.target for user in users] == [aten.unsqueeze.default] else past


def _only_call(program: Program, root: fx.GraphModule) -> fx.Node | None:
    """The call that goes from the very ids to the very logits, if there is one and no other node touches a state."""
    found = match(Op(aten.contiguous.default, Op(operator.getitem, "call")), program.results[0])
    calls = [node for node in root.graph.nodes if node.op == "call_module" and node.target != OPEN_CACHE]
    if found is None or calls != [found["call"]]:
        return None
    for nodes in replaced_states(program):
        is_result = match(Op(operator.getitem, calls[0]), nodes.present) is not None
        if not is_result or list(_passed_on(nodes.past).users) != calls:
            return None
    for user in DecoderInputs.of(program.placeholders).input_ids.users:
        passes_on = user.target is aten.contiguous.default and list(user.users) == calls
        if not (passes_on or user.target in (aten.sym_size.int, OPEN_CACHE)):
            return None
    return calls[0]


class _NativeDecoding:
    """A `models.decoding.Decoding`. The kernels keep the keys and values; any other state stays tensors."""

    def __init__(self, decoder: _NativeDecoder, past: Sequence[Tensor], steps: int, is_bounded: bool) -> None:
        self.decoder, self.split, self.is_bounded = decoder, decoder.split, is_bounded
        pairs = list(zip(decoder.states, past, strict=True))
        self.replaced = [tensor for state, tensor in pairs if state.axis is None]
        self.appended = [tensor for state, tensor in pairs if state.axis is not None]
        self.room = min(steps, _FIRST_ROOM)

    def prefill(self, inputs: DecoderInputs[Tensor]) -> Tensor:
        ids, mask, positions, kept = inputs
        fresh, past = ids.shape[1], mask.shape[1] - ids.shape[1]
        size = CHUNK_TOKENS if self._takes_chunks(inputs) else fresh
        self.cache = KVCache.resume(self.decoder.layout, self.appended, past, size, fresh + self.room)
        self.appended = []
        for start in range(0, fresh, size):
            stop = min(start + size, fresh)
            chunk, last = ids[:, start:stop], kept if size == fresh else kept.new_full([1], stop - start - 1)
            self.cache.open(stop - start)
            context = self.split.context(chunk, mask[:, : past + stop], positions[:, start:stop], last)
            logits = self._step(chunk, context)
        return logits

    def _takes_chunks(self, inputs: DecoderInputs[Tensor]) -> bool:
        (batch, fresh), total = inputs.input_ids.shape, inputs.attention_mask.shape[1]
        if fresh <= CHUNK_TOKENS or self.split.depends_on_last(inputs):
            return False
        pasts = range(total - fresh, total, CHUNK_TOKENS)
        sizes = [decoder_sizes(batch, min(CHUNK_TOKENS, total - past), past, 1) for past in pasts]
        return all(guard.holds(chunk) for guard in self.decoder.guards for chunk in sizes)

    def _slide(self) -> None:
        if self.is_bounded:
            self.cache.slide()

    def _step(self, ids: Tensor, context: Context) -> Tensor:
        logits, *self.replaced = self.split.body(ids, self.cache, *self.replaced, *context)
        self.cache.close()
        return logits

    def steps(self, tokens: Tensor, mask: Tensor, last_position: Tensor, count: int) -> Iterator[Tensor]:
        runs = self.split.contexts(mask, last_position, count)
        return self._prepared(tokens, runs) if self.decoder.only_call else self._one_by_one(tokens, runs)

    def _one_by_one(self, tokens: Tensor, runs: Iterable[list[Context]]) -> Iterator[Tensor]:
        for contexts in runs:
            self._slide()
            for context in contexts:
                self.cache.open(1)
                yield self._step(tokens, context)

    def _prepared(self, tokens: Tensor, runs: Iterable[list[Context]]) -> Iterator[Tensor]:
        cache, decoder, replaced = self.cache, self.decoder, self.replaced
        spare = last = None
        for contexts in runs:
            self._slide()
            cache.open(len(contexts))  # it must not move under the prepared calls
            calls, length = [], cache.length
            for context in contexts:
                cache.open(1)
                call = decoder.function.prepare(decoder.arguments(tokens, cache, *replaced, *context), spare)
                cache.close()
                results = call.results
                replaced = [results.outputs[index] for _, index in decoder.updates]
                calls.append((call, replaced))
                # Where a step cannot overwrite the state that it reads, two sets of results take turns.
                is_in_place = results is last or all(
                    results.plan.may_overwrite(*at) for at in decoder.updates
                )
                spare, last = results if is_in_place else last, results
            cache.length = length
            for call, present in calls:
                logits = call.run()[decoder.logits_at]
                self.replaced = present
                cache.length += 1
                yield logits

    def state(self) -> tuple[list[Tensor], int]:
        self._slide()
        appended, replaced = iter(self.cache.tensors()), iter(self.replaced)
        return [
            next(replaced if s.axis is None else appended) for s in self.decoder.states
        ], self.cache.length
