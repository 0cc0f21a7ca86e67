"""A rough estimate of the time to quantize on this machine's CPU."""

from __future__ import annotations

from collections.abc import Iterable

from fxquant.data.own_text import window_count
from fxquant.inspection.summary import LayerSummary
from fxquant.runs.limits import cpu_count

# One thread's seconds, fitted to the runs of docs/benchmarks.md.
_START = 15.0
_ROUNDING = 6e-8  # for each weight
_FORWARD = 1.1e-10  # for each weight and token
_WRITING = 1.2e-10  # the same, for a model that writes its own text
_SOLVING = 3.3e-10  # for each matrix, times its size to the power of 1.5
_SCALING = 0.7  # n threads are n to this power times as fast as one
_BACKWARD = 1.5e-10  # for each weight and token that has gradients
# Of the forward passes, and of solving.
_SHARES = {"fast": (1 / 6, 0.5), "default": (1.0, 1.0), "max": (1.0, 2.0)}
_WINDOW = 512
TOKENS = 32 * _WINDOW


def seconds_to_quantize(
    layers: Iterable[LayerSummary],
    tokens: int = TOKENS,
    *,
    writes_text: bool = False,
    effort: str = "default",
) -> float:
    """`tokens` is 0 for plain rounding. A stack of experts counts as one large matrix, so its time is too high."""
    sizes = [layer.parameters for layer in layers if layer.weight != "float"]
    solved = [layer.parameters for layer in layers if layer.weight != "float" and layer.kind != "embedding"]
    work, (data_share, solving_share) = _ROUNDING * sum(sizes), _SHARES[effort]
    if tokens and writes_text:
        written = window_count(effort, _WINDOW) * _WINDOW
        work, tokens = work + _WRITING * written * sum(solved), max(tokens, written)
    if tokens:
        work += data_share * _FORWARD * tokens * sum(solved)
        work += solving_share * _SOLVING * sum(min(size, 1 << 28) ** 0.5 * size for size in solved)
    if effort == "max":  # the Fisher matrices, moving the codes, and distillation
        passes = min(tokens, 40 * _WINDOW) + min(100 * _WINDOW, 3 * tokens)
        passes += min(max(tokens, 128 * _WINDOW), 4 * tokens)
        work += _BACKWARD * passes * sum(solved)
    return _START + work / cpu_count() ** _SCALING


def in_words(seconds: float) -> str:
    if seconds < 5400:
        return f"{max(round(seconds / 60), 1)} min"
    return f"{seconds / 3600:.0f} h"
