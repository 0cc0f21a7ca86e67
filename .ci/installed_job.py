"""The main job, from an installed copy: .ci/run gives the folder that fxquant must come from."""

import sys
import tempfile
from importlib import metadata
from pathlib import Path

import torch

import fxquant as fq

package = Path(fq.__file__).parent
assert package.parent.samefile(sys.argv[1]), package
assert (package / "py.typed").exists()
assert any(file.name == "LICENSE" for file in metadata.files("fxquant") or ())

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(128, 128), torch.nn.GELU(), torch.nn.Linear(128, 32))
x = torch.randn(256, 128)
with tempfile.TemporaryDirectory() as folder:
    fq.save(fq.quantize(model, "w4a16", [x]), folder)
    fast = fq.lower(fq.load(folder))
assert (fast(x) - model(x)).norm() < 0.2 * model(x).norm()
outcomes = [event.outcome for event in fq.inspect(fast).events]
assert outcomes.count("kernel") == 2 and "fallback" not in outcomes, fq.inspect(fast)
print(f"fxquant {fq.__version__} runs on its kernels, from {package}")
