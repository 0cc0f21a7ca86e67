"""Language models with a delta rule or a selective scan, against transformers' own code."""

import copy
import functools
import re
import sys

import docs_kit
import hybrids
import kit
import onnxruntime
import pytest
import torch
import transformers as hf
import zoo

import fxquant as fq
from fxquant.compat.transformers_api import cache_in, cache_name
from fxquant.frontends import capture
from fxquant.ir import ops
from fxquant.models import as_module

# The last two have no state in their function for several tokens, and a decay for each channel.
NAMES = ["qwen3_5_text", "qwen3_next", "mamba2", "nemotron_h", "falcon_h1", "lfm2", "zamba", "kimi_linear"]
GENERATION = {
    "min_new_tokens": 4,
    "max_new_tokens": 4,
    "return_dict_in_generate": True,
    "output_logits": True,
}


def graph(name):
    return as_module(kit._captured(hybrids.model(name)).copy())


@functools.cache
def converted(name):
    return kit.quantize(hybrids.model(name), kit.plain("w8a16"), zoo.data("llama", 1))


@functools.cache
def rounded(name):
    """transformers' own model, with the weights that `converted` has."""
    reference = copy.deepcopy(hybrids.model(name))
    reference.lm_head.weight = torch.nn.Parameter(reference.lm_head.weight.clone(), requires_grad=False)
    for layer, codes in kit.weights(converted(name)).items():
        weight = reference.get_submodule(layer).weight
        weight.copy_(codes.dequantize().view_as(weight))
    return reference


def padded():
    ids, mask = zoo.tokens(3, 7), torch.ones(3, 7, dtype=torch.long)
    ids[1, :4] = mask[1, :4] = ids[2, :6] = mask[2, :6] = 0
    return ids, mask


def assert_generates_alike(module, reference, **options):
    ids, mask = padded()
    ours, theirs = (
        m.generate(ids, attention_mask=mask, **GENERATION, **options) for m in (module, reference)
    )
    assert torch.equal(ours.sequences, theirs.sequences)
    assert zoo.distance(torch.stack(ours.logits), torch.stack(theirs.logits)) < 1e-4
    assert cache_in(ours).layers[0].conv_states[0].any()


def token_by_token(operator, query, key, value, log_decay, beta, state):
    outputs, repeats = [], value.shape[2] // key.shape[2]
    for t in range(key.shape[1]):
        q, k = (x[:, t].repeat_interleave(repeats, 1) for x in (query, key))
        if operator is ops.delta_rule:
            state = state * log_decay[:, t, :, :, None].exp()
            error = value[:, t] - torch.einsum("bhk,bhkv->bhv", k, state)
            state = state + torch.einsum("bhk,bhv->bhkv", k, beta[:, t] * error)
            outputs.append(torch.einsum("bhk,bhkv->bhv", q, state))
        else:
            state = state * log_decay[:, t, :, None].exp() + torch.einsum("bhk,bhv->bhvk", k, value[:, t])
            outputs.append(torch.einsum("bhk,bhvk->bhv", q, state))
    return torch.stack(outputs, 1), state


@pytest.mark.parametrize("operator", [ops.delta_rule, ops.selective_scan], ids=str)
@pytest.mark.parametrize("decays", [1, 5])
@pytest.mark.parametrize(("length", "strength"), [(1, 1), (65, 0.01), (130, 1), (70, 1e4)])
def test_an_operator_is_its_definition(operator, decays, length, strength):
    torch.manual_seed(0)
    is_delta = operator is ops.delta_rule
    query, key = torch.nn.functional.normalize(torch.randn(2, 2, length, 4 if is_delta else 2, 5), dim=-1)
    value, beta = torch.randn(2, length, 4, 3), 2 * torch.rand(2, length, 4, 1)
    log_decay = -strength * torch.rand(2, length, 4, decays) ** 8
    state = torch.randn(2, 4, 5, 3) if is_delta else torch.randn(2, 4, 3, 5)
    with torch.autocast("cpu"):
        ours = operator(query, key, value, log_decay, *([beta] if is_delta else []), state)
    exact = token_by_token(operator, *(x.double() for x in (query, key, value, log_decay, beta, state)))
    assert max(zoo.distance(a.double(), b) for a, b in zip(ours, exact, strict=True)) < 1e-4


@pytest.mark.parametrize("name", NAMES)
def test_any_length_and_cached_steps_are_the_models(name):
    module, model, ids = graph(name), hybrids.model(name), zoo.tokens(1, 300)
    assert not module.program.signature.guards
    for length in (1, 65, 300):
        expected = model(ids[:, :length], use_cache=False).logits
        assert zoo.distance(module(ids[:, :length]).logits, expected) < 1e-4
    cache = None
    for start, stop in [(0, 2), (2, 3), (3, 70), (70, 71)]:
        output = module(ids[:, start:stop], use_cache=True, **{cache_name(): cache})
        cache = cache_in(output)
        assert zoo.distance(output.logits, expected[:, start:stop]) < 1e-4
    assert_generates_alike(module, model)


@pytest.mark.parametrize("name", ["qwen3_5_text", "mamba2", "falcon_h1"])
def test_quantized_projections_in_each_form(name, tmp_path):
    linear = {path for path, m in hybrids.model(name).named_modules() if isinstance(m, torch.nn.Linear)}
    assert linear <= kit.weights(converted(name)).keys()
    fq.save(converted(name), tmp_path / "saved")
    loaded = fq.load(tmp_path / "saved")
    lowered = fq.lower(loaded, round_activations=False)
    assert type(loaded.config) is type(hybrids.model(name).config)
    assert_generates_alike(loaded, rounded(name), num_beams=2)
    assert_generates_alike(lowered, rounded(name))
    assert "linear" not in kit.operators(lowered)


def test_layers_that_keep_nothing_between_and_after_the_others():
    model = hybrids.build(
        "nemotron_h", layers_block_type=["mamba", "mlp", "attention", "mlp"], num_hidden_layers=4
    )
    assert_generates_alike(as_module(capture(model)), model)


def test_a_limit_on_the_time_step_holds_where_the_model_has_it():
    """transformers leaves it out when it decodes."""
    model, ids = hybrids.build("mamba2", time_step_limit=(0.05, 0.08), num_hidden_layers=1), zoo.tokens(2, 1)
    module = as_module(capture(model))
    assert zoo.distance(module(ids).logits, model(ids).logits) < 1e-5
    assert_generates_alike(module, model)


@pytest.mark.parametrize("name", ["qwen3_5_text", "mamba2"])
def test_onnx_runtime_passes_the_state_on(name, tmp_path):
    fq.export(converted(name), tmp_path / "model.onnx", round_activations=False)
    session, (ids, mask) = onnxruntime.InferenceSession(tmp_path / "model.onnx"), padded()
    pasts, sizes = session.get_inputs()[3:], {"batch_size": len(ids), "past_sequence_length": 0}
    assert [x.name for x in pasts[:2]] == ["past_conv.0", "past_recurrent.0"]
    state, steps = [torch.zeros([sizes.get(dim, dim) for dim in x.shape]).numpy() for x in pasts], []
    for start, stop in [(0, 2), (2, 6), (6, 7)]:
        tokens = (ids[:, start:stop], mask[:, :stop], torch.arange(start, stop).repeat(len(ids), 1))
        values = [*(x.numpy() for x in tokens), *state]
        logits, *state = session.run(
            None, {x.name: v for x, v in zip(session.get_inputs(), values, strict=True)}
        )
        steps.append(torch.from_numpy(logits))
    expected = rounded(name)(ids, attention_mask=mask).logits
    assert zoo.distance(torch.cat(steps, 1)[mask.bool()], expected[mask.bool()]) < 1e-4


def test_a_function_that_only_has_the_name_is_refused_and_put_back(monkeypatch):
    model = hybrids.model("mamba2")
    file = sys.modules[type(model).__module__]
    original = file.mamba2_chunk_scan

    def other(hidden_states, *args, **kwargs):
        return original(hidden_states.tanh(), *args, **kwargs)

    monkeypatch.setattr(file, "mamba2_chunk_scan", other)
    with pytest.raises(fq.CaptureError, match="mamba2_chunk_scan is not the recurrence.*differ by"):
        capture(model)
    assert file.mamba2_chunk_scan is other


@pytest.mark.parametrize(
    ("name", "options"), [("rwkv", {}), ("minimax", {"head_dim": 16, "num_local_experts": 2})]
)
def test_an_unknown_loop_is_refused_before_tracing(name, options, monkeypatch):
    """One goes token by token, and one by chunks."""
    monkeypatch.setattr(torch.export, "export", None)
    with pytest.raises(fq.CaptureError, match=r"module '.*attn?.*loops over the tokens"):
        capture(hybrids.build(name, **options))


def test_tracing_shows_progress(monkeypatch, caplog):
    monkeypatch.setattr("fxquant.runs.progress.LOG_SECONDS", 0)
    with caplog.at_level("INFO", "fxquant"):
        capture(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU()), torch.randn(2, 4))
    assert "Tracing: 2 of 3" in caplog.text


@pytest.mark.parametrize("name", ["qwen3_5_text", "mamba2"])
def test_rotation_and_smoothing_reach_the_projections(name):
    model, ids, programs = hybrids.model(name), zoo.tokens(2, 70), {}
    config = fq.preset("w8a8", algorithms=["rotation", "smoothquant"])
    quantized = kit.quantize(
        model, config, zoo.data("llama", 1), after_pass=lambda step, p: programs.update({step: p.copy()})
    )
    assert "the stream into" in kit.events(quantized, "rotation", "changed")[0].subject
    folded = [e.subject for e in kit.events(quantized, "smoothquant", "changed") if ".0." in e.subject]
    for projection in ("in_proj", "out_proj"):
        assert any(re.search(rf"norm -> \S*(linear_attn|mixer)\.{projection}", subject) for subject in folded)
    assert zoo.distance(as_module(programs["smoothquant"])(ids).logits, model(ids).logits) < 1e-4


@pytest.mark.parametrize("name", ["qwen3_5_text", "nemotron_h", "lfm2"])
def test_transformers_loads_a_checkpoint(name, tmp_path):
    config = kit.plain("w8a16", target="compressed-tensors")
    quantized, ids = kit.quantize(hybrids.model(name), config, zoo.data("llama", 1)), zoo.tokens()
    fq.export(quantized, tmp_path / "out", format="compressed-tensors")
    loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert zoo.distance(loaded(ids).logits, quantized(ids).logits) < 1e-4


def test_a_short_convolution_keeps_float_activations():
    quantized = kit.quantize(hybrids.model("mamba2"), kit.plain("w8a8"), zoo.data("llama", 1))
    rounded_places = " ".join(event.subject for event in kit.events(quantized, "insert_qdq"))
    assert "in_proj" in rounded_places and "conv1d" not in rounded_places


def test_the_manuals_example():
    assert docs_kit.run_page("docs/recurrences.md")["fast"].program.signature.states
