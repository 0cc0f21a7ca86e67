"""timm's tests run in a process of their own, as transformers would import a torchvision that it found."""

import os
import subprocess
import sys
from pathlib import Path

from export_kit import absent


def test_timm():
    if not (folder := os.environ.get("FXQUANT_TIMM_PATH")):
        absent("timm")
    path = os.pathsep.join(filter(None, (folder, os.environ.get("PYTHONPATH"))))
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        str(Path(__file__).with_name("timm_checks.py")),
    ]
    run = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
