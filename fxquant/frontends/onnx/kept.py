"""Nodes that stay as they are: ONNX Runtime runs them, and the export writes them back."""

from __future__ import annotations

import operator
import re
from collections.abc import Mapping

import onnx
import torch
from onnx import TensorProto, helper, version_converter
from torch import Tensor

from fxquant.errors import InputError, first_line
from fxquant.frontends.onnx.builder import Operand, ProgramBuilder
from fxquant.frontends.onnx.loading import (
    BASE_OPSET,
    OnnxFile,
    all_nodes,
    name_of,
    reads,
    subgraphs,
)
from fxquant.frontends.onnx.runtime import LAST_OPSET, Runner, to_arrays, to_tensors
from fxquant.ir.onnx_ops import Foreign
from fxquant.ir.types import abstract

_SIZES_FROM_VALUES = {
    "NonZero",
    "NonMaxSuppression",
    "Unique",
    "Compress",
    "StringNormalizer",
    "Resize",
    "Range",
}
# Their integer inputs are indices or lengths, on which no size depends.
_SIZES_FROM_SHAPES = {"LSTM", "GRU", "RNN", "RoiAlign", "GatherND", "ScatterND", "ScatterElements", "OneHot"}


class KeptNode(Foreign):
    """`model` holds the node alone, with an input for each value that it reads."""

    def __init__(self, node: onnx.NodeProto, model: onnx.ModelProto) -> None:
        super().__init__("onnx_" + re.sub(r"\W", "_", node.op_type, flags=re.ASCII))
        self.op_type, self.name, self.model = node.op_type, name_of(node), model
        self.runner = Runner(model)
        self.is_random = self.runner.is_random

    def __repr__(self) -> str:
        return f"the ONNX operator {self.op_type}"

    def __call__(self, *inputs: object) -> list[object]:
        tensors = [x for x in inputs if isinstance(x, Tensor)]
        arrays = {entry.name: to_arrays(x) for entry, x in zip(self.model.graph.input, inputs, strict=True)}
        try:
            results = to_tensors(self.runner.run(arrays), tensors[0].device if tensors else None)
        except Exception as error:
            raise InputError(f"The {self.op_type} node {self.name!r} failed: {first_line(error)}") from error
        # No gradient passes, but learned rounding needs its loss to stay attached to the weights.
        link = sum(x.flatten()[:0].sum() for x in tensors if x.requires_grad)
        if isinstance(link, Tensor):
            return [y + link if isinstance(y, Tensor) and y.is_floating_point() else y for y in results]
        return results


class Keeper:
    def __init__(self, source: OnnxFile) -> None:
        self.source = source
        self.is_random = False  # whether any kept node draws numbers
        self.literals: dict[str, onnx.NodeProto] = {}  # constants of types that PyTorch lacks

    def function(self, node: onnx.NodeProto, values: Mapping[str, Operand]) -> tuple[KeptNode, list[Operand]]:
        names = [name for name in reads(node) if name not in self.literals]
        nodes = [*(self.literals[name] for name in reads(node) if name in self.literals), node]
        inputs = [helper.make_value_info(name, values[name].onnx_type()) for name in names]
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        domains = {"", *(inner.domain for inner in all_nodes([node]))}
        opsets = [
            helper.make_opsetid(d, self.source.opsets.get(d, BASE_OPSET if not d else 1)) for d in domains
        ]
        graph = helper.make_graph(nodes, "kept", inputs, outputs)
        model = _at_export_opset(helper.make_model(graph, opset_imports=opsets, ir_version=10))
        for entry in model.graph.input:  # only the conversion needed the ranks
            if entry.type.HasField("tensor_type"):
                entry.type.tensor_type.ClearField("shape")
        return KeptNode(node, model), [values[name] for name in names]

    def add(
        self, b: ProgramBuilder, node: onnx.NodeProto, values: Mapping[str, Operand]
    ) -> list[Operand | None]:
        function, inputs = self.function(node, values)
        samples = [function(*(x.samples[probe] for x in inputs)) for probe in b.probes]
        function.samples = [abstract(results) for results in samples]
        call, results = b.add_node(function, *inputs), {}
        self.is_random |= function.is_random
        is_loose = _sizes_follow_data(node, inputs)
        for index, entry in enumerate(function.runner.session.get_outputs()):
            result = b.result(b.add_node(operator.getitem, call, index), [s[index] for s in samples], inputs)
            result.follows_data |= function.runner.is_random
            result.type = None if isinstance(result.samples[0], Tensor) else parsed_type(entry.type)
            results[entry.name] = b.loosened(result) if is_loose else result
        return [results.get(name) for name in node.output]


def _sizes_follow_data(node: onnx.NodeProto, inputs: list[Operand]) -> bool:
    data = [x.samples[0] for x in inputs if x.follows_data]
    if node.op_type == "Resize":
        return any(x.follows_data for x in inputs[1:])
    if subgraphs(node) or node.op_type in _SIZES_FROM_VALUES:
        return bool(data)
    counts = any(isinstance(x, Tensor) and x.dtype is torch.int64 and x.dim() < 2 for x in data)
    return counts and not node.domain and node.op_type not in _SIZES_FROM_SHAPES


def _at_export_opset(model: onnx.ModelProto) -> onnx.ModelProto:
    entry = next(entry for entry in model.opset_import if not entry.domain)

    def has_changed(node: onnx.NodeProto) -> bool:
        if node.domain or not onnx.defs.has(node.op_type, entry.version, ""):
            return False
        return bool(onnx.defs.get_schema(node.op_type, BASE_OPSET, "").since_version > entry.version)

    if any(map(has_changed, all_nodes(model.graph.node))):
        converted = version_converter.convert_version(model, BASE_OPSET)
        del converted.graph.value_info[:]
        for output in converted.graph.output:
            output.ClearField("type")
        return converted
    entry.version = min(max(entry.version, BASE_OPSET), LAST_OPSET)
    return model


def parsed_type(text: str) -> onnx.TypeProto:
    """From ONNX Runtime's text, such as seq(tensor(float))."""
    kind, _, rest = text.partition("(")
    inner = rest[:-1]
    if kind == "seq":
        return helper.make_sequence_type_proto(parsed_type(inner))
    if kind == "optional":
        return helper.make_optional_type_proto(parsed_type(inner))
    if kind == "map":
        key, _, value = inner.partition(",")
        return helper.make_map_type_proto(TensorProto.DataType.Value(key.upper()), parsed_type(value))
    return helper.make_tensor_type_proto(TensorProto.DataType.Value(inner.upper()), None)
