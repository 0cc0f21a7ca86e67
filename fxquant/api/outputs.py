"""lower, export, save and load."""

from __future__ import annotations

import importlib
import json
import os
from pathlib import Path
from typing import Any

from fxquant.api.frozen import frozen_module, quantized_model
from fxquant.backends import ownership, saved, side_files
from fxquant.backends.atomic import check_output
from fxquant.eager.installation import state_of
from fxquant.eager.prepared import lower_eager
from fxquant.errors import ExportError
from fxquant.inspection.summary import summarize
from fxquant.ir.program import Program
from fxquant.models import as_module
from fxquant.runs.modes import plain_modes

# Each format's module has `export(module, path, **options)`. They are imported on use, for their dependencies.
_EXPORTERS = {
    "onnx": "fxquant.backends.onnx",
    "gguf": "fxquant.backends.gguf",
    "compressed-tensors": "fxquant.backends.checkpoints.compressed",
    "quark": "fxquant.backends.checkpoints.quark",
}
_SUFFIXES = {".onnx": "onnx", ".gguf": "gguf"}
FORMATS = tuple(_EXPORTERS)


@plain_modes()
def lower(quantized: Any, **options: Any) -> Any:
    """The model on real kernels, with the same call signature. `quantized` stays usable.

    `round_activations=False` keeps weight-only kernels from rounding their inputs to 8 bits.
    """
    from fxquant.backends import cpu, gpu

    def on_kernels(module: Any) -> Any:
        lowered: Any = (gpu if module.device.type == "cuda" else cpu).lower(
            frozen_module(module, "lower"), **options
        )
        lowered.program.metadata.summary = summarize(module.program)  # kernels no longer show their grids
        return lowered

    model = quantized_model(quantized, "lower")
    state = state_of(model)
    return on_kernels(model) if state is None else lower_eager(model, state, on_kernels)


def format_of(path: str | os.PathLike[str], format: str | None) -> str:
    format = format or _SUFFIXES.get(Path(path).suffix.lower())
    if format not in _EXPORTERS:
        problem = (
            f"Unknown format {format!r}"
            if format
            else f"The format of {path} does not follow from its suffix"
        )
        raise ExportError(
            f"{problem}; allowed values are {', '.join(FORMATS)}. For fxquant's own, use fq.save."
        )
    return format


def check_destination(path: Path, format: str | None, tokenizer: Any = None) -> None:
    """Refuses a path that `export`, or with no format `save`, would refuse once the work is done."""
    if format in _SUFFIXES.values():
        folder, last = path.parent, path.name
    else:
        folder, last = path, ownership.DESCRIPTION if format is None else ownership.CONFIG
    check_output(folder, last, side_files.files_of(None if format == "gguf" else tokenizer))


@plain_modes()
def export(
    quantized: Any,
    path: str | os.PathLike[str],
    format: str | None = None,
    *,
    example_inputs: Any = None,
    **options: Any,
) -> Any:
    """Writes the model for another runtime. The format follows from the suffix unless it is given.

    `example_inputs` is one batch: to trace a model in eager mode that was quantized without any, and to check an
    ONNX file on.
    """
    format = format_of(path, format)
    module = frozen_module(quantized, "export", needs_graph=format == "onnx", example=example_inputs)
    if format == "onnx" and example_inputs is not None:
        options["example_inputs"] = example_inputs
    return importlib.import_module(_EXPORTERS[format]).export(module, Path(path), **options)


@plain_modes()
def save(quantized: Any, folder: str | os.PathLike[str], tokenizer: Any = None) -> None:
    """Writes fxquant's own format into `folder`, whole or not at all. Other files there stay.

    `tokenizer` is saved beside it, in place of the source's own. It may be any processor of transformers.
    """
    saved.save_program(program_to_save(quantized), Path(folder), tokenizer)


def program_to_save(quantized: Any) -> Program:
    module = frozen_module(quantized, "save")
    if hasattr(module, "generation_config"):  # users set their defaults on it
        module.program.metadata.generation_config = json.loads(module.generation_config.to_json_string())
    return module.program


@plain_modes()
def load(folder: str | os.PathLike[str]) -> Any:
    """Reads what `save` wrote. It needs neither the model's class nor its data, and runs no code from the folder."""
    program = saved.load_program(Path(folder))
    with saved.refusing(Path(folder)):
        return as_module(program)
