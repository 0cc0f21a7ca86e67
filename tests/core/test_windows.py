"""Sliding windows: their layers' caches stay bounded, as the float model's do."""

import copy
import functools

import kit
import pytest
import torch
import transformers as hf
import zoo

import fxquant as fq
from fxquant.compat.transformers_api import cache_in, cache_name
from fxquant.frontends import capture
from fxquant.kernels import cache as native
from fxquant.models import as_module

WINDOW = 6
SIZES = zoo.DECODER | {
    "initializer_range": 0.15,
    "eos_token_id": None,
    "max_position_embeddings": 1024,
    "sliding_window": WINDOW,
}
CONFIGS = {
    "every layer": lambda: hf.MistralConfig(**SIZES | {"num_hidden_layers": 1}),
    # Its attention is written out, with a mask of floats.
    "every other": lambda: hf.Gemma2Config(
        **SIZES, head_dim=16, tie_word_embeddings=False, attn_implementation="eager"
    ),
}
DETAILS = {"output_logits": True, "return_dict_in_generate": True}


@functools.cache
def model(name):
    torch.manual_seed(0)
    return zoo.randomize(hf.AutoModelForCausalLM.from_config(CONFIGS[name]())).eval().requires_grad_(False)


@functools.cache
def converted(name, kv_cache=None):
    return kit.quantize(model(name), kit.plain("w8a16", kv_cache=kv_cache), zoo.data("llama", 1))


@functools.cache
def rounded(name):
    return kit.with_rounded_weights(model(name), converted(name))


def lower(module):
    return kit.graph_of(fq.lower(module, round_activations=False))


@pytest.fixture(
    scope="module", params=[(n, f) for n in CONFIGS for f in ("converted", "loaded and lowered")], ids=str
)
def case(request, tmp_path_factory):
    """One of our graphs, and the float model that it must equal."""
    name, form = request.param
    if form == "converted":
        return kit.graph_of(converted(name)), rounded(name)
    fq.save(converted(name), folder := tmp_path_factory.mktemp("windows") / "saved")
    return lower(fq.load(folder)), rounded(name)


def held(cache):
    return cache.get_seq_length(), [tuple(layer.keys.shape) for layer in cache.layers]


def assert_same(ours, theirs):
    assert torch.equal(ours.sequences, theirs.sequences)
    assert zoo.distance(torch.stack(ours.logits), torch.stack(theirs.logits)) < 3e-3
    assert held(cache_in(ours)) == held(cache_in(theirs))


def test_steps_of_any_length(case):
    graph, reference = case
    ours = theirs = None
    for ids in zoo.tokens(2, 40).split([3, 1, 1, 1, 1, 20, 1, 2, 10], dim=1):
        mine, own = graph(ids, **{cache_name(): ours}), reference(ids, **{cache_name(): theirs})
        ours, theirs = cache_in(mine), cache_in(own)
        assert zoo.distance(mine.logits, own.logits) < 3e-3 and held(ours) == held(theirs)
    assert ours.layers[0].keys.untyped_storage().nbytes() == ours.layers[0].keys.nbytes


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"prefill_chunk_size": 4}], ids=str)
def test_generate_with_padding(case, options):
    ids, mask = zoo.tokens(2, 9), torch.ones(2, 9, dtype=torch.long)
    ids[1, :5] = mask[1, :5] = 0
    assert_same(
        *(m.generate(ids, attention_mask=mask, max_new_tokens=12, **options, **DETAILS) for m in case)
    )


@pytest.mark.parametrize("is_bounded", [True, False])
def test_a_cache_is_reused_and_keeps_its_kind(case, is_bounded):
    outputs = []
    for module in case:
        cache = hf.DynamicCache(config=module.config if is_bounded else None)
        ids = module.generate(zoo.tokens(1, 8), max_new_tokens=9, **{cache_name(): cache})
        if not is_bounded:
            cache.crop(-8)
        longer = torch.cat([ids, zoo.tokens(1, 3)], dim=1)
        module.generate(longer.flip(1), max_new_tokens=2, **{cache_name(): copy.deepcopy(cache)})
        outputs.append(module.generate(longer, max_new_tokens=5, **{cache_name(): cache}, **DETAILS))
    assert_same(*outputs)


def test_drafts_are_taken_back_out_of_a_window(case):
    graph, reference = case
    ids, other = zoo.tokens(1, 5).repeat(1, 2), next(x for x in map(rounded, CONFIGS) if x is not reference)
    expected = reference.generate(ids, max_new_tokens=14)
    assert torch.equal(graph.generate(ids, max_new_tokens=14, prompt_lookup_num_tokens=3), expected)
    drafter = copy.copy(graph)
    drafter.generation_config = hf.GenerationConfig(
        assistant_confidence_threshold=0.0, num_assistant_tokens=4
    )
    drafted = other.generate(ids, max_new_tokens=14, assistant_model=drafter)
    assert torch.equal(drafted, other.generate(ids, max_new_tokens=14))


@pytest.mark.parametrize("name", CONFIGS)
def test_native_memory_does_not_grow_with_the_text(name, monkeypatch):
    """Both in generate's own loop, after a long prompt, and in the user's."""
    capacities = []

    def move(group, *args, move=native._Group.move):
        move(group, *args)
        if group.entries.get(0):
            capacities.append(group.stop - group.first)

    monkeypatch.setattr(native._Group, "move", move)
    fast, ids = lower(converted(name)), zoo.tokens(1, 200)
    output = fast.generate(ids, max_new_tokens=300, **DETAILS)
    assert capacities[0] > 200 and max(capacities[1:]) < 130
    expected = rounded(name)(output.sequences[:, :-1]).logits[0, 199:]
    assert zoo.distance(torch.cat(output.logits), expected) < 3e-3
    capacities.clear()
    cache = None
    for token in output.sequences[:, :230].split(1, dim=1):
        logits, cache = fast(token, **{cache_name(): cache}).to_tuple()
    assert zoo.distance(logits[0, 0], expected[30]) < 3e-3
    assert 2 < len(capacities) < 6 and max(capacities) < 130  # and it is not copied at each step


def test_a_quantized_cache_slides_too():
    quantized, ids = converted("every other", "int8"), zoo.tokens(1, 9)
    for module in (quantized, lower(quantized)):
        output = module.generate(ids, max_new_tokens=8, **DETAILS)
        assert [layer.keys.shape[2] for layer in cache_in(output).layers] == [WINDOW - 1, 16]
        assert zoo.distance(output.logits[-1], quantized(output.sequences[:, :-1]).logits[:, -1]) < 0.02


@pytest.mark.parametrize(
    "cache", [lambda _: None, lambda _: hf.DynamicCache(), lambda c: hf.DynamicCache(config=c)]
)
def test_a_window_that_only_the_cache_applies_is_applied_where_the_float_model_does(cache):
    float_model, ids = (
        hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES | {"num_hidden_layers": 1})).eval(),
        zoo.tokens(1, 9),
    )
    ours, theirs = (
        m.generate(ids, max_new_tokens=4, **{cache_name(): cache(float_model.config)}, **DETAILS).logits
        for m in (as_module(capture(float_model)), float_model)
    )
    assert zoo.distance(torch.stack(ours), torch.stack(theirs)) < 1e-4


def test_a_window_that_the_masks_do_not_apply_drops_nothing():
    config = hf.LlamaConfig(**SIZES | {"num_hidden_layers": 1})
    prepared = fq.prepare(hf.LlamaForCausalLM(config), kit.plain("w8a16"))
    assert [state.window for state in prepared.program.signature.states] == [None, None]
    assert any("every token" in event.detail for event in kit.events(prepared, "capture", "note"))


def test_a_cache_with_too_few_tokens_is_refused(case):
    graph, _ = case
    cache = cache_in(graph(zoo.tokens(1, 9)))
    cache.layers[0].keys = cache.layers[0].keys[:, :, 1:]
    with pytest.raises(fq.InputError, match="another model"):
        graph(zoo.tokens(1, 1), **{cache_name(): cache})


def test_exports_keep_the_window(tmp_path):
    import onnxruntime

    name, ids = "every layer", zoo.tokens(1, 20)
    fq.export(converted(name), tmp_path / "checkpoint", format="compressed-tensors")
    assert hf.AutoConfig.from_pretrained(tmp_path / "checkpoint").sliding_window == WINDOW
    fq.export(converted(name), tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    past = {x.name: torch.zeros(1, 2, 0, 16).numpy() for x in session.get_inputs()[3:]}
    for start, stop in ((0, 15), (15, 16), (16, 20)):
        step = {
            "input_ids": ids[:, start:stop],
            "attention_mask": torch.ones_like(ids[:, :stop]),
            "position_ids": torch.arange(start, stop)[None],
        }
        logits, *present = session.run(None, {key: x.numpy() for key, x in step.items()} | past)
        past = dict(zip(past, present, strict=True))
        assert zoo.distance(torch.from_numpy(logits), zoo.logits(rounded(name), ids)[:, start:stop]) < 0.05
