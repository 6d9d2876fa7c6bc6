"""Functions, autograd functions, low-level modules, named operators and autocast helpers."""

import inspect

import pytest
import torch

import fast_layer_norm
import fused_layer_norm_cuda as low_level
from apex import _autocast_utils
from apex._core import compat
from apex.contrib.layer_norm.layer_norm import FastLayerNormFN, _fast_layer_norm
from apex.normalization import fused_layer_norm as api
from apex.normalization import normalize
from tests.norm.oracle import BF16, F16, F32, check_gradients, doubled, exact_norm
from tests.support.numerics import assert_accurate, strided

# The function, its autograd function, its low-level forward, and how many parameters it takes.
FORMS = [
    ("fused_layer_norm_affine", "FusedLayerNormAffineFunction", "forward_affine", 2),
    ("fused_layer_norm", "FusedLayerNormFunction", "forward", 0),
    ("fused_rms_norm_affine", "FusedRMSNormAffineFunction", "rms_forward_affine", 1),
    ("fused_rms_norm", "FusedRMSNormFunction", "rms_forward", 0),
    (
        "mixed_dtype_fused_layer_norm_affine",
        "FusedLayerNormAffineMixedDtypesFunction",
        "forward_affine_mixed_dtypes",
        2,
    ),
    (
        "mixed_dtype_fused_rms_norm_affine",
        "FusedRMSNormAffineMixedDtypesFunction",
        "rms_forward_affine_mixed_dtypes",
        1,
    ),
]
SHAPE, EPS = (3, 8), 1e-6


class Problem:
    def __init__(self, device, form, shape=SHAPE):
        self.name, self.function_name, self.forward_name, count = form
        self.centered = "rms" not in self.name
        self.dtype = F16 if "mixed" in self.name else F32
        # Small enough that eps matters.
        self.x = (torch.randn(5, *shape, device=device) * 3e-3).requires_grad_()
        self.parameters = [
            (torch.rand(shape, device=device) + 0.5).to(self.dtype).requires_grad_()
            for _ in range(count)
        ]
        self.inputs = [self.x, *self.parameters]
        self.exact = [doubled(tensor) for tensor in self.inputs]
        x, weight, bias = (*self.exact, None, None)[:3]
        self.expected = exact_norm(x, weight, bias, len(shape), EPS, self.centered)

    def check(self, y):
        assert y.dtype == self.dtype
        check_gradients(y, self.expected, self.inputs, self.exact)

    def check_forward(self, y, *statistics):
        rows = self.exact[0].detach().flatten(1)
        mean = rows.mean(1, keepdim=True) * self.centered
        expected = [mean.flatten(), ((rows - mean).pow(2).mean(1) + EPS).rsqrt()]
        assert y.dtype == self.dtype and len(statistics) == 1 + self.centered
        assert_accurate(y, self.expected)
        for found, wanted in zip(statistics[::-1], expected[::-1]):
            assert found.dtype == F32
            assert_accurate(found, wanted)

    def check_backward(self, dy, gradients, ulps=64):
        expected = torch.autograd.grad(self.expected, self.exact, dy.double())
        gradients = gradients if self.parameters else [gradients]
        assert len(gradients) == len(expected)
        for found, wanted in zip(gradients, expected):
            assert_accurate(found, wanted, ulps=ulps)


def forms(rows=FORMS):
    return pytest.mark.parametrize("form", rows, ids=[row[0] for row in rows])


@forms()
def test_functions_default_to_the_smaller_eps(device, form):
    problem = Problem(device, form)
    problem.check(getattr(api, problem.name)(*problem.inputs, list(SHAPE)))


@forms()
@pytest.mark.parametrize("subclass", [False, True])
def test_autograd_functions_ignore_autocast(device, form, subclass):
    problem = Problem(device, form)
    function = getattr(api, problem.function_name)
    assert issubclass(function, torch.autograd.Function)
    assert inspect.getfullargspec(function.forward).args[-1] == "memory_efficient"
    function = type("Derived", (function,), {}) if subclass else function
    with torch.autocast(device.type, BF16):
        y = function.apply(*problem.inputs, SHAPE, EPS)
        assert getattr(api, problem.name)(*problem.inputs, SHAPE).dtype == BF16
    problem.check(y)


@forms(FORMS[:4])
def test_second_derivatives_of_a_derived_function(device, form):
    problem = Problem(device, form)
    function = type("Derived", (getattr(api, problem.function_name),), {})

    def penalty_gradient(y, x):
        (dx,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
        return torch.autograd.grad(dx.pow(2).sum() + x.sum(), x)[0]

    found = penalty_gradient(function.apply(*problem.inputs, SHAPE, EPS), problem.x)
    assert_accurate(found, penalty_gradient(problem.expected, problem.exact[0]), ulps=256)
    with pytest.raises(RuntimeError, match="memory_efficient=False"):
        penalty_gradient(function.apply(*problem.inputs, SHAPE, EPS, True), problem.x)


def test_normalize_ignores_autocast(device):
    problem = Problem(device, FORMS[0])
    with torch.autocast(device.type, BF16):
        y = normalize(*problem.inputs, eps=EPS, shape=list(SHAPE))
        assert normalize(problem.x, centered=False, dtype=F16).dtype == F16
    problem.check(y)
    with pytest.raises(RuntimeError, match="dtype must be a floating-point"):
        normalize(problem.x, dtype=torch.int32)


def test_timm_passes_permuted_input_and_no_parameters(device):
    x = torch.randn(2, 24, 3, 3, device=device).permute(0, 2, 3, 1).requires_grad_()
    y, exact = api.fused_layer_norm_affine(x, None, None, (24,), 1e-6), doubled(x)
    assert y.is_contiguous()
    check_gradients(y, exact_norm(exact, None, None, 1, 1e-6, True), [x], [exact])


@pytest.mark.parametrize("function", [FastLayerNormFN.apply, _fast_layer_norm])
def test_megatron_passes_a_computed_weight(device, function):
    assert "memory_efficient" in inspect.getfullargspec(FastLayerNormFN.forward).args
    problem = Problem(device, FORMS[0], (24,))
    weight, bias = problem.parameters
    problem.check(function(problem.x, weight * 1, bias, EPS, True))


@pytest.mark.parametrize(
    ("x", "weight", "y"), [(BF16, None, F32), (BF16, F32, F32), (F32, F16, F16)], ids=str
)
def test_manual_rms_norm_keeps_its_dtype_rule(x, weight, y):
    x, weight = torch.randn(4, 8).to(x), weight and torch.randn(8).to(weight)
    found = api.manual_rms_norm(x, (8,), weight, 1e-5)
    assert found.dtype == y
    assert_accurate(found, exact_norm(x.double(), doubled(weight), None, 1, 1e-5, False))


@forms()
@pytest.mark.parametrize("memory_efficient", [False, True])
def test_low_level_module(device, form, memory_efficient):
    problem = Problem(device, form)
    forward = getattr(low_level, problem.forward_name)
    name = problem.forward_name.replace("forward", "backward").replace("_mixed_dtypes", "")
    y, *statistics = results = forward(problem.x, SHAPE, *problem.parameters, EPS)
    assert type(results) is list and not y.requires_grad
    problem.check_forward(*results)

    dy = torch.randn_like(y) / 16
    statistics[-1] = strided(statistics[-1])
    if memory_efficient and problem.centered:
        statistics[0] = None
    # Callers from before `memory_efficient` omit it.
    saved, flag = (y, [True]) if memory_efficient else (problem.x, [])
    backward = getattr(low_level, name)
    gradients = backward(dy, *statistics, saved, SHAPE, *problem.parameters, EPS, *flag)
    problem.check_backward(dy, gradients, 2**15 if saved.dtype == F16 else 64)


@pytest.mark.parametrize("memory_efficient", [False, True])
def test_fast_low_level_module(device, memory_efficient):
    problem = Problem(device, FORMS[0], (24,))
    gamma, beta = problem.parameters
    y, mu, rsigma = results = fast_layer_norm.ln_fwd(problem.x, gamma, beta, EPS)
    problem.check_forward(*results)
    dy = torch.randn_like(y)
    arguments = (y, None, rsigma, gamma, beta)
    arguments = arguments if memory_efficient else (problem.x, mu, rsigma, gamma, None)
    *gradients, gamma_parts, beta_parts = fast_layer_norm.ln_bwd(dy, *arguments, memory_efficient)
    problem.check_backward(dy, gradients)
    torch.testing.assert_close([gamma_parts.sum(0), beta_parts.sum(0)], gradients[1:])


@pytest.mark.no_launch
def test_low_level_modules_check_their_arguments(device):
    x, w, r = (torch.ones(shape, device=device) for shape in ((4, 8), 8, 4))
    for message, call, arguments in [
        ("weight must be", low_level.forward_affine_mixed_dtypes, (x, [8], r, w, EPS)),
        ("bias must be", low_level.forward_affine_mixed_dtypes, (x, [8], w, w.to("meta"), EPS)),
        ("contiguous", low_level.rms_forward_affine_mixed_dtypes, (x, [8], strided(w), EPS)),
        ("invvar must be", low_level.rms_backward, (x, w, x, [8], EPS, False)),
        ("invvar must be", low_level.rms_backward, (x, r.half(), x, [8], EPS, False)),
        ("mean must be", low_level.backward, (x, None, r, x, [8], EPS, False)),
        ("gradient must be", low_level.backward, (x[:2], r, r, x, [8], EPS, False)),
        ("needs beta", fast_layer_norm.ln_bwd, (x, x, None, r, w, None, True)),
    ]:
        with pytest.raises(RuntimeError, match=message):
            call(*arguments)


@pytest.mark.skipif(not compat.HAS_CUSTOM_OP, reason="needs custom operators")
@forms(FORMS[:4])
def test_named_operators(device, form):
    assert api.supports_custom_op()
    problem = Problem(device, form)
    forward, backward = (getattr(api, f"{problem.name}_{end}") for end in ("fwd", "bwd"))
    assert forward is getattr(torch.ops.apex, f"{problem.name}_fwd")
    y, *statistics = forward(*problem.inputs, SHAPE, EPS)
    problem.check_forward(y, *statistics)
    dy = torch.randn_like(y)
    gradients = backward(dy, *statistics, problem.x, SHAPE, *problem.parameters, EPS)
    problem.check_backward(dy, gradients)

    problem = Problem(device, form)
    problem.check(forward(*problem.inputs, SHAPE, EPS, True)[0])


@pytest.mark.no_launch
def test_autocast_helpers(real_device):
    x = torch.ones(2, device=real_device)
    arguments = (x, [x, {"a": x}], x.double(), x.long(), "text", None)
    assert _autocast_utils._cast_if_autocast_enabled(*arguments)[0] is x
    assert _autocast_utils._get_current_dtype(F16) == F32
    assert _autocast_utils._get_autocast_dtypes()[0] == F16
    with torch.autocast(real_device.type, BF16):
        first, (second, mapping), *rest = _autocast_utils._cast_if_autocast_enabled(*arguments)
        assert _autocast_utils._get_current_dtype() == (BF16 if x.is_cuda else F32)
    assert first.dtype == second.dtype == mapping["a"].dtype == BF16
    assert all(found is given for found, given in zip(rest, arguments[2:]))
