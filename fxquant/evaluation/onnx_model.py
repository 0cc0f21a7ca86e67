"""An ONNX file as a module that is called like the model it came from, so that the two can be compared."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fxquant.compat.torch_api import tensors_in
from fxquant.errors import InputError, LoadError, first_line

_STATES = ("past_key_values.", "past_conv.", "past_recurrent.")


class OnnxModel(nn.Module):
    """It runs in a default ONNX Runtime session; or with the optimizer off, if the file is for other runtimes."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        # onnx is slow to import.
        from fxquant.backends.onnx.convert import FOR_OTHER_RUNTIMES
        from fxquant.backends.onnx.integer_edges import Edge
        from fxquant.backends.onnx.pieces import open_session
        from fxquant.frontends.onnx import loading

        super().__init__()
        self.path, source = Path(path), loading.load(path)
        facts = {entry.key: entry.value for entry in source.model.metadata_props}
        self.nbytes = self.path.stat().st_size + sum(
            x.stat().st_size for x in self.path.parent.glob(f"{self.path.name}.*data")
        )
        try:
            self.session = open_session(
                self.path, self.path.parent, optimizes=FOR_OTHER_RUNTIMES not in facts
            )
        except Exception as error:
            raise LoadError(f"ONNX Runtime cannot load {path}: {first_line(error)}") from error
        self.shapes = {entry.name: entry.shape for entry in self.session.get_inputs()}
        types = {x.name: x.type.tensor_type.elem_type for x in (*source.inputs, *source.model.graph.output)}
        self.dtypes = {name: loading.DTYPES.get(types[name]) for name in self.shapes}
        self.edges = {
            name: Edge(float(facts[f"{name}.scale"]), int(facts[f"{name}.zero_point"]), dtype)
            for name, dtype in types.items()
            if {f"{name}.scale", f"{name}.zero_point"} <= facts.keys()
        }

    def forward(self, *args: object, **kwargs: object) -> dict[str, Tensor] | tuple[Tensor, ...]:
        given = self._named(args, kwargs)
        first = next(iter(given))
        rows, fixed = len(given[first]), next(iter(self.shapes[first]), None)
        if not isinstance(fixed, int) or fixed == rows:
            results = self._run(given)
        else:  # the last piece is filled up with earlier samples
            picks = (torch.arange(-(-rows // fixed) * fixed) % rows).split(fixed)
            pieces = [
                self._run({n: x[pick] if len(x) == rows else x for n, x in given.items()}) for pick in picks
            ]
            results = {name: torch.cat([piece[name] for piece in pieces])[:rows] for name in pieces[0]}
        return tuple(results.values()) if next(iter(results)).startswith("output") else results

    def _named(self, args: Sequence[object], kwargs: Mapping[str, object]) -> dict[str, Tensor]:
        named: dict[str, Any] = {name: x for name, x in kwargs.items() if isinstance(x, Tensor)}
        for argument in args:
            fields = argument if isinstance(argument, Mapping) else getattr(argument, "__dict__", None)
            free = [name for name in self.shapes if name not in named]
            named |= fields or dict(zip(free, tensors_in(argument), strict=False))
        if strays := [name for name, x in named.items() if isinstance(x, Tensor) and name not in self.shapes]:
            raise InputError(
                f"{self.path.name} has no input {strays[0]!r}. It takes {', '.join(self.shapes)}."
            )
        return {name: named[name].cpu() for name in self.shapes if name in named}

    def _left_out(self, name: str, given: Mapping[str, Tensor]) -> Tensor:
        """What a transformers model would have made up."""
        ids = given.get("decoder_input_ids" if name.startswith("decoder_") else "input_ids")
        if name == "pixel_mask" and "pixel_values" in given:
            return torch.ones_like(given["pixel_values"][:, 0])
        if ids is not None and name.startswith(_STATES):
            return torch.zeros(
                len(ids), *(size if isinstance(size, int) else 0 for size in self.shapes[name][1:])
            )
        if ids is not None and name == "position_ids":
            return torch.arange(ids.shape[1]).expand(ids.shape)
        if ids is not None and name.endswith(("attention_mask", "token_type_ids")):
            return torch.full_like(ids, name.endswith("mask"))
        raise InputError(f"{self.path.name} needs the input {name!r}, which the data lacks.")

    def _run(self, given: Mapping[str, Tensor]) -> dict[str, Tensor]:
        from fxquant.backends.onnx.pieces import to_tensor, to_value

        feed = {}
        for name, dtype in self.dtypes.items():
            x = given[name] if name in given else self._left_out(name, given)
            feed[name] = to_value(self.edges[name].encode(x) if name in self.edges else x.to(dtype))
        names = [entry.name for entry in self.session.get_outputs() if entry.type.startswith("tensor")]
        try:
            values = self.session.run_with_ort_values(names, feed)
        except Exception as error:
            shapes = ", ".join(f"{name} {tuple(x.shape)}" for name, x in given.items())
            raise InputError(
                f"{self.path.name} cannot run on {shapes}: {' '.join(str(error).split())}"
            ) from error
        results = dict(zip(names, map(to_tensor, values), strict=True))
        return {name: self.edges[name].decode(x) if name in self.edges else x for name, x in results.items()}
