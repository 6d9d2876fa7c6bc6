"""Takes an optimizer's step beside the oracle's, and compares."""

import torch

from tests.support.numerics import assert_accurate


def checked_step(oracle, step=None, grad_scale=1.0):
    optimizer = oracle.optimizer
    oracle.step(from_params=not optimizer.master_weights, grad_scale=grad_scale)
    (step or optimizer.step)()
    for param, exact in oracle.weights.items():
        state = optimizer.state.get(param, {})
        weight = state.get("master_param", param.detach())
        assert torch.equal(weight.to(param.dtype), param)
        assert_accurate(weight, exact)
        for key in state.keys() & oracle.state.get(param, {}).keys():
            assert state[key].dtype == torch.promote_types(param.dtype, torch.float32)
            assert_accurate(state[key], oracle.state[param][key], ulps=64)
