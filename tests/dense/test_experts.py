"""The experts of a mixture model against fp64, pair by pair."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from apex._core import compat, launches
from apex._core.gpu import get_gpu
from apex._dense.experts import plans
from apex.fused_dense import fused_experts
from tests.support.numerics import LAYOUTS

F64, F32, F16, BF16 = torch.float64, torch.float32, torch.float16, torch.bfloat16
ACTIVATIONS = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda z: functional.gelu(z, approximate="tanh"),
}


def exact_experts(x, indices, shares, gate_up, down, activation):
    y = 0 * x
    for expert in range(len(down)):
        gate, up = (x @ gate_up[expert].T).chunk(2, -1)
        share = (shares * (indices == expert)).sum(-1, keepdim=True)
        y = y + share * ((ACTIVATIONS[activation](gate) * up) @ down[expert].T)
    return y


def problem(device, tokens, choices, experts, width, mid, dtype=F32, shares=None):
    def draw(*shape, dtype=dtype, scale=1.0):
        return (scale * torch.randn(shape, device=device)).to(dtype).requires_grad_()

    return [
        draw(tokens, width),
        torch.randint(experts, (tokens, choices), device=device),
        draw(tokens, choices, dtype=shares or dtype),
        draw(experts, 2 * mid, width, scale=width**-0.5),
        draw(experts, width, mid, scale=max(mid, 1) ** -0.5),
    ]


def results(function, inputs, dy, activation="silu"):
    y = function(*inputs, activation=activation)
    return y, *torch.autograd.grad(y, [t for t in inputs if t.requires_grad], dy.to(y.dtype))


def check(inputs, activation="silu", dtype=None):
    """A few roundings to `dtype` of the largest element are allowed."""
    dtype = dtype or inputs[0].dtype
    dy = torch.randn_like(inputs[0]).to(dtype)
    exact = [t.detach().double().requires_grad_() if t.requires_grad else t for t in inputs]
    exact = [t.double() if t.is_floating_point() else t for t in exact]
    found = results(fused_experts, inputs, dy, activation)
    assert [t.dtype for t in found] == [dtype, *(t.dtype for t in inputs if t.requires_grad)]
    for ours, wanted in zip(found, results(exact_experts, exact, dy, activation)):
        share = max(3 * torch.finfo(dtype).eps, 3 * torch.finfo(ours.dtype).eps, 1e-5)
        error = share * wanted.abs().max().item() if wanted.numel() else 0
        torch.testing.assert_close(ours.double(), wanted, rtol=0, atol=error)


@pytest.mark.parametrize(
    ("dtype", "shares", "activation"),
    [(F32, F32, "gelu"), (BF16, F32, "gelu_tanh"), (BF16, BF16, "silu")],
    ids=str,
)
def test_dtypes_and_activations(device, dtype, shares, activation, needs_products):
    needs_products(device, dtype)
    check(problem(device, 37, 3, 5, 24, 264, dtype, shares), activation)


def exact_variant(x, indices, shares, *weights, form):
    gate_up, down, first_bias, second_bias, a1, b1, a2, b2 = weights
    gate_up, down = (w.mT if form.get("transposed") else w for w in (gate_up, down))
    y, limit, alpha = 0 * x, form.get("limit", 1e9), form.get("alpha", 1)
    for e in range(len(down)):
        both = x @ (gate_up[e] + 0.5 * b1[e] @ a1[e]).T + first_bias[e]
        gate, up = (both[:, ::2], both[:, 1::2]) if form.get("interleaved") else both.chunk(2, -1)
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit) + form.get("up_offset", 0)
        out = (gate * (alpha * gate).sigmoid() * up) @ (down[e] - 2 * b2[e] @ a2[e]).T
        y = y + (shares * (indices == e)).sum(-1, keepdim=True) * (out + second_bias[e])
    return y


def fused_variant(*inputs, form):
    *routed, first_bias, second_bias, a1, b1, a2, b2 = inputs
    biases = {"gate_up_bias": first_bias, "down_bias": second_bias}
    return fused_experts(
        *routed, **biases, gate_up_lora=(a1, b1, 0.5), down_lora=(a2, b2, -2), **form
    )


def variant(device, form, dtype, tokens, experts, width, mid, rank):
    """Some pairs belong to another rank, and the last expert has none. Adapters are fp32."""
    inputs = problem(device, tokens, 3, experts, width, mid, dtype)
    inputs[1][inputs[1] == experts - 1] = experts
    if form.get("transposed"):
        inputs[3:] = [w.detach().mT.contiguous().requires_grad_() for w in inputs[3:]]
    sides = (2 * mid,), (width,), (rank, width), (2 * mid, rank), (rank, mid), (width, rank)
    more = [torch.randn(experts, *side, device=device) / (2 * side[-1] ** 0.5) for side in sides]
    more[:2] = [(4 * bias).to(dtype) for bias in more[:2]]
    return [*inputs, *(tensor.requires_grad_() for tensor in more)]


def check_variant(inputs, form, share):
    """By the norm, since a rounding may carry a few values across the limit."""
    dy = torch.randn_like(inputs[0])
    exact = [t.detach().double().requires_grad_() if t.requires_grad else t for t in inputs]
    outcomes = []
    for function, tensors in ((fused_variant, inputs), (exact_variant, exact)):
        y, leaves = function(*tensors, form=form), [t for t in tensors if t.requires_grad]
        outcomes.append([y, *torch.autograd.grad(y, leaves, dy.to(y.dtype))])
    for ours, wanted, like in zip(*outcomes, [dy, *(t for t in inputs if t.requires_grad)]):
        assert (ours.shape, ours.dtype) == (like.shape, like.dtype)
        assert (ours - wanted).norm() <= share * wanted.norm()


CLAMPED = {"transposed": True, "interleaved": True, "limit": 1.0, "alpha": 1.702, "up_offset": 1.0}


@pytest.mark.parametrize(
    ("form", "mid", "rank"), [(CLAMPED, 12, 8), (CLAMPED, 35, 3), ({"limit": 0.5}, 12, 3)], ids=str
)
def test_biases_layouts_limits_and_adapters(device, form, mid, rank):
    check_variant(variant(device, form, F32, 37, 5, 24, mid, rank), form, 1e-5)


@pytest.mark.parametrize("rank", [4, 16])
@pytest.mark.parametrize("limit", [2.0, 50.0])
def test_the_same_at_a_real_size_in_bf16(cuda, rank, limit):
    form = {**CLAMPED, "limit": limit}
    check_variant(variant(cuda, form, BF16, 1031, 9, 360, 200, rank), form, 0.012 + 0.1 / limit)


def test_experts_without_a_gate(device):
    x, indices, shares, up, down = problem(device, 37, 3, 5, 24, 12)
    up, bias = (
        up.detach()[:, :12].requires_grad_(),
        torch.randn(5, 12, device=device).requires_grad_(),
    )
    y = fused_experts(
        x, indices, shares, up, down, activation="relu2", gate_up_bias=bias, gated=False
    )
    h = ((x.double()[:, None, None] * up[indices]).sum(-1) + bias[indices]).relu().square()
    exact = ((shares[..., None] * h)[:, :, None] * down[indices]).sum((1, 3))
    leaves, dy = (x, shares, up, down, bias), torch.randn_like(x)
    found = [(out, *torch.autograd.grad(out, leaves, dy)) for out in (y, exact.float())]
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


def test_a_nan_passes_the_limit(device):
    inputs = variant(device, CLAMPED, F32, 9, 5, 24, 12, 8)
    inputs[1][:] = torch.arange(3)
    for column in (0, 1):  # Of a gate, and of an up.
        bias = inputs[5].detach().clone()
        bias[0, column] = float("nan")
        assert fused_variant(*inputs[:5], bias, *inputs[6:], form=CLAMPED).isnan().all()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"gate_up_bias": torch.ones(3, 5)}, RuntimeError, r"gate_up_bias must be .* \(3, 10\)"),
        ({"down_bias": torch.ones(8)}, RuntimeError, r"down_bias must be .* \(3, 8\)"),
        ({"transposed": True}, RuntimeError, r"down_weight must be .* \(3, 8, 8\)"),
        ({"limit": -1}, ValueError, "limit must be from 0 up"),
        ({"gated": False}, RuntimeError, r"gate_up_weight must be .* \(3, 5, 8\)"),
        ({"alpha": 0}, ValueError, "alpha must be positive"),
        ({"down_lora": torch.ones(3)}, TypeError, r"down_lora must be \(a, b, scale\)"),
        ({"down_lora": (torch.ones(3, 2, 5), torch.ones(3, 8, 4), 1)}, RuntimeError, "b of down"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        fused_experts(*problem("cpu", 9, 2, 3, 8, 5), **options)


def test_odd_widths_in_fp16_with_int32_indices(real_device, needs_products):
    needs_products(real_device, F16)
    inputs = problem(real_device, 37, 5, 6, 13, 35, F16)
    check([inputs[0], inputs[1].int(), *inputs[2:]])


@given(
    sizes=st.tuples(st.integers(1, 90), st.integers(1, 9), st.integers(1, 7)),
    width=st.sampled_from([6, 20]),
    layout=st.sampled_from(list(LAYOUTS.values())),
)
def test_any_routing_and_strides(device, sizes, width, layout):
    inputs = problem(device, *sizes, width, 12)
    check([layout(t.detach()).requires_grad_(t.requires_grad) for t in inputs])


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("choices", [[2], [0, 3], [1, 4], [4]], ids=str)
def test_idle_experts_and_those_of_other_ranks(device, choices, dtype, needs_products):
    needs_products(device, dtype)
    inputs = problem(device, 2500 if choices == [0, 3] else 21, 2, 4, 8, 8, dtype)
    inputs[1] = torch.tensor(choices, device=device)[inputs[1] % len(choices)]
    torch.full((2**16,), float("nan"), device=device)  # The next allocations may get this memory.
    check(inputs)


def test_a_grouped_product_that_leaves_idle_experts_unwritten(kernel_device, monkeypatch):
    def grouped_mm(left, right, ends):
        parts = list(map(slice, [0, *ends.tolist()], ends.tolist()))
        if right.dim() == 3:
            return torch.cat([left[part] @ matrix for part, matrix in zip(parts, right)])
        found = torch.stack([left[:, part] @ right[part] for part in parts])
        found[[part.start == part.stop for part in parts]] = float("nan")
        return found

    inputs = problem(kernel_device, 21, 2, 5, 8, 24)
    inputs[1] = 1 + 2 * (inputs[1] % 2)
    check(inputs)  # The other kernels are loaded for the GPU as it is.
    launches.forget()
    gpu = get_gpu(inputs[0].get_device())
    gpu.load(plans.clear())
    monkeypatch.setattr(gpu, "arch", 100)
    monkeypatch.setattr(compat, "has_grouped_mm", lambda weights, arch: True)
    monkeypatch.setattr(compat, "grouped_mm", grouped_mm)
    check(inputs)


@pytest.mark.parametrize("index", [-1, 5, 99, 2**32 + 1])
def test_an_index_that_names_no_expert_is_refused(host_device, index):
    inputs = problem(host_device, 1100, 2, 4, 8, 8)
    inputs[1][-1, 1] = index
    with pytest.raises(RuntimeError, match=f"expert_indices must be from 0 to 4, got {index}$"):
        fused_experts(*inputs)


def test_a_broken_token_stays_in_its_row(device):
    x, *others = problem(device, 9, 2, 3, 8, 8)
    x.data[0] = float("nan")
    y = fused_experts(x, *others)
    assert y[0].isnan().all() and y[1:].isfinite().all()


@pytest.mark.parametrize("trained", [0, 2, 3, 4])
def test_one_trained_tensor(device, trained):
    inputs = problem(device, 9, 2, 3, 8, 8)
    check([tensor if at == trained else tensor.detach() for at, tensor in enumerate(inputs)])


def test_autocast_casts_the_input_and_the_weights(device):
    inputs = problem(device, 9, 2, 3, 8, 8)
    with torch.autocast(device.type, BF16):
        check(inputs, dtype=BF16)


@pytest.mark.no_launch
@pytest.mark.parametrize("sizes", [(0, 2, 3, 8, 8), (4, 0, 3, 8, 8), (4, 2, 3, 8, 0)], ids=str)
def test_empty_tensors(device, sizes):
    check(problem(device, *sizes))


@pytest.mark.parametrize(
    ("place", "change", "message"),
    [
        (0, lambda t: t.long(), "input must be"),
        (1, lambda t: t.float(), r"expert_indices must be int64 or int32 of shape \[9, choices\]"),
        (1, lambda t: t[1:], "expert_indices must be"),
        (2, lambda t: t[:, 1:], r"routing_weights must be .* \(9, 2\)"),
        (3, lambda t: t.mT, r"gate_up_weight must be .* \(3, 10, 8\)"),
        (4, lambda t: t.half(), "down_weight must be torch.float32"),
        (4, lambda t: t[0], r"down_weight must be .* \[experts, in, mid\]"),
        (4, lambda t: t[:0], "at least one expert"),
    ],
)
def test_bad_arguments(place, change, message):
    inputs = problem("cpu", 9, 2, 3, 8, 5)
    inputs[place] = change(inputs[place])
    with pytest.raises(RuntimeError, match=message):
        fused_experts(*inputs)


def test_a_real_size_repeats_bit_for_bit_also_in_a_cuda_graph(cuda):
    if torch.cuda.get_device_capability()[0] not in (9, 10) or torch.__version__ < "2.9":
        pytest.skip("the host waits for the routing here")
    inputs = problem(cuda, 4099, 8, 64, 512, 384, BF16)
    dy, graph = torch.randn_like(inputs[0]), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = [tensor.detach() for tensor in results(fused_experts, inputs, dy)]
    inputs[1].random_(60)
    graph.replay()
    assert all(map(torch.equal, captured, results(fused_experts, inputs, dy)))
    check(inputs)
