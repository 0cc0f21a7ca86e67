"""An adapter is trained on, and loaded onto, a quantized base, by peft as it is."""

import copy
import functools

import kit
import peft
import pytest
import source_kit
import torch
import transformers
import zoo
from adapter_kit import TEXT, lora, loss, stirred, trainable, trained
from docs_kit import run_page
from torch import nn

import fxquant as fq

BATCH = zoo.batch("llama")


class Branching(transformers.LlamaForCausalLM):
    def forward(self, input_ids=None, **options):
        return super().forward(input_ids if input_ids.sum() else input_ids + 1, **options)


def branching():
    model = zoo.build("llama")
    model.__class__ = Branching
    return model


BASES = {
    "graph": lambda: fq.quantize(zoo.model("llama"), kit.plain("w4a16")),
    "eager": lambda: fq.quantize(zoo.build("llama"), kit.eager(kit.plain("w4a16"))),
    "regions": lambda: fq.quantize(branching(), kit.plain("w4a16")),
    "lowered": lambda: fq.lower(base("graph"), round_activations=False),
}


@functools.cache
def _base(kind):
    return BASES[kind]()


def base(kind="graph"):
    return copy.deepcopy(_base(kind))


def dequantized():
    """The float model, with each weight read off the quantized layer's answers."""
    model, layers = zoo.build("llama"), dict(base().named_modules())
    for path, module in model.named_modules():
        if isinstance(module, nn.Linear):
            module.weight = nn.Parameter(layers[path](torch.eye(module.in_features)).T.contiguous())
        elif isinstance(module, nn.Embedding):
            module.weight = nn.Parameter(layers[path](torch.arange(module.num_embeddings)))
    assert zoo.error(model, base(), BATCH) < 1e-5 < zoo.error(model, zoo.model("llama"), BATCH)
    return model


def gradients(model, **options):
    torch.manual_seed(0)
    model = stirred(lora(model, target_modules="all-linear", **options)).train()
    loss(model).backward()
    return {name: weight.grad for name, weight in trainable(model).items()}


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    assert max(zoo.distance(actual[name], expected[name]) for name in expected) < 1e-3


@pytest.mark.filterwarnings("ignore::fxquant.FxQuantWarning")
@pytest.mark.parametrize("kind", BASES)
def test_gradients_are_those_of_the_dequantized_model(kind):
    assert_same(gradients(base(kind)), gradients(dequantized()))


@pytest.mark.parametrize(
    "options", [{"use_dora": True}, {"modules_to_save": ["lm_head", "norm"]}], ids=["dora", "saved modules"]
)
def test_so_are_those_of_other_adapters(options):
    assert_same(gradients(base(), **options), gradients(dequantized(), **options))


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_gradient_checkpointing_changes_no_gradient(is_reentrant):
    model, calls = peft.prepare_model_for_kbit_training(base()), []
    model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    model.model.layers[0].input_layernorm.register_forward_hook(lambda *_: calls.append(1))
    assert_same(gradients(model), gradients(base()))
    assert len(calls) == 2


def test_training_on_a_4_bit_base_lowers_its_loss(tmp_path):
    before = loss(base()).item()
    model = trained(lora(base(), target_modules="all-linear"))
    after = loss(model).item()
    assert after < before - 0.5
    with model.disable_adapter():
        assert loss(model).item() == pytest.approx(before, rel=1e-5)
    model.save_pretrained(tmp_path / "adapter")
    fq.save(model, tmp_path / "whole")
    fq.save(base(), tmp_path / "base")
    injected = fq.load(tmp_path / "base")
    injected.load_adapter(tmp_path / "adapter")
    wrapped = peft.PeftModel.from_pretrained(fq.lower(base()), tmp_path / "adapter")
    for other in (injected, wrapped, fq.lower(injected), fq.lower(model), fq.load(tmp_path / "whole")):
        assert loss(other).item() == pytest.approx(after, rel=0.01)
    assert torch.equal(zoo.logits(model.unload(), BATCH), zoo.logits(base(), BATCH))


@pytest.mark.filterwarnings("ignore::fxquant.FxQuantWarning")
@pytest.mark.parametrize("kind", ["graph", "regions"])
def test_only_peft_adapters_are_saved_beside_a_base(kind, tmp_path):
    model = stirred(lora(base(kind)), 0.2)
    fq.save(model, tmp_path)
    assert zoo.error(fq.load(tmp_path, model=branching() if kind == "regions" else None), model, BATCH) == 0
    model.get_base_model().model.layers[0].mlp.up_proj = nn.Linear(64, 96)
    with pytest.raises(fq.InputError, match="was replaced"):
        fq.save(model, tmp_path)


def test_transformers_trainer(tmp_path):
    model = lora(base())
    model.enable_input_require_grads()
    rows = [{"input_ids": ids, "labels": ids, "unused": 0} for ids in TEXT]
    before = loss(model).item()
    arguments = transformers.TrainingArguments(
        tmp_path,
        max_steps=10,
        learning_rate=2e-2,
        gradient_checkpointing=True,
        use_cpu=True,
        report_to="none",
    )
    transformers.Trainer(model, arguments, train_dataset=rows).train()
    assert loss(model.eval()).item() < before - 0.05
    fq.save(model, tmp_path / "whole")
    for other in (
        peft.PeftModel.from_pretrained(base(), tmp_path / "checkpoint-10"),
        fq.load(tmp_path / "whole"),
    ):
        assert zoo.error(other, model, BATCH) == 0


@pytest.mark.parametrize(
    ("name", "algorithm"), [("llama", "rotation"), ("llama", "smoothquant"), ("gpt2", "smoothquant")]
)
def test_a_float_models_adapter_fits_a_rewritten_base(name, algorithm, tmp_path):
    model = stirred(lora(zoo.build(name), target_modules="all-linear", use_dora=True))
    model.save_pretrained(tmp_path)
    quantized = fq.quantize(
        zoo.model(name), fq.preset("w8a8-dynamic", algorithms=[algorithm]), zoo.data(name)
    )
    assert quantized.program.transforms
    effect = zoo.error(quantized, model, BATCH)
    assert zoo.error(peft.PeftModel.from_pretrained(quantized, tmp_path), model, BATCH) < effect / 5


def test_a_classifiers_head_is_trained_too():
    model = lora(fq.quantize(zoo.model("bert"), kit.plain("w8a8-dynamic")), "SEQ_CLS").train()
    model(input_ids=TEXT, labels=torch.tensor([0, 1, 0, 1])).loss.backward()
    moved = [name for name, weight in trainable(model).items() if weight.grad.any()]
    assert any("classifier" in name and name.endswith("weight") for name in moved)
    assert any("layer.0" in name for name in moved)


@pytest.mark.parametrize("kind", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_a_prompt_is_tuned(kind, tmp_path):
    on_float = peft.get_peft_model(zoo.build("llama"), kind(task_type="CAUSAL_LM", num_virtual_tokens=4))
    on_float.save_pretrained(tmp_path)
    rotated = fq.quantize(zoo.model("llama"), fq.preset("w8a16", algorithms=["rotation"]), [BATCH])
    assert zoo.error(peft.PeftModel.from_pretrained(rotated, tmp_path), on_float, BATCH) < 0.03
    model = peft.get_peft_model(base(), kind(task_type="CAUSAL_LM", num_virtual_tokens=4))
    before = loss(model).item()
    assert loss(trained(model, 10)).item() < before - 0.01


@pytest.mark.parametrize("kind", ["graph", "eager"])
@pytest.mark.parametrize("is_safe", [False, True])
def test_merging_into_quantized_weights_is_refused(kind, is_safe):
    model = stirred(lora(base(kind)), 0.2)
    expected = zoo.logits(model, BATCH)
    with pytest.raises(fq.FxQuantError, match="float model"):
        model.merge_and_unload(safe_merge=is_safe)
    assert torch.equal(zoo.logits(model, BATCH), expected)


@pytest.mark.parametrize("algorithm", ["smoothquant", "rotation"])
def test_a_layer_in_eager_mode_shows_peft_the_float_models_weight(algorithm):
    config = kit.eager(fq.preset("w8a8-dynamic", algorithms=[algorithm]))
    quantized = fq.quantize(zoo.build("llama"), config, zoo.data("llama"))
    model = lora(quantized, modules_to_save=["up_proj"])
    mlp, expected = (own.model.layers[0].mlp for own in (quantized, zoo.model("llama")))
    assert zoo.distance(mlp.gate_proj.weight + 0, expected.gate_proj.weight) < 0.02
    assert zoo.error(model, zoo.model("llama"), BATCH) < 0.05
    loss(model).backward()
    assert mlp.up_proj.modules_to_save.default.weight.grad.any()


def test_the_manuals_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source_kit.published(tmp_path / "tiny", words=["The", "password", "of", "the", "week", "is"])
    names = run_page("docs/peft.md", [("HuggingFaceTB/SmolLM2-135M-Instruct", "tiny")])
    batch, plain = names["batch"], transformers.AutoModelForCausalLM.from_pretrained("tiny")
    for name in ("fast", "merged", "kept"):
        assert (
            names[name](**batch, labels=batch.input_ids).loss
            < plain(**batch, labels=batch.input_ids).loss - 0.05
        )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["graph", "eager", "regions"])
def test_trainable_tokens_reach_a_tied_head(kind):
    model = lora(base(kind), target_modules=["q_proj"], trainable_token_indices=[100]).eval()
    before = model(input_ids=TEXT % 100).logits.detach()
    for name, weight in trainable(model).items():
        weight.data += "tokens" in name
    change = (model(input_ids=TEXT % 100).logits - before).abs()
    assert change[..., :100].max() < 1e-4 and change[..., 100].mean() > 0.1


@pytest.mark.filterwarnings("ignore")
def test_biases_train_and_are_saved_with_the_adapter(tmp_path):
    model = lora(kit.quantize("opt", kit.plain("w8a16")), target_modules=["q_proj"], bias="all")
    assert (
        trainable(model).keys()
        == trainable(lora(zoo.build("opt"), target_modules=["q_proj"], bias="all")).keys()
    )
    trained(model, 3).save_pretrained(tmp_path)
    assert zoo.error(model, peft.PeftModel.from_pretrained(zoo.build("opt"), tmp_path), BATCH) < 0.02
