"""fxquant: a quantization compiler for PyTorch."""

from fxquant.api.inspecting import inspect
from fxquant.api.outputs import export, load, lower, save
from fxquant.api.pipeline import Pipeline, pipeline
from fxquant.api.planning import plan
from fxquant.api.quark import ExporterConfig, JsonExporterConfig, ModelExporter, ModelQuantizer
from fxquant.api.searching import search
from fxquant.api.workflow import calibrate, convert, prepare, quantize
from fxquant.config.algorithms import (
    AdaQuantConfig,
    AdaRoundConfig,
    AutoSmoothQuantConfig,
    AWQConfig,
    BiasCorrectionConfig,
    EqualizationConfig,
    GPTQConfig,
    QronosConfig,
    RangeSearchConfig,
    RefitConfig,
    RotationConfig,
    SmoothQuantConfig,
    load_quant_algo_config_from_file,
)
from fxquant.config.dtypes import Dtype, QSchemeType, QuantizationMode, Role, RoundType, ScaleRule, ScaleType
from fxquant.config.model import Config
from fxquant.config.presets import PRESETS, preset
from fxquant.config.shorthands import (
    DEFAULT_W_FP8_A_FP8_PER_TENSOR_CONFIG,
    DEFAULT_W_INT8_A_INT8_PER_TENSOR_CONFIG,
    DEFAULT_W_INT8_A_INT8_PER_TENSOR_DYNAMIC_CONFIG,
    DEFAULT_W_INT8_PER_TENSOR_CONFIG,
    DEFAULT_W_UINT4_PER_GROUP_CONFIG,
    FP8E4M3PerChannelSpec,
    FP8E4M3PerTensorSpec,
    FP8E5M2PerTensorSpec,
    Int4PerChannelSpec,
    Int4PerGroupSpec,
    Int8PerChannelSpec,
    Int8PerTensorSpec,
    Uint4PerGroupSpec,
    Uint8PerTensorSpec,
)
from fxquant.config.spec import QuantizationConfig, QuantizationSpec
from fxquant.errors import (
    CaptureError,
    ConfigError,
    DataError,
    ExportError,
    FxQuantError,
    FxQuantWarning,
    InputError,
    LoadError,
    PassError,
)
from fxquant.inspection.report import Report
from fxquant.ir.program import Program
from fxquant.ir.runner import Context, Pass
from fxquant.numerics.observers import (
    MinMaxObserver,
    NonOverflowObserver,
    Observer,
    PerBlockMXObserver,
    PerChannelMinMaxObserver,
    PerGroupMinMaxObserver,
    PerTensorEntropyObserver,
    PerTensorMinMaxObserver,
    PerTensorMSEObserver,
    PerTensorNonOverflowObserver,
    PerTensorPercentileObserver,
    PlaceholderObserver,
)
from fxquant.runs.paging import DiskError
from fxquant.runs.team import TeamError
from fxquant.runs.workspace import BusyError

__version__ = "0.1.0"

__all__ = [
    "AWQConfig",
    "AdaQuantConfig",
    "AdaRoundConfig",
    "AutoSmoothQuantConfig",
    "BiasCorrectionConfig",
    "BusyError",
    "CaptureError",
    "Config",
    "ConfigError",
    "Context",
    "DEFAULT_W_FP8_A_FP8_PER_TENSOR_CONFIG",
    "DEFAULT_W_INT8_A_INT8_PER_TENSOR_CONFIG",
    "DEFAULT_W_INT8_A_INT8_PER_TENSOR_DYNAMIC_CONFIG",
    "DEFAULT_W_INT8_PER_TENSOR_CONFIG",
    "DEFAULT_W_UINT4_PER_GROUP_CONFIG",
    "DataError",
    "DiskError",
    "Dtype",
    "EqualizationConfig",
    "ExportError",
    "ExporterConfig",
    "FP8E4M3PerChannelSpec",
    "FP8E4M3PerTensorSpec",
    "FP8E5M2PerTensorSpec",
    "FxQuantError",
    "FxQuantWarning",
    "GPTQConfig",
    "InputError",
    "Int4PerChannelSpec",
    "Int4PerGroupSpec",
    "Int8PerChannelSpec",
    "Int8PerTensorSpec",
    "JsonExporterConfig",
    "LoadError",
    "MinMaxObserver",
    "ModelExporter",
    "ModelQuantizer",
    "NonOverflowObserver",
    "Observer",
    "PRESETS",
    "Pass",
    "PassError",
    "PerBlockMXObserver",
    "PerChannelMinMaxObserver",
    "PerGroupMinMaxObserver",
    "PerTensorEntropyObserver",
    "PerTensorMSEObserver",
    "PerTensorMinMaxObserver",
    "PerTensorNonOverflowObserver",
    "PerTensorPercentileObserver",
    "Pipeline",
    "PlaceholderObserver",
    "Program",
    "QSchemeType",
    "QronosConfig",
    "QuantizationConfig",
    "QuantizationMode",
    "QuantizationSpec",
    "RangeSearchConfig",
    "RefitConfig",
    "Report",
    "Role",
    "RotationConfig",
    "RoundType",
    "ScaleRule",
    "ScaleType",
    "SmoothQuantConfig",
    "TeamError",
    "Uint4PerGroupSpec",
    "Uint8PerTensorSpec",
    "calibrate",
    "convert",
    "export",
    "inspect",
    "load",
    "load_quant_algo_config_from_file",
    "lower",
    "pipeline",
    "plan",
    "prepare",
    "preset",
    "quantize",
    "save",
    "search",
]
