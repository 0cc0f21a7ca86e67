"""fxquant's own format: a folder with a versioned JSON description and one safetensors file."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

from fxquant.backends.atomic import staged_folder
from fxquant.backends.saved import checks, limits, weights_file
from fxquant.backends.saved.description import check_shape, describe, program_of
from fxquant.errors import ExportError, LoadError, first_line
from fxquant.ir.program import Program

VERSION = 1
DESCRIPTION = "fxquant.json"
# The name holds the file's checksum, so new weights never overwrite those that the old description names.
_WEIGHTS = re.compile(r"weights-([0-9a-f]{8})\.safetensors")
_WAY_OUT = "Copy the folder again, or save the model anew."


def is_saved_model(path: str | Path) -> bool:
    return (Path(path) / DESCRIPTION).is_file()


def save_program(program: Program, folder: Path, add_files: Callable[[Path], object] | None = None) -> None:
    if program.device.type == "meta":
        raise ExportError("This model is on the meta device, so it has no weights to save.")
    tensors, aliases = _distinct(program.weights)
    description = {"format": "fxquant", "version": VERSION, **describe(program), "aliases": aliases}
    _check_loadable(description, tensors)
    previous = _previous_weights(folder)
    with staged_folder(folder, DESCRIPTION) as stage:
        description["weights"] = f"weights-{weights_file.write(tensors, stage / 'weights')}.safetensors"
        (stage / "weights").rename(stage / description["weights"])
        (stage / DESCRIPTION).write_text(json.dumps(description, separators=(",", ":")), encoding="utf-8")
        if add_files is not None:
            add_files(stage)
    if previous not in (None, description["weights"]):
        with contextlib.suppress(OSError):  # Windows keeps a file that a loaded model still maps
            (folder / str(previous)).unlink()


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


def load_program(folder: Path) -> Program:
    description = _read_description(folder)
    with refusing(folder):
        check_shape(description)
        path = folder / description["weights"]
        if not path.is_file():
            raise LoadError(f"{path} is missing. {_WAY_OUT}")
        if weights_file.checksum_of(path) not in path.name:
            raise LoadError(f"{path} is truncated or damaged: its checksum does not match. {_WAY_OUT}")
        program = program_of(description, load_file(path))
        checks.check_program(program)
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


def _previous_weights(folder: Path) -> str | None:
    try:
        return _read_description(folder)["weights"]
    except LoadError:
        return None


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
            f"{path} has format version {version}, and this fxquant reads version {VERSION}. Upgrade fxquant."
        )
    if not _WEIGHTS.fullmatch(str(description.get("weights"))):
        raise LoadError(f"{path} does not name a weights file in its own folder. {_WAY_OUT}")
    return description
