import pytest
import torch

from apex.linear_attention import delta_gates
from tests.linear_attention.steps import check, sliced
from tests.support.numerics import LAYOUTS


def formula(a, b, log_rate, shift):
    g = -log_rate.exp() * torch.logaddexp(a + shift, torch.zeros_like(a))
    return g, None if b is None else 1 / (1 + (-b).exp())


def inputs(device, shape=(2, 35, 19), dtype=torch.float32):
    return [torch.randn(size).to(device, dtype) for size in (shape, shape, shape[-1], shape[-1])]


@pytest.mark.parametrize("layout", [*LAYOUTS.values(), sliced])
def test_any_layout_is_read(device, layout):
    check(delta_gates, formula, inputs(device), layout)


def test_the_decay_is_fp32_whatever_the_inputs_are(device):
    a, _, log_rate, shift = inputs(device, dtype=torch.bfloat16)
    assert delta_gates(a, None, log_rate, shift)[0].dtype is torch.float32
    check(delta_gates, formula, (a, None, log_rate, shift))


@pytest.mark.parametrize("trained", [[0], [1], [2], [3]])
def test_each_gradient_alone(device, trained):
    check(delta_gates, formula, inputs(device), trained=trained)


def test_large_values_do_not_overflow(device):
    a, b, log_rate, shift = inputs(device)
    check(delta_gates, formula, (200 * a, 50 * b, log_rate, shift))


@pytest.mark.parametrize(("place", "name"), [(1, "b"), (2, "log_rate"), (3, "shift")])
def test_a_wrong_shape_is_named(place, name):
    given = inputs("cpu")
    given[place] = torch.ones(3)
    with pytest.raises(RuntimeError, match=f"^{name} must be"):
        delta_gates(*given)
