"""Finding a model's layers without a graph, and making a program of each."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from fxquant.analysis.roles import _LEAST_EMBEDDING_WIDTH as LEAST_EMBEDDING_WIDTH
from fxquant.compat import torch_api
from fxquant.config.dtypes import Role
from fxquant.config.fields import class_name
from fxquant.eager.modules import Matrix, product_operands
from fxquant.ir.annotations import MODULE
from fxquant.ir.layers import LAYER_OPS, Kind, Layer
from fxquant.ir.ops import aten
from fxquant.ir.program import Origin, Program
from fxquant.ir.signature import Input, Signature
from fxquant.ir.types import infer_types
from fxquant.models.float_model import module_classes, tensor_names
from fxquant.runs.modes import ordinary

_CLASSES = {
    getattr(nn, name): target for target, (kind, name) in reversed(LAYER_OPS.items()) if kind != "experts"
}


@dataclass(eq=False)
class WeightSite:
    """One parameter to quantize. A stack of experts gives one layer for each."""

    layer: Layer
    path: str  # of the module that owns it
    owner: nn.Module
    attribute: str
    classes: Sequence[str]
    origin: Origin
    torch_class: type | None = None
    rank: int = 3
    replaces_owner: bool = False
    sees_inputs: bool = True
    matrices: list[Tensor] = field(default_factory=list)  # [out, in] where they are linear


@dataclass(frozen=True)
class Use:
    transposed: bool
    rank: int


class UseWatcher(TorchFunctionMode):
    """Notes, during one run, which parameters are the weight of a matrix product, and which way round."""

    def __init__(self) -> None:
        super().__init__()
        self.uses: dict[int, Use] = {}

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        x, weight, _, transposed = product_operands(function, args, kwargs or {}) or (None, None, None, False)
        if isinstance(x, Tensor) and isinstance(weight, Tensor) and weight.dim() >= 2:
            parameter = weight if weight._base is None else weight._base
            is_flipped = weight.stride()[-2:] != parameter.stride()[-2:]
            self.uses.setdefault(id(parameter), Use(transposed != is_flipped, max(x.dim(), 2)))
        return function(*args, **(kwargs or {}))


def find_sites(model: nn.Module, uses: dict[int, Use]) -> tuple[list[WeightSite], list[str]]:
    """The sites, and the names of the matrices that are not known to belong to any layer."""
    names, classes = tensor_names(model), module_classes(model)
    sites, others = [], []
    for path, owner in model.named_modules():
        for attribute, weight in owner._parameters.items():
            if (
                weight is None
                or not weight.is_floating_point()
                or sum(size > 1 for size in weight.shape) < 1
                or weight.dim() < 2
            ):
                continue
            name = (path if attribute == "weight" else f"{path}.{attribute}".lstrip(".")) or attribute
            site = _site(name, path, owner, attribute, uses.get(id(weight)), names[id(weight)], classes[path])
            if site is not None:
                sites.append(site)
            elif sum(size > 1 for size in weight.shape) > 1:
                others.append(name)
    _assign_roles(model, sites)
    return sites, others


def _site(
    name: str,
    path: str,
    owner: nn.Module,
    attribute: str,
    use: Use | None,
    names: list[str],
    classes: Sequence[str],
) -> WeightSite | None:
    weight = getattr(owner, attribute).detach()
    torch_class = (
        next((cls for cls in _CLASSES if isinstance(owner, cls)), None) if attribute == "weight" else None
    )
    kind: Kind = LAYER_OPS[_CLASSES[torch_class]][0] if torch_class else "linear"
    library = sys.modules.get("transformers.pytorch_utils")
    is_flipped = bool(getattr(owner, "is_transposed", False)) or bool(
        library and isinstance(owner, library.Conv1D)
    )
    is_attention = isinstance(owner, nn.MultiheadAttention) and attribute.endswith("proj_weight")
    is_experts = weight.dim() == 3 and min(weight.shape) > 1
    if (
        torch_class is None
        and not (use and weight.dim() <= 3)
        and not (is_attention or is_experts or is_flipped)
    ):
        return None
    transposed = torch_class is None and (use.transposed if use else is_flipped)
    site = WeightSite(
        Layer(name, kind),
        path,
        owner,
        attribute,
        [*(c for c in classes if c != class_name(nn.Module)), class_name(torch_class or nn.Linear)],
        Origin(tuple(names), transposed=transposed),
        torch_class,
        weight.dim() if kind.startswith("conv") else 1 if kind == "embedding" else use.rank if use else 3,
    )
    weight = weight.mT.contiguous() if transposed else weight
    site.matrices = list(weight) if torch_class is None and weight.dim() == 3 else [weight]
    # torch.nn's attention reads its output projection's weight, and never calls that module.
    is_uncalled = is_attention or type(owner).__name__ == "NonDynamicallyQuantizableLinear"
    is_ordinary = (
        torch_class not in (None, nn.EmbeddingBag)
        and type(owner).forward is torch_class.forward
        and not torch_api.is_hooked(owner)
        and getattr(owner, "padding_mode", "zeros") == "zeros"
        and getattr(owner, "max_norm", None) is None
    )
    site.replaces_owner = is_ordinary and bool(path) and not is_uncalled
    site.sees_inputs = site.replaces_owner or (kind == "linear" and not is_uncalled)
    return site


def _assign_roles(model: nn.Module, sites: list[WeightSite]) -> None:
    tables = {site.origin.names for site in sites if site.layer.kind == "embedding"}
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None  # type: ignore[operator]
    modules = dict(model.named_modules())
    for site in sites:
        role, shape = None, site.matrices[0].shape
        if site.layer.kind == "embedding":
            role = Role.embedding if shape[1] >= LEAST_EMBEDDING_WIDTH else None
        elif site.owner is head or site.origin.names in tables:
            role = Role.head
        elif site.layer.kind == "linear" and len(site.matrices) == 1 and shape[0] < shape[1]:
            parent = modules[site.path.rpartition(".")[0]] if site.attribute == "weight" else site.owner
            role = Role.router if shape[0] in _expert_counts(parent) and site is not sites[-1] else None
        site.layer = Layer(site.layer.name, site.layer.kind, role)


def _expert_counts(module: nn.Module) -> set[int]:
    """A router is a layer with one output for each of the experts beside it."""
    holders = [module, *module.children()]
    stacks = {
        len(p) for holder in holders for p in holder._parameters.values() if p is not None and p.dim() == 3
    }
    return stacks | {len(child) for child in holders[1:] if isinstance(child, (nn.ModuleList, nn.ModuleDict))}


def layer_program(site: WeightSite, index: int) -> tuple[Matrix, Program]:
    weight, kind, owner = site.matrices[index], site.layer.kind, site.owner
    layer = site.layer if len(site.matrices) == 1 else Layer(f"{site.layer.name}.{index}", kind)
    if kind.startswith("conv"):
        sizes = [f"size_{axis}" for axis in range(weight.dim() - 2)]
        dims: list[int | str] = ["batch", owner.in_channels, *sizes]  # type: ignore[list-item]
    else:
        dims = (
            ["tokens"]
            if kind == "embedding"
            else [*(f"size_{a}" for a in range(site.rank - 1)), weight.shape[1]]
        )
    reach = max(weight.shape[2:], default=1) * max(getattr(owner, "dilation", (1,)))
    free = [dim for dim in dims if isinstance(dim, str)]
    probes = tuple({dim: scale * (reach + 1 + i) for i, dim in enumerate(free)} for scale in (1, 3))
    entry = Input("input", torch.int64 if kind == "embedding" else weight.dtype, tuple(dims))
    program = Program(
        fx.Graph(), {}, Signature((entry,), probes, ("input",), {"input": {"leaf": 0}}, output={"leaf": 0})
    )
    x, output = program.graph.placeholder("x"), program.graph.output([])
    own_name = f"{layer.name}.weight"
    weight_node = program.add_weight("weight", ordinary(weight), Origin((own_name,)))
    bias = getattr(owner, "bias", None) if site.replaces_owner else None
    bias_node = (
        None if bias is None else program.add_weight("bias", ordinary(bias), Origin((f"{layer.name}.bias",)))
    )
    target, args = _call(site, x, weight_node, bias_node)
    output.args = ([program.insert_before(output, target, *args)],)
    MODULE.set(next(program.calls(target)), layer.name)
    infer_types(program)
    return Matrix(layer, tuple(weight.shape), weight.dtype, len(dims)), program


def _call(site: WeightSite, x: fx.Node, weight: fx.Node, bias: fx.Node | None) -> tuple[Any, tuple[Any, ...]]:
    owner: Any = site.owner
    if site.layer.kind == "embedding":
        return aten.embedding.default, (weight, x)
    if site.layer.kind == "linear" or site.torch_class is None:
        return aten.linear.default, (x, weight, bias)
    target = _CLASSES[site.torch_class]
    if site.layer.kind == "conv_transpose":
        return target, (
            x,
            weight,
            bias,
            owner.stride,
            owner.padding,
            owner.output_padding,
            owner.groups,
            owner.dilation,
        )
    target = target.overloadpacket.padding if isinstance(owner.padding, str) else target
    return target, (x, weight, bias, owner.stride, owner.padding, owner.dilation, owner.groups)
