"""ONNX in the form that TensorRT documents for explicit int8 quantization. TensorRT itself is never run."""

from __future__ import annotations

import dataclasses
import sys
from typing import TYPE_CHECKING

from fxquant.analysis.quantizers import output_axis
from fxquant.backends.exports.flow import ExportJob
from fxquant.backends.onnx import OnnxTarget, wishes
from fxquant.config.dtypes import Dtype, RoundType, ScaleType
from fxquant.config.model import Config
from fxquant.errors import ExportError
from fxquant.ir import ops
from fxquant.ir.annotations import module_of
from fxquant.ir.layers import Kind, LayerPlan, Quantizer, grid_of, kind_of, weight_of
from fxquant.ir.program import Program
from fxquant.ir.table import LayerEntry, LayerTable
from fxquant.numerics.grid import Grid

if TYPE_CHECKING:
    from fxquant.backends.onnx.exporting import Written

OPSET = 20  # the last that TensorRT 10.0 reads
_BYTES = (Dtype.int8, Dtype.uint8)
_FLOAT_SCALES = (ScaleType.float32, ScaleType.float16, ScaleType.bfloat16, ScaleType.pof2)
_WAY_OUT = "Choose 'w8a8', or the target 'onnx'."


def _is_symmetric_int8(grid: Grid) -> bool:
    is_plain = not (grid.float_offset or grid.signed_scale) and grid.scale_type in _FLOAT_SCALES
    return grid.element is Dtype.int8 and grid.symmetric and is_plain


def _holds_input(grid: Grid) -> bool:
    is_whole = not grid.reduce_range and grid.rounding is RoundType.half_even
    return _is_symmetric_int8(grid) and grid.scope == "tensor" and is_whole


def _holds_weight(grid: Grid, kind: Kind) -> bool:
    per_output = grid.scope == "channel" and grid.axes == (output_axis(kind),)
    return _is_symmetric_int8(grid) and (per_output or grid.scope == "tensor")


class TensorRtTarget(OnnxTarget):
    name = "tensorrt"
    default_preset = "w8a8"
    search_presets = ("w8a8",)
    sums_int8_exactly = True
    quantizes_skips = True

    def fit(self, table: LayerTable, config: Config) -> None:
        if config.all_operators:
            self.refuse("all_operators", "it wants only the inputs of layers quantized", "Leave it unset.")
        if table.quantizes_cache:
            self.refuse("a quantized KV cache", "its operators take no int8 tensors", "Leave kv_cache unset.")
        for entry in table.layers:
            if entry.layer.kind == "experts":
                self.refuse(
                    entry.name, "the sizes of routed experts follow the data", "Choose the target 'onnx'."
                )
        for entry in table.quantized:
            self._fit_layer(entry)
        if not table.quantized:
            self.refuse("weight-only layers", "an int8 layer needs a static range for its input", _WAY_OUT)

    def _fit_layer(self, entry: LayerEntry) -> None:
        plan, kind = entry.plan, entry.layer.kind
        if not (plan.inputs and all(plan.inputs) and (plan.weight or entry.weight is None)):
            entry.keep_float("TensorRT's int8 layers have both a quantized input and a quantized weight")
            return
        inputs = [quantizer for quantizer in plan.inputs if quantizer]
        if any(q.is_dynamic or q.grid.element not in _BYTES or q.grid.scope != "tensor" for q in inputs):
            self.refuse(
                f"the input of {entry.name}", "its form has static 8-bit integers with one scale", _WAY_OUT
            )
        weight = plan.weight
        if weight and (weight.grid.element not in _BYTES or weight.grid.scope == "group"):
            self.refuse(f"the weight of {entry.name}", "its form has 8-bit integers with no groups", _WAY_OUT)
        if weight and (weight.grid.reduce_range or not _holds_weight(weight.grid, kind)):
            weight = Quantizer(Grid(Dtype.int8, "channel", (output_axis(kind),)))
        signed = (
            q if _holds_input(q.grid) else dataclasses.replace(q, grid=Grid(Dtype.int8)) for q in inputs
        )
        if (fitted := LayerPlan(weight=weight, inputs=tuple(signed))) != plan:
            entry.adjust(fitted, "symmetric int8 inputs and weights, with biases and outputs in float")

    def loading_code(self, frozen: Program) -> str:
        return (
            "import tensorrt\n\nlogger = tensorrt.Logger()\nnetwork = tensorrt.Builder(logger).create_network()\n"
            'tensorrt.OnnxParser(network, logger).parse_from_file("model.onnx")  # this file'
        )

    def write(  # type: ignore[override]
        self,
        job: ExportJob,
        *,
        opset: int = OPSET,
        input_shapes: wishes.InputShapes | None = None,
        external_data_threshold: int = sys.maxsize,
    ) -> list[Written]:
        from fxquant.backends.onnx import exporting
        from fxquant.backends.onnx.translation import Options

        _require_fitted(job.program)
        options = Options(keep_int8=True, round_activations=False, opset=opset or OPSET, form="tensorrt")
        return exporting.write(job, options, external_data_threshold, input_shapes)


def _require_fitted(program: Program) -> None:
    """An export rounds nothing again, so the grids must be TensorRT's already."""
    for node in program.calls(ops.quantize, ops.fake_quantize, ops.cache_encode, ops.dequantize_weight):
        grid = grid_of(node)
        if node.target is ops.dequantize_weight:
            kinds = [
                kind_of(user) if kind_of(user) and weight_of(user) is node else None for user in node.users
            ]
            has_codes = all(getattr(user.args[0], "target", None) is ops.dequantize for user in node.users)
            is_held = has_codes and all(kind and _holds_weight(grid, kind) for kind in kinds)
        else:
            is_held = node.target is ops.quantize and _holds_input(grid)
        if not is_held:
            raise ExportError(
                f"TensorRT's form has symmetric int8 inputs and weights, and {module_of(node) or 'the model'} has "
                f"{grid.describe()} otherwise. Quantize with fq.preset('w8a8', target='tensorrt'), which calibrates "
                "on those grids."
            )
