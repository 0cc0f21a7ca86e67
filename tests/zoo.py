"""Tiny random models, and the checks that every feature runs over them."""

import functools
from dataclasses import dataclass

import torch
import transformers as hf
from torch import nn

VOCAB = 101
DECODER = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
ENCODER = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}


class DepthwiseNet(nn.Module):
    """Inverted residual blocks, as in MobileNetV2."""

    def __init__(self):
        super().__init__()

        def unit(inputs, outputs, size, groups=1, activation=nn.ReLU):
            conv = nn.Conv2d(inputs, outputs, size, padding=size // 2, groups=groups, bias=False)
            return nn.Sequential(conv, nn.BatchNorm2d(outputs), activation())

        self.stem = unit(3, 16, 3, activation=nn.ReLU6)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                unit(16, 32, 1), unit(32, 32, 3, groups=32), unit(32, 16, 1, activation=nn.Identity)
            )
            for _ in range(2)
        )
        self.classifier = nn.Linear(16, 10)

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = x + block(x)
        return self.classifier(nn.functional.adaptive_avg_pool2d(x, 1).flatten(1))


def tokens(batch=2, length=12, seed=0):
    return torch.randint(3, VOCAB, (batch, length), generator=torch.Generator().manual_seed(seed))


def text_batch(batch=2, length=12, seed=0):
    return {"input_ids": tokens(batch, length, seed)}


def translation_batch(batch=2, length=12, seed=0):
    return {**text_batch(batch, length, seed), "decoder_input_ids": tokens(batch, length // 2 + 1, seed + 99)}


def images(batch=2, length=None, seed=0):
    return (torch.randn(batch, 3, 32, 32, generator=torch.Generator().manual_seed(seed)),)


@dataclass(frozen=True)
class Entry:
    build: object
    batch: object = text_batch


ZOO = {
    "llama": Entry(lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER, tie_word_embeddings=True))),
    "qwen3": Entry(lambda: hf.Qwen3ForCausalLM(hf.Qwen3Config(**DECODER, head_dim=16))),
    "gemma": Entry(lambda: hf.Gemma2ForCausalLM(hf.Gemma2Config(**DECODER, head_dim=16, sliding_window=6))),
    "phi3": Entry(lambda: hf.Phi3ForCausalLM(hf.Phi3Config(**DECODER))),
    "opt": Entry(lambda: hf.OPTForCausalLM(hf.OPTConfig(**DECODER, ffn_dim=96, word_embed_proj_dim=64))),
    "gpt2": Entry(
        lambda: hf.GPT2LMHeadModel(
            hf.GPT2Config(
                vocab_size=VOCAB,
                n_embd=64,
                n_layer=2,
                n_head=4,
                n_positions=128,
                bos_token_id=1,
                eos_token_id=2,
            )
        )
    ),
    "mixtral": Entry(lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**DECODER, num_local_experts=4))),
    "bert": Entry(lambda: hf.BertForSequenceClassification(hf.BertConfig(**ENCODER, vocab_size=VOCAB))),
    "vit": Entry(
        lambda: hf.ViTForImageClassification(
            hf.ViTConfig(**ENCODER, image_size=32, patch_size=8, num_labels=10)
        ),
        images,
    ),
    "t5": Entry(
        lambda: hf.T5ForConditionalGeneration(
            hf.T5Config(
                vocab_size=VOCAB,
                d_model=64,
                d_kv=16,
                d_ff=96,
                num_layers=2,
                num_heads=4,
                decoder_start_token_id=0,
            )
        ),
        translation_batch,
    ),
    "resnet": Entry(
        lambda: hf.ResNetForImageClassification(
            hf.ResNetConfig(embedding_size=16, hidden_sizes=[32, 64], depths=[2, 1], num_labels=10)
        ),
        images,
    ),
    "depthwise": Entry(DepthwiseNet, images),
}
DECODERS = ["llama", "qwen3", "gemma", "phi3", "opt", "gpt2", "mixtral"]


@torch.no_grad()
def randomize(model, seed=0):
    """Moves norm weights, biases and BatchNorm statistics off their defaults, which hide mistakes."""
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        noise = torch.randn(tensor.shape, generator=generator)
        if name.endswith("running_var"):
            tensor.copy_(0.5 + noise.abs())
        elif name.endswith(("bias", "running_mean")) and tensor.dim() == 1:
            tensor.add_(0.05 * noise)
        elif isinstance(tensor, nn.Parameter) and tensor.dim() == 1:
            tensor.add_(0.2 * noise)
    return model


def build(name, dtype=torch.float32):
    """A fresh model, the same every time."""
    torch.manual_seed(0)
    return randomize(ZOO[name].build()).to(dtype).eval()


@functools.cache
def model(name):
    """A shared model, for tests that leave it unchanged."""
    return build(name)


def batch(name, size=2, length=12, seed=0):
    return ZOO[name].batch(size, length, seed)


def data(name, count=4, size=2, length=16):
    return [batch(name, size, length, seed=100 + index) for index in range(count)]


@torch.no_grad()
def logits(module, inputs):
    if isinstance(inputs, torch.Tensor):
        inputs = (inputs,)
    output = module(**inputs) if isinstance(inputs, dict) else module(*inputs)
    return getattr(output, "logits", output).float()


def distance(actual, expected):
    """The relative L2 distance."""
    assert actual.shape == expected.shape
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


def error(module, reference, inputs):
    return distance(logits(module, inputs), logits(reference, inputs))


def with_outlier_channels():
    """A GPT-2 whose last norm makes three channels huge and nearly constant, as the real one's does."""
    model = build("gpt2")
    with torch.no_grad():
        model.transformer.ln_f.weight[[3, 20, 41]] = 6.0
        model.transformer.ln_f.bias[[3, 20, 41]] = 200.0
        model.lm_head.weight[:, [3, 20, 41]] *= 0.01
    return model
