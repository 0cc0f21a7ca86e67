"""Chats about ImageNet pictures that SmolVLM answered itself, and a model's KL divergence on those answers.

It imports no quantizer, so that a peer's environment can use it too.
"""

from __future__ import annotations

import functools
import io
import itertools
import os
import tarfile
from pathlib import Path
from typing import NamedTuple

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import torch
import transformers
from PIL import Image
from torch import Tensor, nn

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
GROUP_SIZE = 64
_QUESTIONS = (
    "Describe this picture in detail.",
    "What is going on here? Explain your answer.",
    "Write a paragraph about the main subject of the photo.",
    "Can you describe the colors and the background of this image?",
)
_PICTURES = {"calibration": 32, "eval": 16}
_QUESTIONS_EACH = {"calibration": 1, "eval": 2}
_LONGEST_ANSWER = 96


class Chat(NamedTuple):
    picture: bytes
    question: str
    answer: str
    embeddings: Tensor  # of the whole chat, as the float tower, projector and table of tokens give them
    prompt_length: int

    @property
    def messages(self) -> list[dict[str, object]]:
        answer = {"role": "assistant", "content": [{"type": "text", "text": self.answer}]}
        return [_asking(self.picture, self.question), answer]

    @property
    def inputs(self) -> dict[str, Tensor]:
        """For a model that is in float up to its decoder, so that the tower need not run."""
        mask = torch.ones(1, len(self.embeddings), dtype=torch.int64)
        return {"inputs_embeds": self.embeddings[None], "attention_mask": mask}


def float_model() -> transformers.PreTrainedModel:
    return transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32).eval()


def load_processor() -> transformers.ProcessorMixin:
    """It gives each picture as one tile of 64 tokens."""
    return transformers.AutoProcessor.from_pretrained(MODEL, do_image_splitting=False)


def encoded(processor: transformers.ProcessorMixin, messages: list, **options: bool) -> dict[str, Tensor]:
    settings = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return dict(processor.apply_chat_template(messages, **settings, **options))


def chats(data: Path, work: Path, split: str) -> list[Chat]:
    """Those about the pictures of "calibration" or "eval". They are written once, and kept in `work`."""
    if not (path := work / f"{split}-chats.pt").exists():
        work.mkdir(parents=True, exist_ok=True)
        torch.save([tuple(chat) for chat in _written(data, split)], path)
    return [Chat(*fields) for fields in torch.load(path)]


def _asking(picture: bytes, question: str) -> dict[str, object]:
    image = Image.open(io.BytesIO(picture)).convert("RGB")
    return {
        "role": "user",
        "content": [{"type": "image", "image": image}, {"type": "text", "text": question}],
    }


def _pictures(data: Path, split: str) -> list[bytes]:
    with tarfile.open(data / "imagenet" / f"{split}.tar") as archive:
        names, count = sorted(name for name in archive.getnames() if name.endswith(".jpg")), _PICTURES[split]
        return [archive.extractfile(names[index * len(names) // count]).read() for index in range(count)]


@torch.no_grad()
def _written(data: Path, split: str) -> list[Chat]:
    model, processor = float_model(), load_processor()

    def embedded(inputs: dict[str, Tensor], features: Tensor) -> Tensor:
        ids = inputs["input_ids"][0]
        return model.get_input_embeddings()(ids).masked_scatter(
            (ids == model.config.image_token_id)[:, None], features
        )

    questions, asked, prompts = itertools.cycle(_QUESTIONS), [], []
    for picture in _pictures(data, split):
        features = None
        for question in itertools.islice(questions, _QUESTIONS_EACH[split]):
            inputs = encoded(processor, [_asking(picture, question)], add_generation_prompt=True)
            if features is None:
                pixels = inputs["pixel_values"], inputs["pixel_attention_mask"]
                features = model.get_image_features(*pixels, return_dict=True).pooler_output[0]
            asked.append((picture, question, features))
            prompts.append(embedded(inputs, features))
    padded = functools.partial(nn.utils.rnn.pad_sequence, batch_first=True, padding_side="left")
    tokens = model.generate(
        inputs_embeds=padded(prompts),
        attention_mask=padded([torch.ones(len(prompt), dtype=torch.int64) for prompt in prompts]),
        max_new_tokens=_LONGEST_ANSWER,
        do_sample=False,
    )
    answers, written = processor.batch_decode(tokens, skip_special_tokens=True), []
    for (picture, question, features), prompt, answer in zip(asked, prompts, answers, strict=True):
        chat = Chat(picture, question, answer.strip(), prompt, len(prompt))
        written.append(chat._replace(embeddings=embedded(encoded(processor, chat.messages), features)))
    return written


@torch.no_grad()
def _log_probabilities(model: nn.Module, chat: Chat, inputs: dict[str, Tensor]) -> Tensor:
    return model(**inputs).logits[0, chat.prompt_length - 1 : -1].log_softmax(-1)


def score(model: nn.Module, data: Path, work: Path, *, runs_tower: bool = False) -> dict[str, object]:
    """The mean KL divergence from float over the tokens of the held-out answers, and each chat's sum."""
    held_out = chats(data, work, "eval")
    if not (path := work / "float-scores.pt").exists():
        reference = float_model()
        torch.save([_log_probabilities(reference, chat, chat.inputs) for chat in held_out], path)
    processor, sums, tokens = load_processor() if runs_tower else None, [], 0
    for chat, wanted in zip(held_out, torch.load(path, mmap=True), strict=True):
        got = _log_probabilities(
            model, chat, encoded(processor, chat.messages) if runs_tower else chat.inputs
        )
        sums.append(round(float((wanted.exp() * (wanted - got)).sum()), 4))
        tokens += len(wanted)
    return {"kl": round(sum(sums) / tokens, 5), "tokens": tokens, "kl_sums": sums}
