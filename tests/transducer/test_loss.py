"""The transducer loss against its formula and torchaudio."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import transducer_loss_cuda
from apex.contrib.transducer import TransducerLoss
from tests.support.numerics import FLOAT_DTYPES, LAYOUTS, assert_accurate
from tests.transducer import oracle


def batch(device, f_len, y_len, classes, dtype=torch.float32, integers=torch.int32):
    x = 2 * torch.randn(len(f_len), max(f_len), max(y_len) + 1, classes, device=device)
    label = torch.randint(classes, (len(f_len), max(y_len)), device=device, dtype=integers)
    return (x.to(dtype), label, *oracle.lengths(device, f_len, y_len, dtype=integers))


def assert_right(found, exact, ulps=None):
    """A log-probability near 0 is a difference of logits, and has their absolute error."""
    assert_accurate(found, exact, exact + 1e-6, ulps=ulps)


def check(x, label, f_len, y_len, blank=0, packed=False, layout="contiguous", **keywords):
    dloss = torch.linspace(-2, 1, len(x)).to(x)
    losses, dx, alpha, beta = oracle.loss(x, label, f_len, y_len, blank, dloss)
    cells = oracle.inside(f_len, y_len + 1, *x.shape[1:3])
    leaf = x[cells] if packed else x.masked_fill(~cells[..., None], math.nan)
    leaf, label, f_len, y_len = map(LAYOUTS[layout], (leaf, label, f_len, y_len))
    module, sums = TransducerLoss(packed_input=packed, **keywords), []
    packing = oracle.offsets(f_len, y_len + 1), f_len.max()
    found = module(leaf.requires_grad_(), label, f_len, y_len, blank, *packing, sums)
    assert found.dtype == x.dtype
    assert_right(found, losses)
    assert_right(sums[0][cells], alpha[cells])
    assert_right(sums[1][cells], beta[cells])
    # A probability is the exponential of sums that are as large as the loss.
    ulps = 32 + 8 * losses.max().item()
    (gradient,) = torch.autograd.grad(found, leaf, dloss)
    assert_right(gradient, dx[cells] if packed else dx, ulps)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_formula(device, dtype, packed):
    check(*batch(device, [7, 12, 1], [5, 2, 0], 29, dtype), blank=28, packed=packed)


@given(
    sizes=st.lists(st.tuples(st.integers(1, 11), st.integers(0, 19)), min_size=1, max_size=3),
    classes=st.sampled_from([2, 3, 8, 33, 520]),
    packed=st.booleans(),
    layout=st.sampled_from(sorted(LAYOUTS)),
    integers=st.sampled_from([torch.int32, torch.int64]),
    fused=st.booleans(),
    opt=st.integers(0, 1),
)
def test_any_batch(device, sizes, classes, packed, layout, integers, fused, opt):
    inputs = batch(device, *zip(*sizes), classes, integers=integers)
    check(*inputs, classes // 2, packed, layout, fuse_softmax_backward=fused, opt=opt)


def test_more_steps_than_a_block_has_threads(device):
    check(*batch(device, [3, 2], [270, 256], 4))


def test_long_rows(device):
    check(*batch(device, [2, 3], [2, 1], 2501, torch.bfloat16), blank=2500)


@pytest.mark.no_launch
def test_fp64(device):
    check(*batch(device, [4, 3], [2, 3], 5, torch.float64), packed=True)


def test_classes_of_probability_zero(device):
    x, label, f_len, y_len = batch(device, [5, 4], [3, 2], 6)
    x[..., 5] = x[:, 1, 0, 1:] = -math.inf
    check(x, label % 4 + 1, f_len, y_len)
    assert TransducerLoss()(x, label * 0 + 5, f_len, y_len, 0).tolist() == [math.inf] * 2


def test_autocast_gives_fp32(device):
    x, *rest = batch(device, [5], [3], 8, torch.bfloat16)
    with torch.autocast(device.type, torch.bfloat16):
        found = TransducerLoss()(x, *rest, 0)
    assert found.dtype == torch.float32
    assert_accurate(found, oracle.loss(x, *rest, 0, found)[0])


def test_torchaudio_agrees(real_device):
    functional = pytest.importorskip("torchaudio.functional")
    x, label, f_len, y_len = batch(real_device, [40, 33, 9], [17, 20, 4], 64)
    arguments = (x.requires_grad_(), label % 63, f_len, y_len, 63)
    ours, theirs = TransducerLoss()(*arguments), functional.rnnt_loss(*arguments, reduction="none")
    torch.testing.assert_close(ours, theirs)
    gradients = [torch.autograd.grad(losses.sum(), x)[0] for losses in (ours, theirs)]
    torch.testing.assert_close(*gradients, rtol=0, atol=5e-4)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("label", 6),
        ("label", -1),
        ("label", 2**32),
        ("f_len", 6),
        ("f_len", 0),
        ("y_len", 4),
        ("y_len", -1),
    ],
)
def test_a_wrong_length_or_label_is_refused(host_device, name, value, packed):
    x, label, f_len, y_len = batch(host_device, [5, 4], [3, 2], 6, integers=torch.int64)
    cells, ends = oracle.inside(f_len, y_len + 1, 5, 4), oracle.offsets(f_len, y_len + 1)
    label[1, 2] = -7  # It is padding, which may hold anything.
    inputs = (x[cells] if packed else x, label, f_len, y_len, 0, ends, 5)
    assert TransducerLoss(packed_input=packed)(*inputs).isfinite().all()
    {"label": label[0], "f_len": f_len, "y_len": y_len}[name][0] = value
    with pytest.raises(RuntimeError, match=f"^{name} must be from . to ., got {value}$"):
        TransducerLoss(packed_input=packed)(*inputs)


@pytest.mark.parametrize("ends", [[15, 27], [20, 31], [-5, 7], [2**40, 2**40 + 12], [40, 20]])
def test_wrong_offsets_are_refused(host_device, ends):
    _, label, f_len, y_len = batch(host_device, [5, 4], [3, 2], 6)
    loss = TransducerLoss(packed_input=True)
    with pytest.raises(RuntimeError, match=r"batch_offset.* must be from 0 to (0|32), got"):
        loss(torch.randn(32, 6), label, f_len, y_len, 0, torch.tensor(ends), 5)


def test_rows_after_the_last_utterance_get_no_gradient(device):
    _, label, f_len, y_len = batch(device, [5, 4], [3, 2], 6)
    x = torch.randn(150, 6, device=device, requires_grad=True)
    ends = oracle.offsets(f_len, y_len + 1)
    TransducerLoss(packed_input=True)(x, label, f_len, y_len, 0, ends, 5).sum().backward()
    assert x.grad[:32].any(1).all() and not x.grad[32:].any()


@pytest.mark.no_launch
def test_bad_arguments(device):
    x, label, f_len, y_len = batch(device, [5, 4], [3, 2], 6)
    for blank in (-1, 6):
        with pytest.raises(RuntimeError, match="blank_idx must be between 0 and 5"):
            TransducerLoss()(x, label, f_len, y_len, blank)
    with pytest.raises(RuntimeError, match=r"label must be integers of shape \(2, 3\)"):
        TransducerLoss()(x, label[:, :2], f_len, y_len, 0)
    with pytest.raises(RuntimeError, match="f_len must be integers"):
        TransducerLoss()(x, label, f_len.float(), y_len, 0)
    with pytest.raises(ValueError, match="needs both batch_offset and max_f_len"):
        TransducerLoss(packed_input=True)(x.flatten(0, 2), label, f_len, y_len, 0)
    assert TransducerLoss()(x[:0], label[:0], f_len[:0], y_len[:0], 0).shape == (0,)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_low_level_module(device, fused, packed):
    x, label, f_len, y_len = batch(device, [5, 4], [3, 2], 6)
    dloss = torch.tensor([0.5, -2.0], device=device)
    losses, dx, _, _ = oracle.loss(x, label, f_len, y_len, 1, dloss)
    cells = oracle.inside(f_len, y_len + 1, 5, 4)
    x, dx = (x[cells], dx[cells]) if packed else (x, dx)
    log_p = x.requires_grad_().log_softmax(-1)
    common = (oracle.offsets(f_len, y_len + 1) if packed else torch.empty(0), 5, 1, 1)
    alpha, beta, found = transducer_loss_cuda.forward(log_p, label, f_len, y_len, *common, packed)
    gradient = transducer_loss_cuda.backward(
        log_p, dloss, alpha, beta, f_len, y_len, label, *common, fused, packed
    )
    assert_accurate(found, losses)
    assert not found.requires_grad and not gradient.requires_grad
    if not fused:
        assert ((gradient != 0).sum(-1) <= 2).all()
        (gradient,) = torch.autograd.grad(log_p, x, gradient)
    assert_accurate(gradient, dx, ulps=200)


def test_the_low_level_backward_takes_a_loss_scale_that_fp16_cannot_hold(device):
    x, label, f_len, y_len = batch(device, [1], [0], 2, torch.float16)
    log_p, common = torch.full_like(x, 0.5).float().log().half(), (torch.empty(0), 1, 0, 1)
    sums = transducer_loss_cuda.forward(log_p, label, f_len, y_len, *common, False)[:2]
    dloss = torch.tensor([2.0**16], device=device)
    dx = transducer_loss_cuda.backward(
        log_p, dloss, *sums, f_len, y_len, label, *common, True, False
    )
    assert dx.flatten().tolist() == pytest.approx([-(2**15), 2**15], rel=2e-3)


@pytest.mark.slow
def test_more_than_two_billion_logits(cuda):
    x, label, f_len, y_len = batch(cuda, [30], [9], 1024, torch.bfloat16)
    count = 2**31 // x.numel() + 2
    many = [t.expand(count, *t.shape[1:]).contiguous() for t in (x, label, f_len, y_len)]
    losses = TransducerLoss()(many[0].requires_grad_(), *many[1:], 0)
    losses.sum().backward()
    assert losses[-1] == losses[0] and torch.equal(many[0].grad[-1], many[0].grad[0])
