"""Taking the padding out of calibration batches.

Rows are cut to their real tokens and run apart. That keeps padding out of every statistic, whatever the
model does with its tokens later (flattening them, or sorting them by expert). Only transformers' own masks are
taken at their word. object other name, and a run of pad ids, is a guess that the model must bear out.
"""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fxquant.compat.indices import checked_indices
from fxquant.ir.interpreter import run_program
from fxquant.ir.ops import aten
from fxquant.ir.program import Program, argument
from fxquant.ir.signature import Input
from fxquant.models.padding_trial import Dims, Guess, PaddedBatch, holds

_VAGUE_NAMES = ("mask", "input_mask")
# For each model and input: whether its guess is to be inverted, or None if it marks no padding either way.
_verdicts: weakref.WeakKeyDictionary[object, dict[str, bool | None]] = weakref.WeakKeyDictionary()


class Unpadded(NamedTuple):
    inputs: list[list[Tensor]]
    notice: str | None = None


class Padding:
    """What is found out about one batch. `model` is what the verdicts are remembered for."""

    def __init__(self, model: object, call: PaddedBatch) -> None:
        self.call, self.verdicts = call, _verdicts.setdefault(model, {})
        self.masks: dict[Dims, Tensor] = {}
        self.notice: str | None = None

    def add_mask(self, index: int, name: str, *, is_transformers: bool) -> None:
        """Takes the input for a padding mask, if its name and values are those of one."""
        mask, dims = self.call.tensors[index], self.call.dims[index]
        if (real := _real_tokens(name, mask)) is None:
            return
        if is_transformers and name.endswith("attention_mask"):
            self.masks[dims] = real
        elif (tested := self._tested(name, Guess(dims, real, index, name in _VAGUE_NAMES))) is not None:
            self.masks[dims] = tested
        else:
            self.masks[dims] = torch.ones_like(real)
            if name in self.verdicts:
                self.notice = (
                    f"The model does not treat what {name} marks as padding, so all of it is calibrated on."
                )

    def infer(
        self, index: int, name: str, pad_id: int | None, least_run: int, *, is_causal: bool = False
    ) -> None:
        """Takes runs of the pad id for padding. A causal model cannot see those at the end, and sees all others."""
        ids, dims = self.call.tensors[index], self.call.dims[index]
        # A decoder's first token is often the pad id.
        if pad_id is None or dims in self.masks or ids.dim() != 2 or name.startswith("decoder_"):
            return
        is_pad = (ids == pad_id).long()
        runs = [is_pad.flip(1).cumprod(dim=1).flip(1)]
        if not is_causal:
            runs.append(is_pad.cumprod(dim=1))
        long_runs = [run * (run.sum(dim=1, keepdim=True) >= least_run) for run in runs]
        real = torch.stack(long_runs).sum(dim=0) == 0
        if real.all():
            return
        start = f"{name} came with no attention mask, and has runs of the pad id {pad_id}."
        if is_causal or self._tested(name, Guess(dims, real)) is not None:
            self.masks[dims] = real
            self.notice = f"{start} They change no other token's result, and are left out of the statistics."
        else:
            self.notice = (
                f"{start} The model reads them, so they are calibrated on. For padding, pass a mask."
            )

    def _tested(self, name: str, guess: Guess) -> Tensor | None:
        if name not in self.verdicts:
            if (is_right := holds(guess, self.call)) is None:
                return None
            if is_right:
                self.verdicts[name] = False
            elif guess.mask is not None and holds(dataclasses.replace(guess, real=~guess.real), self.call):
                self.verdicts[name] = True
            else:
                self.verdicts[name] = None
        is_inverted = self.verdicts[name]
        return None if is_inverted is None else guess.real ^ is_inverted

    def parts(self) -> list[list[Tensor]]:
        masks = {dims: real for dims, real in self.masks.items() if not real.all()}
        if not masks:
            return [list(self.call.tensors)]
        return [
            self.call.select(
                {dims[1]: real[rows[0]].nonzero()[:, 0] for dims, real in masks.items()}
                | {next(iter(masks))[0]: rows}
            )
            for rows in _equal_rows(list(masks.values()))
        ]


def remove_padding(
    program: Program, entries: Sequence[Input], tensors: list[Tensor], given: Collection[str]
) -> Unpadded:
    """`given` names the inputs that came from the user, not from a default."""

    def run(inputs: list[Tensor]) -> Sequence[object]:
        with checked_indices(program.weights.values()):
            return run_program(program, inputs)

    padding = Padding(program, PaddedBatch(tensors, [e.dims for e in entries], run))
    masks = [
        i for i, e in enumerate(entries) if e.name in given and _real_tokens(e.name, tensors[i]) is not None
    ]
    padded = [entries[index].dims for index in masks if tensors[index].min() != tensors[index].max()]
    if obstacle := _obstacle(program, entries, padded):
        return Unpadded([tensors], obstacle)
    for index in masks:
        if not _obstacle(program, entries, [entries[index].dims]):
            padding.add_mask(
                index, entries[index].name, is_transformers=program.metadata.hf_config is not None
            )
    for index, entry in enumerate(entries):
        if len(entry.dims) == 2 and not _obstacle(program, entries, [*padded, entry.dims], needs_mask=False):
            pad_id, least_run = _pad_id(program, index, entry.name)
            padding.infer(index, entry.name, pad_id, least_run, is_causal=program.signature.is_causal_lm)
    return Unpadded(padding.parts(), padding.notice)


def _obstacle(
    program: Program, entries: Sequence[Input], masks: Sequence[Dims], *, needs_mask: bool = True
) -> str | None:
    """Why the inputs cannot be cut along these axes."""
    if any(isinstance(dim, int) for dims in masks for dim in dims) or len({dims[0] for dims in masks}) > 1:
        return "The graph's batch size or length is fixed, so padding stays in the statistics."
    if not program.signature.is_file:
        return None
    first, second = program.signature.probes[:2]
    for dims in masks:
        # Its sizes must have been seen to vary, and another input must have the tokens that a mask marks.
        has_tokens = sum(dims[1] in entry.dims for entry in entries) > needs_mask
        if not (has_tokens and all(first[str(dim)] != second[str(dim)] for dim in dims)):
            return "The model's inputs cannot be cut to a mask, so padding stays in the statistics."
    return None


def _real_tokens(name: str, tensor: Tensor) -> Tensor | None:
    """True for the real tokens, if an argument of this name and value may be a padding mask."""
    if tensor.dim() != 2 or not tensor.numel():
        return None
    if name.endswith("key_padding_mask"):  # torch.nn's masks mark the padding
        return tensor == 0
    is_mask = name in _VAGUE_NAMES or name.endswith("attention_mask")
    return tensor != 0 if is_mask and bool(((tensor == 0) | (tensor == 1)).all()) else None


def _equal_rows(masks: Sequence[Tensor]) -> list[Tensor]:
    """The rows that are padded alike, leaving out those that are all padding."""
    patterns, which = torch.cat(list(masks), dim=1).unique(dim=0, return_inverse=True)
    groups = [(which == index).nonzero()[:, 0] for index in range(len(patterns))]
    return [rows for rows in groups if all(mask[rows[0]].any() for mask in masks)]


def answer_mask(ids: Tensor, eos_token_id: int | list[int] | None) -> Tensor:
    """The decoder's mask for answers that were written together, and so go on with padding after their ends."""
    is_end = torch.isin(ids, torch.tensor([] if eos_token_id is None else eos_token_id).to(ids))
    is_end[:, 0] = False  # some decoders start with that token
    return (is_end.cumsum(dim=1) == 0).long()


def config_pad_id(config: dict[str, object]) -> tuple[int | None, int]:
    """The pad id, and the shortest run of it that counts: a lone BOS or EOS is a real token."""
    special = [config.get("eos_token_id"), config.get("bos_token_id")]
    ids = [item for entry in special for item in (entry if isinstance(entry, list) else [entry])]
    pad_id = next((item for item in (config.get("pad_token_id"), ids[0]) if isinstance(item, int)), None)
    return pad_id, 2 if pad_id in ids else 1


def _pad_id(program: Program, index: int, name: str) -> tuple[int | None, int]:
    if name == "input_ids" and program.metadata.hf_config is not None:
        return config_pad_id(program.metadata.hf_config)
    for user in program.placeholders[index].users:
        if user.target is aten.embedding.default and argument(user, "padding_idx") >= 0:
            return argument(user, "padding_idx"), 1
    return None, 1
