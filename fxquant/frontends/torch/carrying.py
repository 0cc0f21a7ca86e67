"""Accounts for all of the source that the graph leaves out, so that no output lacks a part of the model."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from fxquant import libraries
from fxquant.compat import transformers_api, transformers_drafts
from fxquant.errors import LoadError
from fxquant.ir.program import Carried, Event, Program
from fxquant.models import checkpoint, hub, hugging_face, prequantized, pretrained, side_files
from fxquant.models.prequantized.decoding import decoded, starts_alike
from fxquant.models.prequantized.encoding import Stored
from fxquant.models.prequantized.matrices import StoredWeight

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_STEP = "source"
_ANNOUNCED_SHARE = 0.01  # of the weights; less than this is only listed in the report
_COMPARED_VALUES = 256  # at each end of a tensor
_COMPARED_ROWS = 4096  # of the embedding, at a time


def carry(model: nn.Module, program: Program) -> None:
    """Sets `program.carried`, and records what it holds."""
    read = {name for origin in program.origins.values() for name in origin.names}
    missing = pretrained.record_of(model).missing
    # A decoder's graph is only its path for text, so it cannot show that a tensor is unused.
    pretrained.refuse_missing(model, missing if program.signature.is_causal_lm else read)
    state, weights = model.state_dict(keep_vars=True), unread_tensors(model, program)
    if missing:
        weights |= {name: torch.zeros_like(state[name]) for name in missing}
        detail = "its files lack them and the model never reads them, so they are zeros"
        program.events.append(Event(_STEP, "note", _parts(missing, read), detail))
    carried = from_files(model, program.events)
    program.carried = dataclasses.replace(carried, weights=weights).mapped(Tensor.detach)
    total = sum(weight.nbytes for weight in program.weights.values())
    program.events += _left_in_float(program.carried.weights, read, total, "the traced call never reads them")


def _left_in_float(
    tensors: dict[str, Tensor], others: Collection[str], total: int, reason: str
) -> list[Event]:
    """`others` are the names of the rest of the model, which has `total` bytes."""
    if not (floats := {name: tensor for name, tensor in tensors.items() if tensor.is_floating_point()}):
        return []
    is_large = sum(tensor.nbytes for tensor in floats.values()) > _ANNOUNCED_SHARE * total
    detail = f"not quantized, and carried unchanged: {reason}"
    return [Event(_STEP, "fallback" if is_large else "skipped", _parts(floats, others), detail)]


def unread_tensors(model: nn.Module, program: Program) -> dict[str, Tensor]:
    read = {name for origin in program.origins.values() for name in origin.names}
    own = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    return {
        name: x for name, x in model.state_dict(keep_vars=True).items() if id(x) in own and name not in read
    }


def _parts(names: Collection[str], others: Collection[str]) -> str:
    """The largest modules that hold these tensors and none of the others."""
    shared = {prefix for name in others for prefix in _prefixes(name)}
    parts = dict.fromkeys(next((p for p in _prefixes(name) if p not in shared), name) for name in names)
    shown = list(parts)[:4]
    return ", ".join(shown) + (f" and {len(parts) - len(shown)} more" if len(parts) > len(shown) else "")


def _prefixes(name: str) -> list[str]:
    words = name.split(".")
    return [".".join(words[:count]) for count in range(1, len(words) + 1)]


def from_files(model: PreTrainedModel, events: list[Event]) -> Carried:
    """What a float transformers model's files hold beside it.

    One that the user loaded does not say from which revision or subfolder, and may have been trained since. So only
    a folder that holds these very weights is taken for its source.
    """
    name = model.name_or_path if hugging_face.is_pretrained_model(model) else None
    if not name:
        return _from_library(model)
    bare = Carried(folder=str(Path(name).resolve()) if Path(name).is_dir() else None)
    record = pretrained.record_of(model)
    if any(parameter.is_meta for parameter in model.parameters()):
        events += record.events
        return bare
    known = record.folder
    candidates = [known] if known else _candidates(name)
    sources = {folder: found for folder in candidates if (found := _unloaded(model, folder)) is not None}
    files: dict[str, bytes] = {}
    is_ambiguous = False
    for folder in sources:
        own = side_files.read(folder)
        if any(files.get(file, content) != content for file, content in own.items()):
            events.append(Event(_STEP, "skipped", "its side files", "they differ between its revisions"))
            files, is_ambiguous = {}, True
            break
        files |= own
    if not sources:
        if any(prequantized.is_declared(folder / "config.json") for folder in candidates[:1]):
            detail = (
                "they are not what its quantized files decode to. Unless you changed them, its loader misread "
                "those: pass the folder or hub name in place of the model"
            )
            events.append(Event(_STEP, "fallback", "the model's weights", detail))
        if candidates:
            detail = "they are not taken along, as they belong to other weights than the model has now"
            events.append(Event(_STEP, "skipped", "the files that the model was loaded from", detail))
        return bare
    folder, (extras, notes) = next(iter(sources.items()))
    events += notes
    if obsolete := [key for key in extras if _is_obsolete(model, key)]:
        detail = f"left out: {type(model).__name__} computes these buffers itself"
        events.append(Event(_STEP, "note", _parts(obsolete, obsolete), detail))
    extras = {key: tensor for key, tensor in extras.items() if key not in obsolete}
    if extras and not known and not _is_whole(model, folder):
        events.append(
            Event(_STEP, "note", _parts(extras, model.state_dict()), "the model was loaded without")
        )
        extras = {}
    floats = {key: decoded(weight, model.dtype, record.scratch) for key, weight in extras.items()}
    drafts = set(transformers_drafts.keys_among(model, floats))  # `convert` says what becomes of these
    events += _left_in_float(
        {key: tensor for key, tensor in floats.items() if key not in drafts},
        [*model.state_dict(), *drafts],
        sum(weight.nbytes for weight in model.parameters()),
        f"{type(model).__name__} does not load them",
    )
    revision = None if is_ambiguous or bare.folder else hub.commit_of(folder)
    return Carried({}, floats, files, bare.folder and str(folder.resolve()), revision, hub.license_in(folder))


def _from_library(model: nn.Module) -> Carried:
    """A library's model around a transformers one has that one's commit and licence."""
    library = libraries.library_of(model)
    inner = next(filter(hugging_face.is_pretrained_model, model.modules()), None)
    source = from_files(inner, []) if library.name and inner not in (None, model) else Carried()
    return Carried(files=library.files(model), revision=source.revision, license=source.license)


def _candidates(name: str) -> list[Path]:
    """The folder, or every revision in the hub's cache, with their subfolders."""
    from huggingface_hub import constants

    cached = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "snapshots")
    roots = [Path(name)] if side_files.is_local(name) else sorted(cached.glob("*"))
    configs = (
        path for root in roots for p in ("config.json", "*/config.json") for path in sorted(root.glob(p))
    )
    return [path.parent for path in configs]


def _unloaded(model: PreTrainedModel, folder: Path) -> Stored | None:
    """The folder's tensors that the model's class does not load. None if the others are not the model's."""
    try:
        tensors, events = checkpoint.weights_in(str(folder), model.config)
    except (LoadError, OSError, ValueError):  # it cannot be read as floats, so it is not this model's
        return None
    places, state = transformers_api.destinations(model, tensors), model.state_dict()
    pairs = [(tensors[key], state[place.name]) for key, place in places.items() if not place.is_converted]
    vocabulary = getattr(model.config.get_text_config(), "vocab_size", None)
    if not pairs or not all(_is_same(stored, own, vocabulary) for stored, own in pairs):
        return None
    return Stored({key: tensor for key, tensor in tensors.items() if key not in places}, events)


def _is_same(stored: Tensor | StoredWeight, own: Tensor, vocabulary: int | None) -> bool:
    """Training moves every value, so a few show it. A new token changes one row, so its table is compared whole."""
    if stored.shape != own.shape:
        return False
    if isinstance(stored, StoredWeight):
        return starts_alike(stored, own)
    if stored.dim() == 2 and len(stored) == vocabulary:
        pieces = list(zip(stored.split(_COMPARED_ROWS), own.split(_COMPARED_ROWS), strict=True))
    else:
        ends = (slice(_COMPARED_VALUES), slice(-_COMPARED_VALUES, None))
        pieces = [(stored.flatten()[end], own.flatten()[end]) for end in ends]
    return all(torch.equal(theirs.to(ours), ours) for theirs, ours in pieces)


def _is_obsolete(model: PreTrainedModel, key: str) -> bool:
    """A mask or a table of a module that the class still has. It also ignores whole modules, which are weights."""
    if not transformers_api.ignores_on_load(model, key):
        return False
    owner = key.rpartition(".")[0]
    paths = {path for path, _ in model.named_modules()}
    return key.endswith(".inv_freq") or bool({owner, f"{model.base_model_prefix}.{owner}"} & paths)


def _is_whole(model: PreTrainedModel, folder: Path) -> bool:
    """Whether the user loaded all that the folder's own class would, and not just its first layers or its base."""
    try:
        return pretrained.skeleton(folder).state_dict().keys() == model.state_dict().keys()
    except LoadError:  # its code is not run for this
        return True
