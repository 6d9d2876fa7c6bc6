"""The results recorded from NVIDIA Apex."""

import pytest
import torch

from apex._norm import adapters
from tests.norm.oracle import doubled, exact_norm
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
    tolerance = max(2 * torch.finfo(y.dtype).eps, 2e-5)  # Apex rounds y twice.

    def compare(name, value, slack=0.0):
        slack += tolerance * recorded[name].abs().max().item()
        torch.testing.assert_close(value, recorded[name], rtol=0, atol=slack)

    # Gradients recovered from a 16-bit y carry its rounding, magnified by small weights. They are
    # allowed the recording's own error, and must match closely when taken from the recorded y.
    slack = {}
    if module.memory_efficient:
        parameters = module.weight, getattr(module, "bias", None)
        centered, shape = parameters[1] is not None, module.normalized_shape
        exact = [doubled(tensor) for tensor in (x, *parameters)]
        exact_norm(*exact, len(shape), module.eps, centered).backward(case["dy"].double())
        options = adapters.options_of(shape, module.eps, True, centered=centered)
        rstd = adapters.forward(options, x, *parameters)[-1]
        recovered = adapters.backward(options, case["dy"], None, rstd, case["y"], *parameters)
        for name, value, leaf in zip(("dx", "weight", "bias"), recovered, exact):
            compare(name, value)
            slack[name] = (recorded[name] - leaf.grad).abs().max().item()
    for name, value in found.items():
        compare(name, value, slack.get(name, 0.0))
