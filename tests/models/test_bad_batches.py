"""A batch without labels, or with a bad one, does under `apex.fuse` what it does without."""

import torch

import apex
from tests.models.test_trainer import fresh_accelerator, make_trainer  # noqa: F401


def trainer_with(label, folder, device, **changes):
    """The second of its three batches has `label` in every place but the first."""
    options = {"max_steps": 3, "gradient_accumulation_steps": 1, "save_strategy": "no"}
    trainer = make_trainer(folder, device, **options, **changes)
    rows = trainer.train_dataset[:6]
    for row in rows[2:4]:
        row["labels"][1:] = label
    trainer.get_train_dataloader = lambda: torch.utils.data.DataLoader(rows, batch_size=2)
    return trainer


def test_a_batch_without_labels_has_no_gradient(device, tmp_path):
    fused, plain = (trainer_with(-100, tmp_path / name, device) for name in ("fused", "plain"))
    apex.fuse(fused)
    fused.train(), plain.train()
    weights = [each.model.state_dict() for each in (fused, plain)]
    torch.testing.assert_close(*weights, rtol=1e-3, atol=1e-4)
