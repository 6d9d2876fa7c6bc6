"""The results recorded from NVIDIA Apex."""

import pytest
import torch

from tests.support import golden


@pytest.mark.parametrize("case", golden.cases("module", "apex.normalization"))
def test_recorded_case(device, case):
    case = golden.copy_to(case, device)
    module = golden.resolve(case["target"])(*case["args"], **case["kwargs"]).to(device)
    for value in case["state"].values():
        module.to(value.dtype)
    module.load_state_dict(case["state"])
    x = case["x"].detach().requires_grad_()
    y = module(x)
    y.backward(case["dy"])

    found = {"y": y, "dx": x.grad, **{k: v.grad for k, v in module.named_parameters()}}
    recorded = {"y": case["y"], "dx": case["dx"], **case["grads"]}
    assert found.keys() == recorded.keys()
    # Apex rounds y twice, and `memory_efficient` magnifies that where the weight is small.
    tolerance = max((8 if module.memory_efficient else 2) * torch.finfo(y.dtype).eps, 2e-5)
    for name, expected in recorded.items():
        slack = tolerance * expected.abs().max().item()
        torch.testing.assert_close(found[name], expected, rtol=0, atol=slack)
