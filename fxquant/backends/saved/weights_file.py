"""The safetensors file of a saved model, whose weights may be larger than memory.

It is written a piece at a time. The library's writer copies nothing if all tensors are contiguous and on the CPU. But
it needs copies of all others at once, such as transposed weights or a model on a GPU, and it refuses overlapping views.
"""

from __future__ import annotations

import itertools
import json
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from fxquant.errors import ExportError, warn
from fxquant.models.checkpoint import DTYPES, mapped_tensors
from fxquant.runs.checksums import checksum, checksum_of
from fxquant.runs.paging import default_folder

_PIECE_BYTES = 1 << 24
_MOST_READ_WHOLE = 1 << 25
_DTYPES = {dtype: name for name, dtype in DTYPES.items()}


def write(tensors: Mapping[str, Tensor], path: Path, metadata: Mapping[str, str] | None = None) -> str:
    """Returns the file's checksum."""
    # The widest types come first, so that every tensor is aligned.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)
    entries: dict[str, object] = {"__metadata__": dict(metadata)} if metadata else {}
    end = 0
    for name, tensor in ordered:
        if tensor.dtype not in _DTYPES or tensor.layout is not torch.strided:
            raise ExportError(
                f"The weight {name} is a {tensor.layout} {tensor.dtype}, which cannot be saved."
            )
        start, end = end, end + tensor.nbytes
        entries[name] = {"dtype": _DTYPES[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, end]}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    pieces = (piece for _, tensor in ordered for piece in _pieces(tensor))
    with path.open("wb") as file:
        return checksum(itertools.chain([len(header).to_bytes(8, "little"), header], pieces), file.write)


def _pieces(tensor: Tensor) -> Iterator[memoryview]:
    if tensor.nbytes > _PIECE_BYTES:
        rows = _PIECE_BYTES // (tensor.nbytes // len(tensor))
        for part in tensor.split(rows) if rows else tensor.unbind():
            yield from _pieces(part)
    elif tensor.numel():
        dense = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
        yield dense.view(-1).view(torch.uint8).numpy().data


def read(path: Path, expected: str, *, paged: bool = False) -> dict[str, Tensor] | None:
    """None if the checksum is not `expected`. `paged` is for a brief look at a file of our own, in little memory.

    Reading a mapped file that was cut short kills the process, so a large one is mapped from a copy with no name.
    """
    if paged:
        return mapped_tensors(path) if checksum_of(path) == expected else None
    size = path.stat().st_size
    if size <= _MOST_READ_WHOLE:
        content = path.read_bytes()
        if checksum([content]) != expected:
            return None
        return dict(sorted(safetensors.torch.load(content).items()))  # the library's order is random
    try:
        if shutil.disk_usage(default_folder()).free > 2 * size:
            with tempfile.TemporaryDirectory(dir=default_folder(), ignore_cleanup_errors=True) as folder:
                return _mapped(shutil.copyfile(path, Path(folder, path.name)), expected)
        cause = "it has too little room"
    except OSError as error:
        cause = str(error)
    warn(
        f"The model is mapped from {path}: do not overwrite that file while the model is in use. No copy could be "
        f"made in {default_folder()} ({cause}); TMPDIR names another folder."
    )
    return _mapped(path, expected)


def _mapped(path: Path, expected: str) -> dict[str, Tensor] | None:
    return safetensors.torch.load_file(path) if checksum_of(path) == expected else None
