"""The targets that lower a model onto kernels, and the choice among them."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxquant.backends import lowering
from fxquant.config.targets import Target, all_targets, options_of
from fxquant.errors import ConfigError, InputError, suggest
from fxquant.ir.layers import codes_names
from fxquant.ir.program import Program
from fxquant.models import as_module, hugging_face, module_state
from fxquant.models.frozen_source import FrozenSource, Readers
from fxquant.models.module import ProgramModule

LowerProgram = Callable[[Program], Program]


def target_on(device: torch.device) -> Target:
    """The target that lowers the models on this device. One that was registered later goes first."""
    for target in reversed(all_targets()):
        if target.device_type == device.type:
            return target
    raise InputError(f"fxquant cannot lower a model on {device}. Move it with .to('cpu').")


def lower(module: ProgramModule, **options: object) -> ProgramModule:
    """A module that is called like `module`, a frozen program's, and runs on its device's kernels."""
    return target_on(module.device).lower(module, **options)


class KernelTarget(Target):
    """Makes a module of what its `lower_program` gives."""

    runs_online_ops = True
    sums_int8_exactly = True

    def lower(self, module: ProgramModule, **options: object) -> ProgramModule:
        self._check_options(options)
        lowered = self._lowered(module.program, options)
        for name in ("config", "generation_config"):  # the user may have changed them
            if hasattr(module, name):
                setattr(lowered, name, copy.deepcopy(getattr(module, name)))
        return lowered

    def stage_lowering(self, options: dict[str, Any]) -> LowerProgram:
        """What lowers each stage of one model."""
        return functools.partial(self.lower_program, **options)

    def as_module(self, lowered: Program) -> ProgramModule:
        return as_module(lowered)

    def _check_options(self, options: dict[str, object]) -> None:
        known = options_of(self.lower_program)
        for name in options:
            if name not in known:
                raise ConfigError(
                    f"fq.lower has no option {name!r} on this device.{suggest(name, known)} "
                    f"It takes {', '.join(known)}."
                )
        if not isinstance(rounds := options.get("round_activations", True), bool):
            raise ConfigError(f"round_activations is {rounds!r}; it must be True or False.")

    def _lowered(self, frozen: Program, options: dict[str, object]) -> ProgramModule:
        """It shares no weight with `frozen`, so that neither changes with the other."""
        lowering.refuse_lowered(frozen)
        codes, own = codes_names(frozen), frozen.copy()
        # Most codes are about to be repacked, so they are copied only if they remain.
        own.weights |= module_state.map_tied(
            Tensor.clone, {n: w for n, w in own.weights.items() if n not in codes}
        )
        module = self.as_module(_in_stages(own, self.stage_lowering(options)))
        held: Readers = {}
        for part in module.modules():
            held |= {name: weight.detach for name, weight in part.named_parameters(recurse=False)}
            held |= part.readers() if hasattr(part, "readers") else {}  # type: ignore[operator]
        readers = {
            name: held.get(name) or (weight.to("cpu", copy=True) if name in codes else weight).detach
            for name, weight in own.weights.items()
        }
        shapes = module_state.map_tied(lambda weight: weight.to("meta"), own.weights)
        outline = dataclasses.replace(own, weights=shapes, example=None)
        again = functools.partial(self._lowered, options=options)
        return module.set_source(FrozenSource(outline, readers, frozen.device, again))


def _in_stages(frozen: Program, lower_program: LowerProgram) -> Program:
    """Lowers an encoder-decoder's encoder and decoding step apart, and any other program whole."""
    if hugging_face.writes_text_from_encoder(frozen):
        from fxquant.models.encoder_decoder import staged_program
        from fxquant.models.stages import CannotGenerateError

        with contextlib.suppress(CannotGenerateError):  # generate() will say why
            return staged_program(frozen, lower_program)
    return lower_program(frozen)
