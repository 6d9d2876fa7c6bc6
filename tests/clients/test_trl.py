"""TRL's trainers log, resume and save with us as they do without. See `nox -s clients`."""

import pytest
import torch

import apex
from tests.models.test_trainer import fresh_accelerator  # noqa: F401
from tests.models.trl_trainers import assert_same_run, make

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("kind", ["SFT", "DPO", "GRPO"])
def test_figures_checkpoints_and_saved_weights(device, tmp_path, kind, lora):
    safetensors = pytest.importorskip("safetensors.torch")
    options = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2}

    def run(name, fuses, origin=None):
        trainer = make(
            kind, tmp_path / name, device, lora, gradient_accumulation_steps=2, **options
        )
        report = apex.fuse(trainer) if fuses else None
        trainer.train(origin and str(tmp_path / origin / "checkpoint-2"))
        if fuses:
            calls = report.calls("loss without logits")
            assert calls.fused >= 4 and not calls.declined, str(report)
        (saved,) = (tmp_path / name / "checkpoint-4").glob("*.safetensors")
        assert saved.name.startswith("adapter" if lora else "model")
        return trainer, safetensors.load_file(saved)

    def assert_same(found, expected):
        assert_same_run(found[0], expected[0])
        torch.testing.assert_close(found[1], expected[1], rtol=1e-3, atol=1e-4)

    assert_same(run("fused", True), run("plain", False))
    resumed = run("plain again", False, "plain")
    assert_same(run("fused again", True, "fused"), resumed)
    assert_same(run("fused from plain", True, "plain"), resumed)
    assert_same(run("plain from fused", False, "fused"), resumed)
