"""fxquant's own format: a folder with a versioned JSON description and one safetensors file."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor

from fxquant.backends.atomic import staged_folder
from fxquant.backends.saved import graph_json
from fxquant.errors import ExportError, LoadError, first_line
from fxquant.ir.program import Event, Origin, Program
from fxquant.ir.signature import Input, Signature
from fxquant.ir.types import infer_types

VERSION = 1
DESCRIPTION = "fxquant.json"
# The name holds the file's checksum, so new weights never overwrite those that the old description names.
_WEIGHTS = re.compile(r"weights-([0-9a-f]{8})\.safetensors")
_WAY_OUT = "Copy the folder again, or save the model anew."


def is_saved_model(path: str | Path) -> bool:
    return (Path(path) / DESCRIPTION).is_file()


def save_program(program: Program, folder: Path, add_files: Callable[[Path], object] | None = None) -> None:
    description = _describe(program)
    tensors, description["aliases"] = _distinct(program.weights)
    previous = _previous_weights(folder)
    with staged_folder(folder, DESCRIPTION) as stage:
        save_file(tensors, stage / "weights")
        description["weights"] = f"weights-{_checksum(stage / 'weights')}.safetensors"
        (stage / "weights").rename(stage / description["weights"])
        (stage / DESCRIPTION).write_text(json.dumps(description, separators=(",", ":")), encoding="utf-8")
        if add_files is not None:
            add_files(stage)
    if previous not in (None, description["weights"]):
        with contextlib.suppress(OSError):  # Windows keeps a file that a loaded model still maps
            (folder / str(previous)).unlink()


def load_program(folder: Path) -> Program:
    description = _read_description(folder)
    path = folder / description["weights"]
    if not path.is_file():
        raise LoadError(f"{path} is missing. {_WAY_OUT}")
    if _checksum(path) not in path.name:
        raise LoadError(f"{path} is truncated or damaged: its checksum does not match. {_WAY_OUT}")
    try:
        weights = load_file(path)
        weights |= {name: weights[stored] for name, stored in description["aliases"].items()}
        graph, modules = graph_json.decode(description["graph"], weights)
        program = Program(
            graph,
            weights,
            _signature(description["signature"]),
            {name: Origin(**{**o, "names": tuple(o["names"])}) for name, o in description["origins"].items()},
            modules,
            {path: tuple(classes) for path, classes in description["module_classes"].items()},
            metadata=description["metadata"],
            events=[Event(*event) for event in description["events"]],
        )
        program.prune()
        infer_types(program)
    except LoadError:
        raise
    except Exception as error:
        raise LoadError(
            f"{folder} does not hold a consistent model ({first_line(error)}). {_WAY_OUT}"
        ) from error
    return program


def _describe(program: Program) -> dict[str, Any]:
    if program.device.type == "meta":
        raise ExportError("This model is on the meta device, so it has no weights to save.")
    signature = dataclasses.asdict(program.signature)
    for entry in signature["inputs"]:
        entry["dtype"] = graph_json.encode_value(entry["dtype"])
    return {
        "format": "fxquant",
        "version": VERSION,
        "signature": signature,
        "graph": graph_json.encode(program.graph, program.modules),
        "origins": {name: dataclasses.asdict(origin) for name, origin in program.origins.items()},
        "module_classes": program.module_classes,
        "metadata": program.metadata,
        "events": [dataclasses.astuple(event) for event in program.events],
    }


def _signature(fields: dict[str, Any]) -> Signature:
    inputs = tuple(
        Input(
            e["name"],
            graph_json.decode_value(e["dtype"]),
            tuple(e["dims"]),
            e["default"] and tuple(e["default"]),
        )
        for e in fields["inputs"]
    )
    limits = {name: tuple(bounds) for name, bounds in fields["limits"].items()}
    converted = {
        "inputs": inputs,
        "probes": tuple(fields["probes"]),
        "positional": tuple(fields["positional"]),
    }
    return Signature(**{**fields, **converted, "limits": limits})


def _distinct(weights: dict[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Each tensor once, and the other names under which some of them go."""
    tensors, aliases = {}, {}
    names: dict[tuple[object, ...], str] = {}
    storages = set()
    for name, weight in weights.items():
        first = names.setdefault((weight.data_ptr(), weight.dtype, weight.shape, weight.stride()), name)
        if first != name:
            aliases[name] = first
            continue
        tensor = weight.detach().cpu().contiguous()
        tensors[name] = tensor.clone() if tensor.untyped_storage().data_ptr() in storages else tensor
        storages.add(tensor.untyped_storage().data_ptr())
    return tensors, aliases


def _checksum(path: Path) -> str:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            checksum = zlib.crc32(chunk, checksum)
    return f"{checksum:08x}"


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
        description = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise LoadError(f"{path} is truncated or damaged ({first_line(error)}). {_WAY_OUT}") from error
    if not isinstance(description, dict) or description.get("format") != "fxquant":
        raise LoadError(f"{path} does not describe an fxquant model. {_WAY_OUT}")
    if description.get("version") != VERSION:
        raise LoadError(
            f"{path} has format version {description.get('version')!r}, and this fxquant reads version {VERSION}. "
            "Upgrade fxquant."
        )
    if not _WEIGHTS.fullmatch(str(description.get("weights"))):
        raise LoadError(f"{path} does not name a weights file in its own folder. {_WAY_OUT}")
    return description
