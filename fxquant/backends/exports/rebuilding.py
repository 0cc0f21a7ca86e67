"""Runs transformers' own architecture on the tensors of an export, beside the quantized model."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import math
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence

import torch
import transformers
from torch import Tensor
from transformers import PreTrainedModel

from fxquant.backends.exports import layerwise
from fxquant.backends.exports.flow import Exportable, Verify
from fxquant.backends.exports.sample import Sample
from fxquant.backends.exports.state_dict import Weight
from fxquant.backends.exports.verification import MARGIN, Check, failed_check, roundoff, tolerance
from fxquant.compat import transformers_api
from fxquant.config.fields import JsonObject
from fxquant.errors import ExportError, first_line
from fxquant.ir.interpreter import relative_error
from fxquant.ir.program import Program
from fxquant.models import shards
from fxquant.runs.paging import Scratch

# Up to this size in float, a check may hold a whole copy of the model, as consumers do.
SMALL_BYTES = 600_000_000


def scratch_for(program: Program, float_bytes: int) -> Scratch | None:
    """Where a check keeps the weights that it decodes."""
    return program.scratch or (Scratch() if float_bytes > SMALL_BYTES else None)


def float_bytes(weights: Mapping[str, Weight]) -> int:
    return sum(math.prod(weight.value.shape) * weight.dtype.itemsize for weight in set(weights.values()))


def joined(pieces: Iterable[Tensor], dtype: torch.dtype, scratch: Scratch | None) -> Tensor:
    pieces = (piece.to(dtype) for piece in pieces)
    return torch.cat(list(pieces)) if scratch is None else scratch.joined(pieces)


def holds(loaded: Tensor, weight: Weight, slack: float = 0.0) -> bool:
    """Whether a loaded tensor has the weight's values, to within the relative distance `slack`."""
    loaded, start = loaded.detach().mT if weight.origin.transposed else loaded.detach(), 0
    if loaded.shape != tuple(weight.value.shape):
        return False
    for piece in weight.pieces():
        theirs, ours = torch.atleast_1d(loaded)[start : start + len(piece)], piece.to(loaded.dtype)
        if not (torch.equal(theirs, ours) or relative_error([theirs], [ours]) <= slack):
            return False
        start += len(piece)
    return True


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Loaders draw progress bars, log reports that the check makes itself, and use up random numbers."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with torch.random.fork_rng(devices=[]), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def rebuild(
    cls: type[PreTrainedModel],
    config: JsonObject,
    tensors: dict[str, Tensor],
    dtype: torch.dtype,
    scratch: Scratch | None,
) -> PreTrainedModel:
    """The model that transformers makes of these float tensors, which must be all that it needs and no more."""
    with quietly(), shards.paging_parameters(scratch) if scratch else contextlib.nullcontext():
        model, report = cls.from_pretrained(
            None,
            config=transformers_api.config_from(cls.config_class, config),
            state_dict=tensors,
            dtype=dtype,
            output_loading_info=True,
        )
    if missing := sorted(report["missing_keys"]):
        raise failed_check(f"it lacks {missing[0]}, which loaders would fill at random")
    if unexpected := sorted(report["unexpected_keys"]):
        raise failed_check(f"{cls.__name__} has no place for its {unexpected[0]}")
    return model.eval()


@contextlib.contextmanager
def reading_back() -> Iterator[None]:
    """Whatever keeps the files from being read and run fails the check."""
    try:
        yield
    except (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        if isinstance(error, ExportError):
            raise
        problem = f"{type(error).__name__}: {first_line(error)}"
        raise failed_check(f"it cannot be read back and run ({problem})") from error


def reference(
    module: Exportable, sample: Sample, scratch: Scratch | None, *dtypes: torch.dtype
) -> layerwise.ReferenceRun:
    """`dtypes` are those that the model, the format or the loader rounds to."""
    if module.device.type != "cpu":  # a GPU may compute float32 with float16's precision
        dtypes = (*dtypes, torch.float16)
    return layerwise.ReferenceRun(lambda: sample.run(module), max(dtypes, key=roundoff), scratch)


def compare_layers(
    ours: layerwise.ReferenceRun, model: PreTrainedModel, sample: Sample, consumer: str = ""
) -> Check:
    """`model` was loaded by `consumer`, or else by `rebuild`."""
    findings, subject = [], consumer or f"transformers' {type(model).__name__}"
    with contextlib.closing(_ways_to_load(model)) as ways:
        for _ in ways:
            findings.append(found := ours.compare(lambda: sample.run(model)))
            if found.passes:
                return Check(f"{subject} on the decoded files, layer by layer", found.error, found.tolerance)
    error, allowed, step = findings[0]
    names = (name for name, weight in model.named_parameters() if step and step.has_weight(weight))
    problem = (
        f"{subject} computes other results from it, first at {next(names, 'its end').removesuffix('.weight')} "
        f"(by {error:.2g}, where rounding explains {allowed:.2g})"
    )
    if consumer:
        raise failed_check(problem)
    raise failed_check(
        problem, "Consumers run the stock architecture, with no hook or other code. Use fq.save or ONNX"
    )


def _ways_to_load(model: PreTrainedModel) -> Generator[None]:
    """Sets the model up in each way that is the loader's choice and no part of a checkpoint, and puts it back."""
    stored = model.state_dict()
    computed = [
        (buffer, buffer.clone())
        for name, buffer in model.named_buffers()
        if name not in stored and buffer.dtype is torch.float32
    ]
    dtypes = [torch.float32, torch.bfloat16, torch.float16] if computed else [torch.float32]
    attention = transformers_api.attention_kind(model)
    try:
        # Only the eager attention caps its scores, and model.half() also rounds RoPE's frequencies.
        for kind in dict.fromkeys((attention, "eager")):
            _set_attention(model, kind)
            for dtype in dtypes:
                for buffer, values in computed:
                    buffer.copy_(values.to(dtype))
                yield
    finally:
        _set_attention(model, attention)
        for buffer, values in computed:
            buffer.copy_(values)


def _set_attention(model: PreTrainedModel, kind: str) -> None:
    if kind != transformers_api.attention_kind(model):
        with quietly():
            model.set_attn_implementation(kind)


def without_consumer(own: Check, reason: str, verify: Verify) -> Check:
    if verify == "consumer":
        raise ExportError(f"verify='consumer' cannot be met, so nothing was written. {reason}.")
    return dataclasses.replace(own, reason=reason)


def compare_logits(
    consumer: str,
    theirs: Tensor,
    module: Exportable,
    rebuilt: PreTrainedModel,
    sample: Sample,
    dtype: torch.dtype,
    input_block: int = 0,
) -> Check:
    """For the format's own consumer, which rounds as `dtype` and `input_block` tell a `Control`."""
    ours = sample.run(module)[:1]
    theirs = theirs.reshape(ours[0].shape)
    error, allowed = logits_distance([theirs], ours), MARGIN * roundoff(dtype)

    def cost(model: Exportable | PreTrainedModel, expected: list[Tensor], seen: float) -> float:
        def run() -> list[Tensor]:
            return sample.run(model)[:1]

        return tolerance(
            run, expected, dtype=dtype, input_block=input_block, distance=logits_distance, seen=seen
        )

    if not error <= allowed:
        unrounded = sample.run(rebuilt)[:1]
        allowed = cost(rebuilt, unrounded, 0.0)
        # Whether or however a consumer rounds activations, it is about as far from unrounded ones as we are.
        noise = logits_distance(unrounded, ours)
        if not error <= allowed + 2 * noise:
            noise = max(noise, cost(module, ours, MARGIN * (error - allowed) / 2) / MARGIN)
        allowed += 2 * noise
    agreement = float((theirs.argmax(-1) == ours[0].cpu().argmax(-1)).double().mean())
    return Check(consumer, error, allowed, agreement).require("logits")


def logits_distance(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """A softmax ignores each position's mean, whose size would hide any error."""

    def centred(x: Tensor) -> Tensor:
        x = x.cpu()
        mean = x.double().nan_to_num(0.0, 0.0, 0.0).mean(-1, keepdim=True)
        return x - mean if x.shape[-1] > 2 else x

    return relative_error(list(map(centred, actual)), list(map(centred, expected)))
