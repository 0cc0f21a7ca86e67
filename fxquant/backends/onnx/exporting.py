"""ONNX's parts of the flow of an export."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import onnx

from fxquant.backends.exports.flow import ExportJob, some
from fxquant.backends.exports.verification import Check
from fxquant.backends.onnx import (
    companions,
    files,
    fixed_sizes,
    interface,
    optimum,
    samples,
    seq2seq,
    verification,
    wishes,
)
from fxquant.backends.onnx.convert import Trail, convert
from fxquant.backends.onnx.input_names import with_field_names
from fxquant.backends.onnx.lockstep import CONSUMER
from fxquant.backends.onnx.translation import Options
from fxquant.errors import ExportError
from fxquant.ir import ops
from fxquant.ir.layers import grid_of
from fxquant.ir.program import Program
from fxquant.ir.specializing import specialized
from fxquant.models.hugging_face import writes_text_from_encoder

_NOTICEABLE = 0.05  # results that move this far may change a model's answers


class Written(NamedTuple):
    """One file. This holds none of its weights, which a session will load again."""

    path: Path
    program: Program
    trail: Trail
    outline: onnx.ModelProto
    is_portable: bool
    is_fixed: bool


@dataclass(frozen=True)
class LayerwiseCheck(Check):
    """Each layer had a tolerance of its own, so the results have none. `error` is None if they are random."""

    tolerance: float = math.inf
    file: str = ""
    explained: float = 0.0  # how far rounding alone can move the results
    rounds_inputs: bool = False  # of weight-only layers

    def __str__(self) -> str:
        text = f"{self.file} passed its check: in {self.consumer}, each layer matches the quantized model's."
        if self.error is None:
            return f"{text} Its results are random."
        text += f" Its results differ by {self.error:.2e} (relative L2)"
        if self.error <= self.explained:
            text += f", which is normal: rounding explains up to {self.explained:.2g}."
        else:
            text += f", which is more than expected: rounding explained up to {self.explained:.2g}."
        if self.error > min(self.explained, _NOTICEABLE):
            text += " This model magnifies rounding errors, so score the file itself."
            if self.rounds_inputs:
                text += " With round_activations=False, ONNX Runtime rounds less, and is slower."
        return text


def write(job: ExportJob, options: Options, threshold: int, input_shapes: object) -> list[Written]:
    wishes.check_opset(options.opset)
    if not isinstance(options.integer_io, bool):
        raise ExportError(f"integer_io is {options.integer_io!r}; allowed values are True and False.")
    if type(threshold) is not int or threshold < 0:
        raise ExportError(
            f"external_data_threshold is {threshold!r}; it must be a number of bytes, 0 or more."
        )
    program, is_folder = job.program, job.path.is_dir()
    _require_frozen(program)
    if job.example_inputs is not None:
        program = samples.with_example(program, job.example_inputs)
    if is_folder and writes_text_from_encoder(program) and options.form != "npu":
        if input_shapes:
            raise ExportError(
                "A decoder's steps take no input_shapes, as its cache grows. Export one .onnx file."
            )
        parts = seq2seq.parts(program, job.notices)
    else:
        whole = interface.without_echoes(interface.without_writes(program))
        whole = dataclasses.replace(whole, signature=with_field_names(whole.signature))
        sizes = wishes.fixed_sizes(whole.signature, input_shapes)
        if options.form == "npu":
            sizes = _all_sizes(job, whole, sizes)
            whole = specialized(fixed_sizes.with_example_at(whole, sizes), sizes)
        elif sizes:
            whole = fixed_sizes.with_example_at(whole, sizes)
        options = dataclasses.replace(options, sizes=sizes)
        parts = {optimum.MODEL if is_folder else job.path.name: whole}
    if is_folder and not options.is_plain:
        options = dataclasses.replace(options, loose_axes=optimum.loose_axes(program))
    folder = job.path if is_folder else job.path.parent
    written = [_write_file(job, part, folder / name, options, threshold) for name, part in parts.items()]
    if options.integer_io and not any(file.trail.edges for file in written):
        raise ExportError(
            "integer_io needs an input or an output with one static integer grid, and this model has none. "
            "Quantize with fq.preset('w8a8', all_operators=True)."
        )
    job.notices += [*_notices(program, written), *_notices_of_options(program, written, options)]
    companions.write(job, parts, is_for_onnxruntime=not options.keep_int8)
    return written


def _all_sizes(job: ExportJob, program: Program, given: dict[str, int]) -> dict[str, int]:
    sizes = wishes.completed(program.signature, program.example, given)
    if sizes != given:
        shapes = (f"{x.name} {tuple(sizes.get(str(d), d) for d in x.dims)}" for x in program.signature.inputs)
        job.notices.append(
            f"An NPU needs fixed shapes, so the file takes {', '.join(shapes)}. input_shapes sets them."
        )
    return sizes


def _require_frozen(program: Program) -> None:
    if any(node.op == "call_module" for node in program.graph.nodes):
        raise ExportError("This model still has its observers. Call fq.convert on it first.")
    if program.device.type == "meta":
        raise ExportError("This model is on the meta device and has no weights. Quantize a loaded model.")


def _write_file(job: ExportJob, program: Program, path: Path, options: Options, threshold: int) -> Written:
    converted = convert(program, options)
    if converted.model.doc_string:
        job.notices.append("The file keeps its own doc_string, so it has no model card.")
    else:
        converted.model.doc_string = job.card
    has_fp4 = any(item.dtype == onnx.TensorProto.FLOAT4E2M1 for item in converted.initializers.values())
    outline = files.write(converted, path, threshold)
    return Written(path, program, converted.trail, outline, options.keep_int8 or has_fp4, bool(options.sizes))


def verify(job: ExportJob, written: list[Written]) -> Check:
    """It has the distance of the file that is farthest from its graph."""
    found = [
        verification.verify(program, trail, outline, path, is_portable=is_portable, is_fixed=is_fixed)
        for path, program, trail, outline, is_portable, is_fixed in written
    ]
    worst = max(filter(None, found), key=lambda d: (d.error > d.explained, d.error), default=None)
    error, explained = worst or (None, 0.0)
    rounds = any(file.trail.roundings for file in written)
    return LayerwiseCheck(
        CONSUMER, error, file=str(job.destination), explained=explained, rounds_inputs=rounds
    )


def _notices(program: Program, written: list[Written]) -> list[str]:
    notices = []
    if absent := {name: x for name, x in program.carried.tensors.items() if x.is_floating_point()}:
        size = sum(x.nbytes for x in absent.values()) / 1e6
        notices.append(
            f"The ONNX file lacks {len(absent)} tensors of the source ({size:,.1f} MB), {next(iter(absent))} first, "
            "since its graph never reads them. fq.save and the checkpoint formats keep them."
        )
    if names := _each_once(file.trail.unrounded for file in written):
        notices.append(
            f"ONNX Runtime will run {len(names)} of the layers in float, {names[0]} first: its fast kernel rounds "
            "inputs to 8 bits, which was not found harmless there."
        )
    return notices


def _notices_of_options(program: Program, written: list[Written], options: Options) -> list[str]:
    notices = []
    if names := _each_once(file.trail.float_operators for file in written):
        notices.append(f"The NPU will leave these float operators to the CPU: {some(names)}.")
    if (
        options.keep_int8
        and not options.is_plain
        and any(grid_of(node).has_zero_point for node in program.calls(ops.quantize))
    ):
        notices.append(
            "keep_int8 changes no grid, and this model's activations have zero points. For symmetric int8, as "
            "TensorRT needs, quantize with fq.preset('w8a8', target='tensorrt')."
        )
    if names := _each_once(file.trail.float_edges for file in written):
        notices.append(
            f"With integer_io, {some(names)} stayed in float, for lack of one static integer grid. "
            "all_operators=True quantizes more."
        )
    dims = {dim for entry in program.signature.inputs for dim in entry.dims if isinstance(dim, str)}
    if (needs := _each_once(file.trail.unchecked for file in written)) and dims - options.sizes.keys():
        notices.append(
            f"The file cannot test its sizes, so keep TensorRT's profiles to {'; and '.join(needs)}."
        )
    return notices


def _each_once(lists: Iterable[list[str]]) -> list[str]:
    return list(dict.fromkeys(item for items in lists for item in items))
