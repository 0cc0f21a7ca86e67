"""One trace for all of a model's look-alike modules, such as its blocks.

They have the same classes, shapes and attributes, but for numbers that differ in each, such as a layer's index. Those
are hidden while one of them is traced, so that any read of one ends the attempt. The graph cannot then depend on them.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import dataclasses
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence

from torch import nn

from fxquant import frontends
from fxquant.compat import kv_layers, torch_api
from fxquant.errors import CaptureError
from fxquant.frontends.torch import blame, parts, tracing
from fxquant.frontends.torch.recorded import Call
from fxquant.ir.program import Program
from fxquant.models import trees
from fxquant.models.float_model import attributes_kept, settings_of, tensor_names
from fxquant.regions.watching import holds_its_hooks

Setting = tuple[str, str]  # the path of a submodule, and an attribute's name


class _Read(BaseException):
    """No handler in the model's code catches it."""


class _Hidden:
    """A number that only the KV cache may use, to find a layer. A program's state says which layers are its own."""

    def __init__(self, value: object) -> None:
        self.value = value


def _forwarded(name: str) -> Callable[..., object]:
    def method(self: _Hidden, *others: object) -> object:
        if not kv_layers.is_cache_code(sys._getframe(1)):
            raise _Read
        return getattr(self.value, name)(*others)

    return method


# Whatever else is done with it is a TypeError.
for _name in ("index", "bool", "hash", "repr", "str", "format", "eq", "ne", "lt", "le", "gt", "ge"):
    setattr(_Hidden, f"__{_name}__", _forwarded(f"__{_name}__"))


class Tracer:
    """Traces modules of one model."""

    def __init__(self, model: nn.Module) -> None:
        self._by_class: dict[type, list[nn.Module]] = collections.defaultdict(list)
        for module in model.modules():
            self._by_class[type(module)].append(module)
        self._templates: dict[Hashable, Program | None] = {}
        self._failures: dict[Hashable, list[CaptureError]] = collections.defaultdict(list)

    def trace(self, module: nn.Module, recorded: Sequence[Call], *, is_costly: bool) -> Program:
        """Raises CaptureError unless one graph serves the recorded calls."""
        key, numbers = self._likeness(module)
        if key is not None and key not in self._templates:
            self._templates[key] = None
            with contextlib.suppress(_Read, Exception), _hidden(module, numbers):
                self._templates[key] = frontends.capture_part(_bare(module), recorded, is_costly=is_costly)
        if template := self._templates.get(key):
            with tracing.capturing(module), contextlib.suppress(CaptureError):
                program = _for_module(template, _bare(module), recorded)
                if parts.serves(program, _bare(module), recorded):
                    return program
        failures = self._failures[key] if key is not None and template is None else []
        if len(failures) > 1 and len(set(map(blame.short_cause, failures))) == 1:
            raise failures[0]  # at worst, its children become regions in its place
        try:
            program = frontends.capture_part(_bare(module), recorded, is_costly=is_costly)
        except CaptureError as error:
            failures.append(error)
            raise
        self._failures.pop(key, None)
        return program

    def _likeness(self, module: nn.Module) -> tuple[Hashable | None, list[Setting]]:
        """What it has in common with its look-alikes, if it has any; and the numbers in which they all differ."""
        shape, own = _shape(module), _settings(module)
        family = [_settings(other) for other in self._by_class[type(module)] if _shape(other) == shape]
        numbers = [
            place
            for place, (kind, _) in own.items()
            if kind in (int, float) and len({other.get(place) for other in family}) == len(family)
        ]
        common = [
            frozenset(item for item in other.items() if item[0] not in numbers) for other in (own, *family)
        ]
        return ((shape, common[0]) if common.count(common[0]) > 2 else None), numbers


def _shape(module: nn.Module) -> tuple[object, ...]:
    """Modules with hooks inside are like no other."""
    modules = list(module.named_modules(remove_duplicate=False))
    names, tensors = tensor_names(module), [*module.parameters(), *module.buffers()]
    return (
        tuple((path, type(part), path and torch_api.has_hooks(part) and id(part)) for path, part in modules),
        tuple((tuple(names[id(x)]), x.shape, x.dtype, x.device) for x in tensors),
        holds_its_hooks(module) and id(module),
    )


def _settings(module: nn.Module) -> dict[Setting, tuple[type, Hashable]]:
    return {
        (path, name): _comparable(value)
        for path, part in module.named_modules()
        for name, value in settings_of(part).items()
    }


def _comparable(value: object) -> tuple[type, Hashable]:
    if isinstance(value, dict | list | tuple):
        return type(value), tuple(map(_comparable, value.items() if isinstance(value, dict) else value))
    if isinstance(value, nn.Module) and not (
        value.state_dict() or list(value.children())
    ):  # a wrapped function
        return type(value), _comparable(settings_of(value))
    if isinstance(value, set):
        return set, frozenset(map(_comparable, value))
    return type(value), repr(value) if trees.is_constant(value) else id(value)


@contextlib.contextmanager
def _hidden(module: nn.Module, numbers: Sequence[Setting]) -> Iterator[None]:
    with torch_api.tracing_lock(), attributes_kept(module):
        for path, name in numbers:
            table = vars(module.get_submodule(path))
            table[name] = _Hidden(table[name])
        yield


def _bare(module: nn.Module) -> nn.Module:
    """Without the hooks that will run around its region."""
    if not torch_api.has_hooks(module) or holds_its_hooks(module):
        return module
    bare = copy.copy(module)
    torch_api.drop_hooks(bare)
    return bare


def _for_module(template: Program, module: nn.Module, recorded: Sequence[Call]) -> Program:
    """With this module's weights, and its layers of the cache."""
    program = template.copy()
    tensors = dict(
        [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
    )
    for target, origin in program.origins.items():
        if origin.names[0] in tensors:
            program.weights[target] = tensors[origin.names[0]].detach()
    if program.signature.states:
        from fxquant.frontends.torch.cached import changed_states  # it imports transformers

        own, theirs = changed_states(module, recorded), program.signature.states
        if [(s.place[1:], s.group_size) for s in own] != [(s.place[1:], s.group_size) for s in theirs]:
            raise CaptureError("It keeps other state than its look-alike.")
        pairs = zip(theirs, own, strict=True)
        states = tuple(dataclasses.replace(state, layer=here.layer) for state, here in pairs)
        program.signature = dataclasses.replace(program.signature, states=states)
    return program
