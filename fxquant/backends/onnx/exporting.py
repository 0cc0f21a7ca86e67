"""ONNX's parts of the flow of an export."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import onnx

from fxquant.backends.exports.flow import ExportJob
from fxquant.backends.exports.verification import Check
from fxquant.backends.onnx import files, interface, samples, verification
from fxquant.backends.onnx.convert import Trail, convert
from fxquant.backends.onnx.translation import Options
from fxquant.errors import ExportError
from fxquant.ir.program import Program


class Written(NamedTuple):
    """It holds none of the file's weights, which a session will load again."""

    program: Program
    trail: Trail
    outline: onnx.ModelProto
    is_portable: bool


@dataclass(frozen=True)
class LayerwiseCheck(Check):
    """Each layer had a tolerance of its own, so the results have none. `error` is None if they are random."""

    tolerance: float = math.inf
    file: str = ""

    def __str__(self) -> str:
        results = "are random" if self.error is None else f"differ by {self.error:.2e} (relative L2)"
        return f"{self.file}: in {self.consumer}, each layer matches the quantized model's. Its results {results}."


def write(job: ExportJob, options: Options, threshold: int) -> Written:
    if type(threshold) is not int or threshold < 0:
        raise ExportError(
            f"external_data_threshold is {threshold!r}; it must be a number of bytes, 0 or more."
        )
    program = job.program
    if job.example_inputs is not None:
        program = samples.with_example(program, job.example_inputs)
    program = interface.without_echoes(interface.without_writes(program))
    converted = convert(program, options)
    if converted.model.doc_string:
        job.notices.append("The file keeps its own doc_string, so it has no model card.")
    else:
        converted.model.doc_string = job.card
    has_fp4 = any(item.dtype == onnx.TensorProto.FLOAT4E2M1 for item in converted.initializers.values())
    outline = files.write(converted, job.path, threshold)
    job.notices += _notices(program, converted.trail)
    return Written(program, converted.trail, outline, options.keep_int8 or has_fp4)


def verify(job: ExportJob, written: Written) -> Check:
    program, trail, outline, is_portable = written
    error = verification.verify(program, trail, outline, job.path, is_portable=is_portable)
    return LayerwiseCheck("ONNX Runtime", error, file=str(job.destination))


def _notices(program: Program, trail: Trail) -> list[str]:
    notices = []
    if absent := {name: x for name, x in program.carried.tensors.items() if x.is_floating_point()}:
        size = sum(x.nbytes for x in absent.values()) / 1e6
        notices.append(
            f"The ONNX file lacks {len(absent)} tensors of the source ({size:,.1f} MB), {next(iter(absent))} first, "
            "since its graph never reads them. fq.save and the checkpoint formats keep them."
        )
    if names := trail.unrounded:
        notices.append(
            f"ONNX Runtime will run {len(names)} of the layers in float, {names[0]} first: its fast kernel rounds "
            "inputs to 8 bits, which was not found harmless there."
        )
    return notices
