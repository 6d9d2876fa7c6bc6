"""Adam with narrow moments, and with remainders in place of master weights."""

import copy
import itertools
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from apex._core import modes
from apex._core.compat import optimizers as native
from apex._core.nvrtc import Target, find_nvrtc
from apex._optimizers import eager, narrow, plans, storage
from apex._optimizers.narrow import CODED_MOMENTS, REMAINDERS, SCALES
from apex.optimizers import FusedAdam
from tests.optimizers.oracle import Oracle, assert_same, give_grads, make_params, train
from tests.optimizers.test_checkpoints import through_a_file

BF16 = torch.bfloat16
# Whole tiles and a part of one; too small; rows that are no whole groups; a convolution.
SHAPES = [(41, 224), (70,), (100, 50), (16, 32, 3, 3)]
LEAN = {"state_bits": 8, "remainder_bits": 8}
WIDTHS = [
    {"master_weights": True},
    {"remainder_bits": 16},
    {"state_bits": 16, "remainder_bits": 8},
    LEAN,
    {"state_bits": 8, "master_weights": True},
]


def lean_adam(device, dtype=BF16, shapes=SHAPES, **options):
    params = make_params(device, dtype, shapes)
    return params, FusedAdam(params, **{"lr": 1e-3, "weight_decay": 0.1, **options})


def weight_of(optimizer, param):
    state = optimizer.state[param]
    return state[storage.MASTER] if storage.MASTER in state else storage.master(state, param)


def moments_of(optimizer, param):
    state = optimizer.state[param]
    state = storage.decoded(state, param) if SCALES in state else state
    return [state[key].double().cpu() for key in storage.MOMENTS]


def error(actual, expected):
    """NaN counts as infinite, or `max` could pass over it."""
    off = (actual.double().cpu() - expected.cpu()).norm() / expected.norm().cpu()
    return float(off.masked_fill(off.isnan(), float("inf")))


def assert_follows_fp64(params, optimizer, steps=4, tolerance=0.03):
    oracle, starts = Oracle(optimizer), [param.detach().double().cpu().clone() for param in params]
    for seed in range(steps):
        give_grads(params, seed)
        oracle.step()
        optimizer.step()
    for param, start in zip(params, starts):
        moved = weight_of(optimizer, param).double().cpu() - start
        assert error(moved, oracle.weights[param] - start) < tolerance
        for actual, key in zip(moments_of(optimizer, param), storage.MOMENTS):
            assert error(actual, oracle.state[param][key]) < 2 * tolerance


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (BF16, {**LEAN, "max_grad_norm": 1.0, "eps": 1e-3}),
        (BF16, {**LEAN, "stochastic_rounding": True, "adam_w_mode": False}),
        (BF16, {"state_bits": 16, "remainder_bits": 8, "capturable": True}),
        (torch.float32, {"state_bits": 8, "remainder_bits": 8}),
        (torch.float16, {"state_bits": 16, "master_weights": True}),
        (BF16, {"state_bits": 8, "master_weights": True}),
    ],
    ids=str,
)
def test_narrow_state_follows_fp64(dtype, options, device):
    assert_follows_fp64(*lean_adam(device, dtype, **options))


@given(
    rows=st.integers(1, 9),
    groups=st.integers(128, 200),
    offset=st.integers(0, 3),
    transposed=st.booleans(),
)
def test_any_size_alignment_and_gradient_order(device, rows, groups, offset, transposed):
    shape = (rows, 32 * groups)
    param = torch.randn(offset + rows * shape[1]).to(device, BF16)[offset:].view(shape)
    twin = param.clone()
    optimizers = [FusedAdam([p], **LEAN) for p in (param, twin)]
    for seed in range(2):
        give_grads([twin], seed)
        param.grad = twin.grad.t().contiguous().t() if transposed else twin.grad
        for optimizer in optimizers:
            optimizer.step()
    assert_same([param, optimizers[0].state[param]], [twin, optimizers[1].state[twin]])


@pytest.mark.parametrize("options", WIDTHS[2:4], ids=str)
def test_the_size_of_pytorch_s_pieces_changes_nothing(options, monkeypatch):
    results = []
    for piece in (2**18, 2**10):
        monkeypatch.setattr(eager, "_CPU_PIECE", piece)
        monkeypatch.setattr(storage, "_PIECE", piece)
        params, optimizer = lean_adam("cpu", stochastic_rounding=True, **options)
        train(optimizer, range(2))
        other = FusedAdam(params, state_bits=24 - options["state_bits"], remainder_bits=16)
        other.load_state_dict(optimizer.state_dict())
        results.append([params, optimizer.state_dict(), other.state_dict()])
    assert_same(*results)


def test_a_weight_may_change_its_layout_once_it_has_codes(device):
    (expected, plain), (params, optimizer) = (lean_adam(device, **LEAN) for _ in range(2))
    train(plain, range(2)), train(optimizer, [0])
    params[3].data = params[3].data.contiguous(memory_format=torch.channels_last)
    train(optimizer, [1])
    assert_same([params, optimizer.state_dict()], [expected, plain.state_dict()])


@pytest.mark.slow
@pytest.mark.parametrize("arch", [80, 90])
def test_the_8_bit_kernel_does_not_spill(arch):
    plan = plans.plan(plans.ADAM_8, ("bf16", "bf16", "i8", "u8", "i32", "i8"), model="u")
    assert find_nvrtc().compile(plan.variant, Target(arch)).local_bytes == 0


def test_what_is_held():
    params, optimizer = lean_adam("cpu", **LEAN)
    params.append(make_params("cpu", torch.float64, [(64, 64)])[0])
    params.append(params[3].detach().contiguous(memory_format=torch.channels_last))
    optimizer.add_param_group({"params": params[4:]})
    train(optimizer, [0])
    held = [
        sum(t.numel() * t.element_size() for t in (p, *optimizer.state[p].values())) / p.numel()
        for p in params
    ]
    assert held == [5.125, 7, 7, 5.125, 24, 7]
    assert list(optimizer.state[params[0]]) == [*CODED_MOMENTS, REMAINDERS[8]]


def test_16_bit_remainders_give_the_run_of_fp32_weights(device):
    params, optimizer = lean_adam(device, remainder_bits=16)
    wide = [param.detach().float() for param in params]
    expected = FusedAdam(wide, lr=1e-3, weight_decay=0.1)
    for seed in range(4):
        give_grads(params, seed)
        for param, other in zip(params, wide):
            other.grad = param.grad.float()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(native, "HAS_FUSED_CPU_OPTIMIZERS", False)  # It rounds in another order.
            optimizer.step(), expected.step()
    for param, other in zip(params, wide):
        bits, remainder = other.view(torch.int32), optimizer.state[param][REMAINDERS[16]]
        assert_same(param.detach().view(torch.int16), ((bits + 0x8000) >> 16).short())
        assert_same(remainder, bits.short())


@pytest.mark.parametrize("bits", [16, 8])
def test_every_weight_and_remainder_survives_a_step_of_nothing(bits, device):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device)
    param = every.view(BF16).clone()
    param.grad = torch.zeros_like(param)
    optimizer = FusedAdam([param], lr=0.0, remainder_bits=bits)
    optimizer.step()
    remainders = optimizer.state[param][REMAINDERS[bits]]
    remainders.copy_(every[torch.randperm(2**16)])
    param.copy_(every.view(BF16))
    before, ordinary = remainders.clone(), param.isfinite() & (param != 0)
    optimizer.step()
    assert_same(param[ordinary], every.view(BF16)[ordinary])
    assert_same(remainders[ordinary], before[ordinary])
    assert not param[~every.view(BF16).isfinite()].isfinite().any()


@pytest.mark.parametrize("options", [{"remainder_bits": 16}, LEAN], ids=str)
def test_zeroed_weights_stay_numbers_and_nan_gradients_show(options, device):
    params, optimizer = lean_adam(device, **options)
    train(optimizer, [0])
    params[0].data.zero_()
    params[0].grad[0, :2] = torch.tensor([float("nan"), float("inf")])
    optimizer.step()
    assert params[0][0, :2].isnan().all() and params[0].flatten()[2:].abs().max() < 2e-3


@pytest.mark.parametrize("dtype", [torch.int16, torch.int8])
def test_masters_and_remainders_convert_for_all_low_bits_of_odd_and_even_weights(dtype):
    masters = torch.arange(0x3F800000, 0x3F820000, dtype=torch.int32).view(torch.float32)
    masters = torch.cat([masters, -masters])
    weights = masters.bfloat16()
    back = narrow.masters_of(weights, narrow.remainders_of(masters, dtype))
    assert_same(back.bfloat16(), weights)
    off = (back.view(torch.int32) - masters.view(torch.int32)).abs().max()
    assert off <= (1 if dtype is torch.int16 else 256)


def test_steps_below_the_last_bit_add_up_with_stochastic_rounding(device):
    moved = []
    for stochastic in (False, True):
        param = torch.full((4096,), 1.5, dtype=BF16, device=device)
        param.grad = torch.ones_like(param)
        options = {"state_bits": 8, "remainder_bits": 8, "stochastic_rounding": stochastic}
        optimizer = FusedAdam([param], lr=1e-5, **options)
        for _ in range(10):
            optimizer.step()
        moved.append(1.5 - weight_of(optimizer, param).double().mean().item())
    assert moved == pytest.approx([0, 1e-4], abs=3e-6)


def test_kernel_and_pytorch_draw_the_same_codes(kernel_device, monkeypatch):
    results = []
    for _ in range(2):
        optimizer = lean_adam(kernel_device, **LEAN)[1]
        train(optimizer, [0])
        results.append(optimizer.state_dict()["state"])
        monkeypatch.setattr(modes, "on_nvidia_gpu", lambda tensor: False)
    for name, state in results[1].items():
        for key, expected in state.items():
            assert (results[0][name][key] != expected).float().mean() < 0.01, key


def test_the_8_bit_format_is_as_documented():
    word = 0x3F8 << 20 | 2 << 16 | 0x3C00  # base 1.0, shift 18, unit 2^-7
    codes = torch.arange(32)
    m, v = narrow.decode_moments(
        (codes - 16).to(torch.int8), (codes * 8).to(torch.uint8), torch.tensor([word]).int()
    )
    assert v.tolist() == [2 ** (code // 4) * (1 + code % 4 / 4) for code in range(32)]
    torch.testing.assert_close(m, (codes - 16) / 128 * v.sqrt())


def update_sizes(device, state_bits, beta2, steps, size_at):
    """The size and the error of the last step, relative to fp64 Adam's, for each column."""
    param = torch.zeros(128, 32, device=device)
    optimizer = FusedAdam([param], lr=1.0, betas=(0.9, beta2), eps=1e-14, state_bits=state_bits)
    oracle = Oracle(optimizer)
    for step in range(steps):
        param.zero_().grad = (torch.randn(param.shape) * size_at(step)).to(device)
        oracle.step(from_params=True)
        optimizer.step()
    exact = oracle.weights[param]
    sizes = param.double().cpu().norm(dim=0) / exact.norm(dim=0)
    return sizes, error(param, exact)


EVEN, SPREAD = torch.ones(32), torch.logspace(-4, 0, 32)
GRADIENTS = {
    "from 1e-10 to 1e4": lambda step: torch.logspace(-10, 4, 128).unsqueeze(1),
    "four decades in a group": lambda step: SPREAD,
    "all but one fall": lambda step: EVEN if step < 100 else EVEN.mul(0.1).index_fill(0, ZERO, 1),
}
ZERO = torch.tensor([0])


@pytest.mark.parametrize("gradients", GRADIENTS)
@pytest.mark.parametrize(
    ("beta2", "steps"), [(0.95, 200), pytest.param(0.999, 3000, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("state_bits", [16, 8])
def test_steps_keep_their_size(state_bits, beta2, steps, gradients, real_device):
    sizes, off = update_sizes(real_device, state_bits, beta2, steps, GRADIENTS[gradients])
    assert (sizes - 1).abs().max() < (0.08 if state_bits == 8 else 0.02)
    assert off < (0.15 if state_bits == 8 else 0.04)


@pytest.mark.parametrize("state_bits", [16, 8])
def test_the_second_moment_decays(state_bits, device):
    (param,), optimizer = lean_adam(device, shapes=[(64, 64)], state_bits=state_bits)
    train(optimizer, [0])
    before = moments_of(optimizer, param)[1]
    param.grad.zero_()
    for _ in range(40):
        optimizer.step()
    ratio = (moments_of(optimizer, param)[1] / before).mean()
    assert ratio == pytest.approx(0.999**40, abs=0.004)


@pytest.mark.parametrize(
    "options", [*WIDTHS[1:], {**LEAN, "stochastic_rounding": True}, {"state_bits": 16}], ids=str
)
def test_resume_is_bit_exact(options, device):
    params, original = lean_adam(device, **options)
    train(original, range(2))
    weights, checkpoint = through_a_file([params, original.state_dict()])
    again, resumed = lean_adam(device, **options)
    resumed.load_state_dict(checkpoint)
    for param, weight in zip(again, weights):
        param.data.copy_(weight.detach())
    unpickled = pickle.loads(pickle.dumps(original))
    for optimizer in (original, resumed, unpickled):
        train(optimizer, [2])
    assert_same([again, resumed.state_dict()], [params, original.state_dict()])
    assert_same(unpickled.state_dict(), original.state_dict())


@pytest.mark.parametrize(("saved", "loaded"), list(itertools.permutations(WIDTHS, 2)), ids=str)
def test_any_width_loads_into_any_other(saved, loaded, real_device):
    params, source = lean_adam(real_device, **saved)
    train(source, range(2))
    again, target = lean_adam(real_device, **loaded)
    target.load_state_dict(through_a_file(source.state_dict()))
    for param, weight in zip(again, params):  # The model comes second, which is the harder order.
        param.data.copy_(weight.detach())
    starts = [weight_of(source, param).double() for param in params]
    for optimizer in (source, target):
        train(optimizer, [2])
    fresh = lean_adam(real_device, **loaded)[1]
    train(fresh, [0])
    for at, (param, other, start) in enumerate(zip(params, again, starts)):
        assert error(weight_of(target, other) - start, weight_of(source, param) - start) < 0.05
        kinds = [
            {key: value.dtype for key, value in optimizer.state_dict()["state"][at].items()}
            for optimizer in (target, fresh)
        ]
        assert kinds[0] == kinds[1]


@pytest.mark.parametrize("state_bits", [16, 8])
def test_pytorch_s_run_goes_on_in_narrow_state_and_back(state_bits, real_device):
    expected, params = (make_params(real_device, shapes=SHAPES) for _ in range(2))
    starts = [param.detach().clone() for param in params]
    train(torch.optim.AdamW(expected), range(6))
    first, ours = torch.optim.AdamW(params), FusedAdam(params, state_bits=state_bits)
    train(first, range(2))
    ours.load_state_dict(through_a_file(first.state_dict()))
    train(ours, range(2, 4))
    first.load_state_dict(through_a_file(ours.torch_state_dict()))
    train(first, range(4, 6))
    for param, other, start in zip(params, expected, starts):
        assert error(param.detach() - start, other.detach() - start) < 0.02


def _rename(state, old, new):
    state[new] = state.pop(old)


DAMAGES = {
    "this release knows": lambda state: _rename(state, SCALES, "scales_8bit_v2"),
    "must have": lambda state: state.pop(SCALES),
    r"shape \(41, 7\)": lambda state: state.update({SCALES: state[SCALES].flatten()}),
    "torch.int8 tensor": lambda state: state.update({REMAINDERS[8]: torch.zeros(41, 224)}),
}


@pytest.mark.parametrize("message", DAMAGES)
def test_damaged_narrow_state_is_refused(message):
    optimizer = lean_adam("cpu", **LEAN)[1]
    train(optimizer, [0])
    saved, before = (copy.deepcopy(optimizer.state_dict()) for _ in range(2))
    DAMAGES[message](saved["state"][0])
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert_same(optimizer.state_dict(), before)


@pytest.mark.parametrize(
    ("dtype", "options", "message"),
    [
        (BF16, {"state_bits": 4}, "state_bits must be"),
        (BF16, {"remainder_bits": 32}, "remainder_bits must be"),
        (BF16, {"remainder_bits": 8, "master_weights": True}, "only one of"),
        (BF16, {"remainder_bits": 16, "stochastic_rounding": True}, "nothing to round"),
        (torch.float16, {"remainder_bits": 16}, "for bfloat16"),
    ],
)
def test_senseless_options_raise(dtype, options, message):
    with pytest.raises(ValueError, match=message):
        lean_adam("cpu", dtype, **options)


@pytest.mark.parametrize("options", [LEAN, {"state_bits": 16, "remainder_bits": 16}], ids=str)
def test_a_loss_scale_is_undone_and_an_overflow_skipped(options, device):
    (expected, plain), (params, scaled) = (
        lean_adam(device, capturable=True, **options) for _ in range(2)
    )
    scaled.grad_scale = torch.tensor(1024.0, device=device)
    for seed, overflow in ((0, 0.0), (7, 1.0), (1, 0.0)):
        give_grads(params, seed, float("inf") if overflow else 1024.0)
        scaled.found_inf = torch.tensor(overflow, device=device)
        scaled.step()
    train(plain, range(2))
    assert_same([params, scaled.state_dict()], [expected, plain.state_dict()])


@pytest.mark.parametrize("options", [LEAN, {"state_bits": 16}], ids=str)
def test_a_graph_replays_the_eager_steps_in_no_more_memory(options, cuda):
    (expected, plain), (params, graphed) = (
        lean_adam(cuda, shapes=[(1024, 1024), (5,)], capturable=True, max_grad_norm=1.0, **options)
        for _ in range(2)
    )
    train(plain, [0] * 4)
    train(graphed, [0])
    torch.cuda.reset_peak_memory_stats()
    graphed.step()
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 2**16
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        graphed.step()
    graph.replay(), graph.replay()
    assert_same([params, graphed.state_dict()], [expected, plain.state_dict()])
