"""All that is stored is checksummed, private where it shows the data, and not needed once it is loaded."""

import os
import random
import stat

import kit
import pytest
import source_kit as sources
import torch
from torch import nn

import fxquant as fq
from fxquant.backends.saved import weights_file
from fxquant.calibration.storage import Store
from fxquant.runs import limits, resume

GPTQ = fq.preset("w4a16", algorithms=["gptq"], group_size=32)


def flipped(content, chance):
    damaged = bytearray(content)
    damaged[chance.randrange(len(content))] ^= chance.choice([1 << chance.randrange(8), 255])
    return damaged


@pytest.fixture(scope="module")
def model():
    return nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 8))


def test_a_flipped_byte_anywhere_in_a_saved_model(tmp_path, model):
    fq.save(fq.quantize(model, GPTQ, [torch.randn(64, 32)]), tmp_path, sources.tokenizer("a", template="x"))
    chance = random.Random(0)
    for name, content in sources.snapshot(tmp_path).items():
        if name == "README.md":  # it is the user's to edit, and is never read
            continue
        for _ in range(150 if name == "fxquant.json" else 8):
            (tmp_path / name).write_bytes(flipped(content, chance))
            with pytest.raises(fq.LoadError):
                fq.load(tmp_path)
        (tmp_path / name).write_bytes(content)
    description = (tmp_path / "fxquant.json").read_text()
    (tmp_path / "fxquant.json").write_text(description.replace('"version":2', '"version":1'))
    with pytest.raises(fq.LoadError, match="checksum"):
        fq.load(tmp_path)


def test_a_flipped_byte_anywhere_in_a_work_folder(tmp_path, model):
    data, work, chance = [torch.randn(64, 32)], tmp_path / "work", random.Random(0)
    expected = fq.quantize(model, GPTQ, data, work_dir=work)
    assert {stat.S_IMODE(path.stat().st_mode) for path in (work, *work.glob("run-*"))} == {0o700}
    checkpoints = list(work.glob("run-*/*.pt"))
    assert checkpoints
    for path in checkpoints:
        content = path.read_bytes()
        for _ in range(30):
            path.write_bytes(flipped(content, chance))
            with pytest.warns(fq.FxQuantWarning, match="damaged"):
                assert resume.read_file(path) is None
    with pytest.warns(fq.FxQuantWarning, match="damaged"):
        assert kit.same_codes(fq.quantize(model, GPTQ, data, work_dir=work), expected)


def test_a_flipped_byte_in_spilled_activations(tmp_path):
    held = (store := Store(0, tmp_path)).hold(torch.randn(100))
    path = next(path for path in tmp_path.rglob("*") if path.is_file())
    path.write_bytes(flipped(path.read_bytes(), random.Random(0)))
    with pytest.raises(fq.DataError, match="damaged"):
        held.get()
    assert store.files == 1


@pytest.mark.parametrize("most_read_whole", [0, 1 << 20])
def test_a_loaded_model_outlives_its_file(tmp_path, model, monkeypatch, most_read_whole):
    monkeypatch.setattr(weights_file, "_MOST_READ_WHOLE", most_read_whole)
    x = torch.randn(4, 32)
    fq.save(quantized := fq.quantize(model, kit.plain("w8a16"), [x]), tmp_path)
    loaded = fq.load(tmp_path)
    path = next(tmp_path.glob("weights-*"))
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert torch.equal(loaded(x), quantized(x))


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/pod/box",
            {"pod/cpu.max": "50000 100000", "pod/box/cpu.max": "max 100000", "pod/memory.max": "4096"},
        ),
        (
            "4:cpu,cpuacct:/docker/x\n3:memory:/docker/x",
            {
                "cpu,cpuacct/cpu.cfs_quota_us": "100000",
                "cpu,cpuacct/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": "4096",
            },
        ),
    ],
)
def test_limits_are_the_containers(tmp_path, monkeypatch, membership, files):
    monkeypatch.setattr(limits, "_ROOT", tmp_path)
    monkeypatch.setattr(limits, "_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    assert limits.cpu_count() == 64 and limits.free_memory() > 4096
    for name, text in {"cgroup": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert (limits.cpu_count(), limits.free_memory()) == (1, 0)
