"""A batch without labels, or with a bad one, does under `apex.fuse` what it does without."""

import pytest
import torch

import apex
from tests.models.architectures import VOCABULARY
from tests.models.test_trainer import fresh_accelerator, make_trainer  # noqa: F401
from tests.support.refusals import assert_refused_on_gpu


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


@pytest.mark.parametrize("optim", ["adamw_torch", "sgd"])
@pytest.mark.parametrize("label", [-1, VOCABULARY])
def test_a_bad_label_is_named_before_the_weights_change(host_device, tmp_path, label, optim):
    fused, plain = (
        trainer_with(label, tmp_path / name, host_device, optim=optim)
        for name in ("fused", "plain")
    )
    apex.fuse(fused)
    with pytest.raises(RuntimeError, match=f"must be from 0 to {VOCABULARY - 1}, got {label}$"):
        fused.train()
    with pytest.raises(IndexError):
        plain.train()
    weights = [each.model.state_dict() for each in (fused, plain)]
    torch.testing.assert_close(*weights, rtol=1e-3, atol=1e-4)


def train_with_a_bad_label(device, folder):
    trainer = trainer_with(-1, folder, device)
    apex.fuse(trainer)
    trainer.train()


@pytest.mark.no_launch
def test_a_bad_label_stops_a_gpu(cuda, tmp_path):
    words = f"a label that is not ignored must be from 0 to {VOCABULARY - 1}, got -1"
    assert_refused_on_gpu(words, train_with_a_bad_label, str(tmp_path))
