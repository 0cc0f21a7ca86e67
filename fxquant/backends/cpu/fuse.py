"""Merges neighbouring native nodes, so that values stay in registers and L1 and there are fewer steps."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace

import torch
from torch import Tensor, fx
from torch.fx.node import Argument

from fxquant.backends.cpu.nodes import OPERATOR, Kind, make_native, native, native_nodes, operator_of
from fxquant.ir.program import Program
from fxquant.ir.types import SAMPLES, rank_of, samples_of
from fxquant.kernels.elementwise import Map
from fxquant.kernels.image import Convolution, Pool
from fxquant.kernels.layout import C
from fxquant.kernels.linear import Epilogue, Linear, Lookup, Normalize
from fxquant.kernels.plan import Operator, PlanBuilder, View
from fxquant.kernels.rounding import Coding
from fxquant.kernels.weights import PackedMatrix

_LAYERS = (Linear, Convolution, Pool)  # these have an epilogue


def fuse(program: Program) -> None:
    merges = (_read_codes, _chain_norms, _fill_epilogues, _stack_siblings, _fill_prologues, _chain_maps)
    for step in (*merges, _take_curves):
        step(program)
        program.prune()
    for node, elementwise in native_nodes(program, Map):
        if rank_of(node) == 4 and any(
            isinstance(operator_of(user), (Convolution, Pool)) for user in node.users
        ):
            OPERATOR.set(node, replace(elementwise, channels_last=True))


def _sources(node: fx.Node) -> list[fx.Node]:
    """The arguments of a node that takes only tensors."""
    return [x for x in node.args if isinstance(x, fx.Node)]


def _private(node: fx.Node, kind: type[Kind]) -> Kind | None:
    """The operator of a node that has one user, if it is a `kind`."""
    operator = operator_of(node)
    return operator if isinstance(operator, kind) and len(node.users) == 1 else None


def _absorb(
    program: Program, node: fx.Node, absorbed: list[fx.Node], operator: Operator, *arguments: Argument
) -> None:
    make_native(node, operator, *arguments)
    for source in absorbed:
        program.graph.erase_node(source)


def _read_codes(program: Program) -> None:
    """Lets readers dequantize for themselves."""
    for node, step in native_nodes(program, Map):
        left, right = (_take_codes(node, index) for index in range(2))
        step = replace(step, left_coding=left or step.left_coding, right_coding=right or step.right_coding)
        OPERATOR.set(node, step)
    for node, pool in native_nodes(program, Pool):
        OPERATOR.set(node, replace(pool, input_coding=_take_codes(node, 0) or pool.input_coding))


def _take_codes(node: fx.Node, index: int) -> Coding | None:
    """Where an argument only dequantizes integers, puts those in its place and returns their grid."""
    source = node.args[index] if index < len(node.args) else None
    step = operator_of(source)
    coding = step.left_coding if isinstance(step, Map) else None
    if not (
        coding
        and isinstance(source, fx.Node)
        and step == Map(left_coding=coding)
        and coding.grid.format.is_integer
    ):
        return None
    node.update_arg(index, source.args[0])
    return coding


def _times(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    return b if a is None else a if b is None else a.float() * b.float()


def _chained(first: Normalize, then: Normalize) -> Normalize | None:
    if then.norm or first.factors:
        return None
    if first.hadamard:
        only_scales = then.bias is None and not then.hadamard
        late_weight = _times(first.late_weight, then.weight)
        return replace(first, late_weight=late_weight, factors=then.factors) if only_scales else None
    bias = None if first.bias is None else _times(first.bias, then.weight)
    if then.bias is not None:
        bias = then.bias if bias is None else bias.float() + then.bias.float()
    return replace(
        then, norm=first.norm, epsilon=first.epsilon, weight=_times(first.weight, then.weight), bias=bias
    )


def _chain_norms(program: Program) -> None:
    for node, then in native_nodes(program, Normalize):
        (source,) = _sources(node)
        if (first := _private(source, Normalize)) and (both := _chained(first, then)):
            _absorb(program, node, [source], both, *source.args)


def _same_shape(a: fx.Node, b: fx.Node) -> bool:
    return [sample.shape for sample in samples_of(a)] == [sample.shape for sample in samples_of(b)]


def _extended(
    layer: Linear | Convolution | Pool, has_residual: bool, step: Map, side: int
) -> Epilogue | None:
    """The layer's epilogue with an elementwise step added, if that fits its fixed order."""
    after = layer.after
    codings = (step.left_coding, step.right_coding)
    adds = step.combine == C.COMBINE_ADD
    if (step.multiplier, step.addend) != (1, 0) or step.combine not in (C.COMBINE_NONE, C.COMBINE_ADD):
        return None
    if any(coding and not coding.grid.format.is_integer for coding in (*codings, step.output_coding)):
        return None
    is_open = not (has_residual or after.regrid or after.last)
    if codings[side] != after.output_coding or (after.output_coding and not is_open):
        return None
    if after.output_coding:
        after = replace(after, regrid=after.output_coding)
    if adds:
        if has_residual or after.last:
            return None
        after = replace(after, residual_coding=codings[1 - side])
    if step.curve:
        is_gated = isinstance(layer, Linear) and layer.matrix.gated
        if is_open and not (adds or is_gated or after.first or after.regrid):
            after = replace(after, first=step.curve)
        elif step.curve.kind == C.CURVE_CLAMP and not after.last:
            after = replace(after, last=step.curve)
        else:
            return None
    return replace(after, output_coding=step.output_coding)


def _fill_epilogues(program: Program) -> None:
    shared = _shared_matrices(program)
    for node, step in native_nodes(program, Map):
        sources = _sources(node)
        if _fuse_gate(program, node, shared) or len(set(sources)) < len(sources):
            continue
        for side, source in sorted(enumerate(sources), key=lambda item: item[1], reverse=True):
            layer = operator_of(source)
            if not isinstance(layer, _LAYERS) or len(source.users) > 1:
                continue
            after = _extended(layer, len(source.args) > 1, step, side)
            if after and all(_same_shape(other, node) for other in sources):
                others = [other for other in sources if other is not source]
                _absorb(program, node, [source], replace(layer, after=after), *source.args, *others)
                break


def _shared_matrices(program: Program) -> set[PackedMatrix]:
    """Stacking one of these with another would store it twice. One that has its data is an earlier stage's."""
    uses = Counter(layer.matrix for _, layer in native_nodes(program, Linear))
    uses.update(table.matrix for _, table in native_nodes(program, Lookup))
    return {matrix for matrix, count in uses.items() if count > 1 or matrix.data is not None}


def _stack_key(node: fx.Node, layer: Linear, shared: set[PackedMatrix]) -> tuple[object, ...] | None:
    """Equal for layers that can run as one, their activation functions aside."""
    after = layer.after
    is_plain = len(node.args) == 1 and not (after.regrid or after.last or after.output_coding)
    if not is_plain or layer.matrix.gated or layer.matrix in shared:
        return None
    return node.args[0], layer.rounder, layer.input_coding, layer.matrix.storage


def _stacked(layers: list[Linear], gated: bool) -> Linear:
    parts = [part for layer in layers for part in layer.matrix.parts]
    names = [name for layer in layers for name in layer.matrix.names]
    matrix = PackedMatrix(parts, layers[0].matrix.storage, gated, names)
    bias = None
    if any(layer.after.bias is not None for layer in layers):
        biases = [
            torch.zeros(one.matrix.columns) if one.after.bias is None else one.after.bias for one in layers
        ]
        bias = torch.cat([part.float() for part in biases])
    return replace(layers[0], matrix=matrix, after=Epilogue(bias, layers[0].after.first))


def _fuse_gate(program: Program, node: fx.Node, shared: set[PackedMatrix]) -> bool:
    layers = {x: layer for x in _sources(node) if (layer := _private(x, Linear))}
    if operator_of(node) != Map(combine=C.COMBINE_MUL) or len(layers) != 2:
        return False
    gate, value = sorted(layers, key=lambda source: layers[source].after.first is None)
    key = _stack_key(gate, layers[gate], shared)
    if not key or key != _stack_key(value, layers[value], shared) or layers[value].after.first:
        return False
    if not _same_shape(gate, value):
        return False
    _absorb(program, node, [gate, value], _stacked([layers[gate], layers[value]], True), *gate.args)
    return True


@dataclass(frozen=True)
class Columns:
    """One layer's share of a stacked product."""

    start: int
    count: int

    def plan(self, builder: PlanBuilder, x: View) -> View:
        return x._replace(shape=(*x.shape[:-1], self.count), offset=x.offset + self.start)


def _stack_siblings(program: Program) -> None:
    shared = _shared_matrices(program)
    families: dict[tuple[object, ...], dict[fx.Node, Linear]] = {}
    for node, layer in native_nodes(program, Linear):
        if key := _stack_key(node, layer, shared):
            families.setdefault((*key, layer.after.first), {})[node] = layer
    for family in families.values():
        if len(family) == 1:
            continue
        first, start = next(iter(family)), 0
        stack = program.insert_before(first, native, *first.args)
        OPERATOR.set(stack, _stacked(list(family.values()), False))
        # Its width is not in these samples, but only the slices ever leave a partition.
        SAMPLES.set(stack, samples_of(first))
        for node, layer in family.items():
            make_native(node, Columns(start, layer.matrix.columns), stack)
            start += layer.matrix.columns


def _fill_prologues(program: Program) -> None:
    for node, norm in native_nodes(program, Normalize):
        layers = {user: layer for user in node.users if isinstance(layer := operator_of(user), Linear)}
        if len(layers) == len(node.users) and all(node not in user.args[1:] for user in layers):
            for user, layer in layers.items():
                make_native(user, replace(layer, before=norm), *node.args, *user.args[1:])


def _chain_maps(program: Program) -> None:
    for node, step in native_nodes(program, Map):
        source = _sources(node)[0]
        first = _private(source, Map)
        only_finishes = step == Map(curve=step.curve, output_coding=step.output_coding)
        if first and only_finishes and not first.output_coding and not (first.curve and step.curve):
            both = replace(first, curve=first.curve or step.curve, output_coding=step.output_coding)
            _absorb(program, node, [source], both, *source.args)


def _take_curves(program: Program) -> None:
    """An activation function joins the product that gates with it."""
    for node, step in native_nodes(program, Map):
        sources = _sources(node)
        is_product = step == Map(combine=C.COMBINE_MUL, output_coding=step.output_coding)
        for source, other in (sources, sources[::-1]) if is_product and len(set(sources)) == 2 else ():
            first = _private(source, Map)
            if first and first == Map(first.multiplier, first.addend, curve=first.curve):
                both = replace(step, multiplier=first.multiplier, addend=first.addend, first=first.curve)
                _absorb(program, node, [source], both, *source.args, other)
                break
