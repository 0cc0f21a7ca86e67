"""How a whole model is quantized."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from fxquant.config.algorithms import AlgoConfig, SolverConfig, algorithm
from fxquant.config.dtypes import QuantizationMode, Role
from fxquant.config.fields import Settings, find_subclass
from fxquant.config.spec import QuantizationConfig, QuantizationSpec
from fxquant.config.targets import get_target, target_names
from fxquant.errors import ConfigError

EFFORTS = ("fast", "default", "max")


@dataclass(frozen=True)
class Config(Settings):
    """Rules for a model's layers. Exclude beats name, which beats role, then type, then global."""

    global_quant_config: QuantizationConfig = field(default_factory=QuantizationConfig)
    layer_type_quant_config: dict[type | str, QuantizationConfig] = field(default_factory=dict)
    layer_quant_config: dict[str, QuantizationConfig] = field(default_factory=dict)
    # One spec for every cache, or Quark's rules: output_tensors of the layers that produce K and V.
    kv_cache_quant_config: QuantizationSpec | dict[str, QuantizationConfig] = field(default_factory=dict)
    exclude: list[str] = field(default_factory=list)
    # None is plain rounding, "auto" the best known recipe; otherwise one algorithm or a list.
    algo_config: Any = None
    quant_mode: QuantizationMode = QuantizationMode.fx_graph_mode
    role_quant_config: dict[Role, QuantizationConfig] = field(default_factory=dict)
    target: str | None = None
    seed: int = 0
    # Quantize around every operator that can take it, on the global rule's activation grid.
    all_operators: bool = False
    # In a model from an ONNX file, give 7 bits to int8 weights of linear layers with 8-bit inputs.
    # Without VNNI, ONNX Runtime's fast kernel is exact only for those.
    reduce_range_for_onnx: bool = False
    # One of the target's mixes. Layers that keep its preset's rules each get a format, within the mix's size.
    mix: str | None = None
    # How much time the best known recipe takes for accuracy: one of EFFORTS.
    effort: str = "default"

    def __post_init__(self) -> None:
        self._set("global_quant_config", _layer_config(self.global_quant_config, "global_quant_config"))
        self._rules("layer_type_quant_config", _layer_type)
        self._rules("layer_quant_config", _pattern)
        self._rules("role_quant_config", _role)
        self._check_kv_cache()
        self._strings("exclude")
        self._check_algorithms()
        self._enum("quant_mode", QuantizationMode, required=True)
        self._flags("all_operators", "reduce_range_for_onnx")
        self._choice("effort", EFFORTS)
        self._choice("target", [None, *target_names()])
        if self.mix is not None:
            self._choice("mix", [None, *get_target(self.target).mixes])
        if get_target(self.target).is_integer_accelerator:
            self._set("all_operators", True)
        if self.all_operators and self.quant_mode is QuantizationMode.eager_mode:
            raise self._refuse("all_operators", "eager mode sees only the layers. Use graph mode.")
        if self.all_operators and not self.runs_online_ops:
            raise self._refuse(
                "all_operators", f"the target {self.target!r} holds only layers. Choose 'onnx'."
            )
        self._number("seed", 0, 2**63 - 1, whole=True)

    @property
    def algorithms(self) -> list[AlgoConfig]:
        """The algorithms that were named; empty for plain rounding and for "auto"."""
        if isinstance(self.algo_config, AlgoConfig):
            return [self.algo_config]
        return self.algo_config if isinstance(self.algo_config, list) else []

    @property
    def runs_online_ops(self) -> bool:
        """Whether the target can run operators that the original model does not have."""
        return get_target(self.target).runs_online_ops

    def check_effort(self) -> None:
        """Not among the other checks, since a recipe names its algorithms in a copy of the config."""
        if self.effort != "default" and self.algo_config != "auto":
            raise self._refuse(
                "effort",
                "it chooses among the presets' recipes, and this config has its own algorithms or plain rounding. "
                "Leave one of the two out.",
            )

    def _rules(self, name: str, key: Callable[[object], object]) -> None:
        rules = getattr(self, name) or {}
        if not isinstance(rules, Mapping):
            raise self._refuse(name, "it must be a mapping to QuantizationConfig objects.")
        self._set(name, {key(k): _layer_config(rule, f"{name}[{k!r}]") for k, rule in rules.items()})

    def _check_kv_cache(self) -> None:
        rules = self.kv_cache_quant_config
        if isinstance(rules, Mapping) and "dtype" in rules:
            self._set("kv_cache_quant_config", QuantizationSpec.from_dict(rules))
        elif not isinstance(rules, QuantizationSpec):
            self._rules("kv_cache_quant_config", _pattern)
            for pattern, rule in self.kv_cache_quant_config.items():  # type: ignore[union-attr]
                if rule.output_tensors is None:
                    raise ConfigError(f"kv_cache_quant_config[{pattern!r}] needs an output_tensors spec.")

    def _check_algorithms(self) -> None:
        if isinstance(self.algo_config, (list, tuple)):
            self._set("algo_config", [algorithm(item) for item in self.algo_config])
        elif self.algo_config is not None and self.algo_config != "auto":
            self._set("algo_config", algorithm(self.algo_config))
        solvers = [a.name for a in self.algorithms if isinstance(a, SolverConfig)]
        if len(solvers) > 1:
            raise ConfigError(f"algo_config has the solvers {' and '.join(solvers)}; keep only one.")
        for name in ("range_search", "distill"):
            if sum(a.name == name for a in self.algorithms) > 1:
                raise ConfigError(f"algo_config lists {name} twice; keep only one.")


def _layer_config(value: object, where: str) -> QuantizationConfig:
    if value is None:
        return QuantizationConfig()
    if isinstance(value, Mapping):
        return QuantizationConfig.from_dict(value)
    if not isinstance(value, QuantizationConfig):
        raise ConfigError(
            f"Config.{where} must be a QuantizationConfig, such as QuantizationConfig(weight=spec), "
            f"not {type(value).__name__}."
        )
    return value


def _layer_type(key: object) -> type | str:
    if isinstance(key, str):
        return vars(nn).get(key) or find_subclass(nn.Module, key) or key
    if not (isinstance(key, type) and issubclass(key, nn.Module)):
        raise ConfigError(f"layer_type_quant_config has the key {key!r}; use a class such as nn.Linear.")
    return key


def _pattern(key: object) -> str:
    if not isinstance(key, str):
        raise ConfigError(f"The rule key {key!r} must be a pattern on module paths, such as '*.mlp.*'.")
    return key


def _role(key: object) -> Role:
    try:
        return Role(key)
    except ValueError:
        allowed = ", ".join(Role.__members__)
        raise ConfigError(f"role_quant_config has the key {key!r}; allowed values are {allowed}.") from None
