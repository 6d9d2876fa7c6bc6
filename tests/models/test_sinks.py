"""Attention with sinks runs fused on every kind of batch, where its function is proven."""

import copy
import inspect

import pytest
import torch

import apex
from tests.models.architectures import assert_alike, build, outcome
from tests.models.packed import FORMS, Pair, needs_packing, real_batch

modeling = pytest.importorskip("transformers.models.gpt_oss.modeling_gpt_oss")
SINKS, LENGTHS = "attention sinks", "attention over lengths"


@needs_packing
@pytest.mark.parametrize("checkpoints", [pytest.param(False, marks=pytest.mark.slow), True])
def test_every_kind_of_batch_is_packed(kernel_device, checkpoints):
    pair = Pair("gpt_oss", kernel_device, checkpoints)
    for form, lengths in [*((form, (9, 4, 6)) for form in FORMS), ("right", (9, 9))]:
        assert pair.step(form, lengths, rule=SINKS) >= 2
        assert pair.step(form, lengths, rule=LENGTHS) >= 2, str(pair.report)
    assert not pair.report.left_alone


def logits_and_gradients(model, batch):
    """Of every position, those of the padding too."""
    model.zero_grad()
    logits = model(**batch).logits
    logits.square().mean().backward()
    return {"loss": logits.detach(), **{name: p.grad for name, p in model.named_parameters()}}


@pytest.mark.parametrize("form", FORMS)
def test_a_batch_that_stays_padded_keeps_the_values_of_its_padding(kernel_device, form):
    pair = Pair("gpt_oss", kernel_device, loss=False)
    assert pair.step(form, run=logits_and_gradients, rule=SINKS) == 2


@pytest.mark.parametrize("value", [-torch.inf, torch.finfo().min])
def test_sinks_that_are_switched_off(kernel_device, value):
    pair = Pair("gpt_oss", kernel_device, loss=False)
    pair.each(lambda model: model.model.layers[0].self_attn.sinks.data.fill_(value))
    assert pair.step(rule=SINKS) == 2


@needs_packing
def test_a_mask_with_other_numbers_is_added_as_it_is(kernel_device):
    pair = Pair("gpt_oss", kernel_device)
    mask = torch.full((9, 9), -torch.inf, device=kernel_device).triu(1).expand(3, 1, 9, 9).clone()
    mask[..., 5, 2] = -1
    for _ in range(2):
        assert pair.step(attention_mask=mask, rule=SINKS) == 2
    assert pair.declined("other numbers") and not pair.fused_calls(LENGTHS)


@needs_packing
def test_a_mask_of_flags_is_added_too(kernel_device):
    pair = Pair("gpt_oss", kernel_device)
    mask = torch.ones(3, 1, 9, 9, dtype=torch.bool, device=kernel_device).tril()
    assert [pair.step(attention_mask=mask, rule=SINKS) for _ in range(2)] == [0, 0]


def test_whoever_reads_the_weights_gets_them(kernel_device):
    pair, batch, seen = Pair("gpt_oss", kernel_device, True), real_batch("right", kernel_device), []
    assert pair.step(output_attentions=True, rule=SINKS) == 0
    found = [model(**batch, output_attentions=True) for model in (pair.fused, pair.plain)]
    torch.testing.assert_close(*(each.attentions for each in found), rtol=0, atol=1e-4)
    attention = pair.fused.model.layers[0].self_attn
    attention.register_forward_hook(lambda module, args, result: seen.append(result[1]))
    pair.step(), pair.step()
    assert seen and all(weights.shape == (3, 2, 9, 9) for weights in seen)


def test_generation(kernel_device):
    model, batch = build("gpt_oss", kernel_device).eval(), real_batch("left", kernel_device)
    del batch["labels"]
    expected = model.generate(**batch, max_new_tokens=3, use_cache=True)
    report = apex.fuse(model)
    assert torch.equal(model.generate(**batch, max_new_tokens=3, use_cache=True), expected)
    assert report.calls(SINKS).fused == 2


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("* scaling", "* scaling * 1.001"),
        ("* scaling", "* scaling * kwargs.get('sliding_window', 1)"),
        ("    **kwargs,", "    sliding_window=None, **kwargs,"),
        ("module.sinks.reshape", "(2 * module.sinks).reshape"),
        ("probs[..., :-1]", "probs[..., 1:]"),
        ("    sinks = ", "    attn_weights = attn_weights.clamp(max=1e4)\n    sinks = "),
        ("    scores = ", "    probs = probs * 2 if key.shape[2] > 99 else probs\n    scores = "),
    ],
)
def test_near_misses_keep_their_function(kernel_device, monkeypatch, old, new):
    text, names = inspect.getsource(modeling.eager_attention_forward), dict(vars(modeling))
    assert old in text
    exec(text.replace(old, new).replace("window', 1)", "window', 1).__bool__()"), names)
    monkeypatch.setattr(modeling, "eager_attention_forward", names["eager_attention_forward"])
    model, batch = build("gpt_oss", kernel_device), real_batch("right", kernel_device)
    fused = copy.deepcopy(model)
    report = apex.fuse(fused)
    assert_alike(outcome(fused, batch), outcome(model, batch))
    assert not report.calls(SINKS).fused


@needs_packing
@pytest.mark.parametrize("options", [{"loss": False}, {"loss": True, "graphs": True}], ids=str)
def test_bf16_is_as_close_to_fp32_as_the_plain_model_is(cuda, options):
    """All experts are chosen, so that no rounding changes the routing."""
    model = build("gpt_oss", cuda, num_local_experts=2, sliding_window=16).bfloat16()
    batch, fused = real_batch("left", cuda, (61, 17, 40)), copy.deepcopy(model)
    exact, report = outcome(copy.deepcopy(model).float(), batch), apex.fuse(fused, **options)

    def error(found):
        return sum((found[key] - exact[key]).square().sum() for key in exact).sqrt()

    plain = error(outcome(model, batch))
    assert all(error(outcome(fused, batch)) <= 2 * plain for _ in range(9))
    assert report.calls(SINKS).fused == 18
