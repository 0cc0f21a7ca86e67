"""Decoding on a static cache against transformers' own loop on the converted model.

Without a GPU the tensors are the CPU's, the kernels are interpreted, and a stand-in records the steps.
"""

import concurrent.futures
import copy
import functools
import warnings

import kit
import pytest
import torch
import transformers as hf
import triton_kit
import zoo
from triton_kit import DEVICE, HAS_GPU

import fxquant as fq
from fxquant import triton_kernels
from fxquant.backends import lowering
from fxquant.backends.gpu import GpuTarget, attention, generate, trials
from fxquant.backends.gpu.static_step import NotStaticError, StaticStep
from fxquant.compat import cuda_graphs, transformers_cache
from fxquant.compat.transformers_api import cache_in, cache_name
from fxquant.ir import ops
from fxquant.models import lookahead

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("error:generate.. runs without", "error:The kernel")

SIZES = zoo.DECODER | {"initializer_range": 0.1}
OTHERS = {
    "hybrid": lambda: hf.Lfm2Config(
        **SIZES, layer_types=["conv", "full_attention"], block_auto_adjust_ff_dim=False
    ),
    "alibi": lambda: hf.BloomConfig(vocab_size=zoo.VOCAB, hidden_size=64, n_layer=1, n_head=4),
    "partial_rope": lambda: hf.PhiConfig(**SIZES | {"num_hidden_layers": 1}),
    "latent": lambda: hf.DeepseekV3Config(
        **SIZES | {"num_hidden_layers": 1, "num_key_value_heads": 4},
        kv_lora_rank=32,
        q_lora_rank=32,
        qk_rope_head_dim=8,
        qk_nope_head_dim=16,
        v_head_dim=16,
    ),
    "sinks": lambda: hf.GptOssConfig(
        **SIZES, head_dim=16, num_local_experts=2, num_experts_per_tok=1, sliding_window=6
    ),
}


def on_gpu(*cases):
    """These take too long to trace or to interpret for every run."""
    return [pytest.param(case, marks=triton_kit.needs_gpu) for case in cases]


@pytest.fixture(autouse=True)
def recordings(monkeypatch):
    """The steps that were recorded. Caches grow, and masks are computed ahead, every few tokens."""
    found, record = [], cuda_graphs.record if HAS_GPU else lambda run, _: run
    monkeypatch.setattr(lookahead, "STEPS_AHEAD", 4)
    monkeypatch.setattr(generate, "_ROOM", 4)
    if not HAS_GPU:
        monkeypatch.setattr(attention, "_TRIED_TOKENS", 9)
    monkeypatch.setattr(cuda_graphs, "can_record", lambda _: True)
    monkeypatch.setattr(cuda_graphs, "record", lambda run, device: found.append(run) or record(run, device))
    return found


@functools.cache
def converted(name="llama", kv_cache=None):
    torch.manual_seed(0)
    model = (
        zoo.randomize(hf.AutoModelForCausalLM.from_config(OTHERS[name]())).eval() if name in OTHERS else name
    )
    quantized = kit.quantize(model, kit.plain("w8a16", kv_cache=kv_cache), zoo.data("llama", 1))
    return kit.graph_of(quantized).to(DEVICE)


def lowered(name="llama", kv_cache=None, kernels=HAS_GPU):
    """The interpreter is slow, so the layers never take it, and attention only with `kernels`."""
    with warnings.catch_warnings(action="ignore", category=fq.FxQuantWarning):
        model = GpuTarget().lower(converted(name, kv_cache), round_activations=False)
    with triton_kit.kernels_on(DEVICE if kernels else torch.device("meta")):
        assert model.has_own_steps
    return model


def prompt(batch=3, length=7):
    ids, mask = zoo.tokens(batch, length), torch.ones(batch, length, dtype=torch.long)
    ids[1:2, :4] = mask[1:2, :4] = 0
    return {
        "input_ids": ids.to(DEVICE),
        "attention_mask": mask.to(DEVICE),
        "pad_token_id": 0,
        "eos_token_id": None,
    }


def generation(model, **options):
    torch.manual_seed(0)
    options = {**prompt(), "max_new_tokens": 11, **options}
    return model.generate(**options, return_dict_in_generate=True, output_logits=True)


def assert_same(ours, theirs, tolerance=2e-4):
    assert torch.equal(ours.sequences, theirs.sequences)
    torch.testing.assert_close(ours.logits, theirs.logits, atol=tolerance, rtol=0)


def state_of(result):
    return [x for _, x in transformers_cache.contents(cache_in(result))]


@pytest.mark.parametrize(
    "name", ["llama", "gemma", "gpt2", "hybrid", "alibi", "latent", *on_gpu("opt", "mixtral", "sinks")]
)
def test_any_attention_runs_on_a_static_cache(name):
    ours, theirs = generation(lowered(name, kernels=False)), generation(converted(name))
    assert_same(ours, theirs)
    torch.testing.assert_close(state_of(ours), state_of(theirs), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["llama", "hybrid", *on_gpu("qwen3", "gpt2", "partial_rope", "mixtral")])
def test_the_kernel_takes_the_usual_attention(name, recordings):
    model, options = lowered(name, kernels=True), {**prompt(2), "max_new_tokens": 3}
    assert not model._decoder.step.reads_whole_buffers
    ours, theirs = generation(model, **options), generation(converted(name), **options)
    assert_same(ours, theirs)
    torch.testing.assert_close(state_of(ours), state_of(theirs), atol=1e-4, rtol=0)
    assert len(recordings) == 1


@pytest.mark.parametrize("kv_cache", ["int8", "fp8_dynamic", "uint4", *on_gpu("fp8", "int8_dynamic")])
def test_a_quantized_cache(kv_cache, recordings):
    model, options = lowered("llama", kv_cache, kernels=True), {**prompt(1), "max_new_tokens": 3}
    assert model._decoder.step.reads_whole_buffers == (kv_cache == "uint4")
    ours, theirs = generation(model, **options), generation(converted("llama", kv_cache), **options)
    assert_same(ours, theirs, 5e-3)
    for a, b in zip(state_of(ours), state_of(theirs), strict=True):
        assert a.itemsize == 1 and (a != b)[..., :16].float().mean() < 0.005
    assert recordings


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "top_k": 20, "top_p": 0.9, "temperature": 0.7, "num_return_sequences": 2},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
        {"eos_token_id": list(range(3, 40)), "min_new_tokens": 2, "do_sample": True},
        {"stopping_criteria": [lambda ids, *_, **__: torch.arange(3, device=ids.device) + 9 <= ids.shape[1]]},
        {"max_new_tokens": 1},
    ],
    ids=lambda options: next(iter(options)),
)
def test_generation_options(options):
    assert_same(generation(lowered(), **options), generation(converted(), **options))


def test_a_call_that_needs_the_usual_loop_is_reported_once():
    model = lowered()
    with pytest.warns(fq.FxQuantWarning, match="without a static cache.*beams") as caught:
        assert_same(generation(model, num_beams=3), generation(converted(), num_beams=3))
    assert len(caught) == 1


@pytest.mark.parametrize(("length", "is_bounded"), [(3, True), (9, True), (9, False)])
def test_a_window_is_a_ring_unless_the_cache_wants_every_token(length, is_bounded):
    model, results = lowered("gemma", kernels=True), []
    for module in (model, converted("gemma")):
        cache = hf.DynamicCache(config=module.config if is_bounded else None)
        results.append(generation(module, **prompt(1, length), max_new_tokens=7, **{cache_name(): cache}))
    assert_same(*results)
    torch.testing.assert_close(*map(state_of, results), atol=1e-4, rtol=0)
    (workspace,) = model._decoder._idle
    assert workspace.state[0].shape[2] == (6 if is_bounded else workspace.capacity) and workspace.capacity > 6


def test_recordings_serve_later_calls_and_leave_earlier_results_alone(recordings):
    model = lowered()
    with torch.inference_mode():
        first = generation(model, max_new_tokens=30)
    kept, count = copy.deepcopy(state_of(first)), len(recordings)
    assert count > 1  # the cache grew
    options = {**prompt(3, 20), "max_new_tokens": 3}
    assert_same(generation(model, **options), generation(converted(), **options))
    assert len(recordings) == count
    torch.testing.assert_close(state_of(first), kept, atol=0, rtol=0)


def test_a_large_cache_is_not_kept(monkeypatch, recordings):
    monkeypatch.setattr(generate, "_IDLE_BYTES", 1000)
    model = lowered()
    for _ in range(2):
        generation(model, max_new_tokens=3)
    assert len(recordings) == 2


@pytest.mark.parametrize("name", ["llama", "hybrid"])
def test_continuing_from_a_cache_after_an_early_stop(name):
    results = []
    for model in (lowered(name), converted(name)):
        first = generation(model, **prompt(1), stopping_criteria=[lambda ids, *_, **__: ids.shape[1] >= 10])
        ids = torch.cat([first.sequences, zoo.tokens(1, 2, seed=1).to(DEVICE)], dim=1)
        cached = {"input_ids": ids, "attention_mask": torch.ones_like(ids), cache_name(): cache_in(first)}
        results.append(generation(model, **cached, max_new_tokens=5))
    assert_same(*results)


def test_threads_share_a_model():
    model, prompts = lowered(), [prompt(2, length) for length in (5, 6, 7, 8)]
    run = functools.partial(model.generate, max_new_tokens=12, do_sample=True, top_k=1)
    with concurrent.futures.ThreadPoolExecutor(4 if HAS_GPU else 2) as pool:
        results = list(pool.map(lambda options: run(**options), prompts))
    for options, ours in zip(prompts, results, strict=True):
        assert torch.equal(ours, converted().generate(**options, max_new_tokens=12))


def test_no_lookup_goes_past_the_end_of_a_position_table():
    options = {**prompt(1, 126), "stopping_criteria": [lambda ids, *_, **__: ids.shape[1] >= 129]}
    assert_same(generation(lowered("gpt2"), **options), generation(converted("gpt2"), **options))


def with_keys_changed(change):
    """A lowered Llama whose first attention reads `change(graph, keys)`."""
    model = copy.deepcopy(converted())
    graph, keys = model.program.graph, model.program.states[0].present
    (reader,) = [user for user in keys.users if user.op != "output"]
    with graph.inserting_before(reader):
        reader.replace_input_with(keys, change(graph, keys))
    model.graph_module.recompile()
    with warnings.catch_warnings(action="ignore", category=fq.FxQuantWarning):
        return GpuTarget().lower(model, round_activations=False), model


@pytest.mark.parametrize(
    ("target", "arguments"),
    [
        (ops.aten.flip.default, ([2],)),
        (ops.aten.slice.Tensor, (2, -4096)),
        (ops.aten.slice.Tensor, (2, 0, 4096)),
    ],
    ids=str,
)
def test_a_step_that_needs_the_true_length_is_reported(target, arguments, recordings):
    ours, theirs = with_keys_changed(lambda graph, keys: graph.call_function(target, (keys, *arguments)))
    with pytest.warns(fq.FxQuantWarning, match="without a static cache.*(flip|slice)"):
        assert_same(generation(ours), generation(theirs))
    assert not recordings and ours.program.events[-1].outcome == "fallback"


def test_attention_without_a_mask_gets_no_spare_room():
    model = copy.deepcopy(converted())
    next(model.program.calls(ops.aten.scaled_dot_product_attention.default)).update_arg(3, None)
    with pytest.raises(NotStaticError, match="attention"):
        StaticStep(lowering.working_copy(model.program))


def test_a_wrong_attention_kernel_is_left_out(monkeypatch):
    forward = attention.StepAttention.forward
    monkeypatch.setattr(attention.StepAttention, "forward", lambda *args: forward(*args[:-2]))  # no RoPE
    with pytest.warns(fq.FxQuantWarning, match="attention.*differ"):
        model = lowered(kernels=True)
    assert_same(generation(model), generation(converted()))


def test_a_recording_that_is_wrong_is_not_used(monkeypatch):
    def record(run, device):
        return lambda: (run(), run())

    monkeypatch.setattr(cuda_graphs, "record", record)
    with pytest.warns(fq.FxQuantWarning, match="without a CUDA graph.*other logits"):
        assert_same(generation(lowered("hybrid")), generation(converted("hybrid")))


def test_a_step_that_waits_for_the_device_is_reported(recordings):
    model = lowered()
    step = model._decoder.step.split.body
    model._decoder.step.split.body = lambda ids, *rest: step(ids * (ids.max().item() >= 0), *rest)
    with pytest.warns(fq.FxQuantWarning, match="without a CUDA graph"):
        assert_same(generation(model), generation(converted()))
    assert not recordings


@pytest.mark.parametrize(
    ("run", "needs_host"),
    [
        (lambda x: x[x.argmax(keepdim=True)] * torch.tensor(2.0), False),
        (lambda x: ops.hadamard(x, 4), False),
        (lambda x: x[x > 0], True),
        (lambda x: x.tolist(), True),
        (lambda x: x + torch.ones(4).to(x.device), True),
        (lambda x: x + torch.tensor([1.0], device=x.device), True),
        (lambda x: ops.expert_linear(x.view(2, 2), x.view(1, 2, 2), x[:1].long()), True),
    ],
)
def test_what_needs_the_host(run, needs_host, device):
    x = torch.ones(4, device=device)
    run(x)  # tables are uploaded once
    with cuda_graphs.HostWatch(device, ops.REFERENCE) as watch:
        run(x)
    assert bool(watch.found) == needs_host


@triton_kit.needs_gpu
def test_a_failed_recording_leaves_the_gpu_usable(monkeypatch):
    model = lowered()
    monkeypatch.setattr(cuda_graphs.HostWatch, "_needs_host", lambda *_: False)
    step = model._decoder.step.split.body
    model._decoder.step.split.body = lambda ids, *rest: step(ids * (ids.max().item() >= 0), *rest)
    with pytest.warns(fq.FxQuantWarning, match="could not be recorded"):
        assert_same(generation(model, do_sample=True), generation(converted(), do_sample=True))
    assert_same(generation(lowered()), generation(converted()))


@triton_kit.needs_gpu
@pytest.mark.parametrize("preset", ["w4a16", "w8a8", "fp8"])
def test_a_long_text_in_bfloat16(preset, recordings, monkeypatch):
    monkeypatch.setattr(generate, "_ROOM", 256)
    torch.manual_seed(0)
    config = hf.LlamaConfig(**zoo.DECODER | {"hidden_size": 512, "intermediate_size": 1024})
    model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    quantized = kit.quantize(model, kit.plain(preset), zoo.data("llama", 1)).to(DEVICE)
    result = generation(fq.lower(quantized), **prompt(1), max_new_tokens=600)
    expected = quantized(result.sequences[:, :-1]).logits[0, 6:]
    assert zoo.distance(torch.cat(result.logits), expected) < 0.08 and len(recordings) > 1


def test_a_block_takes_few_launches_and_a_token_one_wait(simulated, monkeypatch):
    """The kernels are only counted, not run."""
    import second_device

    monkeypatch.setattr(lookahead, "STEPS_AHEAD", 32)
    monkeypatch.setattr(generate, "_ROOM", 256)
    monkeypatch.setattr(triton_kernels, "works", lambda *_: True)
    monkeypatch.setattr(trials, "is_close", lambda *_: True)
    with triton_kit.kernels_on(simulated), triton_kit.launches(run=False) as kernels:
        model = GpuTarget().lower(copy.deepcopy(converted()).to(simulated))
        ids, waits = zoo.tokens(1, 4).to(simulated), []
        for count in (2, 3, 5):
            with second_device.watch() as usage:
                model.generate(ids, max_new_tokens=count, eos_token_id=None)
            waits.append(usage.syncs.total())
        kernels.clear()
        with second_device.watch() as usage:
            model._decoder._idle[0].run()
    assert waits[2] - waits[1] == 2
    assert len(kernels) <= 2 * 9 + 3  # two blocks, the embedding, the last norm and the head
    assert not usage.syncs and usage.launches.total() <= 12
