"""Folders of tiny transformers models, as their publishers leave them."""

import json

import tokenizers
import torch
import transformers as hf
import zoo
from safetensors.torch import load_file, save_file


def llama(**fields):
    return hf.LlamaForCausalLM(hf.LlamaConfig(**{**zoo.DECODER, "num_hidden_layers": 1, **fields})).eval()


def tokenizer(*words, template=None):
    vocabulary = {word: index for index, word in enumerate(["<unk>", "<s>", "</s>", *words])}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return hf.PreTrainedTokenizerFast(tokenizer_object=inner, unk_token="<unk>", chat_template=template)


def published(folder, model=None, words=("a", "b", "c")):
    (model or llama()).save_pretrained(folder)
    tokenizer(*words).save_pretrained(folder)
    return folder


def vision_language_model():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = hf.LlavaConfig(
        text_config=hf.LlamaConfig(**{**zoo.DECODER, "num_hidden_layers": 1}),
        vision_config=hf.CLIPVisionConfig(**sizes, image_size=16, patch_size=8),
        image_token_index=100,
        vision_feature_layer=-1,
    )
    return hf.LlavaForConditionalGeneration(config).eval()


def edit_tensors(folder, change):
    tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    tensors = change(tensors)
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return tensors


def edit_config(folder, **fields):
    config = json.loads((folder / "config.json").read_text()) | fields
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if v is not None}))


def snapshot(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }


def same_tensors(a, b):
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)
