"""The model between `prepare` and `convert`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from fxquant.backends.files import side_files
from fxquant.calibration import acceptance
from fxquant.calibration.observing import needs_data, observe, wants_data
from fxquant.calibration.storage import Batches
from fxquant.calibration.strays import clipped
from fxquant.config.model import Config
from fxquant.errors import DataError
from fxquant.hosts.whole import hosted, with_run
from fxquant.ir.interpreter import run_program
from fxquant.ir.layers import LAYER, layer_of
from fxquant.ir.observer import watchers
from fxquant.ir.program import Carried, Event, Program
from fxquant.ir.runner import AfterPass, Context, Forward, run_passes
from fxquant.ir.signature import DecoderInputs
from fxquant.ir.table import LayerTable
from fxquant.models import as_module
from fxquant.models.module import ProgramModule
from fxquant.models.quantized import QuantizedModel
from fxquant.passes.freeze import Freeze
from fxquant.passes.insert_observers import InsertObservers
from fxquant.recipes import choice
from fxquant.recipes.pipeline import Pipeline
from fxquant.runs import memory
from fxquant.runs.modes import plain_modes
from fxquant.runs.transfers import all_on
from fxquant.workflow.calibrating import Calibrating
from fxquant.workflow.running import Run

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def no_data_error(reason: str) -> DataError:
    return DataError(
        f"{reason}, but no calibration data was seen. Pass data to fq.quantize or fq.calibrate, "
        "or choose a weight-only or dynamic scheme."
    )


class Prepared(Calibrating):
    """A program with its observers.

    `is_whole` says that the program is all of a user's model, whose data and result are then checked.
    Otherwise `table` is the plan of the model that it is a part of. The result gets the class of the float `model`.
    """

    original: QuantizedModel

    def __init__(
        self,
        program: Program,
        config: Config,
        pipeline: Pipeline,
        run: Run | None = None,
        device: torch.device | None = None,
        *,
        is_whole: bool = False,
        table: LayerTable | None = None,
        model: object = None,
    ) -> None:
        super().__init__()
        self.quantization_config, self.pipeline = config, pipeline
        self.run, self._device, self.table = run or Run(), device, table
        # Taking each batch through the whole model would read all the weights each time, in every process.
        self.keeps_batches = (
            pipeline.replays_data
            or pipeline.requires_data
            or program.scratch is not None
            or not self.run.is_plain
        )
        # Rewrites need the graph without observers; the user is shown where they will stand.
        self.source = program
        if pipeline.replays_data:
            program = run_passes(program.copy(), [InsertObservers()], Context(config))
        self.float_model = as_module(program)
        vars(self)["original"] = hosted(model, self.float_model)
        self.register_load_state_dict_post_hook(Prepared._follow_weights)
        self.is_whole, self.is_checked = is_whole, is_whole and self.uses_data
        super().forget()
        self.probe = acceptance.Probe[list[Tensor]]()
        self.eval()

    def forget(self) -> None:
        super().forget()
        self.probe = acceptance.Probe[list[Tensor]]()
        for watcher in watchers(self.program):
            vars(watcher).update(vars(watcher.blank()))

    def __getattr__(self, name: str) -> Any:
        if name in ("graph_module", "program", "device"):
            return getattr(self.float_model, name)
        if name == "generate" and hasattr(self.float_model, name):
            return self._generate
        return super().__getattr__(name)

    @property
    def compute_device(self) -> torch.device:
        return self._device or self.float_model.device

    @property
    def uses_data(self) -> bool:
        return (
            wants_data(self.program)
            or self.pipeline.requires_data
            or choice.uses_data(self.source, self.quantization_config)
        )

    @property
    def needs_data(self) -> bool:
        return self.pipeline.requires_data or bool(needs_data(self.program))

    @property
    def language_model(self) -> ProgramModule | None:
        return (
            self.float_model if self.program.signature.is_causal_lm and self.device.type != "meta" else None
        )

    def source_tokenizer(self) -> PreTrainedTokenizerBase | None:
        return side_files.tokenizer_of(self.source, None)

    @property
    def carried(self) -> Carried:
        return self.source.carried

    def carry(self, carried: Carried) -> None:
        self.source.carried = self.program.carried = carried

    def why_weights_are_fixed(self) -> str | None:
        return "it has been calibrated with the weights that it has" if self.calls else None

    def _follow_weights(self, _: object = None) -> None:
        self.source.weights = {name: self.program.weights[name] for name in self.source.weights}
        self.source.carried, self.source.originals = self.program.carried, self.program.originals

    def _apply(self, change: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(change, recurse)
        self._follow_weights()
        return self

    def load_state_dict(
        self, state_dict: Mapping[str, Tensor], strict: bool = True, assign: bool = False
    ) -> object:
        self.float_model.check_state(state_dict, "float_model.", strict)
        return super().load_state_dict(state_dict, strict, assign)

    def train(self, mode: bool = True) -> Self:
        self.float_model.train(mode)  # first, as it may refuse
        return super().train(mode)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        self.float_model.requires_grad_(requires_grad)
        return self

    def forward(self, *args: object, **kwargs: object) -> object:
        output = self.float_model(*args, **kwargs)
        self.learn_from_call(args, kwargs)
        return output

    def _generate(self, *args: object, **kwargs: object) -> object:
        output = self.float_model.generate(*args, **kwargs)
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

    @plain_modes()
    def learn(self, args: tuple[object, ...], kwargs: dict[str, object], device: torch.device) -> None:
        number, self.calls = self.calls, self.calls + 1
        unpadded = self.float_model.unpadded_inputs(args, kwargs)
        self.note_padding(unpadded.notice)
        for inputs in unpadded.inputs:
            self.learn_inputs(inputs, number, device)

    def learn_inputs(self, inputs: list[Tensor], number: int, device: torch.device) -> None:
        """From the graph's inputs for a part of the user's batch `number`."""
        try:
            self._check(inputs)
            # What may hold a stray value waits until all is known, and so does what follows, to keep the order.
            # So does a batch that is too large for the GPU, since `convert` can split it.
            waits = self._is_suspect(inputs) or self.keeps_batches or len(self.batches)
            if waits or (wants_data(self.program) and not observe(self.program, inputs, device)):
                self.batches.append(inputs, number)
        except DataError as error:
            raise DataError(f"Calibration batch {number}: {error}") from error

    def _is_suspect(self, inputs: list[Tensor]) -> bool:
        if self.is_whole:
            self.probe.offer(functools.partial(self._sample, inputs))
        if not self.is_checked:
            return False
        names = (entry.name for entry in self.program.signature.inputs)
        return self.strays.add(dict(zip(names, inputs, strict=True)))

    def _sample(self, inputs: list[Tensor]) -> list[Tensor]:
        if self.program.signature.is_causal_lm:
            step = DecoderInputs.of(inputs)
            text = (step.input_ids, step.attention_mask, step.position_ids)
            inputs = self.float_model.bind(*map(acceptance.text_corner, text))
        return [x.detach().to("cpu", copy=True) for x in inputs]

    def _check(self, inputs: list[Tensor]) -> None:
        if inputs[0].numel() == 0:
            raise DataError("it is empty. Remove it.")
        for entry, tensor in zip(self.program.signature.inputs, inputs, strict=True):
            is_additive_mask = "mask" in entry.name and not tensor.isnan().any()
            if tensor.is_floating_point() and not is_additive_mask and not bool(tensor.isfinite().all()):
                layer = next(layer_of(node).name for node in self.program.graph.nodes if LAYER.has(node))
                raise DataError(
                    f"{entry.name} holds NaN or infinity, which would reach {layer}. Remove that batch."
                )

    def convert(self, device: torch.device, after_pass: AfterPass | None) -> QuantizedModel:
        return with_run(self.original, as_module(self.finish(device, after_pass)))

    def finish(
        self,
        device: torch.device,
        after_pass: AfterPass | None,
        float_batches: Sequence[list[Tensor]] | None = None,
        *,
        held_out: Sequence[list[Tensor]] = (),
        model_error: Callable[[Forward], float] | None = None,
        announces: bool = True,
    ) -> Program:
        """The frozen program. The arguments after `after_pass` are those of `Context`."""
        if not len(self.batches) and (waiting := needs_data(self.program)):
            raise no_data_error(f"The range of {waiting[0].subject} is static")
        hungry = [algorithm for algorithm in self.quantization_config.algorithms if algorithm.needs_data]
        if not len(self.batches) and hungry:
            raise no_data_error(f"{hungry[0].name} learns from data")
        program = (self.source if self.pipeline.replays_data else self.program).copy()
        limits, notes = self.stray_limits()
        program.events += notes
        batches = self._clipped(limits) if limits else self.batches
        context = Context(
            self.quantization_config, batches, held_out, float_batches, self.table, model_error, device
        )
        is_deferred = self.keeps_batches or len(batches) > 0
        steps = self.pipeline.convert_on_kept_data if is_deferred else self.pipeline.convert
        with (
            memory.one_allowance() as allowance,
            all_on(device, program.weights.values()),
            self.run.started(program, context, steps) as context,
        ):
            run_passes(program, steps, context, after_pass, announces=announces and not context.world.rank)
            if self.probe.batches and self.pipeline.only_quantizes and program.device.type != "meta":
                probes = [self._within(limits, inputs) for inputs in self.probe.batches]
                memory.within_memory(
                    "the last check", device, functools.partial(self._accept, program, probes)
                )
        program.events += [Event("convert", "note", "memory", note) for note in allowance.notes]
        program.metadata.config = self.quantization_config.to_dict()
        program.leave_source()
        return program

    def _within(self, limits: dict[str, float], inputs: list[Tensor]) -> list[Tensor]:
        entries = self.program.signature.inputs
        return [clipped(x, limits.get(entry.name)) for entry, x in zip(entries, inputs, strict=True)]

    def _clipped(self, limits: dict[str, float]) -> Batches:
        batches = Batches()
        for index, inputs in enumerate(self.batches):
            batches.append(self._within(limits, inputs), self.batches.number(index))
        return batches

    def control(self, device: torch.device) -> Program:
        """Plain rounding of the weights, with observers still where activations are rounded."""
        steps = [InsertObservers(), Freeze()] if self.pipeline.replays_data else [Freeze()]
        context = Context(
            dataclasses.replace(self.quantization_config, algo_config=None), table=self.table, device=device
        )
        return run_passes(self.source.copy(), steps, context, announces=False)

    def _accept(self, result: Program, batches: list[list[Tensor]], device: torch.device) -> None:
        count = len(result.results)

        def run(program: Program, inputs: list[Tensor]) -> list[object]:
            return run_program(program, program.signature.with_initial_state(inputs), device)[:count]

        def control() -> float:
            program = self.control(device)
            return reference.error(
                lambda x: acceptance.run_control(program, x, acceptance.samples_in(x), device)[:count]
            )

        def suspects(x: list[Tensor]) -> list[acceptance.Suspect]:
            return acceptance.suspects(result, result.signature.with_initial_state(x), self.source, x, device)

        reference = acceptance.Reference(batches, functools.partial(run, self.source))
        usual = (
            control if self.is_checked else lambda: torch.inf
        )  # data that was not used is only measured on
        measured = reference.check(functools.partial(run, result), usual, suspects)
        result.metadata.losses = result.metadata.losses | measured
