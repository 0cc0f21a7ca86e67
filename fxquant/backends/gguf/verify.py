"""Runs a GGUF file with llama.cpp, and compares tokens and logits."""

from __future__ import annotations

import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor

from fxquant.backends.exported import SAMPLE_TEXT, WEIGHT_TOLERANCE, Check, conclude, failed_check
from fxquant.capture.module import ProgramModule
from fxquant.errors import warn

PROGRAM = "llama-results"
_CONSUMER = "llama.cpp"


def run_llama_cpp(path: Path, text: str) -> tuple[Tensor, Tensor]:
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
            raise failed_check(path, f"{_CONSUMER} cannot run it ({cause})")
        results = {tensor.name: torch.tensor(tensor.data) for tensor in gguf.GGUFReader(output).tensors}
    ids = results["tokens"].long().flatten()
    return ids, results["logits"].reshape(len(ids), -1)


def verify(module: ProgramModule, path: Path, tokenizer: Any, context_length: int) -> Check:
    if tokenizer is None:
        check = Check(_CONSUMER, reason="the file has no tokenizer")
    elif shutil.which(PROGRAM) is None:
        check = Check(_CONSUMER, reason=f"its program {PROGRAM} is not on the PATH")
    else:
        text = SAMPLE_TEXT[: context_length - 2]  # no character of it takes more than one token
        ids, logits = run_llama_cpp(path, text)
        if ids.tolist() != tokenizer(text)["input_ids"]:
            warn(f"{_CONSUMER} splits a sample text into other tokens than the tokenizer does.")
        check = Check.of(_CONSUMER, logits, module(ids[None].to(module.device)).logits)
    return conclude(check, WEIGHT_TOLERANCE, path)
