"""What nn.Module's methods mean for a program: its state dict, its dtype and its training mode."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Callable, Hashable, Mapping

import torch
from torch import Tensor

from fxquant.compat import torch_api
from fxquant.errors import InputError
from fxquant.ir import ops
from fxquant.ir.program import Program, argument

WEIGHTS, CARRIED = "graph_module.", "carried."


class StateError(InputError, RuntimeError):
    """What PyTorch's load_state_dict reports as a RuntimeError."""

    @staticmethod
    def about(problem: str) -> StateError:
        return StateError(
            f"This state dict does not fit the quantized model: {problem}. Nothing was loaded into it. Pass one "
            "from a model that was quantized with the same config; quantize float weights anew."
        )


def entries(program: Program) -> dict[str, Tensor]:
    return {
        **{WEIGHTS + name: weight for name, weight in program.weights.items()},
        **{CARRIED + name: weight for name, weight in program.carried.weights.items()},
    }


def with_entries(program: Program, given: Mapping[str, Tensor]) -> Program:
    """The same graph on other tensors."""
    weights = {name: given.get(WEIGHTS + name, old) for name, old in program.weights.items()}
    carried = {name: given.get(CARRIED + name, old) for name, old in program.carried.weights.items()}
    return dataclasses.replace(
        program, weights=weights, carried=dataclasses.replace(program.carried, weights=carried)
    )


def reloaded(program: Program, given: Mapping[str, Tensor]) -> Program:
    """As `with_entries`. A state dict says neither how its weights were rewritten nor what they lost."""
    result, originals, own = with_entries(program, given), program.originals, entries(program)
    if any(own[key].is_meta or not torch.equal(x.to(own[key].device), own[key]) for key, x in given.items()):
        result.metadata.losses = {}
        if originals is not None and (originals.tensors or originals.changes):
            result.originals = None
    return result


def formats_of(program: Program) -> str:
    """A digest of the grids. Codes of one format have the shape and dtype of many another's."""
    readers = program.calls(ops.dequantize_weight, ops.dequantize)
    grids = sorted(f"{node.all_input_nodes[-1].target} {argument(node, 'grid')}" for node in readers)
    return hashlib.sha256(repr(grids).encode()).hexdigest()[:16]


def checked_entries(
    program: Program, device: torch.device, state: Mapping[str, object], prefix: str, formats: str | None
) -> dict[str, Tensor]:
    """Those of the program's entries that `state` has under `prefix`."""
    own = entries(program)
    found, given = {key: state[prefix + key] for key in own if prefix + key in state}, {}
    if found and formats not in (None, formats_of(program)):
        raise StateError.about("its codes are of other number formats")
    for key, new in found.items():
        old = own[key]
        if not isinstance(new, Tensor):
            raise StateError.about(f"{prefix}{key} is a {type(new).__name__}")
        is_castable = new.dtype is old.dtype or (new.is_floating_point() and old.is_floating_point())
        if new.shape != old.shape or not is_castable:
            raise StateError.about(
                f"{prefix}{key} is {new.dtype} of shape {tuple(new.shape)}, not {old.dtype} of shape {tuple(old.shape)}"
            )
        if new.is_meta and device.type != "meta":
            raise StateError.about(f"{prefix}{key} is on the meta device")
        given[key] = new
    return given


def keeping_ties(change: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """`change`, with one result for all the tensors that are the same memory."""
    results: dict[Hashable, tuple[Tensor, Tensor]] = {}

    def once(x: Tensor) -> Tensor:
        if (key := torch_api.storage_key(x)) not in results:
            results[key] = change(x), x  # while it is held, no other tensor gets its address
        return results[key][0]

    return once


def map_tied(change: Callable[[Tensor], Tensor], tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Each tensor changed. Those that were the same memory still are."""
    once = keeping_ties(lambda x: change(x.detach()))
    return {name: once(x) for name, x in tensors.items()}


def compute_dtypes(program: Program) -> set[torch.dtype]:
    """Those of the model's layers. Scales and tables may have others, whatever the model's type."""
    floats = {name: w.dtype for name, w in program.weights.items() if w.is_floating_point()}
    return (
        {argument(node, "dtype") for node in program.calls(ops.dequantize_weight)}
        or {
            floats[name] for name, origin in program.origins.items() if origin.is_parameter and name in floats
        }
        or set(floats.values())
    )


def has_training_mode(program: Program) -> bool:
    """Whether a freshly traced graph has an operator, such as dropout, that train() would change."""
    for node in program.graph.nodes:
        names = set(torch_api.parameter_names(node.target))
        if names & {"train", "training"} and all(argument(node, rate) for rate in names & {"p", "dropout"}):
            return True
    return False
