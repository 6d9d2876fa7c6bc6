"""Multi-head attention against its formula in fp64."""

import copy

import pytest
import torch
from torch.nn.functional import layer_norm

from apex.contrib.multihead_attn import (
    EncdecMultiheadAttn,
    SelfMultiheadAttn,
    fast_mask_softmax_dropout_func,
)
from apex.contrib.multihead_attn.fast_encdec_multihead_attn_func import fast_encdec_attn_func
from apex.contrib.multihead_attn.fast_self_multihead_attn_func import fast_self_attn_func
from tests.attention.checking import assert_matches, randn

pytestmark = pytest.mark.no_launch
T, B, E, H = 5, 3, 16, 2
LAYERS = {
    "in_proj_weight out_proj_weight": lambda: SelfMultiheadAttn(E, H, 0.5),
    "in_proj_weight out_proj_weight in_proj_bias out_proj_bias lyr_nrm_gamma_weights "
    "lyr_nrm_beta_weights": lambda: SelfMultiheadAttn(E, H, 0.5, True, True, mask_additive=True),
    "q_weight k_weight v_weight out_proj_weight q_bias k_bias v_bias out_proj_bias": (
        lambda: SelfMultiheadAttn(E, H, 0.5, True, separate_qkv_params=True)
    ),
    "in_proj_weight_q in_proj_weight_kv out_proj_weight in_proj_bias_q in_proj_bias_kv "
    "out_proj_bias lyr_nrm.weight lyr_nrm.bias": lambda: EncdecMultiheadAttn(
        E, H, 0.5, True, True, "default"
    ),
}


def weights(scores, added):
    visible = (scores + added).exp()
    return visible / visible.sum(-1, keepdim=True).clamp_min(1e-100)


def reference(params, query, key, added):
    def project(x, name):
        y = x @ params[name].t() + params.get(name.replace("weight", "bias"), 0)
        return y.view(len(x), B, H, -1).split(E // H, -1)

    norm = [value for name, value in params.items() if name.startswith("lyr")]
    x = layer_norm(query, (E,), *norm) if norm else query
    inputs = [name for name in params if "weight" in name and not name.startswith(("out", "lyr"))]
    q, k, v = (part for name in inputs for part in project(key if "kv" in name else x, name))
    scores = torch.einsum("tbhd,sbhd->bhts", q, k) / (E // H) ** 0.5
    y = torch.einsum("bhts,sbhd->tbhd", weights(scores, added), v).flatten(2)
    return torch.cat(project(y, "out_proj_weight"), -1).flatten(2) + (query if norm else 0)


def mask_of(rows, keys, device, additive):
    """A mask whose second row is fully hidden, and what it adds to the scores."""
    hidden = (torch.rand(rows, keys) < 0.3).index_fill(0, torch.tensor(1), True).to(device)
    added = (torch.randint(3, hidden.shape).to(device) * additive).double()
    added = added.masked_fill(hidden, -float("inf"))
    return (added.float() if additive else hidden.byte()), added


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("masked", [None, "key_padding_mask", "attn_mask"])
@pytest.mark.parametrize("keys", LAYERS, ids=["plain", "norm", "separate", "encdec"])
def test_layers(real_device, keys, masked, dtype):
    layer = LAYERS[keys]().to(real_device, dtype)
    assert list(layer.state_dict()) == keys.split()
    assert layer.out_proj_weight.abs().max().item() == pytest.approx((3 / E) ** 0.5, rel=0.05)
    for param in layer.parameters():
        param.data += torch.randn_like(param) / 8
    query = randn(real_device, dtype, T, B, E)
    key = randn(real_device, dtype, 7, B, E) if "kv" in keys else query
    masks, added = {}, 0
    if masked == "attn_mask":
        masks[masked], added = mask_of(T, len(key), real_device, False)
    elif masked:
        masks[masked], added = mask_of(B, len(key), real_device, layer.mask_additive)
        added = added[:, None, None]
    y, nothing = layer(query, key, None, is_training=False, **masks)
    assert nothing is None and not torch.equal(layer(query, key, None, **masks)[0], y)
    assert_matches(
        y,
        lambda x, *params: reference(dict(zip(keys.split(), params)), x, key.double(), added),
        [query, *layer.parameters()],
    )


def test_the_functions_are_the_layers():
    x, memory, mask = torch.randn(T, B, E), torch.randn(T, B, E), torch.rand(T, T) < 0.3
    layer = SelfMultiheadAttn(E, H, bias=True)
    found = fast_self_attn_func(True, False, H, x, *layer.parameters(), mask, False, 0.5)
    assert torch.equal(found, layer(x, x, x, attn_mask=mask)[0])
    layer = EncdecMultiheadAttn(E, H)
    found = fast_encdec_attn_func(False, False, H, x, memory, *layer.parameters(), mask[:B], 0.5)
    assert torch.equal(found, layer(x, memory, None, mask[:B])[0])


@pytest.mark.parametrize("additive", [False, True])
def test_softmax_alone(real_device, additive):
    x = randn(real_device, torch.float32, B * H, T, 1100)
    mask, added = mask_of(B, 1100, real_device, additive)
    y = fast_mask_softmax_dropout_func(False, H, x, mask, additive, 0.5)
    dropped = fast_mask_softmax_dropout_func(True, H, x, mask, additive, 0.5)
    torch.testing.assert_close(dropped, 2 * y * (dropped != 0))
    assert_matches(y, lambda x: weights(x, added.repeat_interleave(H, 0)[:, None]), [x])


def test_an_additive_mask_of_integers():
    x, layer = torch.randn(T, B, E), SelfMultiheadAttn(E, H, mask_additive=True)
    mask = torch.tensor([-128, 1, 0, -1, 2], dtype=torch.int8).expand(B, T)
    expected = reference(
        dict(copy.deepcopy(layer).double().state_dict()), x.double(), None, mask[0]
    )
    torch.testing.assert_close(layer(x, x, x, mask)[0], expected.float())
    for dtype in (torch.bool, torch.uint8):
        with pytest.raises(RuntimeError, match="an additive mask must"):
            layer(x, x, x, mask.to(dtype))


def test_dropout_falls_on_the_weights_and_on_the_branch():
    """With one key, each head's weight is 1, so dropout leaves each value at 0 or scales it."""
    layer = EncdecMultiheadAttn(E, H, 0.25, include_norm_add=True)
    layer.out_proj_weight.data = torch.eye(E)
    x, memory = torch.zeros(200, B, E), torch.randn(1, B, E)
    plain, dropped = (layer(x, memory, None, is_training=flag)[0] for flag in (False, True))
    torch.testing.assert_close(dropped, plain * (dropped != 0) / 0.75**2)
    assert (dropped != 0).float().mean().item() == pytest.approx(0.75**2, abs=0.05)


def test_dropout_follows_the_mode_unless_told():
    x, layer = torch.randn(T, B, E), SelfMultiheadAttn(E, H, 0.5)
    plain = layer(x, x, x, is_training=False)[0]
    assert not torch.equal(layer(x, x, x)[0], plain)
    assert torch.equal(layer.eval()(x, x, x)[0], plain)
    assert not torch.equal(layer(x, x, x, is_training=True)[0], plain)


def test_bad_arguments():
    x, layer = torch.randn(T, B, E), SelfMultiheadAttn(E, H)
    with pytest.raises(AssertionError, match="impl"):
        SelfMultiheadAttn(E, H, impl="other")
    with pytest.raises(AssertionError, match="not both"):
        layer(x, x, x, torch.zeros(B, T), attn_mask=torch.zeros(T, T))
    with pytest.raises(RuntimeError, match="key_padding_mask must"):
        layer(x, x, x, torch.zeros(T, B))
    with pytest.raises(RuntimeError, match="the input must be of width 16"):
        layer(x[..., :8], x, x)
    for query, key in ((x, x[:, :1]), (x[:, :1], x)):
        with pytest.raises(RuntimeError, match="one batch size"):
            EncdecMultiheadAttn(E, H)(query, key, key)
    with pytest.raises(RuntimeError, match="heads must divide"):
        fast_self_attn_func(False, False, 3, x, *layer.parameters(), None, None, None, False, 0.0)
    with pytest.raises(ValueError, match="dropout"):
        SelfMultiheadAttn(E, H, -0.1)(x, x, x)
