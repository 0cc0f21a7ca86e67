"""The model card: what a quantized model came from, what it is, what it lost, and how it is loaded."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterator, Sequence

import yaml

from fxquant.config.fields import JsonObject
from fxquant.config.presets import PRESETS, preset
from fxquant.inspection.summary import Summary
from fxquant.ir import ops
from fxquant.ir.layers import CACHE, grid_of
from fxquant.ir.losses import Losses
from fxquant.ir.program import Program
from fxquant.models import side_files

_SCORES = {
    "perplexity": "Perplexity: {:.4g}",
    "reference_perplexity": "Perplexity of the float model: {:.4g}",
    "kl_divergence": "KL divergence from the float model: {:.3g} nats",
    "top1_agreement": "Top-1 agreement with the float model: {:.1%}",
    "mean_cosine": "Mean cosine with the float model's embeddings: {:.4f}",
    "worst_cosine": "Worst cosine: {:.4f}",
    "sqnr_db": "SQNR against the float model: {:.1f} dB",
    "order_agreement": "Pairs of texts in the float model's order: {:.1%}",
    "entity_f1": "F1 of the entities, against the float model's: {:.3f}",
    "word_error_rate": "Word error rate against the float model's answers: {:.1%}",
}


def model_card(
    program: Program, summary: Summary, format: str, library: str | None, usage: str, tags: Sequence[str] = ()
) -> str:
    """`library` is the one that loads the format, and `usage` is Markdown that shows how."""
    metadata, scheme = program.metadata, _preset_of(program.metadata.config)
    base = metadata.source if metadata.source and not side_files.is_local(metadata.source) else None
    fields = {
        "base_model": base,
        "base_model_relation": base and "quantized",
        "library_name": library,
        **program.carried.license,
        "tags": list(
            dict.fromkeys(filter(None, ("fxquant", "quantized", format, scheme, metadata.library, *tags)))
        ),
    }
    front = yaml.safe_dump({key: value for key, value in fields.items() if value}, sort_keys=False)
    name = _text(base or _class_name(program))
    sections = [
        f"---\n{front}---",
        f"# {name}, quantized" + (f" to {scheme}" if scheme else ""),
        _list(_facts(program, summary, base, scheme, format)),
        "## Measured loss",
        "\n\n".join(_losses(metadata.losses)) or "None was measured. `fq.evaluate` does that.",
        "## How to load it",
        usage,
    ]
    return "\n\n".join(sections) + "\n"


def python_block(code: str) -> str:
    return f"```python\n{code}\n```"


def in_its_folder(usage: str) -> str:
    """A card holds no path of this machine, so its code runs where the model is."""
    return f"Run this in the model's folder, or give the path.\n\n{usage}"


def _facts(
    program: Program, summary: Summary, base: str | None, scheme: str | None, format: str
) -> Iterator[str]:
    revision = program.carried.revision
    if base is None:
        yield f"Base model: {_text(_class_name(program))}; no name on the hub is known"
    else:
        at = f", at commit {_text(revision)}" if revision else ""
        yield f"Base model: [{_text(base)}](https://huggingface.co/{base}){at}"
    yield f"Scheme: {scheme or 'custom'}, by fxquant, in the format {_text(format)}"
    yield from _formats(program, summary)
    yield f"Size of the weights: {_size(summary.nbytes)} packed, from {_size(summary.float_bytes)} in float"


def _class_name(program: Program) -> str:
    classes = program.module_classes.get("") or ("Model",)
    return program.metadata.hf_class or classes[0].rpartition(".")[2]


def _formats(program: Program, summary: Summary) -> Iterator[str]:
    counts = collections.Counter((layer.weight, layer.inputs) for layer in summary.layers if layer.parameters)
    for (weight, inputs), count in counts.most_common():
        yield f"{_counted(count, 'layer', 'layers')}: weights in {weight}, inputs in {inputs}"
    appends = (
        node for part in (program, *program.regions.values()) for node in part.graph.nodes if CACHE.has(node)
    )
    rounded = (
        x for node in appends for x in node.all_input_nodes if x.target in (ops.quantize, ops.cache_encode)
    )
    if caches := {grid_of(x).describe() for x in rounded}:
        yield f"KV cache: {', '.join(sorted(caches))}"


def _losses(losses: Losses) -> Iterator[str]:
    if scores := losses.get("evaluation"):
        count = int(scores.get("predictions", 0))
        yield "`fq.evaluate`, on data that its user chose" + (f" ({count:,} predictions):" if count else ":")
        yield _list(line.format(scores[name]) for name, line in _SCORES.items() if name in scores)
    if figures := losses.get("calibration"):
        yield (
            f"On {_counted(figures['count'], 'batch', 'batches')} of the calibration data, a typical sample's output "
            f"has a relative error of {figures['error']:.2%} against the float model's. Other data may lose more."
        )
    if figures := losses.get("weights"):
        yield (
            f"On the first rows of {_counted(figures['count'], 'quantized weight', 'quantized weights')}, the mean "
            f"relative error is {figures['error']:.2%}."
            + (" The outputs were not measured; `fq.evaluate` does that." if len(losses) == 1 else "")
        )


def _preset_of(config: JsonObject | None) -> str | None:
    """The one with this rule for ordinary layers, at any group size."""

    def rule(fields: JsonObject, *, is_exact: bool) -> object:
        specs = fields["global_quant_config"].items()
        ignored = () if is_exact else ("group_size",)
        # Without what is unset, as a saved config may be older than a field.
        return {
            key: spec and {name: x for name, x in spec.items() if x is not None and name not in ignored}
            for key, spec in specs
        }

    if config is None or config.get("layer_quant_config"):
        return None
    presets = {name: preset(name).to_dict() for name in PRESETS}
    matches = (
        name
        for is_exact in (True, False)
        for name, fields in presets.items()
        if fields["mix"] == config.get("mix")
        and rule(fields, is_exact=is_exact) == rule(config, is_exact=is_exact)
    )
    return next(matches, None)


def _list(items: Iterator[str]) -> str:
    return "\n".join(f"- {item}" for item in items)


def _counted(count: float, one: str, several: str) -> str:
    return f"{count:,.0f} {one if count == 1 else several}"


def _size(nbytes: int) -> str:
    return f"{nbytes / 1e6:,.1f} MB" if nbytes >= 1e6 else f"{nbytes / 1e3:,.1f} kB"


def _text(name: str) -> str:
    """A name that Markdown shows as it is."""
    return re.sub(r"[^\w /.-]|\b_|_\b", lambda found: f"&#{ord(found[0])};", name)
