"""Options of the rewrites and weight solvers."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from fxquant.config.fields import JsonObject, Settings, read_json, spelt_as, with_keys
from fxquant.errors import ConfigError, suggest

_SCALING_KEYS = ("prev_op", "layers", "inp", "module2inspect", "has_kwargs", "help", "condition")
_RESERVED = ("auto", "none")  # the best recipe, and the command line's word for plain rounding
_RETIRED = ("num_attention_heads", "num_key_value_heads")

_MOST_ITERATIONS, _MOST_SWEEPS, _WIDEST_ROTATION = 1_000_000, 1_000, 1 << 16


@dataclass(frozen=True, kw_only=True)
class AlgoConfig(Settings):
    """An algorithm, with Quark's optional hints. Hints only narrow what the graph analysis finds."""

    # A rewrite changes the float model and keeps its function. All other algorithms help to choose the codes.
    is_rewrite: ClassVar[bool] = False
    needs_data: ClassVar[bool] = True

    name: str = ""
    model_decoder_layers: str | None = None
    embedding_layers: list[str] = field(default_factory=list)
    inside_layer_modules: list[str] = field(default_factory=list)
    scaling_layers: Any = None

    def __post_init__(self) -> None:
        names = [alias for alias, kind in ALGORITHMS.items() if kind is type(self)]
        if not names:
            raise ConfigError(f"{type(self).__name__} has no solver. Register one with fq.register_solver.")
        self._choice("name", names)
        self._set("name", names[0])
        self._strings("embedding_layers")
        self._strings("inside_layer_modules")
        if not isinstance(self.model_decoder_layers, str | None):
            raise self._refuse("model_decoder_layers", "it must be a module path, or None.")
        self._check()

    def _check(self) -> None:
        """Checks the fields that a subclass adds."""

    @property
    def uses_data(self) -> bool:
        """Whether calibration data would change its result."""
        return self.needs_data or not self.is_rewrite

    @property
    def searches_ranges(self) -> bool:
        """Whether the weights' ranges are clipped where the error is least."""
        return False

    @property
    def adds_biases(self) -> bool:
        """Whether every layer's mean error is removed, if need be by a new bias."""
        return False


@dataclass(frozen=True, kw_only=True)
class ScalingConfig(AlgoConfig):
    """A rewrite that moves per-channel scales between layers."""

    is_rewrite = True

    # Where a scale cannot be folded into its source, multiply by it just before the layer.
    # None allows that for layers with quantized inputs, where the target can run it.
    online_scales: bool | None = None

    def _check(self) -> None:
        self._choice("online_scales", [None, True, False])
        entries = self.scaling_layers or []
        if not isinstance(entries, (list, tuple)) or not all(isinstance(e, Mapping) for e in entries):
            raise self._refuse("scaling_layers", "it must be a list of objects with prev_op and layers.")
        if entries:
            entries = [with_keys(entry, _SCALING_KEYS) for entry in entries]
            self._set("scaling_layers", entries)
        for entry in entries:
            unknown = [key for key in entry if key not in _SCALING_KEYS]
            if unknown:
                raise ConfigError(
                    f"scaling_layers has the unknown key {unknown[0]!r}; allowed: {', '.join(_SCALING_KEYS)}."
                )
            layers = entry.get("layers")
            named = isinstance(layers, (list, tuple)) and all(isinstance(name, str) for name in layers)
            if not (isinstance(entry.get("prev_op"), str) and layers and named):
                raise ConfigError(f"The scaling_layers entry {entry} needs prev_op and a list of layers.")


@dataclass(frozen=True, kw_only=True)
class SmoothQuantConfig(ScalingConfig):
    """SmoothQuant: scales large input channels down, and the weights that read them up. `alpha` is the strength."""

    name: str = "smoothquant"
    alpha: float = 1.0
    scale_clamp_min: float = 1e-3

    def _check(self) -> None:
        super()._check()
        self._number("alpha", 0, 1)
        self._number("scale_clamp_min", 1e-12)


@dataclass(frozen=True, kw_only=True)
class AutoSmoothQuantConfig(ScalingConfig):
    """SmoothQuant, with the strength searched for each group of layers by their output error."""

    name: str = "autosmoothquant"
    compute_scale_loss: str = "MSE"
    # Beside Quark's powers of the largest input, try root-mean-square inputs and the weights' own sizes.
    wide_search: bool = False

    def _check(self) -> None:
        super()._check()
        self._choice("compute_scale_loss", ["MSE", "MAE", "RMSE"])
        self._flags("wide_search")


@dataclass(frozen=True, kw_only=True)
class AWQConfig(ScalingConfig):
    """AWQ: searches channel scales that protect the weights with the largest inputs, and then how far to clip."""

    name: str = "awq"
    search_clipping: bool = True

    def _check(self) -> None:
        super()._check()
        self._flags("search_clipping")

    @property
    def searches_ranges(self) -> bool:
        return self.search_clipping


@dataclass(frozen=True, kw_only=True)
class EqualizationConfig(ScalingConfig):
    """Cross-layer equalization: evens out the weights' ranges between neighbouring layers. It needs no data."""

    needs_data = False

    name: str = "cle"
    iterations: int = 20

    def _check(self) -> None:
        super()._check()
        self._number("iterations", 1, _MOST_ITERATIONS, whole=True)


@dataclass(frozen=True, kw_only=True)
class BalanceConfig(AlgoConfig):
    """Scales all of a network's channels at once, so that tensors with one scale each lose the least to rounding."""

    is_rewrite = True

    name: str = "balance"


@dataclass(frozen=True, kw_only=True)
class LearnedTransformConfig(ScalingConfig):
    """Learns scales and two small matrices for each dynamically rounded input, from the output's gradients."""

    name: str = "learned_transform"
    steps: int = 60  # for each input

    def _check(self) -> None:
        super()._check()
        self._number("steps", 1, _MOST_ITERATIONS, whole=True)


@dataclass(frozen=True, kw_only=True)
class RotationConfig(AlgoConfig):
    """Multiplies activations and weights by orthogonal matrices, which spreads outliers. It needs no data."""

    is_rewrite = True
    needs_data = False

    name: str = "rotation"
    r1: bool = True  # the residual stream, folded into the weights
    r2: bool = False  # attention's values to its output projection, folded
    r3: bool = False  # queries and keys, online
    r4: bool = False  # layer inputs that no folded rotation reaches, online
    rotation_size: int | None = None  # rotate in blocks of this width
    random_r1: bool = False
    random_r2: bool = False
    online_r1_rotation: bool | None = None  # rotate the stream's readers online in place of folding
    trainable: bool = False
    online_config: object = None
    backbone: str | None = None
    self_attn: str | None = None
    mlp: str | None = None
    v_proj: str | None = None
    o_proj: str | None = None

    def _check(self) -> None:
        self._flags("r1", "r2", "r3", "r4", "random_r1", "random_r2")
        self._choice("online_r1_rotation", [None, True, False])
        if self.trainable:
            raise self._refuse(
                "trainable", "only False is allowed. List 'learned_transform' after the rotation."
            )
        if self.rotation_size is not None:
            self._number("rotation_size", 2, _WIDEST_ROTATION, whole=True)
        if self.scaling_layers and not isinstance(self.scaling_layers, Mapping):
            raise self._refuse("scaling_layers", "it must map first_layer, middle_layers and last_layer.")


@dataclass(frozen=True, kw_only=True)
class RangeSearchConfig(AlgoConfig):
    """Clip each range where the error is least: the output's given data, the weights' own without."""

    needs_data = False

    name: str = "range_search"

    @property
    def searches_ranges(self) -> bool:
        return True


@dataclass(frozen=True, kw_only=True)
class BiasCorrectionConfig(AlgoConfig):
    """Removes the mean error of each layer's outputs, and adds a bias where the layer has none."""

    name: str = "bias_correction"

    @property
    def adds_biases(self) -> bool:
        return True


@dataclass(frozen=True, kw_only=True)
class DistillConfig(AlgoConfig):
    """Trains the scales, offsets, norm weights and biases on the distance from the float model's outputs."""

    name: str = "distill"
    steps: int = 128  # one batch each; but every batch is taken at least once, and at most four times
    learning_rate: float = 0.003  # as a share of each weight's relative rounding error

    def _check(self) -> None:
        self._number("steps", 1, _MOST_ITERATIONS, whole=True)
        self._number("learning_rate", 1e-12)


@dataclass(frozen=True, kw_only=True)
class SolverConfig(AlgoConfig):
    """The options of a solver, which chooses the codes. A config lists at most one.

    A subclass is a frozen dataclass too. It sets a default for `name`, and its fields hold what JSON can.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            self.to_json()
        except TypeError as error:
            raise ConfigError(
                f"{type(self).__name__} could not be saved with a model: {error}. "
                "Give its fields only numbers, text, lists and dicts."
            ) from error


@dataclass(frozen=True, kw_only=True)
class _ColumnSolverConfig(SolverConfig):
    block_size: int = 128
    desc_act: bool = True
    static_groups: bool = True

    def _check(self) -> None:
        self._flags("desc_act", "static_groups")
        self._number("block_size", 1, whole=True)
        if self.desc_act and not self.static_groups:
            raise self._refuse("static_groups", "desc_act=True needs True, or groups would be scattered.")


@dataclass(frozen=True, kw_only=True)
class GPTQConfig(_ColumnSolverConfig):
    """GPTQ: rounds a weight column by column, and lets the later columns make up for each error."""

    name: str = "gptq"
    damp_percent: float = 0.01
    true_sequential: bool = True

    def _check(self) -> None:
        super()._check()
        self._number("damp_percent", 0, 1)
        self._flags("true_sequential")


@dataclass(frozen=True, kw_only=True)
class QronosConfig(_ColumnSolverConfig):
    """Qronos: rounds as GPTQ does, but aims at the float model's outputs, and so also mends earlier layers' errors."""

    name: str = "qronos"
    alpha: float = 1e-3
    beta: float = 1e4  # a numerical rescaling in Quark; it has no effect on the result

    def _check(self) -> None:
        super()._check()
        self._number("alpha", 0, 1)
        self._number("beta", 1e-12)


@dataclass(frozen=True, kw_only=True)
class RefitConfig(SolverConfig):
    """The presets' solver: refit each layer to the float model's values, then round as GPTQ does."""

    name: str = "refit"
    strength: float = 0.75  # the share of the way to the least-squares fit
    damp_percent: float = 0.02  # more is added, the fewer tokens there are for each input
    sweeps: int = 2  # rounds of coordinate descent after the first rounding
    fisher: bool = False  # weigh tokens and outputs by what the model's output makes of them
    steps: int = 0  # of gradient descent on the codes of each block, once its layers are solved

    def _check(self) -> None:
        self._flags("fisher")
        self._number("strength", 0, 1)
        self._number("damp_percent", 0, 1)
        self._number("sweeps", 0, _MOST_SWEEPS, whole=True)
        self._number("steps", 0, _MOST_ITERATIONS, whole=True)

    @property
    def searches_ranges(self) -> bool:
        return True


@dataclass(frozen=True, kw_only=True)
class _LearnedSolverConfig(SolverConfig):
    iterations: int = 200
    learning_rate: float = 0.8
    granularity: str = "layer"

    def _check(self) -> None:
        self._number("iterations", 1, _MOST_ITERATIONS, whole=True)
        self._number("learning_rate", 1e-12)
        self._choice("granularity", ["layer", "block"])

    @property
    def searches_ranges(self) -> bool:
        return True


@dataclass(frozen=True, kw_only=True)
class AdaRoundConfig(_LearnedSolverConfig):
    """AdaRound: learns whether each weight rounds up or down."""

    name: str = "adaround"


@dataclass(frozen=True, kw_only=True)
class AdaQuantConfig(_LearnedSolverConfig):
    """AdaQuant: learns offsets to the weights, and the scales, and corrects the bias."""

    name: str = "adaquant"
    iterations: int = 100
    learning_rate: float = 0.03


# The first name of each class is its own; later ones are Quark's.
ALGORITHMS: dict[str, type[AlgoConfig]] = {
    "smoothquant": SmoothQuantConfig,
    "autosmoothquant": AutoSmoothQuantConfig,
    "awq": AWQConfig,
    "rotation": RotationConfig,
    "cle": EqualizationConfig,
    "balance": BalanceConfig,
    "learned_transform": LearnedTransformConfig,
    "bias_correction": BiasCorrectionConfig,
    "range_search": RangeSearchConfig,
    "gptq": GPTQConfig,
    "qronos": QronosConfig,
    "refit": RefitConfig,
    "adaround": AdaRoundConfig,
    "adaquant": AdaQuantConfig,
    "distill": DistillConfig,
    "smooth": SmoothQuantConfig,
    "quarot": RotationConfig,
}

# Given by name alone, these take the settings that serve best, not Quark's class defaults.
_BY_NAME: dict[str, JsonObject] = {
    "smoothquant": {"alpha": 0.5},
    "smooth": {"alpha": 0.5},
    "rotation": {"r2": True},
}


def is_built_in(kind: type[AlgoConfig]) -> bool:
    return kind.__module__ == __name__


def register_algorithm(kind: type[AlgoConfig]) -> None:
    """Makes it known by its name. A user's class replaces an earlier one, as when a notebook's cell runs again."""
    name = next(own.default for own in dataclasses.fields(kind) if own.name == "name")
    if not (
        isinstance(name, str) and name == kind.name and re.fullmatch(r"[a-z]\w*", name) and name.islower()
    ):
        raise ConfigError(
            f"{kind.__name__} needs @dataclass(frozen=True, kw_only=True) and a field such as "
            'name: str = "my_solver", in lower case.'
        )
    known = ALGORITHMS.get(name, kind)
    if name in _RESERVED or (known is not kind and is_built_in(known)):
        raise ConfigError(f"The name {name!r} is taken. Give {kind.__name__} another.")
    ALGORITHMS[name] = kind


def algorithm(value: AlgoConfig | str | Mapping[str, object]) -> AlgoConfig:
    """An algorithm's config from its name, or from the fields of ours or Quark's JSON."""
    if isinstance(value, AlgoConfig):
        return value
    if not isinstance(value, (str, Mapping)):
        raise ConfigError(f"An algorithm must be a name or a config such as GPTQConfig(), not {value!r}.")
    value = spelt_as(value, ALGORITHMS)
    fields = {"name": value, **_BY_NAME.get(value, {})} if isinstance(value, str) else dict(value)
    fields = with_keys(fields, ("name", "r1", "r2", "r3", "r4", "random", *_RETIRED))
    name = fields["name"] = spelt_as(fields.get("name"), ALGORITHMS)
    if not isinstance(name, str) or name not in ALGORITHMS:
        raise ConfigError(
            f"Unknown algorithm name {name!r}.{suggest(str(name), ALGORITHMS)} "
            f"Allowed values are {', '.join(ALGORITHMS)}, and a solver's once fq.register_solver has run."
        )
    for retired in _RETIRED:
        fields.pop(retired, None)
    if name == "quarot":
        fields = {"r1": True, "r2": True, "r3": True, "r4": True, **fields}
    if ALGORITHMS[name] is RotationConfig and "random" in fields:
        fields["random_r1"] = fields["random_r2"] = fields.pop("random")
    return ALGORITHMS[name].from_dict(fields)


def load_quant_algo_config_from_file(path: str | Path) -> AlgoConfig:
    """Reads an algorithm's options from a JSON file, in fxquant's form or in Quark's.

    Args:
        path: A file that holds one JSON object, with a "name" such as "gptq".

    Returns:
        The algorithm's config, to list in a preset's `algorithms`.

    Raises:
        ConfigError: The file cannot be read, or has an unknown name, field or value.
    """
    fields = read_json(path)
    if not isinstance(fields, Mapping):
        raise ConfigError(f"{path} must hold one JSON object with a 'name', such as \"gptq\".")
    return algorithm(fields)
