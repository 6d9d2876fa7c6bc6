"""Train a GPT on several processes, under DDP or FSDP2, and save and resume it at any size.

    torchrun --standalone --nproc-per-node 2 examples/train_distributed.py --checkpoint run

It takes one GPU for each process, or else the CPU. It needs PyTorch 2.6.
"""

from __future__ import annotations

import argparse
import itertools
import os
import sys
from pathlib import Path
from typing import Any, Sequence

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from corpus import CorpusError, batches, read_text, tokenize
from gpt import GPT, SIZES, Config, Parts
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from apex.contrib.clip_grad import clip_grad_norm_
from apex.normalization import FusedLayerNorm
from apex.optimizers import FusedAdam, FusedLAMB

OPTIMIZERS = {"adam": (FusedAdam, 6e-4), "lamb": (FusedLAMB, 1e-2)}
REPORT_EVERY = 10


def parse_arguments(arguments: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("text", nargs="?", type=Path, help="default: Python's language reference")
    parser.add_argument("--encoding", default="utf-8-sig", help="of the text (default: UTF-8)")
    parser.add_argument("--strategy", choices=("ddp", "fsdp"), default="fsdp")
    parser.add_argument("--optimizer", choices=OPTIMIZERS, default="adam")
    parser.add_argument("--size", choices=SIZES, default="tiny")
    parser.add_argument("--steps", type=int, default=50, help="the step to stop at")
    parser.add_argument("--checkpoint", type=Path, help="a folder to resume from and to save in")
    return parser.parse_args(arguments)


def build(config: Config, strategy: str, device: torch.device) -> nn.Module:
    torch.manual_seed(0)
    model = GPT(config, Parts(norm=FusedLayerNorm)).to(device)
    if strategy == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    return model


def state_of(model: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Keyed by parameter name, so that it depends on neither strategy nor world size."""
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))


def save(folder: Path, step: int, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    """Into a new subfolder, so that a save that is cut short spoils no earlier one."""
    dcp.save(state_of(model, optimizer), checkpoint_id=folder / f"step-{step}")


def resume(folder: Path, model: nn.Module, optimizer: torch.optim.Optimizer) -> int:
    """Load the latest complete checkpoint. Returns its step, or 0 if there is none."""
    steps = [int(path.parent.name[5:]) for path in folder.glob("step-*/.metadata")]
    if not steps:
        return 0
    state = state_of(model, optimizer)
    dcp.load(state, checkpoint_id=folder / f"step-{max(steps)}")
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    return max(steps)


def say(message: str) -> None:
    if dist.get_rank() == 0:
        print(message, flush=True)


def load_tokens(path: Path | None, encoding: str, config: Config) -> Tensor:
    try:
        tokens = tokenize(read_text(path, encoding), config.vocabulary)
    except CorpusError as error:
        raise SystemExit(f"error: {error}") from None
    if len(tokens) <= config.context:
        raise SystemExit(f"error: {path} is too short: it needs over {config.context} tokens")
    return tokens


def train(args: argparse.Namespace, device: torch.device) -> list[float]:
    """Returns the loss of each step, over the batch that the ranks share."""
    config, rank, ranks = SIZES[args.size], dist.get_rank(), dist.get_world_size()
    if config.batch % ranks:
        raise SystemExit(f"error: {ranks} processes cannot share a batch of {config.batch} evenly")
    data = batches(load_tokens(args.text, args.encoding, config), config.batch, config.context)
    model = build(config, args.strategy, device)
    kind, learning_rate = OPTIMIZERS[args.optimizer]
    optimizer = kind(model.parameters(), lr=learning_rate, weight_decay=0.1)
    start = resume(args.checkpoint, model, optimizer) if args.checkpoint else 0
    say(f"{args.strategy} on {ranks} x {device.type}, from step {start} to step {args.steps}")

    bf16 = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    losses = []
    for step, batch in itertools.islice(enumerate(data, 1), start, max(args.steps, 0)):
        with torch.autocast(device.type, torch.bfloat16, enabled=bf16):
            loss = model(batch.chunk(ranks)[rank].to(device))
        loss.backward()
        clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach() / ranks)
        dist.all_reduce(losses[-1])
        if step % REPORT_EVERY == 0 or step == args.steps:
            say(f"step {step:>5}  loss {losses[-1]:.4f}")
    if args.checkpoint and losses:
        save(args.checkpoint, args.steps, model, optimizer)
        say(f"saved in {args.checkpoint}")
    return [loss.item() for loss in losses]


def main() -> None:
    args = parse_arguments()
    if "LOCAL_RANK" not in os.environ:
        raise SystemExit("error: start this script with torchrun; --help shows how")
    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        train(args, device)
    finally:
        dist.destroy_process_group()
    if device.type == "cpu":
        # PyTorch's caches keep the mesh, and with it gloo's threads. One that frees its last
        # tensors while Python shuts down aborts the process, so leave without shutting down.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)


if __name__ == "__main__":
    main()
