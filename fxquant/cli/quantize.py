"""fxquant quantize."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

import fxquant as fq
from fxquant.api.exporting import FORMATS, check_destination, format_of
from fxquant.api.outputs import program_to_save
from fxquant.backends import saved
from fxquant.backends.verification import failed_check
from fxquant.cli import budget as budgets
from fxquant.cli import dataloader, long_run, models, onnx_files, options, quality, recipe
from fxquant.cli import tasks as scoring
from fxquant.cli.dataloader import Batch, Feed
from fxquant.cli.models import Subject
from fxquant.frontends import is_onnx
from fxquant.ir.interpreter import relative_error
from fxquant.ir.program import Program
from fxquant.models import as_module, hugging_face
from fxquant.runs.paging import Scratch
from fxquant.runs.workspace import Workspace

_CHECKED_TOKENS = 16
_SAME_RESULTS = 1e-5  # the same operators on the same values, which a library may sum in another order
_MOST_LOWERED_BYTES = 256 << 20  # kernels hold the weights in memory, which a larger run never does


@click.command()
@click.argument("model")
@click.option(
    "-o", "--output", required=True, type=click.Path(path_type=Path), help="The folder or file to write."
)
@recipe.recipe_options
@click.option(
    "--format",
    type=click.Choice([options.OWN_FORMAT, *FORMATS]),
    help="[default: from the suffix, or fxquant]",
)
@dataloader.feed_options("--calib")
@budgets.budget_options
@scoring.task_options
@options.dtype
@click.option("--device", help="Where to calibrate and solve, such as cuda.  [default: cpu]")
@long_run.work_dir
@click.option(
    "--custom-mode", type=click.Choice(["quark", "fp8", "awq"]), help="The flavour of a Quark checkpoint."
)
@click.option(
    "--verify/--no-verify", default=True, help="Reload what was written, run it, and compare its outputs."
)
@options.trust
@options.reported
def quantize(
    model: str,
    output: Path,
    format: str | None,
    feed: Feed,
    budget: budgets.Budget | None,
    tasks: Any,
    dtype: str | None,
    device: str | None,
    work_dir: Path | None,
    custom_mode: str | None,
    verify: bool,
    trust_remote_code: bool,
    **choices: Any,
) -> None:
    """Quantize MODEL: a language, text, vision or speech model's hub name or folder, or an ONNX file.

    After a kill or a full disk, the same command resumes. Under torchrun, the processes share the work.

    \b
    Examples:
      fxquant quantize HuggingFaceTB/SmolLM2-135M --scheme w4a16 -o smol
      fxquant quantize ./model --scheme gguf-q4_0 --calib chats.jsonl -o model.gguf
      fxquant quantize ./model --scheme fp8 --kv-cache fp8 --format quark -o served
      fxquant quantize ./model --bits 3.5 --calib text.txt --tasks wikitext -o mixed
      fxquant quantize google/vit-base-patch16-224 --scheme w8a8 --calib photos/ -o vit
      fxquant quantize model.onnx --scheme w8a8 --calib inputs.npz -o model.int8.onnx
    """
    format = _format_for(output, format, custom_mode)
    config = recipe.config_from(None if format == options.OWN_FORMAT else format, **choices)
    if is_onnx(model) and (budget or tasks or dtype):
        raise click.UsageError("--bits, --size, --max-kl, --tasks and --dtype are not for ONNX files.")
    if _is_same(output, model):
        raise click.UsageError("The output would overwrite the float model. Choose another path.")
    destination = _Output(output, format, custom_mode, verify)
    destination.check()
    with long_run.working(output, work_dir, device) as workspace:
        job = _Job(config, feed, device, workspace, destination)
        if is_onnx(model):
            job.run_on_file(model)
            return
        scratch = None if job.is_eager else Scratch(workspace.scratch)
        subject = models.open_float(model, dtype, trust_remote_code, scratch)
        chosen = scoring.open_tasks(tasks, subject)
        quantized = job.run(subject, budget)
    if chosen is not None and not workspace.world.rank:
        click.echo(scoring.task_table(chosen, subject.tokenizer, {"quantized": fq.lower(quantized)}))


def _is_same(output: Path, model: str) -> bool:
    return Path(model).expanduser().exists() and output.exists() and output.samefile(Path(model).expanduser())


def _format_for(output: Path, format: str | None, custom_mode: str | None) -> str:
    is_file = output.suffix.lower() in (".onnx", ".gguf")
    format = format or (format_of(output, None) if is_file else options.OWN_FORMAT)
    if custom_mode and format != "quark":
        raise click.UsageError("--custom-mode needs --format quark.")
    return format


@dataclass(frozen=True)
class _Output:
    path: Path
    format: str
    custom_mode: str | None
    verify: bool

    def check(self, processor: Any = None) -> None:
        check_destination(self.path, None if self.format == options.OWN_FORMAT else self.format, processor)

    def processor_for(self, subject: Subject) -> Any:
        """None where the source's own files serve: a checkpoint carries them, and an ONNX file may lie among them."""
        processor = subject.processor_to_save()
        is_beside_source = self.format == "onnx" and _is_same(self.path.parent, subject.name)
        if is_beside_source or self.format in ("compressed-tensors", "quark"):
            return None
        self.check(processor)
        return processor

    def write(self, quantized: Any, processor: Any, sample: Batch | None) -> None:
        """fxquant's own format is also run on `sample`, if there is one."""
        click.echo(fq.inspect(quantized))
        if self.format != options.OWN_FORMAT:
            extras = {"custom_mode": self.custom_mode} if self.custom_mode not in (None, "quark") else {}
            fq.export(quantized, self.path, self.format, tokenizer=processor, verify=self.verify, **extras)
            return
        program = program_to_save(quantized)
        check = functools.partial(_check_saved, program, sample) if self.verify else None
        saved.save_program(program, self.path, processor, check)


@dataclass(frozen=True)
class _Job:
    config: fq.Config
    feed: Feed
    device: str | None
    workspace: Workspace
    output: _Output

    @property
    def is_eager(self) -> bool:
        return self.config.quant_mode is fq.QuantizationMode.eager_mode

    def run(self, subject: Subject, budget: budgets.Budget | None) -> Any:
        world, batches = self.workspace.world, dataloader.read_batches(subject, self.feed)
        processor = None if world.rank else self.output.processor_for(subject)
        config, batches = budgets.within(budget, subject, self.config, self.feed, batches)
        config = config if world.size == 1 else fq.Config.from_json(world.agree(config.to_json()))
        prepared = self._prepare(subject.model, config, dataloader.example_for(subject, batches))
        data = dataloader.completed(subject, batches) if prepared.uses_data else []
        if not data and subject.is_causal_lm:
            dataloader.calibrate_on_own_text(prepared, subject, self.feed, self.device)
            quantized = fq.convert(prepared, device=self.device)
        else:
            quantized = self._convert(
                prepared, data, subject.modality if prepared.uses_data and not data else ""
            )
        if not world.rank:
            is_checked = self.output.verify and self.output.format == options.OWN_FORMAT
            sample = (batches[0] if batches else dataloader.noise_for(subject)) if is_checked else None
            self.output.write(quantized, processor, sample)
        return quantized

    def run_on_file(self, path: str) -> None:
        batches = onnx_files.read_batches(path, self.feed)
        prepared = self._prepare(path, self.config, batches[0] if batches else None)
        quantized = self._convert(prepared, batches if prepared.uses_data else [], ".npy or .npz files")
        if not self.workspace.world.rank:
            self.output.write(quantized, None, batches[0] if batches else None)

    def _prepare(self, model: Any, config: fq.Config, example: Any) -> Any:
        is_plain = self.is_eager and self.workspace.world.size == 1  # eager mode keeps no checkpoints
        prepared = fq.prepare(model, config, example, work_dir=None if is_plain else self.workspace)
        if self.feed.sources and not prepared.uses_data:
            options.note("This recipe needs no calibration data, so --calib is not used.")
        return prepared

    def _convert(self, prepared: Any, data: list[Batch], wanted: str) -> Any:
        """`wanted` says what data would do, where there is none."""
        if data or not prepared.uses_data:
            return fq.convert(
                fq.calibrate(prepared, data, device=self.device) if data else prepared, device=self.device
            )
        try:
            quantized = fq.convert(prepared, device=self.device)
        except fq.DataError as error:
            raise fq.DataError(
                f"This recipe needs data. Pass --calib with {wanted}, or choose a scheme such as w8a16."
            ) from error
        options.note(f"No data was given, so none was used. --calib with {wanted} is more accurate.")
        return quantized


def _check_saved(program: Program, batch: Batch | None, folder: Path) -> None:
    """What is read back must compute the very same."""
    loaded = as_module(saved.load_program(folder, paged=True)).to(program.device)
    if batch is None or program.metadata.is_random:
        click.echo("Reloaded.")
        return
    if program.signature.is_causal_lm:
        batch = {"input_ids": batch["input_ids"][:, :_CHECKED_TOKENS]}
    batch = hugging_face.with_decoder_ids(loaded, batch)
    got, expected = (quality.main_output(model, batch) for model in (loaded, as_module(program.copy())))
    if not relative_error([got], [expected]) <= _SAME_RESULTS:
        raise failed_check("the reloaded model computes other results", "Check the disk, and run again")
    if sum(weight.nbytes for weight in program.weights.values()) > _MOST_LOWERED_BYTES:
        click.echo("Reloaded: it computes the same results.")
        return
    lowered = fq.lower(loaded)
    ratio = quality.decibels(quality.main_output(lowered, batch), expected)
    kernels = {event.subject for event in lowered.program.events if event.outcome == "kernel"}
    click.echo(
        f"Reloaded and lowered: {len(kernels)} layers run on kernels, "
        f"with an SQNR of {ratio:.1f} dB against the simulation."
    )
