"""Its trainer hands the optimizer groups of its own, which include the loss's weights."""

import pytest
import torch

import apex
from apex.optimizers import FusedAdam
from tests.models.architectures import build
from tests.models.test_trainer import assert_same_run, fresh_accelerator  # noqa: F401
from tests.models.trl_trainers import tokenizer

pytestmark = pytest.mark.slow


def test_losses_and_weights_match(device, tmp_path):
    library, datasets = map(pytest.importorskip, ("sentence_transformers", "datasets"))
    losses = pytest.importorskip("sentence_transformers.sentence_transformer.losses")
    build("bert", "cpu").base_model.save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    rows = [{"a": "abc"[at % 3 :] * 2, "b": "xyzw"[at % 4 :], "label": at % 2} for at in range(8)]
    options = {"max_steps": 4, "per_device_train_batch_size": 4, "logging_steps": 1}
    options.update(learning_rate=1e-3, adam_epsilon=1e-3, weight_decay=0.1, report_to=[])
    options.update(learning_rate_mapping={"classifier": 0.02}, save_strategy="no")
    trainers = []
    for fuses in (True, False):
        torch.manual_seed(0)
        model = library.SentenceTransformer(str(tmp_path), device=str(device))
        trainer = library.SentenceTransformerTrainer(
            model,
            library.SentenceTransformerTrainingArguments(
                str(tmp_path / "out"), use_cpu=device.type == "cpu", **options
            ),
            datasets.Dataset.from_list(rows),
            loss=losses.SoftmaxLoss(model, model.encode("a").size, 2),
        )
        if fuses:
            apex.fuse(trainer)
        trainer.train()
        trainers.append(trainer)
    assert isinstance(trainers[0].optimizer.optimizer, FusedAdam)
    assert_same_run(*trainers)
    torch.testing.assert_close(
        *[each.loss.classifier.weight for each in trainers], rtol=0, atol=1e-4
    )
