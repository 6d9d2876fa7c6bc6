"""An fp64 LayerNorm and RMSNorm, and the comparison that most tests make against it."""

import torch

from apex.normalization import normalize
from tests.support.numerics import assert_accurate

F64, F32, F16, BF16 = torch.float64, torch.float32, torch.float16, torch.bfloat16
NORMS = {"layer": True, "rms": False}


def exact_norm(h, weight, bias, dims, eps, centered):
    axes = tuple(range(-dims, 0))
    if centered:
        h = h - h.mean(axes, keepdim=True)
    y = h / ((h * h).mean(axes, keepdim=True) + eps).sqrt()
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


def doubled(tensor):
    return None if tensor is None else tensor.detach().double().requires_grad_()


def check(
    device,
    rows,
    cols,
    centered,
    x=BF16,
    weight="x",
    bias="weight",
    y=None,
    residual=None,
    zero_centered=False,
    memory_efficient=False,
    layout=torch.clone,
    ulps=32,
):
    """Run forward and backward on random tensors of these dtypes, and compare everything."""
    weight = x if weight == "x" else weight
    bias = (weight if centered else None) if bias == "weight" else bias

    def draw(dtype, *shape, low=-2.0, high=3.0):
        if dtype is not None:
            values = torch.empty(shape, device=device).uniform_(low, high)
            return layout(values.to(dtype)).requires_grad_()

    inputs = {
        "x": draw(x, rows, cols),
        "weight": draw(weight, cols, low=0.5, high=1.5),
        "bias": draw(bias, cols, low=-0.5, high=0.5),
        "residual": draw(residual, rows, cols),
    }
    options = (1e-5, centered, zero_centered, y, None, memory_efficient)
    outputs = normalize(*inputs.values(), *options)
    outputs = outputs if residual else (outputs,)
    assert outputs[0].dtype == (y or x) and all(output.is_contiguous() for output in outputs)

    exact = {name: doubled(tensor) for name, tensor in inputs.items()}
    h = exact["x"]
    if residual:
        assert torch.equal(outputs[1], inputs["x"] + inputs["residual"])
        h = h + exact["residual"]
        h = h + (outputs[1].double() - h).detach()  # What is normalized is the sum as stored.
    gain = exact["weight"] + 1 if zero_centered and weight else exact["weight"]
    expected = (exact_norm(h, gain, exact["bias"], 1, 1e-5, centered), h)[: len(outputs)]
    assert_accurate(outputs[0], expected[0], ulps=ulps)

    grads = [draw(output.dtype, rows, cols).detach() for output in outputs]
    before = [grad.clone() for grad in grads]
    torch.autograd.backward(outputs, grads)
    torch.autograd.backward(expected, [grad.double() for grad in grads])
    assert all(map(torch.equal, grads, before))
    # A rounded y limits the first case; autograd rounds the stream's gradient in the second.
    rounded = [outputs[0].dtype] * memory_efficient + [o.dtype for o in outputs[1:]]
    ulps = max([ulps] + [2 * torch.finfo(t).eps / torch.finfo(F32).eps for t in rounded])
    for name, tensor in inputs.items():
        if tensor is not None:
            assert tensor.grad.dtype == tensor.dtype, name
            assert_accurate(tensor.grad, exact[name].grad, ulps=ulps)


def narrowed(tensor):
    return tensor.float() if tensor.dtype == F64 else tensor


def randomized(module):
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.uniform_(0.5, 1.5)
    return module


def check_gradients(y, expected, inputs, exact):
    """Compare y and, for a random incoming gradient, the gradients of `inputs` that exist."""

    def compare(found, wanted):
        # Arithmetic is fp32 unless the input is fp64.
        assert_accurate(found if inputs[0].dtype == F64 else narrowed(found), wanted, ulps=64)

    compare(y, expected)
    dy = torch.randn_like(y)
    inputs, exact = ([t for t in group if t is not None] for group in (inputs, exact))
    found = torch.autograd.grad(y, inputs, dy)
    for tensor, gradient, wanted in zip(
        inputs, found, torch.autograd.grad(expected, exact, dy.double())
    ):
        assert gradient.dtype == tensor.dtype
        compare(gradient, wanted)


def check_module(module, x, run=None):
    """Check a module's output and gradients, and return the output. `run` stands in for it."""
    inputs = [x.detach().requires_grad_(), module.weight, getattr(module, "bias", None)]
    h, weight, bias = exact = [doubled(tensor) for tensor in inputs]
    gain = weight + 1 if getattr(module, "zero_centered_gamma", False) else weight
    dims = len(getattr(module, "normalized_shape", [0]))
    eps = module.eps if hasattr(module, "eps") else module.epsilon
    y = (run or module)(inputs[0])
    expected = exact_norm(h, gain, bias, dims, eps, hasattr(module, "bias"))
    check_gradients(y, expected, inputs, exact)
    return y
