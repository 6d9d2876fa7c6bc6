import pytest
import torch

from apex._core import launches
from apex._core.compat import TORCH_VERSION
from apex._dense.products import cublaslt


@pytest.fixture
def needs_products():
    """Skips where PyTorch's CPU products lack a dtype, or accumulate in it."""

    def require(device, dtype):
        since = {torch.float16: (2, 2), torch.bfloat16: (2, 1)}.get(dtype, ())
        if device.type == "cpu" and since > TORCH_VERSION:
            pytest.skip(f"this PyTorch has no accurate {dtype} products on the CPU")

    return require


@pytest.fixture
def force(monkeypatch):
    def choose(forward, backward=None):
        launches.forget()
        monkeypatch.setenv("APEX_DENSE_FORWARD", forward)
        monkeypatch.setenv("APEX_DENSE_BACKWARD", backward or forward)

    return choose


@pytest.fixture
def epilogues(monkeypatch):
    """The activations and gradients that cuBLASLt has applied since the list was last cleared."""
    seen, plan = [], cublaslt.plan

    class Spy:
        def __init__(self, real, code):
            self.real, self.code, self.workspace_bytes = real, code, real.workspace_bytes

        def run(self, *args, **kwargs):
            self.real.run(*args, **kwargs)
            if self.code & (cublaslt.RELU | cublaslt.GELU | cublaslt.AUX):
                seen.append("gradient" if self.code == cublaslt.DGELU else "activation")

    def spy(*fields):
        real = plan(*fields)
        return real and Spy(real, cublaslt.Problem(*fields).epilogue)

    monkeypatch.setattr(cublaslt, "plan", spy)
    return seen
