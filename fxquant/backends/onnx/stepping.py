"""A frozen graph, computed node by node as its file is meant to compute."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx

from fxquant.backends.exports.verification import Exact
from fxquant.backends.onnx.translation import widened_types
from fxquant.ir import onnx_ops
from fxquant.ir.interpreter import Interpreter, Values
from fxquant.ir.ops import aten
from fxquant.ir.program import Program, argument
from fxquant.ir.types import dtype_of, is_tensor

_SORTS = (aten.topk.default, aten.sort.default, aten.argsort.default)


class FileInterpreter(Interpreter):
    """Half precision is widened, and of equal values the earlier is sorted first. The program must be typed."""

    def __init__(self, program: Program, mode: Exact) -> None:
        super().__init__(program)
        self.mode, self.halves = mode, widened_types(program)

    def load(self, argument: object, values: Values) -> Any:
        return fx.node.map_aggregate(super().load(argument, values), self._widened)

    def evaluate(self, node: fx.Node, values: Values) -> object:
        target = node.target
        if target in _SORTS and (x := self.load(node.args[0], values)).dim():
            return self._sorted(x, node, values)

        def as_typed(item: fx.node.Argument) -> fx.node.Argument:
            value = self.load(item, values)
            return value.to(dtype_of(item)) if is_tensor(item) else value

        # Subgraphs and kept nodes hold their own types.
        if isinstance(target, onnx_ops.Foreign) or target is torch.ops.higher_order.cond:
            args, kwargs = fx.node.map_aggregate((node.args, node.kwargs), as_typed)
        else:
            args, kwargs = self.load((node.args, node.kwargs), values)
        result: Any = self.mode.call(target, tuple(args), dict(kwargs))
        return (
            list(map(self._widened, result)) if isinstance(result, (list, tuple)) else self._widened(result)
        )

    def _widened(self, item: fx.node.Argument) -> fx.node.Argument:
        if isinstance(item, Tensor):
            return item.float() if item.dtype in self.halves else item
        return torch.float32 if isinstance(item, torch.dtype) and item in self.halves else item

    def _sorted(self, x: Tensor, node: fx.Node, values: Values) -> object:
        axis = argument(node, "dim")
        if node.target is aten.topk.default:
            return onnx_ops.top_k(x, self.load(argument(node, "k"), values), axis, argument(node, "largest"))
        parts = onnx_ops.top_k(x, x.shape[axis], axis, argument(node, "descending"))
        return parts if node.target is aten.sort.default else parts[1]
