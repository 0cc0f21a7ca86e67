"""The model between `prepare_qat` and `convert`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from fxquant.config.model import Config
from fxquant.errors import InputError
from fxquant.hosts.whole import with_run
from fxquant.ir.program import Event, Program
from fxquant.ir.runner import AfterPass, Context, run_passes
from fxquant.models import as_module, calls, hugging_face, taking
from fxquant.models.quantized import QuantizedModel
from fxquant.passes.quantize_constants import QuantizeConstants
from fxquant.recipes import choice
from fxquant.recipes.attempt import with_algorithms
from fxquant.recipes.pipeline import Pipeline, freezing
from fxquant.recipes.steps import passes_for
from fxquant.runs.resume import digest
from fxquant.workflow.prepared import Prepared
from fxquant.workflow.simulated import SimulatedModel

_EXACT_IN_FLOAT32 = (torch.float32, torch.float16, torch.bfloat16)


class TrainableModel(SimulatedModel):
    """It is called like its model, and rounds as the converted one will. Gradients pass straight through that."""

    accepts_loss_kwargs = False  # so that transformers' Trainer averages over accumulated batches itself

    def __init__(self, program: Program, config: Config, original: QuantizedModel, frozen: set[str]) -> None:
        """`frozen` has the names of the model's parameters that take no gradients."""
        super().__init__(program, True)
        self.quantization_config = config
        vars(self)["original"] = (
            original  # no child: it has the float weights, and lends the result its class
        )
        for name, weight in self.weights.items():
            if frozen.intersection(program.origins[name].names):
                weight.requires_grad_(False)
                if name in self.weight_params:
                    self.weight_params[name].requires_grad_(False)

        # What the recipe added, such as smoothing's factors, follows the data, and so belongs to the state.
        for name, weight in program.weights.items():
            if name not in program.origins and weight.dtype in _EXACT_IN_FLOAT32 and name not in self.codes:
                self.weights[name] = nn.Parameter(weight.detach().float().clone(), requires_grad=False)
        outline = [*(node.name for node in program.graph.nodes), *sorted(self.on_grid)]
        self.register_buffer("outline", torch.tensor(list(bytes.fromhex(digest(outline))), dtype=torch.uint8))
        self.register_load_state_dict_pre_hook(_check_outline)

    def __getattr__(self, name: str) -> Any:
        if name in ("config", "generation_config", "generate", "main_input_name"):
            return getattr(self.caller, name)
        return super().__getattr__(name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        signature = self.program.signature
        has_own_loss = "labels" in signature.arguments or hasattr(self.caller, "generate")
        if has_own_loss or self.program.metadata.hf_class is None:
            return super().forward(*args, **kwargs)
        named = calls.name_arguments(signature.positional, args, kwargs)
        labels = named.pop("labels", None)
        output = super().forward(**named)
        return output if labels is None else hugging_face.with_loss(self.original, output, labels)

    def _apply(self, change: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        probe = change(torch.zeros(1, device=self.device))
        if probe.dtype is not torch.float32:
            raise InputError(
                "What trains is kept in float32. Convert the float model before fq.prepare_qat, or use autocast."
            )
        self.device = self.home = probe.device
        return super()._apply(change, recurse)

    def convert(self, device: torch.device, after_pass: AfterPass | None) -> QuantizedModel:
        if broken := [name for name, value in self.named_parameters() if not value.isfinite().all()]:
            raise InputError(f"Training left NaN or infinity in {broken[0]}. Lower the learning rate.")
        program, config = self.program.copy(), self.quantization_config
        self.write_to(program)
        program.events.append(Event("convert", "note", "the weights", "as fq.prepare_qat's model had them"))
        run_passes(program, freezing(config), Context(config, device=device), after_pass)
        program.metadata.config = config.to_dict()
        program.leave_source()
        return with_run(self.original, as_module(program)).to(self.device)


def _check_outline(model: nn.Module, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    given = state.get(f"{prefix}outline")
    if given is not None and not torch.equal(given.cpu(), model.get_buffer("outline").cpu()):
        raise InputError(
            "This state is of a model that was prepared in another way. Give fq.prepare_qat the same model, "
            "config and data as then."
        )


def trainable_model(prepared: Prepared, frozen: set[str], *, has_data: bool) -> TrainableModel:
    """`prepared` must have a pipeline that ends before freezing. Without `has_data` it has seen at most an example."""
    config, device = prepared.quantization_config, prepared.compute_device
    if has_data or config.algo_config != "auto":
        program = prepared.finish(device, None)
    else:  # a solver would fit the example's few samples
        algorithms = choice.algorithms_for(prepared.source, config, has_data=False)
        context = with_algorithms(Context(config, prepared.batches, device=device), algorithms)
        early, late = passes_for(algorithms)
        steps = Pipeline((*prepared.pipeline.prepare, *early), tuple(late))
        program = run_passes(prepared.source.copy(), [*early, *steps.convert_on_kept_data], context)
    if config.all_operators:  # they are packed now, so that training sees their rounding
        run_passes(program, [QuantizeConstants()], Context(config, device=device))
    names = tuple(dict.fromkeys((*program.signature.positional, *_labels_of(program))))
    return taking(TrainableModel, names)(program, config, prepared.original, frozen).train()


def _labels_of(program: Program) -> list[str]:
    return ["labels"] if program.metadata.hf_class else []


def before_freezing(pipeline: Pipeline, config: Config) -> Pipeline:
    return dataclasses.replace(pipeline, convert=pipeline.convert[: -len(freezing(config))])
