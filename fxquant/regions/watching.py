"""A few runs of the float model, which show how each module is called, and which ones no graph can stand for."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fxquant.calibration.storage import Store
from fxquant.compat import kv_layers, torch_api
from fxquant.compat.torch_api import tree_leaves
from fxquant.errors import CaptureError
from fxquant.frontends.torch import blame
from fxquant.frontends.torch.recorded import Call
from fxquant.frontends.torch.tracing import autocast_dtypes
from fxquant.hosts.weights import DESCRIPTIONS, function_name
from fxquant.models import hugging_face, trees
from fxquant.models.float_model import attributes_kept, changed_settings, settings_of
from fxquant.regions.trials import Trial
from fxquant.runs.progress import progress

_CALLS_KEPT = 2  # of each kind, in each run
_MOST_KINDS = 12


class Observations(TorchFunctionMode):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.calls: dict[nn.Module, list[Call]] = collections.defaultdict(list)  # some of those with values
        # For each module, those inside it that outside code calls, with the line that does.
        self.guests: dict[nn.Module, dict[nn.Module, str]] = collections.defaultdict(dict)
        self.written: dict[nn.Module, set[str]] = collections.defaultdict(
            set
        )  # the attributes that runs change
        # The transformers models around a KV cache's user, and whether each was given embeddings, not ids.
        self.decoders: dict[nn.Module, bool] = {}
        self.attending: set[nn.Module] = set()  # those whose own code computes attention
        self.under_autocast: set[nn.Module] = set()
        self._objections: dict[nn.Module, str] = {}
        self._takes_size: dict[nn.Module, str | None] = {}
        self._kinds: dict[nn.Module, set[str]] = collections.defaultdict(set)
        self._turns: dict[nn.Module, int] = {}
        self._running: dict[
            nn.Module, Mapping[str, object]
        ] = {}  # each with its keywords, the outermost first
        self._store, self._holders = Store.beside(None), _holders(model)
        self._with_matrix = set(filter(has_matrix, model.modules()))

    def watch(self, trials: Iterable[Trial]) -> None:
        with attributes_kept(self.model):
            for module in self.model.modules():
                has_own = torch_api.has_hooks(module) and holds_its_hooks(module)
                name = torch_api.CALL_WITH_HOOKS if has_own else "forward"
                vars(module)[name] = self._watched(module, getattr(module, name))
            self._settings = {module: settings_of(module) for module in self.model.modules()}
            for trial in progress(trials, "Watching the model"):
                trial._replace(action=functools.partial(self._run, trial.action)).run(self.model)

    def objection(self, module: nn.Module) -> str | None:
        """Why no graph can stand for it, whether or not it traces."""
        return self._objections.get(module) or self._takes_size.get(module)

    def turn(self, module: nn.Module) -> int:
        """Its place in the order of first calls. Those that were never called come last."""
        return self._turns.get(module, len(self._turns))

    def _run(self, action: Callable[[nn.Module], object], target: nn.Module) -> None:
        self._kept, self._sizes = collections.Counter[tuple[nn.Module, str]](), set[int]()
        self._around = self._holders[id(target)][0]  # these count as running
        with self:
            action(target)
        for module in self._settings:
            self._note_changes(module)

    def _watched(self, module: nn.Module, run: Callable[..., object]) -> Callable[..., object]:
        """No hook would do, as some libraries call `forward` itself."""

        @functools.wraps(run)
        def watched(*args: object, **kwargs: object) -> object:
            if module in self._running:
                return run(*args, **kwargs)
            self._running[module] = kwargs
            try:
                before = self._enter(module, args, kwargs)
                output = run(*args, **kwargs)
            finally:
                del self._running[module]
            if before is not None and before != _contents((args, kwargs)):
                self._object(module, "it writes into a dict or a list that it is given")
            elif _contents(output) is None:
                self._object(module, "it returns an object that a graph cannot carry")
            return output

        return watched

    def _object(self, module: nn.Module, reason: str) -> None:
        if module not in self._objections:
            self._objections[module] = f"{reason}, at {blame.calling_place(module)}"

    def _enter(self, module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        """Returns the arguments' contents."""
        self._turns.setdefault(module, len(self._turns))
        self._note_use(module)
        self._note_changes(module)
        if module not in self._with_matrix and len(self._running) > 1:
            return None
        if autocast_dtypes():
            self.under_autocast.add(module)
            self._object(module, "it runs under autocast")
        self._note_numbers(module, tree_leaves((args, kwargs)))
        if (contents := _contents((args, kwargs))) is None:
            self._object(module, "it takes an object that a graph cannot carry")
        elif len(self._kinds[module]) > _MOST_KINDS:
            self._object(module, "it is called in too many ways")
        elif module is not self.model:
            self._keep(module, args, kwargs)
        return contents

    def _note_numbers(self, module: nn.Module, leaves: Sequence[object]) -> None:
        """A graph would fix a number. One that is a size of the batch in every run is taken to be that."""
        if len(self._running) == 1:
            self._sizes |= {size for x in leaves if isinstance(x, Tensor) for size in x.shape if size > 1}
        if not any(type(leaf) is int and leaf in self._sizes for leaf in leaves):
            self._takes_size[module] = None
        elif module not in self._takes_size:
            self._takes_size[module] = f"it is passed a size, at {blame.calling_place(module)}"

    def _keep(self, module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        if (cache := next(filter(kv_layers.is_cache, (*args, *kwargs.values())), None)) is not None:
            kv_layers.keep_all_tokens(cache)  # as a region will
            for decoder in filter(hugging_face.is_pretrained_model, self._running):
                self.decoders.setdefault(decoder, self._running[decoder].get("inputs_embeds") is not None)
        kwargs = {name: x for name, x in kwargs.items() if name not in hugging_face.hints_to(module)}
        tensors: list[Tensor] = []
        tree = trees.flatten((args, kwargs), tensors, "", cache)
        kind = repr((tree, [(x.dtype, x.dim()) for x in tensors]))
        self._kinds[module].add(kind)
        if tensors and all(x.numel() for x in tensors) and self._kept[module, kind] < _CALLS_KEPT:
            self._kept[module, kind] += 1
            held, shapes = (
                self._store.hold([x.clone() for x in tensors]),
                tuple(tuple(x.shape) for x in tensors),
            )
            self.calls[module].append(
                Call(tree, shapes, held.get, None if cache is None else kv_layers.snapshot(cache))
            )

    def _note_changes(self, module: nn.Module) -> None:
        # weight_norm and pruning set `weight` before each call, from parameters such as `weight_v`.
        derived = {name.rpartition("_")[0] for name, _ in module.named_parameters(recurse=False)}
        if names := changed_settings(module, self._settings[module]) - derived:
            self.written[module] |= names
            reason = f"a call changes {type(module).__name__}.{min(names)}, in {blame.defining_place(module)}"
            for holder in (module, *(holder for place in self._holders[id(module)] for holder in place)):
                self._objections.setdefault(holder, reason)

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if (name := function_name(function)) not in DESCRIPTIONS:
            for leaf in tree_leaves((args, kwargs)):
                self._note_use(leaf)
        result = function(*args, **(kwargs or {}))
        if name in ("scaled_dot_product_attention", "softmax") and getattr(result, "ndim", 0) == 4:
            self.attending.update(list(self._running)[-1:])
        return result

    def _note_use(self, member: object) -> None:
        """A tied tensor or a shared module has several places. It is used at the one whose holders are running."""

        def idle(place: list[nn.Module]) -> list[nn.Module]:
            return [module for module in place if module not in self._running and module not in self._around]

        place = min(self._holders.get(id(member), [[]]), key=lambda place: len(idle(place)))
        inward = [*place, member] if isinstance(member, nn.Module) else place
        for holder in filter(has_forward, idle(place)):
            guest = next(
                (module for module in inward[place.index(holder) :] if module in self._running), None
            )
            if guest is None:
                self._object(holder, "outside code reads a weight of it")
            elif guest not in self.guests[holder]:
                self.guests[holder][guest] = blame.calling_place(guest)


def has_matrix(module: nn.Module) -> bool:
    return any(weight.dim() > 1 and weight.is_floating_point() for weight in module.parameters())


def has_forward(module: nn.Module) -> bool:
    """A list of modules has none."""
    return type(module).forward is not nn.Module.forward


def holds_its_hooks(module: nn.Module) -> bool:
    """A layer's hooks may compute its weight, so they are traced with it, as are those around a patched `forward`.

    Any other module's run around its graph.
    """
    return "forward" in vars(module) or (
        torch_api.has_hooks(module) and next(module.children(), None) is None
    )


def _holders(model: nn.Module) -> dict[int, list[list[nn.Module]]]:
    """For each place of a module or a tensor, by its id, the modules around it."""
    around: dict[str, list[nn.Module]] = {}
    holders: dict[int, list[list[nn.Module]]] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        outer = around[path.rpartition(".")[0]] if path else []
        around[path] = [*outer, module]
        holders.setdefault(id(module), []).append(outer)
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            holders.setdefault(id(tensor), []).append(around[path])
    return holders


def _contents(value: object) -> tuple[trees.Tree, list[int]] | None:
    """Its structure and its tensors' identities; None if a graph cannot take or return it."""
    tensors: list[Tensor] = []
    try:
        tree = trees.flatten(value, tensors, "", next(filter(kv_layers.is_cache, tree_leaves(value)), None))
    except CaptureError:
        return None
    return tree, list(map(id, tensors))
