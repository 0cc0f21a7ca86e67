"""prepare, calibrate, convert and quantize."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Sized
from typing import Any, cast

import torch

from fxquant import frontends, libraries
from fxquant.config.dtypes import QuantizationMode
from fxquant.config.model import Config
from fxquant.config.presets import as_config
from fxquant.data import own_text
from fxquant.data.batches import batches_of, empty_data_error, peek
from fxquant.data.dataloader import as_batches
from fxquant.data.preprocessing import Preprocessor
from fxquant.data.traits import Traits
from fxquant.eager.prepared import EagerPrepared
from fxquant.errors import CaptureError, ConfigError, DataError, InputError, first_line, warn
from fxquant.frontends import Model
from fxquant.ir.program import Event
from fxquant.ir.runner import AfterPass, Context, run_passes
from fxquant.models import hugging_face
from fxquant.models.calls import split_batch
from fxquant.models.quantized import QuantizedModel
from fxquant.recipes.pipeline import Pipeline
from fxquant.recipes.pipeline import pipeline as default_pipeline
from fxquant.regions.preparing import can_split, prepare_regions
from fxquant.runs.distributed import Distributed, own_device
from fxquant.runs.modes import plain_modes
from fxquant.runs.progress import progress
from fxquant.runs.workspace import Workspace
from fxquant.workflow import sources
from fxquant.workflow.adapted import Adapters, prepare_with_adapters
from fxquant.workflow.calibrating import Calibrating
from fxquant.workflow.prepared import Prepared
from fxquant.workflow.running import Run

Device = torch.device | str | None
WorkDir = str | os.PathLike[str] | Workspace | None
_CPU = torch.device("cpu")


@plain_modes()
def prepare(
    model: Model,
    config: Config | str,
    example_inputs: object = None,
    *,
    pipeline: Pipeline | None = None,
    after_pass: AfterPass | None = None,
    dtype: str | torch.dtype = "auto",
    trust_remote_code: bool = False,
    work_dir: WorkDir = None,
    distributed: Distributed = False,
    regions: bool = True,
    adapters: Adapters = None,
) -> Calibrating:
    """Traces the model, makes the data-free rewrites, resolves the config and inserts observers.

    `example_inputs` is one batch; Hugging Face language models need none. `after_pass` is called with
    each pass's name and the program that it left. With `regions=False` the model is one graph, or is refused.
    peft adapters are merged into the weights where that is possible; `adapters="keep"` leaves them in float.

    A model that is given by its hub name or folder is loaded as `dtype`, and its weights stay on disk. `convert`
    keeps checkpoints in the folder `work_dir`, and resumes from them. With `distributed`, which is True or a
    process group, it shares the work with the other processes, which must all make the same calls.
    """
    config, run = as_config(config), Run(work_dir, distributed)
    is_eager = config.quant_mode is QuantizationMode.eager_mode
    if is_eager and not run.is_plain:
        raise ConfigError("Eager mode runs in one process and keeps no checkpoints. Use graph mode.")
    source = sources.resolve(
        model, run.scratch(), dtype, trust_remote_code=trust_remote_code, in_memory=is_eager
    )
    return prepare_with_adapters(
        source,
        adapters,
        lambda base: _prepared(base, config, example_inputs, pipeline, after_pass, run, regions),
    )


def _prepared(
    source: sources.ModelSource,
    config: Config,
    example_inputs: object,
    pipeline: Pipeline | None,
    after_pass: AfterPass | None,
    run: Run,
    regions: bool,
) -> Calibrating:
    if config.quant_mode is QuantizationMode.eager_mode:
        if pipeline is not None:
            raise ConfigError(
                "Eager mode has no graph of the model for a pipeline to work on. Use graph mode."
            )
        return EagerPrepared(source.model, config, example_inputs)
    pipeline = pipeline or default_pipeline(config)
    split = functools.partial(prepare_regions, source, example_inputs, config, pipeline, run, after_pass)
    may_split = regions and can_split(source.model, example_inputs, config)
    if may_split and libraries.library_of(source.model).keeps_python(source.model):
        try:
            return split()
        except CaptureError as error:
            warn(
                f"Its towers cannot be cut apart, so the model is traced whole, without their methods. {error}"
            )
            may_split = False
    try:
        program = frontends.capture(source.model, example_inputs)
    except CaptureError as error:
        if not may_split:
            raise
        try:
            prepared = split()
        except CaptureError as second:
            error.add_note(f"Nor can it be cut into regions. {second}")
            raise error from error.__cause__
        count = len(prepared.parts)
        warn(
            f"The model's own Python stays around {count} traced regions, and no rewrite crosses it. {error}"
        )
        return prepared
    program.scratch = source.scratch
    run_passes(program, pipeline.prepare, Context(config, device=program.device), after_pass)
    run.check(program)
    return Prepared(program, config, pipeline, run, source.device, is_whole=True)


def calibrate(prepared: Calibrating, data: Iterable[object], *, device: Device = None) -> Calibrating:
    """Shows the batches to a prepared model, and returns it. `data` is read once."""
    _checked(prepared, "calibrate")
    where = checked_device(device, prepared.compute_device)
    batches = batches_of(data)
    count = 0
    for count, batch in enumerate(
        progress(batches, "Calibrating", len(data) if isinstance(data, Sized) else None), 1
    ):
        try:
            prepared.learn(*split_batch(batch), where)
        except InputError as error:
            raise DataError(f"Calibration batch {count - 1}: {error}") from error
    if not count:
        raise empty_data_error()
    return prepared


@plain_modes()
def convert(
    prepared: Calibrating, *, device: Device = None, after_pass: AfterPass | None = None
) -> QuantizedModel:
    """Runs the data-driven passes, folds QDQ and packs the weights. `prepared` stays usable.

    A language model that was shown no data calibrates on text that it writes itself, if its recipe uses data.
    """
    _checked(prepared, "convert")
    where, writes = checked_device(device, prepared.compute_device), writes_own_text(prepared)
    try:
        if writes:
            calibrate_on_own_text(prepared, device=where)
        return cast(QuantizedModel, prepared.convert(where, after_pass))
    finally:
        if writes:  # the user's own data may still come
            prepared.forget()


def writes_own_text(prepared: Calibrating) -> bool:
    """Plain rounding takes no data, unless a static range cannot do without."""
    if prepared.calls or prepared.language_model is None:
        return False
    return prepared.uses_data if prepared.quantization_config.algo_config else prepared.needs_data


@plain_modes()
def calibrate_on_own_text(
    prepared: Calibrating,
    count: int | None = None,
    length: int | None = None,
    *,
    device: Device = None,
) -> None:
    model, where = prepared.language_model, checked_device(device, prepared.compute_device)
    assert model is not None
    count, length = count or own_text.WINDOWS, own_text.window_length(model.config, length)
    prepared.restore()
    world, windows = prepared.run.world(where), []
    if not world.rank:
        tokenizer = prepared.source_tokenizer()
        windows = own_text.self_written_windows(
            model, tokenizer, count, length, prepared.quantization_config.seed
        )
    batches = [ids.to(hugging_face.device_of(model)) for ids in own_text.in_batches(world.agree(windows))]
    calibrate(
        prepared, [{"input_ids": x, "attention_mask": torch.ones_like(x)} for x in batches], device=where
    )
    detail = f"none was given, so the float model wrote {count} windows of {length} tokens"
    prepared.notes.append(Event("calibrate", "note", "the data", detail))


def quantize(
    model: Model,
    config: Config | str,
    data: Iterable[object] | None = None,
    *,
    example_inputs: object = None,
    device: Device = None,
    pipeline: Pipeline | None = None,
    after_pass: AfterPass | None = None,
    dtype: str | torch.dtype = "auto",
    trust_remote_code: bool = False,
    work_dir: WorkDir = None,
    distributed: Distributed = False,
    regions: bool = True,
    adapters: Adapters = None,
) -> QuantizedModel:
    """`prepare`, `calibrate` and `convert` in one. The example defaults to the first batch of `data`."""
    config = as_config(config)
    checked_device(device)
    if data is not None:
        if isinstance(model, torch.nn.Module) and libraries.library_of(model).modality(model):
            data = as_batches(cast(Any, data), Preprocessor(Traits(model), cast(Any, None)))
        first, data = peek(data)
        example_inputs = first if example_inputs is None else example_inputs
    prepared = prepare(
        model,
        config,
        example_inputs,
        pipeline=pipeline,
        after_pass=after_pass,
        dtype=dtype,
        trust_remote_code=trust_remote_code,
        work_dir=work_dir,
        distributed=distributed,
        regions=regions,
        adapters=adapters,
    )
    if data is not None:
        calibrate(prepared, data, device=device)
    return convert(prepared, device=device, after_pass=after_pass)


def _checked(prepared: object, step: str) -> Calibrating:
    if not isinstance(prepared, Calibrating):
        raise InputError(f"fq.{step} takes the result of fq.prepare, not a {type(prepared).__name__}.")
    return prepared


@plain_modes()
def checked_device(device: Device, default: torch.device = _CPU) -> torch.device:
    try:
        return default if device is None else torch.empty(0, device=own_device(torch.device(device))).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise ConfigError(
            f"Cannot use the device {device!r} ({first_line(error)}). Leave it unset for the CPU."
        ) from error
