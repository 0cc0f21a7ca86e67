"""The steps of `fxquant quantize`, from the data to the output."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import nn

import fxquant as fq
from fxquant.api import workflow
from fxquant.api.named_models import NamedModel
from fxquant.cli import options
from fxquant.cli.budget import Budget
from fxquant.cli.data import DataOptions, answered, note_own_text
from fxquant.cli.destination import Destination
from fxquant.cli.held_out import Scoring
from fxquant.cli.results import Results
from fxquant.config.targets import get_target
from fxquant.data import own_text
from fxquant.data.dataloader import tracing_example
from fxquant.data.preprocessing import Inputs
from fxquant.frontends.torch.budget import lifted_for
from fxquant.inspection import text
from fxquant.ir.program import Program
from fxquant.runs.workspace import Workspace
from fxquant.workflow.adapted import Adapters
from fxquant.workflow.calibrating import Calibrating

_OWN_SHARE = 0.25  # of the user's tokens


@dataclass(frozen=True)
class Job:
    config: fq.Config
    data: DataOptions
    device: torch.device
    workspace: Workspace
    output: Destination
    adapters: Adapters
    results: Results

    @property
    def is_eager(self) -> bool:
        return self.config.quant_mode is fq.QuantizationMode.eager_mode

    def run(
        self, named: NamedModel, budget: Budget, group_size: int | None, scoring: Scoring | None
    ) -> nn.Module:
        world, config, batches = self.workspace.world, self.config, self.data.batches(named, may_mix=True)
        is_mixed = bool(batches) and self.data.asks_for_own_text
        processor = None if world.rank else self.output.processor_for(named)
        if budget.limits:
            if self.device.type != "cpu":
                options.note("The search for the formats runs on the CPU.")
            config, batches = budget.search(named, config, group_size, self.data, batches)
        if world.size > 1:
            config = fq.Config.from_json(world.agree(config.to_json()))
        with lifted_for(batches):
            prepared = self._prepare(named.model, config, tracing_example(named.preprocessor, batches))
        if is_mixed and prepared.uses_data:
            quantized = self._convert_on_both(prepared, named, batches)
        elif batches or not prepared.uses_data:
            quantized = self._convert(prepared, answered(named, batches) if prepared.uses_data else [])
        elif named.traits.is_causal_lm:
            quantized = self._convert_on_own_text(prepared, named)
        else:
            quantized = self._convert_without_data(prepared, named.preprocessor.modality)
        if not world.rank:
            sample = None
            if self.output.verify and self.output.format is None:
                sample = batches[0] if batches else named.preprocessor.noise()
            self._describe(quantized)
            if scoring is not None:
                scoring.run(quantized, self.results)
            self.output.write(quantized, processor, sample, self.results)
        return quantized

    def run_on_file(self, path: str) -> None:
        batches = self.data.onnx_batches(path)
        example = batches[0] if batches else None
        prepared = self._prepare(path, self.config, example)
        if batches or not prepared.uses_data:
            quantized = self._convert(prepared, batches if prepared.uses_data else [])
        else:
            quantized = self._convert_without_data(prepared, ".npy or .npz files")
        if not self.workspace.world.rank:
            self._describe(quantized)
            self.output.write(quantized, None, example, self.results)

    def _describe(self, quantized: nn.Module) -> None:
        report = fq.inspect(quantized)
        sizes = {"float_bytes": report.summary.float_bytes, "nbytes": report.nbytes}
        notes = text.event_lines(report.events)
        self.results.show(report, {"quantized_fraction": report.quantized_fraction, **sizes, "notes": notes})

    def _prepare(self, model: nn.Module | str, config: fq.Config, example: Inputs | None) -> Calibrating:
        is_plain = self.is_eager and self.workspace.world.size == 1  # eager mode keeps no checkpoints
        prepared = fq.prepare(
            model,
            config,
            example,
            device=self.device,
            work_dir=None if is_plain else self.workspace,
            adapters=self.adapters,
        )
        if self.output.extras:
            traced = getattr(prepared, "program", None)
            get_target(self.output.format).check_options(
                self.output.extras, config, traced if isinstance(traced, Program) else None
            )
        if self.data.sources and not prepared.uses_data:
            options.note("This recipe needs no calibration data, so --calib is not used.")
        return prepared

    def _convert(self, prepared: Calibrating, batches: Sequence[Inputs] = ()) -> nn.Module:
        if batches:
            fq.calibrate(prepared, batches)
        return fq.convert(prepared)

    def _convert_on_own_text(self, prepared: Calibrating, named: NamedModel) -> nn.Module:
        """What `fq.convert` would do with no data, to the amounts that the options ask for."""
        if workflow.writes_own_text(prepared):
            length = own_text.window_length(named.traits.config, self.data.seq_len)
            count = self.data.samples or own_text.window_count(prepared.quantization_config.effort, length)
            note_own_text(count, length)
            workflow.calibrate_on_own_text(prepared, count, length)
        return self._convert(prepared)

    def _convert_on_both(
        self, prepared: Calibrating, named: NamedModel, batches: Sequence[Inputs]
    ) -> nn.Module:
        fq.calibrate(prepared, batches)
        length = own_text.window_length(named.traits.config, self.data.seq_len)
        tokens = sum(next(iter(batch.values())).shape[:2].numel() for batch in batches)
        count = math.ceil(_OWN_SHARE * tokens / length)
        options.note(f"The float model adds {count} windows of {length} tokens that it writes.")
        workflow.calibrate_on_own_text(prepared, count, length)
        return self._convert(prepared)

    def _convert_without_data(self, prepared: Calibrating, wanted: str) -> nn.Module:
        """`wanted` says what data would do."""
        try:
            quantized = self._convert(prepared)
        except fq.DataError as error:
            raise fq.DataError(
                f"This recipe needs data. Pass --calib with {wanted}, or choose a scheme such as w8a16."
            ) from error
        options.note(f"No data was given, so none was used. --calib with {wanted} is more accurate.")
        return quantized
