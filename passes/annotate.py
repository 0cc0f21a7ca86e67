"""Writes the model's plan into the graph: each layer gets its name, its role and its quantizers."""

from __future__ import annotations

from torch import fx

from fxquant.analysis.layer_table import named_caches, table_of
from fxquant.analysis.layers import find_layers
from fxquant.analysis.planning import settle
from fxquant.errors import PassError
from fxquant.ir.layers import (
    CACHE,
    LAYER,
    LAYER_OPS,
    PLAN,
    SCALE_GROUP,
    LayerPlan,
    Quantizer,
    layer_of,
    plan_of,
    weight_of,
)
from fxquant.ir.program import Program
from fxquant.ir.runner import Context, Pass
from fxquant.ir.types import infer_node


class Annotate(Pass):
    """Plans the program as a whole model, unless the context has the plan of a model that it is part of."""

    name = "annotate"

    def run(self, program: Program, context: Context) -> None:
        table, layers = context.table, find_layers(program)
        if table is None:
            table = settle(table_of([program]), context.config)
            program.events += table.events
        for node, entry in zip(layers, table.look_up(layer.name for layer in layers.values()), strict=True):
            if entry is None:
                raise PassError(f"The model's plan lacks the layer {layers[node].name!r}.")
            if entry.weight is not None or entry.is_quantized:
                LAYER.set(node, entry.layer)
                PLAN.set(node, entry.plan)
                if entry.scale_group is not None:
                    SCALE_GROUP.set(node, entry.scale_group)
        quantizers = {cache.name: cache.quantizer for cache in table.caches}
        for name, (append, _) in named_caches(program).items():
            if quantizers.get(name):
                PLAN.set(append, LayerPlan(output=quantizers[name]))
                CACHE.set(append, name)
        self._separate_unequal_ties(program, list(layers))
        self._report_other_weights(program)

    def _separate_unequal_ties(self, program: Program, layers: list[fx.Node]) -> None:
        """Layers keep sharing a weight, and its one stored copy, only where they quantize it alike."""
        weighted = [node for node in layers if node.target in LAYER_OPS]
        for weight in dict.fromkeys(map(weight_of, weighted)):
            users: dict[Quantizer | None, list[fx.Node]] = {}
            for user in weight.users:
                is_weight = user in weighted and weight_of(user) is weight
                users.setdefault(plan_of(user).weight if is_weight else None, []).append(user)
            for group in list(users.values())[1:]:
                twin = program.add_weight(weight.target, program.weight(weight), program.origin(weight))
                for user in group:
                    user.replace_input_with(weight, infer_node(program, twin))
                names = [layer_of(user).name if LAYER.has(user) else user.name for user in group]
                self.record(
                    program,
                    "note",
                    ", ".join(names),
                    "untied: the weight's other users quantize it otherwise",
                )

    def _report_other_weights(self, program: Program) -> None:
        for node in program.graph.find_nodes(op="get_attr"):
            weight, origin = program.constant(node), program.origin(node)
            is_matrix = weight is not None and sum(size > 1 for size in weight.shape) > 1
            if (
                is_matrix
                and origin
                and origin.is_parameter
                and not any(LAYER.has(user) for user in node.users)
            ):
                operator = getattr(next(iter(node.users)).target, "__name__", "the output")
                # A stack of matrices that no layer reads is most likely a model's experts.
                is_stack = sum(size > 1 for size in weight.shape) > 2 or operator == "cond"  # type: ignore[union-attr]
                detail = f"stays float: it is read by {operator}, not by a layer"
                self.record(program, "fallback" if is_stack else "skipped", origin.names[0], detail)
