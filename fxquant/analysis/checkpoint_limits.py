"""What Quark and compressed-tensors checkpoints can hold, and which of that vLLM serves.

Each function gives the reason why not, or None. Weights are matrices of [outputs, inputs].
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from torch import fx, nn

from fxquant.analysis.serving import cache_projections
from fxquant.config.dtypes import Dtype, Role, RoundType, ScaleRule, ScaleType
from fxquant.config.fields import class_name
from fxquant.ir.layers import Quantizer, layer_of, weight_of
from fxquant.ir.ops import aten
from fxquant.ir.program import Program
from fxquant.numerics.grid import Grid

CHECKPOINTS = ("compressed-tensors", "quark")
_MX_ELEMENTS = {
    "compressed-tensors": (Dtype.fp4, Dtype.fp6_e2m3, Dtype.fp8_e4m3),
    "quark": (Dtype.fp4, Dtype.fp6_e2m3, Dtype.fp6_e3m2, Dtype.fp8_e4m3),
}
_FP8_ELEMENTS = {"compressed-tensors": (Dtype.fp8_e4m3,), "quark": (Dtype.fp8_e4m3, Dtype.fp8_e5m2)}
FLOAT_SCALES = (ScaleType.float32, ScaleType.float16, ScaleType.bfloat16)


class Scheme(NamedTuple):
    weight: Grid | None = None
    input: Quantizer | None = None
    output: Quantizer | None = None

    def __str__(self) -> str:
        parts = [f"{self.weight.describe() if self.weight else 'float'} weights"]
        parts += [
            f"{describe(quantizer)} {side}"
            for side, quantizer in (("inputs", self.input), ("outputs", self.output))
            if quantizer
        ]
        return " with ".join(parts)


def describe(activation: Quantizer) -> str:
    return f"{'dynamic' if activation.is_dynamic else 'static'} {activation.grid.describe()}"


def is_mx(grid: Grid) -> bool:
    return not grid.format.is_integer and grid.scale_type is ScaleType.pof2 and grid.group_size == 32


def is_nvfp4(grid: Grid) -> bool:
    return grid.element is Dtype.fp4 and grid.scale_type is ScaleType.fp8_e4m3 and grid.group_size == 16


def shares_scale(grid: Grid) -> bool:
    """Whether the layers that vLLM fuses must have the same tensor-wide scale, to keep their values."""
    return is_nvfp4(grid) or (grid.scope == "tensor" and grid.format.is_scaled and not grid.format.is_integer)


def matrix_grid(grid: Grid, rank: int) -> Grid:
    """The grid of one matrix, given that of a matrix or of a stack of experts."""
    return grid if rank == 2 else grid.of_one_expert()


def whole_group_sizes(matrices: Iterable[tuple[Grid, int]]) -> dict[Grid, int]:
    """For each integer grid that leaves a short last group in rows of some width, the size that leaves none.

    It is one size for all the grid's layers, since several loaders take only one scheme.
    """
    sizes: dict[Grid, int] = {}
    for grid, width in matrices:
        if grid.format.is_integer and grid.scope == "group" and grid.axes == (1,):
            sizes[grid] = math.gcd(sizes.get(grid, grid.group_size), width)
    return {grid: size for grid, size in sizes.items() if size != grid.group_size}


def float_reason(format: str, node: fx.Node, has_zero_points: bool) -> str | None:
    """Why consumers want an embedding or a head in float. `has_zero_points` is said of the other layers."""
    layer = layer_of(node)
    is_head = layer.role is Role.head
    if layer.kind == "embedding" or (is_head and (format == "quark" or len(weight_of(node).users) > 1)):
        return f"vLLM reads it only in float from {format}"
    return "transformers takes only one scheme beside zero points" if is_head and has_zero_points else None


def module_objection(program: Program, node: fx.Node) -> str | None:
    """Loaders put quantized layers in the place of nn.Linear modules and of experts, and of nothing else."""
    layer = layer_of(node)
    classes = program.module_classes.get(layer.name, ())
    if layer.kind == "experts" or (layer.kind == "linear" and class_name(nn.Linear) in classes):
        return None
    kind = f"is a {classes[0].rpartition('.')[2]}" if classes else "is no module"
    return f"loaders quantize only nn.Linear modules and experts, and this {kind}"


def scheme_objection(format: str, scheme: Scheme, shape: tuple[int, ...]) -> str | None:
    if scheme.weight is None:
        return "its layers have quantized activations only beside a quantized weight"
    if reason := _weight_objection(format, scheme.weight, shape):
        return reason
    for activation in filter(None, (scheme.input, scheme.output)):
        if not _holds_activation(format, activation):
            return (
                f"it has no {describe(activation)} activations like these. It has 8-bit ones per tensor, "
                "dynamic ones per token or group, MX floats under the scale rule 'even', and NVFP4"
            )
    if scheme.input and scheme.input.grid.scope == "group" and shape[1] % scheme.input.grid.group_size:
        return f"its activations come in whole groups, and the layer has {shape[1]} inputs"
    return None


def _weight_objection(format: str, grid: Grid, shape: tuple[int, ...]) -> str | None:
    if grid.float_offset or grid.outer_group_size:
        return "it has integer zero points and no K-quant scales; this grid is GGUF's"
    if grid.axes != {"tensor": (), "channel": (0,), "group": (1,)}.get(grid.scope):
        return "its scales are per tensor, per output channel, or per group of inputs"
    if is_nvfp4(grid) or (is_mx(grid) and grid.element in _MX_ELEMENTS[format]):
        return (
            f"its blocks are whole, and the layer has {shape[1]} inputs"
            if shape[1] % grid.group_size
            else None
        )
    is_fp8 = grid.element in _FP8_ELEMENTS[format] and grid.scope != "group"
    is_integer = grid.format.is_integer and grid.format.bits <= 8
    if not (is_fp8 or is_integer) or grid.scale_type is ScaleType.fp8_e4m3:
        return f"it has no {grid.describe()} weights with {grid.scale_type.name} scales"
    if (
        format == "quark"
        and grid.format.bits <= 4
        and (shape[0] % 8 or (grid.scope != "group" and shape[1] % 8))
    ):
        return f"it packs 4-bit codes in eights, and the weight's shape is {shape}"
    return None


def _holds_activation(format: str, activation: Quantizer) -> bool:
    grid = activation.grid
    if (
        grid.reduce_range
        or grid.float_offset
        or grid.signed_scale
        or grid.rounding is not RoundType.half_even
    ):
        return False
    if is_nvfp4(grid) or is_mx(grid):
        has_rule = is_nvfp4(grid) or (
            grid.element in _MX_ELEMENTS[format] and grid.scale_rule is ScaleRule.even
        )
        return has_rule and activation.is_dynamic and grid.axes == (-1,)
    is_fp8 = grid.element in _FP8_ELEMENTS[format]
    if not activation.is_dynamic:
        return grid.scope == "tensor" and (is_fp8 or (grid.format.is_integer and grid.format.bits == 8))
    is_per_token = grid.scope in ("token", "group") and grid.axes == (-1,)
    has_element = is_fp8 or (grid.format.is_integer and grid.format.bits in (4, 8))
    return has_element and grid.scale_type in FLOAT_SCALES and (is_per_token or grid.scope == "tensor")


def experts_objection(format: str, schemes: Mapping[str, Scheme]) -> str | None:
    """`schemes` has every stack of experts, by its layer's name."""
    first: dict[str, str] = {}
    for name, scheme in schemes.items():
        # vLLM runs a block's experts as one layer, and transformers decodes all blocks with one scheme.
        is_alone = format == "quark" or scheme.weight is None
        for key in [name.rpartition(".")[0], *[""] * (not is_alone)]:
            if schemes[first.setdefault(key, name)] != scheme:
                return f"loaders take one scheme for both {first[key]} and {name}"
    return None


def cache_objection(format: str, program: Program, caches: list[Quantizer]) -> str | None:
    appends = [node for node in program.outputs if getattr(node, "target", None) is aten.cat.default]
    if len(caches) < len(appends) or len({(cache.grid, cache.is_dynamic) for cache in caches}) > 1:
        return "it has one KV-cache scheme for the keys and values of all layers"
    if caches[0].is_dynamic or not _holds_activation(format, caches[0]):
        return f"it has static 8-bit caches per tensor, such as kv_cache='fp8', not {describe(caches[0])}"
    sources = list(cache_projections(program).values())
    if format == "quark" and (
        any(len(nodes) != 1 for nodes in sources) or len(set(map(tuple, sources))) < len(sources)
    ):
        return "it keeps the scales on separate key and value projections; use compressed-tensors"
    return None


def vllm_cache_objection(cache: Quantizer) -> str | None:
    if cache.grid.element is Dtype.fp8_e4m3:
        return None
    return f"vLLM will not serve the {cache.grid.element.name} KV cache: it takes only kv_cache='fp8'"


def vllm_objection(format: str, scheme: Scheme) -> str | None:
    """For a scheme that the format holds."""
    serves = _vllm_serves_quark if format == "quark" else _vllm_serves_compressed_tensors
    assert scheme.weight is not None
    if scheme.output is None and serves(scheme.weight, scheme.input):
        return None
    other = CHECKPOINTS[1 - CHECKPOINTS.index(format)]
    alternative = _vllm_serves_compressed_tensors if format == "quark" else _vllm_serves_quark
    hint = (
        f" (it does from format={other!r})"
        if not scheme.output and alternative(scheme.weight, scheme.input)
        else ""
    )
    return f"vLLM will not serve {scheme} from a {format} checkpoint{hint}"


def _is_w8a8(weight: Grid, inputs: Quantizer | None) -> bool:
    if inputs is None or weight.scope == "group" or inputs.grid.scope == "group" or not weight.symmetric:
        return False
    if weight.element is Dtype.fp8_e4m3:
        return inputs.grid.element is Dtype.fp8_e4m3
    is_int8 = all(grid.format.is_integer and grid.format.bits == 8 for grid in (weight, inputs.grid))
    return is_int8 and inputs.is_dynamic == (inputs.grid.scope == "token")


def _vllm_serves_quark(weight: Grid, inputs: Quantizer | None) -> bool:
    if is_nvfp4(weight):
        return inputs is not None and is_nvfp4(inputs.grid)
    if is_mx(weight):
        takes_fp8 = (
            inputs
            and inputs.grid.element is Dtype.fp8_e4m3
            and (inputs.is_dynamic or weight.format.bits == 4)
        )
        return inputs is None or is_mx(inputs.grid) or bool(takes_fp8)
    if inputs is None:
        return weight.format.is_integer and weight.format.bits <= 4 and weight.scope == "group"
    return _is_w8a8(weight, inputs)


def _vllm_serves_compressed_tensors(weight: Grid, inputs: Quantizer | None) -> bool:
    if inputs is None or _is_w8a8(weight, inputs):
        return weight.element not in (Dtype.fp8_e5m2, Dtype.fp6_e3m2)
    if is_nvfp4(weight):
        return is_nvfp4(inputs.grid)
    if is_mx(weight):
        is_fp8 = inputs.is_dynamic and inputs.grid.element is Dtype.fp8_e4m3
        if weight.element is Dtype.fp4:
            return is_fp8 or (is_mx(inputs.grid) and inputs.grid.element is Dtype.fp4)
        return is_fp8 and is_mx(inputs.grid)
    is_dynamic_integer = inputs.is_dynamic and inputs.grid.format.is_integer and inputs.grid.scope != "tensor"
    return weight.format.is_integer and is_dynamic_integer and inputs.grid.symmetric
