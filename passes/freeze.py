"""Replaces each planned weight by its packed codes, leaving no float copy."""

from __future__ import annotations

import torch
from torch import Tensor, fx

from fxquant.calibration.rounding import observed_params, round_to_nearest, unsolved_layers
from fxquant.config.dtypes import Dtype
from fxquant.ir import ops
from fxquant.ir.layers import (
    LARGEST_BIAS_CODE,
    PLAN,
    Quantizer,
    add_params,
    bias_of,
    grid_of,
    layer_nodes,
    layer_of,
    params_of,
    plan_of,
    weight_of,
)
from fxquant.ir.program import Program
from fxquant.ir.runner import Context, Pass
from fxquant.numerics.grid import Grid, QParams
from fxquant.numerics.tensor import QuantizedTensor


class Freeze(Pass):
    name = "freeze"

    def run(self, program: Program, context: Context) -> None:
        rest = unsolved_layers(program, context.solved)
        solved = context.solved | round_to_nearest(
            program, rest, context.device, search=False, world=context.world, resume=context.resume
        )
        for node in layer_nodes(program):
            plan, name = plan_of(node), layer_of(node).name
            if plan.weight and program.constant(weight := weight_of(node)) is not None:
                codes = solved[weight.target]
                if plan.bias and plan.bias.grid.element is Dtype.int32 and len(weight.users) == 1:
                    codes = _with_room_for_bias(program, node, codes)
                _install(program, weight, codes)
                self.record(program, "changed", name, codes.grid.describe())
            if plan.bias:
                self._freeze_bias(program, node, plan.bias, context)
        for node in program.graph.nodes:
            PLAN.pop(node)
        program.prune()
        _release_model(program)

    def _freeze_bias(self, program: Program, node: fx.Node, quantizer: Quantizer, context: Context) -> None:
        name, bias = layer_of(node).name, program.own_weight(node, bias_of(node))
        scale = _accumulator_scale(program, node) if quantizer.grid.element is Dtype.int32 else None
        if scale is None:
            _install(program, bias, _rounded(program, bias, quantizer, name, context))
        elif bool((program.weight(bias).abs() / scale).max() > LARGEST_BIAS_CODE):
            self.record(
                program, "skipped", name, "its bias stays float: it would overflow the int32 accumulator"
            )
        else:
            grid = Grid(Dtype.int32, "channel", (0,)) if scale.dim() else Grid(Dtype.int32)
            _install(program, bias, QuantizedTensor.from_float(program.weight(bias), grid, QParams(scale)))


def _rounded(
    program: Program, node: fx.Node, quantizer: Quantizer, name: str, context: Context
) -> QuantizedTensor:
    value = program.weight(node)
    value = value if value.is_meta else value.to(context.device)
    return QuantizedTensor.from_float(value, quantizer.grid, observed_params(value, quantizer, name))


def _is_per_output(node: fx.Node, grid: Grid) -> bool:
    return grid.scope == "channel" and grid.axes == (0,) and layer_of(node).kind != "conv_transpose"


def _with_room_for_bias(program: Program, node: fx.Node, codes: QuantizedTensor) -> QuantizedTensor:
    """Coarsens the dead channels, whose scale is so small that their bias would overflow the accumulator.

    Their weights are negligible beside it, and one such channel would cost the layer its integer kernel.
    """
    x, grid, scale = node.all_input_nodes[0], codes.grid, codes.params.scale
    is_static = x.target is ops.dequantize and grid_of(x).scope == "tensor"
    if (
        not (_is_per_output(node, grid) and is_static)
        or scale is None
        or scale.dtype is not torch.float32
        or scale.is_meta
    ):
        return codes
    reach = params_of(program, x).affine(grid_of(x)).scale.abs() * (LARGEST_BIAS_CODE / 2)
    least = (program.weight(bias_of(node)).float().abs() / reach).to(scale.device).reshape(scale.shape)
    if not bool((scale.abs() < least).any()):
        return codes
    params = codes.params._replace(scale=torch.where(scale.abs() < least, least, scale))
    return QuantizedTensor.from_float(codes.dequantize(), grid, params)


def _accumulator_scale(program: Program, node: fx.Node) -> Tensor | None:
    """Input scale times weight scale: the one bias scale at which integer kernels can add the bias."""
    x, weight = node.all_input_nodes[0], weight_of(node)
    if x.target is not ops.dequantize or weight.target is not ops.dequantize_weight:
        return None
    grids = grid_of(x), grid_of(weight)
    per_output = _is_per_output(node, grids[1])
    if grids[0].scope != "tensor" or not (per_output or grids[1].scope == "tensor"):
        return None
    scales = [params_of(program, n).affine(grid).scale for n, grid in zip((x, weight), grids, strict=True)]
    return scales[0] * (scales[1].flatten() if per_output else scales[1])


def _install(program: Program, weight: fx.Node, codes: QuantizedTensor) -> None:
    """The weight keeps its name and origin, and now holds the packed codes."""
    target, users = str(weight.target), list(weight.users)
    dtype = program.weight(weight).dtype
    program.weights[target] = program.stored(codes.packed)
    params = add_params(program, target, codes.params)
    decoded = program.insert_before(
        min(users), ops.dequantize_weight, weight, str(codes.grid), list(codes.shape), dtype, *params
    )
    for user in users:
        user.replace_input_with(weight, decoded)


def _release_model(program: Program) -> None:
    """Copies what is still shared with the user's model, which may be trained or freed afterwards."""
    copies: dict[int, Tensor] = {}
    for name, weight in list(program.weights.items()):
        if name in program.origins and (weight.is_floating_point() or not program.origins[name].is_parameter):
            if id(weight) not in copies:
                copies[id(weight)] = program.stored(weight.contiguous(), copy=True)
            program.weights[name] = copies[id(weight)]
