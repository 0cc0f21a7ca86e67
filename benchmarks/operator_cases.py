"""The samples of PyTorch's `op_db` and `module_db`, each as a module between two layers that get quantized."""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from fxquant.backends.onnx.convert import NODE_RULES, RULES
from fxquant.ir.layers import LAYER_OPS

aten = torch.ops.aten
# ONNX has a rule for all that the CPU lowering has one for. These few become other operators before either.
RULED = {*RULES, *NODE_RULES, aten.alpha_dropout.default, aten.lift_fresh.default}
RULED |= {aten.feature_alpha_dropout.default, aten.convolution.default}
_PRODUCTS = {*LAYER_OPS, aten.matmul.default}
_UNDEFINED = re.compile(r"(new_)?empty")  # their values are whatever the memory held
_FIRST_SAMPLES = 8  # an entry with no rule for any of these is not read further
_WIDTH = 4


class Sample(NamedTuple):
    function: Callable[..., Any]
    args: tuple[object, ...]
    kwargs: dict[str, object]
    has_weights: bool  # its tensors after the first are constants


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.operators: set[object] = set()

    def __torch_dispatch__(self, operator: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        self.operators.add(operator)
        return operator(*args, **(kwargs or {}))


class _InnerNoise(TorchDispatchMode):
    """A module's own layers, such as attention's projections, get quantized too."""

    def __init__(self, noise: float) -> None:
        super().__init__()
        self.noise = noise

    def __torch_dispatch__(self, operator: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        y = operator(*args, **(kwargs or {}))
        if operator not in (aten.mm.default, aten.addmm.default) or not y.numel():
            return y
        return y + (2 * torch.rand_like(y) - 1) * self.noise * y.abs().max()


def _operators(sample: Sample) -> set[object]:
    """What tracing would see: inference mode leaves composite operators whole. Empty if the sample fails."""
    args, kwargs = pytree.tree_map_only(Tensor, torch.clone, (sample.args, sample.kwargs))
    # Any function mode turns attention's fast path off, as tracing does.
    with contextlib.suppress(Exception), torch.inference_mode(), torch.device("cpu"), _Recorder() as recorder:
        sample.function(*args, **kwargs)
        return recorder.operators
    return set()


def _layer(shape: torch.Size, weight: Callable[[int], Tensor]) -> nn.Module:
    """A pointwise convolution for an image, and else a linear layer."""
    is_image = 3 <= len(shape) <= 5
    matrix = weight(shape[1] if is_image else shape[-1] if shape else 1)
    build = getattr(nn, f"Conv{len(shape) - 2}d") if is_image else nn.Linear
    layer = build(*matrix.shape[::-1], *[1] * is_image)
    layer.weight.data, layer.bias.data = matrix.view_as(layer.weight), torch.zeros(len(matrix))
    return layer


def _signs(width: int) -> Tensor:
    return torch.randn(_WIDTH, width).sign() / width**0.5


def _exact(weight: Tensor) -> Tensor:
    """Weights of one magnitude, which every symmetric grid holds exactly."""
    return weight.sign() * weight.abs().mean()


class Case(nn.Module):
    """Identity layers make the operator's inputs, and random ones read its results.

    All weights survive quantization unchanged, so a weight-only model must match the float one closely.
    """

    def __init__(self, name: str, sample: Sample, operators: set[object]) -> None:
        super().__init__()
        self.name, self.function = name, sample.function
        self.noise: float | None = None
        self.peaks: dict[nn.Module, float] = {}
        self.is_fixed = False
        is_layer = bool(operators & _PRODUCTS)
        self.has_inner_layers = is_layer and len(operators) > 1
        self.leaves, self.tree = pytree.tree_flatten((sample.args, sample.kwargs))
        places = [index for index, leaf in enumerate(self.leaves) if isinstance(leaf, Tensor)]
        floats = [index for index in places if self.leaves[index].is_floating_point()]
        self.varied = (floats[:1] if sample.has_weights else floats) or places[:1]
        for index in set(places) - set(self.varied):
            self.register_buffer(f"constant_{index}", self.leaves[index].detach().contiguous())
        for weight in itertools.chain(self.parameters(), self.buffers()):
            if is_layer and weight.is_floating_point() and weight.dim() > 1:
                weight.data = _exact(weight.data)
        given = [self.leaves[index].detach().float().contiguous() for index in self.varied] or [torch.ones(1)]
        self.inputs = [
            x if x.dim() and x.numel() else x.flatten() if x.numel() else torch.ones(1) for x in given
        ]
        self.before = nn.ModuleList(_layer(x.shape, torch.eye) for x in self.inputs)
        results = self.operate(self.inputs)
        self.after = nn.ModuleList(
            _layer(y.shape, _signs) if y.numel() and y.isfinite().all() else nn.Identity() for y in results
        )

    def _shaken(self, x: Tensor, place: nn.Module) -> Tensor:
        """With noise in proportion to the largest value seen at `place`, as a calibrated quantizer has."""
        if self.noise is None or not x.numel():
            return x
        self.peaks[place] = max(self.peaks.get(place, 1e-30), float(x.nan_to_num(0, 0, 0).abs().max()))
        step = self.noise * self.peaks[place]
        if torch.rand(()) < 0.5:
            return x + (2 * torch.rand_like(x) - 1) * step
        step = step * (0.5 + torch.rand(()))
        return (x / step).round() * step  # which also makes zeros and ties

    def operate(self, inputs: list[Tensor]) -> list[Tensor]:
        leaves = [getattr(self, f"constant_{index}", leaf) for index, leaf in enumerate(self.leaves)]
        made = [self._shaken(layer(x), layer) for layer, x in zip(self.before, inputs, strict=True)]
        for index, x in zip(self.varied, made, strict=False):
            like = leaves[index]
            x = x if like.dim() and like.numel() else x[: like.numel()].reshape(like.shape)
            leaves[index] = (
                x if like.dtype is x.dtype else (x if like.is_floating_point() else x.round()).to(like)
            )
        args, kwargs = pytree.tree_unflatten(leaves, self.tree)
        with _InnerNoise(self.noise) if self.noise and self.has_inner_layers else contextlib.nullcontext():
            output = self.function(*args, **kwargs)
        results = [y for y in pytree.tree_leaves(output) if isinstance(y, Tensor)]
        results = [y if y.dtype is torch.float32 else y.float() for y in results]
        return [y if y.dim() else y.reshape(1) for y in results] + ([] if self.varied else made)

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        return [
            layer(self._shaken(y, layer)) for layer, y in zip(self.after, self.operate(inputs), strict=True)
        ]


def _op_samples(entry: Any) -> Iterator[Sample]:
    dtypes = entry.supported_dtypes("cpu")
    has_weights = entry.name.startswith("nn.functional.") and "dot_product" not in entry.name
    for dtype in [dtype for dtype in (torch.float32, torch.int64) if dtype in dtypes][:1]:
        for sample in entry.sample_inputs_func(entry, "cpu", dtype, False):
            yield Sample(entry.op, (sample.input, *sample.args), sample.kwargs, has_weights)


def _module_samples(entry: Any) -> Iterator[Sample]:
    options = {"device": "cpu", "dtype": torch.float32, "requires_grad": False, "training": False}
    for sample in entry.module_inputs_func(entry, **options):
        made, call = sample.constructor_input, sample.forward_input
        if call is not None:
            module = entry.module_cls(*made.args, **made.kwargs).eval()
            if entry.is_lazy:
                module(*call.args, **call.kwargs)
            yield Sample(module, call.args, call.kwargs, True)


ENTRIES: dict[str, Callable[[], Iterator[Sample]]] = {
    **{e.full_name: functools.partial(_op_samples, e) for e in op_db if not _UNDEFINED.match(e.name)},
    **{e.name: functools.partial(_module_samples, e) for e in module_db},
}


@torch.no_grad()
def cases(entry: str, most: int | None = None) -> list[Case]:
    """Those samples of one entry for whose operators fxquant has rules, named as in "add[3]"."""
    found = list[Case]()
    torch.manual_seed(0)
    for index, sample in enumerate(ENTRIES[entry]()):
        if len(found) == most or (index == _FIRST_SAMPLES and not found):
            break
        operators = _operators(sample)
        if operators and operators <= RULED:
            found.append(Case(f"{entry}[{index}]", sample, operators))
    return found
