"""The fused linear cross entropy."""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from apex._core import compat
from apex._transformer.linear_cross_entropy import plans
from apex.contrib.xentropy import (
    FusedLinearCrossEntropyLoss,
    fused_linear_cross_entropy,
    fused_linear_log_probs,
)
from tests.support.numerics import LAYOUTS, assert_accurate
from tests.transformer.oracle import BF16, F16, F32, exact, labels_for, leaf

needs_fp16_products = pytest.mark.skipif(
    compat.TORCH_VERSION < (2, 2), reason="PyTorch cannot multiply fp16 matrices on the CPU"
)


def layer(device, shape=(13,), width=16, classes=203, dtype=F32):
    x = torch.randn(*shape, width, device=device)
    weight = torch.randn(classes, width, device=device) * width**-0.5
    tensors = [leaf(t.to(dtype)) for t in (x, weight, torch.randn(classes, device=device))]
    return tensors, labels_for(shape, classes, device)


def unfused_logits(x, weight, bias, logit_scale=1.0, softcap=None):
    logits = functional.linear(x, weight, bias) * logit_scale
    logits = logits.to(torch.promote_types(logits.dtype, F32))
    return logits if softcap is None else torch.tanh(logits / softcap) * softcap


def unfused(x, weight, labels, bias=None, class_weight=None, max_targets=None, **options):
    changes = {name: options.pop(name) for name in ("logit_scale", "softcap") if name in options}
    logits = unfused_logits(x, weight, bias, **changes).reshape(-1, len(weight))
    class_weight = None if class_weight is None else class_weight.to(logits.dtype)
    losses = functional.cross_entropy(logits, labels.reshape(-1), class_weight, **options)
    return losses.view(labels.shape) if losses.dim() else losses


def results(function, tensors, labels, dy, **options):
    x, weight, bias = tensors
    loss = function(x, weight, labels, bias, **options)
    leaves = [t for t in tensors if t is not None and t.requires_grad]
    return [loss, *torch.autograd.grad(loss, leaves, dy.to(loss.dtype))]


def check(tensors, labels, chunk_size=4, autocast=None, scale=1.7, **options):
    shape = labels.shape if options.get("reduction") == "none" else ()
    dy = scale * (0.5 + torch.rand(shape, device=labels.device))
    wide = [None if t is None else exact(t).requires_grad_(t.requires_grad) for t in tensors]
    expected = results(unfused, wide, labels, dy, **options)
    with torch.autocast(labels.device.type, autocast, enabled=autocast is not None):
        peer = results(unfused, tensors, labels, dy, **options)
        ours = results(
            fused_linear_cross_entropy, tensors, labels, dy, chunk_size=chunk_size, **options
        )
    assert [t.dtype for t in ours] == [t.dtype for t in peer]
    # Chunks add roundings of their own: allow one of the largest element for each.
    narrow = autocast or tensors[0].dtype
    ulps = 16 + torch.finfo(narrow).eps / torch.finfo(F32).eps
    if narrow is BF16 and not labels.is_cuda and compat.TORCH_VERSION < (2, 1):
        ulps *= 2  # There a product of one row, such as a last chunk, is far less accurate.
    assert_accurate(ours[0], expected[0], peer[0], ulps=16 + ulps / 16)
    for found, wanted, other in list(zip(ours, expected, peer))[1:]:
        assert_accurate(found, wanted, other, ulps=ulps)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("weighted", [False, True])
def test_options(device, reduction, smoothing, weighted):
    class_weight = torch.rand(203, device=device) if weighted else None
    options = {"reduction": reduction, "label_smoothing": smoothing, "class_weight": class_weight}
    check(*layer(device, (3, 5)), **options)


@pytest.mark.parametrize(
    ("classes", "dtype"),
    [
        pytest.param(1000, F16, marks=needs_fp16_products),
        (50257, BF16),
        (128256, BF16),
        (70001, F32),
    ],
)
def test_large_vocabularies(device, classes, dtype):
    # No chunk has one row: on some CPUs, PyTorch's product of so long a row errs 8 times as much.
    check(*layer(device, (6,), 8, classes, dtype))


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize(("scale", "softcap"), [(0.25, None), (-3.0, 2.0), (1.0, 30.0)])
def test_scale_and_soft_cap(device, reduction, scale, softcap):
    tensors, labels = layer(device)
    options = {"reduction": reduction, "logit_scale": scale, "softcap": softcap}
    check(tensors, labels, **options)
    check([*tensors[:2], None], labels, **options)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("counted", [1, 128, 129])
def test_ignored_tokens_are_skipped(device, reduction, counted):
    tensors, labels = layer(device, (3, 100), 8, 24)
    labels.clamp_(min=0).view(-1)[torch.randperm(300)[counted:]] = -100
    check(tensors, labels, None, reduction=reduction, max_targets=counted)


@pytest.mark.skipif(compat.TORCH_VERSION < (2, 4), reason="needs FlopCounterMode")
def test_skipping_spares_products_and_never_drops_a_target():
    from torch.utils.flop_counter import FlopCounterMode

    (x, weight, _), labels = layer(torch.device("cpu"), (512,))
    labels.clamp_(min=0)[129:] = -100
    with FlopCounterMode(display=False) as counter:
        assert fused_linear_cross_entropy(x, weight, labels, max_targets=129).isfinite()
    assert counter.get_total_flops() == 2 * 256 * weight.numel()
    with pytest.raises(RuntimeError, match="given max_targets, must be from 0 to 128, got 129"):
        fused_linear_cross_entropy(x, weight, labels, max_targets=128)


@pytest.mark.parametrize("softcap", [None, 3.0])
@pytest.mark.parametrize(("tokens", "classes"), [(100, 24), (2, 9001)])
def test_log_probabilities(device, softcap, tokens, classes):
    tensors, labels = layer(device, (2, tokens), 8, classes)
    tensors[2].data[5] = -math.inf if softcap is None else -50
    wide = [exact(t) for t in tensors]
    scores = (unfused_logits(*wide, 2.0, softcap) / 0.7).log_softmax(-1)
    labels[1], labels[:, 40:] = scores[1].argmax(-1), -100
    kept, classes = labels != -100, labels.masked_fill_(labels == 5, 6).clamp(min=0)
    options = {"logit_scale": 2.0, "softcap": softcap, "temperature": 0.7, "max_targets": 80}
    found, entropies, hits = fused_linear_log_probs(
        *tensors[:2], labels, tensors[2], return_metrics=True, **options
    )
    expected = scores.gather(-1, classes[..., None])[..., 0] * kept
    dy = torch.randn_like(found)
    pairs = zip(torch.autograd.grad(found, tensors, dy), torch.autograd.grad(expected, wide, dy))
    for ours, wanted in ((found, expected), *pairs):
        assert_accurate(ours, wanted, ulps=32)
    assert_accurate(entropies, torch.special.entr(scores.exp()).sum(-1) * kept, ulps=32)
    assert torch.equal(hits, scores.argmax(-1) == labels) and not entropies.requires_grad
    assert torch.equal(fused_linear_log_probs(*tensors[:2], labels, tensors[2], **options), found)


def test_any_shape_layout_and_chunk(device):
    @given(
        st.integers(3, 12),
        st.integers(1, 24),
        st.integers(2, 700),
        st.sampled_from([None, 1, 5, 1000]),
        st.sampled_from(sorted(LAYOUTS)),
    )
    def run(rows, width, classes, chunk_size, layout):
        tensors, labels = layer(device, (rows,), width, classes)
        check([leaf(LAYOUTS[layout](t)) for t in tensors], LAYOUTS[layout](labels), chunk_size)

    run()


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_any_frozen_part(device, reduction):
    tensors, labels = layer(device, classes=208)
    for wanted in list(itertools.product((True, False), repeat=3))[:-1]:
        check([t.requires_grad_(w) for t, w in zip(tensors, wanted)], labels, reduction=reduction)
    check([leaf(tensors[0]), leaf(tensors[1]), None], labels, reduction=reduction)
    with torch.no_grad():
        x, weight, bias = tensors
        ours = FusedLinearCrossEntropyLoss(reduction=reduction)(x, weight, labels, bias)
        torch.testing.assert_close(ours, unfused(x, weight, labels, bias, reduction=reduction))


@pytest.mark.parametrize("dtype", [BF16, pytest.param(F16, marks=needs_fp16_products)])
@pytest.mark.parametrize("narrow_input", [False, True])
def test_autocast_with_an_fp32_weight(device, dtype, narrow_input):
    (x, weight, bias), labels = layer(device)
    check([leaf(x.to(dtype)) if narrow_input else x, weight, bias], labels, autocast=dtype)


@needs_fp16_products
def test_fp16_takes_a_loss_scale_beyond_its_range(device):
    check(*layer(device, (64,), dtype=F16), chunk_size=16, scale=70000.0)


@needs_fp16_products
def test_an_fp16_sum_over_tokens_does_not_overflow(device):
    x = torch.full((128, 8), 1000.0, device=device, dtype=F16)
    weight = leaf(torch.zeros(16, 8, device=device, dtype=F16))
    fused_linear_cross_entropy(x, weight, torch.zeros(128, device=device).long()).backward()
    torch.testing.assert_close(weight.grad[:2, 0].tolist(), [-937.5, 62.5])


def test_fp32_accumulation_keeps_what_bf16_drops(device):
    x = torch.ones(512, 8, device=device, dtype=BF16)
    weight = leaf(torch.zeros(2, 8, device=device, dtype=BF16))
    loss = FusedLinearCrossEntropyLoss(chunk_size=1, accumulate_in_fp32=True)
    loss(x, weight, torch.zeros(512, device=device).long()).backward()
    assert weight.grad[:, 0].tolist() == [-0.5, 0.5]


@pytest.mark.parametrize("autocast", [None, BF16])
def test_a_large_weight_gets_its_factor_in_forward(device, autocast, monkeypatch):
    monkeypatch.setattr(plans, "EARLY_FACTOR_ELEMENTS", 1)
    tensors, labels = layer(device)
    for reduction in ("mean", "sum"):
        check(tensors, labels, autocast=autocast, reduction=reduction, logit_scale=0.5)
    with torch.autocast(device.type, autocast, enabled=autocast is not None):
        found, doubled = (
            results(fused_linear_cross_entropy, tensors, labels, torch.tensor(dy, device=device))
            for dy in (1.0, 2.0)
        )
    assert all(torch.equal(2 * a, b) for a, b in zip(found[1:], doubled[1:]))


def test_backward_can_run_again_and_under_checkpointing(device):
    (x, weight, _), labels = layer(device)
    loss = fused_linear_cross_entropy(x, weight, labels)
    first = torch.autograd.grad(3 * loss, (x, weight), retain_graph=True)
    kept = [gradient.clone() for gradient in first]
    second = torch.autograd.grad(3 * loss, (x, weight))
    loss = checkpoint(fused_linear_cross_entropy, x, weight, labels, use_reentrant=False)
    for gradients in (first, second, torch.autograd.grad(3 * loss, (x, weight))):
        torch.testing.assert_close(list(gradients), kept, rtol=0, atol=0)


def test_second_derivative_with_a_tied_weight(device):
    (_, weight, _), labels = layer(device)

    def penalty_gradient(function, weight):
        loss = function(weight[:13].tanh(), weight, labels)
        penalty = torch.autograd.grad(loss, weight, create_graph=True)[0].norm()
        return torch.autograd.grad(penalty, weight)[0]

    ours = penalty_gradient(fused_linear_cross_entropy, weight)
    assert_accurate(ours, penalty_gradient(unfused, exact(weight)))


@pytest.mark.parametrize("rows", [0, 3])
@pytest.mark.parametrize("large_from", [1, 2**26])
def test_a_mean_over_no_tokens_has_a_zero_gradient(device, rows, large_from, monkeypatch):
    monkeypatch.setattr(plans, "EARLY_FACTOR_ELEMENTS", large_from)
    tensors, labels = layer(device, (rows,))
    one = torch.ones((), device=device)
    loss, *gradients = results(fused_linear_cross_entropy, tensors, labels.fill_(-100), one)
    assert loss.isnan() and not any(gradient.any() for gradient in gradients)


@pytest.mark.parametrize("reduction", ["sum", "mean", "none"])
@pytest.mark.parametrize("large_from", [1, 2**26])
def test_no_targets_divided_by_their_number(device, reduction, large_from, monkeypatch):
    monkeypatch.setattr(plans, "EARLY_FACTOR_ELEMENTS", large_from)
    tensors, labels = layer(device)
    dy = torch.full(labels.shape if reduction == "none" else (), math.inf, device=device)
    for loss in (unfused, fused_linear_cross_entropy):
        found = results(loss, tensors, labels.fill_(-100), dy, reduction=reduction)
        assert not any(gradient.any() for gradient in found[1:])


@pytest.mark.parametrize("label", [-1, 203, 255, 2**32])
@pytest.mark.parametrize("function", [fused_linear_cross_entropy, fused_linear_log_probs])
def test_a_label_out_of_range_is_refused(host_device, label, function):
    (x, weight, _), labels = layer(host_device)
    labels[5] = label
    with pytest.raises(RuntimeError, match=f"not ignored must be from 0 to 202, got {label}$"):
        function(x, weight, labels)


@needs_fp16_products
@pytest.mark.parametrize("wide_products", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("weighted", [False, True])
def test_fp16_keeps_what_the_loss_scale_saves(
    device, wide_products, reduction, weighted, monkeypatch
):
    def addmm(total, left, right, *, out_dtype=None, **keywords):
        factors = [factor.to(out_dtype or factor.dtype) for factor in (left, right)]
        return real_addmm(total, *factors, **keywords)

    if not wide_products or device.type == "cpu":
        real_addmm = torch.addmm
        monkeypatch.setattr(compat, "has_matmul_out_dtype", lambda tensor: wide_products)
        monkeypatch.setattr(torch, "addmm", addmm)
    (x, weight, bias), _ = layer(device, (8,), classes=24)
    x.data.mul_(0.125), bias.data.zero_()[12:].fill_(-18)  # Probabilities near 1e-9.
    labels = torch.arange(8, device=device)
    options = {"reduction": reduction, "class_weight": bias.detach() * 0 + 8 if weighted else None}
    scale = 2.0**15 if reduction == "mean" else 2.0**9 if weighted else 2.0**12
    dy = torch.full((8,) if reduction == "none" else (), scale, device=device)
    tensors = [x, weight, bias]
    wanted = results(unfused, [exact(t).requires_grad_() for t in tensors], labels, dy, **options)
    with torch.autocast(device.type, F16):
        plain = results(unfused, tensors, labels, dy, **options)
        ours = results(fused_linear_cross_entropy, tensors, labels, dy, chunk_size=5, **options)
    for at, rows in ((1, slice(None)), (2, slice(12)), (2, slice(12, None)), (3, slice(12, None))):
        errors = [(found[at][rows] - wanted[at][rows]).norm() for found in (ours, plain)]
        assert errors[0] <= 2 * errors[1] < 0.5 * wanted[at][rows].norm()


def test_default_chunks_are_equal_and_bounded():
    assert plans.chunk_rows(16384, 2 * 50304) == 4096
    for rows, row_bytes in itertools.product((1, 4097, 16384, 100001), (2, 64000, 2**19)):
        size = plans.chunk_rows(rows, row_bytes)
        assert 0 < size * row_bytes <= plans.CHUNK_BYTES


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input": torch.ones(3, 5)}, r"input must be of shape \[\.\.\., 4\]"),
        ({"input": torch.ones(3, 4, dtype=BF16)}, "input must be torch.float32"),
        ({"weight": torch.ones(4)}, "weight must be"),
        ({"weight": torch.ones(0, 4)}, "weight must be"),
        ({"bias": torch.ones(1)}, r"bias must be of shape \(7,\)"),
        ({"bias": torch.ones(7, device="meta")}, "bias must be .* on cpu"),
        ({"target": torch.ones(1, 3, dtype=torch.long)}, "target must be"),
        ({"class_weight": torch.ones(3)}, "class_weight must be"),
        ({"chunk_size": 0}, "chunk_size must be"),
        ({"softcap": 0.0}, "softcap must be"),
        ({"max_targets": -1}, "max_targets must be"),
        ({"chunk_size": 2.5}, "chunk_size must be"),
    ],
)
def test_bad_arguments(change, message):
    good = {"input": torch.ones(3, 4), "weight": torch.ones(7, 4), "target": torch.ones(3).long()}
    with pytest.raises((RuntimeError, ValueError), match=message):
        fused_linear_cross_entropy(**{**good, **change})
