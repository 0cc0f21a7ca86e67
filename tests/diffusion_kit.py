"""Tiny random diffusers pipelines."""

import string

import diffusers
import torch
import transformers

PROMPTS = ["a red cat", "two dogs on a hill", "an old boat", "snow"]
WIDTH = 32  # of the text's states


def tokenizer():
    """A token for each letter."""
    letters = [*string.ascii_lowercase, *(letter + "</w>" for letter in string.ascii_lowercase)]
    vocabulary = {token: i for i, token in enumerate(["<|startoftext|>", "<|endoftext|>", *letters])}
    return transformers.CLIPTokenizer(vocabulary, [], model_max_length=16)


def text_encoder(kind=transformers.CLIPTextModel):
    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "projection_dim": WIDTH, "vocab_size": 54}
    ids = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    return kind(
        transformers.CLIPTextConfig(num_hidden_layers=1, num_attention_heads=2, **sizes, **ids)
    ).eval()


def vae(**options):
    return diffusers.AutoencoderKL(
        block_out_channels=(16,), norm_num_groups=4, sample_size=8, **options
    ).eval()


_UNET = {"sample_size": 8, "block_out_channels": (16, 32), "layers_per_block": 1, "norm_num_groups": 4}


def conditional_unet():
    return diffusers.UNet2DConditionModel(
        down_block_types=("DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
        cross_attention_dim=WIDTH,
        attention_head_dim=2,
        **_UNET,
    ).eval()


def stable_diffusion():
    scheduler = diffusers.EulerDiscreteScheduler(
        beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear", steps_offset=1
    )
    parts = (vae(), text_encoder(), tokenizer(), conditional_unet(), scheduler)
    return _quiet(diffusers.StableDiffusionPipeline(*parts, None, None, requires_safety_checker=False))


def unconditional():
    blocks = {
        "down_block_types": ("DownBlock2D",),
        "up_block_types": ("UpBlock2D",),
        "block_out_channels": (16,),
    }
    unet = diffusers.UNet2DModel(add_attention=False, **_UNET | blocks).eval()
    return _quiet(diffusers.DDIMPipeline(unet, diffusers.DDIMScheduler()))


_TRANSFORMER = {"num_layers": 1, "num_attention_heads": 2, "attention_head_dim": 16, "in_channels": 4}


def dit():
    transformer = diffusers.DiTTransformer2DModel(sample_size=8, out_channels=8, **_TRANSFORMER).eval()
    return _quiet(diffusers.DiTPipeline(transformer, vae(), diffusers.DDIMScheduler()))


def pixart():
    transformer = diffusers.PixArtTransformer2DModel(
        sample_size=8, caption_channels=WIDTH, cross_attention_dim=32, **_TRANSFORMER
    ).eval()
    parts = (tokenizer(), text_encoder(), vae(), transformer, diffusers.DPMSolverMultistepScheduler())
    return _quiet(diffusers.PixArtAlphaPipeline(*parts))


_TEXTS = {"joint_attention_dim": 2 * WIDTH, "pooled_projection_dim": 2 * WIDTH}


def sd3():
    transformer = diffusers.SD3Transformer2DModel(
        sample_size=8,
        out_channels=4,
        caption_projection_dim=32,
        pos_embed_max_size=16,
        **_TRANSFORMER,
        **_TEXTS,
    ).eval()
    clip = (text_encoder(transformers.CLIPTextModelWithProjection), tokenizer())
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    parts = (transformer, scheduler, vae(shift_factor=0.1), *clip, *clip, None, None)
    return _quiet(diffusers.StableDiffusion3Pipeline(*parts))


def flux():
    sizes = _TRANSFORMER | dict.fromkeys(_TEXTS, WIDTH) | {"in_channels": 16}
    transformer = diffusers.FluxTransformer2DModel(
        num_single_layers=1, axes_dims_rope=(4, 6, 6), guidance_embeds=True, **sizes
    ).eval()
    scheduler, text = diffusers.FlowMatchEulerDiscreteScheduler(), (text_encoder(), tokenizer())
    return _quiet(diffusers.FluxPipeline(scheduler, vae(shift_factor=0.1), *text, *text, transformer))


def _quiet(pipe):
    pipe.set_progress_bar_config(disable=True)
    return pipe


def picture(pipe, *args, **kwargs):
    options = {"num_inference_steps": 4, "output_type": "np", "generator": torch.Generator().manual_seed(1)}
    return torch.from_numpy(pipe(*args, **options | kwargs).images)
