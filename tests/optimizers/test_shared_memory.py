"""Tensors that share memory are written one after the other, as PyTorch's loops write them."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import amp_C
from apex._core.gpu import Kernel
from apex._core.overlap import overlapping
from apex.optimizers import FusedAdam
from tests.optimizers.oracle import train
from tests.support.emulator import EmulatedKernel

SIZE = 2**14


@given(st.lists(st.tuples(st.integers(0, 12), st.integers(0, 4)), max_size=6))
def test_the_tensors_that_overlap_are_found(spans):
    memory, sets = torch.zeros(16), [set(range(start, start + size)) for start, size in spans]
    expected = [i for i, a in enumerate(sets) if any(a & b for b in sets[:i] + sets[i + 1 :])]
    assert overlapping([memory[start : start + size] for start, size in spans]) == expected


def views(device):
    whole = torch.linspace(-1, 1, SIZE, device=device)
    return [whole, torch.ones(5, device=device), whole[:], whole[SIZE // 2 :]]


def test_two_parameters_in_one_memory_get_pytorch_s_result(device):
    params, expected = views(device), views("cpu")
    train(FusedAdam(params, 0.1, weight_decay=0.5), range(3))
    train(torch.optim.AdamW(expected, 0.1, weight_decay=0.5), range(3))
    torch.testing.assert_close([param.cpu() for param in params], expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("shared", [False, True])
def test_only_tensors_that_share_memory_are_launched_apart(shared, kernel_device, monkeypatch):
    """The emulator runs one block after the other, so it would not show a race."""
    tensors = [torch.ones(SIZE, device=kernel_device) for _ in range(2)]
    flag = torch.zeros(1, dtype=torch.int32, device=kernel_device)
    amp_C.multi_tensor_scale(0, flag, [tensors, tensors], 2.0)
    if shared:
        tensors[1].data = tensors[0].data
    kind = Kernel if kernel_device.type == "cuda" else EmulatedKernel
    launches, launch = [], kind.launch
    monkeypatch.setattr(kind, "launch", lambda *args: launches.append(launch(*args)))
    amp_C.multi_tensor_scale(0, flag, [tensors, tensors], 2.0)
    assert len(launches) == 1 + shared and (tensors[0] == (8 if shared else 4)).all()
