"""fq.evaluate, against each figure computed naively."""

import copy
import dataclasses
import math

import kit
import numpy as np
import pytest
import speech_kit
import torch
import transformers as hf
import zoo
from command_kit import WORDS, word_tokenizer
from torch import nn
from torch.distributions import Categorical, kl_divergence

import fxquant as fq
from fxquant.data.answers import answer
from fxquant.evaluation.metrics import word_error_rate

pytestmark = pytest.mark.filterwarnings("ignore::fxquant.FxQuantWarning")
TEXTS = [" ".join(WORDS[row * 7 : row * 8 + 5]) for row in range(6)]


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def quantized():
    return fq.quantize(zoo.model("llama"), kit.plain("w4a16"))


def shaken(model):
    """Stands in for a quantized model, where the kind of model is what is tested."""
    other, generator = copy.deepcopy(model), torch.Generator().manual_seed(0)
    for weight in other.parameters():
        weight.data *= 1 + 0.2 * torch.randn(weight.shape, generator=generator)
    return other


def assert_choices(scores, ours, theirs):
    divergences = kl_divergence(Categorical(logits=theirs.double()), Categorical(logits=ours.double()))
    assert scores.predictions == divergences.numel()
    assert 0 < scores.kl_divergence == pytest.approx(float(divergences.mean()), rel=1e-3)
    assert scores.top1_agreement == pytest.approx(
        float((ours.argmax(-1) == theirs.argmax(-1)).double().mean())
    )


def assert_language(scores, model, reference, rows):
    """Each of `rows` is run alone, with no padding."""
    ours, theirs = (torch.cat([of(row[None]).logits[0, :-1] for row in rows]) for of in (model, reference))
    following = torch.cat([row[1:] for row in rows])
    assert_choices(scores, ours, theirs)
    for perplexity, logits in ((scores.perplexity, ours), (scores.reference_perplexity, theirs)):
        loss = -Categorical(logits=logits.double()).log_prob(following).mean()
        assert perplexity == pytest.approx(math.exp(loss), rel=1e-4)
    assert scores.sqnr_db is scores.mean_cosine is scores.word_error_rate is None


@pytest.mark.parametrize("form", ["converted", "lowered", "eager"])
def test_a_language_model_on_strings(quantized, form):
    model, tokenizer = zoo.model("llama"), word_tokenizer()
    if form == "eager":
        config = dataclasses.replace(kit.plain("w4a16"), quant_mode=fq.QuantizationMode.eager_mode)
        quantized = fq.quantize(in_place := copy.deepcopy(model), config)
        with pytest.raises(fq.InputError, match="quantized in place"):
            fq.evaluate(quantized, TEXTS, reference=in_place, processor=tokenizer)
    elif form == "lowered":
        quantized = fq.lower(quantized)
    scores = fq.evaluate(quantized, TEXTS, reference=model, processor=tokenizer, seq_len=15)
    ids = torch.tensor(tokenizer(" ".join(TEXTS))["input_ids"])
    assert_language(scores, quantized, model, ids.view(3, 15))


def test_padding_and_labels_do_not_count_and_each_token_weighs_alike(quantized):
    model, ids, mask = zoo.model("llama"), zoo.tokens(3, 12), torch.ones(3, 12, dtype=torch.int64)
    mask[0, 4:] = mask[1, :5] = 0
    batches = [{"input_ids": ids[:2], "attention_mask": mask[:2], "labels": ids[:2]}, ids[2:].numpy()]
    scores = fq.evaluate(quantized, iter(batches), reference=model)
    assert_language(scores, quantized, model, [ids[0, :4], ids[1, 5:], ids[2]])
    assert fq.evaluate(quantized, batches) == fq.Scores(scores.predictions, scores.perplexity)
    assert fq.evaluate(model, [(ids, mask)], model).perplexity == pytest.approx(scores.reference_perplexity)


def test_files_give_the_scores_of_their_text(tmp_path):
    model, tokenizer = zoo.model("llama"), word_tokenizer()
    (path := tmp_path / "a.txt").write_text("\n".join(TEXTS))
    forms = (TEXTS, iter(TEXTS), "\n".join(TEXTS), path, str(path), [str(path)])
    found = {fq.evaluate(model, data, processor=tokenizer, samples=2, seq_len=8) for data in forms}
    assert len(found) == 1 and found.pop().predictions == 14


def test_a_plain_module_runs_in_eval_mode_and_nothing_is_changed(tmp_path):
    model = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 5))
    other, x = shaken(model), torch.randn(30, 8)
    before = x.clone()
    scores = fq.evaluate(other, x.split(16), reference=model)
    assert model.training and other.training and torch.equal(x, before)
    ours, theirs = other.eval()(x), model.eval()(x)
    assert_choices(scores, ours, theirs)
    np.save(tmp_path / "x.npy", x.numpy())
    assert_choices(fq.evaluate(other, tmp_path / "x.npy", reference=model), ours, theirs)
    assert scores.sqnr_db == pytest.approx(20 * math.log10(theirs.norm() / (ours - theirs).norm()), abs=1e-3)


def test_a_broken_model_scores_worst_and_a_broken_reference_is_refused():
    model, broken, data = nn.Linear(4, 3), nn.Linear(4, 3), [torch.ones(2, 4)]
    broken.bias[0] = math.inf
    scores = fq.evaluate(broken, data, reference=model)
    assert (scores.kl_divergence, scores.sqnr_db) == (math.inf, -math.inf)
    with pytest.raises(fq.DataError, match="Batch 1: the reference gives NaN"):
        fq.evaluate(model, [*data, torch.full((2, 4), math.nan)], reference=model)


def test_an_encoders_embeddings_from_strings_and_from_padded_batches():
    model = zoo.randomize(hf.BertModel(hf.BertConfig(**zoo.ENCODER, vocab_size=zoo.VOCAB))).eval()
    other, tokenizer = shaken(model), word_tokenizer()
    cosines = [
        float(
            torch.cosine_similarity(
                *(of(**tokenizer(text, return_tensors="pt"))[0].mean(1) for of in (model, other))
            )
        )
        for text in TEXTS
    ]
    for data in (TEXTS, [tokenizer(TEXTS, padding=True, return_tensors="pt")]):
        scores = fq.evaluate(other, data, reference=model, processor=tokenizer)
        assert [scores.mean_cosine, scores.worst_cosine] == pytest.approx(
            [np.mean(cosines), min(cosines)], abs=1e-5
        )
        assert scores.kl_divergence is None and scores.worst_cosine < 0.9999


def test_an_encoder_decoder_along_its_references_answers():
    model = speech_kit.whisper()
    other, features = shaken(model), torch.randn(1, speech_kit.MEL_BINS, speech_kit.FRAMES)
    ids = answer(model, {"input_features": features})[:, :-1]
    scores = fq.evaluate(other, [features], reference=model)
    assert_choices(scores, *(of(features, decoder_input_ids=ids).logits for of in (other, model)))
    assert scores.word_error_rate is None  # there is no tokenizer to read the words


def test_what_follows_an_answers_end_is_not_scored(monkeypatch):
    config = hf.T5Config(
        vocab_size=20, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2, decoder_start_token_id=0
    )
    model = hf.T5ForConditionalGeneration(config)
    written = hf.generation.GenerateEncoderDecoderOutput(torch.tensor([[0, 5, 1, 0, 0], [0, 6, 7, 8, 1]]))
    monkeypatch.setattr(model, "generate", lambda **_: written)
    assert fq.evaluate(model, [torch.full((2, 3), 9)], reference=model).predictions == 2 + 4


def test_word_error_rate():
    assert word_error_rate(["a x c d e", "b"], ["a b c d", "a b"]) == 0.5


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (TEXTS, {"processor": None}, "pass it as processor="),
        (TEXTS, {"processor": "a/name"}, "Load it"),
        ([], {}, "is empty"),
        ([""], {}, "fewer than two tokens"),
        ([zoo.tokens(1, 1)], {}, "nothing to score"),
        ([zoo.tokens()[None]], {}, r"Batch 0: .* shape \(batch, length\)"),
        ([zoo.tokens(), {"text": "w1 w2"}], {}, "Batch 1: it holds no tensor"),
        (["w1 w2", 3], {}, "sample 1 is of the type int"),
        (["mistyped.txt"], {}, "no file or folder"),
        ([zoo.tokens()], {"samples": 2}, "used whole"),
        (TEXTS, {"seq_len": 1}, "seq_len is 1"),
        (TEXTS, {"reference": "a/name"}, "str for the reference"),
    ],
)
def test_refusals(data, options, message):
    with pytest.raises(fq.FxQuantError, match=message):
        fq.evaluate(zoo.model("llama"), data, **{"processor": word_tokenizer(), **options})


def test_models_that_cannot_be_scored():
    layer, data = nn.Linear(4, 3), [torch.ones(2, 4)]
    for model, reference, message in (
        (layer, None, "Pass its float model as reference="),
        (layer, nn.Linear(4, 2), r"returns \(2, 3\) and its reference \(2, 2\)"),
        (layer, nn.Linear(4, 3, device="meta"), "meta device"),
        (fq.prepare(layer, "w8a8", data[0]), layer, "Convert it first"),
        (zoo.model("llama"), zoo.model("bert"), "another vocabulary, input or head"),
    ):
        with pytest.raises(fq.InputError, match=message):
            fq.evaluate(model, data, reference)
