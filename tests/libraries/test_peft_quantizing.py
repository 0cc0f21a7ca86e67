"""A model that has an adapter is quantized."""

import copy
import functools
import json

import kit
import peft
import pytest
import source_kit
import torch
import transformers
import zoo
from adapter_kit import TEXT, lora, loss, stirred, trained
from command_kit import run_command
from torch import nn

import fxquant as fq
from fxquant.libraries import peft as adapters
from fxquant.libraries import peft_files

BATCH = zoo.batch("llama")
KINDS = {
    "lora": ("llama", {"target_modules": "all-linear"}),
    "dora": ("llama", {"use_dora": True}),
    "conv1d": ("gpt2", {}),
    "embedding": ("llama", {"target_modules": ["embed_tokens"]}),
    "tied": ("llama", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "saved modules": ("llama", {"modules_to_save": ["lm_head", "norm"]}),
    "tokens": ("llama", {"trainable_token_indices": BATCH["input_ids"][0, :4].unique().tolist()}),
    "classifier": ("bert", {"task_type": "SEQ_CLS"}),
    "seq2seq": ("t5", {"task_type": "SEQ_2_SEQ_LM"}),
    "convolution": ("depthwise", {"task_type": None, "target_modules": ["stem.0", "classifier"]}),
    "experts": ("mixtral", {"target_modules": [], "target_parameters": ["experts.down_proj"]}),
}


def adapted(kind):
    name, options = KINDS[kind]
    return stirred(lora(zoo.build(name), **options)), zoo.batch(name)


@functools.cache
def learned():
    return trained(lora(zoo.build("llama"), target_modules="all-linear"))


@functools.cache
def quantized(how):
    return fq.quantize(learned(), "w4a16", zoo.data("llama"), adapters=how)


def with_two_adapters():
    model = stirred(lora(zoo.build("llama")), 0.2)
    model.add_adapter("other", peft.LoraConfig(target_modules=["o_proj"], init_lora_weights=False))
    return model.eval()


def prompted():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    return peft.get_peft_model(zoo.build("llama"), config).eval()


@pytest.mark.parametrize("how", [None, "keep"])
def test_a_trained_adapters_effect_survives(how, tmp_path):
    without, with_it = loss(zoo.model("llama")).item(), loss(learned()).item()
    assert with_it < without - 0.5
    model = quantized(how)
    fq.save(model, tmp_path)
    loaded = fq.load(tmp_path)
    assert torch.equal(zoo.logits(loaded, BATCH), zoo.logits(model, BATCH))
    for result in (model, fq.lower(model), fq.lower(loaded)):
        assert isinstance(result, peft.PeftModel) == (how == "keep")
        assert loss(result).item() < with_it + 0.1 * (without - with_it)
        assert result.generate(input_ids=TEXT[:1, :4], max_new_tokens=3, min_new_tokens=3).shape == (1, 7)
    assert fq.inspect(model).quantized_fraction > 0.95
    scores = fq.evaluate(model, [{"input_ids": TEXT}], reference=learned())
    assert scores.perplexity == pytest.approx(loss(model).exp().item(), rel=1e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_merging_computes_the_same_and_leaves_the_model(kind):
    model, batch = adapted(kind)
    state, expected = copy.deepcopy(model.state_dict()), zoo.logits(model, batch)
    merged = adapters.merged(model)
    assert not adapters.has_adapters(merged) and not hasattr(merged, "peft_config")
    assert zoo.distance(zoo.logits(merged, batch), expected) < 1e-5
    assert zoo.error(adapters.base_of(model), zoo.model(KINDS[kind][0]), batch) == 0
    assert zoo.error(model, zoo.model(KINDS[kind][0]), batch) > 1e-3
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_merging_copies_only_what_changes():
    model = stirred(lora(zoo.build("llama"), target_modules=["q_proj"]))
    own = {weight.data_ptr() for weight in model.parameters()}
    new = [name for name, x in adapters.merged(model).named_parameters() if x.data_ptr() not in own]
    assert new == [f"model.layers.{index}.self_attn.q_proj.weight" for index in range(2)]


@pytest.mark.parametrize(
    ("kind", "is_tied"), [("embedding", False), ("saved modules", False), ("tied", True)]
)
def test_a_merged_models_checkpoint_has_the_right_ties(kind, is_tied, tmp_path):
    model, batch = adapted(kind)
    adapters.merged(model).save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert loaded.config.tie_word_embeddings == is_tied and model.config.tie_word_embeddings
    assert zoo.error(loaded, model, batch) < 1e-5


@pytest.mark.parametrize("kind", sorted(KINDS.keys() - {"experts", "lora"}))
def test_each_kind_of_adapter_is_kept(kind, tmp_path):
    model, batch = adapted(kind)
    example = batch if kind == "convolution" else None
    kept = fq.quantize(model, kit.plain("w8a16"), example_inputs=example, adapters="keep")
    effect = zoo.error(zoo.model(KINDS[kind][0]), model, batch)
    assert 0 < zoo.error(kept, model, batch) < min(0.03, effect / 2)
    fq.save(kept, tmp_path)
    loaded = fq.load(tmp_path, model=zoo.build("depthwise") if example else None)
    assert zoo.error(loaded, kept, batch) < 1e-5


def test_kept_adapters_are_float_and_can_be_switched(tmp_path):
    model = with_two_adapters()
    kept = fq.quantize(model, kit.plain("w8a16"), adapters="keep")
    torch.testing.assert_close(
        peft.get_peft_model_state_dict(kept), peft.get_peft_model_state_dict(model), rtol=0, atol=0
    )
    first = zoo.logits(model, BATCH)
    with kept.disable_adapter():
        assert zoo.error(kept, zoo.model("llama"), BATCH) < 0.02 < zoo.error(kept, model, BATCH)
    kept.set_adapter("other")
    assert torch.equal(zoo.logits(model, BATCH), first)
    model.set_adapter("other")
    fq.save(kept, tmp_path)
    loaded = fq.load(tmp_path)
    assert zoo.error(loaded, model, BATCH) < 0.02 < zoo.distance(zoo.logits(loaded, BATCH), first)
    loaded.set_adapter("default")
    assert zoo.distance(zoo.logits(loaded, BATCH), first) < 0.02
    # The saved adapters are peft's own files.
    on_float = peft.PeftModel.from_pretrained(zoo.build("llama"), tmp_path / "adapters" / "other")
    assert zoo.error(on_float, model, BATCH) == 0
    fq.save(loaded.unload(), tmp_path)
    assert not adapters.has_adapters(fq.load(tmp_path))


def test_merging_reports_the_adapters_that_it_drops():
    model = with_two_adapters()
    with pytest.warns(fq.FxQuantWarning, match="other .dropped"):
        merged = fq.quantize(model, kit.plain("w8a16"))
    assert {event.subject: event.outcome for event in kit.events(merged, "adapters")} == {
        "default": "changed",
        "other": "fallback",
    }
    with model.disable_adapter():
        assert zoo.error(adapters.merged(model), zoo.model("llama"), BATCH) == 0


@pytest.mark.parametrize("how", ["merge", "keep"])
def test_layers_that_are_injected_into_a_part(how, tmp_path):
    class Pooled(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = zoo.build("bert").bert

        def forward(self, ids):
            return self.encoder(ids).last_hidden_state.mean(1)

    model = Pooled()
    model.encoder.add_adapter(peft.LoraConfig(target_modules="all-linear"))
    ids = (BATCH["input_ids"],)
    result = fq.quantize(stirred(model, 0.2), kit.plain("w8a16"), [ids], adapters=how)
    fq.save(result, tmp_path)
    for own in (result, fq.load(tmp_path, model=Pooled())):
        assert adapters.has_adapters(own) == (how == "keep")
        assert zoo.error(own, model, ids) < 0.02 < zoo.error(own, Pooled().eval(), ids)


@pytest.mark.parametrize("how", ["merge", "keep"])
def test_an_adapter_inside_a_sentence_transformer(how, tmp_path):
    from sentence_transformers import SentenceTransformer

    model, texts = (
        SentenceTransformer(str(source_kit.published(tmp_path / "a", zoo.build("bert").bert))),
        ["a b c"],
    )
    model.tokenizer.pad_token = "<unk>"
    without = model.encode(texts, convert_to_tensor=True)
    model.add_adapter(peft.LoraConfig(target_modules=["value", "dense"]))
    expected = stirred(model, 0.2).encode(texts, convert_to_tensor=True)
    fq.save(fq.quantize(model, kit.plain("w8a16"), texts, adapters=how), tmp_path / "b")
    found = fq.lower(fq.load(tmp_path / "b")).encode(texts, convert_to_tensor=True)
    assert zoo.distance(found, expected) < zoo.distance(without, expected) / 10


@pytest.mark.parametrize("how", ["merge", "keep"])
def test_eager_mode_works_in_place(how):
    model, batch = adapted("lora")
    expected = zoo.logits(model, batch)
    assert fq.quantize(model, kit.eager(kit.plain("w8a16")), adapters=how) is model
    for result in (model, fq.lower(model)):
        assert 0 < zoo.distance(zoo.logits(result, batch), expected) < 0.03


def test_a_prepared_model_computes_with_its_adapter_and_calibrates():
    prepared = fq.prepare(learned(), kit.plain("w8a8"), adapters="keep")
    assert zoo.error(prepared, learned(), {"input_ids": TEXT}) == 0
    assert prepared.calls == 1


def test_static_ranges_that_a_kept_adapter_leaves_are_refused():
    base = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32))
    model, data = stirred(lora(base, None, target_modules=["0"]), 1.0), [torch.randn(64, 32)]
    with pytest.raises(fq.DataError, match="beyond the static ranges"):
        fq.quantize(model, "w8a8", data, adapters="keep")
    assert zoo.error(fq.quantize(model, "w8a8", data), model, data[0]) < 0.05


def test_a_learned_prompt_is_kept_unless_merging_is_demanded(tmp_path):
    model = prompted()
    with pytest.raises(fq.ConfigError, match="cannot be merged.*keep"):
        fq.quantize(model, "w8a16", adapters="merge")
    fq.save(fq.quantize(model, kit.plain("w8a16")), tmp_path)
    kept = fq.load(tmp_path)
    assert 0 < zoo.error(kept, model, BATCH) < 0.02
    assert kept.generate(**BATCH, max_new_tokens=2, min_new_tokens=2).shape == (2, 14)


def test_what_cannot_be_kept_is_refused_before_the_work():
    with pytest.raises(fq.ConfigError, match="allowed values"):
        fq.prepare(zoo.model("llama"), "w8a16", adapters="float")
    with pytest.raises(fq.ConfigError, match="writes to its layer's weights"):
        fq.prepare(adapted("experts")[0], "w8a16", adapters="keep")
    model, batch = adapted("lora")
    model.merge_adapter()
    with pytest.raises(fq.ConfigError, match="unmerge_adapter"):
        fq.prepare(model, "w8a16", adapters="keep")
    assert zoo.error(adapters.merged(model), model, batch) == 0
    config = peft.AdaptionPromptConfig(task_type="CAUSAL_LM", adapter_len=2, adapter_layers=1)
    with pytest.raises(fq.ConfigError, match="cannot be taken off"):
        fq.prepare(peft.get_peft_model(zoo.build("llama"), config), "w8a16")


def test_no_output_lacks_a_kept_adapter(tmp_path):
    with pytest.raises(fq.ExportError, match="adapters='merge'"):
        fq.export(quantized("keep"), tmp_path / "out", "compressed-tensors")
    rescaled = copy.deepcopy(quantized("keep"))
    rescaled.get_base_model().model.layers[0].mlp.up_proj.set_scale("default", 0.5)
    with pytest.raises(fq.ExportError, match="rescaled"):
        fq.save(rescaled, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_an_adapters_folder_is_quantized(tmp_path):
    source_kit.published(tmp_path / "base", zoo.model("llama"))
    model = stirred(lora(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")), 0.2)
    model.save_pretrained(tmp_path / "adapter")
    kept = fq.quantize(tmp_path / "adapter", kit.plain("w8a16"), adapters="keep")
    assert zoo.error(kept, model, BATCH) < 0.02 < zoo.error(kept, zoo.model("llama"), BATCH)
    run_command(
        f"quantize {tmp_path}/adapter --scheme w8a16 --algorithms none --adapters keep -o {tmp_path}/out"
    )
    assert zoo.error(fq.load(tmp_path / "out"), kept, BATCH) == 0
    assert not any(str(tmp_path).encode() in file.read_bytes() for file in (tmp_path / "out").rglob("*.*"))
    with pytest.raises(fq.LoadError, match="do not fit a OPTForCausalLM"):
        peft_files.with_named(zoo.build("opt"), tmp_path / "adapter")


def test_a_saved_config_cannot_name_a_module_to_import():
    model, batch = adapted("lora")
    files, name = peft_files.files_of(model), "adapters/default/adapter_config.json"
    fields = json.loads(files[name]) | {"megatron_config": {"a": 1}, "megatron_core": "no_such_module"}
    loaded = peft_files.with_saved(zoo.build("llama"), files | {name: json.dumps(fields).encode()})
    assert zoo.error(loaded, model, batch) == 0
