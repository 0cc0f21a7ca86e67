"""A program under construction. Each call is run on the probes as it is added, or folded if it is constant."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import onnx
import torch
from onnx import helper
from torch import Tensor, fx
from torch.fx.node import Argument

from fxquant.frontends.onnx.loading import STORED_TYPES
from fxquant.ir import onnx_ops
from fxquant.ir.annotations import MODULE
from fxquant.ir.ops import aten
from fxquant.ir.program import Origin, Program
from fxquant.ir.signature import Signature

CPU = torch.device("cpu")
# By operator type. A rule takes the builder and the node's inputs, and its attributes by keyword.
RULES: dict[str, Callable[..., Operand | list[Operand]]] = {}
Rule = TypeVar("Rule", bound="Callable[..., Operand | list[Operand]]")
Function = Callable[..., object]  # an operator, or arithmetic on sizes
# Larger constants are left to `canonicalize`, which keeps ties and knows where each weight came from.
_LARGEST_FOLDED = 4096
_NEVER_NEGATIVE = (operator.add, operator.mul, operator.floordiv, operator.mod, torch.sym_min)


class Declined(Exception):
    """A rule cannot take this form of its operator. The text completes "it has ..."."""


def rule(*op_types: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(op_types, function))
        return function

    return register


def require(condition: object, feature: str) -> None:
    if not condition:
        raise Declined(feature)


@dataclass(eq=False)
class Number:
    """A size, or another number that is known only at run time."""

    make_node: Callable[[], fx.Node]
    samples: tuple[float, ...]
    is_natural: bool = True  # never negative
    follows_data: bool = False  # it depends on the inputs' values, not only on their shapes

    @functools.cached_property
    def node(self) -> fx.Node:
        return self.make_node()


Size = int | Number
Dims = Sequence[Size | None]  # a result's sizes, with None for each that does not follow from the arguments


@dataclass(eq=False)
class Operand:
    """One of: a constant; `items`, a small integer tensor held number by number; the result of `node`."""

    samples: tuple[
        Any, ...
    ]  # at each probe: a tensor, but a kept node may also give a sequence, a map or text
    # Proven sizes. That two probes agree proves nothing, and the graph must hold at every size.
    dims: list[Size] = field(default_factory=list)
    node: fx.Node | None = None
    constant: Tensor | None = None
    origin: Origin | None = None
    items: list[Size] | None = None
    follows_data: bool = False
    shape_follows_data: bool = False
    rank_varies: bool = False  # it has fewer axes than `dims` where one of them is 1
    type: onnx.TypeProto | None = None  # of what is no tensor of numbers

    @property
    def is_tensor(self) -> bool:
        return self.type is None

    def onnx_type(self) -> onnx.TypeProto:
        return self.type or helper.make_tensor_type_proto(STORED_TYPES[self.dtype], [None] * self.rank)

    @property
    def dtype(self) -> torch.dtype:
        return self.samples[0].dtype

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def is_static(self) -> bool:
        return all(isinstance(size, int) for size in self.dims)


def is_natural(size: Size) -> bool:
    return size.is_natural if isinstance(size, Number) else size >= 0


class ProgramBuilder:
    def __init__(self, signature: Signature, opset: int) -> None:
        self.program = Program(fx.Graph(), {}, signature)
        self.placeholders = [
            self.program.graph.placeholder(f"input_{i}") for i in range(len(signature.inputs))
        ]
        self.end = self.program.graph.output([])
        self.opset, self.probes = opset, range(len(signature.probes))
        self.scope, self.output_count = "", 1  # of the ONNX node in hand
        first, second = signature.probes
        self.has_unprobed_size = any(first[name] == second[name] for name in first)

    @contextlib.contextmanager
    def part(self, name: str) -> Iterator[None]:
        """For one of several layers that a node holds."""
        scope, self.scope = self.scope, f"{self.scope}.{name}"
        yield
        self.scope = scope

    def constant(
        self,
        content: Tensor | float | Sequence[float],
        dtype: torch.dtype | None = None,
        origin: Origin | None = None,
    ) -> Operand:
        tensor = torch.as_tensor(content, dtype=dtype)
        return Operand(tuple(tensor for _ in self.probes), list(tensor.shape), constant=tensor, origin=origin)

    def result(
        self,
        node: fx.Node,
        samples: Sequence[Any],
        sources: Sequence[Operand | Number],
        dims: Dims | None = None,
    ) -> Operand:
        """The value of a new node. A size that `dims` does not give is read from the tensor when needed."""
        is_loose = any(s.shape_follows_data if isinstance(s, Operand) else s.follows_data for s in sources)
        value = Operand(tuple(samples), [], node, follows_data=any(source.follows_data for source in sources))
        value.shape_follows_data = is_loose
        if isinstance(samples[0], Tensor):
            require(len({sample.dim() for sample in samples}) == 1, "a result whose rank varies")
            for axis, size in enumerate(dims or [None] * samples[0].dim()):
                read = functools.partial(self.program.insert_after, node, aten.sym_size.int, node, axis)
                sizes = tuple(sample.shape[axis] for sample in samples)
                value.dims.append(Number(read, sizes, True, is_loose) if size is None else size)
        return value

    def add_node(self, target: Function, *args: object, **kwargs: object) -> fx.Node:
        keywords = {name: self.argument(value) for name, value in kwargs.items()}
        node = self.program.insert_before(self.end, target, *map(self.argument, args), **keywords)
        MODULE.set(node, self.scope)
        return node

    def argument(self, item: Any) -> Argument:
        if isinstance(item, (list, tuple)):
            return [self.argument(part) for part in item]
        if not isinstance(item, Operand):
            return item.node if isinstance(item, Number) else item
        if item.node is None and item.constant is not None:
            name = item.origin.names[0] if item.origin else f"{self.scope}_constant"
            node = self.program.add_weight(name, item.constant, item.origin)
            # Exporters merge equal weights and biases. Each user gets its own back, or no rewrite could change it.
            item.node = node if sum(size > 1 for size in item.constant.shape) > 1 else None
            return node
        if item.node is None and item.items is not None:
            parts = [
                self.add_node(aten.scalar_tensor.default, n, dtype=item.dtype, device=CPU) for n in item.items
            ]
            item.node = self.add_node(aten.stack.default, parts) if item.rank else parts[0]
            if item.rank > 1:
                item.node = self.add_node(aten.reshape.default, item.node, item.dims)
        return item.node

    def call(self, target: Function, *args: object, dims: Dims | None = None, **kwargs: object) -> Operand:
        (result,) = self.results(target, *args, dims=dims, **kwargs)
        return result

    def results(
        self, target: Function, *args: object, dims: Dims | None = None, **kwargs: object
    ) -> list[Operand]:
        """A call that may give several tensors."""
        sources = _sources(args)
        operands = [source for source in sources if isinstance(source, Operand)]
        constants = [x.constant for x in operands if x.constant is not None]
        is_constant = len(constants) == len(sources)
        first = _run(target, args, kwargs, 0)
        parts = [first] if isinstance(first, Tensor) else list(first)
        if is_constant and (
            target is aten.to.dtype or all(x.numel() <= _LARGEST_FOLDED for x in (*parts, *constants))
        ):
            largest = max(operands, key=lambda x: x.samples[0].numel(), default=None)
            return [
                self.constant(part.contiguous(), origin=largest.origin if largest else None) for part in parts
            ]
        samples = [first, *(first if is_constant else _run(target, args, kwargs, p) for p in self.probes[1:])]
        node = self.add_node(target, *args, **kwargs)
        is_static = len(operands) == len(sources) and all(x.is_static for x in operands)
        if isinstance(first, Tensor):
            if dims is None and torch.Tag.pointwise in getattr(target, "tags", ()):
                dims = broadcast([x.dims for x in operands])
            return [self.result(node, samples, sources, first.shape if is_static else dims)]
        return [
            self.result(
                self.add_node(operator.getitem, node, index),
                [sample[index] for sample in samples],
                sources,
                part.shape if is_static else dims,
            )
            for index, part in enumerate(parts)
        ]

    def like(self, target: Function, x: Operand, *args: object, **kwargs: object) -> Operand:
        """A call whose result has the shape of `x`."""
        return self.call(target, x, *args, dims=x.dims, **kwargs)

    def to(self, x: Operand, dtype: torch.dtype) -> Operand:
        return x if x.dtype is dtype else self.like(aten.to.dtype, x, dtype)

    def unless_idle(
        self, target: Function, stand_in: Function, x: Operand, sizes: Sequence[Size], dims: Dims
    ) -> Operand:
        """Passes drop a reshape or an expansion that does nothing at both probes. Where the probes cannot
        vouch for other inputs, it is written as `stand_in`, which they leave alone."""
        y = self.call(target, x, list(sizes), dims=dims)
        is_idle = all(a.shape == b.shape for a, b in zip(x.samples, y.samples, strict=True))
        if is_idle and y.node and y.dims != x.dims and (y.shape_follows_data or self.has_unprobed_size):
            y.node.target = stand_in
        return y

    def compute(self, function: Function, *numbers: Size) -> Size:
        """Arithmetic on sizes."""
        varying = [number for number in numbers if isinstance(number, Number)]
        if not varying:
            return _run(function, numbers, {}, 0)
        naturals = [is_natural(number) for number in numbers]
        return Number(
            functools.partial(self.add_node, function, *numbers),
            tuple(_run(function, numbers, {}, probe) for probe in self.probes),
            any(naturals) if function is torch.sym_max else function in _NEVER_NEGATIVE and all(naturals),
            any(number.follows_data for number in varying),
        )

    def product(self, sizes: Sequence[Size]) -> Size:
        fixed = math.prod(size for size in sizes if isinstance(size, int))
        factors: list[Size] = [size for size in sizes if isinstance(size, Number)]
        if fixed != 1 or not factors:
            factors.append(fixed)
        return functools.reduce(functools.partial(self.compute, operator.mul), factors)

    def from_items(self, items: Sequence[Size], shape: Sequence[Size], dtype: torch.dtype) -> Operand:
        samples = [
            torch.tensor(_sample(list(items), p), dtype=dtype).reshape(_sample(shape, p)) for p in self.probes
        ]
        varying = [item for item in items if isinstance(item, Number)]
        if not varying:
            return self.constant(samples[0])
        follows_data = any(item.follows_data for item in varying)
        return Operand(tuple(samples), list(shape), items=list(items), follows_data=follows_data)

    def numbers(self, x: Operand | list[int]) -> list[Any]:
        """The entries of an attribute or of a small tensor: ints or floats, and a `Number` for each that varies."""
        if not isinstance(x, Operand):
            return list(x)
        if x.constant is not None or x.items is not None:
            return list(x.items or x.samples[0].flatten().tolist())
        count = x.samples[0].numel()
        require(
            x.is_static or (count == x.samples[1].numel() and not x.shape_follows_data), "a shape of any rank"
        )
        flat = self.call(aten.reshape.default, x, [count]) if x.rank > 1 else x
        parts = [self.call(aten.select.int, flat, 0, index) for index in range(count)] if x.rank else [x]
        return [self._item(part) for part in parts]

    def _item(self, x: Operand) -> Number:
        samples = tuple(sample.item() for sample in x.samples)
        node = self.add_node(onnx_ops.item, x, json.dumps(samples))
        return Number(lambda: node, samples, False, x.follows_data)

    def fixed(self, x: Operand | list[int], what: str) -> list[Any]:
        require(not isinstance(x, Operand) or x.constant is not None, f"{what} computed at run time")
        return self.numbers(x)

    def loosened(self, x: Operand) -> Operand:
        """The same value, as one whose sizes depend on the data."""
        assert x.node is not None
        loose = self.result(x.node, x.samples, [dataclasses.replace(x, shape_follows_data=True)])
        return dataclasses.replace(loose, rank_varies=x.rank_varies, type=x.type)


def broadcast(shapes: Sequence[Sequence[Size]]) -> list[Size | None]:
    dims: list[Size | None] = []
    for axis in range(-max(map(len, shapes)), 0):
        sizes = {shape[axis] for shape in shapes if len(shape) >= -axis} - {1}
        fixed = [size for size in sizes if isinstance(size, int)]
        dims.append(fixed[0] if fixed else None if len(sizes) > 1 else next(iter(sizes), 1))
    return dims


def _sources(item: object) -> list[Operand | Number]:
    if isinstance(item, (list, tuple)):
        return [source for part in item for source in _sources(part)]
    return [item] if isinstance(item, (Operand, Number)) else []


def _sample(item: object, probe: int) -> Any:
    if isinstance(item, (list, tuple)):
        return [_sample(part, probe) for part in item]
    return item.samples[probe] if isinstance(item, (Operand, Number)) else item


def _run(target: Function, args: Sequence[object], kwargs: dict[str, object], probe: int) -> Any:
    return target(*_sample(args, probe), **kwargs)
