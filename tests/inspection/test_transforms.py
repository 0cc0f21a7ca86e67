"""The rewrites that a program records, made again on the float model."""

import dataclasses
from pathlib import Path

import kit
import pytest
import torch
import zoo
from torch import nn

import fxquant as fq
from fxquant.ir.transforms import Rescalings, Rotations


class Residual(nn.Module):
    """Its weights come from integers, so they are the same on every machine."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(24, 32), nn.Linear(32, 24)
        self.norm, self.last_norm = nn.RMSNorm(32), nn.RMSNorm(32)
        self.up, self.down = nn.Linear(32, 32), nn.Linear(32, 32)
        generator = torch.Generator().manual_seed(0)
        for weight in self.parameters():
            weight.data = torch.randint(-99, 100, weight.shape, generator=generator) / 256 + (
                weight.dim() == 1
            )

    def forward(self, ids):
        x = self.embed(ids)
        return self.head(self.last_norm(x + self.down(self.up(self.norm(x)).tanh())))


IDS = [torch.arange(24).view(2, 12)]
REWRITES = [fq.RotationConfig(random_r1=True, r4=True), "smoothquant"]


def worst_error(report):
    return max(max(x.weight_error, x.error_alone, x.error_accumulated) for x in report.layers)


@pytest.mark.parametrize(
    ("name", "algorithms", "kinds"),
    [
        (
            "llama",
            ["smoothquant", fq.RotationConfig(r2=True, random_r1=True, random_r2=True)],
            "scales stream values",
        ),
        (
            "llama",
            [fq.RotationConfig(online_r1_rotation=True, r3=True, r4=True), "smoothquant"],
            "keys input scales",
        ),
        ("bert", ["smoothquant", "smoothquant"], "scales scales"),
        ("depthwise", ["cle"], "scales"),
    ],
)
def test_a_loaded_model_has_only_the_error_of_its_rounding(name, algorithms, kinds, tmp_path):
    fine = kit.Spec(fq.Dtype.int16)
    config = kit.config(fine, dataclasses.replace(fine, is_dynamic=True), algo_config=algorithms, seed=7)
    fq.save(kit.quantize(name, config), tmp_path)
    loaded = fq.load(tmp_path)
    assert [getattr(transform, "site", "scales") for transform in loaded.program.transforms] == kinds.split()
    loaded.program.events.clear()
    report = fq.inspect(loaded, zoo.model(name), zoo.data(name, 1), measured=0)
    assert worst_error(report) < 1e-3 and not report.comparison.notes


def test_a_pass_that_is_undone_leaves_no_record(monkeypatch):
    monkeypatch.setattr("fxquant.passes.rotate.hadamard_transform", lambda weight, block: weight)
    quantized = fq.quantize(Residual(), fq.preset("w8a8", algorithms=REWRITES), IDS)
    assert [type(transform) for transform in quantized.program.transforms] == [Rescalings]


def test_a_record_that_does_not_fit_is_reported():
    quantized = fq.quantize(Residual(), kit.plain("w8a8"), IDS)
    quantized.program.transforms = (
        Rotations("stream", {"up": 5}),
        Rotations("input", {"nowhere": 32}),
        Rescalings({"down": torch.ones(3), "head": torch.zeros(32)}),
    )
    notes = fq.inspect(quantized, Residual(), IDS).comparison.notes
    assert [note.split(" at ")[1].split(", so")[0] for note in notes] == ["up", "nowhere", "down, head"]


def test_the_rewrites_of_format_version_1_are_read_from_the_weights():
    """The release saved this: `Residual` in w8a8 with `REWRITES`, calibrated on `IDS`."""
    loaded = fq.load(Path(__file__).with_name("version-1"))
    assert loaded.program.transforms is None
    assert worst_error(fq.inspect(loaded, Residual(), IDS)) < 0.03
    loaded.program.transforms = ()
    assert worst_error(fq.inspect(loaded, Residual(), IDS)) > 1
