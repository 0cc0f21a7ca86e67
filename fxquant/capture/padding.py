"""Taking the padding out of calibration batches.

Rows are cut to their real tokens and run apart. That keeps padding out of every statistic, whatever the
model does with its tokens later (flattening them, or sorting them by expert).
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxquant.ir.ops import aten
from fxquant.ir.program import Program, argument
from fxquant.ir.signature import Input


class Unpadded(NamedTuple):
    inputs: list[list[Tensor]]
    notice: str | None = None


def remove_padding(
    program: Program, entries: Sequence[Input], tensors: list[Tensor], given: Collection[str]
) -> Unpadded:
    """`given` names the inputs that came from the user, not from a default."""
    masks: dict[tuple[int | str, ...], Tensor] = {}
    for entry, tensor in zip(entries, tensors, strict=True):
        if entry.name in given and (mask := real_tokens(entry.name, tensor)) is not None:
            masks[entry.dims] = mask
    notice = None
    for index, (entry, tensor) in enumerate(zip(entries, tensors, strict=True)):
        # A decoder's first token is often the pad id.
        if entry.dims not in masks and tensor.dim() == 2 and not entry.name.startswith("decoder_"):
            pad_id, least_run = _pad_id(program, index, entry.name)
            if pad_id is not None and not (inferred := infer_mask(tensor, pad_id, least_run)).all():
                masks[entry.dims], notice = inferred, inference_notice(entry.name, pad_id)
    masks = {dims: real for dims, real in masks.items() if not real.all()}
    if not masks:
        return Unpadded([tensors])
    if any(isinstance(dim, int) for dims in masks for dim in dims) or len({dims[0] for dims in masks}) > 1:
        return Unpadded(
            [tensors], notice="The graph's batch size or length is fixed, so padding stays in the statistics."
        )
    if program.signature.is_file and not all(_can_cut(program, entries, dims) for dims in masks):
        return Unpadded(
            [tensors], "The model's inputs cannot be cut to a mask, so padding stays in the statistics."
        )
    parts = []
    for rows in equal_rows(list(masks.values())):
        picks = {dims[1]: mask[rows[0]].nonzero()[:, 0] for dims, mask in masks.items()}
        picks[next(iter(masks))[0]] = rows
        parts.append(
            [_select(tensor, entry.dims, picks) for entry, tensor in zip(entries, tensors, strict=True)]
        )
    return Unpadded(parts, notice)


def _can_cut(program: Program, entries: Sequence[Input], dims: tuple[Any, ...]) -> bool:
    """Whether the mask's sizes were seen to vary, and another input has the tokens that it marks."""
    first, second = program.signature.probes
    has_tokens = sum(dims[1] in entry.dims for entry in entries) > 1
    return has_tokens and all(first[dim] != second[dim] for dim in dims)


def real_tokens(name: str, tensor: object) -> Tensor | None:
    """True for the real tokens, if an argument of this name and value is a padding mask."""
    if not (isinstance(tensor, Tensor) and tensor.dim() == 2):
        return None
    if name.endswith("key_padding_mask"):  # torch.nn's masks mark the padding
        return tensor == 0
    is_mask = name in ("mask", "input_mask") or name.endswith("attention_mask")
    return tensor != 0 if is_mask and bool(((tensor == 0) | (tensor == 1)).all()) else None


def infer_mask(ids: Tensor, pad_id: int, least_run: int) -> Tensor:
    is_pad = (ids == pad_id).long()
    runs = [is_pad.cumprod(dim=1), is_pad.flip(1).cumprod(dim=1).flip(1)]
    return sum(run * (run.sum(dim=1, keepdim=True) >= least_run) for run in runs) == 0  # type: ignore[return-value]


def inference_notice(name: str, pad_id: int) -> str:
    return (
        f"{name} came with no attention mask, so runs of the pad id {pad_id} at either end were taken as "
        "padding and left out of the statistics. Pass attention_mask to say otherwise."
    )


def equal_rows(masks: Sequence[Tensor]) -> list[Tensor]:
    """The rows that are padded alike, leaving out those that are all padding."""
    patterns, which = torch.cat(list(masks), dim=1).unique(dim=0, return_inverse=True)
    groups = [(which == index).nonzero()[:, 0] for index in range(len(patterns))]
    return [rows for rows in groups if all(mask[rows[0]].any() for mask in masks)]


def config_pad_id(config: dict[str, object]) -> tuple[int | None, int]:
    """The pad id, and the shortest run of it that counts: a lone BOS or EOS is a real token."""
    special = [config.get("eos_token_id"), config.get("bos_token_id")]
    ids = [item for entry in special for item in (entry if isinstance(entry, list) else [entry])]
    pad_id = next((item for item in (config.get("pad_token_id"), ids[0]) if isinstance(item, int)), None)
    return pad_id, 2 if pad_id in ids else 1


def _pad_id(program: Program, index: int, name: str) -> tuple[int | None, int]:
    if name == "input_ids" and "hf_config" in program.metadata:
        return config_pad_id(program.metadata["hf_config"])
    for user in program.placeholders[index].users:
        if user.target is aten.embedding.default and argument(user, "padding_idx") >= 0:
            return argument(user, "padding_idx"), 1
    return None, 1


def _select(tensor: Tensor, dims: Sequence[int | str], picks: dict[int | str, Tensor]) -> Tensor:
    for axis, dim in enumerate(dims):
        if isinstance(dim, str) and dim in picks:
            tensor = tensor.index_select(axis, picks[dim])
    return tensor


def remove_named_padding(
    named: dict[str, Any], config: dict[str, object]
) -> tuple[list[dict[str, Any]], str | None]:
    """The same for a call with no signature behind it: a tensor that starts with the mask's shape is cut like it."""
    masks = [
        mask
        for name, value in named.items()
        if not name.startswith("decoder_") and (mask := real_tokens(name, value)) is not None
    ]
    ids, (pad_id, least_run), notice = named.get("input_ids"), config_pad_id(config), None
    if not masks and isinstance(ids, Tensor) and ids.dim() == 2 and pad_id is not None:
        masks, notice = [infer_mask(ids, pad_id, least_run)], inference_notice("input_ids", pad_id)
    if not masks or bool(masks[0].all()):
        return [dict(named)], None
    mask = masks[0]

    def cut(name: str, value: Any, rows: Tensor) -> Any:
        if not isinstance(value, Tensor) or value.shape[:1] != mask.shape[:1]:
            return value
        has_tokens = value.shape[:2] == mask.shape and not name.startswith("decoder_")
        return value[rows][:, mask[rows[0]]] if has_tokens else value[rows]

    return [
        {name: cut(name, value, rows) for name, value in named.items()} for rows in equal_rows([mask])
    ], notice
