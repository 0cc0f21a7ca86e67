"""How a server rearranges a model's layers: which it joins into one, and which it splits over GPUs."""

from __future__ import annotations

from collections.abc import Mapping

from torch import fx

from fxquant.analysis.layers import producers
from fxquant.ir import ops
from fxquant.ir.layers import CACHE, kind_of, layer_nodes, layer_of, weight_of
from fxquant.ir.program import Program, argument
from fxquant.ir.types import sample_shape

_TENSOR_PARALLEL_SIZES = range(1, 9)


def fused_sets(program: Program) -> list[list[fx.Node]]:
    """Linear layers of one parent module that read the same value, such as q, k and v."""
    sets: dict[tuple[fx.Node, str], list[fx.Node]] = {}
    for node in layer_nodes(program):
        layer = layer_of(node)
        if layer.kind == "linear" and layer.role is None:
            source = node.all_input_nodes[0]
            while source.target in (ops.quantize, ops.dequantize, ops.fake_quantize):
                source = source.all_input_nodes[0]
            sets.setdefault((source, layer.name.rpartition(".")[0]), []).append(node)
    return [nodes for nodes in sets.values() if len(nodes) > 1]


def cache_projections(program: Program) -> dict[fx.Node, list[fx.Node]]:
    """For the append of each quantized cache, the layers that produce what it stores."""
    layers = {layer_of(node).name: node for node in layer_nodes(program)}
    projections = {}
    for append in (node for node in program.graph.nodes if CACHE.has(node)):
        # Eager mode lists layers without their dataflow. vLLM reads the scales under these names.
        name = CACHE.of(append).replace("key_cache", "k_proj").replace("value_cache", "v_proj")
        named = [layers[name]] if name in layers else []
        projections[append] = producers(argument(append, "tensors")[1]) or named
    return projections


def tensor_parallel_notice(program: Program, group_sizes: Mapping[fx.Node, int]) -> tuple[str, bool] | None:
    """The numbers of GPUs over which the model can be split, and whether its groups rule any out."""
    config = program.metadata.hf_config or {}
    heads = config.get("num_attention_heads")
    if not (heads and group_sizes and program.signature.is_causal_lm):
        return None
    kv_heads = config.get("num_key_value_heads") or heads
    # A layer that does not read the residual stream is split along its inputs, so between its groups.
    split = {
        node: sample_shape(weight_of(node))[-1]
        for node in group_sizes
        if not any(kind_of(source) == "embedding" for source in producers(node.all_input_nodes[0]))
    }
    possible = [
        size
        for size in _TENSOR_PARALLEL_SIZES
        if heads % size == 0
        and max(kv_heads, size) % min(kv_heads, size) == 0
        and all(width % size == 0 for width in split.values())
    ]

    def obstacles(size: int) -> list[fx.Node]:
        return [node for node, width in split.items() if width // size % group_sizes[node] and size > 1]

    loading = [size for size in possible if not obstacles(size)]
    text = f"The tensor-parallel sizes up to 8 that will load are {', '.join(map(str, loading))}."
    if lost := [size for size in possible if size not in loading]:
        node = obstacles(lost[0])[0]
        text += (
            f" Size {lost[0]} would cut the {split[node]} inputs of {layer_of(node).name} inside a group "
            f"of {group_sizes[node]}; a smaller group_size allows more."
        )
    return text, bool(lost)
