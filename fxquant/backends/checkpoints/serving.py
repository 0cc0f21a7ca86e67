"""What vLLM does with any checkpoint: which layers it joins into one, and which it splits over GPUs."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from fxquant.backends.checkpoints.schemes import is_nvfp4, scheme_of, weight_shape
from fxquant.config.dtypes import Dtype
from fxquant.ir.layers import Quantizer
from fxquant.ir.table import LayerEntry, LayerTable
from fxquant.numerics.grid import Grid

_TENSOR_PARALLEL_SIZES = range(1, 9)


class Notice(NamedTuple):
    text: str
    is_warning: bool = True


def needs_one_scale(grid: Grid) -> bool:
    """Whether fused layers must have the same tensor-wide scale, to keep their values. Integer scales stay apart."""
    return is_nvfp4(grid) or (grid.scope == "tensor" and grid.format.is_scaled and not grid.format.is_integer)


def has_tensor_wide_scale(grid: Grid) -> bool:
    return is_nvfp4(grid) or grid.scope == "tensor"


def share_scales(table: LayerTable, is_shared: Callable[[Grid], bool]) -> None:
    """A fused layer has room for one tensor-wide scale, so its parts must be rounded under one."""
    for entries in table.fused_sets():
        grid, *others = {scheme_of(entry).weight for entry in entries}
        if grid and not others and is_shared(grid):
            for entry in entries:
                entry.scale_group = entries[0].name


def is_served_w8a8(weight: Grid, inputs: Quantizer | None) -> bool:
    if inputs is None or weight.scope == "group" or inputs.grid.scope == "group" or not weight.symmetric:
        return False
    if weight.element is Dtype.fp8_e4m3:
        return inputs.grid.element is Dtype.fp8_e4m3
    is_int8 = all(grid.format.is_integer and grid.format.bits == 8 for grid in (weight, inputs.grid))
    return is_int8 and inputs.is_dynamic == (inputs.grid.scope == "token")


def cache_notice(cache: Quantizer) -> Notice | None:
    if cache.grid.element is Dtype.fp8_e4m3:
        return None
    return Notice(
        f"vLLM will not serve the {cache.grid.element.name} KV cache: it takes only kv_cache='fp8'."
    )


def tensor_parallel_notice(table: LayerTable) -> Notice | None:
    """The numbers of GPUs over which the model can be split. It is a warning if the groups rule any out."""
    config = table.metadata.hf_config or {}
    heads = config.get("num_attention_heads")
    groups = {
        e: grid.group_size for e in table.quantized if (grid := scheme_of(e).weight) and grid.group_size
    }
    if not (heads and groups and table.is_causal_lm):
        return None
    kv_heads = config.get("num_key_value_heads") or heads
    # A layer that does not read the residual stream is split along its inputs, so between its groups.
    split = {entry: weight_shape(entry)[-1] for entry in groups if not entry.reads_residual}
    possible = [
        size
        for size in _TENSOR_PARALLEL_SIZES
        if heads % size == 0
        and max(kv_heads, size) % min(kv_heads, size) == 0
        and all(width % size == 0 for width in split.values())
    ]

    def obstacles(size: int) -> list[LayerEntry]:
        return [entry for entry, width in split.items() if width // size % groups[entry] and size > 1]

    loading = [size for size in possible if not obstacles(size)]
    text = f"The tensor-parallel sizes up to 8 that will load are {', '.join(map(str, loading))}."
    if lost := [size for size in possible if size not in loading]:
        entry = obstacles(lost[0])[0]
        text += (
            f" Size {lost[0]} would cut the {split[entry]} inputs of {entry.name} inside a group "
            f"of {groups[entry]}; a smaller group_size allows more."
        )
    return Notice(text, is_warning=bool(lost))
