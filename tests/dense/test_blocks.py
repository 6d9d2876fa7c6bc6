"""Every block against fp64, in every dtype, shape and layout."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import checkpoint

from apex._core.compat import TORCH_VERSION
from tests.dense.oracle import (
    BLOCKS,
    build,
    check,
    draw,
    every_block,
    gelu,
    main_blocks,
    plain,
    results,
)
from tests.support.numerics import FLOAT_DTYPES, LAYOUTS

PATHS = ["plain", "epilogue"]


@every_block
@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_matches_fp64(device, needs_products, kind, dtype):
    needs_products(device, dtype)
    module = build(kind, device, dtype)
    check(module, draw(module, 3, 7))


@every_block
@pytest.mark.no_launch
def test_without_biases(device, kind):
    module = build(kind, device, bias=False)
    assert all(parameter.dim() == 2 for parameter in module.parameters())
    check(module, draw(module, 9))


@pytest.mark.no_launch
@pytest.mark.parametrize("kind", ["dense", "gelu", "gelu-recompute", "relu"])
@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize("bias", [True, False])
def test_every_pair_of_paths(cuda, force, kind, dtype, bias):
    for forward, backward in itertools.product(PATHS, PATHS):
        force(forward, backward)
        for rows, sizes in (
            (520, (256, 1032, 136)),
            (1, (8, 8, 8)),
            (5, (3, 16, 1)),
            (7, (1, 5, 3)),
        ):
            module = build(kind, cuda, dtype, sizes, bias)
            check(module, draw(module, rows))


@every_block
@pytest.mark.no_launch
def test_fp64_is_right_to_its_own_precision(real_device, kind):
    module = build(kind, real_device, torch.float64)
    x = draw(module, 5)
    leaves, dy = [x, *module.parameters()], torch.randn(5, 24).to(x)
    expected = results(plain(module, x), dy, leaves)
    torch.testing.assert_close(results(module(x), dy, leaves), expected, rtol=1e-12, atol=1e-12)


@main_blocks
@pytest.mark.parametrize("lead", [(), (1,), (2, 3, 4), (0,), (2, 0)])
def test_any_leading_dimensions(device, kind, lead):
    module = build(kind, device)
    check(module, draw(module, *lead))


@main_blocks
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(device, kind, layout):
    module = build(kind, device, torch.bfloat16)
    x = LAYOUTS[layout](draw(module, 2, 6)).requires_grad_()
    for parameter in module.parameters():
        parameter.data = LAYOUTS[layout](parameter)
    check(module, x, dy_layout=LAYOUTS[layout])


@main_blocks
def test_broadcast_gradient_of_a_sum(device, kind):
    module = build(kind, device)
    check(module, draw(module, 6), dy_layout=lambda dy: dy[0, 0].expand_as(dy))


@pytest.mark.no_launch
@given(
    kind=st.sampled_from(list(BLOCKS)),
    sizes=st.tuples(*[st.sampled_from([1, 3, 8, 33, 136])] * 3),
    lead=st.lists(st.integers(1, 9), max_size=3),
    layout=st.sampled_from(list(LAYOUTS)),
    bias=st.booleans(),
    paths=st.tuples(*[st.sampled_from(PATHS)] * 2),
)
def test_random_problems(device, force, kind, sizes, lead, layout, bias, paths):
    torch.manual_seed(0)
    force(*paths)
    module = build(kind, device, sizes=sizes, bias=bias)
    x = LAYOUTS[layout](draw(module, *lead)).requires_grad_()
    check(module, x, dy_layout=LAYOUTS[layout])


def autocast(module, dtype=torch.bfloat16):
    def call(x):
        with torch.autocast(x.device.type, dtype):
            return module(x)

    return call


@every_block
@pytest.mark.parametrize("x_type", [torch.float32, torch.bfloat16])
def test_autocast(device, kind, x_type):
    module = build(kind, device)
    check(module, draw(module, 2, 9, dtype=x_type), autocast(module), dtype=torch.bfloat16)


@main_blocks
@pytest.mark.no_launch
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
def test_autocast_to_fp16(cuda, force, kind, path, stored):
    force(path)
    module = build(kind, cuda, stored)
    check(module, draw(module, 16), autocast(module, torch.float16), dtype=torch.float16)


def test_autocast_does_not_round_parameter_gradients(cuda):
    module = build("dense", cuda, sizes=(64, 0, 128))
    x, dy = (torch.randn(512, width, device=cuda).bfloat16() for width in (64, 128))
    autocast(module)(x).backward(dy)
    expected = [dy.double().t() @ x.double(), dy.double().sum(0)]
    found = [module.weight.grad.double(), module.bias.grad.double()]
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-3)


@pytest.mark.no_launch
def test_autocast_leaves_fp64_alone(device):
    module = build("gelu", device, torch.float64)
    check(module, draw(module, 3), autocast(module))


@main_blocks
def test_backward_ignores_a_surrounding_autocast(kernel_device, kind):
    module = build(kind, kernel_device)
    x, dy = draw(module, 5), torch.randn(5, 24, device=kernel_device)
    leaves, y = [x, *module.parameters()], module(x)
    with torch.autocast(x.device.type, torch.bfloat16):
        found = results(y, dy, leaves)
    torch.testing.assert_close(found, results(module(x), dy, leaves), rtol=0, atol=0)


@every_block
@pytest.mark.no_launch
def test_evaluation_gives_the_bits_of_training(device, kind):
    module = build(kind, device, torch.bfloat16)
    x = draw(module, 11)
    with torch.inference_mode():
        y = module(x)
    assert torch.equal(y, module(x))


@pytest.mark.parametrize("kind", ["dense", "gelu", "swiglu"])
def test_output_may_be_changed_in_place(device, kind):
    module = build(kind, device)
    check(module, draw(module, 2, 3), lambda x: module(x).mul_(2).div_(2))


@pytest.mark.no_launch
@pytest.mark.parametrize("kind", ["dense", "gelu", "gelu-recompute", "sigmoid", "swiglu"])
def test_second_derivative_of_a_block_applied_twice(device, kind):
    module = build(kind, device, sizes=(8, 16, 8))
    x = draw(module, 4)

    def penalty_gradients(call):
        leaves = [x, *module.parameters()]
        grads = torch.autograd.grad(call(call(x)).square().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in grads), leaves)

    expected = penalty_gradients(lambda a: plain(module, a))
    torch.testing.assert_close(penalty_gradients(module), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.no_launch
@pytest.mark.skipif(TORCH_VERSION < (2, 5), reason="needs selective checkpointing")
@pytest.mark.parametrize("kind, trained", [("sigmoid", ""), ("swiglu", "down_proj")])
def test_products_that_checkpointing_keeps_are_not_overwritten(device, kind, trained):
    module = build(kind, device, sizes=(16, 16, 16))
    for name, parameter in module.named_parameters():
        parameter.requires_grad_(name.startswith(trained))
    products = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]

    def call(x):
        contexts = lambda: checkpoint.create_selective_checkpoint_contexts(products)  # noqa: E731
        return checkpoint.checkpoint(module, x, use_reentrant=False, context_fn=contexts)

    for function in (call, module, call):
        check(module, draw(module, 4).requires_grad_(not trained), function)


@pytest.mark.no_launch
@pytest.mark.parametrize("kind", ["gelu", "erf", "relu", "sigmoid", "swiglu"])
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_nan_reaches_its_row_and_no_other(device, force, kind, path, dtype):
    force(path)
    module = build(kind, device, dtype)
    x = torch.randn(4, 16, device=device, dtype=dtype)
    x[2, 5] = torch.nan
    assert module(x).isnan().sum(1).tolist() == [0, 0, 24, 0]


@pytest.mark.no_launch
@pytest.mark.parametrize("path", ["auto", *PATHS])
@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_gelu_over_its_whole_range(real_device, needs_products, force, path, dtype):
    """Identity weights leave GELU and its slope bare."""
    needs_products(real_device, dtype)
    force(path)
    module = build("gelu", real_device, dtype, (768, 768, 768))
    for parameter in module.parameters():
        parameter.data.copy_(torch.eye(768) if parameter.dim() == 2 else torch.zeros(768))
    far = torch.logspace(1, 4.7, 384)
    x = torch.cat([torch.linspace(-8, 8, 7680), far, -far]).view(-1, 768)
    x = x.to(real_device, dtype).requires_grad_()
    wide = x.detach().double().requires_grad_()
    found, exact = (
        results(y, torch.ones_like(y), [z]) for y, z in ((module(x), x), (gelu(wide), wide))
    )
    bound = max(torch.finfo(dtype).eps, 1e-4 if path == "epilogue" else 1e-5)
    torch.testing.assert_close(found, exact, rtol=bound, atol=min(bound, 1e-3), check_dtype=False)
