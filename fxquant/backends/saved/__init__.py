"""fxquant's own format: a folder with a versioned JSON description and one safetensors file."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from fxquant.backends import side_files
from fxquant.backends.atomic import staged_folder
from fxquant.backends.ownership import DESCRIPTION, entry_for
from fxquant.backends.saved import carried, checks, limits, weights_file
from fxquant.backends.saved.description import check_shape, describe, program_of
from fxquant.errors import ExportError, LoadError, first_line
from fxquant.ir.program import Program
from fxquant.runs.checksums import checksum

VERSION = 2
# The name holds the file's checksum, so new weights never overwrite those that the old description names.
_WEIGHTS = re.compile(r"weights-([0-9a-f]{8})\.safetensors")
_WAY_OUT = "Copy the folder again, or save the model anew."


def is_saved_model(path: str | Path) -> bool:
    return (Path(path) / DESCRIPTION).is_file()


def save_program(
    program: Program, folder: Path, tokenizer: Any = None, check: Callable[[Path], object] | None = None
) -> None:
    """`check` sees the written model before it replaces anything, and may raise."""
    if program.device.type == "meta":
        raise ExportError("This model is on the meta device, so it has no weights to save.")
    tensors, aliases = _distinct(program.weights | carried.named_tensors(program.carried))
    description = {"format": "fxquant", "version": VERSION, **describe(program), "aliases": aliases}
    _check_loadable(description, tensors)
    with staged_folder(folder, DESCRIPTION) as stage:
        side_files.write(program, stage, tokenizer, folder, DESCRIPTION)
        files = sorted(path for path in stage.rglob("*") if path.is_file())
        description["files"] = {path.relative_to(stage).as_posix(): entry_for(path) for path in files}
        description["weights"] = f"weights-{weights_file.write(tensors, stage / 'weights')}.safetensors"
        (stage / "weights").rename(stage / description["weights"])
        description = sealed(description)
        (stage / DESCRIPTION).write_text(_text(description), encoding="utf-8")
        if check is not None:
            check(stage)
    carried.note_source(program.carried, description)


def _text(description: dict[str, Any]) -> str:
    return json.dumps(description, separators=(",", ":"))


def sealed(description: dict[str, Any]) -> dict[str, Any]:
    """With the checksum of all its other content. Reformatting the file does not change it."""
    content = json.loads(_text({key: value for key, value in description.items() if key != "checksum"}))
    return content | {"checksum": checksum([_text(content).encode()])}


def _check_loadable(description: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """What could not be loaded is not saved."""
    try:
        text = json.dumps(description)
        if len(text) > limits.DESCRIPTION_BYTES:
            raise ValueError(f"its description is larger than {limits.DESCRIPTION_BYTES >> 20} MiB")
        check_shape(as_read := json.loads(text))
        checks.check_program(program_of(as_read, tensors))
    except (TypeError, ValueError, LoadError) as error:
        raise ExportError(f"fxquant's format cannot hold this model: {error}. Use fq.export.") from error


def load_program(folder: Path, *, paged: bool = False) -> Program:
    description = _read_description(folder)
    with refusing(folder):
        check_shape(description)
        has_checksum = description["version"] > 1 or "checksum" in description
        if has_checksum and description.get("checksum") != sealed(description)["checksum"]:
            raise LoadError(f"{folder / DESCRIPTION} is damaged: its checksum does not match. {_WAY_OUT}")
        path = folder / description["weights"]
        if not path.is_file():
            raise LoadError(f"{path} is missing. {_WAY_OUT}")
        tensors = weights_file.read(path, path.stem.removeprefix("weights-"), paged=paged)
        if tensors is None:
            raise LoadError(f"{path} is truncated or damaged: its checksum does not match. {_WAY_OUT}")
        program = program_of(description, tensors)
        checks.check_program(program)
        program.carried = carried.read(folder, description, tensors)
        carried.hide_local_paths(program)
    return program


@contextlib.contextmanager
def refusing(folder: Path) -> Iterator[None]:
    """Whatever goes wrong with a folder's content is the folder's fault."""
    try:
        yield
    except LoadError:
        raise
    except Exception as error:
        cause = (str(error) if type(error) is ValueError else first_line(error))[:300]
        raise LoadError(f"{folder} does not hold a consistent model ({cause}). {_WAY_OUT}") from error


def _distinct(weights: dict[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Each tensor once, and the other names under which some of them go."""
    names: dict[tuple[object, ...], str] = {}
    firsts = {
        name: names.setdefault((weight.data_ptr(), weight.dtype, weight.shape, weight.stride()), name)
        for name, weight in weights.items()
    }
    return {name: weights[name] for name in names.values()}, {
        n: first for n, first in firsts.items() if n != first
    }


def _read_description(folder: Path) -> dict[str, Any]:
    path = folder / DESCRIPTION
    if not path.is_file():
        problem = f"has no {DESCRIPTION}" if folder.is_dir() else "is not a folder"
        raise LoadError(f"{folder} {problem}. Pass a folder that fq.save or `fxquant quantize` wrote.")
    try:
        if path.stat().st_size > limits.DESCRIPTION_BYTES:
            raise LoadError(
                f"{path} is larger than {limits.DESCRIPTION_BYTES >> 20} MiB, which no model's is."
            )
        description = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise LoadError(f"{path} is truncated or damaged ({first_line(error)}). {_WAY_OUT}") from error
    if not isinstance(description, dict) or description.get("format") != "fxquant":
        raise LoadError(f"{path} does not describe an fxquant model. {_WAY_OUT}")
    version = description.get("version")
    if type(version) is not int or version < 1:
        raise LoadError(f"{path} has no format version. {_WAY_OUT}")
    if version > VERSION:
        raise LoadError(
            f"{path} has format version {version}, and this fxquant reads up to {VERSION}. Upgrade fxquant."
        )
    if not _WEIGHTS.fullmatch(str(description.get("weights"))):
        raise LoadError(f"{path} does not name a weights file in its own folder. {_WAY_OUT}")
    return description
