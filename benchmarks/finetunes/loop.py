"""A training loop of one's own: `model(**batch).loss`, backward, clipping to 1 and AdamW."""

from __future__ import annotations

import contextlib
from typing import Any, Sequence

import torch
from torch import Tensor

import apex
from apex.attention import varlen_attention
from apex.optimizers import FusedAdam
from benchmarks.finetunes import diffusion
from benchmarks.finetunes.clock import Clock
from benchmarks.finetunes.jobs import DEVICE, FP8, LEAST, Entry, Job, collate, make_model
from benchmarks.harness import OURS
from benchmarks.jobs import liger_patch


def _flat_attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, **given: Any
) -> tuple[Tensor, None]:
    """What a tuned peer gets: PyTorch's flash attention, called directly. A CPU has none."""
    heads = [x[0].transpose(0, 1).bfloat16() for x in (q, k, v)]
    starts, longest, scale = given["starts"], given["longest"], given["scaling"]
    left = given["sliding_window"] - 1 if given.get("sliding_window") else None
    if DEVICE == "cpu":
        out = varlen_attention(*heads, starts, longest, window=(left, 0), scale=scale)
        return out[None], None
    window = {} if left is None else {"window_size_left": left, "window_size_right": 0}
    arguments = *heads, starts, starts, longest, longest, 0.0, True, False
    return torch.ops.aten._flash_attention_forward(*arguments, scale=scale, **window)[0][None], None


def compile_layers(model: Any) -> None:
    from transformers import GradientCheckpointingLayer

    torch._dynamo.config.recompile_limit = 64  # Beyond it a layer would quietly run eagerly.
    for module in model.modules():
        is_block = type(module).__name__.endswith("TransformerBlock")  # Those of diffusers.
        if is_block or isinstance(module, GradientCheckpointingLayer):
            module.forward = torch.compile(module.forward)


def _own_loss(output: Any) -> Any:
    return output.loss


def train(entry: Entry, job: Job, batches: Sequence[Any], clock: Clock) -> None:
    """`job` is the entry's, or a smaller one that warms it up."""
    import peft
    import transformers

    inner = model = make_model(job)
    if entry.is_tuned:
        transformers.AttentionInterface.register("flat", _flat_attention)
        model.config._attn_implementation = "flat"
    elif job.has("latents"):
        model.enable_gradient_checkpointing()
    elif job.has("checkpoint"):
        model.gradient_checkpointing_enable({"use_reentrant": False})
    collated = [collate(job, rows, entry.is_tuned) for rows in batches]
    with liger_patch(model) if entry.library == "liger" else contextlib.nullcontext():
        if job.has("lora"):
            targets = diffusion.LORA_TARGETS if job.has("latents") else "all-linear"
            model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules=targets))
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        clock.begin()
        if entry.library == OURS:
            options: dict[str, Any] = {"memory": "least"} if entry.contender == LEAST else {}
            options.update(fp8=entry.contender == FP8)
            options.update(
                {"loss": False, "unpad": True}
                if job.has("classify")
                else {"loss": not job.has("latents")}
            )
            clock.report = apex.fuse(model, graphs=not clock.is_warming, **options)
            bits = 16 if trained[0].dtype is torch.bfloat16 else 32
            optimizer: Any = FusedAdam(trained, 1e-5, max_grad_norm=1.0, state_bits=bits)
        else:
            optimizer = torch.optim.AdamW(trained, 1e-5, fused=True)
        if entry.library == "compile":
            compile_layers(inner)
            # After another vocabulary, the compiler would take its size for a changing one.
            is_whole = job.config.get("vocab_size") == entry.job.config.get("vocab_size")
            if is_whole and not job.has("classify", "latents"):
                inner.loss_function = torch.compile(inner.loss_function)

        for batch in collated:
            with torch.autocast(DEVICE, torch.bfloat16):
                loss = (diffusion.loss_of if job.has("latents") else _own_loss)(model(**batch))
            loss.backward()
            if entry.library != OURS:
                torch.nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            if clock.steps == 0:
                clock.first_loss = loss.item()
            del loss
            clock.step()
