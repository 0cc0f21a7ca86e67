"""Every tensor and side file of the source is quantized, carried unchanged, or refused."""

import json
import os
import random

import kit
import pytest
import source_kit as sources
import torch
import transformers as hf
import zoo
from click.testing import CliRunner
from safetensors.torch import load_file, save_file

import fxquant as fq
from fxquant.cli import main
from fxquant.models import pretrained, shards
from fxquant.runs import paging

pytestmark = pytest.mark.filterwarnings("ignore::fxquant.FxQuantWarning")
PLAIN = kit.plain("w8a16")


def test_a_tower_is_carried_counted_and_never_rotated_away(tmp_path):
    model = sources.vision_language_model()
    with pytest.warns(fq.FxQuantWarning, match="vision_tower.*carried unchanged"):
        quantized = fq.quantize(model, fq.preset("w8a16", algorithms=["rotation"]))
    state = model.state_dict()
    tower = {name: x for name, x in state.items() if "vision" in name or "projector" in name}
    fq.save(quantized, tmp_path)
    for twin in (quantized, fq.load(tmp_path)):
        assert sources.same_tensors(twin.program.carried.weights, tower)
        report, total = fq.inspect(twin), sum(x.nbytes for x in state.values())
        assert report.summary.float_bytes == total
        assert report.quantized_fraction < 1 - sum(x.nbytes for x in tower.values()) / total
    assert fq.plan(model, PLAIN).float_bytes == total
    assert any("projector" in event.detail for event in kit.events(quantized, "rotation", "skipped"))
    result = CliRunner().invoke(main, ["generate", str(tmp_path), "photos/cat.jpg"])
    assert result.exit_code == 1 and "no file or folder photos/cat.jpg" in result.output


@pytest.mark.parametrize("seed", range(6))
def test_stray_tensors_are_carried_and_missing_ones_refused(tmp_path, seed):
    chance, folder = random.Random(seed), sources.published(tmp_path / "source")
    names = ["mtp.fc.weight", "model.layers.1.eh_proj.weight", "model.norm.shift", "value_head.weight"]
    strays = {name: torch.randn(chance.choice([(64,), (300, 64)])) for name in chance.sample(names, 2)}
    tensors = sources.edit_tensors(folder, lambda own: own | strays)
    source = folder if seed % 2 else hf.AutoModelForCausalLM.from_pretrained(folder)
    fq.save(fq.quantize(source, PLAIN), tmp_path / "saved")
    loaded = fq.load(tmp_path / "saved")
    assert sources.same_tensors(loaded.program.carried.extras, strays)
    assert fq.inspect(loaded).summary.float_bytes == sum(x.nbytes for x in tensors.values())
    lost = chance.choice(sorted(tensors.keys() - strays.keys()))
    sources.edit_tensors(folder, lambda own: {name: x for name, x in own.items() if name != lost})
    with pytest.raises(fq.LoadError, match=f"lacks 1 .* {lost}"):
        fq.quantize(folder, kit.eager(PLAIN) if seed % 2 else PLAIN)


def test_layers_that_the_user_left_out_and_old_buffers_are_not_carried(tmp_path):
    folder = sources.published(tmp_path, sources.llama(num_hidden_layers=2))
    sources.edit_tensors(
        folder, lambda own: own | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}
    )
    quantized = fq.quantize(hf.AutoModelForCausalLM.from_pretrained(folder, num_hidden_layers=1), PLAIN)
    assert not quantized.program.carried.tensors and "tokenizer.json" in quantized.program.carried.files
    assert "model.layers.1" in [event.subject for event in kit.events(quantized, "source")]


def test_side_files_travel_and_nothing_else_does(tmp_path):
    folder = sources.published(tmp_path / "client-x" / "model")
    wanted = {
        "preprocessor_config.json": b'{"size": 3}',
        "LICENSE": b"terms",
        "modules.json": b'[{"path": ""}, {"path": "1_Pooling"}, {"path": "../outside"}]',
        "1_Pooling/config.json": b'{"mean": true}',
    }
    for name, content in (wanted | {"training_args.bin": b"x", "train.py": b"x", ".env": b"x"}).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    (tmp_path / "key").write_text("secret")
    (folder / "NOTICE").symlink_to(tmp_path / "key")
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"name_or_path": str(folder)}))
    quantized = fq.quantize(folder, PLAIN)
    fq.save(quantized, tmp_path / "saved")
    fq.save(fq.load(tmp_path / "saved"), tmp_path / "again")
    written = sources.snapshot(tmp_path / "again")
    assert written.items() >= wanted.items()
    assert {name for name in written.keys() - wanted.keys() if not name.startswith("weights-")} == {
        *("fxquant.json", "README.md", "config.json", "generation_config.json"),
        "tokenizer.json",
        "tokenizer_config.json",
    }
    report = fq.inspect(quantized)
    assert not any(b"client-x" in text for text in (*written.values(), report.to_html().encode()))
    assert fq.load(tmp_path / "again").program.carried.folder == str(folder)  # from the user's cache


def test_only_the_folder_with_these_weights_gives_the_tokenizer(tmp_path):
    sources.published(tmp_path, words="abc")
    sources.published(tmp_path / "v2", words="cba")
    model = hf.AutoModelForCausalLM.from_pretrained(tmp_path, subfolder="v2")
    files = fq.quantize(model, PLAIN).program.carried.files
    assert files["tokenizer.json"] == (tmp_path / "v2" / "tokenizer.json").read_bytes()
    model.get_input_embeddings().weight.data[50] += 1  # a token was added and trained
    assert not fq.quantize(model, PLAIN).program.carried.files


def test_a_folder_means_what_it_means_to_from_pretrained(tmp_path):
    folder = sources.published(tmp_path)
    (folder / "generation_config.json").unlink()
    newer = {name: x.bfloat16() for name, x in sources.llama().state_dict().items()}
    save_file(newer, folder / "new.safetensors", {"format": "pt"})
    sources.edit_config(folder, transformers_weights="new.safetensors", dtype=None, no_repeat_ngram_size=3)
    expected = hf.AutoModelForCausalLM.from_pretrained(folder)
    for model in (shards.load(folder, paging.Scratch()), pretrained.load(folder)):
        assert model.dtype == expected.dtype == pretrained.skeleton(folder).dtype == torch.bfloat16
        assert sources.same_tensors(model.state_dict(), newer)
        assert model.generation_config.no_repeat_ngram_size == 3


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"architectures": ["Mine"], "auto_map": {"AutoModelForCausalLM": "mine.Mine"}}, "trust-remote-code"),
        ({"auto_map": {"AutoModelForCausalLM": "mine.Mine"}}, "trust-remote-code"),
        ({"architectures": ["Mine"]}, "saved from a Mine"),
    ],
)
def test_the_stock_class_never_stands_in_for_another(tmp_path, fields, message):
    sources.edit_config(sources.published(tmp_path), **fields)
    with pytest.raises(fq.LoadError, match=message):
        fq.quantize(tmp_path, PLAIN)


def test_an_adapter_is_not_ignored(tmp_path):
    (sources.published(tmp_path) / "adapter_config.json").write_text("{}")
    with pytest.raises(fq.LoadError, match="adapter"):
        fq.quantize(tmp_path, PLAIN)


def test_a_missing_vector_is_refused_only_if_the_model_reads_it(tmp_path):
    hf.BeitModel(
        hf.BeitConfig(**zoo.ENCODER, image_size=16, patch_size=8, use_mask_token=True)
    ).save_pretrained(tmp_path)
    example = {"pixel_values": torch.randn(2, 3, 16, 16)}
    sources.edit_tensors(tmp_path, lambda own: {k: x for k, x in own.items() if "mask_token" not in k})
    carried = fq.quantize(tmp_path, PLAIN, example_inputs=example).program.carried.tensors
    assert list(carried) == ["embeddings.mask_token"] and not carried["embeddings.mask_token"].any()
    sources.edit_tensors(tmp_path, lambda own: {k: x for k, x in own.items() if "cls_token" not in k})
    with pytest.raises(fq.LoadError, match="cls_token"):
        fq.quantize(tmp_path, PLAIN, example_inputs=example)


def test_a_tower_that_lacks_a_tensor_is_refused(tmp_path):
    sources.vision_language_model().save_pretrained(tmp_path)
    sources.edit_tensors(tmp_path, lambda own: {k: x for k, x in own.items() if "linear_1.bias" not in k})
    with pytest.raises(fq.LoadError, match="linear_1.bias"):
        fq.quantize(tmp_path, PLAIN)


def test_a_program_outlives_its_source(tmp_path, monkeypatch):
    monkeypatch.setattr(paging, "SMALLEST_PAGED", 64)
    folder = sources.published(tmp_path)
    sources.edit_tensors(folder, lambda own: own | {"mtp.weight": torch.ones(64, 64)})
    assert "mtp.weight" in load_file(folder / "model.safetensors")
    quantized = fq.quantize(folder, kit.plain("w8a16", exclude="lm_head"))
    tensors = [*quantized.program.weights.values(), *quantized.program.carried.extras.values()]
    assert not any(map(paging.is_borrowed, tensors))
    os.truncate(folder / "model.safetensors", 0)
    assert all(bool(x.float().isfinite().all()) for x in tensors)
