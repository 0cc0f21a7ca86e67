"""The model with its regions swapped in. It is a copy of the user's, of a subclass of its class."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from fxquant.compat.torch_api import tree_leaves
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
from fxquant.regions.watching import DESCRIPTIONS

_STATE = "_fxquant_regions"


class Region(nn.Module):
    """Stands for one of the model's modules. `original` has lost its weights, and gives its other attributes."""

    NAMES = ("anchor", "compute", "original", "run")
    # During calibration it takes the place of the graph.
    compute: Callable[[list[Tensor]], Sequence[object]] | None = None

    def __init__(self, original: nn.Module, run: ProgramModule) -> None:
        super().__init__()
        self.run = run
        traced = {name: (module, settings_of(module)) for name, module in original.named_modules()}
        vars(self).update(original=original, _traced=traced, _is_exposed=False)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "original" not in vars(self) or name in self.NAMES:
            return super().__getattr__(name)
        return getattr(self._exposed(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if "original" in vars(self) and name in settings_of(self.original):
            setattr(self._exposed(), name, value)
        else:
            super().__setattr__(name, value)

    def _exposed(self) -> Any:
        """The original, for code that may change it. Each call then checks that it has not."""
        vars(self)["_is_exposed"] = True
        return self.original

    def _check_settings(self) -> None:
        for path, (module, settings) in self._traced.items():
            if changed := changed_settings(module, settings):
                name = ".".join(filter(None, (type(self.original).__name__, path, min(changed))))
                raise InputError(
                    f"{name} was changed, but the region's graph holds the value that it was traced with. Set it "
                    "before quantizing, or use QuantizationMode.eager_mode."
                )

    def extra_repr(self) -> str:
        return type(self.original).__name__

    def forward(self, *args: object, **kwargs: object) -> object:
        if self._is_exposed:
            self._check_settings()
        if (compute := self.compute) is None:
            return self.run(*args, **kwargs)
        return calls.call(self.run.program.signature, lambda inputs: compute(list(inputs)), args, kwargs)


class _SequentialRegion(Region):
    def __len__(self) -> int:
        return len(self.original)

    def __getitem__(self, index: int | slice) -> nn.Module:
        return self._exposed()[index]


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

    def __deepcopy__(self, memo: object) -> Host:
        return self

    def __reduce__(self) -> tuple[object, ...]:
        """A pickle may be shipped, and the example is the user's data."""
        return Host, (self.program, self.paths, self.fused_with, self.constants)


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
        return _blank, (type(self).__bases__[1],), self.__getstate__()


@functools.cache
def _subclass(cls: type) -> type[RegionModel]:
    # transformers looks its tables up by these.
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    return type(cls.__name__, (RegionModel, cls), names)


def _blank(cls: type) -> RegionModel:
    return object.__new__(_subclass(cls))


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
    memo: dict[int, object] = {}
    anchors = {}
    for tensor in plain_tensors(model.named_modules()).values():  # deepcopy refuses those that have a history
        memo[id(tensor)] = tensor.detach().clone()
    for path in programs:
        module = model.get_submodule(path)
        # A model reads its dtype and device off its first parameter, which must not be a scale.
        dtype = next(weight.dtype for weight in module.parameters() if weight.is_floating_point())
        anchors[path] = nn.Parameter(
            torch.empty(0, dtype=dtype, device=programs[path].device), requires_grad=False
        )
        for name, tensor in (*module.named_parameters(path), *module.named_buffers(path)):
            memo[id(tensor)] = _GoneWeight(name, tensor, anchors[path])
    for tensor in outer_tensors(model, programs).values():
        memo.pop(id(tensor), None)
    try:
        result = copy.deepcopy(model, memo)
    except Exception as error:
        raise CaptureError(f"The model cannot be copied: {first_line(error)}.") from error
    hugging_face.forget_folder(result)
    swaps = {}
    for path, program in programs.items():
        original = result.get_submodule(path)
        swaps[original] = _stand_in(original, as_module(program).hide_parameters())
        swaps[original].register_parameter("anchor", anchors[path])
    for _, module in list(outer_modules(result, swaps)):
        module._modules.update(
            {name: swaps[child] for name, child in module._modules.items() if child in swaps}
        )
    cls: type = type(model)
    result.__class__ = _subclass(cls)
    assert isinstance(result, RegionModel)
    vars(result)[_STATE] = host
    refuse_saving(result)
    for module in result.modules():
        module.training = False  # not .eval(), which subclasses override
    return _without_gradients(result)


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


def outer_tensors(model: nn.Module, paths: Iterable[str]) -> dict[str, Tensor]:
    """The parameters and buffers of the model's own Python, outside the regions at these paths."""
    return {
        name: tensor
        for path, module in outer_modules(model, set(map(model.get_submodule, paths)))
        for name, tensor in (
            *module.named_parameters(path, False, False),
            *module.named_buffers(path, False, False),
        )
    }


def outer_modules(
    module: nn.Module, regions: Container[nn.Module], path: str = ""
) -> Iterator[tuple[str, nn.Module]]:
    yield path, module
    for name, child in module._modules.items():
        if child is not None and child not in regions:
            yield from outer_modules(child, regions, f"{path}.{name}" if path else name)


def _stand_in(original: nn.Module, run: ProgramModule) -> Region | ReplacedModule:
    program = run.program
    if program.module_classes:
        return (_SequentialRegion if isinstance(original, nn.Sequential) else Region)(original, run)
    # It was built, not traced, and is one torch.nn layer.
    node = next(node for node in program.graph.nodes if kind_of(node))
    layer, weight = Layer(module_of(node), LAYER_OPS[node.target][0]), weight_of(node)
    matrix = Matrix(layer, sample_shape(weight), dtype_of(weight), len(program.signature.inputs[0].dims))
    return ReplacedModule(matrix, run, original)
