"""Hugging Face models from a hub name or a folder."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import torch
from torch import nn

from fxquant.compat import transformers_api
from fxquant.errors import FxQuantError, LoadError, first_line
from fxquant.ir.program import Event
from fxquant.models import checkpoint, hub, prequantized, side_files
from fxquant.models.prequantized.decoding import for_loading
from fxquant.runs.modes import without_logs
from fxquant.runs.paging import Scratch

if TYPE_CHECKING:
    import transformers
    from transformers import PreTrainedConfig, PreTrainedModel

    Processor: TypeAlias = (
        transformers.PreTrainedTokenizerBase
        | transformers.ProcessorMixin
        | transformers.BaseImageProcessor
        | transformers.SequenceFeatureExtractor
    )

Name = str | os.PathLike[str]
_RECORD = "_fxquant_loaded"
_MOST_MISSING = 0.02  # of the weights


class UnknownModelError(LoadError):
    """A model that transformers cannot build, though its files may be sound."""


class LoadRecord(NamedTuple):
    """What is known of a model that fxquant loaded itself."""

    folder: Path | None = None  # for a hub model, in the hub's cache
    missing: tuple[str, ...] = ()  # parameters that the files lack, and that inference may not need
    scratch: Scratch | None = None  # where its decoded weights are
    events: tuple[Event, ...] = ()  # of a skeleton, what loading it would do


@contextlib.contextmanager
def loading(name: Name, what: str) -> Iterator[str]:
    """Gives the name as `hub.split` takes it, and turns transformers' failures into ours."""
    import transformers

    path, is_local = Path(name).expanduser(), side_files.is_local(str(name))
    if is_local and not path.is_dir():
        raise LoadError(
            f"{name} is not a folder. Pass a model's folder, or its name on the Hugging Face hub."
        )
    shows_progress = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        yield str(path) if is_local else str(name)
    except FxQuantError:
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise _own_code_error(name) from error
        raise LoadError(
            f"Cannot load {what} from {str(name)!r} ({first_line(error)}). Check the folder or the hub name."
        ) from error
    finally:
        if shows_progress:
            transformers.logging.enable_progress_bar()


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Without the advice that transformers logs about arguments that the user never chose."""
    with without_logs(logging.WARNING):
        yield


@contextlib.contextmanager
def _building(name: Name) -> Iterator[str]:
    """As `loading`, for what fails because of the model's kind."""
    with loading(name, "a model") as source:
        try:
            yield source
        except (FxQuantError, OSError):
            raise
        except Exception as error:
            if "trust_remote_code" in str(error) or not hub.find_file(source, "config.json"):
                raise
            raise UnknownModelError(
                f"transformers cannot build {name} ({first_line(error)}). Another version of it may."
            ) from error


def _own_code_error(name: Name) -> LoadError:
    return UnknownModelError(
        f"{name} has Python code of its own. If you trust it, pass --trust-remote-code "
        "(in Python, trust_remote_code=True)."
    )


def pinned(name: Name) -> Name:
    """A hub name with the commit that it means now, so that a push between two downloads cannot mix them."""
    with loading(name, "a model") as source:
        config = None if side_files.is_local(source) else hub.find_file(source, "config.json")
    commit = config and hub.commit_of(config.parent)
    return hub.at(hub.split(source)[0], commit) if commit else name


def check_source(source: str) -> None:
    """Refuses, before any weights are downloaded, files that stand for no float model."""
    if hub.find_file(source, "adapter_config.json"):
        raise LoadError(f"{source} holds an adapter. Load it with peft, and pass the model.")
    checkpoint.encoding_of(source)


def load_config(name: Name, *, trust_remote_code: bool = False) -> PreTrainedConfig:
    """Of a source that is quantized already, that of the float model that it decodes to."""
    import transformers

    with _building(name) as source:
        check_source(source)
        place, revision = hub.split(source)
        config = transformers.AutoConfig.from_pretrained(
            place, revision=revision, trust_remote_code=trust_remote_code
        )
    prequantized.make_float(config)
    return config


def load_processor(
    name: Name, config: PreTrainedConfig, *, is_text: bool, trust_remote_code: bool = False
) -> Processor:
    """A text model's is its tokenizer. `config` tells the class, as an older saved model has no config.json."""
    import transformers

    loader = transformers.AutoTokenizer if is_text else transformers.AutoProcessor
    with loading(name, "a tokenizer" if is_text else "a processor") as source, quietly():
        place, revision = hub.split(source)
        found = loader.from_pretrained(
            place, revision=revision, trust_remote_code=trust_remote_code, config=config
        )
    if is_text and len(found) <= len(found.all_special_ids) + 2:  # what transformers builds from no files
        raise LoadError(f"{source} has no tokenizer files. Save the tokenizer there.")
    return found


def model_class(
    source: str, config: PreTrainedConfig, *, trust_remote_code: bool = False
) -> type[PreTrainedModel]:
    """The class that the checkpoint was saved from, so that its head is kept."""
    import transformers
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    saved_as = (config.architectures or [""])[0]
    if own := _own_class(config, saved_as):
        if trust_remote_code:
            place, revision = hub.split(source)
            return get_class_from_dynamic_module(own, place, revision=revision)
        if not stock_class(own.rpartition(".")[2]):
            raise _own_code_error(source)
    if saved_as.endswith("ForMaskedLM") and _is_pooled_encoder(source):
        mappings = [transformers.MODEL_MAPPING]
    elif known := stock_class(saved_as):
        return known
    elif saved_as:
        raise UnknownModelError(
            f"{source} was saved from a {saved_as}, which transformers lacks and the folder has no code for. "
            "Load it with its class, and pass the model to fq.quantize."
        )
    else:
        mappings = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_MAPPING]
    for classes in mappings:
        if type(config) in classes:
            found = classes[type(config)]
            return found[0] if isinstance(found, tuple) else found
    raise UnknownModelError(f"transformers has no class for {source}. Load it yourself, and pass the model.")


def _own_class(config: PreTrainedConfig, saved_as: str) -> str | None:
    """As "module.Class", where the folder's code has a class for the model."""
    own = {
        auto: str(ref)
        for auto, ref in getattr(config, "auto_map", {}).items()
        if auto.startswith("AutoModel")
    }
    named = [ref for ref in own.values() if ref.endswith(f".{saved_as}")]
    with_head = [ref for auto, ref in own.items() if auto != "AutoModel"]
    return next(iter([*named, *with_head, *own.values()]), None)


def stock_class(name: str) -> type[PreTrainedModel] | None:
    """Old checkpoints spell some names in other letter cases."""
    import transformers

    names = transformers.__all__  # dir() takes a third of a second
    spelt = name if name in names else {n.lower(): n for n in names}.get(name.lower())
    found = getattr(transformers, spelt) if spelt else None
    return found if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel) else None


def loading_code(cls: str, arguments: str) -> str:
    """Python that loads a model with this class of transformers, for its card."""
    return f"from transformers import {cls}\n\nmodel = {cls}.from_pretrained({arguments})"


def _is_pooled_encoder(source: str) -> bool:
    """sentence-transformers saves the base model alone, and may leave the name of the class that it came from."""
    modules = hub.find_file(source, "modules.json")
    return modules is not None and b".Pooling" in modules.read_bytes()


def dtype_for(source: str | None, config: PreTrainedConfig, dtype: str | torch.dtype) -> torch.dtype:
    """`dtype` is a type, its name, or "auto" for the checkpoint's own. With no `source`, only the config is asked."""
    chosen = dtype
    if dtype == "auto":
        chosen = config.dtype or (checkpoint.own_dtype(source, config) if source else None) or torch.float32
    found = getattr(torch, chosen, None) if isinstance(chosen, str) else chosen
    if not isinstance(found, torch.dtype) or found not in (torch.float32, torch.bfloat16, torch.float16):
        raise LoadError(
            f"Cannot load a model as {chosen}; allowed values are auto, float32, bfloat16, float16."
        )
    return found


def skeleton(
    name: Name, dtype: str | torch.dtype = "auto", *, trust_remote_code: bool = False, downloads: bool = False
) -> PreTrainedModel:
    """The model on the meta device. `downloads` allows fetching its weights where only they show its dtype."""
    config = load_config(name, trust_remote_code=trust_remote_code)
    with _building(name) as source:
        cls = model_class(source, config, trust_remote_code=trust_remote_code)
        chosen = dtype_for(source if downloads or Path(source).is_dir() else None, config, dtype)
        with torch.device("meta"):
            model = transformers_api.from_config(cls, config, chosen).eval()
        if encoding := checkpoint.encoding_of(source):
            size = sum(weight.nbytes for weight in model.parameters() if weight.dim() > 1) / 1e6
            events = encoding.events(f"decoding it takes up to {size:,.0f} MB of disk")
            vars(model)[_RECORD] = LoadRecord(events=tuple(events))
        return model


def load(
    name: Name, dtype: str | torch.dtype = "auto", *, trust_remote_code: bool = False
) -> PreTrainedModel:
    name = pinned(name)
    config = load_config(name, trust_remote_code=trust_remote_code)
    with loading(name, "a model") as source:
        cls = model_class(source, config, trust_remote_code=trust_remote_code)
        if checkpoint.encoding_of(source) is not None:
            return from_weights(cls, source, config, dtype, None)
        if checkpoint.are_mapped(checkpoint.weight_files(source, config)):
            checkpoint.weights_in(source, config)  # refuses codes, which the loader would take for floats
        place, revision = hub.split(source)
        model, report = cls.from_pretrained(
            place,
            revision=revision,
            config=config,
            dtype=dtype_for(source, config, dtype),
            output_loading_info=True,
        )
        return _recorded(model, source, report, None)


def from_weights(
    cls: type[PreTrainedModel],
    source: str,
    config: PreTrainedConfig,
    dtype: str | torch.dtype,
    scratch: Scratch | None,
) -> PreTrainedModel:
    """The model on tensors that fxquant maps itself. Quantized ones are decoded into `scratch`, or else into memory."""
    chosen = dtype_for(source, config, dtype)
    tensors = for_loading(checkpoint.weights_in(source, config).weights, chosen, scratch)
    model, report = cls.from_pretrained(
        None, config=config, state_dict=tensors, dtype=chosen, output_loading_info=True
    )
    _name_after(model, source)
    return _recorded(model, source, report, scratch)


def _name_after(model: PreTrainedModel, source: str) -> None:
    """Gives a model that was built from tensors the name and the generation settings that `from_pretrained` would."""
    import transformers

    place, revision = hub.split(source)
    model.name_or_path = model.config.name_or_path = place
    if model.can_generate():
        try:
            model.generation_config = transformers.GenerationConfig.from_pretrained(
                place, revision=revision or "main"
            )
        except OSError:
            model.generation_config = transformers_api.generation_config_in_model_config(place, revision)


def _recorded(
    model: PreTrainedModel, source: str, report: Mapping[str, Collection[str]], scratch: Scratch | None
) -> PreTrainedModel:
    """The model with its `LoadRecord`. transformers fills what the files lack with random values, which is refused."""
    if not Path(source).is_dir():
        hub.fetch_side_files(source)
    config_file = hub.find_file(source, "config.json")
    assert config_file is not None
    # A BatchNorm's counter is only for training.
    missing = sorted(key for key in report["missing_keys"] if not key.endswith(".num_batches_tracked"))
    vars(model)[_RECORD] = LoadRecord(config_file.parent, tuple(missing), scratch)
    # A few may be unused, as a pooler often is, or the token that masks inputs in training. The graph will tell.
    sizes = {name: tensor.numel() for name, tensor in model.state_dict().items()}
    if sum(sizes[key] for key in missing) > _MOST_MISSING * sum(sizes.values()):
        refuse_missing(model, missing)
    return model


def record_of(model: nn.Module) -> LoadRecord:
    return vars(model).get(_RECORD, LoadRecord())


def refuse_missing(model: PreTrainedModel, needed: Collection[str]) -> None:
    if missing := [key for key in record_of(model).missing if key in needed]:
        raise LoadError(
            f"{model.name_or_path} lacks {len(missing)} of the tensors of a {type(model).__name__}, such as "
            f"{missing[0]}, and they would be random. Check their names in its files, and 'architectures' in its "
            "config.json; or load it yourself, and pass the model to fq.quantize."
        )
