"""Other projects, unmodified, give the same results with us as without. See `nox -s clients`."""

import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
import torch

pytestmark = [pytest.mark.slow, pytest.mark.no_launch]


@pytest.fixture
def both_ways(tmp_path):
    def run(program, device, *, uses, tolerance=1e-4):
        """Return the findings with us, having checked that each operation of `uses` was ours."""
        processes = {}
        for side in ("with", "without"):
            (tmp_path / side).mkdir()
            processes[side] = subprocess.Popen(
                [sys.executable, "-m", "tests.clients.run", program, str(device),
                 str(tmp_path / side), side],
                cwd=Path(__file__).parents[2], env={**os.environ, "HF_HUB_OFFLINE": "1"},
            )  # fmt: skip
        assert [process.wait() for process in processes.values()] == [0, 0]
        ours, theirs = (torch.load(tmp_path / side / "findings.pt") for side in processes)
        print(ours["paths"])
        for name, expected in theirs["values"].items():
            limit = max(tolerance, 8 * torch.finfo(expected.dtype).eps)
            scale = expected.abs().max().item()
            actual, message = ours["values"][name], f"{name}: {{}}".format
            torch.testing.assert_close(actual, expected, rtol=0, atol=limit * scale, msg=message)
        assert all(name.startswith("apex.") for name in ours["classes"])
        assert not any(name.startswith("apex.") for name in theirs["classes"])
        path = "kernel" if device.type == "cuda" else "pytorch"
        for operation in uses:
            assert list(ours["paths"].get(operation, ())) == [path], operation
        return ours

    return run


def needs(distribution):
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        pytest.skip(f"needs {distribution}: run nox -s clients")


def test_transformers_trainer(both_ways, real_device):
    needs("transformers")
    values = both_ways("trainer", real_device, uses=["adam"])["values"]
    torch.testing.assert_close(values["resumed"], values["weights"])


def test_transformers_t5(both_ways, real_device):
    if not needs("transformers").startswith("4."):
        pytest.skip("transformers 5 no longer looks for Apex")
    both_ways("t5", real_device, uses=["rms_norm"])


def test_transformers_fused_llamas(both_ways, real_device):
    needs("transformers")
    uses = ["rms_norm", "swiglu"] if real_device.type == "cuda" else []
    swapped = both_ways("llama", real_device, uses=uses)["swapped"]
    assert swapped == {"llama": 7, "mistral": 7, "qwen2": 7, "qwen3": 11, "olmo2": 11, "gemma": 7}


def test_timm_fast_norm(both_ways, real_device):
    needs("timm")
    both_ways("timm_norms", real_device, uses=["layer_norm", "rms_norm"])


def test_timm_optimizers(both_ways, cuda):
    needs("timm")
    both_ways("timm_optimizers", cuda, uses=["adam", "sgd", "lamb_moments", "novograd"])


def test_torchscale(both_ways, real_device):
    needs("torchscale")
    both_ways("torchscale_encoder", real_device, uses=["layer_norm"])


def test_deepspeed_zero(both_ways, real_device):
    needs("deepspeed")
    both_ways("zero", real_device, uses=["adam"])


def test_megatron(both_ways, cuda):
    needs("megatron-core")
    uses = ["adam", "layer_norm", "softmax", "weight_gradient_accumulation"]
    losses = both_ways("megatron_gpt", cuda, uses=uses, tolerance=0.02)["values"]["losses"]
    assert losses[7] < losses[0] - 1
    torch.testing.assert_close(losses[8:], losses[4:8], rtol=1e-2, atol=0)
