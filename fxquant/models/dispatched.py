"""Models that accelerate has spread over devices, or offloaded to the CPU or to disk."""

from __future__ import annotations

import contextlib
import copy

import torch
from torch import Tensor, nn

from fxquant.runs.paging import Scratch

# What accelerate sets on the instances that it dispatches, beside wrappers of their methods.
_ADDED = ("_hf_hook", "_old_forward", "hf_device_map")
_WRAPPED = ("forward", "to", "cuda", "npu", "xpu", "mlu", "musa", "sdaa")


def is_dispatched(model: object) -> bool:
    return isinstance(model, nn.Module) and any("_hf_hook" in vars(module) for module in model.modules())


def execution_device(model: nn.Module) -> torch.device:
    """The first device that the model computes on."""
    for module in model.modules():
        hook = vars(module).get("_hf_hook")
        for own in getattr(hook, "hooks", [hook]):
            if (device := getattr(own, "execution_device", None)) is not None:
                return torch.device(device)
    return torch.device("cpu")


def gathered(model: nn.Module, scratch: Scratch) -> nn.Module:
    """A copy with no hooks, whose weights are on the CPU or in `scratch`. The model is left as it was."""
    plain = _Gatherer(scratch).copy_of(model)
    # Offloading gives each half of a tie a tensor of its own.
    for name, source in getattr(model, "all_tied_weights_keys", {}).items():
        if torch.equal(plain.get_parameter(name), plain.get_parameter(source)):
            owner, _, attribute = name.rpartition(".")
            setattr(plain.get_submodule(owner), attribute, plain.get_parameter(source))
    return plain


class _Gatherer:
    def __init__(self, scratch: Scratch) -> None:
        self.scratch = scratch
        self.modules: dict[nn.Module, nn.Module] = {}
        self.resident: dict[Tensor, Tensor] = {}

    def copy_of(self, module: nn.Module) -> nn.Module:
        from accelerate.utils import align_module_device, has_offloaded_params

        if module in self.modules:
            return self.modules[module]
        plain = self.modules[module] = copy.copy(module)
        state = vars(plain)
        added = (*_ADDED, *_WRAPPED) if "_hf_hook" in state else _ADDED
        for name in added:
            state.pop(name, None)
        stays = {tensor for tensor in (*module.parameters(), *module.buffers()) if not tensor.is_meta}
        with align_module_device(module, "cpu") if has_offloaded_params(module) else contextlib.nullcontext():
            for kind in ("_parameters", "_buffers"):
                tensors = vars(module)[kind].items()
                state[kind] = {name: x if x is None else self._tensor(x, x in stays) for name, x in tensors}
            state["_modules"] = {
                name: child if child is None else self.copy_of(child)
                for name, child in module._modules.items()
            }
        return plain

    def _tensor(self, tensor: Tensor, is_resident: bool) -> Tensor:
        if tensor in self.resident:
            return self.resident[tensor]
        value = tensor.detach() if is_resident and tensor.is_cpu else self.scratch.keep(tensor.detach())
        value = nn.Parameter(value, requires_grad=False) if isinstance(tensor, nn.Parameter) else value
        if is_resident:
            self.resident[tensor] = value
        return value
