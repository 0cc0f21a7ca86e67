"""A script that loads checkpoints as their users will, with transformers alone, and saves their logits.

It imports nothing of fxquant's, so that it can run in an environment that suits the consumer's own pins.
Usage: reload.py PACKAGE JOBS, where JOBS is a JSON list of [folder, inputs file, results file].
"""

from __future__ import annotations

import importlib.metadata
import json
import sys
from pathlib import Path

PACKAGE_MISSING = 3


def run(folder: str, inputs: str, results: str) -> None:
    import torch
    import transformers
    from safetensors.torch import load_file, save_file

    try:
        architecture = json.loads(Path(folder, "config.json").read_text(encoding="utf-8"))["architectures"][0]
        model, loading = getattr(transformers, architecture).from_pretrained(folder, output_loading_info=True)
        with torch.no_grad():
            logits = model.eval()(**load_file(inputs))[0]
        facts = {key: sorted(loading[key]) for key in ("missing_keys", "unexpected_keys")}
        save_file({"logits": logits.float().contiguous()}, results, {"facts": json.dumps(facts)})
    except Exception as error:
        save_file({}, results, {"facts": json.dumps({"error": f"{type(error).__name__}: {error}"})})


def main(package: str, jobs: str) -> None:
    try:
        print(
            *(f"{name} {importlib.metadata.version(name)}" for name in ("transformers", package)),
            sep=" with ",
            flush=True,
        )
    except importlib.metadata.PackageNotFoundError:
        sys.exit(PACKAGE_MISSING)
    for job in json.loads(Path(jobs).read_text(encoding="utf-8")):
        run(*job)


if __name__ == "__main__":
    main(*sys.argv[1:])
