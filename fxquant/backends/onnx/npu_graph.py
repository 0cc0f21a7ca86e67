"""Finishes a graph for an NPU, whose compiler takes each operator together with the quantizers around it."""

from __future__ import annotations

import collections

import onnx
from onnx import TensorProto, helper

from fxquant.backends.onnx import opsets
from fxquant.backends.onnx.builder import FLOAT, Graph

_Q, _DQ = "QuantizeLinear", "DequantizeLinear"
# Their results are some of their first input's values.
_PICKS = {
    *(
        "Reshape",
        "Transpose",
        "Flatten",
        "Squeeze",
        "Unsqueeze",
        "Expand",
        "Slice",
        "Split",
        "Tile",
        "Gather",
    ),
    *("MaxPool", "GlobalMaxPool", "DepthToSpace", "SpaceToDepth"),
}
# Rounding before one of these, to the grid that follows it, changes no result.
_COMMUTES = {*_PICKS, "Relu", "Clip", "Concat"} - {"Split"}
# Their further inputs are settings.
_ONE_OPERAND = ("Clip", "Pad", "Resize")
_BFLOAT16 = TensorProto.BFLOAT16
_BYTES = (TensorProto.UINT8, TensorProto.INT8)
_LEAST_OPSET, _WIDE_OPSET = 17, 21


def finish(model: onnx.ModelProto, graph: Graph) -> None:
    pairs = _Pairs(model, graph)
    pairs.read_bytes_as_codes()
    pairs.round_after_picks()
    pairs.round_before_commuting()
    graph.prune([entry.name for entry in model.graph.output])


def least_opset(graph: Graph) -> int:
    """Ryzen AI recommends 17. A later one is taken only for an operator or a type that needs it."""
    types = {item.dtype for item in graph.initializers.values()}
    needs = [
        _LEAST_OPSET,
        *map(graph.first_opset, types),
        *(opsets.first_opset(node) for node in graph.nodes),
    ]
    return max([*needs, _WIDE_OPSET] if types & {TensorProto.INT16, TensorProto.UINT16} else needs)


def name_results(model: onnx.ModelProto, graph: Graph) -> None:
    """The node that computes an output takes its name, so that no Identity is left."""
    reserved = {entry.name for entry in (*model.graph.input, *model.graph.output)}
    made = {name for node in graph.nodes for name in node.output} - reserved
    names: dict[str, str] = {}
    for node in list(graph.nodes):
        is_result = node.op_type == "Identity" and node.output[0] in reserved
        if is_result and node.input[0] in made and node.input[0] not in names:
            names[node.input[0]] = node.output[0]
            graph.nodes.remove(node)
    for node in graph.nodes:
        for own in (node.input, node.output):
            own[:] = [names.get(name, name) for name in own]


def describe_values(model: onnx.ModelProto, graph: Graph) -> None:
    """Writes each value's type and shape into `model`, which has its nodes by now."""
    model.graph.value_info.extend(opsets.inferred(model, graph).graph.value_info)


def float_operators(model: onnx.ModelProto, graph: Graph) -> list[str]:
    """Those that take a float which was not just dequantized, or give one that is not at once quantized."""
    pairs, results, found = _Pairs(model, graph), {entry.name for entry in model.graph.output}, []
    makers, readers = _makers(graph), _readers(graph)
    for node in graph.nodes:
        operands = node.input[:1] if node.op_type in _ONE_OPERAND else node.input
        taken, given = (
            [name for name in names if pairs.types.get(name) == FLOAT] for names in (operands, node.output)
        )
        reads_codes = all(name in makers and pairs.widens(makers[name]) for name in taken)
        writes_codes = all(name not in results and all(map(pairs.rounds, readers[name])) for name in given)
        if not ((reads_codes and writes_codes) or pairs.rounds(node) or pairs.widens(node)):
            found.append(f"{node.op_type} in {node.name.partition('/')[0] or 'the model'}")
    return found


def _makers(graph: Graph) -> dict[str, onnx.NodeProto]:
    return {name: node for node in graph.nodes for name in node.output}


def _readers(graph: Graph) -> dict[str, list[onnx.NodeProto]]:
    readers = collections.defaultdict(list)
    for node in graph.nodes:
        for name in node.input:
            readers[name].append(node)
    return readers


class _Pairs:
    """Adds pairs of quantizers that change no value. For bfloat16 such a pair is two casts."""

    def __init__(self, model: onnx.ModelProto, graph: Graph) -> None:
        entries = (*model.graph.input, *model.graph.value_info, *model.graph.output)
        self.graph = graph
        self.types = graph.types | {entry.name: entry.type.tensor_type.elem_type for entry in entries}
        self.types |= {name: item.dtype for name, item in graph.initializers.items()}

    def rounds(self, node: onnx.NodeProto) -> bool:
        return node.op_type == _Q or (node.op_type == "Cast" and node.attribute[0].i == _BFLOAT16)

    def widens(self, node: onnx.NodeProto) -> bool:
        return node.op_type == _DQ or (node.op_type == "Cast" and self.types.get(node.input[0]) == _BFLOAT16)

    def _has_one_scale(self, quantizer: onnx.NodeProto) -> bool:
        scales = [self.graph.initializers.get(name) for name in quantizer.input[1:2]]
        return all(scale is not None and not scale.shape for scale in scales)

    def _pair(self, source: str, like: onnx.NodeProto) -> list[onnx.NodeProto]:
        codes, values = (self.graph.name(f"{source}/{part}") for part in ("codes", "values"))
        if like.op_type == "Cast":
            self.types[codes] = _BFLOAT16
            return [
                helper.make_node("Cast", [source], [codes], codes, to=_BFLOAT16),
                helper.make_node("Cast", [codes], [values], values, to=FLOAT),
            ]
        # The zero point also names the type of the codes.
        scale, *zero_point = like.input[1:]
        zero_point = zero_point or [self.graph.constant(0, self.types[like.input[0]]).name]
        return [
            helper.make_node(_Q, [source, scale, *zero_point], [codes], codes),
            helper.make_node(_DQ, [codes, scale, *zero_point], [values], values),
        ]

    def read_bytes_as_codes(self) -> None:
        """A picture's bytes are codes with a scale of one."""
        for node in self.graph.nodes:
            dtype = self.types.get(node.input[0], FLOAT) if node.op_type == "Cast" else FLOAT
            if dtype in _BYTES and node.attribute[0].i == FLOAT:
                node.op_type = _DQ
                node.input.extend([self.graph.constant(1, FLOAT).name, self.graph.constant(0, dtype).name])
                del node.attribute[:]

    def round_after_picks(self) -> None:
        """One operator of the program may be several here. What only picks among codes stays on their grid."""
        makers, readers, nodes = _makers(self.graph), _readers(self.graph), []
        for node in self.graph.nodes:
            nodes.append(node)
            source = makers.get(node.input[0]) if node.op_type in _PICKS else None
            if source is None or not (self.widens(source) and self._has_one_scale(source)):
                continue
            for name in node.output:
                if others := [reader for reader in readers[name] if not self.rounds(reader)]:
                    nodes += self._pair(name, source)
                    makers[values := nodes[-1].output[0]] = nodes[-1]
                    for reader in others:
                        reader.input[:] = [values if own == name else own for own in reader.input]
        self.graph.nodes[:] = nodes

    def round_before_commuting(self) -> None:
        """So a layer feeds a quantizer even where a ReLU follows it that a symmetric grid cannot stand for."""
        makers, readers, nodes = _makers(self.graph), _readers(self.graph), []
        for node in reversed(self.graph.nodes):
            nodes.append(node)
            after = readers[node.output[0]] if node.op_type in _COMMUTES else []
            if len(after) != 1 or not (self.rounds(after[0]) and self._has_one_scale(after[0])):
                continue
            for index, name in enumerate(node.input if node.op_type == "Concat" else node.input[:1]):
                if name in makers and not self.widens(makers[name]) and self.types.get(name) == FLOAT:
                    narrowing, widening = self._pair(name, after[0])
                    readers[name] = [narrowing if reader is node else reader for reader in readers[name]]
                    node.input[index] = widening.output[0]
                    nodes += [widening, narrowing]
        self.graph.nodes[:] = nodes[::-1]
