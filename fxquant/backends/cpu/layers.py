"""Chooses a kernel for each quantized layer, or records why there is none."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import fx

from fxquant.analysis.casts import holds_floats
from fxquant.backends.cpu.nodes import make_native, operator_of, pair
from fxquant.backends.lowering import codes_name, constant_of, record, rounded_input
from fxquant.ir import ops
from fxquant.ir.layers import bias_of, quantized_weight, weight_of
from fxquant.ir.ops import aten
from fxquant.ir.program import Program, argument
from fxquant.ir.types import dtype_of, infer_node, rank_of, shape_of
from fxquant.kernels.build import Library
from fxquant.kernels.experts import Experts, ExpertStack, Route
from fxquant.kernels.image import Convolution, Pool, Window
from fxquant.kernels.layout import C
from fxquant.kernels.linear import Epilogue, Gather, Linear, Lookup, integer_block, internal_rounder
from fxquant.kernels.rounding import Coding, Rounder
from fxquant.kernels.weights import PackedMatrix, UnsupportedError
from fxquant.numerics.tensor import QuantizedTensor

_LAYOUT_OPS = (aten.reshape.default, aten.flatten.using_ints, aten.transpose.int, aten.permute.default)
Matrices = dict[tuple[object, ...], PackedMatrix]


def select(program: Program, library: Library, matrices: Matrices, *, round_activations: bool) -> None:
    chooser = _KernelChooser(program, library, matrices, round_activations)
    kernels: dict[object, Callable[[fx.Node, QuantizedTensor], str]] = {
        aten.linear.default: chooser.linear,
        aten.conv1d.default: chooser.convolution,
        aten.conv2d.default: chooser.convolution,
        aten.embedding.default: chooser.embedding,
        ops.expert_linear: chooser.experts,
    }
    for node in program.calls(*kernels):
        weight = quantized_weight(program, weight_of(node))
        if weight is None:
            _select_float_embedding(program, node)
            continue
        try:
            if not holds_floats(node):
                raise UnsupportedError(f"no kernel computes in {dtype_of(node)}")
            detail = kernels[node.target](node, weight)
        except UnsupportedError as reason:
            record(program, node, "simulation", str(reason))
        else:
            record(program, node, "kernel", f"{library.name}: {weight.grid.describe()}{detail}")
    program.prune()


def dense_indices(
    program: Program, place: fx.Node, indices: fx.Node, dtype: torch.dtype = torch.int64
) -> fx.Node:
    if dtype_of(indices) is not dtype:
        indices = program.insert_before(place, aten.to.dtype, indices, dtype)
    elif operator_of(indices) and isinstance(operator_of(indices.args[0]), Route):
        return indices
    return infer_node(program, program.insert_before(place, aten.contiguous.default, indices))


def _select_float_embedding(program: Program, node: fx.Node) -> None:
    """It needs no kernel, but left to PyTorch it would cost a call of its own."""
    if node.target is aten.embedding.default:
        table, indices = weight_of(node), argument(node, "indices")
        if dtype_of(table) is torch.float32 and program.constant(table) is not None:
            make_native(node, Gather(), table, dense_indices(program, node, indices))


class _Activations(NamedTuple):
    source: fx.Node  # what the kernel reads
    note: str  # for the report
    rounder: Rounder | None = None  # how it rounds floats
    coding: Coding | None = None  # or the grid of the codes that it reads


class _KernelChooser:
    """Each method makes a layer native and returns a note on its activations, or raises UnsupportedError."""

    def __init__(
        self, program: Program, library: Library, matrices: Matrices, round_activations: bool
    ) -> None:
        self.program = program
        self.library = library
        self.round_activations = round_activations
        self.matrices = matrices

    def matrix(self, node: fx.Node, weight: QuantizedTensor) -> PackedMatrix:
        """Layers that share a weight, as a tied head and embedding do, share its packed form."""
        key = (weight.grid, weight.shape, *(part.target for part in weight_of(node).all_input_nodes))
        if key not in self.matrices:
            self.matrices[key] = PackedMatrix.of(weight, codes_name(node))
        return self.matrices[key]

    def epilogue(self, node: fx.Node, columns: int) -> Epilogue:
        bias = constant_of(self.program, bias_of(node))
        if bias_of(node) is not None and (bias is None or bias.shape != (columns,)):
            raise UnsupportedError("its bias is not a constant vector")
        return Epilogue(bias)

    def activations(self, x: fx.Node, matrix: PackedMatrix) -> _Activations:
        rounded, depth = rounded_input(self.program, x), matrix.storage.depth
        if rounded is not None:
            note = f" x {rounded.grid.describe()}"
            coding = None if rounded.params is None else Coding.of(rounded.grid, rounded.params)
            if rounded.params is None:
                rounder = Rounder.dynamic(rounded.grid, rank_of(x), depth)
            else:
                rounder = Rounder.static(coding, depth) if coding else None
            if rounder and rounded.floats is not None and holds_floats(rounded.floats):
                return _Activations(rounded.floats, note, rounder)
            if (
                coding
                and rounded.codes is not None
                and coding.grid.format.is_integer
                and integer_block(matrix)
            ):
                return _Activations(rounded.codes, note, coding=coding)
        rounder, note = self.internal_rounding(x, matrix)
        return _Activations(x, note, rounder)

    def internal_rounding(self, x: fx.Node, matrix: PackedMatrix) -> tuple[Rounder | None, str]:
        """For floats that the kernel takes as they come. Those on a grid already are not rounded again."""
        while x.target in _LAYOUT_OPS:
            x = x.all_input_nodes[0]
        if rounded := rounded_input(self.program, x):
            return None, f" x {rounded.grid.describe()}, rounded before the kernel"
        rounder = internal_rounder(matrix)
        if self.round_activations and integer_block(matrix, rounder):
            return rounder, f", rounding its input to {rounder.grid.describe()}"
        return None, ""

    def linear(self, node: fx.Node, weight: QuantizedTensor) -> str:
        if len(weight.shape) != 2:
            raise UnsupportedError("its weight is not a matrix")
        matrix, after = self.matrix(node, weight), self.epilogue(node, weight.shape[0])
        source, note, rounder, coding = self.activations(node.all_input_nodes[0], matrix)
        make_native(node, Linear(matrix, rounder=rounder, input_coding=coding, after=after), source)
        return note

    def embedding(self, node: fx.Node, weight: QuantizedTensor) -> str:
        lookup = Lookup(self.matrix(node, weight))
        make_native(node, lookup, dense_indices(self.program, node, argument(node, "indices")))
        return ""

    def convolution(self, node: fx.Node, weight: QuantizedTensor) -> str:
        x, groups, rank = node.all_input_nodes[0], argument(node, "groups"), len(weight.shape)
        geometry = (
            pair(argument(node, "stride")),
            pair(argument(node, "padding")),
            pair(argument(node, "dilation")),
        )
        if rank_of(x) != rank or not all(isinstance(size, int) for sizes in geometry for size in sizes):
            raise UnsupportedError("its input has no batch axis, or its window varies")
        window, after = Window(pair(weight.shape[2:]), *geometry), self.epilogue(node, weight.shape[0])
        if rank == 3:
            window = window.along_width()
        rounded = rounded_input(self.program, x)
        coding = Coding.of(rounded.grid, rounded.params) if rounded and rounded.params else None
        coding = coding if coding and coding.grid.format.is_integer else None
        if groups > 1 and groups == weight.shape[0] == shape_of(x)[1]:
            taps = weight.dequantize().reshape(groups, *window.kernel).permute(1, 2, 0).contiguous()
            source = rounded.codes if rounded and coding else x
            make_native(node, Pool(C.POOL_DEPTHWISE, window, taps, coding, after), source)
            return ", depthwise in float32"
        if groups > 1:
            raise UnsupportedError("the only grouped convolution that has a kernel is depthwise")
        matrix = self.matrix(node, weight)
        if rounded and coding and integer_block(matrix):
            make_native(node, Convolution(matrix, window, coding, after), rounded.codes)
            return f" x {coding.grid.describe()}"
        rounder, note = self.internal_rounding(x, matrix)
        make_native(node, Convolution(matrix, window, None, after, rounder), x)
        return note

    def experts(self, node: fx.Node, weight: QuantizedTensor) -> str:
        stack = ExpertStack(self.library, weight, codes_name(node))
        source, note, rounder, coding = self.activations(node.all_input_nodes[0], stack.matrices[0])
        make_native(node, Experts(stack, rounder, coding), source, argument(node, "ends"))
        return note
