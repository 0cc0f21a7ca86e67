"""A causal language model's program, with the interface of transformers: generate(), config and labels."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers.modeling_outputs import CausalLMOutputWithPast

from fxquant.capture import calls, hugging_face, padding
from fxquant.capture.generating import GeneratingModule
from fxquant.capture.positions import default_positions
from fxquant.errors import InputError
from fxquant.ir import guards
from fxquant.ir.program import Program
from fxquant.ir.signature import Input
from fxquant.ir.types import dtype_of

_ARGUMENTS = ("input_ids", "attention_mask", "position_ids", "cache", "labels", "use_cache", "logits_to_keep")


class CausalLMModule(GeneratingModule):
    main_input_name = "input_ids"

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.dtype = dtype_of(program.results[0])

    @property
    def cache_inputs(self) -> Sequence[Input]:
        return self.program.signature.inputs[4:]

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Any = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        return_dict: bool | None = None,
        **extras: Any,
    ) -> Any:
        cache = extras.pop("past_key_values", None) if cache is None else cache
        calls.refuse_extras(extras, hugging_face.OUTPUT_OPTIONS, _ARGUMENTS)
        if use_cache is None:
            use_cache = getattr(self.config, "use_cache", True)
        if cache is None and use_cache and self.cache_inputs:
            cache = self.new_cache()
        logits, *present = self.run_graph(
            self.bind(input_ids, attention_mask, position_ids, cache, logits_to_keep)
        )
        if cache is not None:
            self.store_cache(cache, present)
        output = CausalLMOutputWithPast(loss=_loss(logits, labels), logits=logits, cache=cache)
        return output.to_tuple() if return_dict is False else output

    def bind(
        self, ids: Any, mask: Any = None, positions: Any = None, cache: Any = None, keep: int | Tensor = 0
    ) -> list[Tensor]:
        """The graph's inputs for one step."""
        signature = self.program.signature
        if not isinstance(ids, Tensor) or ids.is_floating_point() or ids.numel() == 0:
            raise InputError("input_ids must be a non-empty integer tensor of shape (batch, length).")
        ids = calls.checked(signature.inputs[0], ids, signature)
        batch, length = ids.shape
        past = self.load_cache(cache, batch)
        total = length + (past[0].shape[2] if past else 0)
        mask = ids.new_ones(batch, total) if mask is None else mask.to(ids.dtype)
        if mask.shape != (batch, total):
            raise InputError(
                f"attention_mask has the shape {tuple(mask.shape)}, but the cached and new tokens need "
                f"{(batch, total)}. The graph takes only a two-dimensional mask."
            )
        if positions is None:
            positions = default_positions(self.program.metadata.get("position_rule"), mask, length)
        elif positions.shape not in ((batch, length), (1, length)):
            raise InputError(f"position_ids has the shape {tuple(positions.shape)}, not {(batch, length)}.")
        if not isinstance(keep, Tensor):
            keep = torch.arange(length, device=ids.device)[-operator.index(keep) :]
        keep = calls.checked(signature.inputs[3], keep, signature)
        if signature.guards:
            sizes = {
                "batch": batch,
                "length": length,
                "past": total - length,
                "total": total,
                "kept": len(keep),
            }
            guards.enforce(signature.guards, sizes)
        return [ids, mask, positions.to(ids.dtype).expand(batch, length), keep, *past]

    def unpadded_inputs(self, args: Sequence[Any], kwargs: dict[str, Any]) -> padding.Unpadded:
        named = calls.name_arguments(_ARGUMENTS[:3], args, kwargs)
        unused = {"labels", "use_cache", "token_type_ids", "logits_to_keep"}
        extras = {name: value for name, value in named.items() if name not in {*_ARGUMENTS[:3], *unused}}
        calls.refuse_extras(extras, hugging_face.OUTPUT_OPTIONS, _ARGUMENTS)
        ids, mask, positions = map(named.get, _ARGUMENTS[:3])
        tensors = self.bind(ids, mask, positions)
        count = 2 if named.get("position_ids") is None else 3
        entries = [Input(name, torch.int64, ("batch", "length")) for name in _ARGUMENTS[:count]]
        given = {name for name, value in named.items() if value is not None}
        unpadded = padding.remove_padding(self.program, entries, tensors[:count], given)
        return unpadded._replace(inputs=[self.bind(*part) for part in unpadded.inputs])


def _loss(logits: Tensor, labels: Tensor | None) -> Tensor | None:
    if labels is None:
        return None
    if labels.shape != logits.shape[:2]:
        raise InputError(f"labels has the shape {tuple(labels.shape)}, not {tuple(logits.shape[:2])}.")
    return functional.cross_entropy(logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten())
