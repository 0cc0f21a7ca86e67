"""A prepared model that has no single graph, and so keeps its batches as calls of the model's own Python."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar

import torch
from torch import Tensor, nn

from fxquant.calibration import acceptance
from fxquant.calibration.strays import clipped
from fxquant.compat.torch_api import tensors_in, tree_flatten, tree_leaves, tree_map_only, tree_unflatten
from fxquant.config.model import Config
from fxquant.errors import InputError
from fxquant.ir.interpreter import run_program
from fxquant.ir.losses import Losses
from fxquant.ir.program import Program
from fxquant.models import calls, hugging_face
from fxquant.models.float_model import evaluating
from fxquant.models.module_calls import Arguments, unpadded_calls
from fxquant.runs.modes import plain_modes
from fxquant.workflow.calibrating import Calibrating
from fxquant.workflow.prepared import Prepared
from fxquant.workflow.running import Run

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Part = TypeVar("Part")
# Gives the outputs of a part's graph for its inputs.
Compute = Callable[[Part, list[Tensor]], Sequence[object]]


class _Frame(NamedTuple):
    """A call without its tensors."""

    structure: Any  # of `tree_flatten`
    leaves: list[object]  # the class Tensor stands for each tensor
    names: list[str]  # of the tensors


class Recording(Calibrating):
    def __init__(self, model: nn.Module, config: Config, run: Run | None = None) -> None:
        super().__init__()
        self.model, self.quantization_config, self.run = model, config, run or Run()
        self.forget()

    def forget(self) -> None:
        super().forget()
        self.frames: list[_Frame] = []
        self.limits: dict[str, float] = {}
        self.probe = acceptance.Probe[int]()

    def __getattr__(self, name: str) -> Any:
        if name == "original":
            return self.model
        if name == "generate" and hugging_face.is_pretrained_model(self.model) and hasattr(self.model, name):
            return self._generate
        return super().__getattr__(name)

    @property
    def device(self) -> torch.device:
        return hugging_face.device_of(self.model)

    @property
    def language_model(self) -> nn.Module | None:
        return self.model if hugging_face.is_causal_lm(self.model) and self.device.type != "meta" else None

    def why_weights_are_fixed(self) -> str:
        return "each layer has been prepared with the weights that it has"

    def _apply(self, change: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        probes = [weight.new_zeros(1) for weight in self.model.parameters()]
        if any(change(probe) is not probe for probe in probes):
            raise InputError(
                "Its layers are prepared for this dtype and device. Change the model before fq.prepare."
            )
        return self

    def forward(self, *args: object, **kwargs: object) -> object:
        self.learn_from_call(args, kwargs)
        return self.model(*args, **kwargs)

    def _generate(self, *args: object, **kwargs: object) -> object:
        model: PreTrainedModel = self.model
        output = model.generate(*args, **kwargs)
        named: dict[str, Any] = {
            name: x
            for name, x in kwargs.items()
            if isinstance(x, Tensor) and hugging_face.accepts(model, name)
        }
        if (first := args[0] if args else kwargs.get("inputs")) is not None:
            named[model.main_input_name] = first
        sequences = getattr(output, "sequences", output)
        if hugging_face.is_causal_lm(model) and named.keys() <= {"input_ids", "attention_mask"}:
            named = {"input_ids": sequences}
        elif model.config.is_encoder_decoder:  # one answer for each input
            named["decoder_input_ids"] = sequences[:: len(sequences) // len(named[model.main_input_name])]
        self.learn((), named, self.device)
        return output

    @plain_modes()
    def learn(self, args: tuple[object, ...], kwargs: dict[str, object], device: torch.device) -> None:
        number, self.calls = self.calls, self.calls + 1
        parts, notice = unpadded_calls(self.model, args, kwargs)
        self.note_padding(notice)
        for part in parts:
            leaves, structure = tree_flatten(part)
            tensors = self._named_tensors(*part)
            self.strays.add(tensors)
            self.probe.offer(lambda: len(self.batches))
            self.batches.append(list(tensors.values()), number)
            blanks = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]
            self.frames.append(_Frame(structure, blanks, list(tensors)))

    def _named_tensors(self, args: Sequence[object], kwargs: dict[str, object]) -> dict[str, Tensor]:
        named = calls.name_arguments(calls.positional_names(self.model, len(args)), args, kwargs)
        return {
            name if leaf is value else f"{name}[{index}]": leaf
            for name, value in named.items()
            for index, leaf in enumerate(tree_leaves(value))
            if isinstance(leaf, Tensor)
        }

    def call(self, index: int) -> Arguments:
        """Fresh tensors, with the stray values clipped that `limits` names."""
        structure, leaves, names = self.frames[index]
        tensors = (
            clipped(x.to(self.device, copy=True), self.limits.get(name))
            for name, x in zip(names, self.batches[index], strict=True)
        )
        return tree_unflatten([next(tensors) if x is Tensor else x for x in leaves], structure)

    def replay(self, index: int) -> object:
        args, kwargs = self.call(index)
        return self.model(*args, **kwargs)

    def accept(
        self,
        prepared: Mapping[Part, Prepared],
        frozen: Mapping[Part, Program],
        computing: Callable[[Compute[Part]], AbstractContextManager[object]],
    ) -> Losses:
        """The check of `calibration.acceptance`. The model is in float but inside `computing`."""

        def run(compute: Compute[Part], call: Arguments) -> list[object]:
            with computing(compute):
                return self.outputs(call)

        def control() -> float:
            programs = {part: own.control(self.device) for part, own in prepared.items()}

            def outputs(call: Arguments) -> list[object]:
                samples = acceptance.samples_in(tensors_in(call))
                return run(
                    lambda part, x: acceptance.run_control(programs[part], x, samples, self.device), call
                )

            return reference.error(outputs)

        def suspects(call: Arguments) -> list[acceptance.Suspect]:
            found = []

            def compute(part: Part, x: list[Tensor]) -> Sequence[object]:
                found.extend(acceptance.suspects(frozen[part], x, prepared[part].source, x, self.device))
                return run_program(frozen[part], x)

            run(compute, call)
            return found

        probes = [shortened(self.model, self.call(index)) for index in self.probe.batches]
        reference = acceptance.Reference(probes, self.outputs)
        return reference.check(
            functools.partial(run, lambda part, x: run_program(frozen[part], x)), control, suspects
        )

    def outputs(self, call: Arguments) -> list[object]:
        args, kwargs = tree_map_only(Tensor, Tensor.clone, call)  # the model may write to its inputs
        with evaluating(self.model):
            return tree_leaves(self.model(*args, **kwargs))


def shortened(model: nn.Module, call: Arguments) -> Arguments:
    """A few of a language model's tokens, as its activations and scores are large. Any other model's call whole."""
    shapes = {x.shape for x in tensors_in(call)}  # some models' images are matrices too, of other shapes
    is_text = hugging_face.is_causal_lm(model) and [len(shape) for shape in shapes] == [2]
    return tree_map_only(Tensor, acceptance.text_corner, call) if is_text else call
