"""Mixtures of experts and hybrids run as one native call, and give what the converted model gives."""

import functools

import hybrids
import pytest
import torch
import zoo

import fxquant as fq
from fxquant.backends.cpu import generate
from fxquant.compat.transformers_api import cache_in, cache_name
from fxquant.hosts.traced import run_of
from fxquant.kernels import build
from fxquant.kernels.plan import Schedule
from fxquant.models import lookahead

OPTIONS = {"qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}}
MODELS = ["qwen3_moe", "qwen3_next", "granitemoehybrid", "jamba", "lfm2", "kimi_linear", "mamba2"]
PREPARED = MODELS[:5]  # the others have no KV cache that the kernels keep


@pytest.fixture(autouse=True)
def short_runs(monkeypatch):
    if build.library() is None:
        pytest.skip("the kernels cannot be built here")
    monkeypatch.setattr(lookahead, "STEPS_AHEAD", 4)
    monkeypatch.setattr(generate, "CHUNK_TOKENS", 5)


@functools.cache
def pair(name, dtype=torch.float32):
    model = hybrids.build(name, **OPTIONS.get(name, {})).to(dtype)
    # Half of them keep their convolutions in float, as GGUF does.
    exclude = ["*conv1d"] if name in ("qwen3_next", "mamba2") else []
    quantized = fq.quantize(model, fq.preset("w8a16", algorithms=[], exclude=exclude))
    return fq.lower(quantized, round_activations=False), quantized


def generated(model, ids=None, **options):
    ids = zoo.tokens(3, 12) if ids is None else ids
    mask = torch.ones_like(ids)
    mask[1, :4] = 0
    settings = {"max_new_tokens": 10, "pad_token_id": 0, "eos_token_id": None, "output_logits": True}
    return model.generate(ids, attention_mask=mask, return_dict_in_generate=True, **settings | options)


def assert_same(ours, theirs):
    assert torch.equal(ours.sequences, theirs.sequences)
    torch.testing.assert_close(ours.logits, theirs.logits, atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", MODELS)
def test_it_generates_what_the_converted_model_does(name):
    lowered, quantized = pair(name)
    assert_same(generated(lowered), generated(quantized))
    ids = zoo.tokens(2, 70)
    torch.testing.assert_close(lowered(ids).logits, quantized(ids).logits, atol=2e-4, rtol=0)
    torch.testing.assert_close(lowered.state_dict(), quantized.state_dict(), atol=0, rtol=0)
    assert name not in PREPARED or run_of(lowered)._decoder.only_call is not None


@pytest.mark.parametrize("is_in_place", [True, False])
def test_the_state_after_an_early_stop_goes_on_and_is_not_overwritten(is_in_place, monkeypatch):
    if not is_in_place:
        monkeypatch.setattr(Schedule, "may_overwrite", lambda *_: False)
    results = []
    for model in pair("qwen3_next"):
        first = generated(model, stopping_criteria=[lambda ids, _: torch.tensor([ids.shape[1] == 19] * 3)])
        generated(model)
        results.append(generated(model, first.sequences, **{cache_name(): cache_in(first)}))
        assert first.sequences.shape[1] == 19
    assert_same(*results)


def test_a_bfloat16_model_is_one_call_too():
    lowered, quantized = pair("qwen3_next", torch.bfloat16)
    ours = generated(lowered)
    assert run_of(lowered)._decoder.only_call is not None
    # Prepared steps, on a state that they update, against the whole text at once.
    mask = torch.ones_like(ours.sequences)
    mask[1, :4] = 0
    whole = quantized(ours.sequences, mask, (mask.cumsum(1) - 1).clamp(min=0)).logits[:, 11:-1].float()
    errors = (torch.stack(ours.logits, 1) - whole).norm(dim=-1) / whole.norm(dim=-1)
    assert errors.median() < 0.05
