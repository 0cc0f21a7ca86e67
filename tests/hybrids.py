"""Tiny random language models with recurrences. Each has two layers, and an attention among them if it can."""

import functools

import torch
import transformers as hf
import zoo

_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
}
_MAMBA2 = {
    "mamba_n_heads": 8,
    "mamba_d_head": 16,
    "mamba_d_state": 8,
    "mamba_n_groups": 2,
    "mamba_chunk_size": 16,
}

OPTIONS = {
    "qwen3_5_text": _DELTA,
    "qwen3_next": _DELTA | _EXPERTS | {"shared_expert_intermediate_size": 32},
    "mamba2": {"num_heads": 8, "head_dim": 16, "state_size": 8, "n_groups": 2, "chunk_size": 16},
    "nemotron_h": {
        "layers_block_type": ["mamba", "attention"],
        "head_dim": 16,
        "mamba_num_heads": 8,
        "mamba_head_dim": 16,
        "ssm_state_size": 8,
        "n_groups": 2,
        "chunk_size": 16,
    },
    "falcon_h1": _MAMBA2 | {"mamba_d_ssm": 128},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "mamba": {"state_size": 8, "intermediate_size": 128},
    "falcon_mamba": {"state_size": 8, "intermediate_size": 128},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "mamba_d_state": 8},
    "bamba": _MAMBA2 | {"attn_layer_indices": [1]},
    "granitemoehybrid": _MAMBA2
    | {"layer_types": ["mamba", "attention"], "num_local_experts": 4, "shared_intermediate_size": 32},
    "zamba": {"layers_block_type": ["hybrid", "hybrid"], "mamba_d_state": 8, "attention_head_dim": 32},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"], "mamba_d_state": 8, "chunk_size": 16},
    "olmo_hybrid": _DELTA,
    "kimi_linear": {
        "layer_types": ["linear_attention", "full_attention"],
        "mlp_layer_types": ["dense", "dense"],
        "num_key_value_heads": 4,
        "linear_num_heads": 4,
        "linear_head_dim": 16,
        "kv_lora_rank": 16,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 8,
        "v_head_dim": 16,
    },
}


def build(name, **options):
    torch.manual_seed(0)
    sizes = zoo.DECODER | {"max_position_embeddings": 512, "initializer_range": 0.15}
    config = hf.AutoConfig.for_model(name, **sizes | OPTIONS.get(name, {}) | options)
    return zoo.randomize(hf.AutoModelForCausalLM.from_config(config)).eval().requires_grad_(False)


model = functools.cache(build)
