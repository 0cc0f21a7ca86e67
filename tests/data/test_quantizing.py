"""Samples in place of batches, through each public function that takes data."""

import copy
import json
import re

import data_kit
import datasets
import numpy as np
import pytest
import source_kit
import torch
import transformers as hf
import zoo
from command_kit import run_command, word_tokenizer
from data_kit import PICTURES, TEXTS, chat, through_template
from docs_kit import run_page
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fxquant as fq
from fxquant.data import self_written_windows, token_windows

pytestmark = pytest.mark.filterwarnings("ignore::fxquant.FxQuantWarning")
STATIC = fq.preset("w8a8", algorithms=[])


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def assert_same_model(one, other):
    assert source_kit.same_tensors(one.state_dict(), other.state_dict())


def assert_printed(scores, table):
    for name, value in (("KL divergence", scores.kl_divergence), ("perplexity", scores.perplexity)):
        if value is not None:
            shown = re.search(rf"{name} +\S+ +(\S+)", table)[1]
            assert value == pytest.approx(float(shown), abs=0.51 * 10 ** -len(shown.partition(".")[2]))


def test_texts_give_the_model_and_the_scores_of_the_command_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, tokenizer = zoo.randomize(source_kit.llama()), word_tokenizer()
    model.save_pretrained("model")
    tokenizer.save_pretrained("model")
    (tmp_path / "a.txt").write_text("\n".join(TEXTS))
    run_command(
        "quantize model --scheme w4a8 --algorithms none --calib a.txt --seq-len 15 -o out --no-verify"
    )
    config = fq.preset("w4a8", algorithms=[])
    for source in ("model", hf.LlamaForCausalLM.from_pretrained("model")):  # each has its own tokenizer
        quantized = fq.quantize(source, config, TEXTS, seq_len=15)
        assert_same_model(quantized, fq.load("out"))
    scores = fq.evaluate(quantized, TEXTS, reference=model, processor=tokenizer, seq_len=15)
    assert scores == fq.evaluate(fq.load("out"), "a.txt", model, seq_len=15) and scores.kl_divergence > 1e-5
    assert_printed(scores, run_command("eval out --data a.txt --seq-len 15 --no-lower --no-speed"))
    table = run_command("eval out --data self --seq-len 9 --no-lower --no-speed")
    assert_printed(fq.evaluate(quantized, "self", model, seq_len=9), table)


@pytest.mark.parametrize("eager", [False, True])
def test_calibrating_on_texts_and_the_tokenizer_travels(eager, tmp_path):
    model, tokenizer = source_kit.llama(), word_tokenizer(chat_template="given")
    config = fq.preset("w8a8", algorithms=[], eager=eager)
    expected = fq.quantize(copy.deepcopy(model), config, token_windows(TEXTS, tokenizer, 2, 8))
    prepared = fq.prepare(copy.deepcopy(model), config)
    quantized = fq.convert(fq.calibrate(prepared, iter(TEXTS), processor=tokenizer, samples=2, seq_len=8))
    assert_same_model(quantized, expected)
    assert fq.evaluate(quantized, TEXTS) == fq.evaluate(expected, TEXTS, processor=tokenizer)
    fq.save(quantized, tmp_path)
    assert (tmp_path / "chat_template.jinja").read_text() == "given"


@pytest.mark.parametrize("config", [STATIC, fq.preset("w8a16", algorithms=[])])
def test_self_writes_text_even_for_plain_rounding(config):
    model = source_kit.llama()
    quantized = fq.quantize(model, config, "self", samples=2, seq_len=8)
    assert any("wrote 2 windows of 8 tokens" in event.detail for event in fq.inspect(quantized).events)
    assert_same_model(quantized, fq.quantize(model, config, self_written_windows(model, None, 2, 8)))


def test_a_vision_language_model_on_chats(tmp_path, monkeypatch):
    model, processor = data_kit.llava()
    chats = [chat(TEXTS[0]), *(chat(TEXTS[n], {"type": "image", "image": PICTURES[n]}) for n in range(3))]
    quantized = fq.quantize(
        model, fq.preset("w4a16", algorithms=["gptq"], tower="same"), chats, processor=processor
    )
    names = [layer.name for layer in fq.inspect(quantized).layers]
    assert all(
        any(part in name for name in names) for part in ("vision_tower", "projector", "language_model")
    )
    inputs = through_template(processor, chats[1])
    assert quantized.generate(**inputs, max_new_tokens=2).shape[1] > inputs["input_ids"].shape[1]
    scores, ids = fq.evaluate(quantized, chats[1:2], reference=model), inputs["input_ids"][0, 1:]
    loss = nn.functional.cross_entropy(quantized(**inputs).logits[0, :-1], ids, ignore_index=100)
    assert scores.predictions == len(ids) - 4 and scores.perplexity == pytest.approx(
        float(loss.exp()), rel=1e-4
    )
    assert fq.evaluate(quantized, chats, reference=model).kl_divergence > 0

    monkeypatch.chdir(tmp_path)
    fq.save(quantized, "out")
    model.save_pretrained("model")
    PICTURES[0].save("0.png")
    row = f'{{"question": "{TEXTS[0]}", "answer": "w7 w8", "image": "0.png"}}'
    (tmp_path / "a.jsonl").write_text(row)
    assert_printed(scores, run_command("eval out --reference model --data a.jsonl --no-lower --no-speed"))


def test_pictures_and_a_loader_of_labelled_batches():
    model, processor = data_kit.vit()
    pixels = processor(PICTURES, return_tensors="pt").pixel_values
    quantized = fq.quantize(model, STATIC, PICTURES, processor=processor)
    loader = DataLoader(TensorDataset(pixels, torch.arange(6)))
    assert_same_model(quantized, fq.quantize(model, STATIC, loader))
    assert_same_model(
        quantized, fq.convert(fq.calibrate(fq.prepare(model, STATIC, processor=processor), PICTURES))
    )
    assert fq.evaluate(quantized, PICTURES, model) == fq.evaluate(quantized, loader, model)
    assert fq.inspect(quantized, model, PICTURES).layers == fq.inspect(quantized, model, loader).layers


@pytest.mark.parametrize("eager", [False, True])
def test_sound(eager):
    model, processor = data_kit.whisper()
    waves = list(np.random.default_rng(0).normal(0, 0.1, (2, 9000)))
    config = fq.preset("w8a8", algorithms=[], eager=eager)
    quantized = fq.quantize(copy.deepcopy(model), config, waves, processor=processor)
    features = [processor(wave, sampling_rate=16_000, return_tensors="pt") for wave in waves]
    scores = fq.evaluate(quantized, waves, reference=model)
    assert scores == fq.evaluate(quantized, features, model, processor)
    assert scores.word_error_rate is not None and 0 < scores.kl_divergence < 0.1


def test_a_search_on_texts():
    model, tokenizer = source_kit.llama(), word_tokenizer()
    expected = fq.search(model, ["w4a16", "w8a16"], token_windows(TEXTS, tokenizer, 2, 8), bits=6)
    assert (
        fq.search(model, ["w4a16", "w8a16"], TEXTS, processor=tokenizer, samples=2, seq_len=8, bits=6)
        == expected
    )


def test_a_sentence_transformers_embeddings(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    zoo.randomize(hf.BertModel(hf.BertConfig(**data_kit.SMALL, vocab_size=zoo.VOCAB))).save_pretrained(
        tmp_path
    )
    word_tokenizer().save_pretrained(tmp_path)
    model = library.SentenceTransformer(str(tmp_path), device="cpu")
    quantized = fq.quantize(model, STATIC, TEXTS)
    padded = [model.preprocess(TEXTS)]
    assert_same_model(quantized, fq.quantize(model, STATIC, padded))
    cosines = torch.cosine_similarity(
        *(of.encode(TEXTS, convert_to_tensor=True) for of in (model, quantized))
    )
    for data in (TEXTS, padded):
        scores = fq.evaluate(quantized, data, reference=model)
        assert (
            scores.worst_cosine == pytest.approx(float(cosines.min()), abs=1e-5) and cosines.min() < 1 - 1e-5
        )


def test_the_manual(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    source_kit.llama().save_pretrained("model")
    word_tokenizer(chat_template=data_kit.TEMPLATE).save_pretrained("model")
    (tmp_path / "chats.jsonl").write_text("\n".join(json.dumps({"messages": chat(text)}) for text in TEXTS))
    (tmp_path / "held-out.txt").write_text(TEXTS[-1])
    run_page("docs/data.md", [("HuggingFaceTB/SmolLM2-135M-Instruct", "model")])
    assert (tmp_path / "smol-w4a16" / "chat_template.jinja").read_text() == data_kit.TEMPLATE


def test_the_length_of_the_samples_does_not_stay_in_the_saved_tokenizer(tmp_path):
    model, tokenizer = data_kit.bert()
    fq.quantize(model, STATIC, TEXTS, processor=tokenizer, seq_len=4).save_pretrained(tmp_path)
    assert json.loads((tmp_path / "tokenizer.json").read_text())["truncation"] is None


def test_quarks_facade_takes_texts():
    model, tokenizer = source_kit.llama(), word_tokenizer()
    expected, ids = fq.quantize(model, STATIC, TEXTS, processor=tokenizer), zoo.tokens()
    fq.ModelQuantizer(STATIC).quantize_model(model, DataLoader(TEXTS, batch_size=4), processor=tokenizer)
    assert torch.equal(model(ids).logits, expected(ids).logits)
