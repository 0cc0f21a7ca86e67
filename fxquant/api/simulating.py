"""simulate."""

from __future__ import annotations

from collections.abc import Collection

from fxquant.errors import InputError
from fxquant.ir.program import Program
from fxquant.workflow.simulated import SimulatedModel


def simulate(program: Program, *, weights: bool | Collection[str] = False) -> SimulatedModel:
    """A module that is called like the model, computes what the quantized one will, and has gradients.

    `program` is the one that `after_pass` gets just before "insert_qdq". The module's parameters are the scales and
    offsets, and also the `weights` that are named, or all for True. `write_back()` gives the result to the program.
    """
    if not isinstance(program, Program):
        raise InputError(
            f"fq.simulate takes the program that after_pass gets, not a {type(program).__name__}."
        )
    return SimulatedModel(program, weights)
