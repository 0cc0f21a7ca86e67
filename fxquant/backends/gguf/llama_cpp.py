"""Runs a GGUF file with llama.cpp."""

from __future__ import annotations

import subprocess
import tempfile
from pathlib import Path

import gguf
import torch
from torch import Tensor

from fxquant.backends.exports.verification import failed_check

PROGRAM = "llama-results"


def run(path: Path, text: str) -> tuple[Tensor, Tensor]:
    """The token ids that llama.cpp makes of the text, and its logits for each."""
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "results.gguf")
        threads = str(torch.get_num_threads())
        command = [
            PROGRAM,
            "-m",
            str(path),
            "-p",
            text,
            "--no-escape",
            "-c",
            "512",
            "-t",
            threads,
            "-o",
            str(output),
        ]
        run = subprocess.run(
            command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL
        )
        if run.returncode or not output.exists():
            lines = run.stderr.strip().splitlines() or ["it crashed"]
            cause = next((line for line in lines if "error" in line.lower()), lines[-1])
            raise failed_check(f"llama.cpp cannot run it ({cause})")
        results = {tensor.name: torch.tensor(tensor.data) for tensor in gguf.GGUFReader(output).tensors}
    ids = results["tokens"].long().flatten()
    return ids, results["logits"].reshape(len(ids), -1)
