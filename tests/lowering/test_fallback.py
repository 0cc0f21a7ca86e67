"""Machines without a compiler, and PyTorch's own kernels, which a GPU uses too."""

import warnings

import pytest
import torch
import zoo
from torch import nn

import fxquant as fq
from fxquant.backends import gpu
from fxquant.backends.lowering import hardware
from fxquant.kernels import build


def details(lowered):
    return [event.detail for event in lowered.program.events if event.step == "lower"]


def quantized_mlp(scheme):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 32))
    return fq.quantize(model, fq.preset(scheme, algorithms=[]), [torch.randn(9, 128)])


@pytest.fixture
def fresh_process(monkeypatch, tmp_path):
    monkeypatch.setattr(build, "_loaded", {})
    monkeypatch.setattr(build, "_chosen", {})
    monkeypatch.setenv("FXQUANT_CACHE", str(tmp_path))
    monkeypatch.delenv("FXQUANT_KERNELS", raising=False)


def test_no_compiler_is_announced_once(fresh_process, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    quantized = fq.quantize(zoo.model("llama"), fq.preset("w4a16", algorithms=[], group_size=32))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        lowered, _ = fq.lower(quantized, round_activations=False), fq.lower(quantized)
    assert sum("no-such-compiler" in str(warning.message) for warning in caught) == 1
    assert any("_weight_int4pack_mm" in detail for detail in details(lowered))
    assert zoo.error(lowered, quantized, zoo.batch("llama")) < 1e-5
    prompt = zoo.tokens(1, 4)
    assert torch.equal(
        lowered.generate(prompt, max_new_tokens=4), quantized.generate(prompt, max_new_tokens=4)
    )


def test_a_cpu_without_avx2_gets_the_portable_kernels(monkeypatch):
    if build.library() is None:
        pytest.skip("the kernels cannot be built here")
    monkeypatch.setattr(build, "_chosen", {})
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    monkeypatch.delenv("FXQUANT_KERNELS", raising=False)
    quantized = quantized_mlp("w8a8")
    with pytest.warns(fq.FxQuantWarning, match="portable kernels.*AVX2"):
        lowered = fq.lower(quantized)
    assert all(detail.startswith("portable") for detail in details(lowered))
    assert zoo.error(lowered, quantized, torch.randn(4, 128)) < 2e-3
    monkeypatch.setenv("FXQUANT_KERNELS", "avx2")
    with pytest.raises(fq.ConfigError, match="choose from portable"):
        fq.lower(quantized)


@pytest.mark.parametrize(
    "scheme, kernel",
    [
        ("w8a8", "_int_mm"),
        ("w8a8-dynamic", "_int_mm"),
        ("w8a16", "_weight_int8pack_mm"),
        ("w4a16", "_weight_int4pack_mm"),
        ("gguf-q4_0", "_weight_int4pack_mm"),
        ("gguf-q4_1", "_weight_int4pack_mm"),
    ],
)
def test_pytorchs_kernels_on_a_gpu_without_triton(monkeypatch, scheme, kernel):
    monkeypatch.setattr(hardware, "products_of", lambda device: hardware.Products(int4=True, int8=True))
    quantized = quantized_mlp(scheme)
    with pytest.warns(fq.FxQuantWarning, match="Triton is not installed"):
        lowered = gpu.GpuTarget().lower(quantized, round_activations=False)
    assert [kernel in detail for detail in details(lowered)] == [True, True]
    for rows in (1, 40):
        assert zoo.error(lowered, quantized, torch.randn(rows, 128)) < 2e-3


def test_formats_that_pytorch_lacks_are_simulated(monkeypatch):
    monkeypatch.setenv("FXQUANT_KERNELS", "torch")
    quantized, x = quantized_mlp("w3a16"), torch.randn(2, 128)
    with pytest.warns(fq.FxQuantWarning, match="simulated"):
        lowered = fq.lower(quantized)
    assert torch.equal(lowered(x), quantized(x))
