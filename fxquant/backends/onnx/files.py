"""Writing a model, with its large tensors in a second file where they would not fit."""

from __future__ import annotations

import hashlib
import re
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from fxquant.backends.onnx.convert import Converted

# A protobuf message holds 2 GiB. This leaves room for the tensors' names and shapes.
LARGEST_INLINE_BYTES = 2**31 - 2**26
_LEAST_EXTERNAL_BYTES = 1024  # shape inference reads smaller tensors, and only from the model itself
_PAGE = 4096
_DIGEST_BYTES = 6


def write(converted: Converted, path: Path, threshold: int) -> list[str]:
    """Returns the names of the data files, which lie beside `path`."""
    model, initializers = converted
    size = model.ByteSize() + sum(item.data.nbytes for item in initializers.values())
    is_large = size > min(threshold, LARGEST_INLINE_BYTES)
    outside = {n: i for n, i in initializers.items() if is_large and i.data.nbytes >= _LEAST_EXTERNAL_BYTES}
    offsets, location = {}, ""
    if outside:
        # Named after its content, so that the model being replaced keeps its own data until it is gone.
        digest, unnamed = hashlib.sha256(), path.with_name(f"{path.name}.data")
        with unnamed.open("wb") as file:
            for name, item in outside.items():
                file.write(bytes(-file.tell() % _PAGE))
                offsets[name] = file.tell()
                file.write(item.data.data)
                digest.update(item.data.nbytes.to_bytes(8))
                digest.update(item.data.data)
        location = f"{path.name}.{digest.digest()[:_DIGEST_BYTES].hex()}.data"
        unnamed.rename(path.with_name(location))
    for name, item in initializers.items():
        tensor = model.graph.initializer.add(name=name, data_type=item.dtype, dims=item.shape)
        if name not in outside:
            tensor.raw_data = item.data.tobytes()
            continue
        tensor.data_location = onnx.TensorProto.EXTERNAL
        for key, entry in {"location": location, "offset": offsets[name], "length": item.data.nbytes}.items():
            tensor.external_data.add(key=key, value=str(entry))
    path.write_bytes(model.SerializeToString())
    return [location] if outside else []


def data_files(path: Path) -> list[Path]:
    """The data files that `write` made for the model now at `path`. Another model's are not listed."""
    pattern = re.compile(rf"{re.escape(path.name)}\.[0-9a-f]{{{2 * _DIGEST_BYTES}}}\.data")
    found = [file for file in path.parent.glob("*.data") if pattern.fullmatch(file.name)]
    if not found:
        return []
    try:
        tensors = onnx.load(path, format="protobuf", load_external_data=False).graph.initializer
    except (OSError, DecodeError):  # no model there, so nothing shows whose they are
        return []
    used = {entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"}
    return [file for file in found if file.name in used]
