"""A tiny random Whisper, with the special tokens that its generate() needs."""

import torch
import transformers as hf
import zoo

WORDS = [f"w{index}" for index in range(80)]
SPECIAL = [
    "endoftext",
    "startoftranscript",
    "en",
    "fr",
    "translate",
    "transcribe",
    "startofprev",
    "notimestamps",
]
TOKENS = {f"<|{name}|>": len(WORDS) + index for index, name in enumerate(SPECIAL)}
END, START = TOKENS["<|endoftext|>"], TOKENS["<|startoftranscript|>"]
MEL_BINS, FRAMES = 8, 100


def whisper():
    torch.manual_seed(0)
    ids = {"pad_token_id": END, "bos_token_id": END, "eos_token_id": END, "decoder_start_token_id": START}
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 64}
    config = hf.WhisperConfig(
        **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()},
        **ids,
        vocab_size=140,
        d_model=32,
        num_mel_bins=MEL_BINS,
        max_source_positions=FRAMES // 2,
        max_target_positions=24,
        init_std=0.3,
    )
    model = zoo.randomize(hf.WhisperForConditionalGeneration(config)).eval()
    model.generation_config = hf.GenerationConfig(
        **ids,
        max_length=12,
        is_multilingual=True,
        lang_to_id={name: TOKENS[name] for name in ("<|en|>", "<|fr|>")},
        task_to_id={name: TOKENS[f"<|{name}|>"] for name in ("translate", "transcribe")},
        no_timestamps_token_id=TOKENS["<|notimestamps|>"],
        prev_sot_token_id=TOKENS["<|startofprev|>"],
    )
    return model


def features(batch=2, frames=FRAMES):
    return torch.randn(batch, MEL_BINS, frames, generator=torch.Generator().manual_seed(batch))
