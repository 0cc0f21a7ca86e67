"""Finding a saved model's folder, which for a hub name is in the hub's cache."""

from __future__ import annotations

import contextlib
import glob
import os
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import TypedDict, Unpack

from fxquant.backends.files import ownership
from fxquant.errors import LoadError, first_line
from fxquant.models import hub, side_files


class Access(TypedDict, total=False):
    """The options of huggingface_hub's downloads."""

    token: str | bool | None
    cache_dir: str | Path | None
    force_download: bool
    local_files_only: bool


def folder_of(name: str | os.PathLike[str], subfolder: str = "", **access: Unpack[Access]) -> Path:
    if not isinstance(name, str) or not is_on_hub(name):
        return Path(name, subfolder).expanduser()
    from huggingface_hub.errors import EntryNotFoundError, RemoteEntryNotFoundError

    try:
        with contextlib.suppress(EntryNotFoundError):
            return _fetched(name, PurePosixPath(subfolder), access)
        return _fetched_pipeline(name, PurePosixPath(subfolder), access)
    except RemoteEntryNotFoundError as error:
        raise LoadError(
            f"{name} on the hub has no {PurePosixPath(subfolder, ownership.DESCRIPTION)}, so it is no model that "
            "fxquant saved. Check the name, the revision and the subfolder."
        ) from error
    except LoadError:
        raise
    except Exception as error:
        raise LoadError(
            f"{name} is not a folder, nor a model that the hub gives ({first_line(error)}). Check the path; or the "
            "name, the revision and the token."
        ) from error


def is_on_hub(name: str) -> bool:
    """A mistyped path must not fetch a stranger's model: "runs/best" is a path wherever the folder "runs" exists."""
    repository, revision = hub.split(name)
    owner, _, model = repository.partition("/")
    return not side_files.is_local(name) and (
        revision is not None or (bool(model) and not Path(owner).is_dir())
    )


def _fetched(name: str, subfolder: PurePosixPath, access: Access) -> Path:
    """Beside the files that the description lists, a tokenizer may have been added."""
    from fxquant.backends.saved.folder import own_files

    def wanted(folder: Path) -> list[str]:
        listed = (glob.escape(file) for file in own_files(folder) if file != hub.CARD)
        return [*listed, *side_files.TOKENIZER, *side_files.PROCESSOR]

    return _snapshot(name, subfolder / ownership.DESCRIPTION, wanted, access)


def _fetched_pipeline(name: str, subfolder: PurePosixPath, access: Access) -> Path:
    """diffusers keeps each component in a folder. None of its code or pickles is fetched."""
    kinds = ("*.json", "*.safetensors", *side_files.TOKENIZER)
    return _snapshot(name, subfolder / ownership.PIPELINE, lambda _: [f"*/{kind}" for kind in kinds], access)


def _snapshot(name: str, first: PurePosixPath, wanted: Callable[[Path], list[str]], access: Access) -> Path:
    """The folder of the file `first`, with the others that are then wanted, all from one commit."""
    from huggingface_hub import hf_hub_download, snapshot_download

    repository, revision = hub.split(name)
    file = Path(hf_hub_download(repository, str(first), revision=revision, **access))
    commit = hub.commit_of(file.parents[len(first.parts) - 1])
    patterns = [
        str(PurePosixPath(glob.escape(str(first.parent)), pattern)) for pattern in wanted(file.parent)
    ]
    snapshot_download(repository, revision=commit, allow_patterns=patterns, **access)
    return file.parent
