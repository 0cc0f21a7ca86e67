"""What a traced module knows of its own tree: where its tensors went, and whether it is still what was traced."""

from __future__ import annotations

import contextvars
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fxquant.compat.torch_api import forward_hooks, hook_count, is_transformed, real_tensors
from fxquant.errors import InputError, warn
from fxquant.hosts import reading
from fxquant.hosts.caches import caches_in, mark, were_begun
from fxquant.hosts.tensors import ModelTensors, Slot
from fxquant.hosts.weights import WeightHandle
from fxquant.models.float_model import is_same_setting, settings_of
from fxquant.models.module import RUN, ProgramModule

PLACE = "_fxquant"
# Libraries set these freely, and no graph depends on them.
_NO_SETTINGS = {
    *("config", "generation_config", "name_or_path", "warnings_issued", "hf_device_map"),
    *("gradient_checkpointing", "_gradient_checkpointing_func", "_compiled_call_impl", "_is_hf_initialized"),
    *("_require_grads_hooks", "_require_grads_hook"),
}
_MOST_COPIED_VALUES = 1 << 20  # a larger float tensor that the graph reads as it is, is shared with it
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)

# The trees whose own Python is running.
IN_PYTHON = contextvars.ContextVar[frozenset["Inside"]]("in_python", default=frozenset())


class Edit(NamedTuple):
    """How a module differs from its graph."""

    description: str
    changes_weights: bool  # a module or a tensor, and not just a setting or a hook

    def __str__(self) -> str:
        return self.description


class Place(NamedTuple):
    """What each module of the tree knows."""

    inside: Inside
    path: str
    slots: dict[str, Slot]


def place_of(module: nn.Module) -> Place:
    return vars(module)[PLACE]


class Inside:
    def __init__(self, root: nn.Module, parts: Mapping[str, nn.Module], *, had_hooks: bool) -> None:
        """`parts` has the root too. `had_hooks` says that the graph holds hooks of the root's, which it has lost."""
        self.root, self.parts, self.had_hooks = root, dict(parts), had_hooks
        self.children = {module: dict(module._modules) for module in parts.values()}
        self.hooks = {module: hook_count(module) for module in parts.values() if module is not root}
        self.settings: dict[tuple[nn.Module, str], object] = {}  # as they were before they were first set
        self.given: dict[tuple[nn.Module, str], Tensor | None] = {}  # the tensors that were handed out or set
        self.training: set[nn.Module] = set()
        self.shared: list[object] = []  # attributes that cannot be copied
        self.is_open, self.said = False, set[str]()
        classes = frozenset(map(type, parts.values()))
        self.names, self.asks_for_mode = reading.names_in(classes), reading.asks_for_mode(classes)
        self.hidden: dict[tuple[nn.Module, str], Tensor] = {}  # see `hide_results`
        self.contents = {key: self._contents(*key) for key in self._changeable()}

    def __getstate__(self) -> dict[str, object]:
        """A copy may get another graph, for which a tensor that was merely read would be a change."""
        state = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        return state | {"given": self.edited_tensors()}

    @property
    def run(self) -> ProgramModule:
        return vars(self.root)[RUN]

    @property
    def has_python(self) -> bool:
        """Whether the class's own `forward` can stand in for the graph."""
        return self.run.outline.originals is not None and not self.had_hooks

    @property
    def is_rewritten(self) -> bool:
        originals = self.run.outline.originals
        return originals is None or bool(originals.changes)

    def say(self, message: str) -> None:
        if message not in self.said:
            self.said.add(message)
            warn(message)

    def in_python(self, call: Callable[[], Any], caches: Sequence[object]) -> Any:
        """Makes a call of the tree's own Python, which is given these caches."""
        path = place_of(self.root).path
        if were_begun(caches, path, in_python=False):
            raise InputError(
                "The graph began this cache, so the model's Python cannot go on with it. Start anew."
            )
        unchanged = self.contents.keys() - set(self._changed_contents())
        running = IN_PYTHON.set(IN_PYTHON.get() | {self})
        try:
            output = call()
        finally:
            IN_PYTHON.reset(running)
            if not is_transformed():  # what the model does to itself is no edit
                self.contents |= {key: self._contents(*key) for key in unchanged}
        mark([*caches, *caches_in([output])], path, in_python=True)
        return output

    def hide_results(self) -> None:
        """After a call of the graph, the tensors that `forward` keeps as attributes would be an earlier call's."""
        for module in self.parts.values() if self.names.results else ():
            for name in vars(module).keys() & self.names.results:
                if isinstance(vars(module)[name], Tensor):
                    self.hidden[module, name] = vars(module).pop(name)

    # Tensors

    @functools.cached_property
    def _tensors(self) -> ModelTensors:
        return ModelTensors(self.run)

    def tensor(self, module: nn.Module, name: str) -> Tensor | None:
        if (module, name) in self.given:
            return self.given[module, name]
        slot = place_of(module).slots[name]
        original = self._tensors.read(slot)
        if isinstance(original, WeightHandle):
            return original
        tied = (x for (m, n), x in self.given.items() if slot.is_tied and _slot(m, n) == slot.first_name)
        self.given[module, name] = own = next(tied, None)
        if own is None:
            with torch.inference_mode(False), real_tensors():
                is_shared = original.numel() > _MOST_COPIED_VALUES and self._tensors.is_in_graph(slot)
                own = original.detach() if is_shared else original.detach().clone()
                self.given[module, name] = (
                    nn.Parameter(own, requires_grad=False) if slot.is_parameter else own
                )
        return self.given[module, name]

    def parametrized(self, parametrization: nn.Module) -> WeightHandle | None:
        _, path, slots = place_of(parametrization)
        owner, found, name = path.rpartition("parametrizations.")
        owner = owner.removesuffix(".")
        forward = type(self.parts[owner]).forward if found and name == "weight" else None
        is_stock = getattr(forward, "__module__", "").startswith("torch.nn.")
        return self._tensors.parametrized(owner, slots.values()) if is_stock else None

    def set_tensor(self, module: nn.Module, name: str, value: Tensor | None) -> None:
        """Libraries tie a weight again, or put it back, and that changes nothing."""
        self._show(False)
        if isinstance(value, WeightHandle) and value.label == place_of(module).slots[name].first_name:
            self.given.pop((module, name), None)
        else:
            self.given[module, name] = value

    def follow_run(self, edited: Mapping[tuple[nn.Module, str], Tensor | None]) -> None:
        """After the program's weights were moved or replaced. `edited` is from before that."""
        vars(self).pop("_tensors", None)
        self.given = dict(edited)
        for key, tensor in edited.items():
            if isinstance(tensor, nn.Parameter):
                tensor.data = tensor.data.to(self.run.device)
            elif tensor is not None:
                self.given[key] = tensor.to(self.run.device)

    def edited_tensors(self) -> dict[tuple[nn.Module, str], Tensor | None]:
        self._show(False)
        return {key: self.given[key] for key in self._edited_keys()}

    def _edited_keys(self, *, of_graph_only: bool = False) -> Iterator[tuple[nn.Module, str]]:
        for (module, name), own in list(self.given.items()):
            slot = place_of(module).slots[name]
            if of_graph_only and slot.name in self.run.outline.carried.weights:
                continue
            if _differs(own, self._tensors.read(slot)):
                yield module, name

    def update_tables(self) -> None:
        """While modules or tensors differ from the graph's, as with an adapter, the float tensors are registered.

        They can then be trained and loaded. Otherwise the model's state is its program's alone.
        """
        edit = self.edit()
        self._show(edit is not None and edit.changes_weights)

    def close_tables(self) -> None:
        self._show(False)

    def _show(self, is_open: bool) -> None:
        if is_open == self.is_open:
            return
        self.is_open = is_open
        for module in self.parts.values():
            for name, slot in place_of(module).slots.items():
                table: dict[str, Any] = module._parameters if slot.is_parameter else module._buffers
                if not is_open:
                    if name in table:
                        self.given[module, name] = table.pop(name)
                elif not isinstance(tensor := self.tensor(module, name), WeightHandle):
                    table[name] = tensor

    # Edits

    def note_setting(self, module: nn.Module, name: str, value: object = None) -> None:
        """Before the attribute is set or deleted."""
        if name == "training":
            (self.training.add if value else self.training.discard)(module)
        elif name not in _NO_SETTINGS and name not in module._modules and self not in IN_PYTHON.get():
            is_wrapped = module is self.root and name == "forward"  # the wrapper calls ours
            if not is_wrapped and (hasattr(module, name) or self._is_asked_for(module, name)):
                self.settings.setdefault((module, name), getattr(module, name, None))

    def _is_asked_for(self, module: nn.Module, name: str) -> bool:
        """Whether code may look for this new attribute with `getattr` or `hasattr`."""
        return reading.is_users(type(module)) and name in self.names.read - self.names.written

    def _changeable(self) -> Iterable[tuple[nn.Module, str]]:
        """The attributes that the graph may depend on, and that can change in place. A shared one counts once."""
        found: dict[int, tuple[nn.Module, str]] = {}
        for module in self.parts.values():
            for name, value in settings_of(module).items():
                is_read = name in self.names.read and name not in self.names.written
                if is_read and name != "generation_config" and reading.can_change(value):
                    found.setdefault(id(vars(module)[name]), (module, name))
        return found.values()

    def _contents(self, module: nn.Module, name: str) -> object:
        return reading.contents(vars(module).get(name), self.names.read)

    def _changed_contents(self) -> Iterator[tuple[nn.Module, str]]:
        if not is_transformed():
            yield from (key for key, old in self.contents.items() if self._contents(*key) != old)

    def edit(self, *, of_graph_only: bool = False) -> Edit | None:
        """It is asked at each call, `of_graph_only`, so the common answer is quick."""
        children, hooks = self._tables
        stamp = (list(itertools.chain.from_iterable(children)), sum(map(len, hooks)))
        if vars(self).get("_stamp") != stamp:
            vars(self).update(_stamp=stamp, _tree_edit=self._edit_of_tree())
        tree: Edit | None = vars(self)["_tree_edit"]
        if tree is not None and tree.changes_weights:
            return tree
        # No values can be compared while tracing.
        edited = self._edited_keys(of_graph_only=of_graph_only)
        if self.given and not is_transformed() and (key := next(edited, None)):
            return Edit(f"{self._path(*key)} was changed, or is being trained", True)
        for (module, name), old in self.settings.items():
            if not is_same_setting(old, new := getattr(module, name, None)):
                holds_weights = any(isinstance(x, Tensor | nn.Module) for x in (old, new))
                return Edit(f"{self._path(module, name)} was changed", holds_weights or name[:1] == "_")
        if key := next(self._changed_contents(), None):
            return Edit(f"{self._path(*key)} was changed", False)
        return tree

    @functools.cached_property
    def _tables(self) -> tuple[list[Any], list[Any]]:
        children = [
            module._modules.values()
            for module, own in self.children.items()
            if own or isinstance(module, _CONTAINERS)
        ]
        return children, [table for module in self.hooks for table in forward_hooks(module)]

    def _edit_of_tree(self) -> Edit | None:
        for module, children in self.children.items():
            names = {**children, **module._modules} if isinstance(module, _CONTAINERS) else children
            for name in names:
                if module._modules.get(name) is not children.get(name):
                    return Edit(f"{self._path(module, name)} was replaced, as by an adapter", True)
        for module, count in self.hooks.items():
            if hook_count(module) != count:
                return Edit(f"the hooks of {place_of(module).path} were changed", False)
        return None

    def _path(self, module: nn.Module, name: str) -> str:
        return f"{place_of(module).path}.{name}".lstrip(".")


def _differs(own: Tensor | None, original: Tensor) -> bool:
    if own is None or own.requires_grad or isinstance(original, WeightHandle):
        return True
    return not reading.same_values(own, original)


def _slot(module: nn.Module, name: str) -> str:
    return place_of(module).slots[name].first_name
