"""transformers' Trainer: six steps, then the last three again from a checkpoint."""

import torch
import transformers

from tests.clients.programs.common import class_of, flat

OPTIONS = {"lr": 1e-2, "eps": 1e-4}


def train(device, folder, with_apex, resume=None):
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=64, n_positions=16, n_embd=32, n_layer=2, n_head=2, bos_token_id=0,
        eos_token_id=0, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0,
    )  # fmt: skip
    model = transformers.GPT2LMHeadModel(config)
    data = [{"input_ids": row, "labels": row} for row in torch.randint(64, (24, 16))]
    by_name = transformers.__version__.startswith("4.")
    arguments = transformers.TrainingArguments(
        folder, max_steps=6, save_steps=3, per_device_train_batch_size=4, weight_decay=0.1,
        learning_rate=OPTIONS["lr"], adam_epsilon=OPTIONS["eps"], report_to=[], disable_tqdm=True,
        use_cpu=device.type == "cpu",
        optim="adamw_apex_fused" if with_apex and by_name else "adamw_torch",
    )  # fmt: skip
    handed = {}
    if with_apex and not by_name:
        from apex.optimizers import FusedAdam

        handed["optimizer_cls_and_kwargs"] = (FusedAdam, dict(OPTIONS))
    trainer = transformers.Trainer(model, arguments, train_dataset=data, **handed)
    trainer.train(resume_from_checkpoint=resume)
    return flat(model.parameters()), class_of(trainer.optimizer.optimizer)


def main(device, folder, with_apex):
    weights, optimizer = train(device, folder / "whole", with_apex)
    resumed, _ = train(device, folder / "rest", with_apex, str(folder / "whole" / "checkpoint-3"))
    return {"values": {"weights": weights, "resumed": resumed}, "classes": [optimizer]}
