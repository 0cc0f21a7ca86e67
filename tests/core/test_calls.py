"""A call on a converted or lowered model means what it means on the float model, or is refused."""

import contextlib
import functools
import logging
import sys
import threading

import kit
import pytest
import torch
import transformers as hf
import zoo
from kit import Function
from torch import nn
from torch.nn import functional

import fxquant as fq
from fxquant.frontends import capture
from fxquant.models import as_module

W8 = kit.plain("w8a16")
pytestmark = pytest.mark.filterwarnings("ignore::fxquant.FxQuantWarning")


def written_through_a_view(m, x):
    x[:, 0] = m.conv(x)[:, 0]
    return x, x[:, 1:], m.conv(x)


MEMORY = {
    "copies": lambda m, x: ((y := m.conv(x)), y.clone(), y * 1, x.clone(), m.h.clone(), torch.tensor(0.0)),
    "twice the same": lambda m, x: ((y := m.conv(x)), y, torch.zeros_like(y), torch.zeros_like(y)),
    "views": lambda m, x: ((y := m.conv(x))[:, 1], y, y.flatten(1), y.mT, y[:1, :, :1].expand(3, -1, 2, -1)),
    "halves": lambda m, x: m.conv(x).chunk(2, 1),
    "inputs": lambda m, x: (m.conv(x), x, x[1:, 2], x.contiguous(), x.flatten(1)),
    "strides": lambda m, x: (m.conv(x).permute(0, 2, 3, 1).contiguous(), m.conv(x).transpose(0, 2)),
    "spread constant": lambda m, x: (m.conv(x), m.h.expand(x.shape[0], 8).clone(), m.h[: x.shape[0]].clone()),
    "write": lambda m, x: (m.conv(x.relu_()),),
    "write through a view": written_through_a_view,
    "strides read": lambda m, x: (
        (y := m.conv(x).mT.contiguous()).as_strided((4, 3), (1, 2)) * 2,
        y.view_as(x.flatten(1).unflatten(1, (8, -1))),
    ),
}


def seen_by_the_caller(model, x):
    """Which tensors are one and which share memory, their strides, and all values after a write to each."""
    tensors = [x, *model(x)]
    pairs = [(a is b, a.untyped_storage() is b.untyped_storage()) for a in tensors for b in tensors]
    strides = [[step for size, step in zip(y.shape, y.stride(), strict=True) if size > 1] for y in tensors]
    for y in tensors:
        y[(0,) * y.dim()] += 1
    return pairs, strides, [y.clone() for y in (*tensors, *model(torch.ones_like(x)))]


@pytest.mark.parametrize("name", MEMORY)
@torch.no_grad()
def test_results_alias_and_lie_in_memory_as_the_models_do(name, tmp_path):
    torch.manual_seed(0)
    model = Function(MEMORY[name], conv=nn.Conv2d(8, 8, 3, padding=1), h=torch.randn(8))
    quantized = fq.quantize(model, kit.plain("w8a8"), [torch.randn(3, 8, 5, 6).clamp(-3, 3) * 2])
    fq.save(quantized, tmp_path)
    x = torch.randn(4, 8, 7, 3)
    for layout in (torch.contiguous_format, torch.channels_last):
        *facts, values = seen_by_the_caller(model, x.clone(memory_format=layout))
        for module in (fq.load(tmp_path), fq.lower(quantized)):
            *ours, our_values = seen_by_the_caller(module, x.clone(memory_format=layout))
            assert ours[0] == facts[0]
            # The strides of views are recorded only for contiguous inputs.
            assert ours[1] == facts[1] or (layout is torch.channels_last and name in ("views", "halves"))
            torch.testing.assert_close(our_values, values, atol=0.25, rtol=0)


def test_a_written_input_may_not_overlap_another():
    model = Function(lambda m, x, y: m.fc(x.relu_() + y), fc=nn.Linear(8, 8))
    x = torch.randn(2, 3, 8)
    quantized = fq.quantize(model, W8, example_inputs=tuple(x))
    assert bool((x < 0).any()), "capture leaves the example alone"
    with pytest.raises(fq.InputError, match="shares memory"):
        kit.graph_of(quantized)(x[0], x[0])
    quantized(*x)
    assert bool((x[0] >= 0).all() and (x[1] < 0).any())


def test_sizes_are_results_like_any_other(tmp_path):
    model = Function(
        lambda m, x: (m.fc(x), x.shape[1], x.shape, x.shape[1] / 2, x.shape[0] > 3, 7), fc=nn.Linear(8, 8)
    )
    fq.save(fq.quantize(model, W8, example_inputs=torch.randn(3, 10, 8)), tmp_path)
    results = fq.load(tmp_path)(torch.randn(5, 3, 8))[1:]
    assert results == (3, (5, 3, 8), 1.5, True, 7) and isinstance(results[1], torch.Size)


def test_a_graphs_gradient_is_refused_not_left_out():
    x = torch.randn(2, 8, requires_grad=True)
    quantized = fq.quantize(nn.Linear(8, 8), W8, example_inputs=x)
    with torch.enable_grad(), pytest.raises(fq.InputError, match="for inference"):
        (kit.graph_of(quantized)(x).relu_() + x).sum().backward()


def test_arguments_are_not_bent_into_another_meaning():
    class Model(nn.Linear):
        def forward(self, x, rows, scale=2.0):
            return super().forward(x[rows]) * (scale or 1)

    x, rows = torch.randn(3, 8), torch.tensor([1, 0, 1])
    model = Model(8, 8)
    quantized = fq.quantize(model, W8, example_inputs=(x, rows))
    for call, cause in (((x, rows.bool()), r"torch\.bool"), ((x, rows, None), "'scale'")):
        with pytest.raises(fq.InputError, match=cause):
            kit.graph_of(quantized)(*call)
        with pytest.warns(fq.FxQuantWarning, match=cause):
            torch.testing.assert_close(quantized(*call), model(*call), atol=0.05, rtol=0)


CONTEXTS = {
    "autocast": lambda: torch.autocast("cpu", dtype=torch.bfloat16),
    "inference_mode": torch.inference_mode,
    "enable_grad": torch.enable_grad,
    "profiler": lambda: torch.profiler.record_function("block"),
    "sdpa_kernel": lambda: nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH),
    "device": lambda: torch.device("cpu"),
}


@pytest.mark.parametrize("name", CONTEXTS)
@pytest.mark.parametrize("is_inside", [True, False])
def test_layers_are_found_inside_and_under_any_context(name, is_inside, tmp_path):
    inside, outside = (CONTEXTS[name], contextlib.nullcontext)[:: 1 if is_inside else -1]

    def forward(m, x):
        with inside():
            x = m.a(x).relu()
            with torch.autocast("cpu", enabled=False):
                x = m.b(x.float())
            return m.c(x)

    model, x = Function(forward, **{name: nn.Linear(32, 32) for name in "abc"}), torch.randn(5, 32)
    with outside():
        quantized = fq.quantize(model, W8, example_inputs=x[:2])
    fq.save(quantized, tmp_path)
    assert kit.weights(quantized).keys() == set("abc")
    for module in (fq.load(tmp_path), fq.lower(quantized)):
        assert module(x).dtype is model(x).dtype and zoo.error(module, model, x) < 0.03


def test_threads_may_capture_one_model_and_leave_nothing_changed():
    def forward(m, x):
        m.latest = x
        return m.body(x)

    def state():
        flags = torch.compiler.is_compiling(), torch.backends.mkldnn.enabled, logging.root.manager.disable
        return flags, sys.stderr, nn.Module.__call__, set(vars(model)), [m.training for m in model.modules()]

    model = Function(forward, body=nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 8)))
    x, results, before = torch.randn(4, 8), [], state()
    threads = [
        threading.Thread(target=lambda: results.append(as_module(capture(model, x))(x))) for _ in range(4)
    ]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert state() == before and len(results) == 4
    assert all(torch.allclose(result, model.eval()(x)) for result in results)


def test_two_batch_norms_in_a_row_are_both_folded():
    model = zoo.randomize(nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.BatchNorm2d(8))).eval()
    quantized = fq.quantize(model, W8, example_inputs=zoo.images()[0])
    assert kit.operators(quantized) == ["conv2d"] and zoo.error(quantized, model, zoo.images(3)) < 0.01


def test_spelled_out_attention_gives_zeros_to_a_query_that_sees_nothing():
    model = Function(
        lambda m, x, seen: functional.scaled_dot_product_attention(m.fc(x), x, x, seen), fc=nn.Linear(8, 8)
    )
    x, seen = torch.randn(2, 3, 5, 8), torch.ones(2, 1, 5, 5, dtype=torch.bool)
    config = kit.plain("w8a8", all_operators=True)
    expanded = kit.after("expand_attention", model, config, [(x, seen)])
    assert "softmax" in kit.operators(expanded) and zoo.error(expanded, model, (x, seen.tril(-1))) < 1e-5


@functools.cache
def unquantized(name):
    return kit.prepare(name, W8).float_model


@pytest.mark.parametrize("name", ["llama", "gpt2", "opt"])
@pytest.mark.parametrize("use_cache", [False, True])
@torch.no_grad()
def test_packed_positions_mean_what_they_mean_to_the_model(name, use_cache):
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3], [0, 1, 2, 3, 4, 5, 0]])
    call = {"input_ids": zoo.tokens(2, 7), "position_ids": positions, "use_cache": use_cache}
    assert zoo.error(unquantized(name), zoo.model(name), call) < 1e-5
    assert zoo.error(unquantized(name), zoo.model(name), call | {"logits_to_keep": 5}) < 1e-5


@torch.no_grad()
def test_a_decoders_other_arguments():
    ids = zoo.tokens(2, 7)
    mask, zeros = (torch.arange(7) > 1).expand(2, 7), torch.zeros_like(ids)
    ours, theirs = unquantized("gpt2"), zoo.model("gpt2")
    assert zoo.distance(ours(ids, None, mask).logits, theirs(ids, None, mask).logits) < 1e-5
    assert (
        zoo.error(unquantized("llama"), zoo.model("llama"), {"input_ids": ids, "token_type_ids": zeros})
        < 1e-5
    )
    for bad, message in (
        ({"token_type_ids": zeros}, "token_type_ids"),
        ({"position_ids": zeros + 0.5}, "whole numbers"),
        ({"attention_mask": {"full_attention": None}}, "must be a tensor"),
        ({"logits_to_keep": mask[0]}, "torch.bool"),
        ({"pixel_values": zeros}, "only the model's path for text"),
    ):
        with pytest.raises(fq.InputError, match=message):
            ours(ids, **bad)
    with pytest.raises(fq.InputError, match="only the model's path for text"):
        ours.generate(ids, pixel_values=zeros)


@torch.no_grad()
def test_labels_give_the_models_own_loss():
    sizes = {"d_model": 16, "decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 16}
    unshifted = hf.BartForCausalLM(hf.BartConfig(vocab_size=zoo.VOCAB, init_std=0.5, **sizes)).eval()
    ids, labels = zoo.tokens(2, 7), zoo.tokens(2, 7, seed=1)
    labels[:, 2] = -100
    for ours, theirs in ((as_module(capture(unshifted)), unshifted), (unquantized("t5"), zoo.model("t5"))):
        torch.testing.assert_close(*(model(input_ids=ids, labels=labels).loss for model in (ours, theirs)))


@functools.cache
def tokenizer():
    import tokenizers

    words = [*"abcdef", *(f"w{index}" for index in range(6, zoo.VOCAB))]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({word: i for i, word in enumerate(words)}, []))
    inner.decoder = tokenizers.decoders.Fuse()
    return hf.PreTrainedTokenizerFast(tokenizer_object=inner)


OPTIONS = {
    "stop strings": lambda: {"stop_strings": ["1", "7"], "tokenizer": tokenizer()},
    "beams and stop strings": lambda: {"stop_strings": ["1"], "tokenizer": tokenizer(), "num_beams": 2},
    "several sequences": lambda: {"do_sample": True, "num_return_sequences": 2, "repetition_penalty": 1.3},
    "prompt lookup": lambda: {"prompt_lookup_num_tokens": 2},
    "guidance": lambda: {"guidance_scale": 2.0},
    "chunked prefill": lambda: {"prefill_chunk_size": 3},
    "allowed tokens": lambda: {"prefix_allowed_tokens_fn": lambda row, ids: [5, 6, 7], "min_new_tokens": 3},
    "own cache": lambda: {"past_key_values": hf.DynamicCache()},
    "float assistant": lambda: {"assistant_model": zoo.model("qwen3")},
}


@pytest.mark.parametrize(
    ("name", "option"),
    [
        *(("llama", option) for option in OPTIONS),
        *(("t5", o) for o in OPTIONS if o not in ("guidance", "own cache")),
    ],
)
def test_generates_options_work_as_on_the_model(name, option):
    outputs = []
    for model in (zoo.model(name), unquantized(name)):
        torch.manual_seed(0)
        options = OPTIONS[option]()
        if name == "t5" and "assistant_model" in options:
            options["assistant_model"] = zoo.model("t5")
        outputs.append(model.generate(zoo.tokens(1, 4).repeat(1, 2), max_new_tokens=8, **options))
    assert torch.equal(*outputs)


def test_a_quantized_model_drafts_for_a_float_one():
    model, ids = zoo.model("qwen3"), zoo.tokens(1, 4)
    drafted = model.generate(ids, max_new_tokens=8, assistant_model=unquantized("llama"))
    assert torch.equal(drafted, model.generate(ids, max_new_tokens=8))


@pytest.mark.parametrize("name", ["llama", "t5"])
@pytest.mark.parametrize(
    "options",
    [
        {"cache_implementation": "static"},
        {"cache_implementation": "paged"},
        {"output_hidden_states": True},
        {"output_attentions": True},
    ],
)
def test_generate_refuses_what_the_graph_lacks(name, options):
    with pytest.raises(fq.InputError, match=next(iter(options))):
        unquantized(name).generate(
            zoo.tokens(1, 4), max_new_tokens=2, return_dict_in_generate=True, **options
        )
