"""Finding the files of a source, and reading their bytes."""

from __future__ import annotations

import glob
import gzip
import os
import re
import zlib
from collections.abc import Collection
from pathlib import Path

from fxquant.config.decoding import decode
from fxquant.errors import DataError, first_line, suggest, warn

Source = str | os.PathLike[str]

PICTURES = frozenset(
    {".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".avif"}
)
SOUNDS = frozenset({".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff"})
TABLES = frozenset({".csv", ".tsv", ".tab", ".json", ".jsonl", ".ndjson", ".parquet"})
TEXTS = frozenset({".txt", ".text", ".md", ".rst", ".raw", ".tokens"})
ARRAYS = frozenset({".npy", ".npz"})
KNOWN = PICTURES | SOUNDS | TABLES | TEXTS | ARRAYS
LARGEST_TEXT_BYTES = 1 << 30
_LITTER = re.compile(r"\..*|__MACOSX|__pycache__|thumbs\.db|desktop\.ini|~\$.*", re.IGNORECASE)


def suffix_of(path: Path) -> str:
    """In lower case, looking through .gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def matches(source: Source) -> list[Path]:
    """The paths that exist. A pattern is expanded here, since Windows' shells leave that to programs."""
    path = Path(os.path.expanduser(source))
    if os.path.exists(path):
        return [path]
    return _in_order([Path(name) for name in glob.glob(str(path), recursive=True)])


def missing(source: Source) -> DataError:
    path = Path(source)
    neighbours = os.listdir(path.parent) if os.access(path.parent, os.R_OK) and path.parent.is_dir() else []
    return DataError(
        f"There is no file or folder {source}.{suggest(path.name, neighbours) or ' Check the path.'}"
    )


def files_in(folder: Path) -> list[Path]:
    """Every file below the folder, but for hidden ones and what file managers leave behind."""
    found = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not _LITTER.fullmatch(name)]
        found += [Path(parent, name) for name in names if not _LITTER.fullmatch(name)]
    return _in_order(found)


def choose(folder: Path, files: list[Path], suffixes: Collection[str]) -> list[Path]:
    """The files that have one of the suffixes. The rest are reported."""
    chosen = [path for path in files if suffix_of(path) in suffixes]
    chosen = [path for path in chosen if path.stem.lower() not in ("readme", "license")] or chosen
    if chosen and (others := sorted(set(files) - set(chosen))):
        warn(f"Left out {len(others)} of the {len(files)} files in {folder}, such as {others[0].name}.")
    return chosen


def _in_order(paths: list[Path]) -> list[Path]:
    """The same on every system, with 2 before 10."""

    def key(path: Path) -> list[str]:
        return [re.sub(r"\d+", lambda digits: digits[0].zfill(20), part) for part in path.parts]

    return sorted(sorted(paths), key=key)


def read_text(path: Path, encoding: str | None = None) -> str:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            pieces = []
            while piece := file.read(1 << 24):
                pieces.append(piece)
                if len(pieces) << 24 > LARGEST_TEXT_BYTES:
                    raise DataError(
                        f"{path} holds over 1 GiB of text. Pass a part of it: a few MB are plenty."
                    )
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"Cannot read {path} ({first_line(error)}). Check the file.") from error
    content = b"".join(pieces)
    if content.startswith(b"PK\x03\x04") or content[257:262] == b"ustar":
        raise DataError(f"{path} is an archive or a workbook. Unpack it, or save its sheet as CSV.")
    return decode(content, str(path), DataError, encoding, ", or pass --encoding")
