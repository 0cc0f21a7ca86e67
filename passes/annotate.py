"""Resolves the config against the graph: each layer gets its name, its role and its plan."""

from __future__ import annotations

import dataclasses
from typing import Any

from torch import fx, nn

from fxquant.analysis import quantizers
from fxquant.analysis.layers import cache_appends, find_layers, producers
from fxquant.analysis.rules import Ruling, check_patterns, matches, rule_for
from fxquant.config.dtypes import Dtype, Role
from fxquant.config.fields import class_name
from fxquant.config.model import Config
from fxquant.config.spec import QuantizationSpec
from fxquant.errors import ConfigError
from fxquant.ir.annotations import module_of
from fxquant.ir.layers import (
    CACHE,
    LAYER,
    LAYER_OPS,
    PLAN,
    Layer,
    LayerPlan,
    Quantizer,
    bias_of,
    layer_of,
    plan_of,
    takes_activations,
    weight_of,
)
from fxquant.ir.program import Program
from fxquant.ir.runner import Context, Pass
from fxquant.ir.types import dtype_of, infer_node, is_tensor, rank_of, sample_shape, shape_of

_BYTES = (Dtype.int8, Dtype.uint8)


class NothingToQuantizeError(ConfigError):
    """A fault for a whole model, but not for one of the pieces into which torch.compile cuts it."""


class Annotate(Pass):
    name = "annotate"

    def run(self, program: Program, context: Context) -> None:
        config, layers = context.config, find_layers(program)
        check_patterns(config, [layer.name for layer in layers.values()], program.module_classes)
        rulings = {
            node: rule_for(config, layer, layer_classes(program, node, layer))
            for node, layer in layers.items()
        }
        group_size = quantizers.automatic_group_size(
            sample_shape(weight_of(node))[quantizers.input_axis(layer.kind)]
            for node, layer in layers.items()
            if layer.kind in ("linear", "experts") and rulings[node].rule.weight
        )
        cached = self._plan_caches(program, config, layers, rulings)
        if config.reduce_range_for_onnx and program.signature.is_file and config.target != "cpu":
            self._reduce_ranges(program, layers, rulings)
        for node, layer in layers.items():
            ruling = rulings[node]
            if node in cached:
                ruling = ruling._replace(rule=dataclasses.replace(ruling.rule, output_tensors=None))
            plan = self._plan(program, node, layer, ruling, group_size)
            if layer.kind != "matmul" or plan != LayerPlan(inputs=(None, None)):
                LAYER.set(node, layer)
                PLAN.set(node, plan)
        self._separate_unequal_ties(program, list(layers))
        self._report_other_weights(program)
        plans = [plan_of(node) for node in program.graph.nodes]
        if not any(plan.weight or plan.bias or plan.output or any(plan.inputs) for plan in plans):
            found = (
                "all its layers are excluded or have no spec"
                if layers
                else "its graph has no layer with weights"
            )
            if not layers and any(event.step == "import" for event in program.events):
                found += " outside the nodes and subgraphs that stay as they are"
            raise NothingToQuantizeError(
                f"Nothing in this model would be quantized: {found}. fxquant quantizes linear layers, "
                "convolutions, embeddings and experts; check exclude and the rules."
            )

    def _reduce_ranges(
        self, program: Program, layers: dict[fx.Node, Layer], rulings: dict[fx.Node, Ruling]
    ) -> None:
        count = 0
        for node, ruling in rulings.items():
            weight, inputs = ruling.rule.weight, ruling.rule.input_tensors
            is_byte = weight and weight.dtype is Dtype.int8 and not (weight.group_size or weight.reduce_range)
            if weight and is_byte and layers[node].kind == "linear" and inputs and inputs.dtype in _BYTES:
                narrow = dataclasses.replace(weight, reduce_range=True)
                rulings[node] = ruling._replace(rule=dataclasses.replace(ruling.rule, weight=narrow))
                count += 1
        if count:
            detail = "7-bit weights, for ONNX Runtime's fast kernel; reduce_range_for_onnx=False keeps 8"
            self.record(program, "note", f"{count} linear layers", detail)

    def _plan(
        self, program: Program, node: fx.Node, layer: Layer, ruling: Ruling, group_size: int
    ) -> LayerPlan:
        rule = ruling.rule

        def activation(
            spec: QuantizationSpec | None, value: Any, side: str, axis: int = -1
        ) -> Quantizer | None:
            if spec is None or not is_tensor(value):
                return None
            features = range(1 - rank_of(weight_of(node)), 0) if layer.kind.startswith("conv") else [axis]
            subject = f"the {side} of {layer.name}"
            return quantizers.activation_quantizer(
                spec, shape_of(value), dtype_of(value), features, group_size, subject
            )

        output = activation(rule.output_tensors, node, "output")
        if layer.kind == "matmul":
            axes = (-1, -2 if layer.name.endswith("scores") else -1)
            inputs = [
                activation(rule.input_tensors, x, "input", a) for x, a in zip(node.args, axes, strict=True)
            ]
            return LayerPlan(inputs=tuple(inputs), output=output)
        if layer.kind == "experts" and not takes_activations(node):
            if rule.input_tensors or output:
                self.record(
                    program, "fallback", layer.name, "activations stay float: its weights are gathered"
                )
            output = None
        weight, plan = weight_of(node), LayerPlan(output=output)
        if takes_activations(node):
            plan = dataclasses.replace(plan, inputs=(activation(rule.input_tensors, node.args[0], "input"),))
        if rule.bias and program.constant(bias_of(node)) is not None:
            plan = dataclasses.replace(
                plan, bias=quantizers.bias_quantizer(rule.bias, dtype_of(weight), group_size)
            )
        if rule.weight is None:
            self.record(program, "skipped", layer.name, f"its weight stays float: {ruling.reason}")
            return plan
        shape, subject = sample_shape(weight), f"the weight of {layer.name}"
        quantizer = quantizers.weight_quantizer(
            rule.weight, layer.kind, shape, dtype_of(weight), group_size, subject
        )
        grid = quantizer.grid
        if grid.scope == "group" and (rest := shape[grid.axes[0]] % grid.group_size):
            self.record(
                program, "note", layer.name, f"its last group has {rest} values, not {grid.group_size}"
            )
        elif rule.weight.group_size and grid.scope != "group":
            self.record(program, "note", layer.name, "per channel: it has too few input channels for groups")
        return dataclasses.replace(plan, weight=quantizer)

    def _plan_caches(
        self, program: Program, config: Config, layers: dict[fx.Node, Layer], rulings: dict[fx.Node, Ruling]
    ) -> set[fx.Node]:
        """Plans the KV cache, and returns the layers whose output spec was meant for it."""
        rules, appends = config.kv_cache_quant_config, cache_appends(program)
        if rules and not appends:
            raise ConfigError(
                "The config quantizes a KV cache, but this graph has none: it is no causal language model "
                "with a plain key/value cache. Leave kv_cache unset."
            )
        sources = {append: [node for node in producers(new) if node in layers] for append, new in appends}
        feeding = {node for nodes in sources.values() for node in nodes}
        # Quark's way: output specs on a pattern that picks out the key or value projections alone.
        general = {rulings[node].pattern for node in layers if node not in feeding} | {None}
        moved = {
            node
            for node in feeding
            if rulings[node].pattern not in general and rulings[node].rule.output_tensors
        }
        for index, (append, new) in enumerate(appends):
            specs = [rules] if isinstance(rules, QuantizationSpec) else []
            for node in sources[append]:
                named = [] if specs else [r for p, r in rules.items() if matches(p, layers[node].name)]  # type: ignore[union-attr]
                specs += [rule.output_tensors for rule in named if rule.output_tensors]
                specs += [spec] if node in moved and (spec := rulings[node].rule.output_tensors) else []
            if specs:
                subject = f"{module_of(append)}.{'value' if index % 2 else 'key'}_cache".lstrip(".")
                quantizer = quantizers.cache_quantizer(specs[0], shape_of(new), dtype_of(new), subject)
                PLAN.set(append, LayerPlan(output=quantizer))
                CACHE.set(append, subject)
        if isinstance(rules, dict):
            for pattern in rules:
                if not any(matches(pattern, layers[node].name) for node in feeding):
                    names = ", ".join(sorted({layers[node].name.rpartition(".")[2] for node in feeding}))
                    raise ConfigError(
                        f"No layer that {pattern!r} matches feeds the KV cache. These do: {names}."
                    )
        return moved

    def _separate_unequal_ties(self, program: Program, layers: list[fx.Node]) -> None:
        """Layers keep sharing a weight, and its one stored copy, only where they quantize it alike."""
        weighted = [node for node in layers if node.target in LAYER_OPS]
        for weight in dict.fromkeys(map(weight_of, weighted)):
            users: dict[Quantizer | None, list[fx.Node]] = {}
            for user in weight.users:
                is_weight = user in weighted and weight_of(user) is weight
                users.setdefault(plan_of(user).weight if is_weight else None, []).append(user)
            for group in list(users.values())[1:]:
                twin = program.add_weight(weight.target, program.weight(weight), program.origin(weight))
                for user in group:
                    user.replace_input_with(weight, infer_node(program, twin))
                names = [layer_of(user).name if LAYER.has(user) else user.name for user in group]
                self.record(
                    program,
                    "note",
                    ", ".join(names),
                    "untied: the weight's other users quantize it otherwise",
                )

    def _report_other_weights(self, program: Program) -> None:
        for node in program.graph.find_nodes(op="get_attr"):
            weight, origin = program.constant(node), program.origin(node)
            is_matrix = weight is not None and sum(size > 1 for size in weight.shape) > 1
            if (
                is_matrix
                and origin
                and origin.is_parameter
                and not any(LAYER.has(user) for user in node.users)
            ):
                operator = getattr(next(iter(node.users)).target, "__name__", "the output")
                # A stack of matrices that no layer reads is most likely a model's experts.
                is_stack = sum(size > 1 for size in weight.shape) > 2 or operator == "cond"  # type: ignore[union-attr]
                detail = f"stays float: it is read by {operator}, not by a layer"
                self.record(program, "fallback" if is_stack else "skipped", origin.names[0], detail)


def layer_classes(program: Program, node: fx.Node, layer: Layer) -> list[str]:
    """The classes that type rules see: the module's own, then the torch.nn class of its operator."""
    if layer.role is Role.attention:
        return []
    path = layer.name
    while path not in program.module_classes and path:
        path = path.rpartition(".")[0]
    own = [name for name in program.module_classes.get(path, ()) if name != class_name(nn.Module)]
    return [*own, class_name(getattr(nn, LAYER_OPS[node.target][1]))]
