"""Models and tokenizers from a hub name or a folder."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import fxquant as fq
from fxquant.backends.saved import is_saved_model
from fxquant.errors import LoadError, first_line


def _from_pretrained(loader: str, name: str, what: str, **options: Any) -> Any:
    import transformers

    transformers.logging.disable_progress_bar()
    if not Path(name).is_dir() and (
        Path(name).exists() or name.startswith((".", "/", "~")) or name.count("/") > 1
    ):
        raise LoadError(
            f"{name} is not a folder. Pass a model's folder, or its name on the Hugging Face hub."
        )
    try:
        return getattr(transformers, loader).from_pretrained(name, **options)
    except Exception as error:
        raise LoadError(
            f"Cannot load {what} from {name!r} ({first_line(error)}). Pass the folder or hub name of a causal "
            "language model; other models are quantized from Python, with fq.quantize."
        ) from error


def load_float(name: str, dtype: str = "float32", trust_remote_code: bool = False) -> Any:
    if is_saved_model(name):
        raise LoadError(f"{name} is quantized already. Pass the float model.")
    options = {"dtype": dtype, "trust_remote_code": trust_remote_code}
    model = _from_pretrained("AutoModelForCausalLM", name, "a model", **options)
    if not getattr(model.config, "is_decoder", True) and model.config.architectures not in (
        None,
        [type(model).__name__],
    ):
        raise LoadError(f"{name} is no causal language model. Quantize it from Python, with fq.quantize.")
    return model


def load_tokenizer(name: str, trust_remote_code: bool = False) -> Any:
    return _from_pretrained("AutoTokenizer", name, "a tokenizer", trust_remote_code=trust_remote_code)


def load_language_model(name: str, trust_remote_code: bool = False) -> Any:
    """A saved quantized model, or a float one."""
    if not is_saved_model(name):
        return load_float(name, trust_remote_code=trust_remote_code)
    model = fq.load(name)
    if not model.program.signature.is_causal_lm:
        raise LoadError(f"{name} is no causal language model. Use it from Python, with fq.load.")
    return model


def tokenizer_for(name: str, model: Any, trust_remote_code: bool = False) -> Any:
    """A saved model's tokenizer is beside it, or else where the model came from."""
    has_own = not is_saved_model(name) or any(Path(name).glob("tokenizer*"))
    return load_tokenizer(name if has_own else source_of(name, model), trust_remote_code)


def source_of(name: str, model: Any) -> str:
    source = model.program.metadata.get("source")
    if not source:
        raise LoadError(
            f"{name} does not say which model it came from. Save it with its tokenizer, and pass --reference."
        )
    return str(source)


def fitting_length(model: Any, length: int) -> int:
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return min(length, limit) if isinstance(limit, int) and limit > 0 else length
