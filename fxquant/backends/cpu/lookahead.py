"""Decoding without PyTorch's share of each step.

Before its first layer, a decoder computes masks and RoPE angles with dozens of tiny operators, which would
cost a tenth of a small model's step. They do not depend on the tokens, so they are run once for many steps,
as if those were one call, and each step takes its slice. The steps' native calls are prepared together too:
Python is several times slower just after the weights have swept it out of the CPU's caches.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx

from fxquant.backends.cpu.nodes import named_sizes
from fxquant.ir.ops import aten
from fxquant.ir.pattern import Op, match
from fxquant.ir.program import Program
from fxquant.ir.types import axis_sizes, is_tensor, rank_of
from fxquant.kernels.cache import KVCache

STEPS_AHEAD = 32


def _extract(root: fx.GraphModule, inputs: list[fx.Node], outputs: list[fx.Node]) -> fx.GraphModule:
    graph = fx.Graph()
    copies = {node: graph.placeholder(f"input_{index}") for index, node in enumerate(inputs)}
    needed = set(outputs)
    for node in reversed(root.graph.nodes):
        if node in needed and node not in copies:
            needed.update(node.all_input_nodes)
    for node in root.graph.nodes:
        if node in needed and node not in copies:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([copies[node] for node in outputs])
    return fx.GraphModule(root, graph)


def _only_partition(program: Program, root: fx.GraphModule) -> Any:
    """The call that goes from the very ids to the very logits, if there is one."""
    found = match(Op(aten.contiguous.default, Op(operator.getitem, "call", 0)), program.results[0])
    calls = [node for node in root.graph.nodes if node.op == "call_module" and node.target != "open_cache"]
    if found is None or calls != [found["call"]]:
        return None
    for user in program.placeholders[0].users:
        passes_on = user.target is aten.contiguous.default and list(user.users) == calls
        if not (passes_on or user.target in (aten.sym_size.int, "open_cache")):
            return None
    return calls[0]


class SplitDecoder:
    """A lowered decoder as `context(ids, mask, positions, keep)`, which reads only the shape of the ids, and
    `body(ids, cache, *context)`, which gives the logits."""

    def __init__(self, program: Program, root: fx.GraphModule) -> None:
        ids, *others = inputs = program.placeholders[:4]
        (cache,) = root.graph.find_nodes(op="call_module", target="open_cache")
        late = {ids, cache}
        for node in root.graph.nodes:
            reads_values = node.target is not aten.sym_size.int or node.args[0] is not ids
            if node.op == "call_module" or (reads_values and late.intersection(node.all_input_nodes)):
                late.add(node)
        # Sizes and constants are cheap, and differ between one step and many: the body makes its own.
        early: set[fx.Node] = set(others)
        for node in root.graph.nodes:
            if node.op == "call_function" and node not in late and node.all_input_nodes and is_tensor(node):
                early.add(node)
        shared: dict[fx.Node, None] = {}
        seen, frontier = {ids, cache}, [program.results[0]]
        while frontier:
            node = frontier.pop()
            if node in early:
                shared[node] = None
            elif node not in seen:
                seen.add(node)
                frontier += node.all_input_nodes
        self.context = _extract(root, inputs, list(shared)).forward
        self.body = _extract(root, [ids, cache, *shared], program.results[:1]).forward
        self.stretch = _only_partition(program, root)
        if self.stretch is not None:
            self.function: Any = root.get_submodule(self.stretch.target).function
            self.arguments = _extract(root, [ids, cache, *shared], list(self.stretch.args)).forward
        kinds = {named_sizes(program, name): name for name in ("length", "total")}
        self.axes = [
            [
                (axis, kinds[axis_sizes(node, axis)])
                for axis in range(rank_of(node))
                if axis_sizes(node, axis) in kinds
            ]
            for node in shared
        ]

    def steps(
        self, tokens: Tensor, cache: KVCache, mask: Tensor, last_position: Tensor, count: int
    ) -> Iterator[Tensor]:
        """The logits of up to `count` steps after those that `mask` covers. Each step reads what the dense
        [batch, 1] tensor `tokens` then holds, and may overwrite the logits of the one before."""
        results = None
        for contexts in self._contexts(mask, last_position, count):
            if self.stretch is None:
                for context in contexts:
                    cache.open(1)
                    (logits,) = self.body(tokens, cache, *context)
                    cache.close()
                    yield logits
                continue
            cache.open(len(contexts))  # it must not move under the prepared calls
            calls, length = [], cache.length
            for context in contexts:
                cache.open(1)
                calls.append(self.function.prepare(self.arguments(tokens, cache, *context), results))
                results = calls[-1].results
                cache.close()
            cache.length = length
            for call in calls:
                (logits,) = call.run()
                cache.length += 1
                yield logits

    def _contexts(self, mask: Tensor, last_position: Tensor, steps: int) -> Iterator[list[list[Tensor]]]:
        ahead = STEPS_AHEAD
        while steps > 0:
            count = min(ahead, steps)
            first = self._run(mask, last_position, 1)
            following = self._following(mask, last_position, count, first) if count > 1 else []
            if following is None:
                ahead, count = 1, 1
            yield [first, *(following or ())]
            mask = torch.cat([mask, mask.new_ones(len(mask), count)], dim=1)
            last_position, steps = last_position + count, steps - count

    def _run(self, mask: Tensor, last_position: Tensor, count: int) -> list[Tensor]:
        ones = mask.new_ones(len(mask), count)
        values = self.context(
            ones, torch.cat([mask, ones], dim=1), last_position + ones.cumsum(1), mask.new_zeros(1)
        )
        # One may be a view of a weight, whose memory a callback could move before the prepared calls run.
        return [value.clone() for value in values]

    def _following(self, mask: Tensor, last_position: Tensor, count: int, first: list[Tensor]) -> Any:
        """Every step's slices but the first's, or None for a model whose steps cannot be taken together."""
        try:
            together = self._run(mask, last_position, count)
        except (IndexError, RuntimeError):  # a later position may be past the end of a table
            return None
        columns = []
        for value, axes, expected in zip(together, self.axes, first, strict=True):
            steps = [self._slice(value, axes, mask.shape[1], step) for step in range(count)]
            if steps[0].shape != expected.shape or not torch.equal(steps[0], expected):
                return None
            columns.append(steps[1:])
        return [list(step) for step in zip(*columns, strict=True)]

    @staticmethod
    def _slice(value: Tensor, axes: list[tuple[int, str]], past: int, step: int) -> Tensor:
        for axis, kind in axes:
            value = (
                value.narrow(axis, step, 1) if kind == "length" else value.narrow(axis, 0, past + step + 1)
            )
        return value.contiguous()
