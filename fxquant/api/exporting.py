"""export."""

from __future__ import annotations

import importlib
import os
from pathlib import Path
from typing import Any

from fxquant.api.frozen import frozen_module
from fxquant.backends import ownership, side_files
from fxquant.backends.atomic import check_output
from fxquant.errors import ExportError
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
