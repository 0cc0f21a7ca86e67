"""Text from files as people save them: any Unicode encoding and line end, and Windows' own code page."""

from __future__ import annotations

import codecs
import re

from fxquant.errors import FxQuantError, warn

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# In Western European text accents are sparse. Runs of them mean another script, and so another code page.
_ACCENT_RUN = re.compile(rb"[\x80-\xff]{4}")


def decode(
    content: bytes, what: str, refusal: type[FxQuantError], encoding: str | None = None, way_out: str = ""
) -> str:
    """The text, with no byte-order mark and LF line ends. `way_out` ends the advice to save it as UTF-8."""
    chosen = _marked_encoding(content) or encoding or _unmarked_encoding(content)
    try:
        text = content.decode(chosen)
    except LookupError:
        raise refusal(f"Unknown encoding {encoding!r}. Use a name such as utf-8, cp1252 or gbk.") from None
    except UnicodeError as error:
        text = _as_western(content) if (chosen, encoding) == ("utf-8", None) else ""
        if not text:
            line = content.count(b"\n", 0, getattr(error, "start", 0)) + 1
            raise refusal(f"{what} is not {chosen} text (line {line}). Save it as UTF-8{way_out}.") from None
        warn(
            f"{what} is not UTF-8, so it was read as Windows-1252. If that is wrong, save it as UTF-8{way_out}."
        )
    if "\0" in text:
        raise refusal(f"{what} holds binary data, not text. Save it as text, in UTF-8.")
    return text.lstrip("\ufeff").removesuffix("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def unfenced(text: str) -> str:
    """JSON or a table without the code fence that it was copied with. Lines keep their numbers."""
    fenced = re.fullmatch(r"\s*```\w*(\n.*\n)```\s*", text, re.DOTALL)
    return fenced[1] if fenced else text


def _marked_encoding(content: bytes) -> str | None:
    if content.startswith(codecs.BOM_UTF8):
        return "utf-8-sig"
    return next((name for mark, name in _MARKS if content.startswith(mark)), None)


def _unmarked_encoding(content: bytes) -> str:
    """UTF-16 and UTF-32 give themselves away by where their zero bytes are."""
    head = content[:4096]
    zeros = tuple(2 * head[start::4].count(0) > len(head[start::4]) for start in range(4))
    patterns = {
        (False, True, False, True): "utf-16-le",
        (True, False, True, False): "utf-16-be",
        (False, True, True, True): "utf-32-le",
        (True, True, True, False): "utf-32-be",
    }
    return patterns.get(zeros, "utf-8")  # type: ignore[arg-type]


def _as_western(content: bytes) -> str:
    """Nothing for a file that is damaged UTF-8, or in another script."""
    if _ACCENT_RUN.search(content) or not content.decode("utf-8", "ignore").isascii():
        return ""
    try:
        return content.decode("cp1252")
    except UnicodeError:
        return ""
