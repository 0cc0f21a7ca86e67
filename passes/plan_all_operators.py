"""For a fully integer graph: every quantized layer gets quantized inputs, outputs and biases."""

from __future__ import annotations

import collections
import dataclasses

from fxquant.analysis import quantizers
from fxquant.analysis.integer_graph import activation_spec, sort_operators
from fxquant.analysis.scale_groups import describe_node
from fxquant.config import specs
from fxquant.config.dtypes import Dtype
from fxquant.config.targets import get_target
from fxquant.ir.layers import PLAN, bias_of, kind_of, layer_nodes, layer_of, plan_of, takes_activations
from fxquant.ir.ops import aten
from fxquant.ir.program import Program
from fxquant.ir.runner import Context, Pass
from fxquant.ir.types import dtype_of, is_tensor

_MOST_NAMED = 4  # insert_observers records each one


class PlanAllOperators(Pass):
    """Completes the plan of each layer whose weight is quantized, on the global rule's activation grid.

    - Its input and its output are quantized, unless its own rule says how.
    - Beside integer activations, its bias becomes int32.
    - For an accelerator, all that will stay float is announced.
    """

    name = "plan_all_operators"
    requires = ("annotations",)

    def run(self, program: Program, context: Context) -> None:
        spec = activation_spec(context.config)
        for node in layer_nodes(program):
            plan = plan_of(node)
            if (
                plan.weight is None
                or not is_tensor(node)
                or not (takes_activations(node) or node.target is aten.embedding.default)
            ):
                continue
            activation = quantizers.tensor_quantizer(spec, dtype_of(node))
            plan = dataclasses.replace(plan, output=plan.output or activation)
            if takes_activations(node):
                plan = dataclasses.replace(plan, inputs=(plan.input or activation,))
            if (
                spec.element.format.is_integer
                and not plan.bias
                and program.constant(bias_of(node)) is not None
            ):
                bias = quantizers.bias_quantizer(specs.per_channel(Dtype.int32), dtype_of(node), 0)
                plan = dataclasses.replace(plan, bias=bias)
            PLAN.set(node, plan)
        if get_target(context.config.target).is_integer_accelerator:
            self._announce_floats(program, context)

    def _announce_floats(self, program: Program, context: Context) -> None:
        by_reason = collections.defaultdict(list)
        for node, reason in sort_operators(program, context.config)[1].items():
            by_reason[reason].append(describe_node(node))
        for node in layer_nodes(program):
            if kind_of(node) and not (plan_of(node).weight and plan_of(node).output):
                by_reason["its rule leaves it so"].append(layer_of(node).name)
        for reason, names in by_reason.items():
            subject = ", ".join(names[:_MOST_NAMED])
            subject += f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
            self.record(program, "fallback", subject, f"stays float, outside the accelerator: {reason}")
