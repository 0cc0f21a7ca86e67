"""Makes a file fail at sizes for which its graph does not hold, as ONNX's types cannot rule them out."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable

import torch
from torch import fx

from fxquant.backends.onnx.builder import DOUBLE, INT64, Graph, Value
from fxquant.backends.onnx.translation import Translation
from fxquant.ir import guards, ops
from fxquant.ir.dataflow import MATMULS, SOFTMAXES, reach
from fxquant.ir.layers import grid_of, weight_of
from fxquant.ir.onnx_ops import Foreign
from fxquant.ir.ops import aten
from fxquant.ir.program import argument
from fxquant.ir.types import rank_of

NEED = "this model needs"
# Their results' rank does not follow their input's.
_RANK_SETTERS = (aten.reshape.default, aten.view.default, aten.view_copy.default, aten.sym_size.int)
# Their rules pass axes on as they are given, and so hold at any rank.
_ANY_RANK = {
    *_RANK_SETTERS,
    *MATMULS,
    *SOFTMAXES,
    *(aten.log_softmax.int, aten.layer_norm.default, aten.rms_norm.default, aten.to.dtype),
    *(aten.unsqueeze.default, aten.slice.Tensor, aten.stack.default, aten.squeeze.default, ops.hadamard),
    *(aten.sum.default, aten.mean.default, aten.sum.dim_IntList, aten.amax.default, aten.amin.default),
    *(aten.mean.dim, aten.cat.default, aten.select.int, ops.kronecker),
    *(aten.argmax.default, aten.argmin.default, aten.cumsum.default, aten._prelu_kernel.default),
}
_ONNX_NAMES = {"floor": "Floor", "ceil": "Ceil", "not": "Not", "**": "Pow", "min": "Min", "max": "Max"}
_ONNX_NAMES |= {"==": "Equal", "and": "And", "or": "Or"}
_OPERATORS: dict[str, Callable[..., Value]] = {
    **guards.OPERATORS,
    **{name: lambda a, *b, op_type=op_type: a.then(op_type, *b) for name, op_type in _ONNX_NAMES.items()},
    "trunc": lambda a: a.to(INT64).to(DOUBLE),
    "//": lambda a, b: (a / b).then("Floor"),
    "%": lambda a, b: a - (a / b).then("Floor") * b,
    "!=": lambda a, b: a.then("Equal", b).then("Not"),
}


def require(translation: Translation, holds: Value, text: str) -> None:
    """The runtime's error names the node that fails, so `text` says what the file needs."""
    graph = translation.graph
    if graph.is_plain:  # an index beyond a tensor is no error in TensorRT
        translation.unchecked.append(text)
        return
    scope, graph.scope = graph.scope, f"{NEED} {text}"
    translation.checks.append(graph.constant([0], INT64).then("Gather", holds.then("Not").to(INT64)))
    graph.scope = scope


def require_sizes(translation: Translation) -> None:
    """What `calls.bind` does for a module: inputs agree on the sizes that they share, and these meet the guards."""
    signature, graph = translation.program.signature, translation.graph
    inputs = list(zip(signature.inputs, translation.program.placeholders, strict=True))
    readings: dict[str, list[tuple[Value, bool]]] = collections.defaultdict(list)
    for entry, node in inputs:
        for axis, dim in enumerate(entry.dims):
            if isinstance(dim, str):
                readings[dim].append((translation.values[node].size(axis), axis in entry.broadcasts))
    sizes: dict[str, Value] = {}
    for dim, found in readings.items():
        strict = [size for size, broadcasts in found if not broadcasts]
        sizes[dim] = strict[0] if strict else graph.op("Max", *(size for size, _ in found))
        # A decoder is traced with each of its sizes free, and TensorRT compares the sizes that have one name.
        if signature.is_causal_lm or graph.is_plain:
            continue
        for size, broadcasts in found:
            agrees = size.then("Equal", sizes[dim])
            if size is not sizes[dim]:
                agrees = agrees | size.then("Equal", 1) if broadcasts else agrees
                require(translation, agrees, f"one {dim} in all inputs")
    for entry, node in inputs:
        if entry.broadcasts:
            shape = [sizes[dim] if axis in entry.broadcasts else 1 for axis, dim in enumerate(entry.dims)]  # type: ignore[index]
            translation.bind(node, translation.values[node].then("Expand", shape))
    if signature.is_causal_lm:
        sizes = {"past": graph.constant(0, INT64), "total": sizes["length"]} | sizes
    # A double is exact for any size, and has "/" and "**".
    numbers = {dim: size.to(DOUBLE) for dim, size in sizes.items()}
    operators = {name: functools.partial(_on_values, graph, rule) for name, rule in _OPERATORS.items()}
    for guard in signature.guards:
        require(translation, guards.evaluate(guard.condition, numbers, operators), f"sizes at which {guard}")


def _on_values(graph: Graph, rule: Callable[..., Value], *operands: Value | float) -> Value:
    return rule(*(graph.value(operand, DOUBLE) for operand in operands))


def after_checks(translation: Translation, value: Value) -> Value:
    """The same value, made to depend on the checks that no output depends on yet. Each gives a zero, or fails."""
    checks, translation.checks = translation.checks, []
    return value.then("Reshape", sum(checks, value.sizes()), allowzero=1) if checks else value


def varying_ranks(squeeze: fx.Node) -> list[fx.Node] | None:
    """The nodes whose input loses an axis when the squeeze meets a size of 1; None if a rule cannot follow that."""
    nodes = reach([squeeze], lambda node: node.users, lambda node: node.target in _RANK_SETTERS)
    return nodes if all(map(_takes_any_rank, nodes)) else None


def _takes_any_rank(node: fx.Node) -> bool:
    target = node.target
    if target in (ops.quantize, ops.dequantize, ops.fake_quantize):
        grid = grid_of(node)
        return grid.scope == "tensor" or (grid.scope == "token" and all(axis < 0 for axis in grid.axes))
    if target is aten.flatten.using_ints:
        return argument(node, "start_dim") >= 0 and argument(node, "end_dim") == -1
    if target is aten.linear.default:
        return rank_of(weight_of(node)) == 2
    is_foreign = any(isinstance(step.target, Foreign) for step in (node, *node.all_input_nodes[:1]))
    return (
        node.op == "output"
        or is_foreign
        or target in _ANY_RANK
        or torch.Tag.pointwise in getattr(target, "tags", ())
    )
