"""All of the source reaches a checkpoint, or the export is refused."""

import copy
import dataclasses
import json

import export_kit as kit
import pytest
import torch
import transformers as hf
import zoo
from safetensors.torch import load_file, save_file

import fxquant as fq
from fxquant.ir.program import Carried

FORMAT = "compressed-tensors"
TEXT = zoo.DECODER | {"num_hidden_layers": 1, "head_dim": 16, "initializer_range": 0.1}
VISION = zoo.ENCODER | {"num_hidden_layers": 1, "image_size": 16, "patch_size": 4}
IMAGE_TOKEN = zoo.VOCAB - 1
MODES = pytest.mark.parametrize("mode", ["fx_graph_mode", "eager_mode"])

pytestmark = pytest.mark.filterwarnings("ignore::fxquant.FxQuantWarning")


def config_for(mode, preset="w8a16", **options):
    return dataclasses.replace(fq.preset(preset, algorithms=[], **options), quant_mode=mode)


def gemma3():
    config = hf.Gemma3Config(
        text_config=TEXT, vision_config=VISION, mm_tokens_per_image=4, image_token_index=IMAGE_TOKEN
    )
    model = hf.Gemma3ForConditionalGeneration(config)
    model.model.multi_modal_projector.mm_input_projection_weight.data.normal_(std=0.1)
    return model, torch.randn(1, 3, 16, 16)


def idefics3():
    config = hf.Idefics3Config(
        text_config=TEXT, vision_config=VISION, image_token_id=IMAGE_TOKEN, pad_token_id=0
    )
    return hf.Idefics3ForConditionalGeneration(config), torch.randn(1, 1, 3, 16, 16)


@MODES
@pytest.mark.parametrize("build", [gemma3, idefics3])
def test_a_vision_model_still_sees(tmp_path, mode, build):
    model, image = build()
    model.eval().save_pretrained(tmp_path / "float")
    source = hf.AutoModelForImageTextToText.from_pretrained(tmp_path / "float")
    fq.export(fq.quantize(source, config_for(mode, target=FORMAT)), tmp_path / "out", FORMAT)
    inputs = {"input_ids": torch.tensor([[1, *[IMAGE_TOKEN] * 4, 7, 8, 9]]), "pixel_values": image}
    reloaded = kit.reload_here(FORMAT, (tmp_path / "out", inputs)) or kit.absent(FORMAT)
    assert reloaded.facts == {"missing_keys": [], "unexpected_keys": []}
    expected, blind = zoo.logits(model, inputs), zoo.logits(model, inputs | {"pixel_values": -image})
    assert zoo.distance(reloaded.logits, expected) < zoo.distance(blind, expected) / 10
    if mode == "fx_graph_mode":
        before, after = (load_file(tmp_path / name / "model.safetensors") for name in ("float", "out"))
        tower = [name for name in before if "vision" in name]
        assert tower and all(torch.equal(before[name], after[name]) for name in tower)


def test_a_model_that_lost_its_tower_is_refused(tmp_path):
    quantized = fq.quantize(gemma3()[0].eval(), config_for("fx_graph_mode"))
    quantized.program.carried = Carried()  # as in the first version of the saved format
    with pytest.raises(fq.ExportError, match="lacks model.vision_tower"):
        fq.export(quantized, tmp_path, FORMAT, verify=False)


@pytest.fixture(scope="module")
def with_draft_layer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("secret-client")
    kit.model("llama").save_pretrained(folder)
    kit.tokenizer().save_pretrained(folder)
    draft = {"model.layers.1.eh_proj.weight": torch.randn(64, 128).half(), "mtp.norm.weight": torch.randn(64)}
    save_file(load_file(folder / "model.safetensors") | draft, folder / "model.safetensors", {"format": "pt"})
    return folder, draft


@MODES
def test_tensors_that_the_class_does_not_load_travel_unchanged(tmp_path, with_draft_layer, mode):
    folder, draft = with_draft_layer
    quantized = fq.quantize(folder, config_for(mode))
    for format, key in ((FORMAT, "ignore"), ("quark", "exclude")):
        out = tmp_path / format
        fq.export(quantized, out, format)
        tensors = load_file(out / "model.safetensors")
        assert all(torch.equal(tensors[n], x) and tensors[n].dtype is x.dtype for n, x in draft.items())
        assert (
            "model.layers.1.eh_proj"
            in json.loads((out / "config.json").read_text())["quantization_config"][key]
        )
        assert (out / "tokenizer.json").read_bytes() == (folder / "tokenizer.json").read_bytes()
        assert not any(b"secret-client" in file.read_bytes() for file in out.iterdir())
    with pytest.raises(fq.ExportError, match="no place for the source's"):
        fq.export(quantized, tmp_path / "model.gguf")


@MODES
def test_gguf_refuses_them_before_the_work(with_draft_layer, mode):
    with pytest.raises(fq.ConfigError, match="no place for the source's"):
        fq.quantize(with_draft_layer[0], config_for(mode, "gguf-q4_0"))


def test_an_eager_models_buffers_are_written(tmp_path):
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
    config = hf.Glm4MoeConfig(**TEXT, **experts, moe_intermediate_size=32, first_k_dense_replace=0)
    model = hf.Glm4MoeForCausalLM(config).eval()
    bias = model.model.layers[0].mlp.gate.e_score_correction_bias.normal_()
    fq.export(fq.quantize(model, config_for("eager_mode")), tmp_path, "quark")
    assert torch.equal(
        load_file(tmp_path / "model.safetensors")["model.layers.0.mlp.gate.e_score_correction_bias"], bias
    )


@MODES
def test_a_part_of_a_quantized_model_cannot_save(tmp_path, mode):
    model = fq.ModelQuantizer(config_for(mode)).quantize_model(kit.build("llama"))
    for saver in (model.model, copy.deepcopy(model).model):
        with pytest.raises(fq.ExportError, match=r"fq\.export"):
            saver.save_pretrained(tmp_path / "out")
    assert list(tmp_path.iterdir()) == []


def test_the_model_around_a_quantized_part_cannot_save_either(tmp_path):
    model = kit.build("llama")
    fq.quantize(model.model.layers[0].mlp, config_for("eager_mode"))
    with pytest.raises(fq.ExportError, match="save_pretrained"):
        model.save_pretrained(tmp_path)
    assert model.state_dict() and not list(tmp_path.glob("*.safetensors"))


def test_an_eager_models_tower_is_run_on_its_example(tmp_path):
    model, image = gemma3()
    model.model.multi_modal_projector.register_forward_hook(lambda module, args, output: output * 1.1)
    example = {"input_ids": torch.tensor([[1, *[IMAGE_TOKEN] * 4, 7]]), "pixel_values": image}
    quantized = fq.quantize(model.eval(), config_for("eager_mode"), example_inputs=example)
    with pytest.raises(fq.ExportError, match="other results"):
        fq.export(quantized, tmp_path, "quark")


def test_a_conversion_that_fails_leaves_saving_allowed(tmp_path):
    model = kit.build("llama")
    prepared = fq.prepare(model, config_for("eager_mode", "w8a8"))
    fq.calibrate(prepared, [kit.BATCH])
    model.model.norm.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fq.convert(prepared)
    model.save_pretrained(tmp_path)
    assert (tmp_path / "model.safetensors").exists()


class OwnModel(hf.PreTrainedModel):
    config_class = hf.PreTrainedConfig
    main_input_name = "x"

    def __init__(self):
        super().__init__(hf.PreTrainedConfig())
        self.used, self.unused = torch.nn.Linear(32, 8), torch.nn.Linear(8, 8)
        self.register_buffer("shift", torch.randn(2, 8))

    def forward(self, x):
        return self.used(x)[:, None] + self.shift


@MODES
def test_a_class_outside_transformers_keeps_every_tensor_and_is_not_run(tmp_path, mode):
    model = OwnModel().eval()
    quantized = fq.quantize(model, config_for(mode, exclude="unused"), example_inputs=torch.randn(3, 32))
    check = fq.export(quantized, tmp_path, FORMAT).check
    assert check.error is None and "not run" in check.reason
    tensors = load_file(tmp_path / "model.safetensors")
    assert torch.equal(tensors["shift"], model.shift) and torch.equal(
        tensors["unused.weight"], model.unused.weight
    )
