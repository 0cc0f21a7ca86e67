"""The state of one translation, and the tables that say how each operator is written in ONNX."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import torch
from torch import fx
from torch.fx.node import Argument, Target

from fxquant.backends.onnx.builder import BOOL, COMPUTED_TYPES, DOUBLE, FLOAT, INT64, Graph, Numeric, Value
from fxquant.compat import torch_api
from fxquant.errors import ExportError
from fxquant.ir import ops
from fxquant.ir.program import Program, argument
from fxquant.ir.signature import TensorType
from fxquant.ir.types import is_tensor, samples_of, shape_of

if TYPE_CHECKING:
    from fxquant.backends.onnx.input_rounding import InputRounding

# A rule gives the operator's result, or None to leave these arguments to `fallback`.
Result = Value | list[Value] | None
Computed = TypeVar("Computed")
Rule = TypeVar("Rule", bound=Callable[..., Result])
# Each takes the `NodeTranslation` and then the operator's arguments, in the order of its schema.
RULES: dict[Target, Callable[..., Result]] = {}
# These take only the former, and are tried first. They choose the form in which their inputs are written.
NODE_RULES: dict[Target, Callable[..., Result]] = {}

_NUMBER_TYPES = {bool: BOOL, int: INT64, float: DOUBLE}


def rule(*targets: Target, table: dict[Target, Callable[..., Result]] = RULES) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        table.update(dict.fromkeys(targets, function))
        return function

    return register


def node_rule(*targets: Target) -> Callable[[Rule], Rule]:
    return rule(*targets, table=NODE_RULES)


@dataclass(frozen=True)
class Options:
    keep_int8: bool = False
    widen_fp4: bool = True
    round_activations: bool = True
    # The axes of a decoder's cache at which an empty one may have any size. See `optimum`.
    loose_axes: tuple[int, ...] = ()
    opset: int | None = None
    sizes: Mapping[str, int] = dataclasses.field(
        default_factory=dict
    )  # of the dimensions that are to be fixed
    integer_io: bool = False
    form: Literal["onnxruntime", "tensorrt", "npu"] = "onnxruntime"

    @property
    def is_plain(self) -> bool:
        return self.form != "onnxruntime"


def computed_type(sample: TensorType | float) -> int:
    """The ONNX type of a tensor or a number. Sizes and other numbers are scalar tensors."""
    if not isinstance(sample, TensorType):
        return _NUMBER_TYPES[type(sample)]
    if sample.dtype not in COMPUTED_TYPES:
        raise ExportError(
            f"The model computes in {sample.dtype}, for which ONNX has no operators. "
            "Rewrite that part with real floats or integers, or keep the model with fq.save."
        )
    return COMPUTED_TYPES[sample.dtype]


def listed(axes: int | Sequence[int]) -> list[int]:
    return [axes] if isinstance(axes, int) else list(axes)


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


def source_of(node: fx.Node) -> fx.Node:
    """The first argument of a call that takes a tensor there."""
    source = node.args[0]
    assert isinstance(source, fx.Node)
    return source


def is_weight(node: fx.Node) -> bool:
    """Weights are written when they are first read, in the form that their readers need."""
    return node.op == "get_attr" or node.target in (ops.dequantize_weight, ops.expert_weights)


class Translation:
    def __init__(self, program: Program, options: Options, roundings: Mapping[str, InputRounding]) -> None:
        self.program, self.options = program, options
        self.graph = Graph(program.paged, is_plain=options.is_plain)
        self.widened = widened_types(program)
        self.roundings = roundings  # by node, for the layers whose input a kernel may round
        self.checks: list[Value] = []  # see `conditions`
        self.unchecked: list[str] = []  # what a file needs of its sizes and cannot test
        self.of_any_rank: set[fx.Node] = set()  # their inputs may have fewer axes than their types say
        self.values: dict[fx.Node, Any] = {}  # a `Value`, or a list of them
        self.bodies: dict[str, tuple[fx.Node, dict[fx.Node, Any]]] = {}  # each subgraph's entry and values
        self._computed: dict[Hashable, Any] = {}

    def once(self, key: Hashable, compute: Callable[[], Computed]) -> Computed:
        """For what a rule computes once from constants, and uses again."""
        if key not in self._computed:
            with self.graph.subgraph(is_outermost=True):
                self._computed[key] = compute()
        return self._computed[key]

    @contextlib.contextmanager
    def body(self, entry: fx.Node, name: str, inputs: list[Value]) -> Iterator[None]:
        """For translating the body that becomes the subgraph `name`. What is computed there is not seen outside."""
        around = self.values, self.checks
        self.values, self.checks = self.values | {entry: inputs}, []
        with self.graph.subgraph():
            yield
        self.bodies[name] = entry, self.values
        self.values, self.checks = around

    def bind(self, node: fx.Node, value: Result) -> None:
        if isinstance(value, Value) and is_tensor(node):
            value = dataclasses.replace(value, shape=shape_of(node))
        self.values[node] = value

    def read(self, item: Argument) -> Any:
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
                if (
                    self.graph.is_plain and dtype == FLOAT
                ):  # a parser wants initializers where it expects weights
                    tensor = tensor.float()
                self.bind(node, self.once(node, lambda: self.graph.store(str(node.target), tensor).to(dtype)))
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

    @property
    def source(self) -> fx.Node:
        """The node of the call's first argument."""
        return source_of(self.node)

    def __getitem__(self, name: str) -> Any:
        return self.translation.read(argument(self.node, name))

    def arguments(self) -> list[Any]:
        if (schema := torch_api.schema_of(self.node.target)) is None:
            return list(self.translation.read(self.node.args))
        return [self[parameter.name] for parameter in schema.arguments]

    def cast(self, item: Numeric, dtype: int | None = None) -> Value:
        """A value or a number, in the type of the call's result."""
        dtype = dtype or self.dtype
        return self.graph.value(item, dtype).to(dtype)
