"""What lies beside a saved model's description and weights: its side files, and the user's note of its source."""

from __future__ import annotations

import contextlib
from pathlib import Path

from fxquant.backends.files import ownership
from fxquant.backends.saved.schema import Description
from fxquant.errors import LoadError, warn
from fxquant.models import side_files
from fxquant.runs.checksums import checksum
from fxquant.runs.folders import cache_folder, make_private


def read(folder: Path, description: Description) -> dict[str, bytes]:
    """Users replace a saved model's tokenizer or template on purpose, and that changes its length."""
    files = {}
    for name, entry in description.files.items():
        if not ownership.is_plain(name):
            raise ValueError(f"it lists the file {name[:60]!r}, which is outside the folder")
        path = folder / name
        if name in ownership.COMPANIONS:
            continue
        if not side_files.is_as_named(path) or path.stat().st_size != entry.bytes:
            if not _is_whole_json(path):
                warn(f"{path} was changed or removed since the model was saved.")
            continue
        files[name] = path.read_bytes()
        if checksum([files[name]]) != entry.checksum:
            raise LoadError(f"{path} is damaged: its checksum does not match. Copy the folder again.")
    return files | side_files.read(folder)


def _is_whole_json(path: Path) -> bool:
    """Such a file was not cut short. A tokenizer's own save_pretrained rewrites them."""
    return side_files.is_as_named(path) and side_files.json_in(path) is not None


def _source_note(description_checksum: str, weights: str) -> Path:
    return cache_folder() / "sources" / (checksum([weights.encode()]) + description_checksum)


def note_source(description_checksum: str, weights: str, source: str) -> None:
    """The float model's path stays out of what is shipped. The user's own cache keeps it, for `fxquant eval`."""
    note = _source_note(description_checksum, weights)
    with contextlib.suppress(OSError):  # eval then asks for --reference
        make_private(note.parent)
        note.write_text(source, encoding="utf-8")


def noted_source(description_checksum: str, weights: str) -> str | None:
    try:
        return _source_note(description_checksum, weights).read_text(encoding="utf-8")
    except (OSError, ValueError):  # it was saved by another user, or from no folder
        return None
