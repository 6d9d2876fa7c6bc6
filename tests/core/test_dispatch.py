import warnings

import pytest
import torch

import apex
from apex._core import compat
from apex._core.dispatch import Operation
from apex._core.errors import KernelUnavailable
from apex._core.tensors import widest_vector
from tests.core.toys import scale
from tests.support.marks import needs_torchscript


def doubling(name):
    return Operation(name, lambda x: scale(x, torch.empty_like(x), 2.0), lambda x: 2 * x)


def test_paths_say_what_ran(device, request):
    name = request.node.name
    x = torch.randn(9, device=device)
    assert torch.equal(doubling(name)(x), 2 * x)
    assert apex.paths()[name] == {"pytorch" if name.endswith("[cpu]") else "kernel": 1}


@pytest.mark.no_launch
@pytest.mark.filterwarnings("error::apex.FallbackWarning")
def test_fp64_falls_back_silently(kernel_device):
    x = torch.randn(9, device=kernel_device, dtype=torch.float64)
    assert torch.equal(doubling("silent")(x), 2 * x)


@needs_torchscript
@pytest.mark.no_launch
@pytest.mark.filterwarnings("error::apex.FallbackWarning")
def test_tracing_falls_back_silently(kernel_device):
    x = torch.randn(9, device=kernel_device)
    double = doubling("traced")
    traced = torch.jit.trace(lambda t: double(t), x, check_trace=False)
    assert torch.equal(traced(x + 1), 2 * (x + 1))


@pytest.mark.no_launch
def test_other_fallbacks_fail_when_strict_and_else_warn_once(kernel_device, monkeypatch, request):
    def decline(x):
        raise KernelUnavailable("no compiler", "Install one.")

    inner = Operation(request.node.name, decline, lambda x: 2 * x)
    outer = Operation("outer", inner, lambda x: None)
    x = torch.randn(3, device=kernel_device)
    with pytest.raises(RuntimeError, match=r"APEX_STRICT is set: no compiler\. Install one"):
        outer(x)
    monkeypatch.setenv("APEX_STRICT", "sure")
    with pytest.raises(ValueError, match="APEX_STRICT must be 1 or 0"):
        outer(x)
    monkeypatch.setenv("APEX_STRICT", "0")
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        assert torch.equal(outer(x), 2 * x) and torch.equal(outer(x), 2 * x)
    assert [warning.category for warning in seen] == [apex.FallbackWarning]


@pytest.mark.no_launch
@pytest.mark.skipif(compat.TORCH_VERSION < (2, 1), reason="needs torch.func")
def test_tensors_without_memory_never_reach_a_kernel(kernel_device):
    class Wrapper(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, *args, **kwargs):
            raise NotImplementedError

    with pytest.raises(RuntimeError, match="memory of a Wrapper"):
        doubling("wrapped")(
            torch.Tensor._make_wrapper_subclass(Wrapper, (3,), device=kernel_device)
        )
    with pytest.raises(RuntimeError, match=r"torch\.func"):
        torch.vmap(doubling("mapped"))(torch.randn(2, 3, device=kernel_device))


def test_a_subclass_with_memory_takes_the_kernel(kernel_device):
    class Tagged(torch.nn.Parameter):
        pass

    x = Tagged(torch.randn(4, device=kernel_device))
    assert torch.equal(doubling("tagged")(x), 2 * x)


@pytest.mark.parametrize("version", [compat.TORCH_VERSION, (1, 12)])
def test_autograd_notices_a_marked_write(version, monkeypatch):
    monkeypatch.setattr(compat, "TORCH_VERSION", version)
    x = torch.ones((), requires_grad=True)
    loss = x * x
    compat.mark_written([x])
    assert x.item() == 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_widest_vector_heeds_length_and_address():
    x = torch.empty(64, dtype=torch.bfloat16)
    assert [widest_vector(8, length, x, None) for length in (64, 12, 6, 7)] == [8, 4, 2, 1]
    assert [widest_vector(8, 16, x, x[start:]) for start in (8, 4, 2, 1)] == [8, 4, 2, 1]
