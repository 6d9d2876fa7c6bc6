"""The fused convolutions and the indexed product against their formulas in fp64."""

import math

import pytest
import torch
from torch.nn import functional

import apex
import fused_conv_bias_relu as low_level
from apex._core import modes
from apex._core.compat import TORCH_VERSION
from apex._vision import convolution
from apex.contrib import conv_bias_relu
from apex.contrib.index_mul_2d import index_mul_2d
from tests.support.numerics import FLOAT_DTYPES, LAYOUTS, assert_accurate
from tests.vision.checking import assert_near, grid, outcome

pytestmark = pytest.mark.no_launch  # The kernels are cuDNN's and PyTorch's.

# Each function's tensors, its formula, and its low-level forward and backward.
FUNCTIONS = {
    "ConvBias": ("x w bias", lambda c, bias: c + bias, "_no_relu", "_no_relu"),
    "ConvBiasReLU": ("x w bias", lambda c, bias: (c + bias).relu(), "", ""),
    "ConvBiasMaskReLU": ("x w bias mask", lambda c, bias, m: ((c + bias) * m).relu(), "_mask", ""),
    "ConvFrozenScaleBiasReLU": (
        "x w scale bias",
        lambda c, scale, bias: (c * scale + bias).relu(),
        "_cscale_cbias_relu",
        "_cscale_cbias_relu",
    ),
}


def problem(name, device, dtype, padding=1, stride=1, channels=8):
    """The function's tensors, dy, and the exact result and gradients."""
    if device.type == "cpu" and dtype == torch.float16 and TORCH_VERSION < (2, 2):
        pytest.skip("this PyTorch has no fp16 convolutions on the CPU")
    x, w = grid(2, channels, 7, 6).requires_grad_(), grid(16, channels, 3, 3).requires_grad_()
    c = functional.conv2d(x, w, None, stride, padding)
    bias, scale = grid(1, 16, 1, 1).requires_grad_(), grid(1, 16, 1, 1)
    known = {"x": x, "w": w, "bias": bias, "scale": scale, "mask": (grid(*c.shape) > 0).char()}
    tensors, dy = [known[key] for key in FUNCTIONS[name][0].split()], grid(*c.shape)
    exact = outcome(
        FUNCTIONS[name][1](c, *tensors[2:]), [x, w, bias][: 2 if "Frozen" in name else 3], dy
    )
    tensors = [t.detach().to(device, dtype if t.is_floating_point() else t.dtype) for t in tensors]
    return tensors, dy.to(device, dtype), exact


@pytest.mark.parametrize(
    ("layout", "padding", "stride", "channels"),
    [
        ("contiguous", 1, 1, 8),
        ("contiguous", 1, 1, 1),
        ("transposed", 0, 2, 3),
        ("misaligned", 2, 1, 8),
    ],
)
@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_formula_in_any_layout(real_device, name, dtype, layout, padding, stride, channels):
    tensors, dy, exact = problem(name, real_device, dtype, padding, stride, channels)
    tensors = [LAYOUTS[layout](t).requires_grad_(t.is_floating_point()) for t in tensors]
    torch.full_like(dy, math.nan)  # The result gets this memory, which must not show through.
    y = getattr(conv_bias_relu, name)(*tensors, padding, stride)
    assert y.dtype == dtype and y.is_contiguous(memory_format=torch.channels_last)
    y.backward(LAYOUTS[layout](dy))
    found = [y, *[t.grad for t in tensors if t.grad is not None]]
    assert len(found) == len(exact)
    for pair in zip(found, exact):
        assert_near(*pair)


@pytest.mark.skipif(TORCH_VERSION < (2, 2), reason="needs fp16 convolutions on the CPU")
def test_a_frozen_scale_is_as_exact_as_pytorchs_steps(real_device):
    def steps(x, w, scale, bias, padding, stride):
        return (functional.conv2d(x, w, None, stride, padding) * scale + bias).relu()

    shapes = (2, 224, 7, 7), (16, 224, 4, 4), (1, 16, 1, 1), (1, 16, 1, 1), (2, 16, 6, 6)
    *tensors, dy = [torch.randn(shape, device=real_device).half() for shape in shapes]

    def results(function, dtype):
        given = [t.to(dtype).contiguous(memory_format=torch.channels_last) for t in tensors]
        leaves = [t.requires_grad_() for t in given[:2]]
        return outcome(function(*given, 1, 1), leaves, dy)

    ours = results(conv_bias_relu.ConvFrozenScaleBiasReLU, torch.float16)
    plain, exact = results(steps, torch.float16), results(steps, torch.float64)
    for found, peer, wanted in zip(ours, plain, exact):
        # Relative to each element, since a ReLU is decided where they are small.
        errors = [((t - wanted).abs() / (1 + wanted.abs())).mean() for t in (found, peer)]
        assert errors[0] <= 1.1 * errors[1]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_low_level_module(real_device, name):
    tensors, dy, exact = problem(name, real_device, torch.bfloat16, 1, 2)
    _, _, forward, backward = FUNCTIONS[name]
    y = getattr(low_level, f"forward{forward}")(tensors, 1, 2)
    (y,) = [y] if "Frozen" in name else y
    saved = [*tensors[: 3 if "Frozen" in name else 2], *[y] * ("ReLU" in name), dy]
    found = [y, *getattr(low_level, f"backward{backward}")(saved, 1, 2)]
    assert [t.dtype for t in found] == [*[torch.bfloat16] * 3, torch.float32][: len(exact)]
    for pair in zip(found, exact):
        assert_near(*pair)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_autocast_chooses_the_dtype(real_device, name):
    tensors, dy, exact = problem(name, real_device, torch.float32)
    tensors[2] = tensors[2].flatten() if tensors[2].shape[0] == 1 else tensors[2]
    leaves = [t.requires_grad_() for t in tensors[:2]]
    with torch.autocast(real_device.type, torch.bfloat16):
        y = getattr(conv_bias_relu, name)(*tensors, 1, 1)
    assert y.dtype == torch.bfloat16
    for found, expected in zip(outcome(y, leaves, dy), exact):
        assert_near(found.bfloat16(), expected)


@pytest.mark.skipif(TORCH_VERSION < (2, 4), reason="needs a torch.compile that follows the checks")
def test_compile(real_device):
    tensors, dy, exact = problem("ConvBiasReLU", real_device, torch.float32)
    function = torch.compile(conv_bias_relu.ConvBiasReLU, fullgraph=True, backend="aot_eager")
    leaves = [t.requires_grad_() for t in tensors]
    for pair in zip(outcome(function(*leaves, 1, 1), leaves, dy), exact):
        assert_near(*pair)


@pytest.mark.parametrize("name", ["ConvBiasReLU", "ConvBiasMaskReLU"])
def test_the_backward_of_the_fused_calls_on_the_cpu(name, monkeypatch):
    def stand_in(x, w, bias, stride, padding, dilation, groups):
        calls.append(groups)
        return functional.conv2d(x, w, bias, stride, padding, dilation, groups).relu()

    tensors, dy, exact = problem(name, torch.device("cpu"), torch.float32, 1, 2)
    calls, leaves = [], [t.requires_grad_() for t in tensors[:3]]
    monkeypatch.setattr(torch, "cudnn_convolution_relu", stand_in)
    monkeypatch.setattr(modes, "on_nvidia_gpu", lambda tensor: True)
    monkeypatch.setattr(convolution, "_FUSED_DTYPES", (torch.float32,))
    for pair in zip(outcome(getattr(conv_bias_relu, name)(*tensors, 1, 2), leaves, dy), exact):
        assert_near(*pair)
    assert calls == [1]


def test_cudnn_fuses_and_an_overflow_stays_visible(cuda):
    x, w, bias = problem("ConvBiasReLU", cuda, torch.float16)[0]
    before = apex.paths().get("conv_bias_relu", {}).get("kernel", 0)
    x[0, 0, 3, 3] = math.nan
    assert conv_bias_relu.ConvBiasReLU(x, w, bias, 1, 1)[0, :, 3, 3].isnan().all()
    assert apex.paths()["conv_bias_relu"]["kernel"] == before + 1


def test_bad_arguments():
    x, w, bias, mask = problem("ConvBiasMaskReLU", torch.device("cpu"), torch.float32)[0]
    with pytest.raises(RuntimeError, match=r"bias must be of shape \[16\] or \[1, 16, 1, 1\]"):
        conv_bias_relu.ConvBiasReLU(x, w, bias[:, :8], 1, 1)
    with pytest.raises(RuntimeError, match=r"weight must be torch.float32 of shape \[K, 8, R, S\]"):
        conv_bias_relu.ConvBiasReLU(x, w.double(), bias, 1, 1)
    with pytest.raises(RuntimeError, match="mask must be of the result's shape"):
        conv_bias_relu.ConvBiasMaskReLU(x, w, bias, mask[:1], 1, 1)
    for padding, stride, name in [((1, 1), 1, "padding"), (1, (1, 1), "stride"), (1, 0, "stride")]:
        with pytest.raises(RuntimeError, match=f"{name} must be one int"):
            conv_bias_relu.ConvBiasReLU(x, w, bias, padding, stride)
    y = mask.float()
    for saved, padding, name in [((y, y[:1]), 1, "dy"), ((y[:1], y), 1, "y"), ((y, y), 0, "dy")]:
        with pytest.raises(RuntimeError, match=rf"^{name} must be .* of shape \(2, 16, "):
            low_level.backward([x, w, *saved], padding, 1)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_index_mul_sums_its_gradient_in_fp32(real_device, dtype):
    a, b = torch.randn(2, 5).to(real_device, dtype), 1 + torch.rand(9000, 5).to(real_device, dtype)
    index = torch.randint(2, (9000,), device=real_device)
    found = outcome(index_mul_2d(a.requires_grad_(), b.requires_grad_(), index), (a, b), b * 0 + 1)
    chosen = functional.one_hot(index).double()
    rows = chosen @ a.double()
    for pair in zip(found, (rows * b.double(), chosen.T @ b.double(), rows)):
        assert_accurate(*pair, ulps=128)


def test_index_mul_has_second_derivatives():
    leaves, index = (
        [grid(3, 2).requires_grad_(), grid(4, 2).requires_grad_()],
        torch.tensor([2, 0, 2, 1]),
    )
    assert torch.autograd.gradgradcheck(lambda a, b: index_mul_2d(a, b, index), leaves)


def test_index_mul_refuses_bad_input_and_notices_changes():
    a, b, index = torch.ones(3, 2, requires_grad=True), torch.ones(2, 2), torch.tensor([0, 2])
    for wrong in (index + 1, index - 1):
        with pytest.raises((IndexError, RuntimeError), match="out of"):
            index_mul_2d(a, b, wrong)
    for wrong in (b[:, :1], b.half(), b[0]):
        with pytest.raises(RuntimeError, match=r"in2 must be torch.float32 of shape \[N, 2\]"):
            index_mul_2d(a, wrong, index)
    with pytest.raises(AssertionError, match="idx1 must have the 2 rows of in2, got 1"):
        index_mul_2d(a, b, index[:1])
    product = index_mul_2d(a, b, index)
    b.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()
