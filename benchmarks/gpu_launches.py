"""Counts a solver's launches and syncs for one 4096-wide layer, on the tests' simulated device. It needs no GPU.

python benchmarks/gpu_launches.py
"""

import sys
import warnings
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
import second_device
from launch_kit import SWEEPS, column_loop_launches, solver_usage

import fxquant as fq

WIDTH = 4096

if __name__ == "__main__":
    warnings.simplefilter("ignore", fq.FxQuantWarning)
    device = second_device.install()
    for algorithm, sweeps in SWEEPS.items():
        before = column_loop_launches(device, WIDTH) * sweeps
        launches, syncs = solver_usage(device, WIDTH, algorithm)
        print(f"{algorithm}: {launches} launches and {syncs} syncs; its column loops as operators: {before}")
