"""inspect."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from fxquant.api.frozen import quantized_model
from fxquant.api.outputs import lower
from fxquant.config.model import Config
from fxquant.data.batches import peek
from fxquant.eager.catalogue import Catalogue
from fxquant.eager.installation import EagerState, state_of
from fxquant.errors import ConfigError, FxQuantError, FxQuantWarning, InputError, warn
from fxquant.inspection.eager_pair import EagerPair, Swapped
from fxquant.inspection.graph_pair import GraphPair
from fxquant.inspection.inputs import eager_batches, graph_inputs
from fxquant.inspection.measuring import Comparison, Measurement
from fxquant.inspection.mixing import annotated
from fxquant.inspection.reference_model import rewrite_alike
from fxquant.inspection.report import Report
from fxquant.inspection.summary import Summary, summarize, with_kernels
from fxquant.ir.layers import decode_weights
from fxquant.ir.metadata import Metadata
from fxquant.ir.program import Program
from fxquant.models import float_model, hugging_face, pretrained
from fxquant.models.module import ProgramModule
from fxquant.recipes.foreseeing import algorithms_for, canonical, differentiable
from fxquant.runs.modes import plain_modes
from fxquant.workflow import sources

_FROZEN_IS_GONE = (
    "Only the outputs were compared: kernels do not show their layers, and the converted model that this one was "
    "lowered from is gone. Inspect that model, or keep it alive, to rank the layers."
)


@plain_modes()
def inspect(
    quantized: Any,
    reference: Any = None,
    data: Iterable[Any] | None = None,
    *,
    outputs: str | None = None,
    measured: int | None = None,
) -> Report:
    """What was quantized and how; and, given the float `reference` and `data`, what each layer cost.

    `outputs` is "scores" or "values", for a model whose outputs would be taken for the other. `measured` is the
    number of layers, from the top of the ranking, whose effect is run and not estimated.
    """
    model = quantized_model(quantized, "inspect")
    if (reference is None) != (data is None):
        raise InputError(
            "Errors are measured against the float model on data. Pass both reference= and data=."
        )
    if measured is not None and (isinstance(measured, bool) or not isinstance(measured, int) or measured < 0):
        raise ConfigError(f"measured is {measured!r}; it must be a whole number of layers, or None.")
    state = state_of(model)
    program = (model if state is None else Catalogue(model, state, stacks_experts=False)).program
    summary, facts = summarize(program), program.metadata
    report = Report(
        summary,
        title=facts.source or facts.hf_class or "model",
        config=_config(facts),
        program=summary.frozen.get() if state is None else None,
    )
    if data is None:
        return report
    if sources.is_named(reference):
        reference = pretrained.load(reference, "float32" if summary.float_size == 4 else "auto")
    if isinstance(reference, nn.Module) and (state_of(reference) or isinstance(reference, ProgramModule)):
        raise InputError(
            "The reference is quantized. Pass the float model; eager mode works in place, so copy the model first."
        )
    if isinstance(reference, nn.Module) and hugging_face.device_of(reference).type == "meta":
        raise InputError("The reference is on the meta device, so it has no values to compare with. Load it.")
    if state is not None:
        return _inspect_eager(report, model, state, reference, data, outputs, measured)
    pair, notes, batches = _graph_pair(report, model, reference, data)
    measurement = Measurement(pair, batches, facts.hf_class, outputs)
    return _filled(report, model, measurement, measurement.run(measured), notes)


def _config(facts: Metadata) -> Config | None:
    try:
        return None if facts.config is None else Config.from_dict(facts.config)
    except ConfigError:  # it names a class of the user's that is not imported
        return None


def _graph_pair(
    report: Report, model: Any, reference: Any, data: Iterable[Any]
) -> tuple[GraphPair, list[str], Any]:
    first, data = peek(data)
    batches, frozen = graph_inputs(model, data), report.program
    with warnings.catch_warnings():  # the user saw these when quantizing
        warnings.simplefilter("ignore", FxQuantWarning)
        twin = canonical(differentiable(reference, first), report.config or Config())
    names = [[entry.name for entry in of.signature.inputs] for of in (frozen or model.program, twin)]
    if names[0] != names[1] and (frozen or not twin.signature.is_causal_lm):
        raise InputError(
            f"The model takes {', '.join(names[0][:5])}, and the reference, on this data, {', '.join(names[1][:5])}. "
            "Pass the float model that it came from, and batches like its example."
        )
    lowered = _runner(model) if model.program is not frozen else None
    if frozen is None:
        warn(_FROZEN_IS_GONE)
        return GraphPair(twin, None, None, lowered), [_FROZEN_IS_GONE], batches
    twin, config = _planned_alike(twin, frozen)
    decoded = decode_weights(frozen.copy())
    notes = rewrite_alike(twin, decoded, config, algorithms_for(twin, config))
    notes += ["Operators other than layers count in the totals, but have no rows."] * config.all_operators
    return GraphPair(twin, frozen, decoded, lowered), notes, batches


def _planned_alike(twin: Program, frozen: Program) -> tuple[Program, Config]:
    try:
        config = Config.from_dict(frozen.metadata.config or {})
        return annotated(twin, config), config
    except ConfigError as error:
        raise InputError(
            f"The model's config does not fit the reference. {error} Pass the float model that it came from."
        ) from error


def _runner(lowered: Any) -> Any:
    def run(inputs: list[Tensor]) -> Sequence[Any]:
        inputs = [x.to(lowered.device) for x in inputs]
        if lowered.program.signature.is_causal_lm:
            return [lowered(*inputs[:3], use_cache=False).logits]
        return lowered.run_graph(inputs)

    return run


def _inspect_eager(
    report: Report,
    model: nn.Module,
    state: EagerState,
    reference: Any,
    data: Iterable[Any],
    outputs: Any,
    count: Any,
) -> Report:
    if not isinstance(reference, nn.Module):
        raise InputError(
            f"In eager mode the reference is a float copy of the model, not a {type(reference).__name__}."
        )
    swapped = [Swapped(*entry) for entry in state.layers]
    pair = EagerPair(model, reference, swapped, is_causal=hugging_face.is_causal_lm(reference))
    with float_model.evaluating(model), float_model.evaluating(reference):
        measurement = Measurement(pair, eager_batches(reference, data), state.metadata.hf_class, outputs)
        comparison = measurement.run(count)
    notes = ["In eager mode the KV cache counts in the totals, but has no rows."] * (state.cache is not None)
    return _filled(report, model, measurement, comparison, notes)


def _filled(
    report: Report, model: Any, measurement: Measurement, comparison: Comparison, notes: list[str]
) -> Report:
    summary = _with_trial_lowering(report.summary, model, notes)
    layers = tuple(measurement.layers(summary.layers))
    errors = sorted(layer.weight_error for layer in layers if layer.weight_error)
    if errors and errors[len(errors) // 2] > 1:
        notes.append(
            "Most weights are nothing like the reference's. Is it the float model that this one came from?"
        )
        warn(notes[-1])
    return dataclasses.replace(
        report,
        summary=dataclasses.replace(summary, layers=layers),
        comparison=dataclasses.replace(comparison, notes=(*comparison.notes, *notes)),
        histograms=measurement.histograms(),
    )


def _with_trial_lowering(summary: Summary, model: Any, notes: list[str]) -> Summary:
    """Says which layers would get kernels on this machine."""
    if any(layer.runs_on for layer in summary.layers):
        return summary
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FxQuantWarning)
            lowered = lower(model)
    except FxQuantError as error:
        notes.append(f"It is not known which layers would run on kernels: {error}")
        return summary
    return with_kernels(summary, (state_of(lowered) or lowered.program).events)
