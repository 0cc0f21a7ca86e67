"""What a caller can see of memory: which results alias what, their strides, and writes to the inputs.

A graph is functional, and passes and kernels lay its values out as they please. So capture notes what the model
does, and each call puts that back.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor, fx

from fxquant.compat import torch_api
from fxquant.errors import InputError
from fxquant.ir import guards
from fxquant.ir.dataflow import reach
from fxquant.ir.guards import Formula
from fxquant.ir.ops import aten
from fxquant.ir.program import Program
from fxquant.ir.signature import Layout, Signature
from fxquant.numerics.strides import extent

# These read only the type of their second argument.
_TYPED_LIKE = (aten.expand_as.default, aten.view_as.default, aten.reshape_as.default, aten.type_as.default)
Call = Callable[[Sequence[Tensor]], list[Any]]


def written_inputs(call: Call, tensors: Sequence[Tensor]) -> tuple[int, ...]:
    with torch.inference_mode(False), torch.no_grad():  # or tensors count no versions
        copies = [tensor.clone() for tensor in tensors]
        versions = [torch_api.write_count(copy) for copy in copies]
        call(copies)
    return tuple(index for index, copy in enumerate(copies) if torch_api.write_count(copy) != versions[index])


def observe(
    program: Program,
    call: Call,
    calls: Sequence[Sequence[Tensor]],
    own: Sequence[Tensor],
    views: Sequence[tuple[Formula, ...] | None],
) -> tuple[Layout | None, ...]:
    """Runs the model, whose tensors are `own`, on one or two `calls` that differ in their strides.

    `views` has each result's offset and strides, as traced.
    """
    other_inputs = inputs = calls[0]
    others = results = call(inputs)
    for strided in calls[1:]:
        with contextlib.suppress(RuntimeError):  # the model takes only contiguous inputs
            other_inputs, others = strided, call(strided)
    computed = set(reach(program.placeholders, _readers)) | set(program.placeholders)
    layouts: list[Layout | None] = []
    for index, (result, other, node) in enumerate(zip(results, others, program.outputs, strict=False)):
        if not _is_dense_type(result) or first_alias(result, own) is not None:
            layouts.append(None)
            continue
        earlier = [*inputs, *results[:index]]
        base = first_alias(result, earlier)
        is_shared = first_alias(result, [x for x in (*inputs, *results) if x is not result]) is not None
        view = views[index] if is_shared or not _has_order(result, _order(result)) else None
        if view and _geometry(view, program.signature.probes[0]) != [
            result.storage_offset(),
            *result.stride(),
        ]:
            view = None
        same = next((place for place, tensor in enumerate(earlier) if tensor is result), None)
        layout = Layout(_order(result), _order(other), base if same is None else same, view, same is not None)
        copies = base is not None and first_alias(other, [*other_inputs, *others[:index]]) is None
        layouts.append(dataclasses.replace(layout, copies_strided=copies, is_constant=node not in computed))
    return tuple(layouts)


def _readers(node: fx.Node) -> list[fx.Node]:
    """The users whose values are made from this node's."""
    users = (user for user in node.users if user.target not in (aten.sym_size.int, aten.item.default))
    return [user for user in users if user.target not in _TYPED_LIKE or user.args[0] is node]


def in_two_layouts(tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    """Contiguous copies; and images with their channels last, and anything else with gaps."""
    others = [
        x.clone(memory_format=torch.channels_last) if x.dim() == 4 else torch.stack([x, x], dim=-1)[..., 0]
        for x in tensors
    ]
    return [[tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors], others]


def _is_dense_type(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.layout is torch.strided and not value.is_nested


def first_alias(tensor: Tensor, others: Sequence[object]) -> int | None:
    storage = tensor.untyped_storage()
    return next(
        (i for i, x in enumerate(others) if _is_dense_type(x) and x.untyped_storage() is storage), None
    )


def _order(tensor: Tensor) -> tuple[int, ...]:
    axes = range(tensor.dim())
    return tuple(axes if tensor.is_contiguous() else sorted(axes, key=lambda axis: -tensor.stride()[axis]))


def _has_order(tensor: Tensor, order: tuple[int, ...]) -> bool:
    return tensor.permute(order).is_contiguous()


def _geometry(view: tuple[Formula, ...], sizes: dict[str, int]) -> list[int]:
    return [int(guards.evaluate(formula, sizes)) for formula in view]


def refuse_overlaps(signature: Signature, given: Sequence[Tensor]) -> None:
    """The model would see its write to one input in another, and the graph would not."""

    def addresses(tensor: Tensor) -> tuple[int, int]:
        return tensor.data_ptr(), tensor.data_ptr() + extent(tensor.shape, tensor.stride()) * tensor.itemsize

    if (
        not signature.writes
        or torch.compiler.is_dynamo_compiling()
        or given[0].untyped_storage().device.type == "meta"
    ):
        return  # there are no addresses while a call is traced
    for index in signature.writes:
        start, end = addresses(given[index])
        for other, (low, high) in enumerate(map(addresses, given)):
            if other != index and max(start, low) < min(end, high):
                raise InputError(
                    f"The model writes to {signature.inputs[index].name}, which shares memory with "
                    f"{signature.inputs[other].name}. Pass a copy of one of them."
                )


def restore(
    signature: Signature, given: Sequence[Tensor], sizes: dict[str, int], outputs: Sequence[Any]
) -> list[Any]:
    """The model's results from the graph's outputs. `given` are the caller's own tensors, and are written to."""
    count = len(outputs) - len(signature.writes)
    layouts = signature.layouts or (None,) * count  # files have none, nor do models of format version 1
    is_channels_last = any(x.dim() == 4 and x.stride(1) == 1 and not x.is_contiguous() for x in given)
    known: list[Any] = list(given)
    families: dict[int, dict[int, Layout]] = {}  # the results that are views of one tensor, under the first
    for output, layout in zip(outputs, layouts, strict=False):
        if layout is None or not isinstance(output, Tensor):
            known.append(output)
            continue
        base, order = layout.base, layout.channels_last if is_channels_last else layout.order
        if len(order) != output.dim():  # a squeeze has met a size of 1
            layout, order = dataclasses.replace(layout, view=None), tuple(range(output.dim()))
        if base is not None and layout.copies_strided:
            is_strided = not given[base].is_contiguous() if base < len(given) else is_channels_last
            base = None if is_strided else base
        if base is None and (layout.base is not None or not layout.view):
            output = _fresh(output, order, known, layout.is_constant)
        elif base is None:
            output = _fresh(output, None, known, layout.is_constant)
            families[len(known)] = {len(known): layout}
        elif layout.is_base and known[base].shape == output.shape:
            output = known[base]
        elif base < len(given) and layout.view:
            output = _view_of(given[base], output, _geometry(layout.view, sizes))
        if base in families:
            families[base][len(known)] = layout
        known.append(output)
    for members in () if torch.compiler.is_dynamo_compiling() else families.values():
        _share(known, members, sizes, is_channels_last)
    # One new value may be another input as it was, so all are taken before any is written.
    values = [value.clone() if count + 1 < len(outputs) else value for value in outputs[count:]]
    for index, value in zip(signature.writes, values, strict=True):
        given[index].copy_(value)
    return known[len(given) :]


def _fresh(
    output: Tensor, order: tuple[int, ...] | None, others: Sequence[object], is_constant: bool
) -> Tensor:
    """The values in memory of their own, with the axes in this order."""
    may_alias = is_constant or torch.compiler.is_dynamo_compiling() or first_alias(output, others) is not None
    if not may_alias and (order is None or _has_order(output, order)):
        return output
    if order is None:
        return output.clone()
    copy = output.permute(order).clone(memory_format=torch.contiguous_format)
    return copy.permute([order.index(axis) for axis in range(len(order))])


def _view_of(base: Tensor, output: Tensor, geometry: list[int]) -> Tensor:
    """`geometry` is the view's offset and strides in a contiguous `base`."""
    offset, *strides = geometry
    if (
        min(geometry) < 0
        or offset + extent(output.shape, strides) > base.numel()
        or base.dtype is not output.dtype
    ):
        return output
    if not base.is_contiguous():
        moves = [_index(step, base.shape) for step in geometry]
        counts = [1, *(size - 1 for size in output.shape)]
        last = [sum(map(operator.mul, counts, along)) for along in zip(*moves, strict=True)]
        if any(map(operator.ge, last, base.shape)):  # it runs across axes, so the model would copy
            return output.clone()
        offset, *strides = (sum(map(operator.mul, move, base.stride())) for move in moves)
    return base.as_strided(output.shape, strides, base.storage_offset() + offset)


def _index(position: int, shape: Sequence[int]) -> list[int]:
    """Of the element at this position in a contiguous tensor."""
    return [position // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape)]


def _share(
    known: list[Any], members: dict[int, Layout], sizes: dict[str, int], is_channels_last: bool
) -> None:
    """Puts the results that are views of one tensor of the model's into one tensor again, if they are not."""
    first, views = known[min(members)], {place: x.view for place, x in members.items() if not x.is_base}
    wanted = {place: _geometry(view, sizes) if view else [-1] for place, view in views.items()}
    if any(min(geometry) < 0 or known[place].dtype is not first.dtype for place, geometry in wanted.items()):
        return
    if all(known[place].untyped_storage() is first.untyped_storage() for place in wanted):
        is_recorded = not is_channels_last or all(x.order == x.channels_last for x in members.values())
        if not is_recorded or all(list(known[place].stride()) == g[1:] for place, g in wanted.items()):
            return
    memory = first.new_empty(max(g[0] + extent(known[place].shape, g[1:]) for place, g in wanted.items()))
    for place in sorted(wanted, key=lambda place: known[place].numel()):  # the whole overwrites its parts
        offset, *strides = wanted[place]
        once = tuple(slice(None) if step else slice(1) for step in strides)
        memory.as_strided(known[place].shape, strides, offset)[once] = known[place][once]
        known[place] = memory.as_strided(known[place].shape, strides, offset)
    for place, layout in members.items():
        if layout.is_base and layout.base is not None:
            known[place] = known[layout.base]
