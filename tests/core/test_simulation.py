"""Training a program's simulation, and freezing what was trained."""

import copy
import dataclasses

import kit
import pytest
import torch
import zoo
from torch import nn

import fxquant as fq

pytestmark = pytest.mark.filterwarnings(f"ignore::fxquant.{fq.FxQuantWarning.__name__}")

CONFIGS = {
    "w8a8": kit.plain("w8a8"),
    "w4a16": fq.preset("w4a16", algorithms=["gptq"]),
    "nvfp4": kit.plain("nvfp4"),
    "w4a4": fq.preset("w4a4", algorithms=[fq.RotationConfig(r2=True, r4=True)]),
}


def trained(model, config, data, train, **options):
    """The quantized model, and the simulation that `train` got just before QDQ was inserted."""
    made = []

    class Train(fq.Pass):
        def run(self, program, context):
            made.append(fq.simulate(program, **options))
            with torch.enable_grad():
                train(made[0])
            made[0].write_back()

    pipeline = fq.pipeline(config)
    place = [step.name for step in pipeline.convert].index("insert_qdq")
    pipeline = dataclasses.replace(
        pipeline, convert=(*pipeline.convert[:place], Train(), *pipeline.convert[place:])
    )
    prepare = (
        kit.prepare if isinstance(model, str) else lambda *args, **more: fq.prepare(*args, data[0], **more)
    )
    return fq.convert(fq.calibrate(prepare(model, config, pipeline=pipeline), data)), made[0]


def output(model, batch):
    result = model(**batch) if isinstance(batch, dict) else model(*batch)
    return getattr(result, "logits", result)


def descend(simulation, batch, wanted, steps=6, rate=3e-3):
    optimizer = torch.optim.Adam(simulation.parameters(), rate)
    for _ in range(steps):
        optimizer.zero_grad()
        (output(simulation, batch).float() - wanted).square().mean().backward()
        optimizer.step()


def mlp():
    return nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 8))


@pytest.mark.parametrize("scheme", CONFIGS)
@pytest.mark.parametrize("name", ["llama", "mixtral", "depthwise"])
def test_scales_get_gradients_and_what_they_learn_is_frozen(name, scheme):
    data, losses = zoo.data(name, 2), []
    # Not quite the float model's outputs, as at 8 bits there would be nothing to gain but noise.
    wanted = 1.2 * zoo.logits(zoo.model(name), data[0])

    def train(simulation):
        losses.append(zoo.distance(zoo.logits(simulation, data[0]), wanted))
        descend(simulation, data[0], wanted, rate=0.02)
        assert len(simulation.weight_params) > 7
        for params in (*simulation.weight_params.values(), *simulation.activation_params.values()):
            gradients = [shift.grad for key, shift in params.shifts.items() if "scale" in key]
            assert all(gradient.isfinite().all() and gradient.any() for gradient in gradients)
        assert bool(list(simulation.activation_params.parameters())) == (scheme in ("w8a8", "nvfp4"))

    quantized, simulation = trained(name, CONFIGS[scheme], data, train)
    assert zoo.distance(zoo.logits(quantized, data[0]), wanted) < losses[0]
    assert torch.equal(zoo.logits(quantized, data[1]), zoo.logits(simulation, data[1]))


@pytest.mark.parametrize(
    ("name", "config", "weights"),
    [
        ("llama", fq.preset("w3a16"), True),
        ("llama", kit.plain("w8a8", kv_cache="fp8"), False),
        ("llama", kit.plain("w8a16", kv_cache=kit.Spec(fq.Dtype.int8, is_dynamic=True)), True),
        ("depthwise", fq.preset("w8a8"), False),
    ],
)
def test_untrained_it_is_the_quantized_model(name, config, weights):
    data = zoo.data(name, 2)
    quantized, simulation = trained(name, config, data, lambda _: None, weights=weights)
    expected = zoo.logits(kit.quantize(name, config, data), data[0])
    assert torch.equal(zoo.logits(simulation, data[0]), expected)
    assert torch.equal(zoo.logits(quantized, data[0]), expected)


@pytest.mark.parametrize("weights", [False, True])
def test_gradients_equal_those_of_a_naive_model(weights):
    model, x = mlp(), torch.randn(64, 32)
    config = kit.config(
        kit.Spec(fq.Dtype.int4, qscheme=fq.QSchemeType.per_channel, ch_axis=0), kit.Spec(fq.Dtype.int8)
    )
    quantized, simulation = trained(
        model, config, [0.7 * x], lambda s: s(x).square().sum().backward(), weights=weights
    )

    def rounded(value, scale, highest):
        position = (value / scale).clamp(-highest - 1.5, highest + 0.5)
        return (position + (position.round().clamp(-highest - 1, highest) - position).detach()) * scale

    inputs = kit.activation_scales(quantized).requires_grad_()
    rows = [codes.params.scale.clone().requires_grad_() for codes in kit.weights(quantized).values()]
    y = x
    for layer, input_scale, scale, last in zip(
        model[::2], inputs, rows, (torch.tanh, torch.square), strict=True
    ):
        weight = (
            rounded(layer.weight, scale, 7) if weights else (layer.weight / scale).round().detach() * scale
        )
        y = last(rounded(y, input_scale, 127) @ weight.T + layer.bias)
    y.sum().backward()
    # A variable is the logarithm of its scale.
    got = [
        p.grad for p in (*simulation.activation_params.parameters(), *simulation.weight_params.parameters())
    ]
    wanted = [*(inputs * inputs.grad), *(scale * scale.grad for scale in rows)]
    torch.testing.assert_close(got, wanted, atol=1e-3, rtol=1e-3)
    assert len(simulation.weights) == 4 * weights
    for key, weight in simulation.weights.items():
        original = model.get_parameter(simulation.program.origins[key].names[0])
        torch.testing.assert_close(weight.grad, original.grad, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("preset", "dtype"),
    [
        ("w2a16", torch.bfloat16),
        ("w8a8", torch.float16),
        ("mxfp4", torch.float32),
        ("gguf-q4_k", torch.float32),
    ],
)
def test_trained_weights_move_their_codes_and_leave_the_model_alone(preset, dtype):
    model = nn.Sequential(nn.Linear(256, 256), nn.LayerNorm(256), nn.Linear(256, 8)).to(dtype)
    data, before = [(torch.randn(16, 256).to(dtype),)], copy.deepcopy(model.state_dict())
    config, wanted = dataclasses.replace(kit.plain(preset), target=None), torch.randn(16, 8)
    quantized, simulation = trained(model, config, data, lambda s: descend(s, data[0], wanted), weights=True)
    plain = fq.quantize(model, config, data)
    assert not torch.equal(kit.weights(quantized)["0"].packed, kit.weights(plain)["0"].packed)
    result = zoo.logits(quantized, data[0])
    assert zoo.distance(result, wanted) < 0.9 * zoo.distance(zoo.logits(plain, data[0]), wanted)
    assert torch.equal(result, zoo.logits(simulation, data[0]))
    descend(simulation, data[0], wanted)
    assert torch.equal(result, zoo.logits(quantized, data[0]))
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_a_dead_channel_keeps_room_for_its_bias():
    model = nn.Sequential(nn.Conv2d(3, 4, 3))
    model[0].weight.data[1] *= 1e-9
    data = [(torch.randn(2, 3, 8, 8),)]
    quantized, simulation = trained(
        model, kit.plain("w8a8"), data, lambda s: descend(s, data[0], 0, rate=0.3)
    )
    assert not kit.events(quantized, "freeze", "skipped")
    assert torch.equal(zoo.logits(quantized, data[0]), zoo.logits(simulation, data[0]))


def test_fused_layers_go_on_sharing_their_outer_scale():
    data, config = zoo.data("llama", 1), kit.plain("nvfp4", target="compressed-tensors")
    quantized, _ = trained("llama", config, data, lambda s: descend(s, data[0], 0, 2))
    before, after = (kit.weights(model) for model in (kit.quantize("llama", config, data), quantized))
    names = [f"model.layers.0.self_attn.{part}_proj" for part in "qkv"]
    (scale,) = {float(after[name].params.outer_scale) for name in names}
    assert scale != float(before[names[0]].params.outer_scale)


def test_a_program_that_cannot_be_simulated_is_refused():
    model, data, programs = mlp(), [torch.randn(8, 32)], {}
    quantized = fq.quantize(model, "w8a8", data, after_pass=lambda name, p: programs.update({name: p.copy()}))
    for name in ("canonicalize", "annotate", "insert_qdq", "freeze"):
        with pytest.raises(fq.InputError, match="before 'insert_qdq'"):
            fq.simulate(programs[name])
    with pytest.raises(fq.InputError, match="after_pass"):
        fq.simulate(quantized)
    with pytest.raises(fq.ConfigError, match="no float weight 'norm'"):
        fq.simulate(programs["best_recipe"], weights=["norm"])
    with pytest.raises(fq.ConfigError, match="all_operators"):
        trained(model, dataclasses.replace(kit.plain("w8a8"), all_operators=True), data, None)
    with pytest.raises(fq.InputError, match="before after_pass returns"):
        trained(model, kit.plain("w4a16"), data, lambda _: None)[1].write_back()
    with pytest.raises(fq.DataError, match="No calibration data"):
        fq.simulate(fq.prepare(model, kit.plain("w8a8"), data[0]).program)
