"""Unsloth, through its own loader and trainer: much of its speed is set up inside `train()`.

It keeps its defaults, which drop the padding, but for fused AdamW and the quiet log.
"""

from __future__ import annotations

import json
import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Sequence

import torch

from benchmarks.finetunes import trainers
from benchmarks.finetunes.clock import Clock
from benchmarks.finetunes.jobs import Entry, Job, labels_of, make_config

_POOL = 2**24 + 1  # Odd, so that a matrix's rows do not repeat.


def folder_for(job: Job, scratch: Path) -> Path:
    sizes = job.config["hidden_size"], job.config["num_hidden_layers"]
    return scratch / f"{job.model_type}-{sizes[0]}x{sizes[1]}"


def write_model(job: Job, folder: Path) -> None:
    """Its loader wants files. Drawing and saving 8B weights would take minutes, so every matrix is
    a stretch of one pool of random numbers, written straight into the safetensors format.
    """
    import tokenizers
    import transformers

    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = make_config(job, **ids, max_position_embeddings=max(job.lengths[1], 8192))
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    config.architectures, config.dtype = [type(model).__name__], torch.bfloat16
    config.save_pretrained(folder)

    def raw(numbers: torch.Tensor) -> memoryview:
        return numbers.bfloat16().view(torch.uint8).numpy().data

    pool = raw(0.02 * torch.randn(_POOL, generator=torch.Generator().manual_seed(0)))
    shapes = {name: weight.shape for name, weight in model.named_parameters()}
    files = {name: f"model-{at}.safetensors" for at, name in enumerate(shapes)}

    def write(at: int, name: str) -> None:
        left, source = 2 * math.prod(shapes[name]), pool[2 * 1009 * at :]
        if len(shapes[name]) == 1:  # Gemma adds 1 to a norm's weight.
            is_zero = name.endswith("bias") or "gemma" in job.model_type
            source = raw(torch.full(shapes[name], 0.0 if is_zero else 1.0))
        entry = {"dtype": "BF16", "shape": shapes[name], "data_offsets": [0, left]}
        header = json.dumps({"__metadata__": {"format": "pt"}, name: entry}).encode().ljust(4088)
        with open(folder / files[name], "wb") as file:
            file.write(len(header).to_bytes(8, "little") + header)
            while left:
                left -= file.write(source[:left])

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(write, range(len(shapes)), shapes))
    index = json.dumps({"metadata": {}, "weight_map": files})
    (folder / "model.safetensors.index.json").write_text(index)

    by_bytes = tokenizers.pre_tokenizers.ByteLevel
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    words = [*special.values(), *sorted(by_bytes.alphabet())]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({w: i for i, w in enumerate(words)}, []))
    tokenizer.pre_tokenizer = by_bytes(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special)
    wrapped.save_pretrained(folder)


def train(entry: Entry, job: Job, batches: Sequence[Any], clock: Clock) -> None:
    """The process works in a folder beside those of `write_model`."""
    import datasets
    import trl
    from unsloth import FastLanguageModel

    checkpoint = "unsloth" if job.has("checkpoint") and not entry.is_tuned else False
    full = {"full_finetuning": True, "float32_mixed_precision": job.has("fp32")}
    model, tokenizer = FastLanguageModel.from_pretrained(
        str(folder_for(job, Path.cwd().parent)),
        max_seq_length=job.lengths[1],
        dtype=torch.bfloat16,
        load_in_4bit=job.has("nf4"),
        use_gradient_checkpointing=checkpoint,
        **({} if job.has("lora") else full),
    )
    if job.has("nf4") != any(type(module).__name__ == "Linear4bit" for module in model.modules()):
        raise RuntimeError("Unsloth fell back to 16 bits, as it does if bitsandbytes fails to load")
    if job.has("lora"):  # On all seven linear layers.
        model = FastLanguageModel.get_peft_model(
            model, r=16, lora_alpha=8, use_gradient_checkpointing=checkpoint
        )
    arguments = trl.SFTConfig(
        output_dir="out",
        **trainers.settings(job, len(batches)),
        padding_free=None,
        gradient_checkpointing=bool(checkpoint),
        bf16=True,
        optim="adamw_torch_fused",
        learning_rate=1e-5,
        warmup_steps=0,
        lr_scheduler_type="constant",
        max_grad_norm=1.0,
        dataset_num_proc=1,
    )
    rows = [
        {"input_ids": row.tolist(), "labels": labels_of(row).tolist()}
        for batch in batches
        for row in batch
    ]
    trainer = trl.SFTTrainer(
        model=model,
        processing_class=tokenizer,
        train_dataset=datasets.Dataset.from_list(rows),
        args=arguments,
    )
    step = trainer.training_step

    def checked_step(model: Any, batch: Any, *rest: Any) -> Any:
        lengths, found = [len(row) for row in batches[clock.steps]], batch["input_ids"].numel()
        if found not in (sum(lengths), max(lengths) * len(lengths)):
            raise RuntimeError(f"the trainer made a batch of {found} tokens from rows of {lengths}")
        return step(model, batch, *rest)

    trainer.training_step = checked_step
    clock.begin()
    trainers.run(trainer, clock)
