"""Capture of a Hugging Face causal language model, as one graph for prefill and decode."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from transformers import DynamicCache

from fxquant.compat import transformers_api
from fxquant.compat.transformers_api import cache_argument
from fxquant.errors import CaptureError, first_line
from fxquant.frontends.torch import blame, guarding, probes, tracing
from fxquant.ir.interpreter import relative_error
from fxquant.ir.program import Event, Program
from fxquant.ir.signature import Input, Signature
from fxquant.models import calls, habits, hugging_face
from fxquant.models.positions import POSITION_RULES, default_positions

# (batch, new tokens, cached tokens). Tracing needs sizes that differ and are above 1.
_TRACED, _SECOND = (2, 3, 4), (3, 7, 5)
_CHECKED = [(1, 1, 0), (1, 1, 5), (3, 9, 0), _SECOND]


def capture_decoder(model: Any) -> Program:
    rule = _position_rule(model)
    try:
        past = _cache_tensors(model)
    except Exception as error:
        program = _Decoder(model, rule, []).capture()
        detail = f"it is no plain key/value cache ({first_line(error)}), so generate() recomputes every step"
        program.events.append(Event("capture", "fallback", "the cache", detail))
        return program
    return _Decoder(model, rule, past).capture()


def _position_rule(model: Any) -> str | None:
    """How the model numbers tokens when it is given no positions; None if it must be left to do that."""
    if not hugging_face.accepts(model, "position_ids"):
        return None
    if hugging_face.device_of(model).type == "meta":
        return POSITION_RULES[0]
    ids = hugging_face.sample_tokens(model, 2, 6)
    mask = torch.ones_like(ids)
    mask[0, :3] = 0

    def logits(**positions: Tensor) -> list[Tensor]:
        return [model(input_ids=ids, attention_mask=mask, use_cache=False, **positions).logits[:, 3:]]

    try:
        own = logits()
    except Exception as error:
        where = blame.failing_line(model, error)
        raise CaptureError(
            f"The model itself fails on token ids, in {where}: {first_line(error)}."
        ) from error
    for rule in POSITION_RULES:
        with contextlib.suppress(IndexError):  # padding gets position -1 under one rule
            if relative_error(logits(position_ids=default_positions(rule, mask, 6)), own) < 1e-6:
                return rule
    return None


def _cache_tensors(model: Any) -> list[Tensor]:
    """One call's cache, for its shapes. Raises where the model keeps anything else between steps."""
    if not transformers_api.takes_dynamic_cache(model) or not (name := cache_argument(model)):
        raise TypeError("the model takes no DynamicCache")
    cache = DynamicCache()  # with no config every layer is a plain one, sliding windows included
    ids = hugging_face.sample_tokens(model, 2, 5)
    with tracing.shapes_only(ids.is_meta):
        model(input_ids=ids, use_cache=True, **{name: cache})
    tensors = [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]
    if not tensors or any(t is None or t.dim() != 4 or (t.shape[0], t.shape[2]) != (2, 5) for t in tensors):
        raise TypeError("its layers do not all hold [batch, heads, tokens, size] tensors")
    return tensors


class _Decoder:
    def __init__(self, model: Any, position_rule: str | None, past: list[Tensor]) -> None:
        self.model, self.position_rule, self.past = model, position_rule, past
        self.flat = tracing.FlatModel(model, self._call)

    def _call(self, model: Any, tensors: Sequence[Tensor]) -> list[Tensor]:
        ids, mask, positions, keep, *past = tensors
        options: dict[str, Any] = {"use_cache": bool(past)}
        if self.position_rule:
            options["position_ids"] = positions
        if hugging_face.accepts(model, "logits_to_keep"):
            options["logits_to_keep"] = keep
        cache = DynamicCache()
        for index, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            options[str(cache_argument(model))] = cache
            cache.update(keys, values, index)
        logits = model(input_ids=ids, attention_mask=mask, return_dict=True, **options).logits
        logits = logits if "logits_to_keep" in options else logits[:, keep]
        return [logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))]

    def _inputs(self, batch: int, length: int, cached: int, *, padded: bool = False) -> list[Tensor]:
        cached = cached if self.past else 0
        ids = hugging_face.sample_tokens(self.model, batch, length)
        mask = ids.new_ones(batch, cached + length)
        mask[1:, :2] = not padded
        generator = torch.Generator().manual_seed(0)
        past = [
            torch.randn(batch, t.shape[1], cached, t.shape[3], generator=generator).to(ids.device, t.dtype)
            for t in self.past
        ]
        keep = torch.arange(min(length - 1, 1), length, device=ids.device)
        return [ids, mask, default_positions(self.position_rule, mask, length), keep, *past]

    def _signature(self) -> Signature:
        total = "total" if self.past else "length"
        inputs = [
            Input("input_ids", torch.int64, ("batch", "length")),
            Input("attention_mask", torch.int64, ("batch", total)),
            Input("position_ids", torch.int64, ("batch", "length")),
            Input("logits_to_keep", torch.int64, ("kept",)),
        ]
        for index, tensor in enumerate(self.past):
            name = f"past_{index // 2}_{'value' if index % 2 else 'key'}"
            inputs.append(Input(name, tensor.dtype, ("batch", tensor.shape[1], "past", tensor.shape[3])))
        sizes = tuple(
            {"batch": batch, "length": length, "kept": length - 1, "past": cached, "total": cached + length}
            for batch, length, cached in (_TRACED, _SECOND)
        )
        positional = calls.positional_names(self.model, 0)
        return Signature(tuple(inputs), sizes, positional, is_causal_lm=True, cache_size=len(self.past))

    def _outline(self) -> Program | None:
        """A graph for one size only, which is several times quicker to trace. A model with no values needs no more.

        None where the model cuts a weight to the length, as a fixed cut would be folded and shrink the weight.
        """
        tensors, signature = self._inputs(*_SECOND), self._signature()
        signature = dataclasses.replace(signature, probes=(signature.probes[1],) * 2)
        exported = tracing.export(self.flat, tensors, [[] for _ in tensors])
        program = tracing.to_program(exported, self.model, signature)
        program.metadata.position_rule = self.position_rule
        cuts = program.calls(torch.ops.aten.slice.Tensor)
        return None if any(program.constant(cut.args[0]) is not None for cut in cuts) else program

    def capture(self) -> Program:
        if hugging_face.device_of(self.model).type == "meta" and (outline := self._outline()):
            return outline
        traced, signature = self._inputs(*_TRACED), self._signature()
        dynamic = [
            [axis for axis, dim in enumerate(e.dims) if isinstance(dim, str)] for e in signature.inputs
        ]
        exported = tracing.export(self.flat, traced, dynamic)
        program = tracing.to_program(exported, self.model, signature)
        program.metadata.position_rule = self.position_rule
        program.example = self._inputs(2, 9, 0)
        if program.device.type != "meta":
            self._settle_sizes(program, exported)
            program.metadata.habits = habits.of_decoder(self.model)
        return program

    def _settle_sizes(self, program: Program, exported: ExportedProgram) -> None:
        def inputs_at(sizes: probes.Sizes) -> list[Tensor]:
            tensors = self._inputs(sizes["batch"], sizes["length"], sizes["past"], padded=True)
            tensors[3] = torch.arange(-sizes["kept"], 0).to(tensors[3]) % sizes["length"]
            return tensors

        signature = program.signature
        dims = [
            [("+", "past", "length") if dim == "total" else dim for dim in e.dims] for e in signature.inputs
        ]
        traced = {name: size for name, size in signature.probes[0].items() if name != "total"}
        trials = guarding.Trials(program, self.flat, dims, traced, inputs_at)
        needed = trials.needed_guards(exported)
        for batch, length, cached in _CHECKED:
            sizes = {"batch": batch, "length": length, "kept": max(length - 1, 1), "past": cached}
            if trials.verdict(sizes) != "agrees":
                self.flat.run(inputs_at(sizes))  # the model's own failure says more than ours
                where = trials.parting(sizes)
                cause = f" The model branches on a size in {where}." if where else ""
                raise CaptureError(
                    f"The traced graph of {type(self.model).__name__} differs from the model at batch {batch} "
                    f"with {length} new and {cached} cached tokens.{cause} Use QuantizationMode.eager_mode."
                )
            if broken := next((guard for guard in needed if not guard.holds(sizes)), None):
                raise CaptureError(
                    f"The graph of {type(self.model).__name__} holds only where {broken} "
                    f"({broken.where or 'an operator needs it'}), so it could not generate. {blame.WAY_OUT}"
                )
        trials.report(needed)
        program.signature = dataclasses.replace(signature, guards=tuple(needed))
        probes.separate(program, guarding.symbols_of(exported, dims).sizes(), trials.beyond)
