"""Figures, names and tables as text."""

from __future__ import annotations

import collections
import html
import re
from collections.abc import Iterable, Sequence

from fxquant.inspection.summary import LayerSummary
from fxquant.ir.program import Event, Outcome


def size(count: float) -> str:
    for unit, name in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB")):
        if count >= unit:
            return f"{count / unit:.{2 if count < 10 * unit else 1}f} {name}"
    return f"{count:.0f} B"


def share(value: float | None) -> str:
    if value is None:
        return "-"
    return "0" if not value else f"{value:.2%}" if value < 0.1 else f"{value:.1%}"


def figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.3g}"


def printable(text: str) -> str:
    """Control characters in a name are shown, and do not reach the terminal."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def without_numbers(name: str) -> str:
    """The name with * for each part of a path that is a number."""
    return re.sub(r"(?<=\.)\d+(?![^.,\s])|^\d+(?=\.)", "*", name)


def folded(names: Iterable[str], most: int = 3) -> str:
    """Names in few words: those that differ only in their numbers become one, with a count."""
    alike: dict[str, list[str]] = {}
    for name in dict.fromkeys(names):
        alike.setdefault(without_numbers(name), []).append(name)
    words = [own[0] if len(own) == 1 else f"{pattern} ({len(own)})" for pattern, own in alike.items()]
    rest = sum(len(own) for own in list(alike.values())[most:])
    return ", ".join(words[:most]) + (f" and {rest} more" if rest else "")


def table(rows: Sequence[Sequence[str]], left: int = 1, indent: str = "  ") -> list[str]:
    """The first `left` columns are set left, and the others right."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]

    def padded(column: int, cell: str) -> str:
        return cell.ljust(widths[column]) if column < left else cell.rjust(widths[column])

    return [(indent + "  ".join(padded(*entry) for entry in enumerate(row))).rstrip() for row in rows]


def formats(layers: Iterable[LayerSummary]) -> dict[str, list[str]]:
    """The names of the layers that are quantized alike."""
    alike = collections.defaultdict(list)
    for layer in layers:
        alike[f"{layer.kind}: weights {layer.weight}, inputs {layer.inputs}"].append(layer.name)
    return alike


def event_lines(events: Iterable[Event]) -> list[str]:
    """What was skipped, noted or fallen back from, with equal events in one line."""
    subjects: dict[tuple[str, Outcome, str], list[str]] = {}
    for event in events:
        if event.outcome != "changed":
            subjects.setdefault((event.step, event.outcome, event.detail), []).append(event.subject)
    return [
        str(Event(step, outcome, folded(names, 2), detail))
        for (step, outcome, detail), names in subjects.items()
    ]


def preformatted(text: str) -> str:
    return f"<pre>{html.escape(text)}</pre>"
