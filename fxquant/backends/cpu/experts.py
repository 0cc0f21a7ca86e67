"""Makes the routing of a mixture of experts native, so that it does not cut a model's call in pieces.

Tracing gives every mixture the same form: sort the tokens by their experts, multiply, put the rows back, and sum.
"""

from __future__ import annotations

import operator

import torch
from torch import fx

from fxquant.analysis.casts import holds_floats, uncast
from fxquant.backends.cpu.layers import dense_indices
from fxquant.backends.cpu.nodes import (
    index_of,
    insert_native,
    make_native,
    make_result,
    native_nodes,
    operator_of,
)
from fxquant.ir.ops import aten
from fxquant.ir.pattern import Op, match
from fxquant.ir.program import Program, argument
from fxquant.ir.types import SAMPLES, dtype_of, rank_of, samples_of, shape_of
from fxquant.kernels.experts import Experts, Mix, Reduce, Route
from fxquant.kernels.layout import C

_CHOICES = Op(operator.getitem, Op(aten.topk.default, name="top"), 1, name="choices")
_SORT = Op(aten.sort.default, Op(aten.reshape.default, _CHOICES, [-1]), name="sort")
_SORTED = Op(aten.to.dtype, Op(operator.getitem, _SORT, 0), torch.float32)
_ENDS = Op(aten.cumsum.default, Op(aten.histc.default, _SORTED, "experts", 0, "last"), 0)


def select(program: Program) -> None:
    """Runs before the elementwise operators are chosen, which then follow these nodes."""
    for ends in program.calls(aten.cumsum.default):
        if (found := match(_ENDS, ends)) is None or dtype_of(ends) is not torch.int32:
            continue
        top, sort, choices, experts = (found[name] for name in ("top", "sort", "choices", "experts"))
        scores = top.args[0]
        is_plain = argument(top, "dim") in (-1, 1) and argument(top, "largest") and rank_of(scores) == 2
        # Only then is each choice sure to be an expert.
        if (
            is_plain
            and shape_of(scores)[1] == experts == found["last"] + 1
            and not argument(sort, "descending")
        ):
            _replace_sort(program, sort, choices, ends)
            if holds_floats(scores) and isinstance(count := argument(top, "k"), int) and count:
                make_native(top, Reduce(C.REDUCE_TOP, count), scores)
                for part in list(top.users):
                    make_result(part, top, index_of(part))
    for node, _ in native_nodes(program, Experts):
        if isinstance(given := node.args[1], fx.Node):
            node.update_arg(1, dense_indices(program, node, given, torch.int32))
    program.prune()


def _replace_sort(program: Program, sort: fx.Node, choices: fx.Node, ends: fx.Node) -> None:
    per_token, parts = shape_of(choices)[1], list(sort.users)
    route = insert_native(program, sort, Route(shape_of(ends)[0] or 0), choices)
    make_result(ends, route, Route.RESULTS.index("ends"))
    for part in parts:
        is_order = part.args[1] == 1
        make_result(part, route, Route.RESULTS.index("order" if is_order else "sorted"))
        for user in list(part.users) if is_order else ():
            if user.target is aten.floor_divide.default and user.args == (part, per_token):
                make_result(user, route, Route.RESULTS.index("tokens"))
                _pick_in_layers(user)
            elif user.target is aten.index_copy.default and user.args[1:3] == (0, part):
                _replace_mix(program, route, user)


def _pick_in_layers(tokens: fx.Node) -> None:
    """Experts read their tokens' rows where they lie."""
    for gathered in list(tokens.users):
        found = match(Op(aten.index.Tensor, "rows", [tokens]), gathered)
        for user in list(gathered.users) if found and holds_floats(gathered) else ():
            layer = operator_of(user)
            if found and isinstance(layer, Experts) and user.args[0] is gathered and user.args[1] is not None:
                make_native(user, layer, found["rows"], user.args[1], tokens)


def _replace_mix(program: Program, route: fx.Node, unsorted: fx.Node) -> None:
    by_token = Op(aten.reshape.default, unsorted, name="by_token")
    weighted = Op(aten.mul.Tensor, by_token, Op(aten.unsqueeze.default, "weights", -1), commutes=True)
    rows = unsorted.args[3]
    for node in program.calls(aten.sum.dim_IntList):
        found = match(Op(aten.sum.dim_IntList, "product", [1]), node)
        found = found and match(weighted, uncast(found["product"]))
        if not found or rank_of(node) != 2 or not holds_floats(node) or not holds_floats(found["weights"]):
            continue
        sizes = [
            (*x.shape, y.shape[1])
            for x, y in zip(samples_of(found["weights"]), samples_of(rows), strict=True)
        ]
        if sizes == [tuple(x.shape) for x in samples_of(found["by_token"])]:
            places = program.insert_before(node, operator.getitem)
            SAMPLES.set(places, samples_of(unsorted.args[2]))
            make_result(places, route, Route.RESULTS.index("places"))
            make_native(node, Mix(), rows, places, found["weights"])
