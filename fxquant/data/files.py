"""Finding the files of a source, and reading their bytes."""

from __future__ import annotations

import codecs
import glob
import gzip
import io
import os
import re
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path

from fxquant.config.decoding import encoding_of, without_marks
from fxquant.data.samples import EncodingError
from fxquant.errors import DataError, first_line, suggest, warn

Source = str | os.PathLike[str]

IMAGES = frozenset(
    {".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".avif"}
)
SOUNDS = frozenset({".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff"})
TABLES = frozenset({".csv", ".tsv", ".tab", ".json", ".jsonl", ".ndjson", ".parquet"})
TEXTS = frozenset({".txt", ".text", ".md", ".rst", ".raw", ".tokens"})
ARRAYS = frozenset({".npy", ".npz"})
KNOWN = IMAGES | SOUNDS | TABLES | TEXTS | ARRAYS
LARGEST_TEXT_BYTES = 1 << 30
BLOCK = 1 << 20
_HEAD_BYTES = 8 * BLOCK  # which tell the encoding
_LEAST_PIECES = 64
_CHARACTER_START = re.compile(rb"[^\x80-\xbf\xdc-\xdf][^\xdc-\xdf]")  # in UTF-8 and UTF-16 alike
_TOO_LARGE = "{} holds over 1 GiB of text. Pass a part of it: a few MB are plenty."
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
    if re.match(r"\w\w+://", str(source)):
        return DataError(f"{source} is a URL, and fxquant fetches none. Download it, and give its path.")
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


def text_blocks(path: Path, encoding: str | None = None) -> Iterator[str]:
    """The file's text in blocks, with LF line ends. Only as much is read as is asked for."""
    what, way_out, lines = str(path), ", or name its encoding", 0
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
            if head.startswith(b"PK\x03\x04") or head[257:262] == b"ustar":
                raise DataError(f"{path} is an archive or a workbook. Unpack it, or save its sheet as CSV.")
            encoding = encoding_of(_whole_characters(head), what, EncodingError, encoding, way_out)
            "".encode(encoding)  # refuses codecs that are not for text
            decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
            start, size = io.BytesIO(head), 0
            while content := start.read(BLOCK) or file.read(BLOCK):
                if (size := size + len(content)) > LARGEST_TEXT_BYTES:
                    raise DataError(_TOO_LARGE.format(path))
                block = decoder.decode(content, final=len(content) < BLOCK)
                lines += block.count("\n")
                yield without_marks(block, what, DataError)
            if rest := decoder.decode(b"", final=True):
                yield rest
    except LookupError:
        raise DataError(f"Unknown encoding {encoding!r}. Use a name such as utf-8, cp1252 or gbk.") from None
    except UnicodeError as error:
        lines += getattr(error, "object", b"").count(b"\n", 0, getattr(error, "start", 0))
        raise EncodingError(
            f"{path} is not {encoding} text (line {lines + 1}). Save it as UTF-8{way_out}."
        ) from None
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"Cannot read {path} ({first_line(error)}). Check the file.") from error


def _whole_characters(head: bytes) -> bytes:
    """A head that is not the whole file may end inside a character."""
    if len(head) < _HEAD_BYTES:
        return head
    ends = range(len(head) - 4, 0, -4)
    return head[: next((end for end in ends if _CHARACTER_START.match(head, end)), None)]


def spread_text(path: Path, encoding: str | None, most: int) -> str:
    """All of a text, or if it has over `most` characters, pieces of whole lines from all over it."""
    if path.is_file() and path.stat().st_size > LARGEST_TEXT_BYTES:
        raise DataError(_TOO_LARGE.format(path))
    size = max(min(most // _LEAST_PIECES, BLOCK), 1)
    pieces = (b[at : at + size] for b in text_blocks(path, encoding) for at in range(0, len(b), size))
    kept: list[str] = []
    stride, total = 1, 0
    for index, piece in enumerate(pieces):
        if index % stride == 0:
            kept.append(piece)
            total += len(piece)
        if total > most:
            kept, stride = kept[::2], 2 * stride
            total = sum(map(len, kept))
    if stride == 1:
        return "".join(kept)
    return "\n".join(text[text.find("\n") + 1 : text.rfind("\n") + 1].strip("\n") or text for text in kept)
