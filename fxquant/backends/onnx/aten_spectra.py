"""Fourier transforms of real signals. ONNX has no complex numbers, so such a value is its two parts here."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from torch import fx

from fxquant.backends.onnx.builder import FLOAT, INT64, Size, Value
from fxquant.backends.onnx.translation import RULES, NodeTranslation, Result, rule
from fxquant.ir.dataflow import LAYOUT_OPS
from fxquant.ir.ops import aten
from fxquant.ir.types import dtype_of, is_tensor, shape_of

_RULES: dict[fx.node.Target, Callable[..., Result]] = {
    aten.real.default: lambda call, z: z[0],
    aten.imag.default: lambda call, z: z[1],
    aten.abs.default: lambda call, z: (z[0] * z[0] + z[1] * z[1]).then("Sqrt"),
    aten.view_as_real.default: lambda call, z: _paired(z),
}


def is_complex(node: object) -> bool:
    return isinstance(node, fx.Node) and is_tensor(node) and dtype_of(node).is_complex


def translate(call: NodeTranslation) -> Result:
    """None for a call that has nothing to do with spectra, or that has no form here."""
    target, source = call.node.target, next(iter(call.node.args), None)
    if target in (aten.fft_rfft.default, aten.stft.default, aten.stft.center):
        return None if is_complex(source) else _RULES[target](call, *call.arguments())
    if not is_complex(source) or not (target in _RULES or target in LAYOUT_OPS & RULES.keys()):
        return None
    parts, *others = call.arguments()
    if target in _RULES:
        return _RULES[target](call, parts)
    return [RULES[target](call, dataclasses.replace(x, shape=shape_of(source)), *others) for x in parts]  # type: ignore[misc]


def _paired(parts: list[Value]) -> Value:
    return parts[0].graph.op("Concat", *(part.then("Unsqueeze", [-1]) for part in parts), axis=-1)


def _transform(x: Value, length: Size, factor: Value | None, *, is_onesided: bool) -> list[Value]:
    """Along the last axis, which is first cut or padded to `length`."""
    graph = x.graph
    rows = x.reshape(-1, x.size(-1), 1)
    pairs = rows.then("DFT", graph.value(length, INT64), graph.constant(1, INT64), onesided=int(is_onesided))
    pairs = pairs if factor is None else pairs * factor
    parts = (pairs.then("Gather", graph.constant(part, INT64), axis=2) for part in (0, 1))
    return [part.reshape(x.sizes(0, -1), -1) for part in parts]


@rule(aten.fft_rfft.default, table=_RULES)
def _rfft(call: NodeTranslation, x: Value, length: Size | None, axis: int, norm: str | None) -> list[Value]:
    length = x.size(axis) if length is None else length
    share = 1 / call.graph.value(length, INT64).to(FLOAT)
    factor = {"forward": share, "ortho": share.then("Sqrt")}.get(norm or "")
    parts = _transform(x.to(FLOAT).swap(axis, -1, x.rank), length, factor, is_onesided=True)
    return [part.swap(axis, -1, x.rank) for part in parts]


@rule(aten.stft.default, aten.stft.center, table=_RULES)
def _stft(call: NodeTranslation, x: Value, size: Size, *_: object) -> Result:
    if not isinstance(size, int) or call["align_to_window"]:
        return None
    if call.node.target is aten.stft.center and call["center"]:
        if call["pad_mode"] not in ("constant", "reflect"):
            return None
        x = x.pad([size // 2], [size // 2], mode=call["pad_mode"]).with_rank(x.rank)
    graph, hop, width = call.graph, call["hop_length"] or size // 4, call["win_length"] or size
    starts = graph.range((x.size(-1) - size) / hop + 1) * hop
    frames = x.then("Gather", starts.reshape(-1, 1) + graph.range(size), axis=-1)
    window = call["window"] or graph.constant([1] * width, FLOAT)
    frames = frames * window.with_rank(1).pad([(size - width) // 2], [(size - width + 1) // 2])
    factor = graph.constant(size**-0.5, FLOAT) if call["normalized"] else None
    parts = _transform(frames, size, factor, is_onesided=call["onesided"] is not False)
    parts = [part.swap(-2, -1, x.rank + 1) for part in parts]
    return parts if is_complex(call.node) else _paired(parts)
