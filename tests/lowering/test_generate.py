"""The lowered decoding loop against transformers' own, run on the frozen graph."""

import copy
import dataclasses
import functools

import hybrids
import kit
import pytest
import torch
import transformers
import zoo

import fxquant as fq
from fxquant.backends.cpu import generate
from fxquant.compat.transformers_api import cache_in, cache_name
from fxquant.ir.guards import Guard
from fxquant.kernels import build
from fxquant.models import lookahead


@pytest.fixture(autouse=True)
def short_lookahead(monkeypatch):
    if build.library() is None:
        pytest.skip("the kernels cannot be built here")
    monkeypatch.setattr(lookahead, "STEPS_AHEAD", 4)


@functools.cache
def pair(name="llama", kv_cache=None):
    quantized = fq.quantize(
        zoo.model(name), fq.preset("w8a16", algorithms=[], kv_cache=kv_cache), zoo.data(name, 2)
    )
    return fq.lower(quantized, round_activations=False), quantized


def padded_prompt():
    ids, mask = zoo.tokens(3, 7), torch.ones(3, 7, dtype=torch.long)
    ids[1, :4] = mask[1, :4] = 0
    return {"input_ids": ids, "attention_mask": mask, "pad_token_id": 0}


def assert_same_generation(models, tolerance=1e-4, **options):
    options = {**padded_prompt(), "max_new_tokens": 11, **options}
    results = []
    for model in models:
        torch.manual_seed(0)
        results.append(
            model.generate(**options, return_dict_in_generate=True, output_logits=True, output_scores=True)
        )
    ours, theirs = results
    assert torch.equal(ours.sequences, theirs.sequences)
    torch.testing.assert_close(
        (ours.logits, ours.scores), (theirs.logits, theirs.scores), atol=tolerance, rtol=0
    )
    return ours, theirs


@pytest.mark.parametrize("name", zoo.DECODERS)
def test_a_long_prompt_is_read_in_chunks(name, monkeypatch):
    lengths, step = [], generate._NativeDecoding._step

    def noting(self, ids, context):
        lengths.append(ids.shape[1])
        return step(self, ids, context)

    monkeypatch.setattr(generate._NativeDecoding, "_step", noting)
    monkeypatch.setattr(generate, "CHUNK_TOKENS", 3)
    ours, theirs = assert_same_generation(pair(name))
    torch.testing.assert_close(cache_in(ours).layers[1].keys[0], cache_in(theirs).layers[1].keys[0])
    assert lengths[:3] == [3, 3, 1]


@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_a_prompt_whose_length_changes_its_rope_is_not_cut(kind, monkeypatch):
    rope = {"rope_type": kind, "rope_theta": 100.0, "factor": 4.0}
    if kind == "longrope":
        rope |= {"short_factor": [1.0] * 8, "long_factor": [5.0] * 8, "original_max_position_embeddings": 16}
    model = hybrids.build(
        "llama", rope_parameters=rope, max_position_embeddings=16 if kind == "dynamic" else 64
    )
    quantized = fq.quantize(model, fq.preset("w8a16", algorithms=[]), [zoo.tokens(2, 24)])
    monkeypatch.setattr(generate, "CHUNK_TOKENS", 8)
    prompt = {"input_ids": zoo.tokens(1, 24), "attention_mask": None, "max_new_tokens": 2}
    assert_same_generation((fq.lower(quantized, round_activations=False), quantized), **prompt)


@pytest.mark.parametrize("name", zoo.DECODERS)
def test_every_decoder_takes_the_fast_loop(name, monkeypatch):
    monkeypatch.setattr(
        type(pair(name)[0]), "forward", functools.wraps(pair(name)[0].forward)(lambda *_, **__: 1 / 0)
    )
    ours, theirs = assert_same_generation(pair(name))
    torch.testing.assert_close(cache_in(ours).layers[1].keys[0], cache_in(theirs).layers[1].keys[0])


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "top_k": 20, "top_p": 0.9, "temperature": 0.7, "num_return_sequences": 2},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
        {"eos_token_id": list(range(3, 40)), "min_new_tokens": 2, "do_sample": True},
        {"max_new_tokens": 1},
        {"num_beams": 3},
        {"use_cache": False},
        {"prefill_chunk_size": 3},
        {"guidance_scale": 2.0},
        {"prefix_allowed_tokens_fn": lambda row, ids: [5 + row, 6 + int(ids.view(-1)[-1]) % 9]},
        {"forced_eos_token_id": 5, "bad_words_ids": [[7], [8, 9]], "renormalize_logits": True},
        {"position_ids": torch.tensor([[0, 1, 2, 0, 1, 2, 3]]).expand(3, -1)},
        {"stopping_criteria": [transformers.MaxLengthCriteria(15), transformers.MaxLengthCriteria(10)]},
    ],
    ids=lambda options: next(iter(options)),
)
def test_generation_options(options):
    assert_same_generation(pair(), **options)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_plain_greedy_decoding_past_the_caches_first_room(name, monkeypatch):
    monkeypatch.setattr(generate, "_FIRST_ROOM", 2)
    options = {**padded_prompt(), "max_new_tokens": 11, "eos_token_id": None}
    assert torch.equal(*(model.generate(**options) for model in pair(name)))


def test_guards_hold_for_every_step():
    lowered = copy.deepcopy(pair()[0])
    guards = (Guard(("!=", "total", 9), ""),)
    lowered.program.signature = dataclasses.replace(lowered.program.signature, guards=guards)
    prompt = zoo.tokens(1, 5)
    assert lowered.generate(prompt, min_new_tokens=4, max_new_tokens=4).shape == (1, 9)
    with pytest.raises(fq.InputError, match="total of 9"):
        kit.graph_of(lowered).generate(prompt, min_new_tokens=5, max_new_tokens=5)


def test_streamer_and_stopping_criteria():
    class Collector:
        def __init__(self):
            self.items = []

        def put(self, tokens):
            self.items.append(tokens.tolist())

        def end(self):
            self.items.append("end")

    class OneRowAStep(transformers.StoppingCriteria):
        def __call__(self, ids, scores, **_):
            return torch.arange(len(ids)) + 9 <= ids.shape[1]

    streams = [Collector(), Collector()]
    for model, streamer in zip(pair(), streams, strict=True):
        model.generate(
            **padded_prompt(), max_new_tokens=20, streamer=streamer, stopping_criteria=[OneRowAStep()]
        )
    assert streams[0].items == streams[1].items and len(streams[0].items) == 6


def test_continuing_from_a_returned_cache():
    results = []
    for model in pair():
        first = model.generate(zoo.tokens(1, 5), max_new_tokens=3, return_dict_in_generate=True)
        ids = torch.cat([first.sequences, zoo.tokens(1, 2, seed=1)], dim=1)
        results.append(
            model.generate(
                ids, attention_mask=torch.ones_like(ids), **{cache_name(): cache_in(first)}, max_new_tokens=5
            )
        )
        assert cache_in(first).get_seq_length() == 14
    assert torch.equal(*results)


def test_the_end_of_a_position_table():
    """Looking ahead must not fail where the model itself would have stopped in time."""
    prompt = zoo.tokens(1, 126)
    stop = transformers.StoppingCriteriaList([lambda ids, *_, **__: torch.tensor([ids.shape[1] >= 129])])
    results = [model.generate(prompt, max_new_tokens=9, stopping_criteria=stop) for model in pair("gpt2")]
    assert torch.equal(*results)
    with pytest.raises(fq.FxQuantError, match="out of range"):
        pair("gpt2")[0].generate(prompt, min_new_tokens=9, max_new_tokens=9)


@pytest.mark.parametrize("kv_cache", ["int8", "fp8"])
def test_an_eight_bit_cache(kv_cache):
    ours, _ = assert_same_generation(pair("llama", kv_cache), tolerance=5e-3)
    assert "open_cache" in pair("llama", kv_cache)[0].program.modules
    assert cache_in(ours).layers[0].keys.element_size() == 1


def test_a_half_precision_cache():
    quantized = pair()[1]
    lowered = fq.lower(quantized, round_activations=False, cache_dtype=torch.float16)
    ours, _ = assert_same_generation((lowered, quantized), tolerance=2e-3)
    assert cache_in(ours).layers[0].keys.dtype is torch.float16
    assert_same_generation((lowered, quantized), tolerance=2e-3, num_beams=2)


def test_forward_extends_its_cache_in_place():
    lowered, quantized = pair()
    ids = zoo.tokens(2, 9)
    cache = cache_in(lowered(ids[:, :6]))
    address = cache.layers[0].keys.data_ptr()
    steps = [lowered(ids[:, at : at + 1], **{cache_name(): cache}).logits for at in range(6, 9)]
    assert cache.layers[0].keys.data_ptr() == address
    assert zoo.distance(torch.cat(steps, 1), quantized(ids).logits[:, 6:]) < 1e-5
