"""Checkpointing repeats no product that backward does not read."""

import pytest
import torch
from torch.utils import checkpoint

from apex._core.compat import TORCH_VERSION
from apex._dense.products import cublaslt
from tests.dense.oracle import build, check, draw
from tests.dense.test_functions import FUNCTIONS, Block
from tests.dense.test_program import StandIn, planned  # noqa: F401

pytestmark = [
    pytest.mark.no_launch,
    pytest.mark.skipif(TORCH_VERSION < (2, 1), reason="needs a recomputation that stops early"),
]
BF16 = torch.bfloat16
KINDS = ["dense", "gelu", "gelu-recompute", "swiglu", "swiglu-recompute", "lora", "lora mlp"]


def make(kind, device):
    return (Block if kind in FUNCTIONS else build)(kind, device)


def checkpointed(function):
    return lambda x: checkpoint.checkpoint(function, x, use_reentrant=False)


@pytest.fixture
def products(monkeypatch, force):
    """Counts the matrix products of a call, whether PyTorch or cuBLASLt runs them."""
    force("plain")
    runs, run = [], cublaslt.Plan.run
    monkeypatch.setattr(cublaslt.Plan, "run", lambda *args: runs.append(run(*args)))

    def count(function):
        runs.clear()
        with torch.autograd.profiler.profile() as profile:
            function()
        names = [event.name for event in profile.function_events]
        return len(runs) + sum(
            name in ("aten::mm", "aten::addmm", "aten::addmm_") for name in names
        )

    return count


@pytest.mark.parametrize("kind", KINDS)
def test_the_last_product_is_not_repeated(kernel_device, products, kind):
    module = make(kind, kernel_device)
    x = draw(module, 1, 5)
    forward, backward = products(lambda: module(x)), products(module(x).sum().backward)
    last = 2 if "lora" in kind else 1
    for _ in range(2):
        assert products(checkpointed(module)(x).sum().backward) == forward + backward - last


@pytest.mark.parametrize("kind", ["gelu-recompute", "swiglu-recompute"])
def test_nor_by_the_blocks_that_are_one_node_on_a_cpu(products, kind):
    module = make(kind, "cpu")
    x = draw(module, 5)
    forward, backward = products(lambda: module(x)), products(module(x).sum().backward)
    assert products(checkpointed(module)(x).sum().backward) == forward + backward - 1


@pytest.mark.parametrize("kind", [*KINDS, "relu", "none"])
@pytest.mark.parametrize("autocast", [False, True])
def test_gradients_are_right_whether_or_not_the_result_is_read(device, kind, autocast):
    module = make(kind, device)
    block = torch.autocast(device.type, BF16, enabled=autocast)(module)
    x = draw(module, 2, 5, dtype=BF16 if autocast else None)
    check(module, x, checkpointed(block))

    def squared(x):
        return block(x).square()

    leaves = [x, *module.parameters()]
    found, expected = (
        torch.autograd.grad(call(x).sum(), leaves) for call in (checkpointed(squared), squared)
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_late_refusal_of_the_last_product(planned, monkeypatch):  # noqa: F811
    kind = StandIn if planned.type == "cpu" else cublaslt.Plan
    run = kind.run
    module = make("gelu", planned)
    x = draw(module, 8)
    (expected,) = torch.autograd.grad(module(x).square().sum(), x)
    loss, count = checkpointed(lambda x: module(x).square())(x).sum(), iter(range(9))

    def refuse_the_second(*args):
        if next(count) == 1:
            raise cublaslt.NoAlgorithm
        run(*args)

    monkeypatch.setattr(kind, "run", refuse_the_second)
    torch.testing.assert_close(torch.autograd.grad(loss, x)[0], expected, rtol=1e-3, atol=1e-3)
