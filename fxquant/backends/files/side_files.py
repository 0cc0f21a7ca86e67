"""The tokenizer, the processor and the source's other side files, in an output."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from fxquant.backends.files import ownership
from fxquant.errors import ExportError, warn
from fxquant.ir.program import Program
from fxquant.models.hugging_face import config_of
from fxquant.models.side_files import PROCESSOR, TOKENIZER, is_of, read, without_local_paths

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def with_the_sources(program: Program, given: dict[str, bytes], folder: Path, last: str) -> dict[str, bytes]:
    """A given tokenizer or processor takes the place of the source's. So does one that the user put in `folder`."""
    files = dict(program.carried.files)
    users = ownership.users_tokenizer_files(folder, last)
    for kind in (TOKENIZER, PROCESSOR):
        own = {name for name in files if is_of(name, kind)}
        is_given = any(is_of(name, kind) for name in given)
        is_users = any(is_of(name, kind) for name in users)
        if is_given or is_users:
            files = {name: content for name, content in files.items() if name not in own}
        if own and is_users and not is_given and not _is_saved_again(program, own, folder):
            warn(f"The folder keeps the {'tokenizer' if kind is TOKENIZER else 'processor'} that was there.")
    return files | given


def _is_saved_again(program: Program, own: set[str], folder: Path) -> bool:
    """Whether the folder's tokenizer is the source's, as its own save_pretrained writes it."""
    if not any(is_of(name, TOKENIZER) for name in own):
        return False
    ours, theirs = (_tokenizer_in(files, program) for files in (program.carried.files, read(folder)))
    return ours is not None and theirs is not None and ours.get_vocab() == theirs.get_vocab()


def files_of(tokenizer: PreTrainedTokenizerBase | None) -> dict[str, bytes]:
    """What a tokenizer or processor saves, less any path of this machine."""
    if tokenizer is None:
        return {}
    _check(tokenizer)
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        paths = {path.relative_to(folder).as_posix(): path for path in sorted(Path(folder).rglob("*"))}
        return {n: without_local_paths(n, path.read_bytes()) for n, path in paths.items() if path.is_file()}


def _check(tokenizer: object) -> None:
    if not hasattr(tokenizer, "save_pretrained"):
        raise ExportError(f"tokenizer must be a transformers tokenizer, not a {type(tokenizer).__name__}.")


def put(files: Mapping[str, bytes], folder: Path) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def tokenizer_of(program: Program, given: PreTrainedTokenizerBase | None) -> PreTrainedTokenizerBase | None:
    """The given tokenizer, or else the source's own, if that loads without running its code."""
    if given is None:
        return _tokenizer_in(program.carried.files, program)
    _check(given)
    return given


def _tokenizer_in(side_files: Mapping[str, bytes], program: Program) -> PreTrainedTokenizerBase | None:
    import transformers

    files = {name: content for name, content in side_files.items() if is_of(name, TOKENIZER)}
    if not files.keys() - {"tokenizer_config.json", "chat_template.jinja"}:  # it would make up an empty one
        return None
    with tempfile.TemporaryDirectory() as folder:
        put(files | {"config.json": json.dumps(program.metadata.hf_config or {}).encode()}, Path(folder))
        try:
            return transformers.AutoTokenizer.from_pretrained(
                folder, trust_remote_code=False, config=config_of(program)
            )
        except (OSError, ValueError, TypeError, ImportError):
            return None
