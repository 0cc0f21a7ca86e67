"""The checksum of all that fxquant stores. It shows damage; it is no signature."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable
from pathlib import Path

_PIECE_BYTES = 1 << 20


def checksum(
    pieces: Iterable[bytes | memoryview], visit: Callable[[bytes | memoryview], object] = len
) -> str:
    """The CRC-32 of the pieces' bytes, as eight hex digits. `visit` sees each piece."""
    total = 0
    for piece in pieces:
        visit(piece)
        total = zlib.crc32(piece, total)
    return f"{total:08x}"


def checksum_of(path: Path, length: int | None = None) -> str:
    """Of a file, or of its first `length` bytes."""
    length = path.stat().st_size if length is None else length
    with path.open("rb") as file:
        return checksum(
            file.read(min(_PIECE_BYTES, length - start)) for start in range(0, length, _PIECE_BYTES)
        )
