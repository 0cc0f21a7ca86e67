"""Saving a model only if it reads back and computes the same."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from fxquant.api.outputs import lower, program_to_save, rebuilt, saved_card
from fxquant.backends import saved
from fxquant.backends.exports.verification import failed_check
from fxquant.compat.precision import full_precision
from fxquant.data.preprocessing import Inputs
from fxquant.data.traits import Traits
from fxquant.evaluation import metrics
from fxquant.evaluation.cost import weight_bytes
from fxquant.evaluation.outputs import main_output
from fxquant.ir.interpreter import relative_error
from fxquant.ir.program import Program
from fxquant.libraries import peft
from fxquant.models import as_module, hugging_face
from fxquant.models.module import program_modules
from fxquant.models.quantized import QuantizedModel
from fxquant.runs.devices import CPU
from fxquant.runs.memory import within_memory
from fxquant.workflow.offloading import offloaded

if TYPE_CHECKING:
    from fxquant.models.pretrained import Processor

_CHECKED_TOKENS = 16
_SAME_RESULTS = 1e-5  # the same operators on the same values, which a library may sum in another order
_MOST_LOWERED_BYTES = 256 << 20  # kernels hold the weights in memory, which a larger run never does


class ReloadReport(NamedTuple):
    """How far the check went."""

    is_compared: bool = False
    kernels: int = 0  # the layers that run on one
    sqnr_db: float | None = None  # of the lowered model against the simulation, if it was lowered


@full_precision()
def save_checked(
    quantized: nn.Module,
    folder: Path,
    processor: Processor | None,
    sample: Inputs | None,
    device: torch.device = CPU,
) -> ReloadReport:
    """As `fq.save`, but before it replaces anything the result is loaded, and run on `sample` if there is one."""
    program, found = program_to_save(quantized, has_processor=processor is not None), []
    base, card = peft.base_of(quantized), saved_card(program)
    saved.save_program(
        program,
        folder,
        processor,
        card,
        lambda stage: found.append(_check(base, program, sample, stage, device)),
    )
    return found[0]


def _check(
    quantized: nn.Module, program: Program, batch: Inputs | None, folder: Path, device: torch.device
) -> ReloadReport:
    loaded = rebuilt(saved.load_program(folder, paged=True), quantized).to(hugging_face.device_of(quantized))
    if batch is None or program.metadata.is_random:
        return ReloadReport()
    if Traits(loaded).is_causal_lm:
        batch = {"input_ids": batch["input_ids"][:, :_CHECKED_TOKENS]}
    batch = hugging_face.with_decoder_ids(loaded, batch)
    # What is saved of a model in eager mode is its traced graph.
    original = quantized if isinstance(quantized, QuantizedModel) else as_module(program.copy())

    def outputs(where: torch.device) -> list[Tensor]:
        with offloaded(where, loaded, original):
            return [main_output(model, **batch).values for model in (loaded, original)]

    got, expected = within_memory("the check of the output", device, outputs)
    if not relative_error([got], [expected]) <= _SAME_RESULTS:
        raise failed_check("the reloaded model computes other results", "Check the disk, and run again")
    if weight_bytes(loaded) > _MOST_LOWERED_BYTES:
        return ReloadReport(is_compared=True)
    lowered = lower(loaded)
    sqnr = metrics.decibels(*metrics.signal_and_noise(main_output(lowered, **batch).values, expected))
    programs = [module.program for module in program_modules(lowered)]
    kernels = {event.subject for own in programs for event in own.events if event.outcome == "kernel"}
    return ReloadReport(is_compared=True, kernels=len(kernels), sqnr_db=sqnr)
