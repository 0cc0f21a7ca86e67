"""Weights that stay on disk give the results of weights in memory."""

import errno
import functools
import gc
import json
import os
import shutil
import sys
import time

import kit
import pytest
import torch
import transformers as hf
import zoo
from safetensors.torch import load_file

import fxquant as fq
from fxquant.calibration import storage
from fxquant.models import shards
from fxquant.runs import paging

pytestmark = pytest.mark.filterwarnings("ignore::fxquant.FxQuantWarning")


@pytest.fixture(autouse=True)
def tiny_tensors_are_paged(monkeypatch):
    monkeypatch.setattr(paging, "SMALLEST_PAGED", 1024)


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @functools.cache
    def save(name, dtype=torch.float32):
        folder = tmp_path_factory.mktemp(name)
        zoo.build(name, dtype).save_pretrained(folder, max_shard_size="100KB")
        return folder

    return save


def large_weights_are_paged(module):
    weights = [w for w in module.program.weights.values() if w.nbytes >= paging.SMALLEST_PAGED]
    return bool(weights) and all(map(paging.is_paged, weights))


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("llama", fq.preset("w8a8", algorithms=["rotation", "autosmoothquant", "gptq"])),
        ("gpt2", kit.plain("w8a8")),
        ("mixtral", fq.preset("w4a16")),
    ],
)
def test_streaming_gives_the_codes_of_a_model_in_memory(folder_of, name, config, monkeypatch):
    expected = kit.quantize(name, config)
    monkeypatch.setenv(storage.BUDGET_VARIABLE, "0")
    streamed = fq.quantize(folder_of(name), config, zoo.data(name))
    assert kit.same_codes(streamed, expected)
    assert torch.equal(zoo.logits(streamed, zoo.batch(name)), zoo.logits(expected, zoo.batch(name)))
    assert large_weights_are_paged(streamed)
    assert streamed.program.carried.folder == str(folder_of(name))


@pytest.mark.parametrize(("format", "file"), [("compressed-tensors", "out"), ("gguf", "out.gguf")])
def test_streamed_exports_are_the_same_files(folder_of, tmp_path, format, file):
    config = kit.plain("gguf-q4_1" if format == "gguf" else "w4a16", target=format)
    folder = folder_of("llama", torch.bfloat16)
    for side, model in (("a", folder), ("b", hf.AutoModelForCausalLM.from_pretrained(folder))):
        fq.export(fq.quantize(model, config), tmp_path / side / file, format)
    written = [
        {
            str(p.relative_to(tmp_path / side)): p.read_bytes()
            for p in (tmp_path / side).rglob("*")
            if p.is_file()
        }
        for side in "ab"
    ]
    assert written[0] == written[1] and written[0]


@pytest.mark.parametrize(("name", "dtype"), [("mixtral", "auto"), ("llama", "bfloat16"), ("resnet", "auto")])
def test_the_loaded_model_is_the_one_that_transformers_loads(folder_of, name, dtype):
    model = shards.load(folder_of(name), paging.Scratch(), dtype)
    expected = type(model).from_pretrained(folder_of(name), dtype=dtype).state_dict()
    assert all(torch.equal(tensor, expected[key]) for key, tensor in model.state_dict().items())
    assert all(paging.is_paged(p) for p in model.parameters() if p.nbytes >= paging.SMALLEST_PAGED)


def test_a_model_that_accelerate_offloaded_is_quantized_and_left_alone(folder_of, tmp_path):
    places = {"model.embed_tokens": "disk", "lm_head": "disk", "model.layers.1": "disk"}
    places |= dict.fromkeys(("model.layers.0", "model.norm", "model.rotary_emb"), "cpu")
    model = hf.AutoModelForCausalLM.from_pretrained(
        folder_of("llama"), device_map=places, offload_folder=tmp_path
    )
    config, batch = fq.preset("w4a16", algorithms=["gptq"]), zoo.batch("llama")
    quantized, expected = fq.quantize(model, config, zoo.data("llama")), kit.quantize("llama", config)
    assert kit.same_codes(quantized, expected)
    assert len(quantized.program.weights) == len(expected.program.weights)  # the tie is kept
    assert model.model.layers[1].mlp.up_proj.weight.is_meta
    assert zoo.error(model, zoo.model("llama"), batch) < 1e-6
    with pytest.raises(fq.ConfigError, match="device_map"):
        fq.quantize(model, kit.eager(config), zoo.data("llama"))


def test_damaged_folders_are_refused_by_name(folder_of, tmp_path):
    def broken(change):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        shutil.copytree(folder_of("llama"), folder)
        change(folder, min(folder.glob("*.safetensors")))
        return folder

    def point_outside(folder, shard):
        index = {"weight_map": dict.fromkeys(load_file(shard), f"../{shard.name}")}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))

    for change, message in [
        (lambda _, shard: os.truncate(shard, shard.stat().st_size - 1), "00001.* is damaged"),
        (lambda _, shard: shard.unlink(), "lacks model-00001"),
        (point_outside, "outside its folder"),
    ]:
        with pytest.raises(fq.LoadError, match=message):
            fq.quantize(broken(change), "w4a16")
    with pytest.raises(fq.LoadError, match="is not a folder"):
        fq.quantize(tmp_path / "missing", "w4a16")
    with pytest.raises(fq.ConfigError, match="given by name"):
        fq.quantize(zoo.model("llama"), "w4a16", dtype="float16")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a process see and drop its mapped pages")
def test_pages_are_handed_back_and_the_values_stay(tmp_path, monkeypatch):
    monkeypatch.setattr(paging, "_MOST_RESIDENT", 4 << 20)
    values = torch.arange(8 << 20, dtype=torch.int32)
    paged = paging.Scratch(tmp_path).keep(values)[1:]
    gc.collect()
    assert torch.equal(paged, values[1:]) and paging.is_paged(paged) and not list(tmp_path.iterdir())

    def resident_kilobytes():
        with open("/proc/self/smaps") as maps:
            return int(maps.read().partition(str(tmp_path))[2].partition("Rss:")[2].split()[0])

    deadline = time.monotonic() + 20
    while resident_kilobytes() > 8 << 10 and time.monotonic() < deadline:
        time.sleep(0.02)
    assert resident_kilobytes() <= 8 << 10
    assert torch.equal(paged, values[1:])


def test_a_full_disk_is_an_error_that_leaves_no_file(tmp_path, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(torch, "from_file", full)
    with pytest.raises(fq.DiskError, match="No space left.*work_dir"):
        paging.Scratch(tmp_path).keep(torch.ones(1024))
    assert not list(tmp_path.iterdir())


def test_each_long_stage_logs_the_time_left(folder_of, monkeypatch, caplog):
    monkeypatch.setattr("fxquant.runs.progress.LOG_SECONDS", 0)
    monkeypatch.setattr("fxquant.calibration.streams._MOST_WEIGHT_BYTES", 1024)
    with caplog.at_level("INFO", logger="fxquant"):
        fq.quantize(folder_of("llama"), "w4a16", [zoo.tokens(1, 32, seed=seed) for seed in range(4)])
    stages = {message.partition(":")[0] for message in caplog.messages if message.endswith(" left")}
    assert stages >= {"Checking on held-out data", "Solving blocks"}
