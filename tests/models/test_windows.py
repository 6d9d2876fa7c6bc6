"""Attention in a sliding window, beside the unfused twin with its mask."""

import copy
import functools

import pytest
import torch
from torch.nn import functional

import apex
from apex._core.compat import TORCH_VERSION
from apex._models.tower.packing.batch import Batch
from apex._models.tower.replay import replay
from tests.models import replaying
from tests.models.architectures import assert_alike, batch_for, build, outcome

pytestmark = pytest.mark.skipif(TORCH_VERSION < (2, 8), reason="needs PyTorch 2.8")


@pytest.fixture
def widths(monkeypatch):
    """The window of each call of attention over lengths that trains."""
    found, attend = [], Batch.attend

    def noted(batch, *args):
        if torch.is_grad_enabled():
            found.append(batch.reach[0] + 1)
        return attend(batch, *args)

    monkeypatch.setattr(Batch, "attend", noted)
    return found


def twins(name, device, graphs=False, **changes):
    """Flash attention takes only 16 bits. The call that is watched has been made."""
    model = build(name, device, sliding_window=4, **changes)
    model = model.half() if device.type == "cuda" else model
    fused = copy.deepcopy(model)
    report = apex.fuse(fused, graphs=graphs)
    if "mask without a wait" not in str(report):
        pytest.skip("this transformers makes its positions in another way")
    outcome(fused, batch_for(name, device, 9))
    return model, fused, report


def compare(model, fused, batch):
    share = 2e-2 if model.dtype is torch.float16 else 2e-4
    assert_alike(outcome(fused, batch), outcome(model, batch), share)


@pytest.mark.parametrize("name", ["gemma3_text", "mistral", "starcoder2"])
def test_a_plain_batch_needs_no_mask(kernel_device, widths, name):
    model, fused, _ = twins(name, kernel_device)
    for length in (9, 13):
        compare(model, fused, batch_for(name, kernel_device, length))
    calls = 2 if name == "gemma3_text" else 4  # Its second layer has no window.
    assert widths == [4] * calls
    model.config.sliding_window = fused.config.sliding_window = 6
    for _ in range(2):
        compare(model, fused, batch_for(name, kernel_device, 9))
    assert widths[calls:] == [6] * (calls // 2)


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
    assert not widths


@pytest.mark.parametrize("unseen", [False, True])
def test_a_hook_that_writes_to_the_mask(kernel_device, widths, unseen):
    def hide_the_second_key(module, args, kwargs):
        mask = kwargs["attention_mask"]
        (mask.data if unseen else mask)[0, 0, 2:, 1] = False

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
    for _ in range(2):
        widths.clear()
        compare(model, fused, batch_for("gemma3_text", kernel_device, 9))
    assert set(widths) == {4}


def test_graphs_keep_the_window(kernel_device, widths, monkeypatch):
    replaying.always(kernel_device, monkeypatch)
    model, fused, report = twins("gemma3_text", kernel_device, graphs=True)
    for _ in range(replay.WATCHED_PASSES + 2):
        compare(model, fused, batch_for("gemma3_text", kernel_device, 9))
    assert report.graphs.replayed == 4 and set(widths) == {4}, report
