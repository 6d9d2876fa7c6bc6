"""Trains a language model with each of Adam's formats, or with FP8, and compares the losses.

    python -m benchmarks.curves tokenize tokens.npy FILE...
    python -m benchmarks.curves train tokens.npy curves.jsonl [--pretrained EleutherAI/pythia-14m]
    python -m benchmarks.curves report curves.jsonl [--plot curves.svg]

Training needs a GPU. Every run computes on bf16 weights, so only what the optimizer holds differs.
The formats `bf16` and `FP8` instead fuse the model, keep fp32 masters, and differ in the products.
The seed decides the initial weights and the order of the text, and no passage is seen twice.
"""

from __future__ import annotations

import argparse
import itertools
import json
import math
import statistics
from pathlib import Path
from typing import Any, Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

FORMATS: dict[str, dict[str, Any]] = {
    "fp32": {"master_weights": True},
    "16+8": {"state_bits": 16, "remainder_bits": 8},
    "8+8": {"state_bits": 8, "remainder_bits": 8},
    "8+stochastic": {"state_bits": 8, "stochastic_rounding": True},
    "16": {"state_bits": 16},
}
PEER = "flashoptim"
PRODUCTS = {"bf16": False, "FP8": "always"}
NAMES = [*FORMATS, PEER, *PRODUCTS]
LENGTH, ROWS, HELD_OUT, WINDOW = 256, 8, 512, 25


def tokenize(args: argparse.Namespace) -> None:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(args.pretrained or "openai-community/gpt2")
    texts = [path.read_text("utf-8") for path in sorted(args.files)]
    tokens = itertools.chain.from_iterable(tokenizer(texts, verbose=False)["input_ids"])
    np.save(args.tokens, np.fromiter(tokens, np.uint16))


def make_model(pretrained: str | None) -> Any:
    import transformers

    if pretrained:
        return transformers.AutoModelForCausalLM.from_pretrained(
            pretrained, dtype=torch.bfloat16
        ).cuda()
    config = transformers.GPT2Config(vocab_size=50304, activation_function="gelu_pytorch_tanh")
    with torch.device("cuda"):
        return transformers.GPT2LMHeadModel(config).bfloat16()


def make_optimizer(model: Any, name: str, beta2: float) -> Any:
    from apex.optimizers import FusedAdam

    groups = [
        {
            "params": [p for p in model.parameters() if (p.dim() > 1) == decays],
            "weight_decay": decay,
        }
        for decays, decay in ((True, 0.1), (False, 0.0))
    ]
    if name == PEER:
        import flashoptim

        return flashoptim.FlashAdamW(groups, betas=(0.9, beta2))
    return FusedAdam(groups, betas=(0.9, beta2), **FORMATS["fp32" if name in PRODUCTS else name])


def graphed(function: Callable[[], Tensor], reset: Callable[[], None]) -> Callable[[], Tensor]:
    """Batches this small would wait for the host."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()
    reset()
    with torch.cuda.graph(graph, stream=stream):
        result = function()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


@torch.no_grad()
def loss_on(model: Any, passages: Tensor) -> float:
    losses = [
        F.cross_entropy(model(rows[:, :-1]).logits.flatten(0, 1).float(), rows[:, 1:].flatten())
        for rows in passages.split(ROWS)
    ]
    return round(float(torch.stack(losses).mean()), 4)


def train_once(args: argparse.Namespace, name: str, beta2: float, seed: int) -> dict[str, Any]:
    import apex
    from apex.contrib.clip_grad import clip_grad_norm_
    from apex.contrib.xentropy import SoftmaxCrossEntropyLoss

    tokens = torch.from_numpy(np.load(args.tokens).astype(np.int64)).cuda()
    passages = tokens[: len(tokens) // (LENGTH + 1) * (LENGTH + 1)].view(-1, LENGTH + 1)
    passages = passages[torch.randperm(len(passages), generator=torch.manual_seed(0))]
    held_out, passages = passages[:HELD_OUT], passages[HELD_OUT:]
    if args.steps * ROWS > len(passages):
        raise ValueError(f"the text lasts for {len(passages) // ROWS} steps, got {args.steps}")
    passages = passages[torch.randperm(len(passages), generator=torch.manual_seed(seed))]
    model = make_model(args.pretrained).eval()  # Without dropout.
    if name in PRODUCTS:
        apex.fuse(model, memory=False, fp8=PRODUCTS[name])
    optimizer, batch = make_optimizer(model, name, beta2), passages[:ROWS].clone()
    params, causal = list(model.parameters()), batch.new_ones(1, 1, LENGTH, LENGTH).tril().bool()

    def backward() -> Tensor:
        logits = model(batch[:, :-1], attention_mask=causal, use_cache=False).logits.flatten(0, 1)
        loss = SoftmaxCrossEntropyLoss.apply(logits, batch[:, 1:].flatten(), 0.0, -1, True).mean()
        loss.backward()
        clip_grad_norm_(params, 1.0)
        return loss.detach()

    replay, losses = graphed(backward, model.zero_grad), torch.zeros(args.steps, device="cuda")
    for step in range(args.steps):
        decay = 0.55 + 0.45 * math.cos(math.pi * step / args.steps)
        for group in optimizer.param_groups:
            group["lr"] = args.lr * min((step + 1) / (args.steps / 10), decay)
        batch.copy_(passages[step * ROWS : (step + 1) * ROWS])
        losses[step] = replay()
        optimizer.step()
    curve = [round(float(some.mean()), 3) for some in losses.cpu().split(WINDOW)]
    run = {"model": args.pretrained or "GPT-2 124M", "beta2": beta2, "format": name, "seed": seed}
    run["held_out"] = loss_on(model, held_out)
    if PRODUCTS.get(name):
        apex.unfuse(model)
        run["held_out_unrounded"] = loss_on(model, held_out)
    return {**run, "training": curve}


def train(args: argparse.Namespace) -> None:
    for seed, beta2, name in itertools.product(args.seeds, args.beta2, args.formats):
        line = json.dumps(train_once(args, name, beta2, seed))
        with args.curves.open("a") as file:
            print(line, file=file)


def report(args: argparse.Namespace) -> None:
    settings: dict[str, dict[str, list[Any]]] = {}
    for run in map(json.loads, args.curves.read_text().splitlines()):
        beta2 = f", beta2 {run['beta2']}" if "beta2" in run else ""
        formats = settings.setdefault(run["model"] + beta2, {})
        formats.setdefault(run["format"], []).append(run)
    for setting, formats in settings.items():
        for name, runs in formats.items():
            each = [run["held_out"] for run in sorted(runs, key=lambda run: run["seed"])]
            print(f"{setting:<50}{name:<14}{statistics.mean(each):.4f}  by seed {each}")
    if args.plot:
        plot(settings, args.plot)


def plot(settings: dict[str, dict[str, list[Any]]], path: Path) -> None:
    """Above, the first seed's losses; below, each format's mean distance from the widest's."""
    import matplotlib.pyplot as plt

    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(2, len(settings), figsize=(3.6 * len(settings), 6), squeeze=False)
    for (above, below), (setting, formats) in zip(axes.T, sorted(settings.items())):
        widest = "fp32" if "fp32" in formats else "bf16"
        exact = {run["seed"]: np.array(run["training"]) for run in formats[widest]}
        steps = formats[widest][0].get("window", WINDOW) * (1 + np.arange(len(exact[min(exact)])))
        for color, name in enumerate(NAMES):
            runs = sorted(formats.get(name, ()), key=lambda run: run["seed"])
            if runs:
                gaps = [
                    run["training"] - exact[run["seed"]] for run in runs if run["seed"] in exact
                ]
                above.plot(steps, runs[0]["training"], f"C{color}", label=name, linewidth=1)
                below.plot(steps, np.mean(gaps, 0), f"C{color}", linewidth=1)
        above.set(title=setting.split("/")[-1].replace(", ", "\n"), ylabel="training loss")
        below.set(xlabel="step", ylabel=f"minus {widest}'s loss")
        above.legend()
    figure.tight_layout()
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    verbs = parser.add_subparsers(required=True)
    parsers = {verb: verbs.add_parser(verb.__name__) for verb in (tokenize, train, report)}
    for verb, own in parsers.items():
        own.set_defaults(verb=verb)
        if verb is not report:
            own.add_argument("tokens", type=Path)
            own.add_argument(
                "--pretrained", help="a causal language model, in place of a new GPT-2"
            )
        if verb is not tokenize:
            own.add_argument("curves", type=Path)
    parsers[tokenize].add_argument("files", type=Path, nargs="+")
    parsers[train].add_argument("--formats", nargs="+", choices=NAMES, default=FORMATS)
    parsers[train].add_argument("--beta2", nargs="+", type=float, default=[0.95, 0.999])
    parsers[train].add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parsers[train].add_argument("--steps", type=int, default=1000)
    parsers[train].add_argument("--lr", type=float, default=3e-4)
    parsers[report].add_argument("--plot", type=Path)
    args = parser.parse_args()
    args.verb(args)


if __name__ == "__main__":
    main()
