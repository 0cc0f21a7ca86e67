"""Tiny models, tokenizers and consumers for the export tests."""

import dataclasses
import functools
import json
import os
import shutil
import subprocess
import sys
import warnings
from unittest import mock

import kit
import pytest
import torch
import transformers as hf
import zoo
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

import fxquant as fq
from fxquant.backends.checkpoints.consumers import PYTHON_VARIABLE, reload_apart, reload_here
from fxquant.backends.exports import verification
from fxquant.backends.exports.layerwise import ReferenceRun
from fxquant.backends.exports.rebuilding import logits_distance
from fxquant.backends.exports.sample import SAMPLE_TEXT
from fxquant.backends.gguf.llama_cpp import PROGRAM
from fxquant.ir.layers import layer_nodes, layer_of, quantized_weight, weight_of

# Weights large enough for attention to matter, so that a wrong RoPE or head order shows in the logits.
SMALL = zoo.DECODER | {"vocab_size": 640, "num_hidden_layers": 1, "initializer_range": 0.15}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 32}
MODELS = {
    "llama": lambda: hf.LlamaConfig(**SMALL, tie_word_embeddings=True),
    "two-layers": lambda: hf.LlamaConfig(**SMALL | {"num_hidden_layers": 2}),
    "llama3": lambda: hf.LlamaConfig(
        **SMALL, rope_parameters=LLAMA3_ROPE, attention_bias=True, mlp_bias=True
    ),
    "wide": lambda: hf.LlamaConfig(
        **SMALL | {"hidden_size": 256, "intermediate_size": 384, "initializer_range": 0.07}
    ),
    "mistral": lambda: hf.MistralConfig(**SMALL, head_dim=32, sliding_window=100),
    "qwen2": lambda: hf.Qwen2Config(**SMALL, rope_parameters=YARN),
    "qwen3": lambda: hf.Qwen3Config(**SMALL, head_dim=32),
    "gemma": lambda: hf.Gemma2Config(**SMALL | {"initializer_range": 0.05}, head_dim=16),
    "neox": lambda: hf.GPTNeoXConfig(**SMALL),
    "bigcode": lambda: hf.GPTBigCodeConfig(**SMALL),
    "mixtral": lambda: hf.MixtralConfig(**SMALL, num_local_experts=4),
    "gpt2": lambda: hf.GPT2Config(
        vocab_size=640,
        n_embd=64,
        n_layer=1,
        n_head=4,
        n_positions=128,
        initializer_range=0.15,
        bos_token_id=1,
        eos_token_id=2,
    ),
}
# One row, because Quark's "per token" scales are shared along the batch.
BATCH = zoo.text_batch(1, 40)


def build(name, dtype=torch.float32):
    torch.manual_seed(0)
    return zoo.randomize(hf.AutoModelForCausalLM.from_config(MODELS[name]())).to(dtype).eval()


model = functools.cache(build)


def prepare(network, config):
    return kit.prepare(model(network) if isinstance(network, str) else network, config)


def quantize(network, config, **options):
    """Plain rounding unless `algorithms` is given."""
    config = fq.preset(config, **{"algorithms": [], **options}) if isinstance(config, str) else config
    return fq.convert(fq.calibrate(prepare(network, config), [BATCH, zoo.text_batch(2, 24, seed=1)]))


def quantize_eagerly(name, preset, **options):
    config = fq.preset(preset, **{"algorithms": [], **options})
    return fq.quantize(build(name), dataclasses.replace(config, quant_mode="eager_mode"), [BATCH])


def said(action, *args, **kwargs):
    """An action's result, and the text of its warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = action(*args, **kwargs)
    return result, "\n".join(str(w.message) for w in caught if w.category is fq.FxQuantWarning)


def absent(consumer):
    message = f"{consumer} is not installed; .ci/consumers installs it"
    (pytest.fail if os.environ.get("FXQUANT_REQUIRE_CONSUMERS") else pytest.skip)(message)


def consumer_python():
    return os.environ.get(PYTHON_VARIABLE, sys.executable)


def need_llama_cpp():
    if shutil.which(PROGRAM) is None:
        absent("llama.cpp")


def arithmetic_cost(run, seen=0.0, **consumer):
    """The tolerance for a consumer that rounds activations by our rules: what its dtype costs, by a control."""
    with mock.patch.object(verification, "_QUANTIZER_SLACK", 0.0):
        return verification.tolerance(
            lambda: [run()], [run()], distance=logits_distance, seen=seen, **consumer
        )


def rounding_cost(quantized):
    """The tolerance for one with rules of its own: each side is about so far from unrounded activations."""

    def run():
        return [zoo.logits(quantized, BATCH)]

    return 2 * logits_distance(ReferenceRun(run, torch.float32, None).results, run())


def check_reloads(subtests, package, folder, cases, own_rules=(), options=None, apart=True):
    """Exports each of `cases`, by label, and has the consumer load all in one process."""
    format = {"compressed-tensors": "compressed-tensors", "amd-quark": "quark"}[package]
    for label, quantized in cases.items():
        fq.export(quantized, folder / label, format, **(options or {}).get(label, {}))
    jobs = [(folder / label, BATCH) for label in cases]
    results = reload_apart(package, jobs) if apart else [reload_here(package, job) for job in jobs]
    if results is None or None in results:
        absent(package)
    for (label, quantized), result in zip(cases.items(), results, strict=True):
        with subtests.test(label):
            assert result.facts == {"missing_keys": [], "unexpected_keys": []}, result.facts
            run = functools.partial(zoo.logits, quantized, BATCH)
            distance = logits_distance([result.logits], [run()])
            dtype = getattr(torch, json.loads((folder / label / "config.json").read_text())["dtype"])
            allowed = (
                rounding_cost(quantized)
                if label in own_rules
                else arithmetic_cost(run, distance, dtype=dtype)
            )
            assert distance <= allowed


def llama_cpp_ids(path, text):
    command = ["llama-tokenize", "-m", path, "--stdin", "--ids", "--no-escape", "--log-disable"]
    output = subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout
    return [int(word) for word in output.strip(b"[]\n").split(b",")]


AWKWARD = (
    "It's  1234567 o'CLOCK, I'LL say: x=3.14159!?\n\n\tdef f(a_b):\r\n      return \"naïve café\" \\n   "
    "日本語 🙂👍🏽 Ünï\u00a0çode, CamelCase a/b//\n  trailing   "
)
_LETTERS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_OTHERS = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
PATTERNS = {
    "qwen2": _LETTERS + r"\p{N}" + _OTHERS,
    "llama-bpe": _LETTERS + r"\p{N}{1,3}" + _OTHERS,
    "dbrx": _LETTERS + r"\p{N}{1,3}" + _OTHERS,
    "tekken": _TEKKEN,
    "unknown": r"\w+|\W",
}


@functools.cache
def tokenizer(kind="gpt-2"):
    """Its merges are learnt on unsplit text, so they cross every boundary that a wrong rule would miss."""
    special = ["<unk>", "<s>", "</s>"]
    if kind == "sentencepiece":
        backend = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True))
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        trainer = trainers.BpeTrainer(
            vocab_size=500,
            special_tokens=[*special, *(f"<0x{n:02X}>" for n in range(256))],
            max_token_length=6,
        )
        backend.train_from_iterator([SAMPLE_TEXT, AWKWARD[:80]], trainer)
        backend = Tokenizer.from_str(_without_added_bytes(backend))
    else:
        backend = Tokenizer(models.BPE(ignore_merges=kind in ("llama-bpe", "tekken")))
        as_bytes = functools.partial(pre_tokenizers.ByteLevel, add_prefix_space=False)
        backend.pre_tokenizer, backend.decoder = as_bytes(use_regex=False), decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            vocab_size=600,
            special_tokens=special,
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            max_token_length=6,
        )
        backend.train_from_iterator([SAMPLE_TEXT, AWKWARD, AWKWARD], trainer)
        if kind in PATTERNS:
            steps = [pre_tokenizers.Split(Regex(PATTERNS[kind]), "isolated"), as_bytes(use_regex=False)]
        else:
            steps = (
                [pre_tokenizers.Digits(individual_digits=True), as_bytes()]
                if kind == "smollm"
                else [as_bytes()]
            )
        backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    if kind in ("sentencepiece", "llama-bpe"):
        backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=backend, unk_token="<unk>", bos_token="<s>", eos_token="</s>", chat_template=template
    )


def _without_added_bytes(backend):
    """The trainer takes byte pieces only as special tokens, which they are not in a real vocabulary."""
    description = json.loads(backend.to_str())
    return json.dumps(description | {"added_tokens": description["added_tokens"][:3]})


@functools.cache
def every_code():
    """A model whose down_proj has groups of 32 that use all 16 codes, with the zero points 0, 8 and 15."""
    network = build("llama")
    codes = torch.rand(64, 3, 32, generator=torch.Generator().manual_seed(0)).argsort() % 16
    zero_points = torch.tensor([0, 8, 15])[(torch.arange(64)[:, None] + torch.arange(3)) % 3]
    weight = (codes - zero_points[..., None]).flatten(1) / 64
    network.model.layers[0].mlp.down_proj.weight.data = weight
    return network, weight


def weight_in(quantized, name):
    node = next(node for node in layer_nodes(quantized.program) if layer_of(node).name == name)
    return quantized_weight(quantized.program, weight_of(node)).dequantize()
