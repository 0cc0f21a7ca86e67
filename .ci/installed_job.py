"""The main job, from an installed copy: .ci/run gives the folder that fxquant must come from."""

import sys
import tempfile
from importlib import metadata
from pathlib import Path

import torch
import transformers

import fxquant as fq
from fxquant.kernels.build import supported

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

sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
decoder = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=99, **sizes)).eval()
quantized = fq.quantize(decoder, fq.preset("w8a16", algorithms=[]))
fast = fq.lower(quantized, round_activations=False)
prompt = {"input_ids": torch.tensor([[5, 6, 7]]), "max_new_tokens": 8, "eos_token_id": None}
assert torch.equal(fast.generate(**prompt), quantized.generate(**prompt))
details = {event.detail.split(":")[0] for event in fq.inspect(fast).events if event.outcome == "kernel"}
assert details and details <= set(supported()), details
print(f"fxquant {fq.__version__} runs on its kernels, from {package}")
