"""Writing a report's file, whole or not at all."""

from __future__ import annotations

import contextlib
import os
import shutil
import uuid
from pathlib import Path

from fxquant.errors import ExportError
from fxquant.runs.own_files import refuse_foreign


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
    stage = file.parent / f".fxquant-{uuid.uuid4().hex[:12]}"
    try:
        check_file(file)
        file.parent.mkdir(parents=True, exist_ok=True)
        if _is_stream(file):
            file.write_text(content, encoding="utf-8")
            return content
        stage.touch()
        with contextlib.suppress(OSError):  # it is new, or its file system has no modes
            shutil.copymode(file, stage)
        stage.write_text(content, encoding="utf-8")
        stage.replace(file)
    except OSError as error:
        with contextlib.suppress(OSError):
            stage.unlink()
        raise ExportError(f"Cannot write {file}: {error.strerror}. Choose another path.") from error
    return content
