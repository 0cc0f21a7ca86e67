"""One text, image or sound as a batch, through the model's own processor."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from fxquant.data.samples import Modality, Sound
from fxquant.data.traits import Traits, within_context
from fxquant.errors import DataError, first_line, require
from fxquant.models import hugging_face
from fxquant.models.pretrained import quietly

if TYPE_CHECKING:
    import PIL.Image
    from transformers import PreTrainedTokenizerBase, SequenceFeatureExtractor

    from fxquant.models.pretrained import Processor

Inputs = dict[str, Tensor]  # a batch, by the names of the model's arguments
_CLIP_SECONDS, _SHORTEST_CLIP_SECONDS = 30, 0.1


class Preprocessor:
    """`load_processor` is called on first need, since arrays of the model's inputs need no processor."""

    def __init__(self, traits: Traits, load_processor: Callable[[], Processor]) -> None:
        self.traits, self._load_processor = traits, load_processor

    @property
    def modality(self) -> Modality:
        if self.traits.modality is None:
            needed = ", ".join(entry.name for entry in self.traits.inputs if not entry.is_optional)
            raise DataError(
                f"{self.traits.name} has no processor that makes {needed or 'its inputs'} from text, images or "
                "sound. Give its inputs as .npy or .npz files, or in Python as tensors."
            )
        return self.traits.modality

    @functools.cached_property
    def processor(self) -> Processor:
        return self._load_processor()

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return getattr(self.processor, "tokenizer", self.processor)

    @property
    def _extractor(self) -> SequenceFeatureExtractor:
        return getattr(self.processor, "feature_extractor", self.processor)

    def fitting_length(self, length: int) -> int:
        """`length`, or fewer if the model cannot read so many tokens."""
        length = within_context(self.traits.config, length)
        if self.traits.is_causal_lm:
            return length
        # Some encoders keep positions for padding, which only the tokenizer knows.
        limit = getattr(self.tokenizer, "model_max_length", None)
        return min(length, limit) if isinstance(limit, int) and limit > 0 else length

    def text(self, text: str | tuple[str, str], length: int) -> Inputs:
        """A text or a pair of texts, cut to `length` tokens."""
        texts = (text,) if isinstance(text, str) else text
        return self._run(self.processor, *texts, truncation=True, max_length=self.fitting_length(length))

    def image(self, image: PIL.Image.Image) -> Inputs:
        return self._run(getattr(self.processor, "image_processor", self.processor), image)

    def clip_count(self, sound: Sound) -> int:
        """The sound is cut into clips that the model takes at once."""
        return max(math.ceil(sound.seconds() / self._clip_seconds), 1)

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
            pixels = generator.integers(0, 256, (240, 320, 3), dtype=np.uint8)
            return self.image(require("PIL.Image", "vision", "An image model").fromarray(pixels))
        return self._wave(generator.normal(0, 0.1, 2 * self._extractor.sampling_rate).astype(np.float32))

    @property
    def _clip_seconds(self) -> float:
        fixed = getattr(self._extractor, "n_samples", None)
        return fixed / self._extractor.sampling_rate if fixed else _CLIP_SECONDS

    def _wave(self, wave: np.ndarray) -> Inputs:
        return self._run(self._extractor, wave, sampling_rate=self._extractor.sampling_rate)

    def _run(self, processor: Processor, *sample: object, **settings: object) -> Inputs:
        """Those of the processor's results that the model takes, in the model's dtype."""
        dtypes = {entry.name: entry.dtype for entry in self.traits.inputs}
        try:
            with quietly():
                features = processor(*sample, return_tensors="pt", **settings)
            tensors = {name: torch.as_tensor(value) for name, value in features.items() if name in dtypes}
        except (ValueError, TypeError) as error:
            raise DataError(f"The model's processor refuses a sample ({first_line(error)}).") from error
        return {
            name: x.to(dtypes[name] or x.dtype) if x.is_floating_point() else x for name, x in tensors.items()
        }
