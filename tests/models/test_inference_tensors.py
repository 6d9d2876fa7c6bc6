"""Parts of a training batch may come from inference mode, as a frozen teacher's results do."""

import pytest
import torch

from apex._models.tower.replay import replay
from tests.models import replaying
from tests.models.architectures import outcome
from tests.models.packed import Pair, needs_packing

pytestmark = needs_packing


@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize("name", ["position_ids", "attention_mask"])
def test_a_model_trains_on_them(kernel_device, monkeypatch, name, checkpoints):
    def run(model, batch):
        batch = {**batch, "position_ids": batch["attention_mask"].cumsum(1) - 1}
        with torch.inference_mode():
            batch[name] = batch[name].clone()
        return outcome(model, batch)

    replaying.always(kernel_device, monkeypatch)
    pair = Pair("llama", kernel_device, checkpoints, graphs=True)
    for _ in range(replay.WATCHED_PASSES + 2):
        pair.step(run=run)
    assert pair.declined("from inference mode") == (name == "position_ids"), str(pair.report)
