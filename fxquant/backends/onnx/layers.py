"""Layers, in the forms that ONNX Runtime fuses into its integer kernels."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, fx
from torch.fx.node import Argument

from fxquant.backends.onnx import activations, rounding
from fxquant.backends.onnx.builder import BOOL, FLOAT, INT8, INT64, UINT8, Numeric, Size, Value
from fxquant.backends.onnx.fusions import (
    add_apart,
    fence,
    has_row_scales,
    is_clamped,
    is_quantized,
    rounded_block,
)
from fxquant.backends.onnx.tidying import PADS
from fxquant.backends.onnx.translation import NodeTranslation, node_rule, rule, source_of
from fxquant.backends.onnx.weights import StoredWeight, packed_node, stored_experts, stored_weight
from fxquant.config.dtypes import Dtype, RoundType
from fxquant.ir import ops
from fxquant.ir.dataflow import sole_user
from fxquant.ir.layers import (
    LARGEST_BIAS_CODE,
    LAYER_OPS,
    bias_of,
    grid_of,
    kind_of,
    params_of,
    per_axis,
    weight_of,
)
from fxquant.ir.ops import aten
from fxquant.ir.types import sample_shape

Rows = Callable[[Value], Value]  # picks the rows of an input that one weight is applied to
_CONVOLUTIONS = [target for target, (kind, _) in LAYER_OPS.items() if kind.startswith("conv")]


def _stored(call: NodeTranslation, node: Argument) -> StoredWeight | None:
    packed = packed_node(node)
    return stored_weight(call.translation, packed) if packed else None


def _input(call: NodeTranslation, weight: StoredWeight | None) -> Value:
    """The input of a layer that must not become an integer kernel. Small floats never do."""
    source = call.source
    x = call.translation.read(source)
    is_small_float = weight is not None and weight.is_standard and not weight.grid.format.is_integer
    return fence(x) if is_quantized(source) and not is_small_float else x


def _has_wide_codes(source: fx.Node) -> bool:
    """NPUs multiply 16-bit inputs by 8-bit weights. ONNX Runtime leaves such a layer in float."""
    grid = grid_of(source)
    return grid.element in (Dtype.int16, Dtype.uint16) and grid.scope == "tensor" and not grid.float_offset


def _product(call: NodeTranslation, weight: StoredWeight, rows: Rows = lambda x: x) -> Value:
    source = call.source
    if weight.suits_integer_product and has_row_scales(source) and call.dtype == FLOAT:
        if source.target is ops.fake_quantize:
            return _dynamic_product(call, source, weight, rows)
        codes = rows(call.translation.read(source.args[0]))
        return activations.dequantize(NodeTranslation(call.translation, source), codes) @ weight.values()
    x = rows(_input(call, weight))
    if (
        weight.offset is None
        or weight.grid.scope != "group"
        or weight.axes != [0]
        or not rounded_block(weight.grid)
    ):
        return _weight_only_product(call, x, weight)
    # An offset multiplies the sum of its group's inputs. Kept apart, it leaves a product that has a kernel.
    groups = rounding.split_groups(x, weight.shape[0], weight.grid.group_size, "constant")
    sums = groups.then("ReduceSum", [-1], keepdims=0)
    return add_apart(
        _weight_only_product(call, x, weight, is_centred=True), sums @ call.cast(weight.centres())
    )


def _weight_only_product(
    call: NodeTranslation, x: Value, weight: StoredWeight, *, is_centred: bool = False
) -> Value:
    """ONNX Runtime rounds `x` if it finds a DequantizeLinear here. See `input_rounding`."""
    allowed = call.translation.roundings.get(call.node.name)
    in_float = allowed is None and rounded_block(weight.grid) > 0
    values = call.cast(weight.values(is_centred=is_centred, in_float=in_float))
    if allowed is None or allowed.outliers is None:
        return x @ values
    masks = call.graph.constant(torch.stack([allowed.outliers, ~allowed.outliers]), x.dtype)
    return ((x.then("Unsqueeze", [-2]) * masks) @ values).then("ReduceSum", [-2], keepdims=0)


def _dynamic_product(call: NodeTranslation, source: fx.Node, weight: StoredWeight, rows: Rows) -> Value:
    """Integer kernels take one activation scale, so they get the bare codes, and each row is scaled after."""
    grid, graph = grid_of(source), call.graph
    elements, (scale, zero_point, _) = activations.round_dynamically(call.translation, source)
    carrier = INT8 if grid.format.is_signed and call.translation.options.keep_int8 else UINT8
    shift = activations.UNSIGNED_SHIFT if grid.format.is_signed and carrier == UINT8 else 0
    unit = graph.constant(1, FLOAT), graph.constant(shift, carrier)
    if grid.symmetric and grid.rounding is RoundType.half_even and (grid.lowest, grid.highest) == (-128, 127):
        elements = call.translation.read(source.args[0]).to(FLOAT) / scale  # the kernel rounds and saturates
    codes = rows(elements.then("QuantizeLinear", *unit, dtype=carrier))
    product = codes.then("DequantizeLinear", *unit, dtype=FLOAT) @ weight.values()
    if grid.scope == "token":
        scale, zero_point = rows(scale), None if zero_point is None else rows(zero_point)
    return (product if zero_point is None else product - zero_point * weight.row_sums()) * scale


@node_rule(aten.linear.default)
def _linear(call: NodeTranslation) -> Value:
    weight, bias = _stored(call, weight_of(call.node)), call["bias"]
    if weight is not None and weight.rank == 2 and call.translation.options.form == "npu":
        return _whole_gemm(call, weight, bias)
    if weight is not None and weight.rank == 2 and call.dtype == FLOAT and _stored(call, bias_of(call.node)):
        unit = _product_scale(call, weight)
        if unit is not None and _takes_bias(call, unit):
            return _integer_gemm(call, weight, bias)
    if weight is not None and weight.rank == 2:
        product = _product(call, weight)
    else:
        product = _input(call, None) @ call["weight"].then("Transpose")
    if bias is None:
        return (
            fence(product)
            if call.node.name in call.translation.roundings and is_clamped(call.node)
            else product
        )
    return add_apart(product, bias) if is_quantized(call.source) else product + bias


def _whole_gemm(call: NodeTranslation, weight: StoredWeight, bias: Value | None) -> Value:
    """One operator with the bias in it, so that no value lacks a range."""
    x, (inputs, outputs) = call["input"], weight.shape
    if x.rank == 2:
        return x.then("Gemm", weight.values(), bias)
    return x.reshape(-1, inputs).then("Gemm", weight.values(), bias).reshape(x.sizes(0, -1), outputs)


def _integer_gemm(call: NodeTranslation, weight: StoredWeight, bias: Value) -> Value:
    """With an int32 bias the whole layer is one integer operator. It takes matrices, so the codes are reshaped."""
    translation, source, user = call.translation, call.node.all_input_nodes[0], sole_user(call.node)
    codes, (inputs, outputs) = translation.read(source.args[0]), weight.shape
    is_matrix = codes.rank == 2 and call.node not in translation.of_any_rank
    x = activations.dequantize(
        NodeTranslation(translation, source), codes if is_matrix else codes.reshape(-1, inputs)
    )
    y = x.then("Gemm", weight.values(), bias)
    if is_matrix:
        return y
    shape = codes.sizes(0, -1), outputs
    if user is not None and user.target is ops.quantize and grid_of(user).scope == "tensor":
        translation.bind(user, activations.quantize(NodeTranslation(translation, user), y).reshape(*shape))
    return y.reshape(*shape)


@rule(aten.addmm.default, aten.baddbmm.default)
def _addmm(call: NodeTranslation, bias: Value, a: Value, b: Value, beta: Numeric, alpha: Numeric) -> Value:
    product = a @ b if alpha == 1 else (a @ b) * call.cast(alpha)
    bias = bias if beta == 1 else bias * call.cast(beta)
    if beta == 0:
        return product
    return add_apart(product, bias) if a.is_float else product + bias


@node_rule(ops.expert_linear)
def _expert_linear(call: NodeTranslation) -> Value:
    ends, stack, translation = call["ends"], weight_of(call.node), call.translation
    if ends is None:
        weight = _stored(call, stack)
        return _input(call, None) @ (call.cast(weight.values()) if weight else call["weight"].swap(-2, -1, 3))
    packed = packed_node(stack)
    is_divisible = packed is not None and not (
        grid_of(packed).scope == "group" and grid_of(packed).axes == (0,)
    )
    count, width, _ = sample_shape(stack)
    bounds = [0, *(ends.then("Gather", call.cast(expert, INT64)).to(INT64) for expert in range(count))]
    parts = []
    for expert in range(count):

        def rows(x: Value, expert: int = expert) -> Value:
            return x.slice(0, bounds[expert], bounds[expert + 1])

        if packed and is_divisible:
            parts.append(_product(call, stored_experts(translation, packed)[expert], rows))
        else:
            matrix = call["weight"].then("Gather", call.cast(expert, INT64)).then("Transpose")
            parts.append(rows(_input(call, None)) @ matrix)
    source = call.source
    if source.target in (ops.dequantize, ops.fake_quantize):  # its float values need never be formed
        source = source_of(source)
    unrouted = call.cast(0).then("Expand", [translation.read(source).size(0) - bounds[-1], width])
    return call.graph.op("Concat", *parts, unrouted, axis=0)


def _product_scale(call: NodeTranslation, weight: StoredWeight | None) -> Tensor | None:
    """The scale of a layer's integer products; None if it does not suit an integer convolution or Gemm."""
    source = call.source
    is_static = source.target is ops.dequantize and (has_row_scales(source) or _has_wide_codes(source))
    if not (is_static and weight and weight.suits_integer_product and kind_of(call.node) != "conv_transpose"):
        return None
    scale, zero_point, _ = weight.params.affine(weight.grid)
    if zero_point is not None and len(zero_point.unique()) > 1:  # the kernel takes one for all channels
        return None
    return params_of(call.translation.program, source).affine(grid_of(source)).scale.cpu() * scale.flatten()


def _takes_bias(call: NodeTranslation, unit: Tensor) -> bool:
    """An integer kernel adds its bias as an int32 at its products' scale, whatever the file says."""
    program, bias = call.translation.program, bias_of(call.node)
    if stored := _stored(call, bias):
        own = stored.params.affine(stored.grid).scale.flatten()
        is_int32 = stored.grid.element is Dtype.int32 and stored.is_standard
        return is_int32 and len(own) == len(unit) and torch.allclose(own, unit, rtol=1e-6, atol=0)
    values = program.constant(bias)
    return values is not None and bool((values.cpu().abs() / unit.abs()).max() <= LARGEST_BIAS_CODE)


@node_rule(*_CONVOLUTIONS)
def _convolution(call: NodeTranslation) -> Value:
    stored, is_transposed = _stored(call, weight_of(call.node)), kind_of(call.node) != "conv"
    weight, bias, unit = call["weight"], call["bias"], _product_scale(call, stored)
    x = _input(call, stored) if unit is None else call["input"]
    spatial = weight.rank - 2
    is_batched = len(call.shape) == weight.rank
    dilations, padding = per_axis(call["dilation"], spatial), call["padding"]
    if padding == "same":
        totals = [dilation * (size - 1) for dilation, size in zip(dilations, weight.shape[2:], strict=True)]
        pads = [total // 2 for total in totals] + [total - total // 2 for total in totals]
    else:
        pads = per_axis(0 if padding == "valid" else padding, spatial) * 2
    pads = [own + merged for own, merged in zip(pads, PADS.get(call.node, [0] * len(pads)), strict=True)]
    is_inside = bias is None or (x.op_type != "DequantizeLinear" if unit is None else _takes_bias(call, unit))
    is_inside |= call.graph.is_plain
    strides, extra = per_axis(call["stride"], spatial), [0] * spatial
    added = per_axis(call["output_padding"], spatial) if is_transposed else extra
    if any(more >= stride for more, stride in zip(added, strides, strict=True)):  # which ONNX Runtime refuses
        ends = [pad - more for pad, more in zip(pads[spatial:], added, strict=True)]
        pads[spatial:], added, extra = [max(end, 0) for end in ends], extra, [max(-end, 0) for end in ends]
        is_inside = bias is None
    y = (x if is_batched else x.then("Unsqueeze", [0])).then(
        "ConvTranspose" if is_transposed else "Conv",
        weight,
        bias if is_inside else None,
        kernel_shape=None if None in weight.shape else list(weight.shape[2:]),
        strides=strides,
        pads=pads,
        dilations=dilations,
        group=call["groups"],
        output_padding=added if is_transposed else None,
    )
    y = y.with_rank(weight.rank).pad([0] * spatial, extra) if any(extra) else y
    y = y if is_inside else add_apart(y, bias.reshape(-1, *[1] * spatial))
    return y if is_batched else y.then("Squeeze", [0])


def _rows(call: NodeTranslation, table: Argument, ids: Value) -> Value:
    stored = _stored(call, table)
    if stored and call.translation.options.form == "npu" and not stored.is_transposed:
        return stored.values().then("Gather", ids)
    return stored.rows(ids) if stored else call.translation.read(table).then("Gather", ids)


@node_rule(aten.embedding.default)
def _embedding(call: NodeTranslation) -> Value:
    return call.cast(_rows(call, weight_of(call.node), call["indices"]))


@node_rule(aten.index.Tensor, aten.index_select.default, aten.select.int)
def _gathered_experts(call: NodeTranslation) -> Value | None:
    table = call.node.args[0]
    if packed_node(table) is None:
        return None
    if call.node.target is aten.index.Tensor:
        ids, *others = call["indices"]
    else:
        ids, others = call.graph.value(call["index"], INT64), call["dim"]
    if others or ids is None or ids.dtype in (BOOL, UINT8):
        return None
    return call.cast(_rows(call, table, ids))


@node_rule(aten.embedding_bag.default, aten.embedding_bag.padding_idx)
def _embedding_bag(call: NodeTranslation) -> list[Value]:
    """Only the first result: the others serve the backward pass."""
    graph, table = call.graph, weight_of(call.node)
    ids, offsets, factors = call["indices"].to(INT64), call["offsets"].to(INT64), call["per_sample_weights"]
    rows, count = _rows(call, table, ids), offsets.size(0) - int(call["include_last_offset"])
    rows = rows if factors is None else rows * factors.reshape(-1, 1)

    def scatter(size: list[Size], fill: float, places: Value, updates: Value, reduction: str) -> Value:
        start = graph.constant(fill, updates.dtype).then("Expand", size)
        return start.then("ScatterND", places.reshape(-1, 1), updates, reduction=reduction)

    # A row's bag follows from the offsets up to it. Rows that belong to none go to a spare bag at the end.
    starts = scatter([ids.size(0) + 1], 0, offsets, offsets * 0 + 1, "add")
    bags = (starts.then("CumSum", 0) - 1).slice(0, 0, -1).then("Min", count)
    if call.node.target is aten.embedding_bag.padding_idx and call["padding_idx"] is not None:
        bags = ids.then("Equal", call["padding_idx"] % sample_shape(table)[0]).where(count, bags)
    members = scatter([count + 1], 0, bags, bags * 0 + 1, "add").reshape(-1, 1)
    size, mode = [count + 1, sample_shape(table)[1]], ("sum", "mean", "max")[call["mode"]]
    if mode == "max":
        pooled = (members > 0).where(scatter(size, -torch.inf, bags, rows, "max"), 0)
    else:
        pooled = scatter(size, 0, bags, rows, "add")
        pooled = pooled / members.then("Max", 1).to(rows.dtype) if mode == "mean" else pooled
    return [pooled.slice(0, 0, -1)]
