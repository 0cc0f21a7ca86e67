"""Replaces each planned weight by its packed codes, leaving no float copy."""

from __future__ import annotations

from torch import Tensor, fx

from fxquant.analysis.originals import originals_to_keep
from fxquant.calibration import biases
from fxquant.calibration.rounding import round_to_nearest, unsolved_layers
from fxquant.ir import losses, ops
from fxquant.ir.layers import (
    FUSED_WITH,
    PLAN,
    RESULT,
    add_params,
    bias_of,
    fake_quantizer_at,
    layer_nodes,
    layer_of,
    plan_of,
    quantized_weight,
    weight_of,
)
from fxquant.ir.originals import CHANGES
from fxquant.ir.program import Program
from fxquant.ir.runner import Context, Pass
from fxquant.numerics.fitting import FakeQuantizer
from fxquant.numerics.tensor import QuantizedTensor

_SAMPLED_VALUES = 1 << 16


class Freeze(Pass):
    """Stores the codes that were chosen, and rounds every other planned weight to nearest.

    - An int32 bias gets the scale of the accumulator, and stays float if it would overflow that.
    - A channel whose scale is too small for its bias gets a coarser one.
    - What is still shared with the user's model is copied.
    """

    name = "freeze"
    requires = ("annotations", "float")
    ensures = ("frozen",)
    invalidates = ("annotations", "float")

    def run(self, program: Program, context: Context) -> None:
        rest = unsolved_layers(program, program.solved)
        solved = program.solved | round_to_nearest(
            program, rest, context.device, search=False, world=context.world, resume=context.resume
        )
        errors = []
        for node in layer_nodes(program):
            plan, name = plan_of(node), layer_of(node).name
            if plan.weight and program.constant(weight := weight_of(node)) is not None:
                codes = solved[weight.target]
                if plan.bias:
                    bias, x = program.weight(bias_of(node)), fake_quantizer_at(program, node.args[0])
                    codes = biases.codes_with_room(node, bias, x, codes)
                errors += _sampled_error(program.weight(weight), codes)
                _install(program, weight, codes)
                self.record(program, "changed", name, codes.grid.describe())
            if plan.bias:
                self._freeze_bias(program, node)
        program.originals = originals_to_keep(program)
        for node in program.graph.nodes:
            PLAN.pop(node)
            RESULT.pop(node)
            CHANGES.pop(node)
            FUSED_WITH.pop(node)  # it would keep float weights alive
        program.solved, program.float_biases = {}, {}
        program.metadata.losses = losses.of_weights(errors)
        program.prune()
        _release_model(program)

    def _freeze_bias(self, program: Program, node: fx.Node) -> None:
        bias = program.own_weight(node, bias_of(node))
        value, codes = program.weight(bias), quantized_weight(program, weight_of(node))
        weight = None if codes is None else FakeQuantizer(codes.grid, codes.params)
        rounding = biases.bias_rounding(node, value, fake_quantizer_at(program, node.args[0]), weight)
        if rounding is None:
            detail = "its bias stays float: it would overflow the int32 accumulator"
            self.record(program, "skipped", layer_of(node).name, detail)
        else:
            _install(program, bias, QuantizedTensor.from_float(value, rounding.grid, rounding.params))


def _sampled_error(weight: Tensor, codes: QuantizedTensor) -> list[float]:
    """The relative error of its first rows, if they have values."""
    if weight.is_meta:
        return []
    rounded = codes.pieces(_SAMPLED_VALUES)[0].dequantize()
    exact = weight[: len(rounded)].to(rounded)
    return [float((rounded - exact).norm() / exact.norm())] if exact.any() else []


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
