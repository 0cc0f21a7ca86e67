"""Writing a report's file, whole or not at all."""

from __future__ import annotations

import os
from pathlib import Path

from fxquant.errors import ExportError
from fxquant.runs.own_files import refuse_foreign
from fxquant.runs.whole_files import replacing


def check_file(file: Path) -> None:
    """Refuses, before any long work, what `write_text` would not replace."""
    if not _is_stream(file):
        refuse_foreign(file)


def _is_stream(file: Path) -> bool:
    """A device or a pipe is written to, never replaced."""
    return file.exists() and not file.is_file()


def write_text(path: str | os.PathLike[str] | None, content: str) -> str:
    """Returns `content`. With no path nothing is written."""
    if path is None:
        return content
    file = Path(path).expanduser()
    try:
        check_file(file)
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("wb") if _is_stream(file) else replacing(file) as out:
            out.write(content.encode())
    except OSError as error:
        raise ExportError(f"Cannot write {file}: {error.strerror}. Choose another path.") from error
    return content
