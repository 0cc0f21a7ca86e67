"""Loads checkpoints as their users will, with transformers alone, and gives their logits.

It imports nothing of fxquant's, so that it can run as a script in an environment that suits the consumer's pins.
Usage: reload.py PACKAGE JOBS, where JOBS is a JSON list of [folder, inputs file, results file].
"""

from __future__ import annotations

import importlib.metadata
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import PreTrainedModel

PACKAGE_MISSING = 3


def versions(package: str) -> str | None:
    try:
        return " with ".join(
            f"{name} {importlib.metadata.version(name)}" for name in ("transformers", package)
        )
    except importlib.metadata.PackageNotFoundError:
        return None


def run(
    folder: str, inputs: dict[str, object]
) -> tuple[Tensor | None, dict[str, object], PreTrainedModel | None]:
    """The logits, the loader's report and the model; or its error, between two Nones."""
    import torch
    import transformers

    try:
        architecture = json.loads(Path(folder, "config.json").read_text(encoding="utf-8"))["architectures"][0]
        model, loading = getattr(transformers, architecture).from_pretrained(folder, output_loading_info=True)
        with torch.no_grad():
            logits = model.eval()(**inputs)[0].float()
        return logits, {key: sorted(loading[key]) for key in ("missing_keys", "unexpected_keys")}, model
    except Exception as error:
        return None, {"error": f"{type(error).__name__}: {error}"}, None


def main(package: str, jobs: str) -> None:
    if (consumer := versions(package)) is None:
        sys.exit(PACKAGE_MISSING)
    print(consumer, flush=True)
    import torch

    for folder, inputs, results in json.loads(Path(jobs).read_text(encoding="utf-8")):
        torch.save(run(folder, torch.load(inputs, weights_only=True))[:2], results)


if __name__ == "__main__":
    main(*sys.argv[1:])
