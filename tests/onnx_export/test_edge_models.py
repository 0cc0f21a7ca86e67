"""Inputs by their fields' names, spectra, pools, and the kernels of a fully integer graph."""

import dataclasses
import math
import typing

import edge_zoo
import kit
import pytest
import torch
import zoo
from torch import nn
from torch.nn import functional as F

import fxquant as fq
from fxquant.frontends.torch import budget


@dataclasses.dataclass
class Record:
    image: torch.Tensor
    depth: torch.Tensor


class Fields(typing.NamedTuple):
    image: torch.Tensor
    depth: torch.Tensor


class Fusion(nn.Linear):
    def forward(self, batch):
        image, depth = (
            batch[x] if isinstance(batch, dict) else getattr(batch, x) for x in ("image", "depth")
        )
        return super().forward(image) + depth


@pytest.mark.parametrize("kind", [dict, Record, Fields])
def test_inputs_are_named_after_fields(kind, export):
    model, batch = Fusion(8, 4), kind(image=torch.randn(5, 8), depth=torch.randn(5, 4))
    if kind is Fields:
        with pytest.raises(fq.FxQuantError, match=r"goes into a tuple, as in \(batch,\)"):
            fq.quantize(model, kit.plain("w8a8"), [batch])
    quantized = fq.quantize(model, kit.plain("w8a8"), [(batch,) if kind is Fields else batch])
    file = export(quantized, input_shapes={"depth": (5, 4)})
    assert [(x.name, x.shape) for x in file.session.get_inputs()] == [("image", [5, 8]), ("depth", [5, 4])]
    assert fq.evaluate(file.path, [(batch,)], quantized).sqnr_db > 60


def test_inputs_come_in_the_order_of_forward(export):
    ids = zoo.tokens()
    example = {"token_type_ids": ids * 0, "attention_mask": ids * 0 + 1, "input_ids": ids}
    file = export(fq.quantize(zoo.model("bert"), kit.plain("w8a16"), example_inputs=example))
    assert [x.name for x in file.session.get_inputs()] == ["input_ids", "attention_mask", "token_type_ids"]


class Before(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.layer = step, nn.Linear(1, 1)

    def forward(self, x):
        return self.layer(self.step(x)[..., None])


def stft(x, **options):
    return torch.stft(x, 20, return_complex=True, **options)


@pytest.mark.parametrize(
    ("step", "shapes"),
    [
        (
            lambda x: stft(x, hop_length=7, window=torch.hann_window(20))[..., :-1].abs() ** 2,
            [(2, 90), (3, 131)],
        ),
        (
            lambda x: stft(x, win_length=15, center=False, normalized=True, onesided=False).imag,
            [(2, 90), (1, 77)],
        ),
        (lambda x: torch.view_as_real(torch.fft.rfft(x, 16, 1, "ortho")), [(2, 12, 3), (3, 12, 5)]),
        (lambda x: torch.fft.rfft(x).real, [(2, 32), (3, 32)]),
        (lambda x: x.roll((2, -3), (1, -1)).unfold(1, 3, 2), [(2, 7, 5), (1, 10, 2)]),
        (lambda x: F.unfold(x, (2, 3), (2, 1), (1, 0), (1, 2)), [(2, 3, 6, 9), (1, 3, 5, 4)]),
        (
            lambda x: x.var((1, 2), False) + x.std(1).square().sum(1) + x.norm(dim=(1, 2)),
            [(2, 6, 9), (3, 5, 4)],
        ),
        (nn.AdaptiveMaxPool2d(4), [(2, 3, 13, 10), (1, 3, 4, 29), (2, 3, 3, 16)]),
        (lambda x: F.interpolate(x, (7, 9), mode="bicubic"), [(2, 3, 5, 12), (1, 3, 9, 4)]),
        (
            lambda x: F.interpolate(x, scale_factor=3, mode="bilinear", align_corners=True),
            [(2, 3, 5, 6), (1, 3, 9, 4)],
        ),
    ],
)
def test_spectra_pools_and_resizing(step, shapes, export):
    quantized = fq.quantize(Before(step), kit.plain("w8a16"), example_inputs=torch.randn(shapes[0]))
    file = export(quantized, round_activations=False)
    assert max(file.error(quantized, (torch.randn(shape),)) for shape in shapes) < 1e-4


def test_other_complex_arithmetic_is_refused_by_name(export):
    quantized = fq.quantize(
        Before(lambda x: torch.fft.rfft(x).exp().real), "w8a16", example_inputs=torch.randn(2, 8)
    )
    with pytest.raises(fq.ExportError, match="no complex numbers, and so no form for aten.exp"):
        export(quantized)


def test_hard_activations_run_in_integers_with_all_operators(export):
    x = edge_zoo.pictures("mobile", 16)
    quantized = fq.quantize(edge_zoo.build("mobile"), kit.plain("w8a8", all_operators=True), [x])
    file = export(quantized, input_shapes={"x": (16, 3, 16, 16)})
    assert not {"HardSigmoid", "HardSwish", "Mul", "Add", "Clip"} & file.kernels.keys()
    assert zoo.distance(quantized(x), edge_zoo.build("mobile")(x)) < 0.05


def test_the_cast_of_a_pictures_bytes_is_listed_and_what_follows_is_quantized():
    quantized = fq.quantize(
        edge_zoo.build("mixed"), kit.plain("w8a8", all_operators=True), [edge_zoo.pictures("mixed")]
    )
    assert [event.subject for event in kit.events(quantized, "insert_observers", "skipped")] == ["to"]
    assert "the output of sub" in [event.subject for event in kit.events(quantized, "insert_qdq")]


def test_weights_beside_16_bit_inputs_stay_signed(export):
    stored = export(
        fq.quantize(edge_zoo.build("residual"), kit.plain("a16w8"), [edge_zoo.pictures("residual")])
    ).stored(100)
    assert stored.keys() == {"INT8"}


class SamePadding(nn.Conv2d):
    def forward(self, x):
        rows, columns = (max((math.ceil(size / 2) - 1) * 2 + 3 - size, 0) for size in x.shape[2:])
        return super().forward(F.pad(x, (columns // 2, columns - columns // 2, rows // 2, rows - rows // 2)))


def test_tensorflows_padding_traces_for_any_size_within_the_budget():
    model = nn.Sequential(*(SamePadding(3, 3, 3, 2) for _ in range(5))).requires_grad_(False)
    prepared = fq.prepare(model, kit.plain("w8a16"), torch.randn(2, 3, 96, 96))
    assert prepared.program.signature.inputs[0].dims == ("batch", 3, "height", "width")
    torch.testing.assert_close(prepared(x := torch.randn(1, 3, 77, 130)), model(x))


def test_past_the_budget_the_size_is_fixed_unless_the_data_or_the_user_needs_others(monkeypatch):
    monkeypatch.setattr(budget, "MOST_TERMS", 5)
    model, data = nn.Conv2d(3, 3, 3, 2), [torch.randn(2, 3, 9, 9), torch.randn(2, 3, 12, 15)]

    def dims(batches):
        return kit.program_of(fq.quantize(model, kit.plain("w8a8"), batches)).signature.inputs[0].dims

    with pytest.warns(fq.FxQuantWarning, match="set FXQUANT_ANY_SIZE=1.*accepts only size 9"):
        assert dims(data[:1]) == ("batch", 3, 9, 9)
    assert dims(data) == ("batch", 3, "height", "width")
    monkeypatch.setenv("FXQUANT_ANY_SIZE", "1")
    assert dims(data[:1]) == ("batch", 3, "height", "width")


@pytest.mark.parametrize(("nodes", "takes_other_arm"), [(budget.MOST_RETRACED_NODES, True), (0, False)])
def test_another_arm_is_traced_only_within_the_budget(monkeypatch, nodes, takes_other_arm):
    def forward(self, x):
        return self.conv(x) * 1 if x.shape[2] > 12 else self.conv(x)

    monkeypatch.setattr(budget, "MOST_RETRACED_NODES", nodes)
    model = kit.Function(forward, conv=nn.Conv2d(3, 3, 3))
    quantized = fq.quantize(model, kit.plain("w8a16"), [torch.randn(2, 3, 9, 9)])
    guards = kit.program_of(quantized).signature.guards
    assert all(guard.holds({"batch": 2, "height": 20, "width": 9}) for guard in guards) is takes_other_arm


def test_the_length_of_a_tensor_leaves_the_batch_free(export):
    class Counting(nn.Linear):
        def forward(self, x):
            return super().forward(x.reshape(len(x), -1)) + torch.ones(len(x), len("four"))

    quantized = fq.quantize(Counting(8, 4), kit.plain("w8a16"), [torch.randn(2, 2, 4)])
    assert "len" not in globals()
    assert export(quantized).error(kit.graph_of(quantized), (torch.randn(5, 2, 4),)) < 0.01


def test_a_layer_whose_result_is_transposed_and_quantized_passes_the_check(export):
    class Twice(nn.Linear):
        def forward(self, x):
            return super().forward(super().forward(x).mT).mT

    quantized = fq.quantize(Twice(8, 8, bias=False), kit.plain("w8a8"), [x := torch.randn(2, 5, 8, 8)])
    assert export(quantized).error(quantized, (x,)) < 0.01


def test_a_pool_after_a_permutation_takes_large_pictures():
    class ChannelsLast(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Conv2d(3, 24, 1), nn.Conv2d(24, 4, 1)

        def forward(self, x):
            return self.second(nn.functional.max_pool2d(self.first(x).permute(0, 3, 1, 2), 3, 2, 1))

    model, x = ChannelsLast(), torch.randn(2, 3, 24, 24)
    assert zoo.distance(fq.quantize(model, kit.plain("w8a8"), [x])(x), model(x)) < 0.05


def test_a_pool_of_codes_takes_pictures_with_their_channels_last():
    model, x = edge_zoo.build("residual"), edge_zoo.pictures("residual").to(memory_format=torch.channels_last)
    assert zoo.distance(fq.quantize(model, kit.plain("w8a8"), [x])(x), model(x)) < 0.05


@pytest.mark.parametrize("eager", [False, True])
def test_a_linear_call_with_a_vector_is_no_layer(eager):
    class Integral(nn.Module):
        def __init__(self):
            super().__init__()
            self.scores, self.bins = nn.Linear(8, 64), nn.Parameter(torch.rand(64))

        def forward(self, x):
            return F.linear(self.scores(x).softmax(-1), self.bins)

    model, x = Integral(), torch.randn(16, 8)
    expected, quantized = model(x), fq.quantize(model, kit.plain("w8a8", eager=eager), [x])
    assert 0 < zoo.distance(quantized(x), expected) < 0.01
