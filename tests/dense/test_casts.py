"""Inside a window of `Casts`, the dense functions read one copy of each fp32 weight."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from apex._core import casts, compat
from apex._core.casts import Casts
from apex._dense.steps import planned
from tests.dense.oracle import check, draw, results
from tests.dense.test_checkpointing import make
from tests.dense.test_compile import compiled

pytestmark = pytest.mark.no_launch
BF16 = torch.bfloat16
KINDS = ["dense", "gelu-recompute", "relu", "swiglu", "transposed", "projections", "lora mlp"]


def prepared(kind, device):
    module = make(kind, device)
    call = torch.autocast(device.type, BF16)(module)
    return module, call, draw(module, 1, 9, dtype=BF16), Casts(module.parameters(), BF16)


def outcome(call, module, x):
    y = call(x)
    return results(y, y.detach(), [x, *module.parameters()])


@pytest.mark.parametrize("kind", KINDS)
def test_a_window_changes_no_bit(device, needs_products, kind):
    needs_products(device, BF16)
    module, call, x, window = prepared(kind, device)
    expected = outcome(call, module, x)
    with window:
        for function in (call, lambda x: checkpoint(call, x, use_reentrant=False)):
            torch.testing.assert_close(outcome(function, module, x), expected, rtol=0, atol=0)


def test_no_weight_is_cast_again(kernel_device, monkeypatch):
    module, call, x, window = prepared("packed geglu", kernel_device)
    monkeypatch.setattr(planned.Planned, "cast", None)
    with window:
        check(module, x, call)


@pytest.mark.parametrize("trained", [True, False])
def test_a_copy_serves_its_window_alone_and_keeps_its_address(kernel_device, trained):
    module, call, x, window = prepared("dense", kernel_device)
    weight = module.requires_grad_(trained).weight
    with window:
        before, address = call(x), casts.copy_of(weight, BF16).data_ptr()
        weight.data.mul_(2)  # Which no window may hold: this shows what is read.
        assert torch.equal(call(x), before)
    check(module, x, call)
    weight.data.mul_(2)
    with window:
        check(module, x, call)
        assert casts.copy_of(weight, BF16).data_ptr() == address


def test_a_visible_change_or_another_dtype_passes_the_copy_by(kernel_device):
    module, call, x, window = prepared("gelu", kernel_device)
    with window:
        check(module, x.detach().float().requires_grad_())
        assert casts.copy_of(module.weight1, torch.float16) is None
        with torch.no_grad():
            module.weight1.mul_(2)
        module.weight2.data = module.weight2.data * 2
        check(module, x, call)


def test_only_plain_fp32_weights_take_memory():
    weights = [torch.ones(3, 4), torch.ones(5).bfloat16(), torch.ones(7, device="meta")]
    window = Casts([*weights, weights[0]], BF16)
    assert window.bytes == 24
    with torch.inference_mode(), window:
        assert [casts.copy_of(one, BF16) is not None for one in weights] == [True, False, False]
    weights[0].data = torch.full((2, 2), 3.0)
    window.open()
    assert casts.copy_of(weights[0], BF16).tolist() == [[3, 3], [3, 3]]
    del window
    assert not casts.any_open()


def test_an_older_set_of_copies_leaves_an_open_window_alone():
    weight = torch.ones(3)
    older, window = Casts([weight], BF16), Casts([weight], BF16)
    older.open()
    with window:
        del older
        assert casts.copy_of(weight, BF16) is not None


def test_second_derivatives_reach_the_weights(device, needs_products):
    needs_products(device, BF16)
    module, call, x, window = prepared("gelu", device)

    def penalty_gradients():
        (dx,) = torch.autograd.grad(call(x).float().square().sum(), x, create_graph=True)
        return torch.autograd.grad(dx.float().square().sum(), [module.weight1, module.weight2])

    expected = penalty_gradients()
    with window:
        for found, wanted in zip(penalty_gradients(), expected):
            assert (found - wanted).norm() < 0.02 * wanted.norm()


@pytest.mark.skipif(not compat.HAS_CUSTOM_OP, reason="needs PyTorch 2.4")
def test_a_compiled_graph_holds_no_copy(kernel_device):
    module, _, x, window = prepared("gelu", kernel_device)
    call = torch.autocast(kernel_device.type, BF16)(compiled(module, kernel_device))
    with window:
        check(module, x, call)
    module.weight1.data.mul_(2)
    check(module, x, call)


def test_a_cuda_graph_reads_each_windows_values(cuda):
    module, call, x, window = prepared("swiglu", cuda)
    graph = torch.cuda.CUDAGraph()

    def step():
        return [tensor.detach() for tensor in outcome(call, module, x)]

    with window:
        step()
        with torch.cuda.graph(graph):
            captured = step()
    for parameter in module.parameters():
        parameter.data.normal_(std=0.1)
    with window:
        graph.replay()
    torch.testing.assert_close(captured, step(), rtol=0, atol=0)
