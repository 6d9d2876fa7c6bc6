"""The gated delta rule against its recurrence. `tests/modes` has PyTorch's other modes."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import apex
from apex._core import gpu
from apex.linear_attention import gated_delta_rule, gated_delta_rule_is_fused
from tests.linear_attention.recurrence import inputs, recurrence
from tests.support import emulator
from tests.support.refusals import assert_refused_on_gpu

BF16, F16 = torch.bfloat16, torch.float16
# Of the error's norm, relative to the result's. The matrix units round each factor to the dtype.
TOLERANCES = {BF16: 1e-2, F16: 1.5e-3, torch.float32: 1e-5, torch.float64: 1e-12}


def int32(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def outcomes(function, tensors, bounds=None, state=None, **options):
    """Both results and all gradients, by name."""
    leaves = [x.detach().requires_grad_() for x in (*tensors, state) if x is not None]
    state = None if state is None else leaves[5]
    results = function(*leaves[:5], bounds, initial_state=state, **options)
    seeded = torch.Generator().manual_seed(1)
    grads = [torch.randn(y.shape, generator=seeded).bfloat16().to(y) for y in results]
    names = "o", "final", "dq", "dk", "dv", "dg", "dbeta", "dinitial"
    return dict(zip(names, (*results, *torch.autograd.grad(results, leaves, grads))))


def both(*arguments, **options):
    options = {"normalize": True, **options}
    found = outcomes(gated_delta_rule, *arguments, return_state=True, **options)
    return found, outcomes(recurrence, *arguments, **options)


def compare(tensors, *arguments, slack=1, **options):
    found, exact = both(tensors, *arguments, **options)
    tolerance = slack * TOLERANCES[tensors[0].dtype]
    for name, value in found.items():
        assert value.shape == exact[name].shape
        error, size = (value.double() - exact[name]).norm(), exact[name].double().norm()
        assert error <= tolerance * size + 1e-5 * math.sqrt(value.numel()), (name, error / size)
    return found


def test_rows_of_a_batch(device):
    found = compare(inputs(device, BF16, 2, 131, 1, 2, 128))
    assert found["o"].dtype is BF16 and found["final"].dtype is torch.float32


def test_packed_sequences_with_states(device):
    tensors, bounds = inputs(device, BF16, 1, 290, 2, 4, 128), [0, 0, 5, 69, 69, 220]
    for x in tensors:
        x[:, 220:] = math.nan
    state = torch.randn(5, 4, 128, 128).to(device)
    found = compare(tensors, int32(bounds, device), state, scale=0.3)
    assert torch.equal(found["final"][[0, 3]], state[[0, 3]])
    for name in ("o", "dq", "dk", "dv", "dg", "dbeta"):
        assert not found[name][:, 220:].any()


@settings(max_examples=5)
@given(
    lengths=st.lists(st.sampled_from([0, 1, 17, 63, 64, 65]), max_size=3), spare=st.integers(0, 70)
)
def test_any_lengths(device, lengths, spare):
    bounds = int32([0, 2, *lengths], device).cumsum(0).int()
    compare(inputs(device, BF16, 1, 2 + sum(lengths) + spare, 1, 2, 128), bounds)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "gates", "heads"),
    [
        (F16, (torch.float32, F16), (2, 2, 128, 128)),
        (BF16, (BF16, torch.float32), (1, 3, 64, 64)),
        (F16, (F16, F16), (1, 4, 128, 64)),
        (BF16, (torch.float32, BF16), (1, 1, 64, 192)),
    ],
)
def test_other_dtypes_and_heads(device, dtype, gates, heads):
    tensors = inputs(device, dtype, 1, 400, *heads)
    tensors[3:] = map(torch.Tensor.to, tensors[3:], gates)
    compare(tensors, None, torch.randn(1, *heads[1:]).to(device, dtype))


@pytest.mark.slow
def test_a_gpu_with_little_shared_memory(kernel_device, monkeypatch):
    own = emulator.GPU if kernel_device.type == "cpu" else gpu.get_gpu(0)
    monkeypatch.setattr(own, "max_shared_bytes", 99 * 1024)
    monkeypatch.setattr(own, "arch", own.arch if kernel_device.type == "cuda" else 86)
    monkeypatch.setattr(own, "kernels", dict(own.kernels))
    known = set(own.kernels)
    compare(inputs(kernel_device, BF16, 1, 300, 1, 2, 128))
    assert max(variant.shared_bytes for variant in set(own.kernels) - known) <= 99 * 1024


@pytest.mark.no_launch
@pytest.mark.parametrize(("dtype", "width"), [(torch.float64, 8), (torch.float32, 64), (BF16, 136)])
def test_what_has_no_kernel_runs_the_reference(device, dtype, width):
    tensors = inputs(device, dtype, 1, 70, 1, 2, width, 5)
    tensors[3] = tensors[3].double() if dtype is torch.float64 else tensors[3]
    compare(tensors, int32([0, 3, 3, 68], device))


def test_without_normalizing_or_a_batch(device):
    q, k, *others = inputs(device, BF16, 1, 70, 1, 2, 128)
    tensors = [q, k / 16, *others]
    found = compare(tensors, normalize=False)
    assert torch.equal(gated_delta_rule(*[x[0] for x in tensors]), found["o"][0])


@pytest.mark.parametrize("strength", [-100.0, -math.inf])
def test_strong_decay(device, strength):
    tensors = inputs(device, BF16, 1, 100, 1, 2, 128)
    tensors[3][:, :, 0] = strength
    tensors[3][:, 5:40, 1] = strength
    found = compare(tensors, None, torch.randn(1, 2, 128, 128).to(device))
    # These are differences of terms near 1, and the gradient of A_log multiplies them by g.
    assert found["dg"][:, :, 0].abs().max() < 1e-4


@pytest.mark.parametrize("rate", [0.0, 0.99, 1.0])
def test_one_key_again_and_again(device, rate):
    """Each token undoes the last, so an output is a sum of up to 64 terms as large as itself."""
    q, k, v, g, beta = inputs(device, BF16, 1, 130, 1, 2, 128)
    k = k[:, :1] + 0.02 * k
    compare([k + 0.3 * q, k, v, g / 50, torch.full_like(beta, rate)], slack=8)


def test_one_token_again_and_again(device):
    """The residuals are small differences. So is dg, which alone keeps few digits in bf16."""
    q, k, v, g, beta = inputs(device, BF16, 1, 130, 1, 2, 128)
    tensors = [x[:, :1].repeat(1, 130, 1, 1) for x in (q, k, v)]
    tensors[0] = tensors[0] + tensors[1]
    found, exact = both([*tensors, g / 5, torch.full_like(beta, 0.9)])
    for name, value in found.items():
        share = 0.5 if name == "dg" else 0.03
        assert (value.double() - exact[name]).norm() < share * exact[name].norm(), name


def test_keys_of_zeros(device):
    tensors = inputs(device, BF16, 1, 20, 1, 2, 128)
    tensors[0][:, 3] = tensors[1][:, 7] = 0
    compare(tensors)


def test_a_nan_stays_in_its_sequence(device):
    tensors, bounds = inputs(device, BF16, 1, 30, 1, 2, 128), int32([0, 10, 20, 30], device)
    clean = outcomes(gated_delta_rule, tensors, bounds, return_state=True, normalize=True)
    tensors[3][:, 15] = math.nan
    found = outcomes(gated_delta_rule, tensors, bounds, return_state=True, normalize=True)
    assert found["o"][:, 15:20].isnan().all()
    for name in ("o", "dq", "dk", "dv", "dg", "dbeta"):
        for others in (slice(10), slice(20, 30)):
            assert torch.equal(found[name][:, others], clean[name][:, others])


def test_heads_before_tokens_in_memory(device):
    tensors = inputs(device, BF16, 2, 20, 2, 4, 128)
    moved = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in tensors]
    found, expected = [
        outcomes(gated_delta_rule, each, return_state=True, normalize=True)
        for each in (moved, tensors)
    ]
    for name, value in found.items():
        torch.testing.assert_close(value, expected[name])


@pytest.mark.no_launch
@pytest.mark.parametrize(
    ("rows", "bounds"), [((0, 5), None), ((1, 0), None), ((1, 0), [0, 0]), ((1, 5), [0])]
)
def test_nothing_to_do(device, rows, bounds):
    tensors = inputs(device, BF16, *rows, 1, 2, 128)
    state = torch.randn(len(bounds) - 1 if bounds else rows[0], 2, 128, 128).to(device)
    found = outcomes(
        gated_delta_rule, tensors, bounds and int32(bounds, device), state, return_state=True
    )
    assert torch.equal(found["final"], state) and found["o"].shape == tensors[2].shape
    assert not found["o"].any() and not found["dq"].any()


def test_autocast_casts_q_k_and_v(device):
    tensors = inputs(device, BF16, 1, 20, 1, 2, 128)
    with torch.autocast(device.type, BF16):
        found = gated_delta_rule(tensors[0].float(), *tensors[1:], normalize=True)
    assert torch.equal(found, gated_delta_rule(*tensors, normalize=True))


def test_a_new_length_needs_no_new_kernel(kernel_device):
    own = gpu.get_gpu(0) if kernel_device.type == "cuda" else emulator.GPU
    compare(inputs(kernel_device, BF16, 1, 3, 1, 2, 128))
    known = set(own.kernels)
    compare(inputs(kernel_device, BF16, 1, 9, 2, 4, 128), int32([0, 4, 8], kernel_device))
    assert set(own.kernels) == known


def test_many_long_sequences(cuda):
    """Enough blocks and chunks for a missing wait to show, and the same bits each time."""
    tensors, bounds = inputs(cuda, BF16, 1, 1100, 8, 16, 128), int32([0, 30, 700, 1090], cuda)
    found = compare(tensors, bounds)
    for _ in range(5):
        again = outcomes(gated_delta_rule, tensors, bounds, return_state=True, normalize=True)
        assert all(torch.equal(value, found[name]) for name, value in again.items())


@pytest.mark.no_launch
@pytest.mark.parametrize("dtype", [BF16, torch.float32])
def test_a_graph_takes_new_bounds(cuda, dtype):
    leaves = [x.requires_grad_() for x in inputs(cuda, dtype, 1, 200, 1, 2, 128)]
    bounds, graph = int32([0, 100, 150, 200], cuda), torch.cuda.CUDAGraph()

    def step():
        o = gated_delta_rule(*leaves, bounds, normalize=True)
        return o.detach(), *torch.autograd.grad(o, leaves, o.detach())

    step()
    with torch.cuda.graph(graph):
        found = step()
    bounds.copy_(int32([0, 0, 7, 170], cuda))
    graph.replay()
    for replayed, eager in zip(found, step()):
        torch.testing.assert_close(replayed, eager)


BAD_BOUNDS = [
    ([1, 5], "the first of bounds must be from 0 to 0, got 1"),
    ([0, 9, 4, 12], "each of bounds, given the one before it, must be from 9 to 12, got 4"),
    ([0, 9999], "each of bounds, given the one before it, must be from 0 to 12, got 9999"),
]


def with_bounds(device, bounds):
    gated_delta_rule(*inputs(device, BF16, 1, 12, 1, 2, 128), int32(bounds, device))


@pytest.mark.parametrize(("bounds", "words"), BAD_BOUNDS)
def test_bad_bounds(host_device, bounds, words):
    with pytest.raises(RuntimeError, match=words):
        with_bounds(host_device, bounds)


@pytest.mark.no_launch
def test_bad_bounds_on_a_gpu(cuda):
    bounds, words = BAD_BOUNDS[2]
    assert_refused_on_gpu(words, with_bounds, bounds)


@pytest.mark.parametrize(
    ("name", "bad"),
    [
        ("q", torch.zeros(5, 8)),
        ("k", torch.zeros(2, 5, 4, 8)),
        ("v", torch.zeros(2, 5, 3, 8)),
        ("v", torch.zeros(2, 5, 4, 8).half()),
        ("g", torch.zeros(2, 5, 2)),
        ("beta", torch.zeros(2, 5, 4).long()),
        ("bounds", torch.tensor([0, 5])),
        ("initial_state", torch.zeros(1, 4, 8, 8)),
        ("scale", 0.0),
        ("eps", -1.0),
    ],
)
def test_a_bad_argument_is_named(name, bad):
    arguments = dict(zip(("q", "k", "v", "g", "beta"), inputs("cpu", torch.float32, 2, 5, 2, 4, 8)))
    before = apex.paths()
    with pytest.raises((RuntimeError, ValueError), match=f"^{name} must be"):
        gated_delta_rule(**{**arguments, name: bad})
    assert apex.paths() == before


def test_bounds_need_one_row():
    with pytest.raises(RuntimeError, match="a batch of one row, since bounds is given"):
        gated_delta_rule(*inputs("cpu", torch.float32, 2, 5, 1, 1, 8), int32([0, 5], "cpu"))


@pytest.mark.parametrize("widths", [(24, 40), pytest.param((96, 192), marks=pytest.mark.slow)])
def test_other_widths_are_filled_up_for_the_kernels(kernel_device, widths):
    tensors = inputs(kernel_device, BF16, 1, 20, 1, 2, *widths)
    assert gated_delta_rule_is_fused(tensors[0], tensors[2])
    assert not gated_delta_rule_is_fused(tensors[0].float(), tensors[2].float())
    compare(tensors, None, torch.randn(1, 2, *widths, device=kernel_device))
