"""The report that `fq.inspect` returns."""

from __future__ import annotations

import collections
from dataclasses import dataclass

from fxquant.inspection.summary import LayerSummary, Summary
from fxquant.ir.program import Event


@dataclass(frozen=True)
class Report:
    summary: Summary

    @property
    def quantized_fraction(self) -> float:
        """The share of the float weight bytes that were quantized."""
        return self.summary.quantized_float_bytes / max(self.summary.float_bytes, 1)

    @property
    def layers(self) -> tuple[LayerSummary, ...]:
        return self.summary.layers

    @property
    def events(self) -> tuple[Event, ...]:
        """What each pass changed, skipped or fell back from, and which layers run on kernels."""
        return self.summary.events

    def __str__(self) -> str:
        summary = self.summary
        lines = [
            f"{self.quantized_fraction:.1%} of the weights quantized: "
            f"{summary.float_bytes / 1e6:.1f} MB became {summary.nbytes / 1e6:.1f} MB"
        ]
        formats = collections.Counter((layer.kind, layer.weight, layer.inputs) for layer in self.layers)
        lines += [f"  {count} x {kind}: weights {w}, inputs {x}" for (kind, w, x), count in formats.items()]
        subjects: dict[tuple[str, str, str], list[str]] = {}
        for event in self.events:
            if event.outcome != "changed":
                subjects.setdefault((event.step, event.outcome, event.detail), []).append(event.subject)
        for (step, outcome, detail), names in subjects.items():
            listed = ", ".join(names[:2]) + (f" and {len(names) - 2} more" if len(names) > 2 else "")
            lines.append(f"  {Event(step, outcome, listed, detail)}")  # type: ignore[arg-type]
        return "\n".join(lines)
