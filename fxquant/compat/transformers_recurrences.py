"""The functions in which transformers' models loop over tokens, written around a recurrence of ours.

Each model's file has its own copy of such a function, under the same name. The parameters' names are transformers'.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

Recurrence = Callable[..., tuple[Tensor, Tensor]]
Arguments = dict[str, object]

_NO_LIMIT = (0.0, math.inf)
# The trial calls fill more than one of our chunks, and of theirs.
_BATCH, _TOKENS, _THEIR_CHUNK, _HEADS, _GROUPS, _KEYS, _VALUES = 2, 70, 16, 4, 2, 8, 6


def _delta_rule(
    recurrence: Recurrence,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int = 64,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **_: object,
) -> tuple[Tensor, Tensor | None]:
    (batch, _tokens, heads, width), dtype = value.shape, query.dtype

    def for_each_head(x: Tensor) -> Tensor:
        x = x.float()
        if use_qk_l2norm_in_kernel:
            x = x * ((x * x).sum(-1, keepdim=True) + 1e-6).rsqrt()
        return x if x.shape[2] == heads else x.repeat_interleave(heads // x.shape[2], dim=2)

    query, key = for_each_head(query) * key.shape[-1] ** -0.5, for_each_head(key)
    state = key.new_zeros(batch, heads, key.shape[-1], width) if initial_state is None else initial_state
    log_decay = g if g.dim() == 4 else g.unsqueeze(-1)
    output, state = recurrence(
        query, key, value.float(), log_decay.float(), beta.float().unsqueeze(-1), state.float()
    )
    return output.to(dtype), state if output_final_state else None


def _mamba2_scan(
    recurrence: Recurrence,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = _NO_LIMIT,
    return_final_states: bool = False,
    **_: object,
) -> Tensor | tuple[Tensor, Tensor]:
    x = hidden_states.float()
    dt = _time_step(dt, dt_bias, dt_softplus)
    if not dt_softplus or tuple(dt_limit) != _NO_LIMIT:
        limited = dt.clamp(*dt_limit)
        dt = limited if initial_states is None else torch.where(_is_decoding(dt, initial_states), dt, limited)
    dt = dt.float().unsqueeze(-1)
    state = x.new_zeros(x.shape[0], *x.shape[2:], B.shape[-1]) if initial_states is None else initial_states
    output, state = recurrence(C.float(), B.float(), x * dt, A.float().unsqueeze(-1) * dt, state.float())
    if D is not None:
        output = output + D.unsqueeze(-1) * x
    return (output, state) if return_final_states else output


def _is_decoding(dt: Tensor, state: Tensor) -> Tensor:
    """One token after others, for which the models call another function. That one has no limit on the step."""
    return (dt.new_full((), dt.shape[1]) == 1) & (state[:, :, 0].abs().amax() > 0)


def _mamba_scan(
    recurrence: Recurrence,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    **_: object,
) -> Tensor | tuple[Tensor, Tensor]:
    """Its tokens come last, and each channel is a head. It takes no state: see `resume_scans`."""
    x = hidden_states.transpose(1, 2)
    dt = _time_step(dt.transpose(1, 2), delta_bias, delta_softplus).float().unsqueeze(-1)
    query, key = (y.transpose(1, 2).float().unsqueeze(2) for y in (C, B))
    state = dt.new_zeros(x.shape[0], A.shape[0], 1, A.shape[1])
    output, state = recurrence(query, key, x.float().unsqueeze(-1) * dt, A.float() * dt, state)
    output = output.squeeze(-1).to(x.dtype)
    if D is not None:
        output = output + x * D
    if z is not None:
        output = output * functional.silu(z.transpose(1, 2))
    output = output.transpose(1, 2)
    return (output, state.squeeze(2)) if return_last_state else output


def _time_step(dt: Tensor, bias: Tensor | None, takes_softplus: bool) -> Tensor:
    dt = dt if bias is None else dt + bias.to(dt.dtype)
    return functional.softplus(dt) if takes_softplus else dt


def _noise(**shapes: tuple[int, ...]) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(0)
    return {
        name: torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        for name, shape in shapes.items()
    }


def _delta_rule_trial(*decay_width: int) -> Arguments:
    each = (_BATCH, _TOKENS, _HEADS)
    x = _noise(
        query=(*each, _KEYS),
        key=(*each, _KEYS),
        value=(*each, _VALUES),
        g=(*each, *decay_width),
        beta=each,
        initial_state=(_BATCH, _HEADS, _KEYS, _VALUES),
    )
    options = {"chunk_size": _THEIR_CHUNK, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    return {**x, "g": -x["g"].abs() / 8, "beta": x["beta"].sigmoid(), **options}


def _mamba2_trial() -> Arguments:
    x = _noise(
        hidden_states=(_BATCH, _TOKENS, _HEADS, _VALUES),
        dt=(_BATCH, _TOKENS, _HEADS),
        initial_states=(_BATCH, _HEADS, _VALUES, _KEYS),
        **dict.fromkeys(("A", "D", "dt_bias"), (_HEADS,)),
        **dict.fromkeys(("B", "C"), (_BATCH, _TOKENS, _GROUPS, _KEYS)),
    )
    options = {"dt_softplus": True, "dt_limit": (0.2, 2.0), "return_final_states": True}
    return {**x, "A": -x["A"].abs() / 8, "chunk_size": _THEIR_CHUNK, **options}


def _mamba_trial() -> Arguments:
    x = _noise(
        A=(_HEADS, _KEYS),
        **dict.fromkeys(("hidden_states", "dt", "z"), (_BATCH, _HEADS, _TOKENS)),
        **dict.fromkeys(("B", "C"), (_BATCH, _KEYS, _TOKENS)),
        **dict.fromkeys(("D", "delta_bias"), (_HEADS,)),
    )
    return {**x, "A": -x["A"].abs() / 8, "delta_softplus": True, "return_last_state": True}


class Adapter(NamedTuple):
    recurrence: str  # the name of our operator
    function: Callable[..., object]  # it takes that operator, and then the original's arguments
    trial: Callable[[], Arguments]  # a call on which to compare the two


ADAPTERS = {
    "torch_chunk_gated_delta_rule": Adapter("delta_rule", _delta_rule, _delta_rule_trial),
    "chunk_kimi_delta_attention": Adapter(
        "delta_rule", _delta_rule, functools.partial(_delta_rule_trial, _KEYS)
    ),
    "mamba2_chunk_scan": Adapter("selective_scan", _mamba2_scan, _mamba2_trial),
    "mamba_selective_scan": Adapter("selective_scan", _mamba_scan, _mamba_trial),
}
