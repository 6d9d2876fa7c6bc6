"""Apex's names, parameters and recorded results, and what bad arguments raise."""

import copy
import math
import pickle

import pytest
import torch
from torch import nn

from apex import fused_dense
from apex._core import compat
from apex._core.compat import TORCH_VERSION
from apex.fused_dense import FusedDense, FusedDenseGeluDense, FusedSwiGLU
from apex.mlp import MLP, MlpFunction, mlp_function
from tests.dense.oracle import build, check, draw, every_block, main_blocks
from tests.support import golden


@pytest.mark.no_launch
@pytest.mark.parametrize("path", ["plain", "epilogue"])
@pytest.mark.parametrize("case", golden.cases("module", "apex.fused_dense", "apex.mlp"))
def test_recorded_modules(device, needs_products, force, epilogues, case, path):
    needs_products(device, case["x"].dtype)
    if case["x"].dtype == torch.bfloat16 and device.type == "cpu" and compat.TORCH_VERSION < (2, 1):
        pytest.skip("this PyTorch's bf16 products on the CPU are less accurate than the recording")
    force(path)
    case = golden.copy_to(case, device)
    x = case["x"].requires_grad_()
    module = golden.resolve(case["target"])(*case["args"], **case["kwargs"]).to(x)
    module.load_state_dict(case["state"])
    y = module(x)
    y.backward(case["dy"])
    found = {"y": y, "dx": x.grad, **{name: p.grad for name, p in module.named_parameters()}}
    for name, recorded in {"y": case["y"], "dx": case["dx"], **case["grads"]}.items():
        bound = (2**-7 if x.dtype == torch.bfloat16 else 1e-5) * recorded.abs().max().item()
        torch.testing.assert_close(found[name], recorded, rtol=0, atol=bound)
    if x.is_cuda and isinstance(module, FusedDenseGeluDense):
        assert epilogues == ["activation", "gradient"] * (path == "epilogue")


@pytest.mark.parametrize("bias", [True, False])
def test_initialised_as_linear_layers_are(bias):
    modules = [FusedDense(5, 7, bias), FusedDenseGeluDense(5, 7, 3, bias)]
    torch.manual_seed(0)
    layers = [nn.Linear(5, 7, bias), nn.Linear(5, 7, bias), nn.Linear(7, 3, bias)]
    expected, found = (list(nn.ModuleList(group).parameters()) for group in (layers, modules))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_mlp_draws_all_weights_and_then_all_biases():
    module = MLP([4, 8, 2])
    torch.manual_seed(0)
    draws = [((8, 4), 2 / 12), ((2, 8), 2 / 10), ((8,), 1 / 8), ((2,), 1 / 2)]
    expected = [torch.empty(shape).normal_(0, math.sqrt(variance)) for shape, variance in draws]
    torch.testing.assert_close(module.weights + module.biases, expected, rtol=0, atol=0)


def test_state_and_attributes():
    assert list(FusedDense(2, 3).state_dict()) == ["weight", "bias"]
    assert FusedDense(2, 3, False).bias is None
    assert not isinstance(FusedDense(2, 3), nn.Linear)
    pair = FusedDenseGeluDense(2, 3, 4)
    assert list(pair.state_dict()) == ["weight1", "bias1", "weight2", "bias2"]
    assert (pair.in_features, pair.intermediate_features, pair.out_features) == (2, 3, 4)
    assert list(FusedSwiGLU(2, 3).state_dict()) == [
        f"{n}_proj.weight" for n in ("gate", "up", "down")
    ]
    sizes = [4, 8, 2]
    mlp = MLP(sizes, activation="sigmoid")
    assert list(mlp.state_dict()) == ["weight_0", "bias_0", "weight_1", "bias_1"]
    assert (mlp.num_layers, mlp.mlp_sizes, mlp.bias, mlp.activation) == (2, sizes, 1, 2)
    assert mlp.mlp_sizes is not sizes and mlp.weights[1] is mlp.weight_1
    assert MLP(sizes, bias=False).biases == []
    assert MLP([4, 8]).extra_repr() == "MLP sizes: [4, 8], Bias=1, activation=1"


@every_block
def test_copies_and_meta_tensors(kind):
    module = build(kind, "cpu")
    x = draw(module, 3)
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert torch.equal(twin(x), module(x))
    if TORCH_VERSION >= (2, 0):  # Before that, ReLU refuses meta tensors.
        assert build(kind, "meta")(x.to("meta")).shape == (3, 24)


def test_mlp_uses_the_parameters_that_are_registered_now(device):
    module, donor = MLP([4, 8], device=device), MLP([4, 8], device=device)
    module.weight_0, module.bias_0 = donor.weight_0, donor.bias_0
    x = torch.randn(3, 4, device=device)
    module(x).sum().backward()
    assert torch.equal(module(x), donor(x)) and donor.weight_0.grad is not None


FUNCTIONS = [
    ("dense", True, fused_dense.FusedDenseFunc, "fused_dense"),
    ("dense", False, fused_dense.DenseNoBiasFunc, "dense_no_bias"),
    ("gelu", True, fused_dense.FusedDenseGeluDenseFunc, "fused_dense_gelu_dense"),
]


@pytest.mark.no_launch
@pytest.mark.parametrize("kind, bias, function, stem", FUNCTIONS)
def test_functions_follow_autocast_and_apply_does_not(device, kind, bias, function, stem):
    module = build(kind, device, bias=bias)
    x = draw(module, 2, 3)

    def under_autocast(call):
        return torch.autocast(x.device.type, torch.bfloat16)(
            lambda x: call(x, *module.parameters())
        )

    check(module, x, under_autocast(function.apply))
    for call in (
        getattr(fused_dense, f"{stem}_function"),
        getattr(fused_dense.fused_dense, f"_{stem}"),
    ):
        check(module, x, under_autocast(call), dtype=torch.bfloat16)


@pytest.mark.no_launch
@pytest.mark.parametrize("kind", ["none", "relu", "sigmoid"])
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("call", [MlpFunction.apply, mlp_function], ids=["apply", "function"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_mlp_functions(device, kind, bias, call, dtype):
    mlp = build(kind, device, dtype, bias=bias)
    check(mlp, draw(mlp, 5), lambda x: call(mlp.bias, mlp.activation, x, *mlp.weights, *mlp.biases))


@pytest.mark.no_launch
@main_blocks
def test_bad_inputs(device, kind):
    module = build(kind, device)
    x = torch.ones(3, 16, device=device)
    for bad, message in [
        (x[:, :15], r"weight.* must be .* of shape \(n, 15\)"),
        (x.half(), "weight.* must be torch.float16 .* got torch.float32"),
        (x.to("meta"), "weight.* on meta"),
        (x.long(), "input must be a float32.* got torch.int64"),
        (x[0, 0], "at least one dimension"),
        ([1.0], "got a list"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            module(bad)


@every_block
def test_each_parameter_is_checked(kind):
    module = build(kind, "cpu")
    x = draw(module, 3)
    for name, parameter in module.named_parameters():
        good = parameter.data
        for bad in (good[..., 1:], good[None], good.double()):
            parameter.data = bad
            with pytest.raises(RuntimeError, match="^" + name.replace("_proj.", "_") + " must be"):
                module(x)
        parameter.data = good


def test_bad_options():
    x, weight = torch.ones(2, 2), torch.ones(2, 2)
    for error, message, call in [
        (TypeError, "activation must be", lambda: MLP([2, 2], activation="gelu")),
        (ValueError, "two or more", lambda: MLP([2])),
        (
            ValueError,
            "approximate must be",
            lambda: FusedDenseGeluDense(2, 2, 2, approximate="erf"),
        ),
        (RuntimeError, "activation must be", lambda: mlp_function(0, 3, x, weight)),
        (RuntimeError, "bias must be 0 or 1", lambda: mlp_function(2, 1, x, weight)),
        (RuntimeError, "as many biases", lambda: mlp_function(1, 1, x, weight)),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.parametrize("change", ["hook", "wrapper"])
def test_swiglu_calls_a_layer_that_was_changed(device, change):
    module = build("swiglu", device)
    x = draw(module, 3)
    expected = module(x) - module.down_proj.bias
    if change == "hook":
        module.up_proj.register_forward_hook(lambda layer, args, up: up.relu())
    else:
        module.up_proj = nn.Sequential(module.up_proj, nn.ReLU())
    h = nn.functional.silu(module.gate_proj(x)) * module.up_proj(x)
    torch.testing.assert_close(module(x), module.down_proj(h))
    assert not torch.allclose(module(x) - module.down_proj.bias, expected)


def test_swiglu_fires_a_global_hook_for_each_layer(device):
    module, seen = build("swiglu", device), []
    hook = nn.modules.module.register_module_forward_hook(lambda layer, *_: seen.append(layer))
    try:
        module(draw(module, 3))
    finally:
        hook.remove()
    assert seen == [module.gate_proj, module.up_proj, module.down_proj, module]


@main_blocks
@pytest.mark.no_launch
@pytest.mark.skipif(TORCH_VERSION < (2, 4), reason="needs the counter")
def test_operations_are_counted_as_for_linear_layers(device, kind):
    from torch.utils.flop_counter import FlopCounterMode

    module = build(kind, device)
    check(module, draw(module, 5))
    with FlopCounterMode(display=False) as counter:
        module(draw(module, 5)).sum().backward()
    weights = sum(parameter.numel() for parameter in module.parameters() if parameter.dim() == 2)
    assert counter.get_total_flops() == 6 * 5 * weights
