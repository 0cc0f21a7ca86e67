"""The models of the vision census, with random weights. timm and torchvision must be on the path."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Iterable
from pathlib import Path

import torch
import transformers
from torch import Tensor, nn
from transformers.models.auto.modeling_auto import MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES

try:
    import torchvision
except RuntimeError:  # its extension is built for CUDA, and its import wants two of that one's operators
    for operator in ("nms", "qnms"):
        torch.library.define(
            f"torchvision::{operator}", "(Tensor boxes, Tensor scores, float limit) -> Tensor"
        )
    import torchvision
import timm

# These differ from their family's smallest in their operators: TensorFlow's padding, and a blur before a stride.
VARIANTS = ["timm/tf_mobilenetv3_small_100", "timm/tf_efficientnet_lite0", "timm/resnetblur18"]
_SIDES = {"torchvision/inception_v3": 299, "timm/deepseek_vit_412m": 140}
_LARGE = 60e6  # parameters
_LARGE_SIDE = 512


def names(cache: Path) -> list[str]:
    """Each is "library/model". Counting the parameters of all models takes minutes, so the choice is kept."""
    if not cache.exists():
        cache.write_text(json.dumps([_smallest(members) for members in _families()], indent=1))
    detectors = [f"transformers/{name}" for name in MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES]
    return list(dict.fromkeys([*json.loads(cache.read_text()), *VARIANTS, *detectors]))


def _families() -> Iterable[list[str]]:
    """A family is one source file. timm's `test_` models are toys for its own tests."""
    for module in timm.list_modules():
        if members := timm.list_models(module=module, exclude_filters="test_*"):
            yield [f"timm/{name}" for name in members]
    by_file: dict[str, list[str]] = {}
    for package in (torchvision.models, torchvision.models.segmentation):
        for name in torchvision.models.list_models(package):
            file = torchvision.models.get_model_builder(name).__module__
            by_file.setdefault(file, []).append(f"torchvision/{name}")
    yield from by_file.values()


def _smallest(members: list[str]) -> str:
    modest = [name for name in members if not re.search("large|huge|giant|gigantic|so400m|enormous", name)]
    return min(modest or members, key=_parameters)


def _parameters(name: str, **options: int) -> float:
    library, _, model = name.partition("/")
    if library == "torchvision":
        return torchvision.models.get_model_weights(model).DEFAULT.meta["num_params"]
    with torch.device("meta"):
        return sum(weight.numel() for weight in timm.create_model(model, **options).parameters())


def _fewer_blocks(name: str) -> dict[str, int]:
    """The smallest of some transformers' families is still large, and its blocks are all alike."""
    try:
        return {"depth": 2} if _parameters(name) > _LARGE > _parameters(name, depth=2) else {}
    except (TypeError, ValueError, AssertionError, IndexError):  # it has no such setting
        return {}


def _created(name: str) -> tuple[nn.Module, tuple[int, ...]]:
    library, _, kind = name.partition("/")
    if library == "timm":
        config, options = timm.get_pretrained_cfg(kind), _fewer_blocks(name)
        channels, side, width = config.input_size if config else (3, 224, 224)
        if side > _LARGE_SIDE:
            side, width = (_SIDES.get(name, side // 4),) * 2
            options |= {"img_size": side} if config.fixed_input_size else {}
        return timm.create_model(kind, **options), (channels, side, width)
    if library == "torchvision":
        is_segmenter = kind in torchvision.models.list_models(torchvision.models.segmentation)
        options = {"weights_backbone": None} if is_segmenter else {}
        options |= {"init_weights": False} if kind in ("googlenet", "inception_v3") else {}  # it is slow
        return torchvision.models.get_model(kind, **options), (3, *[_SIDES.get(name, 224)] * 2)
    config = transformers.AutoConfig.for_model(kind)
    for field in ("encoder_layers", "decoder_layers", "num_hidden_layers"):
        if vars(config).get(field, 0) > 2:
            setattr(config, field, 2)
    return transformers.AutoModelForObjectDetection.from_config(config), (3, 256, 256)


@torch.no_grad()
def build(name: str) -> tuple[nn.Module, functools.partial[Tensor]]:
    """The model, and a function from a count and a seed to a batch of pictures for it."""
    torch.manual_seed(0)
    model, size = _created(name)
    make = functools.partial(pictures, size)
    for weight in model.parameters():
        if (
            weight.numel() and weight.abs().max() < 1e-4
        ):  # a branch that starts switched off would test nothing
            weight.normal_(0, 0.1 if weight.dim() == 1 else 0.02)
    norms = [module for module in model.modules() if getattr(module, "running_var", None) is not None]
    hooks = [norm.register_forward_pre_hook(_set_statistics) for norm in norms]
    model.eval()(make(2, 0))
    for hook in hooks:
        hook.remove()
    return model, make


def _set_statistics(norm: nn.Module, args: tuple[Tensor, ...]) -> None:
    """Without real ones the values vanish. The floor and the shift keep a random network from magnifying each error."""
    channels = args[0].transpose(0, 1).flatten(1)
    variance = channels.var(dim=1)
    norm.running_mean.copy_(channels.mean(dim=1))
    norm.running_var.copy_(variance + 0.1 * channels.square().mean())
    if norm.weight is not None:
        norm.weight.fill_(0.5)
        norm.bias.fill_(0.5)


def pictures(size: tuple[int, ...], count: int, seed: int) -> Tensor:
    """Patches of colour, under some noise."""
    generator = torch.Generator().manual_seed(seed)
    patches = nn.functional.interpolate(torch.randn(count, size[0], 5, 5, generator=generator), size[1:])
    return patches + 0.3 * torch.randn(count, *size, generator=generator)
