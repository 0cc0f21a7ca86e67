"""The state of a graph that stands for a part of a decoder. It lives in the model's own KV cache."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from fxquant.compat import kv_layers
from fxquant.errors import InputError
from fxquant.ir.signature import Signature
from fxquant.models import trees

if TYPE_CHECKING:
    from transformers import DynamicCache


def layers_of(signature: Signature) -> list[int]:
    """The state is the keys and then the values of each."""
    return [state.layer for state in signature.states[::2]]


def cache_for(signature: Signature, named: Mapping[str, object]) -> DynamicCache | None:
    """The call's cache. A whole decoder starts one, as `use_cache` or else its config says."""
    given = (named.get(name) for name, tree in signature.arguments.items() if tree == trees.CACHE)
    if (cache := next(given, None)) is not None:
        if kv_layers.is_cache(cache):
            kv_layers.keep_all_tokens(cache)
            if all(kv_layers.holds_all_tokens(cache, layer) for layer in layers_of(signature)):
                return cache
        raise InputError(
            f"The graph needs a DynamicCache that holds every token, not this {type(cache).__name__}."
        )
    if not signature.states or "use_cache" not in signature.defaults:
        return None
    if signature.defaults["use_cache"] if (wanted := named.get("use_cache")) is None else wanted:
        return kv_layers.new_cache()
    positions = named.get("position_ids")
    if (
        named.get("attention_mask") is None
        and isinstance(positions, Tensor)
        and (positions.diff() != 1).any()
    ):
        raise InputError(
            "These position_ids pack several texts into a row, which the graph cannot keep apart."
        )
    return None


def load(signature: Signature, cache: DynamicCache | None) -> list[Tensor]:
    """Nothing before the first token."""
    layers = [] if cache is None else layers_of(signature)
    return [x for layer in layers for x in kv_layers.read(cache, layer) or ()]


def store(signature: Signature, cache: DynamicCache, state: Sequence[Tensor]) -> None:
    for layer, keys, values in zip(layers_of(signature), state[::2], state[1::2], strict=True):
        kv_layers.write(cache, layer, keys, values)
