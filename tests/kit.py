"""Short ways to build, quantize and read models in tests."""

import copy
import dataclasses
import functools
import warnings
from unittest import mock

import torch
import zoo
from torch import nn

import fxquant as fq
from fxquant.frontends import capture
from fxquant.ir import ops
from fxquant.ir.layers import layer_nodes, layer_of, params_of, quantized_weight, weight_of
from fxquant.models import as_module
from fxquant.models.module import program_modules

Spec = fq.QuantizationSpec


class Function(nn.Module):
    """A module from a function of (self, *inputs), with the given attributes."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, nn.Parameter(value) if isinstance(value, torch.Tensor) else value)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def config(weight=None, inputs=None, outputs=None, bias=None, **fields):
    return fq.Config(fq.QuantizationConfig(inputs, outputs, weight, bias), **fields)


def plain(name, **options):
    return fq.preset(name, algorithms=[], **options)


def eager(config):
    return dataclasses.replace(config, quant_mode=fq.QuantizationMode.eager_mode)


@functools.cache
def _captured(name):
    return capture(zoo.model(name), zoo.batch(name)) if isinstance(name, str) else capture(name)


def tracing_gives(trace):
    """Tracing is the slow part of most tests. In this context `trace(model, example)` takes its place."""
    return mock.patch("fxquant.frontends.capture", lambda model, example=None: trace(model, example).copy())


def prepare(name, config, **options):
    """`fq.prepare` on a model of the zoo, or on a language model that never changes. It is traced only once."""
    with tracing_gives(lambda *_: _captured(name)):
        return fq.prepare(zoo.model(name) if isinstance(name, str) else name, config, **options)


def quantize(name, config, data=None, **options):
    prepared = prepare(name, config, **options)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", fq.FxQuantWarning)
        return fq.convert(fq.calibrate(prepared, data or zoo.data(name)), **options)


def after(step, model, config, data):
    """The model as the pass named `step` leaves it."""
    seen = {}

    def keep(name, program):
        if name == step:
            seen[name] = program.copy()

    if isinstance(model, str):
        quantize(model, config, data, after_pass=keep)
    else:
        fq.quantize(model, config, data, after_pass=keep)
    return as_module(seen[step])


def graph_of(quantized):
    """The graph alone, which refuses the calls that the model's own Python would take over."""
    (run,) = program_modules(quantized)
    return run


def program_of(quantized):
    from fxquant.api.frozen import frozen_module

    return frozen_module(quantized, "inspect", needs_graph=False).program


def with_rounded_weights(model, quantized):
    """A copy of the float model, with the values of the quantized one's codes."""
    reference = copy.deepcopy(model)
    for layer, codes in weights(quantized).items():
        reference.get_submodule(layer).weight.copy_(codes.dequantize())
    return reference


def weights(quantized):
    """Each quantized layer's codes and parameters, by name."""
    program = program_of(quantized)
    found = {layer_of(n).name: quantized_weight(program, weight_of(n)) for n in layer_nodes(program)}
    return {name: codes for name, codes in found.items() if codes is not None}


def activation_scales(quantized):
    program = program_of(quantized)
    return torch.cat([params_of(program, node).scale.flatten() for node in program.calls(ops.quantize)])


def operators(module):
    """The names of the graph's operators in order, without those that decode weights."""
    calls = [node.target for node in module.graph_module.graph.nodes if node.op == "call_function"]
    return [target.__name__.partition(".")[0] for target in calls if target is not ops.dequantize_weight]


def events(quantized, step=None, outcome=None):
    program = getattr(quantized, "program", None)
    found = fq.inspect(quantized).events if program is None else program.events
    return [event for event in found if step in (None, event.step) and outcome in (None, event.outcome)]


def same_codes(a, b):
    a, b = weights(a), weights(b)
    assert a.keys() == b.keys() and a
    return all(torch.equal(a[name].dequantize(), b[name].dequantize()) for name in a)
