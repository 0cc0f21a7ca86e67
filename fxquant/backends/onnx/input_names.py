"""The names and the order of a file's inputs. It imports no onnx."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterator

from fxquant.config.fields import JsonObject
from fxquant.ir.signature import Signature


def leaf_paths(
    tree: JsonObject, path: tuple[int | str, ...] = ()
) -> Iterator[tuple[int, tuple[int | str, ...]]]:
    if "leaf" in tree:
        yield tree["leaf"], path
    items = enumerate(tree.get("list") or tree.get("tuple") or ())
    for key, child in (tree.get("fields") or dict(tree.get("dict") or items)).items():
        yield from leaf_paths(child, (*path, key))


def with_field_names(signature: Signature) -> Signature:
    """A tensor in a dict or a record is named after its field; and after its argument too, if two would be alike."""
    paths = {
        index: path for name, tree in signature.arguments.items() for index, path in leaf_paths(tree, (name,))
    }
    fields = {index: path for index, path in paths.items() if any(isinstance(key, str) for key in path[1:])}
    short = {index: _joined(path[1:] if isinstance(path[1], str) else path) for index, path in fields.items()}
    counts = collections.Counter(short.get(index, entry.name) for index, entry in enumerate(signature.inputs))
    names = {index: name if counts[name] == 1 else _joined(fields[index]) for index, name in short.items()}
    inputs = (
        dataclasses.replace(x, name=names.get(index, x.name)) for index, x in enumerate(signature.inputs)
    )
    return dataclasses.replace(signature, inputs=tuple(inputs))


def _joined(path: tuple[int | str, ...]) -> str:
    return "_".join(map(str, path))


def forward_order(signature: Signature) -> list[int]:
    """The inputs' indices, as `forward` declares its arguments. The example's own order follows the data."""
    places = {name: place for place, name in enumerate(signature.positional)}
    found = {
        index: places.get(name, len(places))
        for name, x in signature.arguments.items()
        for index, _ in leaf_paths(x)
    }
    return sorted(range(len(signature.inputs)), key=lambda index: found.get(index, len(places)))
