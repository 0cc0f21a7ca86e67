"""Sources that are quantized already stand for the floats that independent code decodes them to, or are refused."""

import json
import shutil
import types

import kit
import pytest
import quantized_kit as quantized
import source_kit as sources
import torch
import transformers as hf
import zoo
from click.testing import CliRunner
from safetensors.torch import load_file

import fxquant as fq
from fxquant.cli import main
from fxquant.models import checkpoint, pretrained, shards
from fxquant.models.prequantized import matrices
from fxquant.models.prequantized.decoding import decoded
from fxquant.runs import paging

pytestmark = pytest.mark.filterwarnings("ignore::fxquant.FxQuantWarning")
PLAIN = kit.plain("w4a16")
needs_their_decoder = pytest.mark.skipif(
    hf.__version__.startswith("5.16."),
    reason="This version's own FP8 dequantizer, the reference here, raises.",
)
INT4 = {"num_bits": 4, "strategy": "group", "group_size": 16}
FP8 = {"num_bits": 8, "type": "float"}
WHOLE = 1 << 20


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(matrices, "_VALUES_AT_ONCE", 700)  # runs of rows then end inside blocks
    torch.manual_seed(0)
    return sources.published(tmp_path / "source")


def floats_in(folder):
    weights = checkpoint.weights_in(str(folder), None).weights
    return {name: decoded(weight, torch.float32) for name, weight in weights.items()}


def settings_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def edit_settings(folder, **fields):
    sources.edit_config(folder, quantization_config=settings_of(folder) | fields)


def float_twin(folder, floats):
    twin = shutil.copytree(folder, folder.with_name("twin"))
    sources.edit_config(twin, quantization_config=None)
    sources.edit_tensors(twin, lambda _: floats)
    return twin


@pytest.mark.parametrize(
    "options",
    [
        {"block": (24, 48)},  # 64 columns in two blocks are 48 and 16, not 32 and 32
        {"exact": True, "scale_fmt": "ue8m0"},
        {"exact": True, "store": lambda x: x.to(torch.float8_e8m0fnu), "suffix": "scale"},
        {
            "exact": True,
            "store": lambda x: (x.log2() + 127).byte(),
            "block": (1, 32),
            "quant_method": "mxfp8",
        },
        {
            "block": (WHOLE, WHOLE),
            "store": torch.squeeze,
            "suffix": "weight_scale",
            "weight_block_size": None,
        },
        {
            "block": (1, WHOLE),
            "suffix": "weight_scale",
            "weight_block_size": None,
            "quant_method": "fbgemm_fp8",
        },
        {"block": (1, WHOLE), "store": torch.flatten, "weight_block_size": None},
    ],
)
def test_fp8_is_decoded_as_naive_code_does(folder, options):
    expected = quantized.in_fp8(folder, **options)
    assert sources.same_tensors(floats_in(folder), expected)


@pytest.mark.parametrize(
    "weights",
    [
        INT4,
        INT4 | {"symmetric": False},
        INT4 | {"num_bits": 3, "symmetric": False},
        {"num_bits": 8, "strategy": "channel", "symmetric": False},
        FP8 | {"strategy": "tensor"},
        FP8 | {"strategy": "channel"},
        FP8 | {"strategy": "block", "block_structure": [24, 48]},
        INT4 | {"type": "float", "strategy": "tensor_group", "scale_dtype": torch.float8_e4m3fn},
        INT4 | {"type": "float", "group_size": 32, "scale_dtype": torch.uint8},
        FP8 | {"strategy": "group", "group_size": 32, "scale_dtype": torch.uint8},
    ],
)
def test_compressed_tensors_is_decoded_as_its_library_does(folder, weights):
    expected, found = quantized.in_compressed_tensors(folder, weights), floats_in(folder)
    assert found.keys() == expected.keys()
    for name, theirs in expected.items():  # it computes some in bfloat16
        torch.testing.assert_close(
            found[name].to(theirs), theirs, atol=0, rtol=2 * torch.finfo(theirs.dtype).eps
        )


def test_columns_follow_their_g_idx(folder):
    expected = quantized.in_compressed_tensors(folder, INT4 | {"symmetric": False})
    settings = settings_of(folder)
    settings["config_groups"]["group_0"]["weights"]["actorder"] = "group"
    edit_settings(folder, **settings)
    with pytest.raises(fq.LoadError, match="do not have the shapes"):
        floats_in(folder)

    def shuffled(tensors):
        for name in [key.removesuffix("_packed") for key in tensors if key.endswith("_packed")]:
            order, shifts = torch.randperm(expected[name].shape[1]), torch.arange(0, 32, 4)
            fields = (tensors[f"{name}_packed"].long()[..., None] >> shifts & 15).flatten(1)[:, order]
            tensors[f"{name}_packed"] = (fields.unflatten(1, (-1, 8)) << shifts).sum(-1).int()
            tensors[f"{name}_g_idx"], expected[name] = (order // 16).int(), expected[name][:, order]
        return tensors

    sources.edit_tensors(folder, shuffled)
    assert sources.same_tensors(floats_in(folder), expected)


def test_weights_that_are_stored_as_floats_stay_as_they_are(folder):
    expected = floats_in(folder)
    sources.edit_tensors(
        folder, lambda own: own | {"model.layers.0.mlp.up_proj.weight_scale": torch.rand(96, 4)}
    )
    groups = {"a": {"weights": INT4, "targets": ["Linear"]}}
    settings = {"quant_method": "compressed-tensors", "format": "dense", "config_groups": groups}
    sources.edit_config(folder, quantization_config=settings)
    assert sources.same_tensors(floats_in(folder), expected)
    assert "rounding of weights (dropped" in str(checkpoint.weights_in(str(folder), None).events[1])
    edit_settings(folder, format="int-quantized")  # they may then be codes that were cast
    with pytest.raises(fq.LoadError, match="up_proj"):
        floats_in(folder)


def test_mxfp4_experts_load_as_transformers_decodes_them(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    fields = zoo.DECODER | {"num_hidden_layers": 1, "intermediate_size": 96, "head_dim": 16}
    config = hf.GptOssConfig(**fields, num_local_experts=3, num_experts_per_tok=2)
    stored = quantized.in_mxfp4(sources.published(tmp_path, hf.GptOssForCausalLM(config)))
    state = shards.load(tmp_path, paging.Scratch()).state_dict()
    for name in ("model.layers.0.mlp.experts.gate_up_proj", "model.layers.0.mlp.experts.down_proj"):
        theirs = convert_moe_packed_tensors(stored[f"{name}_blocks"], stored[f"{name}_scales"])
        assert torch.equal(state[name], theirs.float())


@needs_their_decoder
def test_experts_are_decoded_and_stacked_as_transformers_does(tmp_path, monkeypatch):
    monkeypatch.setattr(paging, "SMALLEST_PAGED", 64)
    config = hf.MixtralConfig(**zoo.DECODER | {"num_hidden_layers": 1}, num_local_experts=3)
    quantized.in_fp8(sources.published(tmp_path, hf.MixtralForCausalLM(config)), (16, 16))
    options = hf.FineGrainedFP8Config(dequantize=True)
    theirs = hf.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=options).state_dict()
    streamed = shards.load(tmp_path, paging.Scratch())
    assert all(paging.is_paged(weight) for weight in streamed.parameters())
    for model in (streamed, pretrained.load(tmp_path)):
        assert sources.same_tensors(model.state_dict(), theirs)


def test_the_output_is_that_of_the_float_twin_and_the_report_says_what_was_dropped(folder, tmp_path):
    sources.edit_tensors(folder, lambda own: own | {"model.layers.1.eh_proj.weight": torch.randn(64, 128)})
    twin = float_twin(folder, quantized.in_fp8(folder, activation_scheme="static"))
    scales = {
        f"model.layers.0.self_attn.{name}": torch.ones(()) for name in ("q_proj.input_scale", "k_scale")
    }
    sources.edit_tensors(folder, lambda own: own | scales)
    results = {
        path: fq.quantize(path, kit.plain("w4a16", target="compressed-tensors")) for path in (folder, twin)
    }
    for path, result in results.items():
        fq.export(result, path / "out", "compressed-tensors")
    assert sources.snapshot(folder / "out") == sources.snapshot(twin / "out")
    assert "model.layers.1.eh_proj.weight" in load_file(folder / "out" / "model.safetensors")
    fq.save(results[folder], tmp_path / "saved")
    loaded = fq.load(tmp_path / "saved")
    assert not hasattr(loaded.config, "quantization_config")
    for fact in (
        "by fp8, to fp8 per block of 32 x 48: 8 weights",
        "rounding of activations",
        "and 1 more (dropped",
    ):
        assert fact in str(fq.inspect(loaded))
    assert "decoding it takes up to" in str(fq.plan(folder, PLAIN))
    assert fq.plan(folder, PLAIN).nbytes == fq.plan(twin, PLAIN).nbytes


def test_the_command_line_quantizes_it_and_scores_against_it(folder, tmp_path):
    twin = float_twin(folder, quantized.in_compressed_tensors(folder, FP8 | {"strategy": "channel"}, FP8))
    (tmp_path / "text.txt").write_text("a b c b a " * 40)
    command = ["quantize", str(folder), "--algorithms", "none", "--no-verify", "-o", str(tmp_path / "out")]
    assert "quantized already by compressed-tensors" in CliRunner().invoke(main, command).output
    command = [
        "eval",
        str(tmp_path / "out"),
        "--data",
        str(tmp_path / "text.txt"),
        "--no-speed",
        "--no-lower",
    ]
    own, other = (CliRunner().invoke(main, [*command, *more]) for more in ([], ["--reference", str(twin)]))
    assert own.exit_code == 0 and "KL" in own.stdout and own.stdout == other.stdout


def test_eager_mode_and_a_config_inside_the_text_config(tmp_path):
    folder = sources.published(tmp_path, sources.vision_language_model())
    expected, config = quantized.in_fp8(folder), json.loads((folder / "config.json").read_text())
    inner = config["text_config"] | {"quantization_config": config["quantization_config"]}
    sources.edit_config(folder, quantization_config=None, text_config=inner, dtype=None)
    assert sources.same_tensors(floats_in(folder), expected)
    model = fq.quantize(folder, kit.eager(PLAIN))
    assert "quant_method" not in model.config.to_json_string()


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"quant_method": "awq"}, "the method 'awq'"),
        ({"quant_method": None}, "the method 'None'"),
        ({"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity"),
        (
            {"transform_config": {"config_groups": {"r4": {"apply": [{"location": "input"}]}}}},
            "online transform 'r4'",
        ),
        ({"config_groups": {"a": {"weights": INT4, "format": "marlin-24"}}}, "marlin-24"),
        ({"config_groups": {"a": {"weights": {"strategy": "block"}}}}, "cannot be read"),
    ],
)
def test_what_cannot_be_decoded_is_refused_from_its_config(folder, fields, cause):
    settings = {"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": INT4}}}
    sources.edit_config(folder, quantization_config=settings | fields)
    (folder / "model.safetensors").unlink()
    for entry in (fq.quantize, fq.plan):
        with pytest.raises(fq.LoadError, match=cause):
            entry(folder, PLAIN)


@pytest.mark.parametrize(
    "damage",
    [
        lambda own, name: own.pop(f"{name}_scale_inv"),
        lambda own, name: own.update({f"{name}_scale_inv": own[f"{name}_scale_inv"].T.contiguous()}),
        lambda own, name: own.update({name: own[name].bfloat16()}),
        lambda own, name: own.update({f"{name}_blocks": torch.zeros(2, 4, 2, 16, dtype=torch.uint8)}),
        lambda own, name: own.update({f"{name}_scale": own[f"{name}_scale_inv"].clone()}),
    ],
)
def test_codes_and_scales_that_do_not_belong_together_are_refused(folder, damage):
    quantized.in_fp8(folder)
    sources.edit_tensors(folder, lambda own: (damage(own, "model.layers.0.mlp.up_proj.weight"), own)[1])
    with pytest.raises(fq.LoadError, match="cannot be decoded.*up_proj"):
        fq.quantize(folder, PLAIN)


def test_codes_with_no_config_and_lost_zero_points_are_refused(folder):
    other = sources.published(folder.with_name("other"))
    quantized.in_fp8(folder)
    sources.edit_config(folder, quantization_config=None)
    for config in (PLAIN, kit.eager(PLAIN)):
        with pytest.raises(fq.LoadError, match="has no quantization_config"):
            fq.quantize(folder, config)
    quantized.in_compressed_tensors(other, INT4 | {"symmetric": False})
    sources.edit_tensors(other, lambda own: {name: x for name, x in own.items() if "zero_point" not in name})
    with pytest.raises(fq.LoadError, match="cannot be decoded"):
        fq.quantize(other, PLAIN)


def test_a_disk_that_is_too_small_is_refused_before_any_decoding(folder, monkeypatch):
    needed = sum(x.nbytes for name, x in quantized.in_fp8(folder).items() if quantized.is_layer(name, x))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=needed))
    shards.load(folder, paging.Scratch())
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=needed - 1))
    monkeypatch.delattr(matrices.StoredWeight, "pieces")
    with pytest.raises(fq.DiskError, match="Decoding the quantized source needs"):
        fq.quantize(folder, PLAIN)


def test_a_model_that_was_loaded_quantized_is_refused(folder):
    other = sources.published(folder.with_name("other"))
    quantized.in_compressed_tensors(folder, INT4)
    quantized.in_fp8(other, quant_method="novel")  # transformers then casts the codes, and drops their scales
    for path in (folder, other):
        model = hf.AutoModelForCausalLM.from_pretrained(path)
        for config in (PLAIN, kit.eager(PLAIN)):
            with pytest.raises(fq.LoadError, match="Pass its folder or hub name"):
                fq.quantize(torch.nn.Sequential(model), config)


@pytest.mark.parametrize(("block", "is_misread"), [((16, 16), False), ((16, 48), True)])
@needs_their_decoder
def test_a_model_that_transformers_decoded_is_compared_with_its_files(folder, block, is_misread):
    quantized.in_fp8(folder, block)
    options = hf.FineGrainedFP8Config(dequantize=True)
    result = fq.quantize(hf.AutoModelForCausalLM.from_pretrained(folder, quantization_config=options), PLAIN)
    assert any("misread" in event.detail for event in kit.events(result, "source", "fallback")) == is_misread
    assert ("tokenizer.json" in result.program.carried.files) != is_misread
    assert not result.program.carried.extras
