"""prepare_qat, in a user's loop and in transformers' Trainer."""

import copy

import kit
import pytest
import torch
import transformers as hf
import zoo
from torch import nn
from torch.nn import functional

import fxquant as fq

pytestmark = pytest.mark.filterwarnings("ignore::fxquant.FxQuantWarning")


def call(model, batch):
    output = (
        model(**batch) if isinstance(batch, dict) else model(*batch if isinstance(batch, tuple) else [batch])
    )
    return getattr(output, "logits", output)


def imitate(trainable, model, batches, rate=1e-3):
    optimizer = torch.optim.AdamW(trainable.parameters(), rate)
    for step, batch in enumerate(batches):
        optimizer.param_groups[0]["lr"] = rate * (1 - step / len(batches))
        functional.mse_loss(call(trainable, batch).float(), zoo.logits(model, batch)).backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("llama", "w4a8"),
        ("llama", "w4a4"),
        ("qwen3", fq.preset("fp8", kv_cache="fp8")),
        ("gpt2", "nvfp4"),
        ("mixtral", "gguf-q4_0"),
        ("t5", "mxfp4"),
        ("bert", "w8a8"),
        ("resnet", "w8a8"),
        ("depthwise", "xint8"),
        ("vit", "a16w8"),
    ],
)
def test_the_converted_model_computes_what_was_trained(name, config, tmp_path):
    model, batch = zoo.build(name).train(), zoo.batch(name, seed=5)
    state = copy.deepcopy(model.state_dict())
    trainable = fq.prepare_qat(model, config, zoo.batch(name))
    start = zoo.logits(trainable, batch)
    assert (
        model.training
        and trainable.training
        and zoo.distance(zoo.logits(fq.convert(trainable), batch), start) == 0
    )
    imitate(trainable, zoo.model(name), zoo.data(name, 3))
    quantized = fq.convert(trainable)
    assert isinstance(quantized, type(model)) and zoo.distance(zoo.logits(trainable, batch), start) > 1e-4
    assert zoo.error(quantized, trainable, batch) == zoo.error(quantized, trainable.eval(), batch) == 0
    assert all(torch.equal(x, state[key]) for key, x in model.state_dict().items())
    fq.save(quantized, tmp_path)
    assert zoo.error(fq.load(tmp_path), quantized, batch) == 0
    assert zoo.error(fq.lower(quantized), quantized, batch) < zoo.error(quantized, zoo.model(name), batch)


def test_training_beats_the_best_recipe_and_exports(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Flatten(), nn.Linear(128, 8))
    model(3 * torch.randn(64, 3, 4, 4) + 1)
    *data, test = torch.randn(300, 64, 3, 1, 1) + 0.1 * torch.randn(300, 64, 3, 4, 4)
    trainable = fq.prepare_qat(model.eval(), "w2a16", data=data[:8])
    solved = fq.quantize(model, "w2a16", data[:8])
    assert zoo.error(trainable, solved, test) == 0
    imitate(trainable, model, data, 2e-4)
    assert zoo.error(fq.convert(trainable), model, test) < 0.98 * zoo.error(solved, model, test)
    fq.export(fq.convert(trainable), tmp_path / "model.onnx")


def test_scales_and_weights_take_gradients_unless_the_user_froze_them():
    model = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4))
    model[0].weight.requires_grad_(False)
    trainable = fq.prepare_qat(model, "w8a8", x := torch.randn(16, 32))
    imitate(trainable, model, [x])
    first = fq.prepare_qat(model, "w8a8", x).state_dict()
    moved = {name for name, value in trainable.state_dict().items() if not torch.equal(value, first[name])}
    assert {"weights.w_2_weight", "weight_params.w_2_weight.shifts.scale"} <= moved
    assert any(name.startswith("activation_params") for name in moved)
    assert not any("0_weight" in name for name in moved)


def test_a_state_dict_and_a_copy_carry_all_that_was_learned():
    model, batch = zoo.model("bert"), zoo.batch("bert", seed=3)
    trainable, other = (fq.prepare_qat(model, "w8a8", zoo.batch("bert", seed=seed)) for seed in (1, 2))
    twin, start = copy.deepcopy(trainable), zoo.logits(trainable, batch)
    imitate(twin, model, zoo.data("bert", 2))
    assert torch.equal(zoo.logits(trainable, batch), start) and zoo.error(twin, trainable, batch) > 0
    other.load_state_dict(twin.state_dict())
    solved = fq.prepare_qat(model, fq.preset("w8a8", algorithms=["gptq"]), data=zoo.data("bert"))
    with pytest.raises(fq.InputError, match="prepared in another way"):
        other.load_state_dict(solved.state_dict())
    assert zoo.error(fq.convert(other), twin, batch) == zoo.error(fq.convert(twin), twin, batch) == 0


def test_a_state_dict_carries_what_smoothing_took_from_the_data():
    model, config = nn.Sequential(nn.GELU(), nn.Linear(32, 8)), fq.preset("w8a8", algorithms=["smoothquant"])
    data = torch.randn(2, 4, 64, 32) * torch.rand(2, 1, 1, 32)
    first, second = (fq.prepare_qat(model, config, data=list(batches)) for batches in data)
    second.load_state_dict(first.state_dict())
    assert zoo.error(fq.convert(second), first, data[0, 0]) == 0


@pytest.mark.parametrize(
    ("name", "config", "options"),
    [("llama", fq.preset("nvfp4", target="compressed-tensors"), {}), ("bert", "w4a8", {"bf16": True})],
)
def test_trainer_trains_saves_and_resumes(name, config, options, tmp_path):
    ids = zoo.tokens(8, 12)
    labels = ids if name == "llama" else ids[:, 0] % 2
    rows = [{"input_ids": x, "labels": y, "text": "unused"} for x, y in zip(ids, labels, strict=True)]

    def trainer(trainable):
        arguments = hf.TrainingArguments(
            tmp_path,
            max_steps=8,
            save_steps=4,
            learning_rate=2e-3,
            per_device_train_batch_size=4,
            gradient_accumulation_steps=2,
            use_cpu=True,
            report_to=[],
            disable_tqdm=True,
            **options,
        )
        return hf.Trainer(trainable, arguments, train_dataset=rows, eval_dataset=rows)

    first, second = (trainer(fq.prepare_qat(zoo.model(name), config, zoo.batch(name))) for _ in range(2))
    before = first.evaluate()["eval_loss"]
    first.train()
    assert first.evaluate()["eval_loss"] < 0.9 * before
    second.train(resume_from_checkpoint=str(tmp_path / "checkpoint-4"))
    assert kit.same_codes(fq.convert(first.model), fq.convert(second.model))


@pytest.mark.parametrize(
    ("build", "labels"),
    [
        (lambda: zoo.model("bert"), torch.tensor([0, 1])),
        (lambda: hf.BertForTokenClassification(zoo.model("bert").config), zoo.tokens() % 2),
        (lambda: hf.BertForMaskedLM(zoo.model("bert").config), zoo.tokens()),
        (lambda: zoo.model("resnet"), torch.tensor([3, 7])),
        (lambda: zoo.model("llama"), zoo.tokens()),
    ],
)
def test_labels_give_the_float_models_loss(build, labels):
    model = build().eval()
    batch = {"pixel_values": zoo.images()[0]} if "ResNet" in type(model).__name__ else zoo.text_batch()
    ours, theirs = (x(**batch, labels=labels) for x in (fq.prepare_qat(model, "w8a16", batch), model))
    assert ours.loss.item() == ours[0].item() == pytest.approx(theirs.loss.item(), rel=0.02)


def test_what_cannot_be_trained_or_converted_is_refused():
    model, x = nn.Linear(32, 4), torch.randn(4, 32)
    with pytest.raises(fq.ConfigError, match="eager"):
        fq.prepare_qat(model, fq.preset("w4a16", eager=True), x)
    with pytest.raises(fq.DataError, match="gptq learns from data"):
        fq.prepare_qat(model, fq.preset("w4a16", algorithms=["gptq"]), x)
    trainable = fq.prepare_qat(model, "w4a16", x)
    with pytest.raises(fq.InputError, match="float32"):
        trainable.half()
    next(trainable.parameters()).data.fill_(torch.nan)
    with pytest.raises(fq.InputError, match="NaN"):
        fq.convert(trainable)
