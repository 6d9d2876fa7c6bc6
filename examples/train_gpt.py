"""Train a GPT with apex-kernels, then again in plain PyTorch, and compare loss and speed."""

from __future__ import annotations

import argparse
import inspect
import time
from pathlib import Path
from typing import NamedTuple

import torch
from corpus import CorpusError, batches, read_text, tokenize
from fused_gpt import FusedGPT
from gpt import GPT, SIZES, Config
from torch import Tensor
from tqdm import tqdm

import apex
from apex.optimizers import FusedAdam

LEARNING_RATE = 6e-4
MAX_GRAD_NORM = 1.0
RAMP_STEPS = 20
UNTIMED_STEPS = 3
REPORT_EVERY = 10


class Result(NamedTuple):
    first_loss: float
    last_loss: float
    tokens_per_second: float


def build(
    config: Config, device: torch.device, fused: bool
) -> tuple[torch.nn.Module, torch.optim.Optimizer]:
    """The same weights and update rule, from our parts or from PyTorch's fastest eager ones."""
    torch.manual_seed(0)
    model = (FusedGPT if fused else GPT)(config).to(device)
    options = {"lr": LEARNING_RATE, "betas": (0.9, 0.95), "weight_decay": 0.1}
    if fused:
        return model, FusedAdam(model.parameters(), max_grad_norm=MAX_GRAD_NORM, **options)
    if device.type == "cuda" and "fused" in inspect.signature(torch.optim.AdamW).parameters:
        options["fused"] = True
    return model, torch.optim.AdamW(model.parameters(), **options)


def train(name: str, config: Config, tokens: Tensor, steps: int, fused: bool) -> Result:
    model, optimizer = build(config, tokens.device, fused)
    ramp = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda i: min(1, (i + 1) / RAMP_STEPS))
    bf16 = tokens.is_cuda and torch.cuda.get_device_capability(tokens.device) >= (8, 0)
    data = batches(tokens, config.batch, config.context)
    losses = []
    progress = tqdm(range(steps), desc=f"{name:<13}", unit="step")
    for step in progress:
        if step == UNTIMED_STEPS:
            start = clock(tokens.device)
        with torch.autocast(tokens.device.type, torch.bfloat16, enabled=bf16):
            loss = model(next(data))
        loss.backward()
        if not fused:  # FusedAdam clips inside its step.
            torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_GRAD_NORM)
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)
        ramp.step()
        losses.append(loss.detach())
        if step % REPORT_EVERY == 0:  # Reading the loss waits for the GPU.
            progress.set_postfix(loss=f"{loss.item():.3f}")
    seconds = clock(tokens.device) - start
    speed = (steps - UNTIMED_STEPS) * config.batch * config.context / seconds
    return Result(losses[0].item(), torch.stack(losses[-3:]).mean().item(), speed)


def clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def size_for(device: torch.device) -> str:
    if device.type != "cuda":
        return "tiny"
    memory = torch.cuda.get_device_properties(device).total_memory
    return "124m" if memory > 30 * 2**30 else "small"


def report(results: dict[str, Result]) -> None:
    print(f"\n{'':<13}{'first loss':>12}{'last loss':>12}{'tokens/s':>12}")
    for name, (first, last, speed) in results.items():
        print(f"{name:<13}{first:>12.3f}{last:>12.3f}{speed:>12,.0f}")
    ours, plain = (result.tokens_per_second for result in results.values())
    print(f"\napex-kernels ran at {ours / plain:.2f}x the speed of plain PyTorch, by these paths:")
    labels = {"kernel": "CUDA kernel", "pytorch": "PyTorch operations"}
    for operation, paths in sorted(apex.paths().items()):
        taken = ", ".join(f"{labels[path]} ({calls} calls)" for path, calls in paths.items())
        print(f"  {operation:<32}{taken}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="default: Python's language reference")
    parser.add_argument("--encoding", default="utf-8-sig", help="of the text (default: UTF-8)")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--size", choices=SIZES, help="default: the largest that suits the machine")
    args = parser.parse_args()
    if args.steps <= UNTIMED_STEPS:
        parser.error(f"--steps must be at least {UNTIMED_STEPS + 1}, got {args.steps}")

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    size = args.size or size_for(device)
    config = SIZES[size]
    try:
        tokens = tokenize(read_text(args.text, args.encoding), config.vocabulary).to(device)
    except CorpusError as error:
        parser.exit(1, f"error: {error}\n")
    if len(tokens) <= config.context:
        parser.exit(
            1,
            f"error: {args.text} is too short: it has {len(tokens)} tokens (about a word each), "
            f"and the {size} model needs at least {config.context + 1}\n",
        )

    where = torch.cuda.get_device_name(device) if tokens.is_cuda else "the CPU (no CUDA device)"
    print(f"Training the {size} GPT on {len(tokens):,} tokens, on {where}", flush=True)
    runs = {"apex-kernels": True, "plain PyTorch": False}
    report({name: train(name, config, tokens, args.steps, fused) for name, fused in runs.items()})


if __name__ == "__main__":
    main()
