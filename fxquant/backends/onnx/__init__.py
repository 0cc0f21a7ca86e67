"""Export to ONNX: standard operators, integer initializers and dynamic axes."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from onnx import TensorProto

from fxquant.backends import side_files
from fxquant.backends.atomic import check_output, staged_folder
from fxquant.backends.onnx import files, interface, samples, verification
from fxquant.backends.onnx.convert import Trail, convert
from fxquant.backends.onnx.translation import Options
from fxquant.errors import ExportError, suggest, warn
from fxquant.ir.program import Program

_OPTIONS = (
    "verify",
    "round_activations",
    "keep_int8",
    "widen_fp4",
    "external_data_threshold",
    "tokenizer",
    "example_inputs",
)


def export(module: Any, path: Path, **options: Any) -> float | None:
    """Writes a frozen module. The options are those of `export_program`."""
    for name in options:
        if name not in _OPTIONS:
            raise ExportError(
                f"ONNX export has no option {name!r}.{suggest(name, _OPTIONS)} "
                f"Its options are {', '.join(_OPTIONS)}."
            )
    return export_program(module.program, path, **options)


def export_program(
    program: Program,
    path: str | os.PathLike[str],
    *,
    verify: bool = True,
    round_activations: bool = True,
    keep_int8: bool = False,
    widen_fp4: bool = True,
    external_data_threshold: int = files.LARGEST_INLINE_BYTES,
    tokenizer: Any = None,
    example_inputs: Any = None,
) -> float | None:
    """Writes any program of ATen and fxquant operators to `path`, whole or not at all.

    `verify` checks the file in ONNX Runtime first, then prints and returns its relative error.
    `round_activations` lets ONNX Runtime round the inputs of those weight-only layers where that measures harmless.
    `keep_int8` leaves signed codes signed, and `widen_fp4=False` stores FP4 as such. Both are for other runtimes.
    A model of more than `external_data_threshold` bytes keeps its weights in a second file.
    A `tokenizer` is saved beside the model.
    `example_inputs` is the batch on which both are measured, in place of the model's own example.
    """
    path = Path(path)
    beside = side_files.files_of(tokenizer)
    _check(path, external_data_threshold, beside)
    if example_inputs is not None:
        program = samples.with_example(program, example_inputs)
    program = interface.without_writes(program)
    converted = convert(program, Options(keep_int8, widen_fp4, round_activations))
    has_fp4 = any(item.dtype == TensorProto.FLOAT4E2M1 for item in converted.initializers.values())
    trail, error = converted.trail, None
    with staged_folder(path.parent, last=path.name) as stage:
        outline = files.write(converted, stage / path.name, external_data_threshold)
        del converted  # frees the weights before a session loads them again
        side_files.put(beside, stage)
        if verify:
            error = verification.verify(
                program, trail, outline, stage / path.name, is_portable=keep_int8 or has_fp4
            )
    _announce(program, trail)
    if verify:
        _report(path, error)
    return error


def _check(path: Path, threshold: Any, beside: dict[str, bytes]) -> None:
    if path.is_dir():
        raise ExportError(f"{path} is a folder, and an ONNX model is a file. Use {path / 'model.onnx'}.")
    check_output(path.parent, path.name, beside)
    if type(threshold) is not int or threshold < 0:
        raise ExportError(
            f"external_data_threshold is {threshold!r}; it must be a number of bytes, 0 or more."
        )


def _announce(program: Program, trail: Trail) -> None:
    if absent := {name: x for name, x in program.carried.tensors.items() if x.is_floating_point()}:
        size = sum(x.nbytes for x in absent.values()) / 1e6
        warn(
            f"The ONNX file lacks {len(absent)} tensors of the source ({size:,.1f} MB), {next(iter(absent))} first, "
            "since its graph never reads them. fq.save and the checkpoint formats keep them."
        )
    if names := trail.unrounded:
        warn(
            f"ONNX Runtime will run {len(names)} of the layers in float, {names[0]} first: its fast kernel rounds "
            "inputs to 8 bits, which was not found harmless there."
        )


def _report(path: Path, error: float | None) -> None:
    results = (
        "Its results are random" if error is None else f"Its results differ by {error:.2e} (relative L2)"
    )
    print(f"{path}: in ONNX Runtime, each layer matches the quantized model's. {results}.")
