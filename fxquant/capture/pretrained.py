"""Hugging Face models from a hub name or a folder."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from fxquant.errors import FxQuantError, LoadError, first_line

Name = str | os.PathLike[str]


@contextlib.contextmanager
def loading(name: Name, what: str) -> Iterator[str]:
    """Gives the name as transformers takes it, and turns that library's failures into ours."""
    import transformers

    path = Path(name).expanduser()
    is_local = path.exists() or path.is_absolute() or str(name).startswith(".") or len(path.parts) > 2
    if is_local and not path.is_dir():
        raise LoadError(
            f"{name} is not a folder. Pass a model's folder, or its name on the Hugging Face hub."
        )
    shows_progress = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        yield str(path) if is_local else str(name)
    except FxQuantError:
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise LoadError(
                f"{name} has Python code of its own. If you trust it, pass --trust-remote-code "
                "(in Python, trust_remote_code=True)."
            ) from error
        raise LoadError(
            f"Cannot load {what} from {str(name)!r} ({first_line(error)}). Check the folder or the hub name."
        ) from error
    finally:
        if shows_progress:
            transformers.logging.enable_progress_bar()


def load_config(name: Name, *, trust_remote_code: bool = False) -> Any:
    import transformers

    with loading(name, "a model") as source:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=trust_remote_code)
    if getattr(config, "quantization_config", None):
        raise LoadError(f"{name} is quantized already. Pass the float model.")
    return config


def model_class(name: Name, config: Any, *, trust_remote_code: bool = False) -> Any:
    """The class that the checkpoint was saved from, so that its head is kept."""
    import transformers
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    saved_as = (config.architectures or [""])[0]
    own = [ref for ref in getattr(config, "auto_map", {}).values() if str(ref).endswith(f".{saved_as}")]
    if own and trust_remote_code:
        return get_class_from_dynamic_module(own[0], str(name))
    known = getattr(transformers, saved_as, None) if saved_as else None
    if isinstance(known, type) and issubclass(known, transformers.PreTrainedModel):
        return known
    for classes in (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_MAPPING):
        if type(config) in classes:
            found = classes[type(config)]
            return found[0] if isinstance(found, tuple) else found
    raise LoadError(
        f"transformers has no class for {name}. If it has its own code, pass --trust-remote-code."
    )


def dtype_for(config: Any, dtype: str | torch.dtype) -> torch.dtype:
    """`dtype` is a type, its name, or "auto" for the checkpoint's own."""
    chosen = (config.dtype or torch.float32) if dtype == "auto" else dtype
    chosen = getattr(torch, chosen, None) if isinstance(chosen, str) else chosen
    if chosen not in (torch.float32, torch.bfloat16, torch.float16):
        raise LoadError(
            f"Cannot load a model as {dtype}; allowed values are auto, float32, bfloat16, float16."
        )
    return chosen


def skeleton(name: Name, dtype: str | torch.dtype = "auto", *, trust_remote_code: bool = False) -> Any:
    """The model on the meta device. Only its config is read."""
    config = load_config(name, trust_remote_code=trust_remote_code)
    with loading(name, "a model") as source, torch.device("meta"):
        cls = model_class(source, config, trust_remote_code=trust_remote_code)
        return cls._from_config(config, dtype=dtype_for(config, dtype)).eval()


def load(name: Name, dtype: str | torch.dtype = "auto", *, trust_remote_code: bool = False) -> Any:
    config = load_config(name, trust_remote_code=trust_remote_code)
    with loading(name, "a model") as source:
        cls = model_class(source, config, trust_remote_code=trust_remote_code)
        return cls.from_pretrained(source, config=config, dtype=dtype_for(config, dtype))
