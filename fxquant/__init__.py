"""fxquant: a quantization compiler for PyTorch."""

from fxquant.api.evaluating import evaluate, evaluate_tasks
from fxquant.api.exporting import export
from fxquant.api.files import quantize_files
from fxquant.api.inspecting import inspect
from fxquant.api.outputs import load, lower, save
from fxquant.api.planning import plan
from fxquant.api.quark import ExporterConfig, JsonExporterConfig, ModelExporter, ModelQuantizer
from fxquant.api.recommending import recommend
from fxquant.api.searching import search
from fxquant.api.simulating import simulate
from fxquant.api.training import prepare_qat
from fxquant.api.viewing import graph, log_passes
from fxquant.api.workflow import calibrate, convert, prepare, quantize
from fxquant.backends.exports.flow import Exported, ExportJob
from fxquant.backends.exports.verification import Check
from fxquant.calibration.solvers.base import Solver, register_solver
from fxquant.calibration.solvers.problem import LayerProblem
from fxquant.config.algorithms import (
    AdaQuantConfig,
    AdaRoundConfig,
    AutoSmoothQuantConfig,
    AWQConfig,
    BalanceConfig,
    BiasCorrectionConfig,
    DistillConfig,
    EqualizationConfig,
    GPTQConfig,
    LearnedTransformConfig,
    QronosConfig,
    RangeSearchConfig,
    RefitConfig,
    RotationConfig,
    SmoothQuantConfig,
    SolverConfig,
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
from fxquant.config.targets import Target, register_target
from fxquant.data.recorded_calls import record_calls
from fxquant.errors import (
    BusyError,
    CaptureError,
    ConfigError,
    DataError,
    DiskError,
    ExportError,
    FxQuantError,
    FxQuantWarning,
    InputError,
    LoadError,
    MissingExtraError,
    PassError,
    TeamError,
)
from fxquant.evaluation.quality import Scores
from fxquant.inspection.advice import Advice
from fxquant.inspection.recommendation import Choice, Recommendation
from fxquant.inspection.report import Report
from fxquant.ir.program import Program
from fxquant.ir.runner import Context, Pass
from fxquant.models.quantized import QuantizedModel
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
from fxquant.recipes.pipeline import Pipeline, pipeline

__version__ = "0.2.0"

__all__ = [
    "AWQConfig",
    "AdaQuantConfig",
    "AdaRoundConfig",
    "AutoSmoothQuantConfig",
    "BalanceConfig",
    "LearnedTransformConfig",
    "BiasCorrectionConfig",
    "Advice",
    "BusyError",
    "Choice",
    "Recommendation",
    "CaptureError",
    "Check",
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
    "DistillConfig",
    "Dtype",
    "EqualizationConfig",
    "ExportError",
    "ExportJob",
    "Exported",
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
    "LayerProblem",
    "LoadError",
    "MinMaxObserver",
    "MissingExtraError",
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
    "QuantizedModel",
    "RangeSearchConfig",
    "RefitConfig",
    "Report",
    "Role",
    "RotationConfig",
    "RoundType",
    "ScaleRule",
    "ScaleType",
    "Scores",
    "SmoothQuantConfig",
    "Solver",
    "SolverConfig",
    "Target",
    "TeamError",
    "Uint4PerGroupSpec",
    "Uint8PerTensorSpec",
    "calibrate",
    "convert",
    "evaluate",
    "evaluate_tasks",
    "export",
    "graph",
    "inspect",
    "load",
    "load_quant_algo_config_from_file",
    "log_passes",
    "lower",
    "pipeline",
    "plan",
    "prepare",
    "prepare_qat",
    "preset",
    "quantize",
    "quantize_files",
    "recommend",
    "record_calls",
    "register_solver",
    "register_target",
    "save",
    "search",
    "simulate",
]
