"""What all checkpoints share: a Hugging Face folder, written whole, of the original architecture."""

import copy
import errno
import json
import os
import signal
from pathlib import Path

import export_kit as kit
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

import fxquant as fq
from fxquant.ir import ops
from fxquant.ir.layers import layer_nodes, layer_of

FORMAT = "compressed-tensors"

pytestmark = pytest.mark.filterwarnings("ignore::fxquant.FxQuantWarning")


@pytest.fixture(scope="module")
def w4():
    return kit.quantize("llama", "w4a16")


@pytest.fixture(scope="module")
def w8():
    return kit.quantize("llama", "w8a16")


def snapshot(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_loaded_model_gives_a_complete_folder(tmp_path, w4):
    fq.save(w4, tmp_path / "saved")
    loaded, out = fq.load(tmp_path / "saved"), tmp_path / "out"
    loaded.generation_config.max_new_tokens = 17
    _, text = kit.said(fq.export, loaded, out, format=FORMAT, tokenizer=kit.tokenizer(), max_shard_bytes=8000)
    assert "Written dequantized" in text and "model.embed_tokens" in text
    files = json.loads((out / "model.safetensors.index.json").read_text())["weight_map"]
    assert files == {name: path.name for path in out.glob("*.safetensors") for name in load_file(path)}
    assert len(set(files.values())) > 2 and "lm_head.weight" not in files
    assert hf.AutoConfig.from_pretrained(out).tie_word_embeddings
    assert hf.GenerationConfig.from_pretrained(out).max_new_tokens == 17
    assert hf.AutoTokenizer.from_pretrained(out).chat_template == kit.tokenizer().chat_template


def test_the_tie_flag_tells_the_truth(tmp_path):
    fq.export(kit.quantize("llama", "w4a16", exclude="lm_head"), tmp_path, format=FORMAT)
    tensors = load_file(tmp_path / "model.safetensors")
    assert not hf.AutoConfig.from_pretrained(tmp_path).tie_word_embeddings
    assert torch.equal(tensors["lm_head.weight"], kit.model("llama").lm_head.weight)
    assert not torch.equal(tensors["model.embed_tokens.weight"], tensors["lm_head.weight"])


def test_a_second_export_leaves_no_stale_shards_and_keeps_other_files(tmp_path, w4, w8):
    fq.export(w8, tmp_path / "out", format=FORMAT, max_shard_bytes=8000)
    (tmp_path / "out" / "README.md").write_text("mine")
    fq.export(w4, tmp_path / "out", format=FORMAT)
    fq.export(w4, tmp_path / "fresh", format=FORMAT)
    record = {".config.json.fxquant": b""}  # it lists the card only where that is ours
    assert snapshot(tmp_path / "out") | record == snapshot(tmp_path / "fresh") | record | {
        "README.md": b"mine"
    }


def test_a_float_models_folder_is_not_overwritten(tmp_path, w4):
    kit.model("llama").save_pretrained(tmp_path)
    before = snapshot(tmp_path)
    with pytest.raises(fq.ExportError, match="would be overwritten"):
        fq.export(w4, tmp_path, format="quark")
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(("name", "format"), [("", FORMAT), ("model.gguf", "gguf")])
@pytest.mark.parametrize(
    ("fault", "raised"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), fq.ExportError),
        (KeyboardInterrupt(), KeyboardInterrupt),
    ],
)
def test_a_failed_export_leaves_the_previous_one(tmp_path, monkeypatch, w4, w8, name, format, fault, raised):
    fq.export(w8, tmp_path / name, format=format)
    before = snapshot(tmp_path)

    def fail(_):
        raise fault

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(raised):
        fq.export(w4, tmp_path / name, format=format)
    assert snapshot(tmp_path) == before


def test_ctrl_c_between_two_renames_waits_for_the_rest(tmp_path, monkeypatch, w4, w8):
    fq.export(w8, tmp_path / "out", format=FORMAT, max_shard_bytes=8000)
    fq.export(w4, tmp_path / "fresh", format=FORMAT)
    replace = Path.replace
    monkeypatch.setattr(Path, "replace", lambda *paths: (replace(*paths), signal.raise_signal(signal.SIGINT)))
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        with pytest.raises(KeyboardInterrupt):
            fq.export(w4, tmp_path / "out", format=FORMAT)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert snapshot(tmp_path / "out") == snapshot(tmp_path / "fresh")


@pytest.mark.parametrize("format", [FORMAT, "quark", "gguf"])
@pytest.mark.parametrize("addition", ["rotation", "scale", "bias"])
def test_what_the_original_architecture_lacks_is_refused(tmp_path, w4, format, addition):
    changed = copy.deepcopy(w4)
    program = changed.program
    layer = next(node for node in layer_nodes(program) if layer_of(node).name.endswith("down_proj"))
    if addition == "rotation":
        layer.update_arg(0, program.insert_before(layer, ops.hadamard, layer.args[0], 32))
    elif addition == "scale":
        scale = program.add_weight("smoothing_scale", torch.ones(96))
        layer.update_arg(0, program.insert_before(layer, ops.aten.mul.Tensor, layer.args[0], scale))
    else:
        layer.args = (*layer.args[:2], program.add_weight("new_bias", torch.ones(64)))
    with pytest.raises(fq.ExportError, match=f"down_proj.*target='{format}'"):
        fq.export(changed, tmp_path / "out", format=format)


def test_what_no_loader_could_read_is_refused(tmp_path):
    plain = fq.quantize(torch.nn.Linear(32, 8), "w8a16", example_inputs=torch.ones(2, 32))
    for quantized, message in [
        (plain, "no transformers model"),
        (kit.quantize("gpt2", "w4a16"), "Nothing would stay quantized.*Conv1D"),
        (kit.quantize("mixtral", "w8a16", exclude="*down_proj"), "one scheme for both"),
        (kit.quantize("llama", "gguf-q4_1"), "this grid is GGUF's"),
        (kit.quantize("llama", "mxint8"), "cannot hold model.layers.0.self_attn.q_proj"),
        (kit.quantize("llama", "w8a16", kv_cache="int8_per_token"), "cannot hold this KV cache"),
    ]:
        with pytest.raises(fq.ExportError, match=message):
            fq.export(quantized, tmp_path, format=FORMAT)
    assert snapshot(tmp_path) == {}
