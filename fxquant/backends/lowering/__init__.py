"""What the CPU and GPU lowerings share: reading a frozen layer, and reporting how it runs."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor, fx, nn

from fxquant.compat.torch_api import operator_name
from fxquant.errors import InputError, warn
from fxquant.ir import ops
from fxquant.ir.annotations import MODULE, Annotation
from fxquant.ir.layers import (
    LAYER,
    codes_names,
    grid_of,
    kind_of,
    layer_of,
    params_of,
    quantized_weight,
    weight_of,
)
from fxquant.ir.program import Event, Outcome, Program
from fxquant.ir.types import SAMPLES, infer_types, samples_of
from fxquant.models import module_state
from fxquant.numerics.grid import Grid, QParams

REPORTED = Annotation[bool]("reported")

STEP = "lower"


def refuse_lowered(program: Program) -> None:
    if program.metadata.is_lowered:
        raise InputError("This model is lowered already. Lower the converted model that it came from.")


def own_codes(program: Program) -> None:
    program.weights |= module_state.map_tied(
        Tensor.clone, {name: program.weights[name] for name in codes_names(program)}
    )


def working_copy(frozen: Program) -> Program:
    """A typed copy to lower. `is_lowered` tells it from a program that can be saved or exported."""
    refuse_lowered(frozen)
    program = frozen.copy()
    program.metadata.is_lowered = True
    program.example = None
    if any(not SAMPLES.has(node) for node in program.graph.nodes if node.op != "output"):
        infer_types(program)
    return program


def codes_name(layer: fx.Node) -> str:
    return weight_of(layer).args[0].target


def constant_of(program: Program, argument: fx.node.Argument) -> Tensor | None:
    """The value of a weight, whether it is stored as floats or packed."""
    packed = quantized_weight(program, argument)
    return program.constant(argument) if packed is None else packed.dequantize()


class RoundedInput(NamedTuple):
    """A layer's input that is quantized. `params` is None when it is dynamic."""

    grid: Grid
    params: QParams | None
    floats: fx.Node | None  # what is rounded, if the graph rounds it right here
    codes: fx.Node | None


def rounded_input(program: Program, x: fx.node.Argument) -> RoundedInput | None:
    if not isinstance(x, fx.Node) or x.target not in (ops.fake_quantize, ops.dequantize):
        return None
    source = x.all_input_nodes[0]
    if x.target is ops.fake_quantize:
        is_plain = all(item is None for item in (*x.args[2:], *x.kwargs.values()))
        return RoundedInput(grid_of(x), None, source if is_plain else None, None)
    is_pair = source.target is ops.quantize and source.args[1:] == (x.args[1], *x.args[3:])
    return RoundedInput(
        grid_of(x), params_of(program, x), source.all_input_nodes[0] if is_pair else None, source
    )


def call_before(
    program: Program, place: fx.Node, module: nn.Module, arguments: tuple[fx.node.Argument, ...]
) -> fx.Node:
    name = f"kernel_{place.name}"
    program.modules[name] = module
    with program.graph.inserting_before(place):
        return program.graph.call_module(name, arguments)


def call_instead(
    program: Program, node: fx.Node, module: nn.Module, arguments: tuple[fx.node.Argument, ...]
) -> None:
    call = call_before(program, node, module, arguments)
    SAMPLES.set(call, samples_of(node))
    program.replace(node, call)


def record(program: Program, layer: fx.Node, outcome: Outcome, detail: str) -> None:
    name = layer_of(layer).name if LAYER.has(layer) else MODULE.get(layer, layer.name)
    event = Event(STEP, outcome, name, detail)
    REPORTED.set(layer, True)
    program.events.append(event)


def report_simulations(program: Program) -> None:
    """Records each quantized layer that no kernel took, and announces them all in one warning."""
    for node in program.graph.nodes:
        if kind_of(node) and not REPORTED.get(node) and quantized_weight(program, weight_of(node)):
            record(program, node, "simulation", f"no kernel runs {operator_name(node.target)} here")
    simulated = list(dict.fromkeys(e for e in program.events if (e.step, e.outcome) == (STEP, "simulation")))
    if simulated:
        names = "; ".join(f"{event.subject or 'the model'} ({event.detail})" for event in simulated[:3])
        rest = f"; and {len(simulated) - 3} more (see fq.inspect)" if len(simulated) > 3 else ""
        warn(f"Some layers are simulated, unpacking their weights on every call: {names}{rest}.")
