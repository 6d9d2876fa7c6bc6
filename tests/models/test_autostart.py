"""The hook of `apex run`, on real trainers."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import apex
from apex._models import autostart
from apex.optimizers import FusedAdam
from tests.models.architectures import build
from tests.models.test_trainer import make_trainer, transformers

CPU, BRIEF = torch.device("cpu"), {"max_steps": 1, "save_strategy": "no"}


@pytest.fixture
def hooked(monkeypatch):
    """A class of trainers with the hook, and the (model, options, report) of each fusing."""
    kind, calls, fuse = type("Hooked", (transformers.Trainer,), {}), [], apex.fuse

    def noted(trainer, **options):
        calls.append((trainer.model, options, fuse(trainer, **options)))
        return calls[-1][2]

    monkeypatch.setattr(apex, "fuse", noted)
    autostart.install(kind, '{"loss": false}', lambda: None)
    return kind, calls


def test_a_trainer_is_fused_once_as_it_trains(hooked, tmp_path, capsys):
    kind, calls = hooked
    trainer = make_trainer(tmp_path, CPU, kind, **BRIEF)
    trainer.evaluate()
    assert not calls
    assert trainer.train().global_step == trainer.train().global_step == 1
    ((model, options, report),) = calls
    assert model is trainer.model and options == {"loss": False}
    assert isinstance(trainer.optimizer.optimizer, FusedAdam)
    assert capsys.readouterr().err.endswith(f"{report.summary()}\n")


def test_each_model_of_a_model_init_is_fused(hooked, tmp_path):
    kind, calls = hooked
    keywords = {"model": None, "model_init": lambda: build("llama", CPU)}
    trainer = make_trainer(tmp_path, CPU, kind, keywords, **BRIEF)
    for count in (1, 2):
        trainer.train()
        assert len(calls) == count and calls[-1][0] is trainer.model
        assert isinstance(trainer.optimizer.optimizer, FusedAdam)


@pytest.mark.slow
def test_a_script_on_two_ranks_needs_no_edit(tmp_path):
    (tmp_path / "train.py").write_text(
        "import sys, torch; sys.path.insert(0, '.')\n"
        "from tests.models.test_trainer import make_trainer\n"
        f"trainer = make_trainer({str(tmp_path)!r}, torch.device('cpu'), **{BRIEF})\n"
        "trainer.train()\n"
        "print('stepped by', type(trainer.optimizer.optimizer).__name__)\n"
        "torch.distributed.destroy_process_group()\n"
    )
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command = [sys.executable, "-m", "apex", "run", *launcher, str(tmp_path / "train.py")]
    ended = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert ended.returncode == 0 and ended.stdout.count("stepped by FusedAdam") == 2, ended.stderr
    assert "nothing was fused" not in ended.stderr
