"""A tiny random model of any type in transformers, with calls that it takes."""

from __future__ import annotations

import inspect
import itertools
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import torch
import transformers
from census_configs import PLAIN_TOKENS, WIDTHS, Width, shrunk, supply
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto

Call = dict[str, Tensor]

CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
IMAGE_TEXT = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
# A type in both lists counts once, as an image-text type.
TYPES = [*(name for name in CAUSAL if name not in IMAGE_TEXT), *IMAGE_TEXT]
_MOST_PARAMETERS = 40_000_000
_PLACEHOLDERS = ("image_token_id", "image_token_index", "image_patch_id", "img_context_token_id")


class Picture(NamedTuple):
    tensors: Call
    placeholders: int  # the tokens that stand for it


class Subject(NamedTuple):
    model: PreTrainedModel
    picture: Picture | None

    def text(self, batch: int, length: int) -> Call:
        """Every row but the first is padded on the left."""
        generator = torch.Generator().manual_seed(length)
        ids = torch.randint(4, min(PLAIN_TOKENS, 200), (batch, length), generator=generator)
        ids = ids.to(self.model.device)
        mask = torch.ones_like(ids)
        mask[1:, :2] = 0
        call = {"input_ids": ids, "attention_mask": mask}
        return call | ({"decoder_input_ids": ids} if self.model.config.is_encoder_decoder else {})

    def with_picture(self, length: int) -> Call:
        """One row of `length` tokens, and a picture that is another for each length."""
        assert self.picture is not None
        config, (tensors, count) = self.model.config, self.picture
        ids = self.text(1, length)["input_ids"]
        token = next((getattr(config, name) for name in _PLACEHOLDERS if getattr(config, name, None)), 0)
        ids = torch.cat([ids[:, :2], ids.new_full((1, count), token), ids[:, 2:]], 1)
        is_picture = (ids == token).long()
        marks = ("mm_token_type_ids", "moe_mm_token_type_ids", "token_type_ids", "image_embeds_position_mask")
        text = {"input_ids": ids, "attention_mask": torch.ones_like(ids), **dict.fromkeys(marks, is_picture)}
        text["qformer_input_ids"] = self.text(1, length)["input_ids"]
        text["image_attention_mask"] = torch.ones(1, ids.shape[1], 1, dtype=torch.int64)
        if self.model.config.is_encoder_decoder:
            text["decoder_input_ids"] = self.text(1, length + 1)["input_ids"]
        generator = torch.Generator().manual_seed(length)
        pixels = {name: _repainted(x, generator) for name, x in tensors.items()}
        text["bbox"] = torch.rand(*ids.shape, 4, generator=generator)
        if not _takes(self.model, "input_ids"):
            del text["attention_mask"]
        return {name: x.to(ids.device) for name, x in (text | pixels).items() if _takes(self.model, name)}


def _repainted(tensor: Tensor, generator: torch.Generator) -> Tensor:
    """Whole numbers are sizes and places, and stay."""
    if not tensor.is_floating_point():
        return tensor
    return torch.where(tensor % 1 == 0, tensor, torch.randn(tensor.shape, generator=generator))


def build(name: str) -> Subject:
    """At the first width at which the float model runs. A second round has no picture, and knows the errors."""
    errors = []
    for sees, width in itertools.product((True, False) if name in IMAGE_TEXT else (False, False), WIDTHS):
        try:
            return _runnable(_model(name, width, errors), sees=sees)
        except Exception as error:
            errors.append(error)
    raise errors[-len(WIDTHS)]


def _model(name: str, width: Width, errors: list[Exception]) -> PreTrainedModel:
    config = shrunk(transformers.AutoConfig.for_model(name), width)
    for error in errors:
        supply(config, error)
    auto = (
        transformers.AutoModelForImageTextToText if name in IMAGE_TEXT else transformers.AutoModelForCausalLM
    )
    with torch.device("meta"):
        count = auto.from_config(config).num_parameters()
    if count > _MOST_PARAMETERS:
        raise ValueError(f"the rules leave it {count:,} parameters")
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=torch.float32).eval().requires_grad_(False)
    for parameter in filter(Tensor.is_floating_point, model.parameters()):
        if parameter.dim() == 2 or sum(size > 1 for size in parameter.shape) > 1:
            # Eight bits hold these exactly along any axis, and they are large enough for each layer to matter.
            inputs = math.prod(parameter.shape[1:]) if parameter.dim() > 3 else max(parameter.shape[-1], 16)
            parameter.copy_(
                torch.randn(parameter.shape).sign() * 127 * 2.0 ** (-7 - round(math.log(inputs, 4)))
            )
        else:  # the usual ones and zeros hide mistakes, and shut gates
            parameter.add_(0.1 * torch.randn(parameter.shape))
    return model


def _runnable(model: PreTrainedModel, *, sees: bool) -> Subject:
    subject = Subject(model, _picture(model) if sees else None)
    generate(model, subject.with_picture(6) if subject.picture else subject.text(2, 6))
    return subject


def generate(model: PreTrainedModel, call: Call) -> Tensor:
    """The logits of three steps. The tokens are forced, so that no near tie decides the steps after it."""
    output = model.generate(
        **call,
        max_new_tokens=3,
        do_sample=False,
        num_beams=1,
        use_cache=True,
        forced_eos_token_id=None,
        decoder_start_token_id=1,
        prefix_allowed_tokens_fn=lambda row, ids: [10 + len(ids) % 100],
        return_dict_in_generate=True,
        output_logits=True,
    )
    return torch.stack(output.logits)


def _takes(model: PreTrainedModel, name: str) -> bool:
    return name in inspect.signature(model.forward).parameters


def _picture(model: PreTrainedModel) -> Picture:
    """The first form that moves the logits. The model's complaint says how many tokens must stand for it."""
    failure: Exception = ValueError("no picture moves its logits")
    for tensors in _pictures(model):
        counts = [0]
        for count in itertools.islice(counts, 4):
            call = Subject(model, Picture(tensors, count)).with_picture(6)
            other = call | {name: x for name, x in tensors.items() if name in call}
            try:
                if not torch.allclose(model(**call).logits, model(**other).logits):
                    return Picture(tensors, count)
                said = []
            except Exception as error:
                failure = error
                said = [int(number) for number in re.findall(r"features:? \D*(\d+)", str(error))]
            counts += [n for n in dict.fromkeys([*said, 4, 16]) if n not in counts]
    raise failure


def _pictures(model: PreTrainedModel) -> Iterator[Call]:
    """One small picture in each of the forms that processors give, as far as `forward` names its parts."""
    vision = _vision_config(model.config)

    def number(*names: str, default: int) -> int:
        found = (getattr(config, name, None) for name in names for config in (vision, model.config))
        value = next(filter(None, found), default)
        return value if isinstance(value, int) else value[0]

    patch = number("patch_size", default=16)
    side, frames = (
        number("image_size", default=4 * patch),
        number("temporal_patch_size", "patch_temporal", default=1),
    )
    whole, grid = (3, side, side), torch.tensor([[1, 4, 4]])
    described = {
        "image_sizes": torch.tensor([[side, side]]),
        "image_grid_thw": grid,
        "image_grid_hw": grid[:, 1:],
        "spatial_shapes": grid[:, 1:],
        "target_sizes": grid[:, 1:],
        "image_merge_sizes": torch.tensor([2]),
        "image_position_ids": torch.cartesian_prod(torch.arange(6), torch.arange(6))[None],
        "aspect_ratio_ids": torch.tensor([[1]]),
        "aspect_ratio_mask": torch.tensor([[[1, 0, 0, 0]]]),
        "high_res_pixel_values": torch.rand(1, *whole),
    }
    shapes = [(1, *whole), (1, 1, *whole), (1, 2, *whole), (1, 1, 4, *whole), (4, frames, patch, patch, 3)]
    if _takes(model, "image_grid_thw") or _takes(model, "image_grid_hw"):
        shapes = [(16, 3 * n * patch**2) for n in {frames, 1}] + [
            (16, 3, patch, patch),
            (16, patch, patch, 3),
        ]
    elif _takes(model, "image_position_ids"):
        shapes = [(1, 36, 3 * (n * patch) ** 2) for n in (1, 3)]
    elif _takes(model, "spatial_shapes"):
        shapes, described["pixel_attention_mask"] = (
            [(1, 16, 3 * patch**2)],
            torch.ones(1, 16, dtype=torch.int64),
        )
    elif _takes(model, "target_sizes"):
        shapes = [(1, 3, patch, 16 * patch)]
    elif _takes(model, "image_patches"):
        shapes = [(1, 16, 3 * patch**2)]
    if _takes(model, "fine_route"):
        described["pixel_attention_mask"] = torch.ones(1, 1, dtype=torch.bool)
    for shape, extras in itertools.product(shapes, (described, {})) if _takes(model, "pixel_values") else ():
        yield {"pixel_values": torch.rand(shape), **extras}
    if _takes(model, "flattened_patches"):  # each starts with its row and its column
        places = torch.cartesian_prod(torch.arange(1, 5), torch.arange(1, 5))
        width = number("patch_embed_hidden_size", default=3 * patch**2)
        yield {"flattened_patches": torch.cat([places, torch.rand(16, width)], 1)[None]}


def _vision_config(config: PreTrainedConfig) -> PreTrainedConfig:
    parts = (part for name, part in vars(config).items() if re.search("vision|visual|encoder", name))
    part = next((part for part in parts if isinstance(part, PreTrainedConfig)), None)
    return config if part is None else _vision_config(part)
