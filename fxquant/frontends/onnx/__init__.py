"""The second front end: an ONNX file as a program."""

from __future__ import annotations

import os

import onnx
from torch import Tensor

from fxquant.errors import CaptureError
from fxquant.frontends.onnx import fusions
from fxquant.frontends.onnx.importer import STEP, Importer, distance, tolerance
from fxquant.frontends.onnx.loading import OnnxFile, load, refuse_quantized
from fxquant.frontends.onnx.probes import Probes, add_type_probes, find_probes
from fxquant.frontends.onnx.runtime import OriginalModel
from fxquant.frontends.onnx.simplifying import simplify
from fxquant.ir.program import Event, Program
from fxquant.ir.runner import announce
from fxquant.ir.types import infer_types

_MARGIN = 10  # every operator rounds, while the control moves only what comes in


def capture_onnx(model: onnx.ModelProto | str | os.PathLike[str], example: object = None) -> Program:
    """Imports a path or a `ModelProto`, which is left as it was, and checks the graph against ONNX Runtime.

    Without an example, inputs are made up from the file's own types.
    """
    source = load(model)
    simplify(source.model.graph)
    refuse_quantized(source)
    reference = OriginalModel(source)
    probes = find_probes(source, example, reference)
    program, error, is_sound = _import(source, probes, checks_nodes=False)
    if not is_sound:
        program, error, is_sound = _import(source, probes, checks_nodes=True)
    if not is_sound:
        _require_control(source, probes, reference, error)
        detail = (
            f"the results differ from ONNX Runtime's by {error:.2g}, which is what rounding errors do in this model; "
            "so rewrites go unchecked"
        )
        program.events.append(Event(STEP, "fallback", "the model", detail))
    first, second = probes.signature.probes
    for name in (name for name in first if first[name] == second[name]):
        detail = f"the model ran only with {first[name]} here; the size stays dynamic, but was not checked"
        program.events.append(Event(STEP, "note", name, detail))
    add_type_probes(program, probes.others)
    fusions.fuse(program)
    infer_types(program)
    # On a model that magnifies rounding errors, exact rewrites would look wrong and be undone.
    if is_sound and all(isinstance(output, Tensor) for output in probes.outputs[0]):
        program.example = probes.inputs[0]
    announce(program.events)
    return program


def _require_control(source: OnnxFile, probes: Probes, reference: OriginalModel, error: float) -> None:
    """A mismatch is no fault only if ONNX Runtime's own results move as far when its inputs move in their last bits."""
    pairs = zip(probes.inputs, probes.outputs, strict=True)
    control = max(distance(reference.loosely(inputs), outputs) for inputs, outputs in pairs)
    if not error <= _MARGIN * control:
        raise CaptureError(
            f"{source.label} cannot be imported faithfully: the results differ from ONNX Runtime's by {error:.2g}, and "
            f"rounding explains at most {_MARGIN * control:.2g}. Export the model at another opset, or quantize it "
            "from PyTorch."
        )


def _import(source: OnnxFile, probes: Probes, *, checks_nodes: bool) -> tuple[Program, float, bool]:
    importer = Importer(source, probes, checks_nodes=checks_nodes)
    program, allowed = importer.run(), tolerance([*source.weights.values(), *probes.outputs[0]])
    return program, importer.error, importer.error <= allowed
