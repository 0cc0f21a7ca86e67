"""How far a model's results are from its float model's, in the figures that suit its kind."""

from __future__ import annotations

from collections import UserDict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, is_dataclass
from statistics import fmean
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn import functional

from fxquant.compat.torch_api import tree_leaves
from fxquant.data.answers import answer, with_answer
from fxquant.data.batches import Batch
from fxquant.data.traits import Traits
from fxquant.errors import DataError, InputError
from fxquant.evaluation import metrics
from fxquant.evaluation.decisions import Entities, Orders
from fxquant.evaluation.outputs import Output, main_output, on_device_of
from fxquant.models import calls, hugging_face
from fxquant.models.float_model import evaluating
from fxquant.models.pretrained import quietly
from fxquant.numerics import verdicts
from fxquant.numerics.distances import summed_kl
from fxquant.runs.progress import progress

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class Scores:
    """What `fq.evaluate` found. A figure is None where it does not suit the model, or needs what was not given."""

    predictions: int  # the tokens, frames or samples whose logits were scored
    perplexity: float | None = None
    reference_perplexity: float | None = None
    kl_divergence: float | None = None  # KL(reference || model) in nats, the mean over the predictions
    top1_agreement: float | None = None  # the share of the predictions in which both choose alike
    mean_cosine: float | None = None  # between the two models' mean-pooled embeddings
    worst_cosine: float | None = None
    sqnr_db: float | None = None
    word_error_rate: float | None = None  # of the model's greedy answers against the reference's, as a share
    order_agreement: float | None = None  # the share of a reranker's pairs of texts that both order alike
    entity_f1: float | None = None  # of a token classifier's spans, against the reference's
    may_be_values: bool = False  # only their shape says that the outputs are logits

    @property
    def verdict(self) -> verdicts.Verdict | None:
        """Whether the loss is "negligible", "noticeable" or "severe". None without a reference."""
        return verdicts.verdict_of(self.kl_divergence, verdicts.error_at(self.sqnr_db), self.may_be_values)


def check_comparable(traits: Traits, reference: Traits) -> None:
    """Refuses a reference whose config shows that the model cannot have come from it."""

    def marks(of: Traits) -> tuple[object, ...]:
        vocabulary = getattr(of.config.get_text_config(), "vocab_size", None)
        return of.modality, of.generates, vocabulary, of.config.num_labels

    if traits.is_transformers and reference.is_transformers and marks(traits) != marks(reference):
        raise InputError(
            f"{reference.name} has another vocabulary, input or head than the model that is scored. "
            "Pass the one that it came from."
        )


def score(
    model: nn.Module,
    traits: Traits,
    batches: Iterable[Batch],
    reference: nn.Module | None,
    tokenizer: PreTrainedTokenizerBase | None,
) -> Scores:
    """Each model runs once on each batch. Answers are compared as words only with a `tokenizer`."""
    scorer = _Scorer(model, traits, reference, tokenizer)
    with evaluating(model), evaluating(reference or nn.Identity()):
        for number, batch in enumerate(progress(batches, "Evaluating")):
            try:
                scorer.add(batch)
            except (DataError, InputError) as error:
                raise type(error)(f"Batch {number}: {error}") from error
    return scorer.scores()


class _Scorer:
    """Sums over batches. `ours` is the model's side of a pair, and `theirs` the reference's."""

    def __init__(
        self,
        model: nn.Module,
        traits: Traits,
        reference: nn.Module | None,
        tokenizer: PreTrainedTokenizerBase | None,
    ) -> None:
        self.model, self.reference, self.tokenizer, self.traits = model, reference, tokenizer, traits
        self.predictions = self.agreements = self.values = 0
        self.loss = self.reference_loss = self.divergence = self.signal = self.noise = 0.0
        self.cosines: list[float] = []
        self.answers: list[str] = []
        self.reference_answers: list[str] = []
        self.may_be_values = False
        self.orders = Orders()
        self.entities = Entities(traits.config.id2label if traits.tags_tokens else {})

    def add(self, batch: Batch) -> None:
        args, named = self._arguments(batch)
        ours = main_output(self.model, *args, **named).values
        if self.reference is None:
            self._add_tokens(ours, None, named)
            return
        output = main_output(self.reference, *args, **named)
        output = output._replace(values=output.values.to(ours.device))
        if ours.shape != output.values.shape:
            raise InputError(
                f"The model returns {tuple(ours.shape)} and its reference {tuple(output.values.shape)}. "
                "Pass the float model that it came from."
            )
        if self.traits.is_causal_lm:
            self._add_tokens(ours, output.values, named)
            return
        if self.traits.takes_mapping and args and isinstance(args[0], Mapping):
            named = dict(args[0])
        mask = named.get("decoder_attention_mask" if self.traits.is_seq2seq else "attention_mask")
        real = mask.to(ours.device).bool() if isinstance(mask, Tensor) else None
        self._add_outputs(ours, output, real)
        if self.traits.tags_tokens and ours.dim() == 3:
            self.entities.add(ours, output.values, real)
        elif self.traits.reads_pairs and ours.numel() == len(ours):
            self.orders.add(ours, output.values, named.get("input_ids"), real)
        if self.traits.answers_in_words:
            self.answers += self._words(self.model, ours, named)
            self.reference_answers += self._words(self.reference, output.values, named)

    def _arguments(self, batch: Batch) -> tuple[tuple[object, ...], dict[str, Tensor]]:
        """A transformers model gets them all by name, with no labels, and with tokens for its decoder."""
        args, named = calls.split_batch(batch)
        args = tuple(dict(x) if isinstance(x, UserDict) else x for x in args)  # a copy must reach its tensors
        fields = [vars(x) if is_dataclass(x) else x for x in args]
        if not any(isinstance(leaf, Tensor) and leaf.numel() for leaf in tree_leaves((fields, named))):
            raise DataError("it holds no tensor with values. Pass the model's inputs, or plain strings.")
        if not self.traits.is_transformers:
            return args, named
        named = calls.name_arguments(self.traits.positional, args, named)
        named = hugging_face.without_labels(named, self.traits.config)
        if self.traits.is_causal_lm and getattr(named.get("input_ids"), "ndim", None) != 2:
            raise DataError("input_ids must be a tensor of shape (batch, length).")
        if self.traits.is_seq2seq and self.reference is not None:
            named = with_answer(self.reference, on_device_of(self.reference, named))
        return (), named

    def _add_tokens(self, ours: Tensor, theirs: Tensor | None, named: Mapping[str, Tensor]) -> None:
        """A real token that another one follows is a prediction, unless that one stands for a picture or a sound.

        Rows go one by one, as their logits are large.
        """
        ids, mask = named["input_ids"].to(ours.device).long(), named.get("attention_mask")
        real = (torch.ones_like(ids) if mask is None else mask).to(ours.device).bool()
        marks = [getattr(self.traits.config, f"{medium}_token_id", None) for medium in self.traits.media]
        is_word = ~torch.isin(ids, ids.new_tensor([mark for mark in marks if mark is not None]))
        for row, scored in enumerate(real[:, :-1] & (real & is_word)[:, 1:]):
            following, got = ids[row, 1:][scored], ours[row, :-1][scored]
            self.predictions += len(following)
            self.loss += float(functional.cross_entropy(got, following, reduction="sum"))
            if theirs is not None:
                wanted = _checked(theirs[row, :-1][scored])
                self.reference_loss += float(functional.cross_entropy(wanted, following, reduction="sum"))
                self._add_choices(got, wanted)

    def _add_outputs(self, ours: Tensor, output: Output, real: Tensor | None) -> None:
        theirs = output.values
        if output.name in ("last_hidden_state", "sentence_embedding"):
            self.cosines += functional.cosine_similarity(_pooled(ours, real), _pooled(theirs, real)).tolist()
        if theirs.dim() == 4:  # a map, whose classes or channels come before its height and width
            ours, theirs = ours.movedim(1, -1), theirs.movedim(1, -1)
        if output.name in ("sentence_embedding", "scores"):  # as wide as its text is long, by chance
            real = None
        if real is not None and theirs.shape[:2] == real.shape and (theirs.dim() > 2 or not output.is_logits):
            ours, theirs = ours[real], theirs[real]
        signal, noise = metrics.signal_and_noise(ours, _checked(theirs))
        self.signal += signal
        self.noise += noise
        self.values += theirs.numel()
        if output.is_logits:
            self.may_be_values |= output.name is None
            self.predictions += theirs.shape[:-1].numel()
            self._add_choices(ours, theirs)

    def _add_choices(self, ours: Tensor, theirs: Tensor) -> None:
        if theirs.numel():
            self.divergence += summed_kl(ours, theirs)
            self.agreements += int((ours.argmax(-1) == theirs.argmax(-1)).sum())

    def _words(self, model: nn.Module, logits: Tensor, named: dict[str, Tensor]) -> list[str]:
        if self.tokenizer is None:
            return []
        is_ctc = self.traits.is_ctc
        tokens = logits.argmax(-1) if is_ctc else answer(model, on_device_of(model, named))
        with quietly():
            return self.tokenizer.batch_decode(tokens, skip_special_tokens=not is_ctc)

    def scores(self) -> Scores:
        count, figures = self.predictions, dict[str, float]()
        if not count and not self.values:
            raise DataError("The data leaves nothing to score. Pass rows of at least two real tokens.")
        if self.traits.is_causal_lm:
            figures["perplexity"] = _exp(self.loss / count)
            if self.reference is not None:
                figures["reference_perplexity"] = _exp(self.reference_loss / count)
        if count and self.reference is not None:
            figures |= {"kl_divergence": self.divergence / count, "top1_agreement": self.agreements / count}
        if self.cosines:
            figures |= {"mean_cosine": fmean(self.cosines), "worst_cosine": min(self.cosines)}
        if self.values:
            figures["sqnr_db"] = metrics.decibels(self.signal, self.noise)
        if self.answers:
            figures["word_error_rate"] = metrics.word_error_rate(self.answers, self.reference_answers)
        figures |= self.orders.figures() | self.entities.figures()
        return Scores(count, **figures, may_be_values=self.may_be_values)


def _checked(theirs: Tensor) -> Tensor:
    if theirs.isnan().any():
        raise DataError("the reference gives NaN for it. Remove that batch.")
    return theirs


def _exp(power: float) -> float:
    """Infinite where `math.exp` would raise."""
    return float(torch.tensor(power, dtype=torch.float64).exp())


def _pooled(states: Tensor, real: Tensor | None) -> Tensor:
    """The mean over tokens or pixels, as most embedding models take it, up to a factor."""
    if states.dim() != 3:
        return states if states.dim() == 2 else states.flatten(2).mean(dim=2)
    if real is not None and real.shape == states.shape[:2]:
        states = states * real[..., None]
    return states.mean(dim=1)
