"""A lowered causal language model, with its own loop for greedy and sampled decoding.

transformers still reads generate()'s arguments and builds the processors and criteria. Only its loop, which
costs about as much a token as a small model does, is replaced.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.generation import EosTokenCriteria, GenerateDecoderOnlyOutput, MaxLengthCriteria

from fxquant.backends.cpu.lookahead import SplitDecoder
from fxquant.compat import torch_api, transformers_api
from fxquant.compat.transformers_api import cache_name
from fxquant.ir import guards
from fxquant.kernels.cache import KVCache
from fxquant.models.causal_lm import CausalLMModule
from fxquant.models.generating import LOOP_ARGUMENTS

_KNOWN_ARGUMENTS = {"attention_mask", "position_ids", cache_name(), "use_cache", "logits_to_keep"}
# Room is made for at most this many new tokens at first, as max_length is often far beyond the real end.
_FIRST_ROOM = 256


class LoweredCausalLM(CausalLMModule):
    @functools.cached_property
    def _split(self) -> SplitDecoder:
        return SplitDecoder(self.program, self.graph_module)

    def store_cache(self, cache: Any, present: Sequence[Tensor]) -> None:
        super().store_cache(cache, present)
        if KVCache.overlaps_earlier(present):
            super().store_cache(cache, [tensor.clone() for tensor in present])

    def decode_tokens(
        self,
        usual_loop: Callable[..., Any],
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **model_kwargs: Any,
    ) -> Any:
        if synced_gpus or not self._loop_suits(input_ids, stopping_criteria, generation_config, model_kwargs):
            arguments = (
                input_ids,
                logits_processor,
                stopping_criteria,
                generation_config,
                synced_gpus,
                streamer,
            )
            return usual_loop(*arguments, **model_kwargs)
        config, user_cache = generation_config, model_kwargs[cache_name()]
        most = min(rule.max_length for rule in stopping_criteria if type(rule) is MaxLengthCriteria)
        steps = max(most - input_ids.shape[1], 1)
        cache, first, mask, positions = self._read_prompt(input_ids, model_kwargs, steps)
        chooser = _Chooser(input_ids, logits_processor, stopping_criteria, config)
        later = self._split.steps(chooser.latest, cache, mask, positions[:, -1:], steps - 1)
        if self.program.signature.guards:
            later = self._guarded(later, len(input_ids), range(cache.length, cache.length + steps - 1))
        for logits in itertools.chain([first], later):
            is_done = chooser.choose(logits)
            if streamer is not None:
                streamer.put(torch.from_numpy(chooser.tokens[:, chooser.length - 1].copy()))
            if is_done:
                break
        if streamer is not None:
            streamer.end()
        if config.return_dict_in_generate or transformers_api.is_callers_cache(user_cache):
            self.store_cache(user_cache, cache.tensors())
        sequences = chooser.sequences()
        if not config.return_dict_in_generate:
            return sequences
        return GenerateDecoderOnlyOutput(
            sequences, chooser.scores, chooser.logits, **{cache_name(): user_cache}
        )

    def _guarded(self, steps: Iterator[Tensor], batch: int, lengths: range) -> Iterator[Tensor]:
        """The check that `bind` would make before each step."""
        for past in lengths:
            sizes = {"batch": batch, "length": 1, "past": past, "total": past + 1, "kept": 1}
            guards.enforce(self.program.signature.guards, sizes)
            yield next(steps)

    def _loop_suits(self, ids: Tensor, criteria: Any, config: Any, arguments: dict[str, Any]) -> bool:
        """Anything unusual is left to the library's loop, which calls `forward`."""
        given = {name for name, value in arguments.items() if value is not None}
        if (
            "open_cache" not in self.program.modules
            or cache_name() not in given
            or given - _KNOWN_ARGUMENTS - LOOP_ARGUMENTS
        ):
            return False
        mask, cached = arguments.get("attention_mask"), arguments[cache_name()].get_seq_length()
        is_whole = (mask.shape == ids.shape if mask is not None else not cached) and cached < ids.shape[1]
        is_hooked = torch_api.is_hooked(self)
        is_unusual = config.prefill_chunk_size or config.output_attentions or config.output_hidden_states
        is_unusual = is_unusual or isinstance(arguments.get("logits_to_keep"), Tensor)
        is_bounded = MaxLengthCriteria in map(type, criteria) and arguments.get("use_cache", True)
        return bool(is_whole and is_bounded and "position_ids" in given and not is_hooked and not is_unusual)

    def _read_prompt(
        self, prompt: Tensor, arguments: dict[str, Any], steps: int
    ) -> tuple[KVCache, Tensor, Tensor, Tensor]:
        """The filled cache, the last token's logits, and the mask and positions so far."""
        cached, layout = arguments[cache_name()].get_seq_length(), self.program.modules["open_cache"].layout
        fresh = prompt[:, cached:]
        positions = arguments["position_ids"][:, -fresh.shape[1] :]
        ids, mask, positions, keep, *past = self.bind(
            fresh, arguments.get("attention_mask"), positions, arguments[cache_name()], 1
        )
        if cached:
            cache = KVCache.resume(layout, past, ids.shape[1])  # type: ignore[arg-type]
        else:
            cache = KVCache(layout, len(ids))  # type: ignore[arg-type]
            cache.open(ids.shape[1], expected=ids.shape[1] + min(steps - 1, _FIRST_ROOM))
        (logits,) = self._split.body(ids, cache, *self._split.context(ids, mask, positions, keep))
        cache.close()
        return cache, logits, mask, positions


class _Chooser:
    """Picks each next token and decides when to stop, exactly as transformers does. It keeps its books in
    NumPy, whose calls cost a fraction of PyTorch's."""

    def __init__(self, prompt: Tensor, processors: Any, criteria: Any, config: Any) -> None:
        self.processors, self.samples = processors, config.do_sample
        self.scores: Any = () if config.return_dict_in_generate and config.output_scores else None
        self.logits: Any = () if config.return_dict_in_generate and config.output_logits else None
        self.is_plain = not (processors or self.samples) and self.scores is None and self.logits is None
        self.tokens, self.length = prompt.numpy().astype(np.int64), prompt.shape[1]
        self.latest = torch.zeros(len(prompt), 1, dtype=torch.int64, device="cpu")
        self._latest = self.latest.numpy()[:, 0]
        self.finished = [False] * len(prompt)
        # The model usually writes every step's logits to the same tensor.
        self._seen: tuple[Tensor | None, Any] = (None, None)
        plain = [rule for rule in criteria if type(rule) is EosTokenCriteria]
        self.ends = {token for rule in plain for token in rule.eos_token_id.flatten().tolist()}
        self.criteria = [rule for rule in criteria if type(rule) not in (EosTokenCriteria, MaxLengthCriteria)]
        pads = any(hasattr(rule, "eos_token_id") for rule in criteria)
        self.pad = transformers_api.pad_token(config) if pads else None

    def sequences(self) -> Tensor:
        return torch.from_numpy(self.tokens[:, : self.length].copy())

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
            stops = np.asarray(rule(self.sequences(), self.scores), dtype=bool)
            self.finished = (stops | self.finished).tolist()
        return all(self.finished)

    def _pick(self, logits: Tensor) -> list[int]:
        if self.is_plain and logits.dtype is torch.float32:
            if logits is not self._seen[0]:
                self._seen = logits, logits.numpy()[:, -1]
            return self._seen[1].argmax(-1).tolist()
        logits = logits[:, -1].to(torch.float32, copy=True)
        scores = self.processors(self.sequences(), logits) if self.processors else logits
        self.scores = None if self.scores is None else (*self.scores, scores)
        self.logits = None if self.logits is None else (*self.logits, logits)
        if self.samples:
            return torch.multinomial(scores.softmax(-1), 1).flatten().tolist()
        return scores.numpy().argmax(-1).tolist()
