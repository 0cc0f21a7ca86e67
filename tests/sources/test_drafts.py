"""Draft (MTP) layers, against transformers' own on the float model."""

import copy
import pickle
import shutil
import warnings

import kit
import pytest
import torch
import transformers as hf
import zoo
from safetensors.torch import load_file, save_file

import fxquant as fq
from fxquant.api.frozen import record_of
from fxquant.compat import transformers_api

MtpModel = getattr(hf.modeling_layers, "MtpModel", None)
pytestmark = [
    pytest.mark.skipif(not hasattr(MtpModel, "get_weight_conversions"), reason="transformers is too old"),
    pytest.mark.filterwarnings("ignore:.*runs its own Python"),
]

SIZES = zoo.DECODER | {
    "num_hidden_layers": 1,
    "initializer_range": 0.1,
    "eos_token_id": None,
    "moe_intermediate_size": 32,
    "num_nextn_predict_layers": 1,
}
GLM_DRAFT = "model.layers.1."
# For each layout, the config and what the files call the parts of a draft layer.
LAYOUTS = {
    "glm": (
        lambda: hf.Glm4MoeConfig(**SIZES, head_dim=16, n_routed_experts=2, num_experts_per_tok=2),
        {"mtp_block.": GLM_DRAFT, "post_norm.": f"{GLM_DRAFT}shared_head.norm."}
        | {part: GLM_DRAFT + part for part in ("enorm.", "hnorm.", "eh_proj.")},
    ),
    # Its last norm is the model's own.
    "ernie": (
        lambda: hf.Ernie4_5_MoeConfig(**SIZES, moe_num_experts=2, moe_k=2),
        {
            "mtp_block.": "model.mtp_block.0.",
            "enorm.": "model.mtp_emb_norm.0.",
            "hnorm.": "model.mtp_hidden_norm.0.",
            "eh_proj.": "model.mtp_linear_proj.0.",
        },
    ),
}


def write_source(folder, layout):
    """Returns the draft layer's tensors."""
    config, names = LAYOUTS[layout]
    torch.manual_seed(0)
    model = zoo.randomize(hf.AutoModelForCausalLM.from_config(config()))
    model.save_pretrained(folder)
    layer = MtpModel(copy.deepcopy(model), 1).layers[0]
    for weight in layer.parameters():
        torch.nn.init.normal_(weight, float(weight.dim() == 1), 0.1)
    draft = {
        prefix + name.removeprefix(part): x.clone()
        for name, x in transformers_api.checkpoint_names(model, layer.state_dict()).items()
        for part, prefix in names.items()
        if name.startswith(part)
    }
    save_file(load_file(folder / "model.safetensors") | draft, folder / "model.safetensors", {"format": "pt"})
    return draft


def in_transformers(folder, **options):
    model = hf.AutoModelForCausalLM.from_pretrained(folder, **options)
    if isinstance(model, hf.Glm4MoeForCausalLM):  # its class knows only the released models' depths
        model._keys_to_ignore_on_load_unexpected = [r"model\.layers\.1\."]
    return model


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("drafts")
    return folder, write_source(folder, "glm")


@pytest.fixture(scope="module")
def quantized(source):
    return fq.quantize(source[0], kit.plain("w8a16"))


@pytest.fixture(scope="module")
def saved(quantized, tmp_path_factory):
    fq.save(quantized, folder := tmp_path_factory.mktemp("drafts") / "saved")
    return folder


def drafted(model):
    """The text, the logits of the first draft, and the module that made it."""
    calls = []

    def note(module, _, output):
        if isinstance(module, MtpModel):
            calls.append((output[1], module))

    with torch.nn.modules.module.register_module_forward_hook(note):
        return model.generate(zoo.tokens(1, 8), max_new_tokens=4, use_mtp=True), *calls[0]


def assert_drafts_like(model, reference, error=0.03):
    text, logits, module = drafted(model)
    assert torch.equal(text, model.generate(zoo.tokens(1, 8), max_new_tokens=4))
    assert zoo.distance(logits, drafted(reference)[1]) < error
    return module


def float_matrices(module):
    return [name for name, x in module.layers.named_parameters() if x.dim() > 1]


def draft_events(model):
    return [(event.outcome, event.detail) for event in record_of(model).events if event.step == "draft"]


@pytest.mark.parametrize("form", ["converted", "pickled", "loaded and lowered"])
def test_they_draft_quantized(source, quantized, saved, form):
    model = quantized
    if form == "pickled":
        model = pickle.loads(pickle.dumps(fq.load(saved)))
    elif form == "loaded and lowered":
        model = fq.lower(fq.load(saved), round_activations=False)
    module = assert_drafts_like(model, in_transformers(source[0]))
    assert float_matrices(module) == ["0.mtp_block.mlp.gate.weight"]
    assert (module.layers[0].eh_proj.run.source is not None) == ("lowered" in form)
    assert [outcome for outcome, _ in draft_events(model)] == ["changed"]


def test_they_are_saved_and_counted_at_their_quantized_size(source, quantized, saved):
    stored = load_file(next(saved.glob("*.safetensors")))
    own = sum(x.nbytes for name, x in stored.items() if name.startswith(("draft:", "extra:")))
    assert 0.25 < own / sum(x.nbytes for x in source[1].values()) < 0.33
    summary, whole = fq.inspect(quantized).summary, load_file(source[0] / "model.safetensors")
    assert summary.float_bytes == pytest.approx(sum(x.nbytes for x in whole.values()), rel=0.01)
    assert summary.nbytes == pytest.approx(sum(x.nbytes for x in stored.values()), rel=0.02)


def test_a_checkpoint_has_the_sources_own(source, quantized, tmp_path):
    fq.export(quantized, tmp_path / "out", format="compressed-tensors")
    stored = load_file(tmp_path / "out" / "model.safetensors")
    assert all(torch.equal(stored[name], x) for name, x in source[1].items())
    assert record_of(quantized).carried.draft


def test_a_loaded_models_checkpoint_has_the_values_that_it_drafts_with(source, saved, tmp_path):
    loaded = fq.load(saved)
    with pytest.warns(fq.FxQuantWarning, match="rounded values"):
        fq.export(loaded, tmp_path / "out", format="compressed-tensors")
    stored = load_file(tmp_path / "out" / "model.safetensors")
    assert 0 < max(zoo.distance(stored[name], x) for name, x in source[1].items()) < 0.01
    rounded = shutil.copytree(source[0], tmp_path / "rounded")
    tensors = load_file(source[0] / "model.safetensors") | {name: stored[name] for name in source[1]}
    save_file(tensors, rounded / "model.safetensors", {"format": "pt"})
    reference = in_transformers(rounded).requires_grad_(False)
    for layer, codes in kit.weights(loaded).items():
        reference.get_submodule(layer).weight.copy_(codes.dequantize())
    assert_drafts_like(loaded, reference, 1e-4)


def test_another_layout_with_static_activations_in_eager_mode(tmp_path):
    write_source(tmp_path, "ernie")
    config = kit.eager(kit.plain("w8a8", exclude=["*.o_proj"]))
    model = fq.lower(fq.quantize(tmp_path, config, [{"input_ids": zoo.tokens(8, 16)}]))
    _, logits, module = drafted(model)
    assert zoo.distance(logits, drafted(in_transformers(tmp_path))[1]) < 0.15
    assert [name for name in float_matrices(module) if "_proj" in name] == [
        "0.mtp_block.self_attn.o_proj.weight"
    ]


def test_in_regions(source):
    model = in_transformers(source[0])
    model.model.norm.register_forward_hook(lambda _, args, y: y if y.isfinite().all() else -y)
    with pytest.warns(fq.FxQuantWarning, match="regions"):
        regions = fq.quantize(model, kit.plain("w8a16"))
    assert len(float_matrices(assert_drafts_like(regions, model))) == 1


@pytest.mark.parametrize("options", [{"exclude": ["mtp"]}, {"target": "compressed-tensors"}], ids=str)
def test_they_can_stay_float(source, options):
    model = fq.quantize(source[0], kit.eager(kit.plain("w8a16", **options)))
    module = assert_drafts_like(model, in_transformers(source[0]))
    assert torch.equal(module.layers[0].eh_proj.weight, source[1][f"{GLM_DRAFT}eh_proj.weight"])
    assert [outcome for outcome, _ in draft_events(model)] == ["skipped"]


def test_an_incomplete_one_is_carried_with_a_warning(source, tmp_path):
    folder = shutil.copytree(source[0], tmp_path / "source")
    tensors = load_file(source[0] / "model.safetensors") | {"other.weight": torch.ones(64, 64)}
    del tensors[f"{GLM_DRAFT}enorm.weight"]
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        model = fq.quantize(folder, kit.eager(kit.plain("w8a16")))
    for cause in ("mtp.layers.0.enorm", "other (not quantized"):
        assert any(cause in str(warning.message) for warning in said)
    assert record_of(model).carried.float_extras.keys() == tensors.keys() & {*source[1], "other.weight"}
    with pytest.raises(fq.LoadError, match="enorm"):
        drafted(model)


def test_a_bare_graph_says_why_it_cannot_draft(quantized):
    with pytest.raises(fq.InputError, match="hidden states"):
        drafted(kit.graph_of(quantized))
