"""The rules for diffusion transformers also meet the other models of diffusers, and change none."""

import copy

import pytest
import torch

import apex
from apex._models.rules import concatenation
from tests.models import replaying
from tests.models.architectures import assert_alike
from tests.models.test_diffusion import HEADS, diffusers, distance, outcome, without_cudnn_attention  # noqa: F401

pytestmark = pytest.mark.slow
FOUR, ROPE = {**HEADS, "in_channels": 4}, (8, 12, 12)
CAPTIONS = {**FOUR, "cross_attention_dim": 64, "caption_channels": 8}
IMAGE, MASK = {"hidden_states": (2, 4, 4, 4)}, {"encoder_attention_mask": torch.ones(2, 3).bool()}
# A class, its sizes, and its inputs beside the text and the timestep. A tuple stands for a shape.
MODELS = {
    "Flux2Transformer2DModel": (
        {**FOUR, "num_single_layers": 2, "joint_attention_dim": 8, "axes_dims_rope": (8,) * 4},
        {"hidden_states": (2, 6, 4), "guidance": (2,), "img_ids": (6, 4), "txt_ids": (3, 4)},
    ),
    "QwenImageTransformer2DModel": (
        {**FOUR, "out_channels": 1, "joint_attention_dim": 8, "axes_dims_rope": ROPE},
        {"hidden_states": (2, 16, 4), "img_shapes": [(1, 4, 4)] * 2},
    ),
    "CogVideoXTransformer3DModel": (
        {**FOUR, "text_embed_dim": 8, "sample_width": 4, "sample_height": 4, "sample_frames": 5},
        {"hidden_states": (2, 2, 4, 4, 4), "encoder_hidden_states": (2, 226, 8)},
    ),
    "HunyuanVideoTransformer3DModel": (
        {**FOUR, "num_single_layers": 2, "text_embed_dim": 8, "rope_axes_dim": ROPE},
        {
            **MASK,
            "hidden_states": (2, 4, 2, 4, 4),
            "pooled_projections": (2, 768),
            "guidance": (2,),
        },
    ),
    "LTXVideoTransformer3DModel": (
        CAPTIONS,
        {**MASK, "hidden_states": (2, 8, 4), "num_frames": 2, "height": 2, "width": 2},
    ),
    "PixArtTransformer2DModel": (
        {**CAPTIONS, "sample_size": 4},
        {**IMAGE, "added_cond_kwargs": {"resolution": None, "aspect_ratio": None}},
    ),
    "WanTransformer3DModel": (
        {**FOUR, "text_dim": 8, "ffn_dim": 64, "image_dim": 8, "added_kv_proj_dim": 64},
        {
            "hidden_states": (2, 4, 1, 2, 4),
            "encoder_hidden_states": (2, 512, 8),
            "encoder_hidden_states_image": (2, 3, 8),
        },
    ),
    "UNet2DConditionModel": (
        {
            "block_out_channels": (32, 64),
            "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
            "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
            "layers_per_block": 1,
            "cross_attention_dim": 8,
            "transformer_layers_per_block": 2,
        },
        {"sample": (2, 4, 8, 8)},
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_twins(kernel_device, monkeypatch, name):
    monkeypatch.setattr(concatenation, "LEAST_INPUT", 0)
    replaying.Card(monkeypatch, 9000)
    sizes, inputs = MODELS[name]
    batch = {"encoder_hidden_states": (2, 3, 8), "timestep": (2,), **inputs}
    for key, value in batch.items():
        value = torch.randn(value) if type(value) is tuple else value
        batch[key] = value.to(kernel_device) if torch.is_tensor(value) else value
    plain = getattr(diffusers, name)(**sizes).to(kernel_device)
    fused, exact = copy.deepcopy(plain), outcome(plain, batch)
    fused.enable_gradient_checkpointing()
    report = apex.fuse(fused)
    for _ in range(2):
        assert_alike(outcome(fused, batch), exact, 5e-3)
    errors = [distance(outcome(model, batch, True), exact) for model in (fused, plain)]
    assert errors[0] < 1.5 * errors[1] and report.calls("attention processor").fused
