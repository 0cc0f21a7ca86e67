"""The folder in which a run keeps its checkpoints and what does not fit in memory."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

import filelock

from fxquant.errors import BusyError, DiskError
from fxquant.runs.distributed import World
from fxquant.runs.folders import make_private
from fxquant.runs.resume import ResumeLog


@contextlib.contextmanager
def exclusively(lock_file: Path, subject: Path) -> Iterator[None]:
    """The system releases the lock of a process that dies, so none is ever stale."""
    lock = filelock.FileLock(lock_file, blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise BusyError(
            f"Another run is writing to {subject}. Wait for it, or choose another path."
        ) from None
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            lock_file.unlink()
        lock.release()


class Workspace:
    """One run at a time has it. Only entries with our own names are ever removed from it."""

    def __init__(self, folder: str | os.PathLike[str], world: World | None = None) -> None:
        self.folder, self.world = Path(folder).absolute(), world or World()
        self.scratch = self.folder / f"scratch-{os.environ.get('RANK', self.world.rank)}"
        self.logs: list[ResumeLog] = []  # one for each part of the model
        self._held = contextlib.ExitStack()

    def __enter__(self) -> Workspace:
        try:
            make_private(self.folder)
            self._held.enter_context(exclusively(self.folder / f"lock-{self.world.rank}", self.folder))
        except OSError as error:
            raise DiskError(
                f"Cannot work in {self.folder}: {error.strerror}. Choose another folder."
            ) from error
        shutil.rmtree(self.scratch, ignore_errors=True)  # what a killed run left
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)
        for log in self.logs:
            if log.folder is not None and not self.world.rank and not log.has_checkpoints:
                shutil.rmtree(log.folder, ignore_errors=True)
        self._held.close()
        with contextlib.suppress(OSError):
            self.folder.rmdir()

    @property
    def resume(self) -> ResumeLog:
        """The latest log."""
        return self.logs[-1] if self.logs else ResumeLog()

    @property
    def has_checkpoints(self) -> bool:
        return any(log.has_checkpoints for log in self.logs)

    def open_resume_log(self, identity: Mapping[str, str], part: str = "") -> ResumeLog:
        self.logs.append(ResumeLog.open(self.folder, identity, self.world, part))
        return self.logs[-1]

    def discard_checkpoints(self) -> None:
        for folder in self.folder.glob("run-" + "[0-9a-f]" * 16):
            shutil.rmtree(folder, ignore_errors=True)
