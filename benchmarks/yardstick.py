"""The data and the scores that every accuracy benchmark shares.

This module depends on no quantizer, so it runs in the peers' environments too and scores all tools alike.
A model is a callable whose result is logits, has a `logits` attribute, or is a tuple that starts with them.

The data folder holds:

    wikitext2/calibration.txt, wikitext2/eval.txt   disjoint parts of WikiText-2's raw test split
    sst2/dev.tsv                                    SST-2's development set (columns `sentence`, `label`)
    imagenet/calibration.tar, imagenet/eval.tar     224x224 images, each named after its class number
"""

from __future__ import annotations

import csv
import math
import sysconfig
import tarfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

LLM = "HuggingFaceTB/SmolLM2-135M"
GPT2 = "openai-community/gpt2"
CNN = "microsoft/resnet-50"
ENCODER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

WINDOW = 512
KINDS = ("wikitext", "code")

# The text of kind "code". It comes from the running interpreter, so figures on it are comparable only
# between runs on the same Python release.
CODE_MODULES = {
    "calibration": (
        "argparse",
        "calendar",
        "configparser",
        "difflib",
        "ftplib",
        "pickle",
        "shutil",
        "tarfile",
    ),
    "eval": ("dataclasses", "fractions", "imaplib", "inspect", "ipaddress", "mailbox", "pdb", "statistics"),
}

Model = Callable[..., object]


class Score(NamedTuple):
    perplexity: float
    kl: float  # KL(reference || model) in nats, averaged over the predicted tokens


def _windows(
    tokenizer: PreTrainedTokenizerBase, data: str | Path, kind: str, split: str, count: int
) -> list[torch.Tensor]:
    if kind == "wikitext":
        files = [Path(data, "wikitext2", f"{split}.txt")]
    elif kind == "code":
        files = [Path(sysconfig.get_path("stdlib"), f"{name}.py") for name in CODE_MODULES[split]]
    else:
        raise ValueError(f"unknown kind of text {kind!r}; choose from {', '.join(KINDS)}")
    text = "\n".join(file.read_text(encoding="utf-8") for file in files)
    tokens = torch.tensor([tokenizer(text, verbose=False)["input_ids"]])
    room = tokens.shape[1] - WINDOW
    if not 0 < count <= room:
        raise ValueError(f"cannot cut {count} windows of {WINDOW} from a text of {tokens.shape[1]} tokens")
    step = room // count
    return [tokens.narrow(1, start, WINDOW).clone() for start in range(0, step * count, step)]


def calibration_text(
    tokenizer: PreTrainedTokenizerBase, data: str | Path, kind: str = "wikitext", count: int = 32
) -> list[torch.Tensor]:
    """Evenly spaced windows of token ids, each of shape (1, WINDOW), to quantize with."""
    return _windows(tokenizer, data, kind, "calibration", count)


def eval_text(
    tokenizer: PreTrainedTokenizerBase, data: str | Path, kind: str = "wikitext", count: int = 16
) -> list[torch.Tensor]:
    """Windows like those of `calibration_text`, from other documents, to score with."""
    return _windows(tokenizer, data, kind, "eval", count)


def logits_of(output: object) -> torch.Tensor:
    """The float32 logits in a model's output."""
    logits = output[0] if isinstance(output, tuple | list) else getattr(output, "logits", output)
    return torch.as_tensor(logits).float()


def _log_probabilities(model: Model, window: torch.Tensor) -> torch.Tensor:
    """The model's distribution for each token of the window after the first."""
    return logits_of(model(window))[0, :-1].log_softmax(-1)


@torch.no_grad()
def perplexity(model: Model, windows: Sequence[torch.Tensor]) -> float:
    """Perplexity over windows of equal length."""
    loss = sum(F.nll_loss(_log_probabilities(model, window), window[0, 1:]).item() for window in windows)
    return math.exp(loss / len(windows))


@torch.no_grad()
def score(model: Model, reference: Model, windows: Sequence[torch.Tensor]) -> Score:
    """The perplexity of `model` and its divergence from the float `reference`, running each once a window."""
    loss = kl = 0.0
    for window in windows:
        ours, theirs = _log_probabilities(model, window), _log_probabilities(reference, window)
        loss += F.nll_loss(ours, window[0, 1:]).item()
        kl += F.kl_div(ours, theirs, reduction="none", log_target=True).sum(-1).mean().item()
    return Score(math.exp(loss / len(windows)), kl / len(windows))


def images(path: str | Path) -> tuple[torch.Tensor, torch.Tensor]:
    """The images of a tar file as (N, 3, 224, 224) with ImageNet's normalization, and their classes."""
    from PIL import Image

    images, classes = [], []
    with tarfile.open(path) as archive:
        for member in archive:
            with Image.open(archive.extractfile(member)) as image:
                images.append(torch.from_numpy(np.array(image)).permute(2, 0, 1))
            classes.append(int(member.name[:3]))
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[:, :, None, None]
    return (torch.stack(images).contiguous() / 255 - mean) / std, torch.tensor(classes)


def sentences(data: str | Path) -> tuple[list[str], torch.Tensor]:
    """The sentences of SST-2's development set, and their labels."""
    texts, labels = [], []
    with Path(data, "sst2", "dev.tsv").open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE):
            texts.append(row["sentence"].strip())
            labels.append(int(row["label"]))
    return texts, torch.tensor(labels)
