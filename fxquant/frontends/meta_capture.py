"""Capturing a model's graph without its values, and with no example where one can be made up."""

from __future__ import annotations

import copy
import itertools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fxquant import libraries
from fxquant.errors import CaptureError, FxQuantWarning
from fxquant.frontends import capture
from fxquant.frontends.torch import tracing
from fxquant.ir.program import Program
from fxquant.models import hugging_face

Guess = dict[str, Tensor] | tuple[Tensor]

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_USUAL_SIDES = {1: (16000, 128), 2: (224, 32, 28), 3: (16,)}


def capture_meta(model: object, example: object = None) -> Program:
    """The weights of the result may be on the meta device, and its sizes fixed. It is for reading, not running."""
    if not isinstance(model, nn.Module):
        return capture(model, example)
    is_real = hugging_face.device_of(model).type != "meta"
    shell = _on_meta(model) if is_real else model
    if libraries.example_for(model, example) is None:
        example = guess_example(shell or model)
    if is_real and shell is not None:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", FxQuantWarning)
                return capture(shell, example)
        except CaptureError:  # the model may need its values after all
            pass
    return capture(model, example)


def guess_example(model: nn.Module) -> Guess | None:
    """A batch that the model accepts, or None."""
    default: Any = libraries.example_for(model)
    guesses = itertools.chain([default] if default else [], _guesses(model))
    return next((guess for guess in guesses if _runs(model, guess)), None)


def _on_meta(model: nn.Module) -> nn.Module | None:
    memo: dict[int, object] = {id(buffer): buffer.to("meta") for buffer in model.buffers()}
    for weight in model.parameters():
        memo[id(weight)] = nn.Parameter(weight.detach().to("meta"), weight.requires_grad)
    try:
        return copy.deepcopy(model, memo)
    except Exception:  # it holds something that cannot be copied
        return None


def _runs(model: nn.Module, example: Guess) -> bool:
    def call(module: nn.Module, tensors: Sequence[Tensor]) -> list[object]:
        return (
            module(**dict(zip(example, tensors, strict=True)))
            if isinstance(example, dict)
            else module(*tensors)
        )

    tensors = example.values() if isinstance(example, dict) else example
    try:
        with tracing.capturing(model):
            tracing.FlatModel(model, call).run([x.to(hugging_face.device_of(model)) for x in tensors])
    except Exception:
        return False
    return True


def _guesses(model: nn.Module) -> Iterator[Guess]:
    """Examples that would fit the model's first layer."""
    first = next(
        (m for m in model.modules() if isinstance(m, (nn.Linear, nn.Embedding, *_CONVOLUTIONS))), None
    )
    convolution = next((m for m in model.modules() if isinstance(m, _CONVOLUTIONS)), None)
    is_pretrained = hugging_face.is_pretrained_model(model)
    for x in _inputs(convolution or first if is_pretrained else first, getattr(model, "config", None)):
        if not is_pretrained:
            yield (x,)
            continue
        named = {str(model.main_input_name): x}
        if getattr(model.config, "is_encoder_decoder", False) and hugging_face.accepts(
            model, "decoder_input_ids"
        ):
            named["decoder_input_ids"] = torch.ones(2, 5, dtype=torch.int64)
        yield named


def _inputs(layer: Any, config: object) -> Iterator[Tensor]:
    if isinstance(layer, nn.Embedding):
        yield torch.zeros(2, 7, dtype=torch.int64)
    elif isinstance(layer, nn.Linear):
        yield from (
            torch.zeros(*rows, layer.in_features, dtype=layer.weight.dtype) for rows in ((2,), (2, 7))
        )
    elif layer is not None:
        rank = layer.weight.dim() - 2
        stated = [getattr(config, "image_size", None), 2 * getattr(config, "max_source_positions", 0)]
        for side in (*filter(None, stated), *_USUAL_SIDES[rank]):
            sides = list(side) if isinstance(side, (list, tuple)) else [side] * rank
            yield torch.zeros(2, layer.in_channels, *sides, dtype=layer.weight.dtype)
            if rank == layer.in_channels == 1:  # a waveform
                yield torch.zeros(2, *sides, dtype=layer.weight.dtype)
