"""Writing files so that a failure or Ctrl-C leaves what was there."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path

from safetensors import SafetensorError

from fxquant.errors import ExportError
from fxquant.runs.journal import digest
from fxquant.runs.workspace import exclusively


def check_folder(folder: Path) -> None:
    """Refuses, before any long work, a folder that cannot be written."""
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not existing.is_dir():
        raise ExportError(f"Cannot write to {folder}: {existing} is a file. Choose another path.")
    if not os.access(existing, os.W_OK):
        raise ExportError(f"Cannot write to {folder}: no permission for {existing}. Choose another path.")


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Holds Ctrl-C back until the end, so that it cannot leave a mix of old and new files."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGINT) is None:
        yield
        return
    held: list[int] = []
    handler = signal.signal(signal.SIGINT, lambda number, _: held.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            signal.raise_signal(signal.SIGINT)


@contextlib.contextmanager
def staged_folder(folder: Path, last: str, obsolete: Iterable[str] = ()) -> Iterator[Path]:
    """Yields an empty folder, whose files move into `folder` once all are written.

    A new folder appears in one step. In an existing one, other files stay, and the file named `last`, which
    should be the one that refers to the rest, is replaced last. Those of the `obsolete` files that
    nothing replaced are then removed.
    """
    folder = folder.absolute()
    check_folder(folder)
    is_new = not folder.exists()
    # Always the same name, so that a second writer is noticed and what a killed one left is cleared.
    stage = (folder.parent if is_new else folder) / f".fxquant-{digest([folder.name, last])[:12]}"
    with _staging(stage, folder):
        yield stage
        files = sorted(
            (path for path in stage.rglob("*") if path.is_file()), key=lambda path: path.name == last
        )
        for path in files:
            path.chmod(stage.stat().st_mode & 0o666)  # some writers leave their files private
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        if is_new:
            stage.rename(folder)
        with _uninterrupted():
            for path in () if is_new else files:
                destination = folder / path.relative_to(stage)
                destination.parent.mkdir(parents=True, exist_ok=True)
                path.replace(destination)
            for name in set(obsolete) - {path.name for path in files}:
                (folder / name).unlink(missing_ok=True)


@contextlib.contextmanager
def _staging(stage: Path, folder: Path) -> Iterator[None]:
    try:
        stage.parent.mkdir(parents=True, exist_ok=True)
        with exclusively(stage.with_name(f"{stage.name}.lock"), folder):
            shutil.rmtree(stage, ignore_errors=True)
            try:
                stage.mkdir()
                yield
            finally:
                shutil.rmtree(stage, ignore_errors=True)
    except (OSError, SafetensorError) as error:
        raise ExportError(f"Cannot write to {folder}: {error}. Check the path and the free space.") from error
