"""The files of a saved model that are for people and for transformers. `fq.load` can do without them."""

from __future__ import annotations

import json
from pathlib import Path

from fxquant.backends.files.ownership import CONFIG, GENERATION_CONFIG
from fxquant.backends.saved import WAY_OUT, schema
from fxquant.config.fields import JsonObject
from fxquant.errors import LoadError, first_line, warn
from fxquant.ir.metadata import Metadata

QUANT_METHOD = "fxquant"
# transformers skips a method that it does not know, and would make up the weights. It does refuse this name of a
# weights file, and quotes it.
_NO_WEIGHTS = "fxquant saved this model. To load it, first run: import fxquant.hf"


def config_fields(metadata: Metadata) -> JsonObject:
    return (metadata.hf_config or {}) | {
        "architectures": [metadata.hf_class],
        "quantization_config": {"quant_method": QUANT_METHOD},
        "transformers_weights": _NO_WEIGHTS,
    }


def configs(metadata: Metadata) -> dict[str, bytes]:
    found = {
        CONFIG: metadata.hf_config and config_fields(metadata),
        GENERATION_CONFIG: metadata.generation_config,
    }
    return {
        name: (json.dumps(fields, indent=2, sort_keys=True) + "\n").encode()
        for name, fields in found.items()
        if fields
    }


def follow_edits(folder: Path, metadata: Metadata) -> None:
    """Users change a model's defaults for generation in that file."""
    path = folder / GENERATION_CONFIG
    if not path.is_file():
        return
    try:
        fields = json.loads(path.read_bytes())
        edited = schema.Metadata.of({"generation_config": fields}).generation_config
    except (OSError, ValueError, RecursionError) as error:
        raise LoadError(f"{path} is damaged ({first_line(error)}). {WAY_OUT}") from error
    if edited != metadata.generation_config:
        warn(f"{path} was changed since the model was saved, and its settings are used.")
        metadata.generation_config = edited
