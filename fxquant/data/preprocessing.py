"""One text, chat, image or sound as a batch, through the model's processor."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from fxquant.data.samples import Chat, Image, Modality, Part, Sound, Wave
from fxquant.data.text import LENGTH
from fxquant.data.traits import Traits, within_context
from fxquant.errors import DataError, first_line, require
from fxquant.libraries import library_of
from fxquant.libraries.base import Preprocess
from fxquant.models import hugging_face
from fxquant.models.pretrained import quietly

if TYPE_CHECKING:
    import PIL.Image
    from transformers import PreTrainedTokenizerBase, SequenceFeatureExtractor

    from fxquant.models.pretrained import Processor

Inputs = dict[str, Tensor]  # a batch, by the names of the model's arguments
Function = Callable[[Any], object]  # from a sample to a batch or a tensor, such as a torchvision transform
AnyProcessor: TypeAlias = "Processor | Function"
_CLIP_SECONDS, _SHORTEST_CLIP_SECONDS = 30, 0.1
# The attribute that shows what a processor, or its part, is for.
_MARKS: dict[Modality, tuple[str, ...]] = {
    "sound": ("sampling_rate", "feature_extractor"),
    "images": ("preprocess", "image_processor"),
    "text": ("convert_ids_to_tokens",),
}


def is_of_transformers(processor: object) -> bool:
    return hasattr(processor, "save_pretrained")


def _random_picture(generator: np.random.Generator) -> PIL.Image.Image:
    pixels = generator.integers(0, 256, (240, 320, 3), dtype=np.uint8)
    return require("PIL.Image", "vision", "An image model").fromarray(pixels)


def _random_wave(generator: np.random.Generator, rate: int) -> np.ndarray:
    return generator.normal(0, 0.1, 2 * rate).astype(np.float32)


@dataclass(frozen=True)
class Preprocessor:
    """`load_processor` is called on first need, since arrays of the model's inputs need no processor.

    It gives a model of text its tokenizer, unless it is asked `for_media`.
    """

    traits: Traits
    load_processor: Callable[..., Processor]
    given: AnyProcessor | None = None  # the user's, which comes before the model's own
    data_modality: Modality | None = None  # for a plain module and a function, which do not say theirs

    @property
    def known_modality(self) -> Modality | None:
        marked = (kind for kind, marks in _MARKS.items() if any(hasattr(self.given, x) for x in marks))
        return self.traits.modality or (self.data_modality if self.function else next(marked, None))

    @property
    def modality(self) -> Modality:
        if self.known_modality is None:
            needed = ", ".join(entry.name for entry in self.traits.inputs if not entry.is_optional)
            raise DataError(
                f"{self.traits.name} has no processor that makes {needed or 'its inputs'} from text, images or "
                "sound. Give its inputs as .npy or .npz files; or in Python as tensors, or with processor=."
            )
        return self.known_modality

    @property
    def function(self) -> Function | None:
        return None if is_of_transformers(self.given) else self.given

    @functools.cached_property
    def library_function(self) -> Preprocess | None:
        """The model's own way to its batches, if it has one and the user gave no other."""
        return library_of(self.traits.model).preprocess(self.traits.model) if self.given is None else None

    @functools.cached_property
    def processor(self) -> Processor:
        return self.given if is_of_transformers(self.given) else self.load_processor()

    @functools.cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        """With the processor's chat template, which a multimodal model's tokenizer may lack."""
        tokenizer = self._part("tokenizer", "text")
        if tokenizer is not self.processor and getattr(self.processor, "chat_template", None):
            tokenizer = copy.copy(tokenizer)
            tokenizer.chat_template = self.processor.chat_template
        return tokenizer

    @property
    def _extractor(self) -> SequenceFeatureExtractor:
        return self._part("feature_extractor", "sound")

    def _part(self, name: str, modality: Modality) -> Processor:
        part = getattr(self.processor, name, self.processor)
        if not hasattr(part, _MARKS[modality][0]):
            raise DataError(
                f"A {type(self.processor).__name__} cannot prepare {modality}. "
                f"Pass the model's {name.replace('_', ' ')} or its whole processor."
            )
        return part

    def fitting_length(self, length: int) -> int:
        """`length`, or fewer if the model cannot read so many tokens."""
        if self.traits.is_transformers:
            length = within_context(self.traits.config, length)
        if self.traits.is_causal_lm:
            return length
        # Some encoders keep positions for padding, which only the tokenizer knows.
        limit = getattr(self.tokenizer, "model_max_length", None)
        return min(length, limit) if isinstance(limit, int) and limit > 0 else length

    def text(self, text: str | tuple[str, str], length: int) -> Inputs:
        """A text or a pair of texts, cut to `length` tokens."""
        texts = (text,) if isinstance(text, str) else text
        return self._run_cut(length, self.tokenizer, *texts)

    def image(self, image: PIL.Image.Image) -> Inputs:
        return self._run(self._part("image_processor", "images"), image)

    def chat(self, chat: Chat, length: int, *, as_prompt: bool = False, templated: bool = True) -> Inputs:
        """A chat with pictures or sound. A language model's is not cut, as each needs all of its tokens."""
        processor = self._media_processor

        def loaded(part: Part) -> dict[str, object]:
            if isinstance(part, str):
                return {"type": "text", "text": part}
            is_image = isinstance(part, Image)
            if not hasattr(processor, "image_processor" if is_image else "feature_extractor"):
                raise DataError(
                    f"A {type(processor).__name__} cannot prepare the {'picture' if is_image else 'sound'} "
                    f"{part.name}. Pass the model's whole processor, as AutoProcessor loads it."
                )
            if isinstance(part, Image):
                return {"type": "image", "image": part.load()}
            return {"type": "audio", "audio": part.load(processor.feature_extractor.sampling_rate)}

        contents = [[loaded(part) for part in message["content"] if part != ""] for message in chat.messages]
        if not (templated and getattr(processor, "chat_template", None)):
            return self._captioned([part for parts in contents for part in parts], length)
        messages = [
            {**message, "content": parts} for message, parts in zip(chat.messages, contents, strict=True)
        ]
        # It would hand any other column to its tokenizer as an option.
        variables = {name: x for name, x in chat.variables.items() if name == "tools"}
        return self._run(
            processor.apply_chat_template,
            messages,
            tokenize=True,
            return_dict=True,
            add_generation_prompt=as_prompt,
            **variables,
        )

    @functools.cached_property
    def _media_processor(self) -> Processor:
        return self.given if is_of_transformers(self.given) else self.load_processor(for_media=True)

    def _captioned(self, parts: list[dict[str, object]], length: int) -> Inputs:
        """With no template, such as for CLIP. A language model's text needs a mark where each picture goes."""
        processor, is_marked = self._media_processor, self.traits.is_causal_lm
        marks = {
            kind: getattr(processor, f"{kind}_token", "") if is_marked else "" for kind in ("image", "audio")
        }
        text = " ".join(filter(None, (str(part.get("text") or marks[str(part["type"])]) for part in parts)))
        settings: dict[str, object] = {"text": [text]}
        for kind, name in (("image", "images"), ("audio", "audio")):
            if found := [part[kind] for part in parts if part["type"] == kind]:
                settings[name] = found
        return self._run(processor, **settings) if is_marked else self._run_cut(length, processor, **settings)

    def clip_count(self, sound: Sound) -> int:
        """The sound is cut into clips that the model takes at once."""
        return max(math.ceil(sound.seconds(self._extractor.sampling_rate) / self._clip_seconds), 1)

    def clip(self, sound: Sound, index: int) -> Inputs:
        rate, seconds = self._extractor.sampling_rate, self._clip_seconds
        wave = sound.load(rate, index * seconds, seconds)[: round(seconds * rate)]
        return self._wave(np.pad(wave, (0, max(int(_SHORTEST_CLIP_SECONDS * rate) - len(wave), 0))))

    def noise(self) -> Inputs:
        """A random sample, the same each time."""
        generator = np.random.default_rng(0)
        if self.modality == "text":
            return {"input_ids": hugging_face.sample_tokens(self.traits.model, 1, 8, "cpu")}
        if self.modality == "images":
            return self.image(_random_picture(generator))
        return self._wave(_random_wave(generator, self._extractor.sampling_rate))

    def media_noise(self) -> Inputs | None:
        """A chat with a random picture and sound, as far as the model and the user's processor both take them."""
        generator, parts = np.random.default_rng(0), list[Part]()
        if "image" in self.traits.media and hasattr(self.given, "image_processor"):
            parts.append(Image("of noise", _random_picture(generator)))
        if "audio" in self.traits.media and hasattr(self.given, "feature_extractor"):
            rate = self._extractor.sampling_rate
            parts.append(Sound("of noise", Wave(_random_wave(generator, rate)[:, None], rate)))
        return self.chat(Chat.asking([*parts, "What is this?"]), LENGTH) if parts else None

    @property
    def _clip_seconds(self) -> float:
        fixed = getattr(self._extractor, "n_samples", None)
        return fixed / self._extractor.sampling_rate if fixed else _CLIP_SECONDS

    def _wave(self, wave: np.ndarray) -> Inputs:
        return self._run(self._extractor, wave, sampling_rate=self._extractor.sampling_rate)

    def _run_cut(self, length: int, processor: Processor, *texts: str, **settings: object) -> Inputs:
        batch = self._run(
            processor, *texts, truncation=True, max_length=self.fitting_length(length), **settings
        )
        self.tokenizer("")  # it keeps its last call's limit, and would be saved with it
        return batch

    def _run(
        self, process: Callable[..., Mapping[str, object]], *sample: object, **settings: object
    ) -> Inputs:
        """Those of the processor's results that the model takes, in the model's dtype."""
        try:
            with quietly():
                features = process(*sample, return_tensors="pt", **settings)
            tensors = {name: torch.as_tensor(x) for name, x in features.items() if self._is_taken(name)}
        except (DataError, MemoryError):
            raise
        except Exception as error:  # its template may raise anything
            raise DataError(f"The model's processor refuses a sample ({first_line(error)}).") from error
        return {
            name: x.to(self.traits.float_dtype) if x.is_floating_point() else x for name, x in tensors.items()
        }

    def _is_taken(self, name: str) -> bool:
        traits = self.traits
        if traits.is_causal_lm:  # it may read a picture's sizes from its **kwargs
            return name != "token_type_ids" or name in traits.parameters
        return not traits.is_transformers or any(entry.name == name for entry in traits.inputs)
