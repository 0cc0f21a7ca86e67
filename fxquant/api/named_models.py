"""A model with its processor, from a hub name, a float model's folder or a saved one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import nn

from fxquant.api.frozen import facts_of
from fxquant.api.outputs import load, lower
from fxquant.backends.files.ownership import DESCRIPTION
from fxquant.backends.saved import fetching, is_saved_model
from fxquant.data.arrays import Expected, holds_arrays, named_batches
from fxquant.data.preprocessing import Inputs, Preprocessor
from fxquant.data.traits import Traits
from fxquant.errors import DataError, LoadError, require, warn
from fxquant.evaluation.quality import check_comparable
from fxquant.models import hub, pretrained
from fxquant.runs.paging import Scratch
from fxquant.workflow import sources

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_PROCESSOR_FILES = ("tokenizer*", "*processor_config.json")
_LARGE_MODEL = 500_000_000  # parameters


class NamedModel:
    """The weights and the processor are read on first use, so that bad data is refused before the long wait.

    `outline` has the model's config and call: a float model on the meta device, or the saved model itself. `place`
    is where its files are: a folder, or a hub name with its commit.
    """

    def __init__(
        self,
        name: str,
        place: str,
        outline: nn.Module,
        load_float: Callable[[], nn.Module] | None,
        trust_remote_code: bool,
    ) -> None:
        self.name, self.trust_remote_code, self._load_float = name, trust_remote_code, load_float
        self._place = place
        self.traits = Traits(outline, name)
        self.preprocessor = Preprocessor(self.traits, self._load_processor)

    @property
    def is_quantized(self) -> bool:
        return self._load_float is None

    @functools.cached_property
    def model(self) -> PreTrainedModel:
        return self.traits.model if self._load_float is None else self._load_float()

    def runnable(self, *, on_kernels: bool) -> PreTrainedModel:
        return lower(self.model) if on_kernels and self.is_quantized else self.model

    @property
    def source(self) -> str:
        """Where the float model is."""
        if not self.is_quantized:
            return self._place
        metadata, carried = facts_of(self.model)
        if not (source := hub.at(metadata.source, carried.revision) if metadata.source else carried.folder):
            raise LoadError(
                f"It is not known here which model {self.name} came from. Save it with its tokenizer or "
                "processor, and name its float model as the reference."
            )
        return source

    def processor_to_save(self) -> pretrained.Processor | None:
        """None, with a warning, for a model that has none."""
        try:
            return self.preprocessor.processor
        except (LoadError, DataError) as error:
            warn(f"No tokenizer or processor is saved beside the model. {error}")
            return None

    def _load_processor(self, for_media: bool = False) -> pretrained.Processor:
        """A saved model's is beside it, or else where the model came from."""
        modality = self.preprocessor.modality
        if modality == "images":
            require("PIL", "vision", "A model's image processor")
        has_own = any(any(Path(self._place).glob(pattern)) for pattern in _PROCESSOR_FILES)
        return pretrained.load_processor(
            self._place if has_own else sources.base_of(self.source),
            self.traits.config,
            is_text=modality == "text" and not for_media,
            trust_remote_code=self.trust_remote_code,
        )


def open_float(
    name: str,
    dtype: str | torch.dtype | None = None,
    trust_remote_code: bool = False,
    scratch: Scratch | None = None,
) -> NamedModel:
    """With `scratch`, the weights stay on disk."""
    place = str(pretrained.pinned(name))
    chosen = dtype or usual_dtype(place, trust_remote_code)
    load_float = functools.partial(
        sources.load_named, place, chosen, scratch, trust_remote_code=trust_remote_code
    )
    outline = _skeleton(place, chosen, trust_remote_code, downloads=True)
    return NamedModel(name, place, outline, load_float, trust_remote_code)


def open_saved(name: str, trust_remote_code: bool = False) -> NamedModel:
    folder = fetching.folder_of(name)
    return NamedModel(name, str(folder), load(folder), None, trust_remote_code)


def open_model(name: str, trust_remote_code: bool = False) -> NamedModel:
    """A saved quantized model, or a float one."""
    with pretrained.loading(name, "a model") as source:
        is_saved = hub.find_file(source, DESCRIPTION) is not None
    return open_saved(name, trust_remote_code) if is_saved else open_float(name, None, trust_remote_code)


def open_reference(named: NamedModel, reference: str | None) -> NamedModel:
    """The float model to compare with: the one named, or else the one that `named` came from."""
    if reference is None and not named.is_quantized:
        return named
    traits, dtype = named.traits, None
    takes_floats = any(entry.dtype and entry.dtype.is_floating_point for entry in traits.inputs)
    if named.is_quantized and takes_floats and traits.config.dtype:  # both must take the same batches
        dtype = str(traits.config.dtype).removeprefix("torch.")
    original = open_float(reference or named.source, dtype, named.trust_remote_code)
    check_comparable(traits, original.traits)
    return original


def usual_dtype(name: str, trust_remote_code: bool = False) -> str:
    """Many CPUs are slow in 16 bits, but a large model's copy in float32 would cost more than that."""
    size = sum(weight.numel() for weight in _skeleton(name, "auto", trust_remote_code).parameters())
    return "float32" if size < _LARGE_MODEL else "auto"


def _skeleton(
    name: str, dtype: str | torch.dtype, trust_remote_code: bool, downloads: bool = False
) -> nn.Module:
    if is_saved_model(name):
        raise LoadError(f"{name} is quantized already. Pass the float model.")
    return pretrained.skeleton(
        sources.base_of(name), dtype, trust_remote_code=trust_remote_code, downloads=downloads
    )


def onnx_batches(path: str, files: Sequence[str], count: int) -> list[Inputs]:
    """For a model that is an ONNX file, and so has no processor."""
    from fxquant.frontends.onnx import loading

    if not holds_arrays(files):
        raise DataError(
            f"{', '.join(files)} is no .npy or .npz file, nor a folder of them. An ONNX model has no "
            "tokenizer or processor, so give its inputs as arrays."
        )
    inputs = []
    for entry in loading.load(path).inputs:
        kind = entry.type.tensor_type
        dims = tuple(dim.dim_value if dim.dim_value > 0 else None for dim in kind.shape.dim)
        inputs.append(
            Expected(entry.name, loading.DTYPES.get(kind.elem_type), dims if kind.HasField("shape") else None)
        )
    return named_batches(files, inputs, samples=count)
