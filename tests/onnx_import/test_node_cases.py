"""onnx's own backend tests, through the benchmark that counts them."""

import re
import runpy
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_every_claimed_operator_passes_and_the_manual_has_their_number(tmp_path):
    tool = runpy.run_path(str(ROOT / "benchmarks" / "onnx_node_tests.py"))
    excused = tuple(name for name, _ in tool["EXCEPTIONS"].values())
    cases = [case for case in tool["cases"]() if not case.name.startswith(excused)]
    outcomes = {case.name: tool["check"](tool["with_stored_settings"](case), tmp_path) for case in cases}
    assert not [name for name, outcome in outcomes.items() if outcome == "refused"]
    # An operator does not count if ONNX Runtime did all the work.
    claimed = {case.op_type for case in cases if outcomes[case.name] == "imported"} - tool[
        "EXCEPTIONS"
    ].keys()
    stated = re.search(r"\*\*(\d+) operators\*\*", (ROOT / "docs" / "onnx-input.md").read_text("utf-8"))
    assert len(claimed) == int(stated[1])
