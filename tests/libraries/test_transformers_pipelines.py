"""transformers' pipeline() on lowered models, against itself on the float ones."""

import copy
import warnings

import export_kit
import kit
import numpy as np
import PIL.Image
import pytest
import torch
import transformers as hf
import zoo
from docs_kit import run_page
from torch import nn

import fxquant as fq

TEXTS = ["The first text.", "And a second one, which is longer than that."]


@torch.no_grad()
def answers(task, model, example, parts, *args, **kwargs):
    """The lowered model's, which must come from its graph, and those of a float one with the same rounded weights."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", fq.FxQuantWarning)
        quantized = fq.quantize(model, kit.plain("w8a16"), example_inputs=example)
        fast = fq.lower(quantized, round_activations=False)
    for path, layer in model.named_modules():
        if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Embedding):
            rounded = quantized.get_submodule(path).weight + 0
            layer.weight = rounded if hasattr(layer, "parametrizations") else nn.Parameter(rounded)
    with warnings.catch_warnings():
        warnings.simplefilter("error", fq.FxQuantWarning)
        return [
            hf.pipeline(task, model=own, **parts)(*copy.deepcopy(args), **kwargs) for own in (fast, model)
        ]


def same_ranking(ours, theirs):
    assert [x["label"] for x in ours] == [x["label"] for x in theirs]
    np.testing.assert_allclose([x["score"] for x in ours], [x["score"] for x in theirs], atol=1e-4)


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = copy.deepcopy(export_kit.tokenizer())
    tokenizer.pad_token = tokenizer.unk_token
    return tokenizer


def test_text_generation(tokenizer):
    config = hf.LlamaConfig(**zoo.DECODER | {"vocab_size": len(tokenizer)}, initializer_range=0.1)
    model, options = hf.LlamaForCausalLM(config).eval(), {"max_new_tokens": 6, "do_sample": False}
    ours, theirs = answers("text-generation", model, None, {"tokenizer": tokenizer}, TEXTS, **options)
    assert ours == theirs and len(ours[0][0]["generated_text"]) > len(TEXTS[0])


def test_text_classification(tokenizer):
    config = hf.BertConfig(**zoo.ENCODER, vocab_size=len(tokenizer), initializer_range=0.1)
    model, parts = hf.BertForSequenceClassification(config).eval(), {"tokenizer": tokenizer}
    same_ranking(*answers("text-classification", model, None, parts, TEXTS, batch_size=2))


def test_feature_extraction(tokenizer):
    model = hf.BertModel(hf.BertConfig(**zoo.ENCODER, vocab_size=len(tokenizer))).eval()
    ours, theirs = answers("feature-extraction", model, None, {"tokenizer": tokenizer}, TEXTS[1])
    assert zoo.distance(torch.tensor(ours), torch.tensor(theirs)) < 1e-4


def test_image_classification():
    image = PIL.Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 50, 3), dtype=np.uint8))
    parts = {"image_processor": hf.ViTImageProcessor(size={"height": 32, "width": 32})}
    same_ranking(*answers("image-classification", zoo.build("vit"), zoo.images(), parts, image, top_k=2))


@pytest.mark.parametrize("name", ["openai/whisper-tiny", "facebook/wav2vec2-base-960h"])
def test_speech_recognition(name):
    """Their real processors, and one block of each stack."""
    try:
        processor = hf.AutoProcessor.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    if "whisper" in name:
        model = hf.WhisperForConditionalGeneration.from_pretrained(name, encoder_layers=1, decoder_layers=1)
        options = {"generate_kwargs": {"max_new_tokens": 3, "num_beams": 1, "language": "en"}}
    else:
        model, options = hf.Wav2Vec2ForCTC.from_pretrained(name, num_hidden_layers=1), {}
    time = np.arange(8000, dtype=np.float32) / 16000
    wave = np.sin(2000 * time * (1 + time)) * np.sin(20 * time)
    example = processor.feature_extractor(wave, sampling_rate=16000, return_tensors="pt")
    parts = {"tokenizer": processor.tokenizer, "feature_extractor": processor.feature_extractor}
    ours, theirs = answers("automatic-speech-recognition", model.eval(), example, parts, wave, **options)
    assert ours == theirs


def test_the_recipe():
    try:
        hf.AutoConfig.from_pretrained("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    except OSError as error:
        pytest.skip(f"Its model cannot be downloaded: {error}")
    assert "classify" in run_page("docs/transformers.md")
