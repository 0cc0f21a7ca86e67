"""What the user docs of a release show keeps working. public_api.txt may gain lines, and never loses one.

To add what is new: python tests/core/test_public_api.py
"""

import enum
import inspect
import pkgutil
import re
from pathlib import Path

import click

import fxquant as fq
from fxquant.cli import main

PINNED = Path(__file__).with_name("public_api.txt")
ROOT = Path(__file__).parents[2]
DOCS = "".join(page.read_text(encoding="utf-8") for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")))
# Of classes that are mostly internal, and below the top level, only these are public.
MEMBERS = {
    "Context": [],
    "Pass": ["name", "preserves_outputs", "run", "record"],
    "Pipeline": ["insert"],
    "Program": ["insert_before"],
}
PATHS = [
    "fxquant.ir.pattern.Op",
    "fxquant.ir.pattern.Const",
    "fxquant.ir.pattern.rewrite",
    "fxquant.data.array_batches",
    "fxquant.backends.onnx.export_program",
    "torch.ops.fxquant.quantize",
    "torch.ops.fxquant.dequantize",
    "torch.ops.fxquant.dequantize_weight",
]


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


def is_documented(member):
    return re.search(rf"(def |[.`]){member}\b|\b{member}\(", DOCS) is not None


def python_names():
    for name in fq.__all__:
        value = getattr(fq, name)
        yield f"fq.{name}"
        if inspect.isfunction(value):
            yield from parameters(f"fq.{name}", value)
        elif name in MEMBERS:
            yield from (f"fq.{name}.{member}" for member in MEMBERS[name] if hasattr(value, member))
        elif inspect.isclass(value) and issubclass(value, enum.Enum):
            yield from (f"fq.{name}.{member}" for member in value.__members__)
        elif inspect.isclass(value) and not issubclass(value, Exception):
            if value.__module__.startswith(("fxquant.config", "fxquant.api")):  # users build these themselves
                yield from parameters(f"fq.{name}", value)
            members = (member for member in vars(value) if not member.startswith("_"))
            yield from (f"fq.{name}.{member}" for member in members if is_documented(member))
    yield from (f"preset {name}" for name in fq.PRESETS)
    yield from (path for path in PATHS if pkgutil.resolve_name(path))
    yield from (
        f"pass {step.name}" for step in fq.pipeline("w8a8") if step.name in ("canonicalize", "freeze")
    )
    sources = "".join(path.read_text(encoding="utf-8") for path in Path(fq.__file__).parent.rglob("*.py"))
    yield from (f"variable {name}" for name in re.findall(r"FXQUANT_[A-Z_]+", DOCS) if name in sources)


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
