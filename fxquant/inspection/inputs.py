"""The user's data as a graph's inputs, for measuring on."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from fxquant.calibration.storage import Batches
from fxquant.compat.torch_api import tree_map_only
from fxquant.data.batches import peek
from fxquant.errors import DataError, InputError, warn
from fxquant.models import hugging_face
from fxquant.models.calls import split_batch
from fxquant.models.module_calls import Arguments, unpadded_calls

_MOST_TOKENS = 1024  # in one run of a language model, whose scores and slopes are large


def graph_inputs(module: Any, data: Iterable[Any]) -> Batches:
    """`module` is a program's. Padding is taken out, and `data` is read once."""
    batches, notices = Batches(), set()
    for number, batch in enumerate(peek(data)[1]):
        try:
            unpadded = module.unpadded_inputs(*split_batch(batch))
        except InputError as error:
            raise DataError(f"Batch {number}: {error}") from error
        if unpadded.notice and unpadded.notice not in notices:
            notices.add(unpadded.notice)
            warn(unpadded.notice)
        for inputs in unpadded.inputs:
            if not inputs[0].numel():
                raise DataError(f"Batch {number} is empty. Remove it.")
            for part in _parts(module, inputs):
                batches.append(part, number)
    if not len(batches):
        raise DataError("The data holds nothing but padding. Pass batches with real tokens.")
    return batches


def eager_batches(model: nn.Module, data: Iterable[Any]) -> list[Arguments]:
    """(args, kwargs) for a model with no graph, on its device and without padding."""
    batches = []
    for batch in peek(data)[1]:
        args, kwargs = tree_map_only(
            Tensor, lambda x: x.to(hugging_face.device_of(model), copy=True), split_batch(batch)
        )
        parts, notice = unpadded_calls(model, args, kwargs)
        if notice:
            warn(notice)
        batches += parts
    return batches


def _parts(module: Any, inputs: list[Tensor]) -> list[list[Tensor]]:
    if not module.program.signature.is_causal_lm:
        return [inputs]
    rows = max(_MOST_TOKENS // inputs[0].shape[1], 1)
    return [module.bind(*part) for part in zip(*(x.split(rows) for x in inputs[:3]), strict=True)]
