"""Where compiled kernels are kept. Loading one runs its code, so only the user's own files count."""

from __future__ import annotations

import contextlib
import hashlib
import os
import stat
from pathlib import Path

from fxquant.errors import first_line, warn
from fxquant.runs.folders import cache_folder, make_private
from fxquant.runs.whole_files import replacing

_SHARED = stat.S_IWGRP | stat.S_IWOTH


def _check_private(path: Path) -> None:
    """Raises PermissionError if someone else could change or replace what is at `path`."""
    if os.name == "nt":  # it has no such bits, and the default folder is the user's alone
        return
    user, status = os.geteuid(), path.lstat()
    if status.st_uid != user or status.st_mode & _SHARED:
        raise PermissionError(f"{path} belongs to someone else, or others can write to it")
    for parent in path.parents:
        status = parent.stat()
        is_open = status.st_mode & stat.S_IWOTH and not status.st_mode & stat.S_ISVTX
        if is_open or status.st_uid not in (0, user):
            raise PermissionError(f"others can replace what is in {parent}")


def _checksum(library: Path) -> bytes:
    return hashlib.sha256(library.name.encode() + library.read_bytes()).hexdigest().encode()


def find(name: str) -> Path | None:
    """The library, if it is private and whole. Loading a truncated one would kill the process."""
    path = cache_folder().resolve() / name
    try:
        _check_private(path.parent)
        _check_private(path)
        return path if path.with_suffix(".sha256").read_bytes() == _checksum(path) else None
    except OSError:
        return None


def keep(built: Path) -> Path | None:
    """Puts a library in the cache, or says why not."""
    path = cache_folder().resolve() / built.name
    try:
        make_private(path.parent)
        if not os.environ.get("FXQUANT_CACHE"):  # a folder that the user chose is not ours to change
            with contextlib.suppress(OSError):
                path.parent.chmod(0o700)
        _check_private(path.parent)
        for target, content in ((path, built.read_bytes()), (path.with_suffix(".sha256"), _checksum(built))):
            with replacing(target, 0o700) as file:  # other processes may be loading or building it too
                file.write(content)
        _check_private(path)
    except OSError as error:
        warn(
            f"The compiled kernels cannot be kept in {path.parent} ({first_line(error)}), so each process "
            "compiles them again. Set FXQUANT_CACHE to a folder that only you can write to."
        )
        return None
    return path
