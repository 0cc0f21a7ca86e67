"""A frozen program beside its float twin."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx

from fxquant.inspection.gradients import Values, run_visiting
from fxquant.inspection.pairs import Pair, Part, PartCall, Rounding
from fxquant.inspection.reference_model import paired_layers
from fxquant.ir.dataflow import CLAMPS, sole_user, value_users
from fxquant.ir.interpreter import evaluate
from fxquant.ir.layers import (
    CACHE,
    channel_axis,
    kind_of,
    layer_nodes,
    layer_of,
    plan_of,
    quantized_weight,
    weight_of,
)
from fxquant.ir.program import Program
from fxquant.ir.types import dtype_of, is_float

Runner = Callable[[list[Tensor]], Sequence[Any]]


class GraphPair(Pair):
    def __init__(
        self, twin: Program, frozen: Program | None, decoded: Program | None, lowered: Runner | None
    ) -> None:
        """`decoded` is `frozen` with its weights unpacked. Without them only the outputs of `lowered` are seen."""
        self.twin, self.decoded, self.lowered = twin, decoded, lowered
        self.is_causal = twin.signature.is_causal_lm
        self.partners: dict[fx.Node, fx.Node] = {}
        self.part_at: dict[fx.Node, Part] = {}  # for the nodes of both programs
        self.outputs: dict[fx.Node, Rounding | None] = {}
        self.named: dict[str, Part] = {}
        if frozen is not None and decoded is not None:
            packed = dict(zip(layer_nodes(decoded), layer_nodes(frozen), strict=True))
            for node, partner in paired_layers(twin, decoded).items():
                codes = quantized_weight(frozen, weight_of(packed[partner])) if kind_of(node) else None
                self._add_layer(decoded, node, partner, codes)
            self._add_caches(decoded)
        self.parts = list(self.named.values())

    def _add_layer(self, decoded: Program, node: fx.Node, partner: fx.Node, codes: Any) -> None:
        layer, plan = layer_of(node), plan_of(node)
        part = Part(layer.name, layer.kind, bool(codes or plan.output or plan.bias or any(plan.inputs)))
        part.weights = [(self.twin.weight(weight_of(node)), codes)] if codes else []
        part.rounding = Rounding.at(decoded, partner.args[0]) if plan.input else None
        part.channel_axis = channel_axis(node)
        if plan.output:
            if (clamp := sole_user(node)) is not None and clamp.target in CLAMPS:
                part.clamp = lambda y: evaluate(self.twin, clamp, {node: y}, y.device)
            user = next(iter(value_users(partner)), partner)
            user = next(iter(value_users(user)), user) if user.target in CLAMPS else user
            self.outputs[node] = Rounding.at(decoded, user)
        self.partners[node] = partner
        self.part_at[node] = self.part_at[partner] = self.named.setdefault(layer.name, part)

    def _add_caches(self, decoded: Program) -> None:
        appends = {CACHE.of(node): node for node in self.twin.graph.nodes if CACHE.has(node)}
        for append in (node for node in decoded.graph.nodes if CACHE.get(node) in appends):
            reader = next((user for user in append.users if Rounding.at(decoded, user)), None)
            if reader is not None:
                name = CACHE.of(append)
                self.named[name] = Part(name, "cache", True, rounding=Rounding.at(decoded, reader))
                self.part_at[appends[name]] = self.part_at[reader] = self.named[name]

    def samples(self, batch: list[Tensor]) -> int:
        return len(batch[0]) if batch[0].dim() else 1

    def run_float(self, batch: list[Tensor], visit: Callable[[PartCall], Tensor]) -> Sequence[Any]:
        def seen(node: fx.Node, value: Any, values: Values) -> Any:
            part = self.part_at.get(node)
            if part is None:
                return value
            if part.kind == "cache" and part.rounding:
                return visit(
                    PartCall(part, value, value, functools.partial(part.rounding.__call__, value.detach()))
                )
            x = values.get(node.args[0]) if is_float(node.args[0]) else None  # type: ignore[arg-type]
            return visit(PartCall(part, x, value, lambda: self._alone(node, values).to(value.dtype)))

        return run_visiting(self.twin, batch, seen)

    def _alone(self, node: fx.Node, values: Values) -> Tensor:
        assert self.decoded is not None
        partner, quantizers, operands = self.partners[node], plan_of(node).inputs, {}
        sources = [
            *zip(node.args, partner.args, strict=False),
            *((node.kwargs.get(k), v) for k, v in partner.kwargs.items()),
        ]
        for index, (ours, theirs) in enumerate(sources):
            if isinstance(ours, fx.Node) and ours in values and self.decoded.constant(theirs) is None:
                x = values[ours]
                x = x.detach().to(dtype_of(theirs)) if isinstance(x, Tensor) else x
                rounding = Rounding.at(self.decoded, theirs) if any(quantizers[index : index + 1]) else None
                operands[theirs] = rounding(x) if rounding else x
        y = evaluate(self.decoded, partner, operands, self.decoded.device)  # type: ignore[arg-type]
        rounding = self.outputs.get(node)
        return rounding(self.part_at[node].clamp(y)) if rounding else y

    def run_quantized(self, batch: list[Tensor], visit: Callable[[Part, Tensor], None]) -> Sequence[Any]:
        def seen(node: fx.Node, value: Any, _: Values) -> Any:
            if node in self.part_at:
                visit(self.part_at[node], value)
            return value

        outputs = run_visiting(self.decoded, batch, seen) if self.decoded else []
        return self.lowered(batch) if self.lowered else outputs
