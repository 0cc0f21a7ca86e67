"""Draft (MTP) layers, quantized one matrix at a time as in eager mode.

They need no data: the model checks each drafted token, so their errors change how many are accepted and nothing else.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from fxquant.analysis.rules import DRAFT, matches
from fxquant.calibration.observing import needs_data
from fxquant.compat.transformers_drafts import DraftModel
from fxquant.config.algorithms import RangeSearchConfig
from fxquant.config.dtypes import QuantizationMode, Role
from fxquant.config.model import Config
from fxquant.eager.installation import install
from fxquant.eager.layers import eager_layers, layer_module, matrices, settle_eagerly
from fxquant.errors import LoadError
from fxquant.hosts.layers import Matrix, QuantizedLayer
from fxquant.hosts.weights import WeightHandle
from fxquant.ir.program import Carried, Draft
from fxquant.models import as_module, hugging_face
from fxquant.models.module import ProgramModule
from fxquant.runs.progress import progress
from fxquant.workflow.survey import Survey, WeightSite, survey

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def quantize(
    model: PreTrainedModel, extras: Mapping[str, Tensor], config: Config, device: torch.device
) -> Draft:
    """`extras` has the draft layers' tensors, by the files' names."""
    draft = DraftModel(model)
    draft.load(extras, torch.device("cpu"))
    _check_loaded(draft.module)
    found = _survey(draft)
    config = _without_data(config, [entry.name for entry in found.table.layers])
    settle_eagerly(found, config)
    layers, programs = eager_layers(found, config), {}
    shells = {
        _state_name(layer.site): layer.site.owner.get_parameter(layer.site.attribute) for layer in layers
    }
    replaced = tuple(key for key, name in draft.destinations(extras).items() if name in shells)
    # A checkpoint will need the way back to the files' names.
    draft.as_stored({name: weight.to("meta") for name, weight in shells.items()}, replaced)
    for layer in progress(layers, "Rounding draft layers"):
        prepared = layer.prepared(layer.algorithms(has_data=False))
        for observer in needs_data(prepared.program):
            observer.make_dynamic()
        programs[layer.entry.name] = prepared.finish(device, None, announces=False)
    return Draft(programs, replaced)


def _without_data(config: Config, names: list[str]) -> Config:
    """With the patterns that concern these layers."""
    patterns = {p for p in (*config.exclude, *config.layer_quant_config) if any(matches(p, x) for x in names)}
    searches = [algorithm for algorithm in config.algorithms if isinstance(algorithm, RangeSearchConfig)]
    return dataclasses.replace(
        config,
        exclude=[pattern for pattern in config.exclude if pattern in patterns],
        layer_quant_config={p: rule for p, rule in config.layer_quant_config.items() if p in patterns},
        role_quant_config={
            r: rule for r, rule in config.role_quant_config.items() if r not in (Role.attention, Role.tower)
        },
        kv_cache_quant_config={},
        algo_config="auto" if config.algo_config == "auto" else [s for s in searches if not s.needs_data],
        all_operators=False,
        quant_mode=QuantizationMode.eager_mode,
    )


def assemble(model: PreTrainedModel, carried: Carried, runs: Mapping[str, ProgramModule]) -> nn.Module:
    """The draft layers as generate() calls them. `runs` has the modules of the quantized matrices."""
    draft = DraftModel(model)
    draft.load(carried.float_extras, hugging_face.device_of(model))
    install(draft.module, _swapped(draft, runs), None)
    _check_loaded(draft.module)
    return draft.tied()


def dequantized(model: PreTrainedModel, quantized: Draft) -> dict[str, Tensor]:
    """The files' tensors that it stands for, with its values."""
    draft, tensors = DraftModel(model), {}
    runs = {name: as_module(program.copy()) for name, program in quantized.layers.items()}
    for site, layers in _swapped(draft, runs).items():
        is_stack, transposed = site.entry.layer.kind == "experts", site.origin.transposed
        handle = WeightHandle("", layers, layers[0].device, is_stack=is_stack, transposed=transposed)
        tensors[_state_name(site)] = handle.tensor()
    return {key: x.contiguous() for key, x in draft.as_stored(tensors, quantized.replaced).items()}


def _survey(draft: DraftModel) -> Survey:
    return survey(nn.ModuleDict({DRAFT: draft.module}), runs=False)


def _state_name(site: WeightSite) -> str:
    return site.origin.names[0].removeprefix(f"{DRAFT}.")


def _swapped(draft: DraftModel, runs: Mapping[str, ProgramModule]) -> dict[WeightSite, list[QuantizedLayer]]:
    layers: dict[WeightSite, list[QuantizedLayer]] = {}
    for site in _survey(draft).sites:
        for entry, weight in matrices(site):
            if entry.name in runs:
                matrix = Matrix(entry.layer, tuple(weight.shape), weight.dtype, site.input_rank)
                layers.setdefault(site, []).append(layer_module(site, matrix, runs[entry.name]))
    return layers


def _check_loaded(module: nn.Module) -> None:
    if lacking := [name for name, x in (*module.named_parameters(), *module.named_buffers()) if x.is_meta]:
        raise LoadError(f"The model's files have nothing that fits {DRAFT}.{lacking[0]}.")
