"""Rewrites a graph for an opset earlier than its own. onnx's converter goes back over few of these steps."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import onnx
from onnx import defs, helper

from fxquant.backends.onnx.builder import BOOL, FLOAT, INT64, Graph, Value
from fxquant.errors import ExportError, first_line
from fxquant.frontends.onnx.loading import LAST_INDEX, subgraphs

# Each takes a node's inputs and attributes, and gives its one result in earlier operators, or None if it cannot.
_Rewrite = Callable[..., Value | None]
# These kept their names and attributes at that opset, but not their meaning.
_REDEFINED = {"RoiAlign": 16, "DFT": 20, "GroupNormalization": 21}
_ADDED_CHOICES = {("reduction", b"max"): 18, ("reduction", b"min"): 18, ("mode", b"wrap"): 19}
_AXES_BECAME_INPUT, _SAMPLING_RENAMED = 18, 20


def _shape(x: Value, start: int = 0, end: int = LAST_INDEX) -> Value:
    return x.then("Shape").slice(0, start, end)


def _gelu(x: Value, approximate: bytes = b"none") -> Value:
    if approximate == b"tanh":
        return x * (((x + x.then("Pow", 3) * 0.044715) * math.sqrt(2 / math.pi)).then("Tanh") + 1) * 0.5
    return x * ((x / math.sqrt(2)).then("Erf") + 1) * 0.5


def _layer_norm(
    x: Value, weight: Value, bias: Value | None = None, axis: int = -1, epsilon: float = 1e-5, **_: int
) -> Value | None:
    if axis >= 0:
        return None
    axes = list(range(axis, 0))
    centred = x - x.then("ReduceMean", axes=axes)
    y = centred / (centred.then("Pow", 2).then("ReduceMean", axes=axes) + epsilon).then("Sqrt") * weight
    return y if bias is None else y + bias


def _triangle(x: Value, diagonal: Value | None = None, upper: int = 1) -> Value:
    rows, columns = (x.graph.range(x.then("Shape").then("Gather", axis)) for axis in (-2, -1))
    offsets, first = columns - rows.then("Unsqueeze", [1]), diagonal or x.graph.constant(0, INT64)
    is_kept = offsets >= first if upper else offsets <= first
    return is_kept & x if x.dtype == BOOL else is_kept.where(x, 0)


# With the opset from which each is needed no more.
_REWRITES: dict[str, tuple[int, _Rewrite]] = {
    "HardSwish": (14, lambda x: x * x.then("HardSigmoid", alpha=1 / 6)),
    "Trilu": (14, _triangle),
    "Shape": (15, _shape),
    "LayerNormalization": (17, _layer_norm),
    "Mish": (18, lambda x: x * x.then("Softplus").then("Tanh")),
    "Gelu": (20, _gelu),
}


def _refuse(opset: int, reason: str) -> NoReturn:
    raise ExportError(f"This model has no form in opset {opset}: {reason}. Choose a later opset.")


def convert(graph: Graph, opset: int) -> None:
    """Values keep their names. `require_valid` then tells whether that opset's operators take their types."""
    if typed := [(graph.first_opset(item.dtype), item.dtype) for item in graph.initializers.values()]:
        needed, dtype = max(typed)
        if needed > opset:
            _refuse(opset, f"its {onnx.TensorProto.DataType.Name(dtype)} tensors need opset {needed}")
    if opset < graph.opset:
        graph.nodes[:] = list(_earlier(graph, list(graph.nodes), opset))
    graph.opsets[""] = opset


def _earlier(graph: Graph, nodes: Iterable[onnx.NodeProto], opset: int) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        for part in subgraphs(node):
            inner = list(_earlier(graph, list(part.node), opset))
            del part.node[:]
            part.node.extend(inner)
        if node.domain:
            yield node
        elif rewritten := _rewritten(graph, node, opset):
            yield from rewritten
        else:
            _respell(graph, node, opset)
            _require_known(node, opset)
            yield node


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {entry.name: helper.get_attribute_value(entry) for entry in node.attribute}


def _rewritten(graph: Graph, node: onnx.NodeProto, opset: int) -> list[onnx.NodeProto]:
    since, rewrite = _REWRITES.get(node.op_type, (0, _shape))
    if opset >= since or len(node.output) > 1 or (node.op_type == "Shape" and not node.attribute):
        return []
    dtype, graph.scope = graph.types.get(node.output[0], FLOAT), node.output[0]
    with graph.subgraph():
        result = rewrite(
            *(Value(graph, name, dtype) if name else None for name in node.input), **_attributes(node)
        )
        if result is not None:
            graph.nodes[-1].output[0] = node.output[0]
        return [] if result is None else graph.nodes


def _respell(graph: Graph, node: onnx.NodeProto, opset: int) -> None:
    """The same operator, as that opset writes it."""
    attributes = _attributes(node)
    if node.op_type == "Reshape" and opset < 14:
        attributes.pop(
            "allowzero", None
        )  # a zero then copies the input's size, which differs only if that is empty
    elif node.op_type.startswith("Reduce") and node.op_type != "ReduceSum" and opset < _AXES_BECAME_INPUT:
        if len(node.input) > 1 and (axes := graph.small_constant(node.input[1])) is not None and axes.size:
            attributes = {"axes": axes.tolist(), "keepdims": attributes.get("keepdims", 1)}
            del node.input[1]
    elif node.op_type == "GridSample" and opset < _SAMPLING_RENAMED and attributes.get("mode") != b"nearest":
        attributes["mode"] = b"bi" + attributes.get("mode", b"linear")
    else:
        return
    del node.attribute[:]
    node.attribute.extend(helper.make_attribute(*entry) for entry in attributes.items())


def _require_known(node: onnx.NodeProto, opset: int) -> None:
    subject = f"{node.op_type} in {node.name.rpartition('/')[0].strip('/') or 'the model'}"
    try:
        schema = defs.get_schema(node.op_type, opset)
    except defs.SchemaError:
        _refuse(opset, f"it has no {subject}")
    if opset < _REDEFINED.get(node.op_type, 0) or len(node.input) > schema.max_input:
        _refuse(opset, f"it has another {subject}")
    latest = defs.get_schema(node.op_type).attributes
    for entry in list(node.attribute):
        is_default = entry.name in latest and latest[entry.name].default_value == entry
        if entry.name not in schema.attributes and is_default:
            node.attribute.remove(entry)
        elif entry.name not in schema.attributes or opset < _ADDED_CHOICES.get((entry.name, entry.s), 0):
            _refuse(opset, f"{subject} needs a later form of its {entry.name}")


def first_opset(node: onnx.NodeProto) -> int:
    """In which it need not be built from other operators, and means what it means now."""
    choices = (_ADDED_CHOICES.get((entry.name, entry.s), 0) for entry in node.attribute)
    return max(_REWRITES.get(node.op_type, (0,))[0], _REDEFINED.get(node.op_type, 0), *choices)


def inferred(model: onnx.ModelProto, graph: Graph) -> onnx.ModelProto:
    """With each value's type. `model` lacks its initializers, and the large ones become inputs."""
    outline = onnx.ModelProto()
    outline.CopyFrom(model)
    for name, item in graph.initializers.items():
        if (array := graph.small_constant(name)) is not None:
            outline.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        else:
            outline.graph.input.append(helper.make_tensor_value_info(name, item.dtype, item.shape))
    return onnx.shape_inference.infer_shapes(outline, check_type=True)


def require_valid(model: onnx.ModelProto, graph: Graph) -> None:
    """onnx's own check of names and types."""
    try:
        inferred(model, graph)
    except onnx.shape_inference.InferenceError as error:
        _refuse(graph.opset, first_line(error))
