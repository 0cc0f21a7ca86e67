"""Linear layers on PyTorch's own int8 and int4 matrix kernels: the fallback where ours cannot be built."""

from __future__ import annotations

import dataclasses

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from fxquant.backends.lowering import (
    REPORTED,
    RoundedInput,
    call_instead,
    codes_name,
    hardware,
    record,
    rounded_input,
)
from fxquant.compat import torch_api
from fxquant.config.dtypes import Dtype
from fxquant.ir.layers import bias_of, quantized_weight, weight_of
from fxquant.ir.ops import aten
from fxquant.ir.program import Program, argument
from fxquant.ir.types import dtype_of, rank_of
from fxquant.kernels.layout import C
from fxquant.models.frozen_source import Readers
from fxquant.numerics import packing
from fxquant.numerics.fitting import fit
from fxquant.numerics.grid import Grid, dequantize, quantize
from fxquant.numerics.tensor import QuantizedTensor

# Up to here a weight-only kernel beats unpacking the weights for a float product.
_FEW_ROWS = 16
_INT4_GROUPS = (32, 64, 128, 256)
_INT4_INNER_TILES = 2
_BFLOAT16_NOISE = 2.0**-8.5  # the typical relative error of a product of two rounded values


def _has_row_scales(weight: QuantizedTensor) -> bool:
    """Whether one scale for each output is all the parameters there are."""
    scale, zero, offset = weight.affine()
    return zero is None and offset is None and (scale.numel() == 1 or scale.shape == (weight.shape[0], 1))


def _row_scales(weight: QuantizedTensor) -> Tensor:
    return weight.affine().scale.flatten().expand(weight.shape[0]).contiguous()


class _Holder(nn.Module):
    name: str  # of its codes in the frozen program
    codes: Tensor

    def readers(self) -> Readers:
        return {self.name: self.codes.detach}


class _Kernel(_Holder):
    def __init__(self, weight: QuantizedTensor, dtype: torch.dtype) -> None:
        super().__init__()
        self.columns, self.depth = weight.shape
        self.dtype = dtype

    def forward(self, x: Tensor, bias: Tensor | None) -> Tensor:
        rows = x.reshape(-1, self.depth)
        y = self.layer(rows.contiguous(), bias) if len(rows) else rows.new_empty(0, self.columns)
        return y.to(self.dtype).reshape(*x.shape[:-1], self.columns)

    def layer(self, rows: Tensor, bias: Tensor | None) -> Tensor:
        return self.product(rows) if bias is None else self.product(rows) + bias

    def product(self, rows: Tensor) -> Tensor:
        raise NotImplementedError


class Int8Product(_Kernel):
    """Quantizes its input for each token, or statically for the whole tensor."""

    kernel = "torch._int_mm"

    def __init__(self, weight: QuantizedTensor, dtype: torch.dtype, rounded: RoundedInput) -> None:
        super().__init__(weight, dtype)
        self.codes, self.scales = nn.Buffer(weight.codes().clone()), nn.Buffer(_row_scales(weight))
        self.sums = nn.Buffer(self.codes.sum(1, dtype=torch.float32))
        self.params = rounded.params
        self.grid = rounded.grid if rounded.params else Grid(**{**vars(rounded.grid), "axes": (-1,)})

    def product(self, rows: Tensor) -> Tensor:
        params = self.params or fit(rows, self.grid)
        codes = quantize(rows, self.grid, params)
        scale, zero, _ = params.affine(self.grid)
        if codes.dtype is torch.uint8 and zero is not None:
            codes, zero = (codes ^ 128).view(torch.int8), zero - 128
        # cuBLASLt needs more than 16 rows.
        padded = functional.pad(codes, (0, 0, 0, max(32 - len(rows), 0))) if rows.is_cuda else codes
        sums = torch_api.int_mm(padded, self.codes.T)[: len(rows)].float()
        return (sums if zero is None else sums - zero * self.sums) * scale * self.scales


class Int8Weights(_Kernel):
    kernel = "torch._weight_int8pack_mm"

    def __init__(self, weight: QuantizedTensor, dtype: torch.dtype) -> None:
        super().__init__(weight, dtype)
        self.codes, self.scales = nn.Buffer(weight.codes().clone()), nn.Buffer(_row_scales(weight))

    def product(self, rows: Tensor) -> Tensor:
        if len(rows) > _FEW_ROWS:
            return functional.linear(rows, (self.codes * self.scales[:, None]).to(rows.dtype))
        return torch_api.int8_weight_mm(rows.float(), self.codes, self.scales)


class Int4Weights(_Kernel):
    """Computes in `precision`, to which the scales are rounded too. A GPU's kernel has only bfloat16.

    A row whose result is mostly lost in that rounding is redone as the converted model does it. The
    test is that of csrc/redo.h.
    """

    kernel = "torch._weight_int4pack_mm"

    def __init__(self, weight: QuantizedTensor, dtype: torch.dtype, precision: torch.dtype) -> None:
        super().__init__(weight, dtype)
        self.group = weight.grid.group_size
        self.weight = weight.map(
            lambda part: part.to("cpu", copy=True)
        )  # the kernel's layout cannot be read back
        codes = weight.codes().int() - int(weight.grid.lowest)
        scale, zero, offset = weight.affine()
        # The kernel's formula is (code - 8) * scale + shift.
        shift = (8 + weight.grid.lowest - (0 if zero is None else zero)) * scale + (
            0 if offset is None else offset
        )
        self.params = nn.Buffer(torch.stack([scale.T, shift.T], dim=-1).to(precision).contiguous())
        # For each group, the typical size of the two terms that are rounded, which may cancel in a weight.
        terms = (codes - 8).float().square().unflatten(1, (-1, self.group)).mean(
            2
        ) * scale.square() + shift.square()
        self.reach = nn.Buffer(terms.median(dim=0).values.sqrt() * _BFLOAT16_NOISE)
        if codes.is_cuda:
            pairs = (codes[:, ::2] << 4 | codes[:, 1::2]).to(torch.uint8)
            self.codes = nn.Buffer(torch_api.pack_int4_for_gpu(pairs, _INT4_INNER_TILES))
        else:
            self.codes = nn.Buffer(torch_api.pack_int4_for_cpu(codes, 1))

    def layer(self, rows: Tensor, bias: Tensor | None) -> Tensor:
        kernel = torch_api.int4_weight_mm_on_gpu if rows.is_cuda else torch_api.int4_weight_mm_on_cpu
        sums = kernel(rows.to(self.params.dtype), self.codes, self.group, self.params)
        if self.params.dtype is torch.float32:
            return sums if bias is None else sums + bias
        y = sums.float() if bias is None else sums.float() + bias
        noise = (
            (rows.unflatten(1, (-1, self.group)) * self.reach[:, None]).flatten(1).norm(dim=1, keepdim=True)
        )
        sizes = torch.minimum(sums.abs(), y.abs()).minimum(C.CLEAR_OF_NOISE * noise)
        is_clear = sizes.mean(1) >= C.NEAR_NOISE * noise[:, 0]
        is_clear &= (sizes >= C.LOST_IN_NOISE * noise).sum(1) >= 0.75 * self.columns
        if (drowned := ~is_clear).any():
            values = self.weight.to(rows.device).dequantize(rows.dtype)
            y[drowned] = functional.linear(rows[drowned], values, bias).float()
        return y

    def readers(self) -> Readers:
        return {self.name: self.weight.packed.detach}


class PackedRows(_Holder):
    """An embedding that unpacks only the rows that are asked for."""

    def __init__(self, weight: QuantizedTensor, dtype: torch.dtype) -> None:
        super().__init__()
        self.codes, self.dtype = weight.packed.clone(), dtype
        self.weight = dataclasses.replace(weight, packed=self.codes)

    def forward(self, indices: Tensor) -> Tensor:
        weight, flat = self.weight, indices.flatten()
        params = weight.params.map(
            lambda part: part.index_select(0, flat) if part.dim() and len(part) > 1 else part
        )
        codes = packing.unpack(
            weight.packed.index_select(0, flat), weight.grid.format, (len(flat), weight.shape[1])
        )
        return dequantize(codes, weight.grid, params, self.dtype).reshape(*indices.shape, weight.shape[1])


def _choose(
    program: Program, node: fx.Node, weight: QuantizedTensor, may_round: bool
) -> tuple[_Kernel, fx.node.Argument] | None:
    """A kernel, and the node that it reads."""
    x, grid, dtype, device = node.args[0], weight.grid, dtype_of(node), program.device
    if len(weight.shape) != 2 or any(size % 16 for size in weight.shape) or dtype is torch.float64:
        return None
    products = hardware.products_of(device)
    by_row, rounded = _has_row_scales(weight), rounded_input(program, x)
    if by_row and rounded and rounded.floats is not None and not rounded.grid.float_offset:
        inputs = rounded.grid
        by_token = inputs.scope == "token" and [axis % rank_of(x) for axis in inputs.axes] == [rank_of(x) - 1]
        if (inputs.scope == "tensor") if rounded.params else by_token:
            is_integer = inputs.format.is_integer and inputs.format.bits <= 8
            if grid.element is Dtype.int8 and is_integer and products.int8:
                return Int8Product(weight, dtype, rounded), rounded.floats
    if by_row and grid.element is Dtype.int8:
        return Int8Weights(weight, dtype), x
    is_int4 = grid.element in (Dtype.int4, Dtype.uint4) and grid.scope == "group" and grid.axes[0] % 2 == 1
    if not is_int4 or grid.group_size not in _INT4_GROUPS or weight.shape[1] % grid.group_size:
        return None
    if not products.int4 or (device.type == "cuda" and not may_round):
        return None
    return Int4Weights(weight, dtype, torch.bfloat16 if may_round else torch.float32), x


def _install(
    program: Program, node: fx.Node, module: _Holder, arguments: tuple[fx.node.Argument, ...], detail: str
) -> None:
    module.name = codes_name(node)
    record(program, node, "kernel", detail)
    call_instead(program, node, module, arguments)


def replace_layers(program: Program, *, round_activations: bool) -> None:
    for node in program.calls(aten.linear.default, aten.embedding.default):
        weight = quantized_weight(program, weight_of(node))
        if weight is None or REPORTED.get(node):
            continue
        label = weight.grid.describe()
        if node.target is aten.embedding.default:
            if weight.grid.scope != "group" or weight.grid.axes[0] % 2 == 1:
                rows = PackedRows(weight, dtype_of(node))
                _install(program, node, rows, (argument(node, "indices"),), f"torch.index_select: {label}")
        elif choice := _choose(program, node, weight, round_activations):
            _install(program, node, choice[0], (choice[1], bias_of(node)), f"{choice[0].kernel}: {label}")
        else:
            record(program, node, "simulation", f"PyTorch has no kernel for {label} at {weight.shape} here")
    program.prune()
