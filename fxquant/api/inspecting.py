"""inspect."""

from __future__ import annotations

from typing import Any

from fxquant.api.frozen import frozen_module
from fxquant.inspection.report import Report
from fxquant.inspection.summary import summarize


def inspect(quantized: Any) -> Report:
    """What was quantized and how, what was left alone and why."""
    return Report(summarize(frozen_module(quantized, "inspect").program))
