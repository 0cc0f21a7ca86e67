"""Reloads a checkpoint with transformers and the format's own package, and compares logits."""

from __future__ import annotations

import dataclasses
import json
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from fxquant.backends import exported as common
from fxquant.backends.checkpoints import reload
from fxquant.backends.checkpoints.contents import Contents
from fxquant.backends.exported import Check, Exported
from fxquant.capture.module import ProgramModule
from fxquant.errors import ExportError

# amd-quark pins an older transformers and onnx than fxquant's, so it may need an interpreter of its own.
PYTHON_VARIABLE = "FXQUANT_CONSUMER_PYTHON"
PACKAGES = {"compressed-tensors": "compressed-tensors", "quark": "amd-quark"}


class Reloaded(NamedTuple):
    consumer: str
    logits: Tensor | None
    facts: dict[str, Any]  # "missing_keys" and "unexpected_keys", or "error"


def reload_checkpoints(
    package: str, jobs: Sequence[tuple[Path, dict[str, Tensor]]], python: str
) -> list[Reloaded] | None:
    """Runs each folder on its inputs, all in one process. None if `python` lacks the package."""
    with tempfile.TemporaryDirectory() as scratch:
        files = [
            [str(folder), f"{scratch}/{n}.in", f"{scratch}/{n}.out"] for n, (folder, _) in enumerate(jobs)
        ]
        for (_, inputs), (_, file, _) in zip(jobs, files, strict=True):
            save_file({name: tensor.clone() for name, tensor in inputs.items()}, file)
        Path(scratch, "jobs.json").write_text(json.dumps(files), encoding="utf-8")
        # Quark builds an extension on first use, with the ninja of its environment.
        search_path = os.pathsep.join([str(Path(python).parent), os.environ.get("PATH", "")])
        command = [python, "-P", reload.__file__, package, f"{scratch}/jobs.json"]
        try:
            run = subprocess.run(
                command, capture_output=True, text=True, env=os.environ | {"PATH": search_path}
            )
        except OSError as error:
            raise ExportError(f"Cannot start {python}: {error}. Check {PYTHON_VARIABLE}.") from error
        if run.returncode == reload.PACKAGE_MISSING:
            return None
        consumer = run.stdout.partition("\n")[0] or package
        crash = Reloaded(consumer, None, {"error": run.stderr.strip().rpartition("\n")[2] or "it crashed"})
        return [_read(consumer, file) if Path(file).exists() else crash for _, _, file in files]


def _read(consumer: str, file: str) -> Reloaded:
    with safe_open(file, "pt") as results:
        facts = json.loads(results.metadata()["facts"])
        return Reloaded(consumer, None if "error" in facts else results.get_tensor("logits").clone(), facts)


def verified(
    module: ProgramModule,
    contents: Contents,
    exported: Exported,
    tokenizer: Any,
    obstacle: str | None = None,
    excuse: str | None = None,
) -> Exported:
    """`obstacle` is why no consumer here can run the checkpoint, and `excuse` why some versions cannot."""
    package = PACKAGES[contents.format]
    inputs = _sample_inputs(module, common.find_tokenizer(module.program, tokenizer))
    if contents.architecture.model is None:
        obstacle = "the model's code is not part of transformers"
    if obstacle or inputs is None:
        check = Check(package, reason=obstacle or "the model takes other inputs than tokens or pictures")
    else:
        check = _compare(module, package, exported.path, inputs, excuse)
    tolerance = common.ACTIVATION_TOLERANCE if contents.quantizes_activations else common.WEIGHT_TOLERANCE
    return dataclasses.replace(exported, check=common.conclude(check, tolerance, exported.path))


def _compare(
    module: ProgramModule, package: str, path: Path, inputs: dict[str, Tensor], excuse: str | None
) -> Check:
    for python in dict.fromkeys(filter(None, (os.environ.get(PYTHON_VARIABLE), sys.executable))):
        if results := reload_checkpoints(package, [(path, inputs)], python):
            consumer, logits, facts = results[0]
            if logits is not None:
                ours = module(**{name: tensor.to(module.device) for name, tensor in inputs.items()})
                return Check.of(consumer, logits, ours[0])
            if excuse:
                return Check(consumer, reason=excuse)
            raise common.failed_check(path, f"{consumer} cannot run it ({facts['error'].splitlines()[0]})")
    return Check(package, reason=f"it is not installed, here or in a Python that {PYTHON_VARIABLE} names")


def _sample_inputs(module: ProgramModule, tokenizer: Any) -> dict[str, Tensor] | None:
    signature, generator = module.program.signature, torch.Generator().manual_seed(0)
    config = module.config.get_text_config()

    def tokens() -> Tensor:
        if tokenizer is None:
            return torch.randint(config.vocab_size, (32,), generator=generator)
        return torch.tensor(tokenizer(common.SAMPLE_TEXT)["input_ids"]) % config.vocab_size

    if signature.is_causal_lm:
        return {"input_ids": tokens()[None, : min(64, getattr(config, "max_position_embeddings", 64))]}
    inputs = {}
    for entry in signature.inputs:
        shape = [signature.probes[0][size] if isinstance(size, str) else size for size in entry.dims]
        if entry.name == "pixel_values":
            inputs[entry.name] = torch.randn(shape, generator=generator).to(entry.dtype)
        elif entry.name.endswith("input_ids"):
            ids = tokens()
            inputs[entry.name] = ids[torch.arange(math.prod(shape)) % len(ids)].reshape(shape)
        elif entry.default is None:
            return None
    return inputs
