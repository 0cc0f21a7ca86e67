"""From an ONNX graph to a program, node by node."""

from __future__ import annotations

import base64
import collections
import dataclasses
import importlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import onnx
import torch
from onnx import helper
from torch import Tensor

from fxquant.errors import CaptureError, first_line
from fxquant.frontends.onnx import shapes
from fxquant.frontends.onnx.bodies import import_control
from fxquant.frontends.onnx.builder import RULES, Declined, Operand, ProgramBuilder
from fxquant.frontends.onnx.controls import CONTROLS
from fxquant.frontends.onnx.kept import Keeper
from fxquant.frontends.onnx.loading import LEAST_OPSET, OnnxFile, name_of, needed_nodes, reads, to_tensor
from fxquant.frontends.onnx.math_rules import ELEMENTWISE
from fxquant.frontends.onnx.probes import Probes
from fxquant.ir.interpreter import Values, relative_error
from fxquant.ir.metadata import Metadata
from fxquant.ir.program import Event, Origin, Program

# Importing these fills the table of rules.
for _rules in ("layout_rules", "nn_rules", "norm_rules", "attention_rules", "recurrent_rules"):
    importlib.import_module(f"{__package__}.{_rules}")

Starts = Callable[[], Iterator[Values]]

STEP = "import"
_TOLERANCES = {torch.float16: 2e-2, torch.bfloat16: 1e-1}
_RANK_SETTERS = {"Gemm", "Conv", "ConvTranspose", "Reshape", "LSTM", "GRU"}
_ANY_RANK = {*_RANK_SETTERS, *ELEMENTWISE, "MatMul", "Identity", "Cast"}


def tolerance(tensors: Sequence[object]) -> float:
    return max([1e-3, *(_TOLERANCES.get(x.dtype, 0.0) for x in tensors if isinstance(x, Tensor))])


def distance(actual: Sequence[Any], expected: Sequence[object]) -> float:
    """Over the results that are tensors."""
    pairs = [(got, want) for got, want in zip(actual, expected, strict=True) if isinstance(want, Tensor)]
    return relative_error([got for got, _ in pairs], [want for _, want in pairs])


class Importer:
    """With `checks_nodes`, each node is also run by ONNX Runtime, and kept if the two disagree."""

    def __init__(self, source: OnnxFile, probes: Probes, *, checks_nodes: bool = False) -> None:
        self.source, self.probes, self.checks_nodes = source, probes, checks_nodes
        self.builder = ProgramBuilder(probes.signature, source.opsets.get("", LEAST_OPSET))
        self.keeper = Keeper(source)
        self.error = 0.0  # the greatest distance of a graph's results from ONNX Runtime's
        # Of the graph in hand: the values that it sees, and other inputs for it, as the values that it starts from.
        self.values: dict[str, Operand] = {}
        self.other_starts: Starts = lambda: (
            dict(zip(self.builder.placeholders, inputs, strict=True)) for inputs in probes.other_inputs()
        )

    @torch.no_grad()
    def run(self) -> Program:
        b, program = self.builder, self.builder.program
        values = {name: self._weight(name, tensor) for name, tensor in self.source.weights.items()}
        samples = zip(*self.probes.inputs, strict=True)
        for entry, node, own in zip(program.signature.inputs, b.placeholders, samples, strict=True):
            dims = [size if isinstance(size, int) else None for size in entry.dims]
            values[entry.name] = b.result(node, own, [], dims)
            values[entry.name].follows_data = True
        outputs = self.import_graph(self.source.model.graph, values)
        self.compare(outputs, self.probes.outputs)
        b.end.args = ([b.argument(value) for value in outputs],)
        program.metadata = Metadata(
            onnx=_interface(self.source),
            names_layers_by_node=True,
            sizes_follow_data=any(value.shape_follows_data for value in outputs),
            is_random=self.keeper.is_random,
        )
        program.prune()
        return program

    def import_graph(
        self, graph: onnx.GraphProto, inputs: dict[str, Operand], other_starts: Starts | None = None
    ) -> list[Operand]:
        """The values of its outputs. It sees the values of the graph in hand too, unless `inputs` hide them."""
        around = self.values, self.other_starts
        self.values, self.other_starts = self.values | inputs, other_starts or self.other_starts
        try:
            for tensor in (tensor for tensor in graph.initializer if tensor.name not in inputs):
                self.values[tensor.name] = self._weight(tensor.name, to_tensor(tensor))
            return self._import_nodes(graph)
        finally:
            self.values, self.other_starts = around

    def compare(self, outputs: Sequence[Operand], expected: Sequence[Sequence[object]]) -> None:
        """Holds a graph's outputs against ONNX Runtime's at each probe."""
        for probe, wanted in enumerate(expected):
            self.error = max(self.error, distance([value.samples[probe] for value in outputs], wanted))

    def _weight(self, name: str, tensor: Tensor) -> Operand:
        return self.builder.constant(tensor, origin=Origin((name,), tensor.is_floating_point()))

    def _import_nodes(self, graph: onnx.GraphProto) -> list[Operand]:
        names, classes = [entry.name for entry in graph.output], self.builder.program.module_classes
        nodes = needed_nodes(graph.node, names)
        needed = collections.Counter([*names, *(name for node in nodes for name in reads(node))])
        for node in nodes:
            # Names need be unique only within a subgraph.
            scopes = (name_of(node) + (f".{number}" if number else "") for number in itertools.count())
            self.builder.scope = next(scope for scope in scopes if scope not in classes)
            classes[self.builder.scope] = (node.op_type,)
            wanted = [index for index, name in enumerate(node.output) if needed[name]]
            self.builder.output_count = len(node.output) if node.op_type == "Split" else wanted[-1] + 1
            rank_varies = self._reads_varying_rank(node) and node.op_type not in _RANK_SETTERS
            for name, value in zip(node.output, self._import(node), strict=False):
                if value is not None and needed[name]:
                    value.rank_varies |= rank_varies
                    self.values[name] = value
            needed.subtract(reads(node))
            for name in reads(node):
                if not needed[name]:  # frees its samples
                    self.values.pop(name, None)
        return [self.values[name] for name in names]

    def _reads_varying_rank(self, node: onnx.NodeProto) -> bool:
        return any(self.values[name].rank_varies for name in reads(node) if name in self.values)

    def _takes_any_rank(self, node: onnx.NodeProto) -> bool:
        """Whether the node's rule reads none of its input's axes, or the node itself fixes their number."""
        if node.op_type == "Reshape":  # a zero stands for one of the input's sizes
            sizes = self.values[node.input[1]]
            return not sizes.rank_varies and bool(sizes.samples[0].all())
        if node.op_type in ("Softmax", "LogSoftmax"):
            return self.builder.opset >= 13
        return node.op_type in _ANY_RANK or (
            node.op_type == "Squeeze" and len(node.input) == 1 and not node.attribute
        )

    def _import(self, node: onnx.NodeProto) -> Sequence[Operand | None]:
        b, reason = self.builder, "fxquant has no rule for it"
        scope, error, events = b.scope, self.error, len(b.program.events)
        if (node.op_type in RULES or node.op_type in CONTROLS) and not node.domain:
            try:
                results = import_control(self, node) if node.op_type in CONTROLS else self._translate(node)
                if not self.checks_nodes or self._agrees(node, results):
                    return results
                reason = "PyTorch and ONNX Runtime disagree on it"
            except Declined as feature:
                reason = f"it has {feature}"
            except Exception as failure:  # such as a type that PyTorch has no kernel for
                reason = f"PyTorch cannot run this form of it: {first_line(failure)}"
        b.scope, self.error, b.program.events[events:] = scope, error, []  # of subgraphs that are given up
        if node.op_type == "Constant":
            self.keeper.literals[node.output[0]] = node
            return []
        try:
            kept = self.keeper.add(self.builder, node, self.values)
        except Exception as failure:
            raise CaptureError(
                f"The {node.op_type} node {name_of(node)!r} cannot be imported ({reason}), nor kept as it is "
                f"({first_line(failure)}). Export the model with other operators, or at another opset."
            ) from failure
        detail = f"{node.op_type} stays as it is, in float, and ONNX Runtime runs it: {reason}"
        b.program.events.append(Event(STEP, "fallback", scope, detail))
        return kept

    def _translate(self, node: onnx.NodeProto) -> list[Operand]:
        if any(name in self.keeper.literals or not self.values[name].is_tensor for name in reads(node)):
            raise Declined("an input that is no tensor of numbers")
        if self._reads_varying_rank(node) and not self._takes_any_rank(node):
            raise Declined("an input whose rank varies")
        inputs = [self.values[name] if name else None for name in node.input]
        while inputs and inputs[-1] is None:
            inputs.pop()
        attributes = {entry.name: helper.get_attribute_value(entry) for entry in node.attribute}
        attributes = {name: v.decode() if isinstance(v, bytes) else v for name, v in attributes.items()}
        result = shapes.on_items(self.builder, node.op_type, inputs, attributes)
        result = result or RULES[node.op_type](self.builder, *inputs, **attributes)
        results = result if isinstance(result, list) else [result]
        if len(results) < self.builder.output_count:
            raise Declined("more results than its rule gives")
        if node.op_type == "Constant" and results[0].rank:
            origin = Origin((node.output[0],), results[0].dtype.is_floating_point)
            return [dataclasses.replace(results[0], origin=origin)]
        return results

    def _agrees(self, node: onnx.NodeProto, results: list[Operand]) -> bool:
        if all(result.node is None for result in results):
            return True
        try:
            function, inputs = self.keeper.function(node, self.values)
            expected = [function(*(x.samples[probe] for x in inputs)) for probe in self.builder.probes]
        except Exception:  # then it cannot be kept either
            return True
        count = min(len(results), len(expected[0]))
        return all(
            distance([result.samples[probe] for result in results[:count]], wanted[:count])
            <= tolerance(wanted) / 10
            for probe, wanted in enumerate(expected)
        )


def _interface(source: OnnxFile) -> str:
    """The model with only its inputs, outputs and metadata, as text. The export fills it in again."""
    shell = onnx.ModelProto()
    shell.CopyFrom(source.model)
    for field in (
        "node",
        "initializer",
        "sparse_initializer",
        "input",
        "value_info",
        "quantization_annotation",
    ):
        shell.graph.ClearField(field)
    shell.ClearField("functions")
    shell.graph.input.extend(source.inputs)
    return base64.b64encode(shell.SerializeToString()).decode()
