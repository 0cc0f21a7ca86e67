"""Writes a safetensors file a piece at a time, as the weights may be mapped from disk and larger than memory.

The library's writer wants every tensor contiguous, on the CPU and in a storage of its own, all at once.
"""

from __future__ import annotations

import itertools
import json
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fxquant.errors import ExportError

_PIECE_BYTES = 1 << 24
_DTYPES = {
    torch.bool: "BOOL",
    torch.bfloat16: "BF16",
    torch.complex64: "C64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    **{getattr(torch, f"float{bits}"): f"F{bits}" for bits in (16, 32, 64)},
    **{getattr(torch, f"int{bits}"): f"I{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"uint{bits}"): f"U{bits}" for bits in (8, 16, 32, 64)},
}


def write(tensors: Mapping[str, Tensor], path: Path) -> str:
    """Returns the file's checksum."""
    # The widest types come first, so that every tensor is aligned.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)
    entries, end = {}, 0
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
        return _checksum(itertools.chain([len(header).to_bytes(8, "little"), header], pieces), file.write)


def _pieces(tensor: Tensor) -> Iterator[memoryview]:
    if tensor.nbytes > _PIECE_BYTES:
        rows = _PIECE_BYTES // (tensor.nbytes // len(tensor))
        for part in tensor.split(rows) if rows else tensor.unbind():
            yield from _pieces(part)
    elif tensor.numel():
        dense = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
        yield dense.view(-1).view(torch.uint8).numpy().data


def checksum_of(path: Path) -> str:
    with path.open("rb") as file:
        return _checksum(iter(lambda: file.read(1 << 20), b""))


def _checksum(pieces: Iterable[Any], visit: Callable[[Any], object] = len) -> str:
    checksum = 0
    for piece in pieces:
        visit(piece)
        checksum = zlib.crc32(piece, checksum)
    return f"{checksum:08x}"
