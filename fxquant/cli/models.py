"""A model with its processor, from a hub name, a float model's folder or a saved one."""

from __future__ import annotations

import contextlib
import functools
import inspect
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import fxquant as fq
from fxquant.backends.saved import is_saved_model
from fxquant.data import Expected, Modality
from fxquant.errors import LoadError, require, warn
from fxquant.models import hugging_face, pretrained, shards
from fxquant.runs.paging import Scratch

_MODALITIES: dict[str, Modality] = {
    "input_ids": "text",
    "pixel_values": "pictures",
    "input_features": "sound",
    "input_values": "sound",
}
_PROCESSOR_FILES = ("tokenizer*", "*processor_config.json")
_NEW_TOKENS = 64
_LARGE_MODEL = 500_000_000  # parameters


@dataclass
class Subject:
    """The weights and the processor are read on first use, so that bad data is refused before the long wait."""

    name: str
    outline: Any  # has the model's config and call: a float model on the meta device, or the saved model
    load: Callable[[], Any]
    trust_remote_code: bool = False

    @functools.cached_property
    def model(self) -> Any:
        return self.load()

    @property
    def is_quantized(self) -> bool:
        return hasattr(self.outline, "program")

    @property
    def config(self) -> Any:
        if not hasattr(self.outline, "config"):
            raise LoadError(
                f"{self.name} was no transformers model, so it has no processor. Give it .npy or .npz files, "
                "or use it from Python, with fq.load."
            )
        return self.outline.config

    @property
    def is_causal_lm(self) -> bool:
        if self.is_quantized:
            return self.outline.program.signature.is_causal_lm
        return hugging_face.is_causal_lm(self.outline)

    @property
    def class_name(self) -> str:
        return (
            (self.outline.program.metadata.hf_class or "")
            if self.is_quantized
            else type(self.outline).__name__
        )

    @property
    def is_ctc(self) -> bool:
        """Whether it hears a character in each frame of sound."""
        return self.class_name.endswith("ForCTC")

    @property
    def generates(self) -> bool:
        return self.is_causal_lm or hugging_face.is_encoder_decoder_lm(self.outline)

    @property
    def inputs(self) -> list[Any]:
        """What `fxquant.data.array_batches` fits arrays to. The main input comes first."""
        if self.is_causal_lm:
            return [Expected(name, torch.int64, (None, None), default) for name, default in _TEXT_INPUTS]
        if self.is_quantized:
            entries = self.outline.program.signature.inputs
            return [
                Expected(e.name, e.dtype, e.dims, e.default or _is_decoders(e.name) or None) for e in entries
            ]
        parameters = inspect.signature(self.outline.forward).parameters.values()
        main = self.outline.main_input_name
        names = [p.name for p in parameters if p.kind is not p.VAR_KEYWORD and p.name not in (main, "labels")]
        return [_expected(name, self.outline.dtype, name != main) for name in (main, *names)]

    @property
    def modality(self) -> Modality:
        needed = [entry.name for entry in self.inputs if entry.default is None]
        found = next((_MODALITIES[name] for name in needed if name in _MODALITIES), None)
        if found is None or not hasattr(self.outline, "config"):
            raise fq.DataError(
                f"{self.name} takes {', '.join(needed)}, which no processor makes from text, pictures or sound. "
                "Give its inputs as .npy or .npz files."
            )
        return found

    @property
    def source(self) -> str:
        """Where the float model is."""
        if not self.is_quantized:
            return self.name
        source = self.outline.program.metadata.source or self.outline.program.carried.folder
        if not source:
            raise LoadError(
                f"It is not known here which model {self.name} came from. Save it with its tokenizer or "
                "processor, and pass --reference."
            )
        return str(source)

    @functools.cached_property
    def processor(self) -> Any:
        """The tokenizer of a text model. A saved model's is beside it, or else where the model came from."""
        import transformers

        if self.modality == "pictures":
            require("PIL", "vision", "A model's picture processor")
        is_text = self.modality == "text"
        has_own = any(any(Path(self.name).glob(pattern)) for pattern in _PROCESSOR_FILES)
        what = "a tokenizer" if is_text else "a processor"
        with pretrained.loading(self.name if has_own else self.source, what) as source, quietly():
            loader = transformers.AutoTokenizer if is_text else transformers.AutoProcessor
            # A saved folder has no config.json from which to tell the class.
            found = loader.from_pretrained(
                source, trust_remote_code=self.trust_remote_code, config=self.config
            )
        if is_text and len(found) <= len(found.all_special_ids) + 2:  # what transformers builds from no files
            raise LoadError(f"{source} has no tokenizer files. Save the tokenizer there.")
        return found

    @property
    def tokenizer(self) -> Any:
        return getattr(self.processor, "tokenizer", self.processor)

    def processor_to_save(self) -> Any:
        """None, with a warning, for a model that has none."""
        try:
            return self.processor
        except (LoadError, fq.DataError) as error:
            warn(f"No tokenizer or processor is saved beside the model. {error}")
            return None

    def fitting_length(self, length: int) -> int:
        limits = [getattr(self.config.get_text_config(), "max_position_embeddings", None)]
        if not self.is_causal_lm:  # some encoders keep positions for padding, which only the tokenizer knows
            limits.append(getattr(self.tokenizer, "model_max_length", None))
        return min([length, *(limit for limit in limits if isinstance(limit, int) and limit > 0)])

    def accepted(self, features: Mapping[str, Any]) -> dict[str, Any]:
        """Those of a processor's results that the model takes, in the model's dtype."""
        dtypes = {entry.name: entry.dtype for entry in self.inputs}
        tensors = {name: torch.as_tensor(value) for name, value in features.items() if name in dtypes}
        return {n: t.to(dtypes[n] or t.dtype) if t.is_floating_point() else t for n, t in tensors.items()}


_TEXT_INPUTS = (("input_ids", None), ("attention_mask", 1), ("position_ids", 0))


def _is_decoders(name: str) -> bool:
    return name.startswith("decoder_")


def _expected(name: str, dtype: torch.dtype, is_optional: bool) -> Expected:
    """transformers names its inputs by their types and ranks."""
    default = is_optional or None
    if name.endswith(("_ids", "attention_mask")):
        return Expected(name, torch.int64, (None, None), default)
    is_float = name.endswith(("_values", "_features", "_embeds"))
    return Expected(name, dtype if is_float else None, None, default)


def _outline(name: str, dtype: str, trust_remote_code: bool, downloads: bool = False) -> Any:
    if is_saved_model(name):
        raise LoadError(f"{name} is quantized already. Pass the float model.")
    return pretrained.skeleton(name, dtype, trust_remote_code=trust_remote_code, downloads=downloads)


def usual_dtype(name: str, trust_remote_code: bool = False) -> str:
    """Many CPUs are slow in 16 bits, but a large model's copy in float32 would cost more than that."""
    outline = _outline(name, "auto", trust_remote_code)
    return (
        "float32" if sum(parameter.numel() for parameter in outline.parameters()) < _LARGE_MODEL else "auto"
    )


def open_float(
    name: str, dtype: str | None = None, trust_remote_code: bool = False, scratch: Scratch | None = None
) -> Subject:
    """With `scratch`, the weights stay on disk."""
    dtype = dtype or usual_dtype(name, trust_remote_code)
    choices: dict[str, Any] = {"dtype": dtype, "trust_remote_code": trust_remote_code}

    def load() -> Any:
        return pretrained.load(name, **choices) if scratch is None else shards.load(name, scratch, **choices)

    return Subject(name, _outline(name, **choices, downloads=True), load, trust_remote_code)


def open_model(name: str, trust_remote_code: bool = False) -> Subject:
    """A saved quantized model, or a float one."""
    if not is_saved_model(name):
        return open_float(name, trust_remote_code=trust_remote_code)
    model = fq.load(name)
    return Subject(name, model, lambda: model, trust_remote_code)


def open_reference(subject: Subject, reference: str | None) -> Subject:
    """The float model to compare with: the one named, or else the one that `subject` came from."""
    if reference is None and not subject.is_quantized:
        return subject
    weights = (subject.outline.program.metadata.hf_config or {}) if subject.is_quantized else {}
    takes_floats = any(entry.dtype and entry.dtype.is_floating_point for entry in subject.inputs)
    dtype = weights.get("dtype") if takes_floats else None  # both must take the same batches
    original = open_float(reference or subject.source, dtype, subject.trust_remote_code)
    traits = [
        (
            s.modality,
            s.generates,
            getattr(s.config.get_text_config(), "vocab_size", None),
            s.config.num_labels,
        )
        for s in (subject, original)
    ]
    if traits[0] != traits[1]:
        raise fq.InputError(
            f"{original.name} has another vocabulary, input or head than {subject.name}. "
            "Pass the model that it came from."
        )
    return original


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """transformers logs advice about arguments that the command's user never chose."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(level)


@torch.no_grad()
def answer(model: Any, batch: Mapping[str, Any], **options: Any) -> torch.Tensor:
    """What an encoder-decoder model writes for the batch, from its first decoder token on."""
    limit = getattr(model.config, "max_target_positions", None) or 2 * _NEW_TOKENS
    settings = {"max_new_tokens": min(_NEW_TOKENS, limit // 2), "do_sample": False, "num_beams": 1, **options}
    # Else it may join several attempts.
    if hugging_face.accepts_in_generate(model, "force_unique_generate_call"):
        settings["force_unique_generate_call"] = True
    inputs = {name: value for name, value in batch.items() if not _is_decoders(name)}
    with quietly():
        return model.generate(**inputs, return_dict_in_generate=True, **settings).sequences
