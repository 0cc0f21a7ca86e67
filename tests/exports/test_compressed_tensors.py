"""compressed-tensors checkpoints, loaded by transformers."""

import json
import sys

import export_kit as kit
import pytest
import torch
import zoo
from safetensors.torch import load_file

import fxquant as fq

FORMAT = "compressed-tensors"
EXACT = 1e-5
# Each side may round an activation the other way. bfloat16, in which block formats decode, flips more.
FLIPS, BFLOAT16 = 0.02, 0.03

pytestmark = pytest.mark.filterwarnings("ignore::fxquant.FxQuantWarning")


def weights_only(preset):
    return fq.Config(
        fq.QuantizationConfig(weight=fq.preset(preset).global_quant_config.weight), exclude=["lm_head"]
    )


def mixed(general):
    rules = {
        "*.0.mlp.*": fq.preset("fp8-dynamic").global_quant_config,
        "*o_proj": fq.preset("w8a16").global_quant_config,
    }
    return fq.Config(
        fq.preset(general, group_size=32).global_quant_config, layer_quant_config=rules, exclude=["lm_head"]
    )


def exports(folder, cases):
    result = {}
    for label, (quantized, tolerance) in cases.items():
        fq.export(quantized, folder / label, format=FORMAT)
        result[label] = folder / label, zoo.logits(quantized, kit.BATCH), tolerance
    return result


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def test_this_transformers_gives_our_logits(tmp_path, subtests):
    cases = {
        "w4a16": (kit.quantize("llama", "w4a16"), EXACT),
        "w3a16": (kit.quantize("llama", "w3a16"), EXACT),
        "short last group": (kit.quantize("llama", "w4a16", group_size=64), EXACT),
        "untied": (kit.quantize("two-layers", "w4a16"), EXACT),
        "quantized head": (kit.quantize("two-layers", "w8a16"), EXACT),
        "int8 per tensor": (kit.quantize("llama", "w_int8_per_tensor_sym"), EXACT),
        "w8a8": (kit.quantize("llama", "w8a8", target=FORMAT), FLIPS),
        "w8a8-dynamic": (kit.quantize("llama", "w8a8-dynamic"), 2 * FLIPS),
        "fp8": (kit.quantize("llama", "fp8", target=FORMAT), FLIPS),
        "fp8-dynamic": (kit.quantize("llama", "fp8-dynamic"), FLIPS),
        "mixed": (kit.quantize("two-layers", mixed("w_int4_per_group_sym")), FLIPS),
        **{
            name: (kit.quantize("llama", weights_only(name)), BFLOAT16)
            for name in ("mxfp4", "mxfp6", "mxfp8", "nvfp4")
        },
        "bfloat16": (kit.quantize(kit.model("llama", torch.bfloat16), "w4a16", target=FORMAT), BFLOAT16),
        "rewritten": (kit.quantize("llama", "w8a16", algorithms=["rotation", "awq"]), EXACT),
        "rewritten LayerNorms": (
            kit.quantize("neox", "w8a16", algorithms=["rotation"], target=FORMAT),
            EXACT,
        ),
        "eager": (kit.quantize_eagerly("llama3", "w4a16"), EXACT),
        "eager experts": (kit.quantize_eagerly("mixtral", "w8a16"), EXACT),
        "offset gains": (kit.quantize("gemma", "w4a16", algorithms=["awq"]), EXACT),
        "renamed head": (kit.quantize("neox", "w8a16", exclude="*dense_4h_to_h"), EXACT),
        "experts": (kit.quantize("mixtral", "w4a16", target=FORMAT), EXACT),
        "experts with zero points": (kit.quantize("mixtral", "w4a16"), EXACT),
    }
    kit.check_reloads(subtests, FORMAT, sys.executable, exports(tmp_path, cases))


def test_an_older_transformers_also_simulates_caches_and_activations(tmp_path, subtests):
    if kit.consumer_python() == sys.executable:
        kit.absent("an older transformers")
    cases = {
        "fp8 cache": (kit.quantize("llama", "w8a16", kv_cache="fp8"), FLIPS / 4),
        "int8 cache": (kit.quantize("llama", "w8a16", kv_cache="int8"), FLIPS / 4),
        "w4a16": (kit.quantize("llama", "w4a16"), EXACT),
        "w4a8": (kit.quantize("llama", "w4a8"), 2 * FLIPS),
        "mixed with zero points": (kit.quantize("two-layers", mixed("w4a16")), FLIPS),
        # Rounding the activations at all moves these logits by about 0.5.
        "mxfp4": (kit.quantize(kit.model("llama", torch.bfloat16), "mxfp4", target=FORMAT), 0.25),
        "nvfp4": (kit.quantize(kit.model("llama", torch.bfloat16), "nvfp4", target=FORMAT), 0.25),
    }
    kit.check_reloads(subtests, FORMAT, kit.consumer_python(), exports(tmp_path, cases))


def test_the_consumers_unpacker_gives_all_codes_and_zero_points_exactly(tmp_path):
    try:
        from compressed_tensors.compressors import PackedQuantizationCompressor
        from compressed_tensors.quantization import QuantizationScheme
    except ImportError:
        kit.absent(FORMAT)
    network, weight = kit.every_code()
    fq.export(kit.quantize(network, "w4a16", group_size=32), tmp_path, format=FORMAT)
    scheme = QuantizationScheme(**config_in(tmp_path)["quantization_config"]["config_groups"]["group_0"])
    prefix = "model.layers.0.mlp.down_proj."
    stored = {
        k.removeprefix(prefix): v for k, v in load_file(tmp_path / "model.safetensors").items() if prefix in k
    }
    unpacked = PackedQuantizationCompressor.decompress(stored, scheme)
    assert torch.equal(unpacked["weight"], weight)
    assert set(unpacked["weight_zero_point"].flatten().tolist()) == {0 - 8, 8 - 8, 15 - 8}


def test_a_bare_router_excluded_by_wildcard_is_listed_by_its_names(tmp_path):
    rule = fq.preset("w_int4_per_group_32_sym").global_quant_config
    quantized = kit.quantize("mixtral", fq.Config(rule, exclude=["*.gate", "lm_*"]))
    for format, key in ((FORMAT, "ignore"), ("quark", "exclude")):
        fq.export(quantized, tmp_path / format, format=format)
        assert set(config_in(tmp_path / format)["quantization_config"][key]) == {
            "lm_head",
            "model.layers.0.mlp.gate",
            "model.layers.0.block_sparse_moe.gate",
        }
    tensors = load_file(tmp_path / FORMAT / "model.safetensors")
    assert tensors["model.layers.0.block_sparse_moe.gate.weight"].dtype is torch.float32
    assert tensors["model.layers.0.block_sparse_moe.experts.3.w2.weight_packed"].shape == (64, 96 // 8)


def test_vllms_rules_hold(tmp_path):
    """Read from vLLM 0.35's parser, which needs a GPU stack to run."""
    fq.export(kit.quantize("llama", "w8a16", kv_cache="fp8"), tmp_path, format=FORMAT)
    config = config_in(tmp_path)["quantization_config"]
    assert config["format"] == "pack-quantized"  # int-quantized without inputs trips an assertion
    cache = config["kv_cache_scheme"]
    assert (cache["type"], cache["num_bits"], cache["symmetric"], cache["strategy"]) == (
        "float",
        8,
        True,
        "tensor",
    )
    assert load_file(tmp_path / "model.safetensors")["model.layers.0.self_attn.k_scale"].shape == (1,)
