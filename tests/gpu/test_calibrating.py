"""`device=` moves the arithmetic of calibration, and changes nothing else."""

import contextlib

import kit
import pytest
import source_kit
import torch
import zoo
from device_kit import (
    ROWS,
    TEXT,
    WIDE_ROWS,
    Gated,
    assert_as_good,
    build_llama,
    llama,
    on,
    output,
    quantize,
    thorough,
    wide,
)
from safetensors.torch import load_file
from torch import nn

import fxquant as fq
from fxquant.config.algorithms import ALGORITHMS
from fxquant.runs.resume import ResumeLog

pytestmark = pytest.mark.filterwarnings("ignore::fxquant.FxQuantWarning")
LEARNED = {"adaround": fq.AdaRoundConfig(iterations=4), "adaquant": fq.AdaQuantConfig(iterations=4)}


def check(model, config, device, data=TEXT):
    ours, theirs = (quantize(model, config, data, place) for place in (device, "cpu"))
    exact = output(zoo.model(model) if isinstance(model, str) else model, data[0])
    assert_as_good(output(ours, data[0]), output(theirs, data[0]), exact)


@pytest.mark.parametrize("name", fq.PRESETS)
def test_every_preset(device, name):
    if fq.preset(
        name
    ).global_quant_config.weight.outer_group_size:  # its blocks have 256 columns, each a step of the solver
        check(wide(), fq.preset(name), device, WIDE_ROWS)
    else:
        check(llama(32), fq.preset(name), device)


@pytest.mark.parametrize("name", fq.PRESETS)
def test_plain_rounding_gives_the_cpus_codes(device, name):
    assert kit.same_codes(*(quantize(wide(), kit.plain(name), WIDE_ROWS, place) for place in (device, "cpu")))


@pytest.mark.parametrize("name", {kind: name for name, kind in reversed(ALGORITHMS.items())}.values())
def test_every_algorithm(device, name):
    config = fq.preset("w4a8", algorithms=[LEARNED.get(name, name)])
    if name == "cle":
        check("depthwise", config, device, zoo.data("depthwise", 2))
    else:
        check(llama(32), config, device)


@thorough
@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("depthwise", fq.preset("w8a8", all_operators=True)),
        ("depthwise", fq.preset("w4a16", algorithms=[fq.AdaRoundConfig(iterations=2, granularity="block")])),
        ("mixtral", fq.preset("w4a16", algorithms=["gptq"], kv_cache="fp8")),
        (
            "llama",
            fq.preset(
                "mxfp4", algorithms=[fq.LearnedTransformConfig(steps=2), fq.RefitConfig(fisher=True, steps=2)]
            ),
        ),
        (
            "gpt2",
            fq.preset("w8a8", algorithms=[fq.RotationConfig(r2=True, r3=True, r4=True, random_r1=True)]),
        ),
    ],
)
def test_other_layers(device, name, config):
    check(name, config, device, zoo.data(name, 2))


@pytest.mark.parametrize(
    "kind", [fq.PerTensorPercentileObserver, fq.PerTensorMSEObserver, fq.PerTensorEntropyObserver]
)
def test_observers(device, kind):
    spec, model = kit.Spec(fq.Dtype.int8, observer_cls=kind), nn.Linear(32, 8)
    ours, theirs = (
        fq.quantize(model, kit.config(spec, spec), ROWS, device=place) for place in (device, "cpu")
    )
    torch.testing.assert_close(kit.activation_scales(ours), kit.activation_scales(theirs))
    assert kit.same_codes(ours, theirs)


GPTQ = fq.preset("w4a16", algorithms=["gptq"])
ROUTES = {
    "streaming": lambda folder, **k: fq.quantize(source_kit.published(folder, llama(32)), GPTQ, TEXT, **k),
    "eager": lambda folder, **k: fq.quantize(build_llama(32), kit.eager(GPTQ), TEXT, **k),
    "regions": lambda folder, **k: fq.quantize(llama(32), GPTQ, TEXT, regions=True, **k),
    "no data": lambda folder, **k: fq.quantize(
        llama(32), fq.preset("w4a16", algorithms=["range_search"]), **k
    ),
    "own text": lambda folder, **k: fq.quantize(llama(32), GPTQ, "self", samples=8, seq_len=8, **k),
}


@pytest.mark.parametrize("route", ROUTES)
def test_every_route(device, route, tmp_path):
    ours, theirs = (ROUTES[route](tmp_path, device=place) for place in (device, "cpu"))
    assert_as_good(*(output(model, TEXT[0]) for model in (ours, theirs, llama(32))))


def test_regions_around_a_branch(device):
    ours, theirs = (fq.quantize(Gated(), "w8a8", ROWS, device=place) for place in (device, "cpu"))
    assert_as_good(*(output(model, ROWS[0]) for model in (ours, theirs, Gated())))


@pytest.mark.parametrize("name", ["fp8-dynamic", "w4a16"])
def test_from_file_to_file(device, name, tmp_path):
    source = source_kit.published(tmp_path / "float", llama(32))
    for label, place in (("ours", device), ("theirs", "cpu")):
        fq.quantize_files(source, kit.plain(name), tmp_path / label, device=place)
    ours, theirs = (load_file(tmp_path / label / "model.safetensors") for label in ("ours", "theirs"))
    assert source_kit.same_tensors(*({key: x.float() for key, x in own.items()} for own in (ours, theirs)))


@pytest.mark.parametrize(
    "algorithms",
    [pytest.param(["awq", "refit"], marks=thorough), ["smoothquant", "qronos", "bias_correction"]],
)
def test_a_run_that_keeps_being_stopped_goes_on(device, algorithms, tmp_path, monkeypatch):
    config, step, computed = fq.preset("w8a8", algorithms=algorithms), ResumeLog.step, []
    expected = quantize(llama(32), config, TEXT, device)

    def stopping(log, label, compute):
        def counted():
            computed.append(label)
            if len(computed) % 3 == 0:
                raise KeyboardInterrupt
            return compute()

        return step(log, label, counted if log.is_recording else compute)

    monkeypatch.setattr(ResumeLog, "step", stopping)
    resumed = None
    while resumed is None:
        assert len(computed) < 60, "it does the same steps again"
        with contextlib.suppress(KeyboardInterrupt):
            resumed = quantize(llama(32), config, TEXT, device, work_dir=tmp_path)
    assert len(computed) > 3 and kit.same_codes(resumed, expected)


@pytest.mark.parametrize("weights", [False, True])
def test_training_the_simulation(device, weights):
    def trained(place):
        def tune(name, program):
            if name == "best_recipe":
                simulation = fq.simulate(program, weights=weights)
                optimizer = torch.optim.Adam(simulation.parameters(), lr=1e-3)
                with torch.enable_grad():
                    for x in on(place, ROWS * 2):
                        optimizer.zero_grad()
                        nn.functional.mse_loss(simulation(x), model(x).detach()).backward()
                        optimizer.step()
                simulation.write_back()

        model = Gated().encode.to(place)
        return output(fq.quantize(model, "w4a8", ROWS, after_pass=tune), ROWS[0], torch.device(place))

    assert_as_good(trained(device), trained("cpu"), output(Gated().encode, ROWS[0]))


@pytest.mark.parametrize("eager", [False, True])
def test_training_an_adapter(device, eager):
    adapter_kit = pytest.importorskip("adapter_kit")

    def losses(place):
        base = fq.quantize(build_llama(32).to(place), kit.plain("w4a16", eager=eager))
        torch.manual_seed(0)
        model, ids = adapter_kit.lora(base, target_modules="all-linear").train(), adapter_kit.TEXT.to(place)
        optimizer = torch.optim.Adam(adapter_kit.trainable(model).values(), lr=1e-2)
        for _ in range(3):
            (loss := model(input_ids=ids, labels=ids).loss).backward()
            optimizer.step()
            optimizer.zero_grad()
            yield loss.item()

    ours = list(losses(device))
    assert ours == pytest.approx(list(losses("cpu")), abs=3e-3) and ours[-1] < ours[0] - 0.01
