"""onnx's own backend tests, through the benchmark that counts them."""

import re
import runpy
from pathlib import Path

from fxquant.frontends.onnx.builder import RULES

ROOT = Path(__file__).parents[2]


def test_every_claimed_operator_passes_and_the_manual_has_their_number(tmp_path):
    tool = runpy.run_path(str(ROOT / "benchmarks" / "onnx_node_tests.py"))
    cases = [case for case in tool["cases"]() if case.op_type in RULES]
    outcomes = {case.name: tool["check"](tool["with_stored_settings"](case), tmp_path) for case in cases}
    assert not [name for name, outcome in outcomes.items() if outcome == "refused"]
    departing = {case.op_type for case in cases if outcomes[case.name] == "as a runtime"}
    assert departing <= {"AveragePool", "Dropout", "LogSoftmax"}
    # An operator does not count if ONNX Runtime did all the work.
    claimed = {case.op_type for case in cases if outcomes[case.name] == "imported"}
    stated = re.search(r"\*\*(\d+) operators\*\*", (ROOT / "docs" / "onnx-input.md").read_text("utf-8"))
    assert len(claimed) == int(stated[1])
