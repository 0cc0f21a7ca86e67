import subprocess
import sys

# What makes an import slow, or is an extra.
HEAVY = "transformers onnx onnxruntime onnxscript gguf networkx sympy torch._dynamo pyarrow PIL soundfile datasets"


def test_importing_is_silent_and_leaves_heavy_libraries_out(tmp_path):
    script = (
        "import sys, torch\n"
        "before = set(sys.modules)\n"
        "import fxquant.cli\n"
        "sys.exit(' '.join((set(sys.modules) - before) & set(sys.argv[1:])) or 0)"
    )
    run = subprocess.run(
        [sys.executable, "-c", script, *HEAVY.split()], cwd=tmp_path, capture_output=True, text=True
    )
    assert (run.returncode, run.stdout, run.stderr) == (0, "", "")
