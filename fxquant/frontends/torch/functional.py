"""Making a traced graph flat and free of side effects."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx
from torch.fx.node import Target

from fxquant.compat import torch_api
from fxquant.ir.annotations import Annotation
from fxquant.ir.program import Program

TRACED_DTYPE = Annotation[torch.dtype | None]("dtype")

aten = torch.ops.aten
# These return their input in some cases, though their schemas do not say so.
_SECRET_ALIASES = {aten.dropout.default, aten.feature_dropout.default, aten.type_as.default}
_SCATTERS: dict[Target, Target] = {
    aten.slice.Tensor: aten.slice_scatter.default,
    aten.select.int: aten.select_scatter.default,
}


def inline_wrappers(node: fx.Node) -> list[Any] | None:
    """[body, *operands] of a `no_grad` or disabled `autocast` region, which mean nothing in inference."""
    name = getattr(node.target, "__name__", "")
    if name == "wrap_with_set_grad_enabled":
        return list(node.args[1:])
    if name == "wrap_with_autocast" and not node.args[2]:
        return list(node.args[4:])
    return None


def has_autocast(program: Program) -> bool:
    return any(getattr(node.target, "__name__", "") == "wrap_with_autocast" for node in program.graph.nodes)


def remove_mutations(program: Program) -> bool:
    """Swaps in-place operators for their functional variants.

    Returns False where another view of the written tensor is read later, but for those that it was sliced from.
    That needs PyTorch's full functionalization, which traces the model a second time.
    """
    pending = set(program.graph.nodes)
    aliases: dict[fx.Node, list[fx.Node]] = {}
    for node in list(program.graph.nodes):
        pending.remove(node)
        schema = torch_api.schema_of(node.target)
        source = node.args[0] if node.args and isinstance(node.args[0], fx.Node) else None
        shared = aliases.get(source, []) if source else []
        if schema is not None and schema.is_mutable:
            variant = _functional_variant(node.target)
            if variant is None or source is None or shared[0].op == "get_attr":
                return False
            read_later = {alias for alias in shared if not pending.isdisjoint(alias.users)}
            slices = _sliced_from(source)
            if read_later and not (slices[0] is shared[0] and read_later <= set(slices[:-1])):
                return False
            node.target = variant
            # Writing in place keeps the dtype, where the variant might promote it.
            cast = program.insert_after(node, aten.to.dtype, node, TRACED_DTYPE.of(node))
            views = _write_back(program, slices, cast, pending) if read_later else [cast]
            node.replace_all_uses_with(views[-1], delete_user_cb=pending.__contains__)
            aliases |= dict.fromkeys(views, views)
        elif source is not None and _is_view(node, schema):
            shared.append(node)
            aliases[node] = shared
        else:
            aliases[node] = [node]
    return True


def _sliced_from(view: fx.Node) -> list[fx.Node]:
    """A tensor, and each slice on the way from it to the view."""
    slices = [view]
    while slices[0].target in _SCATTERS:
        slices.insert(0, slices[0].all_input_nodes[0])
    return slices


def _write_back(
    program: Program, slices: list[fx.Node], value: fx.Node, readers: set[fx.Node]
) -> list[fx.Node]:
    """The same slices of a tensor that holds `value` at the last of them. `readers` get these for the old ones."""
    for view in reversed(slices[1:]):
        whole, *where = view.args
        value = program.insert_after(value, _SCATTERS[view.target], whole, value, *where, **view.kwargs)
    views = [value]
    for view in slices[1:]:
        views.append(program.insert_after(views[-1], view.target, views[-1], *view.args[1:], **view.kwargs))
    for old, new in zip(slices, views, strict=True):
        old.replace_all_uses_with(new, delete_user_cb=readers.__contains__)
    return views


def _is_view(node: fx.Node, schema: torch.FunctionSchema) -> bool:
    if node.target is operator.getitem:  # of a list of views, or of fresh tensors
        whole = node.all_input_nodes[0]
        return _is_view(whole, torch_api.schema_of(whole.target))
    if schema is None:
        return node.op == "call_function"
    return node.target in _SECRET_ALIASES or any(result.alias_info for result in schema.returns)


def _functional_variant(target: Any) -> Any:
    name = target.overloadpacket.__name__
    name = name.replace("__i", "__", 1) if name.startswith("__i") else name.removesuffix("_")
    packet = getattr(aten, name, None) if target.namespace == "aten" else None

    def parameters(overload: Any) -> list[tuple[str, str]]:
        return [(entry.name, str(entry.type)) for entry in torch_api.parameters_of(overload)]

    variants = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return next(
        (
            t
            for t in variants
            if not torch_api.schema_of(t).is_mutable and parameters(t) == parameters(target)
        ),
        None,
    )
