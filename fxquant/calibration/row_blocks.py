"""Blocks that map one value to another, each token or each sample on its own, and so can run on any of them."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor, fx

from fxquant.analysis.blocks import residual_add
from fxquant.calibration.streams import Stream
from fxquant.ir.dataflow import sole_user, value_users
from fxquant.ir.interpreter import Interpreter, Values, last_uses
from fxquant.ir.layers import kind_of
from fxquant.ir.ops import aten
from fxquant.ir.types import is_float, rank_of
from fxquant.runs.distributed import World


class RowBlock:
    """Its rows are tokens, or else samples."""

    def __init__(
        self, calls: Sequence[fx.Node], source: fx.Node, writer: fx.Node | None, *, is_by_token: bool
    ) -> None:
        """`writer` is the layer whose output is added to the result, if one is."""
        self.calls, self.source, self.writer, self.is_by_token = calls, source, writer, is_by_token
        self.dying = last_uses(calls, {calls[-1]})

    def rows(self, x: Tensor) -> Tensor:
        return x.reshape(-1, x.shape[-1]) if self.is_by_token else x

    def run(self, interpreter: Interpreter, x: Tensor, weights: Values) -> Tensor:
        values = weights | {self.source: x}
        interpreter.run_calls(self.calls, values, self.dying)
        return values[self.calls[-1]]

    def run_rows(self, interpreter: Interpreter, rows: Tensor, weights: Values) -> Tensor:
        leading = [1] * (rank_of(self.source) - rows.dim())
        return self.rows(self.run(interpreter, rows.view(*leading, *rows.shape), weights))

    def has_independent_rows(self, interpreter: Interpreter, x: Tensor) -> bool:
        """Whether a few that are taken out of a batch still give the same results."""
        rows, wanted = self.rows(x), self.rows(self.run(interpreter, x, {}))
        if len(rows) != len(wanted) or not len(rows):
            return False
        taken = [-1, len(rows) // 2, -1, 0, 0]
        try:
            got, wanted = self.run_rows(interpreter, rows[taken], {}).float(), wanted[taken].float()
        except RuntimeError:  # it counts on the batch's own sizes
            return False
        return got.shape == wanted.shape and bool((got - wanted).norm() <= 0.02 * wanted.norm())


def row_block(calls: Sequence[fx.Node], last_layer: fx.Node, stream: Stream, world: World) -> RowBlock | None:
    """None for one with several inputs or results, such as attention. The float `stream` must stand at its start."""
    found = residual_add(last_layer)
    writer, end = (last_layer, found[0]) if found and found[0] in calls else (None, calls[-1])
    while (user := sole_user(end)) is not None and user in calls and user.target is aten.relu.default:
        end = user
    calls = [node for node in calls if node <= end]
    sources = {x for node in calls for x in node.all_input_nodes if x.op != "get_attr"} - set(calls)
    readers = {user for node in calls[:-1] for user in value_users(node) if user in stream.index}
    if len(sources) != 1 or not all(map(is_float, [*sources, end])) or not readers <= set(calls):
        return None
    (source,) = sources
    for is_by_token in (True, False) if kind_of(last_layer) == "linear" else (False,):
        block = RowBlock(calls, source, writer, is_by_token=is_by_token)
        if world.agree(
            not world.rank and block.has_independent_rows(stream.interpreter, stream.value(source, 0))
        ):
            return block
    return None
