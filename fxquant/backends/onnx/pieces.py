"""Runs a written file in ONNX Runtime a few layers at a time, and shows the values between them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor

from fxquant.backends.onnx.builder import FLOAT
from fxquant.backends.onnx.files import nbytes
from fxquant.frontends.onnx.kept import parsed_type
from fxquant.frontends.onnx.loading import STORED_TYPES, all_nodes, needed_nodes, reads, subgraphs
from fxquant.frontends.onnx.runtime import QUIET, is_random, onnxruntime

PIECE_BYTES = 1 << 26  # of weights and shown values; a session takes a few times that
_NO_ARRAYS = (TensorProto.BFLOAT16, TensorProto.FLOAT8E4M3FN, TensorProto.FLOAT8E5M2)


class Shown(NamedTuple):
    dtype: int
    nbytes: int


class _Piece(NamedTuple):
    nodes: list[onnx.NodeProto]
    inputs: list[str]
    outputs: list[str]


def open_session(
    model: Path | bytes, folder: Path, *, optimizes: bool = True
) -> onnxruntime.InferenceSession:
    """A session that computes as a default one does, and gives its memory back."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.enable_cpu_mem_arena = QUIET, False
    if isinstance(model, bytes):
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
    if not optimizes:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def to_value(tensor: Tensor) -> onnxruntime.OrtValue:
    tensor = tensor.detach().cpu().contiguous()
    if tensor.dtype is not torch.bfloat16:
        return onnxruntime.OrtValue.ortvalue_from_numpy(tensor.numpy())
    bits = tensor.view(torch.int16).numpy()
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, TensorProto.BFLOAT16)


def to_tensor(value: onnxruntime.OrtValue) -> Tensor:
    array = value.numpy()
    return torch.from_numpy(array.astype(array.dtype.str))


def subgraph_model(
    outline: onnx.ModelProto, name: str, inputs: Mapping[str, Tensor | list[Tensor]]
) -> tuple[onnx.ModelProto, dict[str, Tensor]]:
    """A subgraph as a model of its own, and its feed. `inputs` are its own and those that it captures."""
    every = list(all_nodes(outline.graph.node))
    part = next(graph for node in every for graph in subgraphs(node) if graph.name == name)
    nodes, feed = [node for node in every if inputs.keys().isdisjoint(node.output)], {}
    for own, value in inputs.items():
        if isinstance(value, Tensor):
            feed[own] = value.float() if value.dtype in (torch.float16, torch.bfloat16) else value
        else:  # a sequence cannot be fed, so the model builds it
            items = {f"{own}/item_{index}": item for index, item in enumerate(value)}
            nodes.insert(
                0, helper.make_node("SequenceConstruct" if items else "SequenceEmpty", list(items), [own])
            )
            feed |= items
    declared = [
        helper.make_tensor_value_info(own, STORED_TYPES[x.dtype], [None] * x.dim()) for own, x in feed.items()
    ]
    nodes = needed_nodes(nodes, [entry.name for entry in part.output])
    graph = helper.make_graph(nodes, name, declared, part.output, outline.graph.initializer)
    return helper.make_model(graph, opset_imports=outline.opset_import, ir_version=outline.ir_version), feed


def _with_dequantizers(runs: Iterable[list[onnx.NodeProto]]) -> list[list[onnx.NodeProto]]:
    """Codes cross a cut as codes. A layer that got their values would lose its integer kernel."""
    earlier, whole = dict[str, onnx.NodeProto](), []
    for nodes in runs:
        read = dict.fromkeys(name for node in nodes for name in reads(node))
        whole.append([*(earlier[name] for name in read if name in earlier), *nodes])
        earlier |= {node.output[0]: node for node in nodes if node.op_type == "DequantizeLinear"}
    return whole


class Pieces:
    """`outline` is the file's model, with its large tensors left where they lie in `folder`."""

    def __init__(
        self, outline: onnx.ModelProto, folder: Path, shown: Mapping[str, Shown], *, optimizes: bool
    ) -> None:
        self.outline, self.folder, self.optimizes = outline, folder, optimizes
        self.tensors = {tensor.name: tensor for tensor in outline.graph.initializer}
        self.makers: dict[str, int] = {}  # of what follows from initializers alone
        steps = []
        for index, node in enumerate(outline.graph.node):
            is_fixed = all(name in self.tensors or name in self.makers for name in reads(node))
            if is_fixed and not is_random([node]) and not any(name in shown for name in node.output):
                self.makers |= dict.fromkeys(node.output, index)
            else:
                steps.append(node)
        self.shown = {name: shown[name] for node in steps for name in node.output if name in shown}
        self.pieces = self._connect(_with_dequantizers(self._cut(steps)))
        self.only_session: onnxruntime.InferenceSession | None = None

    def _constants(self, nodes: Sequence[onnx.NodeProto]) -> tuple[list[onnx.NodeProto], set[str]]:
        """The nodes and initializers that `nodes` need, of those that follow from initializers alone."""
        pending, made, tensors = [name for node in nodes for name in reads(node)], set(), set()
        while pending:
            name = pending.pop()
            if name in self.tensors:
                tensors.add(name)
            elif name in self.makers and self.makers[name] not in made:
                made.add(self.makers[name])
                pending += reads(self.outline.graph.node[self.makers[name]])
        return [self.outline.graph.node[index] for index in sorted(made)], tensors

    def _cut(self, steps: list[onnx.NodeProto]) -> Iterator[list[onnx.NodeProto]]:
        """Only after a shown value, since no fused kernel spans one."""
        start = size = 0
        for end, node in enumerate(steps, 1):
            shown = [self.shown[name].nbytes for name in node.output if name in self.shown]
            size += sum(shown) + sum(nbytes(self.tensors[name]) for name in self._constants([node])[1])
            if (shown and size >= PIECE_BYTES) or end == len(steps):
                yield steps[start:end]
                start, size = end, 0

    def _connect(self, runs: list[list[onnx.NodeProto]]) -> list[_Piece]:
        pieces, needed = list[_Piece](), set[str]()
        for nodes in reversed(runs):
            made = dict.fromkeys(name for node in nodes for name in node.output)
            read = dict.fromkeys(name for node in nodes for name in reads(node))
            inputs = [n for n in read if n not in made and n not in self.tensors and n not in self.makers]
            pieces.append(_Piece(nodes, inputs, [name for name in made if name in needed]))
            needed.update(inputs)
        return pieces[::-1]

    def run(self, inputs: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
        """The shown values of each piece in turn."""
        values = {name: to_value(tensor) for name, tensor in inputs.items()}
        types = {entry.name: entry for entry in self.outline.graph.input}
        for index, piece in enumerate(self.pieces):
            shown = {n: self._readable(n) for node in piece.nodes for n in node.output if n in self.shown}
            names = list(dict.fromkeys([*piece.outputs, *shown.values()]))
            if not names:
                continue
            session = self.only_session or self._open(piece, types, names, shown)
            self.only_session = session if len(self.pieces) == 1 else None
            results = session.run_with_ort_values(names, {name: values[name] for name in piece.inputs})
            values |= zip(names, results, strict=True)
            types |= {
                e.name: helper.make_value_info(e.name, parsed_type(e.type)) for e in session.get_outputs()
            }
            tensors = {name: to_tensor(values[readable]) for name, readable in shown.items()}
            needed = {name for later in self.pieces[index + 1 :] for name in later.inputs}
            values = {name: value for name, value in values.items() if name in needed}
            del session, results
            yield tensors

    def _readable(self, name: str) -> str:
        return f"{name}/as_float" if self.shown[name].dtype in _NO_ARRAYS else name

    def _open(
        self, piece: _Piece, types: Mapping[str, onnx.ValueInfoProto], names: list[str], shown: dict[str, str]
    ) -> onnxruntime.InferenceSession:
        constants, tensors = self._constants(piece.nodes)
        casts = [helper.make_node("Cast", [old], [new], to=FLOAT) for old, new in shown.items() if new != old]
        graph = helper.make_graph(
            [*constants, *piece.nodes, *casts],
            "piece",
            [types[name] for name in piece.inputs],
            [onnx.ValueInfoProto(name=name) for name in names],
            [self._runnable(self.tensors[name]) for name in sorted(tensors)],
        )
        opsets, version = self.outline.opset_import, self.outline.ir_version
        model = helper.make_model(graph, opset_imports=opsets, ir_version=version)
        return open_session(model.SerializeToString(), self.folder, optimizes=self.optimizes)

    def _runnable(self, tensor: TensorProto) -> TensorProto:
        """ONNX Runtime has no CPU kernel for FP4, whose values FP8 holds too."""
        if tensor.data_type != TensorProto.FLOAT4E2M1:
            return tensor
        copy = TensorProto()
        copy.CopyFrom(tensor)
        wide = helper.tensor_dtype_to_np_dtype(TensorProto.FLOAT8E4M3FN)
        values = numpy_helper.to_array(copy, str(self.folder)).astype(np.float32)
        return numpy_helper.from_array(values.astype(wide), tensor.name)
