"""A frozen program as an ONNX model, with the bytes of its initializers beside it."""

from __future__ import annotations

import importlib
from typing import Any, NamedTuple

import onnx
from onnx import helper

from fxquant.backends.onnx import fallback, imported, interface
from fxquant.backends.onnx.builder import Initializer
from fxquant.backends.onnx.translation import NODE_RULES, RULES, Call, Options, Translation, is_weight
from fxquant.capture.onnx.kept import KeptNode
from fxquant.errors import ExportError
from fxquant.ir.program import Program

# Importing these fills the tables of rules.
for _rules in ("aten_layout", "aten_math", "aten_nn", "activations", "weights", "layers"):
    importlib.import_module(f"{__package__}.{_rules}")


class Converted(NamedTuple):
    model: onnx.ModelProto  # without initializers
    initializers: dict[str, Initializer]


def convert(program: Program, options: Options) -> Converted:
    if any(node.op == "call_module" for node in program.graph.nodes):
        raise ExportError("This model still has its observers. Call fq.convert on it first.")
    if program.device.type == "meta":
        raise ExportError("This model is on the meta device and has no weights. Quantize a loaded model.")
    program = interface.exportable(program)
    translation = Translation(program, options)
    graph = translation.graph
    inputs = interface.declare_inputs(translation)
    names = interface.output_names(program)
    names = (
        [graph.name(name) for name in names]
        if not program.signature.is_file
        else imported.reserve(graph, names)
    )
    for node in program.graph.nodes:
        if node.op == "call_function" and not is_weight(node):
            graph.scope = f"{node.meta.get('module', '')}/{node.name}"
            translation.bind(node, _translate(Call(translation, node)))
    if program.signature.is_file:
        model = imported.original_interface(translation)
    else:
        outputs = interface.declare_outputs(translation, names)
        model = onnx.ModelProto(graph=helper.make_graph([], "main", inputs, outputs), producer_name="fxquant")
    graph.prune(names)
    model.graph.node.extend(graph.nodes)
    opsets = [helper.make_opsetid(*entry) for entry in (graph.opsets | {"": graph.opset}).items()]
    model.opset_import.extend(opsets)
    model.ir_version = helper.find_min_ir_version_for(opsets[:1])
    return Converted(model, graph.initializers)


def _translate(call: Call) -> Any:
    target = call.node.target
    if isinstance(target, KeptNode):
        return imported.kept(call, target)
    result = NODE_RULES[target](call) if target in NODE_RULES else NotImplemented
    if result is NotImplemented and target in RULES:
        result = RULES[target](call, *call.arguments())
    return fallback.translate(call) if result is NotImplemented else result
