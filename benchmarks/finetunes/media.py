"""The jobs with two towers. Each row has one image of its own size, or 30 seconds of speech.

A row's tokens, patches and frames each count as tokens.
"""

from __future__ import annotations

import copy
from typing import Any, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from benchmarks.jobs import decoder

_IMAGE = 3  # The id that stands for four patches.
_AXES = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20]}
QWEN3_VL = {
    "text_config": decoder(151936, 2048, 6144, 28, 16, 8, 128, rope_parameters=_AXES),
    "vision_config": {
        "depth": 24,
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "out_hidden_size": 2048,
        "deepstack_visual_indexes": [5, 11, 17],
    },
    "vocab_size": 151936,  # It replaces that of the text.
    "image_token_id": _IMAGE,
    "tie_word_embeddings": True,
}
WHISPER = {"vocab_size": 51866, "num_mel_bins": 128, "d_model": 1280, "pad_token_id": 0}
WHISPER.update(bos_token_id=1, eos_token_id=2, decoder_start_token_id=1)
for _side in ("encoder", "decoder"):
    WHISPER.update(
        {f"{_side}_layers": 32, f"{_side}_attention_heads": 20, f"{_side}_ffn_dim": 5120}
    )


def shortened(config: dict[str, Any]) -> dict[str, Any]:
    if "vision_config" not in config:
        return {**config, "encoder_layers": 2, "decoder_layers": 2}
    vision = {**config["vision_config"], "depth": 2, "deepstack_visual_indexes": [0]}
    text = {**config["text_config"], "num_hidden_layers": 2}
    return {**config, "text_config": text, "vision_config": vision}


def make_model(kind: str, config: dict[str, Any], device: str) -> Any:
    import transformers

    config = copy.deepcopy(shortened(config) if device == "cpu" else config)
    if kind != "whisper":
        config["text_config"]["vocab_size"] = config.pop("vocab_size")
    if device == "cpu" and kind == "whisper":
        config.update(d_model=80, max_source_positions=8, vocab_size=300)
    elif device == "cpu":
        config["text_config"].update(vocab_size=300, hidden_size=64, intermediate_size=64)
        config["vision_config"].update(hidden_size=64, out_hidden_size=64)
    whole = transformers.AutoConfig.for_model(kind, **config)
    getattr(whole, "text_config", whole).use_cache = False
    task = "SpeechSeq2Seq" if kind == "whisper" else "ImageTextToText"
    with torch.device(device):
        return getattr(transformers, f"AutoModelFor{task}").from_config(whole, dtype=torch.bfloat16)


def make_row(kind: str, text: Tensor, random: torch.Generator, device: str) -> dict[str, Tensor]:
    """An image's sides are from 384 to 992 pixels."""
    tokens = text.clamp(min=_IMAGE + 1)
    if kind == "whisper":
        frames = torch.randn(1500 if device == "cuda" else 8, 2, 128, generator=random)
        return {"tokens": tokens, "frames": frames.bfloat16()}
    sides = torch.randint(*((12, 32) if device == "cuda" else (1, 3)), (2,), generator=random)
    image = torch.full((int(sides.prod()),), _IMAGE)
    patches = torch.randn(4 * len(image), 1536, generator=random).bfloat16()
    return {"tokens": torch.cat((image, tokens)), "patches": patches, "grid": 2 * sides[None]}


def collate(kind: str, rows: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
    """An image comes first, and has no labels."""
    tokens = pad_sequence([row["tokens"] for row in rows], True)
    labels = tokens.where(tokens > _IMAGE, -100)
    if kind == "whisper":
        features = torch.stack([row["frames"].flatten(0, 1).T for row in rows])
        return {"input_features": features, "labels": labels}
    grids = torch.cat([row["grid"] for row in rows])
    return {
        "input_ids": tokens,
        "attention_mask": (tokens != 0).long(),
        "mm_token_type_ids": (tokens == _IMAGE).long(),
        "pixel_values": torch.cat([row["patches"] for row in rows]),
        "image_grid_thw": torch.nn.functional.pad(grids, (1, 0), value=1),
        "labels": labels,
    }
