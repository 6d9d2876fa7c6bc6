import pytest
import torch

from apex._core.compat import TORCH_VERSION
from apex._dense import prepared


@pytest.fixture(autouse=True)
def without_plans():
    prepared.blocks.clear()
    yield
    prepared.blocks.clear()


@pytest.fixture
def needs_products():
    """Skips where PyTorch's CPU products lack a dtype, or accumulate in it."""

    def require(device, dtype):
        since = {torch.float16: (2, 2), torch.bfloat16: (2, 0)}.get(dtype, ())
        if device.type == "cpu" and since > TORCH_VERSION:
            pytest.skip(f"this PyTorch has no accurate {dtype} products on the CPU")

    return require


@pytest.fixture
def force(monkeypatch):
    def choose(forward, backward=None):
        prepared.blocks.clear()
        monkeypatch.setenv("APEX_DENSE_FORWARD", forward)
        monkeypatch.setenv("APEX_DENSE_BACKWARD", backward or forward)

    return choose
