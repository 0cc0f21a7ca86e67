"""Targets: all that fxquant knows of a consumer of quantized models, and the registry in which it finds them."""

from __future__ import annotations

import functools
import inspect
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NoReturn, TypeVar

from fxquant.errors import ConfigError, suggest

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedTokenizerBase

    from fxquant.analysis.fitting import Choices
    from fxquant.backends.exports.flow import Exported, ExportJob
    from fxquant.backends.exports.verification import Check
    from fxquant.config.model import Config
    from fxquant.config.runtimes import Hardware, ModelKind
    from fxquant.ir.program import Program
    from fxquant.ir.table import LayerEntry, LayerTable
    from fxquant.models.module import ProgramModule


class TargetError(ConfigError):
    """A plan that the target cannot hold."""


class Target:
    """A consumer: what it can hold, what that will weigh, and how it is written and verified, or lowered.

    The defaults suit a format that stores any quantized weights for the model's own architecture. A subclass needs a
    `name`, and `write` or `lower`. Its module is imported whenever a config names it, so that must be quick.
    """

    name: ClassVar[str]

    default_preset: ClassVar[str] = "w4a16"
    # The presets among which `fq.search` chooses. By default it takes the base's scheme at other widths.
    search_presets: ClassVar[tuple[str, ...]] = ()
    # The values of a config's `mix`: sizes within which each layer gets a format of its own.
    mixes: ClassVar[tuple[str, ...]] = ()
    # Whether it runs operators that the original model does not have, such as an online rotation.
    runs_online_ops: ClassVar[bool] = False
    # Whether its sums of int8 products never saturate, so that weights need no reduced range.
    sums_int8_exactly: ClassVar[bool] = False
    # Whether it fuses a convolution with the addition after it only if that one's other operand is quantized.
    quantizes_skips: ClassVar[bool] = False
    # Whether it hands each float operator to another processor. Its configs then have `all_operators`.
    is_integer_accelerator: ClassVar[bool] = False

    # An export is one file with this suffix, or else a folder whose `main_file` refers to the rest.
    suffix: ClassVar[str | None] = None
    main_file: ClassVar[str] = "config.json"
    # Whether a transformers model's export is such a folder after all, where the path lacks the suffix.
    may_be_folder: ClassVar[bool] = False
    # A pattern for the start of its files, if they name fxquant. Others are known by a record beside them.
    file_mark: ClassVar[bytes | None] = None
    # What goes beside the model: nothing, the tokenizer that is given, or also the source's own side files.
    side_files: ClassVar[Literal["none", "given", "source"]] = "given"
    # Whether `write` reads the whole graph. If not, a model in eager mode is exported without being traced.
    needs_graph: ClassVar[bool] = False
    # The library that loads its exports, as the hub names it.
    library: ClassVar[str | None] = None

    # The type of the devices whose models it lowers, such as "cuda".
    device_type: ClassVar[str | None] = None

    def fit(self, table: LayerTable, config: Config) -> None:
        """Makes the plan one that this target can hold, before any work.

        Args:
            table: The model's layers. Change one by `entry.adjust` or `entry.keep_float`, or call `refuse`.
            config: The config that the plan came from.
        """

    def check_tokenizer(self, load: Callable[[], PreTrainedTokenizerBase | None]) -> None:
        """Refuses, before any work, the tokenizer that would go into the export. Loading it takes a while."""

    def refuse(self, subject: str, reason: str, way_out: str) -> NoReturn:
        """Refuses a plan, in the usual words.

        Args:
            subject: What cannot be held, such as a layer's name.
            reason: Why not.
            way_out: A sentence that says what to do.

        Raises:
            ConfigError: Always.
        """
        raise TargetError(f"The target {self.name!r} cannot hold {subject}: {reason}. {way_out}")

    def bound_layers(self, table: LayerTable) -> list[list[LayerEntry]]:
        """The sets of layers that must have one scheme."""
        return []

    def mix_choices(self, table: LayerTable, config: Config) -> Choices:
        """For a config with one of its `mixes`, after `fit` has chosen by rule. No two rows may share a scale."""
        raise NotImplementedError

    def accelerated(self, runtime: str, hardware: Hardware, model: ModelKind) -> Sequence[str]:
        """The presets that a runtime of `fq.recommend` runs faster than float from this target, the usual one first."""
        return ()

    def holds_float32_scales(self, dtype: torch.dtype) -> bool:
        """Whether a weight of this type may get them, if its scheme's own scales are too narrow for it."""
        return True

    def estimate_bytes(self, frozen: Program) -> int:
        """The size of an export. The program's tensors have no values."""
        return sum(weight.nbytes for weight in set(frozen.weights.values()))

    @property
    def is_format(self) -> bool:
        return type(self).write is not Target.write

    def write(self, job: ExportJob) -> Any:
        """Writes the export. A subclass's keyword-only parameters become options of `fq.export`.

        Args:
            job: The model, and the `path` to write.

        Returns:
            Whatever `verify` needs.
        """
        raise NotImplementedError

    def check_options(self, options: Mapping[str, Any], config: Config, traced: Program | None) -> None:
        """Refuses, before the work, those of `write`'s options that it would refuse. The model may be `traced`."""

    def loading_code(self, frozen: Program) -> str | None:
        """Python that loads an export from the working directory, for its model card."""
        return None

    def verify(self, job: ExportJob, written: Any) -> Check | None:
        """Compares the files with the model. They replace nothing unless the check is within its tolerance.

        Args:
            job: The one that `write` got.
            written: What `write` returned.

        Returns:
            How far the files are from the model, or None if they were not checked.
        """
        return None

    def result(self, exported: Exported) -> Exported:
        """What `fq.export` returns."""
        return exported

    def lower(self, module: ProgramModule, **options: object) -> ProgramModule:
        """A module that is called like `module`, a frozen program's, and runs on real kernels."""
        raise NotImplementedError

    def lower_program(self, frozen: Program, *, round_activations: bool = True) -> Program:
        """The same for a bare program. Keyword-only parameters are `fq.lower`'s options."""
        raise NotImplementedError


def options_of(method: Callable[..., object]) -> list[str]:
    """Those of a target's `write` or `lower_program`."""
    parameters = inspect.signature(method).parameters.values()
    return [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]


_UNDECIDED = "fxquant.backends.undecided:Undecided"
_BUILT_IN = {
    "cpu": "fxquant.backends.cpu:CpuTarget",
    "gpu": "fxquant.backends.gpu:GpuTarget",
    "onnx": "fxquant.backends.onnx:OnnxTarget",
    "tensorrt": "fxquant.backends.onnx.tensorrt:TensorRtTarget",
    "npu": "fxquant.backends.onnx.npu:NpuTarget",
    "gguf": "fxquant.backends.gguf:GgufTarget",
    "compressed-tensors": "fxquant.backends.compressed_tensors:CompressedTensorsTarget",
    "quark": "fxquant.backends.quark:QuarkTarget",
    "fp8": "fxquant.backends.fp8:Fp8Target",
    "gptq": "fxquant.backends.gptq:GptqTarget",
    "mlx": "fxquant.backends.mlx:MlxTarget",
}
_registered: dict[str, Target] = {}

_TargetClass = TypeVar("_TargetClass", bound=type[Target])


def register_target(cls: _TargetClass) -> _TargetClass:
    """Adds a target, whose name is then a value of `target=` and of `fq.export`'s `format`.

    Args:
        cls: A subclass of `Target` that has a `name`.

    Returns:
        `cls`, so that this can be used as a decorator.

    Raises:
        ConfigError: `cls` is no subclass of `Target`, or its name is missing or is one of fxquant's own.
    """
    if not (isinstance(cls, type) and issubclass(cls, Target)):
        raise ConfigError(f"fq.register_target takes a subclass of fq.Target, not {cls!r}.")
    name = getattr(cls, "name", None)
    if not (isinstance(name, str) and name):
        raise ConfigError(f"{cls.__name__} needs a name, such as name = 'my-format'.")
    if name.lower() in (*_BUILT_IN, get_target(None).name):
        raise ConfigError(f"The target {name!r} is fxquant's own. Choose another name.")
    _registered[name] = cls()
    return cls


def target_names() -> list[str]:
    return [*_BUILT_IN, *_registered]


def get_target(name: str | None) -> Target:
    """For None, the rules for a model that may yet go to any target."""
    if name is None:
        return _imported(_UNDECIDED)
    if name not in (known := target_names()):
        raise ConfigError(
            f"Unknown target {name!r}.{suggest(str(name), known)} Allowed values are {', '.join(known)}."
        )
    return _registered.get(name) or _imported(_BUILT_IN[name])


def all_targets() -> list[Target]:
    return list(map(get_target, target_names()))


def export_formats() -> dict[str, Target]:
    return {target.name: target for target in all_targets() if target.is_format}


@functools.cache
def _imported(reference: str) -> Target:
    return pkgutil.resolve_name(reference)()
