"""Text from files as people save them: any Unicode encoding and line end, and Windows' own code page."""

from __future__ import annotations

import math
import re

import charset_normalizer

from fxquant.errors import FxQuantError, warn

_ENCODINGS = ["utf_8", "cp1252", "utf_16", "utf_32"]
# Only for files with zero bytes: any other even number of bytes, "mañana" too, would pass for Chinese in UTF-16.
_UNMARKED = ["utf_16_le", "utf_16_be", "utf_32_le", "utf_32_be"]
_MOST_CHAOS = 0.75  # the library's measure of nonsense: tables and code reach 0.7, other code pages exceed 1
_LEAST_MEASURED = 16  # bytes; on fewer that measure means nothing


def encoding_of(
    content: bytes, what: str, refusal: type[FxQuantError], given: str | None = None, way_out: str = ""
) -> str:
    """Only a byte-order mark overrules `given`. `way_out` ends the advice to save the file as UTF-8."""
    encodings = _ENCODINGS + _UNMARKED if b"\0" in content else _ENCODINGS
    readings = charset_normalizer.from_bytes(
        content, cp_isolation=encodings, threshold=math.inf, preemptive_behaviour=False
    )
    best = min(readings, key=_doubt, default=None)
    if given and not (best and best.bom):
        return given
    if best is None or (_doubt(best) > _MOST_CHAOS and len(content) >= _LEAST_MEASURED):
        raise refusal(
            f"{what} is not text in UTF-8, UTF-16, UTF-32 or Windows-1252: it has another encoding, is damaged, or "
            f"holds binary data. Save it as UTF-8{way_out}."
        )
    if best.encoding != "utf_8" and not best.bom:
        name = "Windows-1252" if best.encoding == "cp1252" else best.encoding.upper().replace("_", "-")
        warn(f"{what} is not UTF-8, so it was read as {name}. If that is wrong, save it as UTF-8{way_out}.")
    return best.encoding


def _doubt(reading: charset_normalizer.CharsetMatch) -> float:
    """Marked or valid UTF-8 text is what it seems, however odd its content."""
    is_certain = reading.bom or (reading.encoding == "utf_8" and b"\0" not in reading.raw)
    return -1.0 if is_certain else reading.chaos


def decode(content: bytes, what: str, refusal: type[FxQuantError]) -> str:
    """The text, with no byte-order mark and LF line ends."""
    text = content.decode(encoding_of(content, what, refusal))
    return without_marks(text, what, refusal).replace("\r\n", "\n").replace("\r", "\n")


def without_marks(text: str, what: str, refusal: type[FxQuantError]) -> str:
    """Without those of byte order and of the file's end."""
    if "\0" in text or text.startswith("\ufffe"):
        raise refusal(f"{what} holds binary data, not text. Save it as text, in UTF-8.")
    return text.lstrip("\ufeff").removesuffix("\x1a")


def unfenced(text: str) -> str:
    """JSON or a table without the code fence that it was copied with. Lines keep their numbers."""
    fenced = re.fullmatch(r"\s*```\w*(\n.*\n)```\s*", text, re.DOTALL)
    return fenced[1] if fenced else text
