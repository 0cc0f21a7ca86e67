"""Finding the module and source line that keep a model from being captured."""

from __future__ import annotations

import inspect
import linecache
import re
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn

from fxquant import errors

_NOT_THE_MODEL = tuple(str(Path(module.__file__ or "").parent) for module in (torch, errors, linecache))

WAY_OUT = (
    "Rewrite that line with torch.where or torch.cond, or quantize without tracing: "
    "dataclasses.replace(config, quant_mode=QuantizationMode.eager_mode), or --eager on the command line."
)


def is_model_code(filename: str) -> bool:
    torch_folder, our_folder, standard_library = _NOT_THE_MODEL
    in_standard_library = filename.startswith(standard_library) and "site-packages" not in filename
    ours = filename.startswith((torch_folder + "/", torch_folder + "\\", our_folder))
    return not (in_standard_library or ours or filename.startswith("<frozen") or "eval_with_key" in filename)


def model_frame() -> FrameType | None:
    """The innermost frame of the model's own code that is running."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((frame for frame in frames if is_model_code(frame.f_code.co_filename)), None)


def _describe(model: nn.Module, owner: nn.Module | None, filename: str, line: int) -> str:
    path = next((name for name, module in model.named_modules() if module is owner), "")
    module = f"module {path!r} ({type(owner).__name__})" if path else type(owner or model).__name__
    source = linecache.getline(filename, line).strip()
    return f"{module}, at {filename}, line {line}" + (f" (`{source}`)" if source else "")


def failing_line(model: nn.Module, error: BaseException) -> str:
    frames = [
        (f, line) for f, line in traceback.walk_tb(error.__traceback__) if is_model_code(f.f_code.co_filename)
    ]
    if not frames:
        return type(model).__name__
    owners = [f.f_locals["self"] for f, _ in frames if isinstance(f.f_locals.get("self"), nn.Module)]
    return _describe(model, owners[-1] if owners else None, frames[-1][0].f_code.co_filename, frames[-1][1])


def short_place(filename: str, line: int) -> str:
    """Without the file's folder, which is private. For what may be saved."""
    return f"{Path(filename).name}, line {line}"


def short_cause(error: Exception) -> str:
    """A failure of capture as it may be saved, and as it reads for any module of its class. It has no advice."""
    text = re.split(r"\.? (?:Rewrite that line|Use \w|Pass one batch)", str(error))[0]
    text = re.sub(r"module '[^']*' \((\w+)\)", r"\1", text)
    text = re.sub(
        r", at (.+?), line (\d+)", lambda found: f", at {short_place(found[1], int(found[2]))}", text
    )
    text = re.sub(r"(?<![\w.)\]])(?:[A-Za-z]:|~)?(?:[\\/][^\s\\/'\"`]+)+[\\/]", "", text)
    return text[:1].lower() + text[1:].rstrip(".")


def calling_place(module: nn.Module) -> str:
    """The line that is running, of the model's code outside this module."""
    for frame, line in traceback.walk_stack(sys._getframe(1)):
        if is_model_code(frame.f_code.co_filename) and _owner(frame) is not module:
            return short_place(frame.f_code.co_filename, line)
    return defining_place(module)


def defining_place(module: nn.Module) -> str:
    """Where its `forward` starts."""
    code = getattr(inspect.unwrap(module.forward), "__code__", None)
    return short_place(code.co_filename, code.co_firstlineno) if code else type(module).__name__


class ExecutedLine(NamedTuple):
    filename: str
    line: int
    instruction: int
    owner: nn.Module | None

    def describe(self, model: nn.Module) -> str:
        return _describe(model, self.owner, self.filename, self.line)


def parting(first: Callable[[], object], second: Callable[[], object]) -> ExecutedLine | None:
    """Where two calls of the model first take different paths through its Python code, if they do."""
    last = None
    for step, other in zip(_steps(first), _steps(second), strict=False):
        if step[:3] != other[:3]:
            return last
        last = step
    return None


def _owner(frame: FrameType | None) -> nn.Module | None:
    while frame is not None and not isinstance(frame.f_locals.get("self"), nn.Module):
        frame = frame.f_back
    return None if frame is None else frame.f_locals["self"]


def _steps(call: Callable[[], object]) -> list[ExecutedLine]:
    steps = []

    def trace(frame: FrameType, event: str, _: object) -> Any:
        filename = frame.f_code.co_filename
        if event == "call":
            # A library's helpers branch on sizes to pick faster paths; the model's own code is what counts.
            is_helper = "site-packages" in filename and not isinstance(frame.f_locals.get("self"), nn.Module)
            if is_helper or not is_model_code(filename):
                return None
            frame.f_trace_opcodes = True  # both arms of a conditional expression share one line
        elif event == "opcode":
            steps.append(ExecutedLine(filename, frame.f_lineno, frame.f_lasti, _owner(frame)))
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(previous)
    return steps
