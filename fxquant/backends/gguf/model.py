"""llama.cpp's names for a model's tensors, and its hyperparameters."""

from __future__ import annotations

import math

import gguf
import torch
from torch import Tensor

from fxquant.config.fields import JsonObject
from fxquant.errors import ExportError


def tensor_names(architecture: str, blocks: int) -> gguf.TensorNameMap:
    """From the names of transformers' modules to llama.cpp's."""
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    return gguf.get_tensor_name_map(kind, blocks)


class Model:
    def __init__(self, architecture: str, config: JsonObject) -> None:
        self.architecture, self.config = architecture, config
        self.is_gpt2 = architecture == "gpt2"
        self.rope = config.get("rope_parameters") or {}
        self.block_count = config["n_layer" if self.is_gpt2 else "num_hidden_layers"]
        self.names = tensor_names(architecture, self.block_count)
        self.notices: list[str] = []
        self.context_length = config["n_positions" if self.is_gpt2 else "max_position_embeddings"]
        slides = config["model_type"] == "mistral" or "sliding_attention" in (config.get("layer_types") or ())
        if slides and (window := config.get("sliding_window")) and window < self.context_length:
            self.notices.append(
                f"The context length is written as {window}, not {self.context_length}: llama.cpp has no "
                f"sliding window for {config['model_type']}, and agrees with the model only within it."
            )
            self.context_length = window

    @property
    def head_size(self) -> int:
        return int(
            self.config.get("head_dim") or self.config["hidden_size"] // self.config["num_attention_heads"]
        )

    def tensor_name(self, name: str) -> str:
        theirs = self.names.get_name(name, (".weight", ".bias"))
        if theirs is None or theirs == "output.bias":
            raise ExportError(f"llama.cpp's {self.architecture} has no place for {name}. Export to ONNX.")
        return theirs

    def norm_names(self) -> list[str]:
        inner = [f"blk.{index}.{kind}_norm" for index in range(self.block_count) for kind in ("attn", "ffn")]
        parts = ["weight", "bias"] if self.is_gpt2 else ["weight"]
        return [f"{norm}.{part}" for norm in ("output_norm", *inner) for part in parts]

    def in_row_order(self, name: str, rows: Tensor) -> Tensor:
        """llama.cpp's Llama rotates neighbours, where transformers pairs the two halves of a head."""
        if self.architecture != "llama" or name.split(".")[-2] not in ("attn_q", "attn_k"):
            return rows
        return rows.unflatten(0, (-1, 2, self.head_size // 2)).transpose(1, 2).flatten(0, 2)

    def extra_tensors(self) -> dict[str, Tensor]:
        """Llama 3's RoPE scaling, as a divisor for each frequency."""
        if self.rope.get("rope_type") != "llama3":
            return {}
        exponents = torch.arange(0, self.head_size, 2, dtype=torch.float64) / self.head_size
        turns = self.rope["original_max_position_embeddings"] / (
            2 * math.pi * self.rope["rope_theta"] ** exponents
        )
        low, high = self.rope["low_freq_factor"], self.rope["high_freq_factor"]
        unscaled = ((turns - low) / (high - low)).clamp(0, 1)
        return {"rope_freqs.weight": (1 / (unscaled + (1 - unscaled) / self.rope["factor"])).float()}

    def add_hyperparameters(self, writer: gguf.GGUFWriter) -> None:
        config = self.config
        writer.add_vocab_size(config["vocab_size"])
        writer.add_context_length(self.context_length)
        if self.is_gpt2:
            writer.add_embedding_length(config["n_embd"])
            writer.add_block_count(config["n_layer"])
            writer.add_feed_forward_length(config.get("n_inner") or 4 * config["n_embd"])
            writer.add_head_count(config["n_head"])
            writer.add_layer_norm_eps(config["layer_norm_epsilon"])
            return
        writer.add_embedding_length(config["hidden_size"])
        writer.add_block_count(config["num_hidden_layers"])
        writer.add_feed_forward_length(config["intermediate_size"])
        writer.add_head_count(config["num_attention_heads"])
        writer.add_head_count_kv(config.get("num_key_value_heads") or config["num_attention_heads"])
        writer.add_key_length(self.head_size)
        writer.add_value_length(self.head_size)
        writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
        writer.add_rope_dimension_count(self.head_size)
        writer.add_rope_freq_base(self.rope["rope_theta"])
        if (kind := self.rope.get("rope_type")) in ("linear", "yarn"):
            writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
            writer.add_rope_scaling_factor(self.rope["factor"])
        if kind == "yarn":
            original = self.rope.get("original_max_position_embeddings") or config["max_position_embeddings"]
            writer.add_rope_scaling_orig_ctx_len(original)
