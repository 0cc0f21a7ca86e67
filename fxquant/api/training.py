"""prepare_qat."""

from __future__ import annotations

import torch
from torch import nn

from fxquant.api.data import calibration_data, preprocessor_for
from fxquant.api.workflow import calibrate, calibrate_on_own_text, prepare
from fxquant.config.dtypes import QuantizationMode
from fxquant.config.model import Config
from fxquant.config.presets import as_config
from fxquant.data.amounts import Amount
from fxquant.data.dataloader import Data
from fxquant.data.preprocessing import AnyProcessor
from fxquant.errors import ConfigError, InputError
from fxquant.frontends import Model
from fxquant.recipes.pipeline import pipeline
from fxquant.runs.modes import plain_modes
from fxquant.workflow.prepared import Prepared
from fxquant.workflow.trainable import TrainableModel, before_freezing, trainable_model


@plain_modes()
def prepare_qat(
    model: Model,
    config: Config | str,
    example_inputs: object = None,
    *,
    data: Data | None = None,
    processor: AnyProcessor | None = None,
    samples: int | None = None,
    seq_len: int | None = None,
    dtype: str | torch.dtype = "auto",
) -> TrainableModel:
    """Makes a model ready for quantization-aware training. Train the result, and pass it to `convert`.

    The model is traced as it runs in eval mode. So dropout is off, and each batch norm keeps its statistics.

    Args:
        model: As in `quantize`. It must trace as one graph, and is left as it was.
        config: A `Config`, or a preset's name such as "w4a8".
        example_inputs: One batch to trace with. Without `data`, static ranges start from it.
        data: As in `quantize`. With it, training starts from what `quantize` would give.
        processor: As in `quantize`.
        samples: As in `quantize`.
        seq_len: As in `quantize`.
        dtype: As in `quantize`.

    Returns:
        A module that is called like the model. Its parameters are the weights, in float32, and the scales.

    Raises:
        ConfigError: The config is for eager mode, or does not suit this model.
        CaptureError: The model cannot be traced as one graph.
        DataError: The data cannot be used, or the config names an algorithm that needs some.
    """
    config = as_config(config)
    if config.quant_mode is QuantizationMode.eager_mode:
        raise ConfigError("prepare_qat trains a graph, and eager mode has none. Use graph mode.")
    if data is not None:
        preprocessor = preprocessor_for(model, processor, dtype=dtype)
        first, data = calibration_data(data, preprocessor, Amount(samples, seq_len))
        example_inputs = first if example_inputs is None else example_inputs
    steps = before_freezing(pipeline(config), config)
    prepared = prepare(
        model, config, example_inputs, processor=processor, pipeline=steps, dtype=dtype, regions=False
    )
    if not isinstance(prepared, Prepared):
        raise InputError(
            "prepare_qat takes one module. Merge its adapters, or pass a pipeline's denoiser itself."
        )
    if isinstance(data, str):  # only "self" is still text
        calibrate_on_own_text(prepared, samples, seq_len)
    elif data is not None:
        calibrate(prepared, data, processor=processor)
    elif prepared.needs_data and example_inputs is not None:
        calibrate(prepared, [example_inputs], processor=processor)
    elif prepared.needs_data and prepared.language_model is not None:
        calibrate_on_own_text(prepared, samples, seq_len)
    parameters = model.named_parameters(remove_duplicate=False) if isinstance(model, nn.Module) else ()
    takes_gradients = {name: parameter.requires_grad for name, parameter in parameters}
    # A model that was frozen whole was only made ready for inference.
    frozen = {name for name, takes in takes_gradients.items() if not takes and any(takes_gradients.values())}
    return trainable_model(prepared, frozen, has_data=data is not None)
