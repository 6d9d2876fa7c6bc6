"""`apex.contrib.clip_grad`."""

import pytest
import torch

from apex.contrib.clip_grad import clip_grad_norm_
from tests.optimizers.oracle import assert_same, give_grads, make_params
from tests.support.numerics import FLOAT_DTYPES, assert_accurate, strided


def check(params, limit):
    grads = [param.grad.double().clone() for param in params if param.grad is not None]
    exact = torch.stack([grad.norm().cpu() for grad in grads]).norm()
    norm = clip_grad_norm_(iter(params), limit)
    assert_accurate(norm, exact)
    for ours, grad in zip([param.grad for param in params if param.grad is not None], grads):
        assert_accurate(ours, grad * min(1, limit / (exact.item() + 1e-6)))
    return norm


@pytest.mark.parametrize("limit", [0.0, 0.5, 1e4, torch.inf])
def test_mixed_dtypes_and_layouts(limit, device):
    params = [param for dtype in FLOAT_DTYPES for param in make_params(device, dtype)]
    give_grads(params[1:], 0)
    params[1].grad = strided(params[1].grad)
    norm = check(params, limit)
    assert (norm.dtype, norm.device) == (torch.float32, device)


def test_mixed_devices(cuda):
    params = make_params("cpu") + make_params(cuda)
    give_grads(params, 0)
    assert check(params, 1.0).device == cuda


@pytest.mark.parametrize("norm_type", [1, 3.5, "inf"])
def test_other_norms_are_pytorch_s(norm_type):
    ours, theirs = make_params("cpu"), make_params("cpu")
    for params in (ours, theirs):
        give_grads(params, 0)
    expected = torch.nn.utils.clip_grad_norm_(theirs, 0.1, norm_type)
    assert_same(clip_grad_norm_(ours, 0.1, norm_type), expected)
    assert_same([param.grad for param in ours], [param.grad for param in theirs])


def test_no_gradients():
    assert_same(clip_grad_norm_(make_params("cpu"), 1.0), torch.tensor(0.0))


def test_a_non_finite_norm(device):
    (param,) = make_params(device, shapes=[(2,)])
    param.grad = torch.tensor([1.0, torch.nan], device=device)
    with pytest.raises(RuntimeError, match="non-finite"):
        clip_grad_norm_(param, 1.0, error_if_nonfinite=True)
    assert param.grad[0] == 1
    assert clip_grad_norm_(param, 1.0).isnan() and param.grad.isnan().all()


def test_cuda_graph(cuda):
    params = make_params(cuda)
    give_grads(params, 0)
    clip_grad_norm_(params, 1.0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        norm = clip_grad_norm_(params, 1.0)
    for param in params:
        param.grad.mul_(5)
    for expected in (5, 1):
        graph.replay()
        assert norm.item() == pytest.approx(expected, rel=1e-5)
