"""sentence-transformers. Its models are chains of modules that pass on one dictionary of features.

The chain stays Python, as the features depend on the call. The transformer in it is one region.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import re
import tempfile
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor, nn

from fxquant.compat.sentence_transformers_api import transformer_around
from fxquant.config.fields import JsonObject, class_name, find_subclass
from fxquant.ir.metadata import Metadata
from fxquant.ir.program import Program
from fxquant.libraries.base import Library, Preprocess
from fxquant.models import hugging_face, side_files

if TYPE_CHECKING:
    from sentence_transformers.base.model import BaseModel
    from sentence_transformers.base.modules import Transformer

Base = TypeVar("Base")

_PACKAGE = "sentence_transformers."
_MODULES, _SETTINGS, _CONFIG = "modules.json", "config_sentence_transformers.json", "config.json"
# The arguments of the models' constructors that they keep under the same names.
_SETTING_NAMES = (
    "prompts",
    "default_prompt_name",
    "similarity_fn_name",
    "truncate_dim",
    "max_active_dims",
    "activation_fn",
    "keep_in_fp32_modules",
)
_EXAMPLE = ["A short text.", "A longer one, so that the first is padded."]


class SentenceTransformers(Library):
    name = "sentence-transformers"
    base_class = ("sentence_transformers.base.model", "BaseModel")

    def example(self, model: BaseModel) -> object:
        return _batch(model, _EXAMPLE) if self.modality(model) else None

    def modality(self, model: BaseModel) -> str | None:
        return "text" if "text" in model.modalities else None

    def preprocess(self, model: BaseModel) -> Preprocess:
        return lambda sample: [_batch(model, [sample])]

    def keeps_python(self, model: BaseModel) -> bool:
        return True

    def describe(self, model: BaseModel, metadata: Metadata) -> Metadata:
        facts = super().describe(model, hugging_face.describe(model.transformers_model, metadata))
        return dataclasses.replace(facts, in_embedder=True)

    def blueprint(self, model: BaseModel) -> JsonObject:
        return {"class": class_name(type(model)), "dtype": str(model.dtype)}

    def files(self, model: BaseModel) -> dict[str, bytes]:
        """Those of the library's own `save`, but for the weights and the model card."""
        with tempfile.TemporaryDirectory() as name:
            _write(model, Path(name))
            return side_files.read(Path(name))

    def build(self, program: Program) -> BaseModel:
        from sentence_transformers.base.model import BaseModel

        blueprint = program.metadata.blueprint or {}
        cls = _own_class(blueprint["class"], BaseModel)
        entries, stored = (json.loads(program.carried.files[name]) for name in (_MODULES, _SETTINGS))
        settings = {name: stored[name] for name in _SETTING_NAMES if name in stored}
        if "activation_fn" in settings:
            settings["activation_fn"] = _activation(settings["activation_fn"])
        modules = OrderedDict((entry["name"], _module(entry, program)) for entry in entries)
        model = cls(modules=modules, device="meta", local_files_only=True, **settings)
        model.module_kwargs = {entry["name"]: entry["kwargs"] for entry in entries}
        return model.to(vars(torch)[blueprint["dtype"].removeprefix("torch.")])


def _batch(model: BaseModel, samples: Sequence[object]) -> tuple[dict[str, object]]:
    prompt = model.prompts.get(model.default_prompt_name)
    features = model.preprocess(list(samples), prompt=prompt)
    return ({name: x.to(model.device) if isinstance(x, Tensor) else x for name, x in features.items()},)


def _write(model: BaseModel, folder: Path) -> None:
    from sentence_transformers.base.modules import Dense, Transformer

    def dump(name: str, content: object) -> None:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")

    entries = []
    for index, (name, module) in enumerate(model.named_children()):
        is_root = not index and isinstance(module, Transformer)
        path = "" if is_root else f"{index}_{type(module).__name__}"
        kwargs = (model.module_kwargs or {}).get(name, [])
        entries.append(
            {"idx": index, "name": name, "path": path, "type": class_name(type(module)), "kwargs": kwargs}
        )
        if is_root:
            module.processor.save_pretrained(folder)
            dump(module.config_file_name, module.get_config_dict() | {"do_lower_case": module.do_lower_case})
        elif _is_own(type(module)) and module.config_file_name == _CONFIG:
            config = module.get_config_dict()
            if isinstance(module, Dense):
                config["activation_function"] = _activation_name(module.activation_function)
            dump(f"{path}/{_CONFIG}", config)
    settings = {name: getattr(model, name) for name in _SETTING_NAMES if hasattr(model, name)}
    if "activation_fn" in settings:
        settings["activation_fn"] = _activation_name(model.activation_fn)
    dump(_MODULES, entries)
    dump(_SETTINGS, {"model_type": model.model_type, **settings})


def _module(entry: Mapping[str, str], program: Program) -> nn.Module:
    from sentence_transformers.base.modules import Dense, InputModule, Module, Transformer

    cls = _own_class(entry["type"], Module)
    if issubclass(cls, Transformer) and not entry["path"]:
        return _transformer(cls, program)
    if issubclass(cls, InputModule):  # their constructors read files and import classes
        raise TypeError(f"its {cls.__name__} module is not built from a config")
    config = json.loads(program.carried.files[f"{entry['path']}/{_CONFIG}"])
    if issubclass(cls, Dense):
        config["activation_function"] = _activation(config["activation_function"])
    with torch.device("meta"):
        return cls(**config)


def _transformer(cls: type[Transformer], program: Program) -> Transformer:
    model = hugging_face.built_from(program)
    kinds = (*side_files.TOKENIZER, *side_files.PROCESSOR, cls.config_file_name)
    with tempfile.TemporaryDirectory() as folder:
        for name, content in program.carried.files.items():
            if side_files.is_of(name, kinds):
                Path(folder, name).parent.mkdir(exist_ok=True)
                Path(folder, name).write_bytes(content)
        model.config.save_pretrained(folder)
        stored = cls.load_config(folder, local_files_only=True)
        options = {name: stored[name] for name in (*cls.config_keys, "do_lower_case") if name in stored}
        for call in options["modality_config"].values():
            if not re.fullmatch(r"forward|get_\w+_features", call["method"]):
                raise TypeError(f"it would call the transformer's {call['method']!r}")
        options["processor_kwargs"] = {"trust_remote_code": False, "local_files_only": True}
        return transformer_around(model, cls, folder, options)


def _is_own(cls: type) -> bool:
    return cls.__module__.startswith(_PACKAGE)


def _own_class(name: str, base: type[Base]) -> type[Base]:
    """By its last name, as the library moves its classes between versions."""
    cls = find_subclass(base, name.rpartition(".")[2])
    if not (name.startswith(_PACKAGE) and cls and _is_own(cls)):
        raise TypeError(f"{name!r} is not part of sentence-transformers")
    return cls


def _activation_name(activation: object) -> str:
    """The library saves only the class. With arguments that this would lose, it is a name that no loader takes."""
    name = class_name(type(activation))
    with contextlib.suppress(TypeError):
        if repr(_activation(name)) == repr(activation):
            return name
    return f"{name}(...)"


def _activation(name: str) -> nn.Module:
    short = name.rpartition(".")[2]
    cls = getattr(nn, short, None) if short in (*nn.modules.activation.__all__, "Identity") else None
    if cls is None or class_name(cls) != name:
        raise TypeError(f"{name!r} is none of torch.nn's activations with its default arguments")
    return cls()
