"""Each preset and algorithm on a GPU against the CPU, on small random models. gpu_check.py runs these."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

import fxquant as fq
from fxquant import triton_kernels
from fxquant.config.algorithms import ALGORITHMS

_DECODER = {
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "eos_token_id": None,
}
_LENGTHS = (1, 7, 40, 200)  # between them they reach each product kernel
_NOISE = 0.03  # what 16-bit activations may add to a relative error
_WORSE = 1.25  # sums in another order flip some codes, which a solver then answers
_SHORT = {"adaround": fq.AdaRoundConfig(iterations=20), "adaquant": fq.AdaQuantConfig(iterations=20)}


class Case(NamedTuple):
    config: fq.Config
    model: str = "llama"
    dtype: torch.dtype = torch.bfloat16


def cases() -> dict[str, Case]:
    found = {name: Case(fq.preset(name)) for name in fq.PRESETS}
    for name in {kind: name for name, kind in reversed(ALGORITHMS.items())}.values():
        config = fq.preset("w4a8", algorithms=[_SHORT.get(name, name)])
        found[name] = Case(config, "convolutions", torch.float32) if name == "cle" else Case(config)
    return found | {
        "float16": Case(fq.preset("w4a16"), dtype=torch.float16),
        "float32": Case(fq.preset("fp8-dynamic"), dtype=torch.float32),
        "kv-cache": Case(fq.preset("w8a16", kv_cache="fp8")),
        "experts": Case(fq.preset("w4a16"), "mixtral", torch.float32),
        "convolutions": Case(fq.preset("w8a8"), "convolutions", torch.float32),
    }


def _model(case: Case) -> nn.Module:
    if case.model != "convolutions":
        config = transformers.AutoConfig.for_model(case.model, **_DECODER)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=case.dtype).eval()
    blocks = [(nn.Conv2d(width, 64, 3), nn.BatchNorm2d(64), nn.ReLU()) for width in (3, 64, 64)]
    model = nn.Sequential(*sum(blocks, ()), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 32))
    model(torch.randn(8, 3, 16, 16))  # moves BatchNorm's statistics
    return model.eval()


def _batch(case: Case, count: int, length: int) -> Tensor:
    if case.model == "convolutions":
        return torch.randn(count, 3, 16, 16)
    return torch.randint(_DECODER["vocab_size"], (count, length))


@torch.no_grad()
def _output(model: nn.Module, x: Tensor) -> Tensor:
    result = model(x)
    return (result["logits"] if isinstance(result, Mapping) else result).float().cpu()


def _distance(actual: Tensor, expected: Tensor) -> float:
    return float((actual - expected).norm() / expected.norm())


def _regret(lowered: nn.Module, simulated: nn.Module, prompt: Tensor) -> float:
    """How far the generated tokens lie below the simulation's best, in deviations of its logits. Chance gives 3."""
    ids = lowered.generate(prompt, attention_mask=torch.ones_like(prompt), do_sample=False, max_new_tokens=24)
    ids, start = ids.cpu(), prompt.shape[1]
    logits = _output(simulated, ids)[:, start - 1 : -1]
    return float((logits.amax(-1) - logits.gather(-1, ids[:, start:, None])[..., 0]).mean() / logits.std())


def _figures(case: Case, device: torch.device) -> dict[str, Any]:
    torch.manual_seed(0)
    model = _model(case)
    data, held_out = [_batch(case, 8, 64) for _ in range(2)], _batch(case, 4, 64)
    exact = _output(copy.deepcopy(model).float(), held_out)
    on_cpu, on_device = (fq.quantize(model, case.config, data, device=place) for place in ("cpu", device))
    cpu_error, error = (_distance(_output(own, held_out), exact) for own in (on_cpu, on_device))
    lowered = fq.lower(copy.deepcopy(on_device).to(device))
    prompts = [_batch(case, 1, length) for length in _LENGTHS]
    apart = [_distance(_output(lowered, x.to(device)), _output(on_device, x)) for x in prompts]
    # Rounded activations turn a last bit into a whole step, so they part by up to their own noise.
    limit = _NOISE + (error if case.config.global_quant_config.input_tensors else 0)
    regret = 0.0 if case.model == "convolutions" else _regret(lowered, on_device, prompts[1].to(device))
    return {
        "passed": error <= _WORSE * cpu_error
        and all(each <= limit for each in apart)
        and regret <= 3 * limit,
        "error_solved_on_cpu": cpu_error,
        "error_solved_on_device": error,
        "lowered_from_simulation": dict(zip(_LENGTHS, apart, strict=True)),
        "generation_regret": regret,
    }


def check(name: str, device: torch.device) -> dict[str, Any]:
    """A kernel that fails its own check fails the case, although its fallback gives the right result."""
    torch.set_num_threads(1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", fq.FxQuantWarning)
        result = _figures(cases()[name], device)
    verdicts = triton_kernels._verdicts
    return result | {
        "passed": result["passed"] and all(verdicts.values()),
        "kernels": sorted({kernel for kernel, *_ in verdicts}),
        "warnings": sorted({str(own.message) for own in caught if own.category is fq.FxQuantWarning}),
    }
