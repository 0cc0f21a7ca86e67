"""Folders that only their user may read. Working files show the calibration data."""

from __future__ import annotations

import os
from pathlib import Path


def make_private(folder: Path) -> None:
    """Makes the folder and its missing parents. One that exists keeps its mode."""
    for path in reversed((folder, *folder.parents)):
        if not path.is_dir():
            path.mkdir(mode=0o700, exist_ok=True)


def is_own(path: Path) -> bool:
    return not hasattr(os, "geteuid") or path.stat().st_uid == os.geteuid()


def cache_folder() -> Path:
    """Where fxquant keeps, for this user, what it can do without."""
    if chosen := os.environ.get("FXQUANT_CACHE"):
        return Path(chosen)
    base = os.environ.get("LOCALAPPDATA" if os.name == "nt" else "XDG_CACHE_HOME")
    return Path(base or os.path.expanduser("~/.cache"), "fxquant")
