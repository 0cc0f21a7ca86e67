"""The kernels between a decoder's products, against PyTorch's operators."""

import copy

import kit
import pytest
import torch
import triton_kit
import zoo
from torch.nn import functional
from triton_kit import DEVICE, HALVES

import fxquant as fq
from fxquant.backends import lowering
from fxquant.backends.gpu import rows
from fxquant.ir import ops
from fxquant.models import as_module
from fxquant.numerics.hadamard import hadamard_matrix

pytest.importorskip("triton")
from fxquant.triton_kernels import attention
from fxquant.triton_kernels.rows import transform

PLAIN = {"activation": None, "norm": None, "epsilon": 1e-5, "block": 1}
TOLERANCE = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}


def noise(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
@pytest.mark.parametrize("norm", ["rms", "layer"])
def test_a_sum_with_its_norm(norm, dtype):
    x, other = noise(2, 3, 4, 200, dtype=dtype)[:, :, 1:3].split(100, -1)
    scale, shift = noise(2, 100, seed=1)
    y, total = transform(x, other, scale, shift, **PLAIN | {"norm": norm}, dtype=dtype)
    normed = getattr(functional, f"{norm}_norm")(total.float(), [100], eps=1e-5)
    assert torch.equal(total, x + other)
    assert zoo.distance(y, normed * scale + shift) < TOLERANCE[dtype]


@pytest.mark.parametrize(("activation", "block"), [("silu", 1), ("gelu", 2), ("gelu_tanh", 512)])
def test_a_gated_activation_and_its_transform(activation, block):
    x, gate = (4 * noise(2, 3072)).chunk(2, -1)
    (y,) = transform(x, gate, None, None, **PLAIN | {"activation": activation, "block": block}, dtype=x.dtype)
    approximate = "tanh" if activation == "gelu_tanh" else "none"
    gated = gate * (
        functional.silu(x) if activation == "silu" else functional.gelu(x, approximate=approximate)
    )
    assert (
        zoo.distance(y, (gated.double().view(-1, block) @ hadamard_matrix(block).to(DEVICE)).view(2, -1))
        < 1e-5
    )


def fused(name, config):
    frozen = copy.deepcopy(kit.graph_of(kit.quantize(name, config, zoo.data(name, 1)))).to(DEVICE)
    program = lowering.working_copy(frozen.program)
    rows.select(program)
    return as_module(program), frozen


@pytest.mark.parametrize(
    ("name", "algorithms", "count"),
    [
        ("llama", [], 7),
        ("gemma", [], 11),
        ("bert", [], 4),
        ("llama", [fq.RotationConfig(online_r1_rotation=True, r4=True)], 9),
    ],
)
def test_runs_in_models(name, algorithms, count):
    with triton_kit.kernels_on():
        ours, theirs = fused(name, fq.preset("w8a16", algorithms=algorithms))
    assert len(ours.program.modules) == count and not list(ours.program.calls(ops.hadamard))
    assert zoo.error(ours, theirs, {"input_ids": zoo.tokens(1, 3).to(DEVICE)}) < 1e-5


class EarlyReaders(torch.nn.Module):
    """Its sum is read before the run that it belongs to ends."""

    def __init__(self):
        super().__init__()
        self.first, self.last = torch.nn.Linear(32, 32), torch.nn.Linear(32, 32)
        self.norm, self.factor = torch.nn.LayerNorm(32), torch.nn.Parameter(torch.rand(32))

    def forward(self, x):
        total = x + self.first(x)
        normed, early = self.norm(total), total.cos()
        return self.last(normed * self.factor) * early + total


def test_a_sum_that_is_read_early():
    torch.manual_seed(0)
    x = noise(3, 32)
    frozen = kit.graph_of(fq.quantize(EarlyReaders().eval(), kit.plain("w8a16"), [x.cpu()])).to(DEVICE)
    program = lowering.working_copy(frozen.program)
    with triton_kit.kernels_on():
        rows.select(program)
    assert len(program.modules) == 1 and zoo.distance(as_module(program)(x), frozen(x)) < 1e-5


def test_a_model_that_ends_in_a_norm():
    x, parts = noise(3, 32), {"layer": torch.nn.Linear(32, 32), "norm": torch.nn.LayerNorm(32)}
    model = kit.Function(lambda self, x: self.norm(x + self.layer(x)), **parts)
    frozen = kit.graph_of(fq.quantize(model, kit.plain("w8a16"), [x.cpu()])).to(DEVICE)
    program = lowering.working_copy(frozen.program)
    with triton_kit.kernels_on():
        rows.select(program)
    assert len(program.modules) == 1 and zoo.distance(as_module(program)(x), frozen(x)) < 1e-5


def test_a_kernel_that_is_wrong_is_left_out(monkeypatch):
    monkeypatch.setattr(rows.FusedRows, "forward", lambda _, x, other=None: [x, x])
    with triton_kit.kernels_on(), pytest.warns(fq.FxQuantWarning, match="differ"):
        ours, _ = fused("llama", kit.plain("w8a16"))
    assert not ours.program.modules


def attention_step(past, slots, dtype=torch.float32, width=24, window=None, softcap=0.0, additive=False):
    """The kernel's result and a naive one, for six query heads on two of keys."""
    query = noise(2, 6, 1, width, dtype=dtype)
    keys, values = noise(2, 2, 2, past + 1, width, dtype=dtype, seed=1)
    allowed = noise(2, 1, 1, past + 1, seed=2) > -1
    allowed[1, ..., : past // 2], allowed[..., -1] = False, True
    mask = (
        torch.where(allowed, noise(2, 6, 1, past + 1), torch.finfo(dtype).min).to(dtype)
        if additive
        else allowed
    )
    held = torch.arange(max(past - slots + 1, 0), past, device=DEVICE)
    rings = [
        x.new_full((2, 2, slots, width), torch.nan).index_copy_(2, held % slots, x[:, :, held])
        for x in (keys, values)
    ]
    y = attention.attend(
        query, keys[:, :, -1:], values[:, :, -1:], (), mask, *map(attention.Ring, rings),
        torch.tensor([past], device=DEVICE), scale=0.3, softcap=softcap, window=window,
    )  # fmt: skip
    scores = query.double() @ keys.double().repeat_interleave(3, 1).mT * 0.3
    scores = (scores / softcap).tanh() * softcap if softcap else scores
    scores = scores + mask if additive else scores.masked_fill(~mask, -torch.inf)
    scores[..., : max(past + 1 - (window or slots), 0)] = -torch.inf
    return y, scores.softmax(-1) @ values.double().repeat_interleave(3, 1)


@pytest.mark.parametrize(
    "case",
    [
        {"past": 0, "slots": 200},
        {"past": 128, "slots": 129, "softcap": 2.0, "additive": True},
        {"past": 150, "slots": 70},
        {"past": 150, "slots": 200, "window": 9},
        *({"past": 70, "slots": 200, "dtype": dtype, "width": 128, "additive": True} for dtype in HALVES),
    ],
    ids=str,
)
def test_attention(case):
    y, expected = attention_step(**case)
    assert zoo.distance(y, expected) < TOLERANCE[y.dtype]


def test_a_split_of_several_tiles(monkeypatch):
    monkeypatch.setattr(attention, "_PROGRAMS", 8)
    assert zoo.distance(*attention_step(300, 400)) < 1e-5


def test_the_kernels_compile():
    half = torch.bfloat16
    x, angles = noise(1, 2, 1, 128, dtype=half), noise(1, 1, 1, 64, dtype=half)
    rings = [
        attention.Ring(x.to(codes), noise(1, 2, 1), codes is torch.int8)
        for codes in (torch.int8, torch.uint8)
    ]
    with triton_kit.launches(run=False) as found:
        transform(x, x, noise(128), noise(128), **PLAIN | {"norm": "layer", "block": 32}, dtype=half)
        transform(x, x, None, None, **PLAIN | {"activation": "gelu"}, dtype=half)
        length = torch.zeros(1, dtype=torch.int64, device=DEVICE)
        attention.attend(
            x, x, x, (angles, angles), x[..., :1] > 0, *rings, length, scale=1.0, softcap=30.0, window=None
        )
    assert all(len(texts) == 4 for texts in triton_kit.compiled(found).values())
