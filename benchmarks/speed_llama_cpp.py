"""llama.cpp as a contender, driven as llama-bench drives it: bare decode calls, with no sampling.

It needs `pip install --no-binary llama-cpp-python llama-cpp-python gguf`, which compiles it for this CPU.
The file that it runs has the model's shapes and types but random values, on which its speed does not depend.
"""

from __future__ import annotations

import ctypes
import time
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
from transformers import PreTrainedConfig

_QUIET = llama_cpp.llama_log_callback(lambda *_: None)


def _layer_shapes(config: PreTrainedConfig) -> dict[str, tuple[int, ...]]:
    width = config.hidden_size
    if config.model_type == "gpt2":
        matrices = {"attn_qkv": (3 * width, width), "attn_output": (width, width)}
        matrices |= {"ffn_up": (4 * width, width), "ffn_down": (width, 4 * width)}
        shapes = {**matrices, "attn_norm": (width,), "ffn_norm": (width,)}
        return {f"{n}.weight": shape for n, shape in shapes.items()} | {
            f"{n}.bias": s[:1] for n, s in shapes.items()
        }
    kv, inner = config.num_key_value_heads * config.head_dim, config.intermediate_size
    shapes = {
        "attn_q": (width, width),
        "attn_k": (kv, width),
        "attn_v": (kv, width),
        "attn_output": (width, width),
    }
    shapes |= {"ffn_gate": (inner, width), "ffn_up": (inner, width), "ffn_down": (width, inner)}
    return {
        f"{n}.weight": shape for n, shape in {**shapes, "attn_norm": (width,), "ffn_norm": (width,)}.items()
    }


def write_model(config: PreTrainedConfig, kind: str, path: Path) -> None:
    """A GGUF file with `kind` ("Q4_0", ...) in the layers and a tied Q8_0 embedding, as the presets have."""
    is_gpt2, width = config.model_type == "gpt2", config.hidden_size
    writer, random = gguf.GGUFWriter(path, config.model_type), np.random.default_rng(0)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(width)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(4 * width if is_gpt2 else config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_attention_heads if is_gpt2 else config.num_key_value_heads)
    (writer.add_layer_norm_eps if is_gpt2 else writer.add_layer_norm_rms_eps)(1e-5)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("no_vocab")

    def add(name: str, shape: tuple[int, ...], type_name: str) -> None:
        if len(shape) == 1:
            return writer.add_tensor(name, np.full(shape, name.endswith("weight"), dtype=np.float32))
        qtype = gguf.GGMLQuantizationType[type_name]
        rows = gguf.quants.quantize(random.normal(0, 0.02, (61, shape[1])).astype(np.float32), qtype)
        return writer.add_tensor(name, rows[np.arange(shape[0]) % len(rows)], raw_dtype=qtype)

    add("token_embd.weight", (config.vocab_size, width), "Q8_0")
    add("output_norm.weight", (width,), "F32")
    if is_gpt2:
        add("output_norm.bias", (width,), "F32")
        add("position_embd.weight", (config.max_position_embeddings, width), "F32")
    for layer in range(config.num_hidden_layers):
        for name, shape in _layer_shapes(config).items():
            add(f"blk.{layer}.{name}", shape, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class Peer:
    def __init__(self, path: Path, threads: int, context: int, flash_attention: bool) -> None:
        llama_cpp.llama_log_set(_QUIET, ctypes.c_void_p(0))
        llama_cpp.llama_backend_init()
        self.model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        if not self.model:
            raise RuntimeError(f"llama.cpp could not load {path}")
        options = llama_cpp.llama_context_default_params()
        options.n_ctx = options.n_batch = context
        options.n_threads = options.n_threads_batch = threads
        options.flash_attn_type = int(flash_attention)
        self.context = llama_cpp.llama_init_from_model(self.model, options)
        self.length = 0

    def close(self) -> None:
        llama_cpp.llama_free(self.context)
        llama_cpp.llama_model_free(self.model)

    def feed(self, count: int) -> None:
        tokens = (llama_cpp.llama_token * count)(*range(100, 100 + count))
        if llama_cpp.llama_decode(self.context, llama_cpp.llama_batch_get_one(tokens, count)):
            raise RuntimeError("llama_decode failed")
        llama_cpp.llama_synchronize(self.context)
        self.length += count

    def rewind(self, length: int) -> None:
        """Leaves exactly `length` tokens in the cache."""
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self.context), 0, length, -1)
        self.length = min(self.length, length)
        if self.length < length:
            self.feed(length - self.length)

    def prefill(self, tokens: int) -> float:
        self.rewind(0)
        begin = time.perf_counter()
        self.feed(tokens)
        return time.perf_counter() - begin

    def decode(self, context: int, tokens: int) -> float:
        """Seconds a token."""
        self.rewind(context)
        begin = time.perf_counter()
        for _ in range(tokens):
            self.feed(1)
        return (time.perf_counter() - begin) / tokens
