"""The state of one translation, and the tables that say how each operator is written in ONNX."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fxquant.backends.onnx.builder import BOOL, COMPUTED_TYPES, DOUBLE, INT64, Graph, Value
from fxquant.compat import torch_api
from fxquant.errors import ExportError
from fxquant.ir import ops
from fxquant.ir.program import Program, argument
from fxquant.ir.signature import TensorType
from fxquant.ir.types import is_tensor, samples_of, shape_of

# Each takes the `Call` and then the operator's arguments, in the order of its schema. It returns the result,
# or NotImplemented for arguments that it leaves to `fallback`.
RULES: dict[Any, Callable[..., Any]] = {}
# These take only the `Call`, and are tried first. They choose the form in which their inputs are written.
NODE_RULES: dict[Any, Callable[[NodeTranslation], Any]] = {}

_NUMBER_TYPES = {bool: BOOL, int: INT64, float: DOUBLE}


def rule(*targets: Any, table: dict[Any, Any] = RULES) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        table.update(dict.fromkeys(targets, function))
        return function

    return register


def node_rule(*targets: Any) -> Callable[[Any], Any]:
    return rule(*targets, table=NODE_RULES)


@dataclass(frozen=True)
class Options:
    keep_int8: bool = False
    widen_fp4: bool = True
    round_activations: bool = True


def computed_type(sample: Any) -> int:
    """The ONNX type of a tensor or a number. Sizes and other numbers are scalar tensors."""
    if not isinstance(sample, TensorType):
        return _NUMBER_TYPES[type(sample)]
    if sample.dtype not in COMPUTED_TYPES:
        raise ExportError(
            f"The model computes in {sample.dtype}, for which ONNX has no operators. "
            "Rewrite that part with real floats or integers, or keep the model with fq.save."
        )
    return COMPUTED_TYPES[sample.dtype]


def widened_types(program: Program) -> set[torch.dtype]:
    """A half-precision model is computed in float32 throughout. In another, a cast to such a type rounds."""
    given = [entry.dtype for entry in program.signature.inputs]
    decoded = [argument(node, "dtype") for node in program.calls(ops.dequantize_weight)]
    plain = (
        node
        for node in program.graph.find_nodes(op="get_attr")
        if any(u.target not in ops.REFERENCE for u in node.users)
    )
    stored = [weight.dtype for weight in map(program.constant, plain) if weight is not None]
    return {*given, *decoded, *stored} & {torch.float16, torch.bfloat16}


def is_weight(node: fx.Node) -> bool:
    """Weights are written when they are first read, in the form that their readers need."""
    return node.op == "get_attr" or node.target in (ops.dequantize_weight, ops.expert_weights)


class Translation:
    def __init__(self, program: Program, options: Options, roundings: Mapping[str, Any]) -> None:
        self.program, self.options, self.graph = program, options, Graph(program.paged)
        self.widened = widened_types(program)
        self.roundings = roundings  # by node, for the layers whose input a kernel may round
        self.checks: list[Value] = []  # see `conditions`
        self.of_any_rank: set[fx.Node] = set()  # their inputs may have fewer axes than their types say
        self.values: dict[fx.Node, Any] = {}
        self.memo: dict[Any, Any] = {}  # for what a rule computes once and uses again

    def bind(self, node: fx.Node, value: Any) -> None:
        self.values[node] = dataclasses.replace(value, shape=shape_of(node)) if is_tensor(node) else value

    def read(self, item: Any) -> Any:
        """An argument, with values in place of nodes."""
        return fx.node.map_arg(item, self._value)

    def _value(self, node: fx.Node) -> Any:
        if node not in self.values:
            if node.op != "get_attr":
                self.bind(node, NODE_RULES[node.target](NodeTranslation(self, node)))
            elif (tensor := self.program.constant(node)) is None:
                return self.program.modules[str(node.target)]
            else:
                dtype = computed_type(samples_of(node)[0])
                self.bind(node, self.graph.store(str(node.target), tensor).to(dtype))
        return self.values[node]


@dataclass(frozen=True)
class NodeTranslation:
    translation: Translation
    node: fx.Node

    @property
    def graph(self) -> Graph:
        return self.translation.graph

    @property
    def dtype(self) -> int:
        return computed_type(samples_of(self.node)[0])

    @property
    def shape(self) -> tuple[int | None, ...]:
        return shape_of(self.node)

    def __getitem__(self, name: str) -> Any:
        return self.translation.read(argument(self.node, name))

    def arguments(self) -> list[Any]:
        if (schema := torch_api.schema_of(self.node.target)) is None:
            return list(self.translation.read(self.node.args))
        return [self[parameter.name] for parameter in schema.arguments]

    def cast(self, item: Any, dtype: int | None = None) -> Value:
        """A value or a number, in the type of the call's result."""
        dtype = dtype or self.dtype
        return self.graph.value(item, dtype).to(dtype)
