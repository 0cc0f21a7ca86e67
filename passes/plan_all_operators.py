"""For a fully integer graph: every quantized layer gets quantized inputs, outputs and biases."""

from __future__ import annotations

import dataclasses

from fxquant.analysis import quantizers
from fxquant.analysis.integer_graph import activation_spec
from fxquant.config import specs
from fxquant.config.dtypes import Dtype
from fxquant.ir.layers import PLAN, bias_of, layer_nodes, plan_of, takes_activations
from fxquant.ir.ops import aten
from fxquant.ir.pattern import Op, rewrite
from fxquant.ir.program import Program
from fxquant.ir.runner import Context, Pass
from fxquant.ir.types import dtype_of, is_tensor


class PlanAllOperators(Pass):
    """Completes the plan of each layer whose weight is quantized, on the global rule's activation grid.

    - Its input and its output are quantized, unless its own rule says how.
    - Beside integer activations, its bias becomes int32.
    - SiLU becomes a sigmoid and a product, as in ONNX, since the value between them needs a grid too.
    """

    name = "plan_all_operators"
    requires = ("annotations",)

    def run(self, program: Program, context: Context) -> None:
        spec = activation_spec(context.config)
        sigmoid, times = aten.sigmoid.default, aten.mul.Tensor
        expansion = (
            Op(aten.silu.default, "x"),
            lambda p, node, x: p.insert_before(node, times, x, p.insert_before(node, sigmoid, x)),
        )
        rewrite(program, [expansion])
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
