"""Private PyTorch names stand in `compat` alone, and each one resolves."""

import pytest
import torch

from apex._core import compat
from apex._core.compat import names, state, subclasses, tensors, training  # noqa: F401


@pytest.mark.parametrize("name", names.EXPECTED, ids=lambda name: name.path)
def test_it_resolves(name):
    assert name.get() is not None or name.path.endswith("_active_ddp_module")


def test_a_name_that_is_gone_fails_when_it_is_used(monkeypatch):
    monkeypatch.setattr(names, "EXPECTED", [])
    function = names.Private("torch._C:_long_gone").function()
    with pytest.raises(RuntimeError, match=r"needs torch\._C\._long_gone, which PyTorch"):
        function()


def test_private_attributes_of_objects():
    x, module = torch.ones(2), torch.nn.Linear(2, 2)
    assert (tensors.version_of(x.add_(1)), tensors.is_view(x[:1])) == (1, True)
    assert not state.in_forward_ad() and not state.in_dispatch_mode()
    assert not compat.call_is_observed(module)
    handle = torch.nn.modules.module.register_module_forward_hook(lambda *args: None)
    assert compat.call_is_observed(module)
    handle.remove()
    optimizer = torch.optim.SGD(module.parameters(), lr=1.0)
    assert compat.step_is_observed(optimizer) == (compat.TORCH_VERSION < (2, 0))
