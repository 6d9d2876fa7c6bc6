import importlib
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from apex._core import compat
from tests.parallel.ranks import LOOPBACK

pytestmark = pytest.mark.skipif(compat.TORCH_VERSION < (2, 6), reason="needs PyTorch 2.6")

EXAMPLES = Path(__file__).parents[2] / "examples"
CPU = torch.device("cpu")


def on_example(device, *arguments):
    sys.path.insert(0, str(EXAMPLES))
    example = importlib.import_module("train_distributed")
    return example.train(example.parse_arguments(list(map(str, arguments))), device)


def torchrun(processes, *arguments, before=()):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    done = subprocess.run(
        [*command, *before, EXAMPLES / "train_distributed.py", *map(str, arguments)],
        env={**os.environ, "GLOO_SOCKET_IFNAME": LOOPBACK, "NCCL_SOCKET_IFNAME": LOOPBACK},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("first, second", [("fsdp", "ddp"), ("ddp", "fsdp")])
def test_resuming_under_another_strategy_and_size(two_ranks, gloo_rank, tmp_path, first, second):
    (expected,) = gloo_rank(on_example, CPU, "--strategy", "ddp", "--steps", 4)
    common = (on_example, CPU, "--checkpoint", tmp_path, "--strategy")
    losses = two_ranks(*common, first, "--steps", 2)[0]
    losses += gloo_rank(*common, second, "--steps", 4)[0]
    assert losses == pytest.approx(expected, abs=1e-4) and losses[-1] < losses[0]


@pytest.mark.parametrize("optimizer", ["adam", "lamb"])
def test_on_a_gpu(nccl_rank, cuda, tmp_path, optimizer):
    common = (on_example, cuda, "--optimizer", optimizer)
    (expected,) = nccl_rank(*common, "--strategy", "ddp", "--steps", 20)
    losses = []
    for steps in (10, 20):
        losses += nccl_rank(*common, "--checkpoint", tmp_path, "--steps", steps)[0]
    assert losses == pytest.approx(expected, abs=0.02) and losses[-1] < losses[0] - 0.5


def test_launched_by_torchrun(real_device, tmp_path, monkeypatch):
    if real_device.type == "cpu":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    processes = 2 if real_device.type == "cpu" else 1
    output = torchrun(processes, "--steps", 3, "--checkpoint", tmp_path)
    assert f"fsdp on {processes} x {real_device.type}" in output
    assert float(re.search(r"step +3 +loss (\S+)", output)[1]) < 7.6
    assert (tmp_path / "step-3" / ".metadata").exists()


# Runs the script that follows it. From the save on, gloo's workers yield to the main thread.
WITH_LATE_WORKERS = """
import os, runpy, sys
from pathlib import Path
import torch.distributed.checkpoint as dcp

def save(*args, original=dcp.save, **kwargs):
    core = {min(os.sched_getaffinity(0))}
    for thread in Path("/proc/self/task").iterdir():
        os.sched_setaffinity(int(thread.name), core)
        if "gloo_runloop" in (thread / "comm").read_text():
            os.sched_setscheduler(int(thread.name), os.SCHED_IDLE, os.sched_param(0))
    return original(*args, **kwargs)

dcp.save = save
del sys.argv[0]
sys.path.insert(0, os.path.dirname(sys.argv[0]))
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's scheduler")
def test_it_exits_cleanly_though_a_worker_thread_is_late(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (tmp_path / "late.py").write_text(WITH_LATE_WORKERS)
    output = torchrun(1, "--steps", 1, "--checkpoint", tmp_path, before=[tmp_path / "late.py"])
    assert "saved in" in output
