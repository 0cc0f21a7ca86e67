"""What only a program that came from ONNX has: ONNX's own operators, kept nodes and the file's interface."""

from __future__ import annotations

import base64
import copy
import dataclasses

import onnx
from onnx import helper

from fxquant.backends.onnx import conditions
from fxquant.backends.onnx.builder import FLOAT, INT64, Graph, Size, Value
from fxquant.backends.onnx.fallback import splice
from fxquant.backends.onnx.translation import RULES, NodeTranslation, Translation, computed_type, rule
from fxquant.frontends.onnx.kept import KeptNode
from fxquant.frontends.onnx.loading import STORED_TYPES, all_nodes
from fxquant.frontends.onnx.runtime import LAST_OPSET
from fxquant.ir import onnx_ops
from fxquant.ir.signature import TensorType
from fxquant.ir.types import dtype_of, is_tensor

RULES[onnx_ops.item] = lambda call, x, _: call.cast(x)
RULES[onnx_ops.nonzero] = lambda call, x, _: x.then("NonZero")
RULES[onnx_ops.gather_nd] = lambda call, x, indices: x.then("GatherND", indices.to(INT64))


@rule(onnx_ops.scatter_nd)
def _scatter_nd(call: NodeTranslation, x: Value, indices: Value, updates: Value, adds: bool) -> Value:
    return x.then("ScatterND", indices.to(INT64), updates, reduction="add" if adds else None)


@rule(onnx_ops.resize)
def _resize(
    call: NodeTranslation,
    x: Value,
    sizes: list[Size],
    scales: list[float],
    mode: str,
    coordinates: str,
    nearest: str,
) -> Value:
    target = (None, list(sizes)) if sizes else (call.graph.constant(scales, FLOAT),)
    return x.then(
        "Resize", None, *target, mode=mode, coordinate_transformation_mode=coordinates, nearest_mode=nearest
    )


def kept(call: NodeTranslation, node: KeptNode) -> list[Value]:
    """The node as the file had it, on the types that it had there."""
    for entry in node.model.opset_import:
        call.graph.opsets[entry.domain] = max(call.graph.opsets.get(entry.domain, 0), entry.version)
    pairs = zip(call.node.args, call.arguments(), strict=True)
    inputs = [
        value.to(STORED_TYPES[dtype_of(source)]) if is_tensor(source) else value for source, value in pairs
    ]
    return [
        dataclasses.replace(value, dtype=STORED_TYPES[sample.dtype]).to(computed_type(sample))
        if isinstance(sample, TensorType)
        else value
        for value, sample in zip(splice(call, _with_mask_read(node), inputs), node.samples[0], strict=True)
    ]


def _with_mask_read(node: KeptNode) -> onnx.GraphProto:
    """ONNX Runtime's optimizer deletes a Dropout whose mask nothing reads, even in training mode."""
    if node.op_type != "Dropout" or not node.is_random:
        return node.model.graph
    graph = copy.deepcopy(node.model.graph)
    dropout = graph.node[-1]
    result, mask = dropout.output[0], "".join(dropout.output[1:]) or f"{dropout.output[0]}/mask"
    dropout.output[:] = [f"{result}/dropped", mask]
    graph.node.append(helper.make_node("Where", [mask, dropout.output[0], dropout.output[0]], [result]))
    return graph


def reserve(graph: Graph, names: list[str]) -> list[str]:
    """Keeps other values from taking the outputs' names. An output may be an input, or listed twice."""
    for name in names:
        graph.name(name)
    return names


def original_interface(translation: Translation) -> onnx.ModelProto:
    """The file's model with its inputs, outputs and metadata. The nodes that name its outputs are added."""
    program, nodes = translation.program, translation.graph.nodes
    model = onnx.ModelProto.FromString(base64.b64decode(program.metadata.onnx or ""))
    opsets = translation.graph.opsets  # a later opset may infer other sizes for the outputs
    opsets[""] = max([opsets[""], *(min(e.version, LAST_OPSET) for e in model.opset_import if not e.domain)])
    del model.opset_import[:]
    made = {entry.name for entry in model.graph.input}
    for node, entry in zip(program.outputs, model.graph.output, strict=True):
        if entry.name not in made:
            made.add(entry.name)
            value = translation.read(node)
            if is_tensor(node):
                typed = conditions.after_checks(translation, value).to(STORED_TYPES[dtype_of(node)])
                nodes.append(helper.make_node("Identity", [typed.name], [entry.name], entry.name))
            else:  # Identity takes no maps
                _rename(nodes, value.name, entry.name)
    return model


def _rename(nodes: list[onnx.NodeProto], old: str, new: str) -> None:
    for node in all_nodes(nodes):
        for names in (node.input, node.output):
            names[:] = [new if name == old else name for name in names]
