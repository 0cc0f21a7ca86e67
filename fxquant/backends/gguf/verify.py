"""Checks a staged GGUF file: its tokens, its tensors, its architecture, and then llama.cpp itself."""

from __future__ import annotations

import copy
import dataclasses
import shutil

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from fxquant.backends.exports import rebuilding
from fxquant.backends.exports.architecture import Architecture
from fxquant.backends.exports.flow import ExportJob
from fxquant.backends.exports.sample import SAMPLE_TEXT, Sample
from fxquant.backends.exports.state_dict import Weight
from fxquant.backends.exports.verification import MARGIN, Check, failed_check, roundoff
from fxquant.backends.gguf import ggml, llama_cpp, reading
from fxquant.backends.gguf.model import tensor_names
from fxquant.backends.gguf.reading import Stored
from fxquant.config.fields import JsonObject
from fxquant.numerics.tensor import QuantizedTensor
from fxquant.runs.paging import Scratch

# transformers' name for each of the file's hyperparameters.
_COMMON_OPTIONS = {
    "vocab_size": "vocab_size",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "attention.head_count": "num_attention_heads",
}
_GPT2_OPTIONS = {"feed_forward_length": "n_inner", "attention.layer_norm_epsilon": "layer_norm_epsilon"}
_LLAMA_OPTIONS = {
    "feed_forward_length": "intermediate_size",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
_ROPE_OPTIONS = {
    "rope.freq_base": "rope_theta",
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
}


def check(job: ExportJob, weights: dict[str, Weight]) -> Check:
    module, path, tokenizer, verify = job.module, job.path, job.loaded_tokenizer, job.verify
    size, dtype = rebuilding.float_bytes(weights), next(iter(weights.values())).dtype
    scratch = rebuilding.scratch_for(module.program, size)
    with rebuilding.reading_back():
        fields, stored = reading.read(path)
        architecture = fields["general.architecture"]
        options = {key.removeprefix(f"{architecture}."): value for key, value in fields.items()}
        # No character of it takes more than one token.
        text = SAMPLE_TEXT[: options["context_length"] - 2]
        if tokenizer is not None:
            splitter = tokenizer.backend_tokenizer.pre_tokenizer
            _compare_tokens(
                "the file's vocabulary", reading.token_ids(fields, text, splitter), tokenizer, text
            )
        outline = Architecture(module.program).model
        if outline is None:
            raise failed_check("the model's class is not part of transformers")
        config = _config(outline.config, options, is_tied="output.weight" not in stored)
        tensors = _decode(stored, weights, architecture, config, scratch)
        rebuilt = rebuilding.rebuild(type(outline), config.to_dict(), tensors, dtype, scratch)
        if "rope_freqs.weight" in stored:
            rebuilt.model.rotary_emb.inv_freq /= next(stored.pop("rope_freqs.weight").pieces())
        if stored:
            raise failed_check(f"llama.cpp has no place for its {next(iter(stored))}")
        sample = Sample.of(module, rebuilt, tokenizer, text, options["context_length"])
        rounded = [torch.float16] if any(map(_is_rounded, weights.values())) else []
        reference = rebuilding.reference(module, sample, scratch, dtype, *rounded)
        own = rebuilding.compare_layers(reference, rebuilt, sample)
    if tokenizer is None or shutil.which(llama_cpp.PROGRAM) is None:
        cause = (
            "the file has no tokenizer" if tokenizer is None else f"{llama_cpp.PROGRAM} is not on the PATH"
        )
        return rebuilding.without_consumer(own, f"It was not run with llama.cpp: {cause}", verify)
    if verify != "consumer" and size > rebuilding.SMALL_BYTES:
        return dataclasses.replace(own, reason="verify='consumer' also runs it with llama.cpp")
    ids, logits = llama_cpp.run(path, text)
    _compare_tokens("llama.cpp", ids.tolist(), tokenizer, text)
    logits = logits[: torch.as_tensor(sample.arguments["input_ids"]).shape[1]]
    # It keeps its cache in float16, and rounds each layer's input to 8 bits, in blocks as long as the weight's.
    grids = (weight.value.grid for weight in weights.values() if isinstance(weight.value, QuantizedTensor))
    block = max(grid.outer_group_size or ggml.BLOCK for grid in grids)
    return own.then(
        rebuilding.compare_logits("llama.cpp", logits, module, rebuilt, sample, torch.float16, block)
    )


def _compare_tokens(reader: str, ids: list[int], tokenizer: PreTrainedTokenizerBase, text: str) -> None:
    if ids != tokenizer(text)["input_ids"]:
        raise failed_check(f"{reader} splits a sample text into other tokens than the tokenizer does")


def _config(source: PreTrainedConfig, options: JsonObject, is_tied: bool) -> PreTrainedConfig:
    """The source's config, with all that the file states taken from the file."""
    config, is_gpt2 = copy.deepcopy(source), options["general.architecture"] == "gpt2"
    for key, name in (_COMMON_OPTIONS | (_GPT2_OPTIONS if is_gpt2 else _LLAMA_OPTIONS)).items():
        setattr(config, name, options[key])
    if not is_gpt2:
        rope = {name: options[key] for key, name in _ROPE_OPTIONS.items() if key in options}
        config.rope_parameters = {"rope_type": "default"} | rope
    config.tie_word_embeddings = is_tied
    return config


def _is_rounded(weight: Weight) -> bool:
    """Whether its scales had to be rounded to float16."""
    value = weight.value
    return isinstance(value, QuantizedTensor) and ggml.native_type(value.grid) != ggml.type_for(
        value.grid, value.shape[-1]
    )


def _decode(
    stored: dict[str, Stored],
    weights: dict[str, Weight],
    architecture: str,
    config: PreTrainedConfig,
    scratch: Scratch | None,
) -> dict[str, Tensor]:
    """Takes the model's weights out of `stored`, by the gguf package's own map of names."""
    names, tensors = tensor_names(architecture, config.num_hidden_layers), {}
    for name, weight in weights.items():
        theirs = names.get_name(name, (".weight", ".bias")) or name
        if theirs == "output.weight" and config.tie_word_embeddings:
            continue
        if theirs not in stored:
            raise failed_check(f"it lacks {name}")
        tensor, order = stored.pop(theirs), None
        if architecture == "llama" and theirs.split(".")[-2] in ("attn_q", "attn_k"):
            order = torch.arange(tensor.shape[0]).view(-1, config.head_dim // 2, 2).mT.flatten()
        values = rebuilding.joined(tensor.pieces(order), weight.dtype, scratch)
        tensors[name] = values.mT if weight.origin.transposed else values
        slack = MARGIN * max(map(roundoff, (torch.float16, weight.dtype))) if _is_rounded(weight) else 0.0
        if not rebuilding.holds(tensors[name], weight, slack):
            raise failed_check(f"its {theirs} decodes to other values than the model's {name}")
    return tensors
