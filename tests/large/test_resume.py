"""A run that is stopped anywhere goes on to the result of an unbroken one."""

import errno
import itertools

import kit
import pytest
import torch
import zoo
from torch import nn

import fxquant as fq
from fxquant.backends.files.atomic import staged_folder
from fxquant.calibration import snapshots
from fxquant.calibration.solvers import gptq
from fxquant.calibration.streams import Stream
from fxquant.ir.layers import LAYER, layer_of
from fxquant.runs import values
from fxquant.runs.workspace import Workspace

pytestmark = pytest.mark.filterwarnings("ignore:.*damping:fxquant.FxQuantWarning")
GPTQ = fq.preset("w4a16", algorithms=["gptq"])
HISTOGRAM = kit.Spec(
    fq.Dtype.int8, observer_cls=fq.PerTensorPercentileObserver, qscheme=fq.QSchemeType.per_tensor
)


def prepared_in(folder, name, config, data=None):
    return fq.calibrate(kit.prepare(name, config, work_dir=folder), data or zoo.data(name))


def assert_same(a, b):
    assert a.program.weights.keys() == b.program.weights.keys()
    assert all(torch.equal(weight, b.program.weights[name]) for name, weight in a.program.weights.items())
    assert a.program.events == b.program.events


def fill_disk_after(monkeypatch, count):
    write, calls = values.write, itertools.count()

    def failing(value, file):
        if next(calls) >= count:
            file.write(b"half")
            raise OSError(errno.ENOSPC, "No space left on device")
        write(value, file)

    monkeypatch.setattr(values, "write", failing)


@pytest.mark.parametrize(
    ("name", "config", "writes", "snapshot_seconds"),
    [
        ("llama", fq.preset("w8a8"), 6, 60),
        ("gpt2", fq.preset("w4a16"), 13, 0),
        ("llama", fq.preset("w3a16", effort="max"), 5, 60),
        ("mixtral", kit.config(HISTOGRAM, HISTOGRAM), 2, 60),
        (
            "depthwise",
            fq.preset("w4a8", algorithms=[fq.AdaRoundConfig(granularity="block", iterations=5)]),
            2,
            60,
        ),
    ],
)
def test_a_disk_that_keeps_filling_changes_nothing(
    tmp_path, monkeypatch, name, config, writes, snapshot_seconds
):
    expected = fq.convert(prepared_in(tmp_path / "unbroken", name, config))
    monkeypatch.setattr(snapshots, "LEAST_SECONDS", snapshot_seconds)
    monkeypatch.setattr(snapshots, "MOST_TIME_SHARE", float("inf"))
    prepared, failures = prepared_in(tmp_path / "broken", name, config), 0
    while True:
        with monkeypatch.context() as patch:
            fill_disk_after(patch, writes)
            try:
                resumed = fq.convert(prepared)
                break
            except fq.DiskError as error:
                assert "No space left" in str(error) and (failures := failures + 1) < 20
    assert failures >= 2
    assert_same(resumed, expected)
    assert kit.same_codes(resumed, kit.quantize(name, config))


def test_finished_blocks_are_neither_solved_nor_run_again(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshots, "LEAST_SECONDS", 0)
    monkeypatch.setattr(snapshots, "MOST_TIME_SHARE", float("inf"))
    solve, run_until, solved, run = gptq.GPTQ.solve, Stream._run_until, [], set()

    def solving(solver, problem):
        solved.append(layer_of(problem.layers[0]).name)
        if solved[-1] == "model.layers.1.mlp.down_proj" and solved.count(solved[-1]) == 1:
            raise KeyboardInterrupt
        return solve(solver, problem)

    def running(stream, stop):
        run.update(layer_of(node).name for node in stream.calls[stream.place : stop] if LAYER.has(node))
        run_until(stream, stop)

    monkeypatch.setattr(gptq.GPTQ, "solve", solving)
    with pytest.raises(KeyboardInterrupt):
        fq.convert(prepared_in(tmp_path, "llama", GPTQ))
    monkeypatch.setattr(Stream, "_run_until", running)
    count = len(solved)
    fq.convert(prepared_in(tmp_path, "llama", GPTQ))
    assert solved[count:] == ["model.layers.1.mlp.gate_proj", "model.layers.1.mlp.down_proj"]
    assert run and not any(".layers.0." in name for name in run)


def test_checkpoints_of_other_work_are_noticed_and_kept_apart(tmp_path):
    def model(change=0.0):
        torch.manual_seed(0)
        layers = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 8))
        layers[0].weight.data[5, 7] += change
        return layers

    data = [torch.randn(80, 64), torch.randn(80, 64)]
    fq.quantize(model(), GPTQ, data, work_dir=tmp_path)
    for subject, arguments in [
        ("model", (model(0.5), GPTQ, data)),
        ("config", (model(), fq.preset("w3a16", algorithms=["gptq"]), data)),
        ("data set", (model(), GPTQ, [data[0], 2 * data[1]])),
    ]:
        with pytest.warns(fq.FxQuantWarning, match=f"another {subject}. They are not used"):
            assert kit.same_codes(fq.quantize(*arguments, work_dir=tmp_path), fq.quantize(*arguments))


def test_a_damaged_checkpoint_is_done_again(tmp_path):
    prepared = prepared_in(tmp_path, "llama", GPTQ)
    expected = fq.convert(prepared)
    victim = sorted(tmp_path.glob("run-*/*-block.pt"))[2]
    victim.write_bytes(victim.read_bytes()[:-100])
    with pytest.warns(fq.FxQuantWarning, match="is damaged"):
        assert_same(fq.convert(prepared), expected)


@pytest.mark.filterwarnings("error::fxquant.FxQuantWarning")
def test_the_parts_of_a_model_resume_apart_in_one_folder(tmp_path):
    def run(results):
        with Workspace(tmp_path) as workspace:
            logs = [workspace.open_resume_log({"model": part}, part) for part in ("vision", "text")]
            return [log.step("block", results.pop) for log in logs]

    assert run([2, 1]) == run([]) == [1, 2]


def test_two_runs_cannot_write_one_folder(tmp_path):
    with Workspace(tmp_path / "work"), pytest.raises(fq.BusyError, match="Another run"):
        fq.convert(prepared_in(tmp_path / "work", "llama", GPTQ))
    with staged_folder(tmp_path / "out", "last") as stage:
        (stage / "last").write_text("first writer")
        with pytest.raises(fq.BusyError), staged_folder(tmp_path / "out", "last"):
            pass
    assert {path.name for path in tmp_path.rglob("*")} == {"out", "last", ".last.fxquant"}


def test_what_cannot_be_checkpointed_is_refused_first(tmp_path):
    class Forgetful(fq.PerTensorMinMaxObserver):
        def observe(self, rows):
            self.extremes = rows.amin(dim=1), rows.amax(dim=1)

    spec = kit.Spec(fq.Dtype.int8, observer_cls=Forgetful, qscheme=fq.QSchemeType.per_tensor)
    with pytest.raises(fq.ConfigError, match=r"Forgetful to define state\(\)"):
        kit.prepare("llama", kit.config(inputs=spec), work_dir=tmp_path)
    with pytest.raises(fq.ConfigError, match="Use graph mode"):
        fq.prepare(zoo.build("llama"), kit.eager(GPTQ), work_dir=tmp_path)
