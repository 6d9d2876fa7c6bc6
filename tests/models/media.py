"""Tiny models with a tower for images or speech beside that for text, and a batch for each."""

import pytest
import torch

from tests.models.architectures import SIZES, VOCABULARY, WIDTH
from tests.models.packed import real_batch

IMAGE = VOCABULARY - 1
_TEXT = {**SIZES, "num_hidden_layers": 3, "use_cache": False}
_AXES = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5]}
_QWEN_TEXT = {**_TEXT, "rope_parameters": _AXES}
_QWEN = {"depth": 2, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "patch_size": 8}
_QWEN["out_hidden_size"] = WIDTH
_KINDS = ["sliding_attention", "full_attention"]
_GEMMA_TEXT = {**_TEXT, "sliding_window": 4, "num_hidden_layers": 2, "layer_types": _KINDS}
_GEMMA = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "patch_size": 4}
_GEMMA["num_attention_heads"] = 2
_PER_LAYER = {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 8}
_WHISPER = {"d_model": WIDTH, "num_mel_bins": 8, "max_source_positions": 6, "use_cache": False}
for side in ("encoder", "decoder"):
    _WHISPER.update({f"{side}_layers": 2, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 128})
CONFIGS = {
    "qwen2_5_vl": {
        "text_config": _QWEN_TEXT,
        "vision_config": {**_QWEN, "window_size": 16, "fullatt_block_indexes": [1]},
    },
    "qwen3_vl": {
        "text_config": _QWEN_TEXT,
        "vision_config": {
            **_QWEN,
            "num_position_embeddings": 16,
            "deepstack_visual_indexes": [0, 1],
        },
    },
    "gemma3": {
        "text_config": _GEMMA_TEXT,
        "vision_config": {**_GEMMA, "image_size": 16, "vision_use_head": False},
        "mm_tokens_per_image": 4,
    },
    "gemma4": {
        "text_config": {**_GEMMA_TEXT, **_PER_LAYER, "global_head_dim": 32},
        "vision_config": {
            **_GEMMA,
            "num_key_value_heads": 2,
            "head_dim": 16,
            "pooling_kernel_size": 2,
            "position_embedding_size": 8,
        },
    },
    "whisper": {**SIZES, **_WHISPER, "decoder_start_token_id": 1},
}


def build(name, device, **text):
    transformers = pytest.importorskip("transformers")
    if name not in transformers.CONFIG_MAPPING or transformers.__version__.startswith("4."):
        pytest.skip(f"transformers {transformers.__version__} has no {name}, or another")
    given = {key: dict(v) if isinstance(v, dict) else v for key, v in CONFIGS[name].items()}
    given.get("text_config", given).update(text)
    config = transformers.AutoConfig.for_model(name, **given)
    config.image_token_id = IMAGE
    task = "SpeechSeq2Seq" if name == "whisper" else "ImageTextToText"
    torch.manual_seed(0)
    model = getattr(transformers, f"AutoModelFor{task}").from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model.to(device).train()


def _images(name, draw):
    """The tokens of two images, and the arguments that hold them."""
    if name == "gemma3":
        return (4, 4), {"pixel_values": draw(2, 3, 16, 16)}
    if name == "gemma4":
        places = torch.cartesian_prod(torch.arange(4), torch.arange(4)).flip(1).repeat(2, 1, 1)
        places[1, 8:] = -1
        return (4, 2), {"pixel_values": draw(2, 16, 48), "image_position_ids": places}
    grids = torch.tensor([[1, 4, 4], [1, 2, 4]])
    return (4, 2), {"pixel_values": draw(24, 3 * 2 * 8 * 8), "image_grid_thw": grids}


def pair_with_one_image(device):
    """DPO's rows for Qwen3-VL: one prompt with one image, and two answers."""
    batch = real_batch("right", "cpu", (16, 14))
    tokens = batch["input_ids"].clamp_(max=IMAGE - 1)
    tokens[1, :11], batch["labels"][:, :11] = tokens[0, :11], -100
    tokens[:, 1:5] = IMAGE
    batch["pixel_values"] = torch.randn(16, 384).repeat(2, 1)
    batch["image_grid_thw"] = torch.tensor([[1, 4, 4]] * 2)
    batch["mm_token_type_ids"] = (tokens == IMAGE).long()
    return {key: tensor.to(device) for key, tensor in batch.items()}


def batch_for(name, device, form="right", lengths=(11, 5, 8)):
    """The first and the last row have an image after their first token."""
    batch, generator = real_batch(form, "cpu", lengths), torch.Generator().manual_seed(0)

    def draw(*shape):
        return torch.randn(shape, generator=generator)

    if name == "whisper":
        batch = {"input_features": draw(len(lengths), 8, 12), "labels": batch["labels"]}
    else:
        tokens = batch["input_ids"].clamp_(max=IMAGE - 1)
        counts, images = _images(name, draw)
        for row, count in zip((0, -1), counts):
            start = 1 + int(batch["attention_mask"][row].argmax())
            tokens[row, start : start + count] = IMAGE
        batch["labels"][tokens == IMAGE] = -100
        batch["mm_" * (name != "gemma3") + "token_type_ids"] = (tokens == IMAGE).long()
        batch.update(images)
    return {key: tensor.to(device) for key, tensor in batch.items()}
