"""What is skipped and what is kept: frozen tensors, and recomputed activations."""

import itertools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from apex._core.compat import TORCH_VERSION
from tests.dense.oracle import build, check, draw, every_block

pytestmark = pytest.mark.no_launch


class Products(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__.split(".")[0] in ("mm", "addmm", "addmm_")
        return function(*args, **(kwargs or {}))


@every_block
def test_every_subset_of_gradients(device, kind):
    module = build(kind, device, sizes=(8, 8, 8))
    x = draw(module, 3)
    leaves = [x, *module.parameters()]
    for needs in itertools.product((False, True), repeat=len(leaves)):
        if sum(needs) in (1, 2, len(leaves) - 1):
            for leaf, needed in zip(leaves, needs):
                leaf.requires_grad_(needed)
            check(module, x)


@pytest.mark.skipif(TORCH_VERSION < (2, 0), reason="needs dispatch modes")
@pytest.mark.parametrize(
    "kind, trained, products",
    [
        ("dense", "x", 1),
        ("dense", "weight bias", 1),
        ("gelu", "x", 2),
        ("gelu", "weight2", 1),
        ("gelu", "bias1 bias2", 1),
        ("relu", "weight_1", 2),
        ("swiglu", "x", 3),
        ("swiglu", "down_proj.weight", 1),
    ],
)
def test_frozen_tensors_skip_their_products(device, kind, trained, products):
    module = build(kind, device)
    x = draw(module, 3)
    for name, tensor in [("x", x), *module.named_parameters()]:
        tensor.requires_grad_(name in trained.split())
    loss = module(x).sum()
    with Products() as seen:
        loss.backward()
    assert seen.count == products


def hidden_tensors_kept(module):
    kept = set()

    def pack(tensor):
        if tensor.shape == (3, 40):
            kept.add(tensor.data_ptr())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        module(draw(module, 3))
    return len(kept)


@pytest.mark.parametrize("kind, kept", [("gelu", 1), ("swiglu", 2)])
def test_recompute_or_frozen_weights_keep_one_tensor_less(kernel_device, kind, kept):
    assert hidden_tensors_kept(build(kind, kernel_device)) == kept + 1
    assert hidden_tensors_kept(build(kind, kernel_device).requires_grad_(False)) == kept
    assert hidden_tensors_kept(build(f"{kind}-recompute", kernel_device)) == kept


def test_recompute_saves_memory_on_the_cpu_too():
    assert hidden_tensors_kept(build("gelu-recompute", "cpu")) == 1
