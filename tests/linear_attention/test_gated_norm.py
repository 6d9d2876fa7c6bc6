from functools import partial

import pytest
import torch
import torch.nn.functional as F

from apex.linear_attention import gated_rms_norm
from tests.linear_attention.steps import check, sliced
from tests.support.numerics import LAYOUTS

slow = partial(pytest.param, marks=pytest.mark.slow)


def formula(x, gate, weight, eps=1e-6, activation="silu", gate_first=False, groups=1):
    gate = F.silu(gate) if activation == "silu" else gate.sigmoid()
    parts = (x * gate if gate_first else x).chunk(groups, -1)
    parts = [h / (h.square().mean(-1, keepdim=True) + eps).sqrt() for h in parts]
    return torch.cat(parts, -1) * weight * (1 if gate_first else gate)


def inputs(device, shape, dtype=torch.float32, weights=None):
    x, gate = (torch.randn(shape).to(device, dtype) for _ in range(2))
    return x, gate, torch.randn(shape[-1]).to(device, weights or dtype)


@pytest.mark.parametrize("layout", [*LAYOUTS.values(), sliced])
def test_any_layout_is_read(device, layout):
    check(gated_rms_norm, formula, inputs(device, (3, 301, 16)), layout)


@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ((67, 32), torch.float32, {"activation": "sigmoid", "gate_first": True, "groups": 2}),
        ((2, 35, 128), torch.bfloat16, {"eps": 0.5}),
        slow((9, 192), torch.float16, {"activation": "sigmoid"}),
        slow((9, 3 * 520), torch.bfloat16, {"gate_first": True, "groups": 3}),
        slow((3, 8200), torch.bfloat16, {"gate_first": True}),
        slow((5, 7), torch.float32, {}),
    ],
)
def test_other_forms(device, shape, dtype, options):
    ours, exact = (partial(function, **options) for function in (gated_rms_norm, formula))
    check(ours, exact, inputs(device, shape, dtype))


@pytest.mark.parametrize("trained", [[0], [1], [2]])
def test_each_gradient_alone(device, trained):
    check(gated_rms_norm, formula, inputs(device, (5, 16)), trained=trained)


@pytest.mark.slow
def test_each_tensor_may_have_its_own_dtype(device):
    x, gate, weight = inputs(device, (5, 16), torch.bfloat16, torch.float32)
    ours = partial(gated_rms_norm, dtype=torch.float32)
    assert ours(x, gate.half(), weight).dtype is torch.float32
    check(ours, formula, (x, gate.half(), weight))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"gate": torch.ones(6)}, r"gate must be .* \(2, 6\)"),
        ({"weight": torch.ones(3)}, r"weight must be .* \(6,\)"),
        ({"groups": 4}, "groups must divide the 6 channels"),
        ({"eps": -1.0}, "eps must be 0 or more"),
        ({"dtype": torch.int32}, "dtype must be a floating-point dtype"),
        ({"activation": "gelu"}, 'activation must be "silu" or "sigmoid"'),
    ],
)
def test_bad_arguments_are_named(change, words):
    given = dict(zip(("x", "gate", "weight"), inputs("cpu", (2, 6))))
    with pytest.raises((RuntimeError, TypeError, ValueError), match=words):
        gated_rms_norm(**{**given, **change})
