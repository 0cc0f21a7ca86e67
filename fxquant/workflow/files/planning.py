"""The table of a model's layers from its files, settled as any other."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import NoReturn

from torch import nn

from fxquant.analysis.name_guesses import Guess, guess_matrices, has_transposed_layers
from fxquant.analysis.planning import settle
from fxquant.analysis.rules import matches, quantizes_towers
from fxquant.backends.checkpoints import serving
from fxquant.backends.checkpoints.schemes import is_nvfp4, scheme_of
from fxquant.compat.transformers_api import Destination, destinations
from fxquant.config.fields import class_name
from fxquant.config.model import Config
from fxquant.errors import ConfigError
from fxquant.ir.layers import Layer
from fxquant.ir.program import Event
from fxquant.ir.signature import TensorType
from fxquant.ir.table import ActivationType, LayerEntry, LayerTable
from fxquant.models.float_model import module_classes
from fxquant.workflow.files.reading import ModelFiles

_STEP = "roles"
_ANNOUNCED_SHARE = 0.01  # of the weights


class NeedsModelError(ConfigError):
    """A config that cannot be carried out on the files alone."""


def _refuse(cause: str, way_out: str) -> NoReturn:
    raise NeedsModelError(f"From file to file the model is never run, but {cause}. {way_out}.")


def check_config(config: Config) -> None:
    for algorithm in config.algorithms:
        if algorithm.needs_data or algorithm.is_rewrite:
            needed = "data" if algorithm.needs_data else "its graph"
            _refuse(f"{algorithm.name} needs {needed}", "Leave it out")
    if config.kv_cache_quant_config:
        _refuse("a KV cache's scales need data", "Leave kv_cache unset")
    if quantizes_towers(config):
        _refuse(
            "only the model shows what its towers' layers are", "Leave tower unset, or name them in a rule"
        )


class FilePlan:
    """`table` has an entry for each matrix, under its name in the files. An expert's is a layer of its own."""

    def __init__(self, files: ModelFiles, config: Config) -> None:
        self.files, shapes = files, files.float_shapes
        self.loaded_as = {} if files.outline is None else destinations(files.outline, files.weights)
        self.table = LayerTable([], [], _module_classes(files, self.loaded_as), files.metadata, files.carried)
        self._is_transposed = has_transposed_layers(shapes)
        self.guesses = {
            name: self._checked(name, x, config) for name, x in guess_matrices(shapes, files.config).items()
        }
        for name, guess in self.guesses.items():
            if guess.kind:
                self._add(name, guess, shapes)
        self.table.is_causal_lm = "CausalLM" in (files.metadata.hf_class or "")
        settle(self.table, config).events[:0] = self._events()
        self._check_plans()

    def _events(self) -> Iterator[Event]:
        yield Event(
            _STEP, "note", "the model", "never built: roles follow from names, shapes and config.json"
        )
        for name, guess in self.guesses.items():
            detail = guess.reason if guess.kind else f"stays float: {guess.reason}"
            yield Event(_STEP, "note" if guess.kind else "skipped", name.removesuffix(".weight"), detail)
        left = sum(self.files.nbytes(name) for name, guess in self.guesses.items() if not guess.kind)
        if (share := left / sum(map(self.files.nbytes, self.files.weights))) > _ANNOUNCED_SHARE:
            detail = "they stay float, as they were not taken for layers; the report says why"
            yield Event(_STEP, "fallback", f"{share:.0%} of the weights", detail)

    def _checked(self, name: str, guess: Guess, config: Config) -> Guess:
        if guess.needs_rule:
            module = name.removesuffix(".weight")
            if not any(matches(pattern, module) for pattern in config.layer_quant_config):
                return Guess(guess.reason)
            guess = guess._replace(reason="a layer, as a rule names it")
        if guess.kind and self.files.outline is not None:
            place = self.loaded_as.get(name)
            if place is None or (place.is_converted and guess.kind != "experts"):
                return Guess(f"{type(self.files.outline).__name__} does not load it as it is")
        return guess

    def _add(self, name: str, guess: Guess, shapes: dict[str, tuple[int, ...]]) -> None:
        assert guess.kind is not None
        module, shape, dtype = name.removesuffix(".weight"), shapes[name], self.files.dtype
        torch_class = class_name(nn.Embedding if guess.kind == "embedding" else nn.Linear)
        guessed = "transformers.pytorch_utils.Conv1D" if self._is_transposed else torch_class
        classes = self.table.module_classes[module] = self.table.module_classes[module] or (guessed,)
        x, output = (ActivationType((None, None, shape[side]), dtype) for side in (1, 0))
        entry = LayerEntry(
            Layer(module, guess.kind, guess.role),
            (*classes, torch_class),
            TensorType((1, *shape) if guess.kind == "experts" else shape, dtype),
            () if guess.kind == "embedding" else (x,),
            output,
            has_bias=f"{module}.bias" in shapes,
            reads=guess.reads,
            reads_residual=guess.reads_residual,
            is_guessed=True,
        )
        self.table.layers.append(entry)

    def _check_plans(self) -> None:
        for entry in self.table.quantized:
            if any(x and (is_nvfp4(x.grid) or not x.is_dynamic) for x in scheme_of(entry)[1:]):
                _refuse(
                    f"the activations of {entry.name} need data", "Choose a weight-only or dynamic scheme"
                )
            if entry.plan.bias:
                _refuse(f"the bias of {entry.name} would be rounded", "Remove the rule for biases")

    def batches(self) -> list[LayerTable]:
        """The quantized matrices as linear layers, with those together that share a scale."""
        linear = LayerTable([_as_linear(entry) for entry in self.table.layers])
        serving.share_scales(linear, serving.has_tensor_wide_scale)  # servers fuse an expert's matrices too
        groups: dict[str, list[LayerEntry]] = {}
        for entry in linear.quantized:
            groups.setdefault(entry.scale_group or entry.name, []).append(entry)
        return [LayerTable(entries) for entries in groups.values()]


def _as_linear(entry: LayerEntry) -> LayerEntry:
    if entry.layer.kind != "experts" or entry.plan.weight is None:
        return entry
    assert entry.weight is not None
    weight = dataclasses.replace(entry.plan.weight, grid=entry.plan.weight.grid.of_one_expert())
    return dataclasses.replace(
        entry,
        layer=Layer(entry.name, "linear"),
        weight=entry.weight._replace(shape=entry.weight.shape[1:]),
        plan=dataclasses.replace(entry.plan, weight=weight),
    )


def _module_classes(files: ModelFiles, loaded_as: Mapping[str, Destination]) -> dict[str, tuple[str, ...]]:
    """Of the modules that own tensors, by the files' names; empty where they are not known."""
    known = {} if files.outline is None else module_classes(files.outline)
    classes = {"": known.get("", ()), "lm_head": ()}  # users exclude a tied head, which is in no file
    classes |= {name.rpartition(".")[0]: () for name in files.weights}
    for name, place in loaded_as.items():
        if not place.is_converted:
            classes[name.rpartition(".")[0]] = known[place.name.rpartition(".")[0]]
    return classes
