"""The HTML report: one file that holds its data, its styles, its script and Plotly."""

from __future__ import annotations

import html
import json
import re
from importlib import resources

from fxquant.config.fields import JsonObject
from fxquant.inspection.diagram import diagram
from fxquant.ir.program import Program


def render(report: JsonObject, events: list[str], frozen: Program | None) -> str:
    """Names reach the page only inside the JSON, and the script sets them only as text."""
    from plotly.offline import get_plotlyjs

    assets = resources.files("fxquant.inspection") / "assets"
    data = report | {"events": events, "graph": frozen and diagram(frozen)}
    parts = {
        "title": html.escape(report["title"].encode("utf-8", "replace").decode()),
        "data": json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
        "style": (assets / "report.css").read_text(encoding="utf-8"),
        "plotly": get_plotlyjs() if report["comparison"] else "",
        "script": "\n".join(
            (assets / f"{name}.js").read_text(encoding="utf-8")
            for name in ("common", "plots", "graph", "table", "main")
        ),
    }
    # In one pass, so that nothing that was put in is read as a slot.
    return re.sub(
        r"\{\{(\w+)\}\}", lambda slot: parts[slot[1]], (assets / "report.html").read_text(encoding="utf-8")
    )
