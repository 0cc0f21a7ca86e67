"""nn.Module's methods on prepared, converted, lowered and eager-mode models."""

import copy
import functools
import io
import pickle
import random

import kit
import pytest
import torch
import zoo
from torch import nn

import fxquant as fq

pytestmark = pytest.mark.filterwarnings("ignore:Some layers are simulated")
X = torch.randn(6, 64, generator=torch.Generator().manual_seed(0))


class Net(nn.Module):
    """It has a stacked pair of layers, and floats for a kernel's prologue, for a kernel's input and for PyTorch."""

    def __init__(self):
        super().__init__()
        self.norm, self.gate, self.up = nn.LayerNorm(64), nn.Linear(64, 32), nn.Linear(64, 32)
        self.down = nn.Linear(32, 16)
        self.table, self.power = nn.Parameter(torch.randn(2, 1, 16)), nn.Parameter(torch.rand(16))

    def forward(self, x):
        x = self.norm(x)
        return (self.down(self.gate(x).relu() * self.up(x)) + self.table).atan2(self.power + 1)


def net(seed):
    torch.manual_seed(seed)
    return zoo.randomize(Net(), seed).eval()


@functools.cache
def _converted(scheme, seed):
    return fq.quantize(net(seed), kit.plain(scheme), [X * (1 + seed)])


def converted(scheme="w8a8", seed=0, is_eager=False):
    if is_eager:
        return fq.quantize(net(seed), kit.eager(kit.plain(scheme)), [X * (1 + seed)])
    return copy.deepcopy(_converted(scheme, seed))


def through_torch_save(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def assert_same_state(a, b):
    torch.testing.assert_close(dict(a.state_dict()), dict(b.state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize(
    "scheme, seed, is_eager", [("w8a8", 0, False), ("w8a8", 1, True), ("w4a16", 2, False), ("w4a16", 3, True)]
)
def test_random_orders_of_operations(scheme, seed, is_eager, tmp_path):
    """After each operation, every model there has ever been computes with the weights that it should have."""
    draw = random.Random(seed)
    sources = [converted(scheme, weights, is_eager) for weights in (0, 1)]
    answers = [(model(X), fq.lower(model)(X)) for model in sources]
    # [model, whose weights it has, whether it is lowered, whether it is in eager mode]
    models = [[model, weights, False, is_eager] for weights, model in enumerate(sources)]
    copies = [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), through_torch_save]
    harmless = [lambda m: m.to("cpu"), nn.Module.float, nn.Module.share_memory, nn.Module.train]
    harmless += [lambda m: m.type(torch.float32), lambda m: m.requires_grad_(False)]
    refused = [nn.Module.half, nn.Module.double, lambda m: m.to("cpu", torch.bfloat16)]
    for step in range(30):
        entry = model, weights, is_lowered, eager = draw.choice(models)
        match draw.choice(["copy", "harmless", "refused", "load_state", "load_state", "lower", "save"]):
            case "copy":
                models.append([draw.choice(copies)(model), *entry[1:]])
            case "harmless":
                assert draw.choice(harmless)(model) is model
            case "refused":
                with pytest.raises(fq.FxQuantError):
                    draw.choice(refused)(model)
            case "load_state":
                donor, entry[1], *_ = draw.choice([other for other in models if other[3] == eager])
                wrap = draw.choice([nn.Sequential, lambda module: module])
                state = through_torch_save(wrap(donor).state_dict()) if eager else wrap(donor).state_dict()
                assert not any(wrap(model).load_state_dict(state, assign=draw.random() < 0.5))
            case "lower" if not is_lowered:
                models.append([fq.lower(model), weights, True, eager])
            case "save" if not is_lowered and not eager:
                fq.save(model, tmp_path / str(step))
                models.append([fq.load(tmp_path / str(step)), weights, False, False])
        for model, weights, is_lowered, _ in models:
            assert torch.equal(model(X), answers[weights][is_lowered]), f"after step {step}"


@pytest.mark.parametrize("scheme", fq.PRESETS)
@pytest.mark.parametrize("kernels", ["", "torch"])
def test_a_lowered_models_state_is_the_converted_ones(scheme, kernels, monkeypatch):
    monkeypatch.setenv("FXQUANT_KERNELS", kernels)
    quantized = _wide(scheme)
    twin = copy.deepcopy(quantized)
    lowered = fq.lower(twin)
    for tensor in [*twin.state_dict().values(), *lowered.state_dict().values()]:
        tensor.zero_()
    reloaded = copy.deepcopy(quantized)
    reloaded.load_state_dict(lowered.state_dict())
    assert kit.same_codes(reloaded, quantized)
    x = torch.randn(3, 256)
    assert torch.equal(reloaded(x), quantized(x)) and torch.equal(lowered(x), fq.lower(quantized)(x))


@functools.cache
def _wide(scheme):
    return fq.quantize(nn.Linear(256, 48), kit.plain(scheme), [torch.randn(4, 256)])


@pytest.mark.parametrize("name", ["llama", "mixtral", "t5", "depthwise"])
def test_whole_models_survive_state_dicts_and_pickling(name):
    quantized, batch = kit.quantize(name, kit.plain("w4a16")), zoo.batch(name)
    lowered = fq.lower(quantized)
    assert_same_state(lowered, quantized)
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}

    def run(model):
        return model(*batch) if name == "depthwise" else model.generate(batch["input_ids"], **options).logits

    for model in (quantized, lowered):
        expected, state = run(model), copy.deepcopy(model.state_dict())
        torch.testing.assert_close(run(through_torch_save(model)), expected, rtol=0, atol=0)
        twin = copy.deepcopy(model)
        model.load_state_dict({key: x * 1.5 if x.is_floating_point() else x for key, x in state.items()})
        assert not torch.equal(run(model)[0], expected[0])
        torch.testing.assert_close(run(twin), expected, rtol=0, atol=0)


def test_a_pickled_graph_keeps_its_branches_and_drops_the_example():
    model = kit.Function(
        lambda m, x: torch.cond(
            x.sum() > 0, lambda y: y.view(-1).cos(), lambda y: y.view(-1).sin(), (m.fc(x),)
        ),
        fc=nn.Linear(64, 16),
    )
    quantized = fq.quantize(model, kit.plain("w8a16"), [X])
    twin = pickle.loads(data := pickle.dumps(quantized))
    assert X[0].numpy().tobytes() not in data
    for x in (X.abs(), -X.abs()):
        assert torch.equal(twin(x), quantized(x)) and zoo.error(fq.lower(twin), quantized, x) < 0.02


@pytest.mark.parametrize("form", ["converted", "lowered", "eager"])
def test_a_state_that_does_not_fit_changes_nothing(form):
    model, donor = (converted("w4a16", seed, form == "eager") for seed in (0, 1))
    model = fq.lower(model) if form == "lowered" else model
    before, state = model(X), donor.state_dict()
    last = [key for key, x in state.items() if x.dtype is torch.uint8][-1]
    wrong = [{**state, last: bad} for bad in (state[last][1:], state[last].float(), state[last].to("meta"))]
    wrong += [{key: x for key, x in state.items() if key != last}, net(1).state_dict()]
    for bad in wrong:
        with pytest.raises(fq.FxQuantError, match="Nothing was loaded"):
            model.load_state_dict(bad)
        assert torch.equal(model(X), before)


def test_codes_of_another_format_are_refused():
    int4, fp4 = (
        fq.quantize(nn.Linear(64, 8), kit.config(kit.Spec(dtype)), [X])
        for dtype in (fq.Dtype.int4, fq.Dtype.fp4)
    )
    with pytest.raises(fq.FxQuantError, match="other number formats"):
        int4.load_state_dict(fp4.state_dict())


@pytest.mark.parametrize("lower", [fq.lower, lambda model: model])
def test_a_partial_state_reports_its_keys(lower):
    model, state = lower(converted()), converted(seed=1).state_dict()
    (key,) = (key for key in state if "down_bias" in key and "scale" not in key)
    result = nn.Sequential(model).load_state_dict(
        {f"0.{key}": state[key], "0.graph_module.stray": X}, strict=False
    )
    assert result.unexpected_keys == ["0.graph_module.stray"]
    assert sorted(result.missing_keys) == sorted(f"0.{other}" for other in state if other != key)
    assert torch.equal(model.state_dict()[key], state[key])


def test_an_emptied_model_is_filled_again_and_a_lowered_one_stays():
    quantized = converted()
    lowered, state, expected = fq.lower(quantized), quantized.state_dict(), quantized(X)
    quantized.to("meta").to_empty(device="cpu").load_state_dict(state)
    assert torch.equal(quantized(X), expected)
    for model in (lowered, fq.lower(converted(is_eager=True))):
        before = model(X)
        for move in (lambda m: m.to("meta"), lambda m: m.to_empty(device="cpu")):
            with pytest.raises(fq.FxQuantError, match="Move the converted"):
                move(model)
        assert torch.equal(model(X), before) and next(model.parameters()).dtype is torch.float32


@pytest.mark.parametrize("dropout", [nn.Dropout(0.1), nn.BatchNorm1d(8), nn.Dropout(0.0)], ids=str)
def test_a_bare_graph_refuses_training_where_it_would_differ(dropout):
    prepared = fq.prepare(nn.Sequential(nn.Linear(64, 8), dropout), kit.plain("w8a16"), X)
    quantized = kit.graph_of(fq.convert(prepared))
    for model in (prepared, quantized, fq.lower(quantized)):
        with pytest.raises(fq.FxQuantError, match="gradients"):
            model.requires_grad_()
        if getattr(dropout, "p", 1):
            with pytest.raises(fq.FxQuantError, match="eval mode"):
                model.train()
        assert model.training is False and (getattr(dropout, "p", 1) or model.train().training)


@pytest.mark.parametrize("algorithms", [[], ["gptq"]])
def test_a_prepared_model_takes_weights_without_touching_the_float_one(algorithms):
    config, model = fq.preset("w8a8", algorithms=algorithms), net(0)
    prepared, donor = fq.prepare(model, config, X), fq.prepare(net(1), config, X)
    prepared.load_state_dict(donor.state_dict())
    assert_same_state(model, net(0))
    expected = fq.convert(fq.calibrate(donor, [X]))(X)
    prepared(X)
    for twin in (prepared, copy.deepcopy(prepared), through_torch_save(prepared)):
        assert torch.equal(fq.convert(twin.float())(X), expected)
    with pytest.raises(fq.FxQuantError, match="calibrat"):
        prepared.load_state_dict(fq.prepare(model, config, X).state_dict())


def test_a_model_prepared_in_eager_mode_keeps_its_weights():
    prepared = fq.prepare(net(0), kit.eager(kit.plain("w8a8")), X)
    prepared(X)
    with pytest.raises(fq.FxQuantError):
        prepared.half()
    with pytest.raises(fq.FxQuantError):
        prepared.load_state_dict({f"model.{key}": x for key, x in net(1).state_dict().items()})
    prepared.load_state_dict(prepared.float().state_dict())
    for twin in (copy.deepcopy(prepared), through_torch_save(prepared), prepared):
        assert torch.equal(fq.convert(twin)(X), converted(is_eager=True)(X))


def test_a_pickled_eager_model_drops_the_example():
    x = torch.randn(4, 32)
    model = fq.quantize(nn.Sequential(nn.Linear(32, 8)), kit.eager(kit.plain("w8a16")), example_inputs=x)
    content = pickle.dumps(model)
    assert x.numpy().tobytes() not in content and torch.equal(pickle.loads(content)(x), model(x))
