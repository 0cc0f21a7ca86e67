"""Checks the options that shape a file. It imports no onnx, so the command line can ask before any work."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from numbers import Integral

from torch import Tensor

from fxquant.config.dtypes import QSchemeType
from fxquant.config.spec import QuantizationSpec
from fxquant.errors import ExportError, suggest
from fxquant.ir import guards
from fxquant.ir.signature import Signature

# From the first with a scale for each channel to the last that ONNX Runtime can quantize in.
OPSETS = range(13, 28)
FP8_OPSET, BLOCKS_OPSET = 19, 21  # the latter brought groups and 4-bit types
InputShapes = Mapping[str, Sequence[int | None]]


def check_opset(opset: object, weight: QuantizationSpec | None = None) -> None:
    if opset is None:
        return
    if type(opset) is not int or opset not in OPSETS:
        raise ExportError(f"opset is {opset!r}; allowed values are {OPSETS[0]} to {OPSETS[-1]}.")
    is_narrow = weight is not None and weight.element.format.is_integer and weight.element.format.bits <= 4
    if weight and (is_narrow or weight.qscheme is QSchemeType.per_group) and opset < BLOCKS_OPSET:
        raise ExportError(
            f"Opset {opset} has no 4-bit weights and no groups. Choose opset {BLOCKS_OPSET}, or a scheme such as w8a8."
        )
    if (
        weight
        and weight.element.format.is_scaled
        and not weight.element.format.is_integer
        and opset < FP8_OPSET
    ):
        raise ExportError(f"Opset {opset} has no FP8. Choose opset {FP8_OPSET}, or a scheme such as w8a8.")


def check_wide_activations(opset: object, inputs: QuantizationSpec | None) -> None:
    is_wide = inputs is not None and inputs.element.format.is_integer and inputs.element.format.bits == 16
    if is_wide and isinstance(opset, int) and opset < BLOCKS_OPSET:
        raise ExportError(
            f"Opset {opset} has no 16-bit codes. Choose opset {BLOCKS_OPSET}, or a scheme such as w8a8."
        )


def completed(
    signature: Signature, example: Sequence[Tensor] | None, given: Mapping[str, int]
) -> dict[str, int]:
    """With the example's size for each other dimension, and a batch of one if the graph takes that."""
    sizes = dict(signature.probes[0])
    for entry, x in zip(signature.inputs, example or (), strict=False):
        sizes |= {dim: size for dim, size in zip(entry.dims, x.shape, strict=True) if isinstance(dim, str)}
    single = {dim: 1 for dim in signature.inputs[0].dims[:1] if isinstance(dim, str)}
    for choice in (sizes | single | dict(given), sizes | dict(given)):
        if all(guard.holds(choice) for guard in signature.guards):
            return choice
    broken = next(guard for guard in signature.guards if not guard.holds(choice))
    raise ExportError(f"input_shapes does not suit the graph, which holds only where {broken}.")


def fixed_sizes(signature: Signature, shapes: object) -> dict[str, int]:
    """The size that `input_shapes` gives each of the signature's dimensions that it fixes."""
    if shapes is None:
        return {}
    if not isinstance(shapes, Mapping):
        raise ExportError(
            f"input_shapes is {shapes!r}; it must map names to shapes, such as {{'x': (1, 3, 224, 224)}}."
        )
    if shapes and signature.is_causal_lm:
        raise ExportError(
            "A language model takes no input_shapes: its mask and its cache grow with each token."
        )
    entries, sizes = {entry.name: entry for entry in signature.inputs}, dict[str, int]()
    for name, shape in shapes.items():
        if name not in entries:
            raise ExportError(
                f"input_shapes names {name!r}.{suggest(str(name), entries)} The inputs are {', '.join(entries)}."
            )
        dims = entries[name].dims
        if not isinstance(shape, Sequence) or len(shape) != len(dims) or not all(map(_is_size, shape)):
            raise ExportError(
                f"input_shapes gives {name} the shape {shape!r}; it needs {len(dims)} sizes, each above 0 or None."
            )
        for axis, (dim, size) in enumerate(zip(dims, shape, strict=True)):
            known = dim if isinstance(dim, int) or size is None else sizes.setdefault(dim, int(size))
            if size is not None and size != known:
                cause = "the graph takes only" if isinstance(dim, int) else f"it gives the same {dim} as"
                raise ExportError(
                    f"input_shapes gives axis {axis} of {name} the size {size}, but {cause} {known}."
                )
    for guard in signature.guards:
        if sizes.keys() >= set(guards.dimensions(guard.condition)) and not guard.holds(sizes):
            raise ExportError(f"input_shapes does not suit the graph, which holds only where {guard}.")
    return sizes


def _is_size(size: object) -> bool:
    return size is None or (isinstance(size, Integral) and not isinstance(size, bool) and int(size) > 0)
