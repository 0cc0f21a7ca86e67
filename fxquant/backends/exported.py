"""What the exports of transformers models share: their tokenizer, their check and their report."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor

from fxquant.errors import ExportError, warn
from fxquant.ir.program import Program

SAMPLE_TEXT = (
    "The lighthouse keeper wrote down the weather every morning. On 14 March 1921, he noted that the wind "
    "had turned to the north, and that two ships were waiting outside the harbour for the fog to lift."
)
# Consumers round in their own order, which moves logits a little, and more where each flipped activation
# code flips others. A misread weight moves them by about their own size.
WEIGHT_TOLERANCE = 0.15
ACTIVATION_TOLERANCE = 0.6


@dataclass(frozen=True)
class Check:
    """How a consumer's logits compare with the frozen graph's, or why they were not compared."""

    consumer: str
    error: float | None = None  # the relative L2 distance, after each position's mean is removed
    agreement: float | None = None  # the share of positions with the same top prediction
    reason: str = ""

    @staticmethod
    def of(consumer: str, theirs: Tensor, ours: Tensor) -> Check:
        theirs, ours = theirs.double().reshape(ours.shape), ours.double().cpu()
        if ours.shape[-1] > 2:  # a softmax ignores the mean, whose size would hide any error
            theirs, ours = (x - x.mean(-1, keepdim=True) for x in (theirs, ours))
        agreement = (theirs.argmax(-1) == ours.argmax(-1)).double().mean()
        return Check(consumer, float((theirs - ours).norm() / ours.norm().clamp(min=1e-30)), float(agreement))

    def __str__(self) -> str:
        if self.error is None:
            return f"Not checked with {self.consumer}: {self.reason}."
        return (
            f"Checked with {self.consumer}: its logits differ from the quantized model's by {self.error:.2g} "
            f"(relative), and {self.agreement:.0%} of the top predictions agree."
        )


@dataclass(frozen=True)
class Exported:
    """What `fq.export` returns for a checkpoint or a GGUF file."""

    path: Path
    format: str
    nbytes: int
    notices: tuple[str, ...] = ()
    check: Check | None = None

    def __str__(self) -> str:
        return f"Wrote {self.path} ({self.format}, {self.nbytes / 1e6:,.1f} MB)."


def announce(notices: list[str]) -> tuple[str, ...]:
    distinct = tuple(dict.fromkeys(notices))
    for notice in distinct:
        warn(notice)
    return distinct


def conclude(check: Check, tolerance: float, path: Path) -> Check:
    print(check)
    if check.error is not None and not check.error <= tolerance:
        raise failed_check(path, f"{check.consumer} computes other logits from it (by {check.error:.2g})")
    return check


def failed_check(path: Path, problem: str) -> ExportError:
    return ExportError(
        f"{path} was written, but {problem}. Do not deploy it unchecked; another format or a newer "
        "consumer may serve. To skip this check, pass verify=False."
    )


def refuse_options(format: str, options: dict[str, Any], allowed: tuple[str, ...]) -> None:
    if options:
        raise ExportError(f"{format} has no option {next(iter(options))!r}; it takes {', '.join(allowed)}.")


def find_tokenizer(program: Program, given: Any) -> Any:
    """The given tokenizer, or else the one that lies on this machine beside the original model, if any."""
    if given is not None:
        if not hasattr(given, "save_pretrained"):
            raise ExportError(f"tokenizer must be a transformers tokenizer, not a {type(given).__name__}.")
        return given
    source = program.metadata["hf_config"].get("_name_or_path")
    try:
        # Given no tokenizer files, AutoTokenizer makes up an empty tokenizer.
        transformers.utils.cached_file(source, "tokenizer.json", local_files_only=True)
        return transformers.AutoTokenizer.from_pretrained(
            source, local_files_only=True, trust_remote_code=False
        )
    except (OSError, ValueError, TypeError):
        return None


def some(names: list[str]) -> str:
    """A list of names that fits in a sentence."""
    return " and ".join(names) if len(names) <= 2 else f"{names[0]} and {len(names) - 1} more"
