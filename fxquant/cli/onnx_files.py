"""The data of a model that is an ONNX file, which has no processor."""

from __future__ import annotations

from typing import Any

import fxquant as fq
from fxquant import data
from fxquant.cli.dataloader import Feed


def read_batches(path: str, feed: Feed) -> list[Any]:
    from fxquant.frontends.onnx.loading import DTYPES, load

    if not feed.sources:
        return []
    if not data.holds_arrays(feed.sources):
        raise fq.DataError(
            f"{', '.join(feed.sources)} is no .npy or .npz file, nor a folder of them. An ONNX model has no "
            "tokenizer or processor, so give its inputs as arrays."
        )
    inputs = []
    for entry in load(path).inputs:
        kind = entry.type.tensor_type
        dims = tuple(dim.dim_value if dim.dim_value > 0 else None for dim in kind.shape.dim)
        inputs.append(
            data.Expected(entry.name, DTYPES.get(kind.elem_type), dims if kind.HasField("shape") else None)
        )
    return data.array_batches(feed.sources, inputs, samples=feed.count("arrays"))
