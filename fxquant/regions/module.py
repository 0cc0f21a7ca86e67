"""The model with its regions swapped in. It is a copy of the user's, of a subclass of its class."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

from torch import Tensor, nn

from fxquant.eager.modules import ReplacedModule
from fxquant.errors import CaptureError, first_line
from fxquant.hosts import closures, traced
from fxquant.hosts.inside import Edit
from fxquant.hosts.layers import Matrix
from fxquant.hosts.parts import subclass
from fxquant.hosts.saving import refuse_saving
from fxquant.hosts.traced import Traced, run_of
from fxquant.hosts.weights import WeightHandle
from fxquant.ir.annotations import module_of
from fxquant.ir.layers import LAYER_OPS, Layer, kind_of, weight_of
from fxquant.ir.program import Program
from fxquant.ir.types import dtype_of, sample_shape
from fxquant.models import as_module, calls, hugging_face
from fxquant.models.module import ProgramModule
from fxquant.models.module_state import keeping_ties
from fxquant.models.quantized import QuantizedModel
from fxquant.regions.watching import holds_its_hooks

_STATE, _COMPUTE = "_fxquant_regions", "_fxquant_compute"
_OUT_OF_REACH = "it reaches for that past the module that holds it. Use QuantizationMode.eager_mode."


class Region(Traced):
    """One of the model's modules, whose calls a graph answers."""

    def _fxquant_run_graph(self, *args: object, **kwargs: object) -> object:
        if (compute := vars(self).get(_COMPUTE)) is None:
            return run_of(self).forward(*args, **kwargs)
        return calls.call(run_of(self).program.signature, lambda inputs: compute(list(inputs)), args, kwargs)


def set_compute(
    region: Region | ReplacedModule, compute: Callable[[list[Tensor]], Sequence[object]] | None
) -> None:
    """During calibration it takes the place of the graph."""
    vars(region)[_COMPUTE if isinstance(region, Region) else "compute"] = compute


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
        return super()._apply(keeping_ties(change), recurse)

    def load_state_dict(
        self, state_dict: Mapping[str, Tensor], strict: bool = True, assign: bool = False
    ) -> Any:
        for path, region in regions_of(self).items():
            if isinstance(region, Region):
                traced.check_state(region, state_dict, f"{path}.", strict)
            elif region is self.get_submodule(path):  # an adapter around it has other keys
                region.run.check_state(state_dict, f"{path}.run.", strict)
        return super().load_state_dict(state_dict, strict, assign)

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        """The subclass has no importable name."""
        return _blank, (type(self).__bases__[-1],), self.__getstate__()


def _blank(cls: type) -> nn.Module:
    return object.__new__(subclass(RegionModel, cls))


def host_of(model: RegionModel) -> Host:
    return vars(model)[_STATE]


def regions_of(model: RegionModel) -> dict[str, Region | ReplacedModule]:
    """Each may by now be inside a wrapper, such as an adapter."""
    modules, found = dict(model.named_modules(remove_duplicate=False)), {}
    for path in host_of(model).paths:
        inside = modules[path].modules() if path in modules else ()
        if (region := next((m for m in inside if isinstance(m, Region | ReplacedModule)), None)) is not None:
            found[path] = region
    return found


def runs_of(model: RegionModel) -> dict[str, ProgramModule]:
    return {path: run_of(r) if isinstance(r, Region) else r.run for path, r in regions_of(model).items()}


def edit_of(model: RegionModel) -> Edit | None:
    """What was done to its regions since they were traced, and so is in none of their graphs."""
    regions, modules = regions_of(model), dict(model.named_modules(remove_duplicate=False))
    for path in host_of(model).paths:
        if path not in regions or regions[path] is not modules[path]:
            return Edit(f"{path} was replaced, as by an adapter", True)
    edits = (traced.edit_of(region) for region in regions.values() if isinstance(region, Region))
    return max(filter(None, edits), key=lambda edit: edit.changes_weights, default=None)


def assemble(model: nn.Module, host: Host, programs: Mapping[str, Program]) -> RegionModel:
    """A copy of the float `model` that runs the programs. It shares no tensor that could be written to."""
    outer = outer_modules(model, programs)
    runs = {path: as_module(program).hide_parameters() for path, program in programs.items()}
    result = _copy(model, runs, tensors_of(outer).values())
    others = set(map(result.get_submodule, (*outer, *runs)))
    for path, run in runs.items():
        if run.program.module_classes:
            module = result.get_submodule(path)
            traced.install(module, run, Region, path, others, holds_hooks=holds_its_hooks(module))
    result.__class__ = subclass(RegionModel, type(model))
    assert isinstance(result, RegionModel)
    vars(result)[_STATE] = dataclasses.replace(host, outer=tuple(outer))
    refuse_saving(result)
    for module in result.modules():
        module.training = False  # not .eval(), which subclasses override
    return _without_gradients(result)


def _copy(model: nn.Module, runs: Mapping[str, ProgramModule], kept: Iterable[Tensor]) -> nn.Module:
    """With its lone layers replaced, and of the regions' tensors only those that are to be `kept`."""
    # deepcopy refuses a tensor that has a history.
    memo: dict[int, object] = {
        id(x): x.detach().clone() for x in plain_tensors(model.named_modules()).values()
    }
    for path, run in runs.items():
        module = model.get_submodule(path)
        for name, x in (*module.named_parameters(path), *module.named_buffers(path)):
            memo[id(x)] = WeightHandle.gone(name, x.shape, x.dtype, run.device, _OUT_OF_REACH)
        if not run.program.module_classes:
            memo[id(module)] = _lone_layer(module, run)
    for tensor in kept:
        memo.pop(id(tensor), None)
    try:
        result = copy.deepcopy(model, memo)
        closures.rebind(result, memo)
    except Exception as error:
        raise CaptureError(f"The model cannot be copied: {first_line(error)}.") from error
    hugging_face.forget_folder(result)
    return result


def _lone_layer(original: nn.Module, run: ProgramModule) -> ReplacedModule:
    """For a program that was built, not traced, and is one torch.nn layer."""
    program = run.program
    node = next(node for node in program.graph.nodes if kind_of(node))
    layer, weight = Layer(module_of(node), LAYER_OPS[node.target][0]), weight_of(node)
    matrix = Matrix(layer, sample_shape(weight), dtype_of(weight), len(program.signature.inputs[0].dims))
    replaced = ReplacedModule(matrix, run, original)
    replaced.register_parameter("anchor", run.anchor())  # a model reads its dtype off its first parameter
    return replaced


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
