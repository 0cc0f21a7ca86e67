"""What all methods of quantization share as sources: every tensor is decoded, kept, dropped by name, or refused."""

from __future__ import annotations

import abc
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from fxquant.config.fields import JsonObject
from fxquant.errors import LoadError
from fxquant.ir.program import Event
from fxquant.models.prequantized.matrices import StoredMatrix, StoredWeight

_STEP = "source"
WAY_OUT = "Pass the float model that it was made from."
_BYTES = (torch.int8, torch.uint8)
_ACTIVATION_PARAMETER = re.compile(
    r"(.*)[._]((input|output)_(scale|global_scale|zero_point|scale_ub)|activation_scale|qscale_act)"
)
_ATTENTION_PARAMETER = re.compile(r".*\.([qkv]|kv|prob)_(scale|zero_point)")
_WEIGHT_PARAMETER = re.compile(r".*(_packed|\.weight_(scale|global_scale|zero_point|g_idx)|_scale_inv)")


class Stored(NamedTuple):
    """What a model's files hold."""

    weights: dict[str, Tensor | StoredWeight]  # by their names in the float model's files
    events: list[Event]  # how they are quantized already, if they are, and what of that is dropped


class Encoding(abc.ABC):
    """A checkpoint's `quantization_config`. One that cannot be decoded faithfully is refused as it is read."""

    def __init__(self, source: str, fields: JsonObject) -> None:
        self.source, self.method = source, str(fields["quant_method"])
        self.formats: list[str] = []  # of its weights, in words
        self.ignored: list[str] = []  # what else it asks of a loader, which float weights do without

    @abc.abstractmethod
    def take_weights(self, tensors: dict[str, Tensor]) -> dict[str, StoredWeight]:
        """Takes their codes and parameters out of `tensors`."""

    def sort(self, stored: Mapping[str, Tensor]) -> Stored:
        tensors = dict(stored)
        weights = self.take_weights(tensors)
        layers = {name.removesuffix(".weight") for name in (*weights, *tensors)}
        dropped = [name for name, tensor in tensors.items() if _is_of_activations(name, tensor, layers)]
        for name in dropped:
            del tensors[name]
        for name, tensor in tensors.items():
            is_codes = is_fp8(tensor) or (tensor.dim() > 1 and tensor.dtype in _BYTES)
            if is_codes or _WEIGHT_PARAMETER.fullmatch(name) or name in weights:
                raise self.refusal(f"its {name} ({tensor.dtype}) is no part of a whole {self.method} weight")
        events = self.events(f"{len(weights)} weights are decoded, and stand for the float model")
        if dropped:
            subject = dropped[0] + (f" and {len(dropped) - 1} more" if len(dropped) > 1 else "")
            events.append(Event(_STEP, "note", subject, "dropped: they round the source's activations"))
        return Stored({**tensors, **weights}, events)

    def events(self, outcome: str) -> list[Event]:
        formats = " and ".join(self.formats) or "floats"
        what = Event(
            _STEP, "note", "the source", f"quantized already by {self.method}, to {formats}: {outcome}"
        )
        return [what, *(Event(_STEP, "note", own, "dropped: the new config decides") for own in self.ignored)]

    def first_consistent(self, name: str, readings: Iterable[StoredMatrix | None]) -> StoredMatrix:
        for matrix in readings:
            if matrix is not None and matrix.is_consistent:
                return matrix
        raise self.refusal(
            f"the codes and scales of {name} do not have the shapes and types that its config says"
        )

    def refusal(self, cause: str) -> LoadError:
        return LoadError(f"{self.source} is quantized already, and cannot be decoded: {cause}. {WAY_OUT}")


def is_fp8(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.element_size() == 1


def holds_codes(name: str, tensor: Tensor) -> bool:
    """A loader would cast these to float, and lose their scales."""
    return is_fp8(tensor) or (name.endswith(".weight") and tensor.dtype in _BYTES)


def _is_of_activations(name: str, tensor: Tensor, layers: set[str]) -> bool:
    """A model may have parameters of its own under such names, so the place and the shape must fit too."""
    if found := _ACTIVATION_PARAMETER.fullmatch(name):
        return found[1] in layers
    is_per_tensor_or_head = tensor.numel() == 1 or tensor.shape[1:] == (1, 1)
    return is_per_tensor_or_head and bool(_ATTENTION_PARAMETER.fullmatch(name))
