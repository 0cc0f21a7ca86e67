"""Layers (the operators that have weights to quantize) and what is planned for each."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor, fx

from fxquant.config.dtypes import Role
from fxquant.ir import ops
from fxquant.ir.annotations import Annotation
from fxquant.ir.ops import aten
from fxquant.ir.program import Program, argument, set_argument
from fxquant.ir.transforms import Transform
from fxquant.ir.types import infer_node, rank_of
from fxquant.numerics.fitting import FakeQuantizer
from fxquant.numerics.grid import Grid, QParams
from fxquant.numerics.observers import MinMaxObserver, Observer
from fxquant.numerics.tensor import QuantizedTensor

# Leaves an int32 accumulator room for the sum of products.
LARGEST_BIAS_CODE = 2**30

Kind = Literal["linear", "conv", "conv_transpose", "embedding", "experts", "recurrent", "matmul"]

# Each layer operator's kind, and the torch.nn class under which type rules know it.
LAYER_OPS: dict[Any, tuple[Kind, str]] = {
    aten.linear.default: ("linear", "Linear"),
    aten.conv1d.default: ("conv", "Conv1d"),
    aten.conv2d.default: ("conv", "Conv2d"),
    aten.conv3d.default: ("conv", "Conv3d"),
    aten.conv1d.padding: ("conv", "Conv1d"),
    aten.conv2d.padding: ("conv", "Conv2d"),
    aten.conv3d.padding: ("conv", "Conv3d"),
    aten.conv_transpose1d.default: ("conv_transpose", "ConvTranspose1d"),
    aten.conv_transpose2d.input: ("conv_transpose", "ConvTranspose2d"),
    aten.conv_transpose3d.input: ("conv_transpose", "ConvTranspose3d"),
    aten.embedding.default: ("embedding", "Embedding"),
    aten.embedding_bag.default: ("embedding", "EmbeddingBag"),
    aten.embedding_bag.padding_idx: ("embedding", "EmbeddingBag"),
    ops.expert_linear: ("experts", "Linear"),
    ops.expert_weights: ("experts", "Linear"),
    ops.recurrent_weight: ("recurrent", "Linear"),
}


@dataclass(frozen=True)
class Layer:
    """A module that is called twice gives two nodes with equal layers."""

    name: str
    kind: Kind
    role: Role | None = None


@dataclass(frozen=True)
class Quantizer:
    grid: Grid
    observer_cls: type[Observer] = MinMaxObserver
    is_dynamic: bool = False


@dataclass(frozen=True)
class LayerPlan:
    """What a layer quantizes, and how. A cache's append has only `output`."""

    weight: Quantizer | None = None
    bias: Quantizer | None = None
    inputs: tuple[Quantizer | None, ...] = ()  # for the node's first arguments
    output: Quantizer | None = None

    @property
    def input(self) -> Quantizer | None:
        return self.inputs[0] if self.inputs else None


LAYER = Annotation[Layer]("layer")
PLAN = Annotation[LayerPlan]("plan")  # from annotation until freezing
CACHE = Annotation[str]("cache")  # the name of a quantized cache, on its append
SCALE_GROUP = Annotation[str]("scale_group")  # equal for the layers that share a tensor-wide scale
# The weights of the scale group, if some of its layers are in other programs.
FUSED_WITH = Annotation[Sequence[Tensor]]("fused_with")
OPERANDS = Annotation[Quantizer]("operands")  # for the constants of an operator in a fully integer graph
# Of an operator that a rule names: how its result is rounded, if at all. Its readers take that as it is.
RESULT = Annotation[Quantizer | None]("result")


def layer_of(node: fx.Node) -> Layer:
    return LAYER.of(node)


def layer_nodes(program: Program) -> Iterator[fx.Node]:
    return (node for node in list(program.graph.nodes) if LAYER.has(node))


def first_name(layers: Iterable[fx.Node]) -> str:
    """The name of the one that comes first in the graph."""
    return layer_of(min(layers)).name


def add_transforms(program: Program, *transforms: Transform) -> None:
    """Records rewrites that were just made. The weights in other programs no longer tell a fused layer's range."""
    program.transforms = (*(program.transforms or ()), *transforms)
    for node in layer_nodes(program):
        FUSED_WITH.pop(node)


def plan_of(node: fx.Node) -> LayerPlan:
    return PLAN.get(node) or LayerPlan()


def kind_of(node: fx.Node) -> Kind | None:
    return LAYER_OPS[node.target][0] if node.op == "call_function" and node.target in LAYER_OPS else None


def weight_of(node: fx.Node) -> Any:
    return argument(node, "weight")


def per_axis(sizes: int | Sequence[int], count: int) -> list[int]:
    """A window's stride, padding or dilation, which may be given once for all its axes."""
    sizes = [sizes] if isinstance(sizes, int) else list(sizes)
    return sizes * count if len(sizes) == 1 else sizes


def channel_axis(node: fx.Node) -> int:
    """The axis of the channels in a layer's input and output, counted from the end."""
    return 1 - rank_of(weight_of(node)) if kind_of(node) in ("conv", "conv_transpose") else -1


def takes_bias(node: fx.Node) -> bool:
    return kind_of(node) in ("linear", "conv", "conv_transpose")


def bias_of(node: fx.Node) -> Any:
    return argument(node, "bias") if takes_bias(node) else None


def ensure_bias(program: Program, node: fx.Node) -> fx.Node:
    """The layer's bias, which is a new one of zeros if it had none."""
    if bias_of(node) is None:
        weight = program.weight(weight_of(node))
        size = (
            weight.shape[1] * argument(node, "groups") if kind_of(node) == "conv_transpose" else len(weight)
        )
        bias = program.add_weight(f"{layer_of(node).name}.bias", weight.new_zeros(size))
        set_argument(node, "bias", infer_node(program, bias))
    return bias_of(node)


def takes_activations(node: fx.Node) -> bool:
    """Whether the layer's first argument is a float input."""
    return takes_bias(node) or node.target is ops.expert_linear


def params_of(program: Program, node: fx.Node) -> QParams:
    """The constant parameters of a quantize, dequantize or dequantize_weight node."""
    return QParams(*(program.constant(argument(node, name)) for name in QParams._fields))


def grid_of(node: fx.Node) -> Grid:
    return Grid.parse(argument(node, "grid"))


def fake_quantizer_at(program: Program, node: object) -> FakeQuantizer | None:
    """The rounding that one of our operators for activations is, or is half of; None for anything else."""
    if not isinstance(node, fx.Node):
        return None
    if node.target in (ops.quantize, ops.dequantize):
        return FakeQuantizer(grid_of(node), params_of(program, node))
    if node.target is ops.fake_quantize:
        outer_scale = program.constant(argument(node, "outer_scale"))
        return FakeQuantizer(grid_of(node), QParams(outer_scale=outer_scale), is_dynamic=True)
    return (
        FakeQuantizer(grid_of(node), QParams(), is_dynamic=True) if node.target is ops.cache_decode else None
    )


def same_params(program: Program, a: fx.Node, b: fx.Node) -> bool:
    return grid_of(a) == grid_of(b) and params_of(program, a).equals(params_of(program, b))


def quantized_weight(program: Program, node: object) -> QuantizedTensor | None:
    """What a dequantize_weight node decodes; None for any other node."""
    if not (isinstance(node, fx.Node) and node.target is ops.dequantize_weight):
        return None
    shape, packed = tuple(argument(node, "shape")), program.weight(node.args[0])
    return QuantizedTensor(grid_of(node), shape, packed, params_of(program, node))


def codes_names(program: Program) -> set[str]:
    """Of the packed weights."""
    return {str(node.all_input_nodes[0].target) for node in program.calls(ops.dequantize_weight)}


def add_params(program: Program, name: str, params: QParams) -> list[fx.Node | None]:
    """Parameters as weights, ready to be the last arguments of our operators."""
    nodes = [
        None if part is None else program.add_weight(f"{name}_{field}", part.to(program.device))
        for field, part in zip(QParams._fields, params, strict=True)
    ]
    while nodes and nodes[-1] is None:
        nodes.pop()
    return nodes


def decode_weights(program: Program) -> Program:
    """Swaps each packed weight for its float values, in place: the same results, sooner, in more memory."""
    for node in program.calls(ops.dequantize_weight):
        codes = quantized_weight(program, node)
        assert codes is not None
        values = codes.dequantize(argument(node, "dtype"))
        program.replace(
            node, infer_node(program, program.add_weight(node.name, values, program.origin(node.args[0])))
        )
    program.prune()
    return program
