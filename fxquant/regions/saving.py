"""A model of regions as the one program that the saved format holds, and back."""

from __future__ import annotations

import dataclasses

from torch import Tensor, nn

from fxquant import libraries
from fxquant.errors import LoadError, first_line
from fxquant.hosts.whole import check_modules
from fxquant.ir.program import Program
from fxquant.models import hugging_face, module_state
from fxquant.models.float_model import settings_of
from fxquant.regions.module import Host, RegionModel, assemble, host_of, outer_tensors, plain_tensors, runs_of

_WAY_OUT = "Pass the float model too, as fq.load(folder, model=model). It supplies the code, and no tensor."


def as_program(model: RegionModel) -> Program:
    """That of a lowered model lacks the regions' values."""
    host = host_of(model)
    program = host.program.copy()
    program.regions = {path: run.outline for path, run in runs_of(model).items()}
    plain = plain_tensors(model.named_modules())
    constants = {name: plain[name] for name in host.constants if name in plain}
    weights = module_state.map_tied(Tensor.detach, outer_tensors(model) | constants)
    program.carried = dataclasses.replace(program.carried, weights=weights)
    if flags := _flags(model):
        program.metadata = dataclasses.replace(
            program.metadata, habits={**(program.metadata.habits or {}), "flags": flags}
        )
    return program


def _flags(model: nn.Module) -> dict[str, bool]:
    """A model of transformers may note in one that it has rescaled its weights."""
    return {
        f"{path}.{name}": value
        for path, module in model.named_modules()
        if hugging_face.is_pretrained_model(module)
        for name, value in settings_of(module).items()
        if type(value) is bool and not name.startswith("_")
    }


def as_model(program: Program, model: nn.Module | None) -> RegionModel:
    """`model` supplies the Python around the regions. One of transformers' own classes is built from its config."""
    model = _built(program) if model is None else model
    try:
        check_modules(program, model)
    except LoadError as error:
        raise LoadError(f"{error}. {_WAY_OUT}") from error
    weights = program.carried.weights
    host = dataclasses.replace(program, regions={}, carried=dataclasses.replace(program.carried, weights={}))
    constants = {name: x for name, x in plain_tensors(model.named_modules()).items() if name in weights}
    result = assemble(model, Host(host, tuple(program.regions), constants=tuple(constants)), program.regions)
    hugging_face.set_generation_config(result, program)
    own = outer_tensors(result) | constants
    shapes = [{name: x.shape for name, x in tensors.items()} for tensors in (own, weights)]
    if different := sorted({name for name, _ in shapes[0].items() ^ shapes[1].items()}):
        raise LoadError(f"The saved model and the float one differ in the tensor {different[0]}. {_WAY_OUT}")
    for name, tensor in weights.items():
        owner, _, attribute = name.rpartition(".")
        value = nn.Parameter(tensor, requires_grad=False) if isinstance(own[name], nn.Parameter) else tensor
        setattr(result.get_submodule(owner), attribute, value)
    if isinstance(flags := (program.metadata.habits or {}).get("flags"), dict):
        for name in _flags(result).keys() & flags.keys():
            owner, _, attribute = name.rpartition(".")
            setattr(result.get_submodule(owner), attribute, bool(flags[name]))
    return result


def _built(program: Program) -> nn.Module:
    metadata = program.metadata
    if (metadata.hf_class or metadata.library) and not metadata.is_patched:
        try:
            return libraries.built_from(program)
        except Exception as error:
            raise LoadError(
                f"Cannot build {metadata.hf_class or 'the model'}: {first_line(error)}. {_WAY_OUT}"
            ) from error
    raise LoadError(
        f"This model is regions inside its own Python, which a saved model does not hold. {_WAY_OUT}"
    )
