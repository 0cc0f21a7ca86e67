"""Runs onnx's own backend node tests through the importer, and through the exporter after it.

python benchmarks/onnx_node_tests.py [--verbose]
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import copy
import re
import sys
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
from onnx.reference import ReferenceEvaluator

from fxquant.backends.onnx import export_program
from fxquant.errors import FxQuantError
from fxquant.frontends.onnx.importer import Importer
from fxquant.frontends.onnx.loading import DTYPES, load, refuse_quantized, to_tensor
from fxquant.frontends.onnx.probes import Probes, signature_of
from fxquant.frontends.onnx.runtime import LAST_OPSET, Runner, to_arrays, to_tensors
from fxquant.frontends.onnx.simplifying import simplify
from fxquant.ir.interpreter import run_program
from fxquant.ir.signature import Input
from fxquant.ir.types import infer_types

# The tests give these as inputs. Real files store them, so each is tried both ways.
SETTINGS = {"axes", "axis", "steps", "scales", "roi", "value", "constant_value", "ratio", "training_mode"}


class Case(NamedTuple):
    name: str
    op_type: str  # empty for an operator that is written out in others
    model: onnx.ModelProto
    inputs: list[Any]
    outputs: list[Any]
    rtol: float
    atol: float


def cases() -> Iterator[Case]:
    """The tests whose inputs and outputs are tensors of types that PyTorch has."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tests = load_model_tests(kind="node")
    for test in tests:
        graph = test.model.graph
        is_plain = all(entry.type.tensor_type.elem_type in DTYPES for entry in (*graph.input, *graph.output))
        if is_plain:
            inputs, outputs = ([_proto(x) for x in side] for side in test.data_sets[0])
            op_type = graph.node[0].op_type if len(graph.node) == 1 and "_expanded" not in test.name else ""
            yield Case(test.name, op_type, test.model, inputs, outputs, test.rtol, test.atol)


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


def _agrees(case: Case, results: list[Any], outputs: list[onnx.TensorProto]) -> bool:
    for got, proto in zip(results, outputs, strict=True):
        want = to_tensor(proto)
        # onnx's own runner widens the tolerance for bfloat16 too. Half-precision sums differ in their order.
        rtol = max(case.rtol, {torch.bfloat16: 2**-6, torch.float16: 2**-9}.get(want.dtype, 0))
        try:
            actual = torch.as_tensor(to_tensors(got))
            torch.testing.assert_close(actual, want, rtol=rtol, atol=case.atol, equal_nan=True)
        except AssertionError:
            return False
    return True


def check(case: Case, folder: Path) -> str:
    """How the case passed: "imported", "kept", "as a runtime" or "refused". Raises if a result is wrong."""
    tensors = [to_tensor(value) for value in case.inputs]
    try:
        source = load(case.model)
        simplify(source.model.graph)
        refuse_quantized(source)
        inputs = [Input(e.name, x.dtype, tuple(x.shape)) for e, x in zip(source.inputs, tensors, strict=True)]
        probes = Probes(signature_of(source, inputs), [tensors, tensors], [], [], lambda: iter(()))
        program = Importer(source, probes).run()
        infer_types(program)
        export_program(program, folder / "case.onnx", verify=False)
    except FxQuantError:
        return "refused"
    # onnx cannot infer the types of every operator that may be kept.
    onnx.checker.check_model(folder / "case.onnx", full_check=not program.events)
    runs, arrays = [run_program(program, tensors)], {}
    if all(x.dtype is not torch.bfloat16 for x in (*tensors, *map(to_tensor, case.outputs))):
        arrays = {entry.name: to_arrays(x) for entry, x in zip(inputs, tensors, strict=True)}
        runs.append(_run_exported(onnx.load(folder / "case.onnx"), arrays))
    if not (departing := [results for results in runs if not _agrees(case, results, case.outputs)]):
        return "kept" if program.events else "imported"
    # No runtime meets some tests. A result must then be what a runtime makes of the test's own model.
    references = _runtimes_results(case.model, arrays)
    for results in departing[: 1 if program.metadata.is_random else None]:  # an exported file draws anew
        assert any(_agrees(case, results, theirs) for theirs in references), "the results are wrong"
    return "as a runtime"


def _runtimes_results(model: onnx.ModelProto, arrays: dict[str, Any]) -> list[list[onnx.TensorProto]]:
    older, results = copy.deepcopy(model), []
    for entry in older.opset_import:
        entry.version = min(entry.version, LAST_OPSET)
    with contextlib.suppress(Exception):
        results.append(Runner(older).run(arrays))
    with contextlib.suppress(Exception):
        results.append(list(ReferenceEvaluator(model).run(None, arrays)))
    return [list(map(_proto, outputs)) for outputs in results]


def _run_exported(model: onnx.ModelProto, arrays: dict[str, Any]) -> list[Any]:
    try:
        return Runner(model).run(arrays)
    except Exception as error:
        if "NOT_IMPLEMENTED" not in str(error):
            raise
    # For the types that ONNX Runtime has no kernel for.
    return list(ReferenceEvaluator(model).run(None, arrays))


def run(pattern: str = "", *, verbose: bool = False) -> int:
    """Prints the counts for the operators that match `pattern`, and returns the number of wrong results."""
    counts: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    operators = set()
    with tempfile.TemporaryDirectory() as folder:
        for case in (case for case in cases() if re.search(pattern, case.op_type or case.name)):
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
            if verbose and outcome in ("refused", "as a runtime"):
                print(f"{case.name}: {outcome}")
    print(f"onnx {onnx.__version__}: {len(operators - {''})} operators")
    for form, count in counts.items():
        print(f"{form}: {count.total()} cases, {dict(count)}")
    return sum(count["FAILED"] for count in counts.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--verbose", action="store_true", help="name each case that was refused")
    sys.exit(bool(run(verbose=parser.parse_args().verbose)))
