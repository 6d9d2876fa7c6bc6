"""The traversal: sizes, layouts, tables that must not go stale, and what a step may cost."""

import copy

import pytest
import torch

import amp_C
from apex.contrib.clip_grad import clip_grad_norm_
from apex.optimizers import FusedAdam
from tests.optimizers.checking import checked_step
from tests.optimizers.oracle import (
    NAMES,
    Oracle,
    assert_same,
    build,
    give_grads,
    make_params,
    train,
)
from tests.support.numerics import misaligned, strided, transposed


def test_sizes_around_a_tile(device):
    sizes = [0, 1, 1023, 1024, 2047, 2048, 2049, 0, 4096, 8191, 16385, 0]
    params = make_params(device, shapes=[(size,) for size in sizes])
    give_grads(params, 0)
    checked_step(Oracle(build("FusedLAMB", params)))


def test_ten_thousand_tensors(device):
    count = 10_000 if device.type == "cuda" else 600  # Several launches, either way.
    whole = torch.randn(count * 3, device=device)
    whole.grad = torch.randn_like(whole)
    params = [piece.clone() for piece in whole.split(3)]
    for param, grad in zip(params, whole.grad.split(3)):
        param.grad = grad
    for tensors in ([whole], params):
        FusedAdam(tensors, lr=0.1, eps=0.1, max_grad_norm=1.0).step()
    torch.testing.assert_close(torch.cat(params), whole)


@pytest.mark.no_launch
@pytest.mark.parametrize("name", NAMES)
def test_only_empty_tensors(name, device):
    params = make_params(device, shapes=[(0,), (3, 0)])
    optimizer = build(name, params)
    train(optimizer, range(2))
    assert len(optimizer.state) == 2


def test_channels_last_pairs_by_index(device):
    (param,) = make_params(device, shapes=[(2, 3, 4, 5)])
    param.data = param.data.contiguous(memory_format=torch.channels_last)
    oracle = Oracle(build("FusedAdam", [param]))
    for seed, layout in enumerate([torch.contiguous_format, torch.channels_last]):
        give_grads([param], seed)
        param.grad = param.grad.contiguous(memory_format=layout)
        checked_step(oracle)


def test_an_expanded_gradient_is_read(device):
    (param,) = make_params(device, shapes=[(4, 5)])
    param.grad = torch.randn(5, device=device).expand(4, 5)
    checked_step(Oracle(build("FusedAdam", [param])))


def test_neighbours_in_a_buffer_are_untouched(device):
    buffer = torch.ones(10_000, device=device)
    params = [buffer[3:2054], buffer[4096:6144], buffer[7000:7010:2]]
    train(build("FusedAdam", params), [0])
    assert (buffer != 1).sum() == sum(param.numel() for param in params)
    assert all((param != 1).all() for param in params)


@pytest.mark.parametrize("change", [torch.clone, misaligned, strided, transposed])
@pytest.mark.parametrize("target", ["data", "grad", "exp_avg"])
def test_a_replaced_tensor_is_followed(target, change, device):
    params = make_params(device, shapes=[(5,), (48, 48)])
    oracle = Oracle(build("FusedAdam", params))
    give_grads(params, 0)
    for _ in range(2):
        checked_step(oracle)
    state = oracle.optimizer.state[params[1]]
    old = state[target] if target in state else getattr(params[1], target)
    if target in state:
        state[target] = change(old)
    else:
        setattr(params[1], target, change(old))
    old.fill_(7)
    checked_step(oracle)
    assert (old == 7).all()


def test_a_change_in_place_is_followed(device):
    """The address stays the same in each of these."""
    params = make_params(device, shapes=[(5,), (8, 8)])
    oracle = Oracle(build("FusedAdam", params))
    give_grads(params, 0)
    checked_step(oracle)
    params[1].grad.t_()
    checked_step(oracle)
    params[1].data = params[1].data.t()
    checked_step(oracle)
    oracle.optimizer.state[params[1]]["exp_avg"].resize_(3)
    with pytest.raises(RuntimeError, match=r"exp_avg\[1\] must have 64 elements"):
        oracle.optimizer.step()


def test_a_model_cast_after_a_step_is_followed(device):
    model = torch.nn.Linear(3, 4).to(device)
    params = list(model.parameters())
    oracle = Oracle(build("FusedAdam", params))
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        model.to(dtype)
        give_grads(params, 0)
        checked_step(oracle)


@pytest.mark.parametrize("name", NAMES)
def test_steps_repeat_bit_for_bit_at_any_address(name, device):
    runs = []
    for place in (torch.clone, torch.clone, misaligned):
        params = [place(p.detach()) for p in make_params(device, shapes=[(9000,), (7,)])]
        train(build(name, params), range(2))
        runs.append(params)
    assert_same(runs[1], runs[0])
    assert_same(runs[2], runs[0])


def test_autograd_notices_the_write(device):
    (param,) = make_params(device, shapes=[(3,)])
    loss = param.square().sum()
    train(build("FusedAdam", [param]), [0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def sparse_gradient(param):
    param.grad = param.grad.to_sparse()


def complex_weights(param):
    param.data = param.data.cfloat()
    param.grad = torch.ones_like(param)


def expanded_weights(param):
    param.data = param.data[:1].expand(param.shape)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (sparse_gradient, r"grads\[1\] must be dense"),
        (complex_weights, "must be float32, float16, bfloat16 or float64"),
        (expanded_weights, r"params\[1\] is written"),
    ],
)
@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize("name", NAMES)
def test_bad_input_changes_nothing(name, steps, spoil, message):
    params = make_params("cpu")
    optimizer = build(name, [{"params": params[:2]}, {"params": params[2:]}])
    train(optimizer, range(steps))
    give_grads(params, 0)
    spoil(params[3])
    before = copy.deepcopy([params, optimizer.state_dict()])
    with pytest.raises(RuntimeError, match=message):
        optimizer.step()
    assert_same([params, optimizer.state_dict()], before)


@pytest.mark.parametrize(
    ("name", "options"),
    [(name, {}) for name in NAMES]
    + [
        ("FusedAdam", {"max_grad_norm": 1.0, "capturable": True, "master_weights": True}),
        ("FusedAdam", {"stochastic_rounding": True}),
    ],
)
def test_a_step_neither_syncs_nor_allocates(name, options, cuda):
    params = make_params(cuda, torch.bfloat16, [(2**22,), (5,)])
    optimizer = build(name, params, **options)
    train(optimizer, [0])
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
        clip_grad_norm_(params, 1.0)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 2**16


@pytest.mark.slow
def test_over_two_billion_elements(cuda):
    """Each element must get what it gets in a small tensor of the same values."""
    size = 2**31 + 4099
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 14 * size:
        pytest.skip("needs 28 GiB of GPU memory")
    for name in NAMES:
        results = []
        for length in (8192, size):
            param = torch.ones(length, dtype=torch.bfloat16, device=cuda)
            param.grad = torch.zeros_like(param)
            param.grad[-3:], param.grad[:3] = 2, -1
            build(name, [param], lr=0.25, weight_decay=0).step()
            results.append(torch.cat([param[:100], param[-100:]]))
            assert param[100:-100].aminmax() == (1, 1)
        assert (results[0][-3:] < 1).all()
        assert_same(results[1], results[0])
    flag, grad = torch.zeros(1, dtype=torch.int32, device=cuda), param.grad
    amp_C.multi_tensor_scale(65536, flag, [[grad], [param]], 2.0)
    assert amp_C.multi_tensor_l2norm(65536, flag, [[param]], False)[0].item() == pytest.approx(
        60**0.5
    )
    grad[-1] = torch.inf
    amp_C.multi_tensor_axpby(65536, flag, [[grad], [param], [param]], 1.0, 1.0, 0)
    assert (flag.item(), param[-2].item()) == (1, 6)
