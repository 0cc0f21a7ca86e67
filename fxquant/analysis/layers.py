"""The layers of a graph: their names, and the roles that dataflow gives them."""

from __future__ import annotations

from torch import fx

from fxquant.config.dtypes import Role
from fxquant.ir.annotations import module_of
from fxquant.ir.dataflow import MATMULS, SOFTMAXES, reach, value_inputs, value_users
from fxquant.ir.layers import Layer, kind_of, weight_of
from fxquant.ir.ops import aten
from fxquant.ir.program import Program, argument
from fxquant.ir.types import is_float, sample_shape

_SELECTIONS = {aten.topk.default, aten.argmax.default, aten.max.dim, aten.sort.default, aten.argsort.default}
# Narrower tables hold things like attention biases, where a scale for each row would save nothing.
LEAST_EMBEDDING_WIDTH = 16
# A classifier's two labels and a table's two token types agree only by chance.
_LEAST_VOCABULARY = 16


def find_layers(program: Program) -> dict[fx.Node, Layer]:
    """Every operator with a constant float weight, and attention's matrix products, in order."""
    weighted = [
        node
        for node in program.graph.nodes
        if kind_of(node) and program.constant(weight_of(node)) is not None and is_float(weight_of(node))
    ]
    tables = {sample_shape(weight_of(node))[0] for node in weighted if kind_of(node) == "embedding"}
    layers = {
        node: Layer(layer_name(program, node), kind, _role(program, node, weighted, tables))
        for node in weighted
        if (kind := kind_of(node))
    }
    layers |= _attention_products(program)
    return {node: layers[node] for node in program.graph.nodes if node in layers}


def layer_name(program: Program, node: fx.Node) -> str:
    """The module's path; for a weight that is used functionally, the weight's own."""
    origin, module = program.origin(weight_of(node)), module_of(node)
    if origin is None or program.metadata.names_layers_by_node:
        return module or node.name
    # A tied weight has several names. The layer's is the one in the module that was running.
    name = next((name for name in origin.names if name.startswith(f"{module}.")), origin.names[0])
    for suffix in (".parametrizations.weight.original", ".weight_v", ".weight"):
        owner, found, rest = name.rpartition(suffix)
        if found and (not rest or rest.isdigit()):
            name = owner
            break
    return name + (origin.part or "")


def _is_layer(node: fx.Node) -> bool:
    return kind_of(node) is not None


def _role(program: Program, node: fx.Node, layers: list[fx.Node], tables: set[int]) -> Role | None:
    shape = sample_shape(weight_of(node))
    if kind_of(node) == "embedding":
        return Role.embedding if shape[1] >= LEAST_EMBEDDING_WIDTH else None
    if kind_of(node) != "linear":
        return None
    nearby = reach([node], value_users, _is_layer)
    if not any(map(_is_layer, nearby)):
        is_vocabulary = program.signature.is_causal_lm or (
            shape[0] in tables and shape[0] >= _LEAST_VOCABULARY
        )
        return Role.head if is_vocabulary and program.output_node in nearby else None
    # A router's scores reach a choice before they are mixed with any other activation.
    scores = reach([node], value_users, lambda user: _is_layer(user) or sample_width(user) != shape[0])
    chooses = any(user.target in _SELECTIONS for user in scores) and node is not layers[-1]
    return Role.router if chooses else None


def sample_width(node: fx.Node) -> int | None:
    return sample_shape(node)[-1] if node.op != "output" and is_float(node) and sample_shape(node) else None


def _attention_products(program: Program) -> dict[fx.Node, Layer]:
    def is_boundary(node: fx.Node) -> bool:
        return node.target in MATMULS or _is_layer(node)

    products = {}
    for softmax in program.calls(*SOFTMAXES):
        scores = [n for n in reach([softmax], value_inputs, is_boundary) if n.target in MATMULS]
        mixes = [n for n in reach([softmax], value_users, is_boundary) if n.target in MATMULS]
        for nodes, label in ((scores, "scores"), (mixes, "mix")) if scores and mixes else ():
            for node in nodes:
                name = f"{module_of(node)}.{label}".lstrip(".")
                products[node] = Layer(name, "matmul", Role.attention)
    return products


def cache_appends(program: Program) -> list[tuple[fx.Node, fx.Node]]:
    """(append, new values) for each cached tensor that grows by a plain concatenation."""
    return [
        (present, argument(present, "tensors")[1])
        for past, present in program.cache_pairs
        if present.target is aten.cat.default and list(argument(present, "tensors"))[:-1] == [past]
    ]


def producers(node: fx.Node) -> list[fx.Node]:
    """The layers whose outputs make up a value, with no other layer between."""
    return [node] if _is_layer(node) else [n for n in reach([node], value_inputs, _is_layer) if _is_layer(n)]
