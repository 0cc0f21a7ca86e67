"""Telling a file that fxquant wrote by its name or its first bytes. It replaces no others."""

from __future__ import annotations

import os
import re
from pathlib import Path

from fxquant.config.targets import all_targets
from fxquant.errors import ExportError

# A saved model's description and weights, and an ONNX model's data.
OWN_NAMES = re.compile(r"fxquant\.json|weights-[0-9a-f]{8}\.safetensors|.+\.[0-9a-f]{12}\.data")
_STARTS = (
    rb"<!doctype html>.* fxquant</title>",
    rb'\{\s*"generator": "fxquant"',
    rb'\{\r?\n  "global_quant_config": ',
    rb"digraph fxquant ",
    rb"<\?xml.*<title>fxquant</title>",
)
_START_BYTES = 4096


def is_own_file(path: Path) -> bool:
    """An empty file counts too, as it holds nothing to lose."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(_START_BYTES)
    if not start or OWN_NAMES.fullmatch(path.name):
        return True
    marks = [*_STARTS, *filter(None, (target.file_mark for target in all_targets()))]
    return any(re.match(mark, start, re.DOTALL) for mark in marks)


def refuse_foreign(path: Path) -> None:
    if os.path.lexists(path) and not is_own_file(path):
        raise ExportError(
            f"{path} would be overwritten, and fxquant did not write it, or it was changed since. "
            "Choose another path, or remove it."
        )
