"""A GPU that is too small for the model, the activations or the batches."""

import contextlib
import gc
import itertools
import warnings

import kit
import pytest
import second_device
import torch
import zoo
from torch import nn
from triton_kit import HAS_GPU

import fxquant as fq
from fxquant.calibration.storage import Store
from fxquant.ir.interpreter import Interpreter
from fxquant.ir.observer import watchers
from fxquant.runs import memory, transfers

KB = 1 << 10


@pytest.fixture(autouse=True)
def quick_collections():
    """Each shortage collects garbage, which takes long over all that the tests have imported."""
    gc.freeze()
    yield
    gc.unfreeze()


def mlp(depth=3, width=32):
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.ReLU()) for _ in range(depth)]
    return nn.Sequential(*blocks, nn.Linear(width, 8)).eval()


def batches(count, *shape):
    generator = torch.Generator().manual_seed(1)
    mixing = (
        torch.randn(shape[-1], shape[-1], generator=generator) * torch.logspace(0, -2, shape[-1])[:, None]
    )
    return [torch.randn(shape, generator=generator) @ mixing for _ in range(count)]


def quantized(*args, **kwargs):
    """The result, and the warnings about memory."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = fq.quantize(*args, **kwargs)
    return result, [str(warning.message) for warning in caught if "out of memory" in str(warning.message)]


def error(result, model, x):
    with torch.no_grad():
        return float((result(x) - model(x)).norm() / model(x).norm())


def assert_same(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


@contextlib.contextmanager
def failing(monkeypatch, device, at):
    """The operators with these numbers, among those that run on the device, find it full. Gives their counter."""
    evaluate, numbers = Interpreter.evaluate, itertools.count()

    def flaky(self, node, values):
        if self.device.type == device.type and next(numbers) in at:
            raise torch.OutOfMemoryError("It is full.")
        return evaluate(self, node, values)

    with monkeypatch.context() as patch:
        patch.setattr(Interpreter, "evaluate", flaky)
        yield numbers


HISTOGRAM = fq.QuantizationSpec(
    fq.Dtype.int8, observer_cls=fq.PerTensorPercentileObserver, qscheme=fq.QSchemeType.per_tensor
)
CONFIGS = {
    "refit": fq.preset("w4a16", group_size=32),
    "smoothed": fq.preset("w8a8", algorithms=["rotation", "smoothquant", "gptq"]),
    "streamed histograms": fq.Config(fq.QuantizationConfig(input_tensors=HISTOGRAM, weight=HISTOGRAM)),
    "learned": fq.preset("w3a16", algorithms=[fq.AdaRoundConfig(granularity="block", iterations=4)]),
}


@pytest.mark.parametrize("name", CONFIGS)
def test_running_out_at_any_point_changes_nothing(device, monkeypatch, tmp_path, name):
    model, data = mlp(depth=2, width=16), batches(4, 24, 16)
    options = {"device": device, "work_dir": None}
    with failing(monkeypatch, device, ()) as numbers:
        expected, said = quantized(model, CONFIGS[name], data, **options)
    assert not said
    total = next(numbers)
    for at in (total // 3, total - 1):
        options["work_dir"] = tmp_path / "work" if at == total - 1 and "streamed" not in name else None
        with failing(monkeypatch, device, {at}):
            result, said = quantized(model, CONFIGS[name], data, **options)
        assert said or "streamed" in name
        assert_same(result, expected)


def test_a_batch_that_fails_halfway_through_the_observers_is_counted_once(device, monkeypatch):
    data, counts = batches(3, 24, 32), {}
    prepared = fq.prepare(mlp(depth=1), CONFIGS["streamed histograms"], data[0], device=device)
    fq.calibrate(prepared, data[:1])
    with failing(monkeypatch, device, {3}):
        fq.calibrate(prepared, data[1:])
    assert len(prepared.batches) == 2
    fq.convert(prepared, after_pass=lambda name, p: counts.update({name: [w.count for w in watchers(p)]}))
    assert counts["calibrate"] == [3 * 24 * 32] * 2


@pytest.mark.parametrize("scheme", ["w4a16", "w8a8"])
def test_batches_that_do_not_fit_are_split(simulated, scheme):
    model, data = mlp(depth=1), batches(2, 4, 1024, 32)  # of 512 KB each
    with second_device.watch(memory=900 * KB):
        result, said = quantized(model, scheme, data, device=simulated)
    assert any("in batches of at most" in text for text in said)
    assert any("in batches of at most" in str(event) for event in fq.inspect(result).events)
    expected = error(fq.quantize(model, scheme, data), model, data[0])
    assert error(result, model, data[0]) == pytest.approx(expected, rel=0.2)


def test_a_language_models_batches_are_split_with_their_masks_and_caches(device, monkeypatch):
    config, data = kit.plain("w8a8", kv_cache="int8"), zoo.data("llama", count=1, size=3, length=8)
    prepared = kit.prepare("llama", config)
    with failing(monkeypatch, device, range(4)), pytest.warns(fq.FxQuantWarning) as said:
        result = fq.convert(fq.calibrate(prepared, data, device=device), device=device)
    assert any("in batches of at most 2" in str(warning.message) for warning in said)
    scales = (kit.activation_scales(model) for model in (result, kit.quantize("llama", config, data)))
    torch.testing.assert_close(*scales, rtol=1e-4, atol=0)


def test_a_model_larger_than_the_device_goes_block_by_block(simulated):
    model, data = mlp(depth=20, width=128), batches(2, 16, 128)  # 1.3 MB of weights
    config = fq.preset("w8a8", algorithms=[])
    with second_device.watch(memory=1100 * KB) as usage:
        result, said = quantized(model, config, data, device=simulated)
    ahead = sum(size for site, size in usage.bytes_to_device.items() if "transfers" in site)
    assert not said and ahead > 1300 * KB
    assert_same(result, fq.quantize(model, config, data))


def test_a_layer_that_cannot_be_solved_there_is_solved_on_the_cpu(simulated):
    model, data = mlp(depth=1, width=128), batches(4, 2, 128)
    with second_device.watch(memory=96 * KB):
        result, said = quantized(model, "w4a16", data, device=simulated)
    assert any("on the CPU" in text for text in said)
    assert_same(result, fq.quantize(model, "w4a16", data))


def test_a_model_that_fills_the_device_is_told_the_way_out(simulated):
    model = mlp(depth=1).to(simulated)
    prepared = fq.prepare(model, "w8a16", torch.randn(2, 32, device=simulated))
    advice = pytest.raises(fq.FxQuantError, match="move it to the CPU, and pass device=")
    with second_device.watch(memory=0), warnings.catch_warnings(action="ignore"), advice:
        fq.convert(prepared)


def test_values_go_to_the_device_then_to_the_host_then_to_disk(device, monkeypatch, tmp_path):
    monkeypatch.setattr(memory, "spare_memory", lambda _: 16 * KB)
    monkeypatch.setattr("fxquant.calibration.storage.free_memory", lambda: 24 * KB)
    store, values = Store(0, tmp_path), [torch.randn(32, 32).to(device).T for _ in range(6)]
    held = [store.hold(x) for x in values]
    assert (store.used, store.files) == ({"gpu": 8 * KB, "host": 12 * KB}, 1)
    for holder in list(memory.holders):
        holder.release()
    assert (store.used, store.files) == ({"gpu": 0, "host": 12 * KB}, 3)
    for own, x in zip(held, values, strict=True):
        torch.testing.assert_close(own.get(), x, rtol=0, atol=0, check_stride=True)


def test_weights_that_were_sent_ahead_are_not_sent_again(device):
    weights = [torch.randn(1 << (24 if HAS_GPU else 8)) for _ in range(3)]
    shelf = transfers.Shelf(device, 2 * weights[0].nbytes)

    def are_there():
        return [transfers.on_device(x, device) is transfers.on_device(x, device) for x in weights]

    shelf.hold_first(weights)
    assert are_there() == [True, True, False]
    shelf.hold_first(weights[1:])
    assert all(torch.equal(transfers.on_device(x, device).cpu(), x) for x in weights)
    assert are_there() == [False, True, True]
    weights[1].zero_()
    assert not transfers.on_device(weights[1], device).any()
    shelf.release()
    assert are_there() == [False] * 3


def test_a_weight_whose_room_was_taken_meanwhile_is_not_sent_ahead(simulated):
    shelf, weight = transfers.Shelf(simulated, 8 * KB), torch.randn(KB)
    with second_device.watch(memory=0):
        assert not shelf.add(weight)
    assert shelf.add(weight)


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
def test_a_real_limit_gives_smaller_batches(device):
    model, data = mlp(depth=2, width=1024), batches(4, 32, 1024, 1024)  # of 128 MB each
    expected = error(fq.quantize(model, "w4a16", data, device=device), model, data[0][0])
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + (300 << 20)
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    try:
        result, said = quantized(model, "w4a16", data, device=device)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "in batches of at most" in " ".join(said) and "on the CPU" not in " ".join(said)
    assert error(result, model, data[0][0]) == pytest.approx(expected, rel=0.1)
