"""diffusers' pipelines and models, against the float ones."""

import copy
import functools
import json

import diffusers
import diffusion_kit as tiny
import kit
import onnxruntime
import pytest
import torch
from diffusion_kit import PROMPTS, picture
from docs_kit import run_page

import fxquant as fq
from fxquant import libraries
from fxquant.analysis.layers import find_layers
from fxquant.calibration.strays import Strays
from fxquant.frontends import capture
from fxquant.workflow.survey import survey

IN_PYTHON = ".*own Python"  # the warning of a call that the graph did not take
pytestmark = pytest.mark.filterwarnings("ignore::fxquant.FxQuantWarning", f"error:{IN_PYTHON}")
STEPS = {"num_inference_steps": 4}
RUNS = [{"prompt": prompt} | STEPS for prompt in PROMPTS[:2]]


def error(got, expected):
    return float((got - expected).norm() / expected.norm())


def to_four_bits(x):
    step = x.abs().max() / 7
    return (x / step).round() * step


def assert_close_pictures(pipe, others, *args, **kwargs):
    """Each is several times closer to float's than that of a denoiser whose layers take 4 bits."""
    expected, control = picture(pipe, *args, **kwargs), copy.deepcopy(pipe)
    for layer in (getattr(control, "unet", None) or control.transformer).modules():
        if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d):
            layer.weight.data = to_four_bits(layer.weight.data)
            layer.register_forward_pre_hook(lambda _, inputs: to_four_bits(inputs[0]))
    limit = error(picture(control, *args, **kwargs), expected) / 4
    for other in others:
        assert 0 < error(picture(other, *args, **kwargs), expected) < limit


def with_parts(pipe, **parts):
    pipe = copy.copy(pipe)
    for name, part in parts.items():
        setattr(pipe, name, part)
    return pipe


@functools.cache
def stable_diffusion():
    """With the UNet's graph, from an example that is spelled as no pipeline does."""
    torch.manual_seed(0)
    pipe = tiny.stable_diffusion()
    return pipe, capture(pipe.unet, (torch.randn(1, 4, 8, 8), 10, torch.randn(1, 5, tiny.WIDTH)))


@pytest.fixture
def pipe():
    pipe, program = stable_diffusion()
    with kit.tracing_gives(lambda *_: program):
        yield copy.copy(pipe)


@pytest.fixture(scope="module")
def quantized():
    pipe, program = stable_diffusion()
    with kit.tracing_gives(lambda *_: program):
        return fq.quantize(pipe, "w8a8", RUNS)


def test_a_unet_pipeline_draws_floats_picture(pipe, quantized):
    assert type(pipe.unet) is diffusers.UNet2DConditionModel and not pipe.unet._forward_pre_hooks
    assert type(quantized) is type(pipe) and quantized.scheduler is not pipe.scheduler
    fast = fq.lower(quantized)
    assert_close_pictures(pipe, [quantized, fast], "a blue bird")
    with pytest.warns(fq.FxQuantWarning, match=IN_PYTHON):  # the UNet's code takes another path at odd sizes
        assert_close_pictures(pipe, [fast], "snow", height=8, width=8, latents=torch.randn(1, 4, 9, 7))
    assert_close_pictures(pipe, [fast], PROMPTS[1:], height=8, width=16, guidance_scale=1)
    report = fq.inspect(fast)
    assert report.quantized_fraction > 0.9 and any(event.outcome == "kernel" for event in report.events)
    assert {event.subject for event in report.events if event.step == "pipeline"} == {"vae", "text_encoder"}


@pytest.mark.parametrize(
    "timestep",
    [
        700,
        20.5,
        torch.tensor(3),
        torch.tensor(400.25, dtype=torch.float64),
        torch.tensor([9]),
        torch.tensor([1, 990]),
    ],
)
def test_every_spelling_of_a_call_has_floats_meaning(pipe, timestep):
    model = fq.prepare(pipe.unet, "w8a16", example_inputs=torch.zeros(1))
    call = (torch.randn(2, 4, 6, 10), timestep, torch.randn(2, 3, tiny.WIDTH))
    expected = pipe.unet(*call).sample.detach()
    model = kit.graph_of(model.original)
    (fields,) = model(*call, cross_attention_kwargs={}, added_cond_kwargs=None, return_dict=False)
    assert error(model(*call).sample, expected) < 1e-5 and error(fields, expected) < 1e-5


def test_ranges_cover_all_timesteps(pipe):
    with fq.record_calls(pipe.unet) as calls:
        pipe(PROMPTS[:2], num_inference_steps=6)
    whole, first = (fq.quantize(pipe.unet, kit.plain("w8a8"), data) for data in (calls, calls[:1]))
    each = [kit.activation_scales(fq.quantize(pipe.unet, kit.plain("w8a8"), [call])) for call in calls[2::3]]
    assert all((kit.activation_scales(whole) >= 0.999 * scales).all() for scales in each)
    assert (kit.activation_scales(whole) > 1.2 * kit.activation_scales(first)).any()
    expected = pipe.unet(**calls[-1])[0].detach()
    assert error(whole(**calls[-1])[0], expected) < 0.8 * error(first(**calls[-1])[0], expected)


def test_the_first_of_a_few_timesteps_is_no_stray():
    strays = Strays()
    for timestep in (999.0, 1.0):
        strays.add({"timestep": torch.tensor([timestep])})
    assert strays.limits() == ({}, [])


def test_a_graph_and_a_watched_run_find_the_same_trunk():
    pipe, program = stable_diffusion()
    expected = {
        name
        for name, _ in pipe.unet.named_modules()
        if name == "conv_in" or name.endswith(("conv_shortcut", "samplers.0.conv"))
    }
    watched = [entry.layer for entry in survey(pipe.unet, None).table.layers]
    for layers in (find_layers(program).values(), watched):
        assert {layer.name: layer.role for layer in layers if layer.role} == dict.fromkeys(
            expected, fq.Role.trunk
        )


def test_a_saved_pipeline_draws_the_same(quantized, tmp_path):
    fq.save(quantized, tmp_path / "first")
    fq.load(tmp_path / "first").save_pretrained(tmp_path / "second")
    loaded = fq.load(tmp_path / "second")
    assert isinstance(loaded.unet, diffusers.UNet2DConditionModel)
    assert torch.equal(picture(loaded, "snow"), picture(quantized, "snow"))
    assert not any(tmp_path.name in path.read_text() for path in tmp_path.rglob("*.json"))

    index, config = tmp_path / "first/model_index.json", tmp_path / "first/text_encoder/config.json"
    for path, change in (
        (index, {"vae": ["this", "Model"]}),
        (index, {"_class_name": ["own", "Pipeline"]}),
        (config, {"attn_implementation": "someone/kernels"}),
    ):
        text = path.read_text()
        path.write_text(json.dumps(json.loads(text) | change))
        with pytest.raises(fq.LoadError, match=r"part of|may name code"):
            fq.load(tmp_path / "first")
        path.write_text(text)


@pytest.mark.parametrize(
    "change", [{"class": "DiffusionPipeline"}, {"class": "logging"}, {"config": "some/repo"}]
)
def test_a_blueprint_builds_only_a_model_of_diffusers(change):
    program = stable_diffusion()[1].copy()
    assert type(libraries.built_from(program)) is diffusers.UNet2DConditionModel
    program.metadata.blueprint = program.metadata.blueprint | change
    with pytest.raises((TypeError, AttributeError)):
        libraries.built_from(program)


def test_bad_data_is_named(pipe):
    for data, cause in (
        ("a cat", r"pass \[sample\]"),
        ([{"promt": "a cat"}], "sample 0"),
        ([__file__], "its lines"),
    ):
        with pytest.raises(fq.DataError, match=cause):
            fq.quantize(pipe, "w8a8", data)
    with pytest.raises(fq.DataError, match="no calibration data"):
        fq.quantize(pipe, "w8a8")


def test_the_manuals_recipe(pipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = 'DiffusionPipeline.from_pretrained("stable-diffusion-v1-5/stable-diffusion-v1-5")'
    monkeypatch.setattr(tiny, "pipe", pipe, raising=False)
    changes = [
        (source, '__import__("diffusion_kit").pipe'),
        ("20", "2"),
        ('"w8a8"', 'fq.preset("w8a8", algorithms=[])'),
    ]
    names = run_page("docs/diffusers.md", changes)
    assert all(isinstance(part, fq.QuantizedModel) for part in (names["loaded"].unet, pipe.unet, pipe.vae))
    x = torch.randn(3, 3, 12, 8)
    vae = stable_diffusion()[0].vae
    latents = vae.encode(x).latent_dist.mean.detach()
    for model in (pipe.vae, fq.lower(pipe.vae)):
        assert 0 < error(model.encode(x).latent_dist.mean, latents) < 0.03
        assert 0 < error(model.decode(latents).sample, vae.decode(latents).sample.detach()) < 0.03


def test_an_unconditional_pipeline_needs_no_data(tmp_path):
    pipe = tiny.unconditional()
    quantized = fq.quantize(pipe, kit.plain("w8a8"))
    assert_close_pictures(pipe, [fq.lower(quantized)], batch_size=3)
    assert fq.plan(pipe, "w8a8").quantized_fraction == pytest.approx(
        fq.inspect(quantized).quantized_fraction, 0.02
    )
    x = torch.randn(2, 3, 8, 8)
    assert torch.equal(quantized.unet(x, 7.9).sample, quantized.unet(x, 7).sample)  # as this class has it
    fq.export(quantized, tmp_path / "unet.onnx")
    timesteps = torch.tensor([30.0, 800.0])
    session = onnxruntime.InferenceSession(tmp_path / "unet.onnx")
    (got,) = session.run(None, {"sample": x.numpy(), "timestep": timesteps.numpy()})
    assert error(torch.from_numpy(got), pipe.unet(x, timesteps).sample.detach()) < 0.05


def test_a_prepared_pipeline_is_traced_at_its_first_call():
    pipe = tiny.dit()
    prepared = fq.prepare(pipe, "w8a8")
    with pytest.raises(fq.CaptureError, match="a run of the pipeline"):
        fq.convert(prepared)
    labels = torch.tensor([3])
    fq.calibrate(prepared.transformer, [(torch.randn(1, 4, 8, 8), torch.tensor([5]), labels)])
    fq.calibrate(prepared, [{"class_labels": [label, label + 1]} | STEPS for label in (1, 500)])
    quantized = fq.convert(prepared)
    assert_close_pictures(pipe, [quantized, fq.lower(quantized)], [7])


def test_an_example_by_hand_serves_the_pipelines_calls():
    pipe = tiny.pixart()
    example = {
        "timestep": torch.tensor([5.0]),
        "hidden_states": torch.randn(1, 4, 8, 8),
        "encoder_hidden_states": torch.randn(1, 3, tiny.WIDTH),
        "encoder_attention_mask": torch.ones(1, 3, dtype=torch.int64),
    }
    options = {"use_resolution_binning": False, "clean_caption": False, "max_sequence_length": 16}
    swapped = with_parts(pipe, transformer=fq.prepare(pipe.transformer, kit.plain("w8a8"), example))
    swapped(PROMPTS, **STEPS, **options)
    swapped.transformer = fq.lower(fq.convert(swapped.transformer))
    assert_close_pictures(pipe, [swapped], "a blue bird", **options)
    with pytest.warns(fq.FxQuantWarning, match=IN_PYTHON):
        assert_close_pictures(pipe, [swapped], "a blue bird", height=8, width=16, **options)


@pytest.mark.parametrize(
    ("build", "scheme", "data"), [(tiny.sd3, "w8a16", None), (tiny.flux, kit.plain("w8a8"), RUNS)]
)
def test_a_joint_transformer_takes_other_sizes(build, scheme, data):
    pipe = build()
    sizes = {"height": 8, "width": 8, "max_sequence_length": 16}
    quantized = fq.quantize(pipe, scheme, data and [run | sizes for run in data], regions=False)
    assert_close_pictures(
        pipe, [fq.lower(quantized)], PROMPTS[:3], height=12, width=8, max_sequence_length=10
    )


def test_a_pipeline_whose_unet_was_swapped_has_a_card_and_spares_its_source(tmp_path):
    cached = tmp_path / "models--acme--ddpm/snapshots/abc"
    tiny.unconditional().save_pretrained(cached)
    pipe = diffusers.DiffusionPipeline.from_pretrained(cached)
    pipe.unet = fq.quantize(pipe.unet, kit.plain("w8a16"))
    with pytest.raises(fq.ExportError, match="holds another model"):
        pipe.save_pretrained(cached)
    for _ in range(2):
        fq.save(pipe, tmp_path / "out")
    card = (readme := tmp_path / "out/README.md").read_text()
    assert "base_model: acme/ddpm" in card and "w8a16" in card and tmp_path.name not in card
    readme.write_text("mine")
    with pytest.warns(fq.FxQuantWarning, match="README.md that was there stays"):
        fq.save(pipe, tmp_path / "out")
    assert readme.read_text() == "mine"


def test_a_pipeline_from_a_folder_is_left_as_it_was_and_its_result_names_none(tmp_path):
    tiny.unconditional().save_pretrained(tmp_path / "source")
    pipe = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "source")
    config, runs = dict(pipe.unet.config), [{"num_inference_steps": 2}]
    prepared = fq.calibrate(fq.prepare(pipe, kit.plain("w8a8")), runs)
    fq.save(fq.convert(prepared), tmp_path / "out")
    assert dict(pipe.unet.config) == config
    assert not any(tmp_path.name in path.read_text() for path in tmp_path.glob("out/**/*.json"))
