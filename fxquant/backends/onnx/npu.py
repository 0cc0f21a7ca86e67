"""ONNX as the compilers of neural accelerators take it. docs/onnx-npu.md has the rules, and their sources."""

from __future__ import annotations

import dataclasses
import sys
from typing import TYPE_CHECKING

from fxquant.backends.exports.flow import ExportJob
from fxquant.backends.onnx import OnnxTarget, wishes
from fxquant.config.dtypes import Dtype, RoundType
from fxquant.config.model import Config
from fxquant.errors import ExportError
from fxquant.ir import ops
from fxquant.ir.annotations import module_of
from fxquant.ir.layers import Quantizer, grid_of
from fxquant.ir.program import Program
from fxquant.ir.table import LayerEntry, LayerTable
from fxquant.numerics.grid import Grid

if TYPE_CHECKING:
    from fxquant.backends.onnx.exporting import Written

_BYTES = (Dtype.int8, Dtype.uint8)
_ACTIVATIONS = (*_BYTES, Dtype.int16, Dtype.uint16, Dtype.bfloat16)
_WEIGHTS = (*_ACTIVATIONS, Dtype.int4, Dtype.uint4, Dtype.int32)  # biases and other constants too
_WAY_OUT = "Choose 'xint8', 'w8a8', 'a16w8' or 'bf16'; or the target 'onnx'."


def _holds_activation(grid: Grid) -> bool:
    is_plain = not (grid.float_offset or grid.reduce_range) and grid.rounding is RoundType.half_even
    return grid.element in _ACTIVATIONS and grid.scope == "tensor" and is_plain


def _holds_weight(grid: Grid) -> bool:
    return grid.element in _WEIGHTS and grid.scope != "group" and not grid.float_offset


class NpuTarget(OnnxTarget):
    name = "npu"
    default_preset = "w8a8"
    search_presets = ("w8a8", "a16w8")
    sums_int8_exactly = True
    is_integer_accelerator = True

    def fit(self, table: LayerTable, config: Config) -> None:
        if table.is_causal_lm:
            self.refuse("a language model", "its cache grows, and all shapes must be fixed", "Choose 'onnx'.")
        for entry in table.layers:
            if entry.layer.kind == "experts":
                self.refuse(entry.name, "the sizes of routed experts follow the data", "Choose 'onnx'.")
        for entry in table.quantized:
            self._fit_layer(entry)
        if not any(entry.plan.input for entry in table.quantized):
            self.refuse("weight-only layers", "each operator needs a static range for its input", _WAY_OUT)

    def _fit_layer(self, entry: LayerEntry) -> None:
        plan = entry.plan
        for quantizer in filter(None, (*plan.inputs, plan.output)):
            if quantizer.is_dynamic or not _holds_activation(quantizer.grid):
                reason = "its values are static 8- or 16-bit integers with one scale, or bfloat16"
                self.refuse(f"the activations of {entry.name}", reason, _WAY_OUT)
        if plan.weight is None:
            return
        if not _holds_weight(grid := plan.weight.grid):
            self.refuse(f"the weight of {entry.name}", "its weights are integers with no groups", _WAY_OUT)
        # Only ONNX Runtime's CPU kernels need the eighth bit kept free. Gather takes a table with one scale.
        grid = dataclasses.replace(grid, reduce_range=False)
        if entry.layer.kind == "embedding":
            grid = dataclasses.replace(grid, scope="tensor", axes=())
        if grid != plan.weight.grid:
            entry.plan = dataclasses.replace(plan, weight=Quantizer(grid))

    def write(  # type: ignore[override]
        self,
        job: ExportJob,
        *,
        opset: int | None = None,
        input_shapes: wishes.InputShapes | None = None,
        integer_io: bool = False,
        external_data_threshold: int = sys.maxsize,
    ) -> list[Written]:
        from fxquant.backends.onnx import exporting
        from fxquant.backends.onnx.translation import Options

        _require_fitted(job.program)
        options = Options(
            keep_int8=True, round_activations=False, opset=opset, integer_io=integer_io, form="npu"
        )
        return exporting.write(job, options, external_data_threshold, input_shapes)


def _require_fitted(program: Program) -> None:
    """An export rounds nothing again, so the ranges must be there already."""
    way_out = "Quantize with target='npu', as in fq.preset('w8a8', target='npu')."
    if program.signature.is_causal_lm:
        raise ExportError(
            "An NPU needs fixed shapes, and a language model's cache grows. Choose format='onnx'."
        )
    for node in program.calls(ops.quantize, ops.fake_quantize, ops.dequantize_weight):
        holds = _holds_weight if node.target is ops.dequantize_weight else _holds_activation
        if node.target is ops.fake_quantize or not holds(grid_of(node)):
            place = module_of(node) or "the model"
            raise ExportError(f"An NPU cannot hold the {grid_of(node).describe()} of {place}. {way_out}")
    is_scaled = all(grid_of(node).format.is_scaled for node in program.calls(ops.quantize))
    if is_scaled and not (program.metadata.config or {}).get("all_operators"):
        raise ExportError(
            f"An NPU needs a range for every value, and this model has them only at its layers. {way_out}"
        )
