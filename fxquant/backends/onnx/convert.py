"""A frozen program as an ONNX model, with the bytes of its initializers beside it."""

from __future__ import annotations

import copy
import dataclasses
import functools
import importlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import onnx
from onnx import helper
from torch import fx

from fxquant.backends.onnx import (
    aten_spectra,
    conditions,
    controls,
    fallback,
    fixed_sizes,
    imported,
    input_rounding,
    integer_edges,
    interface,
    npu_graph,
    opsets,
    tensorrt_operators,
)
from fxquant.backends.onnx.builder import Initializer, Value
from fxquant.backends.onnx.input_names import forward_order
from fxquant.backends.onnx.integer_edges import Edge
from fxquant.backends.onnx.single_token import COPY_OF
from fxquant.backends.onnx.tidying import IS_UNPADDED
from fxquant.backends.onnx.translation import (
    NODE_RULES,
    RULES,
    NodeTranslation,
    Options,
    Result,
    Translation,
    is_weight,
)
from fxquant.compat import torch_api
from fxquant.errors import ExportError
from fxquant.frontends.onnx.controls import OnnxControl
from fxquant.frontends.onnx.kept import KeptNode
from fxquant.ir.annotations import module_of
from fxquant.ir.control_flow import Operands, own_calls
from fxquant.ir.dataflow import LAYOUT_OPS
from fxquant.ir.program import Program
from fxquant.ir.types import infer_types, is_float, is_tensor, rank_of, sample_shape

# Importing these fills the tables of rules.
for _rules in (
    "aten_images",
    "aten_layout",
    "aten_math",
    "aten_nn",
    "aten_pools",
    "activations",
    "weights",
    "layers",
    "recurrences",
):
    importlib.import_module(f"{__package__}.{_rules}")


PRODUCER = "fxquant"
FOR_OTHER_RUNTIMES = (
    "fxquant.for_other_runtimes"  # in the metadata of a file that ONNX Runtime must not optimize
)
_AXIS_ARGUMENTS = ("dim", "dims")


Names = dict[
    str, tuple[str, int]
]  # for each of the program's nodes, the name and type of its value in the file


class BodyTrail(NamedTuple):
    graph: str  # the name of the subgraph
    inputs: list[str]  # its own, and then those that it captures
    values: Names


class Trail(NamedTuple):
    """What a check needs to know of a translation, by the names of the program's nodes."""

    values: Names
    bodies: dict[str, BodyTrail]  # by entry
    roundings: dict[str, input_rounding.InputRounding]
    unrounded: list[str]  # the layers that run in float, since rounding their inputs was not found harmless
    unchecked: list[str]  # what the file needs of its sizes, and does not test
    edges: dict[str, Edge]  # the inputs and outputs that are codes
    float_edges: list[str]  # those that were to be, and cannot
    float_operators: list[str]  # in a file for an NPU


class Converted(NamedTuple):
    model: onnx.ModelProto  # without initializers
    initializers: dict[str, Initializer]
    trail: Trail


def convert(program: Program, options: Options) -> Converted:
    roundings, unrounded = _measure_roundings(program) if options.round_activations else ({}, [])
    program = interface.exportable(program, reads_codes=not options.is_plain)
    roundings |= {
        n.name: roundings[COPY_OF.of(n)] for n in program.graph.nodes if COPY_OF.get(n) in roundings
    }
    translation = Translation(program, options, roundings)
    graph = translation.graph
    inputs = interface.declare_inputs(translation)
    names = interface.output_names(program)
    names = (
        [graph.name(name) for name in names]
        if not program.signature.is_file
        else imported.reserve(graph, names)
    )
    conditions.require_sizes(translation)
    _translate_all(translation, own_calls(program.output_node.all_input_nodes))
    if program.signature.is_file:
        model = imported.original_interface(translation)
    else:
        outputs = interface.declare_outputs(translation, names)
        model = onnx.ModelProto(graph=helper.make_graph([], "main", inputs, outputs))
    model.producer_name = PRODUCER
    model.ClearField("producer_version")
    graph.prune(names)
    edges, float_edges = _as_wished(model, translation, names)
    if not (program.signature.is_file or program.signature.is_causal_lm):
        ordered = [copy.copy(model.graph.input[index]) for index in forward_order(program.signature)]
        del model.graph.input[:]
        model.graph.input.extend(ordered)
    if options.keep_int8:
        model.metadata_props.add(key=FOR_OTHER_RUNTIMES, value="1")
    model.graph.node.extend(graph.nodes)
    versions = [helper.make_opsetid(*entry) for entry in (graph.opsets | {"": graph.opset}).items()]
    model.opset_import.extend(versions)
    model.ir_version = helper.find_min_ir_version_for(versions[:1])
    if options.opset:
        opsets.require_valid(model, graph)
    floats = []
    if options.form == "npu":
        npu_graph.describe_values(model, graph)
        floats = npu_graph.float_operators(model, graph)
    bodies = {
        entry.name: BodyTrail(name, [value.name for value in values[entry]], _named(values))
        for name, (entry, values) in translation.bodies.items()
    }
    values = _named(translation.values)
    trail = Trail(values, bodies, roundings, unrounded, translation.unchecked, edges, float_edges, floats)
    return Converted(model, graph.initializers, trail)


def _as_wished(
    model: onnx.ModelProto, translation: Translation, outputs: list[str]
) -> tuple[dict[str, Edge], list[str]]:
    """Applies the options that rewrite the finished graph. Returns what `integer_edges.convert` does."""
    graph, options, edges = translation.graph, translation.options, (dict[str, Edge](), list[str]())
    if options.sizes or options.form == "npu":
        fixed_sizes.fix(model, graph, translation.program, options.sizes)
        graph.prune(outputs)
    if options.form == "npu":
        opsets.convert(graph, options.opset or npu_graph.least_opset(graph))
        npu_graph.finish(model, graph)
    elif options.opset:
        opsets.convert(graph, options.opset)
        graph.prune(outputs)
    if options.integer_io:
        edges = integer_edges.convert(model, graph)
        graph.prune(outputs)
    if options.form == "npu":
        npu_graph.name_results(model, graph)
    if options.form == "tensorrt":
        tensorrt_operators.require_supported(graph)
    return edges


def _named(values: Mapping[fx.Node, Value]) -> Names:
    return {
        node.name: (value.name, value.dtype)
        for node, value in values.items()
        if isinstance(value, Value) and is_tensor(node) and not (IS_UNPADDED.has(node) or COPY_OF.has(node))
    }


def _measure_roundings(program: Program) -> tuple[dict[str, input_rounding.InputRounding], list[str]]:
    program = program.copy()
    infer_types(program)
    roundings = input_rounding.measure(program)
    others = (node for node in input_rounding.candidates(program) if node.name not in roundings)
    return roundings, list(dict.fromkeys(module_of(node) or node.name for node in others))


def _translate_all(translation: Translation, calls: Sequence[fx.Node]) -> None:
    for node in calls:
        if not is_weight(node):
            translation.graph.scope = f"{module_of(node)}/{node.name}"
            translation.bind(node, _translate(NodeTranslation(translation, node)))


def _translate(call: NodeTranslation) -> Result:
    target = call.node.target
    if isinstance(target, Operands):
        return call.arguments()
    if isinstance(target, OnnxControl):
        return controls.control(call, target, functools.partial(_translate_all, call.translation))
    if isinstance(target, KeptNode):
        return imported.kept(call, target)
    if _is_always_empty(call):  # kernels often refuse to make nothing
        return call.cast(0).then("Expand", sample_shape(call.node))
    if (spectrum := aten_spectra.translate(call)) is not None:
        return spectrum
    if any(map(aten_spectra.is_complex, (call.node, *call.node.all_input_nodes))):
        raise ExportError(
            f"ONNX has no complex numbers, and so no form for {target} in {module_of(call.node) or 'the model'}. "
            "Rewrite that part with real floats, or keep the model with fq.save."
        )
    result = NODE_RULES[target](call) if target in NODE_RULES else None
    if result is None and target in RULES:
        result = _on_scalar(call) if _names_axis_of_scalar(call) else RULES[target](call, *call.arguments())
    return fallback.translate(call) if result is None else result


def _is_always_empty(call: NodeTranslation) -> bool:
    """In a graph that came from a file, a size may follow the data, and so be 0 only at the probes."""
    is_traced = not call.translation.program.signature.is_file
    return is_traced and is_float(call.node) and 0 in call.shape and None not in call.shape


def _names_axis_of_scalar(call: NodeTranslation) -> bool:
    schema, first = torch_api.schema_of(call.node.target), next(iter(call.node.args), None)
    has_axis = schema is not None and any(entry.name in _AXIS_ARGUMENTS for entry in schema.arguments)
    is_layout = call.node.target in LAYOUT_OPS
    return has_axis and not is_layout and is_tensor(first) and not rank_of(first)


def _on_scalar(call: NodeTranslation) -> Result:
    """PyTorch lets an operator take a scalar for a vector of one value, and ONNX does not."""
    arguments = [
        dataclasses.replace(item.reshape(1), shape=(1,))
        if isinstance(item, Value) and not item.rank
        else item
        for item in call.arguments()
    ]
    result = RULES[call.node.target](call, *arguments)
    if isinstance(result, list):
        return [part.reshape() for part in result]
    return result if result is None or call.shape else result.reshape()
