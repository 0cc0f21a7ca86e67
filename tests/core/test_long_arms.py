"""A model that takes another path once its text is long gets that path's graph only where it is right throughout."""

import pytest
import torch
import transformers as hf
import zoo
from torch.nn import functional
from transformers.integrations.sdpa_attention import repeat_kv

import fxquant as fq
from fxquant.frontends import capture
from fxquant.models import as_module

BOUND = 700  # more than guards are tried at


def decoder(kept, group=1):
    """Past the bound, each query reads only its `kept` best keys."""

    def attend(module, query, key, value, mask, scaling, **_):
        key, value = (repeat_kv(x, module.num_key_value_groups) for x in (key, value))
        scores = query @ key.mT * scaling + mask
        if key.shape[2] // group > BOUND // group:
            best = torch.topk(scores, kept, dim=-1)
            scores = torch.full_like(scores, -1e9).scatter(-1, best.indices, best.values)
        return (functional.softmax(scores, -1) @ value).transpose(1, 2), None

    name = f"best_{kept}_{group}"
    hf.AttentionInterface.register(name, attend)
    hf.AttentionMaskInterface.register(name, hf.masking_utils.eager_mask)
    sizes = zoo.DECODER | {"num_hidden_layers": 1, "max_position_embeddings": 1024, "initializer_range": 0.15}
    return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, attn_implementation=name)).eval().requires_grad_(False)


def test_the_long_arm_serves_every_length():
    model = decoder(BOUND)
    graph = as_module(capture(model))
    for length in (1, 100, BOUND + 200):
        ids = zoo.tokens(1, length)
        assert zoo.distance(graph(ids).logits, model(ids).logits) < 1e-5


@pytest.mark.parametrize("group", [1, 4])
def test_a_long_arm_that_is_wrong_below_the_bound_is_not_kept(group):
    model = decoder(200, group)
    graph, ids = as_module(capture(model)), zoo.tokens(1, 300)
    assert zoo.distance(graph(ids).logits, model(ids).logits) < 1e-5
    with pytest.raises(fq.InputError, match="test_long_arms.py"):
        graph(zoo.tokens(1, BOUND + group))


def test_a_table_of_positions_that_grows_is_kept():
    config = hf.XGLMConfig(vocab_size=zoo.VOCAB, d_model=32, ffn_dim=32, num_layers=1, attention_heads=2)
    model, call = (
        hf.XGLMForCausalLM(config).eval(),
        {"input_ids": zoo.tokens(1, 6), "position_ids": torch.arange(10, 16)[None]},
    )
    assert zoo.distance(as_module(capture(model))(**call).logits, model(**call).logits) < 1e-5
