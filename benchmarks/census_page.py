"""The census's results, and docs/architectures.md made of them."""

from __future__ import annotations

import dataclasses
import textwrap
from collections.abc import Iterable

import transformers
from census_models import IMAGE_TEXT, TYPES

HOLDS, RIGHT = "holds", "Right"
TOLERANCE = 1e-3
LENGTHS = [(1, 1), (3, 11), (1, 70)]  # (batch, tokens)

_PAGE = """# Architectures

fxquant has no table of architectures. This page is a census of every causal language model type and every image-text
type in transformers {version}. Of the {built} types that it built, **{held} hold ({share:.1%})**.
Of the {others} others, {right} still give the float model's logits, with more left to Python.
[Rewrites](rewrites.md) shows what smoothing and rotation find in some models.

{summary}

```sh
python benchmarks/census.py                  # about {minutes} CPU minutes; it goes on from build/census.json
python benchmarks/census.py --page           # writes this page
python benchmarks/census.py --recipe w4a8    # tries a preset's rewrites and solvers on each type
```

## Method

Each type's default config is shrunk to a few narrow layers, with one of each kind, by rules that read the names of its
fields. Windows and budgets of tokens shrink so that the calls pass them. The weights are random, and eight bits hold
them exactly. A type holds if it passes every step with logits within {tolerance:g} (relative L2) of the float model's.

| Step | A text model | A model with a picture |
|---|---|---|
| quantize | `w8a16`, rounded to nearest, as one graph | The same, with every block that takes a cache in a graph |
| lengths | 1 token, 70 tokens, and a padded batch of 11 | Other pictures, with 3 and 70 tokens |
| cache | Three steps of `generate()`, from a padded batch and from one token | Three steps from a picture |
| lower | `fq.lower(round_activations=False)`, then lengths and cache again | The same |
| save and load | `fq.save` and `fq.load`, then cache again | The same |

A decoder with a picture is cut into [regions](regions.md), and its towers stay in float, as by default. A type does not
hold if Python stands in for a graph, or if no graph keeps a cache, even where its logits are right. These steps do not
measure accuracy, and run no solver and no export.

## Types that do not hold

The last column is for the same steps with `fq.quantize`'s defaults and an example, where Python may stand in.

{failed}

## Types that the census cannot build

The float model could not be made from its shrunk default config, or did not run. That says nothing about fxquant.

{unbuilt}

## Types that hold

The largest error among them is {error:.0e}.

{holding}
"""


@dataclasses.dataclass
class Result:
    step: str = "build"  # the one that failed, or HOLDS
    reason: str = ""
    by_default: str = ""  # of a type that does not hold
    has_picture: bool = False
    quantized: float = 0.0  # of the float weights
    error: float = 0.0
    seconds: float = 0.0


def page(results: dict[str, Result]) -> str:
    results = {name: results[name] for name in sorted(TYPES) if name in results}
    held = {name: result for name, result in results.items() if result.step == HOLDS}
    unbuilt = {name: result for name, result in results.items() if result.step == "build"}
    failed = {name: result for name, result in results.items() if name not in held | unbuilt}
    kinds = {"Causal": set(TYPES) - set(IMAGE_TEXT), "Image-text": set(IMAGE_TEXT)}
    columns = {"Types": TYPES, "Hold": held, "Do not hold": failed, "Not built": unbuilt}
    if waiting := sorted(set(TYPES) - set(results)):
        columns["Not run"] = waiting
    counts = (
        [kind, *(len(names & set(column)) for column in columns.values())] for kind, names in kinds.items()
    )
    groups = {
        "Causal": [name for name in held if name not in IMAGE_TEXT],
        "Image-text, with a picture": [name for name, result in held.items() if result.has_picture],
        "Image-text, on text alone, as the census could not make a picture that the float model takes": [
            name for name, result in held.items() if name in IMAGE_TEXT and not result.has_picture
        ],
    }
    text = _PAGE.format(
        version=transformers.__version__,
        built=len(held | failed),
        held=len(held),
        others=len(failed),
        right=sum(result.by_default == RIGHT for result in failed.values()),
        share=len(held) / max(len(held | failed), 1),
        summary=table(["", *columns], counts),
        minutes=round(sum(x.seconds for x in results.values()) / max(len(results), 1) * len(TYPES) / 60),
        tolerance=TOLERANCE,
        failed=table(
            ["Type", "Step", "Why", "By default"],
            ([f"`{n}`", x.step, cell(x.reason), cell(x.by_default)] for n, x in failed.items()),
        ),
        unbuilt=table(["Type", "Why"], ([f"`{name}`", cell(x.reason)] for name, x in unbuilt.items())),
        error=max((result.error for result in held.values()), default=0),
        holding=table(["Kind", "Types"], ([kind, listed(names)] for kind, names in groups.items() if names)),
    )
    return text + (f"\n## Types that were not run\n\n{listed(waiting)}\n" if waiting else "")


def listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def cell(reason: str) -> str:
    return textwrap.shorten(reason, 240, placeholder=" ...").replace("|", r"\|").replace("<", "&lt;")


def table(header: list[str], rows: Iterable[list[object]]) -> str:
    lines = [f"| {' | '.join(map(str, row))} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])
