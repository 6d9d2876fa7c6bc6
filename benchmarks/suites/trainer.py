"""500 steps of LoRA under transformers' Trainer, on padded batches of changing length.

Every row has from 100 to 600 tokens. The clock runs from `apex.fuse` to the end of `train()`.
"""

from __future__ import annotations

import gc
import importlib.util
import tempfile
import time

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import apex
from benchmarks.harness import OURS, Bench, check_losses
from benchmarks.jobs import JOBS, make_model

CASE = "LoRA under Trainer, changing lengths"
JOB = JOBS["Llama 3.2 1B, LoRA"]
STEPS = 500


def collate(rows: list[Tensor]) -> dict[str, Tensor]:
    labels = pad_sequence(rows, batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": labels >= 0, "labels": labels}


def train(fused: bool, steps: int) -> tuple[float, list[float], list[float]]:
    """The seconds, and after each fifth of the steps the loss and the reserved GiB."""
    import transformers

    reserved = []

    class Gauge(transformers.TrainerCallback):
        def on_log(self, *args: object, **kwargs: object) -> None:
            reserved.append(torch.cuda.memory_reserved() / 2**30)

    model = make_model(JOB, "cuda")
    lengths = torch.randint(100, 601, (steps * JOB.batch[0],)).tolist()
    rows = [torch.randint(1000, (length,)) for length in lengths]
    with tempfile.TemporaryDirectory() as scratch:
        options = transformers.TrainingArguments(
            scratch,
            max_steps=steps,
            per_device_train_batch_size=JOB.batch[0],
            logging_steps=steps // 5,
            save_strategy="no",
            remove_unused_columns=False,
            disable_tqdm=True,
            report_to=[],
        )
        trainer = transformers.Trainer(model, options, collate, rows, callbacks=[Gauge])
        start = time.perf_counter()
        report = apex.fuse(trainer, graphs=True) if fused else None
        trainer.train()
        seconds = time.perf_counter() - start
    if report is not None:
        print(f"    {report.graphs}", flush=True)
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return seconds, losses, reserved


def run(bench: Bench) -> None:
    if not all(map(importlib.util.find_spec, ("transformers", "peft"))):
        print("trainer: skipped, since it needs transformers and peft")
        return
    if bench.warm_up_only or not bench.wants(CASE):
        return
    results = {}
    for name in (OURS, "pytorch") if bench.has_peer("pytorch") else (OURS,):
        results[name] = train(name == OURS, STEPS)
        gc.collect()
        torch.cuda.empty_cache()
    check_losses(CASE, {name: losses for name, (_, losses, _) in results.items()})
    bench.record_samples(CASE, "wall s", {name: [found[0]] for name, found in results.items()})
    bench.record(CASE, "reserved GiB", {name: max(found[2]) for name, found in results.items()})
