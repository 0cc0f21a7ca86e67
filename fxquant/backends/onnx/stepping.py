"""A frozen graph, computed node by node as its file is meant to compute."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fxquant.backends.exports.verification import Exact
from fxquant.backends.onnx.translation import widened_types
from fxquant.ir import onnx_ops
from fxquant.ir.ops import aten
from fxquant.ir.program import Program, argument
from fxquant.ir.types import dtype_of, is_tensor

_SORTS = (aten.topk.default, aten.sort.default, aten.argsort.default)


def _sorted(x: Tensor, node: fx.Node, load: Callable[[Any], Any]) -> Any:
    axis = argument(node, "dim")
    if node.target is aten.topk.default:
        return onnx_ops.top_k(x, load(argument(node, "k")), axis, argument(node, "largest"))
    parts = onnx_ops.top_k(x, x.shape[axis], axis, argument(node, "descending"))
    return parts if node.target is aten.sort.default else parts[1]


class Stepper:
    """Half precision is widened, and of equal values the earlier is sorted first. The program must be typed."""

    def __init__(self, program: Program, inputs: Sequence[Tensor], mode: Exact) -> None:
        self.program, self.mode, self.halves = program, mode, widened_types(program)
        self.device = program.device
        pairs = zip(program.placeholders, inputs, strict=True)
        self.values: dict[fx.Node, Any] = {node: self._widened(x.to(self.device)) for node, x in pairs}

    def _widened(self, item: Any) -> Any:
        if isinstance(item, Tensor):
            return item.float() if item.dtype in self.halves else item
        return torch.float32 if isinstance(item, torch.dtype) and item in self.halves else item

    def load(self, item: Any) -> Any:
        if not isinstance(item, fx.Node):
            return self.device if isinstance(item, torch.device) else self._widened(item)
        if item.op != "get_attr":
            return self.values[item]
        name = str(item.target)
        return self._widened(self.program.weights.get(name, self.program.modules.get(name)))

    def _as_typed(self, item: Any) -> Any:
        return self.load(item).to(dtype_of(item)) if is_tensor(item) else self.load(item)

    def compute(self, node: fx.Node) -> Any:
        target = node.target
        if target in _SORTS and (x := self.load(node.args[0])).dim():
            return _sorted(x, node, self.load)
        # Subgraphs and kept nodes hold their own types.
        keeps_types = isinstance(target, onnx_ops.Foreign) or target is torch.ops.higher_order.cond
        load = self._as_typed if keeps_types else self.load
        args, kwargs = fx.node.map_aggregate((node.args, node.kwargs), load)
        result = self.mode.call(target, tuple(args), dict(kwargs))
        if isinstance(result, (list, tuple)):
            return [self._widened(part) for part in result]
        return self._widened(result)
