"""Tiny models for the tests on a second device, where each launch is slow, and comparisons with the CPU."""

import functools
import os

import kit
import pytest
import torch
import transformers as hf
import zoo
from torch import nn
from torch.utils._pytree import tree_map_only
from triton_kit import HAS_GPU

import fxquant as fq
from fxquant.frontends import capture

thorough = pytest.mark.skipif(
    not HAS_GPU and "FXQUANT_THOROUGH" not in os.environ, reason="slow without a GPU; set FXQUANT_THOROUGH=1"
)
CPU = torch.device("cpu")
TEXT = zoo.data("llama", count=2, size=4, length=24)


def build_llama(width=64, dtype=torch.float32):
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": width, "num_hidden_layers": 1}
    return zoo.randomize(hf.LlamaForCausalLM(hf.LlamaConfig(**zoo.DECODER | sizes))).to(dtype).eval()


def llama(width=64, dtype=torch.float32, device=CPU):
    """A shared model, which `quantize` traces only once."""
    return _shared_llama(width, dtype, device)


@functools.cache
def _shared_llama(width, dtype, device):
    return build_llama(width, dtype).to(device)


def quantize(model, config, data=TEXT, device=None, **options):
    """A shared model, or one of the zoo by its name."""
    with kit.tracing_gives(lambda *_: _traced(model)):
        prepared = fq.prepare(
            zoo.model(model) if isinstance(model, str) else model, config, data[0], **options
        )
    return fq.convert(fq.calibrate(prepared, data, device=device), device=device)


@functools.cache
def _traced(model):
    if isinstance(model, str):
        return capture(zoo.model(model), zoo.batch(model))
    return capture(model, WIDE_ROWS[0] if model is wide() else None)


class Gated(nn.Module):
    """It branches on a value, so it becomes regions. One of them makes a tensor."""

    class Encoder(nn.Sequential):
        def forward(self, x):
            return super().forward(x + torch.arange(x.shape[1], device=x.device)[:, None] / 8)

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.encode = self.Encoder(nn.Linear(32, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 32))
        self.small, self.large = nn.Linear(32, 10), nn.Linear(32, 10)

    def forward(self, x):
        x = self.encode(x)
        return self.large(x) if x.norm() > 1e4 else self.small(x)


ROWS = list(torch.randn(2, 4, 12, 32, generator=torch.Generator().manual_seed(0)))
WIDE_ROWS = list(torch.randn(2, 64, 256, generator=torch.Generator().manual_seed(0)))


@functools.cache
def wide():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(256, 32)).eval()


def on(device, value, dtype=None):
    return tree_map_only(
        torch.Tensor, lambda x: x.to(device, dtype if x.is_floating_point() else None), value
    )


def output(model, batch, device=CPU):
    """Of a model on `device`, where it must stay."""
    values = zoo.logits(model, on(device, batch))
    assert values.device == device
    return values.cpu()


def assert_as_good(got, on_cpu, exact):
    """Sums in another order flip some codes, which a solver then answers. So the errors are compared, not the codes."""
    error, expected = zoo.distance(got, exact), zoo.distance(on_cpu, exact)
    assert 0.6 * expected < error < 1.4 * expected
