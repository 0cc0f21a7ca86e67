"""A result's draft (MTP) layers: quantizing them, drafting with them, and handing them to an export."""

from __future__ import annotations

import copy
import dataclasses
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import nn

from fxquant import libraries
from fxquant.analysis.planning import NothingToQuantizeError
from fxquant.analysis.rules import DRAFT
from fxquant.api.frozen import record_of
from fxquant.backends.lowering import target
from fxquant.compat import transformers_drafts
from fxquant.config.model import Config
from fxquant.config.targets import get_target
from fxquant.eager import drafts
from fxquant.errors import ExportError, first_line, warn
from fxquant.ir.program import Event, Outcome
from fxquant.ir.runner import announce
from fxquant.libraries import peft
from fxquant.models import as_module, hugging_face
from fxquant.models.module import ProgramModule
from fxquant.runs.modes import plain_modes
from fxquant.workflow.catalogue import Catalogue

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Result = TypeVar("Result", bound=nn.Module)


def quantize_drafts(result: Result, config: Config, device: torch.device) -> Result:
    """Changes a freshly converted model. Whatever keeps its draft layers in float is reported."""
    if (model := _with_drafts(result)) is None:
        return result
    record = record_of(model)
    if not transformers_drafts.keys_among(model, record.carried.extras):
        return result
    outcome: Outcome = "changed"
    kept = "not quantized, and carried unchanged"
    if get_target(config.target).is_format:
        outcome, detail = "skipped", f"{kept}: from an export, transformers reads draft layers only in float"
    else:
        try:
            draft = drafts.quantize(model, record.carried.extras, config, device)
        except NothingToQuantizeError:
            outcome, detail = "skipped", f"{kept}: the config leaves them in float"
        except Exception as error:  # the model itself is finished, and must not be lost
            outcome, detail = "fallback", f"{kept}: {first_line(error)}"
        else:
            record.carried = dataclasses.replace(record.carried, draft=draft)
            detail = (
                f"{len(draft.layers)} matrices quantized without data; any static activations are dynamic"
            )
    record.events.append(event := Event("draft", outcome, DRAFT, detail))
    announce([event])
    return drafting(result)


def drafting(result: Result, lowering: dict[str, object] | None = None) -> Result:
    """Lets `generate(use_mtp=True)` find the draft layers. `lowering` has the options of `fq.lower`."""
    if (model := _with_drafts(result)) is not None:
        vars(model)[transformers_drafts.HOOK] = _Drafter(model, lowering)
    return result


def _with_drafts(result: nn.Module) -> PreTrainedModel | None:
    model = peft.unwrapped(result)
    is_declared = hugging_face.is_pretrained_model(model) and transformers_drafts.is_declared(model)
    return model if is_declared and record_of(model).carried.extras else None


@dataclasses.dataclass
class _Drafter:
    """The layers are put on the model's device and kernels when they are first asked for."""

    model: PreTrainedModel
    lowering: dict[str, object] | None
    runs: dict[torch.device, dict[str, ProgramModule]] = dataclasses.field(default_factory=dict)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"runs": {}}

    def __call__(self, **arguments: Any) -> object:
        return transformers_drafts.candidate_generator(self.model, self._module, **arguments)

    @plain_modes()
    def _module(self) -> nn.Module:
        carried, device = record_of(self.model).carried, hugging_face.device_of(self.model)
        if device not in self.runs:
            programs = carried.draft.layers if carried.draft else {}
            runs = {name: as_module(program.copy()).to(device) for name, program in programs.items()}
            if self.lowering is not None:
                runs = {name: target.lower(run, **self.lowering) for name, run in runs.items()}
            self.runs = {device: {name: run.hide_parameters() for name, run in runs.items()}}
        return drafts.assemble(self.model, carried, self.runs[device])


def with_float_drafts(module: ProgramModule | Catalogue) -> ProgramModule | Catalogue:
    """For an export. They are the source's own, unless the model was loaded and so has only their codes."""
    carried = module.program.carried
    if carried.draft is None:
        return module
    extras = carried.extras
    if not extras.keys() >= set(carried.draft.replaced):
        try:
            extras = extras | drafts.dequantized(libraries.built_from(module.program), carried.draft)
        except Exception as error:
            raise ExportError(
                f"This version of transformers cannot rebuild the draft layers ({first_line(error)}). Use the "
                "one that quantized the model."
            ) from error
        warn(
            "A saved model has only the codes of its draft layers, so an export gets their rounded values, in "
            "float. For the source's own, export what fq.quantize returns."
        )
    other = copy.copy(module)
    other.program = other.program.copy()
    other.program.carried = dataclasses.replace(carried, extras=extras, draft=None)
    return other
