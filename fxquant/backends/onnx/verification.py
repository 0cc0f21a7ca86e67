"""Runs a written file in a default ONNX Runtime session, beside the frozen graph."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fxquant.backends.onnx.interface import KEPT_INPUT, input_names
from fxquant.errors import ExportError, first_line
from fxquant.ir.dataflow import LAYOUT_OPS, reach
from fxquant.ir.interpreter import relative_error, run_program
from fxquant.ir.ops import aten
from fxquant.ir.program import Program
from fxquant.ir.types import sample_shape

_PROMPT_LENGTH = 8
_CACHE_TYPES = {
    "float": np.float32,
    "double": np.float64,
    "float16": np.float16,
    "uint8": np.uint8,
    "int8": np.int8,
}


def measure(program: Program, path: Path) -> float:
    """The relative L2 distance of the file's results. A decoder is run on a prompt and then on its cache."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # its errors are raised, and its warnings are about speed
    try:
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    except Exception as error:
        raise _refused(error) from error
    inputs = _sample_inputs(program)
    if program.signature.is_causal_lm:
        return _measure_decoder(program, session, inputs)
    results = zip(_run(program, session, inputs), run_program(program, inputs), strict=True)
    pairs = [(got, want) for got, want in results if isinstance(got, np.ndarray) and got.dtype != object]
    return relative_error(
        [torch.from_numpy(got) for got, _ in pairs], [torch.as_tensor(want) for _, want in pairs]
    )


def _refused(error: Exception) -> ExportError:
    return ExportError(
        f"ONNX Runtime cannot run the exported model, so nothing was written: {first_line(error)}. "
        "Pass verify=False to write it for another runtime."
    )


def _run(program: Program, session: Any, inputs: list[Any]) -> list[np.ndarray]:
    def array(item: Any) -> np.ndarray:
        if not isinstance(item, Tensor):
            return item
        return (item.float() if item.dtype is torch.bfloat16 else item).detach().cpu().numpy()

    pairs = zip(input_names(program.signature), inputs, strict=True)
    try:
        return session.run(None, {name: array(item) for name, item in pairs if name})
    except Exception as error:
        raise _refused(error) from error


def _measure_decoder(program: Program, session: Any, inputs: list[Tensor]) -> float:
    ids, ours = inputs[0], [past[:, :, :0] for past in inputs[KEPT_INPUT + 1 :]]
    theirs = [
        np.zeros(past.shape, _CACHE_TYPES[entry.type.removeprefix("tensor(").removesuffix(")")])
        for past, entry in zip(ours, session.get_inputs()[KEPT_INPUT:], strict=True)
    ]
    (batch, length), actual, expected = ids.shape, [], []
    for start, end in [(0, length - 1), (length - 1, length)] if ours else [(0, length)]:
        positions = torch.arange(start, end).repeat(batch, 1)
        step = [
            ids[:, start:end].contiguous(),
            ids.new_ones(batch, end),
            positions,
            torch.arange(end - start),
        ]
        logits, *ours = run_program(program, [*step, *ours])
        their_logits, *theirs = _run(program, session, [*step, *theirs])
        expected.append(logits)
        actual.append(torch.from_numpy(their_logits))
    return relative_error([torch.cat(actual, 1)], [torch.cat(expected, 1)])


def _sample_inputs(program: Program) -> list[Tensor]:
    """The example if the program has one. A loaded one has none, and gets seeded noise and valid ids."""
    if program.example is not None:
        return list(program.example)
    signature, generator, inputs = program.signature, torch.Generator().manual_seed(0), []
    sizes = signature.probes[0] | ({"length": _PROMPT_LENGTH} if signature.is_causal_lm else {})
    for entry, node, (shape, dtype) in zip(
        signature.inputs, program.placeholders, signature.input_types(sizes), strict=True
    ):
        readers = reach([node], lambda step: step.users, lambda step: step.target not in LAYOUT_OPS)
        tables = [sample_shape(user.args[0])[0] for user in readers if user.target is aten.embedding.default]
        if entry.default is not None:
            inputs.append(torch.full(shape, entry.default[0], dtype=dtype))
        elif dtype.is_floating_point:
            inputs.append(torch.randn(shape, generator=generator).to(dtype))
        elif tables:
            inputs.append(torch.randint(min(tables), shape, generator=generator, dtype=dtype))
        else:  # zero is always a valid index
            inputs.append(torch.full(shape, dtype is torch.bool or "mask" in entry.name, dtype=dtype))
    return inputs
