"""Export to ONNX: standard operators, integer initializers and dynamic axes. Only an export imports onnx."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fxquant.analysis import sizes
from fxquant.backends.exports import flow
from fxquant.backends.exports.flow import Exported, ExportJob
from fxquant.backends.exports.verification import Check
from fxquant.config.targets import Target
from fxquant.ir.program import Program
from fxquant.models.module import ProgramModule

if TYPE_CHECKING:
    from fxquant.backends.onnx.exporting import Written

_CODE_WIDTHS = (2, 4, 8, 16, 32)
_NODE_BYTES = 210  # what a node of the program takes in the file's graph, on average


class MeasuredExport(float, Exported):
    """The record of a checked export, which is also the number `check.error`."""

    __str__ = float.__repr__


class OnnxTarget(Target):
    name = "onnx"
    runs_online_ops = True
    suffix = ".onnx"
    file_mark = rb"\x08.\x12\x07fxquant"  # the producer
    needs_graph = True
    library = "onnx"

    def loading_code(self, frozen: Program) -> str:
        return 'import onnxruntime\n\nmodel = onnxruntime.InferenceSession("model.onnx")  # this file'

    def estimate_bytes(self, frozen: Program) -> int:
        codes = sum(sizes.packed_bytes(weight, _CODE_WIDTHS) for weight, _ in sizes.quantized_weights(frozen))
        return codes + sizes.float_parameter_bytes(frozen) + _NODE_BYTES * len(frozen.graph.nodes)

    def write(
        self,
        job: ExportJob,
        *,
        round_activations: bool = True,
        keep_int8: bool = False,
        widen_fp4: bool = True,
        external_data_threshold: int = sys.maxsize,
    ) -> Written:
        """`round_activations` lets ONNX Runtime round the inputs of weight-only layers where that measures harmless.

        `keep_int8` leaves signed codes signed, and `widen_fp4=False` stores FP4 as such. Both are for other runtimes.
        A model of more than `external_data_threshold` bytes, or than one file holds, keeps its weights in a second.
        """
        from fxquant.backends.onnx import exporting
        from fxquant.backends.onnx.translation import Options

        return exporting.write(job, Options(keep_int8, widen_fp4, round_activations), external_data_threshold)

    def verify(self, job: ExportJob, written: Written) -> Check:
        from fxquant.backends.onnx import exporting

        return exporting.verify(job, written)

    def result(self, exported: Exported) -> Exported:
        if exported.check is None or exported.check.error is None:
            return exported
        measured = float.__new__(MeasuredExport, exported.check.error)
        vars(measured).update(vars(exported))
        return measured


def export_program(program: Program, path: str | os.PathLike[str], **options: Any) -> Exported:
    """`fq.export` for any program of ATen and fxquant operators."""
    return flow.export(OnnxTarget(), ProgramModule(program.copy()), Path(path), **options)
