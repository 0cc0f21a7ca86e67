"""The table of a model's layers without a graph: from its modules, and from one watched run if there is an example."""

from __future__ import annotations

import dataclasses
import functools
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from fxquant import libraries
from fxquant.analysis.layer_table import cache_name
from fxquant.analysis.roles import Surroundings, role_of
from fxquant.compat import torch_api, transformers_api
from fxquant.compat.indices import checked_indices
from fxquant.config.dtypes import Role
from fxquant.config.fields import class_name
from fxquant.errors import DataError, first_line
from fxquant.ir.layers import LAYER_OPS, Kind, Layer
from fxquant.ir.metadata import Metadata
from fxquant.ir.program import Origin
from fxquant.ir.signature import TensorType
from fxquant.ir.table import ActivationType, CacheEntry, LayerEntry, LayerTable
from fxquant.libraries.diffusers import Diffusers
from fxquant.models import calls, hugging_face
from fxquant.models.float_model import evaluating, module_classes, tensor_names
from fxquant.workflow.watching import FlowWatcher, LayerCall

# The torch.nn layers, each with its operator.
OPERATORS = {
    getattr(nn, name): target for target, (kind, name) in reversed(LAYER_OPS.items()) if kind != "experts"
}


@dataclass(eq=False)
class WeightSite:
    """Where a layer's weight lies in the model."""

    entry: LayerEntry
    path: str  # of the module that owns it
    owner: nn.Module
    attribute: str
    origin: Origin
    torch_class: type[nn.Module] | None  # set if the owner is a torch.nn layer, and this is its weight
    calls: Sequence[LayerCall]

    @property
    def weight(self) -> Tensor:
        """As the table describes it. It can be read only while the model is in float."""
        weight = self.owner.get_parameter(self.attribute).detach()
        weight = weight.mT if self.origin.transposed else weight
        return weight[0] if self.entry.layer.kind == "linear" and weight.dim() == 3 else weight

    @property
    def input_rank(self) -> int:
        return next((len(x.shape) for x in self.entry.inputs if x), 1)

    @functools.cached_property
    def replaces_owner(self) -> bool:
        """Whether the owner does just what its operator does. If not, it stays, and its weight is replaced."""
        owner, torch_class = self.owner, self.torch_class
        return (
            torch_class not in (None, nn.EmbeddingBag)
            and type(owner).forward is getattr(torch_class, "forward", None)
            and getattr(owner, "padding_mode", "zeros") == "zeros"
            and getattr(owner, "max_norm", None) is None
            and bool(self.path)
            and owner.state_dict().keys() <= {"weight", "bias"}
            and next(owner.children(), None) is None
            and not (torch_api.is_hooked(owner) or self._is_inside_attention)
        )

    @property
    def sees_inputs(self) -> bool:
        is_product = self.entry.layer.kind in ("linear", "experts")
        return self.replaces_owner or (is_product and not self._is_inside_attention)

    @property
    def _is_inside_attention(self) -> bool:
        """torch.nn's attention computes its projections in one function, and never calls their modules."""
        is_output = type(self.owner).__name__ == "NonDynamicallyQuantizableLinear"
        return is_output or isinstance(self.owner, nn.MultiheadAttention)


@dataclass
class Survey:
    table: LayerTable
    sites: list[WeightSite]  # one for each of the table's layers
    caches: dict[tuple[int, int], CacheEntry]  # by (layer, 0 for keys or 1 for values)
    other_matrices: list[str]  # those that no layer is known to read


def survey(model: nn.Module, example: object = None, *, runs: bool = True) -> Survey:
    """Runs the model once on the example, a batch. A language model needs none, and `runs=False` keeps it from running.

    Of a layer that no run reaches, the role and what it reads are guessed.
    """
    example = libraries.example_for(model, example)
    watcher = FlowWatcher(model)
    output = _run(model, example, watcher) if runs and example is not None else None
    table = LayerTable([], [], module_classes(model), libraries.describe(model, Metadata()))
    table.is_causal_lm = hugging_face.is_causal_lm(model)
    names, sites, others = tensor_names(model), [], []
    for path, owner in model.named_modules():
        for attribute, weight in owner.named_parameters(recurse=False, remove_duplicate=False):
            if not weight.is_floating_point() or weight.dim() < 2 or weight.numel() < 2:
                continue
            if site := _site(path, owner, attribute, names[id(weight)], watcher, table):
                sites.append(site)
            elif sum(size > 1 for size in weight.shape) > 1:
                others.append(_layer_name(path, attribute))
    table.layers = [site.entry for site in sites]
    table.weights = {site.entry.name: site.weight for site in sites if site.entry.layer.kind == "linear"}
    _assign_roles(model, sites, watcher, watcher.sources(output))
    caches = dict(_caches(model, sites, watcher, output)) if table.is_causal_lm else {}
    table.caches = list(caches.values())
    return Survey(table, sites, caches, others)


def _run(model: nn.Module, example: object, watcher: FlowWatcher) -> object:
    device = hugging_face.device_of(model)
    args, kwargs = torch_api.tree_map_only(
        Tensor, lambda x: x.to(device, copy=True), calls.split_batch(example)
    )
    if hugging_face.is_pretrained_model(model):
        kwargs = hugging_face.without_labels(kwargs, model.config)
    if hugging_face.is_causal_lm(model) and hugging_face.accepts(model, "use_cache"):
        kwargs |= {"use_cache": True}
    if Diffusers().is_denoiser(model):
        sample = args[0] if args else kwargs.get(calls.positional_names(model, 0)[0])
        if isinstance(sample, Tensor):
            watcher.start_trunk(sample)
    try:
        with evaluating(model), checked_indices(model.parameters()), watcher:
            return model(*args, **kwargs)
    except Exception as error:
        raise DataError(
            f"The model itself fails on the example: {first_line(error)}. Check the batch."
        ) from error


def _layer_name(path: str, attribute: str) -> str:
    return path if path and attribute == "weight" else f"{path}.{attribute}".lstrip(".")


def _site(
    path: str, owner: nn.Module, attribute: str, names: list[str], watcher: FlowWatcher, table: LayerTable
) -> WeightSite | None:
    weight = owner.get_parameter(attribute)
    torch_class = next((cls for cls in OPERATORS if isinstance(owner, cls) and attribute == "weight"), None)
    kind: Kind = LAYER_OPS[OPERATORS[torch_class]][0] if torch_class else "linear"
    uses = watcher.calls.get(id(weight), [])
    own = [c for c in uses if (c.is_lookup, c.is_product) == (kind == "embedding", kind == "linear")]
    transposed = False
    if torch_class is None:
        library = sys.modules.get("transformers.pytorch_utils")
        is_conv1d = library is not None and isinstance(owner, library.Conv1D)
        is_flipped = is_conv1d or bool(getattr(owner, "is_transposed", False))
        is_attention = isinstance(owner, nn.MultiheadAttention) and attribute.endswith("proj_weight")
        is_stack = weight.dim() == 3 and min(weight.shape) > 1
        if weight.dim() > 3 or not (own or is_conv1d or is_attention or is_stack):
            return None
        kind = "experts" if weight.dim() == 3 and len(weight) > 1 else "linear"
        transposed = own[0].transposed if own else is_flipped
    classes = [name for name in table.module_classes[path] if name != class_name(nn.Module)]
    entry = LayerEntry(
        Layer(_layer_name(path, attribute), kind),
        (*classes, class_name(torch_class or nn.Linear)),
        None,
        is_tied=len(names) > 1 or (len(uses) > 1 and kind != "experts"),
        is_guessed=not own,
    )
    site = WeightSite(
        entry, path, owner, attribute, Origin(tuple(names), transposed=transposed), torch_class, own
    )
    _describe_tensors(site)
    if own and kind != "embedding":
        entry.reads, entry.reads_residual = own[0].input, watcher.reads_residual(own[0])
    elif torch_class is nn.Linear:  # all that could read one value are taken to
        entry.reads = entry.inputs
    return site


def _describe_tensors(site: WeightSite) -> None:
    entry, weight, kind = site.entry, site.weight, site.entry.layer.kind
    entry.weight = TensorType(tuple(weight.shape), weight.dtype)
    if kind == "embedding":
        entry.output = ActivationType((None, weight.shape[1]), weight.dtype)
        return
    if kind.startswith("conv"):
        sizes = (None,) * (weight.dim() - 2)
        shapes = [(None, vars(site.owner)[side], *sizes) for side in ("in_channels", "out_channels")]
    else:
        sizes = (None,) * (max(site.calls[0].rank, 2) - 1 if site.calls else 2)
        shapes = [(*sizes, weight.shape[side]) for side in (-1, -2)]
    x, entry.output = (ActivationType(shape, weight.dtype) for shape in shapes)
    entry.inputs = (x,)
    if kind != "experts":
        bias = getattr(site.owner, site.attribute.removesuffix("weight") + "bias", None)
        entry.has_bias = isinstance(bias, Tensor)
        entry.lacks_bias = not entry.has_bias


def _assign_roles(model: nn.Module, sites: list[WeightSite], watcher: FlowWatcher, outputs: int) -> None:
    tables = {site.origin.names: len(site.weight) for site in sites if site.entry.layer.kind == "embedding"}
    head = getattr(model, "get_output_embeddings", lambda: None)()
    is_causal_lm, experts = hugging_face.is_causal_lm(model), _expert_counts(model, sites)
    for site in sites:
        layer, shape = site.entry.layer, site.weight.shape
        if site.calls:
            is_final, chooses = watcher.surroundings(site.calls[-1], outputs)
        else:
            is_final, chooses = site.owner is head or site.origin.names in tables, False
        # A router may choose in Python, or not be reached. It has one output for each of the experts beside it.
        parent = layer.name.rpartition(".")[0]
        chooses |= (parent, shape[0]) in experts and shape[0] < shape[1] and site is not sites[-1]
        role = role_of(
            layer.kind, shape, Surroundings(is_final, chooses), tables.values(), is_causal_lm=is_causal_lm
        )
        is_trunk = any(call.input.is_trunk for call in site.calls)
        site.entry.layer = dataclasses.replace(layer, role=Role.trunk if is_trunk else role)


def _expert_counts(model: nn.Module, sites: list[WeightSite]) -> set[tuple[str, int]]:
    """(a module's path, a number of experts that it or a child of it may hold)"""
    stacks = {(site.path, len(site.weight)) for site in sites if site.entry.layer.kind == "experts"}
    lists = {
        (path, len(m)) for path, m in model.named_modules() if isinstance(m, (nn.ModuleList, nn.ModuleDict))
    }
    return stacks | {(path.rpartition(".")[0], count) for path, count in stacks | lists}


def _caches(
    model: nn.Module, sites: list[WeightSite], watcher: FlowWatcher, output: object
) -> Iterator[tuple[tuple[int, int], CacheEntry]]:
    # An attention module is the innermost one that knows its layer's number.
    paths = {getattr(module, "layer_idx", None): path for path, module in model.named_modules()}
    entries = {call.bit: site.entry for site in sites for call in site.calls}
    names: set[str] = set()
    for index, layer in enumerate(getattr(transformers_api.cache_in(output), "layers", ())):
        for side, kind in enumerate(("key", "value")):
            x = getattr(layer, f"{kind}s", None)
            if isinstance(x, Tensor) and x.dim() == 4:
                names.add(name := cache_name(paths.get(index, ""), index, kind, names))
                sources = watcher.sources(x)
                producers = [entry for bit, entry in entries.items() if bit & sources]
                value = ActivationType((None, x.shape[1], None, x.shape[3]), x.dtype)
                yield (index, side), CacheEntry(name, value, producers)
