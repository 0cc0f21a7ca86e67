"""The rounding of activations, as one kernel each."""

from __future__ import annotations

import torch
from torch import Tensor, fx, nn

from fxquant import triton_kernels
from fxquant.analysis.casts import holds_floats
from fxquant.backends.gpu import trials
from fxquant.backends.lowering import call_instead, rounded_input
from fxquant.config.dtypes import Dtype, ScaleRule, ScaleType
from fxquant.ir import ops
from fxquant.ir.layers import fake_quantizer_at
from fxquant.ir.program import Program
from fxquant.ir.types import dtype_of, rank_of, shape_of
from fxquant.numerics import fitting
from fxquant.numerics.fitting import FakeQuantizer
from fxquant.numerics.grid import Grid
from fxquant.triton_kernels.scaling import Scaling

_WIDEST = 32768  # a row is held in registers
_TRIED_ROWS = 8


class Rounder(nn.Module):
    """`width` neighbours along the last axis share their parameters."""

    def __init__(self, quantizer: FakeQuantizer, width: int) -> None:
        super().__init__()
        self.grid, self.width, self.scaling = quantizer.grid, width, _scaling(quantizer)
        self.scale, self.zero = quantizer.params.outer_scale, None
        if not quantizer.is_dynamic:
            self.scale, self.zero, _ = quantizer.params.affine(quantizer.grid)

    def extra_repr(self) -> str:
        return self.grid.describe()

    def forward(self, x: Tensor) -> Tensor:
        from fxquant.triton_kernels.activations import rounded

        with torch.cuda.device_of(x):
            return rounded(x.contiguous().view(-1, self.width), self.scaling, self.scale, self.zero).view(
                x.shape
            )

    def encode(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        from fxquant.triton_kernels.activations import encoded

        codes, scales, zeros = encoded(rows.view(-1, self.width), self.scaling, self.scale, self.zero)
        return codes.view(rows.shape), scales.view(len(rows), -1), zeros


def _scaling(quantizer: FakeQuantizer) -> Scaling:
    grid = quantizer.grid
    up, down = fitting.symmetric_steps(grid) if grid.symmetric else (grid.highest, -grid.lowest)
    least, most = fitting.LEAST_FP8_SCALE, fitting.FP8.highest
    if dtype := fitting.FLOAT_SCALES.get(grid.scale_type):
        least, most = fitting.least_scale(dtype), torch.finfo(dtype).max
    follows_largest = grid.scale_rule is not ScaleRule.rceil
    return Scaling(
        elements=grid.elements,
        mantissa_bits=grid.format.mantissa_bits,
        sign=1 << (grid.format.bits - 1),
        is_dynamic=quantizer.is_dynamic,
        is_symmetric=grid.symmetric,
        up=float(up),
        down=float(down),
        middle=float((grid.highest + 1) // 2 if grid.has_zero_point else 0),
        stored=grid.scale_type.name,
        least=least,
        most=most,
        inner=Grid(Dtype.fp8_e4m3).elements,
        follows_largest=follows_largest,
        carry=fitting.exponent_carry(grid),
        top_exponent=fitting.top_exponent(grid) if follows_largest else 0,
    )


def _width(quantizer: FakeQuantizer, x: fx.Node) -> int | None:
    """Of the runs that share parameters, if the kernel can round this way."""
    grid, last = quantizer.grid, shape_of(x)[-1] if rank_of(x) else None
    if not last or grid.float_offset or grid.signed_scale or grid.outer_group_size:
        return None
    if not grid.format.is_scaled or grid.format.bits > 16:
        return None
    if not quantizer.is_dynamic:
        return last if grid.scope == "tensor" else None
    if [axis % rank_of(x) for axis in grid.axes] != [rank_of(x) - 1]:
        return None
    if grid.scale_type is ScaleType.fp8_e4m3 and quantizer.params.outer_scale is None:
        return None
    if grid.scope == "group":
        return None if last % grid.group_size else grid.group_size
    return last if grid.scope == "token" else None


def rounder_for(program: Program, node: fx.Node) -> tuple[Rounder, fx.Node] | None:
    """A checked kernel for a node that gives rounded activations, and the floats that it reads."""
    quantizer, pair = fake_quantizer_at(program, node), rounded_input(program, node)
    if quantizer is None or pair is None:
        return None
    x = node.all_input_nodes[0] if quantizer.is_dynamic else pair.floats
    if x is None or not holds_floats(x) or dtype_of(x) is not dtype_of(node):
        return None
    width = _width(quantizer, x)
    if width is None or width > _WIDEST:
        return None
    rounder = Rounder(quantizer, width)

    def agrees() -> bool:
        shape = (*[1] * (rank_of(x) - 2), _TRIED_ROWS, width)[-rank_of(x) :]
        values = trials.noise(shape, dtype_of(x), program.device)
        # To the last digit, since even a wrong scale gives close values.
        return torch.allclose(rounder(values), quantizer(values), torch.finfo(values.dtype).eps, 0)

    variant = (quantizer.grid, quantizer.is_dynamic, width, dtype_of(x))
    return (
        (rounder, x)
        if triton_kernels.works("that rounds activations", program.device, variant, agrees)
        else None
    )


def select(program: Program) -> None:
    for node in program.calls(ops.fake_quantize, ops.dequantize):
        if found := rounder_for(program, node):
            call_instead(program, node, found[0], (found[1],))
    program.prune()
