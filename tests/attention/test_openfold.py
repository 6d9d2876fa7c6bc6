"""OpenFold's attention and LayerNorm against their formulas in fp64."""

import importlib

import pytest
import torch

from apex._attention import norm
from apex.contrib import openfold_triton as openfold
from tests.attention.checking import assert_matches, formula, randn

pytestmark = pytest.mark.no_launch
SHAPES = [  # The leading dimensions of q, the mask and the bias, then queries, keys and channels.
    ((1, 3, 2), (1, 3, 1), (1, 1, 2), 16, 16, 16),
    ((3, 2), (1, 3, 1), (1, 1, 2), 8, 8, 32),
    ((2, 3, 2), (2, 3, 1), (2, 1, 2), 5, 7, 6),
    ((2,), (), (1,), 3, 9, 8),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shapes", SHAPES)
def test_attention(real_device, shapes, dtype):
    leading, of_mask, of_bias, queries, keys, channels = shapes
    q, k, v = (randn(real_device, dtype, *leading, n, channels) for n in (queries, keys, keys))
    bias = randn(real_device, dtype, *of_bias, keys, queries).transpose(-1, -2)
    mask = torch.randint(2, (*of_mask, 1, keys)).to(q)
    mask.view(-1, keys)[1:2] = 0
    added = (mask.double() - 1) * 1e9

    def biased(q, k, v, bias):
        return formula(q, k, v, bias + added)

    leaves = [q, k, v, bias]
    found = openfold.AttnTri(q, k, v, mask, bias, 1e9, False)
    assert_matches(found, lambda *leaves: biased(*leaves).view(q.shape), leaves)
    assert_matches(openfold.AttnBiasJIT(q, k, v, mask, bias, 1e9), biased, leaves)
    found = openfold.AttnNoBiasJIT(q, k, v, mask, 1e9)
    assert_matches(found, lambda q, k, v: biased(q, k, v, 0), leaves[:3])
    assert_matches(openfold.AttnTri(q, k, v), formula, leaves[:3])


@pytest.mark.parametrize("with_family", [True, False])
def test_layer_norm(real_device, with_family, monkeypatch):
    if not with_family:
        monkeypatch.setattr(norm, "normalize", None)
    x = randn(real_device, torch.bfloat16, 2, 3, 5, 32).transpose(1, 2)
    weight, bias = (randn(real_device, torch.float32, 32) for _ in range(2))
    with torch.autocast(real_device.type, torch.bfloat16):
        y = openfold.LayerNormSmallShapeOptImpl.apply(x, (32,), weight, bias, 0.1)
    assert y.dtype is x.dtype and y.is_contiguous()
    assert_matches(y, lambda x, w, b: torch.layer_norm(x, (32,), w, b, 0.1), [x, weight, bias])


def test_what_openfold_asks():
    can = openfold.CanSchTriMHA
    assert can(torch.Size([1, 256, 4, 256, 32])) and can([1, 16, 8, 256, 32], training=False)
    assert can((1, 128, 4, 256, 16), training=False) and can([1, 32, 8, 128, 32])
    assert not can([1, 128, 4, 256, 32], training=False)
    assert not can([1, 32, 8, 128, 32], training=False)
    assert not can([1, 256, 8, 256, 32]) and not can([1, 32, 4, 256, 32], has_bias=False)
    flags = []
    for switch in (openfold.mha.enable, openfold.mha.disable):
        switch()
        flags.append(openfold.mha.is_enabled())
    assert flags == [True, False]
    for gpu in ("ampere", "hopper"):
        module = importlib.import_module(f"{openfold.__name__}._layer_norm_config_{gpu}")
        assert getattr(module, f"_auto_tuned_config_{gpu}")[8] == openfold._tuneable_triton_kernels
