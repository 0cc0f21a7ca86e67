"""Writes the model's plan into the graph: each layer gets its name, its role and its quantizers."""

from __future__ import annotations

from torch import fx

from fxquant.analysis.layer_table import named_caches, table_of
from fxquant.analysis.layers import find_layers
from fxquant.analysis.operators import operator_names
from fxquant.analysis.planning import settle
from fxquant.analysis.quantizers import tensor_quantizer
from fxquant.errors import PassError
from fxquant.ir.layers import (
    CACHE,
    FUSED_WITH,
    LAYER,
    LAYER_OPS,
    PLAN,
    RESULT,
    SCALE_GROUP,
    LayerPlan,
    Quantizer,
    layer_of,
    plan_of,
    weight_of,
)
from fxquant.ir.program import Program
from fxquant.ir.runner import Context, Pass
from fxquant.ir.table import LayerEntry, LayerTable
from fxquant.ir.types import dtype_of, infer_node


class Annotate(Pass):
    """Plans the program as a whole model, unless the context has the plan of a model that it is part of.

    - Each layer, and each append to a quantized cache, gets its entry's name and plan.
    - So does each operator that a rule names.
    - Layers that share a weight but quantize it differently each get their own.
    - Matrices that no layer reads are reported.
    """

    name = "annotate"
    ensures = ("annotations",)

    def run(self, program: Program, context: Context) -> None:
        table, layers = context.table, find_layers(program)
        if table is None:
            table = settle(table_of([program]), context.config)
            program.events += table.events
        entries = {}
        for (node, layer), entry in zip(layers.items(), table.look_up(layers.values()), strict=True):
            if entry is None:
                raise PassError(f"The model's plan lacks the layer {layer.name!r}.")
            if entry.weight is not None or entry.is_quantized:
                entries[node] = entry
                LAYER.set(node, entry.layer)
                PLAN.set(node, entry.plan)
        _mark_scale_groups(program, table, entries)
        quantizers = {cache.name: cache.quantizer for cache in table.caches}
        for name, (append, _) in named_caches(program).items():
            if quantizers.get(name):
                PLAN.set(append, LayerPlan(output=quantizers[name]))
                CACHE.set(append, name)
        for node, name in operator_names(program).items():
            if name in table.results:
                spec = table.results[name]
                RESULT.set(node, tensor_quantizer(spec, dtype_of(node)) if spec else None)
                self.record(
                    program, "note", name, f"its result is {spec.dtype.name if spec else 'float'}, by a rule"
                )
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
                own = program.add_weight(weight.target, program.weight(weight), program.origin(weight))
                for user in group:
                    user.replace_input_with(weight, infer_node(program, own))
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
            if weight is None or origin is None or not origin.is_parameter or any(map(LAYER.has, node.users)):
                continue
            if (rank := sum(size > 1 for size in weight.shape)) > 1:
                operator = getattr(next(iter(node.users)).target, "__name__", "the output")
                # A stack of matrices that no layer reads is most likely a model's experts.
                may_be_layer = rank > 2 or operator == "cond"
                detail = f"stays float: it is read by {operator}, not by a layer"
                self.record(program, "fallback" if may_be_layer else "skipped", origin.names[0], detail)


def _mark_scale_groups(program: Program, table: LayerTable, entries: dict[fx.Node, LayerEntry]) -> None:
    """A group that other programs share in gets all its weights, from which each works out the same scale."""
    own = {entry.name: node for node, entry in entries.items() if entry.scale_group is not None}
    groups = table.scale_groups()
    for node, entry in entries.items():
        if entry.scale_group is None:
            continue
        SCALE_GROUP.set(node, entry.scale_group)
        names = [member.name for member in groups[entry.scale_group]]
        if any(name not in own for name in names):
            weights = [
                program.weight(weight_of(own[name])) if name in own else table.weights[name]
                for name in names
                if name in own or name in table.weights
            ]
            FUSED_WITH.set(node, weights)
