"""Packed attention against each sequence's formula in fp64."""

from itertools import accumulate
from types import SimpleNamespace

import pytest
import torch

import fmhalib
from apex.contrib.fmha import FMHAFun
from apex.contrib.fmha.fmha import FMHA
from tests.attention.checking import assert_matches, formula, randn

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

    assert_matches(FMHAFun.apply(qkv, bounds, 0.5, max(lengths), False, tail > 0), reference, [qkv])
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
    config = SimpleNamespace(attention_probs_dropout_prob=0, num_attention_heads=2, hidden_size=32)
    y = FMHA(config)(qkv.flatten(1), bounds, 6)
    out, saved = fmhalib.fwd_nl(qkv, bounds, 0.0, 6, True, None)
    assert torch.equal(out.flatten(1), y)
    dqkv = fmhalib.bwd(out, qkv, saved, bounds, 0.0, 6)[0]
    torch.testing.assert_close(dqkv, torch.autograd.grad(y, qkv, y)[0])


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
    for name, bad in (("qkv", (qkv[:, :2], bounds)), ("cu_seqlens", (qkv, bounds + 1))):
        with pytest.raises(RuntimeError, match=f"{name} must"):
            FMHAFun.apply(*bad, 0.0, 6, True, False)
    with pytest.raises(ValueError, match="dropout"):
        FMHAFun.apply(qkv, bounds, -0.1, 6, True, False)
    config = SimpleNamespace(attention_probs_dropout_prob=0, num_attention_heads=2, hidden_size=32)
    with pytest.raises(RuntimeError, match="qkv must"):
        FMHA(config)(qkv.transpose(0, 1), bounds, 6)
