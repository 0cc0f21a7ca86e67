"""A frozen program in PyTorch's own operators, which ExecuTorch and AOTInductor take without fxquant.

Static integers become the `quantized_decomposed` operators, in the patterns that PT2E's `convert_pt2e` leaves. Any
other format becomes the plain arithmetic that defines it.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import fx

from fxquant.compat.torch_api import operator_name, quantized_decomposed
from fxquant.config.dtypes import Dtype, RoundType
from fxquant.errors import warn
from fxquant.ir import ops
from fxquant.ir.dataflow import ON_CODES, value_users
from fxquant.ir.layers import bias_of, grid_of, params_of, quantized_weight
from fxquant.ir.ops import aten
from fxquant.ir.program import Program, argument, set_argument
from fxquant.ir.types import dtype_of
from fxquant.numerics import packing
from fxquant.numerics.grid import Grid

_WIDE_TYPES = {Dtype.int16: torch.int16, Dtype.uint16: torch.uint16}
# Their loops follow the data or its length, so a trace would hold for one call only.
_LOOPS = (ops.delta_rule, ops.selective_scan, ops.lstm, ops.gru)


def standard_program(frozen: Program) -> Program:
    program = frozen.copy()
    for pool in program.calls(
        aten.max_pool2d.default
    ):  # ExecuTorch does not know that none means the kernel's
        set_argument(pool, "stride", argument(pool, "stride") or argument(pool, "kernel_size"))
    for node in program.calls(ops.quantize):
        if _is_standard(grid_of(node)) and _only_dequantized(node):
            _respell_codes(program, node, node.all_input_nodes[0], node)
    for node in program.calls(ops.dequantize_weight):
        _respell_weight(program, node)
    program.prune()
    kept = [node for node in program.calls(*ops.REFERENCE) if _is_loop(node)]
    for node in program.calls(*ops.REFERENCE):
        if node not in kept:
            node.target, node.args = _spelled_out, (operator_name(node.target), *node.args)
    if names := sorted({operator_name(node.target) for node in kept}):
        warn(
            f"PyTorch has no operator for fxquant's {' and '.join(names)}, so the exported program needs fxquant."
        )
    return program


def _is_loop(node: fx.Node) -> bool:
    return node.target in _LOOPS or (node.target is ops.expert_linear and argument(node, "ends") is not None)


def _spelled_out(name: str, *args: object, **kwargs: object) -> object:
    return ops.REFERENCE[getattr(torch.ops.fxquant, name).default](*args, **kwargs)


def _has_plain_integers(grid: Grid) -> bool:
    return grid.format.is_integer and not (grid.float_offset or grid.signed_scale)


def _is_standard(grid: Grid) -> bool:
    has_type = grid.format.bits <= 8 or grid.element in _WIDE_TYPES
    return (
        _has_plain_integers(grid)
        and has_type
        and grid.scope == "tensor"
        and grid.rounding is RoundType.half_even
    )


def _only_dequantized(codes: fx.Node) -> bool:
    """Not so a cache's, which the caller keeps."""
    users = value_users(codes)
    return all(u.target is ops.dequantize or (u.target in ON_CODES and _only_dequantized(u)) for u in users)


def _signed_shift(grid: Grid) -> int:
    """XNNPACK's bytes are signed."""
    return 128 if grid.format.bits == 8 and not grid.format.is_signed else 0


def _respell_codes(program: Program, codes: fx.Node, values: fx.Node, quantizer: fx.Node) -> None:
    """Quantizes `values` in place of `codes`. Each reader gets a dequantization of its own, with which it is fused."""
    library, grid = quantized_decomposed(), grid_of(quantizer)
    scale, zero_point, _ = params_of(program, quantizer).affine(grid)
    shift, dtype = _signed_shift(grid), _WIDE_TYPES.get(grid.element, torch.int8)
    integers = [
        int(number) - shift for number in (0 if zero_point is None else zero_point, grid.lowest, grid.highest)
    ]
    settings: tuple[fx.node.Argument, ...] = (float(scale), *integers, dtype)
    if values.target is aten.max_pool2d.default:
        # Inductor would fuse the pool with its quantizers, into a kernel that fails on signed codes.
        low, high = (float(scale) * (end - integers[0]) for end in integers[1:])
        values = program.insert_before(codes, aten.hardtanh.default, values, low, high)
    if values.target is aten.cat.default and len(value_users(values)) == 1:
        _round_operands(program, values, settings)
    rounded = program.insert_after(codes, library.quantize_per_tensor.default, values, *settings)

    def decoded(reader: fx.Node, dtype: torch.dtype = torch.float32) -> fx.Node:
        options = {} if dtype is torch.float32 else {"out_dtype": dtype}
        return program.insert_before(
            reader, library.dequantize_per_tensor.default, rounded, *settings, **options
        )

    for user in list(codes.users):
        if user.target is aten.sym_size.int:
            user.replace_input_with(codes, rounded)
        elif user.target is ops.dequantize:
            for reader in list(user.users):
                reader.replace_input_with(user, decoded(reader, argument(user, "dtype")))
        elif user.target is aten.clamp_min.default:  # at the code of zero
            _respell_codes(
                program, user, program.insert_before(user, aten.relu.default, decoded(user)), quantizer
            )
        else:
            moved = program.insert_before(user, user.target, decoded(user), *user.args[1:], **user.kwargs)
            _respell_codes(program, user, moved, quantizer)


def _round_operands(program: Program, joined: fx.Node, settings: Sequence[fx.node.Argument]) -> None:
    """XNNPACK joins only codes of one grid. Rounding to the result's grid beforehand changes no value."""
    library, call = quantized_decomposed(), functools.partial(program.insert_before, joined)
    options = {} if dtype_of(joined) is torch.float32 else {"out_dtype": dtype_of(joined)}
    codes = [call(library.quantize_per_tensor.default, x, *settings) for x in argument(joined, "tensors")]
    operands = [call(library.dequantize_per_tensor.default, x, *settings, **options) for x in codes]
    set_argument(joined, "tensors", operands)


def _respell_weight(program: Program, node: fx.Node) -> None:
    weight, dtype, library = quantized_weight(program, node), argument(node, "dtype"), quantized_decomposed()
    assert weight is not None
    grid, name = weight.grid, str(node.all_input_nodes[0].target)
    if all(bias_of(user) is node for user in node.users):  # a backend rounds it again, to the same codes
        program.replace(node, program.add_weight(f"{name}_values", weight.dequantize(dtype)))
        return
    is_one_axis = grid.scope == "tensor" or (grid.scope == "channel" and len(grid.axes) == 1)
    if not (_has_plain_integers(grid) and grid.format.bits <= 8 and is_one_axis):
        return
    scale, zero_point, _ = weight.params.affine(grid)
    zero_point = (torch.zeros_like(scale) if zero_point is None else zero_point).long() - _signed_shift(grid)
    unpacked = packing.unpack(weight.packed, grid.format, weight.shape).int() - _signed_shift(grid)
    codes = program.add_weight(f"{name}_codes", unpacked.to(torch.int8))
    # Backends read a weight's width off these bounds, and take -127 for the symmetric form.
    bounds = (max(min(int(unpacked.min()), -127), -128), 127, torch.int8)
    arguments: Sequence[fx.node.Argument]
    if grid.scope == "tensor":
        target, arguments = library.dequantize_per_tensor.default, (float(scale), int(zero_point), *bounds)
    else:
        scales = program.add_weight(f"{name}_scales", scale.flatten())
        zero_points = program.add_weight(f"{name}_zero_points", zero_point.flatten())
        target, arguments = (
            library.dequantize_per_channel.default,
            (scales, zero_points, grid.axes[0], *bounds),
        )
    options = {} if dtype is torch.float32 else {"out_dtype": dtype}
    for reader in list(node.users):
        reader.replace_input_with(node, program.insert_before(reader, target, codes, *arguments, **options))
