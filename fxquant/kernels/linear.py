"""Linear layers, lookups and norms, with what can be fused before and after a matrix product."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fxquant.config.dtypes import Dtype
from fxquant.errors import InputError
from fxquant.kernels.elementwise import Curve, as_rows, index_count, operand
from fxquant.kernels.layout import C, Fields
from fxquant.kernels.memory import round_up
from fxquant.kernels.plan import BoundSchedule, PlanBuilder, Schedule, View, constant
from fxquant.kernels.rounding import Coding, Rounder
from fxquant.kernels.weights import PackedMatrix, pack, pad_rows
from fxquant.numerics.grid import Grid

# Inputs that share a scale where a weight-only layer rounds its activations to int8.
INTERNAL_SPAN = 64
# So many products of two bytes cannot overflow an int32.
_LONGEST_BLOCK = 1 << 15
_WHOLE_ROW = 1 << 40


def _vector(values: Tensor | None, width: int) -> Tensor | None:
    if values is not None and values.shape != (width,):
        raise InputError(f"A layer of width {width} has a weight or bias of shape {tuple(values.shape)}.")
    return None if values is None else values.detach().to("cpu", torch.float32).contiguous()


@dataclass(frozen=True, eq=False)
class Normalize:
    """Along the last axis: a norm, a weight, a bias, Hadamard blocks, a second weight and a Kronecker product."""

    norm: int = C.NORM_NONE
    epsilon: float = 0.0
    weight: Tensor | None = None
    bias: Tensor | None = None
    hadamard: int = 0
    late_weight: Tensor | None = None
    factors: tuple[Tensor, Tensor] | None = None

    def fields(self, width: int) -> Fields:
        if self.hadamard and (width % self.hadamard or self.hadamard & (self.hadamard - 1)):
            raise InputError(f"A Hadamard block of {self.hadamard} does not suit rows of {width}.")
        vectors = {name: _vector(getattr(self, name), width) for name in ("weight", "bias", "late_weight")}
        fields = {"norm": self.norm, "epsilon": self.epsilon, "hadamard": self.hadamard, **vectors}
        if self.factors is None:
            return fields
        left, right = (x.detach().to("cpu", torch.float32).contiguous() for x in self.factors)
        rows, columns = len(left), len(right)
        is_square = (left.shape, right.shape) == ((rows, rows), (columns, columns))
        if not is_square or rows * columns != width or rows > C.MOST_LEFT or columns > C.MOST_RIGHT:
            raise InputError(
                f"Factors of {tuple(left.shape)} and {tuple(right.shape)} do not suit rows of {width}."
            )
        return {**fields, "left": left, "right": right, "right_size": columns}

    def plan(self, builder: PlanBuilder, x: View) -> View:
        width, output = x.shape[-1], builder.empty(x.shape)
        x, stride = as_rows(builder, x, width)
        step = {"input": operand(x, strides=[stride]), "rows": math.prod(x.shape[:-1]), "output": output}
        builder.emit("normalize", step, builder.template("normalize", self._fixed_fields, width))
        return output

    def _fixed_fields(self, builder: PlanBuilder, width: int) -> Fields:
        return {"width": width, "before": self.fields(width)}


@dataclass(frozen=True, eq=False)
class Epilogue:
    """What follows a layer's sums, in the order of the fields. A gate comes after `first`."""

    bias: Tensor | None = None
    first: Curve | None = None
    regrid: Coding | None = None  # quantizes and dequantizes
    residual_coding: Coding | None = None
    last: Curve | None = None  # only a clamp
    output_coding: Coding | None = None

    def fields(self, width: int, panel: int, matrix: PackedMatrix | None = None) -> Fields:
        """The C struct `epilogue`, but for its operands. `width` is that of the sums."""
        bias = _vector(self.bias, width)
        if bias is not None:
            bias = torch.cat([bias, bias.new_zeros(panel)]) if matrix is None else matrix.arrange(bias, panel)
        return {
            "bias": bias,
            "first": self.first and self.first.fields(),
            "gated": matrix is not None and matrix.gated,
            "regrid": self.regrid and self.regrid.fields(),
            "last": self.last and self.last.fields(),
        }

    def plan(
        self, builder: PlanBuilder, shape: tuple[int, ...], residual: View | None
    ) -> tuple[View, Fields]:
        """The output, and the struct's operands."""
        width = shape[-1]
        output = builder.empty(
            shape, torch.float32 if self.output_coding is None else self.output_coding.dtype
        )
        fields = {"output": operand(output, self.output_coding, [width])}
        if residual is not None:
            residual, stride = as_rows(builder, residual.expand(shape), width, self.residual_coding)
            fields["residual"] = operand(residual, self.residual_coding, [stride])
        return output, fields


def internal_rounder(matrix: PackedMatrix) -> Rounder:
    """The int8 rounding that lets a weight-only layer use integer products, where csrc/redo.h allows."""
    storage = matrix.storage
    span = INTERNAL_SPAN if storage.group >= storage.depth else math.gcd(storage.group, INTERNAL_SPAN)
    return Rounder(Grid(Dtype.int8, "group", (-1,), span), min(span, storage.depth), is_optional=True)


def _weight_fields(builder: PlanBuilder, matrix: PackedMatrix, with_sums: bool) -> Fields:
    if matrix.data is None:
        pack(builder.library, [matrix])
    if matrix.panel != builder.library.panel:
        raise InputError("These weights were packed for another instruction set. Lower the model again.")
    if with_sums and matrix.sums is None:
        matrix.sums = _column_sums(builder, matrix)
    return {**matrix.fields(), "sums": matrix.sums if with_sums else None}


def _column_sums(outer: PlanBuilder, matrix: PackedMatrix) -> Tensor:
    """The product with a row of ones, in packed order and padded to whole panels."""
    builder, depth = PlanBuilder(outer.library), matrix.storage.depth
    columns = round_up(matrix.columns, matrix.panel)
    ones = constant(torch.ones(depth, dtype=torch.int8, device="cpu"))
    sums = builder.empty([columns])
    step = {
        "weight": {**matrix.fields(), "columns": columns},
        "input": operand(ones),
        "rows": 1,
        "block": integer_block(matrix),
        "after": {"output": operand(sums)},
    }
    builder.emit("linear", step)
    return BoundSchedule(Schedule(builder, [sums]).allocate()).run()[0]


def integer_block(matrix: PackedMatrix, rounder: Rounder | None = None) -> int:
    """How many inputs share one integer sum; zero if the product cannot be taken in integers."""
    storage = matrix.storage
    spans = [span for span in (storage.group, rounder and rounder.span) if span and span < storage.depth]
    block = math.gcd(*spans) or min(round_up(storage.depth, C.CHUNK), _LONGEST_BLOCK)
    if not storage.is_integer or block % C.CHUNK or block > _LONGEST_BLOCK:
        return 0
    if rounder is not None and (
        not rounder.fits_a_byte or (rounder.has_zero_point and rounder.span < storage.depth)
    ):
        return 0
    return block


def product_fields(
    builder: PlanBuilder,
    matrix: PackedMatrix,
    rounder: Rounder | None,
    coding: Coding | None,
    after: Epilogue,
) -> Fields:
    """A step's settings, for floats that `rounder` may round or for codes on `coding`."""
    depth = matrix.storage.depth
    block = integer_block(matrix, rounder) if rounder or coding else 0
    if coding and not (block and coding.grid.format.is_integer):
        raise InputError("Only integer weights can multiply codes, and only integer codes.")
    source = Rounder.static(coding, depth) if coding else rounder
    is_optional = rounder is not None and rounder.is_optional
    rounder = None if is_optional and not block else rounder
    return {
        "weight": _weight_fields(builder, matrix, bool(block and source and source.has_zero_point)),
        "reach": matrix.reach if is_optional and block else None,
        "round": rounder and rounder.fields(rounder.span if rounder.span < depth else _WHOLE_ROW),
        "block": block,
        "after": after.fields(matrix.columns, builder.library.panel, matrix),
    }


@dataclass(frozen=True, eq=False)
class Linear:
    """Takes floats, which `rounder` may round, or integer codes on `input_coding`."""

    matrix: PackedMatrix
    before: Normalize | None = None
    rounder: Rounder | None = None
    input_coding: Coding | None = None
    after: Epilogue = Epilogue()

    def plan(self, builder: PlanBuilder, x: View, residual: View | None = None) -> View:
        matrix, depth = self.matrix, self.matrix.storage.depth
        x, stride = as_rows(builder, x, depth, self.input_coding)
        shape = (*x.shape[:-1], matrix.columns // (2 if matrix.gated else 1))
        output, after = self.after.plan(builder, shape, residual)
        source = {"input": operand(x, self.input_coding, [stride]), "rows": math.prod(shape[:-1])}
        builder.emit("linear", {**source, "after": after}, builder.template("linear", self._fixed_fields))
        return output

    def _fixed_fields(self, builder: PlanBuilder) -> Fields:
        return {
            **product_fields(builder, self.matrix, self.rounder, self.input_coding, self.after),
            "before": self.before and self.before.fields(self.matrix.storage.depth),
        }


@dataclass(frozen=True, eq=False)
class FloatLinear:
    """A small layer that is not quantized, such as a router."""

    weight: Tensor
    after: Epilogue = Epilogue()

    def plan(self, builder: PlanBuilder, x: View) -> View:
        columns, depth = self.weight.shape
        x, stride = as_rows(builder, x, depth)
        output, after = self.after.plan(builder, (*x.shape[:-1], columns), None)
        source = {"input": operand(x, strides=[stride]), "rows": math.prod(x.shape[:-1])}
        builder.emit("linear", {**source, "after": after}, builder.template("linear", self._fixed_fields))
        return output

    def _fixed_fields(self, builder: PlanBuilder) -> Fields:
        (columns, depth), panel = self.weight.shape, builder.library.panel
        panels = pad_rows(self.weight.to("cpu", torch.float32), panel).unflatten(0, (-1, panel)).mT
        weight = {"data": panels, "codes": C.CODES_F32, "columns": columns, "depth": depth}
        return {"weight": weight, "after": self.after.fields(columns, panel)}


def _emit_lookup(builder: PlanBuilder, indices: View, source: Fields, shape: tuple[int, ...]) -> View:
    rows, output = index_count(indices), builder.empty(shape)
    builder.emit("lookup", {**source, "indices": indices, "rows": rows, "output": output})
    return output


@dataclass(frozen=True, eq=False)
class Lookup:
    """An embedding: rows of a packed matrix."""

    matrix: PackedMatrix

    def plan(self, builder: PlanBuilder, indices: View) -> View:
        source = {"weight": _weight_fields(builder, self.matrix, with_sums=False), "table_count": 1}
        return _emit_lookup(builder, indices, source, (*indices.shape, self.matrix.storage.depth))


@dataclass(frozen=True)
class Gather:
    """`table[indices]` for a float matrix, or `table[:, indices]` for a stack of them."""

    wrap: bool = False

    def plan(self, builder: PlanBuilder, table: View, indices: View) -> View:
        if len(table.shape) not in (2, 3):
            raise InputError(f"Rows cannot be gathered from a tensor of shape {table.shape}.")
        *stack, rows, width = table.shape
        table, stride = as_rows(builder, table, width)
        source = {
            "weight": {"columns": rows, "depth": width},
            "tables": operand(table, strides=(rows * stride, stride)),
            "table_count": math.prod(stack),
            "wrap": self.wrap,
        }
        return _emit_lookup(builder, indices, source, (*stack, *indices.shape, width))
