"""Training steps of unmodified transformers models, as each contender runs them.

A step is `model(**batch).loss`, backward, clipping to 1 and AdamW. Weights are bf16 and random.
Attention and dropout are each model's default.
"""

from __future__ import annotations

import contextlib
import sys
from typing import Any, Callable, Iterator, NamedTuple

import torch
from torch import Tensor

import apex
from apex.optimizers import FusedAdam
from benchmarks.harness import FP8, WHOLE

OPTIONS = {"lr": 1e-4, "betas": (0.9, 0.95), "weight_decay": 0.1}


class Job(NamedTuple):
    model_type: str
    batch: tuple[int, ...]
    config: dict[str, Any]
    task: str = "CausalLM"
    lora: bool = False
    has_liger: bool = True
    whole: bool = False  # Whether reduce-overhead is timed too. It gains only where the GPU waits.
    fp8: bool = False  # Whether ours is timed with FP8 too.


def decoder(*sizes: int, **others: Any) -> dict[str, Any]:
    names = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
    heads = ("num_attention_heads", "num_key_value_heads", "head_dim")
    return {**dict(zip((*names, *heads), sizes)), "tie_word_embeddings": True, **others}


LLAMA = decoder(128256, 2048, 8192, 16, 32, 8, 64)
QWEN = decoder(151936, 1024, 3072, 28, 16, 8, 128)
GEMMA = decoder(262144, 1152, 6912, 26, 4, 1, 256, sliding_window=512)
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_MIXTURE = {**decoder(151936, 2048, 6144, 4, 32, 4, 128), **_EXPERTS, "norm_topk_prob": True}
JOBS = {
    "Llama 3.2 1B": Job("llama", (4, 2048), LLAMA, fp8=True),
    "Llama 3.2 1B, LoRA": Job("llama", (2, 512), LLAMA, lora=True, whole=True),
    "Qwen3 0.6B": Job("qwen3", (4, 2048), QWEN),
    "Gemma 3 1B": Job("gemma3_text", (4, 1024), GEMMA, whole=True),
    "Qwen3 30B-A3B, 4 layers": Job(
        "qwen3_moe", (4, 2048), {**_MIXTURE, "tie_word_embeddings": False}
    ),
    "GPT-2": Job("gpt2", (16, 1024), {}, has_liger=False, whole=True),
    "BERT base": Job("bert", (32, 512), {}, "MaskedLM", has_liger=False),
    "ViT base": Job(
        "vit", (128, 3, 224, 224), {"num_labels": 1000}, "ImageClassification", has_liger=False
    ),
}


def make_model(job: Job, device: str, short: bool = False) -> Any:
    """A short model has one layer of each kind, which is enough to fill a compiler's cache."""
    import transformers

    changes: dict[str, Any] = {"num_hidden_layers": 1 + job.lora} if short else {}
    if short and "sliding_window" in job.config:
        changes.update(num_hidden_layers=2, layer_types=["sliding_attention", "full_attention"])
    config = transformers.AutoConfig.for_model(job.model_type, **{**job.config, **changes})
    config.use_cache = False
    torch.manual_seed(0)
    with torch.device(device):
        kind = getattr(transformers, f"AutoModelFor{job.task}")
        model = kind.from_config(config, dtype=torch.bfloat16)
        if job.lora:
            import peft

            adapters = peft.LoraConfig(r=16, lora_alpha=16, target_modules="all-linear")
            model = peft.get_peft_model(model, adapters)
    return model.train()


def make_batch(job: Job, model: Any) -> dict[str, Tensor]:
    torch.manual_seed(0)
    with torch.device(model.device):
        if job.task == "ImageClassification":
            images = torch.randn(job.batch, dtype=torch.bfloat16)
            return {"pixel_values": images, "labels": torch.randint(1000, job.batch[:1])}
        tokens = torch.randint(model.config.vocab_size, job.batch)
        counts = torch.rand(job.batch) < (0.15 if job.task == "MaskedLM" else 1)
        return {"input_ids": tokens, "labels": tokens.where(counts, -100)}


def _compile(model: Any) -> None:
    from transformers import GradientCheckpointingLayer

    for module in model.modules():
        if isinstance(module, GradientCheckpointingLayer):
            module.compile()
    model.loss_function = torch.compile(model.loss_function)


@contextlib.contextmanager
def liger_patch(model: Any) -> Iterator[None]:
    """Liger's default patch. It changes the model's Python module, which is restored afterwards."""
    from liger_kernel.transformers import _apply_liger_kernel_to_instance

    names = vars(sys.modules[type(model).__module__])
    before = dict(names)
    _apply_liger_kernel_to_instance(model)
    try:
        yield
    finally:
        names.update(before)


@contextlib.contextmanager
def training(job: Job, contender: str, model: Any) -> Iterator[Callable[..., Tensor]]:
    """A step of `model` as "ours", "graphs" (ours with replay), "fp8", or a peer."""
    batch = make_batch(job, model)
    inner = model.get_base_model() if job.lora else model
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    ours = contender in ("ours", "graphs", FP8)
    if ours:
        has_loss = job.task != "ImageClassification"
        apex.fuse(model, loss=has_loss, graphs=contender == "graphs", fp8=contender == FP8)
        optimizer: Any = FusedAdam(trained, state_bits=16, max_grad_norm=1.0, **OPTIONS)
    else:
        optimizer = torch.optim.AdamW(trained, fused=True, **OPTIONS)
    if contender == "compile":
        _compile(inner)
    elif contender == WHOLE:
        model.compile(mode=WHOLE)

    def step(update: bool = True) -> Tensor:
        loss = model(**batch).loss
        loss.backward()
        if not update:
            return loss.detach()
        if not ours:
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    with liger_patch(inner) if contender == "liger" else contextlib.nullcontext():
        yield step
