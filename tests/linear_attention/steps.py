"""Compares a function and its gradients with a formula in fp64."""

import torch

from tests.support.numerics import assert_accurate


def sliced(tensor):
    """A copy that is part of wider rows, as the parts of a joint projection are."""
    width = tensor.shape[-1]
    return tensor.new_empty(*tensor.shape[:-1], 3 * width)[..., width : 2 * width].copy_(tensor)


def check(function, formula, inputs, layout=torch.clone, trained=None):
    """Inputs may be None. `trained` has the places of those that get a gradient."""
    outcomes, grads = [], None
    for run, prepare in ((function, layout), (formula, lambda x: x.cpu().double())):
        leaves = [None if x is None else prepare(x).detach() for x in inputs]
        wanted = [x for at, x in enumerate(leaves) if x is not None and at in (trained or [at])]
        for leaf in wanted:
            leaf.requires_grad_()
        results = run(*leaves)
        results = [y for y in (results if type(results) is tuple else [results]) if y is not None]
        grads = grads or [torch.randn_like(y) for y in results]
        pairs = [(y, prepare(dy)) for y, dy in zip(results, grads) if y.requires_grad]
        ys, dys = zip(*pairs)
        outcomes.append([*results, *torch.autograd.grad(ys, wanted, dys)])
    for found, exact in zip(*outcomes):
        assert_accurate(found, exact, ulps=64)
