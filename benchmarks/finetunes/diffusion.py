"""The jobs of diffusers' transformers. A batch is random latents, and the loss a mean square."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

LORA_TARGETS = ["to_q", "to_k", "to_v", "to_out.0", "ff.net.0.proj", "ff.net.2"]
_CLASSES = {"flux": "FluxTransformer2DModel", "wan": "WanTransformer3DModel"}


def make_model(kind: str, config: dict[str, Any], device: str) -> Any:
    import diffusers

    # On PyTorch 2.11 the backward of cuDNN's attention crashes on Flux, in eager code too.
    torch.backends.cuda.enable_cudnn_sdp(kind != "flux")
    if device == "cpu":
        config = {**shortened(config), "num_attention_heads": 1}
    with torch.device(device):
        return getattr(diffusers, _CLASSES[kind])(**config).to(torch.bfloat16)


def shortened(config: dict[str, Any]) -> dict[str, Any]:
    return {name: 2 if name.endswith("layers") else size for name, size in config.items()}


def make_batch(kind: str, random: torch.Generator, device: str) -> dict[str, Tensor]:
    """One image of 1024 by 1024 pixels, or 17 frames of 480 by 832, and 512 tokens of text."""

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=random).bfloat16()

    image, video, text = (4096, (5, 60, 104), 512) if device == "cuda" else (16, (2, 4, 4), 2)
    batch = {"encoder_hidden_states": draw(1, text, 4096), "timestep": draw(1).abs()}
    if kind == "wan":
        return {**batch, "hidden_states": draw(1, 16, *video)}
    places = {"img_ids": draw(image, 3), "txt_ids": draw(text, 3)}
    return {
        **batch,
        **places,
        "hidden_states": draw(1, image, 64),
        "pooled_projections": draw(1, 768),
    }


def count_tokens(batch: dict[str, Tensor]) -> int:
    """A token is 64 latent values in both models, or a token of the text."""
    return batch["hidden_states"].numel() // 64 + batch["encoder_hidden_states"].shape[1]


def loss_of(output: Any) -> Tensor:
    loss: Tensor = output.sample.float().square().mean()
    return loss
