"""The tables of figures that eval prints."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from fxquant.evaluation.cost import Timing
from fxquant.evaluation.quality import Scores
from fxquant.evaluation.tasks import TaskScore
from fxquant.inspection import text


class Row(NamedTuple):
    label: str
    reference: float
    value: float
    digits: int = 1


def comparison(rows: Iterable[Row]) -> str:
    lines = [f"{'':<24}{'float':>12}{'quantized':>12}"]
    lines += [
        f"{label:<24}{theirs:>12,.{digits}f}{ours:>12,.{digits}f}" for label, theirs, ours, digits in rows
    ]
    return "\n".join(lines)


def size_row(reference_bytes: int, nbytes: int) -> Row:
    return Row("weights, MB", reference_bytes / 1e6, nbytes / 1e6)


def quality_rows(scores: Scores) -> list[Row]:
    def percent(share: float | None) -> float | None:
        return None if share is None else 100 * share

    figures = (
        ("perplexity", scores.reference_perplexity, scores.perplexity, 2),
        ("KL divergence", 0, scores.kl_divergence, 4),
        ("top-1 agreement, %", 100, percent(scores.top1_agreement), 1),
        ("embedding cosine, mean", 1, scores.mean_cosine, 4),
        ("embedding cosine, worst", 1, scores.worst_cosine, 4),
        ("output SQNR, dB", math.inf, scores.sqnr_db, 1),
        ("pairs in order, %", 100, percent(scores.order_agreement), 1),
        ("entities alike, F1", 1, scores.entity_f1, 3),
        ("words unlike float, %", 0, percent(scores.word_error_rate), 1),
    )
    return [
        Row(label, theirs, ours, digits)
        for label, theirs, ours, digits in figures
        if theirs is not None and ours is not None
    ]


def speed_row(timing: Timing) -> Row:
    work, tokens, theirs, ours = timing
    if work in ("prefill", "decode"):
        return Row(f"{work}, tokens/s", tokens / theirs, tokens / ours)
    return Row(f"{tokens} tokens, ms" if work == "answer" else "one sample, ms", 1000 * theirs, 1000 * ours)


def task_table(columns: Mapping[str, Sequence[TaskScore]]) -> str:
    """`columns` has a model's scores for each heading."""
    rows: dict[tuple[str, str], list[str]] = {("task", "metric"): list(columns)}
    for scores in columns.values():
        for task, metric, value, stderr in scores:
            cell = f"{value:.4f}" if stderr is None else f"{value:.4f} ± {stderr:.4f}"
            rows.setdefault((task, metric), []).append(cell)
    return "\n".join(text.table([(*key, *cells) for key, cells in rows.items()], left=2, indent=""))
