"""Writing a report's file, whole or not at all."""

from __future__ import annotations

import contextlib
import os
import uuid
from pathlib import Path

from fxquant.errors import ExportError


def write_text(path: str | os.PathLike[str] | None, content: str) -> str:
    """Returns `content`. With no path nothing is written."""
    if path is None:
        return content
    file = Path(path).expanduser()
    stage = file.parent / f".fxquant-{uuid.uuid4().hex[:12]}"
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        if file.exists() and not file.is_file():  # a device or a pipe is written to, never replaced
            file.write_text(content, encoding="utf-8")
        else:
            stage.write_text(content, encoding="utf-8")
            stage.replace(file)
    except OSError as error:
        with contextlib.suppress(OSError):
            stage.unlink()
        raise ExportError(f"Cannot write {file}: {error.strerror}. Choose another path.") from error
    return content
