"""A diffusers pipeline in diffusers' own layout, where each quantized part's folder is in fxquant's format."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from torch import nn

from fxquant.backends.files import atomic, ownership, side_files
from fxquant.errors import InputError, LoadError, first_line
from fxquant.libraries import diffusers_pipelines as pipelines
from fxquant.models import hugging_face
from fxquant.models.hub import CARD
from fxquant.models.quantized import QuantizedModel

if TYPE_CHECKING:
    from diffusers import DiffusionPipeline


def holds_pipeline(folder: Path) -> bool:
    return (folder / ownership.PIPELINE).is_file() and not (folder / ownership.DESCRIPTION).exists()


def save(pipe: DiffusionPipeline, folder: Path) -> None:
    """The folder's card is that of its denoiser, or else of its first quantized part."""
    names = [name for name, part in pipelines.modules_of(pipe).items() if isinstance(part, QuantizedModel)]
    if not names:
        raise InputError("fq.save takes the result of fq.quantize, and this pipeline has no such part.")
    with atomic.staged_folder(folder, ownership.PIPELINE) as stage:
        pipelines.replaced(pipe, {}).save_pretrained(str(stage))
        card = (stage / min(names, key=lambda name: not pipelines.is_denoiser(name)) / CARD).read_bytes()
        side_files.put(ownership.yielding({CARD: card}, folder, ownership.PIPELINE), stage)


def load(folder: Path, load_part: Callable[[Path], nn.Module]) -> DiffusionPipeline:
    """The float parts are left to diffusers, once it is clear that it would run none of the folder's code."""
    names = [path.parent.name for path in sorted(folder.glob(f"*/{ownership.DESCRIPTION}"))]
    if not names:
        raise LoadError(f"{folder} holds a pipeline with no quantized part. Use diffusers' from_pretrained.")
    try:
        cls, components = _checked_class(folder)
        parts = {name: load_part(folder / name) for name in components if name in names}
        safe = {"use_safetensors": True, "trust_remote_code": False, "local_files_only": True}
        pipe = cls.from_pretrained(folder, torch_dtype=parts[names[0]].dtype, **safe, **parts)
    except LoadError:
        raise
    except Exception as error:
        raise LoadError(
            f"Cannot load the pipeline in {folder}: {first_line(error)}. Load its {names[0]} folder alone with "
            f"fq.load, and pass that to your pipeline as {names[0]}=."
        ) from error
    return pipelines.replaced(pipe, {})


def _checked_class(folder: Path) -> tuple[type[DiffusionPipeline], list[str]]:
    """The pipeline's class, and the names of its components."""
    import diffusers

    index = json.loads((folder / ownership.PIPELINE).read_bytes())
    cls = getattr(diffusers, str(index["_class_name"]), None)
    if not (isinstance(cls, type) and issubclass(cls, diffusers.DiffusionPipeline)):
        raise TypeError("its class is not part of diffusers")
    libraries = {name: entry[0] for name, entry in index.items() if isinstance(entry, list) and entry}
    components = {name: library for name, library in libraries.items() if isinstance(library, str)}
    for name, library in components.items():
        is_known = library in ("diffusers", "transformers") or (
            not library.startswith("_") and hasattr(diffusers.pipelines, library)
        )
        if not (name.isidentifier() and is_known) or any((folder / name).glob("*.py")):
            raise TypeError(f"its {name[:60]} is part of neither diffusers nor transformers")
        config = folder / name / ownership.CONFIG
        if config.is_file() and not (folder / name / ownership.DESCRIPTION).exists():
            fields = json.loads(config.read_bytes())
            if fields != hugging_face.without_code(fields) or "quantization_config" in fields:
                raise TypeError(f"the config of its {name} may name code")
    return cls, list(components)
