import dataclasses

import kit
import pytest
import torch
import zoo
from transformers import DynamicCache

import fxquant as fq

FP8 = fq.FP8E4M3PerTensorSpec(observer_method="min_max", is_dynamic=False).to_quantization_spec()


def only_cache(kind):
    return fq.Config(kv_cache_quant_config=fq.preset("w8a16", kv_cache=kind).kv_cache_quant_config)


class NaiveCache(DynamicCache):
    """Rounds each new key and value to int8, one scale a token."""

    def update(self, keys, values, *args, **kwargs):
        scales = [x.abs().amax(dim=-1, keepdim=True) / 127 for x in (keys, values)]
        return super().update(
            *((x / s).round() * s for x, s in zip((keys, values), scales, strict=True)), *args, **kwargs
        )


@pytest.mark.parametrize("name", zoo.DECODERS)
def test_attention_reads_the_rounded_keys_and_values_of_new_tokens_too(name):
    ids = zoo.tokens()
    expected = zoo.logits(zoo.model(name), {"input_ids": ids, "cache": NaiveCache()})
    ours = zoo.logits(kit.quantize(name, only_cache("int8_dynamic")), ids)
    assert zoo.distance(ours, expected) < 0.1 * zoo.distance(ours, zoo.logits(zoo.model(name), ids))


@pytest.mark.parametrize("kind", ["fp8", "int8", "fp8_dynamic", "int8_dynamic", "mxfp8"])
@pytest.mark.parametrize("is_eager", [False, True])
def test_the_cache_holds_bytes_during_generate(kind, is_eager):
    config, ids = only_cache(kind), zoo.tokens(2, 6)
    quantized = (
        fq.quantize(zoo.build("qwen3"), kit.eager(config), zoo.data("qwen3"))
        if is_eager
        else kit.quantize("qwen3", config)
    )
    settings = {
        "max_new_tokens": 5,
        "min_new_tokens": 5,
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    output = quantized.generate(ids, **settings)
    assert {
        (t.element_size(), t.shape[2]) for layer in output.cache.layers for t in (layer.keys, layer.values)
    } == {(1, 10)}
    assert (
        zoo.distance(torch.stack(output.logits, dim=1), zoo.logits(quantized, output.sequences)[:, 5:-1])
        < 5e-3
    )
    assert 0 < zoo.error(quantized, zoo.model("qwen3"), ids) < 0.06
    assert quantized.generate(ids, num_beams=2, max_new_tokens=3, min_new_tokens=3).shape == (2, 9)


@pytest.mark.parametrize("field", ["layer_quant_config", "kv_cache_quant_config"])
@pytest.mark.parametrize("is_eager", [False, True])
def test_quarks_rules_observe_keys_where_they_are_cached(field, is_eager):
    rule, data = fq.QuantizationConfig(output_tensors=FP8), zoo.data("qwen3", 1)
    config = fq.Config(**{field: {"*k_proj": rule, "*v_proj": rule}})
    quantized = (
        fq.quantize(zoo.build("qwen3"), kit.eager(config), data)
        if is_eager
        else kit.quantize("qwen3", config, data)
    )
    layers = zoo.model("qwen3")(**data[0]).cache.layers
    expected = torch.stack(
        [tensor.abs().max() / 448 for layer in layers for tensor in (layer.keys, layer.values)]
    )
    assert torch.allclose(kit.activation_scales(quantized), expected)


def test_caches_that_cannot_be_quantized_are_refused():
    with pytest.raises(fq.ConfigError, match="has none"):
        kit.prepare("bert", fq.preset("w8a16", kv_cache="fp8"))
    with pytest.raises(fq.ConfigError, match="feeds the KV cache. These do: k_proj, v_proj"):
        kit.prepare(
            "llama", fq.Config(kv_cache_quant_config={"*o_proj": fq.QuantizationConfig(output_tensors=FP8)})
        )
    with pytest.raises(fq.ConfigError, match="at most 8 bits"):
        kit.prepare("llama", fq.preset("w8a16", kv_cache=dataclasses.replace(FP8, dtype=fq.Dtype.int16)))
    quantized, ids = kit.quantize("llama", only_cache("fp8")), zoo.tokens()
    with pytest.raises(fq.InputError, match="another model"):
        kit.graph_of(quantized)(ids, cache=zoo.model("llama")(ids).cache)
