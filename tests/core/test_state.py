"""A hybrid model's state: keys and values that grow, beside convolutions' windows that are replaced."""

import copy
import dataclasses
import functools
import pickle

import kit
import onnxruntime
import pytest
import torch
import transformers as hf
import zoo

import fxquant as fq
from fxquant.compat import transformers_cache
from fxquant.compat.transformers_api import cache_in, cache_name
from fxquant.frontends import capture
from fxquant.ir.signature import State
from fxquant.kernels import build
from fxquant.models import as_module

WIDTH = 3  # of the convolution's kernel
FORMS = ["captured", "converted", "lowered", "loaded", "pickled"]


def lfm2(*layer_types):
    torch.manual_seed(0)
    sizes = zoo.DECODER | {"num_hidden_layers": len(layer_types), "initializer_range": 0.15}
    config = hf.Lfm2Config(
        **sizes, layer_types=list(layer_types), conv_L_cache=WIDTH, block_auto_adjust_ff_dim=False
    )
    return zoo.randomize(hf.Lfm2ForCausalLM(config)).eval().requires_grad_(False)


@functools.cache
def model():
    return lfm2("conv", "full_attention", "conv", "full_attention")


@functools.cache
def converted(kv_cache=None):
    return kit.quantize(model(), kit.plain("w8a16", kv_cache=kv_cache), zoo.data("llama", 2))


@functools.cache
def rounded():
    """transformers' own model, with the weights that `converted` has."""
    reference = copy.deepcopy(model())
    reference.lm_head.weight = torch.nn.Parameter(reference.lm_head.weight.clone(), requires_grad=False)
    for name, codes in kit.weights(converted()).items():
        reference.get_submodule(name).weight.copy_(codes.dequantize())
    return reference


@pytest.fixture(scope="module", params=FORMS)
def form(request, tmp_path_factory):
    """One of our modules, and the model of transformers that it must equal."""
    if request.param == "captured":
        return as_module(kit._captured(model()).copy()), model()
    module = converted()
    if request.param == "loaded":
        fq.save(module, folder := tmp_path_factory.mktemp("lfm2") / "saved")
        module = fq.load(folder)
    elif request.param != "converted":
        module = fq.lower(module, round_activations=False)
    return pickle.loads(pickle.dumps(module)) if request.param == "pickled" else module, rounded()


def in_chunks(module, ids, lengths, mask=None, cache=None):
    logits, start = [], 0 if cache is None else int(cache.get_seq_length())
    for length in lengths:
        stop = start + length
        output = module(
            ids[:, start:stop],
            None if mask is None else mask[:, :stop],
            use_cache=True,
            **{cache_name(): cache},
        )
        cache, start = cache_in(output), stop
        logits.append(output.logits)
    return torch.cat(logits, dim=1), cache


def padded():
    ids, mask = zoo.tokens(3, 7), torch.ones(3, 7, dtype=torch.long)
    ids[1, :4] = mask[1, :4] = ids[2, :6] = mask[2, :6] = 0
    return ids, mask


def test_the_signature_names_each_state():
    signature = converted().program.signature
    assert [(s.name, s.layer, s.kind, s.axis) for s in signature.states[:3]] == [
        ("past_0_conv", 0, "conv", None),
        ("past_1_key", 1, "key", 2),
        ("past_1_value", 1, "value", 2),
    ]
    shapes = [(2, 64, WIDTH), (2, 2, 0, 16), (2, 2, 0, 16)]
    assert [x.shape for x in signature.initial_state(2, torch.device("cpu"))] == 2 * shapes
    assert not kit.events(converted(), "capture", "fallback")


@pytest.mark.parametrize("lengths", [(1, 1, 1, 1, 1), (2, 1, 4), (3, 1, 1), (7, 1, 2, 5, 1)], ids=str)
def test_steps_from_the_cache_are_the_uncached_run(form, lengths):
    (module, reference), ids = form, zoo.tokens(2, sum(lengths))
    logits, cache = in_chunks(module, ids, lengths)
    assert zoo.distance(logits, module(ids, use_cache=False).logits) < 1e-5
    expected = reference(ids, use_cache=True)
    assert zoo.distance(logits, expected.logits) < 1e-5
    assert zoo.distance(cache.layers[2].conv_states[0], cache_in(expected).layers[2].conv_states[0]) < 1e-5
    assert cache.get_seq_length() == ids.shape[1]


@pytest.mark.parametrize(
    "options", [{}, {"do_sample": True}, {"num_beams": 3}, {"prefill_chunk_size": 2}], ids=str
)
def test_generation_from_a_padded_batch(form, options):
    (module, reference), (ids, mask) = form, padded()

    def generate(module, **options):
        torch.manual_seed(0)
        lengths = {"min_new_tokens": 6, "max_new_tokens": 6}
        return module.generate(
            ids, attention_mask=mask, return_dict_in_generate=True, output_logits=True, **lengths, **options
        )

    ours = generate(module, **options)
    assert cache_in(ours).get_seq_length() == 12
    uncached = generate(module, **options | {"use_cache": False, "prefill_chunk_size": None})
    for other in (uncached, generate(reference, **options)):
        assert torch.equal(ours.sequences, other.sequences)
        assert zoo.distance(torch.stack(ours.logits), torch.stack(other.logits)) < 1e-4


def test_padding_does_not_reach_the_state(form):
    (module, _), (ids, mask) = form, padded()
    together, _ = in_chunks(module, ids, (5, 1, 1), mask)
    for row, start in enumerate((0, 4, 6)):
        assert zoo.distance(together[row, start:], module(ids[row, None, start:]).logits[0]) < 1e-4


def test_generation_goes_on_from_a_cache_and_leaves_its_copy_alone(form):
    module, ids = form[0], zoo.tokens(2, 9)
    _, cache = in_chunks(module, ids, [5])
    kept, options = copy.deepcopy(cache), {"min_new_tokens": 4, "max_new_tokens": 4}
    tokens = module.generate(ids, attention_mask=torch.ones_like(ids), **{cache_name(): cache}, **options)
    assert torch.equal(tokens, module.generate(ids, use_cache=False, **options))
    whole = module(tokens, use_cache=False).logits
    assert zoo.distance(in_chunks(module, tokens, [1], cache=cache)[0], whole[:, 12:]) < 1e-5
    assert zoo.distance(in_chunks(module, tokens, [2], cache=kept)[0], whole[:, 5:7]) < 1e-5


def test_the_float_model_and_the_graph_read_each_others_caches():
    graph, ids = as_module(kit._captured(model()).copy()), zoo.tokens(2, 8)
    for first, second in ((graph, model()), (model(), graph)):
        logits, _ = in_chunks(second, ids, (1, 2), cache=in_chunks(first, ids, [5])[1])
        assert zoo.distance(logits, model()(ids).logits[:, 5:]) < 1e-5


@pytest.mark.parametrize("kv_cache", [None, "int8"])
def test_kernels_keep_the_keys_and_values(kv_cache, monkeypatch):
    if build.library() is None:
        pytest.skip("the kernels cannot be built here")
    frozen, (ids, mask) = converted(kv_cache=kv_cache), padded()
    lowered = fq.lower(frozen, round_activations=False)
    assert "scaled_dot_product_attention" in kit.operators(frozen)
    assert not {"scaled_dot_product_attention", "conv1d", "linear"} & set(kit.operators(lowered))
    # Our own loop does without it.
    monkeypatch.setattr("fxquant.backends.cpu.generate.LoweredCausalLM.run_graph", None)
    options = {"max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True}
    ours, theirs = (module.generate(ids, attention_mask=mask, **options) for module in (lowered, frozen))
    assert zoo.distance(torch.stack(ours.logits), torch.stack(theirs.logits)) < (0.02 if kv_cache else 1e-5)
    conv, attention = cache_in(ours).layers[:2]
    assert attention.keys.element_size() == (1 if kv_cache else 4)
    assert conv.conv_states[0].dtype is torch.float32


@pytest.mark.parametrize("preset", ["w8a8", "w8a8-dynamic"])
def test_rounded_activations_do_not_depend_on_later_tokens(preset):
    module, ids = kit.quantize(model(), kit.plain(preset), zoo.data("llama", 2)), zoo.tokens(2, 9)
    logits, _ = in_chunks(module, ids, (2, 1, 5, 1))
    assert zoo.distance(logits, module(ids, use_cache=False).logits) < 0.1 * zoo.error(module, model(), ids)


def test_onnx_runtime_passes_the_state_on(tmp_path):
    fq.export(converted(), tmp_path / "model.onnx", round_activations=False)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    pasts = session.get_inputs()[3:]
    assert [x.name for x in pasts[:3]] == ["past_conv.0", "past_key_values.1.key", "past_key_values.1.value"]
    assert [x.name for x in session.get_outputs()[1:3]] == ["present_conv.0", "present.1.key"]
    ids, mask = padded()
    sizes = {"batch_size": len(ids), "past_sequence_length": 0}
    for stops in ((1, 2, 3, 7), (2, 6, 7), (5, 6, 7)):
        state, steps = [torch.zeros([sizes.get(dim, dim) for dim in x.shape]).numpy() for x in pasts], []
        for start, stop in zip((0, *stops), stops, strict=False):
            tokens = (ids[:, start:stop], mask[:, :stop], torch.arange(start, stop).repeat(len(ids), 1))
            values = [*(x.numpy() for x in tokens), *state]
            feed = {x.name: value for x, value in zip(session.get_inputs(), values, strict=True)}
            logits, *state = session.run(None, feed)
            steps.append(torch.from_numpy(logits))
        real = mask.bool()
        assert zoo.distance(torch.cat(steps, 1)[real], rounded()(ids, mask).logits[real]) < 1e-4


def test_what_would_roll_the_state_back_is_left_to_the_models_python():
    ids, graph = zoo.tokens(1, 6).repeat(1, 2), kit.graph_of(converted())
    looked_up = converted().generate(ids, prompt_lookup_num_tokens=3, max_new_tokens=4)
    assert looked_up.equal(graph.generate(ids, max_new_tokens=4))
    assisted, alone = (
        zoo.model("llama").generate(ids, assistant_model=own, max_new_tokens=4) for own in (converted(), None)
    )
    assert assisted.equal(alone)
    with pytest.raises(fq.InputError, match="Assisted generation"):
        graph.generate(ids, prompt_lookup_num_tokens=3, max_new_tokens=4)
    with pytest.raises(fq.InputError, match="Assisted generation"):
        zoo.model("llama").generate(ids, assistant_model=graph, max_new_tokens=4)
    _, cache = in_chunks(converted(), ids, [5])
    with pytest.raises(fq.InputError, match="another model or batch"):
        in_chunks(converted(), ids.repeat(2, 1), [1], cache=cache)
    cache.activate_past_recording()
    with pytest.raises(fq.InputError, match="Assisted generation"):
        in_chunks(converted(), ids, [1], cache=cache)


def test_a_recurrences_cache_is_rebuilt_from_its_tensors():
    """Here each layer keeps all four kinds of state."""
    torch.manual_seed(0)
    sizes = {"mamba_d_ssm": 64, "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 4}
    hybrid, ids = hf.FalconH1ForCausalLM(hf.FalconH1Config(**zoo.DECODER, **sizes)).eval(), zoo.tokens(2, 7)
    with torch.no_grad():
        _, cache = in_chunks(hybrid, ids, [5])
        places, tensors = zip(*transformers_cache.contents(cache), strict=True)
        assert places[4:] == tuple((1, kind, "") for kind in ("key", "value", "conv", "recurrent"))
        rebuilt = hf.DynamicCache()
        states = [State("", layer, kind, None) for layer, kind, _ in places]
        transformers_cache.CacheWriter(states).write(rebuilt, [x.clone() for x in tensors], 5)
        assert torch.equal(*(in_chunks(hybrid, ids, (1, 1), cache=c)[0] for c in (rebuilt, cache)))


def remembers_on_the_cache(module, args, kwargs, output):
    if (cache := kwargs.get(cache_name())) is not None:
        cache.calls = getattr(cache, "calls", 0) + 1
    return output * getattr(cache, "calls", 1)


def decodes_differently(module, args, kwargs, output):
    return output * (2 if kwargs.get(cache_name()) is not None and output.shape[1] == 1 else 1)


@pytest.mark.parametrize(
    ("hook", "reason"), [(remembers_on_the_cache, "keeps more"), (decodes_differently, "1 new and 0 cached")]
)
def test_a_state_that_cannot_be_captured_is_recomputed(hook, reason):
    odd, ids = lfm2("conv", "full_attention"), zoo.tokens(2, 5)
    odd.model.layers[0].conv.register_forward_hook(hook, with_kwargs=True)
    with pytest.warns(fq.FxQuantWarning, match=f"{reason}.*recomputes every step"):
        graph = as_module(capture(odd))
    assert not graph.program.signature.states
    assert torch.equal(*(m.generate(ids, max_new_tokens=3, use_cache=m is graph) for m in (graph, odd)))


def test_a_fully_integer_graph_keeps_its_state():
    """Calibration sees a past of zeros, whose range would round every later window to nothing."""
    config = dataclasses.replace(kit.plain("w8a8"), all_operators=True)
    quantized = fq.quantize(lfm2("conv", "conv", "full_attention"), config, zoo.data("llama", 3))
    ids = zoo.tokens(2, 8)
    logits, _ = in_chunks(quantized, ids, (3, 1, 1, 2, 1))
    assert zoo.distance(logits, quantized(ids, use_cache=False).logits) < 0.01
