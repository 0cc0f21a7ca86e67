"""The description of a saved model, in today's version of the format.

Only what is declared here reaches a file, so the IR can gain fields freely. A field that has its default is left
out of the file, so the defaults are part of the format. Whatever can be checked without the weights is checked here.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Annotated, Literal, Self, TypeVar

import pydantic
import torch
from pydantic import AfterValidator, Field, PlainSerializer, PlainValidator

from fxquant.backends.saved import limits
from fxquant.backends.saved.values import decode_value, encode_value
from fxquant.config.fields import JsonObject, containers, is_nested_deeper
from fxquant.ir import guards
from fxquant.ir.layers import Kind
from fxquant.ir.losses import Losses
from fxquant.ir.metadata import DataSource
from fxquant.ir.originals import Side
from fxquant.ir.program import Outcome
from fxquant.ir.signature import StateKind
from fxquant.ir.transforms import RotationSite

Item = TypeVar("Item")
# JSON has no tuples, so a list may stand for one. Its items are still taken strictly.
Row = Annotated[Item, Field(strict=False)]
Array = Annotated[tuple[Item, ...], Field(strict=False, fail_fast=True)]

_COUNT = re.compile(r"(num|n)_\w*(labels?|layers?|blocks|stages)|\w*_layers|depths?")
_MOST_FAULTS_READ = 1000


class Part(pydantic.BaseModel, strict=True, extra="forbid"):
    @classmethod
    def of(cls, value: object) -> Self:
        """From JSON, or from an object of the IR that has these fields. Raises ValueError with the first fault."""
        try:
            return cls.model_validate(value, from_attributes=not isinstance(value, dict))
        except pydantic.ValidationError as error:
            raise ValueError(_first_fault(error)) from None

    def to_json(self) -> JsonObject:
        return self.model_dump(exclude_defaults=True)


def _first_fault(error: pydantic.ValidationError) -> str:
    if error.error_count() > _MOST_FAULTS_READ:  # listing them would take many times the file's size
        return f"its description has {error.error_count()} faults"
    fault = error.errors()[0]
    place = ".".join(str(key)[:40] for key in fault["loc"])
    cause = str(fault["ctx"]["error"]) if fault["type"] == "value_error" else fault["msg"].lower()
    return f"{place}: {cause}" if place else cause


def members(value: object) -> Iterator[tuple[str, object]]:
    """Each (key, value) of every object inside a JSON value."""
    objects = (item for level in containers(value) for item in level if isinstance(item, dict))
    return (member for item in objects for member in item.items())


def _dtype(value: object) -> torch.dtype:
    dtype = decode_value(value)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{str(value)[:60]} is no dtype")
    return dtype


def _formula(value: object) -> guards.Formula:
    match value:
        case [str(name), *operands] if name in guards.OPERATORS:
            if len(operands) == (1 if name in guards.UNARY else 2):
                return (name, *map(_formula, operands))
        case str():
            return value
        case int() | float() if abs(value) < 1 << 64:
            return value
    raise ValueError(f"{str(value)[:60]!r} is no formula of its sizes")


def _harmless(config: JsonObject) -> JsonObject:
    """Libraries set each key as an attribute, and build lists as long as some of the numbers."""
    for key, value in members(config):
        items = value if isinstance(value, list) else [value]
        count = sum(abs(item) for item in items if isinstance(item, int))
        is_special = key.startswith("__") and key != "__float__"  # that one is its tag for an infinity
        if is_special or (_COUNT.fullmatch(key) and count > limits.CONFIG_COUNT):
            raise ValueError(f"it has a {key[:40]!r} that no model has")
    return config


Dtype = Annotated[object, PlainValidator(_dtype), PlainSerializer(lambda dtype: encode_value(dtype))]
Formula = Annotated[object, PlainValidator(_formula)]
LibraryConfig = Annotated[JsonObject, AfterValidator(_harmless)]
Size = Annotated[int, Field(ge=0)]


class Input(Part):
    name: str
    dtype: Dtype
    dims: Array[Size | str]
    default: Row[tuple[int | float, str]] | None = None
    broadcasts: Array[int] = ()
    number_dtype: Dtype | None = None


class State(Part):
    name: str
    layer: Annotated[int, Field(ge=0, lt=limits.CONFIG_COUNT)]
    kind: StateKind
    axis: Annotated[int, Field(ge=1)] | None
    window: Annotated[int, Field(ge=2, le=limits.ELEMENTS)] | None = None
    stream: str = ""
    group_size: Annotated[int, Field(ge=1, le=limits.ELEMENTS)] = 1


class Guard(Part):
    condition: Formula
    where: str = ""


class Layout(Part):
    order: Array[int]
    channels_last: Array[int]
    base: int | None = None
    view: Array[Formula] | None = None
    is_base: bool = False
    copies_strided: bool = False
    is_constant: bool = False


class BaseSignature(Part):
    """The part of a signature that every version has."""

    inputs: Array[Input]
    probes: Annotated[Array[dict[str, Size]], Field(min_length=2, max_length=limits.PROBES)]
    positional: Array[str] = ()
    arguments: dict[str, JsonObject] = {}
    defaults: JsonObject = {}
    output: JsonObject | None = None
    is_causal_lm: bool = False


class Signature(BaseSignature):
    guards: Array[Guard] = ()
    layouts: Array[Layout | None] = ()
    writes: Array[int] = ()
    states: Array[State] = ()
    has_diffusers_options: bool = False
    unread: Array[str] = ()


class Node(Part):
    op: str  # "placeholder", "get_attr", "output", or an operator's name
    name: str = ""  # for people only
    target: str = ""  # the weight or the subgraph that a "get_attr" reads
    graph: Array[Node] | None = None  # that subgraph
    args: Array[object] = ()  # as `values` encodes them
    kwargs: dict[str, object] = {}
    module: str = ""
    cache: str = ""
    layer: Row[tuple[str, Kind, str | None]] | None = None  # its name, kind and role


class Origin(Part):
    names: Array[str]
    is_parameter: bool = True
    transposed: bool = False
    offset: float = 0.0
    part: str | None = None


class Metadata(Part):
    config: JsonObject | None = None
    has_training_mode: bool = False
    is_patched: bool = False
    losses: Losses = {}
    data_source: DataSource | None = None
    hf_class: str | None = None
    hf_config: LibraryConfig | None = None
    generation_config: LibraryConfig | None = None
    source: str | None = None
    strides: dict[str, Annotated[list[int], Field(fail_fast=True)]] = {}
    position_rule: str | None = None
    habits: JsonObject | None = None
    library: str | None = None
    blueprint: LibraryConfig | None = None
    onnx: str | None = None
    names_layers_by_node: bool = False
    sizes_follow_data: bool = False
    is_random: bool = False


class Rotations(Part):
    kind: Literal["rotations"]
    site: RotationSite
    blocks: dict[str, Annotated[int, Field(ge=1, le=limits.ROTATION_SIGNS)]]
    seed: Annotated[int, Field(ge=-(1 << 63), lt=1 << 64)] | None = None
    offset: Annotated[int, Field(ge=0, le=limits.ROTATION_SIGNS)] = 0


class Rescalings(Part):
    kind: Literal["rescalings", "balancing"]
    scales: Array[str]  # the places; the vectors are in the weights file


class Kroneckers(Part):
    kind: Literal["kroneckers"]
    places: Array[str]  # the factors are in the weights file


class Change(Part):
    """Its tensors go by their numbers in the weights file."""

    side: Side
    factors: int
    shift: int | None = None
    block: Annotated[int, Field(ge=0, le=limits.ROTATION_SIGNS)] = 0
    keeps_ones: bool = False
    channels: int | None = None
    left: int | None = None
    right: int | None = None


class Program(Part):
    signature: Signature
    graph: Array[Node]
    origins: dict[str, Origin] = {}
    module_classes: dict[str, Array[str]] = {}
    metadata: Metadata = Metadata()
    events: Array[Row[tuple[str, Outcome, str, str]]] = ()  # the step, its outcome, the subject and a detail
    transforms: Array[Annotated[Rotations | Rescalings | Kroneckers, Field(discriminator="kind")]] | None = (
        None
    )
    changes: dict[str, Array[Change]] | None = None  # of `Originals`, whose tensors are in the weights file


class Draft(Part):
    layers: dict[str, Program]
    replaced: Array[str]


class SideFile(Part):
    bytes: int
    checksum: str


class Description(Program):
    format: Literal["fxquant"]
    version: int
    regions: dict[str, Program] = {}
    draft: Draft | None = None
    revision: Annotated[str, Field(pattern=r"^[0-9a-f]+$")] | None = None  # the source's commit
    license: dict[Annotated[str, Field(pattern=r"^license\w*$")], str] = {}
    aliases: dict[str, str]  # for each further name of a tied tensor, the one under which it is stored
    files: dict[str, SideFile]
    weights: str  # the file's name
    checksum: str = ""


def check_size(description: JsonObject) -> None:
    """The limits that make a description cheap enough to parse, in any version."""
    if is_nested_deeper(description, limits.NESTING):
        raise ValueError(f"it is nested over {limits.NESTING} deep")
    if sum(key == "op" for key, _ in members(description)) > limits.NODES:
        raise ValueError(f"it has over {limits.NODES} nodes")
