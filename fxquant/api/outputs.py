"""lower, save and load."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from fxquant.api.frozen import frozen_module, quantized_model
from fxquant.backends import saved
from fxquant.eager.installation import state_of
from fxquant.eager.prepared import lower_eager
from fxquant.ir.program import Program
from fxquant.models import as_module
from fxquant.runs.modes import plain_modes


@plain_modes()
def lower(quantized: Any, **options: Any) -> Any:
    """The model on real kernels, with the same call signature. `quantized` stays usable.

    `round_activations=False` keeps weight-only kernels from rounding their inputs to 8 bits.
    """
    from fxquant.backends import cpu, gpu

    def on_kernels(module: Any) -> Any:
        lowered: Any = (gpu if module.device.type == "cuda" else cpu).lower(
            frozen_module(module, "lower"), **options
        )
        return lowered

    model = quantized_model(quantized, "lower")
    state = state_of(model)
    return on_kernels(model) if state is None else lower_eager(model, state, on_kernels)


@plain_modes()
def save(quantized: Any, folder: str | os.PathLike[str], tokenizer: Any = None) -> None:
    """Writes fxquant's own format into `folder`, whole or not at all. Other files there stay.

    `tokenizer` is saved beside it, in place of the source's own. It may be any processor of transformers.
    """
    saved.save_program(program_to_save(quantized), Path(folder), tokenizer)


def program_to_save(quantized: Any) -> Program:
    module = frozen_module(quantized, "save")
    if hasattr(module, "generation_config"):  # users set their defaults on it
        module.program.metadata.generation_config = json.loads(module.generation_config.to_json_string())
    return module.program


@plain_modes()
def load(folder: str | os.PathLike[str]) -> Any:
    """Reads what `save` wrote. It needs neither the model's class nor its data, and runs no code from the folder."""
    program = saved.load_program(Path(folder))
    with saved.refusing(Path(folder)):
        return as_module(program)
