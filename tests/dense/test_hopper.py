"""Our own product, with each epilogue, against the blocks' formulas in fp64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from apex import FallbackWarning
from apex import fused_dense as ours
from apex._core import dispatch, gpu
from apex._core.errors import CompileError
from apex._dense.products.hopper import plans
from tests.conftest import CUDA
from tests.dense.oracle import build, check, draw, gelu, results
from tests.dense.test_functions import Block

KINDS = ["gelu", "erf", "gelu-recompute", "swiglu", "swiglu-recompute"]


@pytest.fixture
def card(kernel_device):
    return gpu.get_gpu(torch.empty(0, device=kernel_device).get_device())


@pytest.fixture
def hopper(card, force):
    """Tells the epilogues that have run since it was last asked."""
    if card.arch != plans.ARCH:
        pytest.skip("needs compute capability 9.0")
    force("hopper")
    counts = {}

    def epilogues():
        found = set()
        for variant, kernel in card.kernels.items():
            if variant.name == "hopper_product" and kernel.launches > counts.get(variant, 0):
                found.add(dict(variant.constants)["EPILOGUE"])
            counts[variant] = kernel.launches
        return found

    epilogues()
    return epilogues


def expected(kind):
    if "swiglu" in kind:
        return {plans.GATE, plans.THROUGH_GATE}
    return {plans.ACTIVATE, plans.THROUGH_ACTIVATION}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_several_ragged_tiles_for_each_block(kernel_device, hopper, needs_products, kind, dtype):
    needs_products(kernel_device, dtype)
    module = build(kind, kernel_device, dtype, (136, 520, 72), bias="swiglu" not in kind)
    check(module, draw(module, 333))
    assert hopper() == expected(kind)


@given(data=st.data())
def test_random_sizes(kernel_device, hopper, needs_products, data):
    needs_products(kernel_device, torch.bfloat16)
    most = 5000 if kernel_device.type == "cuda" else 200
    kind, rows = data.draw(st.sampled_from(KINDS)), data.draw(st.integers(1, most))
    sizes = [8 * data.draw(st.integers(1, most // 8)) for _ in range(3)]
    bias = "swiglu" not in kind and data.draw(st.booleans())
    module = build(kind, kernel_device, torch.bfloat16, sizes, bias)
    check(module, draw(module, rows))
    assert hopper() == expected(kind)


def test_a_bias_that_cancels_the_product_costs_no_digits(kernel_device, hopper, needs_products):
    needs_products(kernel_device, torch.bfloat16)
    x = (torch.randn(64, 128, device=kernel_device) + 16).bfloat16()
    weight = (torch.randn(264, 128, device=kernel_device) / 11).bfloat16()
    bias = -16 * weight.sum(1)
    exact = gelu(x.double() @ weight.double().t() + bias.double())
    found = ours.fused_dense_gelu_function(x, weight, bias)
    assert hopper() == {plans.ACTIVATE}
    assert (found - exact).norm() < 2**-8 * exact.norm()


def test_packed_and_transposed_weights(kernel_device, hopper, needs_products):
    needs_products(kernel_device, torch.bfloat16)
    packed = Block("packed geglu", kernel_device, torch.bfloat16, (72, 136, 24))
    transposed = Block("transposed pair", kernel_device, torch.bfloat16, (72, 264, 24))
    for module, kind in ((packed, "swiglu"), (transposed, "gelu")):
        check(module, draw(module, 3, 50))
        assert hopper() == expected(kind)


@pytest.mark.parametrize("kind", ["gelu", "swiglu"])
def test_results_repeat_and_evaluation_gives_the_same(kernel_device, hopper, needs_products, kind):
    needs_products(kernel_device, torch.bfloat16)
    scale = 16 if kernel_device.type == "cuda" else 1
    module = build(
        kind, kernel_device, torch.bfloat16, (64 * scale, 264 * scale, 64), kind == "gelu"
    )
    x = draw(module, 200 * scale)
    dy = torch.randn_like(x[:, :64])
    first, second = (results(module(x), dy, [x, *module.parameters()]) for _ in range(2))
    assert all(map(torch.equal, first, second))
    with torch.no_grad():
        assert torch.equal(module(x), first[0])


def test_the_rule_takes_it_where_its_tiles_fill_the_gpu(
    kernel_device, card, hopper, needs_products, force
):
    needs_products(kernel_device, torch.bfloat16)
    force("auto")
    full = card.sm_count // plans.CLUSTER * plans.CLUSTER * plans.ROWS
    module = build("erf", kernel_device, torch.bfloat16, (128, 256, 128))
    check(module, draw(module, 8))
    loaded = set(card.kernels)
    for rows, taken in ((full // 2, False), (full - 3, True), (full + 3, False)):
        check(module, draw(module, rows))
        assert hopper() == (expected("erf") if taken else set())
    assert not any(variant.only_arch for variant in set(card.kernels) - loaded)
    narrow = build("erf", kernel_device, torch.bfloat16, (64, 256, 64))
    check(narrow, draw(narrow, full))
    assert not hopper()


@pytest.mark.parametrize("kind", ["gelu", "swiglu"])
def test_a_compiler_that_fails_on_it_leaves_the_other_paths(
    kernel_device, card, hopper, needs_products, monkeypatch, kind
):
    needs_products(kernel_device, torch.bfloat16)

    def load(variant, real=card.load):
        if variant.only_arch:
            raise CompileError("a planted error")
        return real(variant)

    monkeypatch.setattr(card, "load", load)
    monkeypatch.setattr(dispatch, "_reported", set())
    monkeypatch.delenv("APEX_STRICT")
    module = build(kind, kernel_device, torch.bfloat16, bias=False)
    with pytest.warns(FallbackWarning, match="a planted error"):
        check(module, draw(module, 9))
    assert not hopper()


@pytest.mark.large
@pytest.mark.parametrize("kind", ["gelu", "swiglu"])
@pytest.mark.parametrize("kernel_device", [CUDA], indirect=True)
def test_more_than_2_to_the_32_hidden_values(kernel_device, hopper, kind):
    module = build(kind, kernel_device, torch.bfloat16, (64, 8192, 64), bias=False)
    x = draw(module, 2**19 + 300)
    dy, tail = torch.randn_like(x), x[-500:].detach().requires_grad_()
    module.requires_grad_(False)
    found = [result[-500:] for result in results(module(x), dy, [x])]
    assert hopper() == expected(kind)
    torch.testing.assert_close(found, results(module(tail), dy[-500:], [tail]), rtol=0, atol=0.02)


@pytest.mark.parametrize(
    "sizes, dtype", [((16, 36, 24), torch.bfloat16), ((16, 40, 24), torch.float32)]
)
def test_other_problems_keep_the_library(kernel_device, hopper, needs_products, sizes, dtype):
    needs_products(kernel_device, dtype)
    for kind in ("gelu", "swiglu"):
        module = build(kind, kernel_device, dtype, sizes, bias=False)
        check(module, draw(module, 9))
    assert not hopper()
