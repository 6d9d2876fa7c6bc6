"""Functions without a module: other gates, transposed weights, half a GELU pair, and LoRA."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from apex import fused_dense as ours
from tests.dense.oracle import assert_close_enough, check, draw, gelu, results
from tests.support.numerics import FLOAT_DTYPES, LAYOUTS

pytestmark = pytest.mark.no_launch
BF16 = torch.bfloat16


def exact_gelu(z):
    return gelu(z, "none")


def silu(z):
    return z * z.sigmoid()


def halves(z, activation):
    gate, up = z.chunk(2, -1)
    return activation(gate) * up


def adapted(x, weight, a, b, scale):
    return x @ weight.t() + scale * (x @ a.t() @ b.t())


def lora_mlp(x, *parameters):
    scales = (2.0, 0.5, 1.0)
    triples = [parameters[start : start + 3] for start in range(0, len(parameters), 3)]
    layers = [(weight, None, a, b, scale) for (weight, a, b), scale in zip(triples, scales)]
    return ours.lora_gated_mlp(x, layers, recompute=len(layers) == 3)


# The parameters' shapes, our call, and its formula. The sizes are in, mid, packed, out and rank.
FUNCTIONS = {
    "geglu": (
        "mi mi om m",
        lambda x, *p: ours.gated_mlp(x, *p, activation="gelu_tanh", recompute=True),
        lambda x, gate, up, down, bias: (gelu(x @ gate.t() + bias) * (x @ up.t())) @ down.t(),
    ),
    "packed": (
        "pi om p o",
        lambda x, w, down, b, last: ours.gated_mlp(
            x, w, None, down, b, None, last, activation="gelu"
        ),
        lambda x, w, down, b, last: halves(x @ w.t() + b, exact_gelu) @ down.t() + last,
    ),
    "packed geglu": (
        "pi om",
        lambda x, w, down: ours.gated_mlp(x, w, None, down, activation="gelu_tanh"),
        lambda x, w, down: halves(x @ w.t(), gelu) @ down.t(),
    ),
    "transposed": (
        "io o",
        lambda x, *p: ours.fused_dense_function(x, *p, transposed=True),
        lambda x, weight, bias: x @ weight + bias,
    ),
    "transposed pair": (
        "im m mo o",
        lambda x, *p: ours.fused_dense_gelu_dense_function(x, *p, transposed=True),
        lambda x, weight1, bias1, weight2, bias2: gelu(x @ weight1 + bias1) @ weight2 + bias2,
    ),
    "half": (
        "mi m",
        ours.fused_dense_gelu_function,
        lambda x, weight, bias: gelu(x @ weight.t() + bias),
    ),
    "exact half": (
        "im",
        lambda x, w: ours.fused_dense_gelu_function(x, w, approximate="none", transposed=True),
        lambda x, weight: exact_gelu(x @ weight),
    ),
    "lora": (
        "oi o ri or",
        lambda x, *p: ours.lora_linear(x, *p, 1.5),
        lambda x, weight, bias, a, b: adapted(x, weight, a, b, 1.5) + bias,
    ),
    "projections": (
        "mi m oi oi o",
        lambda x, *p: torch.cat(ours.fused_projections(x, [p[:2], (p[2], None), p[3:]]), -1),
        lambda x, q, qb, k, v, vb: torch.cat([x @ q.t() + qb, x @ k.t(), x @ v.t() + vb], -1),
    ),
    "lora projections": (
        "mi ri mr oi oi ri or",
        lambda x, q, a, b, k, v, c, d: torch.cat(
            ours.fused_projections(x, [(q, None, a, b, 2), (k, None), (v, None, c, d, 0.5)]), -1
        ),
        lambda x, *p: torch.cat([adapted(x, *p[:3], 2), x @ p[3].t(), adapted(x, *p[4:], 0.5)], -1),
    ),
    "lora mlp": (
        "mi ri mr mi ri mr om rm or",
        lora_mlp,
        lambda x, *p: adapted(silu(adapted(x, *p[:3], 2)) * adapted(x, *p[3:6], 0.5), *p[6:], 1),
    ),
    "packed lora mlp": (
        "pi ri pr om rm or",
        lora_mlp,
        lambda x, *p: adapted(halves(adapted(x, *p[:3], 2), silu), *p[3:], 0.5),
    ),
}
every_function = pytest.mark.parametrize("kind", FUNCTIONS)


class Block(nn.Module):
    def __init__(self, kind, device, dtype=torch.float32, sizes=(16, 40, 24, 8)):
        super().__init__()
        shapes, self.call, self.formula = FUNCTIONS[kind]
        size, self.in_features = {**dict(zip("imor", sizes)), "p": 2 * sizes[1]}, sizes[0]
        values = [torch.randn([size[letter] for letter in shape]) / 4 for shape in shapes.split()]
        self.values = nn.ParameterList([nn.Parameter(value.to(device, dtype)) for value in values])

    def forward(self, x):
        return self.call(x, *self.parameters())


@every_function
@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_matches_fp64_as_one_node(device, needs_products, kind, dtype):
    needs_products(device, dtype)
    module = Block(kind, device, dtype)
    y = check(module, draw(module, 3, 7))[0]
    if device.type == "cuda" and "projections" not in kind:
        below = {type(node).__name__ for node, _ in y.grad_fn.next_functions if node is not None}
        assert below == {"AccumulateGrad"}


@given(
    kind=st.sampled_from(list(FUNCTIONS)),
    sizes=st.tuples(*[st.sampled_from([1, 3, 8, 136])] * 4),
    lead=st.lists(st.integers(0, 9), max_size=3),
    layout=st.sampled_from(list(LAYOUTS)),
)
def test_random_problems(device, kind, sizes, lead, layout):
    torch.manual_seed(0)
    module = Block(kind, device, sizes=sizes)
    for parameter in module.parameters():
        parameter.data = LAYOUTS[layout](parameter)
    check(module, LAYOUTS[layout](draw(module, *lead)).requires_grad_(), dy_layout=LAYOUTS[layout])


def test_exact_gelu_with_a_transposed_gradient(device):
    module = Block("exact half", device)
    check(module, draw(module, 5), dy_layout=LAYOUTS["transposed"])


@every_function
def test_any_one_or_two_tensors_may_be_all_that_is_trained(kernel_device, kind):
    module = Block(kind, kernel_device)
    x = draw(module, 3)
    leaves = [x, *module.parameters()]
    for pair in itertools.combinations_with_replacement(range(len(leaves)), 2):
        for place, leaf in enumerate(leaves):
            leaf.requires_grad_(place in pair)
        check(module, x)


@pytest.mark.parametrize("kind", ["lora", "lora mlp", "lora projections"])
@pytest.mark.parametrize("autocast", [False, True])
def test_adapters_in_fp32_beside_a_frozen_bf16_base(device, needs_products, kind, autocast):
    needs_products(device, BF16)
    module = Block(kind, device)
    for shape, parameter in zip(FUNCTIONS[kind][0].split(), module.parameters()):
        if "r" not in shape:
            parameter.requires_grad_(False).data = parameter.data.bfloat16()
    call = torch.autocast(device.type, BF16, enabled=autocast)(module)
    check(module, draw(module, 2, 9, dtype=torch.float32 if autocast else BF16), call, dtype=BF16)


def test_dropout_reaches_the_adapter_alone(device):
    module = Block("lora", device)
    x, dy = draw(module, 2, 9), torch.randn(2, 9, 24, device=device)
    torch.manual_seed(1)
    found = results(ours.lora_linear(x, *module.values, 1.5, dropout=0.5), dy, [x, *module.values])
    torch.manual_seed(1)
    mask = nn.functional.dropout(torch.ones_like(x), 0.5)

    def formula(dtype):
        x_, weight, bias, a, b = leaves = [t.to(dtype) for t in (x, *module.values)]
        y = x_ @ weight.t() + bias + 1.5 * ((x_ * mask) @ a.t() @ b.t())
        return results(y, dy.to(dtype), leaves)

    for actual, exact, peer in zip(found, formula(torch.float64), formula(x.dtype)):
        assert_close_enough(actual, exact, peer, x.dtype)


def test_bad_arguments():
    x, weight, a, b = torch.ones(2, 4), torch.ones(6, 4), torch.ones(3, 4), torch.ones(6, 3)
    for message, call in [
        (r"lora_a must be .* \(n, 4\)", lambda: ours.lora_linear(x, weight, None, b, b, 1)),
        (r"lora_b must be .* \(6, 3\)", lambda: ours.lora_linear(x, weight, None, a, a, 1)),
        ("lora_a must be .* got None", lambda: ours.lora_linear(x, weight, None, None, b, 1)),
        ("even number of rows; got 3", lambda: ours.gated_mlp(x, a, None, b)),
        (r"down_weight must be .* \(n, 3\)", lambda: ours.gated_mlp(x, weight, None, weight)),
        ("up_weight must be .* got None", lambda: ours.gated_mlp(x, a, None, b, None, a[:, 0])),
        (r"weight must be .* \(4, n\)", lambda: ours.fused_dense_function(x, a, transposed=True)),
        ("layers must be", lambda: ours.lora_gated_mlp(x, [(weight, None, a, b, 1)])),
        ("scale must be", lambda: ours.lora_linear(x, weight, None, a, b, a[0, 0])),
        ("dropout", lambda: ours.lora_linear(x, weight, None, a, b, 1, dropout=2.0)),
    ]:
        with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
            call()
