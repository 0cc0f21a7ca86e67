"""How a layer's bias is rounded. An int32 one follows the scales of the layer's input and weight."""

from __future__ import annotations

import torch
from torch import Tensor, fx

from fxquant.calibration.rounding import observed_params
from fxquant.config.dtypes import Dtype, ScaleType
from fxquant.ir.layers import LARGEST_BIAS_CODE, layer_of, plan_of, weight_of
from fxquant.ir.program import argument
from fxquant.numerics.fitting import FakeQuantizer
from fxquant.numerics.grid import Grid, QParams
from fxquant.numerics.tensor import QuantizedTensor

# The least scale there is would lie beyond the shifts that fixed-point hardware has.
_RANGE_OF_ZEROS = 2.0**-3


def bias_rounding(
    layer: fx.Node, bias: Tensor, x: FakeQuantizer | None, weight: FakeQuantizer | None
) -> FakeQuantizer | None:
    """`x` and `weight` are how the layer's operands are rounded. None where the bias would overflow the accumulator."""
    quantizer = plan_of(layer).bias
    assert quantizer is not None
    scale = _accumulator_scale(layer, x, weight)
    if scale is None:
        is_zero = quantizer.grid.scale_type is ScaleType.pof2 and not bias.is_meta and not bias.any()
        spanned = bias + _RANGE_OF_ZEROS if is_zero else bias
        return FakeQuantizer(quantizer.grid, observed_params(spanned, quantizer, layer_of(layer).name))
    if bool((bias.abs() / scale).max() > LARGEST_BIAS_CODE):
        return None
    return FakeQuantizer(
        Grid(Dtype.int32, "channel", (0,)) if scale.dim() else Grid(Dtype.int32), QParams(scale)
    )


def params_with_room(layer: fx.Node, bias: Tensor, x: FakeQuantizer | None, weight: FakeQuantizer) -> QParams:
    """The weight's parameters, coarser in the dead channels, whose bias would overflow the accumulator.

    Their weights are negligible beside it, and one such channel would cost the layer its integer kernel.
    """
    scale, input_scale = weight.params.scale, _input_scale(layer, x)
    is_free = _is_per_output(layer, weight.grid) and len(weight_of(layer).users) == 1
    if (
        not is_free
        or input_scale is None
        or scale is None
        or scale.dtype is not torch.float32
        or scale.is_meta
    ):
        return weight.params
    reach = input_scale.abs() * (LARGEST_BIAS_CODE / 2)
    least = (bias.detach().float().abs() / reach.to(bias.device)).to(scale.device).reshape(scale.shape)
    is_dead = scale.abs() < least
    return (
        weight.params._replace(scale=torch.where(is_dead, least, scale)) if is_dead.any() else weight.params
    )


def codes_with_room(
    layer: fx.Node, bias: Tensor, x: FakeQuantizer | None, codes: QuantizedTensor
) -> QuantizedTensor:
    params = params_with_room(layer, bias, x, FakeQuantizer(codes.grid, codes.params))
    return (
        codes
        if params is codes.params
        else QuantizedTensor.from_float(codes.dequantize(), codes.grid, params)
    )


def _is_per_output(layer: fx.Node, grid: Grid) -> bool:
    return grid.scope == "channel" and grid.axes == (0,) and layer_of(layer).kind != "conv_transpose"


def _input_scale(layer: fx.Node, x: FakeQuantizer | None) -> Tensor | None:
    """If the bias is int32, and the input has one fixed scale."""
    quantizer = plan_of(layer).bias
    if quantizer is None or quantizer.grid.element is not Dtype.int32:
        return None
    if x is None or x.is_dynamic or x.grid.scope != "tensor":
        return None
    return x.params.affine(x.grid).scale.detach()


def _accumulator_scale(
    layer: fx.Node, x: FakeQuantizer | None, weight: FakeQuantizer | None
) -> Tensor | None:
    """Input scale times weight scale: the one bias scale at which integer kernels can add the bias."""
    input_scale = _input_scale(layer, x)
    if input_scale is None or weight is None:
        return None
    scale = weight.params.affine(weight.grid).scale.detach()
    if _is_per_output(layer, weight.grid):
        return input_scale * scale.flatten()
    if layer_of(layer).kind == "conv_transpose" and (weight.grid.scope, weight.grid.axes) == (
        "channel",
        (1,),
    ):
        return input_scale * scale.flatten().repeat(argument(layer, "groups"))
    return input_scale * scale if weight.grid.scope == "tensor" else None
