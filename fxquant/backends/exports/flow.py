"""The one way in which every export is written: check, stage, write, verify, commit, report."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol, runtime_checkable

import torch
from torch import nn

from fxquant.backends.exports.state_dict import Weight, original_weights
from fxquant.backends.exports.verification import Check
from fxquant.backends.files import ownership, side_files
from fxquant.backends.files.atomic import check_output, staged_folder
from fxquant.config.targets import Target, all_targets, options_of
from fxquant.errors import ExportError, suggest, warn
from fxquant.ir.program import Program
from fxquant.models.hub import CARD
from fxquant.numerics import verdicts

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# With "consumer", the format's own loader must run too, whatever memory and time it takes.
Verify = bool | Literal["consumer"]
_NOT_MEASURED = "What quantizing lost was not measured; fq.evaluate and --eval-data do that."
_COMMON_OPTIONS = ("tokenizer", "verify", "example_inputs")


class Exportable(Protocol):
    """An nn.Module that is called like the float model. Its program has all the layers, but need not be what runs."""

    @property
    def program(self) -> Program: ...

    @property
    def device(self) -> torch.device: ...

    def __call__(self, *args: Any, **kwargs: Any) -> object: ...


@runtime_checkable
class SuggestsCall(Protocol):
    """An `Exportable` whose program's signature is not the model's, as in eager mode."""

    def sample_call(self, float_model: nn.Module) -> Mapping[str, object]:
        """The arguments of one call."""
        ...


@dataclass
class ExportJob:
    """What a target's `write` and `verify` work with."""

    format: str
    module: Exportable
    path: Path  # the file or folder to write, in a stage that becomes `destination` once it is verified
    destination: Path
    tokenizer: PreTrainedTokenizerBase | None  # the one that was given, which may be any processor
    example_inputs: object
    verify: Verify
    card: str = ""  # the model card. A folder has it already, and a single file should hold it
    notices: list[str] = field(default_factory=list)  # each becomes a warning

    @property
    def program(self) -> Program:
        return self.module.program

    @functools.cached_property
    def weights(self) -> dict[str, Weight]:
        """By their names in the float model's state_dict. Refuses a model that has left its architecture."""
        return original_weights(self.program, self.format)

    @functools.cached_property
    def loaded_tokenizer(self) -> PreTrainedTokenizerBase | None:
        """The given one, or else the source's own."""
        return side_files.tokenizer_of(self.program, self.tokenizer)


@dataclass(frozen=True)
class Exported:
    """What `fq.export` returns."""

    path: Path
    format: str
    nbytes: int
    notices: tuple[str, ...] = ()
    check: Check | None = None
    verdict: verdicts.Verdict | None = None  # on the model's loss, if `fq.evaluate` has measured it

    def __str__(self) -> str:
        return f"Wrote {self.path} ({self.format}, {self.nbytes / 1e6:,.1f} MB)."


def export(
    target: Target,
    module: Exportable,
    path: Path,
    card: str = "",
    /,
    *,
    tokenizer: PreTrainedTokenizerBase | None = None,
    verify: Verify = True,
    example_inputs: object = None,
    **options: object,
) -> Exported:
    _check_options(target, verify, options)
    is_folder = names_folder(target, path, has_config=module.program.metadata.hf_config is not None)
    folder, last = _place(target, path, is_folder)
    beside = _given_files(target, tokenizer)
    if target.side_files == "source" or (is_folder and target.may_be_folder):
        beside = side_files.with_the_sources(module.program, beside, folder, last)
    if card and is_folder:
        beside |= ownership.yielding({CARD: card.encode()}, folder, last)
    with staged_folder(folder, last, beside) as stage:
        staged = stage if is_folder else stage / last
        job = ExportJob(target.name, module, staged, path, tokenizer, example_inputs, verify, card)
        written = target.write(job, **options)
        if not (stage / last).is_file():
            raise ExportError(
                f"The target {target.name!r} wrote no {last}. Its write() must write to job.path."
            )
        nbytes = sum(file.stat().st_size for file in stage.rglob("*") if file.is_file())
        check = _verified(target, job, written) if verify else None
    notices = tuple(dict.fromkeys(job.notices))
    for notice in notices:
        warn(notice)
    scores = module.program.metadata.losses.get("evaluation", {})
    error = verdicts.error_at(scores.get("sqnr_db"))
    verdict = verdicts.verdict_of(scores.get("kl_divergence"), error, bool(scores.get("may_be_values")))
    if check is not None:
        print(check)
        print(f"The export is faithful. {verdicts.sentence(verdict) if verdict else _NOT_MEASURED}")
    return target.result(Exported(path, target.name, nbytes, notices, check, verdict))


def check_destination(
    target: Target, path: Path, tokenizer: PreTrainedTokenizerBase | None = None, *, has_config: bool = True
) -> None:
    """Refuses, before the model is quantized, a path that `export` would refuse."""
    place = _place(target, path, names_folder(target, path, has_config=has_config))
    check_output(*place, _given_files(target, tokenizer))


def names_folder(target: Target, path: Path, *, has_config: bool = True) -> bool:
    """Whether an export to `path` is a folder. Only a transformers model `has_config`."""
    if target.suffix is None:
        return True
    return target.may_be_folder and has_config and path.suffix.lower() != target.suffix and not path.is_file()


def _check_options(target: Target, verify: Verify, options: Mapping[str, object]) -> None:
    known = [*_COMMON_OPTIONS, *options_of(target.write)]
    for name in options:
        if name not in known:
            raise ExportError(
                f"{target.name} has no option {name!r}.{suggest(name, known)} It takes {', '.join(known)}."
            )
    if verify not in (True, False, "consumer"):
        raise ExportError(f"verify is {verify!r}; allowed values are True, False and 'consumer'.")


def _place(target: Target, path: Path, is_folder: bool) -> tuple[Path, str]:
    """The folder of the output, and the name of the file that refers to the rest."""
    if is_folder:
        # A checkpoint and a folder of graphs both have a config.json, and neither is a new version of the other.
        earlier = ownership.listed(path / ownership.record_name(target.main_file))
        has_weights = any(name.endswith(".safetensors") and "/" not in name for name in earlier)
        suffixes = tuple(own.suffix for own in all_targets() if own.may_be_folder and own.suffix)
        has_graphs = any(name.endswith(suffixes) for name in earlier)
        if has_weights if target.may_be_folder else has_graphs:
            raise ExportError(
                f"{path} holds an export of another kind, which would be lost. Choose another folder."
            )
        return path, target.main_file
    if path.is_dir():
        example = path / f"model{target.suffix}"
        raise ExportError(f"{path} is a folder, and this export is one file. Name it, such as {example}.")
    return path.parent, path.name


def _given_files(target: Target, tokenizer: PreTrainedTokenizerBase | None) -> dict[str, bytes]:
    return {} if target.side_files == "none" else side_files.files_of(tokenizer)


def _verified(target: Target, job: ExportJob, written: object) -> Check | None:
    if (check := target.verify(job, written)) is not None:
        return check.require()
    if job.verify == "consumer":
        raise ExportError(
            f"verify='consumer' cannot be met, so nothing was written: {target.name} has no check."
        )
    job.notices.append(f"The export was not verified: the target {target.name!r} has no check.")
    return None


def some(names: list[str]) -> str:
    """A list of names that fits in a sentence."""
    return " and ".join(names) if len(names) <= 2 else f"{names[0]} and {len(names) - 1} more"
