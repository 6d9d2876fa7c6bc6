"""TRL's trainers with their default settings: only the batch size, logging and saving are set."""

from __future__ import annotations

import string
import tempfile
from typing import Any, Sequence

import torch

import apex
from benchmarks.finetunes.clock import Clock
from benchmarks.finetunes.jobs import DEVICE, LEAST, TRL, UNSHARED, Entry, Job, make_model
from benchmarks.finetunes.loop import compile_layers
from benchmarks.harness import OURS

_OPTIONS: dict[str, Any] = {LEAST: {"memory": "least"}, UNSHARED: {"exclude": ["shared prompt"]}}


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
    first = trainer.state.log_history[0]
    clock.first_loss = first["entropy" if "reward" in first else "loss"]  # GRPO's loss starts at 0.


def _answer_at_once(trainer: Any, clock: Clock) -> None:
    """GRPO takes its answers from the data, and the clock stops while it gathers them."""
    gather, batch = trainer._generate_and_score_completions, []  # type: ignore[var-annotated]

    def gather_uncounted(rows: Any) -> Any:
        batch[:] = rows
        with clock.paused():
            return gather(rows)

    def generate(input_ids: Any, **_: Any) -> Any:
        answers = trainer.processing_class(batch[0]["answers"], return_tensors="pt").input_ids
        return torch.cat((input_ids, answers.view(len(input_ids), -1).to(input_ids.device)), 1)

    trainer._generate_and_score_completions, trainer.model.generate = gather_uncounted, generate


def _reward(completion_ids: Sequence[Sequence[int]], **_: Any) -> list[float]:
    return [float(sum(ids) % 7) for ids in completion_ids]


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
    kind = next(filter(job.has, TRL)).upper()
    more: dict[str, Any] = {"reward_funcs": _reward} if job.has("grpo") else {}
    models = {name: make_model(job) for name in ("model", "ref_model")[: 1 + job.has("dpo")]}
    with tempfile.TemporaryDirectory() as scratch:
        arguments = getattr(trl, f"{kind}Config")(
            scratch,
            **settings(job, len(batches)),
            gradient_checkpointing=not entry.is_tuned,
            use_liger_kernel=entry.library == "liger",
            use_cpu=DEVICE == "cpu",
            **{"shuffle_dataset": False} if job.has("grpo") else {},
        )
        rows = datasets.Dataset.from_list([row for batch in batches for row in batch])
        trainer = getattr(trl, f"{kind}Trainer")(
            **models, args=arguments, train_dataset=rows, processing_class=tokenizer, **more
        )
        if job.has("grpo"):
            _answer_at_once(trainer, clock)
        clock.begin()
        if entry.library == OURS:
            clock.report = apex.fuse(trainer, **_OPTIONS.get(entry.contender, {}))
        elif entry.library == "compile":
            for model in models.values():
                compile_layers(model)
        run(trainer, clock)
