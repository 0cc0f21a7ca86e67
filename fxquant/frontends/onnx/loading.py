"""Reading an ONNX file, with its external data, into a checked graph and its weights."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import networkx
import numpy as np
import onnx
import onnx.inliner
import torch
from google.protobuf.message import DecodeError
from onnx import TensorProto, helper, numpy_helper, version_converter
from onnx_ir.tensor_adapters import from_torch_dtype
from torch import Tensor

from fxquant.errors import CaptureError, LoadError, first_line

LEAST_OPSET = 11
# The least opset of an exported file, in which kept nodes are written too. It brought blocked scales and 4 bits.
BASE_OPSET = 21
LAST_INDEX = 2**63 - 1
_INTEGERS = [getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
_FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
STORED_TYPES = {dtype: int(from_torch_dtype(dtype)) for dtype in (torch.bool, *_INTEGERS, *_FLOATS)}
DTYPES = {element: dtype for dtype, element in STORED_TYPES.items()}
_QUANTIZED_MARKS = ("Quantize", "Dequantize", "QLinear", "Integer", "NBits", "Bnb4", "QOrdered")
_QUANTIZED_OPERATORS = ("QGemm", "QAttention", "QMoE", "QEmbedLayerNormalization")
_LARGEST_INLINE = 1024  # values; shape inference reads small tensors, so they stay in the graph
Proto = TypeVar("Proto", onnx.ModelProto, onnx.GraphProto, TensorProto)
_WAY_OUT = "Download or export the model again."


@dataclass
class OnnxFile:
    """`model` has its nodes in order, and takes the large `weights` as inputs so that it is cheap to copy."""

    label: str
    model: onnx.ModelProto
    weights: dict[str, Tensor]

    @property
    def inputs(self) -> list[onnx.ValueInfoProto]:
        return [entry for entry in self.model.graph.input if entry.name not in self.weights]

    @property
    def opsets(self) -> dict[str, int]:
        return {entry.domain: entry.version for entry in self.model.opset_import}


def load(given: onnx.ModelProto | str | os.PathLike[str]) -> OnnxFile:
    if isinstance(given, onnx.ModelProto):
        whole, path, label = given, None, "The ONNX model"
    else:
        path = Path(given)
        whole, label = _parse(path), str(path)
    if not (whole.graph.output and whole.opset_import):
        raise LoadError(f"{label} is corrupt, or no ONNX model: it has no graph or no opset. {_WAY_OUT}")
    try:
        return _unpack(whole, path, label)
    except (TypeError, ValueError, IndexError, KeyError) as error:  # such as a name that is no text
        raise LoadError(f"{label} is corrupt ({first_line(error)}). {_WAY_OUT}") from error


def _unpack(whole: onnx.ModelProto, path: Path | None, label: str) -> OnnxFile:
    model = _without(whole, "graph", "training_info")
    model.graph.CopyFrom(_without(whole.graph, "initializer", "sparse_initializer", "value_info"))
    source, stored = OnnxFile(label, model, {}), {tensor.name for tensor in whole.graph.initializer}
    inputs = [entry for entry in whole.graph.input if entry.name not in stored]
    del model.graph.input[:]
    model.graph.input.extend(inputs)
    for tensor in whole.graph.initializer:
        _add_weight(source, _with_data(tensor, path))
    for sparse in whole.graph.sparse_initializer:
        _add_weight(source, _dense(sparse, path))
    nodes = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    for node in all_nodes(nodes):
        node.domain = "" if node.domain == "ai.onnx" else node.domain
    for tensor in held_tensors(nodes):
        if tensor.data_location == TensorProto.EXTERNAL:
            tensor.CopyFrom(_with_data(tensor, path))
    for entry in model.opset_import:
        entry.domain = "" if entry.domain == "ai.onnx" else entry.domain
    model.ir_version = max(model.ir_version, 4)  # before that, every initializer had to be an input
    _sort(source)
    _modernize(source)
    return source


def refuse_quantized(source: OnnxFile) -> None:
    for node in all_nodes(source.model.graph.node):
        if node.op_type in _QUANTIZED_OPERATORS or any(mark in node.op_type for mark in _QUANTIZED_MARKS):
            raise CaptureError(
                f"{source.label} is quantized already: it has the {node.op_type} node {name_of(node)!r}. "
                "Start from the float model."
            )


def name_of(node: onnx.NodeProto) -> str:
    """A node with no name goes by that of its first output."""
    return node.name or next(filter(None, node.output), node.op_type)


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def held_tensors(nodes: Iterable[onnx.NodeProto]) -> Iterator[TensorProto]:
    """Those of Constant nodes, and the initializers of subgraphs."""
    for node in all_nodes(nodes):
        for entry in node.attribute:
            yield from (entry.t, *entry.tensors, *entry.g.initializer)


def defined(graph: onnx.GraphProto) -> set[str]:
    given = (entry.name for entry in (*graph.input, *graph.initializer))
    return {*given, *(name for node in graph.node for name in node.output)}


def captured(node: onnx.NodeProto) -> list[str]:
    """The values that the node's subgraphs take from around them."""
    names = []
    for graph in subgraphs(node):
        own = defined(graph)
        used = [*(name for inner in graph.node for name in reads(inner)), *(e.name for e in graph.output)]
        names += [name for name in used if name not in own]
    return list(dict.fromkeys(names))


def reads(node: onnx.NodeProto) -> list[str]:
    return list(dict.fromkeys(filter(None, [*node.input, *captured(node)])))


def needed_nodes(nodes: Sequence[onnx.NodeProto], outputs: Iterable[str]) -> list[onnx.NodeProto]:
    """Those of the sorted `nodes` on which the `outputs` depend."""
    needed, kept = set(outputs), []
    for node in reversed(nodes):
        if needed.intersection(node.output):
            kept.append(node)
            needed.update(reads(node))
    return kept[::-1]


def to_tensor(proto: TensorProto) -> Tensor:
    array = numpy_helper.to_array(proto).copy()
    if proto.data_type == TensorProto.BFLOAT16:
        return torch.from_numpy(array.view("int16")).view(torch.bfloat16)
    return torch.from_numpy(array)


def _parse(path: Path) -> onnx.ModelProto:
    try:
        return onnx.load(path, format="protobuf", load_external_data=False)
    except OSError as error:
        raise LoadError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except (DecodeError, ValueError) as error:
        with path.open("rb") as file:
            is_pointer = file.read(24).startswith(b"version https://git-lfs")
        way_out = "It is a Git LFS pointer; run git lfs pull." if is_pointer else _WAY_OUT
        raise LoadError(f"{path} is corrupt or truncated: it cannot be parsed as ONNX. {way_out}") from error


def _without(message: Proto, *fields: str) -> Proto:
    return type(message)(**{f.name: value for f, value in message.ListFields() if f.name not in fields})


def _with_data(tensor: TensorProto, path: Path | None) -> TensorProto:
    if tensor.data_location != TensorProto.EXTERNAL:
        return tensor
    entries = {entry.key: entry.value for entry in tensor.external_data}
    file = _data_file(tensor.name, entries.get("location", ""), path)
    size, offset, length = file.stat().st_size, entries.get("offset", "0"), entries.get("length", "0")
    if not (offset.isdecimal() and length.isdecimal()):
        raise LoadError(
            f"{path} is corrupt: the external data of {tensor.name!r} has no valid place. {_WAY_OUT}"
        )
    if int(offset) + int(length) > size:
        raise LoadError(
            f"The external data file {file} is truncated: it has {size:,} bytes, and {tensor.name!r} ends at "
            f"{int(offset) + int(length):,}. {_WAY_OUT}"
        )
    filled = _without(tensor, "external_data", "data_location")
    try:
        with file.open("rb") as data:
            data.seek(int(offset))
            filled.raw_data = data.read(int(length) or -1)
    except OSError as error:
        raise LoadError(f"Cannot read the external data file {file}: {error.strerror}.") from error
    return filled


def _dense(sparse: onnx.SparseTensorProto, path: Path | None) -> TensorProto:
    values, indices = (
        numpy_helper.to_array(_with_data(part, path)) for part in (sparse.values, sparse.indices)
    )
    dense = np.zeros(sparse.dims, values.dtype)
    dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)] = values
    return numpy_helper.from_array(dense, sparse.values.name)


def _data_file(name: str, location: str, path: Path | None) -> Path:
    if path is None:
        raise LoadError(
            f"The external data of {name!r} is missing: it is in {location!r}, which was not loaded with the "
            "model. Pass the model's path instead."
        )
    file = path.parent / location.replace("\0", "")
    # Hugging Face's cache links both the model and its data into one folder of blobs.
    folders = path.parent.resolve(), path.resolve().parent
    leaves = os.path.isabs(location) or os.path.normpath(location).split(os.sep)[0] == os.pardir
    if leaves or not any(Path(os.path.realpath(file)).is_relative_to(folder) for folder in folders):
        raise LoadError(
            f"The external data of {name!r} is at {location!r}, which points outside the model's folder "
            f"{folders[0]}, so it was not read. Save the model with its data beside it."
        )
    if not os.path.isfile(file):
        raise LoadError(f"The external data file {file} is missing. It must lie beside {path.name}.")
    return file


def _add_weight(source: OnnxFile, proto: TensorProto) -> None:
    graph = source.model.graph
    try:
        if proto.data_type not in DTYPES:  # such as strings, which only kept nodes can read
            numpy_helper.to_array(proto)
            graph.node.append(helper.make_node("Constant", [], [proto.name], value=proto))
            return
        tensor = source.weights[proto.name] = to_tensor(proto)
    except (ValueError, TypeError, KeyError) as error:
        raise LoadError(
            f"{source.label} is corrupt: the data of {proto.name!r} does not fit its type and its shape "
            f"{list(proto.dims)}. {_WAY_OUT}"
        ) from error
    if tensor.numel() <= _LARGEST_INLINE or tensor.dtype is torch.bfloat16:
        graph.initializer.append(proto)
    else:
        graph.input.append(helper.make_tensor_value_info(proto.name, proto.data_type, proto.dims))


def _sort(source: OnnxFile) -> None:
    """Runtimes take nodes in any order, and some tools write them so."""
    graph = source.model.graph
    nodes = list(graph.node)
    makers = {name: index for index, node in enumerate(nodes) for name in node.output}
    given = {entry.name for entry in (*graph.input, *graph.initializer)}
    needs = [reads(node) for node in nodes]
    for name in (*(name for names in needs for name in names), *(entry.name for entry in graph.output)):
        if name not in makers and name not in given:
            raise LoadError(f"{source.label} is corrupt: nothing in it makes the value {name!r}. {_WAY_OUT}")
    flow = networkx.empty_graph(len(nodes), networkx.DiGraph)
    flow.add_edges_from(
        (makers[name], i) for i, names in enumerate(needs) for name in names if name in makers
    )
    try:
        order = list(networkx.lexicographical_topological_sort(flow))
    except networkx.NetworkXUnfeasible:
        raise LoadError(f"{source.label} is corrupt: its graph has a cycle. {_WAY_OUT}") from None
    if order != sorted(order):
        ordered = onnx.GraphProto(node=[nodes[index] for index in order])
        del graph.node[:]
        graph.node.extend(ordered.node)


def _modernize(source: OnnxFile) -> None:
    """Inlines the model's own functions, and raises an old opset to the least that the rules read."""
    opset = source.opsets.get("", LEAST_OPSET)
    try:
        if source.model.functions:
            source.model = onnx.inliner.inline_local_functions(source.model)
        if opset < LEAST_OPSET:
            converted = version_converter.convert_version(source.model, LEAST_OPSET)
            source.weights |= {t.name: to_tensor(t) for t in converted.graph.initializer}
            del source.model.graph.node[:], source.model.graph.initializer[:], source.model.opset_import[:]
            source.model.graph.node.extend(converted.graph.node)
            source.model.graph.initializer.extend(converted.graph.initializer)
            source.model.opset_import.extend(converted.opset_import)
    except Exception as error:
        raise LoadError(
            f"{source.label} has opset {opset}, and onnx cannot make a plain graph of opset {LEAST_OPSET} or "
            f"later from it ({first_line(error)}). Export it again at a later opset."
        ) from error
