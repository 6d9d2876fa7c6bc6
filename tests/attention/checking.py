"""Attention by its formula, and a comparison of results and gradients."""

import torch


def formula(q, k, v, bias=0.0):
    return (q @ k.transpose(-1, -2) / q.shape[-1] ** 0.5 + bias).softmax(-1) @ v


def randn(device, dtype, *shape):
    return torch.randn(shape).to(device, dtype).requires_grad_()


def assert_matches(found, reference, leaves):
    """`reference` takes the leaves in fp64. Chains of library calls get a few roundings."""
    wide = [leaf.detach().double().requires_grad_() for leaf in leaves]
    exact = reference(*wide)
    dy = torch.randn(exact.shape[::-1]).to(found).permute(*reversed(range(exact.dim())))
    before = dy.clone()
    ours = [found, *torch.autograd.grad(found, leaves, dy)]
    theirs = [exact, *torch.autograd.grad(exact, wide, dy.double())]
    assert torch.equal(dy, before)
    for a, b in zip(ours, theirs):
        assert a.shape == b.shape
        # The gradient of the keys' bias cancels to 0, so its error scales with its terms instead.
        scale = b.norm() if b.norm() > 1e-9 else dy.double().norm()
        assert (a - b).norm() <= max(8 * torch.finfo(found.dtype).eps, 1e-5) * scale
