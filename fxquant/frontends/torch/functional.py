"""Making a traced graph flat and free of side effects."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from fxquant.compat import torch_api
from fxquant.ir.annotations import Annotation
from fxquant.ir.program import Program

TRACED_DTYPE = Annotation[torch.dtype | None]("dtype")

aten = torch.ops.aten
# These return their input in some cases, though their schemas do not say so.
_SECRET_ALIASES = {aten.dropout.default, aten.feature_dropout.default, aten.type_as.default}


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

    Returns False where another view of the written tensor is read later. That needs PyTorch's full
    functionalization, which traces the model a second time.
    """
    order = {node: index for index, node in enumerate(program.graph.nodes)}
    aliases: dict[fx.Node, list[fx.Node]] = {}
    for node in list(program.graph.nodes):
        schema = torch_api.schema_of(node.target)
        source = node.args[0] if node.args and isinstance(node.args[0], fx.Node) else None
        shared = aliases.get(source, []) if source else []
        if schema is not None and schema.is_mutable:
            variant = _functional_variant(node.target)
            readers = (user for alias in shared for user in alias.users if user in order)
            is_read_later = any(order[user] > order[node] for user in readers)
            if variant is None or source is None or is_read_later or shared[0].op == "get_attr":
                return False
            node.target = variant
            # Writing in place keeps the dtype, where the variant might promote it.
            cast = program.insert_after(node, aten.to.dtype, node, TRACED_DTYPE.of(node))
            node.replace_all_uses_with(cast, delete_user_cb=lambda user, cast=cast: user is not cast)
            aliases[cast] = [cast]
        elif source is not None and _is_view(node, schema):
            shared.append(node)
            aliases[node] = shared
        else:
            aliases[node] = [node]
    return True


def _is_view(node: fx.Node, schema: torch.FunctionSchema) -> bool:
    if schema is None:  # getitem, of a list of views or of fresh tensors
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
