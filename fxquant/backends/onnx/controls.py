"""The If, Loop and Scan of a program that came from ONNX, written back around their quantized bodies."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence

import onnx
from onnx import helper
from torch import fx

from fxquant.backends.onnx import conditions
from fxquant.backends.onnx.builder import Value
from fxquant.backends.onnx.translation import NodeTranslation, computed_type
from fxquant.frontends.onnx.controls import OnnxControl
from fxquant.frontends.onnx.loading import needed_nodes, subgraphs
from fxquant.ir.control_flow import Body, bodies_of
from fxquant.ir.signature import TensorType
from fxquant.ir.types import samples_of

Translate = Callable[[Sequence[fx.Node]], None]


def control(call: NodeTranslation, target: OnnxControl, translate: Translate) -> list[Value]:
    graph, operands = call.graph, call.translation.read(call.source)
    node, scope = copy.deepcopy(target.shell), graph.scope
    for part, body in zip(subgraphs(node), bodies_of(call.node), strict=True):
        part.name = graph.name(f"{scope}/{part.name}")
        _write_body(call, part, body, operands[target.count :], translate)
    results = _values(call, scope, samples_of(call.node)[0])
    node.name = results[0].name
    node.input[:] = [value.name if value else "" for value in operands[: target.count]]
    node.output[:] = [value.name for value in results]
    graph.nodes.append(node)
    return results


def _values(call: NodeTranslation, name: str, samples: Sequence[object]) -> list[Value]:
    """New ones. What is no tensor has no element type."""
    dtypes = [computed_type(sample) if isinstance(sample, TensorType) else 0 for sample in samples]
    return [Value(call.graph, call.graph.name(name), dtype) for dtype in dtypes]


def _write_body(
    call: NodeTranslation, part: onnx.GraphProto, body: Body, captured: list[Value], translate: Translate
) -> None:
    """Fills in `part`, which has the types that the source declared."""
    translation, graph = call.translation, call.graph
    inputs = _values(call, f"{part.name}/input", samples_of(body.entry)[0][: len(part.input)])
    with translation.body(body.entry, part.name, [*inputs, *captured]):
        translate([*body.setup, *body.calls])
        results = [translation.read(node) for node in body.outputs]
        outputs = [Value(graph, graph.name(f"{part.name}/output"), value.dtype) for value in results]
        for value, output in zip(results, outputs, strict=True):  # a subgraph's own nodes must make them
            value = conditions.after_checks(translation, value) if value.dtype else value
            graph.nodes.append(helper.make_node("Identity", [value.name], [output.name], output.name))
        part.node.extend(needed_nodes(graph.nodes, [output.name for output in outputs]))
    for entry, value in zip([*part.input, *part.output], [*inputs, *outputs], strict=True):
        entry.name = value.name
        if value.dtype:
            entry.type.tensor_type.elem_type = value.dtype
