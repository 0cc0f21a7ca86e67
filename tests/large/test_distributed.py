"""Two processes on this machine, and the same work on a GPU."""

import json
import os
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import kit
import pytest
import torch
import zoo

import fxquant as fq
from fxquant.kernels import build

pytestmark = pytest.mark.filterwarnings("ignore::fxquant.FxQuantWarning")
SCRIPT = Path(__file__).with_name("ranks.py")
RANKS = runpy.run_path(str(SCRIPT))


def needs_gpus(count):
    return pytest.mark.skipif(torch.cuda.device_count() < count, reason=f"needs {count} CUDA or ROCm GPU(s)")


def start_ranks(*arguments, timeout):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    common = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "OMP_NUM_THREADS": "1"}
    common["FXQUANT_TIMEOUT_SECONDS"] = str(timeout)
    return [
        subprocess.Popen(
            [sys.executable, SCRIPT, *arguments],
            env=os.environ | common | {"RANK": rank, "LOCAL_RANK": rank},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpus(2))])
def test_a_silent_rank_fails_the_job_which_then_resumes_to_the_result_of_one_process(tmp_path, device):
    build.library()  # or the ranks would compile it, for longer than they wait
    first, silent = start_ranks(tmp_path, device, "3", timeout=15)
    try:
        assert "TeamError: Rank 0 lost another process" in first.communicate(timeout=300)[1]
    finally:
        for process in (first, silent):
            process.kill()
            process.communicate()
    finished = {path: path.stat().st_mtime_ns for path in tmp_path.glob("refit/run-*/*-block.pt")}
    assert len(finished) == 3

    for process in start_ranks(tmp_path, device, timeout=300):
        errors = process.communicate(timeout=600)[1]
        assert process.returncode == 0, errors
    assert all(path.stat().st_mtime_ns == time for path, time in finished.items())
    facts = json.loads((tmp_path / "facts-0").read_text())
    assert "Rank 1 has another data set" in facts["refusal"] and facts["most batches"] == 4
    attempts = ["outer", "inner", "inner", "between", "outer", "inner", "between", "inner"]
    for rank in "01":
        assert json.loads((tmp_path / f"attempts-{rank}").read_text()) == [["0", "1"], attempts]

    model, data = RANKS["model_and_data"]()
    for name, config in RANKS["CONFIGS"].items():
        ours, theirs = (fq.load(tmp_path / f"{name}-{rank}") for rank in "01")
        alone, x = fq.quantize(model, config, data), torch.cat(data)
        assert torch.equal(ours(x), theirs(x))
        assert zoo.error(ours, model, x) == pytest.approx(zoo.error(alone, model, x), rel=0.1), name
        if name == "observed" and device == "cpu":
            assert torch.equal(ours(x), alone(x))


def test_distributed_needs_a_launcher(monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(fq.ConfigError, match="torchrun"):
        fq.convert(fq.prepare(torch.nn.Linear(8, 8), "w8a16", torch.ones(2, 8), distributed=True))


@needs_gpus(1)
@pytest.mark.parametrize("scheme", ["w4a16", "w8a8", "mxfp4"])
def test_a_streamed_model_is_solved_on_the_gpu(tmp_path, scheme):
    model, batch = zoo.model("llama"), zoo.batch("llama")
    model.save_pretrained(tmp_path / "model")
    torch.cuda.reset_peak_memory_stats()
    quantized = fq.quantize(
        tmp_path / "model", scheme, zoo.data("llama"), device="cuda", work_dir=tmp_path / "work"
    )
    assert torch.cuda.max_memory_allocated() > 0 and quantized.device.type == "cpu"
    expected = zoo.error(kit.quantize("llama", scheme), model, batch)
    assert zoo.error(quantized, model, batch) == pytest.approx(expected, rel=0.3)
