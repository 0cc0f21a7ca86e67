"""From one of Dynamo's graphs, and the arguments of a call, to a program."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram

from fxquant.compat import torch_api
from fxquant.config.fields import class_name
from fxquant.errors import CaptureError, InputError
from fxquant.frontends.dynamo.layer_paths import Callers
from fxquant.frontends.torch import guarding, probes, tracing
from fxquant.ir.guards import Formula
from fxquant.ir.program import Program
from fxquant.ir.signature import Input, Signature
from fxquant.ir.types import infer_types
from fxquant.models import calls, float_model, gradients, memory

_LEAST_SIZE = 2  # that tracing leaves free
_MEMBER = re.compile(r"\._(?:modules|parameters|buffers)\['([^']+)'\]")
_FRAME_VARIABLE = re.compile(r"^[LG](\[[^]]*\])+\.?")

Argument = Tensor | int | float  # of one of Dynamo's graphs


def tensors_at(arguments: Sequence[Argument], places: Iterable[int]) -> list[Tensor]:
    return [x for place in places if isinstance(x := arguments[place], Tensor)]


@dataclass(frozen=True)
class Traced:
    """How a program stands for a graph. Numbers are places among the graph's arguments."""

    inputs: list[int]
    constants: list[int]  # weights that the program holds
    signs: dict[int, int]  # of whole numbers, whose magnitudes are the sizes of further inputs
    numbers: dict[int, float]  # arguments whose values the program assumes
    signature: Signature = field(default_factory=lambda: Signature((), ()))

    def tensors(self, arguments: Sequence[Argument]) -> list[Tensor]:
        sizes = (abs(int(arguments[place])) + _LEAST_SIZE for place in self.signs)
        return [*tensors_at(arguments, self.inputs), *(torch.empty(size, 0) for size in sizes)]

    def fit(self, arguments: Sequence[Argument]) -> dict[str, int] | None:
        """The sizes of a call's dimensions, if the program holds for it."""
        if any(_number(arguments[place]) != value for place, value in self.numbers.items()) or any(
            _sign(arguments[place]) != sign for place, sign in self.signs.items()
        ):
            return None
        try:
            return calls.fitted(self.signature, self.tensors(arguments))[1]
        except InputError:
            return None

    def call(
        self, run: Callable[..., Sequence[object]], arguments: Sequence[Argument], sizes: dict[str, int]
    ) -> tuple[object, ...]:
        given = self.tensors(arguments)
        memory.refuse_overlaps(self.signature, given)
        with torch.no_grad():
            outputs = run(*given)
        return tuple(
            memory.restore(self.signature, given, sizes, gradients.refusing_backward(outputs, arguments))
        )


def _devices(nodes: Any) -> dict[int, torch.device]:
    """Of the nodes that are tensors, by their places."""
    examples = (node.meta.get("example_value") if isinstance(node, fx.Node) else None for node in nodes)
    return {place: x.device for place, x in enumerate(examples) if isinstance(x, Tensor)}


def _sign(number: Argument) -> int:
    return -1 if number < 0 else 1


def _number(argument: Argument) -> float:
    return argument.item() if isinstance(argument, Tensor) else argument


class _Scope(nn.Module):
    """Stands in for one of the model's modules, so that layers keep their names."""

    def forward(self, call: Callable[[], object]) -> object:
        return call()

    def at(self, path: str) -> _Scope:
        scope = self
        for name in filter(None, path.split(".")):
            scope = scope._modules.setdefault(name, _Scope())  # type: ignore[assignment]
        return scope

    def hold(self, path: str, weight: Tensor) -> Tensor:
        """Registers a weight under its path, or under a longer one if another model has taken that."""
        owner, _, name = path.rpartition(".")
        scope = self.at(owner)
        while hasattr(scope, name) and getattr(scope, name) is not weight:
            name += "_"
        (scope._parameters if isinstance(weight, nn.Parameter) else scope._buffers)[name] = weight  # type: ignore[assignment]
        return weight


class _Replay(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, root: _Scope, paths: dict[fx.Node, str]) -> None:
        super().__init__(module)
        self.root, self.paths, self.extra_traceback = root, paths, False

    def run_node(self, node: fx.Node) -> object:
        call = super().run_node
        return self.root.at(self.paths[node])(lambda: call(node)) if self.paths.get(node) else call(node)


class DynamoGraph:
    def __init__(self, module: fx.GraphModule) -> None:
        self.module = module
        self.placeholders = list(module.graph.find_nodes(op="placeholder"))
        self.weights: dict[int, str] = {}  # each weight's place and path
        self.numbers: list[int] = []  # whole ones; the others arrive as tensors
        self.floats: list[int] = []
        self.dynamic: dict[int, list[int]] = {}  # each tensor's axes that may vary
        self.sizes: dict[int, tuple[int, int]] = {}  # integer arguments that are a tensor's size
        self.autocast = tracing.autocast_dtypes()  # Dynamo makes another graph for another state
        self.result_devices = _devices(module.graph.output_node().args[0])
        self.devices = {*_devices(self.placeholders).values(), *self.result_devices.values()}
        self._read_placeholders()

    def _read_placeholders(self) -> None:
        symbols: dict[str, tuple[int, int]] = {}
        for place, node in enumerate(self.placeholders):
            example, argument = node.meta.get("example_value"), node.meta.get("grapharg")
            if not isinstance(example, Tensor) or getattr(argument, "pass_arg_as_tensor", False):
                (self.floats if isinstance(example, Tensor) else self.numbers).append(place)
                continue
            self.dynamic[place] = [
                axis for axis, size in enumerate(example.shape) if not isinstance(size, int)
            ]
            symbols |= {str(example.shape[axis]): (place, axis) for axis in self.dynamic[place]}
            if isinstance(example, nn.Parameter) or node.meta.get("tensor_dict", {}).get(
                "_dynamo_static_input_type"
            ):
                source = getattr(getattr(argument, "source", None), "name", "")
                self.weights[place] = ".".join(_MEMBER.findall(source)) or node.name
        for place in list(self.numbers):
            if found := symbols.get(str(self.placeholders[place].meta.get("example_value"))):
                self.sizes[place] = found
                self.numbers.remove(place)

    def _exposed(self, arguments: Sequence[Argument]) -> tuple[list[int], set[int]]:
        """The arguments that the graph writes to, and those that its results are views of, by a run on copies."""
        results: list[object] = []
        values = dict(enumerate(arguments))
        # Parameters are too large to copy, but for those that Dynamo saw written to.
        places = [
            place
            for place in self.dynamic
            if not isinstance(arguments[place], nn.Parameter)
            or torch_api.write_count(self.placeholders[place].meta["example_value"])
        ]

        def call(copies: Sequence[Tensor]) -> list[object]:
            values.update(zip(places, copies, strict=True))
            with tracing.autocast(self.autocast):
                results.extend(self.module(*values.values()))
            return results

        written = [places[index] for index in memory.written_inputs(call, tensors_at(arguments, places))]
        weights = zip(self.weights, tensors_at(list(values.values()), self.weights), strict=True)
        return written, {
            place for place, weight in weights if memory.first_alias(weight, results) is not None
        }

    def trace(self, arguments: Sequence[Argument], callers: Callers) -> tuple[Program, Traced]:
        with torch.random.fork_rng(devices=[]):
            written, viewed = self._exposed(arguments)
            constants = [place for place in self.weights if place not in {*written, *viewed}]
            if self.floats:
                with contextlib.suppress(CaptureError):  # the graph needs their values
                    return _Tracer(self, arguments, callers, constants, written, self.floats).trace()
            return _Tracer(self, arguments, callers, constants, written, []).trace()


class _Tracer:
    """One trace. Whole numbers stay free, as the sizes of empty tensors, and so do the `floats`."""

    def __init__(
        self,
        graph: DynamoGraph,
        arguments: Sequence[Argument],
        callers: Callers,
        constants: list[int],
        written: list[int],
        floats: list[int],
    ) -> None:
        self.graph, self.arguments, self.written = graph, arguments, written
        signs = {place: _sign(arguments[place]) for place in graph.numbers if type(arguments[place]) is int}
        fixed = [place for place in (*graph.numbers, *graph.floats) if place not in (*signs, *floats)]
        inputs = [*(place for place in graph.dynamic if place not in constants), *floats]
        self.traced = Traced(inputs, constants, signs, {place: _number(arguments[place]) for place in fixed})
        self.root, self.paths, self.classes = _Scope(), dict[fx.Node, str](), dict[str, tuple[str, ...]]()
        weights = dict(zip(constants, tensors_at(arguments, constants), strict=True))
        self._name_layers(weights, callers)
        held = float_model.tensor_names(self.root)
        self.names = {place: held[id(weight)][0] for place, weight in weights.items()}

    def _name_layers(self, weights: dict[int, Tensor], callers: Callers) -> None:
        for place, weight in weights.items():
            path = self.graph.weights[place]
            start = callers.prefix(weight, path)
            self.root.hold(start + path, weight)
            for user in self.graph.placeholders[place].users:
                owner = start.rstrip(".")
                for source, cls in user.meta.get("nn_module_stack", {}).values():
                    owner = (start + _FRAME_VARIABLE.sub("", _MEMBER.sub(r".\1", source))).rstrip(".")
                    self.classes[owner] = tuple(map(class_name, cls.__mro__[:-1]))
                self.paths[user] = owner
                self.root.at(owner)
                # Dynamo has one name for a tied weight.
                if owner and not (start + path).startswith(f"{owner}."):
                    self.root.hold(f"{owner}.{path.rpartition('.')[2]}", weight)
        modules = {} if callers.model is None else float_model.module_classes(callers.model)
        for path, classes in modules.items():
            if any(f"{owner}.".startswith(f"{path}.") for owner in self.paths.values()):
                self.classes[path] = classes

    def _results(self, scopes: nn.Module, tensors: Sequence[Tensor]) -> list[object]:
        traced = self.traced
        held = {
            **dict(scopes.named_parameters(remove_duplicate=False)),
            **dict(scopes.named_buffers(remove_duplicate=False)),
        }
        values: dict[int, Any] = {place: held[name] for place, name in self.names.items()}
        values |= zip([*traced.inputs, *traced.signs], tensors, strict=True)
        values |= {
            place: sign * (values[place].shape[0] - _LEAST_SIZE) for place, sign in traced.signs.items()
        }
        values |= {place: values[source].shape[axis] for place, (source, axis) in self.graph.sizes.items()}
        for place, number in traced.numbers.items():  # of a float, the graph takes the item()
            is_boxed = place in self.graph.floats
            values[place] = SimpleNamespace(item=lambda number=number: number) if is_boxed else number
        replay = _Replay(self.graph.module, self.root, self.paths)
        with tracing.autocast(self.graph.autocast):
            return list(replay.run(*[values[place] for place in sorted(values)]))

    def trace(self) -> tuple[Program, Traced]:
        traced = self.traced
        writes = tuple(traced.inputs.index(place) for place in self.written)

        def call(scopes: nn.Module, tensors: Sequence[Tensor]) -> list[object]:
            tensors = [x.clone() if index in writes else x for index, x in enumerate(tensors)]
            return [*self._results(scopes, tensors), *(tensors[index] for index in writes)]

        examples = [tensor.detach() for tensor in traced.tensors(self.arguments)]
        dynamic = [
            *(self.graph.dynamic.get(place, []) for place in traced.inputs),
            *([0] for _ in traced.signs),
        ]
        with float_model.evaluating(self.root):
            exported = tracing.export(tracing.FlatModel(self.root, call), examples, dynamic)
            program = tracing.to_program(exported, self.root, _signature(exported, examples, writes))
            views = _settle_sizes(program, exported)
            results = functools.partial(self._results, self.root)
            layouts = memory.observe(program, results, [[x.clone() for x in examples]], [], views)
        program.signature = dataclasses.replace(program.signature, layouts=layouts)
        program.module_classes = self.classes
        return program, dataclasses.replace(traced, signature=program.signature)


def _signature(exported: ExportedProgram, examples: Sequence[Tensor], writes: tuple[int, ...]) -> Signature:
    """With the example's sizes as both probes."""
    inputs, sizes = [], dict[str, int]()
    for index, (example, traced) in enumerate(zip(examples, tracing.traced_inputs(exported), strict=True)):
        dims = tuple(int(size) if str(size).isdigit() else str(size) for size in traced.shape)
        inputs.append(Input(f"input_{index}", example.dtype, dims))
        sizes |= {dim: size for dim, size in zip(dims, example.shape, strict=True) if isinstance(dim, str)}
    return Signature(tuple(inputs), (sizes, sizes), writes=writes)


def _settle_sizes(program: Program, exported: ExportedProgram) -> list[tuple[Formula, ...] | None]:
    """Dynamo has its own guards, but ours may be narrower. Returns each result's offset and strides."""
    signature, first = program.signature, program.signature.probes[0]
    symbols = guarding.symbols_of(exported, [entry.dims for entry in signature.inputs])
    found = (guard for guard in symbols.guards(first) if not guarding.is_about_layout(guard))
    needed = tuple(guard for guard in found if guarding.can_fail(guard, first))
    guesses = [
        {name: size + step * (1 + i) for i, (name, size) in enumerate(first.items())} for step in (1, 32, -1)
    ]
    for second in [*guesses, {name: 2 * size for name, size in first.items()}, first]:
        if second is first or (min(second.values(), default=1) > 1 and all(g.holds(second) for g in needed)):
            program.signature = dataclasses.replace(signature, probes=(first, second), guards=needed)
            with contextlib.suppress(RuntimeError, IndexError, ValueError):
                infer_types(program)
                break
    tracing.check_types(program)
    probes.separate(program, symbols.sizes())
    return symbols.views()
