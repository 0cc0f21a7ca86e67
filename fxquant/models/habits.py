"""What a language model does with the arguments that its graph does not take, found by trying them.

The answers go into `program.metadata.habits`. An argument with no answer there is refused.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from fxquant.compat.transformers_rope import restart_length
from fxquant.config.fields import JsonObject
from fxquant.errors import InputError
from fxquant.ir.interpreter import relative_error
from fxquant.models import hugging_face

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel
    from transformers.utils import ModelOutput

Choice = TypeVar("Choice")
TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")


def loss(logits: Tensor, labels: object, *, shifts: bool) -> Tensor:
    if not isinstance(labels, Tensor) or labels.shape != logits.shape[:2]:
        raise InputError(f"labels must be a tensor of shape {tuple(logits.shape[:2])}, as the logits are.")
    logits, labels = (logits[:, :-1], labels[:, 1:]) if shifts else (logits, labels)
    return functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten().to(logits.device))


def decoder_ids(labels: Tensor, config: PreTrainedConfig) -> Tensor:
    """What most encoder-decoders give their decoder when they are given only labels."""
    shifted = functional.pad(labels[:, :-1], (1, 0), value=config.decoder_start_token_id)
    return shifted.masked_fill(shifted == -100, config.pad_token_id)


def _first(choices: dict[Choice, Callable[[], tuple[Tensor, Tensor]]]) -> Choice | None:
    """The choice whose two results are nearest, if they differ only by rounding."""
    errors = {}
    for choice, results in choices.items():
        with contextlib.suppress(Exception):  # the model does not take such a call
            ours, theirs = results()
            error = relative_error([ours], [theirs])
            if error <= 1e-5:
                return choice
            if error <= 4 * torch.finfo(theirs.dtype).eps:
                errors[choice] = error
    return min(errors, key=errors.__getitem__, default=None)


def _loss_habit(output: ModelOutput, labels: Tensor) -> str | None:
    return _first(
        {
            "shifted": lambda: (loss(output.logits, labels, shifts=True), output.loss),
            "aligned": lambda: (loss(output.logits, labels, shifts=False), output.loss),
        }
    )


def of_decoder(model: PreTrainedModel) -> JsonObject:
    ids = hugging_face.sample_tokens(model, 1, 6)
    positions = torch.arange(6, device=ids.device)[None] % 3

    def run(tokens: Tensor = ids, **arguments: Tensor) -> ModelOutput:
        return model(input_ids=tokens, use_cache=False, return_dict=True, **arguments)

    try:
        plain = run(labels=ids)
    except Exception:
        plain = run()
    habits: JsonObject = {"loss": _loss_habit(plain, ids), "idle_zeros": [], "packing": "joined"}
    for name in TOKEN_TYPES:
        zeros = {name: torch.zeros_like(ids)}
        if _first({name: lambda zeros=zeros: (run(**zeros).logits, plain.logits)}):  # type: ignore[misc]
            habits["idle_zeros"].append(name)
    if hugging_face.accepts(model, "position_ids"):
        packed = functools.cache(lambda: run(position_ids=positions).logits)
        mask, half = torch.ones_like(ids), positions[:, :3]
        habits["packing"] = _first(
            {
                "apart": lambda: (run(ids[:, 3:], position_ids=half).logits, packed()[:, 3:]),
                "joined": lambda: (run(position_ids=positions, attention_mask=mask).logits, packed()),
            }
        )
    if length := restart_length(model):
        habits["restart_length"] = length
    with contextlib.suppress(Exception):  # it needs more than a prompt
        step = model.prepare_inputs_for_generation(ids, attention_mask=torch.ones_like(ids), use_cache=False)
        if step["input_ids"].shape != ids.shape:
            habits["adds_tokens"] = True
    return habits


def of_encoder_decoder(model: PreTrainedModel, arguments: dict[str, Tensor]) -> JsonObject:
    given = {name: value for name, value in arguments.items() if not name.startswith("decoder_")}
    labels = hugging_face.sample_tokens(model, len(arguments["decoder_input_ids"]), 5)
    labels[:, 1] = -100
    try:
        output = model(**given, labels=labels, use_cache=False, return_dict=True)
    except Exception:
        return {}

    def shifted() -> tuple[Tensor, Tensor]:
        ids = decoder_ids(labels, model.config)
        return model(**given, decoder_input_ids=ids, use_cache=False, return_dict=True).logits, output.logits

    return {"loss": _loss_habit(output, labels), "shifts_labels": bool(_first({True: shifted}))}


def loss_as_the_model(habits: JsonObject, logits: Tensor, labels: object) -> Tensor:
    if habits.get("loss") is None:
        raise InputError("The model's loss is not plain cross-entropy. Leave labels out, and use the logits.")
    return loss(logits, labels, shifts=habits["loss"] == "shifted")
