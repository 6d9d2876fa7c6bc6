"""Packed attention against each sequence's formula in fp64."""

from itertools import accumulate
from types import SimpleNamespace

import pytest
import torch

import fmhalib
from apex.contrib.fmha import FMHAFun
from apex.contrib.fmha.fmha import FMHA
from tests.attention.checking import assert_matches, formula, randn
from tests.support.refusals import assert_refused_on_gpu

pytestmark = pytest.mark.no_launch
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])


def inputs(device, dtype, lengths, tail=0, channels=16):
    bounds = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
    return randn(device, dtype, sum(lengths) + tail, 3, 2, channels), bounds


def by_hand(dout, qkv, bounds, p, generator=None, is_training=True):
    out, saved = fmhalib.fwd(qkv, bounds, p, 600, is_training, False, True, generator)
    assert saved.numel() <= qkv.numel()
    dqkv, _ = fmhalib.bwd(dout, qkv, saved, bounds, p, 600, True)
    torch.testing.assert_close(fmhalib.bwd_nl(dout, qkv, saved, bounds, p, 600, True)[0], dqkv)
    return out, dqkv


@DTYPES
@pytest.mark.parametrize(
    ("lengths", "tail", "channels"), [([3], 0, 64), ([5, 0, 1, 9, 2], 3, 16), ([530, 7], 0, 6)]
)
def test_results_and_gradients(real_device, dtype, lengths, tail, channels):
    qkv, bounds = inputs(real_device, dtype, lengths, tail, channels)

    def reference(qkv):
        *parts, rest = qkv.split([*lengths, tail])
        results = [formula(*part.permute(1, 2, 0, 3)).transpose(0, 1) for part in parts]
        return torch.cat([*results, 0 * rest[:, 0]])

    assert_matches(FMHAFun.apply(qkv, bounds, 0.5, max(lengths), False, False), reference, [qkv])
    out = FMHAFun.apply(qkv, bounds, 0.0, 600, True, True)
    dout = torch.randn_like(out)
    expected = (out, *torch.autograd.grad(out, qkv, dout))
    torch.testing.assert_close(by_hand(dout, qkv, bounds, 0.5, is_training=False), expected)


@DTYPES
@pytest.mark.parametrize("own_generator", [False, True])
def test_backward_drops_what_forward_did(real_device, dtype, own_generator):
    """With v and dout the identity, the result is the dropped weights, and dv their transpose."""
    qkv, bounds = inputs(real_device, dtype, [16, 16, 16])
    dout = torch.eye(16).repeat(3, 1)[:, None].expand(48, 2, 16).to(qkv)
    qkv.data[:, 2] = dout
    generator = torch.Generator(real_device).manual_seed(1) if own_generator else None
    out, dqkv = by_hand(dout, qkv, bounds, 0.5, generator)
    assert 0.4 < (out == 0).float().mean() < 0.6
    dropped = dqkv[:, 2].reshape(3, 16, 2, 16).transpose(1, 3).reshape(out.shape)
    torch.testing.assert_close(dropped, out, rtol=0.03, atol=0)
    assert not torch.equal(by_hand(dout, qkv, bounds, 0.5, generator)[0], out)
    if own_generator:
        assert torch.equal(by_hand(dout, qkv, bounds, 0.5, generator.manual_seed(1))[0], out)


def test_the_module_and_the_old_calls(real_device):
    qkv, bounds = inputs(real_device, torch.bfloat16, [4, 6])
    config = SimpleNamespace(attention_probs_dropout_prob=1, num_attention_heads=2, hidden_size=32)
    assert not FMHA(config)(qkv.flatten(1), bounds, 6).any()
    y = FMHA(config).eval()(qkv.flatten(1), bounds, 6)
    out, saved = fmhalib.fwd_nl(qkv, bounds, 0.0, 6, True, None)
    assert torch.equal(out.flatten(1), y)
    dqkv = fmhalib.bwd(out, qkv, saved, bounds, 0.0, 6)[0]
    torch.testing.assert_close(dqkv, torch.autograd.grad(y, qkv, y)[0])


def check_unused_rows(device, dtype):
    qkv, bounds = inputs(device, dtype, [4, 6], tail=5)
    out = FMHAFun.apply(qkv, bounds, 0.0, 6, True, False)
    dout = torch.randn_like(out)
    expected = (out, *torch.autograd.grad(out, qkv, dout))
    assert all(x[:10].all() and not x[10:].any() for x in expected)
    found, saved = fmhalib.fwd(qkv, bounds, 0.0, 6, True, None)
    dqkv, _ = fmhalib.bwd(dout.view(3, 5, 2, 16), qkv, saved, bounds, 0.0, 6)
    torch.testing.assert_close((found, dqkv), expected)


@DTYPES
def test_unused_rows_are_zeros_and_dout_may_have_a_batch(device, dtype):
    check_unused_rows(device, dtype)


def test_the_same_where_flash_attention_leaves_them_unwritten(host_device, flash):
    check_unused_rows(host_device, torch.bfloat16)
    assert len(flash) == 2


@pytest.mark.parametrize("values", [[0, 6, 11], [1, 4, 10], [0, 5, 4], [0, 3, 10], [0, 2**32 + 4]])
def test_bad_lengths_never_reach_flash_attention(host_device, flash, values):
    qkv, bounds = inputs(host_device, torch.bfloat16, [4, 6])
    saved = fmhalib.fwd(qkv, bounds, 0.0, 6, True, None)[1]
    for call in (
        lambda bad: FMHAFun.apply(qkv, bad, 0.0, 6, True, False),
        lambda bad: fmhalib.fwd(qkv, bad, 0.0, 6, True, None),
        lambda bad: fmhalib.bwd(qkv[:, 0], qkv, saved, bad, 0.0, 6),
    ):
        with pytest.raises(RuntimeError, match=r"cu_seqlens.* must be from"):
            call(torch.tensor(values))
    assert len(flash) == 1


def exceed_the_tokens(device):
    qkv, bounds = inputs(device, torch.bfloat16, [4, 6])
    FMHAFun.apply(qkv[:9], bounds, 0.0, 6, True, False)


def test_a_gpu_refuses_them_too(cuda):
    name = "each of cu_seqlens, given the one before it and the longest length,"
    assert_refused_on_gpu(f"{name} must be from 4 to 9, got 10", exceed_the_tokens)


def test_autocast_changes_nothing(real_device):
    """Backward runs outside it, and must repeat what forward did."""
    qkv, bounds = inputs(real_device, torch.float32, [4, 6])
    expected = fmhalib.fwd(qkv, bounds, 0.0, 6, True, None)[0]
    with torch.autocast(real_device.type, torch.bfloat16):
        found = fmhalib.fwd(qkv, bounds, 0.0, 6, True, None)[0]
    assert torch.equal(found, expected) and not found.requires_grad
    with torch.inference_mode():
        torch.testing.assert_close(fmhalib.fwd(qkv.clone(), bounds, 0.0, 6, False, None)[0], found)


def test_bad_arguments():
    qkv, bounds = inputs("cpu", torch.float32, [4, 6])
    with pytest.raises(RuntimeError, match="qkv must"):
        FMHAFun.apply(qkv[:, :2], bounds, 0.0, 6, True, False)
    with pytest.raises(ValueError, match="dropout"):
        FMHAFun.apply(qkv, bounds, -0.1, 6, True, False)
    config = SimpleNamespace(attention_probs_dropout_prob=0, num_attention_heads=2, hidden_size=32)
    with pytest.raises(RuntimeError, match="qkv must"):
        FMHA(config)(qkv.transpose(0, 1), bounds, 6)
