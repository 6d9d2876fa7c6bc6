"""Parameters that a sharded optimizer trains for only a part of the run, or must refuse."""

import pytest
import torch
from torch import nn

from tests.sharded.training import Exact, adam, backward, gradients, lamb, make_params

pytestmark = pytest.mark.no_launch


@pytest.mark.parametrize(
    ("build", "options", "saving"),
    [
        (adam, {}, {}),
        (adam, {"capturable": True}, {}),
        (lamb, {}, {}),
        (lamb, {}, {"gather": True}),
    ],
)
def test_frozen_and_added_parameters_keep_their_own_counts(build, options, saving, real_device):
    params = make_params(real_device)
    exact = [Exact([param], trust=build is lamb) for param in params]
    params[1].requires_grad_(False)
    optimizer = build(params[:2], **options)
    for seed, trained in enumerate([(0,), (0,), (0, 1), (0, 2), (0, 2), (0, 1, 2), (0, 1, 2)]):
        if seed == 3:
            optimizer.add_param_group({"params": params[2:]})
        if seed == 4 and (build is adam or saving):  # A shard loads only into the same buckets.
            saved = optimizer.state_dict(**saving)
            optimizer = build([{"params": params[:2]}, {"params": params[2:]}], **options)
            optimizer.load_state_dict(saved)
        optimizer.load_state_dict(optimizer.state_dict(**saving))
        params[1].requires_grad_(1 in trained)
        grads = gradients(params, seed)
        optimizer.zero_grad()
        for at in trained:
            backward([params[at]], [grads[at]])
            exact[at].step([grads[at]])
        optimizer.step()
    for own, param in zip(exact, params):
        own.check([param])


@pytest.mark.parametrize("build", [adam, lamb])
def test_two_parameters_in_one_memory_are_refused(build):
    whole = nn.Parameter(torch.ones(8))
    with pytest.raises(ValueError, match="must not share memory"):
        build([{"params": [whole]}, {"params": [nn.Parameter(whole.data[4:])]}])
