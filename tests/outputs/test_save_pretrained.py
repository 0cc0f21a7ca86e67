"""save_pretrained, and transformers' from_pretrained on what it wrote."""

import copy
import gc
import json
import pickle
import subprocess
import sys

import export_kit
import kit
import pytest
import source_kit as sources
import torch
import transformers as hf
import zoo
from command_kit import run_command

import fxquant as fq
import fxquant.hf

IDS = torch.tensor([[3, 4, 5, 3]])
W8 = kit.plain("w8a16")
pytestmark = pytest.mark.filterwarnings("error::fxquant.FxQuantWarning")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    torch.manual_seed(0)
    return sources.published(tmp_path_factory.mktemp("float"), words=[f"w{n}" for n in range(zoo.VOCAB - 3)])


@pytest.fixture(scope="module")
def quantized(source):
    return fq.quantize(source, W8)


@pytest.fixture(scope="module")
def saved(quantized, tmp_path_factory):
    quantized.save_pretrained(folder := tmp_path_factory.mktemp("saved"))
    return folder


def two_towers():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    text, vision = sizes | {"vocab_size": 50, "eos_token_id": 2}, sizes | {"image_size": 8, "patch_size": 4}
    model = hf.CLIPModel(hf.CLIPConfig(text_config=text, vision_config=vision)).eval()
    return model, {"input_ids": IDS.repeat(2, 1), "pixel_values": torch.randn(2, 3, 8, 8)}


def test_every_way_writes_one_folder(source, quantized, saved, tmp_path):
    expected = sources.snapshot(saved)
    assert {"README.md", "config.json", "generation_config.json", "tokenizer.json"} < expected.keys()
    assert not any(str(source).encode() in content for content in expected.values())
    fq.save(quantized, tmp_path / "save")
    fq.lower(quantized).save_pretrained(tmp_path / "lowered")
    fq.load(saved).save_pretrained(str(tmp_path / "loaded"))
    for name in ("save", "lowered"):
        assert sources.snapshot(tmp_path / name) == expected, name
    assert (tmp_path / "loaded/README.md").read_bytes() == expected["README.md"]
    run_command(f"quantize {source} --scheme w8a16 --algorithms none -o {tmp_path / 'command'}")
    assert sources.snapshot(tmp_path / "command").keys() == expected.keys()


@pytest.mark.parametrize("kind", ["eager", "quark", "regions"])
def test_every_kind_of_result_saves_lowered_or_not(tmp_path, kind):
    model, batch = two_towers() if kind == "regions" else (sources.llama(), {"input_ids": IDS})
    cls = type(model)
    if kind == "quark":
        result = fq.ModelQuantizer(W8).quantize_model(model)
    else:
        result = fq.quantize(model, kit.eager(W8) if kind == "eager" else W8, example_inputs=batch)
    expected = result(**batch)[0]
    for name, saver in {"plain": pickle.loads(pickle.dumps(result)), "lowered": fq.lower(result)}.items():
        saver.save_pretrained(tmp_path / name)
        torch.testing.assert_close(fq.load(tmp_path / name)(**batch)[0], expected)
        assert "mean relative error" in (tmp_path / name / "README.md").read_text()
    torch.testing.assert_close(cls.from_pretrained(tmp_path / name)(**batch)[0], expected, atol=0.1, rtol=0.1)


def test_the_options_of_trainers_and_pipelines(quantized, saved, tmp_path):
    quantized.save_pretrained(tmp_path, is_main_process=False)
    assert not list(tmp_path.iterdir())
    other = {key: x + 1 for key, x in quantized.state_dict().items()}
    for options, cause in (
        ({"safe_serialisation": True}, "Did you mean 'safe_serialization'"),
        ({"variant": "fp16"}, "no variant"),
        ({"state_dict": other}, "not the model's own"),
    ):
        with pytest.raises(fq.ExportError, match=cause):
            quantized.save_pretrained(tmp_path, **options)
    quantized.save_pretrained(
        tmp_path,
        state_dict=quantized.state_dict(),
        safe_serialization=True,
        max_shard_size="5GB",
        variant=None,
    )
    assert sources.snapshot(tmp_path) == sources.snapshot(saved)


def test_a_tokenizer_saved_afterwards_and_a_second_save(source, quantized, tmp_path):
    tokenizer = hf.AutoTokenizer.from_pretrained(source, padding_side="left")
    for _ in range(2):
        quantized.save_pretrained(tmp_path)
        tokenizer.save_pretrained(tmp_path)
        fq.load(tmp_path)
    quantized.save_pretrained(tmp_path)
    again = hf.AutoTokenizer.from_pretrained(tmp_path)
    assert again.padding_side == "left" and again.get_vocab() == tokenizer.get_vocab()


def test_settings_made_on_the_model_or_in_its_files_hold(quantized, tmp_path):
    model = copy.deepcopy(quantized)
    model.generation_config.max_new_tokens = 3
    model.save_pretrained(tmp_path)
    assert hf.GenerationConfig.from_pretrained(tmp_path).max_new_tokens == 3
    file = tmp_path / "generation_config.json"
    file.write_text(file.read_text().replace('"max_new_tokens": 3', '"max_new_tokens": 5'))
    with pytest.warns(fq.FxQuantWarning, match="its settings are used"):
        assert fq.load(tmp_path).generation_config.max_new_tokens == 5
    file.write_text("{")
    with pytest.raises(fq.LoadError, match="damaged"):
        fq.load(tmp_path)


def test_a_checkpoint_and_a_saved_model_share_a_folder(quantized, tmp_path):
    quantized.save_pretrained(tmp_path)
    export_kit.said(fq.export, quantized, tmp_path, "compressed-tensors", verify=False)
    with pytest.warns(fq.FxQuantWarning, match="that was there"):
        quantized.save_pretrained(tmp_path)
    assert (
        json.loads((tmp_path / "config.json").read_text())["quantization_config"]["quant_method"] != "fxquant"
    )
    assert torch.equal(fq.load(tmp_path)(IDS).logits, quantized(IDS).logits)


@pytest.mark.parametrize("cls", [hf.AutoModelForCausalLM, hf.LlamaForCausalLM])
def test_from_pretrained_gives_the_lowered_model(quantized, saved, cls):
    model = cls.from_pretrained(saved, dtype=torch.float32, device_map="cpu")
    assert torch.equal(model(IDS).logits, fq.lower(quantized)(IDS).logits)
    assert any(layer.runs_on == "kernel" for layer in fq.inspect(model).layers)


def test_a_pipeline_loads_and_saves_it(quantized, saved, tmp_path):
    options = {"max_new_tokens": 4, "do_sample": False}
    pipeline = hf.pipeline("text-generation", str(saved), device="cpu")
    ids = fq.lower(quantized).generate(IDS, **options)[0].tolist()
    assert pipeline("w0 w1 w2 w0", return_tensors=True, **options)[0]["generated_token_ids"] == ids
    pipeline.save_pretrained(tmp_path)
    assert torch.equal(fq.load(tmp_path)(IDS).logits, quantized(IDS).logits)


@pytest.mark.parametrize(
    ("cls", "options", "cause"),
    [
        (hf.AutoModelForSequenceClassification, {}, "is a quantized LlamaForCausalLM"),
        (hf.AutoModelForCausalLM, {"dtype": torch.bfloat16}, "quantized in float32"),
        (hf.LlamaForCausalLM, {"torch_dtype": "float16"}, "quantized in float32"),
        (hf.AutoModelForCausalLM, {"device_map": {"model": "cpu", "lm_head": "disk"}}, "one device"),
        (hf.AutoModelForCausalLM, {"num_hidden_layers": 3}, "num_hidden_layers=1"),
        (hf.LlamaForCausalLM, {"rms_norm_eps": 0.5}, "rms_norm_eps"),
        (hf.LlamaForCausalLM, {"max_memory": {0: "1GB"}}, "no use for max_memory"),
    ],
)
def test_what_from_pretrained_cannot_honour_is_refused(saved, cls, options, cause):
    with pytest.raises(fq.LoadError, match=cause):
        cls.from_pretrained(saved, **options)


def test_the_model_without_its_head(quantized, saved):
    hidden = hf.AutoModel.from_pretrained(saved)
    gc.collect()
    logits = quantized.lm_head(hidden(IDS).last_hidden_state)
    torch.testing.assert_close(logits, quantized(IDS).logits, atol=0.02, rtol=0)


def test_an_adapters_folder_finds_its_base(saved, tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(init_lora_weights=False, target_modules=["v_proj"])
    base = hf.AutoModelForCausalLM.from_pretrained(saved)
    plain = base(IDS).logits
    (adapted := peft.get_peft_model(base, config)).save_pretrained(tmp_path)
    with pytest.warns(fq.FxQuantWarning, match="its own Python"):
        got, expected = (m(IDS).logits for m in (hf.AutoModelForCausalLM.from_pretrained(tmp_path), adapted))
    assert torch.equal(got, expected) and not torch.allclose(got, plain, atol=0.01)


def test_a_classifiers_labels(tmp_path):
    config = hf.BertConfig(**zoo.ENCODER | {"num_hidden_layers": 1}, vocab_size=zoo.VOCAB)
    quantized = fq.quantize(hf.BertForSequenceClassification(config).eval(), W8)
    quantized.config.id2label = {0: "bad", 1: "good"}
    quantized.save_pretrained(tmp_path, tokenizer=sources.tokenizer("a"))
    assert hf.pipeline("text-classification", str(tmp_path), device="cpu")("a a")[0]["label"] in (
        "bad",
        "good",
    )
    renamed = hf.AutoModelForSequenceClassification.from_pretrained(tmp_path, id2label={0: "no", 1: "yes"})
    assert renamed.config.id2label[1] == "yes"


def test_other_models_load_as_before(source):
    assert fxquant.hf and type(hf.LlamaForCausalLM.from_pretrained(source)) is hf.LlamaForCausalLM


def test_no_code_of_the_folder_runs(saved, tmp_path):
    for name, content in sources.snapshot(saved).items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / "custom_generate").mkdir()
    for name in ("modeling.py", "custom_generate/generate.py"):
        (tmp_path / name).write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    sources.edit_config(tmp_path, auto_map={"AutoModelForCausalLM": "modeling.Model"})
    hf.AutoModelForCausalLM.from_pretrained(tmp_path).generate(IDS, max_new_tokens=1)
    assert not (tmp_path / "ran").exists()


def test_the_process_that_saved_needs_no_import(saved, tmp_path):
    code = (
        f"import fxquant as fq, transformers as hf; fq.load({str(saved)!r}).save_pretrained({str(tmp_path)!r}); "
        f"assert isinstance(hf.AutoModelForCausalLM.from_pretrained({str(tmp_path)!r}), fq.QuantizedModel)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_without_the_import_transformers_names_it(saved):
    code = f"from transformers import AutoModelForCausalLM as M; M.from_pretrained({str(saved)!r})"
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert run.returncode and "import fxquant.hf" in run.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("own", "stated"),
    [(torch.float32, None), (torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)],
)
def test_the_dtype_is_the_models_whatever_its_config_says(tmp_path, own, stated):
    model = sources.llama().to(own)
    model.config.dtype = stated
    fq.quantize(model, W8).save_pretrained(path=tmp_path)
    assert hf.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=own)(IDS).logits.dtype is own
    with pytest.raises(fq.LoadError, match=f"quantized in {str(own).removeprefix('torch.')}"):
        hf.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=stated or torch.float16)
