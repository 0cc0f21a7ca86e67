"""GGUF files for llama.cpp. Only writing and verifying import the gguf package."""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING

import torch

from fxquant.analysis import sizes
from fxquant.backends.exports.target import TransformersTarget
from fxquant.backends.gguf import ggml
from fxquant.config.model import Config
from fxquant.ir.layers import Quantizer
from fxquant.ir.program import Program
from fxquant.ir.table import LayerEntry, LayerTable
from fxquant.models import pretrained

if TYPE_CHECKING:
    from fxquant.backends.exports.flow import ExportJob
    from fxquant.backends.exports.state_dict import Weight
    from fxquant.backends.exports.verification import Check

_TOKEN_BYTES = 36  # a token's text, type and merge rule
_ONLY_WEIGHTS = "the file describes only weights"
_USE_A_PRESET = "Choose a gguf-* preset."


class GgufTarget(TransformersTarget):
    name = "gguf"
    default_preset = "gguf-q4_1"
    search_presets = ("gguf-q4_0", "gguf-q4_k", "gguf-q5_k", "gguf-q6_k", "gguf-q8_0")
    suffix = ".gguf"
    file_mark = rb"GGUF.*general\.quantized_by.{12}fxquant"
    side_files = "none"
    library = "gguf"

    def loading_code(self, frozen: Program) -> str:
        code = pretrained.loading_code("AutoModelForCausalLM", '".", gguf_file="model.gguf"')
        return f"# With this file as model.gguf. For llama.cpp, run: llama-cli -m model.gguf\n{code}"

    def fit(self, table: LayerTable, config: Config) -> None:
        super().fit(table, config)
        if objection := ggml.source_objection(table.metadata.hf_config, table.is_causal_lm, table.carried):
            self.refuse("this model", *objection)
        if any(cache.quantizer for cache in table.caches):
            way_out = "Leave kv_cache unset, and start llama.cpp with --cache-type-k and --cache-type-v."
            self.refuse("a quantized KV cache", _ONLY_WEIGHTS, way_out)
        for entry in table.quantized:
            self._fit_layer(entry)
        self.refuse_if_all_float(table, f"its types need rows that are a multiple of {ggml.BLOCK} long")

    def _fit_layer(self, entry: LayerEntry) -> None:
        plan = entry.plan
        if entry.weight is None or plan.weight is None or plan.output or any(plan.inputs):
            self.refuse(f"the activations of {entry.name}", _ONLY_WEIGHTS, _USE_A_PRESET)
        if len(entry.weight.shape) != 2:  # not a layer of any architecture that is exported
            return
        width, grid = entry.weight.shape[1], plan.weight.grid
        native = ggml.native_type(grid)
        name = native or ggml.integer_type(grid)
        if name is None:
            reason = f"no type has room for {grid.describe()}; the types are {', '.join(ggml.TYPES)}"
            self.refuse(f"the weight of {entry.name}", reason, _USE_A_PRESET)

        def retype(new: str, detail: str) -> None:
            entry.adjust(
                dataclasses.replace(plan, weight=Quantizer(ggml.TYPES[new])), f"{new} in place of {detail}"
            )

        if width % ggml.BLOCK:
            entry.keep_float(f"rows of {width} are no multiple of {ggml.BLOCK}")
        elif name in ggml.K_FALLBACKS and width % ggml.SUPER_BLOCK:
            retype(ggml.K_FALLBACKS[name], f"{name}: rows of {width} are no multiple of {ggml.SUPER_BLOCK}")
        elif native is None:
            retype(name, f"{grid.describe()}, which GGUF does not have")

    def holds_float32_scales(self, dtype: torch.dtype) -> bool:
        return False

    def estimate_bytes(self, frozen: Program) -> int:
        import gguf

        total = _TOKEN_BYTES * (frozen.metadata.hf_config or {}).get("vocab_size", 0)
        for weight, dtype in sizes.quantized_weights(frozen):
            name = ggml.type_for(weight.grid, weight.shape[1]) if len(weight.shape) == 2 else None
            block, size = (
                gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]] if name else (1, dtype.itemsize)
            )
            total += math.prod(weight.shape) // block * size
        floats = (frozen.weights[name] for name in sizes.float_parameters(frozen))
        return int(total) + sum(4 * x.numel() if x.dim() == 1 else x.nbytes for x in floats)

    def write(self, job: ExportJob) -> dict[str, Weight]:
        from fxquant.backends.gguf import writing

        return writing.write(job)

    def verify(self, job: ExportJob, written: dict[str, Weight]) -> Check:
        from fxquant.backends.gguf import verify

        return verify.check(job, written)
