"""Pretrained checkpoints, which download on first use."""

import pytest
import torch
import transformers
import zoo

import fxquant as fq

TEXT = (
    "A compiler reads a program in one language and writes the same program in another. On the way it checks "
    "the program for mistakes, and it looks for ways to make the result smaller and faster."
)


def pretrained(kind, name):
    try:
        return kind.from_pretrained(name, dtype=torch.float32), transformers.AutoTokenizer.from_pretrained(
            name
        )
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")


def test_a_chat_model_is_small_and_still_answers(tmp_path):
    model, tokenizer = pretrained(transformers.AutoModelForCausalLM, "HuggingFaceTB/SmolLM2-135M-Instruct")
    fq.save(fq.quantize(model, fq.preset("w4a16", algorithms=[])), tmp_path)
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 100e6
    fast, ids = fq.lower(fq.load(tmp_path)), tokenizer(TEXT, return_tensors="pt").input_ids
    assert fast(ids, labels=ids).loss < model(ids, labels=ids).loss + 0.5
    question = [{"role": "user", "content": "What is the capital of France?"}]
    inputs = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    assert "Paris" in tokenizer.decode(fast.generate(**inputs, max_new_tokens=16, do_sample=False)[0])


def test_a_sentiment_classifier_keeps_its_answers():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model, tokenizer = pretrained(transformers.AutoModelForSequenceClassification, name)
    sentences = [
        "A joy from start to finish.",
        "Dull, slow and far too long for what it has to say.",
        "I loved it.",
    ]
    batch = dict(tokenizer(sentences, padding=True, return_tensors="pt", return_token_type_ids=False))
    fast = fq.lower(fq.quantize(model, "w8a8-dynamic"))
    assert (
        zoo.logits(fast, batch).argmax(dim=1).tolist() == [1, 0, 1] and zoo.error(fast, model, batch) < 0.05
    )
