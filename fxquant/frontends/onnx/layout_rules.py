"""Operators that make, move or pick values."""

from __future__ import annotations

import json
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from onnx import TensorProto

from fxquant.frontends.onnx.builder import (
    CPU,
    RULES,
    Dims,
    Function,
    Number,
    Operand,
    ProgramBuilder,
    Size,
    is_natural,
    require,
    rule,
)
from fxquant.frontends.onnx.loading import DTYPES, LAST_INDEX, to_tensor
from fxquant.ir import onnx_ops
from fxquant.ir.ops import aten

_PAD_MODES = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}

RULES["Identity"] = lambda b, x: x


def _with(dims: list[Size], axis: int, size: Size | None = None) -> Dims:
    return [size if index == axis % len(dims) else old for index, old in enumerate(dims)]


@rule("Constant")
def _constant(b: ProgramBuilder, **attributes: Any) -> Operand:
    ((kind, content),) = attributes.items()
    if kind == "value":
        require(content.data_type in DTYPES, "a type that PyTorch lacks")
        return b.constant(to_tensor(content))
    require(kind.startswith(("value_int", "value_float")), f"a {kind}")
    return b.constant(content, torch.int64 if "int" in kind else torch.float32)


@rule("ConstantOfShape")
def _filled(b: ProgramBuilder, shape: Operand, *, value: TensorProto | None = None) -> Operand:
    fill, sizes = torch.zeros(1) if value is None else to_tensor(value), b.numbers(shape)
    return b.call(aten.full.default, sizes, fill.item(), dtype=fill.dtype, device=CPU, dims=sizes)


@rule("Range")
def _range(
    b: ProgramBuilder, start: Operand, limit: Operand, delta: Operand, *, stash_type: int = 1
) -> Operand:
    first, end, step = (b.numbers(x)[0] for x in (start, limit, delta))
    counts = first == 0 and step == 1 and is_natural(end) and not start.dtype.is_floating_point
    # PyTorch refuses an empty range whose end lies before its start.
    if not counts and not isinstance(step, Number):
        end = b.compute(torch.sym_max if step > 0 else torch.sym_min, end, first)
    dims = [end] if counts else None
    return b.call(aten.arange.start_step, first, end, step, dtype=start.dtype, device=CPU, dims=dims)


@rule("Cast")
def _cast(b: ProgramBuilder, x: Operand, *, to: int, saturate: int = 1, round_mode: str = "up") -> Operand:
    require(to in DTYPES, "a type that PyTorch lacks")
    return b.to(x, DTYPES[to])


RULES["CastLike"] = lambda b, x, other, saturate=1, round_mode="up": b.to(x, other.dtype)


def reshape(b: ProgramBuilder, x: Operand, sizes: Sequence[Size]) -> Operand:
    dims = [size if is_natural(size) else None for size in sizes]
    if dims.count(None) == 1 and -1 in sizes:  # what is left is fixed where the varying sizes cancel
        left, right = list(x.dims), [size for size in dims if size is not None]
        for size in [size for size in right if isinstance(size, Number) and size in left]:
            if size in left:
                left.remove(size)
                right.remove(size)
        total, known = b.product(left), b.product(right)
        if isinstance(total, int) and isinstance(known, int) and known:
            dims[dims.index(None)] = total // known
    return b.unless_idle(aten.reshape.default, aten.view_copy.default, x, sizes, dims)


@rule("Reshape")
def _reshape(b: ProgramBuilder, x: Operand, shape: Operand, *, allowzero: int = 0) -> Operand:
    sizes = b.numbers(shape)
    is_plain = allowzero or not any(
        isinstance(n, Number) and not n.is_natural and 0 in n.samples for n in sizes
    )
    require(is_plain, "zeros in a shape that is computed at run time")
    return reshape(b, x, [x.dims[i] if size == 0 and not allowzero else size for i, size in enumerate(sizes)])


@rule("Flatten")
def flatten(b: ProgramBuilder, x: Operand, *, axis: int = 1) -> Operand:
    return reshape(b, x, [b.product(x.dims[:axis]), b.product(x.dims[axis:])])


@rule("Transpose")
def permute(b: ProgramBuilder, x: Operand, perm: list[int] | None = None) -> Operand:
    order = list(range(x.rank))[::-1] if perm is None else perm
    return b.call(aten.permute.default, x, order, dims=[x.dims[axis] for axis in order])


@rule("Unsqueeze")
def unsqueeze(b: ProgramBuilder, x: Operand, axes: Operand | list[int]) -> Operand:
    axes = b.fixed(axes, "axes")
    for axis in sorted(axis % (x.rank + len(axes)) for axis in axes):
        x = b.call(aten.unsqueeze.default, x, axis, dims=[*x.dims[:axis], 1, *x.dims[axis:]])
    return x


@rule("Squeeze")
def _squeeze(b: ProgramBuilder, x: Operand, axes: Operand | list[int] | None = None) -> Operand:
    if axes is None or not (axes := b.fixed(axes, "axes")):
        axes = [axis for axis in range(x.rank) if any(sample.shape[axis] == 1 for sample in x.samples)]
        if not x.is_static or x.rank_varies:  # a size that varies goes too, whenever it is 1
            y = b.call(
                aten.squeeze.default, x, dims=[size for axis, size in enumerate(x.dims) if axis not in axes]
            )
            y.rank_varies = True
            return y
    axes = [axis % x.rank for axis in axes]
    dims = [size for axis, size in enumerate(x.dims) if axis not in axes]
    return b.call(aten.squeeze.dims, x, axes, dims=dims) if axes else x


@rule("Expand")
def _expand(b: ProgramBuilder, x: Operand, shape: Operand) -> Operand:
    wanted = b.numbers(shape)
    rank, sizes = max(len(wanted), x.rank), []
    for own, size in zip([1] * (rank - x.rank) + x.dims, [1] * (rank - len(wanted)) + wanted, strict=True):
        if size == 1 or size is own or (isinstance(own, int) and own != 1):
            sizes.append(own)
        else:  # either side may turn out to be the 1
            sizes.append(size if own == 1 or isinstance(size, int) else _broadcast_size(b, own, size))
    return b.unless_idle(aten.expand.default, aten.broadcast_to.default, x, sizes, sizes)


def _broadcast_size(b: ProgramBuilder, first: Size, second: Size) -> Size:
    """The greater of the two, unless one is 0."""
    greater = b.compute(torch.sym_max, first, second)
    return b.compute(torch.sym_min, greater, b.compute(operator.mul, first, second))


RULES["Tile"] = lambda b, x, repeats: b.call(aten.repeat.default, x, b.numbers(repeats))


@rule("Concat")
def concatenate(b: ProgramBuilder, *parts: Operand, axis: int) -> Operand:
    sizes = [part.dims[axis] for part in parts]
    total = (
        sum(size for size in sizes if isinstance(size, int)) if all(type(s) is int for s in sizes) else None
    )
    # `canonicalize` drops a vector that is empty at both probes from a cat.
    may_fill = any(p.rank == 1 and not p.is_static and not p.samples[0].numel() for p in parts)
    target = aten.concat.default if may_fill else aten.cat.default
    return b.call(target, list(parts), axis, dims=_with(parts[0].dims, axis, total))


@rule("Split")
def _split(
    b: ProgramBuilder,
    x: Operand,
    split: Operand | list[int] | None = None,
    *,
    axis: int = 0,
    num_outputs: int = 0,
) -> list[Operand]:
    count, length = num_outputs or b.output_count, x.dims[axis]
    if split is None or not (sizes := b.numbers(split)):
        size = b.compute(operator.floordiv, b.compute(operator.add, length, count - 1), count)
        sizes = [*[size] * (count - 1), b.compute(operator.sub, length, b.product([size, count - 1]))]
    parts = b.results(aten.split_with_sizes.default, x, sizes, axis, dims=_with(x.dims, axis))
    for part, size in zip(parts, sizes, strict=True):
        part.dims[axis] = size if isinstance(size, int) else part.dims[axis]
    return parts


def sliced(b: ProgramBuilder, x: Operand, axis: int, start: Size, end: Size, step: int = 1) -> Operand:
    length, size = x.dims[axis], None
    if isinstance(length, int) and isinstance(start, int) and isinstance(end, int):
        size = len(range(length)[start:end:step])
    return b.call(aten.slice.Tensor, x, axis, start, end, step, dims=_with(x.dims, axis, size))


@rule("Slice")
def _slice(
    b: ProgramBuilder,
    x: Operand,
    starts: Operand,
    ends: Operand,
    axes: Operand | None = None,
    steps: Operand | None = None,
) -> Operand:
    firsts, lasts = b.numbers(starts), b.numbers(ends)
    named = range(len(firsts)) if axes is None else b.fixed(axes, "axes")
    strides = [1] * len(firsts) if steps is None else b.fixed(steps, "steps")
    for axis, start, end, step in zip(named, firsts, lasts, strides, strict=True):
        if step < 0:
            end = -LAST_INDEX if end == LAST_INDEX else end  # as runtimes read it
            x, step = b.like(aten.flip.default, x, [axis]), -step
            start, end = (b.compute(operator.sub, -1, index) for index in (start, end))
            if start != 0:  # a start before the first entry means that entry
                start = b.compute(torch.sym_min, start, b.compute(operator.sub, x.dims[axis], 1))
        x = sliced(b, x, axis % x.rank, start, end, step)
    return x


@rule("Gather")
def _gather(b: ProgramBuilder, x: Operand, indices: Operand, *, axis: int = 0) -> Operand:
    axis %= x.rank
    dims = [*x.dims[:axis], *indices.dims, *x.dims[axis + 1 :]]
    if not indices.rank and (indices.constant is not None or indices.items):
        return b.call(aten.select.int, x, axis, b.numbers(indices)[0], dims=dims)
    is_table = x.constant is not None and x.rank == 2 and axis == 0 and x.dtype.is_floating_point
    if is_table and indices.constant is None:
        return b.call(aten.embedding.default, x, _from_start(b, indices, x.dims[0]), dims=dims)
    return b.call(aten.index.Tensor, x, [*[None] * axis, b.to(indices, torch.int64)], dims=dims)


def _from_start(b: ProgramBuilder, indices: Operand, length: Size) -> Operand:
    """ONNX counts negative indices from the end."""
    indices = b.to(indices, torch.int64)
    wrapped = b.like(aten.add.Tensor, indices, length)
    return b.like(aten.where.self, b.like(aten.lt.Scalar, indices, 0), wrapped, indices)


@rule("GatherElements")
def _gather_elements(b: ProgramBuilder, x: Operand, indices: Operand, *, axis: int = 0) -> Operand:
    return b.call(aten.gather.default, x, axis, _from_start(b, indices, x.dims[axis]), dims=indices.dims)


@rule("ScatterElements")
def _scatter_elements(
    b: ProgramBuilder,
    x: Operand,
    indices: Operand,
    updates: Operand,
    *,
    axis: int = 0,
    reduction: str = "none",
) -> Operand:
    indices = _from_start(b, indices, x.dims[axis])
    if reduction == "none":
        return b.like(aten.scatter.src, x, axis, indices, updates)
    return _reduced(
        b,
        lambda into, values: b.like(aten.scatter_add.default, into, axis, indices, values),
        x,
        updates,
        reduction,
    )


def _reduced(
    b: ProgramBuilder,
    scatter_add: Callable[[Operand, Operand], Operand],
    x: Operand,
    updates: Operand,
    reduction: str,
) -> Operand:
    require(reduction in ("add", "mean"), f"the reduction {reduction}")
    total = scatter_add(x, updates)
    if reduction == "add":
        return total
    counts = scatter_add(*(b.like(aten.ones_like.default, v) for v in (x, updates)))
    return b.like(aten.div.Tensor if x.dtype.is_floating_point else aten.floor_divide.default, total, counts)


@rule("GatherND")
def _gather_nd(b: ProgramBuilder, x: Operand, indices: Operand, *, batch_dims: int = 0) -> Operand:
    indices = b.to(indices, torch.int64)
    for axis in reversed(range(batch_dims)):  # each row's own place goes in front of its indices
        places = b.call(aten.arange.default, x.dims[axis], device=CPU, dims=[x.dims[axis]])
        places = unsqueeze(b, places, list(range(1, indices.rank - axis)))
        sizes = [*indices.dims[:-1], 1]
        indices = concatenate(
            b, b.call(aten.broadcast_to.default, places, sizes, dims=sizes), indices, axis=-1
        )
    dims = [*indices.dims[:-1], *x.dims[indices.samples[0].shape[-1] :]]
    return b.call(onnx_ops.gather_nd, x, indices, dims=dims)


@rule("ScatterND")
def _scatter_nd(
    b: ProgramBuilder, x: Operand, indices: Operand, updates: Operand, *, reduction: str = "none"
) -> Operand:
    if reduction == "none":
        return b.like(onnx_ops.scatter_nd, x, indices, updates, False)
    return _reduced(
        b,
        lambda into, values: b.like(onnx_ops.scatter_nd, into, indices, values, True),
        x,
        updates,
        reduction,
    )


@rule("NonZero")
def _nonzero(b: ProgramBuilder, x: Operand) -> Operand:
    require(x.rank, "a scalar input")
    found = b.call(onnx_ops.nonzero, x, json.dumps([int(sample.count_nonzero()) for sample in x.samples]))
    if found.constant is None:
        found = b.loosened(found)
        found.dims[0] = x.rank
    return found


@rule("Trilu")
def _triangle(b: ProgramBuilder, x: Operand, k: Operand | None = None, *, upper: int = 1) -> Operand:
    return b.like(aten.triu.default if upper else aten.tril.default, x, 0 if k is None else b.numbers(k)[0])


def pad(
    b: ProgramBuilder, x: Operand, sides: dict[int, tuple[Size, Size]], target: Function, *options: object
) -> Operand:
    """`sides` has the widths before and after, by axis."""
    padded = [axis % x.rank for axis, pair in sides.items() if pair != (0, 0)]
    if not padded:
        return x
    sides = {axis % x.rank: pair for axis, pair in sides.items()}
    widths = [width for axis in reversed(range(min(padded), x.rank)) for width in sides.get(axis, (0, 0))]
    dims = [None if axis in padded else size for axis, size in enumerate(x.dims)]
    return b.call(target, x, widths, *options, dims=dims)


@rule("Pad")
def _pad(
    b: ProgramBuilder,
    x: Operand,
    pads: Operand,
    fill: Operand | None = None,
    axes: Operand | None = None,
    *,
    mode: str = "constant",
) -> Operand:
    widths, named = b.numbers(pads), range(x.rank) if axes is None else b.fixed(axes, "axes")
    sides = {axis: (widths[index], widths[index + len(named)]) for index, axis in enumerate(named)}
    if mode == "constant":
        fills = [] if fill is None else b.fixed(fill, "a value")
        return pad(b, x, sides, aten.constant_pad_nd.default, fills[0] if fills else 0)
    # PyTorch wants a batch and a channel axis in front of the padded ones.
    first = min((axis % x.rank for axis, pair in sides.items() if pair != (0, 0)), default=2)
    if first == 2:
        return pad(b, x, sides, aten.pad.default, _PAD_MODES[mode])
    lifted = reshape(b, x, [1, b.product(x.dims[:first]), *x.dims[first:]])
    sides = {axis % x.rank - x.rank: pair for axis, pair in sides.items() if pair != (0, 0)}
    padded = pad(b, lifted, sides, aten.pad.default, _PAD_MODES[mode])
    return reshape(b, padded, [*x.dims[:first], *padded.dims[2:]])


@rule("DepthToSpace")
def _depth_to_space(b: ProgramBuilder, x: Operand, *, blocksize: int, mode: str = "DCR") -> Operand:
    (batch, channels, height, width), block = x.dims, [blocksize, blocksize]
    depth = b.compute(operator.floordiv, channels, blocksize**2)
    split = reshape(b, x, [batch, *([*block, depth] if mode == "DCR" else [depth, *block]), height, width])
    moved = permute(b, split, [0, 3, 4, 1, 5, 2] if mode == "DCR" else [0, 1, 4, 2, 5, 3])
    return reshape(b, moved, [batch, depth, b.product([height, blocksize]), b.product([width, blocksize])])


@rule("SpaceToDepth")
def _space_to_depth(b: ProgramBuilder, x: Operand, *, blocksize: int, mode: str = "DCR") -> Operand:
    batch, channels = x.dims[:2]
    height, width = (b.compute(operator.floordiv, size, blocksize) for size in x.dims[2:])
    split = reshape(b, x, [batch, channels, height, blocksize, width, blocksize])
    moved = permute(b, split, [0, 3, 5, 1, 2, 4] if mode == "DCR" else [0, 1, 3, 5, 2, 4])
    return reshape(b, moved, [batch, b.product([channels, blocksize**2]), height, width])
