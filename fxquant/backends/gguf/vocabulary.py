"""A transformers tokenizer as llama.cpp's vocabulary."""

from __future__ import annotations

import json
import re

import gguf
from gguf import TokenType
from transformers import PreTrainedTokenizerBase

from fxquant.config.fields import JsonObject
from fxquant.errors import ExportError

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*|"
# llama.cpp knows the rules that split text by name. Keys: the steps, and whether a word that is a token
# skips the merges.
_SPLITTING_RULES = {
    (("words",), False): "gpt-2",
    (("digits", "words"), False): "smollm",
    ((_WORDS + r"\p{N}" + _REST,), False): "qwen2",
    ((_WORDS + r"\p{N}{1,3}" + _REST,), False): "dbrx",
    ((_WORDS + r"\p{N}{1,3}" + _REST,), True): "llama-bpe",
    ((_CASED_WORDS + r"\p{N}" + _REST.replace(r"+[\r\n]*", r"+[\r\n/]*"),), True): "tekken",
}
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")


def add_vocabulary(
    writer: gguf.GGUFWriter, tokenizer: PreTrainedTokenizerBase, size: int, stop_ids: list[int]
) -> None:
    """`size` is the number of embedding rows, and `stop_ids` are the generation config's end tokens."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ExportError(
            "GGUF needs a tokenizer that the tokenizers library backs. Load it with AutoTokenizer."
        )
    description = json.loads(tokenizer.backend_tokenizer.to_str())
    model, splitters = description["model"], _steps(description["pre_tokenizer"], "pretokenizers")
    is_byte_level = any(step["type"] == "ByteLevel" for step in splitters)
    if model["type"] != "BPE" or not (is_byte_level or model.get("byte_fallback")):
        raise ExportError(
            f"GGUF is written for byte-level BPE and SentencePiece BPE with byte fallback, not for this "
            f"{model['type']} tokenizer."
        )
    tokens, types = _tokens(description, size, is_byte_level, tokenizer.unk_token_id)
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    writer.add_tokenizer_model("gpt2" if is_byte_level else "llama")
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    if is_byte_level:
        writer.add_tokenizer_pre(_splitting_rule(splitters, bool(model.get("ignore_merges"))))
        writer.add_token_merges([" ".join(merge) for merge in merges])
    else:
        writer.add_token_scores(_scores(tokens, merges))
        writer.add_add_space_prefix(_adds_space(tokenizer))
    _add_special_tokens(writer, tokenizer, stop_ids)


def _steps(stage: JsonObject | None, key: str) -> list[JsonObject]:
    if stage is None:
        return []
    return (
        [step for part in stage[key] for step in _steps(part, key)]
        if stage["type"] == "Sequence"
        else [stage]
    )


def _tokens(
    description: JsonObject, size: int, is_byte_level: bool, unknown: int | None
) -> tuple[list[str], list[TokenType]]:
    found = {
        index: (text, TokenType.BYTE if not is_byte_level and _BYTE.fullmatch(text) else TokenType.NORMAL)
        for text, index in description["model"]["vocab"].items()
    }
    for token in description["added_tokens"]:
        found[token["id"]] = (
            token["content"],
            TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED,
        )
    if unknown in found and not is_byte_level:
        found[unknown] = found[unknown][0], TokenType.UNKNOWN
    if max(found) >= size:
        raise ExportError(
            f"The tokenizer has ids up to {max(found)}, and the model only {size} embedding rows. Pass the "
            "model's own tokenizer."
        )
    rows = [found.get(index, (f"[PAD{index}]", TokenType.UNUSED)) for index in range(size)]
    return [text for text, _ in rows], [kind for _, kind in rows]


def _splitting_rule(splitters: list[JsonObject], ignores_merges: bool) -> str:
    steps = []
    for step in splitters:
        if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
            steps += ["words"] if step["use_regex"] else []
        elif step["type"] == "Digits" and step["individual_digits"]:
            steps.append("digits")
        elif step["type"] == "Split" and (step["behavior"], step["invert"]) in (
            ("Isolated", False),
            ("Removed", True),
        ):
            steps.append(step["pattern"].get("Regex"))
        else:
            steps.append(json.dumps(step))
    if (rule := _SPLITTING_RULES.get((tuple(steps), ignores_merges))) is None:
        raise ExportError(
            f"llama.cpp would split text otherwise than this tokenizer does ({', '.join(map(str, steps))}). "
            f"The known rules are {', '.join(_SPLITTING_RULES.values())}. Export to another format."
        )
    return rule


def _scores(tokens: list[str], merges: list[list[str]]) -> list[float]:
    """llama.cpp makes the best-scoring piece first, so a piece scores minus the rank of its first merge."""
    ranks: dict[str, int] = {}
    for rank, merge in enumerate(merges):
        ranks.setdefault("".join(merge), rank)
    return [-float(ranks.get(token, len(merges))) for token in tokens]


def _adds_space(tokenizer: PreTrainedTokenizerBase) -> bool:
    return bool(tokenizer.tokenize("a")[0].startswith("▁"))


def _add_special_tokens(
    writer: gguf.GGUFWriter, tokenizer: PreTrainedTokenizerBase, stop_ids: list[int]
) -> None:
    others = [index for index in stop_ids if index != tokenizer.eos_token_id and index < len(tokenizer)]
    ids, bare = (tokenizer("a", add_special_tokens=adds)["input_ids"] for adds in (True, False))
    starts = ids[: len(bare)] != bare  # the post-processor may add a token that the tokenizer has no name for
    for add, index in (
        (writer.add_bos_token_id, ids[0] if starts else tokenizer.bos_token_id),
        (writer.add_eos_token_id, tokenizer.eos_token_id),
        (writer.add_unk_token_id, tokenizer.unk_token_id),
        (writer.add_pad_token_id, tokenizer.pad_token_id),
        (writer.add_eot_token_id, others[-1] if others else None),
    ):
        if index is not None:
            add(index)
    writer.add_add_bos_token(starts)
    writer.add_add_eos_token(len(ids) > 1 and ids[-1] == tokenizer.eos_token_id)
    if isinstance(template := tokenizer.chat_template, dict):
        writer.add_chat_template([{"name": name, "template": text} for name, text in template.items()])
    elif template:
        writer.add_chat_template(template)
