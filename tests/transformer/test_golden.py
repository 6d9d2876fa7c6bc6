"""Calls recorded from NVIDIA Apex."""

import pytest
import torch

from tests.support import golden

TARGETS = ("scaled_", "generic_scaled_", "fused_rotary_", "xentropy_cuda")


@pytest.mark.parametrize("case", golden.cases("call", *TARGETS))
def test_recorded_call(case, device):
    args = golden.copy_to(case["args"], device)
    result = golden.resolve(case["target"])(*args)
    torch.testing.assert_close(result, case["result"], check_device=False)
    torch.testing.assert_close(args, case["args"], rtol=0, atol=0, check_device=False)
