"""Which tests `./run-tests` leaves for `--slow`. slow.txt names them, and this writes it from a full run:

./run-tests --slow --junitxml report.xml && python tests/slow.py report.xml
"""

import collections
import sys
from pathlib import Path
from xml.etree import ElementTree

LIST = Path(__file__).with_name("slow.txt")
LATER_CASES = "[1:]"  # after a name: its first case is quick, and the rest of its matrix is slow
QUICK_SECONDS = 400  # of all workers together, on a fast machine; older ones take over twice as long


def quick_and_slow(items):
    listed, seen, parts = set(LIST.read_text().split()), set(), ([], [])
    for item in items:
        name = item.nodeid.partition("[")[0]
        parts[name in listed or (name in seen and name + LATER_CASES in listed)].append(item)
        seen.add(name)
    return parts


def main(report):
    """Takes the cheapest tests until the time is spent. A matrix's later cases count threefold."""
    cases = collections.defaultdict(list)
    for case in ElementTree.parse(report).iter("testcase"):
        name = f"{case.get('classname').replace('.', '/')}.py::{case.get('name').partition('[')[0]}"
        cases[name].append(float(case.get("time")))
    parts = [(times[0], times[0], name) for name, times in cases.items()]
    parts += [
        (max(3 * sum(x[1:]), x[0]), sum(x[1:]), name + LATER_CASES) for name, x in cases.items() if x[1:]
    ]
    spent, slow = 0.0, set()
    for _, seconds, name in sorted(parts):
        spent += seconds
        if spent > QUICK_SECONDS and name.removesuffix(LATER_CASES) not in slow:
            slow.add(name)
    LIST.write_text("".join(f"{name}\n" for name in sorted(slow)))


if __name__ == "__main__":
    main(sys.argv[1])
