"""Capture of a Hugging Face causal language model, as one graph for prefill and decode.

The graph is the model's path for several tokens after a cache. With no tokens cached and a state of zeros that path
must also be the model's prefill, and with one token its decoding step. Both are checked against the model's own code.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.export import ExportedProgram
from transformers import DynamicCache, PreTrainedModel

from fxquant.compat import transformers_api, transformers_cache
from fxquant.compat.transformers_api import cache_argument
from fxquant.errors import CaptureError, first_line
from fxquant.frontends.torch import (
    blame,
    branches,
    guarding,
    long_arms,
    loops,
    probes,
    recurrences,
    tracing,
    updates,
)
from fxquant.ir.interpreter import relative_error
from fxquant.ir.program import Event, Program
from fxquant.ir.signature import DecoderInputs, Input, Signature, State, decoder_sizes
from fxquant.models import calls, habits, hugging_face, kv_state
from fxquant.models.positions import POSITION_RULES, default_positions
from fxquant.runs.progress import progress

# (batch, new tokens, cached tokens). Tracing needs sizes that differ and are above 1.
_TRACED, _SECOND = (2, 3, 4), (3, 7, 5)
_CHECKED = [(1, 1, 0), (1, 1, 5), (3, 9, 0), _SECOND]
_LONGEST_TRIAL = 1 << 14  # trying a window or a bound takes a cache of its length


class _UnknownStateError(Exception):
    pass


def capture_decoder(model: PreTrainedModel) -> Program:
    rule = _position_rule(model)
    if _may_hide_a_loop(model):
        loops.refuse_token_loops(model)
    try:
        return _with_state(model, rule)
    except _UnknownStateError as reason:
        cause = f"the graph cannot hold the model's state ({reason})"
    try:
        program = _Decoder(model, rule, {}).capture()
    except CaptureError as error:
        error.add_note(f"It was traced with no cache, since {cause}.")
        raise
    program.events.append(
        Event("capture", "fallback", "the cache", f"{cause}, so generate() recomputes every step")
    )
    return program


def _may_hide_a_loop(model: PreTrainedModel) -> bool:
    """Whether it keeps another state than keys and values, by no function that we know, and can be run to see."""
    is_recurrent = transformers_cache.has_recurrent_layers(model.config)
    is_plain = transformers_api.takes_dynamic_cache(model) and not is_recurrent
    return not (is_plain or recurrences.are_known(model) or hugging_face.device_of(model).type == "meta")


def _with_state(model: PreTrainedModel, position_rule: str | None) -> Program:
    try:
        decoder = _Decoder(model, position_rule, _find_state(model))
        decoder.check_state()
    except Exception as error:
        raise _UnknownStateError(first_line(error)) from error
    try:
        return decoder.capture()
    except Exception as error:
        if decoder.writer.is_plain:  # the cache is not to blame, so a second trace would fail too
            raise
        raise _UnknownStateError(first_line(error)) from error


def _position_rule(model: PreTrainedModel) -> str | None:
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
    errors = {}
    for rule in POSITION_RULES:
        with contextlib.suppress(IndexError, RuntimeError):  # padding gets position -1 under one rule
            errors[rule] = relative_error(logits(position_ids=_positions(model, rule, ids, mask)), own)
            if not errors[rule]:
                return rule
    # Under RoPE a shifted count differs only by rounding here, but it may matter in a longer text.
    return min((rule for rule, error in errors.items() if error < 1e-6), key=errors.__getitem__, default=None)


def _positions(model: PreTrainedModel, rule: str | None, ids: Tensor, mask: Tensor) -> Tensor:
    return default_positions(rule, ids, mask, getattr(model.config, "pad_token_id", None))


def _find_state(model: PreTrainedModel) -> dict[State, Input]:
    """What one call leaves in its cache. Raises where that is nothing that a graph's steps can pass on."""
    if not transformers_api.takes_dynamic_cache(model) or not (argument := cache_argument(model)):
        raise TypeError("it takes no DynamicCache")
    cache, ids = transformers_cache.plain_cache(model.config), hugging_face.sample_tokens(model, 2, 5)
    call = functools.partial(model, input_ids=ids, use_cache=True, **{argument: cache})
    with recurrences.substituted(model), branches.all_arms(model), tracing.shapes_only(ids.is_meta):
        held = kv_state.states_after(cache, call)
    found = {}
    for state, tensor in held:
        axis, rows = state.axis, state.rows(ids.shape[1])
        dims: list[int | str] = ["batch", *tensor.shape[1:]]
        if len(tensor) != len(ids) or (axis and (tensor.dim() != axis + 2 or dims[axis] != rows)):
            raise TypeError(f"layer {state.layer} keeps a {state.kind} tensor of shape {tuple(tensor.shape)}")
        if axis is not None:
            dims[axis] = state.dimension
        found[state] = Input(state.name, tensor.dtype, tuple(dims))
    if not found:
        raise TypeError("it keeps nothing in its cache")
    return found


def _sizes(batch: int, length: int, cached: int) -> probes.Sizes:
    return decoder_sizes(batch, length, cached, kept=max(length - 1, 1))


class _Decoder:
    def __init__(self, model: PreTrainedModel, position_rule: str | None, past: dict[State, Input]) -> None:
        self.model, self.position_rule = model, position_rule
        self.flat = tracing.FlatModel(model, self._call)
        self.writer = transformers_cache.CacheWriter(tuple(past))
        self.has_short_arm = False
        self.forgotten: set[State] = set()  # the model starts these from zeros in a step of several tokens
        own = DecoderInputs(
            Input("input_ids", torch.int64, ("batch", "length")),
            Input("attention_mask", torch.int64, ("batch", "total" if past else "length")),
            Input("position_ids", torch.int64, ("batch", "length")),
            Input("logits_to_keep", torch.int64, ("kept",)),
        )
        positional = calls.positional_names(model, 0)
        signature = Signature((*own, *past.values()), (), positional, is_causal_lm=True, states=tuple(past))
        sizes = (probes.past_groups(signature, _sizes(*own), n) for n, own in enumerate((_TRACED, _SECOND)))
        self.signature = dataclasses.replace(signature, probes=tuple(sizes))

    def _call(self, _: PreTrainedModel, tensors: Sequence[Tensor]) -> list[Tensor]:
        own, past = self.signature.split_state(tensors)
        step = DecoderInputs(*own)
        if not past:
            return [self._logits(step, None)]
        cache = DynamicCache()
        lengths = (x.shape[s.axis] for s, x in zip(self.signature.states, past, strict=True) if s.axis)
        cached = next(lengths, step.attention_mask.shape[1] - step.input_ids.shape[1])
        if cached == 0:  # the model's own start, to which the graph's zeros must be equal
            self.writer.clear(cache)
        else:
            self.writer.write(cache, past, cached)
        is_traced = torch.compiler.is_exporting()
        with transformers_cache.without_writes(cache) if is_traced else contextlib.nullcontext():
            logits = self._logits(step, cache)
        return [logits, *(tensor for _, tensor in transformers_cache.contents(cache))]

    def _logits(self, step: DecoderInputs[Tensor], cache: DynamicCache | None) -> Tensor:
        options: dict[str, object] = {"use_cache": cache is not None, "return_dict": True}
        if cache is not None:
            options[str(cache_argument(self.model))] = cache
        if self.position_rule:
            options["position_ids"] = step.position_ids
        if hugging_face.accepts(self.model, "logits_to_keep"):
            options["logits_to_keep"] = step.logits_to_keep
        mask = step.attention_mask
        if cache is not None and not any(state.axis for state in self.signature.states):
            mask = mask[:, -step.input_ids.shape[1] :]  # with no attention, a model may take no more
        logits = self.model(input_ids=step.input_ids, attention_mask=mask, **options).logits
        return logits if "logits_to_keep" in options else logits[:, step.logits_to_keep]

    def _inputs(self, sizes: probes.Sizes, *, padded: bool = False) -> list[Tensor]:
        batch, length, cached = sizes["batch"], sizes["length"], sizes["past"] if self.signature.states else 0
        ids = hugging_face.sample_tokens(self.model, batch, length)
        mask = ids.new_ones(batch, cached + length)
        # Never the last token: a model may take it for granted that a step of one token is no padding.
        mask[1:, : min(2, cached + length - 1)] = not padded
        keep = torch.arange(-sizes["kept"], 0, device=ids.device) % length
        generator = torch.Generator().manual_seed(0)
        past = []
        for state, (shape, dtype) in zip(
            self.signature.states, self.signature.state_types(batch, cached), strict=True
        ):
            is_read = cached and (length == 1 or state not in self.forgotten)
            values = torch.randn(shape, generator=generator) if is_read else torch.zeros(shape)
            past.append(values.to(ids.device, dtype))
        return [ids, mask, _positions(self.model, self.position_rule, ids, mask), keep, *past]

    def check_state(self) -> None:
        """Raises unless a step from the state's tensors alone is the step from the cache that held them."""
        if self.writer.is_plain or hugging_face.device_of(self.model).type == "meta":
            return
        batch, _, cached = _TRACED
        prompt, step = (
            DecoderInputs.of(self._inputs(sizes)) for sizes in (_sizes(batch, cached, 0), _sizes(*_TRACED))
        )
        cache = transformers_cache.plain_cache(self.model.config)
        self._logits(prompt, cache)
        logits, *_ = self.flat.run([*step, *(tensor for _, tensor in transformers_cache.contents(cache))])
        if not relative_error([logits], [self._logits(step, cache)]) <= 1e-5:
            raise TypeError("it keeps more between steps than its cache's tensors")

    def _program(self, exported: ExportedProgram, signature: Signature) -> Program:
        program = tracing.to_program(exported, self.model, signature)
        program.metadata.position_rule = self.position_rule
        self.forgotten = recurrences.resume_scans(program)
        return program

    def _outline(self) -> Program | None:
        """A graph for one size only, which is several times quicker to trace. A model with no values needs no more.

        None where the model cuts a weight to the length, as a fixed cut would be folded and shrink the weight.
        """
        sizes = self.signature.probes[1]
        tensors, signature = self._inputs(sizes), dataclasses.replace(self.signature, probes=(sizes, sizes))
        exported = tracing.export(self.flat, tensors, [[] for _ in tensors])
        program = self._program(exported, signature)
        cuts = program.calls(torch.ops.aten.slice.Tensor)
        return None if any(program.constant(cut.args[0]) is not None for cut in cuts) else program

    def capture(self) -> Program:
        if hugging_face.device_of(self.model).type == "meta" and (outline := self._outline()):
            return outline
        try:
            program = self._traced()
        except CaptureError:
            if self.has_short_arm and (longer := self._with_long_arms()):
                return longer
            raise
        longer = self._with_long_arms() if long_arms.limit_length(program.signature.guards) else None
        # An arm that leaves a weight unread builds a table anew, which is slow and fits only the default positions.
        return longer if longer and longer.weights.keys() >= program.weights.keys() else program

    def _with_long_arms(self) -> Program | None:
        """None unless it is the model up to each bound too. Past the last, it is the model's own path."""
        try:
            with long_arms.taken(self.signature.probes[0]["past"]) as bounds:
                program = self._traced()
        except CaptureError:
            return None
        if not bounds or max(bounds) > 2 * _LONGEST_TRIAL or long_arms.limit_length(program.signature.guards):
            return None
        # A test may count the new tokens or not.
        for past in {bound - step for bound in bounds for step in (1, 3)}:
            inputs = self._inputs(_sizes(1, 2, past))
            expected = guarding.try_model(self.flat, inputs)
            if expected is None or not guarding.agrees(program, inputs, expected):
                return None
        return program

    def _traced(self) -> Program:
        traced, signature = self._inputs(self.signature.probes[0]), self.signature
        dynamic = [
            [axis for axis, dim in enumerate(e.dims) if isinstance(dim, str)] for e in signature.inputs
        ]
        exported = tracing.export(self.flat, traced, dynamic)
        program = self._program(exported, signature)
        program.example = self._inputs(_sizes(2, 9, 0))
        if program.device.type != "meta":
            updates.refuse_updates(self.model, functools.partial(self.flat.run, traced))
            self._settle_sizes(program, exported)
            program.metadata.habits = habits.of_decoder(self.model)
            self._settle_windows(program)
        return program

    def _settle_windows(self, program: Program) -> None:
        """The state gets the windows of the model's own cache, where the model's masks apply them too."""
        states, windows = self.signature.states, transformers_cache.windows_of(self.model.config)
        for window in sorted(set(windows.values())):
            own = [state for state in states if state.axis and windows.get(state.layer) == window]
            if own and 1 < window <= _LONGEST_TRIAL and self._ignores(own, window):
                states = tuple(dataclasses.replace(s, window=window) if s in own else s for s in states)
            elif own:
                detail = f"it keeps every token, as none was seen to leave the window of {window}"
                program.events.append(Event("capture", "note", "the cache", detail))
                if window <= _LONGEST_TRIAL and len(own) == len(states):
                    program.metadata.habits = {**(program.metadata.habits or {}), "cache_window": window}
        program.signature = dataclasses.replace(program.signature, states=states)

    def _ignores(self, states: Sequence[State], window: int) -> bool:
        """Whether a token's logits are the same whatever these states hold of the token `window` before it."""
        inputs = self._inputs(_sizes(1, 1, window))
        _, past = self.signature.split_state(inputs)
        try:
            before = self.flat.trial(inputs)[0]
        except Exception:  # its table of positions is no longer
            return False
        for state, tensor in zip(self.signature.states, past, strict=True):
            if state in states:
                tensor[:, :, 0] = 0 if state.kind == "key" else 1000
        return not relative_error([self.flat.trial(inputs)[0]], [before])

    def _settle_sizes(self, program: Program, exported: ExportedProgram) -> None:
        inputs_at = functools.partial(self._inputs, padded=True)
        signature = program.signature
        dims, traced = probes.free_sizes(signature)
        trials = guarding.Trials(program, self.flat, dims, traced, inputs_at)
        needed = trials.needed_guards(exported)
        self.has_short_arm = long_arms.limit_length(needed)
        for batch, length, cached in progress(_CHECKED, "Checking the graph"):
            sizes = _sizes(batch, length, cached)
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
