"""A module whose calls run its graph, and its class's own `forward` where the graph cannot stand for that."""

from __future__ import annotations

import collections
import contextlib
import copy
import itertools
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from fxquant.compat.torch_api import (
    constant_to_dynamo,
    forward_hooks,
    is_hooked,
    is_transformed,
    state_dict_hooks,
    tensors_in,
)
from fxquant.errors import FxQuantError, InputError, RunError
from fxquant.hosts import copying
from fxquant.hosts.caches import REBUILT, caches_in, holds_a_prefix, is_filled, mark, were_begun
from fxquant.hosts.inside import IN_PYTHON, PLACE, Edit, Inside, Place, place_of
from fxquant.hosts.parts import Inner, Parametrization, Part, same, subclass
from fxquant.hosts.saving import guard_outer_model
from fxquant.hosts.tensors import Slot
from fxquant.models import module_state
from fxquant.models.module import RUN, ProgramModule

Kind = TypeVar("Kind", bound="Traced")
Call = Callable[[], Any]
_ANCHOR = "_anchor"


class Traced(Part):
    """Its state is its program's, under the same names. See `install`."""

    def _fxquant_run_graph(self, *args: object, **kwargs: object) -> object:
        run = run_of(self)
        return type(run).forward(run, *args, **kwargs)  # not a wrapper of ours that it shares

    def forward(self, *args: object, **kwargs: object) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            return _forward(self, *args, **kwargs)
        if _follows_graph(self):
            return self._fxquant_run_graph(*args, **kwargs)
        return torch.compiler.disable(_forward)(self, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name != "graph_module":
                raise
        return run_of(self).graph_module

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        """Every walk over a parent's modules or tensors comes through here."""
        if not torch.compiler.is_compiling():
            place_of(self).inside.update_tables()
        return nn.Module.named_modules(self, *args, **kwargs)

    def train(self, mode: bool = True) -> Self:
        if not place_of(self).inside.has_python:
            run_of(self).check_mode(mode)
        super().train(mode)
        return self

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        run_of(self).requires_grad_(requires_grad)
        return nn.Module.requires_grad_(self, requires_grad)

    def _apply(self, change: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        with _changing_run(self):
            run_of(self)._apply(change, recurse)
            return super()._apply(change, recurse)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return nn.Module.state_dict(self, *args, **kwargs)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        guard_outer_model(self, prefix, keep_vars)
        place_of(self).inside.update_tables()
        run_of(self)._save_to_state_dict(destination, prefix, keep_vars)
        own: dict[str, Tensor] = {}
        super()._save_to_state_dict(own, "", keep_vars)
        destination |= {prefix + name: x for name, x in own.items() if not _is_shown_weight(name)}

    def load_state_dict(
        self, state_dict: Mapping[str, Tensor], strict: bool = True, assign: bool = False
    ) -> Any:
        check_state(self, state_dict, "", strict)
        return nn.Module.load_state_dict(self, state_dict, strict, assign)

    def _load_from_state_dict(self, state_dict: dict[str, object], prefix: str, *rest: Any) -> None:
        run, inside = run_of(self), place_of(self).inside
        keys = [prefix + key for key in module_state.entries(run.outline)]
        with _changing_run(self):
            run._load_from_state_dict(
                {key: state_dict.pop(key) for key in keys if key in state_dict}, prefix, *rest
            )
        inside.update_tables()
        _show_weights(self, is_shown=False)
        try:
            super()._load_from_state_dict(state_dict, prefix, *rest)
        finally:
            _show_weights(self)

    def __copy__(self) -> Self:
        """It has modules of its own, and shares all tensors."""
        tensors = [*self.parameters(), *self.buffers(), *place_of(self).inside.given.values()]
        memo: dict[int, object] = {id(x): x for x in tensors}
        return copy.deepcopy(self, memo | {id(run_of(self)): copy.copy(run_of(self))})

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        """Not `__deepcopy__`, which wrappers such as peft's would take for their own."""
        return same, (copying.Whole(self),)

    def _fxquant_restored(self) -> Self:
        """The last step of a copy."""
        _show_weights(self)
        return self

    def _fxquant_state(self) -> dict[str, object]:
        place_of(self).inside.close_tables()
        state = {
            PLACE: place_of(self),
            **vars(self),
            "_compiled_call_impl": None,
        }  # the parts look for the first
        for table in ("_parameters", "_buffers"):
            state[table] = {name: x for name, x in vars(self)[table].items() if not _is_shown_weight(name)}
        return state


def _forward(module: Traced, *args: object, **kwargs: object) -> Any:
    return answer(
        module,
        lambda: module._fxquant_run_graph(*args, **kwargs),
        lambda: super(Traced, module).forward(*args, **kwargs),
        [*args, *kwargs.values()],
    )


def answer(module: Traced, graph: Call, python: Call, arguments: Sequence[object]) -> Any:
    (inside, path, _), caches = place_of(module), caches_in(arguments)
    if inside in IN_PYTHON.get() or were_begun(caches, path, in_python=True):
        return inside.in_python(python, caches)
    if reason := _why_not_graph(module):
        return instead(module, python, caches, reason)
    can_switch = inside.has_python and not (is_transformed() or were_begun(caches, path, in_python=False))
    if can_switch and torch.is_grad_enabled() and any(x.requires_grad for x in tensors_in(arguments)):
        with contextlib.suppress(FxQuantError):  # the graph then refuses only a `backward`
            return instead(module, python, caches, "an input wants a gradient")
    # A part of a model cannot tell, since the parts before it fill the same cache.
    if can_switch and not path and any(map(is_filled, caches)):
        if holds_a_prefix():
            return instead(module, python, caches, "the cache holds a tuned prefix")
        if inside.is_rewritten:
            inside.say(REBUILT)
    try:
        output = graph()
    except InputError as error:
        if not can_switch or isinstance(error, RunError):
            raise
        try:
            return instead(module, python, caches, f"the graph cannot serve this call ({_cause(error)})")
        except Exception:
            raise error from error.__cause__
    inside.hide_results()
    mark([*caches, *caches_in([output])], path, in_python=False)
    return output


def instead(module: Traced, python: Call, caches: Sequence[object], reason: str) -> Any:
    inside, name = place_of(module).inside, type(module).__name__
    if inside.had_hooks:
        raise InputError(f"The graph of {name} holds its own hooks, so that must run, but {reason}.")
    output = inside.in_python(python, caches)
    inside.say(f"{name} runs its own Python, one quantized layer at a time, as {reason}.")
    return output


@contextlib.contextmanager
def _changing_run(module: Traced) -> Iterator[None]:
    """nn.Module's own methods must not see the program's tensors, which are never written to."""
    inside = place_of(module).inside
    edited, weights = inside.edited_tensors(), run_of(module).program.weights
    _show_weights(module, is_shown=False)
    try:
        yield
    finally:
        _show_weights(module)
        if run_of(module).program.weights is not weights:
            inside.follow_run(edited)


def install(
    module: nn.Module,
    run: ProgramModule,
    kind: type[Kind],
    prefix: str = "",
    others: Container[nn.Module] = (),
    *,
    holds_hooks: bool = True,
) -> Kind:
    """Makes `module`, a copy that is ours to change, run `run`. It drops its tensors, of which it needs only the types.

    `prefix` is its path in the model whose names the program has. Its children among `others` are left alone.
    Its own hooks go too, unless the graph was traced without them.
    """
    parts, had_hooks = dict(_own_modules(module, prefix, others, set())), holds_hooks and is_hooked(module)
    if had_hooks:
        for table in forward_hooks(module):
            table.clear()
        vars(module).pop("forward", None)
    classes = {
        part: subclass(kind if part is module else _mixin(part), type(part)) for part in parts.values()
    }
    inside = Inside(module, parts, had_hooks=had_hooks)
    names: dict[int, list[str]] = collections.defaultdict(list)
    for path, part in parts.items():
        for name, tensor in (*part._parameters.items(), *part._buffers.items()):
            names[id(tensor)].append(f"{path}.{name}".lstrip("."))
    slots = {path: _slots(part, path, names) for path, part in parts.items()}
    for path, part in parts.items():
        for name in slots[path]:
            (part._parameters if name in part._parameters else part._buffers).pop(name)
        for table in state_dict_hooks(part):
            table.clear()
        part.__class__ = classes[part]
        vars(part).update({PLACE: Place(inside, path, slots[path]), "training": False})
    vars(module)[RUN] = run
    assert isinstance(module, kind)
    _show_weights(module)
    return module


def _mixin(module: nn.Module) -> type[Inner]:
    return Parametrization if isinstance(module, ParametrizationList) else Inner


def _own_modules(
    module: nn.Module, path: str, others: Container[nn.Module], seen: set[nn.Module]
) -> Iterator[tuple[str, nn.Module]]:
    seen.add(module)
    yield path, module
    for name, child in module._modules.items():
        if not (child is None or child in others or child in seen or isinstance(child, Part)):
            yield from _own_modules(child, f"{path}.{name}".lstrip("."), others, seen)


def _slots(module: nn.Module, path: str, names: Mapping[int, list[str]]) -> dict[str, Slot]:
    return {
        name: Slot(
            f"{path}.{name}".lstrip("."),
            names[id(x)][0],
            len(names[id(x)]) > 1,
            tuple(x.shape),
            x.dtype,
            name in module._parameters,
        )
        for name, x in (*module._parameters.items(), *module._buffers.items())
        if x is not None
    }


def run_of(module: Traced) -> ProgramModule:
    return vars(module)[RUN]


def edit_of(module: Traced) -> Edit | None:
    """What was done to the module since it was traced, and so is not in its graph."""
    return place_of(module).inside.edit()


def check_state(module: Traced, state_dict: Mapping[str, object], prefix: str, strict: bool) -> None:
    """Refuses a state dict that does not fit, before anything is loaded."""
    named = itertools.chain(
        module.named_parameters(remove_duplicate=False), module.named_buffers(remove_duplicate=False)
    )
    added = {prefix + name for name, _ in named if not _is_shown_weight(name)}
    rest: Any = collections.OrderedDict((key, x) for key, x in state_dict.items() if key not in added)
    rest._metadata = getattr(state_dict, "_metadata", {})
    run_of(module).check_state(rest, prefix, strict)


def _why_not_graph(module: Traced) -> str | None:
    inside = place_of(module).inside
    if edit := inside.edit(of_graph_only=True):
        return str(edit)
    has_mode = inside.run.outline.metadata.has_training_mode or (inside.asks_for_mode and inside.has_python)
    return "it is in training mode" if inside.training and has_mode else None


@constant_to_dynamo
def _follows_graph(module: Traced) -> bool:
    return _why_not_graph(module) is None


def _is_shown_weight(name: str) -> bool:
    return name == _ANCHOR or name.startswith(module_state.WEIGHTS)


def _show_weights(module: Traced, *, is_shown: bool = True) -> None:
    """Lists the program's weights as the module's own, so that a parent's `parameters()` finds them.

    The program is no child, as a Sequential would call it.
    """
    tables: list[dict[str, Any]] = [module._parameters, module._buffers]
    for table in tables:
        for name in list(filter(_is_shown_weight, table)):
            del table[name]
    if not is_shown:
        return
    run = run_of(module)
    weights = (
        {} if run.source else {module_state.WEIGHTS + name: x for name, x in run.program.weights.items()}
    )
    parameters = {} if run.hides_parameters else weights
    module._buffers.update(weights if run.hides_parameters else {})
    # A model reads its dtype and device off its first parameter, which must not be a scale.
    anchor = run.anchor()
    first = next(((name, x) for name, x in parameters.items() if x.dtype is anchor.dtype), (_ANCHOR, anchor))
    ordered = dict([first]) | parameters | tables[0]
    tables[0].clear()
    tables[0].update(ordered)


def _cause(error: InputError) -> str:
    return str(error).partition(". ")[0].partition(";")[0].removesuffix(".")
