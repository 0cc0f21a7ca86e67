"""diffusers' pipelines: their parts, copies of them, and running them on samples."""

from __future__ import annotations

import copy
import inspect
import numbers
import sys
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeGuard

import torch
from torch import nn

from fxquant.errors import DataError, FxQuantError, InputError, first_line
from fxquant.models import side_files
from fxquant.models.quantized import QuantizedModel

if TYPE_CHECKING:
    from diffusers import DiffusionPipeline

_DENOISERS = ("unet", "transformer")  # how the names of those components begin
_COUNT = "batch_size"  # the first parameter of a pipeline that takes no condition
_ORIGIN = "_name_or_path"


def is_pipeline(value: object) -> TypeGuard[DiffusionPipeline]:
    module = sys.modules.get("diffusers.pipelines.pipeline_utils")
    return isinstance(value, getattr(module, "DiffusionPipeline", ()))


def modules_of(pipe: DiffusionPipeline) -> dict[str, nn.Module]:
    return {name: part for name, part in pipe.components.items() if isinstance(part, nn.Module)}


def is_denoiser(name: str) -> bool:
    return name.startswith(_DENOISERS)


def denoiser_names(pipe: DiffusionPipeline) -> list[str]:
    if names := [name for name in modules_of(pipe) if is_denoiser(name)]:
        return names
    raise InputError(
        f"{type(pipe).__name__} has no unet and no transformer. Pass one of its models "
        f"({', '.join(modules_of(pipe))}), with the data that fq.record_calls gives."
    )


def replaced(pipe: DiffusionPipeline, parts: Mapping[str, nn.Module]) -> DiffusionPipeline:
    """A copy with these parts. It shares the other models' weights, and names no local folder."""
    result = _anonymous(_with_own_scheduler(pipe))
    for name, part in result.components.items():
        if name in parts:
            setattr(result, name, parts[name])
        elif _names_folder(part) and not isinstance(part, QuantizedModel):  # which saves no path anyway
            setattr(result, name, _anonymous(copy.copy(part)))
    return result


def _with_own_scheduler(pipe: DiffusionPipeline) -> DiffusionPipeline:
    """A copy, since a scheduler keeps the state of a run."""
    result = copy.copy(pipe)
    for name, part in pipe.components.items():
        if hasattr(part, "set_timesteps"):
            setattr(result, name, copy.deepcopy(part))
    return result


def _names_folder(part: object) -> bool:
    config = getattr(part, "config", None)
    return (
        isinstance(config, Mapping)
        and bool(config.get(_ORIGIN))
        and side_files.is_local(str(config[_ORIGIN]))
    )


def _anonymous(part: Any) -> Any:
    if _names_folder(part):
        part.register_to_config(**{_ORIGIN: ""})
    return part


def is_unconditional(pipe: DiffusionPipeline) -> bool:
    return next(iter(_parameters(pipe)), None) == _COUNT


def _parameters(pipe: DiffusionPipeline) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(pipe.__call__).parameters


def shortest_run(pipe: DiffusionPipeline) -> dict[str, object]:
    """Keywords for a run that only shows how the pipeline calls its models."""
    keywords = {"prompt": " ", "class_labels": [0], "num_inference_steps": 2}
    return {name: value for name, value in keywords.items() if name in _parameters(pipe)}


def run(pipe: DiffusionPipeline, samples: Iterable[object]) -> None:
    """Once for each sample, with noise of its own seed."""
    pipe = _with_own_scheduler(pipe)
    for number, sample in enumerate(samples):
        keywords = _keywords(pipe, sample)
        if "generator" in _parameters(pipe):
            keywords.setdefault("generator", torch.Generator().manual_seed(number))
        try:
            pipe(**keywords)
        except (TypeError, ValueError, IndexError, RuntimeError) as error:
            if isinstance(error, FxQuantError):
                raise
            raise DataError(
                f"{type(pipe).__name__} fails on sample {number}: {first_line(error)}. A sample is a prompt, "
                "a class label, or a dict of the keywords that you call the pipeline with."
            ) from error


def _keywords(pipe: DiffusionPipeline, sample: object) -> dict[str, object]:
    if isinstance(sample, Mapping):
        return dict(sample)
    if isinstance(sample, str):
        return {"prompt": sample}
    first = next(iter(_parameters(pipe)))
    return {first: [sample] if isinstance(sample, numbers.Integral) and first != _COUNT else sample}
