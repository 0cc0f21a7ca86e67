"""transformers' draft (MTP) layers, which lie in a model's files and are no part of its class."""

from __future__ import annotations

import contextlib
import copy
import re
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fxquant.compat import transformers_api

# The method of a model through which generate() gets its drafts.
HOOK = "_get_candidate_generator"
_SHARED = ("embed_tokens", "shared_head", "rotary_emb")
_LOADER = threading.Lock()


def is_declared(model: Any) -> bool:
    """Whether the model's config has draft layers of the kind that the library runs."""
    return bool(getattr(model.config.get_text_config(), "num_mtp_layers", None))


def keys_among(model: Any, keys: Iterable[str]) -> list[str]:
    """Those of the files' tensors that are the draft layers'. None are where the library cannot build these."""
    if (keys := list(keys)) and is_declared(model):
        with contextlib.suppress(Exception):
            return list(DraftModel(model).destinations(keys))
    return []


class DraftModel:
    """The draft layers of `model`, which may be quantized. Their `module` starts on the meta device."""

    def __init__(self, model: Any) -> None:
        from transformers.core_model_loading import WeightConverter
        from transformers.modeling_layers import MtpModel

        self._model = model
        cls = next(cls for cls in reversed(type(model).__mro__) if cls.__name__ == type(model).__name__)
        with torch.device("meta"):
            main = transformers_api.from_config(cls, copy.deepcopy(model.config), model.dtype)
        with contextlib.ExitStack() as stack:
            for context in MtpModel.get_init_context(model.dtype, False, False, None):
                stack.enter_context(context)
            self.module = MtpModel(main, main.config.get_text_config().num_mtp_layers).eval()
        conversions = self.module.get_weight_conversions(main)
        self._converters = [entry for entry in conversions if isinstance(entry, WeightConverter)]
        self._renamings = [entry for entry in conversions if not isinstance(entry, WeightConverter)]
        for name in _SHARED:
            setattr(self.module, name, None)
        self._names = set(self.module.state_dict())

    def _renamed(self, key: str, converters: list[Any]) -> str:
        from transformers.core_model_loading import rename_source_key

        return rename_source_key(key, self._renamings, converters)[0]

    def destinations(self, keys: Iterable[str]) -> dict[str, str]:
        """For each of the files' tensors that is the module's, its name there. Experts are stacked under one."""
        names = {key: self._renamed(key, self._converters) for key in keys}
        return {key: name for key, name in names.items() if name in self._names}

    def load(self, stored: Mapping[str, Tensor], device: torch.device) -> None:
        """`stored` is by the files' names. What it lacks stays on the meta device."""
        from transformers.core_model_loading import convert_and_load_state_dict_in_model
        from transformers.modeling_utils import LoadStateDictConfig

        tensors = {key: stored[key] for key in self.destinations(stored)}
        for name, _ in self._model.named_modules():
            key = f"{name}.weight"
            if any(re.search(pattern, key) for pattern in getattr(self._model, "_keys_shared_with_mtp", ())):
                tensors[key] = self._model.get_parameter(key).detach()
        config = LoadStateDictConfig(
            weight_mapping=[*self._renamings, *self._converters],
            device_map={"": device},
            dtype=self._model.dtype,
        )
        convert_and_load_state_dict_in_model(model=self.module, state_dict=tensors, load_config=config)
        self.module.requires_grad_(False)

    def as_stored(self, tensors: dict[str, Tensor], keys: Iterable[str]) -> dict[str, Tensor]:
        """The files' tensors of these names, from the module's."""
        self.module._weight_conversions = self._converters
        unstacked = transformers_api.checkpoint_names(self.module, tensors)
        return {key: unstacked[self._renamed(key, [])] for key in keys}

    def tied(self) -> nn.Module:
        """The module, with the model's own table of tokens, head and RoPE."""
        self.module.tie_with_main_model(self._model)
        return self.module


def candidate_generator(model: Any, draft: Callable[[], nn.Module], **arguments: Any) -> object:
    """What the `HOOK` of the model's class gives, with `draft()` for the layers that it would read from a folder."""
    from transformers.modeling_layers import MtpModel

    with _LOADER:
        own, read = vars(MtpModel)["from_pretrained"], MtpModel.from_pretrained

        def loader(main: nn.Module, *args: object, **kwargs: object) -> nn.Module:
            return draft() if main is model else read(main, *args, **kwargs)

        MtpModel.from_pretrained = staticmethod(loader)
        try:
            return getattr(type(model), HOOK)(model, **arguments)
        finally:
            MtpModel.from_pretrained = own
