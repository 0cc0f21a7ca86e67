"""Max pooling of codes, which PyTorch's own operator does only on a CPU."""

from __future__ import annotations

from typing import Any

from torch import Tensor, fx

from fxquant.ir import ops
from fxquant.ir.dataflow import ON_CODES
from fxquant.ir.ops import aten


def max_pool(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if x.is_floating_point():
        return aten.max_pool2d.default(x, *args, **kwargs)
    if x.is_cpu:  # with channels last, it counts pixels in the codes' type
        return aten.max_pool2d.default(x.contiguous(), *args, **kwargs)
    return aten.max_pool2d.default(x.float(), *args, **kwargs).to(x.dtype)


def for_any_device(graph: fx.Graph) -> fx.Graph:
    """The graph itself, or a copy whose pools of codes call `max_pool`."""
    if not _pools_of_codes(graph):
        return graph
    copy = fx.Graph()
    copy.output(copy.graph_copy(graph, {}))
    for node in _pools_of_codes(copy):
        node.target = max_pool
    return copy


def _pools_of_codes(graph: fx.Graph) -> list[fx.Node]:
    pools = graph.find_nodes(op="call_function", target=aten.max_pool2d.default)
    return [pool for pool in pools if _holds_codes(pool)]


def _holds_codes(node: fx.Node) -> bool:
    while node.target in ON_CODES:
        node = node.all_input_nodes[0]
    return node.target is ops.quantize
