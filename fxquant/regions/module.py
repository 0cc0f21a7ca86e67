"""The model with its regions swapped in. It is a copy of the user's, of a subclass of its class."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from fxquant.compat.torch_api import drop_hooks, tree_leaves
from fxquant.eager.installation import refuse_saving
from fxquant.eager.modules import Matrix, ReplacedModule
from fxquant.errors import CaptureError, InputError, first_line
from fxquant.ir.annotations import module_of
from fxquant.ir.layers import LAYER_OPS, Layer, kind_of, weight_of
from fxquant.ir.program import Program
from fxquant.ir.types import dtype_of, sample_shape
from fxquant.models import as_module, calls, hugging_face
from fxquant.models.float_model import changed_settings, settings_of
from fxquant.models.module import ProgramModule
from fxquant.models.quantized import QuantizedModel
from fxquant.regions import closures
from fxquant.regions.watching import DESCRIPTIONS, holds_its_hooks

_STATE = "_fxquant_regions"


class Region(nn.Module):
    """Comes before the class of one of the model's modules, whose `forward` is then a graph's."""

    NAMES = ("anchor", "compute", "run")
    run: ProgramModule
    # During calibration it takes the place of the graph.
    compute: Callable[[list[Tensor]], Sequence[object]] | None = None
    # The modules that the graph stands for, and the attributes that each had when it was traced.
    _traced: tuple[list[nn.Module], list[dict[str, object]]]

    def forward(self, *args: object, **kwargs: object) -> object:
        self._check_settings()
        if (compute := self.compute) is None:
            return self.run(*args, **kwargs)
        return calls.call(self.run.program.signature, lambda inputs: compute(list(inputs)), args, kwargs)

    def _check_settings(self) -> None:
        modules, before = self._traced
        with contextlib.suppress(RuntimeError, ValueError):  # arrays have no truth value
            if all(map(operator.le, map(dict.items, before), map(dict.items, map(vars, modules)))):
                return
        for module, settings in zip(modules, before, strict=True):
            if changed := changed_settings(module, settings) & settings.keys():
                raise InputError(
                    f"{type(module).__name__}.{min(changed)} was changed, but the region's graph holds the value "
                    "that it was traced with. Set it before quantizing, or use QuantizationMode.eager_mode."
                )

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        """The subclass has no importable name."""
        return _blank, type(self).__bases__, self.__getstate__()


class _SequentialRegion(Region):
    """`run` is no step of the sequence."""

    def __iter__(self) -> Iterator[nn.Module | None]:
        return (module for module in self._modules.values() if module is not self.run)

    def __len__(self) -> int:
        return len(self._modules) - 1

    def __getitem__(self, index: int | slice) -> nn.Module | None:
        return (
            nn.Sequential(*filter(None, list(self)[index])) if isinstance(index, slice) else list(self)[index]
        )


class _GoneWeight:
    """In the place of a weight that a program has taken over. Models ask such weights for their dtype and size."""

    def __init__(self, name: str, weight: Tensor, anchor: Tensor) -> None:
        self._name, self._shell, self._anchor = name, weight.detach().to("meta"), anchor

    def __getattr__(self, name: str) -> object:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in DESCRIPTIONS:
            self._refuse()
        return getattr(self._anchor if name == "device" else self._shell, name)

    @classmethod
    def __torch_function__(
        cls, function: object, types: object, args: object = (), kwargs: object = None
    ) -> None:
        next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls))._refuse()

    def _refuse(self, *_: object) -> NoReturn:
        raise InputError(
            f"{self._name} is now inside a traced region, which can only be called whole, as it was for the "
            "example. Quantize with an example that takes this path, or use QuantizationMode.eager_mode."
        )

    __getitem__ = _refuse


@dataclasses.dataclass(frozen=True)
class Host:
    """What a model of regions knows of itself. It never changes, so copies share it."""

    program: Program  # its graph is empty, and it has the model's metadata, classes and side files
    paths: tuple[str, ...]  # of the regions
    # For each layer that servers fuse, the first of its set.
    fused_with: Mapping[str, str] = dataclasses.field(default_factory=dict)
    # The tensors outside the regions that are plain attributes, and that no call changes.
    constants: tuple[str, ...] = ()
    example: object = None
    outer: tuple[str, ...] = ()  # the paths of the modules that no region's graph stands for

    def __deepcopy__(self, memo: object) -> Host:
        return self

    def __reduce__(self) -> tuple[object, ...]:
        """A pickle may be shipped, and the example is the user's data."""
        return Host, (self.program, self.paths, self.fused_with, self.constants, None, self.outer)


class RegionModel(QuantizedModel):
    """Comes before the user's class in the result's. It adds no public name that the class could have too."""

    def __getattr__(self, name: str) -> Any:
        if name == "graph_module" and name not in self._modules:
            from fxquant.regions.joining import listing, traced_whole

            try:
                return traced_whole(self, listing(self), host_of(self).example).graph_module
            except CaptureError as error:
                raise AttributeError(f"This model has no single graph. {first_line(error)}") from error
        return super().__getattr__(name)

    def _apply(self, change: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        for run in runs_of(self).values():  # first, so that nothing has changed if one refuses
            run.check_change(change)
        return super()._apply(change, recurse)

    def train(self, mode: bool = True) -> Self:
        for run in runs_of(self).values():
            run.check_mode(mode)
        return super().train(mode)

    def load_state_dict(
        self, state_dict: Mapping[str, Tensor], strict: bool = True, assign: bool = False
    ) -> Any:
        for path, run in runs_of(self).items():
            run.check_state(state_dict, f"{path}.run.", strict)
        return super().load_state_dict(state_dict, strict, assign)

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        """The subclass has no importable name."""
        return _blank, type(self).__bases__, self.__getstate__()


@functools.cache
def _subclass(mixin: type, cls: type) -> type[nn.Module]:
    # transformers looks its tables up by these.
    members: dict[str, object] = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    if issubclass(mixin, Region) and issubclass(cls, nn.Module):  # libraries read the signature
        members["forward"] = functools.wraps(cls.forward)(
            lambda *args, **kwargs: mixin.forward(*args, **kwargs)
        )
    return type(cls.__name__, (mixin, cls), members)


def _mix_in(mixin: type, module: nn.Module) -> None:
    cls: type = type(module)
    module.__class__ = _subclass(mixin, cls)


def _blank(mixin: type, cls: type) -> nn.Module:
    return object.__new__(_subclass(mixin, cls))


def host_of(model: RegionModel) -> Host:
    return vars(model)[_STATE]


def regions_of(model: RegionModel) -> dict[str, Region | ReplacedModule]:
    modules = dict(model.named_modules(remove_duplicate=False))
    return {
        path: region
        for path in host_of(model).paths
        if isinstance(region := modules[path], Region | ReplacedModule)
    }


def runs_of(model: RegionModel) -> dict[str, ProgramModule]:
    return {path: region.run for path, region in regions_of(model).items()}


def assemble(model: nn.Module, host: Host, programs: Mapping[str, Program]) -> RegionModel:
    """A copy of the float `model` that runs the programs. It shares no tensor that could be written to."""
    outer = outer_modules(model, programs)
    anchors = {path: _anchor(model.get_submodule(path), program) for path, program in programs.items()}
    runs = {path: as_module(program).hide_parameters() for path, program in programs.items()}
    memo = _without_weights(model, anchors, tensors_of(outer).values())
    for path, run in runs.items():
        if not run.program.module_classes:
            memo[id(model.get_submodule(path))] = _lone_layer(model.get_submodule(path), run)
    try:
        result = copy.deepcopy(model, memo)
        closures.rebind(result, memo)
    except Exception as error:
        raise CaptureError(f"The model cannot be copied: {first_line(error)}.") from error
    hugging_face.forget_folder(result)
    for path, run in runs.items():
        if inner := list(map(result.get_submodule, run.program.module_classes)):
            _make_region(result.get_submodule(path), inner, run)
        result.get_submodule(path).register_parameter("anchor", anchors[path])
    _mix_in(RegionModel, result)
    assert isinstance(result, RegionModel)
    vars(result)[_STATE] = dataclasses.replace(host, outer=tuple(outer))
    refuse_saving(result)
    for module in result.modules():
        module.training = False  # not .eval(), which subclasses override
    return _without_gradients(result)


def _anchor(module: nn.Module, program: Program) -> nn.Parameter:
    """A model reads its dtype and device off its first parameter, which must not be a scale."""
    dtype = next(weight.dtype for weight in module.parameters() if weight.is_floating_point())
    return nn.Parameter(torch.empty(0, dtype=dtype, device=program.device), requires_grad=False)


def _without_weights(
    model: nn.Module, anchors: Mapping[str, Tensor], kept: Iterable[Tensor]
) -> dict[int, object]:
    """A memo for deepcopy that leaves out the weights of the regions, at the paths of `anchors`, but for the `kept`."""
    # deepcopy refuses a tensor that has a history.
    memo: dict[int, object] = {
        id(x): x.detach().clone() for x in plain_tensors(model.named_modules()).values()
    }
    for path, anchor in anchors.items():
        module = model.get_submodule(path)
        for name, tensor in (*module.named_parameters(path), *module.named_buffers(path)):
            memo[id(tensor)] = _GoneWeight(name, tensor, anchor)
    for tensor in kept:
        memo.pop(id(tensor), None)
    return memo


def _make_region(module: nn.Module, inner: list[nn.Module], run: ProgramModule) -> None:
    """`inner` are the modules that the graph stands for."""
    if holds_its_hooks(module):
        drop_hooks(module)
    vars(module).pop("forward", None)
    traced = [part for part in inner if settings_of(part)]
    settings = list(map(settings_of, traced))
    for part in inner:
        for table in (part._parameters, part._buffers):
            gone = [name for name, weight in table.items() if isinstance(weight, _GoneWeight)]
            vars(part).update({name: table.pop(name) for name in gone})
    _mix_in(_SequentialRegion if isinstance(module, nn.Sequential) else Region, module)
    module.add_module("run", run)
    vars(module)["_traced"] = traced, settings


def _lone_layer(original: nn.Module, run: ProgramModule) -> nn.Module:
    """For a program that was built, not traced, and is one torch.nn layer."""
    program = run.program
    node = next(node for node in program.graph.nodes if kind_of(node))
    layer, weight = Layer(module_of(node), LAYER_OPS[node.target][0]), weight_of(node)
    matrix = Matrix(layer, sample_shape(weight), dtype_of(weight), len(program.signature.inputs[0].dims))
    return ReplacedModule(matrix, run, original)


def _without_gradients(model: RegionModel) -> RegionModel:
    for weight in model.parameters():
        weight.requires_grad_(False)
    return model


def with_runs(model: RegionModel, runs: Mapping[str, ProgramModule], host: Host | None = None) -> RegionModel:
    """A copy whose regions run these."""
    memo: dict[int, object] = {id(old): runs[path].hide_parameters() for path, old in runs_of(model).items()}
    result = copy.deepcopy(model, memo)
    vars(result)[_STATE] = host or host_of(model)
    return _without_gradients(result)


def plain_tensors(modules: Iterable[tuple[str, nn.Module]]) -> dict[str, Tensor]:
    """The modules' attributes that are tensors, but no parameters or buffers."""
    return {
        f"{path}.{name}".lstrip("."): value
        for path, module in modules
        for name, value in vars(module).items()
        if isinstance(value, Tensor)
    }


def tensors_of(modules: Mapping[str, nn.Module]) -> dict[str, Tensor]:
    """Their own parameters and buffers."""
    return {
        name: tensor
        for path, module in modules.items()
        for name, tensor in (
            *module.named_parameters(path, False, False),
            *module.named_buffers(path, False, False),
        )
    }


def outer_tensors(model: RegionModel) -> dict[str, Tensor]:
    """Those of the model's own Python."""
    return tensors_of({path: model.get_submodule(path) for path in host_of(model).outer})


def outer_modules(model: nn.Module, programs: Mapping[str, Program]) -> dict[str, nn.Module]:
    """The modules of a float model that none of the programs stands for, by all their paths."""
    modules = dict(model.named_modules(remove_duplicate=False))
    homes = {modules[path]: path for path in programs}
    inside = {
        inner
        for path, module in modules.items()
        if (home := homes.get(module))
        for inner in paths_inside(programs[home], home, path)
    }
    return {path: module for path, module in modules.items() if path not in inside}


def paths_inside(program: Program, home: str, path: str) -> set[str]:
    """Those of the modules that the region at `home` stands for, as they are at `path`, which may be another."""
    return {path, *(path + inner.removeprefix(home) for inner in program.module_classes)}
