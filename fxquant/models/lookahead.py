"""Decoding without PyTorch's share of each step.

Before its first layer, a decoder computes masks and RoPE angles with dozens of tiny operators, which would
cost a tenth of a small model's step. They do not depend on the tokens, so they are run once for many steps,
as if those were one call, and each step takes its slice.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence

import torch
from torch import Tensor, fx

from fxquant.compat.indices import checked_indices
from fxquant.ir.ops import aten
from fxquant.ir.program import Program, replaced_states
from fxquant.ir.signature import DecoderInputs
from fxquant.ir.types import axis_sizes, is_tensor, rank_of

STEPS_AHEAD = 32
Context = list[Tensor]  # what one call's layers read, apart from its tokens and its state


def extract(
    root: fx.GraphModule | dict[str, object],
    whole: fx.Graph,
    inputs: Sequence[fx.Node],
    outputs: Sequence[fx.Node],
) -> Callable[..., list[Tensor]]:
    """The part of a graph that goes from `inputs` to `outputs`, as a function. `root` has its weights and modules."""
    graph = fx.Graph()
    copies = {node: graph.placeholder(f"input_{index}") for index, node in enumerate(inputs)}
    needed = set(outputs)
    for node in reversed(whole.nodes):
        if node in needed and node not in copies:
            needed.update(node.all_input_nodes)
    for node in whole.nodes:
        if node in needed and node not in copies:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([copies[node] for node in outputs])
    return fx.GraphModule(root, graph).forward


class SplitDecoder:
    """A lowered decoder as `context(*DecoderInputs)`, which reads only the shape of the ids, and
    `body(ids, *cache, *replaced, *context) -> (logits, *replaced)`.

    `cache` is what the backend keeps for the state that is appended to, and `replaced` are the other state tensors.
    The body computes the nodes of `in_body` itself, though they may not depend on the tokens.
    """

    def __init__(
        self,
        program: Program,
        root: fx.GraphModule,
        cache: Sequence[fx.Node],
        in_body: Collection[fx.Node] = (),
    ) -> None:
        ids, *others = inputs = DecoderInputs.of(program.placeholders)
        replaced = replaced_states(program)
        given = [ids, *cache, *(nodes.past for nodes in replaced)]
        results = [*program.results, *(nodes.present for nodes in replaced)]
        late = set(given)
        for node in root.graph.nodes:
            reads_values = node.target is not aten.sym_size.int or node.args[0] is not ids
            if node.op == "call_module" or (reads_values and late.intersection(node.all_input_nodes)):
                late.add(node)
        # Sizes and constants are cheap, and differ between one step and many: the body makes its own.
        early: set[fx.Node] = set(others)
        for node in root.graph.nodes:
            if node.op == "call_function" and node not in late and node.all_input_nodes and is_tensor(node):
                early.add(node)
        early.difference_update(in_body)
        shared: dict[fx.Node, None] = {}
        seen, frontier = set(given), list(results)
        while frontier:
            node = frontier.pop()
            if node in early:
                shared[node] = None
            elif node not in seen:
                seen.add(node)
                frontier += node.all_input_nodes
        self._root, self._body_inputs, self.shared = root, [*given, *shared], list(shared)
        self.context, self.body = extract(root, root.graph, inputs, self.shared), self.up_to(results)
        kinds = {program.signature.probed(name): name for name in ("length", "total")}
        self.in_body = seen.difference(given)
        self.axes = [
            [
                (axis, kinds[axis_sizes(node, axis)])
                for axis in range(rank_of(node))
                if axis_sizes(node, axis) in kinds
            ]
            for node in shared
        ]

    def up_to(self, nodes: Sequence[fx.Node]) -> Callable[..., list[Tensor]]:
        """A function that is called like `body`, and gives the values of these nodes."""
        return extract(self._root, self._root.graph, self._body_inputs, nodes)

    def contexts(self, mask: Tensor, last_position: Tensor, steps: int) -> Iterator[list[Context]]:
        """Those of `steps` single tokens after the ones that `mask` covers, in runs that were computed together."""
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

    def unseen(self, mask: Tensor) -> Context:
        """What a step's context holds for a token that it must not see: one that is both later and masked."""
        zeros = mask.new_zeros(len(mask), 2)
        values = self.context(zeros, torch.cat([zeros[:, :1] + 1, zeros[:, 1:]], dim=1), zeros, zeros[0, :1])
        for index, axes in enumerate(self.axes):
            for axis, kind in axes:
                values[index] = values[index].narrow(axis, int(kind == "total"), 1)
        return list(values)

    def depends_on_last(self, inputs: DecoderInputs[Tensor]) -> bool:
        """Whether a prompt's last position changes what earlier tokens read, as where RoPE stretches to fit."""
        ones, positions = inputs.input_ids.new_ones(len(inputs.input_ids), 2), inputs.position_ids
        probe = positions[:, :1].clamp(min=1)  # position zero has no angle
        pairs = (torch.cat([probe, other], dim=1) for other in (probe, positions.amax(1, keepdim=True)))
        near, far = (self.context(ones, ones, pair, ones.new_zeros(1)) for pair in pairs)
        return not all(
            torch.equal(self._slice(a, axes, 0, 0), self._slice(b, axes, 0, 0))
            for a, b, axes in zip(near, far, self.axes, strict=True)
        )

    def _run(self, mask: Tensor, last_position: Tensor, count: int) -> Context:
        ones = mask.new_ones(len(mask), count)
        values = self.context(
            ones, torch.cat([mask, ones], dim=1), last_position + ones.cumsum(1), mask.new_zeros(1)
        )
        # One may be a view of a weight, whose memory a callback could move before the prepared calls run.
        return [value.clone() for value in values]

    def _following(
        self, mask: Tensor, last_position: Tensor, count: int, first: Context
    ) -> list[Context] | None:
        """Every step's slices but the first's, or None for a model whose steps cannot be taken together."""
        try:
            with checked_indices([mask]):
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
