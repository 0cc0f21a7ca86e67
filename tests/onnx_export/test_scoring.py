"""fq.evaluate and fxquant eval on an ONNX file, and the scores of rerankers and token classifiers."""

import itertools
import json

import edge_zoo
import kit
import numpy as np
import pytest
import torch
import transformers
import zoo
from command_kit import invoke
from torch import nn

import fxquant as fq
from fxquant.evaluation.decisions import spans


@pytest.mark.parametrize("name", ["bert", "llama", "resnet"])
def test_a_file_scores_as_its_model_does(name, quantized, export):
    module, data = quantized(name, "w8a16"), zoo.data(name, count=2)
    ours = fq.evaluate(module, data, zoo.model(name))
    theirs = fq.evaluate(export(module, round_activations=False).path, data, zoo.model(name))
    assert theirs.predictions == ours.predictions and theirs.top1_agreement == ours.top1_agreement
    assert theirs.kl_divergence == pytest.approx(ours.kl_divergence, 0.05, 1e-7)
    assert (theirs.sqnr_db or theirs.perplexity) == pytest.approx(ours.sqnr_db or ours.perplexity, 0.01)


def test_the_command_compares_two_files(tmp_path):
    model, x = edge_zoo.build("residual"), edge_zoo.pictures("residual", 7)
    source, result = tmp_path / "float.onnx", tmp_path / "int8.onnx"
    torch.onnx.export(model, (x,), source, dynamo=False, input_names=["x"], dynamic_axes={"x": [0]})
    np.save(tmp_path / "x.npy", x.numpy())
    invoke("quantize", source, "--format", "npu", "--calib", tmp_path / "x.npy", "--integer-io", "-o", result)
    shown = json.loads(
        invoke("eval", result, "--reference", source, "--data", tmp_path / "x.npy", "--json").stdout
    )
    assert shown["scores"]["sqnr_db"] > 30 and shown["nbytes"] == result.stat().st_size
    assert "needs --reference" in invoke("eval", result, code=2).output
    with pytest.raises(fq.InputError, match=r"cannot run on x \(1, 3, 8, 8\)"):
        fq.evaluate(result, [torch.zeros(1, 3, 8, 8)], model)


def encoder(kind, **fields):
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 64, "num_hidden_layers": 1}
    return kind(transformers.BertConfig(vocab_size=50, initializer_range=0.5, **sizes, **fields)).eval()


def test_a_reranker_is_scored_by_the_order_within_each_query():
    model = encoder(transformers.BertForSequenceClassification, num_labels=1)
    ids = torch.randint(5, 50, (24, 10))
    ids[:, :4], ids[:, [4, -1]] = ids[:3, :4].repeat(8, 1), 2
    quantized = fq.quantize(model, kit.plain("w3a16"), example_inputs={"input_ids": ids})
    got, wanted = (module(input_ids=ids).logits[:, 0].detach() for module in (quantized, model))
    pairs = [pair for query in range(3) for pair in itertools.combinations(range(query, 24, 3), 2)]
    alike = [bool((got[a] - got[b]) * (wanted[a] - wanted[b]) > 0) for a, b in pairs]
    scores = fq.evaluate(quantized, [{"input_ids": part} for part in ids.split(10)], model)
    assert 0.5 < scores.order_agreement < 1 and scores.order_agreement == pytest.approx(np.mean(alike))
    firsts = got.view(8, 3).argmax(0) == wanted.view(8, 3).argmax(0)
    assert scores.top1_agreement == pytest.approx(float(firsts.float().mean()))


def test_spans_follow_their_tags():
    tags = [
        "B-PER",
        "I-PER",
        "B-PER",
        "O",
        "I-LOC",
        "I-ORG",
        "S-ORG",
        "B-ORG",
        "E-ORG",
        "I-ORG",
        "NOUN",
        "NOUN",
    ]
    expected = [
        ("PER", 0, 2),
        ("PER", 2, 3),
        ("LOC", 4, 5),
        ("ORG", 5, 6),
        ("ORG", 6, 7),
        ("ORG", 7, 9),
        ("ORG", 9, 10),
    ]
    assert spans(tags) == {*expected, ("NOUN", 10, 12)}


def test_a_token_classifier_is_scored_by_its_entities():
    labels = ["O", "B-PER", "I-PER"]
    model = encoder(transformers.BertForTokenClassification, id2label=dict(enumerate(labels)))
    batch = {
        "input_ids": torch.randint(5, 50, (8, 12)),
        "attention_mask": (torch.arange(12) < 9).long().repeat(8, 1),
    }
    quantized = fq.quantize(model, kit.plain("w3a16"), example_inputs=batch)
    got, wanted = (
        {
            (row, *span)
            for row, tags in enumerate(x(**batch).logits.argmax(-1)[:, :9])
            for span in spans([labels[t] for t in tags])
        }
        for x in (quantized, model)
    )
    expected = 2 * len(got & wanted) / (len(got) + len(wanted))
    assert 0 < expected < 1 and fq.evaluate(quantized, [batch], model).entity_f1 == pytest.approx(expected)


def test_small_values_that_look_like_logits_get_the_worse_verdict():
    model, data = nn.Linear(64, 4, bias=False), [torch.randn(32, 64) / 100]
    scores = fq.evaluate(fq.quantize(model, kit.plain("w2a16"), example_inputs=data[0]), data, model)
    assert scores.kl_divergence < 1e-4 and scores.verdict == "severe"
