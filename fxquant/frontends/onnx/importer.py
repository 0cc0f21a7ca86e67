"""From an ONNX graph to a program, node by node."""

from __future__ import annotations

import base64
import collections
import dataclasses
import importlib
from collections.abc import Sequence
from typing import Any

import onnx
import torch
from onnx import helper
from torch import Tensor

from fxquant.errors import CaptureError, first_line
from fxquant.frontends.onnx import shapes
from fxquant.frontends.onnx.builder import RULES, Declined, Operand, ProgramBuilder
from fxquant.frontends.onnx.kept import Keeper
from fxquant.frontends.onnx.loading import LEAST_OPSET, OnnxFile, name_of, needed_nodes, reads, subgraphs
from fxquant.frontends.onnx.math_rules import ELEMENTWISE
from fxquant.ir.interpreter import relative_error
from fxquant.ir.metadata import Metadata
from fxquant.ir.program import Event, Origin, Program
from fxquant.ir.signature import Signature

# Importing these fills the table of rules.
for _rules in ("layout_rules", "nn_rules", "norm_rules", "attention_rules"):
    importlib.import_module(f"{__package__}.{_rules}")

STEP = "import"
_TOLERANCES = {torch.float16: 2e-2, torch.bfloat16: 1e-1}
_RANK_SETTERS = {"Gemm", "Conv", "ConvTranspose", "Reshape"}
_ANY_RANK = {*_RANK_SETTERS, *ELEMENTWISE, "MatMul", "Identity", "Cast"}


def tolerance(tensors: Sequence[object]) -> float:
    return max([1e-3, *(_TOLERANCES.get(x.dtype, 0.0) for x in tensors if isinstance(x, Tensor))])


def distance(actual: Sequence[Any], expected: Sequence[object]) -> float:
    """Over the results that are tensors."""
    pairs = [(got, want) for got, want in zip(actual, expected, strict=True) if isinstance(want, Tensor)]
    return relative_error([got for got, _ in pairs], [want for _, want in pairs])


class Importer:
    """With `checks_nodes`, each node is also run by ONNX Runtime, and kept if the two disagree."""

    def __init__(
        self,
        source: OnnxFile,
        signature: Signature,
        probes: Sequence[Sequence[Tensor]],
        *,
        checks_nodes: bool = False,
    ) -> None:
        self.source, self.checks_nodes = source, checks_nodes
        self.builder, self.keeper = (
            ProgramBuilder(signature, source.opsets.get("", LEAST_OPSET)),
            Keeper(source),
        )
        self.values: dict[str, Operand] = {}
        for name, tensor in source.weights.items():
            self.values[name] = self.builder.constant(
                tensor, origin=Origin((name,), tensor.is_floating_point())
            )
        inputs = zip(signature.inputs, self.builder.placeholders, zip(*probes, strict=True), strict=True)
        for entry, node, samples in inputs:
            dims = [size if isinstance(size, int) else None for size in entry.dims]
            self.values[entry.name] = self.builder.result(node, samples, [], dims)
            self.values[entry.name].follows_data = True

    @torch.no_grad()
    def run(self) -> tuple[Program, list[Operand]]:
        """The program, and the values of its outputs."""
        graph, program = self.source.model.graph, self.builder.program
        names = [entry.name for entry in graph.output]
        nodes = needed_nodes(graph.node, names)
        needed = collections.Counter([*names, *(name for node in nodes for name in reads(node))])
        for node in nodes:
            self.builder.scope = name_of(node)
            program.module_classes[name_of(node)] = (node.op_type,)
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
        outputs = [self.values[name] for name in names]
        self.builder.end.args = ([self.builder.argument(value) for value in outputs],)
        program.metadata = Metadata(
            onnx=_interface(self.source),
            names_layers_by_node=True,
            sizes_follow_data=any(value.shape_follows_data for value in outputs),
            is_random=self.keeper.is_random,
        )
        program.prune()
        return program, outputs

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
        reason = "it has a subgraph" if subgraphs(node) else "fxquant has no rule for it"
        if node.op_type in RULES and not node.domain:
            try:
                results = self._translate(node)
                if not self.checks_nodes or self._agrees(node, results):
                    return results
                reason = "PyTorch and ONNX Runtime disagree on it"
            except Declined as feature:
                reason = f"it has {feature}"
            except Exception as error:  # such as a type that PyTorch has no kernel for
                reason = f"PyTorch cannot run this form of it: {first_line(error)}"
        if node.op_type == "Constant":
            self.keeper.literals[node.output[0]] = node
            return []
        try:
            kept = self.keeper.add(self.builder, node, self.values)
        except Exception as error:
            raise CaptureError(
                f"The {node.op_type} node {name_of(node)!r} cannot be imported ({reason}), nor kept as it is "
                f"({first_line(error)}). Export the model with other operators, or at another opset."
            ) from error
        detail = f"{node.op_type} stays as it is, in float, and ONNX Runtime runs it: {reason}"
        self.builder.program.events.append(Event(STEP, "fallback", name_of(node), detail))
        return kept

    def _translate(self, node: onnx.NodeProto) -> list[Operand]:
        if any(name in self.keeper.types or name in self.keeper.literals for name in node.input):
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
