"""What the targets share whose consumers rebuild a transformers architecture."""

from __future__ import annotations

from fxquant.analysis.fitting import STEP
from fxquant.config.dtypes import Role
from fxquant.config.model import Config
from fxquant.config.targets import Target
from fxquant.ir.program import Event, Program
from fxquant.ir.table import LayerTable
from fxquant.models import pretrained


class TransformersTarget(Target):
    library = "transformers"

    def loading_code(self, frozen: Program) -> str | None:
        auto = "AutoModelForCausalLM" if frozen.signature.is_causal_lm else "AutoModel"
        if pretrained.stock_class(name := frozen.metadata.hf_class or ""):
            return pretrained.loading_code(name, '"."')
        return pretrained.loading_code(auto, '".", trust_remote_code=True')

    def fit(self, table: LayerTable, config: Config) -> None:
        if table.metadata.hf_config is None:
            detail = f"it is fitted to {self.name}, but only a transformers model can be exported so"
            table.events.append(Event(STEP, "fallback", "the model", detail))

    def refuse_if_all_float(self, table: LayerTable, reason: str) -> None:
        """If fitting has left at most the head quantized."""
        is_adjusted = any(entry.adjustments for entry in table.layers)
        has_layers = any(entry.layer.role is not Role.head for entry in table.quantized)
        if is_adjusted and not has_layers and not table.quantizes_cache:
            self.refuse("this model's layers", reason, "Choose another format.")
