"""Checks a staged checkpoint: its tensors and schemes exactly, its architecture, and then its own loader."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fxquant.analysis.checkpoint_limits import is_nvfp4
from fxquant.backends import rebuilding
from fxquant.backends.checkpoints import consumers, reading
from fxquant.backends.checkpoints.contents import Contents
from fxquant.backends.checkpoints.layers import Activation
from fxquant.backends.checkpoints.reading import Checkpoint, Rounding, Spec
from fxquant.backends.exported import Verify
from fxquant.backends.sample import Sample
from fxquant.backends.state_dict import Weight
from fxquant.backends.verification import Check, failed_check, roundoff
from fxquant.models.module import ProgramModule
from fxquant.numerics.tensor import QuantizedTensor
from fxquant.runs.paging import Scratch


def check(module: ProgramModule, contents: Contents, stage: Path, tokenizer: Any, verify: Verify) -> Check:
    size = rebuilding.float_bytes(contents.weights)
    scratch = rebuilding.scratch_for(module.program, size)
    with rebuilding.reading_back():
        checkpoint = reading.read(stage)
        decoded = _decode(checkpoint, contents, scratch)
        _compare(contents.extras, checkpoint.tensors)
        tensors = {name: x for name, x in checkpoint.tensors.items() if name not in contents.extras} | decoded
        if contents.architecture.model is None:
            _compare(contents.weights, tensors)
            reason = "Its tensors are exact. It was not run, as the model's code is not part of transformers"
            return rebuilding.without_consumer(Check("fxquant's own reader"), reason, verify)
        cls = type(contents.architecture.model)
        rebuilt = rebuilding.rebuild(cls, checkpoint.config, tensors, contents.dtype, scratch)
        _compare(contents.weights, rebuilt.state_dict())
        sample = Sample.of(module, rebuilt, tokenizer)
        reference = functools.partial(rebuilding.reference, module, sample, scratch, contents.dtype)
        own = rebuilding.compare_layers(reference(), rebuilt, sample)
    dtype = getattr(torch, checkpoint.config["dtype"])
    their_sample = sample.cast(contents.dtype, dtype)
    package, job = consumers.PACKAGES[contents.format], (stage, their_sample.arguments)
    if contents.obstacle:
        return rebuilding.without_consumer(own, f"It was not run with {package}: {contents.obstacle}", verify)
    if verify != "consumer" and (contents.format == "quark" or size > rebuilding.SMALL_BYTES):
        return dataclasses.replace(own, reason=f"verify='consumer' also runs it with {package}")
    reloaded = None if contents.format == "quark" else consumers.reload_here(package, job)
    if reloaded is None and verify == "consumer":
        reloaded = next(iter(consumers.reload_apart(package, [job]) or ()), None)
    if reloaded is None:
        return rebuilding.without_consumer(
            own, f"It was not run with {package}, which is not installed", verify
        )
    consumer, logits, facts, model = reloaded
    if logits is None and contents.excuse:
        return rebuilding.without_consumer(own, contents.excuse, verify)
    if logits is None:
        raise failed_check(f"{consumer} cannot run it ({facts['error'].splitlines()[0]})")
    if facts["missing_keys"]:
        raise failed_check(f"{consumer} finds no {facts['missing_keys'][0]} in it")
    theirs = rebuilding.compare_logits(consumer, logits, module, rebuilt, sample, dtype)
    # Flipped codes and routes could hide a misread layer in the logits.
    if model is not None and theirs.error:
        for part in model.modules():
            part.quantization_enabled = False  # compressed-tensors' switch for rounding activations
        rebuilding.compare_layers(reference(dtype), model, their_sample, consumer)
    return own.then(theirs)


def _decode(checkpoint: Checkpoint, contents: Contents, scratch: Scratch | None) -> dict[str, Tensor]:
    """Takes the quantized layers out of the checkpoint, and returns their weights in float."""
    decoded = {}
    for linear in contents.linears:
        scheme = checkpoint.scheme(linear.name)
        if scheme.weight is None or any(checkpoint.scheme(name) != scheme for name in linear.names):
            raise failed_check(f"its config does not describe {linear.name}")
        pieces = checkpoint.weight(linear.name, scheme.weight)
        decoded[f"{linear.name}.weight"] = rebuilding.joined(pieces, contents.dtype, scratch)
        for side, spec, ours in (
            ("input", scheme.input, linear.input),
            ("output", scheme.output, linear.output),
        ):
            theirs = checkpoint.rounding(f"{linear.name}.{side}", spec)
            _compare_rounding(f"the {side} of {linear.name}", theirs, ours, checkpoint)
    for cache in contents.caches:
        projection = cache.projection and contents.architecture.module_on_disk(cache.projection)
        theirs = checkpoint.cache(cache.module, "k" if cache.is_key else "v", projection)
        _compare_rounding(f"the cache of {cache.module}", theirs, cache.activation, checkpoint)
    for name in contents.float_layers:
        if checkpoint.scheme(name).weight is not None:
            raise failed_check(f"its config takes {name} for quantized")
    return decoded


def _compare_rounding(
    subject: str, theirs: Rounding | None, activation: Activation | None, checkpoint: Checkpoint
) -> None:
    ours = None if activation is None else _rounding(activation)
    if theirs is not None and ours is not None:
        if math.isclose(theirs.scale, ours.scale, rel_tol=roundoff(torch.float32)):
            theirs = theirs._replace(scale=ours.scale)
        if checkpoint.rules["quant_method"] == "fp8":  # its server chooses between tokens and tensors
            theirs = theirs._replace(spec=theirs.spec._replace(scope=ours.spec.scope))
    if theirs != ours:
        raise failed_check(f"it quantizes {subject} otherwise than the model does ({theirs} for {ours})")


def _rounding(activation: Activation) -> Rounding:
    grid, is_dynamic, params = activation.quantizer.grid, activation.quantizer.is_dynamic, activation.params
    element = grid.element.name.removeprefix("u")
    spec = Spec(element, grid.scope, grid.group_size, grid.symmetric, is_dynamic, is_nvfp4(grid))
    if is_dynamic:
        return Rounding(spec, 1.0 if params.outer_scale is None else float(params.outer_scale))
    scale, zero_point, _ = params.affine(grid)
    middle = 0 if grid.format.is_signed else 1 << (grid.format.bits - 1)
    return Rounding(spec, float(scale), 0 if zero_point is None else int(zero_point) - middle)


def _compare(weights: Mapping[str, Weight], loaded: Mapping[str, Tensor]) -> None:
    for name, weight in weights.items():
        if name not in loaded:
            raise failed_check(f"it lacks {name}")
        # NVFP4's outer scale is stored as its reciprocal, which may cost the last bit.
        is_inverted = isinstance(weight.value, QuantizedTensor) and is_nvfp4(weight.value.grid)
        slack = roundoff(weight.dtype) if is_inverted else 0.0
        if not rebuilding.holds(loaded[name], weight, slack):
            raise failed_check(f"its {name} decodes to other values than the model's")
