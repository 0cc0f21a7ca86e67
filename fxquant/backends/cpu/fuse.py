"""Merges neighbouring native nodes, so that values stay in registers and L1 and there are fewer steps."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx

from fxquant.backends.cpu.nodes import OPERATOR, make_native, native, native_nodes, operator_of
from fxquant.ir.program import Program
from fxquant.ir.types import SAMPLES, rank_of, samples_of
from fxquant.kernels.elementwise import Map
from fxquant.kernels.image import Convolution, Pool
from fxquant.kernels.layout import C
from fxquant.kernels.linear import Epilogue, Linear, Lookup, Normalize
from fxquant.kernels.plan import Builder, View
from fxquant.kernels.weights import Matrix


def fuse(program: Program) -> None:
    for step in (_read_codes, _chain_norms, _fill_epilogues, _stack_siblings, _fill_prologues, _chain_maps):
        step(program)
        program.prune()
    for node in native_nodes(program, Map):
        if rank_of(node) == 4 and any(
            isinstance(operator_of(user), (Convolution, Pool)) for user in node.users
        ):
            OPERATOR.set(node, replace(operator_of(node), channels_last=True))


def _private(node: Any, kind: Any) -> Any:
    """The operator of a node that has one user, if it is a `kind`."""
    operator = operator_of(node)
    return operator if isinstance(operator, kind) and len(node.users) == 1 else None


def _absorb(program: Program, node: fx.Node, absorbed: list[fx.Node], operator: Any, *arguments: Any) -> None:
    make_native(node, operator, *arguments)
    for source in absorbed:
        program.graph.erase_node(source)


def _read_codes(program: Program) -> None:
    """Lets readers dequantize for themselves."""
    for node in native_nodes(program, (Map, Pool)):
        fields = ("input_coding",) if isinstance(operator_of(node), Pool) else ("left_coding", "right_coding")
        for index, (source, field) in enumerate(zip(node.args, fields, strict=False)):
            coding = getattr(operator_of(source), "left_coding", None)
            if coding and operator_of(source) == Map(left_coding=coding) and coding.grid.format.is_integer:
                OPERATOR.set(node, replace(operator_of(node), **{field: coding}))
                node.update_arg(index, source.args[0])


def _times(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    return b if a is None else a if b is None else a.float() * b.float()


def _chained(first: Normalize, then: Normalize) -> Normalize | None:
    if then.norm:
        return None
    if first.hadamard:
        is_gain = then.bias is None and not then.hadamard
        return replace(first, late_gain=_times(first.late_gain, then.gain)) if is_gain else None
    bias = None if first.bias is None else _times(first.bias, then.gain)
    if then.bias is not None:
        bias = then.bias if bias is None else bias.float() + then.bias.float()
    return replace(
        then, norm=first.norm, epsilon=first.epsilon, gain=_times(first.gain, then.gain), bias=bias
    )


def _chain_norms(program: Program) -> None:
    for node in native_nodes(program, Normalize):
        source = node.args[0]
        if (first := _private(source, Normalize)) and (both := _chained(first, operator_of(node))):
            _absorb(program, node, [source], both, *source.args)


def _same_shape(a: Any, b: Any) -> bool:
    return [sample.shape for sample in samples_of(a)] == [sample.shape for sample in samples_of(b)]


def _extended(layer: Any, has_residual: bool, step: Map, side: int) -> Epilogue | None:
    """The layer's epilogue with an elementwise step added, if that fits its fixed order."""
    after: Epilogue = layer.after
    codings = (step.left_coding, step.right_coding)
    adds = step.combine == C.COMBINE_ADD
    if (step.multiplier, step.addend) != (1, 0) or step.combine == C.COMBINE_MUL:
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
    for node in native_nodes(program, Map):
        if _fuse_gate(program, node, shared) or len(set(node.args)) < len(node.args):
            continue
        for side, source in sorted(enumerate(node.args), key=lambda item: item[1], reverse=True):
            layer = _private(source, (Linear, Convolution, Pool))
            others = [other for other in node.args if other is not source]
            if layer is None or not all(_same_shape(other, node) for other in node.args):
                continue
            if after := _extended(layer, len(source.args) > 1, operator_of(node), side):
                _absorb(program, node, [source], replace(layer, after=after), *source.args, *others)
                break


def _shared_matrices(program: Program) -> set[Matrix]:
    """Stacking one of these with another would store it twice. One that has its data is an earlier stage's."""
    uses = Counter(operator_of(node).matrix for node in native_nodes(program, (Linear, Lookup)))
    return {matrix for matrix, count in uses.items() if count > 1 or matrix.data is not None}


def _stack_key(node: fx.Node, shared: set[Matrix]) -> tuple[Any, ...] | None:
    """Equal for layers that can run as one, their activation functions aside."""
    layer = operator_of(node)
    after = layer.after
    is_plain = len(node.args) == 1 and not (after.regrid or after.last or after.output_coding)
    if not is_plain or layer.matrix.gated or layer.matrix in shared:
        return None
    return node.args[0], layer.rounder, layer.input_coding, layer.matrix.storage


def _stacked(layers: list[Linear], gated: bool) -> Linear:
    parts = [part for layer in layers for part in layer.matrix.parts]
    names = [name for layer in layers for name in layer.matrix.names]
    matrix = Matrix(parts, layers[0].matrix.storage, gated, names)
    bias = None
    if any(layer.after.bias is not None for layer in layers):
        biases = [
            torch.zeros(one.matrix.columns) if one.after.bias is None else one.after.bias for one in layers
        ]
        bias = torch.cat([part.float() for part in biases])
    return replace(layers[0], matrix=matrix, after=Epilogue(bias, layers[0].after.first))


def _fuse_gate(program: Program, node: Any, shared: set[Matrix]) -> bool:
    if operator_of(node) != Map(combine=C.COMBINE_MUL) or not all(_private(x, Linear) for x in node.args):
        return False
    gate, value = sorted(node.args, key=lambda source: operator_of(source).after.first is None)
    key = _stack_key(gate, shared)
    if gate is value or not key or key != _stack_key(value, shared) or operator_of(value).after.first:
        return False
    if not _same_shape(gate, value):
        return False
    _absorb(program, node, [gate, value], _stacked([operator_of(gate), operator_of(value)], True), *gate.args)
    return True


@dataclass(frozen=True)
class Columns:
    """One layer's share of a stacked product."""

    start: int
    count: int

    def plan(self, builder: Builder, x: View) -> View:
        return x._replace(shape=(*x.shape[:-1], self.count), offset=x.offset + self.start)


def _stack_siblings(program: Program) -> None:
    shared = _shared_matrices(program)
    families: dict[tuple[Any, ...], list[fx.Node]] = {}
    for node in native_nodes(program, Linear):
        if key := _stack_key(node, shared):
            families.setdefault((*key, operator_of(node).after.first), []).append(node)
    for family in (family for family in families.values() if len(family) > 1):
        layers = [operator_of(node) for node in family]
        stack, start = program.insert_before(family[0], native, *family[0].args), 0
        # Its width is not in these samples, but only the slices ever leave a stretch.
        OPERATOR.set(stack, _stacked(layers, False))
        SAMPLES.set(stack, samples_of(family[0]))
        for node, layer in zip(family, layers, strict=True):
            make_native(node, Columns(start, layer.matrix.columns), stack)
            start += layer.matrix.columns


def _fill_prologues(program: Program) -> None:
    for node in native_nodes(program, Normalize):
        users = list(node.users)
        if all(isinstance(operator_of(user), Linear) and node not in user.args[1:] for user in users):
            for user in users:
                make_native(
                    user, replace(operator_of(user), before=operator_of(node)), *node.args, *user.args[1:]
                )


def _chain_maps(program: Program) -> None:
    for node in native_nodes(program, Map):
        step, source = operator_of(node), node.args[0]
        first = _private(source, Map)
        only_finishes = step == Map(curve=step.curve, output_coding=step.output_coding)
        if first and only_finishes and not first.output_coding and not (first.curve and step.curve):
            both = replace(first, curve=first.curve or step.curve, output_coding=step.output_coding)
            _absorb(program, node, [source], both, *source.args)
