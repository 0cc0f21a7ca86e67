"""Makes one launch of each run of operators between layers: a residual sum with its norm, or an activation with its
gate; then constant factors and shifts; then a Hadamard transform."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor, fx, nn

from fxquant import triton_kernels
from fxquant.analysis.casts import holds_floats, mark_roundings, uncast
from fxquant.analysis.rows import Norm, find_norm, row_vector
from fxquant.backends.gpu import fusion, trials
from fxquant.backends.lowering import strides
from fxquant.ir import ops
from fxquant.ir.dataflow import sole_user
from fxquant.ir.ops import aten
from fxquant.ir.program import Program, argument
from fxquant.ir.types import dtype_of, rank_of, same_type, shape_of
from fxquant.models.module_state import compute_dtypes

_WIDEST = 16384  # of a norm or a transform's block, which a kernel holds in registers
_MUL, _ADD = aten.mul.Tensor, aten.add.Tensor
_FIRST = (
    aten.rms_norm.default,
    aten.layer_norm.default,
    aten.silu.default,
    aten.gelu.default,
    _MUL,
    ops.hadamard,
)


class _Settings(NamedTuple):
    dtype: torch.dtype
    activation: str | None = None
    norm: str | None = None
    epsilon: float = 0.0
    block: int = 1


class FusedRows(nn.Module):
    scale: Tensor | None
    shift: Tensor | None

    def __init__(self, settings: _Settings, scale: Tensor | None, shift: Tensor | None) -> None:
        super().__init__()
        self.settings = settings
        self.register_buffer("scale", scale)
        self.register_buffer("shift", shift)

    def extra_repr(self) -> str:
        _, activation, norm, _, block = self.settings
        return ", ".join(filter(None, (activation, norm and f"{norm} norm", "hadamard" * (block > 1))))

    def forward(self, x: Tensor, other: Tensor | None = None) -> list[Tensor]:
        from fxquant.triton_kernels.rows import transform

        return transform(x, other, self.scale, self.shift, **self.settings._asdict())


class _Run:
    """The longest run that starts at a node. Only its last node has other readers, and a sum under its norm."""

    def __init__(self, program: Program, first: fx.Node) -> None:
        self.program = program
        self.nodes: list[fx.Node] = []
        self.settings = _Settings(dtype_of(first))
        self.scale: Tensor | None = None
        self.shift: Tensor | None = None
        self.inputs = [uncast(x) for x in first.all_input_nodes if program.constant(uncast(x)) is None][:1]
        self.sums: list[fx.Node] = []
        if not self.inputs or not (self._takes_first(first) or self._takes(first, self.inputs[0])):
            return
        self.nodes.append(first)
        while (node := sole_user(self.nodes[-1])) and self._takes(node, uncast(self.nodes[-1])):
            self.nodes.append(node)
        self.settings = self.settings._replace(dtype=dtype_of(self.nodes[-1]))
        if self.settings.norm:
            self._take_sum()

    @property
    def saves_launches(self) -> bool:
        settings = self.settings
        is_long = len(self.nodes) + len(self.sums) > 1
        return settings.block > 1 or (is_long and bool(settings.norm or settings.activation))

    def _takes_first(self, node: fx.Node) -> bool:
        if node.target is aten.silu.default:
            self.settings = self.settings._replace(activation="silu")
        elif node.target is aten.gelu.default:
            is_exact = argument(node, "approximate") == "none"
            self.settings = self.settings._replace(activation="gelu" if is_exact else "gelu_tanh")
        elif (norm := find_norm(self.program, node)) and (shape_of(node)[-1] or 0) <= _WIDEST:
            self._take_norm(norm)
        else:
            return False
        return True

    def _take_norm(self, norm: Norm) -> None:
        self.settings = self.settings._replace(norm="rms" if norm.is_rms else "layer", epsilon=norm.epsilon)
        self.scale, self.shift = (
            None if x is None else x.float().contiguous() for x in (norm.weight, norm.bias)
        )

    def _takes(self, node: fx.Node, last: fx.Node) -> bool:
        if node.op == "output":
            return False
        if uncast(node) is not node:
            return True
        if self.settings.block > 1 or node.kwargs or not holds_floats(node):
            return False
        if node.target is ops.hadamard:
            if (block := argument(node, "block")) & (block - 1) or block > _WIDEST:
                return False
            self.settings = self.settings._replace(block=block)
            return True
        if node.target not in (_MUL, _ADD) or len(node.all_input_nodes) != 2:
            return False
        x, other = sorted(node.all_input_nodes, key=lambda operand: uncast(operand) is not last)
        if (vector := row_vector(self.program, node, x, other)) is not None:
            self._take_vector(vector.float(), is_factor=node.target is _MUL)
            return True
        is_ungated = self.settings.activation and len(self.inputs) == 1 and self.shift is None
        if node.target is _MUL and is_ungated and same_type(x, other):
            self.inputs.append(other)
            return True
        return False

    def _take_vector(self, vector: Tensor, is_factor: bool) -> None:
        if is_factor:
            self.scale = vector.contiguous() if self.scale is None else self.scale * vector
            self.shift = None if self.shift is None else self.shift * vector
        else:
            self.shift = vector.contiguous() if self.shift is None else self.shift + vector

    def _take_sum(self) -> None:
        (total,) = self.inputs
        if total.target is not _ADD or total.kwargs or len(parts := total.all_input_nodes) != 2:
            return
        if all(same_type(part, total) for part in parts):
            self.inputs, self.sums = parts, [total]


def select(program: Program) -> None:
    """It goes before the layers are replaced, which tell it what types the model computes in."""
    mark_roundings(program, compute_dtypes(program))
    taken: set[fx.Node] = set()
    # The kernel's results are contiguous, whatever its inputs are.
    seen = {strides.base_of(x) for reader, x in strides.seen_values(program) if reader.op != "output"}
    for node in program.calls(*_FIRST):
        if node in taken or not _has_rows(node):
            continue
        run = _Run(program, node)
        if run.saves_launches and seen.isdisjoint([*run.nodes, *run.sums]) and _fuse(program, run):
            taken.update(run.nodes)
    program.prune()


def _has_rows(node: fx.Node) -> bool:
    """An image's activations may lie with their channels last, and the kernel would have to copy them."""
    if not (holds_floats(node) and rank_of(node) and shape_of(node)[-1]):
        return False
    return rank_of(node) < 4 or node.target not in (aten.silu.default, aten.gelu.default)


def _fuse(program: Program, run: _Run) -> bool:
    module, outputs = FusedRows(run.settings, run.scale, run.shift), [run.nodes[-1], *run.sums]

    def agrees() -> bool:
        values = fusion.values_for(run.inputs, program.device, {})
        return all(
            map(trials.is_close, module(*values), fusion.original(program, run.inputs, outputs)(*values))
        )

    types = tuple((shape_of(x)[-1], dtype_of(x)) for x in run.inputs)
    variant = (run.settings, types, run.scale is None, run.shift is None)
    if works := triton_kernels.works("for norms and activations", program.device, variant, agrees):
        fusion.install(program, module, tuple(run.inputs), outputs)
    return works
