"""The vision census's results, and docs/vision-models.md made of them."""

from __future__ import annotations

import dataclasses
import statistics
from importlib.metadata import version

from census_page import HOLDS, cell, listed, table

WORST_ERROR, MARGIN = 0.5, 2
_SLOW = 30  # CPU seconds

_PAGE = """# Vision models

This page is a census of the model zoos. It takes the smallest model of each family in timm {timm} and in
torchvision {torchvision} (classifiers and segmenters), and each object detector in transformers {transformers}.
Of the {built} models that it built, **{held} hold ({share:.1%})**. `fq.prepare` took {median:.0f} CPU seconds for the
median one. {slow}

{summary}

```sh
python benchmarks/vision_census.py           # about {minutes} CPU minutes; it goes on from build/vision_census.json
python benchmarks/vision_census.py --page    # writes this page
```

## Method

A family is a source file of its library. Three variants are added for their operators: two with TensorFlow's
padding, and a blurred ResNet. A detector has its default config, with at most two layers in its encoder and in its
decoder, and a transformer of over 60 million parameters has two blocks. The weights are random, and the pictures
have the model's own size, or a quarter of its sides if those are over 512. The example is a batch of two, and
distances are relative L2 on a batch of one. Times are one thread's, on a busy two-core virtual machine.

| Step | It holds if |
|---|---|
| prepare, convert | `w8a8`, rounded to nearest, is one graph, with a first result within {worst} of the float one |
| lower | `fq.lower` is at most {margin} times as far from the converted model as that is from float |
| save and load | The loaded model gives the very same result |
| onnx | The export passes [its own check](onnx.md#the-check), and a default session is as near as `fq.lower` must be |

Random weights say nothing of accuracy. [Benchmarks](benchmarks.md#classifiers) has that for trained models.

## Models that do not hold

{failed}

## Models that the census cannot build

{unbuilt}

## Models that hold

The graphs of those in the last column take [only pictures of the example's size](timm.md#picture-sizes).

{holding}
"""


@dataclasses.dataclass
class Result:
    step: str = "build"  # the one that failed, or HOLDS
    reason: str = ""
    is_fixed: bool = False  # in the size of its pictures
    error: float = 0.0  # of the converted model
    times: dict[str, float] = dataclasses.field(default_factory=dict)  # CPU seconds, by step
    seconds: float = 0.0


def page(names: list[str], results: dict[str, Result]) -> str:
    results = {name: results[name] for name in sorted(names) if name in results}
    held = {name: result for name, result in results.items() if result.step == HOLDS}
    unbuilt = {name: result for name, result in results.items() if result.step == "build"}
    failed = {name: result for name, result in results.items() if name not in held | unbuilt}
    columns = {"Models": names, "Hold": held, "Do not hold": failed, "Not built": unbuilt}
    if waiting := set(names) - set(results):
        columns["Not run"] = sorted(waiting)
    libraries = ("timm", "torchvision", "transformers")
    times = {name: result.times["prepare"] for name, result in results.items() if "prepare" in result.times}

    slow = [
        f"`{name}` ({times[name]:.0f})"
        for name in sorted(times, key=times.get, reverse=True)
        if times[name] > _SLOW
    ]

    def members(library: str, among: object) -> list[str]:
        return [name.partition("/")[2] for name in among if name.startswith(f"{library}/")]

    by_size = [[name for name in held if held[name].is_fixed == is_fixed] for is_fixed in (False, True)]
    failures = [[f"`{name}`", x.step, cell(x.reason)] for name, x in failed.items()]
    unmade = [[f"`{name}`", cell(x.reason)] for name, x in unbuilt.items()]
    return _PAGE.format(
        **{library: version(library) for library in libraries},
        built=len(held | failed),
        held=len(held),
        share=len(held) / len(held | failed),
        median=statistics.median(times.values()),
        slow=f"It took over {_SLOW} for {', '.join(slow)}." if slow else f"None took over {_SLOW}.",
        summary=table(
            ["", *columns],
            ([x, *(len(members(x, column)) for column in columns.values())] for x in libraries),
        ),
        minutes=round(sum(result.seconds for result in results.values()) / 60),
        worst=WORST_ERROR,
        margin=MARGIN,
        failed=table(["Model", "Step", "Why"], failures) if failures else "None.",
        unbuilt=table(["Model", "Why"], unmade) if unmade else "None.",
        holding=table(
            ["", "Pictures of varying size", "Pictures of one size"],
            ([x, *(listed(members(x, among)) for among in by_size)] for x in libraries),
        ),
    )
