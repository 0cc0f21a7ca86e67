"""plan: a dry run, with no data and no weights."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from fxquant.analysis.fitting import STEP
from fxquant.api import diffusion
from fxquant.backends import saved
from fxquant.config.dtypes import QuantizationMode
from fxquant.config.model import Config
from fxquant.config.presets import as_config
from fxquant.errors import ConfigError, FxQuantWarning, LoadError
from fxquant.frontends import Model
from fxquant.frontends.torch import tracing
from fxquant.inspection.duration import TOKENS
from fxquant.inspection.forecast import Forecast
from fxquant.inspection.forecasting import captured, forecast_eager, forecast_graph
from fxquant.libraries import peft
from fxquant.models import hub, prequantized, pretrained
from fxquant.runs.modes import plain_modes
from fxquant.workflow import sources


@diffusion.takes_pipeline
@plain_modes()
def plan(
    model: Model,
    config: Config | str,
    example_inputs: object = None,
    *,
    dtype: str | torch.dtype = "auto",
    calibration_tokens: int = TOKENS,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> Forecast:
    """Says what `quantize` would do with a config, without reading a weight.

    Args:
        model: As in `quantize`. A module may be on the meta device. Of a hub name or folder only the config is read.
        config: A `Config`, or a preset's name.
        example_inputs: One batch to trace with. By default one is made up.
        dtype: The type in which a model that is given by name would be loaded.
        calibration_tokens: How much data to assume, for the estimates of memory and time.
        revision: A branch, tag or commit on the hub.
        trust_remote_code: Lets the model's own Python code run.

    Returns:
        Each layer's format, the sizes, the run's memory and time, and anything that the target would refuse.

    Raises:
        ConfigError: The config or an option does not suit this model, as with a pattern that matches no layer.
        LoadError: The model's config cannot be read, or fxquant has quantized this model already.
    """
    model, config = hub.at(model, revision), as_config(config)
    if (
        isinstance(calibration_tokens, bool)
        or not isinstance(calibration_tokens, int)
        or calibration_tokens < 0
    ):
        raise ConfigError(
            f"calibration_tokens is {calibration_tokens!r}; it must be a whole number, 0 or more."
        )
    if sources.is_named(model):
        if saved.is_saved_model(Path(model)):
            raise LoadError(f"{model} is quantized already. Plan its float model, or inspect this one.")
        with tracing.lean():
            model = pretrained.skeleton(sources.base_of(model), dtype, trust_remote_code=trust_remote_code)
    elif dtype != "auto":
        raise ConfigError("dtype= is for a model that is given by name. Convert this one yourself.")
    return plans(model, [config], example_inputs, calibration_tokens)[0]


@plain_modes()
def plans(
    model: Any, configs: Sequence[Config], example: object = None, tokens: int = TOKENS
) -> list[Forecast]:
    """For a module or an ONNX file, which is traced once."""
    prequantized.refuse_loaded(model)
    base, forecasts = peft.base_of(model), []
    capture = functools.cache(functools.partial(captured, base, example))
    for config in configs:
        with tracing.lean(), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", FxQuantWarning)
            if config.quant_mode is QuantizationMode.eager_mode:
                forecast = forecast_eager(base, config, example, tokens)
            else:
                forecast = forecast_graph(base, config, example, tokens, capture)
        said = {str(warning.message) for warning in caught}
        notes = (event.detail for event in forecast.events if event.step == STEP and event.detail in said)
        forecasts.append(dataclasses.replace(forecast, warnings=tuple(dict.fromkeys(notes))))
    return forecasts
