"""The program: a graph of functional ATen operators, its weights, and how it is called."""

from __future__ import annotations

import copy
import dataclasses
import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.fx.node import Argument, Target

from fxquant.compat import torch_api
from fxquant.ir import pooling
from fxquant.ir.annotations import MODULE, module_of
from fxquant.ir.control_flow import is_control, nested_module
from fxquant.ir.metadata import Metadata
from fxquant.ir.originals import Originals
from fxquant.ir.signature import Signature, State
from fxquant.ir.transforms import Transform
from fxquant.numerics.tensor import QuantizedTensor
from fxquant.runs.paging import Scratch, is_borrowed

Outcome = Literal["changed", "skipped", "fallback", "note", "kernel", "simulation"]


@dataclass(frozen=True)
class Event:
    """One line of a program's history: what a step did to `subject` (usually a layer), or why it did not."""

    step: str
    outcome: Outcome
    subject: str
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.step}: {self.outcome} {self.subject}" + (f" ({self.detail})" if self.detail else "")


@dataclass(frozen=True)
class Origin:
    """Where a weight sits in the original model: weight = (original transposed, if so) + offset."""

    names: tuple[str, ...]  # its state_dict keys; several when tied
    is_parameter: bool = True
    transposed: bool = False  # over the last two axes
    offset: float = 0.0
    part: str | None = None  # set when it is only a piece or a function of the original


@dataclass(frozen=True, eq=False)
class Draft:
    """The quantized matrices of a model's draft (MTP) layers."""

    layers: dict[str, Program]  # each is one frozen layer
    replaced: tuple[str, ...]  # the names, in the source's files, of the tensors that they stand for


@dataclass(frozen=True, eq=False)
class Carried:
    """What the source holds beside the graph. It is never changed, and travels with the program."""

    # The model's tensors that the graph never reads, such as a vision tower's, by their state_dict names.
    weights: dict[str, Tensor] = field(default_factory=dict)
    # The tensors of its files that its class does not load, such as a draft layer's, by the files' names.
    extras: dict[str, Tensor] = field(default_factory=dict)
    # Its side files, such as a tokenizer's, by their relative paths.
    files: dict[str, bytes] = field(default_factory=dict)
    # Where it lies on this machine, if it is no hub model. This is private, so it is in no output.
    folder: str | None = None
    # The commit of a hub model, and the fields of its model card that state its licence.
    revision: str | None = None
    license: dict[str, str] = field(default_factory=dict)
    # The extras that it replaces are kept for exports, and are not saved.
    draft: Draft | None = None

    @property
    def float_extras(self) -> dict[str, Tensor]:
        """Those that are not quantized."""
        replaced = set(self.draft.replaced if self.draft else ())
        return {name: tensor for name, tensor in self.extras.items() if name not in replaced}

    @property
    def tensors(self) -> dict[str, Tensor]:
        return self.weights | self.float_extras

    def mapped(self, change: Callable[[Tensor], Tensor]) -> Carried:
        """With each tensor changed. Tied ones stay tied."""
        once = functools.cache(change)
        weights, extras = (
            {name: once(x) for name, x in part.items()} for part in (self.weights, self.extras)
        )
        return dataclasses.replace(self, weights=weights, extras=extras)


class StateNodes(NamedTuple):
    state: State
    past: fx.Node
    present: fx.Node


@dataclass(eq=False)
class Program:
    """A traced model, as the passes see it: a `torch.fx` graph and its weights.

    Each weight has one `get_attr` node. Tensors may be shared with other programs and with the user's model, so they
    are replaced, never written to.
    """

    graph: fx.Graph
    weights: dict[str, Tensor]
    signature: Signature
    origins: dict[str, Origin] = field(default_factory=dict)
    # Targets of `call_module` nodes (observers), and the subgraphs of control flow.
    modules: dict[str, nn.Module] = field(default_factory=dict)
    # For each module path of the original model, the full names of its class and that class's bases.
    module_classes: dict[str, tuple[str, ...]] = field(default_factory=dict)
    metadata: Metadata = field(default_factory=Metadata)
    events: list[Event] = field(default_factory=list)
    # Real inputs on which rewrites are checked. They are the user's data, so they are never saved.
    example: list[Tensor] | None = None
    # Where new weights go, if the model's own are on disk.
    scratch: Scratch | None = None
    carried: Carried = field(default_factory=Carried)
    # Of a model that does not trace whole: the parts that do, by their modules' paths. Its own graph is then empty.
    regions: dict[str, Program] = field(default_factory=dict)
    # The rewrites so far, in order. None where they are not known, as in a file of format version 1.
    transforms: tuple[Transform, ...] | None = ()
    # None where the way back to the model's own weights is not known, as after a pass of the user's.
    originals: Originals | None = None
    # The codes chosen so far, by weight. Freezing stores these, and rounds any other weight to nearest.
    solved: dict[str, QuantizedTensor] = field(default_factory=dict)
    # Until freezing: the float model's values of the biases that were corrected for rounding.
    float_biases: dict[str, Tensor] = field(default_factory=dict)

    def copy(self) -> Program:
        """A program that can be changed freely. Tensors are shared."""
        graph = fx.Graph()
        copies: dict[fx.Node, fx.Node] = {}
        for node in self.graph.nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        return dataclasses.replace(
            self,
            graph=graph,
            weights=dict(self.weights),
            origins=dict(self.origins),
            modules=copy.deepcopy(self.modules),
            metadata=copy.copy(self.metadata),
            events=list(self.events),
            solved=dict(self.solved),
        )

    def uncorrected(self) -> Program:
        """A copy whose float weights compute what the model does."""
        result = self.copy()
        result.weights |= {name: bias for name, bias in self.float_biases.items() if name in self.weights}
        return result

    def become(self, other: Program) -> None:
        vars(self).update(vars(other))

    def to_graph_module(self) -> fx.GraphModule:
        """A module on these very weights. It runs this very graph, unless that has control flow or pools codes."""
        self.weights = {
            name: nn.Parameter(w.detach(), requires_grad=False) for name, w in self.weights.items()
        }
        attributes: dict[str, Tensor | nn.Module] = {**self.weights, **self.modules}
        graph = pooling.for_any_device(self.graph)
        if any(map(is_control, graph.nodes)):
            return nested_module(graph, attributes)
        return fx.GraphModule(attributes, graph)

    @property
    def placeholders(self) -> list[fx.Node]:
        return list(self.graph.find_nodes(op="placeholder"))

    @property
    def output_node(self) -> fx.Node:
        return next(iter(self.graph.find_nodes(op="output")))

    @property
    def outputs(self) -> list[Any]:
        return list(self.output_node.args[0])  # type: ignore[arg-type]

    @property
    def results(self) -> list[Any]:
        """The outputs that are not state."""
        return self.signature.split_state(self.outputs)[0]

    @property
    def states(self) -> list[StateNodes]:
        pasts, presents = (self.signature.split_state(ends)[1] for ends in (self.placeholders, self.outputs))
        return [StateNodes(*parts) for parts in zip(self.signature.states, pasts, presents, strict=True)]

    @property
    def device(self) -> torch.device:
        return next((weight.device for weight in self.weights.values()), torch.device("cpu"))

    def calls(self, *targets: object) -> Iterator[fx.Node]:
        """The nodes that call any of `targets`, in order. The graph may be edited meanwhile."""
        found = [node for node in self.graph.nodes if node.op == "call_function" and node.target in targets]
        return (node for node in found if not torch_api.is_erased(node))

    def constant(self, argument: object) -> Tensor | None:
        """The tensor that an argument stands for, if it is a weight."""
        if isinstance(argument, fx.Node) and argument.op == "get_attr":
            return self.weights.get(str(argument.target))
        return None

    def weight(self, node: object) -> Tensor:
        return self.weights[_name_of(node)]

    def origin(self, node: Argument) -> Origin | None:
        return self.origins.get(_name_of(node))

    def stored(self, tensor: Tensor, *, copy: bool = False) -> Tensor:
        """The tensor in the place where this program keeps its weights."""
        if self.scratch is not None:
            return self.scratch.keep(tensor, copy=copy)
        return tensor.to(self.device, copy=copy)

    def set_weight(self, node: Argument, value: Tensor) -> None:
        """Replaces a weight for all its users, keeping its dtype and device."""
        self.solved.pop(_name_of(node), None)  # codes of the old values
        self.weights[_name_of(node)] = self.paged(value.detach().to(self.weight(node)).contiguous())

    def paged(self, tensor: Tensor) -> Tensor:
        """The tensor itself, or its copy on disk if the weights are there."""
        return tensor if self.scratch is None else self.scratch.keep(tensor)

    def leave_source(self) -> None:
        """Copies the tensors that are still mapped from the user's files, which may be overwritten at any time."""

        @functools.cache
        def own(tensor: Tensor) -> Tensor:
            return self.stored(tensor, copy=True) if is_borrowed(tensor) else tensor

        self.weights = {name: own(weight) for name, weight in self.weights.items()}
        self.carried = self.carried.mapped(own)

    def add_weight(self, name: str, value: Tensor, origin: Origin | None = None) -> fx.Node:
        target = stem = attribute_name(name)
        count = 0
        while target in self.weights or target in self.modules or hasattr(fx.GraphModule, target):
            count += 1
            target = f"{stem}_{count}"
        self.weights[target] = self.paged(value.detach())
        if origin is not None:
            self.origins[target] = origin
        with self.graph.inserting_before(next(n for n in self.graph.nodes if n.op != "placeholder")):
            return self.graph.create_node("get_attr", target)

    def own_weight(self, user: fx.Node, weight: Argument) -> fx.Node:
        """A node for the same tensor that only `user` reads, so that it can be replaced for `user` alone."""
        assert isinstance(weight, fx.Node)
        if len(weight.users) == 1:
            return weight
        private = self.add_weight(_name_of(weight), self.weight(weight), self.origin(weight))
        user.replace_input_with(weight, private)
        return private

    def insert_before(self, place: fx.Node, target: Target, *args: Argument, **kwargs: Argument) -> fx.Node:
        """Adds a call to the graph.

        Args:
            place: The node before which it goes. The call is attributed to the same module.
            target: The operator to call.
            *args: Its arguments.
            **kwargs: Its keyword arguments.

        Returns:
            The new node.
        """
        with self.graph.inserting_before(place):
            node = self.graph.create_node("call_function", target, args, kwargs)
        MODULE.set(node, module_of(place))
        return node

    def insert_after(self, place: fx.Node, target: Target, *args: Argument, **kwargs: Argument) -> fx.Node:
        following = place.next
        while following.op in ("placeholder", "get_attr"):
            following = following.next
        node = self.insert_before(following, target, *args, **kwargs)
        MODULE.set(node, module_of(place))
        return node

    def replace(self, old: fx.Node, new: fx.Node) -> None:
        old.replace_all_uses_with(new, delete_user_cb=lambda user: user is not new)
        if not old.users and old.op != "placeholder":
            self.graph.erase_node(old)

    def prune(self) -> None:
        """Drops the nodes, weights and modules that no output depends on."""
        for node in reversed(self.graph.nodes):
            if not node.users and node.op not in ("placeholder", "output"):
                self.graph.erase_node(node)
        used = {node.target for node in self.graph.nodes if node.op in ("get_attr", "call_module")}
        self.weights = {name: weight for name, weight in self.weights.items() if name in used}
        self.origins = {name: origin for name, origin in self.origins.items() if name in used}
        self.modules = {name: module for name, module in self.modules.items() if name in used}

    def __str__(self) -> str:
        return self.graph.python_code("self").src.strip()


def _name_of(weight: object) -> str:
    assert isinstance(weight, fx.Node)
    return str(weight.target)


def replaced_states(program: Program) -> list[StateNodes]:
    """The states that each step replaces, where a KV cache is appended to."""
    return [nodes for nodes in program.states if nodes.state.axis is None]


def attribute_name(name: str) -> str:
    """A name that is safe in generated code, whatever the user's module was called."""
    name = re.sub(r"[^0-9A-Za-z_]", "_", name)
    return name if re.match(r"[A-Za-z]\w*_\w", name) else f"w_{name}"


def argument(node: fx.Node, name: str) -> Any:
    """An operator's argument by its name in the schema, wherever the call put it."""
    for position, parameter in enumerate(torch_api.parameters_of(node.target)):
        if parameter.name == name:
            if position < len(node.args):
                return node.args[position]
            return node.kwargs.get(name, parameter.default_value)
    raise KeyError(f"{node.target} has no argument {name!r}")


def set_argument(node: fx.Node, name: str, value: Argument) -> None:
    names = torch_api.parameter_names(node.target)
    position = names.index(name)
    if position < len(node.args):
        node.update_arg(position, value)
    elif position == len(node.args):
        node.args = (*node.args, value)
        node.kwargs = {key: item for key, item in node.kwargs.items() if key != name}
    else:
        node.update_kwarg(name, value)
