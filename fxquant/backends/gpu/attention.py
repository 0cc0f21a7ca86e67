"""Gives a decoding step's attention, with its RoPE and its append to the cache, to one kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, fx, nn

from fxquant import triton_kernels
from fxquant.analysis.attention_patterns import CacheAppend, CachedAttention, find_attention, with_own_cache
from fxquant.analysis.rope import shared_rope
from fxquant.backends.gpu import fusion, trials
from fxquant.config.dtypes import Dtype
from fxquant.ir import ops
from fxquant.ir.layers import grid_of, params_of
from fxquant.ir.program import Program
from fxquant.ir.signature import KV_AXIS, DecoderInputs, State, decoder_sizes
from fxquant.ir.types import axis_sizes, dtype_of, shape_of
from fxquant.numerics.grid import Grid

_CODES = {Dtype.int8: torch.int8, Dtype.fp8_e4m3: torch.uint8}
_WIDEST = 256  # of a head
_TRIED_TOKENS = 150  # several splits, the last of them short


class _Coding(NamedTuple):
    """How the cache holds keys or values. Codes without a `scale` have their own behind each row."""

    codes: torch.dtype | None = None
    scale: Tensor | None = None


class StepAttention(nn.Module):
    def __init__(self, codings: Sequence[_Coding], scale: float, softcap: float, window: int | None) -> None:
        super().__init__()
        self.codings, self.scale, self.softcap, self.window = codings, scale, softcap, window

    def forward(
        self,
        length: Tensor,
        buffers: Sequence[Tensor],
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor,
        *angles: Tensor,
    ) -> list[Tensor]:
        from fxquant.triton_kernels.attention import Ring, attend

        rings = []
        for rows, (codes, scale) in zip(buffers, self.codings, strict=True):
            if codes is None:
                rings.append(Ring(rows))
            else:
                scales = rows[..., key.shape[-1] :].view(torch.float32) if scale is None else scale
                rings.append(Ring(rows.view(codes), scales.expand(*rows.shape[:3], 1)[..., 0], scale is None))
        keys, values = rings
        options = self.scale, self.softcap, self.window
        return [attend(query, key, value, angles, mask, keys, values, length, *options)]


def select(program: Program, length: fx.Node) -> list[State]:
    """Returns the states that the kernel appends to. `length` is how many tokens they hold."""
    found = with_own_cache(program, find_attention(program))
    return [append.nodes.state for cached in found if _fuse(program, cached, length) for append in cached[1:]]


def _fuse(program: Program, cached: CachedAttention, length: fx.Node) -> bool:
    call, *appends = cached
    codings = [coding for append in appends if (coding := _coding(program, append))]
    _, heads, _, width = shape_of(call.query)
    if len(codings) < 2 or not (heads and width) or width > _WIDEST or call.mask is None or call.causal:
        return False
    query, (key, value) = call.query, (append.floats for append in appends)
    marks_each_token = axis_sizes(call.mask, 3) == axis_sizes(call.key, KV_AXIS)
    if dtype_of(value) is not dtype_of(call.node) or not marks_each_token:
        return False
    angles: list[fx.Node] = []
    if ropes := shared_rope(query, key):
        (query, *angles), (key, _, _) = ropes
    inputs = [query, key, value, call.mask, *angles]
    scale = width**-0.5 if call.scale is None else call.scale
    module = StepAttention(codings, scale, call.softcap, cached.keys.nodes.state.window)
    types = tuple((shape_of(x), dtype_of(x)) for x in inputs)
    variant = (types, call.softcap, module.window, tuple((codes, scale is None) for codes, scale in codings))
    if not triton_kernels.works(
        "for attention", program.device, variant, lambda: _agrees(program, cached, module, inputs)
    ):
        return False
    pasts = [append.nodes.past for append in appends]
    fusion.install(program, module, (length, pasts, *inputs), [call.node])
    for append in appends:
        program.output_node.replace_input_with(append.nodes.present, append.nodes.past)
    return True


def _coding(program: Program, append: CacheAppend) -> _Coding | None:
    """None for one that the kernel does not know."""
    (_, _, present), stored, read = append
    if read is present:
        return _Coding() if dtype_of(stored) is dtype_of(present) else None
    grid = grid_of(read)
    if grid.element not in _CODES or grid != Grid(grid.element, grid.scope, grid.axes):
        return None
    if (stored.target, read.target) == (ops.cache_encode, ops.cache_decode):
        is_known = grid.scope == "token" and not (shape_of(read)[3] or 1) % 4
        return _Coding(_CODES[grid.element]) if is_known else None
    if stored.target is not ops.quantize or stored.args[1:] != (read.args[1], *read.args[3:]):
        return None
    scale = params_of(program, read).affine(grid).scale
    return _Coding(_CODES[grid.element], scale) if scale.shape[-1:] in ((), (1,)) else None


def _agrees(program: Program, cached: CachedAttention, module: StepAttention, inputs: list[fx.Node]) -> bool:
    """The graph's own nodes fill a cache, and then both take a step."""
    signature, device = program.signature, program.device
    states = [append.nodes for append in cached[1:]]
    sources = [*DecoderInputs.of(program.placeholders), *inputs]
    outputs = [cached.call.node, *(nodes.present for nodes in states)]
    # The ids and the mask give the graph its sizes.
    original = fusion.original(program, [*(nodes.past for nodes in states), *sources], outputs)

    def sample(fresh: int, past: int, nodes: Sequence[fx.Node]) -> list[Tensor]:
        sizes = {signature.probed(name): size for name, size in decoder_sizes(2, fresh, past, 1).items()}
        return fusion.values_for(nodes, device, sizes)

    empty = sample(_TRIED_TOKENS, 0, [*(nodes.past for nodes in states), *sources])
    _, *pasts = original(*empty)
    step = sample(1, _TRIED_TOKENS, sources)
    own = step[-len(inputs) :]
    query, _, _, mask, *_ = own
    query /= module.scale * query.shape[-1] ** 0.5  # large scores would magnify their roundings
    ages = torch.arange(_TRIED_TOKENS, -1, -1, device=device)
    hidden = (ages % 30 > 1) | (ages >= (module.window or len(ages)))  # among few, the new token counts
    mask.masked_fill_(hidden, torch.finfo(mask.dtype).min if mask.is_floating_point() else False)
    expected, *_ = original(*pasts, *step)
    buffers = [torch.cat([past, torch.zeros_like(past)], KV_AXIS) for past in pasts]
    (actual,) = module(torch.full((1,), _TRIED_TOKENS, device=device), buffers, *own)
    return trials.is_close(actual, expected)
