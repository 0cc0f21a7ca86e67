"""RoPE whose frequencies follow the length: LongRoPE and dynamic NTK."""

import copy
import functools

import kit
import pytest
import torch
import transformers as hf
import zoo

import fxquant as fq
from fxquant.compat.transformers_api import cache_in, cache_name

SWITCH = 24
SIZES = zoo.DECODER | {"num_hidden_layers": 1, "initializer_range": 0.15, "eos_token_id": None}
LONG = {
    "rope_type": "longrope",
    "short_factor": [1.0 + i / 10 for i in range(8)],
    "long_factor": [1.0 + 2 * i for i in range(8)],
    "original_max_position_embeddings": SWITCH,
}
CONFIGS = {
    "longrope": lambda: hf.Phi3Config(**SIZES, original_max_position_embeddings=SWITCH, rope_parameters=LONG),
    "dynamic": lambda: hf.LlamaConfig(
        **SIZES | {"max_position_embeddings": SWITCH}, rope_parameters={"rope_type": "dynamic", "factor": 4.0}
    ),
    "two scales": lambda: hf.PhimoeConfig(
        **SIZES, num_local_experts=2, rope_parameters=LONG | {"short_mscale": 1.0, "long_mscale": 1.4}
    ),
}
BOTH = ["longrope", "dynamic"]


@functools.cache
def model(name):
    torch.manual_seed(0)
    built = hf.AutoModelForCausalLM.from_config(copy.deepcopy(CONFIGS[name]()))
    return zoo.randomize(built).eval().requires_grad_(False)


@functools.cache
def converted(name):
    return kit.quantize(model(name), kit.plain("w8a16"), zoo.data("llama", 1))


def rounded(name):
    """A fresh float model with the same weights. Dynamic NTK remembers the longest call that it has seen."""
    return kit.with_rounded_weights(model(name), converted(name))


@pytest.fixture(
    scope="module", params=[(n, f) for n in BOTH for f in ("converted", "loaded and lowered")], ids=str
)
def case(request, tmp_path_factory):
    name, form = request.param
    if form == "converted":
        return name, kit.graph_of(converted(name))
    fq.save(converted(name), folder := tmp_path_factory.mktemp("rope") / "saved")
    return name, kit.graph_of(fq.lower(fq.load(folder), round_activations=False))


@pytest.mark.parametrize("length", [1, SWITCH, SWITCH + 1, 70])
def test_both_sides_of_the_switch(case, length):
    name, graph = case
    assert zoo.error(graph, rounded(name), zoo.tokens(2, length)) < 2e-3


def test_cached_steps_cross_the_switch(case):
    name, graph = case
    ids, logits = zoo.tokens(2, SWITCH + 6), []
    for module in (graph, rounded(name)):
        output = module(ids[:, : SWITCH - 3], use_cache=True)
        for step in ids[:, SWITCH - 3 :].split([1, 1, 1, 1, 1, 4], dim=1):
            output = module(step, use_cache=True, **{cache_name(): cache_in(output)})
        logits.append(output.logits)
    assert zoo.distance(*logits) < 2e-3


@pytest.mark.parametrize("prompt", [SWITCH - 4, SWITCH + 2])
def test_generate_crosses_the_switch(case, prompt):
    """Phi-3 starts its cache anew there, so that its steps are those of a run with no cache. Llama does not."""
    name, graph = case
    options = {"max_new_tokens": 10, "output_logits": True, "return_dict_in_generate": True}
    ours = graph.generate(zoo.tokens(2, prompt), **options)
    theirs = rounded(name).generate(zoo.tokens(2, prompt), use_cache=name == "dynamic", **options)
    assert torch.equal(ours.sequences, theirs.sequences)
    assert zoo.distance(torch.stack(ours.logits), torch.stack(theirs.logits)) < 2e-3


def test_a_further_branch_in_the_rope_is_traced_too():
    prepared = kit.prepare(model("two scales"), kit.plain("w8a16"))
    assert prepared.program.signature.states
    for length in (SWITCH, SWITCH + 1):
        assert zoo.error(prepared, model("two scales"), zoo.tokens(1, length)) < 1e-5


def test_a_long_call_before_quantizing_is_neither_traced_nor_undone():
    used = copy.deepcopy(model("dynamic"))
    used(zoo.tokens(1, 90))
    before = used.model.rotary_emb.inv_freq.clone()
    prepared = fq.prepare(used, kit.plain("w8a16"), regions=False)
    assert torch.equal(used.model.rotary_emb.inv_freq, before)
    assert zoo.error(prepared, copy.deepcopy(model("dynamic")), zoo.tokens(1, 40)) < 1e-5


@pytest.mark.parametrize("name", BOTH)
def test_exports(name, tmp_path):
    import onnxruntime

    fq.export(converted(name), tmp_path / "checkpoint", format="compressed-tensors")
    assert hf.AutoConfig.from_pretrained(tmp_path / "checkpoint").rope_parameters["rope_type"] == name
    fq.export(converted(name), tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for length in (SWITCH, 50):
        ids = zoo.tokens(1, length)
        feed = {x.name: torch.zeros(1, 2, 0, 16) for x in session.get_inputs()}
        feed |= {
            "input_ids": ids,
            "attention_mask": torch.ones_like(ids),
            "position_ids": torch.arange(length)[None],
        }
        (logits,) = session.run(["logits"], {key: x.numpy() for key, x in feed.items()})
        assert (
            zoo.distance(torch.from_numpy(logits), zoo.logits(rounded(name), ids)) < 0.05
        )  # its kernel rounds inputs


def test_gguf_refuses_before_the_work():
    with pytest.raises(fq.FxQuantError, match="RoPE types"):
        kit.prepare(model("dynamic"), "gguf-q4_0")


@pytest.mark.parametrize("name", BOTH)
def test_a_plan_needs_no_values(name):
    with torch.device("meta"):
        skeleton = hf.AutoModelForCausalLM.from_config(copy.deepcopy(CONFIGS[name]()))
    assert fq.prepare(skeleton, kit.plain("w8a16")).program.signature.states
