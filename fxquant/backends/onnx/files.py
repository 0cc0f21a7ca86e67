"""Writing a model, with its large tensors in a second file where they would not fit."""

from __future__ import annotations

import hashlib
from pathlib import Path

import numpy as np
import onnx

from fxquant.backends.onnx.convert import Converted

# A protobuf message holds 2 GiB. This leaves room for the tensors' names and shapes.
LARGEST_INLINE_BYTES = 2**31 - 2**26
_LEAST_EXTERNAL_BYTES = 1024  # shape inference reads smaller tensors, and only from the model itself
_PAGE = 4096
_DIGEST_BYTES = 6


def write(converted: Converted, path: Path, threshold: int) -> onnx.ModelProto:
    """Writes one tensor at a time. Returns the model's outline, which has only the places of its large tensors."""
    model, initializers = converted.model, converted.initializers
    large = {
        name: item.data for name, item in initializers.items() if item.data.nbytes >= _LEAST_EXTERNAL_BYTES
    }
    size = model.ByteSize() + sum(item.data.nbytes for item in initializers.values())
    tensors = {
        name: onnx.TensorProto(name=name, data_type=i.dtype, dims=i.shape) for name, i in initializers.items()
    }
    for name in tensors.keys() - large.keys():
        tensors[name].raw_data = initializers[name].data.tobytes()
    if large and size > min(threshold, LARGEST_INLINE_BYTES):
        _write_outside(path, large, tensors)
        model.graph.initializer.extend(tensors.values())
        path.write_bytes(model.SerializeToString())
    else:
        model.graph.initializer.extend(tensor for name, tensor in tensors.items() if name not in large)
        _write_inside(path, model, large, tensors)
        model.graph.initializer.extend(tensors[name] for name in large)
    return model


def nbytes(tensor: onnx.TensorProto) -> int:
    """Of a tensor in an outline."""
    return len(tensor.raw_data) + sum(
        int(entry.value) for entry in tensor.external_data if entry.key == "length"
    )


def _point_at(tensor: onnx.TensorProto, location: str, offset: int, length: int) -> None:
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, entry in {"location": location, "offset": offset, "length": length}.items():
        tensor.external_data.add(key=key, value=str(entry))


def _write_outside(path: Path, large: dict[str, np.ndarray], tensors: dict[str, onnx.TensorProto]) -> None:
    # Named after its content, so that the model being replaced keeps its own data until it is gone.
    digest, unnamed, offsets = hashlib.sha256(), path.with_name(f"{path.name}.data"), {}
    with unnamed.open("wb") as file:
        for name, data in large.items():
            file.write(bytes(-file.tell() % _PAGE))
            offsets[name] = file.tell()
            file.write(data.data)
            digest.update(data.nbytes.to_bytes(8))
            digest.update(data.data)
    location = f"{path.name}.{digest.digest()[:_DIGEST_BYTES].hex()}.data"
    unnamed.rename(path.with_name(location))
    for name, data in large.items():
        _point_at(tensors[name], location, offsets[name], data.nbytes)


def _write_inside(
    path: Path, model: onnx.ModelProto, large: dict[str, np.ndarray], tensors: dict[str, onnx.TensorProto]
) -> None:
    """Protobuf would hold two more copies of all weights, so the fields around them are written here."""
    heads = {}
    for name, data in large.items():
        head = tensors[name].SerializeToString() + _field(onnx.TensorProto.RAW_DATA_FIELD_NUMBER, data.nbytes)
        heads[name] = _field(onnx.GraphProto.INITIALIZER_FIELD_NUMBER, len(head) + data.nbytes) + head
    rest, graph = onnx.ModelProto(), model.graph.SerializeToString()
    rest.CopyFrom(model)
    rest.ClearField("graph")
    length = len(graph) + sum(len(heads[name]) + data.nbytes for name, data in large.items())
    with path.open("wb") as file:
        file.write(rest.SerializeToString() + _field(onnx.ModelProto.GRAPH_FIELD_NUMBER, length) + graph)
        for name, data in large.items():
            file.write(heads[name])
            _point_at(tensors[name], path.name, file.tell(), data.nbytes)
            file.write(data.data)


def _field(number: int, length: int) -> bytes:
    """The start of a protobuf field of `length` bytes: its tag, then that length in groups of 7 bits."""
    groups = [length >> shift & 0x7F for shift in range(0, max(length.bit_length(), 1), 7)]
    return bytes([number << 3 | 2, *(group | 0x80 for group in groups[:-1]), groups[-1]])
