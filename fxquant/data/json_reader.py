"""JSON documents from a stream of text, in memory that follows the rows that are wanted."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator

from fxquant.data.files import BLOCK
from fxquant.data.samples import Quota
from fxquant.errors import DataError

_GAP = re.compile(r"[\s\ufeff]*")
_DECODER = json.JSONDecoder(strict=False)
_MOST_COLUMNS = 100


class JsonReader:
    """The library parses each value that fits in a block. A larger list or object is read an entry at a time,
    and keeps only its first entries.
    """

    def __init__(self, blocks: Iterator[str], what: str, quota: Quota) -> None:
        self.blocks, self.what, self.quota = blocks, what, quota
        self.text, self.at = "", 0
        self.passed = 0  # characters before `text`
        self.is_all, self.has_stopped = False, False
        self._counted, self._line = 0, 1

    def documents(self) -> Iterator[tuple[str, object]]:
        """Each with its place."""
        while not self.has_stopped and self._peek():
            line = self._line_at(self.at)
            try:
                value = self._value(is_outermost=True)
            except json.JSONDecodeError as error:
                raise self._broken(self._line_at(error.pos), error.msg) from None
            except DataError:
                raise
            except (ValueError, RecursionError):
                raise self._broken(line, "it is nested too deeply, or has a huge number") from None
            yield f"line {line}", value

    def _broken(self, line: int, cause: str) -> DataError:
        return DataError(f"Line {line} of {self.what} is not valid JSON ({cause}). Mend or remove it.")

    def _line_at(self, place: int) -> int:
        self._line += self.text.count("\n", self._counted, place)
        self._counted = max(self._counted, place)
        return self._line

    def _fill(self, size: int) -> None:
        """Holds at least `size` characters ahead, if there are so many."""
        if self.is_all or len(self.text) - self.at >= size:
            return
        self._line_at(self.at)
        parts = [self.text[self.at :]]
        while not self.is_all and sum(map(len, parts)) < size:
            block = next(self.blocks, None)
            parts.append(block or "")
            self.is_all = block is None
        self.text, self.passed, self.at, self._counted = "".join(parts), self.passed + self.at, 0, 0

    def _peek(self) -> str:
        """The next character that is no space; none at the end."""
        while True:
            self._fill(BLOCK)
            self.at = _GAP.match(self.text, self.at).end()  # type: ignore[union-attr]
            if self.is_all or len(self.text) - self.at >= BLOCK:
                return self.text[self.at : self.at + 1]

    def _take(self, marks: str) -> str:
        if not (mark := self._peek()) or mark not in marks:
            raise json.JSONDecodeError(f"Expecting {' or '.join(map(repr, marks))}", self.text, self.at)
        self.at += 1
        return mark

    def _value(self, *, is_outermost: bool = False) -> object:
        first = self._peek()
        while True:
            try:
                value, self.at = _DECODER.raw_decode(self.text, self.at)
            except json.JSONDecodeError as error:
                if not self.is_all and first in "[{":
                    return self._entries(is_outermost)
                if self.is_all or first != '"' or not self._may_be_cut(error):
                    raise
                self._fill(2 * (len(self.text) - self.at))
            else:
                return value

    def _may_be_cut(self, error: json.JSONDecodeError) -> bool:
        return error.pos == self.at or error.pos >= len(self.text) - len(r"\ud83d\ude00")

    def _entries(self, is_outermost: bool) -> object:
        is_list = self._take("[{") == "["
        close, start = "]" if is_list else "}", self.passed + self.at
        entries: dict[object, object] = {}
        size, mark = 0, self._take(close) if self._peek() == close else ","
        while mark == ",":
            # An object's members are few unless they are rows, and the one that is wanted may come last.
            is_full = self.quota.is_met(len(entries), size) and (is_list or len(entries) > _MOST_COLUMNS)
            if is_full and is_list and is_outermost:
                self.has_stopped = True
                break
            key = len(entries) if is_list else self._key()
            value = self._value()
            if not is_full:
                entries[key], size = value, self.passed + self.at - start
            mark = self._take("," + close)
        return list(entries.values()) if is_list else entries

    def _key(self) -> object:
        self._take('"')
        self.at -= 1
        key = self._value()
        self._take(":")
        return key
