"""The user's data as a graph's inputs, for measuring on."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from fxquant import frontends
from fxquant.calibration.storage import Batches
from fxquant.compat.torch_api import tree_map_only
from fxquant.data.batches import peek
from fxquant.errors import DataError, InputError, warn
from fxquant.ir.program import Program
from fxquant.ir.signature import DecoderInputs
from fxquant.models import hugging_face
from fxquant.models.calls import split_batch
from fxquant.models.module import ProgramModule
from fxquant.models.module_calls import Arguments, unpadded_calls

_MOST_TOKENS = 1024  # in one run of a language model, whose scores and gradients are large


def differentiable(model: object, example: object) -> Program:
    """The model's program. Weights that were made in inference mode are copied, as gradients cannot pass them."""
    is_inference = isinstance(model, nn.Module) and any(
        weight.is_inference() for weight in model.parameters()
    )
    with torch.inference_mode(is_inference):
        program = frontends.capture(model, example)
    program.weights |= {name: w.clone() for name, w in program.weights.items() if w.is_inference()}
    return program


def graph_inputs(module: ProgramModule, data: Iterable[object]) -> Batches:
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


def eager_batches(model: nn.Module, data: Iterable[object]) -> list[Arguments]:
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


def _parts(module: ProgramModule, inputs: list[Tensor]) -> list[list[Tensor]]:
    if not module.program.signature.is_causal_lm:
        return [inputs]
    from fxquant.models.causal_lm import CausalLMModule  # it imports transformers, which is slow

    assert isinstance(module, CausalLMModule)
    given = DecoderInputs.of(inputs)
    rows = max(_MOST_TOKENS // given.input_ids.shape[1], 1)
    parts = (x.split(rows) for x in (given.input_ids, given.attention_mask, given.position_ids))
    return [module.bind(*part) for part in zip(*parts, strict=True)]
