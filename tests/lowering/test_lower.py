"""Lowered models against the frozen graphs that they came from."""

import copy
import functools
import gc
import warnings
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import kit
import pytest
import torch
import zoo
from torch import nn

import fxquant as fq
from fxquant.compat.transformers_api import cache_in
from fxquant.kernels import build
from fxquant.kernels.linear import Gather, Lookup
from fxquant.kernels.plan import View

pytestmark = pytest.mark.filterwarnings("ignore:Some layers are simulated")


@pytest.fixture(autouse=True)
def native_kernels():
    if build.library() is None:
        pytest.skip("the kernels cannot be built here")
    torch.manual_seed(0)


@functools.cache
def frozen(name, scheme, dtype=torch.float32, **options):
    model = zoo.model(name) if dtype is torch.float32 else zoo.build(name, dtype)
    return fq.quantize(model, fq.preset(scheme, algorithms=[], **options), zoo.data(name, count=2))


def outcomes(lowered):
    return {event.subject: event.outcome for event in lowered.program.events if event.step == "lower"}


def operators(lowered):
    scripts = [module.script for module in lowered.program.modules.values() if hasattr(module, "script")]
    return [operator for script in scripts for operator, _ in script.calls]


def census(lowered):
    return Counter(type(operator).__name__ for operator in operators(lowered))


def mlp(width=64):
    return nn.Sequential(nn.Linear(width, 96), nn.GELU(), nn.Linear(96, 32)).eval()


@pytest.mark.parametrize("name", zoo.ZOO)
def test_weight_only_models_equal_their_frozen_graphs(name):
    quantized = frozen(name, "w4a16")
    exact, rounding = fq.lower(quantized, round_activations=False), fq.lower(quantized)
    for size, length in ((1, 1), (3, 21)):
        batch = zoo.batch(name, size, length)
        assert zoo.error(exact, quantized, batch) < 1e-5
        assert zoo.error(rounding, quantized, batch) < 0.03


@pytest.mark.parametrize("name", ["llama", "gpt2", "mixtral", "bert", "vit", "resnet", "depthwise"])
def test_static_models_run_wholly_on_kernels(name):
    quantized = frozen(name, "w8a8")
    lowered = fq.lower(quantized, round_activations=False)
    assert set(outcomes(lowered).values()) == {"kernel"}
    assert not any(
        weight.dtype is torch.int8 and weight.dim() > 1 for weight in lowered.program.weights.values()
    )
    # Sums in another order move a few values across a rounding boundary.
    assert zoo.error(lowered, quantized, zoo.batch(name, 3, 9)) < 0.01


@pytest.mark.parametrize("scheme", [name for name in fq.PRESETS if name != "bf16"])  # it has no codes
def test_every_preset_has_a_kernel(scheme):
    model, x = mlp(256), torch.randn(5, 256)
    model[0], model[2] = nn.Linear(256, 256), nn.Linear(256, 32)
    quantized = fq.quantize(model, fq.preset(scheme, algorithms=[]), [x])
    lowered = fq.lower(quantized, round_activations=False)
    assert outcomes(lowered) == {"0": "kernel", "2": "kernel"}
    assert zoo.error(lowered, quantized, x) < 2e-3


def test_a_format_without_a_kernel_is_simulated_and_announced():
    wide = fq.QuantizationConfig(weight=fq.QuantizationSpec(fq.Dtype.int16))
    config = fq.Config(fq.preset("w8a16").global_quant_config, layer_quant_config={"2": wide})
    quantized = fq.quantize(mlp(), config, example_inputs=(x := torch.randn(3, 64)))
    with pytest.warns(fq.FxQuantWarning, match=r"simulated.*2 \(no kernel takes int16"):
        lowered = fq.lower(quantized, round_activations=False)
    assert outcomes(lowered) == {"0": "kernel", "2": "simulation"}
    assert zoo.error(lowered, quantized, x) < 1e-5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_models(dtype):
    quantized, batch = frozen("llama", "w4a16", dtype), zoo.batch("llama")
    lowered = fq.lower(quantized)
    output = lowered(**batch)
    assert output.logits.dtype is cache_in(output).layers[0].keys.dtype is dtype
    assert zoo.error(lowered, quantized, batch) < 0.03
    assert census(lowered) == census(fq.lower(frozen("llama", "w4a16")))


def test_a_decoder_block_is_five_steps_in_one_partition():
    lowered = fq.lower(frozen("llama", "w4a16"))
    counts = census(lowered)
    assert list(lowered.program.modules) == ["open_cache", "partition_0"]
    assert (counts["Linear"], counts["Attention"], counts["Map"], counts["Normalize"]) == (9, 2, 0, 1)
    first, last = (operators(lowered)[place].matrix for place in (0, -1))
    assert first is last, "the tied embedding and head are packed once"


def test_integers_flow_between_convolutions():
    lowered = fq.lower(frozen("resnet", "w8a8"))
    convolutions = [op for op in operators(lowered) if type(op).__name__ == "Convolution"]
    assert census(lowered)["Map"] == 1, "only the image itself is quantized in a step of its own"
    assert sum(op.after.output_coding is None for op in convolutions) <= 1


@pytest.mark.parametrize("scheme", ["w8a8", "w8a8-dynamic", "w4a16", "fp8"])
def test_convolutions_over_sequences(scheme):
    first, second = nn.Conv1d(32, 64, 3, padding=2, dilation=2), nn.Conv1d(64, 5, 4, stride=2)
    depthwise, x = nn.Conv1d(64, 64, 3, padding=2, groups=64), torch.randn(3, 32, 19)
    model = nn.Sequential(first, nn.GELU(), depthwise, nn.SiLU(), second)
    quantized = fq.quantize(model, fq.preset(scheme, algorithms=[]), [x])
    lowered = fq.lower(quantized, round_activations=False)
    assert outcomes(lowered) == dict.fromkeys("024", "kernel")
    assert zoo.error(lowered, quantized, x[:2, :, :11]) < 2e-3


def test_smoothing_and_hadamard_run_inside_the_layer():
    class Smoothed(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.layer, self.scale = nn.LayerNorm(64), nn.Linear(64, 8), nn.Buffer(torch.rand(64))

        def forward(self, x):
            return self.layer(torch.ops.fxquant.hadamard(self.norm(x) * self.scale, 32))

    x = torch.randn(4, 64)
    quantized = fq.quantize(zoo.randomize(Smoothed()), fq.preset("w8a8-dynamic", algorithms=[]), [x])
    lowered = fq.lower(quantized)
    assert census(lowered) == {"Linear": 1}
    assert zoo.error(lowered, quantized, x) < 1e-3


def test_unknown_operators_and_shared_values():
    class Tangled(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.c = (nn.Linear(32, 32) for _ in range(3))

        def forward(self, x):
            a, b = self.a(x), self.b(x).relu()
            mixed = self.c(a.cumsum(0) - b) + a
            twice = self.c(mixed / 3) * self.c(x).sigmoid()
            return a.T, mixed + mixed, twice.reshape(twice.shape[0] * 2, -1).clamp(-0.1, 0.2), b[:, 3:9], x

    quantized = fq.quantize(Tangled(), fq.preset("w8a16", algorithms=[]), example_inputs=torch.randn(4, 32))
    lowered = fq.lower(quantized, round_activations=False)
    for x in (torch.randn(7, 32), torch.randn(32, 3).T):
        torch.testing.assert_close(lowered(x), quantized(x))


def test_results_do_not_depend_on_the_batch_or_the_threads():
    lowered, x = (
        fq.lower(fq.quantize(mlp(), "w8a8-dynamic", example_inputs=torch.randn(2, 64))),
        torch.randn(300, 64),
    )
    x[1:] *= 100
    threads = torch.get_num_threads()
    try:
        results = [torch.set_num_threads(count) or lowered(x) for count in (1, 3)]
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(*results) and torch.equal(lowered(x[:1]), results[0][:1])
    assert lowered(x[:0]).shape == (0, 32)


def test_one_model_from_several_python_threads():
    lowered = fq.lower(frozen("llama", "w4a16"))

    def work(seed):
        prompt = zoo.tokens(1 + seed % 2, 3 + seed % 5, seed)
        return zoo.logits(lowered, prompt), lowered.generate(prompt, max_new_tokens=6)

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(work, range(16)))
    torch.testing.assert_close(together, [work(seed) for seed in range(16)], rtol=0, atol=0)


def test_a_copy_outlives_the_original_and_the_saved_file(tmp_path):
    fq.save(frozen("llama", "w4a16"), tmp_path)
    loaded, batch = fq.load(tmp_path), zoo.batch("llama")
    packed = [weakref.ref(weight.untyped_storage()) for weight in loaded.program.weights.values()]
    lowered = fq.lower(loaded)
    expected = zoo.logits(lowered, batch)
    del loaded
    gc.collect()
    assert packed and not any(weight() is not None for weight in packed)
    copied = copy.deepcopy(lowered)
    del lowered
    gc.collect()
    assert torch.equal(zoo.logits(copied, batch), expected)


@pytest.mark.parametrize("exclude", [(), ("*embed_tokens", "shared", "lm_head")])
def test_an_encoder_and_its_decoder_read_one_copy_of_a_shared_embedding(exclude):
    stages = fq.lower(kit.quantize("t5", kit.plain("w8a16", exclude=list(exclude)))).stages

    def tables(stage):
        calls = [call for part in stage.modules() if hasattr(part, "script") for call in part.script.calls]
        packed = [kernel.matrix.data for kernel, _ in calls if isinstance(kernel, Lookup)]
        floats = [
            arguments[0].buffer.block
            for kernel, arguments in calls
            if isinstance(kernel, Gather) and isinstance(arguments[0], View)
        ]
        return set(floats if exclude else packed)

    assert tables(stages.encoder) & tables(stages.step)


def test_bad_calls_and_options():
    quantized = frozen("llama", "w4a16")
    with warnings.catch_warnings():
        warnings.simplefilter("error", fq.FxQuantWarning)
        lowered = fq.lower(quantized)
    with pytest.raises(fq.FxQuantError, match="out of range"):
        lowered(torch.tensor([[3, zoo.VOCAB]]))
    with pytest.raises(fq.FxQuantError, match="lower"):
        fq.lower(lowered)
    with pytest.raises(fq.ConfigError, match="kv_cache"):
        fq.lower(quantized, cache_dtype=torch.int8)
