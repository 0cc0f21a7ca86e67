"""The second front end: an ONNX file as a program."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from fxquant.capture.onnx import fusions
from fxquant.capture.onnx.importer import STEP, Importer, distance, tolerance
from fxquant.capture.onnx.loading import Source, load, refuse_quantized
from fxquant.capture.onnx.probes import Probes, find_probes
from fxquant.capture.onnx.runtime import Reference
from fxquant.ir.program import Event, Program
from fxquant.ir.runner import announce
from fxquant.ir.types import infer_types


def capture_onnx(model: Any, example: Any = None) -> Program:
    """Imports a path or a `ModelProto`, which is left as it was, and checks the graph against ONNX Runtime.

    Without an example, inputs are made up from the file's own types.
    """
    source = load(model)
    refuse_quantized(source)
    probes = find_probes(source, example, Reference(source))
    program, error, is_sound = _import(source, probes, checks_nodes=False)
    if not is_sound:
        program, error, is_sound = _import(source, probes, checks_nodes=True)
    if not is_sound:
        detail = (
            f"each node agrees with ONNX Runtime, but the results differ by {error:.2g}: the model magnifies "
            "rounding errors, so rewrites go unchecked; try the result on real data"
        )
        program.events.append(Event(STEP, "fallback", "the model", detail))
    first, second = probes.signature.probes
    for name in (name for name in first if first[name] == second[name]):
        detail = f"the model ran only with {first[name]} here; the size stays dynamic, but was not checked"
        program.events.append(Event(STEP, "note", name, detail))
    infer_types(program)
    fusions.fuse(program)
    infer_types(program)
    # On a model that magnifies rounding errors, exact rewrites would look wrong and be undone.
    if is_sound and all(isinstance(output, Tensor) for output in probes.outputs[0]):
        program.example = probes.inputs[0]
    announce(program.events)
    return program


def _import(source: Source, probes: Probes, *, checks_nodes: bool) -> tuple[Program, float, bool]:
    program, outputs = Importer(source, probes.signature, probes.inputs, checks_nodes=checks_nodes).run()
    error = max(
        distance([value.samples[probe] for value in outputs], expected)
        for probe, expected in enumerate(probes.outputs)
    )
    return program, error, error <= tolerance([*source.weights.values(), *probes.outputs[0]])
