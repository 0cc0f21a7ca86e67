"""Writes docs/rewrites.md: what fxquant finds in tiny random models of many transformers architectures.

python benchmarks/rewrites.py
"""

from __future__ import annotations

import sys
import warnings
from pathlib import Path

import torch
import transformers

import fxquant as fq
from fxquant.analysis.residual import find_streams
from fxquant.analysis.scale_groups import find_scale_groups
from fxquant.ir.layers import layer_nodes, weight_of
from fxquant.models import as_module

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
import zoo

from fxquant.ir.layers import PLAN, layer_of

SMALL = {**zoo.DECODER, "head_dim": 16}
EQUAL_HEADS = {**zoo.DECODER, "num_key_value_heads": 4}
EXPERTS = {**SMALL, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
GPT = {"vocab_size": zoo.VOCAB, "n_embd": 64, "n_layer": 2, "n_head": 4, "bos_token_id": 1, "eos_token_id": 2}
TEXT = {**zoo.ENCODER, "vocab_size": zoo.VOCAB}
IMAGES = {**zoo.ENCODER, "image_size": 32, "patch_size": 8}
SEQ2SEQ = {"vocab_size": zoo.VOCAB, "d_model": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SEQ2SEQ |= {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 96))
}

ARCHITECTURES: dict[str, dict[str, object]] = {
    "LlamaForCausalLM": SMALL,
    "MistralForCausalLM": {**SMALL, "sliding_window": 6},
    "Qwen2ForCausalLM": zoo.DECODER,
    "Qwen3ForCausalLM": SMALL,
    "GemmaForCausalLM": SMALL,
    "Gemma2ForCausalLM": SMALL,
    "Gemma3ForCausalLM": SMALL,
    "PhiForCausalLM": zoo.DECODER,
    "Phi3ForCausalLM": zoo.DECODER,
    "OlmoForCausalLM": zoo.DECODER,
    "Olmo2ForCausalLM": zoo.DECODER,
    "GraniteForCausalLM": zoo.DECODER,
    "CohereForCausalLM": zoo.DECODER,
    "StableLmForCausalLM": zoo.DECODER,
    "Starcoder2ForCausalLM": zoo.DECODER,
    "GPTNeoXForCausalLM": EQUAL_HEADS,
    "OPTForCausalLM": {**zoo.DECODER, "ffn_dim": 96, "word_embed_proj_dim": 64},
    "GPT2LMHeadModel": GPT,
    "GPTJForCausalLM": {**GPT, "rotary_dim": 8},
    "BloomForCausalLM": {"vocab_size": zoo.VOCAB, "hidden_size": 64, "n_layer": 2, "n_head": 4},
    "FalconForCausalLM": {
        "vocab_size": zoo.VOCAB,
        "hidden_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
    },
    "MixtralForCausalLM": {**SMALL, "num_local_experts": 4},
    "Qwen3MoeForCausalLM": EXPERTS,
    "BertForSequenceClassification": TEXT,
    "RobertaForSequenceClassification": TEXT,
    "DistilBertForSequenceClassification": {
        "vocab_size": zoo.VOCAB,
        "dim": 64,
        "hidden_dim": 96,
        "n_layers": 2,
        "n_heads": 4,
    },
    "AlbertForSequenceClassification": {**TEXT, "embedding_size": 32},
    "T5ForConditionalGeneration": {
        "vocab_size": zoo.VOCAB,
        "d_model": 64,
        "d_kv": 16,
        "d_ff": 96,
        "num_layers": 2,
        "num_heads": 4,
    },
    "BartForConditionalGeneration": SEQ2SEQ,
    "WhisperForConditionalGeneration": {
        **SEQ2SEQ,
        "num_mel_bins": 16,
        "max_source_positions": 12,
        "decoder_start_token_id": 1,
    },
    "ViTForImageClassification": IMAGES,
    "ConvNextForImageClassification": {"hidden_sizes": [32, 64], "depths": [1, 1], "num_stages": 2},
    "ResNetForImageClassification": {"embedding_size": 16, "hidden_sizes": [32, 64], "depths": [2, 1]},
    "MobileNetV2ForImageClassification": {"depth_multiplier": 0.25, "initializer_range": 0.2},
}

HEADER = """# Rewrites

This page shows what smoothing and rotation find, from the graph alone, in tiny random models of some
architectures from transformers {version}. `python benchmarks/rewrites.py` writes it.

Shares are of the float weights: all of them for *Quantized* (`w8a8`), and those of the layers with quantized
inputs for the rest. *Smoothed* counts scales that fold into other weights, and in brackets adds those applied at
run time; *Rotated* does the same for the layers' inputs. *Error* is the relative L2 distance of the float outputs
after rotation and SmoothQuant, on inputs of another size. Norm weights, biases and BatchNorm statistics are randomized.
`fq.inspect` gives the reason for each rewrite that was declined.

| Model | Captures | Quantized | Smoothed | Rotated | Error |
|---|---|---|---|---|---|
"""


def batch(model: transformers.PreTrainedModel, size: int, length: int) -> dict[str, torch.Tensor]:
    inputs = {
        "input_ids": zoo.tokens(size, length),
        "pixel_values": zoo.images(size)[0],
        "input_features": torch.randn(size, 16, 24),
    }
    decoder = {"decoder_input_ids": zoo.tokens(size, length - 3)} if model.config.is_encoder_decoder else {}
    return {model.main_input_name: inputs[model.main_input_name], **decoder}


def shares(program: fq.Program) -> tuple[str, str]:
    sizes = {n: program.weight(weight_of(n)).numel() for n in layer_nodes(program) if PLAN.of(n).input}
    analysis = find_scale_groups(program)
    folded = {sink.layer for group in analysis.groups for sink in group.sinks}
    online = {sink.layer for group, _ in analysis.unfoldable for sink in group.sinks}
    rotated = {sink.layer for group in analysis.groups if group.heads is not None for sink in group.sinks}
    rotated |= {layer for stream in find_streams(program) if not stream.obstacle for layer in stream.readers}
    linear = {node for node in sizes if layer_of(node).kind in ("linear", "experts")}

    def cell(*sets: set[torch.fx.Node]) -> str:
        first, second = (sum(sizes.get(node, 0) for node in nodes) / sum(sizes.values()) for nodes in sets)
        return f"{first:.0%} ({second:.0%})"

    return cell(folded, folded | online), cell(rotated, rotated | linear)


def row(name: str) -> str:
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    model = zoo.randomize(kind(kind.config_class(**ARCHITECTURES[name]))).eval()
    config = fq.preset("w8a8", algorithms=[fq.RotationConfig(r2=True, r3=True, r4=True), "smoothquant"])
    programs: dict[str, fq.Program] = {}
    try:
        quantized = fq.quantize(
            model, config, [batch(model, 2, 12)], after_pass=lambda step, p: programs.update({step: p.copy()})
        )
    except fq.CaptureError as error:
        return f"| {name} | no: {str(error).rpartition('): ')[2].partition('. ')[0]} | | | | |"
    if undone := [event.step for event in fq.inspect(quantized).events if event.detail.startswith("undone")]:
        raise SystemExit(f"{name}: {undone} changed the float outputs")
    error = zoo.error(as_module(programs["smoothquant"]), model, batch(model, 3, 9))
    smoothed, rotated = shares(programs["annotate"])
    return f"| {name} | yes | {fq.inspect(quantized).quantized_fraction:.0%} | {smoothed} | {rotated} | {error:.0e} |"


def main() -> None:
    warnings.simplefilter("ignore", fq.FxQuantWarning)
    rows = []
    for name in sys.argv[1:] or ARCHITECTURES:
        rows.append(row(name))
        print(rows[-1], flush=True)
    if not sys.argv[1:]:
        page = Path(__file__).parent.parent / "docs" / "rewrites.md"
        page.write_text(
            HEADER.format(version=transformers.__version__) + "\n".join(rows) + "\n", encoding="utf-8"
        )


if __name__ == "__main__":
    main()
