"""Names on the Hugging Face hub. One may end in its revision, as in "owner/name@v2", and so travels with it."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TypeVar

from fxquant.compat import transformers_api
from fxquant.errors import ConfigError
from fxquant.models import side_files

Model = TypeVar("Model")
CARD = "README.md"
_LICENSE_FIELDS = ("license", "license_name", "license_link")


def at(model: Model, revision: str | None) -> Model | str:
    """The model that a user names, with `revision=` as part of its name."""
    if revision is None:
        return model
    if not isinstance(model, str) or side_files.is_local(model):
        what = model if isinstance(model, (str, os.PathLike)) else f"a {type(model).__name__}"
        raise ConfigError(f"A revision is for a model's name on the hub, and {what} is none. Leave it unset.")
    if split(model)[1] is not None:
        raise ConfigError(f"{model} names its revision already. Give only one.")
    if not isinstance(revision, str) or side_files.is_local(f"{model}@{revision}"):
        raise ConfigError(f"The revision {revision!r} is no name of a branch, a tag or a commit.")
    return f"{model}@{revision}"


def split(source: str) -> tuple[str, str | None]:
    """A folder or a repository, and the revision, as transformers takes them."""
    if side_files.is_local(source):
        return source, None
    repository, _, revision = source.partition("@")
    return repository, revision or None


def find_file(source: str, name: str) -> Path | None:
    """A file of a folder, or of a hub model, which is downloaded."""
    repository, revision = split(source)
    return transformers_api.find_file(repository, name, revision)


def commit_of(folder: Path) -> str | None:
    """If the folder is a repository's in the hub's cache."""
    is_cached = folder.parent.name == "snapshots" and folder.parent.parent.name.startswith("models--")
    return folder.name if is_cached else None


def name_of(origin: str) -> str | None:
    """The hub model that a library loaded from `origin`, which may be a folder in the hub's cache."""
    if not side_files.is_local(origin):
        return origin
    snapshot = next(filter(commit_of, (Path(origin), *Path(origin).parents)), None)
    return snapshot.parents[1].name.removeprefix("models--").replace("--", "/") if snapshot else None


def fetch_side_files(source: str) -> Path:
    """Returns their folder in the cache. Without a network, those that are there serve."""
    from huggingface_hub import snapshot_download
    from tqdm import tqdm

    class Silent(tqdm):
        def __init__(self, *args: object, **kwargs: object) -> None:
            super().__init__(disable=True)

    repository, revision = split(source)
    patterns = [*side_files.WANTED, CARD]
    return Path(snapshot_download(repository, revision=revision, allow_patterns=patterns, tqdm_class=Silent))


def license_in(folder: Path) -> dict[str, str]:
    """The fields of a model card that state it. Nothing else is taken from the card, which may be private."""
    from huggingface_hub import metadata_load
    from yaml import YAMLError

    try:
        fields = metadata_load(folder / CARD) if side_files.is_as_named(folder / CARD) else None
    except (OSError, ValueError, RecursionError, YAMLError):
        return {}
    return {key: value for key in _LICENSE_FIELDS if isinstance(value := (fields or {}).get(key), str)}
