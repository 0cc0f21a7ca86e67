"""Tiny language models that see or hear, each with a function from a seed to a batch of one chat."""

import torch
import transformers as hf
import zoo

MARK, START, END = 100, 101, 102
TEXT = zoo.DECODER | {"num_hidden_layers": 1, "vocab_size": 104, "initializer_range": 0.08}
VISION = zoo.ENCODER | {"num_hidden_layers": 1, "image_size": 16, "patch_size": 4}
SOUND = {"num_mel_bins": 8, "max_source_positions": 16}


def _chat(marks, seed, **shapes):
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(4, 90, (1, marks + 12 + seed), generator=generator)
    ids[0, 2 : marks + 4] = torch.tensor([START, *[MARK] * marks, END])
    media = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), **media}


def llava():
    config = hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(**VISION),
        text_config=hf.LlamaConfig(**TEXT),
        image_token_id=MARK,
        vision_feature_layer=-1,
    )
    return hf.LlavaForConditionalGeneration(config), lambda seed: _chat(16, seed, pixel_values=(1, 3, 16, 16))


def smolvlm():
    config = hf.Idefics3Config(text_config=TEXT, vision_config=VISION, image_token_id=MARK, pad_token_id=0)

    def chat(seed):
        tiles = 1 + seed % 2
        return _chat(4 * tiles, seed, pixel_values=(1, tiles, 3, 16, 16))

    return hf.Idefics3ForConditionalGeneration(config), chat


def _packed(kind, config, **vision):
    """Patches of pictures of any size lie in one matrix, and positions have three axes."""
    text = TEXT | {
        "head_dim": 16,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]},
    }
    vision = {"depth": 1, "num_heads": 2, "patch_size": 2} | vision
    marks = {"image_token_id": MARK, "vision_start_token_id": START, "vision_end_token_id": END}

    def chat(seed):
        rows = 4 + 2 * (seed % 3)
        batch = _chat(rows, seed, pixel_values=(4 * rows, 24))
        kinds = (batch["input_ids"] == MARK).int()
        return batch | {"image_grid_thw": torch.tensor([[1, rows, 4]]), "mm_token_type_ids": kinds}

    return kind(config(text_config=text, vision_config=vision, **marks)), chat


def qwen2_vl(depth):
    return _packed(
        hf.Qwen2VLForConditionalGeneration, hf.Qwen2VLConfig, depth=depth, embed_dim=32, hidden_size=64
    )


def qwen3_vl():
    """Its tower also adds to the streams between the decoder's blocks."""
    sizes = {"hidden_size": 32, "intermediate_size": 64, "out_hidden_size": 64, "num_position_embeddings": 16}
    return _packed(
        hf.Qwen3VLForConditionalGeneration, hf.Qwen3VLConfig, deepstack_visual_indexes=[0], **sizes
    )


def qwen2_audio():
    tower = SOUND | {"d_model": 32, "encoder_ffn_dim": 32, "encoder_layers": 1, "encoder_attention_heads": 2}
    config = hf.Qwen2AudioConfig(
        audio_config=tower, text_config=TEXT | {"model_type": "qwen2"}, audio_token_index=MARK
    )

    def chat(seed):
        frames = 32 - 8 * (seed % 2)
        mask = (torch.arange(32) < frames).long()[None]
        return _chat(frames // 4, seed, input_features=(1, 8, 32)) | {"feature_attention_mask": mask}

    return hf.Qwen2AudioForConditionalGeneration(config), chat


def build(name, **options):
    torch.manual_seed(0)
    model, chat = globals()[name](**options)
    return model.eval(), chat


@torch.no_grad()
def generation_error(quantized, model, chat, new=4):
    """Between the two models' scores in `generate`, along the same tokens."""
    options = {"do_sample": False, "return_dict_in_generate": True, "output_logits": True, "pad_token_id": 0}
    options |= {"max_new_tokens": new, "prefix_allowed_tokens_fn": lambda _, ids: [len(ids) % 50 + 5]}
    return zoo.distance(*(torch.stack(x.generate(**chat, **options).logits, 1) for x in (quantized, model)))
