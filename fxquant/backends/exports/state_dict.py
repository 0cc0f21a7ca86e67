"""A frozen program in the original model's terms, for formats whose consumers rebuild the architecture."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NoReturn

import torch
from torch import Tensor, fx

from fxquant.config.fields import JsonObject
from fxquant.errors import ExportError
from fxquant.ir import ops
from fxquant.ir.annotations import module_of
from fxquant.ir.layers import LAYER, layer_of, quantized_weight
from fxquant.ir.program import Origin, Program
from fxquant.ir.types import dtype_of
from fxquant.models.side_files import public_fields
from fxquant.numerics.tensor import QuantizedTensor

_VALUES_AT_ONCE = 1 << 20
_PARAMETER_READERS = (ops.quantize, ops.dequantize, ops.fake_quantize, ops.dequantize_weight)


@dataclass(frozen=True, eq=False)
class Weight:
    """`value` is as the graph reads it: a layer's is [outputs, inputs], whatever the module's own layout."""

    value: Tensor | QuantizedTensor
    dtype: torch.dtype
    origin: Origin
    users: tuple[fx.Node, ...]

    @staticmethod
    def carried(name: str, value: Tensor) -> Weight:
        return Weight(value.cpu(), value.dtype, Origin((name,)), ())

    def pieces(self) -> Iterator[Tensor]:
        """Runs of its rows, laid out as `value` is, with the values of the original parameter."""
        if isinstance(self.value, QuantizedTensor):
            pieces: Iterable[Tensor] = (piece.dequantize(self.dtype) for piece in self.value.pieces())
        else:
            rows = torch.atleast_1d(self.value)
            pieces = rows.split(max(_VALUES_AT_ONCE * len(rows) // max(rows.numel(), 1), 1))
        return (piece - self.origin.offset if self.origin.offset else piece for piece in pieces)

    def floats(self) -> Tensor:
        return self.value.dequantize(self.dtype) if isinstance(self.value, QuantizedTensor) else self.value

    def as_original(self) -> Tensor:
        """Float values in the layout and the meaning of the original parameter."""
        value = self.floats() - self.origin.offset if self.origin.offset else self.floats()
        return value.mT if self.origin.transposed else value


def hugging_face_config(program: Program, format: str) -> JsonObject:
    if program.metadata.hf_config is not None and program.metadata.library:
        raise ExportError(
            f"The consumers of {format} rebuild a bare transformers architecture, and this model has "
            f"{program.metadata.library}' modules around it. Pass fq.quantize the float model's hub name or folder "
            "instead, export it to ONNX, or use fq.save."
        )
    if program.metadata.hf_config is None:
        raise ExportError(
            f"The consumers of {format} rebuild a transformers architecture, and this is no transformers "
            "model. Export it to ONNX, or use fq.save."
        )
    return dict(public_fields(copy.deepcopy(program.metadata.hf_config)))


def original_weights(program: Program, format: str) -> dict[str, Weight]:
    """The weights by their state_dict names; tied names share one object. Refuses what has no place there."""
    for node in program.calls(ops.hadamard):
        refuse_rewrite(format, f"the online rotation in {_module(node)}")
    for node in program.calls(ops.kronecker):
        refuse_rewrite(format, f"the learned transform in {_module(node)}")
    own: dict[str, Weight] = {}
    tied: dict[str, Weight] = {}
    for node in sorted(program.graph.find_nodes(op="get_attr"), key=lambda node: min(node.users)):
        origin = program.origin(node)
        if program.constant(node) is None or (origin and origin.part is not None and not origin.is_parameter):
            continue
        if origin is None:
            if foreign := [user for user in node.users if user.target not in _PARAMETER_READERS]:
                refuse_rewrite(format, f"a scale or bias that was added in {_module(foreign[0])}")
            continue
        if origin.part is not None:
            raise ExportError(
                f"The graph holds only a piece or a function of {origin.names[0]}, so {format} cannot be "
                "written. Export this model to ONNX, or use fq.save."
            )
        weight = _weight(program, node, origin)
        modules = {layer_of(user).name if LAYER.has(user) else module_of(user) for user in weight.users}
        # Where a tie was undone, both halves have all the names. Each goes to the module that reads it.
        for name in [name for name in origin.names if name.rpartition(".")[0] in modules] or origin.names:
            earlier = own.setdefault(name, weight)
            if earlier is not weight and not torch.equal(earlier.as_original(), weight.as_original()):
                refuse_rewrite(format, f"two different versions of {name}")
        tied |= dict.fromkeys(origin.names, weight)
    return tied | own


def refuse_rewrite(format: str, what: str) -> NoReturn:
    raise ExportError(
        f"{format} cannot hold {what}: its consumers run the original architecture. Quantize again with "
        f"target={format!r}, which uses only rewrites that fold into the weights, or export to ONNX."
    )


def _module(node: fx.Node) -> str:
    return module_of(node) or "the model"


def _weight(program: Program, node: fx.Node, origin: Origin) -> Weight:
    reader = next(iter(node.users))
    if (codes := quantized_weight(program, reader)) is not None:
        return Weight(codes.to("cpu"), dtype_of(reader), origin, tuple(reader.users))
    value = program.weight(node).detach().cpu()
    return Weight(value, value.dtype, origin, tuple(node.users))
