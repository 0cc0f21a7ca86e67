"""Quantized weights as initializers: the frozen codes, in the narrowest ONNX type that holds them."""

from __future__ import annotations

import torch
from onnx import TensorProto
from torch import Tensor, fx
from torch.fx.node import Argument

from fxquant.backends.onnx.activations import UNSIGNED_SHIFT
from fxquant.backends.onnx.builder import FLOAT, INT8, INT32, INT64, UINT8, Value
from fxquant.backends.onnx.fusions import (
    LARGEST_SAFE_SIGNED_WEIGHT,
    held_locally,
    is_quantized,
    misreads_two_bits,
    rounded_block,
)
from fxquant.backends.onnx.rounding import FP8_TYPES, GraphAffine, exact_type
from fxquant.backends.onnx.translation import NodeTranslation, Translation, node_rule, source_of
from fxquant.config.dtypes import Dtype, Format, ScaleType
from fxquant.errors import ExportError
from fxquant.ir import ops
from fxquant.ir.dataflow import LAYOUT_OPS, MATMULS, reach, value_users
from fxquant.ir.layers import grid_of, params_of, takes_activations
from fxquant.ir.ops import aten
from fxquant.ir.program import argument
from fxquant.numerics import formats, packing
from fxquant.numerics.grid import Grid, QParams

# By width: (unsigned, signed), and the torch type whose bits they have.
_INTEGER_TYPES = {
    2: (TensorProto.UINT2, TensorProto.INT2, torch.uint8),
    4: (TensorProto.UINT4, TensorProto.INT4, torch.uint8),
    8: (UINT8, INT8, torch.uint8),
    16: (TensorProto.UINT16, TensorProto.INT16, torch.int16),
    32: (TensorProto.UINT32, INT32, torch.int32),
}
# Gather takes none of the narrow types. A runtime widens such a table once, when it loads the model.
_GATHERED_AS: dict[int, int] = {
    **dict.fromkeys((TensorProto.UINT2, TensorProto.UINT4), UINT8),
    **dict.fromkeys((TensorProto.INT2, TensorProto.INT4), INT8),
    **dict.fromkeys((*FP8_TYPES.values(), TensorProto.FLOAT4E2M1), TensorProto.FLOAT16),
}
_TRANSPOSES = {*LAYOUT_OPS, aten.numpy_T.default}
_PRODUCTS = {*MATMULS, aten.addmm.default}


class StoredWeight:
    """One weight in the file. If `is_transposed`, its last two axes are swapped there, as for MatMul."""

    def __init__(
        self,
        translation: Translation,
        name: str,
        codes: Tensor,
        grid: Grid,
        params: QParams,
        *,
        is_transposed: bool,
        meets_codes: bool,
    ) -> None:
        self.graph, self.options, self.grid = translation.graph, translation.options, grid
        self.is_transposed, self.rank = is_transposed, codes.dim()
        self.params, self.given_shape = params, tuple(codes.shape)
        self.given_codes = translation.program.paged(codes) if meets_codes else None
        self.axes = [self._stored_axis(axis) for axis in grid.axes]
        if is_transposed:
            codes, params = codes.mT, params.map(lambda part: part.mT if part.dim() else part)
        self.shape = tuple(codes.shape)
        self.param_shape = () if params.scale is None else tuple(params.scale.shape)
        shift = 0
        if meets_codes and grid.element is Dtype.int8 and not self.options.keep_int8:
            may_saturate = max(-int(codes.min()), int(codes.max())) > LARGEST_SAFE_SIGNED_WEIGHT
            shift = UNSIGNED_SHIFT if may_saturate and grid.scope != "group" else 0
        if shift and params.zero_point is None:
            params = params._replace(zero_point=codes.new_zeros(self.param_shape))
        if grid.scope == "channel" and len(self.axes) == 1:  # DequantizeLinear takes these as vectors
            params = params.map(lambda part: part.flatten() if part.dim() else part)
        self.codes = self._elements(name, codes, grid.format, shift)
        self.scale = self.zero_point = self.offset = None
        if params.scale is not None:
            self.scale = self._scale(f"{name}_scale", params.scale, params.outer_scale)
        if params.zero_point is not None:
            self.zero_point = self._elements(f"{name}_zero_point", params.zero_point, grid.format, shift)
        if params.offset is not None:
            self.offset = self._two_level(f"{name}_offset", params.offset, params.outer_offset)

    def _stored_axis(self, axis: int) -> int:
        axis %= self.rank
        return 2 * self.rank - 3 - axis if self.is_transposed and axis >= self.rank - 2 else axis

    def _elements(self, name: str, codes: Tensor, format: Format, shift: int) -> Value:
        if not format.is_scaled:
            return self.graph.store(name, codes)
        if shift:
            return self.graph.store(name, codes.view(torch.uint8) ^ shift)
        if format.levels:  # ONNX has no such type, and each level is an int8
            return self.graph.store(name, formats.decode(codes, format).to(torch.int8))
        if format.is_integer:
            least = max(format.bits, 4 if self.is_transposed and misreads_two_bits(self.shape[-1]) else 2)
            *dtypes, bits = _INTEGER_TYPES[min(width for width in _INTEGER_TYPES if width >= least)]
            return self.graph.store(name, codes.to(bits), dtypes[format.is_signed])
        if format is Dtype.fp4.format and not self.options.widen_fp4:
            return self.graph.store(name, codes, TensorProto.FLOAT4E2M1)
        if format not in FP8_TYPES:  # E4M3 holds every FP6 and FP4 value
            table = formats.encode(torch.tensor(formats.float_values(format)), Dtype.fp8_e4m3.format)
            codes, format = table[codes.int()], Dtype.fp8_e4m3.format
        return self.graph.store(name, codes, FP8_TYPES[format])

    def _scale(self, name: str, scale: Tensor, outer: Tensor | None) -> Value:
        if self.grid.scale_type is ScaleType.pof2:
            if self.grid.scope == "group":
                return self.graph.store(name, scale, TensorProto.FLOAT8E8M0).to(FLOAT)
            return self.graph.store(name, QParams(scale).affine(self.grid).scale)
        if self.grid.scale_type is ScaleType.fp8_e4m3 and outer is not None:
            inner = self.graph.store(name, scale, TensorProto.FLOAT8E4M3FN).to(FLOAT)
            return inner * self.graph.store(f"{name}_outer", outer.float())
        return self._two_level(name, scale, outer)

    def _two_level(self, name: str, inner: Tensor, outer: Tensor | None) -> Value:
        value = self.graph.store(name, inner).to(FLOAT)
        if outer is None:
            return value
        axis, ratio = self.axes[0], self.grid.outer_group_size // self.grid.group_size
        wide = _repeat(self.graph.store(f"{name}_outer", outer).to(FLOAT), axis, ratio, inner.shape[axis])
        return value * wide

    def _blocking(self) -> dict[str, int] | None:
        """The attributes of DequantizeLinear; None if it cannot read this weight."""
        if self.scale is None or self.codes.dtype == TensorProto.UINT32:
            return None
        if self.grid.format.levels:  # the optimizer would take them for int8 codes, and round the inputs too
            return None
        if self.codes.dtype == INT32 and (self.zero_point or self.grid.scope == "group"):
            return None
        if self.grid.scope == "group":
            return {"axis": self.axes[0], "block_size": self.grid.group_size}
        if len(self.axes) < 2:
            return {"axis": self.axes[0]} if self.axes else {}
        shared = [axis for axis in range(self.rank) if axis not in self.axes]
        return {"axis": shared[0], "block_size": self.shape[shared[0]]} if len(shared) == 1 else None

    @property
    def is_standard(self) -> bool:
        """Whether `values` is one DequantizeLinear."""
        return self._blocking() is not None and self.offset is None

    @property
    def suits_integer_product(self) -> bool:
        """Whether the codes are bytes with one scale for each output, or one in all."""
        per_output = self.grid.scope == "channel" and self.grid.axes == (0,)
        is_byte = self.codes.dtype in (INT8, UINT8)
        return is_byte and self.is_standard and (per_output or self.grid.scope == "tensor")

    def values(self, *, is_centred: bool = False, in_float: bool = False) -> Value:
        """The whole weight, in its stored layout; if `is_centred`, less its `centres`.

        `in_float` asks for plain arithmetic, which a runtime does once, when it loads the file.
        """
        if self.scale is None:
            return self.codes.to(FLOAT)
        zero_point = self.zero_point
        if is_centred:
            middle = self.graph.constant(self._middle, INT32).then("Expand", self.scale.sizes())
            zero_point = middle.to(self.codes.dtype)
        if not in_float and (blocking := self._blocking()) is not None:
            parts = [self.codes, self.scale, zero_point]
            if self.rank == 2 and rounded_block(self.grid):
                ranks = [2, *[len(blocking)] * 2]  # it has an attribute for each axis of its parameters
                parts = [x and held_locally(x, rank) for x, rank in zip(parts, ranks, strict=True)]
            values = self.graph.op("DequantizeLinear", *parts, dtype=FLOAT, **blocking)
        else:
            affine = GraphAffine(self._spread(self.scale), self._spread(zero_point) if zero_point else None)
            values = affine.value(self.codes.to(exact_type(self.grid.format))).to(FLOAT)
        return values + self._spread(self.offset) if self.offset and not is_centred else values

    @property
    def _middle(self) -> int:
        return int(self.grid.lowest + self.grid.highest + 1) // 2

    def centres(self) -> Value:
        """The value of each group's middle code, for a weight with offsets.

        What is left of the weight is then no larger than the weight, and so magnifies no rounding of its input.
        """
        assert self.offset is not None and self.scale is not None
        return self.offset + self.scale * self._middle

    def as_given(self, value: Value) -> Value:
        """A value in the stored layout, in the layout of the program's weight."""
        return value.swap(-2, -1, self.rank) if self.is_transposed else value

    def _full_rank(self, param: Value) -> Value:
        param = param.to(exact_type(self.grid.format))
        return param.reshape(*self.param_shape) if self.grid.scope == "channel" else param

    def _spread(self, param: Value) -> Value:
        if self.grid.scope != "group":
            return self._full_rank(param)
        return _repeat(self._full_rank(param), self.axes[0], self.grid.group_size, self.shape[self.axes[0]])

    def rows(self, ids: Value) -> Value:
        """`weight[ids]`, dequantizing only those rows.

        A tied table is stored for its MatMul. Transposing it back happens once, at load time, and leaves that
        MatMul the initializer's only reader, without which ONNX Runtime does not fuse it.
        """
        grid, shape, flat = self.grid, self.given_shape, ids.to(INT64).reshape(-1)
        axes = [axis % self.rank for axis in grid.axes]

        def pick(param: Value) -> Value:
            if grid.scope == "tensor":
                return param.to(exact_type(grid.format)).reshape(1)
            param = self.as_given(self._full_rank(param))
            if grid.scope != "group":
                return param.then("Gather", flat) if 0 in axes else param
            if axes == [0]:
                return param.then("Gather", flat % shape[0] / grid.group_size)
            return _repeat(param.then("Gather", flat), axes[0], grid.group_size, shape[axes[0]])

        table = self.as_given(self.codes.to(_GATHERED_AS.get(self.codes.dtype, self.codes.dtype)))
        rows = table.then("Gather", flat).to(exact_type(grid.format))
        if self.scale is not None:
            scale = pick(self.scale)
            zero_point, offset = (pick(param) if param else None for param in (self.zero_point, self.offset))
            rows = GraphAffine(scale, zero_point, offset).value(rows).to(FLOAT)
        return rows.reshape(ids.sizes(), *shape[1:])

    def row_sums(self) -> Value:
        """Each output's sum of weights, for a weight that suits an integer product."""
        codes, affine = self.given_codes, self.params.affine(self.grid)
        assert codes is not None
        totals = codes.sum(dim=1, keepdim=True, dtype=torch.int64).double()
        if affine.zero_point is not None:
            totals = totals - affine.zero_point * codes.shape[1]
        return self.graph.constant((totals * affine.scale).flatten(), FLOAT)


def _repeat(param: Value, axis: int, times: int, length: int) -> Value:
    return param.then("Gather", param.graph.range(length) / times, axis=axis)


def packed_node(node: Argument) -> fx.Node | None:
    """The dequantize_weight node behind an argument, if it has one."""
    if isinstance(node, fx.Node) and node.target is ops.expert_weights:
        node = node.args[0]
    return node if isinstance(node, fx.Node) and node.target is ops.dequantize_weight else None


def _unpack(translation: Translation, node: fx.Node) -> tuple[Tensor, Grid, QParams]:
    program, grid = translation.program, grid_of(node)
    if any(program.constant(source) is None for source in node.all_input_nodes):
        raise ExportError(
            f"The packed weight of {node.name} is not a constant. Export the result of fq.convert."
        )
    codes = packing.unpack(program.weight(node.args[0]).detach().cpu(), grid.format, argument(node, "shape"))
    return codes, grid, params_of(program, node).map(lambda part: part.detach().cpu())


def _readers(node: fx.Node) -> list[fx.Node]:
    """The users of every node that decodes the same codes."""
    return [user for decoder in source_of(node).users for user in decoder.users]


def _meets_codes(reader: fx.Node) -> bool:
    """Whether an integer kernel may multiply the weight by quantized activations."""
    if takes_activations(reader):
        x = source_of(reader)
        return is_quantized(x) and not (x.target is ops.dequantize and grid_of(x).format.bits > 8)
    return reader.target not in (aten.embedding.default, ops.expert_weights)


def stored_weight(translation: Translation, node: fx.Node) -> StoredWeight:
    """The file's one copy of what a dequantize_weight node decodes."""

    def store() -> StoredWeight:
        readers, (codes, grid, params) = _readers(node), _unpack(translation, node)
        is_factor = any(reader.target in (aten.linear.default, ops.expert_linear) for reader in readers)
        return StoredWeight(
            translation,
            str(node.all_input_nodes[0].target),
            codes,
            grid,
            params,
            is_transposed=is_factor and codes.dim() > 1,
            meets_codes=any(map(_meets_codes, readers)),
        )

    return translation.once((stored_weight, repr(node.args), repr(node.kwargs)), store)


def stored_experts(translation: Translation, node: fx.Node) -> list[StoredWeight]:
    """A stack of experts as one matrix each, since runtimes have kernels only for those."""

    def store() -> list[StoredWeight]:
        codes, grid, params = _unpack(translation, node)
        grid = grid.of_one_expert()

        def share(part: Tensor, expert: int) -> Tensor:
            part = part.expand(len(codes), -1, -1)[expert] if part.dim() else part
            return part if grid.axes else part.reshape(())

        return [
            StoredWeight(
                translation,
                f"{node.all_input_nodes[0].target}_{expert}",
                codes[expert],
                grid,
                params.map(lambda part, expert=expert: share(part, expert)),
                is_transposed=True,
                meets_codes=any(map(_meets_codes, _readers(node))),
            )
            for expert in range(len(codes))
        ]

    return translation.once((stored_experts, repr(node.args), repr(node.kwargs)), store)


@node_rule(ops.dequantize_weight)
def _dequantize_weight(call: NodeTranslation) -> Value:
    stored = stored_weight(call.translation, call.node)
    # As the factor of a plain product, a matrix would have the other factor rounded without being measured.
    readers = reach([call.node], value_users, lambda node: node.target not in _TRANSPOSES)
    is_factor = any(reader.target in _PRODUCTS and not is_quantized(source_of(reader)) for reader in readers)
    in_float = is_factor and stored.rank == 2 and rounded_block(stored.grid) > 0
    return call.cast(stored.as_given(stored.values(in_float=in_float)))


@node_rule(ops.expert_weights)
def _expert_weights(call: NodeTranslation) -> Value:
    return call["weight"]
