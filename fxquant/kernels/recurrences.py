"""Operators with a state of fixed size. Each gives a result, and then the next state."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from fxquant.errors import InputError
from fxquant.kernels.elementwise import Map, copy, dense_floats, operand
from fxquant.kernels.plan import PlanBuilder, View


@dataclass(frozen=True)
class Recurrence:
    """`numerics.recurrences.delta_rule` where there is a `beta`, and `selective_scan` where it is None."""

    def plan(
        self,
        builder: PlanBuilder,
        query: View,
        key: View,
        value: View,
        log_decay: View,
        beta: View | None,
        state: View,
    ) -> list[View]:
        if {len(key.shape), len(value.shape)} != {4} or 0 in (*key.shape[1:], *value.shape[1:]):
            raise InputError(
                f"A recurrence cannot take keys of shape {key.shape} and values of {value.shape}."
            )
        (batch, tokens, heads, width), (groups, key_width) = value.shape, key.shape[2:]
        shape = (batch, heads, *((width, key_width) if beta is None else (key_width, width)))
        if heads % groups or state.shape != shape or not state.dtype.is_floating_point:
            raise InputError(f"A recurrence needs a state of floats of shape {shape}, but got {state.shape}.")
        decay_width = 1 if log_decay.shape[-1] == 1 else key_width
        rows = {
            "query": (query, groups, key_width),
            "key": (key, groups, key_width),
            "value": (value, heads, width),
            "log_decay": (log_decay, heads, decay_width),
            "beta": (beta, heads, 1),
        }
        sources = {
            name: x and operand(dense_floats(builder, x, (batch, tokens, *sizes)))
            for name, (x, *sizes) in rows.items()
        }
        if state.dtype is not torch.float32 or not state.is_dense() or state.offset:
            state = copy(builder, state, torch.float32)
        output, present = builder.empty(value.shape), builder.empty(shape)
        present.buffer.updates = state.buffer
        counts = {"batch": batch, "tokens": tokens, "heads": heads, "group": heads // groups}
        widths = {"key_width": key_width, "value_width": width, "decay_width": decay_width}
        results = {"past": state, "present": present, "output": operand(output)}
        builder.emit("recur", counts | widths | sources | results)
        return [output, present]


@dataclass(frozen=True)
class Slide:
    """A causal convolution's input: the last `reach` tokens of `past`, then `x`. All are [batch, channels, tokens],
    and the results are channels-last in memory."""

    reach: int

    def plan(self, builder: PlanBuilder, past: View, x: View) -> list[View]:
        if len(x.shape) != 3 or past.shape[:-1] != x.shape[:2] or past.shape[2] < self.reach:
            raise InputError(
                f"A convolution's state of shape {past.shape} does not fit an input of {x.shape}."
            )
        (batch, channels, fresh), kept = x.shape, past.shape[2]
        whole, present = (builder.empty((batch, n, channels)).permute(0, 2, 1) for n in (kept + fresh, kept))
        for place, part in zip(whole.through(lambda y: y.split([kept, fresh], 2)), (past, x), strict=True):
            Map().write(builder, place, part)
        Map().write(builder, present, whole.through(lambda y: y[..., fresh:]))
        return [whole.through(lambda y: y[..., kept - self.reach :]), present]
