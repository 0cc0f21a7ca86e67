"""For a fully integer graph: operators become those that integer hardware has, each with one range."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor, fx

from fxquant.config.dtypes import Dtype
from fxquant.config.targets import get_target
from fxquant.ir.annotations import module_of
from fxquant.ir.dataflow import LAYOUT_OPS
from fxquant.ir.ops import aten
from fxquant.ir.pattern import Op, Rule, rewrite
from fxquant.ir.program import Program, argument
from fxquant.ir.runner import Context, Pass
from fxquant.ir.types import dtype_of, is_float, rank_of, shape_of

_MUL, _ADD = aten.mul.Tensor, aten.add.Tensor


class SimplifyForIntegers(Pass):
    """Its rules:

    - SiLU becomes a sigmoid and a product, as in ONNX, since the value between them needs a grid too.
    - A constant divisor becomes a factor. Padding with a number, and a subtraction from one, get one form each.
    - With uint8 values, HardSigmoid and HardSwish become sums and products, for which ONNX Runtime has kernels.
    - For an accelerator those two stay whole. A batch norm that was not folded becomes a depthwise convolution, and
      a group norm an instance norm with a product and a sum after it. Bytes become floats before they are moved.
    """

    name = "simplify_for_integers"
    preserves_outputs = True

    def run(self, program: Program, context: Context) -> None:
        rules, spec = list(_ALWAYS), context.config.global_quant_config.input_tensors
        if get_target(context.config.target).is_integer_accelerator:
            rules += _FOR_ACCELERATORS
        elif spec is not None and spec.dtype is Dtype.uint8:
            rules += _FOR_BYTE_KERNELS
        if count := rewrite(program, rules):
            self.record(program, "changed", "the graph", f"{count} operators")


def _gated(program: Program, node: fx.Node, x: fx.Node, gate: fx.node.Target) -> fx.Node:
    return program.insert_before(node, _MUL, x, program.insert_before(node, gate, x))


def _hard_sigmoid(program: Program, node: fx.Node, x: fx.Node) -> fx.Node:
    call = functools.partial(program.insert_before, node)
    return call(_MUL, call(aten.relu6.default, call(_ADD, x, 3.0)), 1 / 6)


def _by_reciprocal(program: Program, node: fx.Node, x: fx.Node, divisor: fx.node.Argument) -> fx.Node | None:
    """A divisor's small entries could round to zero."""
    if not is_float(x):
        return None
    if isinstance(divisor, int | float):
        return program.insert_before(node, _MUL, x, 1 / divisor) if divisor else None
    values = program.constant(divisor)
    if values is None or dtype_of(x) is not dtype_of(node):
        return None
    return program.insert_before(
        node, _MUL, x, program.add_weight(f"{node.name}_factor", (1 / values).to(dtype_of(x)))
    )


def _constant_pad(program: Program, node: fx.Node, x: fx.Node) -> fx.Node | None:
    if argument(node, "mode") != "constant":
        return None
    widths, fill = argument(node, "pad"), argument(node, "value") or 0
    return program.insert_before(node, aten.constant_pad_nd.default, x, widths, fill)


def _subtracted_from(program: Program, node: fx.Node, x: fx.Node, number: float) -> fx.Node | None:
    if not is_float(x) or argument(node, "alpha") != 1:
        return None
    return program.insert_before(node, _ADD, program.insert_before(node, aten.neg.default, x), number)


def _cast_first(program: Program, node: fx.Node, moved: fx.Node, x: fx.Node) -> fx.Node | None:
    """An accelerator moves codes, and no plain bytes."""
    if dtype_of(x) not in (torch.uint8, torch.int8) or not is_float(node) or len(moved.users) > 1:
        return None
    floats = program.insert_before(node, aten.to.dtype, x, dtype_of(node))
    return program.insert_before(node, moved.target, floats, *moved.args[1:], **moved.kwargs)


def _channel_values(program: Program, norm: fx.Node, name: str, default: float) -> Tensor | None:
    """A norm's vector, or `default` for each channel if it has none. None if it is computed."""
    if argument(norm, name) is None and (width := shape_of(norm)[1]):
        return torch.full((width,), default, device=program.device)
    values = program.constant(argument(norm, name))
    return None if values is None else values.float()


def _weight(program: Program, node: fx.Node, name: str, values: Tensor) -> fx.Node:
    program.originals = None  # the model's own Python has no such tensor
    return program.add_weight(f"{module_of(node) or node.name}.{name}", values.to(dtype_of(node)))


def _batch_norm(program: Program, node: fx.Node, x: fx.Node) -> fx.Node | None:
    defaults = {"weight": 1.0, "bias": 0.0, "running_mean": 0.0, "running_var": 1.0}
    parts = [_channel_values(program, node, name, default) for name, default in defaults.items()]
    known, spatial = [part for part in parts if part is not None], rank_of(x) - 2
    if argument(node, "training") or len(known) < len(parts) or spatial > 3:
        return None
    weight, bias, mean, variance = known
    factor = weight * (variance + argument(node, "eps")).rsqrt()
    shift = _weight(program, node, "bias", bias - mean * factor)
    if not spatial:
        scaled = program.insert_before(node, _MUL, x, _weight(program, node, "weight", factor))
        return program.insert_before(node, _ADD, scaled, shift)
    kernel = _weight(program, node, "weight", factor.view(-1, 1, *[1] * spatial))
    convolution, ones = getattr(aten, f"conv{spatial}d").default, [1] * spatial
    return program.insert_before(node, convolution, x, kernel, shift, ones, [0] * spatial, ones, len(factor))


def _instance_norm(program: Program, node: fx.Node, x: fx.Node) -> fx.Node | None:
    """As a group norm with one channel in each group and with both vectors, which is ONNX's instance norm."""
    width, weight, bias = shape_of(x)[1], argument(node, "weight"), argument(node, "bias")
    is_instance_norm = node.target is aten.instance_norm.default
    if width is None or rank_of(x) < 3 or (is_instance_norm and not argument(node, "use_input_stats")):
        return None
    call, eps = functools.partial(program.insert_before, node), argument(node, "eps")
    groups = width if is_instance_norm else argument(node, "num_groups")

    def normed(y: fx.Node, weight: fx.Node | None = None, bias: fx.Node | None = None) -> fx.Node:
        weight = weight or _weight(program, node, "ones", torch.ones(groups, device=program.device))
        bias = bias or _weight(program, node, "zeros", torch.zeros(groups, device=program.device))
        return call(aten.group_norm.default, y, groups, weight, bias, eps)

    if groups == width:
        return normed(x, weight, bias) if is_instance_norm or None in (weight, bias) else None
    sizes = [size or call(aten.sym_size.int, x, axis) for axis, size in enumerate(shape_of(x))]
    y = call(aten.reshape.default, normed(call(aten.reshape.default, x, [sizes[0], groups, -1])), sizes)
    for target, name, default in [(_MUL, "weight", 1.0), (_ADD, "bias", 0.0)]:
        if argument(node, name) is None:
            continue
        shape, values = [-1, *[1] * (rank_of(x) - 2)], _channel_values(program, node, name, default)
        if values is None:
            y = call(target, y, call(aten.reshape.default, argument(node, name), shape))
        else:
            y = call(target, y, _weight(program, node, name, values.view(shape)))
    return y


def _layer_norm(program: Program, node: fx.Node, x: fx.Node, shape: list[int]) -> fx.Node | None:
    """ONNX's needs a weight."""
    if argument(node, "weight") is not None or not all(isinstance(size, int) for size in shape):
        return None
    ones = _weight(program, node, "ones", torch.ones(math.prod(shape), device=program.device).view(shape))
    rest = argument(node, "bias"), argument(node, "eps")
    return program.insert_before(node, aten.layer_norm.default, x, shape, ones, *rest)


_ALWAYS: list[Rule] = [
    (Op(aten.silu.default, "x"), functools.partial(_gated, gate=aten.sigmoid.default)),
    (Op(aten.div.Tensor, "x", "divisor"), _by_reciprocal),
    (Op(aten.pad.default, "x"), _constant_pad),
    (Op(aten.rsub.Scalar, "x", "number"), _subtracted_from),
]
_FOR_BYTE_KERNELS: list[Rule] = [
    (Op(aten.hardswish.default, "x"), functools.partial(_gated, gate=aten.hardsigmoid.default)),
    (Op(aten.hardsigmoid.default, "x"), _hard_sigmoid),
]
_FOR_ACCELERATORS: list[Rule] = [
    (Op(aten.to.dtype, Op(LAYOUT_OPS, "x", name="moved")), _cast_first),
    (Op(aten.batch_norm.default, "x"), _batch_norm),
    (Op((aten.instance_norm.default, aten.group_norm.default), "x"), _instance_norm),
    (Op(aten.layer_norm.default, "x", "shape"), _layer_norm),
]
