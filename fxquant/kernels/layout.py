"""The structs and constants of csrc/steps.h, read from that file so that the two sides cannot drift."""

from __future__ import annotations

import re
import struct
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

from fxquant.kernels.compiler import SOURCES

Fields = Mapping[str, Any]


class Struct(NamedTuple):
    words: int
    fields: dict[str, tuple[int, str]]  # each field's first word, and its C type


def _parse(header: str) -> tuple[SimpleNamespace, dict[str, Struct]]:
    header = re.sub(r"/\*.*?\*/", "", header, flags=re.DOTALL)
    constants = {}
    for body in re.findall(r"enum \w+ \{(.*?)\}", header, flags=re.DOTALL):
        for position, (name, value) in enumerate(re.findall(r"(\w+)(?: = (\d+))?", body)):
            constants[name] = int(value or position)
    structs: dict[str, Struct] = {}
    for body, name in re.findall(r"typedef struct \{(.*?)\} (\w+);", header, flags=re.DOTALL):
        words, fields = 0, {}
        for c_type, field, count in re.findall(r"(\w+) \*?(\w+)(?:\[(\d+)\])?;", body):
            fields[field] = (words, c_type)
            words += int(count or 1) * (structs[c_type].words if c_type in structs else 1)
        structs[name] = Struct(words, fields)
    return SimpleNamespace(**constants), structs


C, STRUCTS = _parse((SOURCES / "steps.h").read_text(encoding="utf-8"))
_DOUBLE, _WORD = struct.Struct("d"), struct.Struct("q")


class Encoded(NamedTuple):
    words: list[int]  # zero where no value is given
    deferred: list[tuple[int, Any]]  # the place of each value that is no number


def encode(name: str, values: Fields, start: Encoded | None = None) -> Encoded:
    """A struct with these values, and with those of `start`."""
    words, deferred = (start.words[:], start.deferred[:]) if start else ([0] * STRUCTS[name].words, [])

    def fill(fields: dict[str, tuple[int, str]], base: int, given: Fields) -> None:
        for field, value in given.items():
            if value is None:
                continue
            offset, c_type = fields[field]
            if c_type in STRUCTS:
                fill(STRUCTS[c_type].fields, base + offset, value)
            elif c_type == "double":
                words[base + offset] = _WORD.unpack(_DOUBLE.pack(value))[0]
            else:
                for index, item in enumerate(
                    value if type(value) in (list, tuple) else (value,), base + offset
                ):
                    if isinstance(item, int):
                        words[index] = item
                    else:
                        deferred.append((index, item))

    fill(STRUCTS[name].fields, 0, values)
    return Encoded(words, deferred)
