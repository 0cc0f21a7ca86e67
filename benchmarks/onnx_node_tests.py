"""Runs onnx's own backend node tests through the importer, and through the exporter after it.

python benchmarks/onnx_node_tests.py [--verbose]
"""

from __future__ import annotations

import argparse
import collections
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

from fxquant.backends.onnx import export_program
from fxquant.capture.onnx.importer import RULES, Importer
from fxquant.capture.onnx.loading import DTYPES, load, to_tensor
from fxquant.capture.onnx.probes import signature_of
from fxquant.capture.onnx.runtime import Runner, to_arrays, to_tensors
from fxquant.errors import CaptureError
from fxquant.ir.interpreter import run_program
from fxquant.ir.signature import Input
from fxquant.ir.types import infer_types

# The tests feed these as inputs. Real files store them, so each is tried both ways.
SETTINGS = {"axes", "axis", "steps", "scales", "roi", "value", "constant_value", "ratio", "training_mode"}

# Imported, but not claimed: for each, the start of the names of the tests that fail, and why.
EXCEPTIONS = {
    "Dropout": ("test_training_dropout", "they expect NumPy's random numbers"),
    "LogSoftmax": ("test_logsoftmax_small_log_probability", "they ask for results below the type's epsilon"),
    "AveragePool": (
        "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
        "it counts what ceil_mode adds past the padding; ONNX Runtime does not",
    ),
}


class Case(NamedTuple):
    name: str
    op_type: str
    model: onnx.ModelProto
    inputs: list[Any]
    outputs: list[Any]
    rtol: float
    atol: float


def cases() -> Iterator[Case]:
    """The tests of one claimed operator whose inputs and outputs are tensors of types that PyTorch has."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tests = load_model_tests(kind="node")
    for test in tests:
        graph = test.model.graph
        is_plain = all(entry.type.tensor_type.elem_type in DTYPES for entry in (*graph.input, *graph.output))
        node = graph.node[0]
        is_alone = len(graph.node) == 1 and "_expanded" not in test.name
        if is_alone and node.op_type in RULES and not node.domain and is_plain:
            inputs, outputs = ([_proto(x) for x in side] for side in test.data_sets[0])
            yield Case(test.name, node.op_type, test.model, inputs, outputs, test.rtol, test.atol)


def _proto(value: Any) -> onnx.TensorProto:
    return value if isinstance(value, onnx.TensorProto) else numpy_helper.from_array(np.asarray(value))


def with_stored_settings(case: Case) -> Case:
    model, inputs = onnx.ModelProto(), []
    model.CopyFrom(case.model)
    for index, (entry, value) in enumerate(zip(case.model.graph.input, case.inputs, strict=True)):
        if index and entry.name in SETTINGS:
            model.graph.initializer.append(value)
            model.graph.initializer[-1].name = entry.name
        else:
            inputs.append(value)
    return case._replace(model=model, inputs=inputs)


def _compare(case: Case, results: list[Any]) -> None:
    for got, proto in zip(results, case.outputs, strict=True):
        want = to_tensor(proto)
        # onnx's own runner widens the tolerance for bfloat16 too. Half-precision sums differ in their order.
        rtol = max(case.rtol, {torch.bfloat16: 2**-6, torch.float16: 2**-9}.get(want.dtype, 0))
        torch.testing.assert_close(
            torch.as_tensor(to_tensors(got)), want, rtol=rtol, atol=case.atol, equal_nan=True
        )


def check(case: Case, folder: Path) -> str:
    """How the case passed: "imported", "kept" or "refused". Raises if a result is wrong."""
    source, tensors = load(case.model), [to_tensor(value) for value in case.inputs]
    inputs = [Input(e.name, x.dtype, tuple(x.shape)) for e, x in zip(source.inputs, tensors, strict=True)]
    try:
        program, _ = Importer(source, signature_of(source, inputs), [tensors, tensors]).run()
    except CaptureError:
        return "refused"
    infer_types(program)
    _compare(case, run_program(program, tensors))
    export_program(program, folder / "case.onnx", verify=False)
    onnx.checker.check_model(folder / "case.onnx", full_check=True)
    if all(x.dtype is not torch.bfloat16 for x in (*tensors, *map(to_tensor, case.outputs))):
        feed = {entry.name: to_arrays(x) for entry, x in zip(inputs, tensors, strict=True)}
        _compare(case, _run_exported(onnx.load(folder / "case.onnx"), feed))
    return "kept" if program.events else "imported"


def _run_exported(model: onnx.ModelProto, feed: dict[str, Any]) -> list[Any]:
    try:
        return Runner(model).run(feed)
    except Exception as error:
        if "NOT_IMPLEMENTED" not in str(error):
            raise
    from onnx.reference import ReferenceEvaluator  # for the types that ONNX Runtime has no kernel for

    return list(ReferenceEvaluator(model).run(None, feed))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--verbose", action="store_true", help="name each case that was refused")
    verbose = parser.parse_args().verbose
    counts: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    operators = set()
    with tempfile.TemporaryDirectory() as folder:
        for case in cases():
            if case.op_type in EXCEPTIONS:
                continue
            operators.add(case.op_type)
            stored = with_stored_settings(case)
            for form, variant in (("as written", case), ("with stored settings", stored)):
                if variant is case or len(stored.inputs) < len(case.inputs):
                    try:
                        outcome = check(variant, Path(folder))
                    except Exception as error:
                        outcome = "FAILED"
                        print(f"{case.name}, {form}: {' '.join(str(error).split())[:250]}")
                counts[form][outcome] += 1
            if verbose and outcome == "refused":
                print(f"{case.name}: {outcome}")
    untested = sorted(RULES.keys() - operators - EXCEPTIONS.keys())
    print(f"onnx {onnx.__version__}: {len(operators)} operators with tests; without: {untested}")
    for op_type, (name, reason) in EXCEPTIONS.items():
        print(f"{op_type} is not claimed, because of {name}*: {reason}")
    for form, count in counts.items():
        print(f"{form}: {count.total()} cases, {dict(count)}")


if __name__ == "__main__":
    main()
