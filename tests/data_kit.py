"""Tiny models with their processors, and samples for them."""

import numpy as np
import source_kit
import speech_kit
import tokenizers
import torch
import transformers as hf
import zoo
from command_kit import WORDS, word_tokenizer
from PIL import Image

from fxquant.api.data import preprocessor_for
from fxquant.data.amounts import Amount
from fxquant.data.dataloader import as_batches

SMALL = {**zoo.ENCODER, "num_hidden_layers": 1}
TEXTS = [" ".join(WORDS[row * 7 : row * 8 + 5]) for row in range(6)]
PIXELS = np.random.default_rng(0).integers(0, 256, (6, 20, 30, 3), dtype=np.uint8)
PICTURES = [Image.fromarray(pixels) for pixels in PIXELS]
# As LLaVA's, it writes nothing of a content that is a string.
TEMPLATE = (
    "{% for m in messages %}{{ 'w90' if m.role == 'user' else 'w91' }} {% for part in m.content %}"
    "{% if part.type == 'text' %}{{ part.text }} {% elif part.type == 'image' %}<image> "
    "{% elif part.type == 'audio' %}<|audio_bos|><|AUDIO|><|audio_eos|> {% endif %}{% endfor %}</s> {% endfor %}"
)


def batches(model, data, processor=None, samples=None, seq_len=None, held_out=False):
    return list(as_batches(data, preprocessor_for(model, processor), Amount(samples, seq_len, held_out)))


def assert_same(found, expected):
    plain = [[dict(batch) if hasattr(batch, "keys") else batch for batch in of] for of in (found, expected)]
    torch.testing.assert_close(*plain, rtol=0, atol=0)


def _marking_tokenizer(**marks):
    """The marks are the tokens from 100 on."""
    vocabulary = {
        word: index for index, word in enumerate(["<pad>", "<s>", "</s>", *WORDS[:97], *marks.values()])
    }
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<pad>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token="</s>", extra_special_tokens=marks
    )


def llava():
    """A picture is four tokens."""
    torch.manual_seed(0)
    images = hf.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16})
    processor = hf.LlavaProcessor(
        images,
        _marking_tokenizer(image_token="<image>"),
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=TEMPLATE,
    )
    return zoo.randomize(source_kit.vision_language_model()), processor


def listening_model():
    marks = {
        "audio_token": "<|AUDIO|>",
        "audio_bos_token": "<|audio_bos|>",
        "audio_eos_token": "<|audio_eos|>",
    }
    extractor = hf.WhisperFeatureExtractor(8, chunk_length=1)
    processor = hf.Qwen2AudioProcessor(extractor, _marking_tokenizer(**marks), chat_template=TEMPLATE)
    tower = {"num_mel_bins": 8, "d_model": 32, "encoder_ffn_dim": 32, "max_source_positions": 50}
    config = hf.Qwen2AudioConfig(
        audio_config={**tower, "encoder_layers": 1, "encoder_attention_heads": 2},
        text_config={**zoo.DECODER, "num_hidden_layers": 1, "vocab_size": 103, "model_type": "llama"},
        audio_token_index=100,
    )
    return zoo.randomize(hf.Qwen2AudioForConditionalGeneration(config)).eval(), processor


def vit():
    model = hf.ViTForImageClassification(hf.ViTConfig(**SMALL, image_size=16, patch_size=8, num_labels=3))
    return zoo.randomize(model).eval(), hf.ViTImageProcessorPil(size={"height": 16, "width": 16})


def whisper():
    vocabulary = {word: index for index, word in enumerate([*speech_kit.WORDS, *speech_kit.TOKENS])}
    tokenizer = hf.WhisperTokenizer(vocabulary, [], extra_special_tokens=list(speech_kit.TOKENS))
    extractor = hf.WhisperFeatureExtractor(speech_kit.MEL_BINS, chunk_length=1)
    return speech_kit.whisper(), hf.WhisperProcessor(extractor, tokenizer)


def bert():
    return zoo.model("bert"), word_tokenizer(
        model_input_names=["input_ids", "token_type_ids", "attention_mask"]
    )


def chat(question, *media, answer="w7 w8"):
    return [
        {"role": "user", "content": [*media, {"type": "text", "text": question}]},
        {"role": "assistant", "content": [{"type": "text", "text": answer}]},
    ]


def through_template(processor, messages):
    return processor.apply_chat_template(messages, tokenize=True, return_dict=True, return_tensors="pt")
