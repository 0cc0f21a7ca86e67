"""From one of Dynamo's graphs, and the arguments of a call, to a program."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxquant.capture import tracing
from fxquant.config.fields import class_name
from fxquant.ir.program import Program
from fxquant.ir.signature import Input, Signature
from fxquant.ir.types import infer_types

_MEMBER = re.compile(r"\._(?:modules|parameters|buffers)\['([^']+)'\]")
_FRAME_VARIABLE = re.compile(r"^[LG](\[[^]]*\])+\.?")


@dataclass(frozen=True)
class Traced:
    """How a program stands for a graph. Numbers are places among the graph's arguments."""

    inputs: list[int]
    constants: list[int]  # weights that the program holds
    written: list[int]  # inputs that the graph changes; their new values follow the results
    numbers: dict[int, float]  # arguments whose values the program assumes
    sizes: dict[tuple[int, int], int]  # the same for (place, axis)

    def fits(self, arguments: Sequence[Any]) -> bool:
        return all(_number(arguments[place]) == value for place, value in self.numbers.items()) and all(
            arguments[place].shape[axis] == size for (place, axis), size in self.sizes.items()
        )

    def call(self, run: Callable[..., Sequence[Any]], arguments: Sequence[Any]) -> Sequence[Any]:
        outputs = run(*[arguments[place] for place in self.inputs])
        count = len(outputs) - len(self.written)
        for place, value in zip(self.written, outputs[count:], strict=True):
            arguments[place].copy_(value)
        return tuple(outputs[:count])


def _number(argument: Any) -> Any:
    return argument.item() if isinstance(argument, Tensor) else argument


class _Scope(nn.Module):
    """Stands in for one of the model's modules, so that layers keep their names."""

    def forward(self, call: Callable[[], Any]) -> Any:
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

    def run_node(self, node: fx.Node) -> Any:
        call = super().run_node
        return self.root.at(self.paths[node])(lambda: call(node)) if self.paths.get(node) else call(node)


class DynamoGraph:
    def __init__(self, module: fx.GraphModule) -> None:
        self.module = module
        self.placeholders = list(module.graph.find_nodes(op="placeholder"))
        self.weights: dict[int, str] = {}  # each weight's place and path
        self.numbers: list[int] = []
        self.dynamic: dict[int, list[int]] = {}  # each tensor's axes that may vary
        self.sizes: dict[int, tuple[int, int]] = {}  # integer arguments that are a tensor's size
        self.paths: dict[fx.Node, str] = {}  # for nodes that read weights, the module that was running
        self.classes: dict[str, tuple[str, ...]] = {}
        self._read_placeholders()
        for node in (user for place in self.weights for user in self.placeholders[place].users):
            for source, cls in node.meta.get("nn_module_stack", {}).values():
                self.paths[node] = _FRAME_VARIABLE.sub("", _MEMBER.sub(r".\1", source))
                self.classes[self.paths[node]] = tuple(map(class_name, cls.__mro__[:-1]))

    def _read_placeholders(self) -> None:
        symbols: dict[str, tuple[int, int]] = {}
        for place, node in enumerate(self.placeholders):
            example, argument = node.meta.get("example_value"), node.meta.get("grapharg")
            if not isinstance(example, Tensor) or getattr(argument, "pass_arg_as_tensor", False):
                self.numbers.append(place)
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

    def _written(self, arguments: Sequence[Any]) -> list[int]:
        """The arguments that the graph changes in place, found by running it on copies."""
        places = [place for place in self.dynamic if not isinstance(arguments[place], nn.Parameter)]
        with torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng(devices=[]):
            copies = {place: arguments[place].clone() for place in places}
            self.module(*[copies.get(place, argument) for place, argument in enumerate(arguments)])
        return [place for place, copy in copies.items() if copy._version]

    def trace(self, arguments: Sequence[Any]) -> tuple[Program, Traced]:
        written, root = self._written(arguments), _Scope()
        constants = [place for place in self.weights if place not in written]
        inputs = [place for place in self.dynamic if place not in constants]
        numbers = {place: _number(arguments[place]) for place in self.numbers}
        for place in constants:
            path = self.weights[place]
            root.hold(path, arguments[place])
            for user in self.placeholders[place].users:  # Dynamo knows a tied weight by only one name
                if (owner := self.paths.get(user)) and not path.startswith(f"{owner}."):
                    root.hold(f"{owner}.{path.rpartition('.')[2]}", arguments[place])
        names = {place: tracing.tensor_names(root)[id(arguments[place])][0] for place in constants}

        def call(scopes: nn.Module, tensors: Sequence[Tensor]) -> list[Any]:
            held = {
                **dict(scopes.named_parameters(remove_duplicate=False)),
                **dict(scopes.named_buffers(remove_duplicate=False)),
            }
            values: dict[int, Any] = {place: held[name] for place, name in names.items()}
            values |= {
                place: x.clone() if place in written else x for place, x in zip(inputs, tensors, strict=True)
            }
            values |= {place: values[source].shape[axis] for place, (source, axis) in self.sizes.items()}
            for place, number in numbers.items():  # a float arrives as a tensor, whose item() the graph takes
                is_boxed = isinstance(arguments[place], Tensor)
                values[place] = SimpleNamespace(item=lambda number=number: number) if is_boxed else number
            results = _Replay(self.module, root, self.paths).run(*[values[place] for place in sorted(values)])
            return [*results, *(values[place] for place in written)]

        for path in self.paths.values():
            root.at(path)
        examples = [arguments[place].detach() for place in inputs]
        with torch.no_grad():
            exported = tracing.export(
                tracing.FlatModel(root, call), examples, [self.dynamic[place] for place in inputs]
            )
        signatures = list(_signatures(examples, tracing.traced_inputs(exported)))
        program = tracing.to_program(exported, root, signatures[0])
        program.module_classes = dict(self.classes)
        _settle_types(program, signatures)
        sizes = {
            (place, axis): size
            for place, entry in zip(inputs, program.signature.inputs, strict=True)
            for axis in self.dynamic[place]
            if isinstance(size := entry.dims[axis], int)
        }
        return program, Traced(inputs, constants, written, numbers, sizes)


def _signatures(examples: Sequence[Tensor], traced: Sequence[Tensor]) -> Iterator[Signature]:
    """Signatures with ever safer guesses at a second set of sizes. In the last, every size is fixed."""
    fixed = tuple(Input(f"input_{index}", x.dtype, tuple(x.shape)) for index, x in enumerate(examples))
    free = {str(size): size.node for x in traced for size in x.shape if not str(size).isdigit()}  # type: ignore[attr-defined]
    inputs = tuple(
        dataclasses.replace(
            entry, dims=tuple(str(size) if str(size) in free else int(size) for size in x.shape)
        )
        for entry, x in zip(fixed, traced, strict=True)
    )
    first = {name: int(size.hint) for name, size in free.items()}
    symbols = {
        s: int(size.shape_env.optimization_hint(s))
        for size in free.values()
        for s in sorted(size.expr.free_symbols, key=str)
    }
    guesses = [
        {s: hint + step * (1 + i) for i, (s, hint) in enumerate(symbols.items())} for step in (1, 32, -1)
    ]
    for guess in [*guesses, {s: 2 * hint for s, hint in symbols.items()}] if free else ():
        second = {name: int(size.expr.subs(guess)) for name, size in free.items()}
        if all(0 < second[name] != first[name] for name in free):
            yield Signature(inputs, (first, second))
    yield Signature(fixed, ({}, {}))


def _settle_types(program: Program, signatures: list[Signature]) -> None:
    for program.signature in signatures[:-1]:
        try:
            return infer_types(program)
        except (RuntimeError, IndexError, ValueError):
            continue
    program.signature = signatures[-1]
    return tracing.check_types(program)
