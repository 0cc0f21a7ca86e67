"""Programs and scripts written against a release keep working. public_api.txt may gain lines, and never loses one.

To add what is new: python tests/core/test_public_api.py
"""

import enum
import inspect
from pathlib import Path

import click

import fxquant as fq
from fxquant.cli import main

PINNED = Path(__file__).with_name("public_api.txt")


def parameters(name, function):
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        place = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else f"argument {position}"
        is_plain = isinstance(parameter.default, (str, int, float, enum.Enum, type(None)))
        default = (
            "" if parameter.default is parameter.empty else f"={parameter.default}" if is_plain else "=..."
        )
        yield f"{name} {place} {parameter.name}{default}"


def python_names():
    for name in fq.__all__:
        value = getattr(fq, name)
        yield f"fq.{name}"
        if inspect.isfunction(value):
            yield from parameters(f"fq.{name}", value)
        elif inspect.isclass(value) and issubclass(value, enum.Enum):
            yield from (f"fq.{name}.{member}" for member in value.__members__)
        elif inspect.isclass(value) and not issubclass(value, Exception):
            if value.__module__.startswith(("fxquant.config", "fxquant.api")):  # users build these themselves
                yield from parameters(f"fq.{name}", value)
            yield from (f"fq.{name}.{member}" for member in vars(value) if not member.startswith("_"))
    yield from (f"preset {name}" for name in fq.PRESETS)


def flags():
    for name, command in main.commands.items():
        for parameter in command.params:
            for flag in (*parameter.opts, *parameter.secondary_opts):
                yield f"fxquant {name} {flag}"
            if isinstance(parameter.type, click.Choice):
                yield from (
                    f"fxquant {name} {parameter.opts[-1]} {choice}" for choice in parameter.type.choices
                )


def test_nothing_public_is_lost_and_nothing_new_is_unpinned():
    pinned, present = set(PINNED.read_text().splitlines()), {*python_names(), *flags()}
    assert sorted(pinned - present) == []
    assert sorted(present - pinned) == []


if __name__ == "__main__":
    earlier = PINNED.read_text().splitlines() if PINNED.exists() else []
    PINNED.write_text("\n".join(sorted({*earlier, *python_names(), *flags()})) + "\n")
