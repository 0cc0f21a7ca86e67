"""The float model as a program, rewritten as the quantized one was, so that their layers can be compared."""

from __future__ import annotations

import warnings

from torch import fx

from fxquant.analysis.operators import operator_names
from fxquant.config.model import Config
from fxquant.errors import ConfigError, FxQuantWarning, InputError
from fxquant.inspection import text
from fxquant.inspection.inputs import differentiable
from fxquant.inspection.mixing import annotated
from fxquant.inspection.unrecorded import recover_transforms
from fxquant.ir.layers import kind_of, layer_nodes, layer_of, weight_of
from fxquant.ir.program import Program
from fxquant.ir.transforms import Balancing, Kroneckers, Rotations
from fxquant.ir.types import infer_types, sample_shape
from fxquant.passes import balance, learn_transforms, rescale, rotate
from fxquant.recipes.pipeline import canonical


def reference_program(
    model: object, example: object, decoded: Program
) -> tuple[Program, dict[fx.Node, str], list[str]]:
    """The program, the names by which rules know its operators, and any caveats.

    `decoded` is the frozen one with its weights unpacked.
    """
    try:
        config = Config.from_dict(decoded.metadata.config or {})
        with warnings.catch_warnings():  # the user saw these when quantizing
            warnings.simplefilter("ignore", FxQuantWarning)
            reference = canonical(differentiable(model, example), config)
        _check_inputs(reference, decoded)
        reference = annotated(reference, config)
    except ConfigError as error:
        raise InputError(
            f"The model's config does not fit the reference. {error} Pass the float model that it came from."
        ) from error
    layers, names = paired_layers(reference, decoded), operator_names(reference)
    notes = recover_transforms(reference, decoded, layers, config) if decoded.transforms is None else []
    for transform in decoded.transforms or ():
        if isinstance(transform, Rotations):
            missing = rotate.replay(reference, transform)
        elif isinstance(transform, Balancing):
            missing = balance.replay(reference, transform)
        elif isinstance(transform, Kroneckers):
            missing = learn_transforms.replay(reference, transform)
        else:
            missing = rescale.replay(reference, transform)
        infer_types(reference)
        if missing:
            notes.append(
                f"The reference could not be rewritten as the model was at {text.folded(missing)}, so the errors "
                "of the layers around that are overstated."
            )
    return reference, names, notes


def _check_inputs(reference: Program, frozen: Program) -> None:
    """Not the state, which starts empty, and which an older file may hold differently."""
    ours, theirs = (
        [entry.name for entry in signature.split_state(signature.inputs)[0]]
        for signature in (frozen.signature, reference.signature)
    )
    if ours != theirs:
        raise InputError(
            f"The model takes {', '.join(ours[:5])}, and the reference, on this data, {', '.join(theirs[:5])}. "
            "Pass the float model that it came from, and batches like its example."
        )


def paired_layers(reference: Program, frozen: Program) -> dict[fx.Node, fx.Node]:
    """The frozen program's layer for each of the reference's."""
    calls: dict[str, list[fx.Node]] = {}
    for node in layer_nodes(reference):
        calls.setdefault(layer_of(node).name, []).append(node)
    pairs = {}
    for node in layer_nodes(frozen):
        name = layer_of(node).name
        own = calls[name].pop(0) if calls.get(name) else None
        if own is None or (kind_of(node) and sample_shape(weight_of(own)) != sample_shape(weight_of(node))):
            problem = "no layer" if own is None else "another shape in"
            raise InputError(
                f"The reference has {problem} {name!r}. Pass the float model that this one came from."
            )
        pairs[own] = node
    return pairs
