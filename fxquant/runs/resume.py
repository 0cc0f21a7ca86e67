"""Checkpoints. A run is a fixed sequence of steps, so a second run takes the first one's results by number."""

from __future__ import annotations

import json
import logging
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Mapping
from hashlib import sha256
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import torch
from torch import Tensor

from fxquant.errors import ConfigError, DiskError, first_line, warn
from fxquant.runs import values
from fxquant.runs.checksums import checksum_of
from fxquant.runs.distributed import World
from fxquant.runs.folders import is_own, make_private
from fxquant.runs.whole_files import replacing

Result = TypeVar("Result")
_MANIFEST = "run.json"
_CHECKSUM_BYTES = 8  # at the end of each checkpoint
_log = logging.getLogger("fxquant")


def digest(parts: Iterable[Tensor | str]) -> str:
    total = sha256()
    for part in parts:
        total.update(repr(part if isinstance(part, str) else (part.dtype, part.shape)).encode())
        if isinstance(part, Tensor) and part.numel():
            data = part.detach().contiguous().view(-1)
            total.update(data.as_strided(data.shape, (1,)).view(torch.uint8).cpu().numpy().data)
    return total.hexdigest()


def check_same_work(world: World, identity: Mapping[str, str]) -> None:
    for rank, other in enumerate(world.gather(dict(identity))):
        if subject := next((subject for subject in identity if other[subject] != identity[subject]), None):
            raise ConfigError(
                f"Rank {rank} has another {subject} than rank {world.rank}. Give every process the same model, "
                "config and data, all of it: fxquant divides the data itself."
            )


class ResumeLog:
    """With no folder it keeps nothing. The first process of a run writes the results, and reads them for all."""

    def __init__(self, folder: Path | None = None, world: World | None = None, name: str = "") -> None:
        self.folder, self.world = folder, world or World()
        self.name = name  # of this very sequence of results; another attempt at the same work has another
        self.steps = self.reused = 0
        self._is_in_step = False

    @staticmethod
    def open(parent: Path, identity: Mapping[str, str], world: World, part: str = "") -> ResumeLog:
        """`identity` has a digest of each thing that the results depend on. A model's parts have a log each."""
        identity = {**identity, "part": part}
        folder = parent / f"run-{digest([json.dumps(identity, sort_keys=True)])[:16]}"
        name = world.agree("" if world.rank else _begin(folder, identity))
        return ResumeLog(folder, world, name)

    @property
    def has_checkpoints(self) -> bool:
        return self.folder is not None and any(self.folder.glob("*.pt"))

    @property
    def is_recording(self) -> bool:
        """Steps inside a step are not kept: they are not taken when the outer one is read back."""
        return self.folder is not None and not self._is_in_step

    def step(self, label: str, compute: Callable[[], Result]) -> Result:
        """What `compute` returns, or returned in an earlier run; tensors are then on the CPU."""
        if self.folder is None or self._is_in_step:
            return compute()
        self.steps += 1
        path = self.folder / f"{self.steps:05}-{label}.pt"
        if found := self.world.agree(None if self.world.rank else read_file(path)):
            self.reused += 1
            if self.reused == 1:
                _log.info("Resuming from the checkpoints in %s", self.folder.parent)
            return found[0]
        self._is_in_step = True
        try:
            result = compute()
        finally:
            self._is_in_step = False
        if not self.world.rank:
            write_file(path, [result])
        return result


def _begin(folder: Path, identity: Mapping[str, str]) -> str:
    if folder.exists() and not is_own(folder):
        raise DiskError(f"{folder} belongs to another user. Choose another work folder.")
    if manifest := _manifest(folder):
        return str(manifest["name"])
    for other in filter(None, map(_manifest, folder.parent.glob("run-*"))):
        if other.get("part", "") == identity["part"]:
            changed = " and ".join(key for key, own in identity.items() if other.get(key, "") != own)
            warn(f"{folder.parent} has checkpoints that were made with another {changed}. They are not used.")
    shutil.rmtree(folder, ignore_errors=True)
    name = uuid.uuid4().hex
    content = json.dumps({**identity, "name": name}).encode()
    _write_whole(folder / _MANIFEST, lambda file: file.write(content))
    return name


def _manifest(folder: Path) -> dict[str, str] | None:
    try:
        manifest = json.loads((folder / _MANIFEST).read_bytes())
    except (OSError, ValueError):
        return None
    return manifest if isinstance(manifest, dict) and "name" in manifest else None


def read_file(path: Path, device: torch.device | str = "cpu") -> Any:
    """None if it is missing or damaged."""
    try:
        with path.open("rb") as file:
            length = file.seek(-_CHECKSUM_BYTES, os.SEEK_END)
            if file.read() != checksum_of(path, length).encode():
                raise ValueError("its checksum does not match")
            file.seek(0)
            return values.read(file, device)
    except FileNotFoundError:
        return None
    except Exception as error:
        warn(f"The checkpoint {path} is damaged ({first_line(error)}), so its work is done again.")
        return None


def write_file(path: Path, value: object) -> None:
    def write(file: BinaryIO) -> None:
        values.write(value, file)
        file.flush()
        file.write(checksum_of(Path(file.name)).encode())

    _write_whole(path, write)


def _write_whole(path: Path, write: Callable[[BinaryIO], object]) -> None:
    try:
        make_private(path.parent)
        with replacing(path) as file:
            write(file)
    except (OSError, RuntimeError) as error:
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise DiskError(
            f"Cannot write a checkpoint to {path.parent}: {first_line(cause)}. Free some disk space and run "
            "again; the finished work is kept."
        ) from error
