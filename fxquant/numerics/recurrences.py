"""Recurrences over tokens. Each takes a state, and returns its outputs and the next state.

Within a chunk of tokens a linear recurrence is a few matrix products, so only the chunks run one after another.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

Step = Callable[..., tuple[Tensor, Tensor]]

_CHUNK = 64
_WIDE_CHUNK = 16  # where each channel has its own decay, and a chunk's tensors another axis
# A smaller decay leaves nothing that float32 could hold beside a new value, and soon makes slow subnormal numbers.
_LEAST_LOG_DECAY = -30.0


def delta_rule(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """The gated delta rule (Yang et al., 2024). For each token and head:

        S = exp(log_decay) * S;  S += key^T beta (value - key S);  output = query S

    `query` and `key` are [batch, tokens, heads, K], `value` [..., V] and `beta` [..., 1]. `log_decay` is [..., 1], or
    [..., K] for a decay of each row of S. `state` is [batch, heads, K, V].
    """
    step = _delta_token if key.shape[1] == 1 else _delta_chunk
    size = _CHUNK if log_decay.shape[-1] == 1 else _WIDE_CHUNK
    return _in_chunks(step, size, (query, key, value, log_decay, beta), state)


def selective_scan(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Mamba's scan (Gu and Dao, 2023), whose C, B, x dt and A dt these are. For each token and head:

        S = exp(log_decay) * S + value^T key;  output = query S^T

    `query` and `key` are [batch, tokens, groups, K], and the heads of a group share them. `value` is
    [batch, tokens, heads, V]. `log_decay` is [..., 1], or [..., K] for a decay of each column of S. `state` is
    [batch, heads, V, K].
    """
    has_products = log_decay.shape[-1] == 1 and key.shape[1] > 1
    step, size = (_scan_chunk, _CHUNK) if has_products else (_scan_tokens, _WIDE_CHUNK)
    return _in_chunks(step, size, (query, key, value, log_decay), state)


def lstm(
    gates: Tensor, weight: Tensor, hidden: Tensor, cell: Tensor, projection: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """One direction of a layer of `nn.LSTM`: its hidden state after each token, and its last cell.

    `gates` are [tokens, batch, 4 * width]: the input's share of them, with both biases.
    """
    outputs, width = [], cell.shape[-1]
    for share in gates:
        sums = torch.addmm(share, hidden, weight.T)
        admit, keep, _, emit = sums.sigmoid().chunk(4, dim=1)
        cell = torch.addcmul(keep * cell, admit, sums[:, 2 * width : 3 * width].tanh())
        hidden = emit * cell.tanh()
        hidden = hidden if projection is None else functional.linear(hidden, projection)
        outputs.append(hidden)
    return torch.stack(outputs), cell


def gru(
    gates: Tensor, weight: Tensor, hidden: Tensor, bias: Tensor | None = None, resets_first: bool = False
) -> Tensor:
    """One direction of a layer of `nn.GRU`: its hidden state after each token.

    `gates` are [tokens, batch, 3 * width]: the input's share of them, with its bias. With `resets_first`, as is
    ONNX's default, the reset gate acts on the state before its product.
    """
    outputs, parts = [], [2 * hidden.shape[-1], hidden.shape[-1]]
    for share, new_share in zip(*gates.split(parts, dim=2), strict=True):
        own, new_own = functional.linear(hidden, weight, bias).split(parts, dim=1)
        reset, keep = (share + own).sigmoid().chunk(2, dim=1)
        if resets_first:
            new = (new_share + functional.linear(reset * hidden, weight, bias)[:, parts[0] :]).tanh()
        else:
            new = torch.addcmul(new_share, reset, new_own).tanh()
        hidden = torch.addcmul(new, keep, hidden - new)
        outputs.append(hidden)
    return torch.stack(outputs)


def _in_chunks(step: Step, size: int, inputs: Sequence[Tensor], state: Tensor) -> tuple[Tensor, Tensor]:
    """`step` takes and gives [batch, heads, tokens, width]."""
    outputs = []
    # Errors add up in a state, so it keeps its precision whatever the caller's context.
    with torch.autocast("cpu" if state.is_meta else state.device.type, enabled=False):
        for chunk in zip(*(x.transpose(1, 2).split(size, dim=2) for x in inputs), strict=True):
            output, state = step(*chunk, state)
            outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, dim=1), state


def _decay(log_decay: Tensor) -> Tensor:
    return log_decay.clamp(_LEAST_LOG_DECAY, -_LEAST_LOG_DECAY).exp() * (log_decay > _LEAST_LOG_DECAY)


def _decays(log_decay: Tensor) -> tuple[Tensor, Tensor]:
    """From the chunk's start to each token i, and from each token j to each i: [..., i, width], [..., i, j, width]."""
    total = log_decay.clamp(min=_LEAST_LOG_DECAY).cumsum(-2)
    is_causal = total.new_ones(total.shape[-2], total.shape[-2]).tril()
    return _decay(total), _decay(total.unsqueeze(-2) - total.unsqueeze(-3)) * is_causal.unsqueeze(-1)


def _delta_token(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    state = state * log_decay.exp().mT
    state = torch.addcmul(state, key.mT, beta * (value - key @ state))
    return query @ state, state


def _delta_chunk(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    since_start, between = _decays(log_decay)

    def scores(rows: Tensor) -> Tensor:
        if between.shape[-1] == 1:
            return rows @ key.mT * between[..., 0]
        return (between * key.unsqueeze(-3) @ rows.unsqueeze(-1))[..., 0]

    # What a token writes depends on what the earlier ones wrote, which makes a triangular system.
    errors = beta * (value - key * since_start @ state)
    written = torch.linalg.solve_triangular(beta * scores(key), errors, upper=False, unitriangular=True)
    output = query * since_start @ state + scores(query) @ written
    return output, state * since_start[..., -1:, :].mT + (key * between[..., -1, :, :]).mT @ written


def _by_group(groups: int, *tensors: Tensor) -> list[Tensor]:
    return [x.unflatten(1, (groups, -1)) for x in tensors]


def _scan_chunk(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    query, key, value, log_decay, state = _by_group(key.shape[1], query, key, value, log_decay, state)
    since_start, between = _decays(log_decay)
    output = (query @ key.mT * between[..., 0]) @ value + since_start * (query @ state.mT)
    state = state * since_start[..., -1:, :] + (value * between[..., -1, :, :]).mT @ key
    return output.flatten(1, 2), state.flatten(1, 2)


def _scan_tokens(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    query, key, value, decay, state = _by_group(key.shape[1], query, key, value, log_decay.exp(), state)
    outputs = []
    for q, k, v, kept in zip(*(x.split(1, dim=-2) for x in (query, key, value, decay)), strict=True):
        state = torch.addcmul(state * kept, v.mT, k)
        outputs.append((state.flatten(2, 3) @ q.squeeze(2).mT).view(v.shape))
    return torch.cat(outputs, dim=-2).flatten(1, 2), state.flatten(1, 2)
