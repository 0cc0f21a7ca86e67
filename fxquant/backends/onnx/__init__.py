"""Export to ONNX: standard operators, integer initializers and dynamic axes. Only an export imports onnx."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fxquant.analysis import sizes
from fxquant.analysis.fitting import STEP
from fxquant.backends.exports import flow
from fxquant.backends.exports.flow import Exported, ExportJob
from fxquant.backends.exports.verification import Check
from fxquant.backends.onnx import companions, wishes
from fxquant.backends.onnx.input_names import with_field_names
from fxquant.config.model import Config
from fxquant.config.runtimes import Hardware, ModelKind
from fxquant.config.targets import Target
from fxquant.errors import ExportError
from fxquant.ir.program import Event, Program
from fxquant.ir.table import LayerTable
from fxquant.models.hugging_face import writes_text_from_encoder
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
    may_be_folder = True
    library = "onnx"

    def fit(self, table: LayerTable, config: Config) -> None:
        outline = table.empty_program()
        outline.signature = table.signature or outline.signature
        for consumer, objection in companions.objections(outline, is_folder=True).items():
            table.events.append(Event(STEP, "fallback", consumer, objection))

    def accelerated(self, runtime: str, hardware: Hardware, model: ModelKind) -> Sequence[str]:
        """ONNX Runtime fuses these into its integer operators and MatMulNBits."""
        if runtime != "onnxruntime" or self.name != OnnxTarget.name:
            return ()
        return {
            "decoder": ("w4a16", "w8a16", "w8a8-dynamic"),
            "convolutional": ("w8a8",),
            "other": ("w8a8-dynamic", "w8a8"),
        }[model]

    def loading_code(self, frozen: Program) -> str:
        if writes_text_from_encoder(frozen):
            sessions = 'model = {path: onnxruntime.InferenceSession(path) for path in glob.glob("*.onnx")}'
            return f"import glob\n\nimport onnxruntime\n\n{sessions}"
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
        opset: int | None = None,
        input_shapes: wishes.InputShapes | None = None,
        integer_io: bool = False,
        external_data_threshold: int = sys.maxsize,
    ) -> list[Written]:
        """`round_activations` lets ONNX Runtime round the inputs of weight-only layers where that measures harmless.

        `keep_int8` leaves signed codes signed, and `widen_fp4=False` stores FP4 as such. Both are for other runtimes.
        `input_shapes` fixes the sizes of inputs by their names, and with `integer_io` the file takes and returns codes.
        A model of more than `external_data_threshold` bytes, or than one file holds, keeps its weights in a second.
        """
        from fxquant.backends.onnx import exporting
        from fxquant.backends.onnx.translation import Options

        options = Options(keep_int8, widen_fp4, round_activations, opset=opset, integer_io=integer_io)
        return exporting.write(job, options, external_data_threshold, input_shapes)

    def check_options(self, options: Mapping[str, Any], config: Config, traced: Program | None) -> None:
        wishes.check_opset(options.get("opset"), config.global_quant_config.weight)
        if traced is not None and traced.signature.inputs:
            wishes.fixed_sizes(with_field_names(traced.signature), options.get("input_shapes"))
        inputs = config.global_quant_config.input_tensors
        wishes.check_wide_activations(options.get("opset"), inputs)
        if options.get("integer_io") and (
            not inputs or inputs.is_dynamic or not inputs.element.format.is_integer
        ):
            raise ExportError("integer_io needs static integer activations. Choose a scheme such as w8a8.")

    def verify(self, job: ExportJob, written: list[Written]) -> Check:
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
