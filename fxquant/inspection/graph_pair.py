"""A frozen program beside the float model's."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from torch import Tensor, fx

from fxquant.analysis.integer_graph import keeps_grid, reader_of
from fxquant.analysis.operators import operator_names
from fxquant.calibration.gradients import run_results
from fxquant.inspection.pairs import Pair, Part, PartCall
from fxquant.inspection.reference_model import paired_layers, reference_program
from fxquant.ir import ops
from fxquant.ir.dataflow import CLAMPS, sole_user, value_users
from fxquant.ir.interpreter import Interpreter, Values
from fxquant.ir.layers import (
    CACHE,
    channel_axis,
    decode_weights,
    fake_quantizer_at,
    kind_of,
    layer_nodes,
    layer_of,
    plan_of,
    quantized_weight,
    weight_of,
)
from fxquant.ir.signature import DecoderInputs
from fxquant.ir.types import dtype_of, is_float, rank_of
from fxquant.models.module import ProgramModule
from fxquant.numerics.fitting import FakeQuantizer
from fxquant.numerics.tensor import QuantizedTensor


class GraphPair(Pair[list[Tensor]]):
    """Of a lowered model, the outputs are its kernels', and the layers those of the program that it came from."""

    def __init__(self, model: ProgramModule, reference: object, example: object) -> None:
        frozen = model.frozen_program()
        self.model, self.decoded = model, decode_weights(frozen.copy())
        self.reference, self.names, self.notes = reference_program(reference, example, self.decoded)
        self.is_causal = frozen.signature.is_causal_lm
        self.partners = paired_layers(self.reference, self.decoded)
        self.part_at: dict[fx.Node, Part] = {}  # for the nodes of both programs
        self.outputs: dict[fx.Node, FakeQuantizer | None] = {}
        self.named: dict[str, Part] = {}
        self.clamps: set[fx.Node] = set()  # each counts as part of what it follows
        packed = dict(zip(layer_nodes(self.decoded), layer_nodes(frozen), strict=True))
        for node, partner in self.partners.items():
            codes = quantized_weight(frozen, weight_of(packed[partner])) if kind_of(node) else None
            self._add_layer(node, partner, codes)
        self._add_caches()
        self._add_operators()
        self.parts = list(self.named.values())

    def _add_layer(self, node: fx.Node, partner: fx.Node, codes: QuantizedTensor | None) -> None:
        layer, plan = layer_of(node), plan_of(node)
        part = Part(layer.name, layer.kind, bool(codes or plan.output or plan.bias or any(plan.inputs)))
        part.weights = [(self.reference.weight(weight_of(node)), codes)] if codes else []
        part.rounding = fake_quantizer_at(self.decoded, partner.args[0]) if plan.input else None
        part.channel_axis = channel_axis(node)
        if plan.output:
            self._add_clamp(part, node)
            self.outputs[node] = self._output_rounding(partner)
        self.part_at[node] = self.part_at[partner] = self.named.setdefault(layer.name, part)

    def _add_caches(self) -> None:
        appends = {CACHE.of(node): node for node in self.reference.graph.nodes if CACHE.has(node)}
        for append in (node for node in self.decoded.graph.nodes if CACHE.get(node) in appends):
            reader = next((user for user in append.users if fake_quantizer_at(self.decoded, user)), None)
            if reader is not None:
                name = CACHE.of(append)
                self.named[name] = Part(name, "cache", True, rounding=fake_quantizer_at(self.decoded, reader))
                self.part_at[appends[name]] = self.part_at[reader] = self.named[name]

    def _add_operators(self) -> None:
        """One that takes codes and gives codes answers for its result's rounding, and its readers do not."""
        own = {name: node for node, name in operator_names(self.reference).items()}
        for partner, name in operator_names(self.decoded).items():
            node, rounding = own.get(name), self._output_rounding(partner)
            takes_codes = any(x.target is ops.dequantize for x in partner.all_input_nodes)
            if (
                node is None
                or rounding is None
                or not takes_codes
                or node in self.part_at
                or node in self.clamps
            ):
                continue
            name = self.names.get(node, name)
            axis = 1 - rank_of(node) if rank_of(node) > 3 else -1
            part = Part(name, "operator", True, rounding=rounding, channel_axis=axis)
            self.partners[node], self.outputs[node] = partner, rounding
            self._add_clamp(part, node)
            self.part_at[node] = self.part_at[partner] = self.named.setdefault(name, part)

    def _add_clamp(self, part: Part, node: fx.Node) -> None:
        if (clamp := sole_user(node)) is not None and clamp.target in CLAMPS:
            part.clamp = lambda y: Interpreter(self.reference, y.device).evaluate(clamp, {node: y})
            self.clamps.add(clamp)

    def _output_rounding(self, partner: fx.Node) -> FakeQuantizer | None:
        user = next(iter(value_users(partner)), partner)
        user = next(iter(value_users(user)), user) if user.target in CLAMPS else user
        return fake_quantizer_at(self.decoded, user) if user.target is not ops.dequantize else None

    def _writer(self, value: fx.Node) -> Part | None:
        """The part whose output's rounding the reference's `value` has, if any."""
        while value in self.clamps or (value.op == "call_function" and keeps_grid(value)):
            value = reader_of(value).all_input_nodes[0]
        return self.part_at[value] if self.outputs.get(value) else None

    def _rounds_operand(self, node: fx.Node, index: int, operand: fx.Node) -> bool:
        """Whether the rounding of this operand counts towards the node's own error."""
        writer = self._writer(operand)
        if self.part_at[node].kind == "operator":
            return writer is None
        return any(plan_of(node).inputs[index : index + 1]) and not (writer and writer.kind == "operator")

    def run_float(self, batch: list[Tensor], visit: Callable[[PartCall], Tensor]) -> Sequence[object]:
        def seen(node: fx.Node, value: Tensor, values: Values) -> Tensor:
            part = self.part_at.get(node)
            if part is None:
                return value
            if part.kind == "cache" and part.rounding:
                return visit(
                    PartCall(part, value, value, functools.partial(part.rounding.__call__, value.detach()))
                )
            x = values.get(node.all_input_nodes[0]) if is_float(node.args[0]) else None
            x = part.clamp(value) if part.kind == "operator" else x  # it is the result that is rounded
            return visit(PartCall(part, x, value, lambda: self._alone(node, values).to(value)))

        return run_results(self.reference, batch, seen)

    def _alone(self, node: fx.Node, values: Values) -> Tensor:
        partner, operands = self.partners[node], {}
        sources = [
            *zip(_spread(node.args), _spread(partner.args), strict=False),
            *((node.kwargs.get(k), v) for k, v in partner.kwargs.items()),
        ]
        for index, (ours, theirs) in enumerate(sources):
            if not (isinstance(ours, fx.Node) and isinstance(theirs, fx.Node)):
                continue
            if ours in values and self.decoded.constant(theirs) is None:
                x = values[ours]
                x = x.detach().to(self.decoded.device, dtype_of(theirs)) if isinstance(x, Tensor) else x
                is_rounded = self._rounds_operand(node, index, ours)
                rounding = fake_quantizer_at(self.decoded, theirs) if is_rounded else None
                operands[theirs] = rounding(x) if rounding else x
        y = Interpreter(self.decoded).evaluate(partner, operands)
        rounding = self.outputs.get(node)
        return rounding(self.part_at[node].clamp(y)) if rounding else y

    def run_quantized(self, batch: list[Tensor], visit: Callable[[Part, Tensor], None]) -> Sequence[object]:
        def seen(node: fx.Node, value: Tensor, _: Values) -> Tensor:
            if node in self.part_at:
                visit(self.part_at[node], value)
            return value

        outputs = run_results(self.decoded, batch, seen)
        return self._run_kernels(batch) if self.model.program.metadata.is_lowered else outputs

    def _run_kernels(self, batch: list[Tensor]) -> Sequence[object]:
        batch = [x.to(self.model.device) for x in batch]
        if not self.is_causal:
            return self.model.run_graph(batch)
        text = DecoderInputs.of(batch)
        return [
            self.model(
                text.input_ids,
                attention_mask=text.attention_mask,
                position_ids=text.position_ids,
                use_cache=False,
            ).logits
        ]


def _spread(arguments: Sequence[object]) -> list[object]:
    """With a list's items in its place, as for a concatenation."""
    return [
        item for argument in arguments for item in (argument if isinstance(argument, list) else [argument])
    ]
