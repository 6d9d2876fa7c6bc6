"""TRL's trainers on a tiny model, whose tokens are letters."""

import random

import pytest
import torch

from tests.models.architectures import build

LETTERS = "abcdefghijklmnopqrstuvwxyz"


def tokenizer():
    import tokenizers
    import transformers

    words = ["<pad>", "</s>", *LETTERS, *map(chr, range(200, 268))]
    model = tokenizers.models.BPE({word: at for at, word in enumerate(words)}, [])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(model), pad_token="<pad>", eos_token="</s>"
    )


def _reward(completion_ids, **_):
    return [float(sum(ids) % 7) for ids in completion_ids]


def make(kind, folder, device, lora=False, dtype=torch.float32, name="llama", **changes):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    rng = random.Random(0)
    answers = {"SFT": ["completion"], "DPO": ["chosen", "rejected"], "KTO": ["completion"]}
    columns = ["prompt", *answers.get(kind, ())]
    rows = [
        {c: "".join(rng.choices(LETTERS, k=rng.randint(2, 7))) for c in columns} for _ in range(8)
    ]
    if kind == "KTO":
        rows = [{**row, "label": at % 2 == 0} for at, row in enumerate(rows)]
    options = {
        "max_steps": 3,
        "per_device_train_batch_size": 2,
        "learning_rate": 1e-3,
        "adam_epsilon": 1e-3,
        "logging_steps": 1,
        "save_strategy": "no",
        "bf16": False,
        "use_cpu": device.type == "cpu",
        "dataloader_pin_memory": False,
        "disable_tqdm": True,
        "report_to": [],
    }
    keywords = {}
    if kind in ("GRPO", "RLOO"):
        options.update(num_generations=2, per_device_train_batch_size=4, max_completion_length=4)
        options.update(temperature=0.8, beta=0.1 * lora)
        keywords["reward_funcs"] = _reward
    if kind == "GRPO":
        # Padded to 128, the plain model decodes 129 tokens with one key head. On a GPU, PyTorch's
        # memory-efficient attention gives the last of those a wrong result.
        options["pad_to_multiple_of"] = None
    if lora:
        keywords["peft_config"] = pytest.importorskip("peft").LoraConfig(
            r=8, target_modules="all-linear", task_type="CAUSAL_LM"
        )
    elif kind in ("DPO", "KTO"):
        keywords["ref_model"] = build(name, device).to(dtype)
    data = datasets.Dataset.from_list(rows)
    return getattr(trl, f"{kind}Trainer")(
        build(name, device).to(dtype),
        args=getattr(trl, f"{kind}Config")(str(folder), **{**options, **changes}),
        train_dataset=data,
        eval_dataset=data.select(range(4)),
        processing_class=tokenizer(),
        **keywords,
    )


def figures(trainer):
    timed = ("time", "second", "flos", "mfu", "memory")
    return [
        {name: value for name, value in entry.items() if not any(word in name for word in timed)}
        for entry in trainer.state.log_history
    ]


def assert_same_run(trainer, plain, tolerance=1e-3):
    for found, expected in zip(figures(trainer), figures(plain)):
        assert found == pytest.approx(expected, rel=tolerance, abs=tolerance / 10, nan_ok=True), (
            found,
            expected,
        )
    assert len(figures(trainer)) == len(figures(plain)) > 0
    weights = [each.model.state_dict() for each in (trainer, plain)]
    torch.testing.assert_close(*weights, rtol=tolerance, atol=tolerance / 10)
