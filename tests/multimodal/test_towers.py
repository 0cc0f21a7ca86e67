"""Language models that see or hear: their towers, their calibration, and their results with a picture or a sound."""

import collections
import dataclasses

import data_kit
import export_kit
import kit
import pytest
import source_kit
import torch
import transformers as hf
import zoo
from multimodal_kit import build, generation_error
from torch import nn

import fxquant as fq
from fxquant.frontends.torch import general, tracing
from fxquant.ir.annotations import is_inside
from fxquant.models.towers import towers_of
from fxquant.regions import prepared
from fxquant.regions.module import runs_of

pytestmark = pytest.mark.filterwarnings("ignore::fxquant.FxQuantWarning")
LLAVAS = ("model.vision_tower", "model.multi_modal_projector")
CHAT = [
    {
        "role": "user",
        "content": [{"type": "image", "image": data_kit.PICTURES[0]}, {"type": "text", "text": "w4"}],
    }
]


def formats(report, towers):
    """Of the towers' quantized linear layers."""
    layers = [x for x in report.layers if is_inside(x.name, towers) and x.kind == "linear"]
    return {x.weight.split()[0] for x in layers} - {"float"}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ("LlavaConfig", LLAVAS),
        ("Idefics3Config", ("model.vision_model", "model.connector")),
        ("Qwen2_5_VLConfig", ("model.visual",)),
        ("FuyuConfig", ("model.vision_embed_tokens",)),
        ("GitConfig", ("git.image_encoder",)),
        ("MptConfig", ()),
    ],
)
def test_towers_are_found_from_the_modules(config, expected):
    config = getattr(hf, config)()
    auto = hf.AutoModelForImageTextToText if expected else hf.AutoModelForCausalLM
    with torch.device("meta"):
        assert towers_of(auto.from_config(config)) == expected


@pytest.mark.parametrize("name", ["smolvlm", "qwen3_vl", "qwen2_audio"])
def test_by_default_the_towers_stay_float_and_every_form_generates(name, tmp_path, recwarn):
    model, chat = build(name)
    quantized, towers = fq.quantize(model, "w8a16", [chat(0), chat(1)]), towers_of(model)
    assert "a tower, in float" in str(report := fq.inspect(quantized)) and not formats(report, towers)
    fq.save(quantized, tmp_path / "saved")
    loaded, new = fq.load(tmp_path / "saved"), chat(2)
    for other in (quantized, fq.lower(loaded)):
        assert 0 < generation_error(other, model, new) < 0.03
    assert not [warning for warning in recwarn if warning.category is fq.FxQuantWarning]
    for tower in towers:
        torch.testing.assert_close(
            *(x.get_submodule(tower).state_dict() for x in (loaded, model)), rtol=0, atol=0
        )


def test_a_tower_whose_blocks_fail_alike_is_cut_up_quickly_and_exported(tmp_path, monkeypatch):
    model, chat = build("qwen2_vl", depth=4)
    traced, capture = collections.Counter(), fq.frontends.capture_part

    def counting(module, calls, **how):
        traced[type(module).__name__] += 1
        return capture(module, calls, **how)

    monkeypatch.setattr(fq.frontends, "capture_part", counting)
    config = fq.preset("w4a16", tower="same", algorithms=[])
    quantized = fq.quantize(model, config, [chat(0)])
    report = fq.inspect(quantized)
    assert traced["Qwen2VLVisionBlock"] == 3 and report.quantized_fraction > 0.95
    assert formats(report, towers_of(model)) == {"uint4"} and "layers quantized" in str(report)
    fq.export(quantized, tmp_path, "compressed-tensors")
    reloaded = export_kit.reload_here("compressed-tensors", (tmp_path, chat(1))) or export_kit.absent(
        "compressed-tensors"
    )
    assert zoo.distance(reloaded.logits, zoo.logits(quantized, chat(1))) < 1e-3


@pytest.mark.parametrize("eager", [False, True])
def test_the_choice_holds_with_no_picture(eager):
    for tower, expected in ((None, set()), ("w8a16", {"int8"})):
        model, _ = build("llava")
        config = fq.preset("w4a16", tower=tower, algorithms=[], eager=eager)
        for report in (fq.plan(model, config), fq.inspect(fq.quantize(model, config))):
            assert formats(report, LLAVAS) == expected


def test_a_name_rule_reaches_into_a_float_tower():
    model, chat = build("llava")
    config = kit.plain("w8a16")
    config = dataclasses.replace(
        config, layer_quant_config={"*projector.linear_1": config.global_quant_config}
    )
    quantized = fq.quantize(model, config, [chat(0)])
    assert [path for path in runs_of(quantized) if is_inside(path, LLAVAS)] == [LLAVAS[1]]


def test_a_choice_that_cannot_hold_is_refused(tmp_path):
    with pytest.raises(fq.ConfigError, match="float, same, and a preset"):
        fq.preset("w4a16", tower="half")
    with pytest.raises(fq.ConfigError, match="no causal language model with a tower"):
        fq.quantize(source_kit.llama(), fq.preset("w8a16", tower="float"))
    model, chat = build("llava")
    model.model.language_model.register_forward_pre_hook(lambda *_: pytest.fail("It was run first."))
    for step in (fq.prepare, fq.plan):
        with pytest.raises(fq.ConfigError, match="KV cache needs one graph"):
            step(model, fq.preset("w8a16", kv_cache="fp8"), chat(0))
    with pytest.raises(fq.ConfigError, match="'onnx' needs one graph"):
        fq.prepare(model, fq.preset("w8a16", target="onnx"), chat(0))
    with pytest.raises(fq.DataError, match="Search on text alone"):
        fq.search(model, None, [chat(0)], base="w4a16", bits=5)
    with pytest.raises(fq.ConfigError, match="no picture or sound"):
        fq.prepare(model, fq.preset("w8a16", tower="same"), regions=False)
    model.save_pretrained(tmp_path / "float")
    with pytest.raises(fq.ConfigError, match="towers' layers"):
        fq.quantize_files(tmp_path / "float", fq.preset("w8a16", tower="same"), tmp_path / "out")


@pytest.mark.parametrize("tower", ["float", "w8a16"])
def test_calibration_runs_a_tower_once_a_picture_and_ends_runs_early(tower, monkeypatch):
    model, chat = build("llava")
    ready = fq.prepare(model, fq.preset("w4a16", tower=tower), chat(0))
    fq.calibrate(ready, [chat(seed) for seed in range(5)])
    runs, attach = collections.Counter(), prepared.Results.attach

    def counting(results, module, version):
        forward = module.forward
        if "Vision" in type(module).__name__:
            vars(module)["forward"] = lambda *args, **kwargs: (
                runs.update([version]) or forward(*args, **kwargs)
            )
        attach(results, module, version)

    monkeypatch.setattr(prepared.Results, "attach", counting)
    quick = fq.convert(ready)
    assert list(runs.values()) == [5] * (1 if tower == "float" else 2)
    monkeypatch.setattr(prepared.Results, "attach", lambda *_: None)
    ready.counts = type("Forgetful", (dict,), {"setdefault": lambda *_: None})()
    torch.testing.assert_close(quick.state_dict(), fq.convert(ready).state_dict(), rtol=0, atol=0)


def test_a_model_that_has_been_used_loads_without_its_float_self(tmp_path):
    """transformers leaves hooks in the tower."""
    model, chat = build("llava")
    model(**chat(0))
    fq.save(fq.quantize(model, "w8a16", [chat(0)]), tmp_path)
    assert 0 < generation_error(fq.load(tmp_path), model, chat(1)) < 0.03


def test_a_whole_processor_is_example_enough():
    model, processor = data_kit.llava()
    ready = fq.prepare(model, "w4a16", processor=processor)
    stepwise = fq.convert(fq.calibrate(ready, [CHAT]))
    at_once = fq.quantize(model, "w4a16", [CHAT], processor=processor)
    torch.testing.assert_close(stepwise.state_dict(), at_once.state_dict(), rtol=0, atol=0)


def test_a_processor_does_not_stand_in_the_way_of_a_quantized_cache():
    model, processor = data_kit.llava()
    ready = fq.prepare(model, fq.preset("w8a16", kv_cache="fp8_dynamic"), processor=processor)
    with pytest.raises(fq.DataError, match=r"give fq\.prepare an example with one"):
        fq.calibrate(ready, [CHAT])


class Block(nn.Linear):
    def __init__(self, longest):
        super().__init__(8, 8)
        self.longest = longest

    def forward(self, x):
        if type(x) is torch.Tensor:
            Block.seen[self] += len(x)
        return super().forward(x) * (2 if self.longest and x.shape[1] > self.longest else 1)


class Stack(nn.Module):
    def __init__(self, longest):
        super().__init__()
        self.blocks = nn.ModuleList([*(Block(None) for _ in range(3)), Block(longest)])

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def test_a_towers_sizes_are_tried_on_one_block_unless_another_tests_them():
    def capture(longest, is_costly):
        model, Block.seen = Stack(longest).eval(), collections.Counter()
        with tracing.capturing(model):
            program = general.capture_module(model, [torch.randn(9, 12, 8)], {}, is_costly=is_costly)
        return program.signature, Block.seen[model.blocks[-1]]

    (whole, many), (thin, few) = capture(None, False), capture(None, True)
    assert thin == whole and few == 9 + 5 * 2 < many / 2
    with pytest.raises(fq.CaptureError, match="branches on a size"):
        capture(20, True)
