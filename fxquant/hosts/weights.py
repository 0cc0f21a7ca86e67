"""What the model's Python finds in the place of a weight that a program has taken over."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor, fx
from torch.nn import functional

from fxquant.compat.torch_api import (
    operator_name,
    parameters_of,
    real_tensors,
    tree_map_only,
    without_subclasses,
)
from fxquant.errors import InputError
from fxquant.hosts.layers import Matrix
from fxquant.hosts.products import product_operands
from fxquant.ir.layers import per_axis
from fxquant.ir.program import argument

# What may be asked of a weight that has no values.
DESCRIPTIONS = {
    *(
        "dtype",
        "device",
        "shape",
        "ndim",
        "dim",
        "size",
        "numel",
        "nelement",
        "element_size",
        "layout",
        "__len__",
    ),
    *(
        "is_floating_point",
        "is_complex",
        "is_meta",
        "is_cuda",
        "is_cpu",
        "is_sparse",
        "is_nested",
        "is_quantized",
    ),
    *("requires_grad", "is_leaf", "grad", "grad_fn", "__hash__"),
}
_ALIASES = ("data", "detach", "contiguous")
_CASTS = ("to", "type", "type_as", "float", "half", "bfloat16", "cpu")
_WRITES = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__")


class Multiplier(Protocol):
    """A quantized layer, as a handle needs it."""

    matrix: Matrix

    @property
    def node(self) -> fx.Node: ...

    def product(self, x: Tensor, bias: Tensor | None) -> Tensor: ...

    def values(self) -> Tensor: ...


class WeightHandle(Tensor):
    """A tensor of the weight's shape that takes no memory.

    A product with it, or with one expert of it, runs the quantized layer. Any other use gets the dequantized values,
    and a write is refused.
    """

    label: str
    layers: Sequence[Multiplier]  # the experts of a stack, or else the layers that read this weight
    is_stack: bool
    transposed: bool
    runs_layers: bool
    why_gone: str  # where there are no layers

    def __new__(
        cls,
        label: str,
        layers: Sequence[Multiplier],
        device: torch.device,
        *,
        is_stack: bool = False,
        transposed: bool = False,
        runs_layers: bool = True,
    ) -> WeightHandle:
        *leading, rows, columns = (len(layers),) * is_stack + layers[0].matrix.shape
        shape = (*leading, columns, rows) if transposed else (*leading, rows, columns)
        handle = cls._blank(label, shape, layers[0].matrix.dtype, device)
        handle.layers, handle.is_stack, handle.transposed = layers, is_stack, transposed
        handle.runs_layers = runs_layers
        return handle

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    @classmethod
    def gone(
        cls, label: str, shape: Sequence[int], dtype: torch.dtype, device: torch.device, why: str
    ) -> WeightHandle:
        """For a tensor whose values cannot be had."""
        handle = cls._blank(label, shape, dtype, device)
        handle.why_gone = why
        return handle

    @classmethod
    def _blank(
        cls, label: str, shape: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> WeightHandle:
        # Code that gets at the memory all the same must not find a plausible number.
        fill = torch.nan if dtype.is_floating_point else -1
        with real_tensors():
            handle = torch.full((), fill, device=device).to(dtype).expand(tuple(shape)).as_subclass(cls)
        vars(handle).update(label=label, layers=(), is_stack=False, transposed=False, runs_layers=False)
        return handle

    def tensor(self) -> Tensor:
        if not self.layers:
            raise InputError(f"The model's Python needs {self.label}, but {self.why_gone}")
        values = (
            torch.stack([layer.values() for layer in self.layers])
            if self.is_stack
            else self.layers[0].values()
        )
        return values.mT if self.transposed else values

    def _like(self, layers: Sequence[Multiplier], *, is_stack: bool, transposed: bool) -> WeightHandle:
        return WeightHandle(
            self.label,
            layers,
            self.device,
            is_stack=is_stack,
            transposed=transposed,
            runs_layers=self.runs_layers,
        )

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"WeightHandle({self.label}, {tuple(self.shape)}, {self.dtype})"

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        return WeightHandle._blank, (self.label, tuple(self.shape), self.dtype, self.device), dict(vars(self))

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)

    def __deepcopy__(self, memo: dict[int, object]) -> WeightHandle:
        other = memo[id(self)] = self._blank(self.label, self.shape, self.dtype, self.device)
        vars(other).update(copy.deepcopy(vars(self), memo))
        return other

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        name, first = function_name(function), args[0] if args else kwargs.get("tensor")
        if isinstance(first, WeightHandle):
            if _is_write(function, name, args):
                first.refuse_write()
            if name in DESCRIPTIONS or name == "requires_grad_":
                with without_subclasses():
                    return function(*args, **kwargs)
            if first.layers and (view := first._view(function, name, args[1:], kwargs)) is not None:
                return view
        if isinstance(out := kwargs.get("out"), WeightHandle):
            out.refuse_write()
        if (result := _run_layer(function, args, kwargs)) is not None:
            return result
        args, kwargs = tree_map_only(WeightHandle, WeightHandle.tensor, (args, kwargs))
        return function(*args, **kwargs)

    def refuse_write(self) -> NoReturn:
        raise InputError(
            f"{self.label} is quantized, so it can be neither changed nor trained. Do that to the float model, and "
            "quantize it again. To merge an adapter, load it onto the float model."
        )

    def _view(
        self, function: Callable[..., object], name: str, args: Sequence[Any], kwargs: Mapping[str, object]
    ) -> WeightHandle | None:
        """What stays a handle, so that a product with it still runs the layer."""
        if name in _ALIASES:
            return self
        if name in _CASTS:
            probe = torch.empty(0, dtype=self.dtype, device=self.device)
            return self if function(probe, *args, **kwargs) is probe else None
        if name == "__getitem__" and self.is_stack and _is_one_index(args[0]):
            return self._like(
                [self.layers[operator.index(args[0])]], is_stack=False, transposed=self.transposed
            )
        rank = self.dim()
        is_turned = name == "mT" or (name in ("t", "T") and rank == 2)
        is_turned |= name == "transpose" and {axis % rank for axis in args} == {rank - 2, rank - 1}
        if is_turned and len(self.layers[0].matrix.shape) == 2:
            return self._like(self.layers, is_stack=self.is_stack, transposed=not self.transposed)
        return None


def function_name(function: object) -> str:
    """A property's getter and setter are methods of the property."""
    return getattr(getattr(function, "__self__", function), "__name__", "")


def _is_write(function: object, name: str, args: Sequence[object]) -> bool:
    is_setter = getattr(function, "__name__", "") == "__set__"
    if name.startswith("requires_grad"):
        return (is_setter or name.endswith("_")) and all(args[1:])
    if is_setter:
        return name != "grad" and args[1] is not args[0]
    return name in _WRITES or (name.endswith("_") and not name.endswith("__"))


def _is_one_index(index: object) -> bool:
    return isinstance(index, int) or (isinstance(index, Tensor) and index.dim() == 0)


def _reader(handle: object, kind: str, *, transposed: bool = False) -> Multiplier | None:
    if not (isinstance(handle, WeightHandle) and handle.runs_layers and handle.transposed == transposed):
        return None
    return next((layer for layer in handle.layers if layer.matrix.layer.kind == kind), None)


def _run_layer(function: object, args: Sequence[Any], kwargs: Mapping[str, object]) -> Tensor | None:
    name = operator_name(function)
    if function is functional.embedding and len(args) > 1 and (layer := _reader(args[1], "embedding")):
        return None if kwargs.get("max_norm") else layer.product(args[0], None)
    if name.startswith("conv") and len(args) > 2 and not kwargs:
        layer = _reader(args[1], "conv_transpose" if "transpose" in name else "conv")
        return layer.product(args[0], args[2]) if layer and _has_geometry(layer, args[3:]) else None
    if (operands := product_operands(function, args, kwargs)) is None:
        return None
    x, handle, bias, transposed = operands
    if isinstance(x, WeightHandle) or not (layer := _reader(handle, "linear", transposed=transposed)):
        return None
    assert isinstance(handle, WeightHandle)
    if not handle.is_stack:
        return layer.product(x, bias)
    ends = kwargs.get("offs", args[2] if len(args) > 2 and transposed and bias is None else None)
    if isinstance(ends, Tensor):
        *runs, unrouted = x.tensor_split(ends.tolist())
        outputs = [layer.product(run, None) for layer, run in zip(handle.layers, runs, strict=True)]
        y = torch.cat([*outputs, unrouted.new_zeros(len(unrouted), outputs[0].shape[1])])
    elif x.dim() == 3 and len(x) == len(handle.layers):
        y = torch.stack([layer.product(rows, None) for layer, rows in zip(handle.layers, x, strict=True)])
    else:
        return None
    return y if bias is None else y + bias


def _has_geometry(layer: Multiplier, given: Sequence[Any]) -> bool:
    """Whether a convolution is called with the stride, padding and so on that its layer has."""
    count = len(layer.matrix.shape) - 2
    parameters = parameters_of(layer.node.target)[3:]
    values: list[Any] = [*given, *(parameter.default_value for parameter in parameters[len(given) :])]
    own = [argument(layer.node, parameter.name) for parameter in parameters]
    return all(
        a == b if isinstance(a, str) or isinstance(b, str) else per_axis(a, count) == per_axis(b, count)
        for a, b in zip(values, own, strict=True)
    )
