"""Export to ONNX: standard operators, integer initializers and dynamic axes."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

from onnx import TensorProto

from fxquant.backends.atomic import check_folder, staged_folder
from fxquant.backends.onnx import files, verification
from fxquant.backends.onnx.convert import convert
from fxquant.backends.onnx.translation import Options
from fxquant.errors import ExportError, suggest, warn
from fxquant.ir.program import Program
from fxquant.ir.types import infer_types

_OPTIONS = ("verify", "keep_int8", "widen_fp4", "external_data_threshold", "tokenizer")
# Kernels that sum in another order flip a few codes, which moves the results of a sound file by far less.
_SUSPICIOUS_ERROR = 0.25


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
    path: Path,
    *,
    verify: bool = False,
    keep_int8: bool = False,
    widen_fp4: bool = False,
    external_data_threshold: int = files.LARGEST_INLINE_BYTES,
    tokenizer: Any = None,
) -> float | None:
    """Writes any program of ATen and fxquant operators to `path`, whole or not at all.

    `verify` runs the file in ONNX Runtime first, then prints and returns its relative error.
    `keep_int8` leaves signed codes signed, for runtimes that demand it; ONNX Runtime then needs VNNI.
    `widen_fp4` stores FP4 weights as FP8, which ONNX Runtime can run.
    A model of more than `external_data_threshold` bytes keeps its weights in a second file.
    A `tokenizer` is saved beside the model.
    """
    _check(path, external_data_threshold, tokenizer)
    converted = convert(program, Options(keep_int8, widen_fp4))
    lacks_kernel = any(item.dtype == TensorProto.FLOAT4E2M1 for item in converted.initializers.values())
    replaced, error = files.data_files(path), None
    with staged_folder(path.parent, last=path.name) as stage:
        written = files.write(converted, stage / path.name, external_data_threshold)
        del converted  # frees the weights before a session loads them again
        if tokenizer is not None:
            tokenizer.save_pretrained(stage)
        if verify and not lacks_kernel:
            typed = program.copy()
            infer_types(typed)
            error = verification.measure(typed, stage / path.name)
    for file in replaced:
        if file.name not in written:
            file.unlink(missing_ok=True)
    if lacks_kernel:
        warn(
            f"{path} is valid ONNX, but ONNX Runtime has no CPU kernel for its FP4 weights. "
            "Pass widen_fp4=True to store the same values as FP8, which it runs."
        )
    if verify and error is not None and program.metadata.get("is_random"):
        print(f"{path}: it runs in ONNX Runtime. Its results are random, so they were not compared.")
        return None
    if verify:
        _report(path, error)
    return error


def _check(path: Path, threshold: Any, tokenizer: Any) -> None:
    if path.is_dir():
        raise ExportError(f"{path} is a folder, and an ONNX model is a file. Use {path / 'model.onnx'}.")
    check_folder(path.parent)
    if type(threshold) is not int or threshold < 0:
        raise ExportError(
            f"external_data_threshold is {threshold!r}; it must be a number of bytes, 0 or more."
        )
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise ExportError(f"tokenizer must be a Hugging Face tokenizer, not a {type(tokenizer).__name__}.")


def _report(path: Path, error: float | None) -> None:
    if error is None:
        print(f"{path}: not checked, as ONNX Runtime cannot run FP4 weights.")
        return
    print(
        f"{path}: in ONNX Runtime, the results differ from the frozen graph's by {error:.2e} (relative L2)."
    )
    if error > _SUSPICIOUS_ERROR or math.isnan(error):
        warn(f"{path} differs from the frozen graph by {error:.0%}. Compare the two on real data first.")
