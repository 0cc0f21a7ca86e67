"""Writing one file so that it is whole, old or new, whatever interrupts it and whoever reads it meanwhile."""

from __future__ import annotations

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def replacing(path: Path, mode: int | None = None) -> Iterator[BinaryIO]:
    """Yields a new file, which takes the place of `path` if nothing is raised. `mode` defaults to the old one's."""
    stage = path.with_name(f".fxquant-{uuid.uuid4().hex[:12]}")
    try:
        stage.touch(0o666 if mode is None else mode, exist_ok=False)
        with stage.open("wb") as file:
            if mode is None:
                with contextlib.suppress(OSError):  # it is new, or its file system has no modes
                    shutil.copymode(path, stage)
            yield file
            file.flush()
            os.fsync(file.fileno())
        stage.replace(path)
    finally:
        with contextlib.suppress(OSError):
            stage.unlink()
