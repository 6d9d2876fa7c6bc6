"""Attention in a sliding window, beside the unfused twin with its mask."""

import copy
import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import apex
from apex._core.compat import TORCH_VERSION, attention
from apex._models import windows
from apex._models.replay import cuda, stack
from tests.models import replaying
from tests.models.architectures import assert_alike, batch_for, build, outcome

pytestmark = pytest.mark.skipif(TORCH_VERSION < (2, 8), reason="needs PyTorch 2.8")


def window(length, width, device="cpu"):
    positions = torch.arange(length, device=device)
    back = positions[:, None] - positions
    return ((back >= 0) & (back < width))[None, None]


def formula(q, k, v, width, scale):
    k, v = (x.double().repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q.double() @ k.mT * (scale or q.shape[-1] ** -0.5)
    return scores.where(window(q.shape[2], width, q.device), -torch.inf).softmax(-1) @ v


@pytest.fixture
def widths(kernel_device, monkeypatch):
    """The width of each call of flash attention. On the emulator, the formula stands in for it."""
    found, attend = [], attention.attend_in_window
    if kernel_device.type == "cpu":
        monkeypatch.setattr(attention, "takes_window", lambda *args: True)
        attend = formula

    def noted(q, k, v, width, scale):
        found.append(width)
        return attend(q, k, v, width, scale).to(q.dtype)

    monkeypatch.setattr(attention, "attend_in_window", noted)
    return found


def twins(name, device, graphs=False, **changes):
    """Flash attention takes only 16 bits."""
    model = build(name, device, sliding_window=4, **changes)
    model = model.half() if device.type == "cuda" else model
    fused = copy.deepcopy(model)
    report = apex.fuse(fused, graphs=graphs)
    if "mask without a wait" not in str(report):
        pytest.skip("this transformers makes its positions in another way")
    return model, fused, report


def compare(model, fused, batch):
    share = 2e-2 if model.dtype is torch.float16 else 2e-4
    assert_alike(outcome(fused, batch), outcome(model, batch), share)


@pytest.mark.no_launch
@given(data=st.data())
def test_flash_attention_in_any_window(cuda, data):
    length, width = data.draw(st.integers(1, 700)), data.draw(st.integers(1, 800))
    size, groups = data.draw(st.sampled_from([8, 64, 72, 128])), data.draw(st.integers(1, 3))
    scale = data.draw(st.sampled_from([None, 0.2]))
    q, k, v = (
        torch.randn(2, length, heads, size, device=cuda).half().transpose(1, 2).requires_grad_()
        for heads in (2 * groups, 2, 2)
    )
    assert attention.takes_window(q, k, v, True)
    ys = [attend(q, k, v, width, scale).half() for attend in (attention.attend_in_window, formula)]
    dy = torch.randn_like(ys[0])
    found, exact = ((y, *torch.autograd.grad(y, (q, k, v), dy)) for y in ys)
    torch.testing.assert_close(found, exact, rtol=1e-2, atol=2e-2)


@pytest.mark.parametrize("name", ["gemma3_text", "mistral", "starcoder2"])
def test_a_plain_batch_needs_no_mask(kernel_device, widths, name):
    model, fused, _ = twins(name, kernel_device)
    for length in (9, 13):
        compare(model, fused, batch_for(name, kernel_device, length))
    assert widths == [4] * 4
    model.config.sliding_window = fused.config.sliding_window = 6
    compare(model, fused, batch_for(name, kernel_device, 9))
    assert widths[4:] == [6] * 2


def test_what_is_no_plain_window_keeps_its_mask(kernel_device, widths):
    model, fused, _ = twins("mistral", kernel_device)
    batch = batch_for("mistral", kernel_device, 9)
    packed = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4, 5]] * 2, device=kernel_device)
    compare(model, fused, batch)
    widths.clear()
    compare(model, fused, batch_for("mistral", kernel_device, 9, padded=True))
    compare(model, fused, {**batch, "position_ids": packed})
    compare(model, fused, {**batch, "use_cache": True})
    for each in (model, fused):
        each.set_attn_implementation("eager")
    compare(model, fused, batch)
    outcome(twins("mistral", kernel_device, attention_dropout=0.5)[1], batch)
    assert not widths


def test_a_hook_that_writes_to_the_mask(kernel_device, widths):
    def hide_the_second_key(module, args, kwargs):
        mask = kwargs["attention_mask"]
        mask[0, 0, 2:, 1] = False

    model, fused, _ = twins("mistral", kernel_device)
    for each in (model, fused):
        each.model.layers[0].register_forward_pre_hook(hide_the_second_key, with_kwargs=True)
    compare(model, fused, batch_for("mistral", kernel_device, 9))
    assert not widths


def with_sink(mask):
    return mask if mask is None else mask | (torch.arange(mask.shape[-1], device=mask.device) == 0)


@pytest.mark.parametrize("place", ["attention", "mask", "builder", "pytorch"])
def test_a_wrapper_that_changes_the_mask(kernel_device, widths, monkeypatch, place):
    transformers = pytest.importorskip("transformers")

    def of_result(original, *args, **options):
        return with_sink(original(*args, **options))

    def of_interface(original, module, q, k, v, mask, **options):
        return original(module, q, k, v, with_sink(mask), **options)

    def of_pytorch(original, q, k, v, attn_mask, **options):
        assert torch.is_tensor(q)
        return original(q, k, v, with_sink(attn_mask), **options)

    model, fused, _ = twins("mistral", kernel_device)
    names, name, change = {
        "attention": (transformers.AttentionInterface._global_mapping, "sdpa", of_interface),
        "mask": (transformers.AttentionMaskInterface._global_mapping, "sdpa", of_result),
        "builder": (
            vars(transformers.models.mistral.modeling_mistral),
            "create_sliding_window_causal_mask",
            of_result,
        ),
        "pytorch": (vars(functional), "scaled_dot_product_attention", of_pytorch),
    }[place]
    original, is_on = names[name], False

    @functools.wraps(original)
    def wrapper(*args, **options):
        return change(original, *args, **options) if is_on else original(*args, **options)

    batch = batch_for("mistral", kernel_device, 9)
    compare(model, fused, batch)
    monkeypatch.setitem(names, name, wrapper)
    compare(model, fused, batch)
    is_on = True
    compare(model, fused, batch)
    assert widths == [4] * 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(kernel_device, widths, reentrant):
    model, fused, _ = twins("gemma3_text", kernel_device)
    fused.gradient_checkpointing_enable({"use_reentrant": reentrant})
    compare(model, fused, batch_for("gemma3_text", kernel_device, 9))
    assert widths == [4] * 4


def test_graphs_keep_the_window_at_padded_lengths(kernel_device, widths, monkeypatch):
    if kernel_device.type == "cpu":
        replaying.install(monkeypatch)
    monkeypatch.setattr(cuda, "marker", lambda device: lambda: True)
    monkeypatch.setattr(cuda, "Stopwatch", replaying.stopwatches(iter(range(99, 0, -9))))
    model, fused, report = twins("gemma3_text", kernel_device, graphs=True)
    for length in (*[9] * stack.WATCHED_PASSES, 12, 7):
        if length == 12:
            widths.clear()
        compare(model, fused, batch_for("gemma3_text", kernel_device, length))
    assert report.graphs.replayed == 4 and set(widths) == {4}, report


@pytest.mark.no_launch
def test_an_interface_that_does_more_with_the_queries(kernel_device, widths, monkeypatch):
    def interface(module, q, k, v, mask):
        return functional.scaled_dot_product_attention(2 * q, k, v, mask, is_causal=mask is None)

    monkeypatch.setattr(windows, "_INTERFACE", __name__)
    q, k, v = torch.randn(3, 1, 2, 9, 8, device=kernel_device)
    mask = windows.marked(window(9, 4, kernel_device), 4)
    found = windows.attend(interface, None, q, k, v, mask)
    torch.testing.assert_close(found, formula(2 * q, k, v, 4, None).float(), rtol=0, atol=1e-2)
    assert not widths


def test_only_a_plain_window_is_measured_as_one():
    assert [windows.measure(window(9, width)) for width in (1, 4, 9, 20)] == [1, 4, 9, 9]
    padded = window(9, 4).repeat(2, 1, 1, 1)
    padded[1, :, :, 0] = False
    others = (padded, window(9, 4).mT, window(9, 4).float(), window(9, 4)[:, :, 1:], window(9, 0))
    assert not any(map(windows.measure, others))
    mask = windows.marked(window(9, 4), 4)
    assert [windows.width_of(each) for each in (mask, copy.deepcopy(mask), None)] == [4, 0, 0]
