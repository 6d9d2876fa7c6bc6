"""FP8 products: their rounding, and every function and module that takes them."""

import copy
import functools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from apex import fused_dense as ours
from apex._core import casts, compat
from apex._core.nvrtc import Target
from apex._dense.activations import SILU
from apex._dense.adapters import plans as adapters
from apex._dense.fp8 import plans
from apex._dense.products.hopper import plans as hopper
from apex.fused_dense import Fp8Weight
from apex.mlp import MLP
from tests.dense.test_compile import compiled
from tests.dense.test_four_bit import random_weight, stated

BF16, F16, F32, F64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
NOISE = 0.09  # Of a gradient that has passed through three or four products.


def numbers(bits, bias, count):
    """The first codes of a format, by its definition."""
    steps = 2**bits
    return torch.tensor(
        [
            (c % steps / steps + (c >= steps)) * 2.0 ** (max(c // steps, 1) - bias)
            for c in range(count)
        ],
        dtype=F64,
    )


E4M3, E5M2 = numbers(3, 7, 127), numbers(2, 15, 124)


def nearest(x, table):
    """A tie goes to the even code."""
    above = torch.searchsorted(table, x.abs().contiguous()).clamp(1, len(table) - 1)
    lead = (x.abs() - table[above - 1]) - (table[above] - x.abs())
    return (
        x.sign() * table[torch.where((lead > 0) | (lead == 0) & (above % 2 == 0), above, above - 1)]
    )


def row_scales(x):
    return 2.0 ** (x.abs().amax(-1, keepdim=True).log2().floor() - 7).clamp(min=-126)


def recipe(x, weight, dy, transposed):
    """y, dx and the weight's gradient in fp64, as the manual states them."""
    x, weight, dy = (tensor.detach().cpu().double() for tensor in (x, weight, dy))
    sx, sw, sd = map(row_scales, (x, weight, dy))
    x8, dy8 = nearest(x / sx, E4M3), nearest(dy / sd, E4M3)
    by_rows, as_one = (nearest(weight / scale, E4M3) * scale for scale in (sw, sw.max()))
    common = (sx * sd).max() / 128
    dw = (nearest(dy8 * sx * sd / common, E5M2) * common).t() @ x8
    if transposed:
        return (x8 * sx) @ as_one, (dy8 * sd) @ by_rows.t(), dw.t()
    return (x8 * sx) @ by_rows.t(), (dy8 * sd) @ as_one, dw


def distance(found, expected):
    found, expected = found.detach().cpu().double(), expected.detach().cpu().double()
    return float((found - expected).norm() / expected.norm())


def always(weight):
    return Fp8Weight(weight, always=True)


def layer(x, weight, dy, bias=None, transposed=False):
    x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
    y = ours.fused_dense_function(x, always(weight), bias, transposed=transposed)
    return (y, *torch.autograd.grad(y, (x, weight), dy))


def uneven(rows, cols, device, dtype, spread=2.0):
    """Rows and columns of very different sizes."""
    x = torch.randn(rows, cols) * (spread * torch.randn(rows, 1)).exp()
    return (x * (spread / 2 * torch.randn(cols)).exp() / 8).to(device, dtype)


def check_recipe(device, dtype, tokens, rows, cols, transposed=False, spread=2.0):
    shapes = (tokens, cols), (cols, rows) if transposed else (rows, cols), (tokens, rows)
    x, weight, dy = (uneven(*shape, device, dtype, spread) for shape in shapes)
    bias = torch.randn(rows).to(device, dtype)
    y, *grads = recipe(x, weight, dy, transposed)
    for found, expected in zip(layer(x, weight, dy, bias, transposed), (y + bias.cpu(), *grads)):
        assert found.dtype is dtype
        # The tensor cores' sums are about as coarse as bf16.
        assert distance(found, expected) < (5e-3 if dtype is BF16 or x.is_cuda else 1e-3)


@given(tokens=st.integers(1, 150), rows=st.sampled_from([16, 48]), transposed=st.booleans())
def test_a_layer_follows_the_recipe(device, needs_products, tokens, rows, transposed):
    needs_products(device, BF16)
    torch.manual_seed(tokens)
    check_recipe(device, BF16, tokens, rows, 80, transposed)


@pytest.mark.parametrize("dtype", [pytest.param(F16, marks=pytest.mark.slow), F32])
def test_other_dtypes(device, dtype):
    check_recipe(device, dtype, 37, 32, 48, spread=0.5 if dtype is F16 else 2.0)


@pytest.mark.parametrize("path", ["auto", "plain"])
@pytest.mark.parametrize("dtype", [BF16, F16, F32])
@pytest.mark.parametrize("shape", [(333, 1040, 2064), (1, 16, 16), (50, 32, 2**16)])
def test_both_ways_to_apply_the_scales(cuda, force, path, dtype, shape):
    force(path)
    for transposed in (False, True):
        check_recipe(cuda, dtype, *shape, transposed, spread=0.5)


def test_every_bf16_number_is_rounded_to_the_nearest(device, needs_products):
    needs_products(device, BF16)
    sizes = torch.arange(0x3900, 0x4380, dtype=torch.int16).view(BF16)  # From 2^-13 up to 256.
    x = torch.cat([sizes, -sizes]).view(-1, 16)
    x = torch.cat([x, torch.full_like(x, 128)], 1).to(device)
    y = ours.fused_dense_function(x, always(torch.eye(32).to(x)))
    assert torch.equal(y.cpu().double(), nearest(x.cpu().double(), E4M3))


def test_zero_rows_and_outliers_spoil_no_other_row(device):
    x, weight, dy = (torch.randn(shape).to(device) for shape in ((40, 32), (48, 32), (40, 48)))
    x[0], weight[0], dy[1] = 0, 0, 0
    x[2, 5], dy[2] = 1e6, dy[2] * 1e-5  # As at the token that attention uses as its sink.
    x[3], dy[4] = x[3] * 1e-20, dy[4] * 1e-20
    y, dx, dw = layer(x, weight, dy)
    assert not (y[0].any() or y[:, 0].any() or dx[1].any())
    for found, exact in ((y, x @ weight.t()), (dx, dy @ weight), (dw.t(), x.t() @ dy)):
        errors = (found - exact).double().norm(dim=1)
        assert (errors <= 0.15 * exact.double().norm(dim=1)).all()


def test_a_weight_of_zeros_gets_its_gradient(device):
    x, dy = torch.randn(40, 32).to(device), torch.randn(40, 48).to(device)
    y, dx, dw = layer(x, x.new_zeros(48, 32), dy)
    assert not (y.any() or dx.any()) and distance(dw, dy.t() @ x) < NOISE
    assert not any(grad.any() for grad in layer(x, dw, dy * 0)[1:])


@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan])
@pytest.mark.parametrize("where", range(3))
def test_what_is_not_finite_stays_so(device, value, where):
    """A loss scaler must find it, and a forward must keep it from other tokens."""
    x, weight, dy = given = [torch.randn(s).to(device) for s in ((20, 32), (48, 32), (20, 48))]
    given[where][3, 7] = value
    exact, found = (x @ weight.t(), dy @ weight, dy.t() @ x), layer(x, weight, dy)
    for one, other in zip(found, exact):
        assert (one.isfinite() <= other.isfinite()).all()
        assert one.isfinite().all() == other.isfinite().all()
    assert torch.equal(found[0].isfinite(), exact[0].isfinite())


def _lora(t, name, w):
    return w(t[name]), None, t[f"{name}_a"], t[f"{name}_b"], 0.5


SHAPES = {
    "x": (2, 19, 32), "gate": (48, 32), "up": (48, 32), "down": (32, 48), "packed": (96, 32),
    "bias": (48,), "last_bias": (32,), "gate_a": (8, 32), "up_a": (8, 32), "down_a": (8, 48),
    "gate_b": (48, 8), "up_b": (48, 8), "down_b": (32, 8),
}  # fmt: skip
# Each takes the tensors, and a function that gives a weight its format.
BLOCKS = {
    "gated": lambda t, w: ours.gated_mlp(t["x"], w(t["gate"]), w(t["up"]), w(t["down"])),
    "packed": lambda t, w: ours.gated_mlp(t["x"], w(t["packed"]), None, w(t["down"])),
    "biased": lambda t, w: ours.gated_mlp(
        t["x"], w(t["gate"]), w(t["up"]), w(t["down"]), None, t["bias"], t["last_bias"]
    ),
    "adapted": lambda t, w: ours.lora_gated_mlp(
        t["x"], [_lora(t, name, w) for name in ("gate", "up", "down")], recompute=True
    ),
    "adapted below": lambda t, w: ours.lora_gated_mlp(
        t["x"], [(w(t["gate"]), None), (w(t["up"]), None), _lora(t, "down", w)]
    ),
    "lora": lambda t, w: ours.lora_linear(t["x"], *_lora(t, "gate", w)),
    "gelu": lambda t, w: ours.fused_dense_gelu_dense_function(
        t["x"], w(t["gate"]), t["bias"], w(t["down"]), t["last_bias"], recompute=True
    ),
    "projections": lambda t, w: torch.cat(
        ours.fused_projections(
            t["x"], [(w(t["packed"]), None), _lora(t, "gate", w), (w(t["up"]), t["bias"])]
        ),
        -1,
    ),
}
WEIGHTS = ("gate", "up", "down", "packed")


def tensors(device, dtype=F32):
    torch.manual_seed(1)
    return {name: (torch.randn(shape) / 5).to(device, dtype) for name, shape in SHAPES.items()}


def outcome(block, given, formats, frozen=()):
    """The result, and each gradient that there is."""
    t = {name: x.detach().requires_grad_(name not in frozen) for name, x in given.items()}
    names = {id(x): name for name, x in t.items()}
    y = block(t, lambda weight: formats.get(names[id(weight)], lambda same: same)(weight))
    if y.requires_grad:
        y.backward(torch.randn(y.shape, generator=torch.manual_seed(2)).to(y))
    return {"y": y, **{name: x.grad for name, x in t.items() if x.grad is not None}}


ALL = dict.fromkeys(WEIGHTS, always)


@pytest.mark.parametrize("name", BLOCKS)
@given(rounded=st.sets(st.sampled_from(WEIGHTS)), frozen=st.sets(st.sampled_from(list(SHAPES))))
def test_blocks_with_any_layers_in_fp8_and_any_frozen(device, name, rounded, frozen):
    exact = outcome(BLOCKS[name], tensors("cpu", F64), {}, frozen)
    for formats in (ALL, dict.fromkeys(rounded, always)):
        found = outcome(BLOCKS[name], tensors(device), formats, frozen)
        assert found.keys() == exact.keys()
        assert max(distance(found[key], exact[key]) for key in exact) < 1.3 * NOISE
        assert formats is not ALL or distance(found["y"], exact["y"]) > 0.01


@pytest.mark.parametrize("name", BLOCKS)
def test_the_kernels_round_as_the_reference_does(kernel_device, name):
    """The reference serves a dispatch mode. Sums that differ a little may flip a few roundings."""
    counter = pytest.importorskip("torch.utils.flop_counter").FlopCounterMode(display=False)
    given = tensors(kernel_device)
    found = outcome(BLOCKS[name], given, ALL)
    with counter:
        emulated = outcome(BLOCKS[name], given, ALL)
    assert counter.get_total_flops() and distance(found["y"], emulated["y"]) < 0.01
    assert max(distance(found[key], emulated[key]) for key in found) < 1.3 * NOISE


@pytest.mark.parametrize("name", ["gated", "adapted", "gelu"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputed_block_gives_the_same_bits(device, name, reentrant):
    def again(t, w):
        block = lambda x: BLOCKS[name]({**t, "x": x}, w)  # noqa: E731
        return checkpoint(block, t["x"], use_reentrant=reentrant)

    found, kept = (outcome(block, tensors(device), ALL) for block in (again, BLOCKS[name]))
    assert found.keys() == kept.keys() and all(torch.equal(found[k], kept[k]) for k in kept)


@pytest.mark.parametrize("nested", [pytest.param(False, marks=pytest.mark.slow), True])
@pytest.mark.parametrize("transposed", [False, True])
def test_four_bit_codes_are_rounded_as_their_decoded_values(device, nested, transposed):
    coded, x = random_weight((48, 48), device, nested=nested), tensors(device)["down"]
    found = []
    for weight in (coded, stated(coded).float()):
        y = ours.fused_dense_function(x.requires_grad_(), always(weight), transposed=transposed)
        found.append(torch.cat([y, *torch.autograd.grad(y, x, x)]))
    assert torch.equal(*found)


@given(data=st.data())
def test_a_copy_changes_no_bit_and_follows_each_write(device, needs_products, data):
    needs_products(device, BF16)
    shape = (1040, 2064) if device.type == "cuda" else (48, 80)
    weight, transposed = torch.randn(shape).to(device, BF16), data.draw(st.booleans())
    x = torch.randn(5, shape[not transposed]).to(weight).requires_grad_()
    kept, places = always(weight), [st.integers(0, size - 1) for size in shape]
    kept.copy = kept.blank_copy()
    writes = [
        lambda w, row, col: None,
        lambda w, row, col: w[row, col].neg_(),
        lambda w, row, col: w[row, col].fill_(1000),
        lambda w, row, col: w[row].copy_(w[row].roll(8 * (col % 4 + 1))),
        lambda w, row, col: w[row].neg_(),
        lambda w, row, col: w.zero_(),
    ]
    for write in (writes[0], *data.draw(st.lists(st.sampled_from(writes), min_size=2, max_size=3))):
        write(weight.data, *map(data.draw, places))
        found = []
        for each in (kept, always(weight)):
            y = ours.fused_dense_function(x, each, transposed=transposed)
            found.append(torch.cat([y, *torch.autograd.grad(y, x, y)], 1))
        assert torch.equal(*found)


@pytest.mark.parametrize("transposed", [False, True])
def test_backward_notices_that_another_call_has_changed_the_copy(kernel_device, transposed):
    weight = always(torch.randn(48, 48, device=kernel_device))
    x = tensors(kernel_device)["down"].requires_grad_()
    call = functools.partial(ours.fused_dense_function, x, weight, transposed=transposed)
    expected = torch.autograd.grad(call(), x, x)[0]
    weight.copy = weight.blank_copy()
    first = call()
    weight.stored.data.mul_(-4)
    second = call()
    weight.stored.data.div_(-4)
    assert torch.equal(torch.autograd.grad(first, x, x)[0], expected)
    weight.stored.data.mul_(-4)
    for y in (second, None):
        assert torch.equal(torch.autograd.grad(call() if y is None else y, x, x)[0], -4 * expected)


def test_a_copy_is_used_and_checked(kernel_device):
    weight = always(torch.randn(48, 32, device=kernel_device))
    weight.copy, x = weight.blank_copy(), tensors(kernel_device)["x"]
    assert ours.fused_dense_function(x, weight).any()
    weight.copy[: 48 * 32] = 0
    assert not ours.fused_dense_function(x, weight).any()
    weight.copy = weight.copy[1:]
    with pytest.raises(RuntimeError, match="copy must be"):
        ours.fused_dense_function(x, weight)


def test_autocast_and_its_copies_of_fp32_weights(device, needs_products):
    needs_products(device, BF16)
    block, x = ours.FusedSwiGLU(32, 48, fp8="always").to(device), tensors(device)["x"]

    def step(module):
        with torch.autocast(device.type, BF16):
            y = module(x)
        return [y, *torch.autograd.grad(y.sum(), list(module.parameters()))]

    found, narrow = step(block), step(copy.deepcopy(block).bfloat16())
    assert [one.dtype for one in found] == [BF16, F32, F32, F32]
    assert torch.equal(found[0], narrow[0]) and max(map(distance, found, narrow)) < 5e-3
    with casts.Casts(block.parameters(), BF16):
        assert all(map(torch.equal, step(block), found))


MODULES = {
    "dense": lambda **keyword: ours.FusedDense(32, 48, **keyword),
    "gelu": lambda **keyword: ours.FusedDenseGeluDense(32, 48, 16, **keyword),
    "swiglu": lambda **keyword: ours.FusedSwiGLU(32, 48, **keyword),
    "mlp": lambda **keyword: MLP([32, 48, 16], **keyword),
}


@pytest.mark.parametrize("name", MODULES)
def test_a_module_keeps_its_checkpoint_and_sees_each_write(device, name):
    module, plain = MODULES[name](fp8="always").to(device), MODULES[name]().to(device)
    x = tensors(device)["x"]
    assert "fp8='always'" in repr(module) and "fp8" not in repr(plain)
    for _ in range(2):
        plain.load_state_dict(module.state_dict())
        assert 1e-3 < distance(module(x), plain(x)) < NOISE
        for weight in module.parameters():
            weight.data.mul_(-3)
    with pytest.raises(ValueError, match='fp8 must be True, False or "always", got 1'):
        MODULES[name](fp8=1)


@pytest.mark.parametrize("name", MODULES)
def test_without_the_hardware_the_keyword_says_that_it_does_nothing(name):
    module, x = MODULES[name](fp8=True), tensors("cpu")["x"]
    with pytest.warns(UserWarning, match="fp8=True does nothing here: .* capability 8.9"):
        y = module(x)
    module.fp8 = False
    assert torch.equal(y, module(x))


def test_products_that_cannot_gain_stay_as_they_are(kernel_device):
    def least(*shape):
        return Fp8Weight(torch.empty(shape, device="meta")).least_tokens()

    assert 256 < least(14336, 4096) < least(4096, 4096) < 4096
    assert least(256, 7168) == least(14336, 16) == least(50257, 4096) == math.inf
    x = tensors(kernel_device)["x"]
    for weight in (Fp8Weight(x.new_ones(48, 32)), always(x.new_ones(40, 32))):
        found = [ours.fused_dense_gelu_function(x, each) for each in (weight, weight.stored)]
        assert torch.equal(*found)


@pytest.mark.no_launch
def test_no_tokens_and_bad_weights(device):
    weight = torch.randn(48, 32, device=device, requires_grad=True)
    ours.fused_dense_function(weight.new_empty(0, 32), always(weight)).sum().backward()
    assert not weight.grad.any()
    for bad in (weight.t(), weight[0], None, weight.double()):
        with pytest.raises(RuntimeError, match="weight must be"):
            ours.fused_dense_function(weight.detach(), always(bad))


def test_second_derivatives_pass_through_the_rounding(device):
    def penalty(formats):
        t = {name: x.requires_grad_() for name, x in tensors(device).items()}
        (dx,) = torch.autograd.grad(BLOCKS["gated"](t, formats).sum(), t["x"], create_graph=True)
        return torch.autograd.grad(dx.square().sum(), (t["x"], t["gate"], t["down"]))

    assert max(map(distance, penalty(always), penalty(lambda weight: weight))) < 2 * NOISE


@pytest.mark.skipif(not compat.HAS_CUSTOM_OP, reason="needs PyTorch 2.4")
@pytest.mark.slow
@pytest.mark.parametrize("name", ["dense", "swiglu"])
def test_a_compiled_module_rounds_alike(real_device, name):
    module = MODULES[name](fp8="always").to(real_device)
    x, found = tensors(real_device)["x"].requires_grad_(), []
    for call in (module, compiled(module, real_device)):
        y = call(x)
        found.append([y, *torch.autograd.grad(y, [x, *module.parameters()], y)])
    assert all(map(torch.equal, *found))


@pytest.mark.slow
def test_the_kernels_that_no_wheel_holds_compile_without_spills(nvrtc):
    if nvrtc.version < (12, 1):
        pytest.skip("needs NVRTC 12.1")
    numbers, codes = (
        plans.Source(plans.NUMBERS, "bf16", "bf16"),
        plans.Source(plans.CODES, "bf16", "f32", "u8", "bf16"),
    )
    variants = [
        plans.rows(numbers, 4096, kept=True),
        plans.rows(codes, 14336),
        plans.turn(plans.Source(plans.E4M3), common=True, coarse=True),
        *(plans.turn_kept(numbers, backward) for backward in (False, True)),
        plans.common_scale(),
        plans.gate_forward("bf16", SILU, 14336),
        plans.gate_backward("bf16", SILU, 14336),
        plans.apply_scales("f32", "f16").variant,
        adapters.products("bf16", 16),
        adapters.sums("bf16", "f32", 16),
    ]
    for variant in variants:
        assert nvrtc.compile(variant, Target(89)).local_bytes == 0, variant
    for by_rows in (False, True):
        variant = hopper.coded_product("bf16", True, by_rows)
        built = nvrtc.compile(variant, Target(hopper.ARCH, specific=True))
        assert built.local_bytes == 0 and "Performance Loss" not in built.log
