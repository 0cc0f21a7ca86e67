"""Which operators can work on quantized values, for `Config.all_operators`."""

from __future__ import annotations

import math
import operator

import torch
from torch import fx

from fxquant.analysis.rules import matches
from fxquant.config.dtypes import QSchemeType, ScaleType
from fxquant.config.model import Config
from fxquant.config.spec import QuantizationSpec
from fxquant.config.targets import get_target
from fxquant.errors import ConfigError
from fxquant.ir import onnx_ops
from fxquant.ir.annotations import module_of
from fxquant.ir.dataflow import (
    AVERAGE_POOLS,
    CLAMPS,
    LAYOUT_OPS,
    MATMULS,
    MAX_POOLS,
    SOFTMAXES,
    is_part,
    reach,
    value_inputs,
    value_users,
)
from fxquant.ir.layers import CACHE, LAYER, RESULT, kind_of
from fxquant.ir.ops import aten
from fxquant.ir.program import Program, argument
from fxquant.ir.types import dtype_of, is_float, shape_of

ARITHMETIC = frozenset({aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor})
# Their results are some of their first argument's values, so they keep its grid.
_PICKING = {
    *LAYOUT_OPS,
    *MAX_POOLS,
    aten.view_copy.default,
    aten.broadcast_to.default,
    aten.flip.default,
    aten.amax.default,
    aten.amin.default,
    aten.index.Tensor,
    aten.index_select.default,
    aten.gather.default,
    aten.upsample_nearest1d.vec,
    aten.upsample_nearest2d.vec,
    aten.upsample_nearest3d.vec,
    aten.pixel_shuffle.default,
    aten.pixel_unshuffle.default,
    aten.channel_shuffle.default,
    aten.expand_as.default,
    onnx_ops.gather_nd,
}
_COMPUTING = {
    *ARITHMETIC,
    *AVERAGE_POOLS,
    *CLAMPS,
    *MATMULS,
    *SOFTMAXES,
    *(
        getattr(aten, name).default
        for name in [
            "cat",
            "concat",
            "stack",
            "sigmoid",
            "tanh",
            "gelu",
            "erf",
            "hardswish",
            "hardsigmoid",
            "leaky_relu",
            "prelu",
            "_prelu_kernel",
            "elu",
            "celu",
            "softplus",
            "mish",
            "clamp",
            "abs",
            "neg",
            "maximum",
            "minimum",
            "layer_norm",
            "group_norm",
            "instance_norm",
            "batch_norm",
            "pad",
            "constant_pad_nd",
            "einsum",
        ]
    ),
    aten.mean.dim,
    aten.sum.dim_IntList,
    aten.where.self,
    aten.masked_fill.Scalar,
    aten.log_softmax.int,
    aten.clamp_min.default,
    aten.clamp_max.default,
    aten.upsample_linear1d.vec,
    aten.upsample_bilinear2d.vec,
    onnx_ops.resize,
}
_FILLS = {
    *ARITHMETIC,
    aten.where.self,
    aten.masked_fill.Scalar,
    aten.constant_pad_nd.default,
    aten.full.default,
}
_ADAPTIVE_MAX_POOLS = {getattr(aten, f"adaptive_max_pool{count}d").default for count in (1, 2, 3)}
_LEAST_MASK = 1e4  # what masks subtract from scores


def activation_spec(config: Config) -> QuantizationSpec:
    rule = config.global_quant_config
    spec = rule.output_tensors or rule.input_tensors
    if spec is None or spec.is_dynamic or spec.qscheme is not QSchemeType.per_tensor:
        raise ConfigError(
            "all_operators needs a global rule with static, per-tensor activations, such as w8a8's. "
            "Choose such a scheme, or leave all_operators unset."
        )
    return spec


def keeps_grid(node: fx.Node) -> bool:
    return node.target in _PICKING or reader_of(node) is not node or only_repeats(node)


def aligns_scales(config: Config) -> bool:
    """Fixed-point hardware pools and concatenates codes as they are, so each of those has one scale throughout."""
    is_accelerated = get_target(config.target).is_integer_accelerator
    return is_accelerated and activation_spec(config).scale_type is ScaleType.pof2


def shares_scale_with_input(node: fx.Node, config: Config) -> bool:
    """Not the mean of a whole picture, which is far smaller than its largest value and would lose most of its bits."""
    return node.target in AVERAGE_POOLS and set(shape_of(node)[2:]) != {1} and aligns_scales(config)


def reader_of(node: fx.Node) -> fx.Node:
    """The call that reads the node's operands. For a piece of a split, or a pool's maxima, that is the one before."""
    is_item = node.target is operator.getitem and node.args[1] == 0
    is_maxima = is_item and node.all_input_nodes[0].target in _ADAPTIVE_MAX_POOLS
    return node.all_input_nodes[0] if is_maxima or is_part(node) else node


def only_repeats(node: fx.Node) -> bool:
    """Whether the node enlarges an image with zeros, or with copies of its own values."""
    if node.target is aten.constant_pad_nd.default:
        return not argument(node, "value") or _pads_max_pool(node)
    return node.target is onnx_ops.resize and argument(node, "mode") == "nearest"


def _pads_max_pool(node: fx.Node) -> bool:
    """With minus infinity, for which the lowest code does as well."""
    is_lowest = node.target is aten.constant_pad_nd.default and argument(node, "value") == -math.inf
    return is_lowest and all(user.target in MAX_POOLS for user in value_users(node))


def _converts_input(node: fx.Node) -> bool:
    """Whether it makes floats of the bytes that the model was given, as of a picture's."""
    if node.target is not aten.to.dtype or not is_float(node):
        return False
    source = node.all_input_nodes[0]
    while source.target in LAYOUT_OPS:
        source = source.all_input_nodes[0]
    return source.op == "placeholder" and dtype_of(source) in (torch.uint8, torch.int8)


def sort_operators(program: Program, config: Config) -> tuple[set[fx.Node], dict[fx.Node, str]]:
    """The operators between the layers that can be quantized, and for each of the others why not."""
    inputs = zip(program.signature.inputs, program.placeholders, strict=True)
    starts = [node for entry, node in inputs if is_float(node) and "mask" not in entry.name]
    starts += [node for node in program.graph.nodes if kind_of(node) or _converts_input(node)]
    activations = {*starts, *reach(starts, value_users)}
    masked, stateful = _masked(program, activations), _stateful(program)
    taken, left = set(), {}
    for node in program.graph.nodes:
        if (
            node not in activations
            or node.op != "call_function"
            or LAYER.has(node)
            or CACHE.has(node)
            or not is_float(node)
        ):
            continue
        if pattern := next((p for p in config.exclude if matches(p, module_of(node))), None):
            left[node] = f"excluded by {pattern!r}"
        elif RESULT.has(node) and RESULT.of(node) is None:
            left[node] = "a rule names it"
        elif _grows_a_cache(program, node):
            left[node] = "it appends to a cache, which calibration sees empty"
        elif node in stateful:
            left[node] = "it carries a state between steps, which calibration sees as zeros"
        elif node in masked:
            left[node] = "a mask's huge values would leave no codes for the others"
        elif node.target is aten.div.Tensor:
            left[node] = "its divisor could round to zero"
        elif _converts_input(node):
            if not get_target(config.target).is_integer_accelerator:  # to which the bytes are codes
                left[node] = "it makes floats of the input's integers"
        elif keeps_grid(node) or node.target in _COMPUTING:
            taken.add(node)
        elif not (
            node.target is operator.getitem and isinstance(node.all_input_nodes[0].target, onnx_ops.Foreign)
        ):
            left[node] = "integer runtimes have no such operator"
    return taken, left


def _stateful(program: Program) -> set[fx.Node]:
    """What reads a state's past, and all that lies between that and its present."""
    found: set[fx.Node] = set()
    for _, past, present in program.states:
        earlier = {present, *reach([present], value_inputs)}
        found.update(value_users(past), earlier.intersection(reach([past], value_users)))
    return found


def _grows_a_cache(program: Program, node: fx.Node) -> bool:
    """By its form, since an ONNX file's cache is no state of its signature."""
    is_append = node.target is aten.cat.default and node.all_input_nodes[0].op == "placeholder"
    return is_append and program.output_node in node.users


def _is_fixed(program: Program, operand: fx.node.Argument) -> bool:
    return not isinstance(operand, fx.Node) or program.constant(operand) is not None


def _is_huge(program: Program, operand: fx.node.Argument) -> bool:
    if (values := program.constant(operand)) is not None:
        return values.is_floating_point() and not values.is_meta and bool((values <= -_LEAST_MASK).any())
    return isinstance(operand, (int, float)) and operand <= -_LEAST_MASK


def _masked(program: Program, activations: set[fx.Node]) -> set[fx.Node]:
    """From where a mask is applied to where its values vanish. Calibration does not even see padding."""

    def is_product(node: fx.Node) -> bool:
        return node.target in MATMULS or kind_of(node) is not None

    def ends(node: fx.Node) -> bool:
        return node.target in (*SOFTMAXES, *MAX_POOLS, aten.amax.default) or is_product(node)

    starts = [node for node in program.calls(*_FILLS) if any(_is_huge(program, x) for x in node.args)]
    starts = [node for node in starts if not _pads_max_pool(node)]
    for node in reach(program.calls(*SOFTMAXES), value_inputs, is_product):
        operands = node.args[:2] if node.target in (aten.add.Tensor, aten.where.self) else ()
        if any(not _is_fixed(program, x) and x not in activations for x in operands):
            starts.append(node)
    return {*starts, *(node for node in reach(starts, value_users, ends) if not is_product(node))}
