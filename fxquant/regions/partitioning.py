"""Finds the regions from the top down: a module that traces is one, and otherwise its children are tried."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Container, Sequence

import torch
from torch import Tensor, nn

from fxquant import frontends
from fxquant.compat.torch_api import tensors_in, tree_map_only
from fxquant.eager.layers import layer_program
from fxquant.errors import CaptureError, InputError
from fxquant.ir.annotations import MODULE, module_of
from fxquant.ir.program import Program
from fxquant.models import calls, hugging_face
from fxquant.models.float_model import attributes_kept, evaluating
from fxquant.models.module_calls import Arguments
from fxquant.regions.module import Region
from fxquant.regions.watching import Observations, has_matrix
from fxquant.workflow.recording import shortened
from fxquant.workflow.survey import OPERATORS, WeightSite


def trial_calls(model: nn.Module, example: object) -> list[Arguments]:
    """The example, and for a transformers model the other ways in which it will be called."""
    device = hugging_face.device_of(model)
    call = tree_map_only(Tensor, lambda x: x.to(device), calls.split_batch(example))
    if not hugging_face.is_pretrained_model(model):
        return [call]
    args, kwargs = shortened(model, call)
    named = calls.name_arguments(calls.positional_names(model, len(args)), args, kwargs)
    named = hugging_face.with_decoder_ids(model, hugging_face.without_labels(named, model.config))
    if model.can_generate() and hugging_face.accepts(model, "use_cache"):
        named["use_cache"] = True
    variants = []
    if "attention_mask" in hugging_face.optional_inputs(model, named):
        padded = torch.ones_like(named["input_ids"])
        padded[0, -1] = 0
        variants += [named | {"attention_mask": mask} for mask in (padded, None)]
    if hugging_face.is_causal_lm(model) and "input_ids" in named:  # a step of decoding
        ids = hugging_face.sample_tokens(model, 1, 1)
        variants.append({"input_ids": ids})
    return [((), named), *(((), variant) for variant in variants if _takes(model, variant))]


def _takes(model: nn.Module, kwargs: dict[str, object]) -> bool:
    try:
        with evaluating(model), attributes_kept(model):
            model(**tree_map_only(Tensor, Tensor.clone, kwargs))
    except Exception:
        return False
    return True


def partition(
    model: nn.Module, seen: Observations, sites: Sequence[WeightSite], avoided: Container[nn.Module] = ()
) -> dict[str, Program]:
    """The programs by their modules' paths, with the names that their layers have in the whole model.

    No region holds one of the `avoided` modules.
    """
    lone = {site.owner: site for site in sites if _is_lone_layer(site, seen)}
    programs: dict[str, Program] = {}
    visited: set[nn.Module] = set()

    def visit(path: str, module: nn.Module) -> None:
        if module in visited or not has_matrix(module):
            return
        visited.add(module)
        if site := lone.get(module):  # it needs no example, so also those that no call reached are taken
            programs[path] = layer_program(site, site.entry.layer, site.weight)
        elif _is_closed(module, seen, avoided) and (program := _traced(module, seen.calls_of(module))):
            programs[path] = _named_in_model(program, path)
        else:
            for name, child in module.named_children():
                visit(f"{path}.{name}", child)

    for name, child in model.named_children():
        visit(name, child)
    return {
        path: programs[path] for path in sorted(programs, key=lambda p: seen.turn(model.get_submodule(p)))
    }


def _is_lone_layer(site: WeightSite, seen: Observations) -> bool:
    """Whether it is a torch.nn layer whose every call is its operator on one tensor."""
    if not site.replaces_owner or type(site.owner) not in OPERATORS or site.owner in seen.under_autocast:
        return False
    return all(len(args) + len(kwargs) == 1 for args, kwargs in seen.calls_of(site.owner))


def _is_closed(module: nn.Module, seen: Observations, avoided: Container[nn.Module]) -> bool:
    if (
        module in seen.open
        or module in seen.under_autocast
        or any(part in avoided for part in module.modules())
    ):
        return False
    if any(hasattr(module, name) for name in Region.NAMES):
        return False
    # A transformers model's masks may be left out; any other module's calls must be alike.
    return len(seen.kinds[module]) == 1 or hugging_face.is_pretrained_model(module)


def _traced(module: nn.Module, examples: list[Arguments]) -> Program | None:
    """One graph that serves all the calls, if there is one."""
    if not examples:
        return None
    with contextlib.suppress(CaptureError, InputError):
        program = frontends.capture_part(module, *max(examples, key=lambda call: len(tensors_in(call))))
        for args, kwargs in examples:
            calls.bind(program.signature, args, kwargs)
        return program
    return None


def _named_in_model(program: Program, path: str) -> Program:
    def full(name: str) -> str:
        return f"{path}.{name}" if name else path

    for node in program.graph.nodes:
        if node.op.startswith("call_"):
            MODULE.set(node, full(module_of(node)))
    program.origins = {
        key: dataclasses.replace(origin, names=tuple(map(full, origin.names)))
        for key, origin in program.origins.items()
    }
    program.module_classes = {full(name): classes for name, classes in program.module_classes.items()}
    unread = {full(name): tensor for name, tensor in program.carried.weights.items()}
    program.carried = dataclasses.replace(program.carried, weights=unread)
    return program
