"""A transformers config shrunk to a few narrow layers, by rules that read the names of its fields and not its type."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from transformers import PreTrainedConfig

Fields = dict[str, Any]

PLAIN_TOKENS, VOCABULARY = 1000, 1088  # special tokens lie between the two
PATCHES = 4  # along each side of a picture


class Width(NamedTuple):
    hidden: int
    heads: int
    head: int | None  # None keeps the config's own, on which some ways to split RoPE depend


WIDTHS = [Width(64, 4, 16), Width(256, 2, None), Width(128, 2, None)]

_DEPTH = r"num_hidden_layers|n_layers?|num_layers|layers|depth|num_blocks|(num_)?(en|de)coder_(num_)?layers"
_KV_HEADS = r"(swa_)?num_key_value_heads|kv_n_heads|num_kv_heads|num_query_groups"
_HEADS = r"((swa|num)_)*((en|de)coder_|sliding_)?attention_heads(_per_layer)?|n_heads?|num_heads"
_HEAD = r"(swa_|v_|qk_nope_|global_)?head_dim|d_kv|d_head|dim_head|kv_channels|attention_head_size"
_LAYER_NUMBERS = r".*_(layers|layer_ids|idxs|indexes|indices)"
# The first pattern that matches a field says what it becomes at most.
_LIMITS = {
    r".*(vocab_size|vocab_size_per_layer_input)": VOCABULARY,
    r".*(_vocab|vocab_size_base)": 101,
    r"max_position_embeddings|n_positions|max_seq_len|n_ctx": 1024,
    r"sliding_window(_size)?|attention_(chunk|window)_size|local_attention(_window_len)?|keep_window_size": 8,
    r"index_topk|indexer_budget|index_pool_size": 16,
    r"index_(block_size|compression|kpool|num_local_tokens|num_sink_tokens|topk_blocks)": 4,
    r"(mamba_)?chunk_size": 16,
    r"num_experts_per_tok(en)?|moe_(k|topk|top_k)|top_k_experts|zero_expert_num": 2,
    r"(moe_)?num_(local_)?experts|n_routed_experts": 4,
    r"n_groups?|num_expert_group|o_groups|heads_per_ngram|split_ngram_parts|hc_sinkhorn_iters": 2,
    r"topk_group|first_k_dense_replace|num_dense_layers|max_window_layers|attn_layer_offset": 1,
    r"n_layers_per_attn_res_block|num_layers_per_stack|loop_layer_index_start|[HL]_cycles": 1,
    r"n_(in|out)put_layers": 0,
    r"loop_(layer_index_end|num_passes)|.*(_period|_interval|_pattern|every_n_layers)": 2,
    r"num_global_layers|.*_depth|.*_num_(hidden|add)_layers|insert_layer_id": 1,
    r"linear_num_key_heads|index_num_heads|num_res_blocks": 2,
    r"linear_num_(value_)?heads|index(er)?_n_heads|resampler_(n_)?heads": 4,
    r"linear_(key_|value_)?head_dim|.*(state_size|d_state)|.*_rank|hc_lowrank": 16,
    r"(num|resampler)_.*(query_tokens|latents)|latent_query_num|mm_tokens_per_image": 4,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size)(_mlp)?|d_ff|dff|dim_ff|d_inner|mlp_dim|feed_forward_size": 96,
    r"share_expert_dim|prompt_mid_dim|block_multiple_of|(base|latent)_channels|hidden_sizes": 32,
}
_HIDDEN = (
    r".*hidden_(size|dim)(_global)?|d_model|n_embd|.*emb(ed|edding)?_(dim|size)|word_embed_proj_dim|lru_width"
    r"|(projection|codebook)_dim|.*(in|out)put_dim|adapter_(in|out)_dim"
)
# A default config may leave these unset, where its model needs them.
_NEEDED = {
    **dict.fromkeys(("num_experts", "n_routed_experts", "indexer_n_heads", "indexer_compress_ratio"), 4),
    **dict.fromkeys(("num_experts_per_tok", "top_k_experts", "num_key_value_heads"), 2),
    **dict.fromkeys(("n_shared_experts", "indexer_kv_heads", "decoder_start_token_id"), 1),
    **dict.fromkeys(("head_dim", "indexer_head_dim", "indexer_budget"), 16),
    "moe_intermediate_size": 32,
    "pad_token_id": 0,
    "attn_layer_indices": [1],
    "default_language": "en_XX",
    "downsample_rate": "1/2",
    "clip_qkv": 8.0,
    "vocabulary_map": {"<image>": VOCABULARY - 1},
    "deepstack_layer_map": [[-1, 0]],
    **dict.fromkeys(("image_token_id", "image_token_index"), VOCABULARY - 1),
}
# These are set only once a model's error has named them, since other models do without.
_ASKED_FOR = {"sliding_window": 8, "rope_theta": 1e4, "vision_start_token_id": VOCABULARY - 2}
_DERIVED = r".*(_dim|_width|_heads|_rank|_inner|_recurrent_layers|(hidden|intermediate|vocab)_size)"


def shrunk(config: PreTrainedConfig, width: Width) -> PreTrainedConfig:
    if getattr(config, "vision_config", True) is None:
        config = type(config)(vision_config={})
    return type(config)(**_fields(config, width, {}, is_tower=False))


def supply(config: PreTrainedConfig, error: Exception) -> None:
    """Gives the config and its parts the fields that the error asks for."""
    for name, value in _ASKED_FOR.items():
        if name in str(error) and getattr(config, name, None) is None:
            setattr(config, name, value)
    for part in vars(config).values():
        if isinstance(part, PreTrainedConfig):
            supply(part, error)


def _fields(config: PreTrainedConfig, width: Width, tokens: dict[int, int], *, is_tower: bool) -> Fields:
    """`tokens` has the new number of each special token so far."""
    declared = {field.name: field.default for field in dataclasses.fields(config)}
    own = {name: value for name, value in config.to_dict().items() if name in (*declared, "per_layer_config")}
    # Some configs write their layers in an older form than they hold them.
    own |= {name: value for name, value in vars(config).items() if name in own and "layer" in name}
    fields = {name: _narrowed(name, value, own, width) for name, value in own.items()}
    for name, value in own.items():
        if isinstance(part := vars(config).get(name), PreTrainedConfig):
            is_text = bool(re.search("text|decoder|vlm", name))
            fields[name] = _fields(part, width, tokens, is_tower=is_tower or not is_text)
            fields[name] |= {"model_type": part.model_type} if part.model_type else {}
        elif value is None:
            fields[name] = _narrowed(name, _NEEDED.get(name), own, width)
        elif re.search(r"(_id|token_ids|token_index)$", name) and "layer" not in name:
            fields[name] = _token(value, tokens)
        elif declared.get(name, 0) is None and type(value) is int and re.fullmatch(_DERIVED, name):
            fields[name] = None  # the config works it out from the others
    if "is_decoder" in fields and not is_tower:
        fields["is_decoder"] = True
    fields |= _fewer_layers(fields, least=1 if is_tower else 2)
    return fields | _both_kinds(fields) | _smaller_picture(fields) | _scans(fields)


def _token(value: object, tokens: dict[int, int]) -> object:
    if isinstance(value, list):
        return [_token(item, tokens) for item in value]
    if isinstance(value, int) and value > 3:
        return tokens.setdefault(value, PLAIN_TOKENS + len(tokens))
    return value


def _narrowed(name: str, value: Any, own: Fields, width: Width) -> Any:
    if isinstance(value, list):
        return [_narrowed(name, item, own, width) for item in value]
    if isinstance(value, dict):
        return {key: _narrowed(str(key), item, own | value, width) for key, item in value.items()}
    if type(value) is not int or value <= 1:
        return value
    if re.fullmatch(_KV_HEADS, name):
        is_grouped = all(n != value for key, n in own.items() if re.fullmatch(_HEADS, key))
        return width.heads // 2 if is_grouped else width.heads
    if re.fullmatch(_HEADS, name):
        return width.heads
    if re.fullmatch(_HEAD, name):
        return width.head or value
    if re.fullmatch(r"qk_rope_head_dim|rotary_dim|index(er)?_head_dim", name):
        return width.head or value
    limit = next((limit for pattern, limit in _LIMITS.items() if re.fullmatch(pattern, name)), None)
    if limit == VOCABULARY:
        return limit
    return min(value, limit) if limit is not None else width.hidden if re.fullmatch(_HIDDEN, name) else value


def _fewer_layers(fields: Fields, least: int) -> Fields:
    """One layer of each kind that the config's lists tell apart, and at least `least` layers."""
    depths = {name: n for name, n in fields.items() if re.fullmatch(_DEPTH, name) and type(n) is int}
    depth = max(depths.values(), default=0)
    lists = {name: value for name, value in fields.items() if isinstance(value, list) and value}
    columns = {name: value for name, value in lists.items() if len(value) == depth > 3}
    if cycle := lists.get("block_types"):
        columns["block_types"] = cycle * depth
    numbers = {
        name: value
        for name, value in lists.items()
        if name not in columns and re.fullmatch(_LAYER_NUMBERS, name) and set(value) <= set(range(depth))
    }
    sources = {
        name: value for name, value in columns.items() if "source" in name
    }  # a layer's number for each

    def kinds(layer: int) -> Iterator[tuple[str, object]]:
        for name, column in columns.items():
            yield name, column[layer] == layer if name in sources else str(column[layer])
        yield from ((name, layer in value) for name, value in numbers.items())

    kept = list(range(min(depth, 1)))
    missing = {kind for layer in range(depth) for kind in kinds(layer)} - {k for n in kept for k in kinds(n)}
    while missing:
        kept.append(max(range(depth), key=lambda layer: len(missing.intersection(kinds(layer)))))
        missing -= set(kinds(kept[-1]))
    kept += [column[layer] for column in sources.values() for layer in kept]
    kept = list(set(kept))
    kept = sorted([*kept, *[n for n in range(depth) if n not in kept][: max(least - len(kept), 0)]])

    fewer: Fields = {name: min(n, len(kept)) for name, n in depths.items()}
    fewer |= {name: [column[layer] for layer in kept] for name, column in columns.items()}
    fewer |= {name: [kept.index(layer) for layer in fewer[name]] for name in sources}
    fewer |= {name: [kept.index(n) for n in value if n in kept] for name, value in numbers.items()}
    if groups := fields.get("attention_types"):  # kinds, and how often they repeat
        fewer["attention_types"] = [[groups[0][0], 1]]
    if changes := fields.get("per_layer_config"):
        fewer["per_layer_config"] = {kept.index(int(n)): x for n, x in changes.items() if int(n) in kept}
    if fields.get("num_kv_shared_layers"):  # the last layers read the keys of the last one of their kind
        fewer |= {name: fewer[name] * 2 for name in (*depths, *columns)} | {"num_kv_shared_layers": len(kept)}
    return fewer


def _both_kinds(fields: Fields) -> Fields:
    """A hybrid's default config may list only one kind of layer, or none."""
    kinds = set(fields.get("layer_types") or ())
    if "conv_L_cache" in fields and len(kinds) < 2:
        return {"layer_types": ["conv", "full_attention"], "num_hidden_layers": 2}
    if kinds == {"linear_attention"} and "num_attention_heads" in fields:
        return {"layer_types": [*kinds, "full_attention"]}
    if (
        "hybrid" in (fields.get("layers_block_type") or ()) and "attn_layer_period" in fields
    ):  # two share a block
        return {
            "layers_block_type": [*fields["layers_block_type"], "hybrid"],
            "num_hidden_layers": len(fields["layers_block_type"]) + 1,
        }
    if fields.get("rope_parameters") == {}:
        return {"rope_parameters": {kind: {"rope_type": "default", "rope_theta": 1e4} for kind in kinds}}
    if fields.get("mlp_layer_types", ()) is None and "layer_types" not in fields:
        return {"mlp_layer_types": ["dense", "sparse"]}
    return {}


def _smaller_picture(fields: Fields) -> Fields:
    size, patch, smaller = fields.get("image_size"), fields.get("patch_size"), Fields()
    if size and patch and not (isinstance(patch, list) and len(patch) > 2):
        side = PATCHES * (patch[0] if isinstance(patch, list) else patch)
        smaller["image_size"] = side if isinstance(size, int) else [side, side]
    if "image_grid_pinpoints" in fields:
        smaller["image_grid_pinpoints"] = [[fields["vision_config"]["image_size"]] * 2]
    if isinstance(layers := fields.get("vision_feature_layer"), list):
        smaller["vision_feature_layer"] = [-1] * len(layers)
    elif layers:
        smaller["vision_feature_layer"] = -1
    if "projector_patch_to_query_dict" in fields:
        smaller["projector_patch_to_query_dict"] = {PATCHES**2: 4}
    return smaller


def _scans(fields: Fields) -> Fields:
    """A state-space layer's heads must fill its width."""
    inner = (fields.get("mamba_expand") or fields.get("expand") or 0) * fields.get("hidden_size", 0)
    sizes = dict.fromkeys(("mamba_n_heads", "mamba_num_heads", "num_heads"), 4) | {"mamba_d_ssm": inner}
    sizes |= dict.fromkeys(("mamba_d_head", "mamba_head_dim"), inner // 4)
    if "num_heads" in fields:
        sizes["head_dim"] = inner // 4
    return {name: size for name, size in sizes.items() if inner and name in fields}
