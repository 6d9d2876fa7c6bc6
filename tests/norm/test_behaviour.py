"""Promises beyond the formula: precision, repeatability, memory, and autograd's corners."""

import gc
import weakref

import pytest
import torch

import apex
from apex._norm.row_norm.op import layer_norm
from apex.contrib.group_norm import GroupNorm
from apex.contrib.layer_norm import FastLayerNorm
from apex.normalization import FusedLayerNorm, FusedRMSNorm, MixedFusedLayerNorm
from tests.norm.oracle import BF16, F16, F32, F64, check_module, doubled, exact_norm, randomized
from tests.support.numerics import assert_accurate

both_norms = pytest.mark.parametrize("kind", [FusedLayerNorm, FusedRMSNorm])


def draw(device, *shape, dtype=F32):
    return torch.randn(shape, device=device, dtype=dtype, requires_grad=True)


def results(module, x, dy):
    y = module(x)
    return y, *torch.autograd.grad(y, [x, *module.parameters()], dy)


@pytest.mark.parametrize("cols", [24, 4097, 40000, 140001])
def test_a_large_offset_does_no_harm(device, cols):
    # Multiples of 2^-7 stay exact beside the offset, so only the mean's rounding can show.
    x = (torch.randn(2, cols, device=device) * 128).round() / 128
    module = FusedLayerNorm(cols, device=device)
    expected = exact_norm(x.double(), None, None, 1, 1e-5, True)
    torch.testing.assert_close(module(x + 8192).double(), expected, rtol=0, atol=3e-3)


@pytest.mark.parametrize("cols", [24, 768, 1024])
def test_rows_whose_mean_is_near_their_spread(device, cols):
    means = torch.linspace(-3, 3, 61, device=device)[:, None]
    check_module(FusedLayerNorm(cols, device=device), torch.randn(61, cols, device=device) + means)


@both_norms
def test_constant_and_broken_rows_stay_in_their_row(device, kind):
    x = torch.randn(6, 5, device=device)
    x[0], x[2, 4], x[4, 0] = 0.0, float("nan"), float("inf")
    module = kind(5, device=device)
    y, dx, *_ = results(module, x.requires_grad_(), torch.ones_like(x))
    assert not y[0].any() and y[2].isnan().all() and y[4].isnan().any()
    assert y[[0, 1, 3, 5]].isfinite().all() and dx[[0, 1, 3, 5]].isfinite().all()


@both_norms
def test_a_zero_weight_gives_a_zero_gradient(device, kind):
    module, x = kind(24, device=device), draw(device, 5, 24)
    torch.nn.init.zeros_(module.weight)
    assert not results(module, x, torch.randn_like(x))[1].any()


@pytest.mark.parametrize("kind", [FusedLayerNorm, FusedRMSNorm, FastLayerNorm])
@pytest.mark.parametrize("eps", [1e-5, 0.0])
def test_memory_efficient_gradients_are_finite_at_a_zero_weight(device, kind, eps):
    module = randomized(kind(24, eps, memory_efficient=True, device=device))
    module.weight.data[::2] = 0
    x = draw(device, 5, 24, dtype=F16)
    y = module(x)
    y.backward(torch.randn_like(y))
    assert all(tensor.grad.isfinite().all() for tensor in (x, *module.parameters()))


def test_memory_efficient_keeps_an_fp32_input_gradient(device):
    module = MixedFusedLayerNorm(24, memory_efficient=True, device=device, dtype=F16)
    x = draw(device, 5, 24)
    dx = results(module, x, torch.randn_like(x).half())[1]
    assert dx.dtype == F32 and not torch.equal(dx, dx.half().float())


@both_norms
def test_memory_efficient_frees_the_input(kernel_device, kind):
    x = draw(kernel_device, 5, 24) * 2
    expected, alive = kind(24, device=kernel_device)(x).detach().clone(), weakref.ref(x)
    y = kind(24, memory_efficient=True, device=kernel_device)(x)
    del x
    gc.collect()
    assert alive() is None and torch.equal(y, expected)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.add_(1).sum().backward()


@both_norms
@pytest.mark.no_launch
@pytest.mark.parametrize("shape", [(0, 24), (2, 0, 24), (3, 0)])
def test_empty_input(device, kind, shape):
    module, x = kind(shape[-1], device=device), draw(device, *shape)
    y, dx, *parameter_grads = results(module, x, torch.randn_like(x))
    assert y.shape == dx.shape == shape
    assert all(grad.shape == shape[-1:] and not grad.any() for grad in parameter_grads)


@pytest.mark.parametrize("frozen", ["x", "weight", "bias", "weight bias"])
def test_frozen_tensors(device, frozen):
    module, x = randomized(FusedLayerNorm(24, device=device)), draw(device, 5, 24)
    dy, tensors = torch.randn_like(x), {"x": x, **dict(module.named_parameters())}
    expected = dict(zip(tensors, results(module, x, dy)[1:]))
    for name in frozen.split():
        tensors[name].requires_grad_(False)
        expected[name] = None
    module(x).backward(dy)
    torch.testing.assert_close({name: t.grad for name, t in tensors.items()}, expected)


def test_the_output_may_be_changed_in_place(device):
    module, x = FusedLayerNorm(24, device=device), draw(device, 5, 24)
    module(x).relu_().sum().backward()  # The gradient of a sum has no strides.
    (expected,) = torch.autograd.grad(module(x).relu().sum(), x)
    assert torch.equal(x.grad, expected)


@both_norms
@pytest.mark.no_launch
def test_fp64_passes_gradcheck(real_device, kind):
    module, x = (
        randomized(kind(5, device=real_device, dtype=F64)),
        draw(real_device, 3, 5, dtype=F64),
    )
    assert torch.autograd.gradcheck(module, x) and torch.autograd.gradgradcheck(module, x)


@both_norms
@pytest.mark.parametrize("memory_efficient", [False, True])
@pytest.mark.parametrize("with_residual", [False, True])
def test_second_derivatives(device, kind, memory_efficient, with_residual):
    module = randomized(kind(24, memory_efficient=memory_efficient, device=device))
    x, residual = draw(device, 5, 24), torch.randn(5, 24, device=device)
    inputs = [x, *module.parameters()]
    exact = [doubled(tensor) for tensor in inputs]

    def penalty_gradients(y, leaves):
        gradients = torch.autograd.grad(y.sin().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(g.pow(2).sum() for g in gradients), leaves)

    y = module(x, residual)[0] if with_residual else module(x)
    h, weight, bias = (*exact, None)[:3]
    expected = exact_norm(h + residual * with_residual, weight, bias, 1, 1e-5, bias is not None)
    for found, wanted in zip(penalty_gradients(y, inputs), penalty_gradients(expected, exact)):
        assert_accurate(found, wanted, ulps=256)


def test_a_repeated_call_is_prepared_once_and_counted(kernel_device, monkeypatch):
    module, x = FusedLayerNorm(24, device=kernel_device), draw(kernel_device, 5, 24)
    expected, before = results(module, x, torch.ones_like(x)), apex.paths()
    monkeypatch.delattr(layer_norm, "Forward")
    monkeypatch.delattr(layer_norm, "Backward")
    assert all(map(torch.equal, results(module, x, torch.ones_like(x)), expected))
    for name in ("layer_norm", "layer_norm_backward"):
        assert apex.paths()[name]["kernel"] == before[name]["kernel"] + 1


@pytest.mark.parametrize("group", [False, True])
def test_a_weight_replaced_before_backward_is_refused(kernel_device, group):
    module = (GroupNorm(3, 24) if group else FusedLayerNorm(24)).to(kernel_device)
    x = draw(kernel_device, 5, 24)
    results(module, x, torch.ones_like(x))
    y = module(x)
    module.weight.data = torch.ones(8, device=kernel_device)
    with pytest.raises(RuntimeError, match="change it only after backward"):
        y.backward(torch.ones_like(x))


@pytest.mark.parametrize(("rows", "cols"), [(9000, 128), (5000, 768), (700, 4097), (99, 65536)])
def test_results_repeat_bit_for_bit(cuda, rows, cols):
    module = randomized(FusedLayerNorm(cols, device=cuda))
    x, dy = draw(cuda, rows, cols, dtype=BF16), draw(cuda, rows, cols, dtype=BF16)
    first = results(module, x, dy)
    for _ in range(10):
        assert all(map(torch.equal, first, results(module, x, dy)))


def test_nothing_stays_allocated_after_no_grad(cuda):
    module, x = FusedLayerNorm(768, device=cuda), draw(cuda, 64, 768)
    gc.collect()
    before = torch.cuda.memory_allocated()
    with torch.no_grad():
        module(x)
    assert torch.cuda.memory_allocated() == before


def test_autocast_launches_no_casts(cuda):
    module, x = FusedLayerNorm(768, device=cuda), draw(cuda, 64, 768)
    dy = torch.randn_like(x, dtype=BF16)
    with torch.autocast("cuda", BF16), torch.autograd.profiler.profile() as profile:
        results(module, x, dy)
    assert not [event.name for event in profile.function_events if "copy" in event.name]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_work_goes_to_the_inputs_gpu(cuda):
    module, x, dy = randomized(FusedLayerNorm(768, device=cuda)), *draw(cuda, 2, 64, 768)
    expected = [tensor.cpu() for tensor in results(module, x, dy)]
    found = results(module.to(1), x.to(1), dy.to(1))
    assert torch.cuda.current_device() == 0
    torch.testing.assert_close([tensor.cpu() for tensor in found], expected)


@pytest.mark.large
@pytest.mark.parametrize("cols", [1024, 4097])
def test_more_than_2_31_elements(cuda, cols):
    rows = 2**31 // cols + 64
    module = randomized(FusedLayerNorm(cols, device=cuda))
    x = draw(cuda, rows, cols, dtype=BF16)
    dy = torch.zeros_like(x)
    dy[-32:].normal_()
    y, dx, dweight, dbias = results(module, x, dy)
    exact = [doubled(tensor) for tensor in (x[-32:], module.weight, module.bias)]
    expected = exact_norm(*exact, 1, 1e-5, True)
    gradients = torch.autograd.grad(expected, exact, dy[-32:].double())
    for found, wanted in zip((y[-32:], dx[-32:], dweight, dbias), (expected, *gradients)):
        assert_accurate(found, wanted, ulps=64)
