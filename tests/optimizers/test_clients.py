"""What training frameworks do to an optimizer that they are handed."""

import pytest
import torch

from apex.multi_tensor_apply import multi_tensor_applier
from apex.optimizers import FusedAdam
from tests.optimizers.oracle import assert_same, build, give_grads, make_params, train


def reference(device, dtype=torch.float32, steps=3, **options):
    params = make_params(device, dtype)
    train(build("FusedAdam", params, **options), range(steps))
    return params


def test_parameters_are_replaced_by_fp32_copies_and_state_is_made_ahead(device):
    """As Megatron does."""
    optimizer = build("FusedAdam", make_params(device, torch.bfloat16))
    params = optimizer.param_groups[0]["params"]
    for at, copy in enumerate(make_params(device)):
        params[at] = copy
        assert len(optimizer.state[copy]) == 0
        optimizer.state[copy].update({k: torch.zeros_like(copy) for k in ("exp_avg", "exp_avg_sq")})
    optimizer.param_groups = [dict(optimizer.param_groups[0], wd_mult=1.0)]
    optimizer.load_state_dict(optimizer.state_dict())
    train(optimizer, range(3))
    assert_same(params, reference(device))
    assert (optimizer.param_groups[0]["step"], optimizer.param_groups[0]["wd_mult"]) == (3, 1)


@pytest.mark.parametrize("stage", [2, 3])
def test_groups_are_stepped_one_at_a_time(stage, device):
    """As DeepSpeed's ZeRO does."""
    params = make_params(device)
    optimizer = build("FusedAdam", [{"params": [param]} for param in params])
    groups = optimizer.param_groups
    for seed in range(3):
        give_grads(params, seed)
        for group, param in zip(groups, params):
            param.data = param.data.clone()
            if stage == 2:
                optimizer.param_groups = [group]
            else:
                for other in groups:
                    other["params"] = [param] if other is group else []
            optimizer.step()
    assert_same(params, reference(device))
    assert [group["step"] for group in groups] == [3] * 4


class OwnStep(FusedAdam):
    """Calls the kernels itself, as fairseq's and NeMo's subclasses do."""

    def step(self):
        (group,), (masters,) = self.param_groups, self.param_groups_master
        params, group["step"] = group["params"], group.get("step", 0) + 1
        for param in params:
            if len(self.state[param]) == 0:
                zeros = torch.zeros_like(param, dtype=torch.float32)
                self.state[param].update(exp_avg=zeros, exp_avg_sq=zeros.clone())
        lists = [[p.grad.data for p in params], [p.data for p in params]]
        lists += [[self.state[p][key] for p in params] for key in ("exp_avg", "exp_avg_sq")]
        rule = (group["lr"], *group["betas"], group["eps"], group["step"], self.adam_w_mode)
        rule += (int(group["bias_correction"]), group["weight_decay"])
        if self.master_weights:
            function = self.multi_tensor_adam_capturable_master
            lists, rule = [*lists, masters["params"]], (*rule, torch.ones(1).to(params[0].device))
        else:
            function = self.multi_tensor_adam
        multi_tensor_applier(function, self._dummy_overflow_buf, lists, *rule)


@pytest.mark.parametrize(
    ("dtype", "masters"), [(torch.float32, False), (torch.float32, True), (torch.float16, True)]
)
def test_a_subclass_with_its_own_step(dtype, masters, device):
    params = make_params(device, dtype)
    train(OwnStep(params, lr=0.01, weight_decay=0.1, master_weights=masters), range(3))
    torch.testing.assert_close(params, reference(device, dtype, master_weights=masters))


def test_a_step_count_that_is_written_from_outside_is_used(device):
    param = torch.zeros(1, device=device)
    param.grad = torch.ones_like(param)
    optimizer = FusedAdam([param], lr=1.0, betas=(0.5, 0.75))
    optimizer.param_groups[0]["step"] = 10_000
    optimizer.step()
    assert param.item() == pytest.approx(-0.5 / 0.25**0.5)
