"""Attention that chooses its tokens by an index, which is cached beside the keys and values."""

import functools
import itertools

import kit
import pytest
import torch
import transformers as hf
import zoo

import fxquant as fq
from fxquant.compat.transformers_api import cache_in, cache_name

pytestmark = pytest.mark.skipif(
    not hasattr(hf.cache_utils, "DynamicCompressedLayer"), reason="transformers caches no index"
)
CHOSEN = 8
DETAILS = {"output_logits": True, "return_dict_in_generate": True}


SIZES = zoo.DECODER | {"num_hidden_layers": 1, "initializer_range": 0.15, "eos_token_id": None}


def by_token(budget):
    return hf.DeepseekV32Config(
        **SIZES | {"num_key_value_heads": SIZES["num_attention_heads"]},
        **dict.fromkeys(["q_lora_rank", "kv_lora_rank", "v_head_dim", "index_head_dim", "index_n_heads"], 16),
        qk_rope_head_dim=8,
        qk_nope_head_dim=8,
        index_topk=budget,
    )


def by_group(budget):
    return hf.Qwen4TextConfig(
        **SIZES,
        **dict.fromkeys(["head_dim", "indexer_head_dim", "indexer_n_heads", "hc_lowrank"], 16),
        layer_types=["indexed_attention"],
        indexer_kv_heads=1,
        indexer_budget=budget,
        indexer_compress_ratio=4,
    )


@functools.cache
def model(kind, budget=CHOSEN):
    torch.manual_seed(0)
    return zoo.randomize(hf.AutoModelForCausalLM.from_config(kind(budget))).eval().requires_grad_(False)


@functools.cache
def converted(kind):
    return kit.quantize(model(kind), kit.plain("w8a16"), zoo.data("llama", 1))


@functools.cache
def rounded(kind):
    return kit.with_rounded_weights(model(kind), converted(kind))


@pytest.fixture(
    scope="module",
    params=itertools.product([by_token, by_group], [False, True]),
    ids=lambda p: f"{p[0].__name__}-{p[1]}",
)
def case(request, tmp_path_factory):
    """One of our graphs, and the float model that it must equal."""
    kind, is_lowered = request.param
    if not is_lowered:
        return kit.graph_of(converted(kind)), rounded(kind)
    fq.save(converted(kind), folder := tmp_path_factory.mktemp("sparse") / "saved")
    return kit.graph_of(fq.lower(fq.load(folder), round_activations=False)), rounded(kind)


def test_steps_of_any_length(case):
    caches = [None, None]
    for ids in zoo.tokens(2, 30).split([3, 1, 1, 1, 1, 20, 1, 2], dim=1):
        outputs = [m(ids, **{cache_name(): cache}) for m, cache in zip(case, caches, strict=True)]
        caches = list(map(cache_in, outputs))
        assert zoo.distance(*(output.logits for output in outputs)) < 1e-3
    assert zoo.distance(*(cache.layers[0].compressed_states["indexer"] for cache in caches)) < 1e-4


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}], ids=str)
def test_generate_with_padding(case, options):
    ids, mask = zoo.tokens(2, 9), torch.ones(2, 9, dtype=torch.long)
    ids[1, :5] = mask[1, :5] = 0
    ours, theirs = (
        m.generate(ids, attention_mask=mask, max_new_tokens=8, **options, **DETAILS) for m in case
    )
    assert torch.equal(ours.sequences, theirs.sequences)
    assert zoo.distance(torch.stack(ours.logits), torch.stack(theirs.logits)) < 1e-3


def test_drafts_are_taken_back_out_of_an_index_by_token():
    ids, options = zoo.tokens(1, 5).repeat(1, 2), {"max_new_tokens": 10, "prompt_lookup_num_tokens": 3}
    drafted = kit.graph_of(converted(by_token)).generate(ids, **options)
    assert torch.equal(drafted, rounded(by_token).generate(ids, max_new_tokens=10))
    with pytest.raises(fq.InputError, match="Assisted"):
        kit.graph_of(converted(by_group)).generate(ids, **options)


def test_a_budget_too_large_to_try_does_not_limit_the_length_and_rewrites_keep_the_index():
    float_model, ids = model(by_group, 1024), zoo.tokens(1, 1100)
    config = fq.preset("w8a8-dynamic", algorithms=[fq.RotationConfig(r2=True), fq.SmoothQuantConfig()])
    graph = kit.graph_of(fq.quantize(float_model, config, zoo.data("llama", 1)))
    assert not graph.program.signature.guards
    cache = cache_in(graph(ids[:, :-3], logits_to_keep=1))
    assert (
        zoo.distance(graph(ids[:, -3:], **{cache_name(): cache}).logits, float_model(ids).logits[:, -3:])
        < 0.1
    )
