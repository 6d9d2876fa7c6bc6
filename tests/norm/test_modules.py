"""The classes: what they store, the dtypes they return, and what their clients rely on."""

import copy
import inspect
import itertools
import pickle
import types

import pytest
import torch
from torch import nn

import apex
from apex._core import compat
from apex.contrib.layer_norm import FastLayerNorm
from apex.normalization import (
    FusedLayerNorm,
    FusedRMSNorm,
    MixedFusedLayerNorm,
    MixedFusedRMSNorm,
)
from tests.norm.oracle import BF16, F16, F32, F64, check_module, randomized
from tests.support.numerics import FLOAT_DTYPES

PLAIN = [FusedLayerNorm, FusedRMSNorm]
MIXED = [MixedFusedLayerNorm, MixedFusedRMSNorm]
ALL = [*PLAIN, *MIXED, FastLayerNorm]


def test_the_dotted_name_is_the_module():
    assert isinstance(apex.normalization.fused_layer_norm, types.ModuleType)
    assert FusedRMSNorm.__module__ == "apex.normalization.fused_layer_norm"
    assert FusedRMSNorm.__name__ == "FusedRMSNorm"


def test_layer_norm_stores_what_apex_does():
    module = FusedLayerNorm([3, 8], 1e-3, True, True)
    assert FusedLayerNorm.__bases__ == FusedRMSNorm.__bases__ == (nn.Module,)
    assert type(module.normalized_shape) is torch.Size and module.normalized_shape == (3, 8)
    assert (module.eps, module.elementwise_affine, module.memory_efficient) == (1e-3, True, True)
    assert list(module.state_dict()) == ["weight", "bias"]
    assert FusedLayerNorm(8).extra_repr() == "torch.Size([8]), eps=1e-05, elementwise_affine=True"
    bare = FusedLayerNorm(8, elementwise_affine=False)
    assert bare.weight is None and bare.bias is None and not bare.state_dict()


def test_rms_norm_has_no_bias_attribute():
    assert not hasattr(FusedRMSNorm(8), "bias") and not hasattr(MixedFusedRMSNorm(8), "bias")
    assert list(FusedRMSNorm(8).state_dict()) == ["weight"]


def test_fast_layer_norm_calls_eps_epsilon():
    module = FastLayerNorm(8, 1e-3)
    assert module.epsilon == 1e-3 and not hasattr(module, "eps") and not module.memory_efficient


@pytest.mark.parametrize("kind", ALL)
def test_reset_parameters_after_a_copy(kind):
    module = copy.deepcopy(randomized(kind(8)))
    module.reset_parameters()
    for name, parameter in module.named_parameters():
        assert parameter.tolist() == [float(name == "weight")] * 8


@pytest.mark.parametrize("kind", ALL)
def test_pickles_name_only_public_modules(kind):
    module, x = randomized(kind(8)), torch.randn(2, 8)
    data = pickle.dumps(module)
    assert b"apex._" not in data
    restored = pickle.loads(data)
    vars(restored).pop("zero_centered_gamma", None)  # Apex's pickles lack it.
    assert torch.equal(restored(x), module(x))


@pytest.mark.parametrize("kind", ALL)
def test_pytorch_keywords_are_honoured(kind):
    module = kind(8, device="meta", dtype=BF16)
    assert {(p.device.type, p.dtype) for p in module.parameters()} == {("meta", BF16)}
    if compat.TORCH_VERSION >= (2, 0):  # Earlier ones have few operators for meta tensors.
        assert module(torch.empty(3, 8, device="meta", dtype=BF16)).shape == (3, 8)
    if "RMS" not in kind.__name__:
        assert list(kind(8, bias=False).state_dict()) == ["weight"]


@pytest.mark.parametrize("kind", MIXED)
def test_mixed_keywords(kind):
    assert kind(8, sequence_parallel_enabled=True).elementwise_affine
    with pytest.warns(UserWarning, match="elementwise_affine"):
        kind(8, elementwise_affine=True)
    with pytest.warns(UserWarning), pytest.raises(RuntimeError, match="elementwise_affine"):
        kind(8, elementwise_affine=False)
    memory_efficient = inspect.signature(kind).parameters["memory_efficient"]
    assert memory_efficient.kind is inspect.Parameter.KEYWORD_ONLY


@pytest.mark.parametrize("kind", ALL)
@pytest.mark.parametrize(
    ("x", "weight"), list(itertools.product([*FLOAT_DTYPES, F64], repeat=2)), ids=str
)
@pytest.mark.no_launch
def test_every_pairing_of_dtypes(real_device, kind, x, weight):
    follows_weight = kind not in PLAIN or (x == F32 and weight in (F16, BF16))
    module = randomized(kind(24, device=real_device, dtype=weight))
    y = check_module(module, torch.randn(5, 24, device=real_device, dtype=x))
    assert y.dtype == (weight if follows_weight else x)


@pytest.mark.parametrize(("x", "weight", "y"), [(F32, F16, F16), (BF16, F32, BF16)], ids=str)
def test_t5_and_fp32_weights_run_kernels(device, x, weight, y):
    module = randomized(FusedRMSNorm(24, eps=1e-6, device=device, dtype=weight))
    assert check_module(module, torch.randn(5, 24, device=device, dtype=x)).dtype == y


@pytest.mark.parametrize("kind", PLAIN)
def test_without_parameters_the_dtype_is_the_inputs(device, kind):
    x = torch.randn(5, 24, device=device, dtype=BF16)
    assert check_module(kind(24, elementwise_affine=False), x).dtype == BF16


@pytest.mark.parametrize("kind", ALL)
def test_autocast_reads_fp32_and_returns_its_dtype(device, kind):
    module = randomized(kind(24, device=device))
    with torch.autocast(device.type, BF16):
        # The comparison is with unrounded inputs, so a cast of any of them would fail it.
        assert check_module(module, torch.randn(5, 24, device=device)).dtype == BF16
        assert module.double()(torch.randn(5, 24, device=device, dtype=F64)).dtype == F64


@pytest.mark.parametrize("kind", PLAIN)
def test_zero_centered_weights_start_as_the_identity(device, kind):
    module, x = kind(24, zero_centered_gamma=True, device=device), torch.randn(5, 24, device=device)
    assert not module.weight.any()
    assert torch.equal(module(x), kind(24, device=device)(x))
    check_module(randomized(module), x)


@pytest.mark.parametrize("kind", PLAIN)
def test_residual_form_keeps_an_fp32_stream(device, kind):
    module = randomized(kind(24, device=device))
    x, residual = torch.randn(5, 24, device=device, dtype=BF16), torch.randn(5, 24, device=device)
    with torch.autocast(device.type, BF16):
        y, stream = module(x, residual)
        assert stream.dtype == F32 and torch.equal(stream, x + residual)
        torch.testing.assert_close(y, module(stream))


@pytest.mark.parametrize("leading", [(), (1,), (2, 1, 3)])
def test_leading_and_trailing_dimensions(device, leading):
    module = randomized(FusedLayerNorm((3, 8), device=device))
    check_module(module, torch.randn(*leading, 3, 8, device=device))


def test_parameters_may_be_replaced_between_calls(device):
    module, x = FusedLayerNorm(24, device=device), torch.randn(5, 24, device=device)
    module(x)
    donor = randomized(nn.LayerNorm(24, device=device))
    module.weight, module.bias, module.eps = donor.weight, donor.bias, 0.5
    check_module(module, x)
    module.weight = nn.Parameter(torch.ones(23, device=device))
    with pytest.raises(RuntimeError, match=r"weight must be .* shape \(24,\)"):
        module(x)


@pytest.mark.parametrize("memory_efficient", [False, True])
def test_fast_layer_norm_takes_any_width(device, memory_efficient):
    module = randomized(FastLayerNorm(24, 1e-5, memory_efficient, device=device))
    check_module(module, torch.randn(2, 3, 24, device=device))
    with pytest.raises(RuntimeError, match=r"ends in \(24,\)"):
        module(torch.randn(4, 12, device=device))


@pytest.mark.no_launch
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: FusedLayerNorm(7, device=x.device)(x), r"ends in \(7,\), got .* \(2, 8\)"),
        (lambda x: FusedLayerNorm((1, 2, 8), device=x.device)(x), "ends in"),
        (lambda x: FusedRMSNorm((), device=x.device)(x), "at least one dimension"),
        (lambda x: FusedRMSNorm(8, device=x.device)(x.long()), "floating-point"),
        (lambda x: FastLayerNorm(8, -1.0, device=x.device)(x), "eps must be"),
        (lambda x: FusedLayerNorm(8, device="meta")(x), "weight must be .* on meta"),
        (lambda x: FusedLayerNorm(8, device=x.device)(x, x[0]), "residual must be"),
        (lambda x: FusedLayerNorm(8, device=x.device)(x, x.int()), "residual must be"),
    ],
)
def test_bad_arguments(device, call, message):
    with pytest.raises(RuntimeError, match=message):
        call(torch.randn(2, 8, device=device))
