"""Where only some tokens' logits are wanted, the layers after the last attention need only those tokens."""

from __future__ import annotations

from torch import fx

from fxquant.analysis.casts import holds_floats
from fxquant.backends.cpu.nodes import insert_native, native_nodes, operator_of
from fxquant.ir.program import Program
from fxquant.ir.types import SAMPLES, axis_sizes, rank_of, samples_of
from fxquant.kernels.elementwise import Map
from fxquant.kernels.linear import Gather, Linear, Normalize


def pick_early(program: Program) -> None:
    if not program.signature.is_causal_lm:
        return
    for node, gather in native_nodes(program, Gather):
        rows, picks = node.all_input_nodes
        if rank_of(rows) != 3 or rank_of(picks) != 1:
            continue
        moved = {node}
        for source in reversed(program.graph.nodes):
            if source.users and moved.issuperset(source.users) and _acts_on_rows(source, rows):
                moved.add(source)
        _gather_before(program, sorted(moved - {node}), node, gather)


def _acts_on_rows(node: fx.Node, like: fx.Node) -> bool:
    if not isinstance(operator_of(node), (Linear, Normalize, Map)):
        return False
    leading = [axis_sizes(like, axis) for axis in range(2)]
    return all(
        holds_floats(x) and rank_of(x) == 3 and [axis_sizes(x, axis) for axis in range(2)] == leading
        for x in (node, *node.all_input_nodes)
    )


def _gather_before(program: Program, moved: list[fx.Node], node: fx.Node, gather: Gather) -> None:
    rows, picks = node.all_input_nodes
    gathered = {source: source for source in moved}

    def retype(target: fx.Node, like: fx.Node) -> None:
        pairs = zip(samples_of(like), samples_of(node), strict=True)
        SAMPLES.set(target, tuple(x._replace(shape=(*cut.shape[:2], x.shape[2])) for x, cut in pairs))

    for user in moved:
        node.prepend(user)  # behind the picks, which may be computed late
        for source in user.all_input_nodes:
            if source not in gathered:
                gathered[source] = insert_native(program, user, gather, source, picks)
                retype(gathered[source], source)
            user.replace_input_with(source, gathered[source])
        retype(user, user)
    if moved:
        program.replace(node, rows)
