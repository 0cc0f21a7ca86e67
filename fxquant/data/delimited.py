"""CSV and TSV as spreadsheets and people write them."""

from __future__ import annotations

import csv
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

from fxquant.data.columns import folded
from fxquant.data.samples import Quota
from fxquant.errors import DataError, warn

_DELIMITERS = ",;\t|"
_HEAD_ROWS = 50
_LINES_A_ROW = 4  # leaves room for blank rows, and for those whose cell is empty
Line = tuple[int, list[str]]  # the number of its first line, and its cells


def delimited_rows(
    blocks: Iterator[str], what: str, names: Collection[str], quota: Quota
) -> Iterator[tuple[str, dict[str, str]]]:
    """Each row with its place. `names` are folded column names by which the header can be recognized."""
    text, is_whole = _start(blocks, quota)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    declared = re.match(r'"?sep=(.)"?\n', text, re.IGNORECASE)
    text = text[declared.end() - 1 :] if declared else text
    heads = {mark: _head(text, mark) for mark in (declared[1] if declared else _DELIMITERS)}
    found = [(line, mark) for mark, head in heads.items() if (line := _header(head, names))]
    if not found:
        return
    # The delimiter is the one that finds a known name, else the one under which most rows agree with the header.
    (start, header), mark = max(found, key=lambda pair: _merit(pair[0], heads[pair[1]], names))
    is_single = len(header) == 1
    most = _LINES_A_ROW * quota.rows + _HEAD_ROWS
    lines = _lines(text, mark, what, most, trims=not is_single, is_whole=is_whole)
    is_whole, lines = is_whole and len(lines) < most, [line for line in lines if line[0] >= start]
    if folded_names(header) & set(names) or not any(len(cell.split()) > 3 for cell in header):
        lines = lines[1:]
    else:  # the first row is a sample already
        header = [str(index + 1) for index in range(len(header))]
    header = [cell.strip() for cell in header]
    if repeated := [name for name, count in Counter(header).items() if count > 1 and folded(name) in names]:
        raise DataError(f"{what} has two columns named {repeated[0]!r}. Rename one of them.")
    for number, cells in _without_notes(lines, _filled(header), what) if is_whole else lines:
        cells = [mark.join(cells)] if is_single else cells
        if _filled(cells[len(header) :]):
            raise DataError(
                f"Line {number} of {what} has {len(cells)} cells, but its header has {len(header)}. "
                f"Put quotes around text that holds {mark!r}."
            )
        if _filled(cells) and [cell.strip() for cell in cells] != header:  # joined files repeat their header
            yield f"line {number}", {name: cell for name, cell in zip(header, cells, strict=False) if name}


def _start(blocks: Iterator[str], quota: Quota) -> tuple[str, bool]:
    """Enough whole lines to fill the quota, and whether they are the whole table."""
    kept, size, lines = list[str](), 0, 0
    for block in blocks:
        if size >= quota.size and lines > _LINES_A_ROW * quota.least_rows + _HEAD_ROWS:
            return "".join(kept).rpartition("\n")[0], False
        kept.append(block)
        size, lines = size + len(block), lines + block.count("\n")
    return "".join(kept), True


def folded_names(cells: list[str]) -> set[str]:
    return {folded(cell) for cell in cells if len(cell) < 100}


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _read(text: str, mark: str, *, is_whole: bool = True, **dialect: Any) -> Iterator[Line]:
    lines = (found[0] for found in re.finditer(r"[^\n]*\n|[^\n]+", text))  # StringIO would copy it fourfold
    reader, number = csv.reader(lines, delimiter=mark, **dialect), 1
    try:
        for cells in reader:
            yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        is_cut_short = not is_whole and next(lines, None) is None and 2 * number > reader.line_num
        if not is_cut_short:
            raise csv.Error(number) from error


def _head(text: str, mark: str) -> list[Line]:
    lines = _read(text[: 1 << 20], mark, skipinitialspace=True)
    return list(itertools.islice((line for line in lines if _filled(line[1])), _HEAD_ROWS))


def _header(head: list[Line], names: Collection[str]) -> Line | None:
    """The first row with a known name, or else the first that is as full as most. Titles come before it."""
    if not head:
        return None
    usual = Counter(_filled(cells) for _, cells in head).most_common(1)[0][0]
    full = [line for line in head if _filled(line[1]) >= usual]
    named = [line for line in head if folded_names(line[1]) & set(names)]
    return ([line for line in named if line in full] or named or full)[0]


def _merit(header: Line, head: list[Line], names: Collection[str]) -> tuple[bool, float, int]:
    below = [cells for number, cells in head if number >= header[0]]
    agreement = sum(len(cells) == len(header[1]) for cells in below) / len(below)
    is_named = bool(folded_names(header[1]) & set(names))
    if len(header[1]) == 1:
        return is_named, 0.0 if is_named else 0.8, 1
    return is_named, agreement, len(header[1])


def _lines(text: str, mark: str, what: str, most: int, *, trims: bool, is_whole: bool) -> list[Line]:
    for is_padded in (False, True):
        candidate = (
            re.sub(rf'(?<!")" +(?={re.escape(mark)}|$)', '"', text, flags=re.MULTILINE) if is_padded else text
        )
        try:
            lines = _read(candidate, mark, is_whole=is_whole, strict=True, skipinitialspace=trims)
            return list(itertools.islice(lines, most))
        except csv.Error as error:
            number = error.args[0]
    if mark == "\t":  # many TSV files quote nothing, so that a quotation mark is just text
        return list(itertools.islice(_read(text, mark, quoting=csv.QUOTE_NONE), most))
    raise DataError(f'Line {number} of {what} has a stray or unclosed quote. Inside quotes, write " as "".')


def _without_notes(lines: list[Line], width: int, what: str) -> list[Line]:
    """Notes stand below a table of several columns, after a blank row, each alone in the first cell.

    A last row of totals is no sample either.
    """
    end = len(lines)
    while end and not _filled(lines[end - 1][1][1:]):
        end -= 1
    blank = next((index for index in range(end, len(lines)) if not _filled(lines[index][1])), len(lines))
    if 0 < end <= blank and folded(lines[end - 1][1][0]) in ("total", "totals"):
        blank = end - 1
    notes = [number for number, cells in lines[blank:] if _filled(cells)]
    if width < 2 or not end or not notes:
        return lines
    warn(f"What follows the table in {what}, from line {notes[0]} on, was taken for notes and left out.")
    return lines[:blank]
