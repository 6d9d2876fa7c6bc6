"""Tensors beyond 32-bit offsets, peak memory, and a second GPU."""

import pytest
import torch

import fused_rotary_positional_embedding as rotary
import scaled_masked_softmax_cuda as masked
import scaled_upper_triang_masked_softmax_cuda as causal
from apex.contrib.xentropy import fused_cross_entropy, fused_linear_cross_entropy
from tests.support.numerics import assert_accurate
from tests.transformer import oracle
from tests.transformer.oracle import BF16, leaf, with_gradient
from tests.transformer.test_graphs import FUNCTIONS, train


@pytest.mark.large
def test_cross_entropy_beyond_2_to_the_32(cuda):
    x = torch.randn(86000, 50257, device=cuda, dtype=BF16)
    labels, dy = torch.randint(50257, (len(x),), device=cuda), torch.rand(len(x), device=cuda)
    found = with_gradient(
        lambda x: fused_cross_entropy(x, labels, reduction="none", dtype=dy.dtype), x, dy
    )
    for rows in (slice(0, 9), slice(42725, 42735), slice(-9, None)):
        expected = with_gradient(
            lambda x, y=labels[rows]: oracle.cross_entropy(x, y, reduction="none"),
            x[rows].double(),
            dy[rows],
        )
        for ours, wanted in zip(found, expected):
            assert_accurate(ours[rows], wanted)


@pytest.mark.large
def test_softmax_beyond_2_to_the_32(cuda):
    x = torch.randn(1030, 2048, 2048, device=cuda, dtype=BF16)
    mask = torch.rand(1, 1, 2048, 2048, device=cuda) < 0.3
    assert_accurate(
        masked.forward(x[None], mask, 0.5)[:, -1:], oracle.softmax(x[None, -1:], 0.5, mask)
    )
    y = causal.forward(x, 0.5)
    assert_accurate(y[-1:], oracle.softmax(x[-1:], 0.5, causal=True))
    assert torch.equal(causal.backward(x, y, 0.5)[-1:], causal.backward(x[-1:], y[-1:], 0.5))


@pytest.mark.large
def test_rotary_beyond_2_to_the_32(cuda):
    x = torch.randn(33000, 32, 32, 128, device=cuda, dtype=BF16)
    freqs = torch.randn(len(x), 1, 1, 128, device=cuda)
    y = rotary.forward(x, freqs, True)
    assert_accurate(y[-2:], oracle.rotary_by_angles(x[-2:], freqs[-2:]))


def test_linear_cross_entropy_never_holds_the_logits(cuda):
    x, weight = (leaf(torch.randn(n, 64, device=cuda, dtype=BF16)) for n in (32768, 50304))
    labels = torch.randint(50304, (len(x),), device=cuda)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    fused_linear_cross_entropy(x, weight, labels).backward()
    assert torch.cuda.max_memory_allocated() - before < 2 * len(x) * len(weight) / 5


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_tensors_device_decides(cuda, name):
    function, make = FUNCTIONS[name]
    args = make(8, cuda)
    moved = [arg.detach().to("cuda:1").requires_grad_(arg.requires_grad) for arg in args]
    torch.testing.assert_close(train(function, moved), train(function, args), check_device=False)
