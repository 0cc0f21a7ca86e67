"""Our own loop for greedy and sampled decoding, around the steps of any backend.

transformers still reads generate()'s arguments and builds the processors and criteria. Only its loop, which
costs about as much a token as a small model does, is replaced.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList
from transformers.generation import (
    BaseStreamer,
    EosTokenCriteria,
    GenerateDecoderOnlyOutput,
    MaxLengthCriteria,
)

from fxquant.compat import torch_api, transformers_api
from fxquant.compat.transformers_api import cache_name
from fxquant.ir import guards
from fxquant.ir.signature import DecoderInputs, decoder_sizes
from fxquant.models.causal_lm import CausalLMModule
from fxquant.models.generating import LOOP_ARGUMENTS

_KNOWN_ARGUMENTS = {"attention_mask", "position_ids", cache_name(), "use_cache", "logits_to_keep"}
# PyTorch draws no random number on a GPU while another thread records a CUDA graph, so both take this.
GPU_GENERATOR = threading.Lock()


class Decoding(Protocol):
    """One generation's steps and their state, as a backend keeps it."""

    def prefill(self, inputs: DecoderInputs[Tensor]) -> Tensor:
        """The logits of the prompt."""

    def steps(self, tokens: Tensor, mask: Tensor, last_position: Tensor, count: int) -> Iterator[Tensor]:
        """The logits of up to `count` steps after those that `mask` covers. Each step reads what the dense
        [batch, 1] tensor `tokens` then holds in the host's memory, and may overwrite the logits of the one before."""

    def state(self) -> tuple[list[Tensor], int]:
        """The present tensors, and how many tokens they cover."""


class DecodingLoop(CausalLMModule):
    @property
    def has_own_steps(self) -> bool:
        """Whether `start_decoding` can be called."""
        raise NotImplementedError

    def start_decoding(
        self, past: Sequence[Tensor], fresh: int, steps: int, *, is_bounded: bool
    ) -> AbstractContextManager[Decoding]:
        """For a prompt of `fresh` tokens after `past`, and then at most `steps` single tokens.

        If the state `is_bounded`, it may drop the tokens that have left a window.
        """
        raise NotImplementedError

    def decode_tokens(
        self,
        usual_loop: Callable[..., object],
        input_ids: Tensor,
        logits_processor: LogitsProcessorList,
        stopping_criteria: StoppingCriteriaList,
        generation_config: GenerationConfig,
        synced_gpus: bool = False,
        streamer: BaseStreamer | None = None,
        **model_kwargs: Any,
    ) -> object:
        if synced_gpus or not self._loop_suits(input_ids, stopping_criteria, generation_config, model_kwargs):
            rules = (logits_processor, stopping_criteria, generation_config)
            return usual_loop(input_ids, *rules, synced_gpus, streamer, **model_kwargs)
        config, user_cache = generation_config, model_kwargs[cache_name()]
        most = min(rule.max_length for rule in stopping_criteria if type(rule) is MaxLengthCriteria)
        steps = max(most - input_ids.shape[1], 1) - 1  # after the prompt's
        prompt, started = self._start(input_ids, model_kwargs, steps)
        chooser = _TokenChooser(input_ids, logits_processor, stopping_criteria, config)
        with started as decoding:
            first = decoding.prefill(prompt)
            later = decoding.steps(chooser.latest, prompt.attention_mask, prompt.position_ids[:, -1:], steps)
            if self.program.signature.guards:
                batch, length = input_ids.shape
                later = self._guarded(later, batch, range(length, length + steps))
            for logits in itertools.chain([first], later):
                is_done = chooser.choose(logits)
                if streamer is not None:
                    streamer.put(torch.from_numpy(chooser.tokens[:, chooser.length - 1].copy()))
                if is_done:
                    break
            if streamer is not None:
                streamer.end()
            if config.return_dict_in_generate or transformers_api.is_callers_cache(user_cache):
                self.store_state(user_cache, *decoding.state())
        sequences = chooser.sequences()
        if not config.return_dict_in_generate:
            return sequences
        return GenerateDecoderOnlyOutput(
            sequences, chooser.scores, chooser.logits, **{cache_name(): user_cache}
        )

    def _guarded(self, steps: Iterator[Tensor], batch: int, lengths: range) -> Iterator[Tensor]:
        """The check that `bind` would make before each step."""
        for past in lengths:
            guards.enforce(self.program.signature.guards, decoder_sizes(batch, 1, past, 1))
            yield next(steps)

    def _loop_suits(
        self, ids: Tensor, criteria: StoppingCriteriaList, config: GenerationConfig, arguments: dict[str, Any]
    ) -> bool:
        """Anything unusual is left to the library's loop, which calls `forward`."""
        given = {name for name, value in arguments.items() if value is not None}
        if not self.has_own_steps or cache_name() not in given or given - _KNOWN_ARGUMENTS - LOOP_ARGUMENTS:
            return False
        mask, cached = arguments.get("attention_mask"), arguments[cache_name()].get_seq_length()
        is_covered = not cached or transformers_api.dropped_mask_length(config) == ids.shape[1]
        is_whole = (is_covered if mask is None else mask.shape == ids.shape) and cached < ids.shape[1]
        is_hooked = torch_api.is_hooked(self)
        is_unusual = config.prefill_chunk_size or config.output_attentions or config.output_hidden_states
        is_unusual = is_unusual or isinstance(arguments.get("logits_to_keep"), Tensor)
        most = min((rule.max_length for rule in criteria if type(rule) is MaxLengthCriteria), default=0)
        is_unusual = is_unusual or self.restarts_between(cached or ids.shape[1], most)
        is_unusual = is_unusual or self.forgotten_tokens(most) or self._habits.get("adds_tokens")
        has_end = most and arguments.get("use_cache", True)
        return bool(is_whole and has_end and "position_ids" in given and not is_hooked and not is_unusual)

    def _start(
        self, ids: Tensor, arguments: dict[str, Any], steps: int
    ) -> tuple[DecoderInputs[Tensor], AbstractContextManager[Decoding]]:
        """The inputs for the tokens that are not cached yet, and the steps that go on from the cache."""
        cache = arguments[cache_name()]
        fresh = ids[:, int(cache.get_seq_length()) :]
        positions = arguments["position_ids"][:, -fresh.shape[1] :]
        inputs = self.bind(fresh, arguments.get("attention_mask"), positions, cache, 1)
        prompt, past = self.program.signature.split_state(inputs)
        is_bounded = self._cache_writer.is_bounded(cache)
        return DecoderInputs(*prompt), self.start_decoding(past, fresh.shape[1], steps, is_bounded=is_bounded)


class _TokenChooser:
    """Picks each next token and decides when to stop, exactly as transformers does. It keeps its books in
    NumPy, whose calls cost a fraction of PyTorch's. On a GPU it waits once a token, after all its own launches."""

    def __init__(
        self,
        prompt: Tensor,
        processors: LogitsProcessorList,
        criteria: StoppingCriteriaList,
        config: GenerationConfig,
    ) -> None:
        self.processors, self.samples = processors, config.do_sample
        self.scores: tuple[Tensor, ...] | None = (
            () if config.return_dict_in_generate and config.output_scores else None
        )
        self.logits: tuple[Tensor, ...] | None = (
            () if config.return_dict_in_generate and config.output_logits else None
        )
        self.is_plain = not (processors or self.samples) and self.scores is None and self.logits is None
        self.device = prompt.device
        self.tokens, self.length = prompt.cpu().numpy().astype(np.int64), prompt.shape[1]
        self.latest = torch.zeros(len(prompt), 1, dtype=torch.int64, device="cpu")
        self._latest = self.latest.numpy()[:, 0]
        self.finished = [False] * len(prompt)
        # The model usually writes every step's logits to the same tensor.
        self._seen: tuple[Tensor | None, np.ndarray] = (None, np.empty(0))
        plain = [rule for rule in criteria if type(rule) is EosTokenCriteria]
        self.ends = {token for rule in plain for token in rule.eos_token_id.flatten().tolist()}
        self.criteria = [rule for rule in criteria if type(rule) not in (EosTokenCriteria, MaxLengthCriteria)]
        pads = any(hasattr(rule, "eos_token_id") for rule in criteria)
        self.pad = transformers_api.pad_token(config) if pads else None

    def sequences(self) -> Tensor:
        return torch.from_numpy(self.tokens[:, : self.length].copy()).to(self.device, non_blocking=True)

    def choose(self, logits: Tensor) -> bool:
        """Appends the next tokens, puts them in `latest`, and says whether every sequence has ended."""
        chosen = self._pick(logits)
        if self.pad is not None:
            chosen = [
                self.pad if ended else token for token, ended in zip(chosen, self.finished, strict=True)
            ]
        if self.length == self.tokens.shape[1]:
            self.tokens = np.concatenate([self.tokens, np.zeros_like(self.tokens)], axis=1)
        self.tokens[:, self.length] = self._latest[:] = chosen
        self.length += 1
        self.finished = [
            ended or token in self.ends for token, ended in zip(chosen, self.finished, strict=True)
        ]
        for rule in self.criteria:
            stops = torch.as_tensor(rule(self.sequences(), self.scores)).bool().cpu().numpy()
            self.finished = (stops | self.finished).tolist()
        return all(self.finished)

    def _pick(self, logits: Tensor) -> list[int]:
        if self.is_plain and not logits.is_cpu:
            return logits[:, -1].argmax(-1).tolist()
        if self.is_plain and logits.dtype is torch.float32:
            if logits is not self._seen[0]:
                self._seen = logits, logits.numpy()[:, -1]
            return self._seen[1].argmax(-1).tolist()
        logits = logits[:, -1].to(torch.float32, copy=True)
        scores = self.processors(self.sequences(), logits) if self.processors else logits
        self.scores = None if self.scores is None else (*self.scores, scores)
        self.logits = None if self.logits is None else (*self.logits, logits)
        if not self.samples:
            return (scores.numpy() if scores.is_cpu else scores).argmax(-1).tolist()
        with GPU_GENERATOR:
            drawn = torch.multinomial(scores.softmax(-1), 1)
        return drawn.flatten().tolist()
