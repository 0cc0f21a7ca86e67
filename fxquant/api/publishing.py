"""A quantized model's save_pretrained and push_to_hub, which take the options that the libraries' own do."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from fxquant.api.outputs import program_to_save, save, saved_card
from fxquant.backends.saved import save_program, uploading
from fxquant.config.targets import options_of
from fxquant.errors import ExportError, suggest
from fxquant.models.hugging_face import is_pretrained_model
from fxquant.runs.modes import plain_modes

if TYPE_CHECKING:
    from fxquant.models.pretrained import Processor

# These choose among other libraries' files and cards. Ours are always one safetensors file and our own card.
_NO_EFFECT = (
    *("safe_serialization", "max_shard_size", "save_peft_format", "save_original_format"),
    *("model_name", "create_model_card", "train_datasets", "exist_ok"),
)


def save_pretrained(
    model: nn.Module,
    path: str | os.PathLike[str],
    *,
    tokenizer: Processor | None = None,
    processor: Processor | None = None,
    example_inputs: object = None,
    is_main_process: bool = True,
    state_dict: Mapping[str, Tensor] | None = None,
    variant: str | None = None,
    push_to_hub: bool = False,
    repo_id: str | None = None,
    **options: Any,
) -> None:
    _check_options(options, [*options_of(save_pretrained), *options_of(push)])
    if variant is not None:
        raise ExportError(f"A folder holds one quantized model, and no variant. Save {variant!r} to its own.")
    if state_dict is not None and not _is_same(state_dict, model.state_dict()):
        raise ExportError("state_dict is not the model's own. Load it with load_state_dict, and then save.")
    if not is_main_process:
        return
    processor = tokenizer if processor is None else processor
    save(model, path, processor, example_inputs=example_inputs)
    if is_pretrained_model(
        model
    ):  # its callers go on to from_pretrained, and Quark's import nothing for that
        import fxquant.hf  # noqa: F401
    if push_to_hub:
        name = repo_id or Path(path).resolve().name
        push(model, name, processor=processor, example_inputs=example_inputs, **options)


@plain_modes()
def push(
    model: nn.Module,
    repo_id: str,
    *,
    tokenizer: Processor | None = None,
    processor: Processor | None = None,
    example_inputs: object = None,
    private: bool | None = None,
    token: str | bool | None = None,
    revision: str | None = None,
    create_pr: bool = False,
    commit_message: str | None = None,
    commit_description: str | None = None,
    tags: Sequence[str] | None = None,
    **options: object,
) -> str:
    _check_options(options, options_of(push))
    processor = tokenizer if processor is None else processor
    program = program_to_save(model, example_inputs, has_processor=processor is not None)
    with uploading.refusing(repo_id):
        repository = uploading.Repository(repo_id, revision, private, token)
        with repository.working_copy(program.carried.files) as folder:
            card = saved_card(program, repository.name, repository.branch, tags or ())
            save_program(program, folder, processor, card)
            message = commit_message or "Upload a quantized model"
            return repository.commit(folder, message, commit_description, create_pr=create_pr)


def _check_options(options: Mapping[str, object], own: Sequence[str]) -> None:
    known = list(dict.fromkeys([*own, *_NO_EFFECT]))
    if unknown := [name for name in options if name not in known]:
        raise ExportError(
            f"Saving a quantized model has no option {unknown[0]!r}.{suggest(unknown[0], known)} "
            f"It takes {', '.join(known)}."
        )


def _is_same(given: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> bool:
    return given.keys() == own.keys() and all(torch.equal(given[key].to(x), x) for key, x in own.items())
