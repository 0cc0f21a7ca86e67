"""What an exporter is given for a model that has no single graph."""

from __future__ import annotations

from torch import nn

from fxquant.errors import ExportError
from fxquant.frontends import meta_capture
from fxquant.ir.program import Program
from fxquant.models import calls, hugging_face


class Catalogue(nn.Module):
    """`forward` runs the quantized model. `program` lists its layers and weights, and is never run."""

    def __init__(self, model: nn.Module, program: Program, example: object = None) -> None:
        super().__init__()
        self.model, self.program, self.example = model, program, example
        self.device = hugging_face.device_of(model)
        for name in ("config", "generation_config"):
            if getattr(model, name, None) is not None:
                setattr(self, name, getattr(model, name))

    def forward(self, *args: object, **kwargs: object) -> object:
        return self.model(*args, **kwargs)

    def sample_call(self, float_model: nn.Module) -> dict[str, object]:
        """The arguments of one call of a transformers model. With no example, the float model suggests them."""
        example = meta_capture.guess_example(float_model) if self.example is None else self.example
        if example is None:
            raise ExportError(
                "To check this export, fq.export needs example_inputs: one batch for the model."
            )
        args, kwargs = calls.split_batch(example)
        named = calls.name_arguments(calls.positional_names(self.model, len(args)), args, kwargs)
        return hugging_face.with_decoder_ids(self.model, hugging_face.without_labels(named, self.config))
