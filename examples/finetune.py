"""Fine-tune a pretrained language model under a Trainer, with `apex.fuse` and without."""

from __future__ import annotations

import argparse
import gc
import importlib.util
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from corpus import CorpusError, read_text

import apex

UNTIMED_STEPS = 4


class Result(NamedTuple):
    first_loss: float
    last_loss: float
    tokens_per_second: float
    peak_gib: float | None


class Stopwatch(transformers.TrainerCallback):
    """Times the steps after the first few, in which kernels are loaded."""

    start = end = 0.0

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step in (UNTIMED_STEPS, state.max_steps):
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            self.start, self.end = self.end, time.perf_counter()


def load_model(args: argparse.Namespace) -> Any:
    bf16 = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0)
    dtype = torch.bfloat16 if bf16 and args.lora else torch.float32
    torch.manual_seed(0)
    options = {}
    if args.four_bit:
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=dtype,
        )
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype, **options)
    model.config.use_cache = False
    if args.lora:
        import peft

        adapters = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
        model = peft.get_peft_model(model, adapters)
    return model, bf16


def train(args: argparse.Namespace, rows: torch.Tensor, fused: bool) -> Result:
    gc.collect()
    torch.cuda.empty_cache()
    model, bf16 = load_model(args)
    stopwatch = Stopwatch()
    with tempfile.TemporaryDirectory() as scratch:
        options = transformers.TrainingArguments(
            scratch,
            max_steps=args.steps,
            per_device_train_batch_size=args.batch,
            learning_rate=5e-4 if args.lora else 5e-5,
            bf16=bf16,
            logging_first_step=True,
            logging_steps=max(1, args.steps // 5),
            logging_nan_inf_filter=False,  # It waits for the GPU after every batch.
            dataloader_drop_last=True,
            dataloader_pin_memory=torch.cuda.is_available(),
            save_strategy="no",
            report_to=[],
        )
        data = [{"input_ids": row, "labels": row} for row in rows]
        trainer = transformers.Trainer(model, options, train_dataset=data, callbacks=[stopwatch])
        if fused:
            report = apex.fuse(trainer, graphs=True, fp8=args.fp8)
        if torch.cuda.is_available():
            torch.cuda.reset_peak_memory_stats()
        trainer.train()
    if fused:
        print(report)
    if fused and args.save:
        trainer.save_model(args.save)
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    tokens = (args.steps - UNTIMED_STEPS) * options.train_batch_size * args.length
    peak = torch.cuda.max_memory_reserved() / 2**30 if torch.cuda.is_available() else None
    return Result(losses[0], losses[-1], tokens / (stopwatch.end - stopwatch.start), peak)


def read_rows(args: argparse.Namespace) -> torch.Tensor:
    """The text as rows of tokens."""
    text = read_text(args.text, args.encoding)
    most = getattr(
        transformers.AutoConfig.from_pretrained(args.model), "max_position_embeddings", 0
    )
    if 0 < most < args.length:
        raise CorpusError(f"--length must be at most {most} for {args.model}, got {args.length}")
    tokens = transformers.AutoTokenizer.from_pretrained(args.model)(text, verbose=False).input_ids
    if len(tokens) < args.batch * args.length:
        raise CorpusError(
            f"the text has {len(tokens)} tokens, and a batch needs {args.batch * args.length}; "
            "give a longer text, or a lower --batch or --length"
        )
    return torch.tensor(tokens).unfold(0, args.length, args.length)


def main() -> None:
    batch, length, steps = (8, 1024, 100) if torch.cuda.is_available() else (2, 64, 10)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="default: Python's language reference")
    parser.add_argument("--encoding", default="utf-8-sig", help="of the text (default: UTF-8)")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name, or a folder")
    parser.add_argument("--lora", action="store_true", help="train adapters, with PEFT")
    parser.add_argument(
        "--four-bit", action="store_true", help="the same on four-bit weights, with bitsandbytes"
    )
    parser.add_argument("--fp8", action="store_true", help="run the large products in FP8")
    parser.add_argument("--batch", type=int, default=batch, help="rows in a batch")
    parser.add_argument("--length", type=int, default=length, help="tokens in a row")
    parser.add_argument("--steps", type=int, default=steps)
    parser.add_argument("--save", metavar="FOLDER", help="where to keep the fused run's model")
    args = parser.parse_args()
    args.lora |= args.four_bit
    if args.four_bit and importlib.util.find_spec("bitsandbytes") is None:
        parser.error("--four-bit needs bitsandbytes: pip install bitsandbytes")
    for name, least in (("batch", 1), ("length", 2), ("steps", UNTIMED_STEPS + 1)):
        if getattr(args, name) < least:
            parser.error(f"--{name} must be at least {least}, got {getattr(args, name)}")
    try:
        rows = read_rows(args)
    except (CorpusError, OSError) as error:
        parser.error(str(error))

    results = {"apex.fuse": train(args, rows, True), "plain": train(args, rows, False)}
    for name, result in results.items():
        memory = "" if result.peak_gib is None else f", {result.peak_gib:.1f} GiB reserved"
        print(
            f"{name:<10} loss {result.first_loss:.3f} -> {result.last_loss:.3f}, "
            f"{result.tokens_per_second:,.0f} tokens/s{memory}"
        )
    if not torch.cuda.is_available():
        print("Without an NVIDIA GPU, both runs use PyTorch's operations.")


if __name__ == "__main__":
    main()
