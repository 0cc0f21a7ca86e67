"""What the peers' scripts share: arguments, loading, timing and the result line."""

from __future__ import annotations

import argparse
import contextlib
import copy
import json
import platform
import sys
import time
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase
from transformers.pytorch_utils import Conv1D

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import yardstick

GROUP_SIZE = 64

# Quantizes the model, given the tokenizer, the calibration windows and the arguments.
Quantize = Callable[[nn.Module, PreTrainedTokenizerBase, list[torch.Tensor], argparse.Namespace], nn.Module]


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_arguments(description: str | None, recipes: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="the yardstick's data folder")
    parser.add_argument("--model", default=yardstick.LLM)
    parser.add_argument("--text", choices=yardstick.KINDS, default="wikitext")
    parser.add_argument("--recipe", choices=recipes, default="gptq" if "gptq" in recipes else recipes[0])
    parser.add_argument("--bits", type=int, choices=(2, 3, 4, 8), default=4)
    parser.add_argument("--samples", type=_positive, default=32, help="number of calibration windows")
    parser.add_argument(
        "--blocks",
        type=_positive,
        help="keep only the first blocks, and report their time and its extrapolation instead of scores",
    )
    return parser.parse_args()


def replace_conv1d(model: nn.Module) -> None:
    """Turn GPT-2's Conv1D layers, which the peers skip, into the equivalent nn.Linear."""
    for name, module in list(model.named_modules()):
        if isinstance(module, Conv1D):
            linear = nn.Linear(*module.weight.shape, device="meta")
            linear.weight = nn.Parameter(module.weight.detach().T.contiguous())
            linear.bias = module.bias
            model.set_submodule(name, linear)


def _measure(quantize: Quantize, args: argparse.Namespace) -> dict[str, object]:
    config = AutoConfig.from_pretrained(args.model)
    depth = config.num_hidden_layers
    blocks = config.num_hidden_layers = min(args.blocks or depth, depth)
    reference = AutoModelForCausalLM.from_pretrained(args.model, config=config, dtype=torch.float32).eval()
    model = copy.deepcopy(reference)
    replace_conv1d(model)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    calibration = yardstick.calibration_text(tokenizer, args.data, args.text, args.samples)

    start = time.process_time()
    model = quantize(model, tokenizer, calibration, args)
    seconds = time.process_time() - start

    for part in ("get_input_embeddings", "get_output_embeddings"):
        if not torch.equal(getattr(model, part)().weight, getattr(reference, part)().weight):
            raise RuntimeError("the peer changed the embedding or the head, which must stay in float")
    if blocks < depth:
        return {
            "blocks": blocks,
            "cpu_seconds": round(seconds, 1),
            "cpu_seconds_per_block": round(seconds / blocks, 1),
            "extrapolated_blocks": depth,
            "extrapolated_cpu_seconds": round(seconds / blocks * depth),
        }
    windows = yardstick.eval_text(tokenizer, args.data, args.text)
    score = yardstick.score(model.eval(), reference, windows)
    (other_kind,) = set(yardstick.KINDS) - {args.text}
    other = yardstick.score(model, reference, yardstick.eval_text(tokenizer, args.data, other_kind))
    return {
        "float_perplexity": round(yardstick.perplexity(reference, windows), 3),
        "perplexity": round(score.perplexity, 3),
        "kl": round(score.kl, 5),
        f"kl_on_{other_kind}": round(other.kl, 5),
        "cpu_seconds": round(seconds, 1),
    }


def run(package: str, quantize: Quantize, args: argparse.Namespace) -> None:
    """Quantize on one thread and print one JSON line. The peer's own logging goes to stderr."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with contextlib.redirect_stdout(sys.stderr):
        figures = _measure(quantize, args)
    setup = {name: getattr(args, name) for name in ("model", "text", "recipe", "bits", "samples")}
    versions = {name: version(name) for name in (package, "torch", "transformers")}
    versions["python"] = platform.python_version()
    print(json.dumps({"tool": package, **setup, **figures, "versions": versions}))
