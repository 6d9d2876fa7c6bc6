"""Fine-tunes a pretrained model briefly with and without FP8's rounding, which a CPU emulates.

    python -m benchmarks.fp8_finetunes curves.jsonl

`benchmarks.curves report` reads the result. All other arithmetic is fp32. The seed decides the
text and the adapters' initial values.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import json
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import peft
import torch
import transformers
from torch import Tensor

from apex.fused_dense import Fp8Weight, fused_dense_function

LENGTH, HELD_OUT, WINDOW = 128, 12, 2
RATES = {"LoRA": 1e-3, "all weights": 5e-5}


def _rounded(layer: Any, x: Tensor) -> Tensor:
    return fused_dense_function(x, Fp8Weight(layer.weight, always=True), layer.bias)


@torch.no_grad()
def _loss_on(model: Any, rows: Tensor) -> float:
    return round(model(rows, labels=rows, use_cache=False).loss.item(), 4)


def train_once(args: Any, rows: Tensor, method: str, fp8: bool, seed: int) -> dict[str, Any]:
    held_out, rows = rows[:HELD_OUT], rows[HELD_OUT:]
    rows = rows[torch.randperm(len(rows), generator=torch.manual_seed(seed))][: args.steps]
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    layers = [m for m in model.model.layers.modules() if fp8 and type(m) is torch.nn.Linear]
    for layer in layers:  # `apex.fuse` changes nothing on a CPU.
        layer.forward = functools.partial(_rounded, layer)
    if method == "LoRA":
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer, losses = torch.optim.AdamW(trained, RATES[method], fused=True), []
    for row in rows.split(1):
        loss = model(row, labels=row, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    run = {"model": f"{args.model}, {method}", "format": "FP8" if fp8 else "fp32", "seed": seed}
    run["held_out"] = _loss_on(model, held_out)
    for layer in layers:
        del layer.forward
    if fp8:
        run["held_out_unrounded"] = _loss_on(model, held_out)
    curve = [round(float(some.mean()), 3) for some in torch.tensor(losses).split(WINDOW)]
    return {**run, "window": WINDOW, "training": curve}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("curves", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--steps", type=int, default=16)
    args = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    tokens = tokenizer("\n".join(topics.values()), verbose=False).input_ids
    rows = torch.tensor(tokens).unfold(0, LENGTH, LENGTH)
    rows = rows[torch.randperm(len(rows), generator=torch.manual_seed(0))]
    for seed, method, fp8 in itertools.product(args.seeds, RATES, (False, True)):
        line = json.dumps(train_once(args, rows, method, fp8, seed))
        with args.curves.open("a") as file:
            print(line, file=file)


if __name__ == "__main__":
    main()
