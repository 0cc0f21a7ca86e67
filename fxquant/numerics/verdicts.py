"""Whether a loss matters. docs/quality.md says how measurements set the limits."""

from __future__ import annotations

from typing import Literal

Verdict = Literal["negligible", "noticeable", "severe"]
VERDICTS: tuple[Verdict, ...] = ("negligible", "noticeable", "severe")
# A language model's perplexity rises by about 1% and 15% there.
KL_LIMITS = (0.01, 0.15)
# Of outputs that are no scores. An embedding's cosine is about 0.999 and 0.98 there.
ERROR_LIMITS = (0.05, 0.2)

_MEANINGS: dict[Verdict, str] = {
    "negligible": "the model is as good as the float one",
    "noticeable": "some answers will differ, so check it on your own task",
    "severe": "expect clearly worse answers",
}


def verdict_of(kl: float | None, error: float | None, may_be_values: bool = False) -> Verdict | None:
    """By the KL divergence where the outputs are scores, and else by their relative error. In doubt, the worse."""
    if may_be_values:
        return max(
            filter(None, (verdict_of(kl, None), verdict_of(None, error))), key=VERDICTS.index, default=None
        )
    figure, (small, large) = (error, ERROR_LIMITS) if kl is None else (kl, KL_LIMITS)
    if figure is None:
        return None
    if figure < small:
        return "negligible"
    return "noticeable" if figure < large else "severe"  # NaN too


def error_at(sqnr_db: float | None) -> float | None:
    return None if sqnr_db is None else 10 ** (-sqnr_db / 20)


def sentence(verdict: Verdict) -> str:
    return f"The loss is {verdict}: {_MEANINGS[verdict]}."
