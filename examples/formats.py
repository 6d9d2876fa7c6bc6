"""Compare the formats of a frozen model's weights: memory, and loss before and after LoRA."""

from __future__ import annotations

import argparse
from typing import Any

import peft
import torch
import transformers
from corpus import read_text

import apex

FORMATS = {"bf16": None, "NF4, nested": ("nf4", True), "FP4": ("fp4", False)}
LENGTH, HELD_OUT_ROWS = 256, 12


def load(name: str, codes: tuple[str, bool] | None, device: str) -> tuple[Any, float]:
    """The model, and the MiB of its checkpoint's tensors. It computes in fp32 in every format."""
    config = codes and transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type=codes[0], bnb_4bit_use_double_quant=codes[1]
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.bfloat16, quantization_config=config, device_map=device
    )
    sizes = {tensor.data_ptr(): tensor.nbytes for tensor in model.state_dict().values()}
    model = peft.prepare_model_for_kbit_training(model, False)
    return model.train(), sum(sizes.values()) / 2**20


@torch.no_grad()
def loss_on(model: Any, rows: torch.Tensor) -> float:
    return sum(model(row, labels=row).loss.item() for row in rows.split(1)) / len(rows)


def train(model: Any, rows: torch.Tensor) -> Any:
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    apex.fuse(model)
    optimizer = apex.optimizers.FusedAdam([p for p in model.parameters() if p.requires_grad], 1e-3)
    for row in rows.split(1):
        model(row, labels=row, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    tokens = torch.tensor(tokenizer(read_text(None), verbose=False).input_ids, device=device)
    rows = tokens.unfold(0, LENGTH, LENGTH)
    if not 0 < args.steps <= len(rows) - HELD_OUT_ROWS:
        parser.error(f"--steps must be from 1 to {len(rows) - HELD_OUT_ROWS}, got {args.steps}")
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    held_out, seen = rows[:HELD_OUT_ROWS], rows[HELD_OUT_ROWS:][: args.steps]
    for name, codes in FORMATS.items():
        model, size = load(args.model, codes, device)
        before, after = loss_on(model, held_out), loss_on(train(model, seen), held_out)
        print(f"{name:<12} {size:6.1f} MiB, held-out loss {before:.3f} -> {after:.3f}", flush=True)


if __name__ == "__main__":
    main()
