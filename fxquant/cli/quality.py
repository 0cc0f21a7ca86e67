"""How far a model's results are from its float model's, in the figures that suit its kind."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import fxquant as fq
from fxquant.cli import models
from fxquant.cli.dataloader import Batch
from fxquant.cli.models import Subject
from fxquant.runs.progress import progress

Rows = dict[str, tuple[float, float]]  # each figure for (the float model, the model)
_LOUDEST_DB = 200.0


@torch.no_grad()
def _named_output(model: Any, batch: Batch) -> tuple[str, Tensor]:
    output = model(**batch)
    named = output if isinstance(output, Mapping) else {"output": output}
    floats = {
        name: tensor
        for name, value in named.items()
        for tensor in (value[:1] if isinstance(value, (list, tuple)) else [value])
        if isinstance(tensor, Tensor) and tensor.is_floating_point()
    }
    if not floats:
        raise fq.InputError("The model returns no float tensor to compare. Evaluate it from Python.")
    name = "logits" if "logits" in floats else next(iter(floats))
    return name, floats[name].float()


def main_output(model: Any, batch: Batch) -> Tensor:
    """The logits, or else the first float result."""
    return _named_output(model, batch)[1]


def decibels(ours: Tensor, theirs: Tensor) -> float:
    """The signal-to-quantization-noise ratio."""
    finite = theirs.isfinite()
    return _ratio(
        float(theirs[finite].double().square().sum()), float((ours - theirs)[finite].double().square().sum())
    )


def _ratio(signal: float, noise: float) -> float:
    return 10 * math.log10(max(signal, 1e-30) / noise) if noise else _LOUDEST_DB


def edit_distance(words: Sequence[object], expected: Sequence[object]) -> int:
    row = list(range(len(expected) + 1))
    for word in words:
        above, row = row, [row[0] + 1]
        for index, other in enumerate(expected):
            row.append(min(above[index] + (word != other), above[index + 1] + 1, row[index] + 1))
    return row[-1]


def word_error_rate(texts: Sequence[str], expected: Sequence[str]) -> float:
    """In percent of the expected words."""
    edits = sum(edit_distance(a.split(), b.split()) for a, b in zip(texts, expected, strict=True))
    return 100 * edits / max(sum(len(text.split()) for text in expected), 1)


class _Tally:
    """Means of figures that are added a few values at a time."""

    def __init__(self) -> None:
        self.values: dict[str, list[Tensor]] = {}

    def add(self, **figures: Tensor) -> None:
        for name, values in figures.items():
            self.values.setdefault(name, []).append(values.double().flatten())

    def __getitem__(self, name: str) -> Tensor:
        return torch.cat(self.values[name])

    def mean(self, name: str) -> float:
        return float(self[name].mean())

    def add_choices(self, ours: Tensor, theirs: Tensor) -> tuple[Tensor, Tensor]:
        """For [choices, classes] logits. Returns their log-probabilities."""
        ours, theirs = ours.log_softmax(dim=-1), theirs.log_softmax(dim=-1)
        terms = functional.kl_div(ours, theirs, reduction="none", log_target=True)
        divergence = terms.masked_fill(theirs.isneginf(), 0).sum(dim=-1)
        self.add(divergence=divergence, agreement=ours.argmax(-1) == theirs.argmax(-1))
        return ours, theirs

    def rows(self) -> Rows:
        rows: Rows = {}
        if "loss" in self.values:
            rows["perplexity"] = tuple(self[name].mean().exp().item() for name in ("float_loss", "loss"))  # type: ignore[assignment]
        if "divergence" in self.values:
            rows["KL divergence"] = (0.0, max(self.mean("divergence"), 0.0))
            rows["top-1 agreement, %"] = (100.0, 100 * self.mean("agreement"))
        if "cosine" in self.values:
            rows["embedding cosine, mean"] = (1.0, self.mean("cosine"))
            rows["embedding cosine, worst"] = (1.0, float(self["cosine"].min()))
        if "signal" in self.values:
            rows["output SQNR, dB"] = (math.inf, _ratio(self.mean("signal"), self.mean("noise")))
        return rows


def measure(model: Any, original: Subject, batches: Sequence[Batch]) -> Rows:
    """`batches` have an encoder-decoder's decoder inputs already."""
    tally = _Tally()
    texts: tuple[list[str], list[str]] = ([], [])
    is_ctc = original.is_ctc
    for batch in progress(batches, "Evaluating"):
        (name, theirs), ours = _named_output(original.model, batch), main_output(model, batch)
        if ours.shape != theirs.shape:
            raise fq.InputError(
                f"{original.name} gives results of another shape. Pass the model's own source."
            )
        if original.is_causal_lm:
            _add_language(tally, ours, theirs, batch)
            continue
        _add_outputs(
            tally,
            name,
            ours,
            theirs,
            batch.get("decoder_attention_mask" if original.generates else "attention_mask"),
        )
        if original.generates or is_ctc:
            for found, of, logits in zip(texts, (model, original.model), (ours, theirs), strict=True):
                tokens = logits.argmax(-1) if is_ctc else models.answer(of, batch)
                with models.quietly():
                    found += original.tokenizer.batch_decode(tokens, skip_special_tokens=not is_ctc)
    return tally.rows() | ({"words unlike float, %": (0.0, word_error_rate(*texts))} if texts[0] else {})


def _add_language(tally: _Tally, ours: Tensor, theirs: Tensor, batch: Batch) -> None:
    ids = batch["input_ids"]
    mask = batch.get("attention_mask", torch.ones_like(ids)).bool()
    scored = mask[:, :-1] & mask[:, 1:]
    scores = tally.add_choices(ours[:, :-1][scored], theirs[:, :-1][scored])
    loss, float_loss = (functional.nll_loss(side, ids[:, 1:][scored], reduction="none") for side in scores)
    tally.add(loss=loss, float_loss=float_loss)


def _add_outputs(tally: _Tally, name: str, ours: Tensor, theirs: Tensor, mask: Tensor | None) -> None:
    if name == "last_hidden_state":
        tally.add(cosine=functional.cosine_similarity(_pooled(ours, mask), _pooled(theirs, mask)))
    if theirs.dim() == 4:  # a map, whose classes or channels come before its height and width
        ours, theirs = ours.movedim(1, -1), theirs.movedim(1, -1)
    if mask is not None and theirs.shape[:2] == mask.shape:
        ours, theirs = ours[mask.bool()], theirs[mask.bool()]
    if name.endswith("logits") and theirs.shape[-1] > 1:
        tally.add_choices(ours.flatten(0, -2), theirs.flatten(0, -2))
    finite = theirs.isfinite()
    tally.add(signal=theirs[finite].square().sum(), noise=(ours - theirs)[finite].square().sum())


def _pooled(states: Tensor, mask: Tensor | None) -> Tensor:
    """The mean over tokens or pixels, as most embedding models take it."""
    if states.dim() != 3:
        return states if states.dim() == 2 else states.flatten(2).mean(dim=2)
    has_mask = mask is not None and mask.shape == states.shape[:2]
    return (states * mask[..., None] if has_mask else states).mean(dim=1)  # type: ignore[index]
