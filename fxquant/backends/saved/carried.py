"""How a saved model keeps what its program carries: tensors in the weights file, and side files beside it."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from pathlib import Path
from typing import Any

from torch import Tensor

from fxquant.backends import ownership
from fxquant.errors import LoadError, warn
from fxquant.ir.program import Carried, Program
from fxquant.models import side_files
from fxquant.runs.checksums import checksum
from fxquant.runs.folders import cache_folder, make_private

# No weight of a graph has a colon in its name.
_WEIGHT, _EXTRA = "carried:", "extra:"


def named_tensors(carried: Carried) -> dict[str, Tensor]:
    weights = {_WEIGHT + name: tensor for name, tensor in carried.weights.items()}
    return weights | {_EXTRA + name: tensor for name, tensor in carried.extras.items()}


def read(folder: Path, description: dict[str, Any], stored: dict[str, Tensor]) -> Carried:
    tensors = stored | {name: stored[first] for name, first in description["aliases"].items()}
    weights, extras = (
        {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
        for prefix in (_WEIGHT, _EXTRA)
    )
    if description["version"] == 1:
        return Carried(files=side_files.read(folder))
    files = _checked_files(folder, description["files"]) | side_files.read(folder)
    try:
        source = _source_note(description).read_text(encoding="utf-8")
    except (OSError, ValueError):  # it was saved by another user, or from no folder
        source = None
    return Carried(weights, extras, files, source)


def _checked_files(folder: Path, entries: dict[str, Any]) -> dict[str, bytes]:
    """Users replace a saved model's tokenizer or template on purpose, and that changes its length."""
    files = {}
    for name, entry in entries.items():
        if not ownership.is_plain(name):
            raise ValueError(f"it lists the file {name[:60]!r}, which is outside the folder")
        path = folder / name
        if not side_files.is_as_named(path) or path.stat().st_size != entry["bytes"]:
            warn(f"{path} was changed or removed since the model was saved.")
            continue
        files[name] = path.read_bytes()
        if checksum([files[name]]) != entry["checksum"]:
            raise LoadError(f"{path} is damaged: its checksum does not match. Copy the folder again.")
    return files


def _source_note(description: dict[str, Any]) -> Path:
    key = checksum([description["weights"].encode()]) + str(description["checksum"])
    return cache_folder() / "sources" / key


def note_source(carried: Carried, description: dict[str, Any]) -> None:
    """The float model's path stays out of what is shipped. The user's own cache keeps it, for `fxquant eval`."""
    if carried.folder is not None:
        with contextlib.suppress(OSError):  # eval then asks for --reference
            make_private(_source_note(description).parent)
            _source_note(description).write_text(carried.folder, encoding="utf-8")


def hide_local_paths(program: Program) -> None:
    """Version 1 kept them in the description, from where they would reach reports and exports."""
    metadata = program.metadata
    if metadata.source and side_files.is_local(metadata.source):
        program.carried = dataclasses.replace(program.carried, folder=metadata.source)
        metadata.source = None
    if metadata.hf_config is not None:
        metadata.hf_config = side_files.public_fields(metadata.hf_config)
    program.events = [
        dataclasses.replace(event, subject=re.sub(r"^.*[/\\](?=[^/\\]+\.py, line \d+$)", "", event.subject))
        for event in program.events
    ]
