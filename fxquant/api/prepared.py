"""The model between `prepare` and `convert`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from fxquant.api import recipes
from fxquant.api.pipeline import Pipeline
from fxquant.api.running import Run
from fxquant.calibration.observing import needs_data, observe, wants_data
from fxquant.calibration.storage import Batches
from fxquant.capture import as_module
from fxquant.config.model import Config
from fxquant.errors import DataError, warn
from fxquant.ir.program import Event, Program
from fxquant.ir.runner import AfterPass, Context, run_passes
from fxquant.passes.calibrate import Calibrate
from fxquant.passes.insert_observers import InsertObservers


def no_data_error(reason: str) -> DataError:
    return DataError(
        f"{reason}, but no calibration data was seen. Pass data to fq.quantize or fq.calibrate, "
        "or choose a weight-only or dynamic scheme."
    )


class Prepared(nn.Module):
    """Computes in float, and learns from each batch that it is called with."""

    def __init__(
        self,
        program: Program,
        config: Config,
        pipeline: Pipeline,
        run: Run | None = None,
        device: torch.device | None = None,
    ) -> None:
        super().__init__()
        self.quantization_config, self.pipeline = config, pipeline
        self.run, self._device = run or Run(), device
        # Taking each batch through the whole model would read all the weights each time, in every process.
        self.keeps_batches = pipeline.replays_data or program.scratch is not None or not self.run.is_plain
        self.batches = Batches()
        self.calls = 0
        self.notices: list[str] = []
        # Rewrites need the graph without observers; the user is shown where they will stand.
        self.source = program
        if pipeline.replays_data:
            program = run_passes(program.copy(), [InsertObservers()], Context(config))
        self.float_model = as_module(program)
        self.eval()

    def __getattr__(self, name: str) -> Any:
        if name in ("graph_module", "program", "config", "generation_config", "device", "dtype"):
            return getattr(self.float_model, name)
        if name == "generate" and hasattr(self.float_model, name):
            return self._generate
        return super().__getattr__(name)

    @property
    def compute_device(self) -> torch.device:
        return self._device or self.float_model.device

    @property
    def uses_data(self) -> bool:
        """Whether calibration data would change the result."""
        return wants_data(self.program) or recipes.learns(self.source, self.quantization_config)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        output = self.float_model(*args, **kwargs)
        if kwargs.get("cache") is None and kwargs.get("past_key_values") is None:
            self.learn(args, kwargs, self.float_model.device)
        return output

    def _generate(self, *args: Any, **kwargs: Any) -> Any:
        output = self.float_model.generate(*args, **kwargs)  # type: ignore[operator]
        sequences, signature = getattr(output, "sequences", output), self.program.signature
        if signature.is_causal_lm:
            self.learn((sequences,), {}, self.float_model.device)
        else:  # the model answers these inputs again, greedily, for its decoder's share
            given = {name: value for name, value in kwargs.items() if name in signature.arguments}
            self.learn(
                args[:1] or tuple(kwargs[name] for name in ("inputs",) if name in kwargs),
                given,
                self.float_model.device,
            )
        return output

    def learn(self, args: tuple[Any, ...], kwargs: dict[str, Any], device: torch.device) -> None:
        number, self.calls = self.calls, self.calls + 1
        unpadded = self.float_model.unpadded_inputs(args, kwargs)
        if unpadded.notice and unpadded.notice not in self.notices:
            self.notices.append(unpadded.notice)
            warn(unpadded.notice)
        try:
            for inputs in unpadded.inputs:
                self._check(inputs)
                if self.keeps_batches:
                    self.batches.append(inputs, number)
                elif wants_data(self.program):
                    observe(self.program, inputs, device)
        except DataError as error:
            raise DataError(f"Calibration batch {number}: {error}") from error

    def _check(self, inputs: list[Tensor]) -> None:
        if inputs[0].numel() == 0:
            raise DataError("it is empty. Remove it.")
        for entry, tensor in zip(self.program.signature.inputs, inputs, strict=True):
            is_additive_mask = "mask" in entry.name and not tensor.isnan().any()
            if tensor.is_floating_point() and not is_additive_mask and not bool(tensor.isfinite().all()):
                layer = next(
                    node.meta["layer"].name for node in self.program.graph.nodes if "layer" in node.meta
                )
                raise DataError(
                    f"{entry.name} holds NaN or infinity, which would reach {layer}. Remove that batch."
                )

    def finish(
        self,
        device: torch.device,
        after_pass: AfterPass | None,
        float_batches: list[list[Tensor]] | None = None,
        *,
        announces: bool = True,
    ) -> Program:
        if not len(self.batches) and (waiting := needs_data(self.program)):
            raise no_data_error(f"The range of {waiting[0].subject} is static")
        hungry = [
            algorithm for algorithm in self.quantization_config.algorithms if recipes.needs_data(algorithm)
        ]
        if not len(self.batches) and hungry:
            raise no_data_error(f"{hungry[0].name} learns from data")
        program = (self.source if self.pipeline.replays_data else self.program).copy()
        program.events += [Event("calibrate", "note", "padding", notice) for notice in self.notices]
        context = Context(self.quantization_config, self.batches, float_batches=float_batches, device=device)
        is_deferred = self.keeps_batches and not self.pipeline.replays_data
        steps = [*[Calibrate()] * is_deferred, *self.pipeline.convert]
        with self.run.started(program, context, steps) as context:
            run_passes(program, steps, context, after_pass, announces=announces and not context.team.rank)
        program.metadata["config"] = self.quantization_config.to_dict()
        return program
