"""GroupNorm against fp64."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from apex._core import compat
from apex._norm.group_norm.op import group_norm
from apex.contrib.group_norm import GroupNorm
from apex.contrib.group_norm import group_norm as api
from tests.norm.oracle import BF16, F16, F32, F64, check_gradients, doubled, exact_norm, randomized
from tests.support.numerics import FLOAT_DTYPES, assert_accurate, misaligned

FUNCTIONS = [getattr(api, name) for name in api.__all__ if name.startswith("cuda_")]


def exact_group_norm(x, weight, bias, groups, eps=1e-5, silu=False):
    z = exact_norm(x.reshape(len(x), groups, -1), None, None, 1, eps, True).reshape(x.shape)
    by_channel = (-1, *[1] * (x.dim() - 2))
    z = z if weight is None else z * weight.view(by_channel)
    z = z if bias is None else z + bias.view(by_channel)
    return z / (1 + (-z).exp()) if silu else z


def draw(device, shape, dtype=F32):
    """Channels-last, with a different mean in each channel."""
    x = torch.randn(shape[0], *shape[2:], shape[1], device=device)
    return (x + torch.randn(shape[1], device=device)).to(dtype).movedim(-1, 1)


def check(module, x, run=None):
    inputs = [x.detach().requires_grad_(), module.weight, module.bias]
    exact = [doubled(tensor) for tensor in inputs]
    y = (run or module)(inputs[0])
    expected = exact_group_norm(*exact, module.num_groups, module.eps, bool(module.act))
    check_gradients(y, expected, inputs, exact)
    return y


@pytest.mark.parametrize(
    ("shape", "groups", "dtype"),
    [
        ((2, 320, 5, 5), 32, BF16),
        ((1, 64, 61, 67), 16, BF16),
        ((2, 960, 9, 31), 32, BF16),
        ((7, 128, 3, 3), 128, BF16),
        ((1, 2048, 5, 7), 1, BF16),
        ((1, 6, 70, 53), 3, F32),
        ((2, 7, 9, 9), 7, F16),
        ((3, 16), 2, F32),
        ((2, 16, 33), 4, F32),
        ((2, 16, 3, 4, 5), 4, F32),
    ],
    ids=str,
)
@pytest.mark.parametrize("act", [None, "SiLU"])
def test_channels_last(device, shape, groups, dtype, act):
    module = randomized(GroupNorm(groups, shape[1], act=act, device=device, dtype=dtype))
    y = check(module, draw(device, shape, dtype))
    assert y.dtype == dtype and y.movedim(1, -1).is_contiguous()


@pytest.mark.parametrize(
    "shape", [(2, 320, 64, 64), (16, 640, 32, 32), (2, 1920, 32, 32), (1, 128, 256, 256)], ids=str
)
def test_stable_diffusion_shapes_repeat_bit_for_bit(cuda, shape):
    module = randomized(GroupNorm(32, shape[1], act="silu", device=cuda))
    x, dy = draw(cuda, shape, F16).requires_grad_(), draw(cuda, shape, F16)
    check(module, x)
    runs = [torch.autograd.grad(module(x), [x, *module.parameters()], dy) for _ in range(5)]
    assert all(all(map(torch.equal, run, runs[0])) for run in runs)


@given(
    groups=st.integers(1, 6),
    size=st.sampled_from([4, 8, 12, 40]),
    sides=st.tuples(st.integers(1, 3), st.integers(1, 50), st.integers(2, 50)),
    affine=st.booleans(),
    act=st.sampled_from(["", "swish"]),
    aligned=st.booleans(),
)
def test_any_shape(device, groups, size, sides, affine, act, aligned):
    module = randomized(GroupNorm(groups, groups * size, 1e-3, affine, device, act=act))
    x = draw(device, (sides[0], groups * size, *sides[1:]))
    check(module, x if aligned else misaligned(x.movedim(1, -1)).movedim(-1, 1))


@pytest.mark.parametrize(("x", "weight"), list(itertools.product(FLOAT_DTYPES, repeat=2)), ids=str)
def test_every_pairing_of_dtypes_ignores_autocast(real_device, x, weight):
    module = randomized(GroupNorm(4, 32, act="silu", device=real_device, dtype=weight))
    with torch.autocast(real_device.type, BF16):
        assert check(module, draw(real_device, (2, 32, 5, 5), x)).dtype == x


def test_an_explicit_output_dtype_and_unequal_parameters(device):
    module = randomized(GroupNorm(4, 32, device=device))
    module.bias.data = module.bias.data.half()
    y = check(
        module,
        draw(device, (2, 32, 5, 5), BF16),
        lambda x: group_norm((4, 1e-5, False, F32), x, module.weight, module.bias),
    )
    assert y.dtype == F32


@pytest.mark.no_launch
@pytest.mark.parametrize(("dtype", "affine"), [(F32, True), (F32, False), (BF16, True)], ids=str)
def test_other_layouts_run_pytorch(device, dtype, affine):
    module = randomized(GroupNorm(4, 32, affine=affine, act="silu", device=device))
    x = draw(device, (2, 32, 5, 5), dtype).contiguous()
    y = check(module, x)
    assert y.dtype == dtype and y.is_contiguous()
    assert torch.equal(y, api.torch_group_norm(x, 4, module.weight, module.bias, 1e-5, "silu"))


@pytest.mark.parametrize("side", [5, 50])
def test_offsets_outliers_and_constants(device, side):
    module = GroupNorm(4, 32, device=device)
    x = (draw(device, (1, 32, side, side)) * 128).round() / 128
    expected = exact_group_norm(x.double(), None, None, 4)
    torch.testing.assert_close(module(x + 8192).double(), expected, rtol=0, atol=3e-3)
    x[:, :, 0, 0] = 1e4
    assert_accurate(module(x), exact_group_norm(x.double(), None, None, 4), ulps=64)
    # With no variance, the gradient shows that rstd is 1 / sqrt(eps).
    assert not check(module, torch.zeros_like(x)).any()
    x[0, 3, 1, 1] = float("nan")
    assert module(x).isnan().flatten(2).all(2).flatten().tolist() == [True] * 8 + [False] * 24


@pytest.mark.skipif(not compat.HAS_CUSTOM_OP, reason="needs custom operators")
@pytest.mark.parametrize("flat", [False, True])
def test_apex_operators_take_the_sums_in_either_shape(device, flat):
    module = randomized(GroupNorm(2, 8, act="silu", device=device))
    x, dy = draw(device, (3, 8, 3, 3)).requires_grad_(), draw(device, (3, 8, 3, 3))
    arguments = (2, module.weight, module.bias, 1e-5, "silu")
    check(module, x, lambda x: api.group_norm_nhwc_fprop(x, *arguments)[0])
    y, sums = api.group_norm_nhwc_fprop(x, *arguments, 2)
    found = api.group_norm_nhwc_bprop(dy, sums.flatten() if flat else sums, x, *arguments, 2)
    torch.testing.assert_close(found, torch.autograd.grad(y, [x, *module.parameters()], dy))
    with pytest.raises(RuntimeError, match=r"sums must be .* \(12,\)"):
        api.group_norm_nhwc_bprop(dy, sums.flatten()[:6], x, *arguments)


def test_the_capability_and_the_multiprocessors_of_a_gpu(monkeypatch):
    cards = {1: SimpleNamespace(major=8, minor=6, multi_processor_count=28)}
    monkeypatch.setattr(torch.cuda, "get_device_properties", cards.get)
    assert api.get_cc_and_sm_count(1) == ((8, 6), 28)


@pytest.mark.skipif(compat.TORCH_VERSION < (2, 1), reason="needs torch.func")
@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format], ids=str)
def test_the_module_works_under_vmap(layout):
    module = randomized(GroupNorm(2, 8))
    x = torch.randn(6, 8, 3, 3).contiguous(memory_format=layout)
    torch.testing.assert_close(torch.vmap(module)(x.unflatten(0, (2, 3))).flatten(0, 1), module(x))


@pytest.mark.parametrize("shape", [(2, 8, 5), (2, 8, 3, 3)])
def test_frozen_parameters_and_an_output_changed_in_place(device, shape):
    module = randomized(GroupNorm(2, 8, device=device)).requires_grad_(False)
    x = draw(device, shape).requires_grad_()
    exact = [doubled(tensor) for tensor in (x, module.weight, module.bias)]
    check_gradients(module(x).mul_(2), exact_group_norm(*exact, 2) * 2, [x], exact[:1])


@pytest.mark.no_launch
def test_empty_batch_and_fp64(device):
    module = GroupNorm(2, 8, act="silu", device=device)
    module(draw(device, (0, 8, 3, 3))).sum().backward()
    assert module.weight.grad.tolist() == [0] * 8
    check(randomized(module.double()), draw(device, (2, 8, 3, 3), F64))


@pytest.mark.large
def test_more_than_2_31_elements(cuda):
    module = randomized(GroupNorm(32, 128, act="silu", device=cuda))
    x = torch.randn(257, 256, 256, 128, device=cuda, dtype=BF16).movedim(-1, 1).requires_grad_()
    y, exact = module(x), [doubled(tensor) for tensor in (x[-1:], module.weight, module.bias)]
    expected = exact_group_norm(*exact, 32, silu=True)
    assert_accurate(y[-1:], expected, ulps=64)
    (dx,) = torch.autograd.grad(y, x, x.detach())
    assert_accurate(dx[-1:], torch.autograd.grad(expected, exact, exact[0])[0], ulps=64)


def test_module_stores_what_apex_does():
    module = GroupNorm(32, 320, act="SiLU", device="cpu")
    assert GroupNorm.__bases__ == (nn.Module,) and list(module.state_dict()) == ["weight", "bias"]
    assert module.extra_repr() == "32, 320, eps=1e-05, affine=True, act=silu"
    assert GroupNorm(32, 320).extra_repr() == "32, 320, eps=1e-05, affine=True"
    assert (module.sm > 0) == torch.cuda.is_available()
    assert 320 in module.SUPPORTED_CHANNELS and 32 in module.SUPPORTED_GROUPS
    assert (F16, F32) in module.SUPPORTED_DTYPES


def test_bad_arguments():
    with pytest.raises(ValueError, match="divisible"):
        GroupNorm(3, 8)
    with pytest.raises(ValueError, match=r"act must be .* 'gelu'"):
        GroupNorm(2, 8, act="gelu")
    with pytest.raises(RuntimeError, match=r"weight must be .* \(4,\)"):
        GroupNorm(2, 8)(torch.randn(1, 4, 2, 2))
    with pytest.raises(RuntimeError, match="divide into 2 groups"):
        GroupNorm(2, 8, affine=False)(torch.randn(1, 5, 2, 2))


@pytest.mark.parametrize("function", FUNCTIONS, ids=range(len(FUNCTIONS)))
def test_functions(device, function):
    module = randomized(GroupNorm(2, 8, act="silu", device=device))
    x, weight, bias = draw(device, (2, 8, 3, 3)), module.weight, module.bias
    check(module, x, lambda x: function(x, 2, weight, bias, 1e-5, "silu"))
    for arguments in [
        (x.contiguous(), 2, weight, bias, 1e-5),
        (x, 2, weight[:4], bias, 1e-5),
        (x, 3, weight, bias, 1e-5),
        (x, 2, weight, bias, 1e-5, "gelu"),
    ]:
        with pytest.raises(AssertionError):
            function(*arguments)


def test_apexs_tests_can_look_up_the_least_multiprocessors():
    least = GroupNorm.GN_V2_SUPPORTED_LOWER_BOUND_SM_COUNT
    assert least.get((10, 0)) == 148 and least.get((9, 0)) is None
