"""The results recorded from NVIDIA Apex."""

import pytest
import torch

from tests.support import golden

OPTIMIZER_CASES = golden.cases("optimizer", "apex.optimizers")


def assert_recorded(actual, recorded, roundings=1):
    if isinstance(recorded, (list, tuple)):
        assert len(actual) == len(recorded)
        for ours, theirs in zip(actual, recorded):
            assert_recorded(ours, theirs, roundings)
    elif isinstance(recorded, torch.Tensor):
        half = recorded.dtype in (torch.float16, torch.bfloat16)
        rtol = roundings * torch.finfo(recorded.dtype).eps if half else 5e-6
        atol = 1e-6 + (rtol * 0.02 if half else 0)
        torch.testing.assert_close(actual.cpu(), recorded, rtol=rtol, atol=atol, equal_nan=True)
    else:
        assert actual == recorded


def replay(case, device, start):
    values = case["after"][start - 1] if start else case["params"]
    params = [torch.nn.Parameter(value) for value in golden.copy_to(values, device)]
    groups = [{"params": params[:2]}, {"params": params[2:], "weight_decay": 0.0}]
    optimizer = golden.resolve(case["target"])(groups, **case["kwargs"])
    if start:
        optimizer.load_state_dict(golden.copy_to(case["checkpoint"], "cpu"))
    for step in range(start, 6):
        for param, grad in zip(params, golden.copy_to(case["grads"][step], device)):
            param.grad = grad
        optimizer.step()
        assert_recorded([param.detach() for param in params], case["after"][step])
        if step == 2:
            assert_same_layout(optimizer.state_dict(), case["checkpoint"])


def assert_same_layout(ours, theirs):
    for group, recorded in zip(ours["param_groups"], theirs["param_groups"]):
        assert group.keys() == recorded.keys()
        if "master_param" in str(group.get("bias_correction")):  # Apex asks only if it is true.
            group["bias_correction"] = bool(group["bias_correction"])
        assert_recorded(list(map(group.get, recorded)), list(recorded.values()))
    for index, recorded in theirs["state"].items():
        assert ours["state"][index].keys() - {"master_param"} == recorded.keys()


@pytest.mark.parametrize("case", OPTIMIZER_CASES)
def test_optimizer_from_the_start(case, device):
    replay(case, device, 0)


@pytest.mark.parametrize("case", OPTIMIZER_CASES)
def test_optimizer_resumed_from_apex(case, device):
    replay(case, device, 3)


@pytest.mark.parametrize("case", golden.cases("call", "amp_C"))
def test_amp_c(case, device):
    args = golden.copy_to(case["args"], device)
    assert_recorded(golden.resolve(case["target"])(*args), case["result"])
    assert_recorded(args, case["args_after"])
