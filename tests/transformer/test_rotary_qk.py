"""Rotary embedding of queries and keys together, with and without their norms."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from apex._core import modes
from apex.transformer.functional import fused_apply_rotary_pos_emb_qk as rotate
from tests.support.numerics import LAYOUTS, assert_accurate
from tests.transformer import oracle
from tests.transformer.oracle import BF16, F16, F32, exact, leaf


def by_position(x):
    return x.transpose(1, 2).contiguous().transpose(1, 2)


def expected(x, cos, sin, weight, eps, zero_centered):
    if weight is not None:
        x = x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * (weight + zero_centered)
    matrices = oracle.rotation_matrices(cos, sin, x.shape[-1]).unflatten(0, cos.shape[:2])
    return torch.einsum("bpij,bhpj->bhpi", matrices.expand(len(x), -1, -1, -1), x)


def check(device, sizes, dtypes, shared=True, zero_centered=False, layouts=(by_position,) * 3):
    batch, q_heads, k_heads, positions, channels, width = sizes
    dtype, table, gain = dtypes

    def draw(dtype, layout, *shape):
        return layout(torch.randn(shape, device=device).to(dtype))

    shapes = [(batch, heads, positions, channels) for heads in (q_heads, k_heads)]
    q, k = (leaf(draw(dtype, layouts[0], *shape)) for shape in shapes)
    dys = [draw(dtype, layouts[1], *shape) for shape in shapes]
    other = torch.Tensor.contiguous if layouts[2] is by_position else layouts[2]
    cos, sin = (draw(table, other, 1 if shared else batch, positions, width) for _ in "cs")
    weights = [gain and leaf(draw(gain, other, channels)) for _ in "qk"]
    leaves = [t for t in (q, k, *weights) if t is not None]

    def run():
        results = rotate(q, k, cos, sin, *weights, eps=0.01, zero_centered=zero_centered)
        return [*results, *torch.autograd.grad(results, leaves, dys)]

    found, wide = run(), [exact(t) for t in (q, k, *weights)]
    results = [expected(wide[i], cos, sin, wide[2 + i], 0.01, zero_centered) for i in (0, 1)]
    gradients = torch.autograd.grad(results, wide[: len(leaves)], [dy.double() for dy in dys])
    for ours, wanted, like in zip(found, (*results, *gradients), (q, k, *leaves)):
        assert ours.dtype is like.dtype
        assert_accurate(ours, wanted, ulps=32)
    assert all(
        t.transpose(1, 2).is_contiguous() for t in found[: 4 if modes.takes_kernels(q) else 2]
    )
    assert all(map(torch.equal, found, run()))


@pytest.mark.parametrize(
    ("channels", "width", "dtypes"),
    [
        (64, 64, (BF16, BF16, None)),
        (128, 128, (BF16, BF16, BF16)),
        (256, 256, (BF16, F32, F32)),
        (256, 64, (BF16, BF16, BF16)),
        (80, 32, (F16, F32, None)),
        (96, 96, (F16, F16, F16)),
        (320, 320, (F32, F32, F32)),
        (7, 2, (BF16, BF16, F32)),
        (8, 0, (F32, F32, F32)),
    ],
)
def test_head_sizes(device, channels, width, dtypes):
    check(device, (2, 5, 1, 7, channels, width), dtypes, channels != 128, channels == 256)


def test_a_block_walks_through_many_tokens(kernel_device):
    positions = 5000 if kernel_device.type == "cuda" else 700
    check(kernel_device, (2, 7, 2, positions, 16, 16), (F32, F32, F32))


def test_any_shape_and_layout(device):
    def part_of_qkv(x):
        return x.repeat(*[1] * (x.dim() - 1), 3).chunk(3, -1)[1]

    layouts = st.sampled_from([*[LAYOUTS[name] for name in sorted(LAYOUTS)], part_of_qkv])

    @given(
        st.tuples(st.integers(1, 3), st.integers(1, 9), st.integers(1, 4), st.integers(1, 9)),
        st.sampled_from([(16, 16), (24, 16)]),
        st.sampled_from([None, BF16]),
        st.tuples(st.booleans(), st.booleans(), st.tuples(layouts, layouts, layouts)),
    )
    def run(sizes, head, gain, rest):
        check(device, (*sizes, *head), (BF16, BF16, gain), *rest)

    run()


def turned_pair_by_pair(x, cos, sin, pairs, sections, per_pair, last):
    """`x` is [batch, positions, heads, channels]."""
    half = cos.shape[-1] // (1 if per_pair else 2)
    start, size, y = (x.shape[-1] - 2 * half) * last, half // sections, list(x.unbind(-1))
    for pair in range(half):
        adjacent = 2 * pair, 2 * pair + 1
        halves = [pair // size * 2 * size + pair % size + side * size for side in (0, 1)]
        a, b = (x[..., start + at] for at in (halves if pairs == "halves" else adjacent))
        i, j = adjacent if pairs == "adjacent" else halves
        m, n = (pair, pair) if per_pair else (i, j)
        y[start + i] = a * cos[..., m, None] - b * sin[..., m, None]
        y[start + j] = b * cos[..., n, None] + a * sin[..., n, None]
    return torch.stack(y, -1)


TABLES = {
    "whole": lambda both, width: [t[..., :width].contiguous() for t in both.chunk(2, -1)],
    "sliced": lambda both, width: [t[..., :width] for t in both.chunk(2, -1)],
    "complex": lambda both, width: [both[..., at : 2 * width : 2] for at in (0, 1)],
    "shifted": lambda both, width: [
        both[..., at : 2 * width + 3 : 2][..., :width] for at in (2, 3)
    ],
    "shared": lambda both, width: [t[0, :, :width] for t in both.chunk(2, -1)],
}


def check_form(device, channels, width, form, tables, dtypes, keys=2, heads_dim=2):
    dtype, table, gain = dtypes
    width //= 2 if form[2] else 1
    cos, sin = TABLES[tables](torch.randn(2, 5, 4 * width + 16, device=device).to(table), width)
    xs = [leaf(torch.randn(2, 5, n, channels, device=device).to(dtype)) for n in (5, keys) if n]
    weights = [leaf(torch.randn(channels, device=device).to(gain)) for _ in xs if gain]
    named = dict(zip(("pairs", "sections", "per_pair", "last"), form), heads_dim=heads_dim)
    q, k, *_ = *[x.transpose(2, heads_dim) for x in xs], None
    ys = rotate(q, k, cos, sin, *weights, eps=0.01, **named)
    assert (ys[1] is None) == (k is None)
    ys = [y.transpose(2, heads_dim) for y in ys[: len(xs)]]
    wide = [exact(t) for t in (*xs, *weights)]
    normed = [
        x / (x.square().mean(-1, True) + 0.01).sqrt() * w for x, w in zip(wide, wide[len(xs) :])
    ]
    wanted = [turned_pair_by_pair(x, cos.double(), sin.double(), *form) for x in normed or wide]
    dys = [torch.randn_like(y) for y in ys]
    wanted += torch.autograd.grad(wanted, wide, [dy.double() for dy in dys])
    assert all(y.is_contiguous() for y in ys)
    for ours, theirs in zip((*ys, *torch.autograd.grad(ys, xs + weights, dys)), wanted):
        assert_accurate(ours, theirs, ulps=32)


@pytest.mark.parametrize(
    "case",
    [
        (128, 128, ("adjacent", 1, False, False), "shared", (BF16, F32, BF16)),  # Flux
        (128, 128, ("adjacent", 1, True, False), "complex", (BF16, F32, None)),  # Llama 4, Wan
        (128, 64, ("adjacent", 1, True, False), "sliced", (BF16, BF16, None), 2, 1),  # GLM
        (16, 16, ("adjacent", 1, True, False), "whole", (F16, F16, None)),
        (96, 32, ("adjacent_to_halves", 1, True, True), "sliced", (BF16, BF16, BF16), 1, 1),
        (72, 72, ("halves", 2, False, False), "whole", (F16, F16, F32), 0),  # Gemma 4's images
        (7, 6, ("adjacent", 1, True, True), "shifted", (F32, F32, None), 0, 1),
    ],
)
def test_forms(device, case):
    check_form(device, *case)


@pytest.mark.slow
def test_any_form(device):
    @given(
        st.sampled_from([(16, 16), (40, 32), (36, 24), (24, 16), (21, 12), (320, 64)]),
        st.tuples(
            st.sampled_from(["halves", "adjacent", "adjacent_to_halves"]),
            st.integers(1, 2),
            st.booleans(),
            st.booleans(),
        ),
        st.sampled_from(sorted(TABLES)),
        st.sampled_from([(BF16, BF16, None), (BF16, F32, BF16), (F32, F32, F32)]),
        st.integers(0, 2),
        st.integers(1, 2),
    )
    def run(head, form, tables, dtypes, keys, heads_dim):
        check_form(device, *head, form, tables, dtypes, keys, heads_dim)

    run()


@pytest.mark.no_launch
@pytest.mark.parametrize("shape", [(0, 2, 3, 16), (2, 0, 3, 16), (2, 2, 0, 16)])
def test_empty_input(device, shape):
    x, weight = leaf(torch.ones(shape, device=device)), leaf(torch.ones(16, device=device))
    table = torch.ones(1, shape[2], 16, device=device)
    sum(rotate(x, x, table, table, weight, weight)).sum().backward()
    assert x.grad.shape == shape and not weight.grad.any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": torch.ones(2, 3, 8)}, "q must be"),
        ({"k": torch.ones(2, 1, 4, 8)}, r"k must be .* \[2, heads, 3, 8\]"),
        ({"k": torch.ones(2, 1, 3, 8).half()}, "k must be torch.float32"),
        ({"cos": torch.ones(4, 8)}, r"cos must be of shape \[2 or 1, 3, width\]"),
        ({"cos": torch.ones(1, 3, 5)}, "even width"),
        ({"sin": torch.ones(2, 3, 8)}, "sin must be like cos"),
        ({"sin": leaf(torch.ones(1, 3, 8))}, "sin requires a gradient"),
        ({"q_weight": torch.ones(8)}, "both or neither"),
        ({"q_weight": torch.ones(8), "k_weight": torch.ones(4)}, r"k_weight .* \(8,\)"),
        ({"q_weight": torch.ones(8), "k_weight": torch.ones(8).half()}, "match q_weight"),
        ({"pairs": "interleaved"}, "pairs must be one of"),
        ({"heads_dim": 3}, "heads_dim must be 1 or 2"),
        ({"heads_dim": 2}, r"k must be .* \[2, 4, heads, 8\]"),
        ({"sections": 0}, "sections must be"),
        ({"sections": 3}, "3 sections whole pairs"),
        ({"per_pair": True}, "the head's 4 pairs"),
        ({"k": None, "k_weight": torch.ones(8)}, "without k"),
        ({"eps": -1.0}, "eps must be"),
    ],
)
def test_bad_arguments(change, message):
    table = torch.ones(1, 3, 8)
    good = {"q": torch.ones(2, 4, 3, 8), "k": torch.ones(2, 1, 3, 8), "cos": table, "sin": table}
    with pytest.raises((RuntimeError, ValueError), match=message):
        rotate(**{**good, **change})
