"""Sorts a frozen program into what a checkpoint stores quantized and what it stores in float."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor, fx

from fxquant.analysis import checkpoint_limits as limits
from fxquant.analysis.checkpoint_limits import Scheme
from fxquant.analysis.serving import fused_sets, tensor_parallel_notice
from fxquant.backends.checkpoints import layers
from fxquant.backends.checkpoints.architecture import Architecture
from fxquant.backends.checkpoints.codes import regrouped
from fxquant.backends.checkpoints.layers import Activation, Cache
from fxquant.backends.exported import some
from fxquant.backends.state_dict import Weight, hugging_face_config, original_weights, refuse_rewrite
from fxquant.errors import ExportError
from fxquant.ir.annotations import module_of
from fxquant.ir.layers import LAYER, layer_nodes, layer_of
from fxquant.ir.program import Program
from fxquant.numerics.tensor import QuantizedTensor


@dataclass(frozen=True)
class Linear:
    """One quantized matrix: a linear layer's, or one projection of one expert."""

    name: str  # in the checkpoint
    node: fx.Node
    weight: QuantizedTensor
    input: Activation | None
    output: Activation | None

    @property
    def is_expert(self) -> bool:
        return bool(layer_of(self.node).kind == "experts")

    @property
    def names(self) -> list[str]:
        """vLLM knows a layer by its name in the checkpoint, and transformers by its own."""
        return [self.name] if self.is_expert else list(dict.fromkeys([self.name, layer_of(self.node).name]))

    @property
    def scheme(self) -> Scheme:
        return _scheme(self.weight, self.input, self.output)


@dataclass
class Contents:
    format: str
    architecture: Architecture
    config: dict[str, object]
    dtype: torch.dtype
    caches: list[Cache]
    paged: Callable[[Tensor], Tensor]  # for each finished tensor, as all of them may not fit in memory
    # All that the source has: the model's tensors by their state_dict names, and its files' others.
    weights: dict[str, Weight] = field(default_factory=dict)
    extras: dict[str, Weight] = field(default_factory=dict)
    linears: list[Linear] = field(default_factory=list)
    floats: dict[str, Tensor] = field(default_factory=dict)
    # Every name of each layer that stays float. Loaders differ on patterns, so these are full paths.
    float_layers: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    obstacle: str | None = None  # why transformers cannot run the checkpoint
    excuse: str | None = None  # why some of its versions cannot

    @property
    def quantizes_activations(self) -> bool:
        return bool(self.caches) or any(linear.input or linear.output for linear in self.linears)


def read_contents(program: Program, format: str) -> Contents:
    config = hugging_face_config(program, format)
    weights = original_weights(program, format)
    layers.refuse_other_activations(program, format)
    dtype = next(weight.dtype for weight in weights.values() if weight.origin.is_parameter)
    contents = Contents(
        format, Architecture(program), config, dtype, layers.caches_of(program), program.paged
    )
    _check_cache(program, contents)
    contents.weights = _stored_weights(program, contents, weights)
    contents.extras = {name: Weight.carried(name, value) for name, value in program.carried.extras.items()}
    floats = _sort_weights(program, contents, contents.weights)
    _settle_fused_layers(program, contents, floats)
    _make_groups_whole(contents)
    _check_experts(program, contents)
    _settle_ties(contents, floats)
    contents.floats = contents.architecture.on_disk(
        {name: _as_stored(program, weight, contents) for name, weight in floats.items()}
    )
    _list_float_layers(program, contents)
    _note_serving(program, contents)
    contents.config |= {
        "architectures": [contents.architecture.class_name],
        "dtype": str(dtype).split(".")[1],
    }
    contents.config.pop("_name_or_path", None)
    return contents


def _scheme(weight: object, input: Activation | None, output: Activation | None) -> Scheme:
    grid = limits.matrix_grid(weight.grid, len(weight.shape)) if isinstance(weight, QuantizedTensor) else None
    return Scheme(grid, input.quantizer if input else None, output.quantizer if output else None)


def _check_cache(program: Program, contents: Contents) -> None:
    quantizers = [cache.activation.quantizer for cache in contents.caches]
    if not quantizers:
        return
    if reason := limits.cache_objection(contents.format, program, quantizers):
        raise ExportError(f"{contents.format} cannot hold this KV cache: {reason}.")
    if objection := limits.vllm_cache_objection(quantizers[0]):
        contents.notices.append(f"{objection}.")


def _stored_weights(program: Program, contents: Contents, weights: dict[str, Weight]) -> dict[str, Weight]:
    """Leaves out what the loader computes itself, and checks the rest against what it expects."""
    tied: dict[Tensor, Weight] = {}
    carried = {n: tied.setdefault(x, Weight.carried(n, x)) for n, x in program.carried.weights.items()}
    model, weights = contents.architecture.model, carried | weights
    if model is None:
        if not any(name.endswith(".py") for name in program.carried.files):
            contents.notices.append(
                f"{contents.architecture.class_name} is not part of transformers: copy its code into the folder."
            )
        return weights
    expected = model.state_dict()
    for name, weight in weights.items():
        if name not in expected and weight.origin.is_parameter:
            refuse_rewrite(contents.format, f"{name}, which {contents.architecture.class_name} does not have")
    running = {module_of(node) for node in program.graph.nodes}
    missing = [name for name, _ in model.named_parameters() if name not in weights]
    for name in missing:
        if name.rpartition(".")[0] in running - {""}:
            refuse_rewrite(contents.format, f"a model in which {name} was folded away")
    if missing:
        raise ExportError(
            f"The quantized model lacks {some(missing)}, which loaders of {contents.architecture.class_name} "
            "would fill at random. Quantize the whole model again, or use fq.save."
        )
    return {name: weight for name, weight in weights.items() if name in expected}


def _sort_weights(program: Program, contents: Contents, weights: dict[str, Weight]) -> dict[str, Weight]:
    """Adds the quantized layers to `contents`, and returns the other weights."""
    nodes = {layer_of(node).name: node for node in layer_nodes(program)}
    floats: dict[str, Weight] = {}
    dequantized: dict[str, list[str]] = {}
    for name, weight in weights.items():
        module = name.removesuffix(".weight")
        reason = "only layers' weights have a quantized form"
        if module in nodes:
            if (kept := _add_layer(program, contents, name, weight, nodes[module])) is None:
                continue
            reason = kept
        floats[name] = weight
        is_alias = module not in nodes and len(weight.origin.names) > 1
        if isinstance(weight.value, QuantizedTensor) and not is_alias:
            dequantized.setdefault(reason, []).append(module)
    if not contents.linears and not contents.caches:
        reason, names = max(dequantized.items(), key=lambda item: len(item[1]), default=("none is", ["any"]))
        raise ExportError(
            f"Nothing would stay quantized in {contents.format}. It cannot hold {some(names)}: {reason}. "
            "Export to GGUF or ONNX, or use fq.save."
        )
    contents.notices += [
        f"Written dequantized, with the same values in more bytes: {some(names)} ({reason})."
        for reason, names in dequantized.items()
    ]
    return floats


def _add_layer(program: Program, contents: Contents, name: str, weight: Weight, node: fx.Node) -> str | None:
    """Returns why the layer must be written in float, if it must."""
    value, layer = weight.value, layer_of(node)
    input, output = layers.input_of(program, node), layers.output_of(program, node)
    has_activations = input is not None or output is not None
    if not isinstance(value, QuantizedTensor) and not has_activations:
        return "it is float"
    has_zero_points = any(not linear.weight.grid.symmetric for linear in contents.linears)
    if (preference := limits.float_reason(contents.format, node, has_zero_points)) and not has_activations:
        return preference
    for call in (user for user in weight.users if LAYER.get(user) == layer and user is not node):
        if has_activations and not _same(layers.input_of(program, call), input):
            raise ExportError(f"{layer.name} is called with several input scales, and has room for one.")
    shape = tuple(value.shape)
    reason = limits.module_objection(program, node) or limits.scheme_objection(
        contents.format, _scheme(value, input, output), shape[-2:]
    )
    places = None if reason or weight.origin.transposed else contents.architecture.places(name, shape)
    if places is None or (len(shape) == 2 and len(places) > 1):
        reason = reason or "this architecture's checkpoints do not keep it as plain matrices"
        if has_activations:
            raise ExportError(
                f"{contents.format} cannot hold {layer.name}: {reason}. Exclude it, choose another scheme, "
                "or export to ONNX."
            )
        return reason
    assert isinstance(value, QuantizedTensor)
    contents.linears += [
        Linear(place.module, node, _rows(value, place.rows).map(program.paged), input, output)
        for place in places
    ]
    if preference:
        contents.notices.append(f"{layer.name} is written quantized, though {preference}. Exclude it.")
    return None


def _same(a: Activation | None, b: Activation | None) -> bool:
    if a is None or b is None:
        return a is b
    pairs = zip(a.params, b.params, strict=True)
    return a.quantizer == b.quantizer and all(x is y or torch.equal(x, y) for x, y in pairs)  # type: ignore[arg-type]


def _rows(weight: QuantizedTensor, rows: Tensor) -> QuantizedTensor:
    """Some rows of a matrix or of one expert, as a matrix."""
    if len(weight.shape) == 2 and torch.equal(rows, torch.arange(weight.shape[0])):
        return weight
    grid = limits.matrix_grid(weight.grid, len(weight.shape))
    if len(weight.shape) == 3:
        expert, rows = int(rows[0]) // weight.shape[1], rows % weight.shape[1]
        params = weight.params.map(lambda part: part[expert] if part.dim() else part)
        piece = slice(expert, expert + 1)
        weight = dataclasses.replace(weight, shape=(1, *weight.shape[1:]), packed=weight.packed[piece])
    else:
        params = weight.params
    params = params.map(
        lambda part: part.reshape(()) if grid.scope == "tensor" or not part.dim() else part[rows]
    )
    return QuantizedTensor.from_codes(weight.codes().flatten(0, -2)[rows], grid, params)


def _settle_fused_layers(program: Program, contents: Contents, floats: dict[str, Weight]) -> None:
    """vLLM joins these layers into one, with one scheme and one tensor-wide scale, and does not always check."""
    by_node = {linear.node: linear for linear in contents.linears}
    refused, dequantized = [], []
    for nodes in fused_sets(program):
        names = [layer_of(node).name for node in nodes]
        members = [by_node[node] for node in nodes if node in by_node]
        is_mixed = len({member.scheme[:2] for member in members}) > 1
        if 0 < len(members) < len(nodes) or (is_mixed and contents.format == "quark"):
            refused += names
        elif is_mixed and not any(member.input or member.output for member in members):
            dequantized += names
        elif is_mixed or len(set(map(_shared_scales, members))) > 1:
            raise ExportError(
                f"vLLM fuses {', '.join(names)}, and would decode them wrongly, as their "
                f"{'schemes' if is_mixed else 'tensor-wide scales'} differ. Quantize again in graph mode, with "
                f"target={contents.format!r}."
            )
    contents.linears = [x for x in contents.linears if layer_of(x.node).name not in dequantized]
    floats |= {f"{name}.weight": contents.weights[f"{name}.weight"] for name in dequantized}
    for names, outcome in ((refused, "It will refuse them"), (dequantized, "They are written dequantized")):
        if names:
            contents.notices.append(
                f"vLLM fuses layers whose schemes differ ({some(names)}). {outcome}. To avoid that, set "
                f"target={contents.format!r}."
            )


def _shared_scales(linear: Linear) -> tuple[float, ...]:
    """vLLM keeps integer scales apart, and takes the largest of static inputs' ranges, which is safe."""
    weight = linear.weight
    own = weight.affine().scale if limits.shares_scale(weight.grid) else None
    own = weight.params.outer_scale if limits.is_nvfp4(weight.grid) else own
    return () if own is None else (float(own),)


def _make_groups_whole(contents: Contents) -> None:
    sizes = limits.whole_group_sizes(
        (linear.weight.grid, linear.weight.shape[1]) for linear in contents.linears
    )
    for index, linear in enumerate(contents.linears):
        if size := sizes.get(linear.weight.grid):
            contents.linears[index] = dataclasses.replace(
                linear, weight=regrouped(linear.weight, size).map(contents.paged)
            )
    contents.notices += [
        f"Groups of {grid.group_size} are written as groups of {size} with repeated scales: loaders take no "
        "short last group."
        for grid, size in sizes.items()
    ]


def _check_experts(program: Program, contents: Contents) -> None:
    schemes = {linear.node: linear.scheme for linear in contents.linears}
    experts = {
        layer.name: schemes.get(node, Scheme())
        for node in layer_nodes(program)
        if (layer := layer_of(node)).kind == "experts"
    }
    if reason := limits.experts_objection(contents.format, experts):
        raise ExportError(f"{contents.format} cannot hold these experts: {reason}. Give them the same rule.")


def _settle_ties(contents: Contents, floats: dict[str, Weight]) -> None:
    """A tied tensor is stored once. If any tie was undone, the flag is cleared and all are stored."""
    ties = contents.architecture.ties
    if ties and all(name in floats and floats[name] is floats.get(source) for name, source in ties.items()):
        for name in ties:
            del floats[name]
        return
    for config in (contents.config, contents.config.get("text_config")):
        if isinstance(config, dict) and config.get("tie_word_embeddings"):
            config["tie_word_embeddings"] = False


def _as_stored(program: Program, weight: Weight, contents: Contents) -> Tensor:
    if program.scratch and isinstance(weight.value, QuantizedTensor):  # an embedding may be most of the model
        value = program.scratch.joined(weight.pieces())
        return value.mT if weight.origin.transposed else value
    value = weight.as_original()
    # The graph may keep a gain in float32. Loaders would round it, and some refuse mixed types.
    return program.paged(value.to(contents.dtype) if weight.origin.offset else value)


def _list_float_layers(program: Program, contents: Contents) -> None:
    quantized = {layer_of(linear.node).name for linear in contents.linears}
    modules, others = contents.architecture.linear_modules, []
    for node in layer_nodes(program):
        layer = layer_of(node)
        # Servers build a router that is a bare parameter as a linear layer too.
        if layer.kind == "linear" and layer.name not in modules:
            others.append(layer.name)
        elif layer.kind == "experts" and layer.name not in quantized:
            contents.float_layers += _expert_names(contents, layer.name)
    for name in dict.fromkeys([*modules, *others]):
        if name not in quantized:
            contents.float_layers += dict.fromkeys([contents.architecture.module_on_disk(name), name])
    contents.float_layers += [
        name.removesuffix(".weight") for name, extra in contents.extras.items() if len(extra.value.shape) > 1
    ]


def _expert_names(contents: Contents, name: str) -> list[str]:
    model = contents.architecture.model
    places = contents.architecture.places(name, tuple(model.get_parameter(name).shape)) if model else None
    return [name.rpartition(".")[0], *(place.module for place in places or ())]


def _note_serving(program: Program, contents: Contents) -> None:
    objections = (limits.vllm_objection(contents.format, linear.scheme) for linear in contents.linears)
    contents.notices += [f"{objection}." for objection in objections if objection]
    by_node = {linear.node: linear for linear in contents.linears}
    sizes = {node: size for node, linear in by_node.items() if (size := linear.weight.grid.group_size)}
    if (notice := tensor_parallel_notice(program, sizes)) and notice[1]:
        contents.notices.append(notice[0])
