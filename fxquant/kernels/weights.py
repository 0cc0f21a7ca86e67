"""Repacks quantized weights into the layout of csrc/weights.h, changing no value."""

from __future__ import annotations

import functools
import math
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from fxquant.config.dtypes import Dtype, Format
from fxquant.kernels import layout
from fxquant.kernels.build import Library
from fxquant.kernels.layout import C, Fields
from fxquant.kernels.memory import ALIGNMENT, Block, allocate, round_up
from fxquant.numerics import formats, packing
from fxquant.numerics.grid import Affine, Grid, QParams, repeat_along
from fxquant.numerics.tensor import QuantizedTensor
from fxquant.runs.paging import trim_heap

# Codes that are unpacked at a time, which bounds what packing needs beside its result.
_PIECE_CODES = 1 << 19
_FP8_CODES = {Dtype.fp8_e4m3: C.CODES_E4M3, Dtype.fp8_e5m2: C.CODES_E5M2, Dtype.fp6_e3m2: C.CODES_E4M3}
_NIBBLE_CODES = {Dtype.fp4: C.CODES_FP4, Dtype.iq4: C.CODES_IQ4}
_SHIFT_DTYPES = {C.SHIFT_ZERO_POINT: torch.uint8, C.SHIFT_F16: torch.float16, C.SHIFT_F32: torch.float32}


class UnsupportedError(Exception):
    """No kernel fits; the message says why."""


@dataclass(frozen=True)
class Storage:
    """How a matrix is stored. These are the fields of the C struct `weights`."""

    codes: int
    depth: int
    group: int
    outer_group: int
    center: int
    scales: int
    shift: int

    @property
    def is_integer(self) -> bool:
        return bool(self.codes <= C.CODES_8)


def choose_storage(weight: QuantizedTensor) -> Storage:
    """For a [columns, depth] matrix, or a convolution's [columns, channels, height, width] kernel."""
    grid, rank, depth = weight.grid, len(weight.shape), math.prod(weight.shape[1:])
    axes = sorted(axis % rank for axis in grid.axes)
    if grid.format.bits > 8:
        raise UnsupportedError(f"no kernel takes {grid.element.name} weights")
    if not depth or not weight.shape[0]:
        raise UnsupportedError("the weight is empty")
    by_row = {"channel": [0], "token": list(range(1, rank)), "group": [1]}
    if grid.scope != "tensor" and axes != by_row[grid.scope]:
        raise UnsupportedError(f"its scales run along axis {axes[0]}, and not along each output's inputs")
    group = min(grid.group_size, weight.shape[1])
    if group and weight.shape[1] < depth and weight.shape[1] % group:
        raise UnsupportedError(f"its {weight.shape[1]} input channels do not fill groups of {group}")
    group = group if 0 < group < depth else round_up(depth, C.CHUNK)
    if group % C.CHUNK:
        raise UnsupportedError(f"the group size {group} is no multiple of {C.CHUNK}")
    scale, zero, offset = _affine(grid, weight.params)
    center, shift = int(zero.flatten()[0]) if zero is not None else 0, C.SHIFT_NONE
    if zero is not None and bool((zero != center).any()):
        center, shift = int(grid.highest - grid.lowest + 1) // 2, C.SHIFT_ZERO_POINT
    if offset is not None:
        shift = C.SHIFT_F16 if _fits_half(offset) else C.SHIFT_F32
    if rank == 2 and group < depth and shift != C.SHIFT_ZERO_POINT and _has_two_levels(grid, weight.params):
        shift = C.SHIFT_NONE if offset is None else C.SHIFT_I8
        return Storage(_code_kind(grid), depth, group, grid.outer_group_size, center, C.SCALES_I8, shift)
    scales = C.SCALES_F16 if _fits_half(scale) else C.SCALES_F32
    return Storage(_code_kind(grid), depth, group, 0, center, scales, shift)


def _has_two_levels(grid: Grid, params: QParams) -> bool:
    """Whether its scales, and any offsets, are bytes under a float16 for each outer group, as in K-quants."""
    if not grid.outer_group_size or grid.format.exponent_bits:
        return False
    pairs = [(params.scale, params.outer_scale), (params.offset, params.outer_offset)]
    return all(
        outer is not None
        and _fits_half(outer.float())
        and torch.equal(own.to(torch.int8).float(), own.float())
        for own, outer in pairs
        if own is not None
    )


def _in_whole_groups(weight: QuantizedTensor) -> QuantizedTensor:
    """The same values, with a convolution's groups split where its last one is short: 80 channels in 16s."""
    grid, rank = weight.grid, len(weight.shape)
    if rank < 3 or grid.scope != "group" or grid.axes[0] % rank != 1 or grid.outer_group_size:
        return weight
    channels = weight.shape[1]
    size = math.gcd(grid.group_size, channels)
    if size % 16 or size in (channels, grid.group_size):
        return weight
    params = weight.params.map(
        lambda part: repeat_along(part, 1, grid.group_size // size, channels // size) if part.dim() else part
    )
    return replace(weight, grid=replace(grid, group_size=size), params=params)


def _fits_half(values: Tensor) -> bool:
    return torch.equal(values.half().float(), values)


def _code_kind(grid: Grid) -> int:
    if not grid.format.is_integer:
        return int((_FP8_CODES | _NIBBLE_CODES).get(grid.element, C.CODES_7))
    levels = grid.highest - grid.lowest + 1
    kinds = {4: C.CODES_2, 8: C.CODES_3, 16: C.CODES_4, 32: C.CODES_5, 64: C.CODES_6, 128: C.CODES_7}
    return int(next((kind for most, kind in kinds.items() if levels <= most), C.CODES_8))


def _least_step(format: Format) -> float:
    return formats.float_values(format)[1]


def _affine(grid: Grid, params: QParams) -> Affine:
    """The parameters that go with `_stored_codes`."""
    scale, zero, offset = params.affine(grid)
    if grid.element in _FP8_CODES:
        return Affine(scale, None, offset)
    # FP4 and E2M3 values are small whole multiples of their least step, so they run as integers.
    step = _least_step(grid.format) if grid.format.exponent_bits else 1
    return Affine(scale * step, (torch.zeros(()) if zero is None else zero) - grid.lowest / step, offset)


def _stored_codes(codes: Tensor, grid: Grid) -> Tensor:
    if grid.format.is_integer:
        return codes.view(torch.uint8) + int(-grid.lowest)
    if grid.format.bits != 6:
        return codes
    values = torch.tensor(formats.float_values(grid.format))
    if grid.element in _FP8_CODES:
        return formats.encode(values, Dtype.fp8_e4m3.format)[codes.int()]
    return ((values - grid.lowest) / _least_step(grid.format)).to(torch.uint8)[codes.int()]


def _original_codes(stored: Tensor, grid: Grid) -> Tensor:
    """Undoes `_stored_codes`, but for the sign of an E2M3 zero."""
    if grid.format.is_integer:
        return (stored - int(-grid.lowest)).view(formats.code_dtype(grid.format))
    if grid.format.bits != 6:
        return stored
    codes, table = torch.arange(64, dtype=torch.uint8), torch.zeros(256, dtype=torch.uint8)
    for half in (codes[32:], codes[:32]):
        table[_stored_codes(half, grid).int()] = half
    return table[stored.int()]


class PackedMatrix:
    """The rows of one or more weights as a single matrix; `pack` gives it its data.

    A `gated` matrix has two parts, which alternate every half panel so that a gate meets its value.
    `names` are those of the parts' packed codes in their program.
    """

    def __init__(
        self,
        parts: Sequence[QuantizedTensor],
        storage: Storage,
        gated: bool = False,
        names: Sequence[str] = (),
    ) -> None:
        self.parts = list(parts)
        self.names = list(names)
        self.forms = [(part.grid, part.shape) for part in parts]
        self.storage = storage
        self.gated = gated
        self.sizes = [part.shape[0] for part in parts]
        self.data: Block | None = None
        self.reach: Fields | None = None
        self.sums: Tensor | None = None
        self.panel = 0

    @staticmethod
    def of(weight: QuantizedTensor, *names: str) -> PackedMatrix:
        weight = _in_whole_groups(weight)
        return PackedMatrix([weight], choose_storage(weight), names=names)

    @property
    def columns(self) -> int:
        return sum(self.sizes)

    def fields(self) -> Fields:
        return {**vars(self.storage), "data": self.data, "columns": self.columns}

    def arrange(self, rows: Tensor, panel: int) -> Tensor:
        """Puts something that has a row for each column into packed order, padded to whole panels."""
        if not self.gated:
            return pad_rows(rows, panel)
        halves = [pad_rows(half, panel // 2).unflatten(0, (-1, panel // 2)) for half in rows.chunk(2)]
        return torch.stack(halves, dim=1).flatten(0, 2)

    def _nbytes(self, library: Library) -> int:
        words = self._words(0)
        return -(-self.columns // library.panel) * library.native.fxq_panel_bytes(words.buffer_info()[0])

    def _words(self, address: int) -> array[int]:
        return array("q", layout.encode("weights", {**self.fields(), "data": address}).words)

    def _codes(self, start: int, stop: int) -> Tensor:
        """The stored codes of rows [start, stop) of the stacked parts."""
        pieces = []
        for part in self.parts:
            if stop > 0 and len(packed := part.packed[max(start, 0) : stop]):
                codes = packing.unpack(packed, part.grid.format, (len(packed), *part.shape[1:]))
                pieces.append(_as_rows(_stored_codes(codes, part.grid)))
            start, stop = start - part.shape[0], stop - part.shape[0]
        return torch.cat(pieces)

    def _headers(self, panel: int) -> Tensor:
        """Bytes as [panel, byte], in the order of the stream."""
        storage = self.storage
        groups = -(-storage.depth // storage.group)

        def header(count: int, *fields: tuple[list[Tensor | None], torch.dtype]) -> Tensor:
            """As [panel, group, byte], from each part's values of each field."""
            found = []
            for values, dtype in fields:
                rows = [
                    _as_rows(torch.atleast_2d(x)).to(dtype).expand(size, count)
                    for x, size in zip(values, self.sizes, strict=True)
                    if x is not None
                ]
                if rows:
                    by_panel = self.arrange(torch.cat(rows), panel).unflatten(0, (-1, panel))
                    found.append(by_panel.mT.contiguous().view(torch.uint8))
            return torch.cat(found, dim=-1)

        if not storage.outer_group:
            scales, zeros, offsets = map(
                list, zip(*(_affine(x.grid, x.params) for x in self.parts), strict=True)
            )
            fields = [(scales, torch.float16 if storage.scales == C.SCALES_F16 else torch.float32)]
            if storage.shift != C.SHIFT_NONE:
                shifts = zeros if storage.shift == C.SHIFT_ZERO_POINT else offsets
                fields.append((shifts, _SHIFT_DTYPES[storage.shift]))
            return header(groups, *fields).flatten(1)
        scales, _, offsets, *outers = map(list, zip(*(part.params for part in self.parts), strict=True))
        runs = header(groups, (scales, torch.int8), (offsets, torch.int8))
        runs = runs.split(storage.outer_group // storage.group, dim=1)
        starts = header(len(runs), *((values, torch.float16) for values in outers)).unbind(1)
        return torch.cat([x.flatten(1) for pair in zip(starts, runs, strict=True) for x in pair], dim=1)

    def _fill(self, library: Library, data: Block) -> None:
        panel, headers = library.panel, self._headers(library.panel)
        panel_bytes, step = data.size // len(headers), max(_PIECE_CODES // (panel * self.storage.depth), 1)
        for first in range(0, len(headers), step):
            count = min(step, len(headers) - first)
            if self.gated:
                start, stop = first * panel // 2, min((first + count) * panel // 2, self.sizes[0])
                codes = torch.cat([self._codes(base + start, base + stop) for base in (0, self.sizes[0])])
            else:
                codes = self._codes(first * panel, (first + count) * panel)
            codes = self.arrange(codes, panel).contiguous()
            if codes.shape != (count * panel, self.storage.depth) or codes.dtype is not torch.uint8:
                raise ValueError(f"Packed codes of shape {tuple(codes.shape)} do not fit their weight.")
            words = self._words(data.address + first * panel_bytes)
            rows, starts = Block.of(codes), Block.of(headers[first : first + count])
            library.native.fxq_pack(words.buffer_info()[0], count, rows.address, starts.address)
        self.data, self.panel, self.parts = data, panel, []
        if self.storage.is_integer:
            self.reach = self._measure(library, data)

    def _measure(self, library: Library, data: Block) -> Fields:
        """The C struct `sensitivity`. It takes a weight's square to be its input's share of its column's."""
        panel, words = library.panel, self._words(data.address)
        sizes = round_up(self.storage.depth, C.CHUNK), round_up(self.columns, panel)
        blocks = [Block.of(torch.zeros(size, dtype=torch.float32, device="cpu")) for size in sizes]
        library.native.fxq_sum_squares(words.buffer_info()[0], *(block.address for block in blocks))
        inputs, columns = (block.tensor(torch.float32) for block in blocks)
        columns = columns.view(-1, panel)
        is_live, shares = columns != 0, inputs / inputs.sum()
        typical = columns.where(is_live, torch.nan).nanmedian(dim=1).values.sqrt()
        panels = torch.stack([typical.nan_to_num(0, math.inf), is_live.sum(dim=1).float()], dim=1)
        return {"inputs": Block.of(shares.sqrt().bfloat16()), "panels": Block.of(panels)}

    def codes(self, library: Library, index: int) -> Tensor:
        """One part's codes, as its `QuantizedTensor` gave them."""
        assert self.data is not None
        (grid, shape), depth, panel = self.forms[index], self.storage.depth, self.panel
        panels = -(-self.columns // panel)
        room, words = allocate(panels * panel * depth), self._words(self.data.address)
        library.native.fxq_unpack(words.buffer_info()[0], panels, room.address)
        rows = room.tensor(torch.uint8).view(-1, depth)
        if self.gated:
            rows = rows.view(panels, 2, -1, depth)[:, index].flatten(0, 1)
        start = 0 if self.gated else sum(self.sizes[:index])
        rows = rows[start : start + shape[0]].view(shape[0], *shape[2:], shape[1]).movedim(-1, 1)
        return _original_codes(rows, grid)

    def _packed(self, library: Library, index: int) -> Tensor:
        return packing.pack(self.codes(library, index), self.forms[index][0].format)

    def readers(self, library: Library) -> dict[str, Callable[[], Tensor]]:
        return {name: functools.partial(self._packed, library, i) for i, name in enumerate(self.names)}


def _as_rows(x: Tensor) -> Tensor:
    """A convolution's inputs are ordered as a patch of a channels-last image is."""
    return x.movedim(1, -1).flatten(1)


def pad_rows(rows: Tensor, multiple: int) -> Tensor:
    missing = -len(rows) % multiple
    return functional.pad(rows, (0, 0) * (rows.dim() - 1) + (0, missing)) if missing else rows


def pack(library: Library, matrices: Iterable[PackedMatrix]) -> None:
    """Packs matrices back to back, in the order of their use, so that a prefetch runs on into the next."""
    sizes = {matrix: matrix._nbytes(library) for matrix in matrices if matrix.data is None}
    block, start = allocate(sum(round_up(size, ALIGNMENT) for size in sizes.values())), 0
    for matrix, size in sizes.items():
        matrix._fill(library, block.part(start, size))
        start += round_up(size, ALIGNMENT)
    if block.size > 16 << 20:
        trim_heap()
