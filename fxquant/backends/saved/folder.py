"""Writes and reads the folder of a saved model: a JSON description, one safetensors file, and side files."""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from torch import Tensor

from fxquant.backends.files import side_files
from fxquant.backends.files.atomic import staged_folder
from fxquant.backends.files.ownership import DESCRIPTION, GENERATION_CONFIG, entry_for, listed, yielding
from fxquant.backends.saved import (
    WAY_OUT,
    carried,
    companions,
    limits,
    refusing,
    refusing_to_save,
    schema,
    version_1,
    weights_file,
)
from fxquant.backends.saved.description import describe, named_tensors, program_of
from fxquant.compat.torch_api import storage_key
from fxquant.config.fields import JsonObject
from fxquant.errors import ExportError, LoadError, first_line
from fxquant.ir.program import Program
from fxquant.models.hub import CARD
from fxquant.runs.checksums import checksum

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

VERSION = 2
# The name holds the file's checksum, so new weights never overwrite those that the old description names.
_WEIGHTS = re.compile(r"weights-([0-9a-f]{8})\.safetensors")


def write(
    program: Program,
    folder: Path,
    tokenizer: PreTrainedTokenizerBase | None,
    card: str | None,
    check: Callable[[Path], object] | None,
) -> None:
    tensors, aliases = _distinct(named_tensors(program))
    if any(tensor.is_meta for tensor in tensors.values()):
        raise ExportError("This model is on the meta device, so it has no weights to save.")
    fields = _loadable_description(program, tensors, aliases)
    files = side_files.with_the_sources(program, side_files.files_of(tokenizer), folder, DESCRIPTION)
    files = companions.configs(program.metadata) | files | ({CARD: card.encode()} if card else {})
    files = yielding(files, folder, DESCRIPTION)
    with staged_folder(folder, DESCRIPTION, files) as stage:
        fields["files"] = {name: entry_for(stage / name) for name in sorted(files)}
        fields["weights"] = f"weights-{weights_file.write(tensors, stage / 'weights')}.safetensors"
        (stage / "weights").rename(stage / fields["weights"])
        fields = sealed(fields)
        (stage / DESCRIPTION).write_text(_text(fields), encoding="utf-8")
        if check is not None:
            check(stage)
    if program.carried.folder is not None:
        carried.note_source(fields["checksum"], fields["weights"], program.carried.folder)


def _distinct(tensors: dict[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Each tensor once, and the other names under which some of them go."""
    names: dict[object, str] = {}
    aliases = {}
    for name, tensor in tensors.items():
        first = names.setdefault(storage_key(tensor), name)
        if first != name:
            aliases[name] = first
    return {name: tensors[name] for name in names.values()}, aliases


def _loadable_description(
    program: Program, tensors: dict[str, Tensor], aliases: dict[str, str]
) -> JsonObject:
    """The files are not written yet, so it names none."""
    with refusing_to_save():
        fields = {"format": "fxquant", "version": VERSION, **describe(program)}
        text = _text(fields | {"aliases": aliases, "files": {}, "weights": ""})
        if len(text) > limits.DESCRIPTION_BYTES:
            raise ValueError(f"its description is larger than {limits.DESCRIPTION_BYTES >> 20} MiB")
        fields = json.loads(text)
        schema.check_size(fields)
        program_of(schema.Description.of(fields), tensors)
    return fields


def _text(fields: JsonObject) -> str:
    return json.dumps(fields, separators=(",", ":"))


def sealed(fields: JsonObject) -> JsonObject:
    """A description with the checksum of all its other content. Reformatting the file does not change it."""
    content = {key: value for key, value in fields.items() if key != "checksum"}
    return content | {"checksum": checksum([_text(content).encode()])}


def read(folder: Path, paged: bool) -> Program:
    fields = _read_json(folder)
    is_old = fields["version"] == 1
    with refusing(folder):
        schema.check_size(fields)
        if ("checksum" in fields or not is_old) and fields.get("checksum") != sealed(fields)["checksum"]:
            raise LoadError(f"{folder / DESCRIPTION} is damaged: its checksum does not match. {WAY_OUT}")
        description = schema.Description.of(version_1.upgraded(fields) if is_old else fields)
        program = program_of(description, _read_tensors(folder / description.weights, paged))
        source = carried.noted_source(description.checksum, description.weights)
        files = carried.read(folder, description)
        program.carried = dataclasses.replace(program.carried, files=files, folder=source)
        if GENERATION_CONFIG in description.files:
            companions.follow_edits(folder, program.metadata)
        if is_old:
            version_1.complete(program)
    return program


def own_files(folder: Path) -> list[str]:
    """The names of a saved model's files."""
    return [DESCRIPTION, _read_json(folder)["weights"], *listed(folder / DESCRIPTION)]


def _read_tensors(path: Path, paged: bool) -> dict[str, Tensor]:
    if not path.is_file():
        raise LoadError(f"{path} is missing. {WAY_OUT}")
    tensors = weights_file.read(path, path.stem.removeprefix("weights-"), paged=paged)
    if tensors is None:
        raise LoadError(f"{path} is truncated or damaged: its checksum does not match. {WAY_OUT}")
    return tensors


def _read_json(folder: Path) -> JsonObject:
    path = folder / DESCRIPTION
    if not path.is_file():
        problem = f"has no {DESCRIPTION}" if folder.is_dir() else "is not a folder"
        raise LoadError(f"{folder} {problem}. Pass a folder that fq.save or `fxquant quantize` wrote.")
    try:
        if path.stat().st_size > limits.DESCRIPTION_BYTES:
            raise LoadError(
                f"{path} is larger than {limits.DESCRIPTION_BYTES >> 20} MiB, which no model's is."
            )
        fields = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise LoadError(f"{path} is truncated or damaged ({first_line(error)}). {WAY_OUT}") from error
    if not isinstance(fields, dict) or fields.get("format") != "fxquant":
        raise LoadError(f"{path} does not describe an fxquant model. {WAY_OUT}")
    version = fields.get("version")
    if type(version) is not int or version < 1:
        raise LoadError(f"{path} has no format version. {WAY_OUT}")
    if version > VERSION:
        raise LoadError(
            f"{path} has format version {version}, and this fxquant reads up to {VERSION}. Upgrade fxquant."
        )
    if not _WEIGHTS.fullmatch(str(fields.get("weights"))):
        raise LoadError(f"{path} does not name a weights file in its own folder. {WAY_OUT}")
    return fields
