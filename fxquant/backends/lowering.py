"""What the CPU and GPU lowerings share: reading a frozen layer, and reporting how it runs."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, fx, nn

from fxquant.errors import ConfigError, InputError, suggest, warn
from fxquant.ir import ops
from fxquant.ir.annotations import MODULE, Annotation
from fxquant.ir.layers import LAYER, grid_of, kind_of, layer_of, params_of, quantized_weight, weight_of
from fxquant.ir.program import Event, Outcome, Program
from fxquant.ir.types import SAMPLES, infer_types
from fxquant.models import hugging_face, module_state
from fxquant.models.frozen_source import FrozenSource, Readers
from fxquant.models.module import ProgramModule
from fxquant.numerics.grid import Grid, QParams

REPORTED = Annotation[bool]("reported")

STEP = "lower"


def _refuse_lowered(program: Program) -> None:
    if program.metadata.is_lowered:
        raise InputError("This model is lowered already. Lower the converted model that it came from.")


def check_options(lower_program: Callable[..., Program], options: Mapping[str, Any]) -> None:
    """A backend's options are the keyword-only parameters of its `lower_program`."""
    parameters = inspect.signature(lower_program).parameters.values()
    known = [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]
    for name in options:
        if name not in known:
            raise ConfigError(
                f"fq.lower has no option {name!r} on this device.{suggest(name, known)} It takes {', '.join(known)}."
            )
    if not isinstance(rounds := options.get("round_activations", True), bool):
        raise ConfigError(f"round_activations is {rounds!r}; it must be True or False.")


def lowered_module(
    frozen: Program,
    lower_program: Callable[[Program], Program],
    as_module: Callable[[Program], ProgramModule],
    again: Callable[[Program], ProgramModule],
) -> ProgramModule:
    """It shares no weight with `frozen`, so that neither changes with the other. `again` lowers in the same way."""
    _refuse_lowered(frozen)
    codes = _codes(frozen)
    own = frozen.copy()
    own.weights |= module_state.map_tied(
        Tensor.clone, {n: w for n, w in own.weights.items() if n not in codes}
    )
    module = as_module(_in_stages(own, lower_program))
    held: Readers = {}
    for part in module.modules():
        held |= {name: weight.detach for name, weight in part.named_parameters(recurse=False)}
        held |= part.readers() if hasattr(part, "readers") else {}  # type: ignore[operator]
    readers = {
        name: held.get(name) or (weight.to("cpu", copy=True) if name in codes else weight).detach
        for name, weight in own.weights.items()
    }
    shapes = {name: weight.to("meta") for name, weight in own.weights.items()}
    outline = dataclasses.replace(own, weights=shapes, example=None)
    return module.set_source(FrozenSource(outline, readers, frozen.device, again))


def _codes(program: Program) -> set[Any]:
    """The names of the packed weights. Most are about to be repacked, so they are copied only if they remain."""
    return {node.all_input_nodes[0].target for node in program.calls(ops.dequantize_weight)}


def own_codes(program: Program) -> None:
    program.weights |= module_state.map_tied(
        Tensor.clone, {name: program.weights[name] for name in _codes(program)}
    )


def _in_stages(frozen: Program, lower_program: Callable[[Program], Program]) -> Program:
    """Lowers an encoder-decoder's encoder and decoding step apart, and any other program whole."""
    if hugging_face.writes_text_from_encoder(frozen):
        from fxquant.models.encoder_decoder import staged_program
        from fxquant.models.stages import CannotGenerateError

        with contextlib.suppress(CannotGenerateError):  # generate() will say why
            return staged_program(frozen, lower_program)
    return lower_program(frozen)


def working_copy(frozen: Program) -> Program:
    """A typed copy to lower. `is_lowered` tells it from a program that can be saved or exported."""
    _refuse_lowered(frozen)
    program = frozen.copy()
    program.metadata.is_lowered = True
    program.example = None
    if any(not SAMPLES.has(node) for node in program.graph.nodes if node.op != "output"):
        infer_types(program)
    return program


def codes_name(layer: fx.Node) -> str:
    return weight_of(layer).args[0].target


def constant_of(program: Program, argument: Any) -> Tensor | None:
    """The value of a weight, whether it is stored as floats or packed."""
    packed = quantized_weight(program, argument)
    return program.constant(argument) if packed is None else packed.dequantize()


class Rounded(NamedTuple):
    """A layer's input that is quantized. `params` is None when it is dynamic."""

    grid: Grid
    params: QParams | None
    floats: fx.Node | None  # what is rounded, if the graph rounds it right here
    codes: fx.Node | None


def rounded_input(program: Program, x: Any) -> Rounded | None:
    if x.target is ops.fake_quantize:
        is_plain = all(item is None for item in (*x.args[2:], *x.kwargs.values()))
        return Rounded(grid_of(x), None, x.args[0] if is_plain else None, None)
    if x.target is not ops.dequantize:
        return None
    codes = x.args[0]
    is_pair = codes.target is ops.quantize and codes.args[1:] == (x.args[1], *x.args[3:])
    return Rounded(grid_of(x), params_of(program, x), codes.args[0] if is_pair else None, codes)


def record(program: Program, layer: fx.Node, outcome: Outcome, detail: str) -> None:
    name = layer_of(layer).name if LAYER.has(layer) else MODULE.get(layer, layer.name)
    event = Event(STEP, outcome, name, detail)
    REPORTED.set(layer, True)
    program.events.append(event)


def report_simulations(program: Program) -> None:
    """Records each quantized layer that no kernel took, and announces them all in one warning."""
    for node in program.graph.nodes:
        if kind_of(node) and not REPORTED.get(node) and quantized_weight(program, weight_of(node)):
            record(
                program, node, "simulation", f"no kernel runs {node.target.__name__.partition('.')[0]} here"
            )
    simulated = list(dict.fromkeys(e for e in program.events if (e.step, e.outcome) == (STEP, "simulation")))
    if simulated:
        names = "; ".join(f"{event.subject or 'the model'} ({event.detail})" for event in simulated[:3])
        rest = f"; and {len(simulated) - 3} more (see fq.inspect)" if len(simulated) > 3 else ""
        warn(f"Some layers are simulated, unpacking their weights on every call: {names}{rest}.")


def inherit(lowered: nn.Module, frozen: nn.Module) -> nn.Module:
    """Carries over what the user may have changed on the frozen module since it was made."""
    for name in ("config", "generation_config"):
        if hasattr(frozen, name):
            setattr(lowered, name, copy.deepcopy(getattr(frozen, name)))
    return lowered
