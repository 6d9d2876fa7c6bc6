"""Any spelling of a rotation runs on the kernel, and nothing else does."""

import copy
import itertools

import pytest
import torch

import apex
from apex._models.rules import rotary
from apex._models.tower.replay import replay
from tests.models import layers, replaying
from tests.models.architectures import build
from tests.models.layers import half_turn
from tests.models.packed import Pair, for_flash, needs_packing
from tests.models.test_layers import assert_same, launched

BATCH, HEADS, TOKENS, SIZE = 2, 3, 5, 16
BY_HEAD, BY_TOKEN = (BATCH, HEADS, TOKENS, SIZE), (BATCH, TOKENS, HEADS, SIZE)
WHOLE, HALF = (BATCH, TOKENS, SIZE), (1, TOKENS, SIZE // 2)


def neighbours(x):
    even, odd = x.reshape(*x.shape[:-1], -1, 2).unbind(-1)
    return torch.stack([-odd, even], dim=-1).flatten(-2)


def halves(x, cos, sin, axis=1):
    return x * cos.unsqueeze(axis) + half_turn(x) * sin.unsqueeze(axis)


def by_token(x, cos, sin):
    return halves(x.float(), cos, sin, axis=-2).to(x.dtype)


def backwards(x, cos, sin):
    return halves(x, cos, -sin)


def short_tables(x, cos, sin):
    low, high = torch.chunk(x, 2, dim=-1)
    cos, sin = cos[:, None], sin[:, None]
    return torch.cat((low * cos - high * sin, sin * low + cos * high), -1)


def adjacent_in_part(x, cos, sin):
    cos, sin = [t[:, None, :, :4].repeat_interleave(2, dim=-1) for t in (cos, sin)]
    first = x[..., :8]
    return torch.cat([first * cos + neighbours(first) * sin, x[..., 8:]], dim=-1)


def adjacent_to_halves(x, cos, sin):
    return halves(torch.cat((x[..., ::2], x[..., 1::2]), -1), cos, sin)


def last_channels(x, sin, cos):
    rest, last = x.split([x.size(-1) - cos.size(-1), cos.size(-1)], dim=-1)
    return torch.cat((rest, halves(last, cos, sin)), -1)


def two_sections(x, cos, sin):
    parts = [t.chunk(2, -1) for t in (x, cos, sin)]
    return torch.cat([halves(*[part[at] for part in parts]) for at in range(2)], -1)


def written_in_place(x, cos, sin):
    even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
    y = torch.empty_like(x)
    y[..., 0::2] = even * cos[..., 0::2] - odd * sin[..., 1::2]
    y[..., 1::2] = even * sin[..., 1::2] + odd * cos[..., 0::2]
    return y


def complex_product(x, turns):
    pairs = torch.view_as_complex(x.reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * turns.to(x.device).unsqueeze(2)).flatten(3)


def shifted(x, cos, sin):
    return halves(x, cos, sin).roll(1, 2)


def only_early_tokens(x, cos, sin):
    return halves(x[:, :, :4096], cos[:, :4096], sin[:, :4096])


def by_length(x, cos, sin):
    return x if x.shape[2] == 9 else halves(x, cos, sin)


def regrouped(x, cos, sin):
    batch, heads, tokens, size = x.shape
    return halves(x, cos, sin).reshape(batch, tokens, heads, size)


def tables_on_two_axes(x, cos, sin):
    return x * cos.unsqueeze(1) + half_turn(x) * sin.unsqueeze(2)


def coarsely_rounded(x, cos, sin):
    return halves(x, cos, sin).to(torch.bfloat16).to(x.dtype)


def doubled(x, cos, sin):
    return halves(x, cos, sin) + halves(x, cos, sin)


def reflected(x, cos, sin):
    low, high = x.chunk(2, -1)
    return x * cos[:, None] + torch.cat((high, low), -1) * sin[:, None, :, :1]


def in_the_middle(x, cos, sin):
    return torch.cat((x[..., :4], halves(x[..., 4:12], cos, sin), x[..., 12:]), -1)


def overwriting(x, cos, sin):
    x[..., :] = halves(x, cos, sin)
    return x


def written_after_a_view(x, cos, sin):
    y = torch.empty_like(x)
    y[..., :] = halves(x, cos, sin)
    view = y[..., :]
    y[..., :] = x
    return view


def outcome(device, function, shape, table):
    """Compares the results and the gradients, and gives the rule's count of calls."""
    layer = layers.Attention()
    report, x = apex.fuse(layer), torch.randn(shape, device=device, requires_grad=True)
    tables = list(torch.randn(2, *table, device=device))
    tables = [torch.complex(*tables).conj()] if function is complex_product else tables
    found = rotary.rotate(layer, function, x.clone(), *tables)
    wanted = function(x.clone(), *tables)
    pairs = [(y, *torch.autograd.grad(y, x, wanted.detach().cos())) for y in (found, wanted)]
    torch.testing.assert_close(*pairs, rtol=1e-4, atol=1e-4)
    return report.calls(rotary.NAME).fused


@pytest.mark.parametrize(
    ("function", "shape", "table"),
    [
        (halves, BY_HEAD, WHOLE),
        (backwards, BY_HEAD, WHOLE),
        (by_token, BY_TOKEN, WHOLE),
        (by_token, BY_TOKEN, WHOLE[1:]),
        (by_token, BY_TOKEN[1:], WHOLE[1:]),
        (short_tables, BY_HEAD, HALF),
        (adjacent_in_part, BY_HEAD, WHOLE),
        (adjacent_to_halves, BY_HEAD, WHOLE),
        (last_channels, BY_HEAD, HALF),
        (two_sections, BY_HEAD, WHOLE),
        (written_in_place, BY_TOKEN, (1, TOKENS, 1, SIZE)),
        (written_in_place, BY_HEAD, (BATCH, 1, TOKENS, SIZE)),
        (complex_product, BY_TOKEN, HALF),
    ],
)
def test_rotations(kernel_device, function, shape, table):
    assert outcome(kernel_device, function, shape, table) == 1


@pytest.mark.no_launch
@pytest.mark.parametrize(
    ("function", "shape", "table"),
    [
        (shifted, BY_HEAD, WHOLE),
        (only_early_tokens, BY_HEAD, WHOLE),
        (by_length, BY_HEAD, WHOLE),
        (regrouped, BY_HEAD, WHOLE),
        (tables_on_two_axes, (BATCH, TOKENS, TOKENS, SIZE), WHOLE),
        (coarsely_rounded, BY_HEAD, WHOLE),
        (doubled, BY_HEAD, WHOLE),
        (reflected, BY_HEAD, WHOLE),
        (in_the_middle, BY_HEAD, HALF),
        (overwriting, BY_HEAD, WHOLE),
        (written_after_a_view, BY_HEAD, WHOLE),
        (halves, (1, *BY_HEAD[1:]), WHOLE),
        (written_in_place, BY_TOKEN, (1, TOKENS, HEADS, SIZE)),
    ],
)
def test_what_is_no_rotation_of_ours_runs_as_it_is(kernel_device, function, shape, table):
    assert outcome(kernel_device, function, shape, table) == 0


class OneByOne(layers.Attention):
    def forward(self, x, cos, sin):
        q = self.q_norm(x)
        q = q.transpose(1, 2)
        q = adjacent_to_halves(q, cos, sin=sin)
        return q.sin()


class Viewing(layers.Attention):
    def forward(self, x, cos, sin):
        q = adjacent_to_halves(x.transpose(1, 2), cos, sin)
        q.view(BATCH * HEADS, TOKENS, -1)[:, 0] = 0
        return q


class ViewingInAMethod(layers.Attention):
    def forward(self, x, cos, sin):
        q = adjacent_to_halves(x.transpose(1, 2), cos, sin)
        return self.rows(q)

    def rows(self, q):
        return q.view(BATCH * HEADS, -1)


class ViewingUnseen(ViewingInAMethod):
    def forward(self, x, cos, sin):
        q = halves(x.transpose(1, 2).contiguous(), cos, sin)
        return (self.rows,)[0](q)


class TransposingChannels(layers.Attention):
    def forward(self, x, cos, sin):
        q = self.q_norm(x[:, :1, 0] * x[:, 0, 0, :, None]).transpose(1, 2)
        q = by_token(q, cos[:, 0], sin[:, 0])
        return q


class WritingInBetween(layers.Attention):
    def forward(self, x, cos, sin):
        raw = x.detach().clone()
        q = self.q_norm(raw)
        self.bump(raw)
        q = by_token(q, cos, sin)
        return q.detach() + x

    def bump(self, raw):
        raw += 1


class WritingUnseen(WritingInBetween):
    def forward(self, x, cos, sin):
        q = raw = x.clone()
        q = self.q_norm(q)
        self.bump(raw)
        q = by_token(q, cos, sin)
        return q


def fused_with_inputs(kind, device):
    original, size = kind().to(device), layers.WIDTH // layers.HEADS
    fused, x = copy.deepcopy(original), torch.randn(*BY_TOKEN[:3], size, device=device)
    return original, fused, apex.fuse(fused), (x, *torch.randn(2, BATCH, TOKENS, size).to(device))


def test_a_single_tensor_with_its_norm(kernel_device):
    original, fused, _, inputs = fused_with_inputs(OneByOne, kernel_device)
    assert_same(original, fused, *inputs)
    assert launched(kernel_device, lambda: fused(*inputs)) == 1


@pytest.mark.no_launch
@pytest.mark.parametrize(
    ("kind", "calls"),
    [
        (Viewing, 0),
        (ViewingInAMethod, 0),
        (ViewingUnseen, 1),
        (TransposingChannels, 1),
        (WritingInBetween, 1),
    ],
)
def test_what_the_statements_around_it_rely_on(kernel_device, kind, calls):
    original, fused, report, inputs = fused_with_inputs(kind, kernel_device)
    assert_same(original, fused, *inputs)
    assert report.calls(rotary.NAME).fused == calls


@pytest.mark.no_launch
def test_a_hidden_write_to_a_pending_norms_input_is_refused(kernel_device):
    _, fused, _, inputs = fused_with_inputs(WritingUnseen, kernel_device)
    with pytest.raises(RuntimeError, match="changed in place"):
        fused(*inputs)


@needs_packing
@pytest.mark.parametrize(
    "name",
    [
        "glm4",
        *(pytest.param(n, marks=pytest.mark.slow) for n in ("deepseek_v2", "cohere", "minicpm3")),
    ],
)
def test_packed_layers_are_replayed_with_new_tables(name, kernel_device, monkeypatch):
    replaying.always(kernel_device, monkeypatch)
    dense = {"first_k_dense_replace": 2} if name == "deepseek_v2" else {}
    pair = Pair(for_flash(build(name, kernel_device, **dense)), kernel_device, graphs=True)
    batches = itertools.cycle([(9, 4, 6), (5, 8, 7), (3, 9, 2)])
    steps = range(replay.WATCHED_PASSES + 3)
    replayed = [pair.step("right", next(batches), rule="CUDA graph") for _ in steps]
    assert replayed[-2:] == [2, 2], str(pair.report)
    assert pair.fused_calls(rotary.NAME) and not pair.report.calls(rotary.NAME).declined
