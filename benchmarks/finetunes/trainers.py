"""TRL's trainers with their default settings: only the batch size, logging and saving are set."""

from __future__ import annotations

import string
import tempfile
from typing import Any, Sequence

import apex
from benchmarks.finetunes.clock import Clock
from benchmarks.finetunes.jobs import DEVICE, LEAST, Entry, Job, make_model
from benchmarks.finetunes.loop import compile_layers
from benchmarks.harness import OURS


def settings(job: Job, steps: int) -> dict[str, Any]:
    """A log line waits for the GPU, so only the first step has one."""
    return {
        "per_device_train_batch_size": job.rows,
        "gradient_accumulation_steps": 1,
        "max_steps": steps,
        "train_sampling_strategy": "sequential",
        "logging_first_step": True,
        "logging_steps": 10**6,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def run(trainer: Any, clock: Clock) -> None:
    import transformers

    class Steps(transformers.TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            clock.step()

    trainer.remove_callback(transformers.PrinterCallback)
    trainer.add_callback(Steps())
    trainer.train()
    clock.first_loss = trainer.state.log_history[0]["loss"]


def train(entry: Entry, job: Job, batches: Sequence[Any], clock: Clock) -> None:
    import datasets
    import tokenizers
    import transformers
    import trl

    words = {word: at for at, word in enumerate(["<pad>", "</s>", *string.ascii_lowercase])}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(tokenizers.models.BPE(words, [])),
        pad_token="<pad>",
        eos_token="</s>",
    )
    kind = "DPO" if job.has("dpo") else "SFT"
    models = {name: make_model(job) for name in ("model", "ref_model")[: 1 + job.has("dpo")]}
    with tempfile.TemporaryDirectory() as scratch:
        arguments = getattr(trl, f"{kind}Config")(
            scratch,
            **settings(job, len(batches)),
            gradient_checkpointing=not entry.is_tuned,
            use_liger_kernel=entry.library == "liger",
            use_cpu=DEVICE == "cpu",
        )
        rows = datasets.Dataset.from_list([row for batch in batches for row in batch])
        trainer = getattr(trl, f"{kind}Trainer")(
            **models, args=arguments, train_dataset=rows, processing_class=tokenizer
        )
        clock.begin()
        if entry.library == OURS:
            options: dict[str, Any] = {"memory": "least"} if entry.contender == LEAST else {}
            clock.report = apex.fuse(trainer, **options)
        elif entry.library == "compile":
            for model in models.values():
                compile_layers(model)
        run(trainer, clock)
