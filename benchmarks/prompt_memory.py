"""The memory that a lowered SmolLM2-135M takes to read a prompt, and one ten times as long. Linux only.

python benchmarks/prompt_memory.py
"""

from __future__ import annotations

import re
from pathlib import Path

import speed_common as common
import speed_llm

import fxquant as fq
from fxquant.runs.paging import trim_heap


def megabytes(field: str) -> float:
    (size,) = re.findall(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    return int(size) * 1024 / 1e6


def main() -> None:
    options = common.parser(__doc__).parse_args()
    common.start(options)
    recipe = fq.preset("gguf-q4_0", algorithms=[])
    folder = options.work / "smollm2-Q4_0"
    model = fq.lower(common.kept(folder, lambda: fq.quantize(speed_llm.float_model("smollm2"), recipe)))
    speed_llm.generate(model, 4, 2)
    trim_heap()
    resting = megabytes("VmRSS")
    common.row(["Tokens", "Peak MB above the loaded model"], header=True)
    for length in (800, 8000):
        Path("/proc/self/clear_refs").write_text("5")  # starts the peak anew
        speed_llm.generate(model, length, 1)
        common.row([length, f"{megabytes('VmHWM') - resting:.0f}"])


if __name__ == "__main__":
    main()
