"""What is known about transformers models in general. Importing this does not import transformers."""

from __future__ import annotations

import copy
import dataclasses
import inspect
import json
import re
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeGuard

import torch
from torch import Tensor, nn

from fxquant.errors import InputError, warn
from fxquant.ir.metadata import Metadata
from fxquant.ir.program import Program
from fxquant.models import side_files

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

_NAMES_CODE = re.compile(r"implementation|auto_map|remote_code|use_kernels|pretrained_backbone")
# What these arguments mean when they are left out.
OUTPUT_OPTIONS = {"return_dict": True, "output_attentions": False, "output_hidden_states": False}


def is_pretrained_model(model: object) -> TypeGuard[PreTrainedModel]:
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(model, library.PreTrainedModel)


def is_causal_lm(model: object) -> bool:
    return (
        is_pretrained_model(model)
        and model.can_generate()
        and not model.config.is_encoder_decoder
        and model.main_input_name == "input_ids"
    )


def has_towers(model: object) -> bool:
    """Whether it has several encoders that users call one by one, through `get_image_features` and the like."""
    if not is_pretrained_model(model) or model.can_generate():
        return False
    return sum(bool(re.fullmatch(r"get_\w+_features", name)) for name in dir(type(model))) > 1


def accepts(model: nn.Module, name: str) -> bool:
    return name in inspect.signature(model.forward).parameters


def may_cache(model: PreTrainedModel) -> bool:
    """Whether it takes `use_cache`, by name or to hand on to its decoder."""
    if accepts(model, "use_cache"):
        return hasattr(model.config, "use_cache") or is_encoder_decoder_lm(model)
    return is_encoder_decoder_lm(model) and accepts(model, "kwargs")


def hints_to(module: nn.Module) -> tuple[str, ...]:
    """Keywords that only let a text model with no head skip work. Its caller picks the same tokens again."""
    is_headless = is_pretrained_model(module) and not module.can_generate()
    return ("logits_to_keep",) if is_headless and accepts(module, "logits_to_keep") else ()


def accepts_in_generate(model: PreTrainedModel, name: str) -> bool:
    return name in inspect.signature(model.generate).parameters


def device_of(model: nn.Module) -> torch.device:
    return next((parameter.device for parameter in model.parameters()), torch.device("cpu"))


def sample_tokens(
    model: PreTrainedModel, batch: int, length: int, device: torch.device | str | None = None
) -> Tensor:
    vocabulary = model.config.get_text_config().vocab_size
    generator = torch.Generator().manual_seed(1000 * batch + length)
    ids = torch.randint(min(4, vocabulary - 1), min(vocabulary, 1000), (batch, length), generator=generator)
    return ids.to(device or device_of(model))


def default_example(model: object) -> dict[str, Tensor] | None:
    if not is_pretrained_model(model) or model.main_input_name != "input_ids":
        return None
    return with_decoder_ids(model, {"input_ids": sample_tokens(model, 2, 7)})


def is_encoder_decoder_lm(model: PreTrainedModel) -> bool:
    """For a transformers model, or one of ours that stands in for it."""
    is_encoder_decoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    return bool(is_encoder_decoder and hasattr(model, "can_generate") and model.can_generate())


def with_decoder_ids(model: PreTrainedModel, arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments, with some tokens for the decoder of an encoder-decoder model that was given none."""
    tensors = [value for value in arguments.values() if isinstance(value, Tensor)]
    given = ("decoder_input_ids", "decoder_inputs_embeds", "labels")
    if not (tensors and is_encoder_decoder_lm(model)) or any(
        arguments.get(name) is not None for name in given
    ):
        return arguments
    return {**arguments, "decoder_input_ids": sample_tokens(model, len(tensors[0]), 5, tensors[0].device)}


def optional_inputs(model: object, arguments: Mapping[str, object]) -> dict[str, tuple[int, str]]:
    """Inputs that the graph should take whether or not the example has them: (fill value, shaped like)."""
    if not is_pretrained_model(model):
        return {}
    optional = {
        "attention_mask": (1, "input_ids"),
        "decoder_attention_mask": (1, "decoder_input_ids"),
    }
    if getattr(model.config, "type_vocab_size", 0):
        optional["token_type_ids"] = (0, "input_ids")
    return {
        name: default
        for name, default in optional.items()
        if accepts(model, name) and isinstance(arguments.get(default[1]), Tensor)
    }


def with_loss(model: Any, output: Any, labels: Tensor) -> object:
    """The output of a model of transformers, as it is when the model is given labels."""
    if not re.search("For(Sequence|Token|Image)Classification|ForMaskedLM", type(model).__name__):
        raise InputError(f"The loss of a {type(model).__name__} is not known. Compute it from the outputs.")
    logits, config = output[0], model.config
    vocabulary = getattr(config, "vocab_size", None)
    loss = model.loss_function(
        logits=logits, pooled_logits=logits, labels=labels, config=config, vocab_size=vocabulary
    )
    return (loss, *output) if isinstance(output, tuple) else type(output)(loss=loss, **output)


def without_labels(arguments: dict[str, Any], config: PreTrainedConfig | None) -> dict[str, Any]:
    """Data sets carry labels, which a graph has no use for, except as an encoder-decoder's decoder input."""
    labels = arguments.get("labels")
    arguments = {name: value for name, value in arguments.items() if name != "labels"}
    start = getattr(config, "decoder_start_token_id", None)
    if (
        labels is not None
        and config
        and start is not None
        and config.is_encoder_decoder
        and labels.dim() == 2
    ):
        shifted = torch.cat([torch.full_like(labels[:, :1], start), labels[:, :-1]], dim=1)
        if arguments.get("decoder_input_ids") is None:
            arguments["decoder_input_ids"] = shifted.clamp(min=0)
            arguments.setdefault("decoder_attention_mask", (labels >= 0).long())
    return arguments


def describe(model: object, metadata: Metadata) -> Metadata:
    """`metadata` with the facts that let a program stand in for the model."""
    if not is_pretrained_model(model):
        return metadata
    config = side_files.public_fields(json.loads(model.config.to_json_string(use_diff=False)))
    config.pop("transformers_weights", None)  # it names a file of the source
    facts = dataclasses.replace(metadata, hf_class=type(model).__name__, hf_config=config)
    if model.name_or_path and not side_files.is_local(model.name_or_path):
        facts.source = model.name_or_path
    if getattr(model, "generation_config", None) is not None:
        facts.generation_config = json.loads(model.generation_config.to_json_string())
    if is_encoder_decoder_lm(model):  # a speech model's own generate() reads these, to turn frames into time
        modules = model.named_modules()
        facts.strides = {path: list(m.stride) for path, m in modules if isinstance(m, nn.Conv1d)}
    return facts


def forget_folder(model: nn.Module) -> None:
    """Clears the local path that a loaded model keeps, so that no pickle holds it."""
    for module in filter(is_pretrained_model, model.modules()):
        for holder in (module, module.config):
            if holder.name_or_path and side_files.is_local(holder.name_or_path):
                holder.name_or_path = ""


def writes_text_from_encoder(program: Program) -> bool:
    """Whether the program is an encoder-decoder's that takes plain tensors and gives logits for its tokens."""
    signature, metadata = program.signature, program.metadata
    return (
        metadata.generation_config is not None
        and bool((metadata.hf_config or {}).get("is_encoder_decoder"))
        and "leaf" in signature.arguments.get("decoder_input_ids", {})
        and all(entry.name in signature.arguments for entry in signature.inputs)
        and "leaf" in signature.output.get("fields", {}).get("logits", {})
    )


def config_of(program: Program) -> PreTrainedConfig | None:
    """The transformers config that `describe` recorded, or None."""
    if program.metadata.hf_config is None:
        return None
    import transformers

    from fxquant.compat.transformers_api import config_from

    fields = program.metadata.hf_config
    model_type = fields.get("model_type", "")
    if model_type in transformers.CONFIG_MAPPING:
        try:
            return config_from(transformers.CONFIG_MAPPING[model_type], fields)
        except Exception as error:
            warn(f"This version of transformers refuses the model's config ({error}); using a generic one.")
    return config_from(transformers.PreTrainedConfig, fields)


def built_from(program: Program) -> PreTrainedModel:
    """The model on the meta device, if its class is transformers' own. The config may be a stranger's."""
    import transformers

    from fxquant.compat.transformers_api import config_from

    cls: type[PreTrainedModel] | None = getattr(transformers, program.metadata.hf_class or "", None)
    if not (isinstance(cls, type) and issubclass(cls, transformers.PreTrainedModel)):
        raise TypeError("it is not part of transformers")
    fields: Any = without_code(program.metadata.hf_config)
    with torch.device("meta"):
        return cls(config_from(cls.config_class, fields))


def set_generation_config(model: nn.Module, program: Program) -> None:
    if (fields := program.metadata.generation_config) is not None:
        import transformers

        model.generation_config = transformers.GenerationConfig.from_dict(copy.deepcopy(fields))


def without_code(value: object) -> object:
    """A config without the fields that can name code or weights on the hub."""
    if isinstance(value, list):
        return [without_code(item) for item in value]
    if isinstance(value, dict):
        return {key: without_code(item) for key, item in value.items() if not _NAMES_CODE.search(key)}
    return value
