"""A comparison for chains of library calls, each of which rounds."""

import torch


def assert_near(found, exact):
    """Within a few roundings in the mean, since rounding can tip a ReLU and change one gradient."""
    assert found.shape == exact.shape
    error = (found.detach().to(exact) - exact).norm() / exact.norm()
    assert error <= max(8 * torch.finfo(found.dtype).eps, 1e-5), error


def grid(*shape):
    """Small multiples of a half, whose short sums of products every dtype holds exactly."""
    return torch.randint(-2, 3, shape).double() / 2


def outcome(y, leaves, dy):
    return [y, *torch.autograd.grad(y, leaves, dy.to(y))]
