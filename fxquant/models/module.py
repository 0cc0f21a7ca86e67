"""A program as a module that is called like the model it came from."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, Self

import torch
from torch import Tensor, nn

from fxquant.compat import torch_api
from fxquant.errors import FxQuantError, InputError, RunError, first_line, warn
from fxquant.ir import pickling, placement  # noqa: F401 (pickling makes programs picklable)
from fxquant.ir.metadata import Metadata
from fxquant.ir.program import Program
from fxquant.ir.standard_ops import standard_program
from fxquant.models import calls, hugging_face, module_state, padding
from fxquant.models.frozen_source import FrozenSource
from fxquant.models.quantized import QuantizedModel

RUN = "_fxquant_run"  # the attribute of a module that runs a program without having it as a child
KEEPS_OUR_OPERATORS = ContextVar("keeps_our_operators", default=False)  # while fxquant itself traces a model


@torch_api.at_trace_time
def _warn_of_simulation() -> None:
    backend = torch_api.tracing_inductor()
    if backend is not None and not vars(backend).setdefault("fxquant_has_warned", False):
        vars(backend)["fxquant_has_warned"] = True
        warn(
            "torch.compile's default backend only simulates a converted model, and is slower than the float one. "
            "Call fq.lower(quantized) for real kernels, or pass backend='fxquant'."
        )


@torch_api.constant_to_dynamo
def _wants_standard_operators() -> bool:
    return not KEEPS_OUR_OPERATORS.get()


def _standard_graph(run: ProgramModule) -> Callable[..., Sequence[Any]]:
    """Dynamo can build no module, but it finds one that was put in place while it traced."""
    if not torch.compiler.is_dynamo_compiling():
        return _standard_module(run).forward
    _keep_standard_module(run)
    return run.standard_module.forward


@torch_api.constant_to_dynamo
def _keep_standard_module(run: ProgramModule) -> None:
    vars(run)["standard_module"] = _standard_module(run)


def _standard_module(run: ProgramModule) -> nn.Module:
    with torch_api.outside_tracing():
        module = standard_program(run.program).to_graph_module()
        # Export takes a plain tensor for a constant, and would look for a parameter in the model.
        vars(module).update(
            {name: weight.detach() for name, weight in module.named_parameters(recurse=False)}
        )
        module._parameters.clear()
        return module


class ProgramModule(QuantizedModel):
    """Takes ownership of `program`. It is for inference: its weights take no gradients.

    Its tensors may be another model's too, so nn.Module's methods replace them, and never write to them.
    """

    source: FrozenSource | None = None  # only a lowered model has one
    hides_parameters = False

    def __init__(self, program: Program) -> None:
        super().__init__()
        self.program = program
        self.graph_module = program.to_graph_module()
        if (config := hugging_face.config_of(program)) is not None:
            self.config = config
        self.eval()

    @property
    def device(self) -> torch.device:
        return self.program.device if self.source is None else self.source.device

    @functools.cached_property
    def standard_module(self) -> nn.Module:
        """The graph for a strict torch.export."""
        return _standard_module(self)

    def forward(self, *args: object, **kwargs: object) -> Any:
        if self._is_idle_mask(kwargs.get("attention_mask")):
            del kwargs["attention_mask"]
        return calls.call(self.program.signature, self.run_graph, args, kwargs)

    def _is_idle_mask(self, mask: object) -> bool:
        """A speech pipeline passes one of ones, which in transformers is the same as none."""
        if not isinstance(mask, Tensor) or "attention_mask" in self.program.signature.arguments:
            return False
        return self.program.metadata.hf_class is not None and bool(mask.eq(1).all())

    def run_graph(self, inputs: Sequence[Tensor]) -> Sequence[Any]:
        if self.source is None and torch.compiler.is_exporting() and _wants_standard_operators():
            return _standard_graph(self)(*inputs)
        if not torch.compiler.is_dynamo_compiling():
            inputs = placement.inputs_on(inputs, self.device)
        elif self.source is None:
            _warn_of_simulation()
        try:
            with torch.no_grad():
                return self.graph_module.forward(*inputs)
        except InputError as error:
            raise RunError(*error.args) from error
        except (RuntimeError, IndexError) as error:
            if isinstance(error, FxQuantError):
                raise
            signature = self.program.signature
            entries = zip(signature.split_state(signature.inputs)[0], inputs, strict=False)
            shapes = ", ".join(f"{entry.name} {tuple(tensor.shape)}" for entry, tensor in entries)
            raise RunError(
                f"The model cannot run on {shapes}: {first_line(error)}. Check the sizes and the range of any ids."
            ) from error

    def unpadded_inputs(self, args: Sequence[object], kwargs: dict[str, object]) -> padding.Unpadded:
        """A calibration batch as one or more sets of graph inputs with no padding in them."""
        signature = self.program.signature
        naming = calls.name_file_inputs if signature.is_file else calls.name_arguments
        named = naming(signature.positional, args, kwargs)
        if "labels" not in signature.arguments:
            named = hugging_face.without_labels(named, getattr(self, "config", None))
        given = {name for name, value in named.items() if value is not None}
        return padding.remove_padding(self.program, signature.inputs, calls.bind(signature, (), named), given)

    def set_source(self, source: FrozenSource) -> Self:
        """Marks the model as lowered. What is left of the weights in its graph is then no part of its state."""
        self.source = source
        vars(self)["graph_module"] = self._modules.pop("graph_module")
        return self

    def frozen_program(self) -> Program:
        """The program from before lowering, if there was any."""
        return self.program if self.source is None else self.source.program()

    @property
    def outline(self) -> Program:
        """`frozen_program`, for questions that need no values."""
        return self.program if self.source is None else self.source.outline

    def hide_parameters(self) -> Self:
        """Makes the weights buffers: a model reads its dtype off its first parameter, which must not be a scale."""
        self.hides_parameters = True
        self.graph_module._buffers.update(self.graph_module._parameters)
        self.graph_module._parameters.clear()
        return self

    def extra_repr(self) -> str:
        return "" if self.source is None else "\n".join(map(repr, self.program.modules.values()))

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        yield from super().named_parameters(*args, **kwargs)
        if self.source is not None:
            yield "empty", self.anchor()

    def anchor(self) -> nn.Parameter:
        """An empty one. Callers ask the first parameter for a model's device and dtype."""
        dtype = min(module_state.compute_dtypes(self.outline), key=str, default=None)
        return nn.Parameter(torch.empty(0, dtype=dtype, device=self.device), requires_grad=False)

    def read_weight(self, name: str) -> Tensor:
        """One of the frozen program's. It may be shared, and must not be written to."""
        return (
            self.program.weights[name] if self.source is None else self.source.readers[name]().to(self.device)
        )

    def check_mode(self, is_training: bool) -> None:
        if is_training and self.program.metadata.has_training_mode:
            raise InputError(
                "This model has dropout or batch norm, and its graph was traced in eval mode. Call train() only "
                "on the modules that you train, or use QuantizationMode.eager_mode."
            )

    def train(self, mode: bool = True) -> Self:
        self.check_mode(mode)
        return super().train(mode)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        if requires_grad:
            raise InputError(
                "A graph's weights take no gradients. Train the float model, and quantize it again."
            )
        return super().requires_grad_(False)

    def check_change(self, change: Callable[[Tensor], Tensor]) -> None:
        """Refuses what `to`, `half` or their like would do to each tensor, if the model cannot follow."""
        probes = [
            torch.zeros(1, dtype=dtype, device=self.device)
            for dtype in module_state.compute_dtypes(self.outline)
        ]
        changed = [(probe, change(probe)) for probe in probes]
        if any(new.dtype is not old.dtype for old, new in changed):
            raise InputError("A graph's dtypes are fixed. Convert the float model before you quantize it.")
        if self.source is not None and any(new is not old for old, new in changed):
            raise InputError(
                f"A lowered model's weights are packed for {self.device}, and stay there. Move the converted "
                "model, and lower that."
            )

    def _apply(self, change: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def moved(weight: Tensor) -> Tensor:
            new = change(weight)
            new = new if new.dtype is weight.dtype else weight.to(new.device)
            return new.contiguous() if weight.is_contiguous() else new

        self.check_change(change)
        if self.source is None and recurse:
            self._set_weights(module_state.map_tied(moved, self.program.weights))
        return self

    def _set_weights(self, weights: Mapping[str, Tensor]) -> None:
        device = self.device
        self.program.weights = {
            name: nn.Parameter(w.detach(), requires_grad=False) for name, w in weights.items()
        }
        for name, weight in self.program.weights.items():
            self.graph_module._parameters[name] = weight  # type: ignore[assignment]
        if self.hides_parameters:
            self.hide_parameters()
        self._forget_derived()
        if self.device != device:
            placement.name_device(self.program.graph, [self.graph_module], self.device)

    def _derived(self) -> list[str]:
        """The attributes that subclasses have worked out from the program."""
        return [
            name
            for name in vars(self)
            if isinstance(getattr(type(self), name, None), functools.cached_property)
        ]

    def _forget_derived(self) -> None:
        for name in self._derived():
            del vars(self)[name]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for key, tensor in module_state.entries(self.frozen_program()).items():
            destination[prefix + key] = tensor.detach()
        if hasattr(destination, "_metadata"):
            destination._metadata[prefix[:-1]]["formats"] = module_state.formats_of(self.outline)

    def check_state(self, state_dict: Mapping[str, object], prefix: str, strict: bool) -> None:
        """Refuses a state dict that does not fit. PyTorch would first load as much of it as does."""
        formats = getattr(state_dict, "_metadata", {}).get(prefix[:-1], {}).get("formats")
        given = module_state.checked_entries(self.outline, self.device, state_dict, prefix, formats)
        if strict and (missing := [key for key in module_state.entries(self.outline) if key not in given]):
            raise module_state.StateError.about(f"it lacks {prefix}{missing[0]} ({len(missing)} in all)")
        if strict and (strays := self._strays(state_dict, prefix)):
            raise module_state.StateError.about(f"the model has no {strays[0]} ({len(strays)} in all)")

    def load_state_dict(
        self, state_dict: Mapping[str, object], strict: bool = True, assign: bool = False
    ) -> object:
        self.check_state(state_dict, "", strict)
        return super().load_state_dict(state_dict, strict, assign)

    def _strays(self, state_dict: Mapping[str, object], prefix: str) -> list[str]:
        own = module_state.entries(self.outline)
        added = {*self._modules, *self._parameters, *self._buffers} - {"graph_module"}
        keys = [key.removeprefix(prefix) for key in state_dict if key.startswith(prefix)]
        return [prefix + key for key in keys if key not in own and key.partition(".")[0] not in added]

    def _load_from_state_dict(
        self,
        state_dict: dict[str, object],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """This is what a parent module calls too."""
        super()._load_from_state_dict(state_dict, prefix, local_metadata, False, [], [], error_msgs)
        given = module_state.checked_entries(
            self.outline, self.device, state_dict, prefix, local_metadata.get("formats")
        )
        own, strays = module_state.entries(self.outline), self._strays(state_dict, prefix)
        missing_keys += [prefix + key for key in own if key not in given]
        unexpected_keys += strays
        if given:
            self._load(given, assigns=local_metadata.get("assign_to_params_buffers", False))
        if self.source is None:  # PyTorch goes on to the graph module, where each weight now meets itself
            for key in strays:
                del state_dict[key]
            state_dict |= {prefix + key: tensor for key, tensor in module_state.entries(self.program).items()}

    def _load(self, given: Mapping[str, Tensor], assigns: bool) -> None:
        own, device = module_state.entries(self.outline), self.device
        given = given if assigns else module_state.map_tied(torch.clone, given)
        given = {key: new.to(own[key].dtype) for key, new in given.items()}
        if device.type != "meta":
            graph = {key: new for key, new in given.items() if key.startswith(module_state.WEIGHTS)}
            given |= module_state.map_tied(lambda new: new.to(device).contiguous(), graph)
        program = module_state.reloaded(self.frozen_program(), given)
        if self.source is None:
            self.program.carried, self.program.originals = program.carried, program.originals
            return self._set_weights(program.weights)
        self.program.metadata.losses = program.metadata.losses
        lowered = self.source.lower(program)
        lowered.program.metadata = self.program.metadata
        vars(self).update(program=lowered.program, graph_module=lowered.graph_module, source=lowered.source)
        return self._forget_derived()

    def __getstate__(self) -> dict[str, Any]:
        """What the user may have set or added."""
        rebuilt = {"program", "graph_module", "source", *self._derived()}
        kept = {name: value for name, value in super().__getstate__().items() if name not in rebuilt}
        return kept | {
            "_modules": {name: child for name, child in self._modules.items() if name not in rebuilt}
        }

    def __setstate__(self, kept: dict[str, Any]) -> None:
        super().__setstate__(kept | {"_modules": self._modules | kept["_modules"]})
        if self.hides_parameters:
            self.hide_parameters()

    def __reduce__(self) -> tuple[object, ...]:
        """A lowered model is lowered again when it is read, for the CPU that reads it."""
        lower = None if self.source is None else self.source.lower
        return _rebuild, (self.frozen_program(), lower, self.program.metadata), self.__getstate__()

    def _like(self, program: Program) -> Self:
        other = type(self)(program)
        return other if self.source is None else other.set_source(self.source)

    def _shallow_program(self) -> Program:
        """Nothing ever changes a lowered program's kernels, so its copies share them."""
        if self.source is None:
            return self.program.copy()
        return dataclasses.replace(
            dataclasses.replace(self.program, modules={}).copy(), modules=self.program.modules
        )

    def __copy__(self) -> Self:
        other = self._like(self._shallow_program())
        other.__setstate__(self.__getstate__())
        return other

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        program = self._shallow_program()
        if self.source is None:
            # One for the whole copy, since a tied weight may be in two programs.
            clone: Any = memo.setdefault(
                id(ProgramModule.__deepcopy__), module_state.keeping_ties(torch.clone)
            )
            program = module_state.with_entries(
                program, module_state.map_tied(clone, module_state.entries(program))
            )
        other = self._like(program)
        memo |= {id(self): other, id(self.program): program, id(self.graph_module): other.graph_module}
        other.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return other


def program_modules(model: nn.Module) -> Iterator[ProgramModule]:
    """The model itself if it is one, and those that its parts run."""
    runs = (vars(module).get(RUN, module) for module in model.modules())
    return (run for run in runs if isinstance(run, ProgramModule))


def is_lowered(model: nn.Module) -> bool:
    """Whether it, or any part of it, runs on kernels."""
    return any(run.program.metadata.is_lowered for run in program_modules(model))


def _rebuild(
    program: Program, lower: Callable[[Program], ProgramModule] | None, metadata: Metadata
) -> ProgramModule:
    from fxquant.models import as_module

    module: ProgramModule = (lower or as_module)(program)
    module.program.metadata = metadata
    return module
