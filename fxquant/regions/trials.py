"""The runs on which a model is watched, and on which it is compared with its regions swapped in."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from fxquant.compat.indices import checked_indices
from fxquant.compat.torch_api import tree_map_only
from fxquant.compat.transformers_api import cache_argument
from fxquant.frontends.torch import tracing
from fxquant.models import calls, hugging_face
from fxquant.models.float_model import attributes_kept, evaluating
from fxquant.models.module_calls import Arguments
from fxquant.workflow.recording import shortened

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# (batch, tokens of the prompt, tokens of the next step, what is given beside them). The first two differ in every size.
_STEPS = [
    (2, 4, 3, ("attention_mask", "position_ids")),
    (3, 5, 7, ("attention_mask", "position_ids")),
    (2, 6, 1, ("attention_mask",)),
    (2, 5, 1, ()),
]


class Trial(NamedTuple):
    action: Callable[[nn.Module], object]
    path: str = ""  # of the module that it is given

    def run(self, model: nn.Module) -> object:
        with evaluating(model), attributes_kept(model), checked_indices(model.parameters()):
            return self.action(model.get_submodule(self.path))


def calling(call: Arguments) -> Trial:
    def action(model: nn.Module) -> object:
        args, kwargs = tree_map_only(Tensor, Tensor.clone, call)
        return model(*args, **kwargs)

    return Trial(action)


def example_call(model: nn.Module, example: object) -> Arguments:
    device = hugging_face.device_of(model)
    call = tree_map_only(Tensor, lambda x: x.to(device), calls.split_batch(example))
    if not hugging_face.is_pretrained_model(model):
        return call
    args, kwargs = shortened(model, call)
    named = calls.name_arguments(calls.positional_names(model, len(args)), args, kwargs)
    named = hugging_face.with_decoder_ids(model, hugging_face.without_labels(named, model.config))
    if model.can_generate() and hugging_face.accepts(model, "use_cache"):
        named["use_cache"] = True
    return (), named


def of_example(model: nn.Module, call: Arguments) -> list[Trial]:
    """The example, and for a transformers model the other ways in which it will be called."""
    named, variants = call[1], list[dict[str, object]]()
    if hugging_face.is_causal_lm(model) and "input_ids" in named:  # text alone, as pictures take long
        variants.append({"input_ids": hugging_face.sample_tokens(model, 1, 1)})
        named = {"input_ids": hugging_face.sample_tokens(model, 2, 6)}
    if "attention_mask" in hugging_face.optional_inputs(model, named):
        padded = torch.ones_like(named["input_ids"])
        padded[0, -1] = 0
        variants += [named | {"attention_mask": mask} for mask in (padded, None)]
    others = (calling(((), variant)) for variant in variants)
    return [calling(call), *_working(model, others)]


def of_decoders(model: nn.Module, decoders: Mapping[nn.Module, bool]) -> list[Trial]:
    """Of the outermost `decoders` that run on text alone. Each comes with whether it takes embeddings."""
    found: dict[str, list[Trial]] = {}
    for path, module in model.named_modules():
        is_tried = any(own and (not outer or path.startswith(f"{outer}.")) for outer, own in found.items())
        if module in decoders and not is_tried:
            found[path] = _of_decoder(model, path, takes_embeddings=decoders[module])
    return [trial for own in found.values() for trial in own]


def _of_decoder(model: nn.Module, path: str, *, takes_embeddings: bool) -> list[Trial]:
    """The ways in which the transformers model at `path` starts and continues a KV cache, or does without one."""
    decoder = model.get_submodule(path)
    name = "inputs_embeds" if takes_embeddings else "input_ids"
    actions: list[Callable[[nn.Module], object]] = [
        functools.partial(_decode, name, *step) for step in _STEPS
    ]
    actions.append(functools.partial(_without_cache, name))
    if hugging_face.is_causal_lm(decoder) and not takes_embeddings:
        actions.append(_generate)
    return _working(model, (Trial(action, path) for action in actions))


def _working(model: nn.Module, trials: Iterable[Trial]) -> list[Trial]:
    def works(trial: Trial) -> bool:
        try:
            trial.run(model)
        except Exception:
            return False
        return True

    return list(filter(works, trials))


def _tokens(model: PreTrainedModel, name: str, batch: int, length: int) -> Tensor:
    ids = hugging_face.sample_tokens(model, batch, length)
    return ids if name == "input_ids" else model.get_input_embeddings()(ids)


def _decode(
    name: str, batch: int, prompt: int, step: int, given: tuple[str, ...], model: PreTrainedModel
) -> list[object]:
    from fxquant.compat.transformers_cache import plain_cache  # it imports transformers

    tokens, outputs = _tokens(model, name, batch, prompt + step), []
    mask = torch.ones(tokens.shape[:2], dtype=torch.int64, device=tokens.device)
    mask[1:, :2] = 0
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    options = {str(cache_argument(model)): plain_cache(model.config), "use_cache": True}
    for new in (slice(0, prompt), slice(prompt, prompt + step)):
        extras = {"attention_mask": mask[:, : new.stop], "position_ids": positions[:, new]}
        extras = {
            key: x.contiguous()
            for key, x in extras.items()
            if key in given and hugging_face.accepts(model, key)
        }
        outputs.append(model(**{name: tokens[:, new].contiguous()}, **extras, **options))
    return outputs


def _without_cache(name: str, model: PreTrainedModel) -> object:
    return model(**{name: _tokens(model, name, 2, 6)}, use_cache=False)


def _generate(model: PreTrainedModel) -> object:
    """The tokens are forced, as rounding could tip a choice."""
    ids = hugging_face.sample_tokens(model, 2, 5)
    with tracing.quiet():
        return model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=2,
            do_sample=False,
            num_beams=1,
            use_cache=True,
            cache_implementation=None,
            prefix_allowed_tokens_fn=lambda *_: [int(ids[0, 0])],
            return_dict_in_generate=True,
            output_logits=True,
        ).logits
