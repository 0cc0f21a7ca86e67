"""lower, save and load."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, cast

from torch import nn

from fxquant.api.frozen import frozen_model, frozen_module
from fxquant.backends import saved
from fxquant.backends.lowering import target
from fxquant.eager.installation import state_of
from fxquant.eager.prepared import lower_eager
from fxquant.errors import InputError
from fxquant.ir.program import Program
from fxquant.models import as_module
from fxquant.models.module import ProgramModule
from fxquant.models.quantized import QuantizedModel
from fxquant.regions import saving
from fxquant.regions.module import RegionModel, runs_of, with_runs
from fxquant.runs.modes import plain_modes

if TYPE_CHECKING:
    from fxquant.models.pretrained import Processor


@plain_modes()
def lower(quantized: nn.Module, **options: object) -> QuantizedModel:
    """The model on real kernels, with the same call signature. `quantized` stays usable.

    `round_activations=False` keeps weight-only kernels from rounding their inputs to 8 bits.
    """

    def on_kernels(module: ProgramModule) -> ProgramModule:
        return target.lower(module, **options)

    model = frozen_model(quantized, "lower")
    if isinstance(model, ProgramModule):
        return on_kernels(model)
    if isinstance(model, RegionModel):
        return with_runs(model, {path: on_kernels(run) for path, run in runs_of(model).items()})
    state = state_of(model)
    assert state is not None
    return cast(QuantizedModel, lower_eager(model, state, on_kernels))


@plain_modes()
def save(quantized: nn.Module, folder: str | os.PathLike[str], tokenizer: Processor | None = None) -> None:
    """Writes fxquant's own format into `folder`, whole or not at all. Other files there stay.

    `tokenizer` is saved beside it, in place of the source's own. It may be any processor of transformers.
    """
    saved.save_program(program_to_save(quantized), Path(folder), tokenizer)


def program_to_save(quantized: nn.Module) -> Program:
    model = frozen_model(quantized, "save")
    program = (
        saving.as_program(model) if isinstance(model, RegionModel) else frozen_module(model, "save").program
    )
    if (defaults := getattr(model, "generation_config", None)) is not None:  # users set theirs on it
        program.metadata.generation_config = json.loads(defaults.to_json_string())
    return program


@plain_modes()
def load(folder: str | os.PathLike[str], *, model: nn.Module | None = None) -> QuantizedModel:
    """Reads what `save` wrote. It needs no data, and runs no code from the folder.

    Only a model of several regions whose class is not transformers' own needs `model`, a float one of that class.
    """
    if not isinstance(model, nn.Module | None):
        raise InputError(f"model= must be a float nn.Module, not a {type(model).__name__}.")
    program = saved.load_program(Path(folder))
    with saved.refusing(Path(folder)):
        return saving.as_model(program, model) if program.regions else as_module(program)


def rebuilt(program: Program, like: nn.Module) -> QuantizedModel:
    """The model that runs `program`, which was saved from `like`."""
    if isinstance(like, RegionModel):
        return with_runs(like, {path: as_module(region) for path, region in program.regions.items()})
    return as_module(program)
