"""Rotary embedding in its four layouts."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fused_rotary_positional_embedding as low_level
from apex.transformer.functional import fused_rope as rope
from tests.support.numerics import FLOAT_DTYPES, LAYOUTS, assert_accurate
from tests.transformer import oracle
from tests.transformer.oracle import BF16, F32, with_gradient


def check(function, autograd_function, reference, x, *args):
    dy = torch.randn_like(x)
    expected = with_gradient(reference, x.double(), dy)
    for run in (function, autograd_function.apply):
        found = with_gradient(lambda x, run=run: run(x, *args), x, dy)
        for ours, wanted in zip(found, expected):
            assert ours.dtype is x.dtype
            assert_accurate(ours, wanted)
    return found


def check_angles(x, freqs, *args):
    functions = rope.fused_apply_rotary_pos_emb, rope.FusedRoPEFunc
    return check(*functions, lambda x: oracle.rotary_by_angles(x, freqs), x, freqs, *args)


def angles(positions, width, device):
    return 10 * torch.randn(positions, 1, 1, width, device=device)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize("width", [64, 16, 0])
@pytest.mark.parametrize("batch_major", [False, True])
def test_angles(device, dtype, width, batch_major):
    x = torch.randn(7, 2, 5, 64, device=device, dtype=dtype)
    for result in check_angles(x, angles(7, width, device), batch_major):
        assert (result.transpose(0, 1) if batch_major else result).is_contiguous()


def test_angles_of_a_long_context(device):
    check_angles(torch.randn(50, 1, 1, 32, device=device), 2e5 * angles(50, 32, device))


@pytest.mark.parametrize(("dtype", "table"), [(F32, F32), (BF16, F32), (BF16, BF16)])
def test_cached_tables(device, dtype, table):
    x = torch.randn(7, 2, 3, 48, device=device, dtype=dtype)
    cos, sin = torch.randn(2, 9, 1, 1, 32, device=device, dtype=table)
    functions = rope.fused_apply_rotary_pos_emb_cached, rope.FusedRoPECachedFunc
    check(*functions, lambda x: oracle.rotary(x, cos, sin), x, cos, sin)


def test_any_shape_and_layout(device):
    layouts = {
        **LAYOUTS,
        "part of qkv": lambda x: x.repeat(1, 1, 1, 3).chunk(3, -1)[1],
        "heads first": lambda x: x.permute(1, 2, 0, 3).contiguous().permute(2, 0, 1, 3),
        "expanded": lambda x: x[:, :1].expand(x.shape),
    }
    names = st.sampled_from(sorted(layouts))

    @given(
        st.tuples(st.integers(1, 6), st.integers(1, 3), st.integers(1, 9)),
        st.sampled_from([2, 6, 12, 32]),
        st.sampled_from([0, 1, 4, 16]),
        names,
        names,
        st.sampled_from([F32, BF16]),
    )
    def run(shape, width, rest, layout, table_layout, dtype):
        x = layouts[layout](torch.randn(*shape, width + rest, device=device, dtype=dtype))
        check_angles(x, layouts[table_layout](angles(shape[0] + 2, width, device)))

    run()


@pytest.mark.parametrize("starts", [[0, 3, 3, 4, 12], [0, 5, 9], [0]])
@pytest.mark.parametrize("index_type", [torch.int32, torch.int64])
def test_packed_sequences_and_their_padding(device, starts, index_type):
    x, freqs = torch.randn(12, 3, 48, device=device, dtype=BF16), angles(8, 32, device)
    cu_seqlens = LAYOUTS["strided"](torch.tensor(starts, device=device, dtype=index_type))
    functions = rope.fused_apply_rotary_pos_emb_thd, rope.FusedRoPETHDFunc
    check(*functions, lambda x: oracle.rotary_packed(x, starts, freqs), x, cu_seqlens, freqs)


@pytest.mark.parametrize(
    ("starts", "words"),
    [
        ([0, 5, 7], "0 to 4, got 5"),
        ([0, 3, 2], "3 to 7, got 2"),
        ([0, 4, 8], "4 to 7, got 8"),
        ([-1, 3, 7], "0 to 7, got -1"),
    ],
)
def test_sequences_must_fit_the_tokens_and_the_table(host_device, starts, words):
    with pytest.raises(RuntimeError, match=f"^cu_seqlens.* must be from {words}$"):
        low_level.forward_thd(torch.randn(7, 2, 16), torch.tensor(starts), angles(4, 16, "cpu"))


@pytest.mark.parametrize(("dtype", "channels"), [(F32, 12), (BF16, 64)])
def test_images(device, dtype, channels):
    x = torch.randn(2, 12, 3, channels, device=device, dtype=dtype)
    tables = [torch.randn(1, n, 1, channels // 2, device=device) for n in (3, 3, 6, 6)]
    functions = rope.fused_apply_rotary_pos_emb_2d, rope.FusedRoPE2DFunc
    check(*functions, lambda x: oracle.rotary_image(x, 3, 4, *tables), x, 3, 4, *tables)


@pytest.mark.no_launch
@pytest.mark.parametrize("shape", [(0, 2, 2, 16), (3, 0, 2, 16), (3, 2, 0, 16)])
def test_empty_input(device, shape):
    x = torch.empty(shape, device=device)
    assert low_level.forward(x, angles(3, 16, device), True).shape == shape


def test_a_batch_beyond_a_grid_dimension(cuda):
    check_angles(torch.randn(2, 70000, 1, 16, device=cuda), angles(2, 16, cuda))


X, TABLE, SIDE = torch.ones(4, 4, 2, 8), torch.ones(4, 1, 1, 8), torch.ones(1, 2, 1, 4)
LEARNT = TABLE.clone().requires_grad_()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: low_level.forward(X[0], TABLE, False), "input must be"),
        (lambda: low_level.forward(X, TABLE[:3], False), "at least 4 positions"),
        (lambda: low_level.forward(X, TABLE[..., :7], False), "even width"),
        (lambda: low_level.forward(X[..., :6], TABLE, False), "up to the head's 6"),
        (lambda: low_level.forward(X, X, False), r"\[positions, 1, 1, width\]"),
        (lambda: low_level.forward(X.half(), TABLE.half(), False), "freqs must be torch.float32"),
        (lambda: low_level.forward(X, TABLE.to("meta"), False), "on cpu"),
        (lambda: low_level.forward_cached(X, TABLE.half(), TABLE.half(), False), "cos must be"),
        (lambda: low_level.forward_cached(X.half(), TABLE, TABLE.half(), False), "like cos"),
        (lambda: low_level.forward_cached(X, TABLE, TABLE[..., :4], False), "like cos"),
        (lambda: rope.fused_apply_rotary_pos_emb_cached(X, TABLE, None), "sin must be a tensor"),
        (lambda: low_level.forward_thd(X[0], torch.ones(2), TABLE), "cu_seqlens must be"),
        (lambda: low_level.forward_2d(X[None], *[SIDE] * 4), "cos_h .* at least 4"),
        (lambda: low_level.forward_2d(X[None, :2, :2], *[SIDE[..., :2]] * 4), "half as wide"),
        (lambda: rope.fused_apply_rotary_pos_emb(X, LEARNT), "table requires a gradient"),
        (lambda: rope.FusedRoPECachedFunc.apply(X, TABLE, LEARNT), "requires a gradient"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(RuntimeError, match=message):
        call()


def test_bad_images_raise_as_in_apex():
    with pytest.raises(AssertionError, match=r"2 \* 3 tokens"):
        rope.fused_apply_rotary_pos_emb_2d(X, 2, 3, *[SIDE] * 4)
    with pytest.raises(AssertionError, match="sine table's shape"):
        rope.fused_apply_rotary_pos_emb_2d(X, 2, 2, SIDE, SIDE[:, :1], SIDE, SIDE)


def test_a_bound_beyond_32_bits_does_not_wrap_into_range(host_device):
    starts = torch.tensor([0, 2**32 + 3, 6])
    with pytest.raises(RuntimeError, match="cu_seqlens"):
        rope.fused_apply_rotary_pos_emb_thd(torch.ones(6, 2, 8), starts, torch.ones(8, 1, 1, 8))
