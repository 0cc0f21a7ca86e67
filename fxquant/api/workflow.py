"""prepare, calibrate, convert and quantize."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sized
from typing import cast

import torch
from torch import nn

from fxquant import frontends
from fxquant.api import diffusion
from fxquant.api.data import answered, calibration_data, carry, example_of, files_of, preprocessor_for
from fxquant.api.drafts import quantize_drafts
from fxquant.api.frozen import facts_of, without_host
from fxquant.config.dtypes import QuantizationMode
from fxquant.config.model import Config
from fxquant.config.presets import as_config
from fxquant.data import own_text
from fxquant.data.amounts import Amount
from fxquant.data.dataloader import Data
from fxquant.data.preprocessing import AnyProcessor
from fxquant.eager.prepared import EagerPrepared
from fxquant.errors import ConfigError, DataError, InputError
from fxquant.frontends import Model
from fxquant.frontends.torch import budget
from fxquant.ir.program import Event
from fxquant.ir.runner import AfterPass, Context, run_passes
from fxquant.libraries import peft
from fxquant.models import hub, hugging_face
from fxquant.models.calls import split_batch
from fxquant.models.quantized import QuantizedModel
from fxquant.recipes.pipeline import Pipeline
from fxquant.recipes.pipeline import pipeline as default_pipeline
from fxquant.regions.preparing import capture_or_split, check_towers, needs_one_graph
from fxquant.runs import memory
from fxquant.runs.devices import CPU, Device, resolve_device
from fxquant.runs.distributed import Distributed
from fxquant.runs.modes import plain_modes
from fxquant.runs.progress import progress
from fxquant.runs.workspace import Workspace
from fxquant.workflow import sources
from fxquant.workflow.adapted import Adapters, prepare_with_adapters
from fxquant.workflow.calibrating import Calibrating
from fxquant.workflow.offloading import offloaded
from fxquant.workflow.prepared import Prepared
from fxquant.workflow.running import Run
from fxquant.workflow.trainable import TrainableModel

WorkDir = str | os.PathLike[str] | Workspace | None


@diffusion.gives_pipeline()
@diffusion.waits_for_example
@plain_modes()
def prepare(
    model: Model,
    config: Config | str,
    example_inputs: object = None,
    *,
    processor: AnyProcessor | None = None,
    device: Device = None,
    pipeline: Pipeline | None = None,
    after_pass: AfterPass | None = None,
    dtype: str | torch.dtype = "auto",
    revision: str | None = None,
    trust_remote_code: bool = False,
    work_dir: WorkDir = None,
    distributed: Distributed = False,
    regions: bool = True,
    adapters: Adapters = None,
) -> Calibrating:
    """Traces a model and makes it ready for calibration. This is the first of the three steps of `quantize`.

    It makes the rewrites that need no data, settles each layer's format, and inserts observers. In graph mode your
    model is left as it was.

    Args:
        model: As in `quantize`.
        config: A `Config`, or a preset's name such as "w4a16".
        example_inputs: One batch to trace with, or one sample for `processor`. A language model needs none.
        processor: The tokenizer or processor that turns a sample into a batch. By default it is the model's own.
        device: Where the arithmetic runs, here and by default in the later steps. "auto" is a GPU if there is one.
        pipeline: As in `quantize`.
        after_pass: Is called with the name of each pass of this step, and the program that it left.
        dtype: As in `quantize`.
        revision: As in `quantize`.
        trust_remote_code: As in `quantize`.
        work_dir: As in `quantize`.
        distributed: As in `quantize`.
        regions: As in `quantize`.
        adapters: As in `quantize`.

    Returns:
        A module that is called like the model, and learns from each call. Pass it to `calibrate`, then to `convert`.

    Raises:
        ConfigError: The config or an option does not suit this model, or the config's target cannot hold it.
        CaptureError: The model cannot be traced faithfully.
        LoadError: A model that was given by name or path cannot be read.
    """
    model = hub.at(model, revision)
    config, run = as_config(config), Run(work_dir, distributed)
    config.check_effort()
    resolve_device(device)
    is_eager = config.quant_mode is QuantizationMode.eager_mode
    if is_eager and not run.is_plain:
        raise ConfigError("Eager mode runs in one process and keeps no checkpoints. Use graph mode.")
    files = files_of(processor)
    source = sources.resolve(
        model, run.scratch(), dtype, trust_remote_code=trust_remote_code, in_memory=is_eager
    )
    if device is not None:
        home = hugging_face.device_of(source.model) if isinstance(source.model, nn.Module) else CPU
        source = source._replace(device=resolve_device(device, source.device or home))
    is_one_graph = not is_eager and (not regions or needs_one_graph(config))
    example = example_of(example_inputs, preprocessor_for(source.model, processor), is_one_graph=is_one_graph)
    prepared = prepare_with_adapters(
        source, adapters, lambda base: _prepared(base, config, example, pipeline, after_pass, run, regions)
    )
    carry(prepared, files)
    return prepared.hand_over(source.device)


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
    check_towers(source.model, example_inputs, config, regions=regions)
    with offloaded(source.device or CPU, source.model):
        if regions:
            program = capture_or_split(source, example_inputs, config, pipeline, run, after_pass)
        else:
            program = frontends.capture(source.model, example_inputs)
    if isinstance(program, Calibrating):
        return program
    program.scratch = source.scratch
    device = program.device if program.device.type == "meta" else source.device or program.device
    run_passes(program, pipeline.prepare, Context(config, device=device), after_pass)
    run.check(program)
    return Prepared(program, config, pipeline, run, source.device, is_whole=True, model=source.model)


@diffusion.runs_pipeline
def calibrate(
    prepared: Calibrating,
    data: Data,
    *,
    processor: AnyProcessor | None = None,
    samples: int | None = None,
    seq_len: int | None = None,
    device: Device = None,
) -> Calibrating:
    """Shows data to a prepared model. It may be called several times, and the data adds up.

    Args:
        prepared: The result of `prepare`.
        data: As in `quantize`.
        processor: As in `quantize`.
        samples: As in `quantize`.
        seq_len: As in `quantize`.
        device: Where the arithmetic runs. By default it is the device that `prepare` was given.

    Returns:
        `prepared` itself.

    Raises:
        InputError: `prepared` is not the result of `prepare`.
        DataError: The data cannot be read, or a batch does not fit the model.
    """
    _checked(prepared, "calibrate")
    resolve_device(device)
    amount, files = Amount(samples, seq_len), files_of(processor)
    _, data = calibration_data(data, preprocessor_for(prepared, processor), amount)
    carry(prepared, files)
    _learn(prepared, data, amount, device)
    return prepared


def _learn(prepared: Calibrating, data: Data, amount: Amount, device: Device) -> None:
    """`data` is batches, or "self"."""
    if own_text.is_asked_for(data):
        calibrate_on_own_text(prepared, amount.count, amount.length, device=device)
    else:
        _show(prepared, cast(Iterable[object], data), resolve_device(device, prepared.compute_device))


def _show(prepared: Calibrating, batches: Iterable[object], device: torch.device) -> None:
    total = len(batches) if isinstance(batches, Sized) else None
    for number, batch in enumerate(progress(answered(prepared, batches), "Calibrating", total)):
        try:
            prepared.learn(*split_batch(batch), device)
        except InputError as error:
            raise DataError(f"Calibration batch {number}: {error}") from error


@diffusion.gives_pipeline(Calibrating)
@plain_modes()
def convert(
    prepared: Calibrating | TrainableModel, *, device: Device = None, after_pass: AfterPass | None = None
) -> QuantizedModel:
    """Runs the algorithms that use data, rounds the weights and packs them.

    A language model that was shown no data calibrates on text that it writes itself, if its recipe uses data.

    Args:
        prepared: The result of `prepare` or `prepare_qat`. In graph mode it stays usable.
        device: Where the arithmetic runs. By default it is the device that `prepare` was given.
        after_pass: Is called with the name of each pass of this step, and the program that it left.

    Returns:
        The quantized model, which simulates its quantization in float. `lower` makes it fast.

    Raises:
        InputError: `prepared` is the result of neither.
        DataError: The scheme needs data and got none, or the data spoils the result.
        DiskError: The working files cannot be written.
        TeamError: Another process of a distributed run failed.
    """
    if isinstance(prepared, TrainableModel):
        where = resolve_device(device, prepared.device)
        return quantize_drafts(prepared.convert(where, after_pass), prepared.quantization_config, where)
    _checked(prepared, "convert")
    where, writes = resolve_device(device, prepared.compute_device), writes_own_text(prepared)
    try:
        if writes:
            calibrate_on_own_text(prepared, device=where)
        result = prepared.convert(where, after_pass)
        facts_of(without_host(peft.unwrapped(result)))[0].data_source = prepared.data_source
        return cast(QuantizedModel, quantize_drafts(result, prepared.quantization_config, where))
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
    model, where = prepared.language_model, resolve_device(device, prepared.compute_device)
    if model is None:
        raise InputError("A model on the meta device cannot write text. Load its weights.")
    length = own_text.window_length(model.config, length)
    count = count or own_text.window_count(prepared.quantization_config.effort, length)
    prepared.restore()
    world, tokenizer = prepared.run.world(where), prepared.source_tokenizer()

    def write(device: torch.device) -> list[torch.Tensor]:
        with offloaded(device, model):
            return own_text.self_written_windows(
                model, tokenizer, count, length, prepared.quantization_config.seed
            )

    windows = [] if world.rank else memory.within_memory("writing text", where, write)
    batches = [ids.to(hugging_face.device_of(model)) for ids in own_text.in_batches(world.agree(windows))]
    earlier = prepared.calls
    _show(prepared, [{"input_ids": x, "attention_mask": torch.ones_like(x)} for x in batches], where)
    prepared.own_calls += prepared.calls - earlier
    cause = "beside what was given," if prepared.calls > prepared.own_calls else "none was given, so"
    detail = f"{cause} the float model wrote {count} windows of {length} tokens"
    prepared.notes.append(Event("calibrate", "note", "the data", detail))


@diffusion.gives_pipeline()
def quantize(
    model: Model,
    config: Config | str,
    data: Data | None = None,
    *,
    processor: AnyProcessor | None = None,
    samples: int | None = None,
    seq_len: int | None = None,
    example_inputs: object = None,
    device: Device = None,
    pipeline: Pipeline | None = None,
    after_pass: AfterPass | None = None,
    dtype: str | torch.dtype = "auto",
    revision: str | None = None,
    trust_remote_code: bool = False,
    work_dir: WorkDir = None,
    distributed: Distributed = False,
    regions: bool = True,
    adapters: Adapters = None,
) -> QuantizedModel:
    """Quantizes a model. It runs `prepare`, `calibrate` and `convert` in turn.

    Args:
        model: An `nn.Module` or `ExportedProgram`; a diffusers pipeline; an ONNX file or `ModelProto`; or a hub name or
            folder, whose weights then stay on disk. It is left as it was, except in eager mode.
        config: A `Config`, or a preset's name such as "w4a16".
        data: What to calibrate on. It is batches; or texts, chats, images or sound, as objects, files, a data set or a
            DataLoader. With "self", or with None if its recipe uses data, a language model writes its own text.
        processor: The tokenizer or processor that turns samples into batches. By default it is the model's own. It is
            saved with the result.
        samples: How many samples to take, spread evenly over the data.
        seq_len: The most tokens in one sample.
        example_inputs: One batch to trace the model with. By default it is taken from `data`.
        device: Where the arithmetic runs, by default where the model is. "auto" is a GPU if there is one.
        pipeline: The passes to run, in place of `fq.pipeline(config)`.
        after_pass: Is called with each pass's name, and the program that it left.
        dtype: The type in which a model that is given by name is loaded. "auto" is the checkpoint's own.
        revision: A branch, tag or commit on the hub.
        trust_remote_code: Lets the model's own Python code run.
        work_dir: A folder for checkpoints. A run that was stopped resumes from them.
        distributed: True or a process group, to share the work. All processes must make the same calls.
        regions: Whether a model that does not trace whole may be cut into parts that do. With False it is refused.
        adapters: "merge" folds peft adapters into the weights, and "keep" leaves them in float. By default they are
            merged where that is possible.

    Returns:
        The quantized model, which is called like the float one. `lower` makes it fast; `save` and `export` write it.

    Raises:
        ConfigError: The config or an option does not suit this model, or the config's target cannot hold it.
        CaptureError: The model cannot be traced faithfully.
        DataError: The data cannot be used, or the scheme needs data and got none.
        LoadError: A model that was given by name or path cannot be read.
        DiskError: The working files cannot be written.
        BusyError: Another run is using `work_dir`.
        TeamError: Another process of a distributed run failed.
    """
    model = hub.at(model, revision)
    config, amount = as_config(config), Amount(samples, seq_len)
    resolve_device(device)
    if data is not None:
        preprocessor = preprocessor_for(model, processor, dtype=dtype, trust_remote_code=trust_remote_code)
        first, data = calibration_data(data, preprocessor, amount)
        example_inputs = first if example_inputs is None else example_inputs
    with budget.lifted_for(data):
        prepared = prepare(
            model,
            config,
            example_inputs,
            processor=processor,
            device=device,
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
        _learn(prepared, data, amount, device)
    elif amount != Amount() and writes_own_text(prepared):
        _learn(prepared, own_text.SELF, amount, device)
    return convert(prepared, device=device, after_pass=after_pass)


def _checked(prepared: object, step: str) -> Calibrating:
    if not isinstance(prepared, Calibrating):
        raise InputError(f"fq.{step} takes the result of fq.prepare, not a {type(prepared).__name__}.")
    return prepared
