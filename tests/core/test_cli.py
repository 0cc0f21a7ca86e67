import errno
import importlib
import json
import os
import re

import kit
import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
import torch
import zoo
from command_kit import WORDS, run_command, word_tokenizer

import fxquant as fq


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cli")
    word_tokenizer().save_pretrained(folder / "model")
    zoo.build("llama").save_pretrained(folder / "model")
    (folder / "text.txt").write_text(" ".join(WORDS[i - 3] for i in zoo.tokens(1, 600)[0]))
    (folder / "empty.txt").write_text("\n")
    (folder / "two.csv").write_text("a,b\nw1 w2 w3,w4 w5 w6\n")
    (folder / "rows.jsonl").write_text('{"text": "w1"}\n{"text": ')
    return folder


@pytest.fixture
def run(folder, monkeypatch):
    monkeypatch.chdir(folder)
    return run_command


def test_an_unfinished_answer_ends_at_a_whole_word_and_says_so(run, monkeypatch):
    monkeypatch.setattr(importlib.import_module("fxquant.cli.generate"), "_USUAL_TOKENS", 4)
    *words, _ = run("generate model w5 --max-new-tokens 4 --no-lower").split()
    output = run("generate model w5 --no-lower")
    assert "more to say" in output and output.splitlines()[-1].split() == words


def test_quantize_generate_inspect_and_eval(run, folder):
    assert "uint4 per group of 16" in run(
        "quantize model --group-size 16 --calib text.txt --samples 8 --seq-len 32 -o out"
    )
    assert "the recipe (refit)" in run("inspect out")
    quantized, ids = fq.load("out"), torch.tensor([[8]])
    expected = " ".join(WORDS[i - 3] for i in quantized.generate(ids, max_new_tokens=4)[0])
    assert run("generate out w5 --max-new-tokens 4 --no-lower").strip().endswith(expected)
    table = run("eval out --text text.txt --samples 1 --seq-len 64")
    ids = zoo.tokens(1, 600)[:, :64]
    figures = [float(x) for x in re.search(r"perplexity +(\S+) +(\S+)", table).groups()]
    assert figures == pytest.approx(
        [m(ids, labels=ids).loss.exp().item() for m in (zoo.model("llama"), quantized)], rel=2e-3
    )
    assert all(row in table for row in ("weights, MB", "KL divergence", "decode, tokens/s"))


def test_without_text_the_model_writes_its_own_the_same_for_a_seed(run):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        assert "model writes 4 windows" in run(
            f"quantize model --algorithms gptq --samples 4 --seq-len 48 --seed {seed} --no-verify -o {name}"
        )
    assert kit.same_codes(fq.load("a"), fq.load("b")) and not kit.same_codes(fq.load("a"), fq.load("c"))
    assert "writes" not in run("quantize model --algorithms none --no-verify -o plain")


def test_quarks_names_config_files_and_formats(run, folder):
    (folder / "smooth.json").write_text(
        json.dumps({"name": "smooth", "alpha": 0.5, "model_decoder_layers": "model.layers"})
    )
    data = "--calib text.txt --samples 2 --seq-len 32"
    run(
        f"quantize model --scheme w_fp8_a_fp8 --kv-cache fp8 --exclude *.0.mlp --algorithms smooth.json {data} -o fp8"
    )
    loaded = fq.load("fp8")
    assert len(kit.weights(loaded)) == 11 and kit.events(loaded, "smoothquant", "changed")
    assert loaded(zoo.tokens()).cache.layers[0].keys.dtype is torch.uint8
    (folder / "config.json").write_text(kit.plain("w8a16").to_json())
    run("quantize model --config config.json --eager -o model.onnx")
    assert (folder / "model.onnx").stat().st_size < 200_000


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("quantize model --scheme w4a61 -o x", "Did you mean 'w4a16'"),
        ("quantize model --algorithms gtpq -o x", "'gptq'"),
        ("quantize model --exclude lm_haed -o x", "'lm_head'"),
        ("quantize ./absent -o x", "not a folder"),
        ("quantize model -o text.txt", "is a file"),
        ("quantize model --calib empty.txt -o x", "holds no text"),
        ("quantize model --calib rows.jsonl -o x", "Line 2 of rows.jsonl"),
        ("quantize model --calib two.csv -o x", "Name the one to read. The option for that is --column"),
        ("inspect model", "has no fxquant.json"),
    ],
)
def test_errors_are_one_line_with_no_traceback(run, folder, line, message):
    last = run(line, code=1).splitlines()[-1]
    assert last.startswith("Error: ") and message in last and not (folder / "x").exists()


def test_a_failed_write_keeps_the_work_and_the_same_command_resumes(run, folder, monkeypatch):
    line = "quantize model --algorithms gptq --calib text.txt --samples 4 --seq-len 64 --no-verify -o resumed"
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: _fail_in_output(folder))
        output = run(line, 1)
    assert "No space left" in output and "The same command resumes" in output
    assert not (folder / "resumed").exists()
    assert re.search(r"Wrote resumed: .* MB in .* (\d+) of \1 steps came from checkpoints", run(line))
    assert [path.name for path in folder.glob("*resumed*")] == ["resumed"] and kit.weights(fq.load("resumed"))


def _fail_in_output(folder):
    if any(folder.glob(".fxquant-*")):
        raise OSError(errno.ENOSPC, "No space left on device")


def test_a_budget_and_tasks(run, folder):
    (folder / "task.jsonl").write_text("".join(f'{{"text": "w{n} w{n + 1} w7 w9"}}\n' for n in range(3)))
    task = {
        "task": "local_words",
        "dataset_path": "json",
        "dataset_kwargs": {
            "data_files": {"test": str(folder / "task.jsonl")},
            "cache_dir": str(folder / "cache"),
        },
        "test_split": "test",
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "{{text}}",
        "metric_list": [{"metric": "word_perplexity"}],
    }
    (folder / "task.yaml").write_text(json.dumps(task))
    data = "--calib text.txt --samples 4 --seq-len 32"
    output = run(f"quantize model --bits 3.5 --algorithms none {data} --no-verify --tasks task.yaml -o mixed")
    widths = {
        codes.grid.format.bits for name, codes in kit.weights(fq.load("mixed")).items() if "proj" in name
    }
    assert min(widths) < 3.5 < max(widths)
    score = re.search(r"word_perplexity +(\S+)", output)[1]
    assert re.search(rf"word_perplexity +\S+ +{score}", run("eval mixed --tasks task.yaml"))


def test_an_onnx_file_with_arrays(run, folder):
    text = (
        '<ir_version: 8, opset_import: ["": 13]> g (float[n, 32] x) => (float[n, 8] y) { y = MatMul(x, w) }'
    )
    model, weight, x = onnx.parser.parse_model(text), torch.randn(32, 8), torch.randn(64, 32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight.numpy(), "w"))
    onnx.save(model, "float.onnx")
    np.save("x.npy", x.double().numpy())
    run("quantize float.onnx --scheme w8a8 --all-operators --calib x.npy -o int8.onnx")
    y = onnxruntime.InferenceSession("int8.onnx").run(["y"], {"x": x.numpy()})[0]
    assert 0 < zoo.distance(torch.from_numpy(y), x @ weight) < 0.05
    np.savez("named.npz", x=x.numpy())
    assert kit.weights(fq.quantize("float.onnx", "w8a8", "named.npz"))
    assert "give its inputs as arrays" in run("quantize float.onnx --calib text.txt -o other.onnx", 1)
    assert "Pass --calib with .npy" in run("quantize float.onnx --scheme w8a8 -o other.onnx", 1)
    assert "overwrite the float model" in run("quantize float.onnx -o float.onnx", 2)
