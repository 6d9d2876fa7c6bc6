"""Layers with a convolution and the gated delta rule, against their plain twins."""

import copy
import functools
import itertools
import sys
import types

import pytest
import torch
from torch import nn

import apex
from apex._models.tower.replay import replay
from tests.linear_attention.recurrence import recurrence
from tests.models import architectures, replaying
from tests.models.architectures import CAUSAL, EXPERTS, assert_alike, outcome
from tests.models.packed import FORMS, Pair, for_flash, needs_packing, real_batch

RULE = "linear attention"
KINDS = {"layer_types": ["linear_attention", "full_attention"]}
HEADS = {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
HEADS.update(linear_key_head_dim=16, linear_value_head_dim=16)
MODELS = {
    "qwen3_5_text": {**KINDS, **HEADS},
    "qwen3_next": {**KINDS, **HEADS, **EXPERTS, "num_experts": 2, "mlp_only_layers": [0, 1]},
    "olmo_hybrid": {**KINDS, **HEADS},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture
def build(kernel_device, monkeypatch):
    def build(name="qwen3_5_text", **changes):
        monkeypatch.setitem(architectures.ARCHITECTURES, name, (CAUSAL, MODELS[name]))
        model = architectures.build(name, kernel_device, **changes)
        if not hasattr(home_of(model), "use_kernel_func_from_hub_with_fallback"):
            pytest.skip("this release of transformers declares no kernels")
        for key, parameter in model.named_parameters():
            if key.endswith("A_log"):  # The state must last for a few tokens.
                parameter.data.fill_(-2)
        return model

    return build


@pytest.fixture
def pair_of(build, kernel_device):
    return lambda model=None, *more, **options: Pair(
        model or build(), kernel_device, *more, **options
    )


def home_of(model):
    return sys.modules[type(model).__module__]


def mixer_of(model):
    return model.model.layers[0].linear_attn


def redeclare(monkeypatch, model, function, package="no_such_package"):
    """Gives the model another chunked delta rule, declared as its own is."""
    declare = home_of(model).use_kernel_func_from_hub_with_fallback
    declared = declare("chunk_gated_delta_rule", package)(function)
    monkeypatch.setattr(home_of(model), "torch_chunk_gated_delta_rule", declared)


def by_tokens(change=lambda o: o):
    def rule(
        q, k, v, g, beta, initial_state=None, output_final_state=False,
        use_qk_l2norm_in_kernel=False, cu_seqlens=None,
    ):  # fmt: skip
        given = [x.cpu().double() for x in (q, k, v, g, beta)]
        bounds = None if cu_seqlens is None else cu_seqlens.cpu()
        o, state = recurrence(
            *given, bounds, normalize=use_qk_l2norm_in_kernel, initial_state=initial_state
        )
        return change(o).to(v), state if output_final_state else None

    return rule


@needs_packing
@pytest.mark.parametrize("name", ["qwen3_5_text", *map(slow, list(MODELS)[1:])])
def test_each_form_of_batch_gives_the_plain_result(name, build, pair_of):
    pair = pair_of(build(name))
    packed = [[pair.step(form) for _ in range(2)][1] for form in FORMS]
    calls = pair.report.calls(RULE)
    assert calls.fused == 6 * (1 if name == "lfm2" else 2) and not calls.declined
    # In some releases OLMo's layer slices along its tokens, even without a cache.
    assert packed == [2, 2, 2] or (name == "olmo_hybrid" and pair.declined("count of its tokens"))


@needs_packing
def test_packed_rows_share_a_state_as_in_the_plain_model(build, pair_of):
    pair = pair_of()
    batch = real_batch("packed", pair.device)
    batch["labels"][:, :10] = -100
    other = {**batch, "input_ids": batch["input_ids"].clone()}
    other["input_ids"][:, 4] += 1
    assert outcome(pair.plain, batch)["loss"] != outcome(pair.plain, other)["loss"]
    assert [pair.step("packed", **given) for given in (batch, other)] == [0, 2]


@needs_packing
@pytest.mark.parametrize("biased", ["conv1d", slow("in_proj_qkv")])
def test_a_bias_keeps_padding_on_the_left_even_while_it_is_zero(biased, build, pair_of):
    model = build()
    part = getattr(mixer_of(model), biased)
    part.bias = nn.Parameter(part.weight.new_zeros(len(part.weight)))
    pair = pair_of(model)
    assert [pair.step(form) for form in ("right", "right", "left", "left")] == [0, 2, 0, 0]
    assert pair.declined("padding on the left reaches the state")


@needs_packing
@pytest.mark.parametrize(("biased", "value"), [("in_proj_qkv", 0.0), slow("conv1d", 0.5)])
def test_a_later_bias_brings_that_padding_back(biased, value, pair_of):
    def add(model):
        part = getattr(model.model.layers[0].linear_attn, biased)
        part.bias = nn.Parameter(part.weight.new_full((len(part.weight),), value))

    pair = pair_of()
    assert [pair.step("left") for _ in range(2)] == [0, 2]
    pair.each(add)
    assert [pair.step("left") for _ in range(2)] == [0, 0]


@needs_packing
def test_a_write_to_the_masked_input_stays_padded(pair_of, monkeypatch):
    pair = pair_of()
    doubled = lambda x, mask: (x * mask[:, :, None]).mul_(2)  # noqa: E731
    monkeypatch.setattr(home_of(pair.plain), "apply_mask_to_padding_states", doubled)
    assert [pair.step() for _ in range(2)] == [0, 0] and pair.declined("a layer writes to what")


@needs_packing
def test_masks_that_disagree_stay_padded(build, pair_of, monkeypatch):
    pair = pair_of()
    builder = home_of(pair.plain).create_recurrent_attention_mask
    flipped = lambda **given: builder(**given).flip(1)  # noqa: E731
    assert [pair.step() for _ in range(2)] == [0, 2]
    monkeypatch.setattr(home_of(pair.plain), "create_recurrent_attention_mask", flipped)
    assert pair.step() == 0 and pair.declined("the layers differ in their padding")
    monkeypatch.setattr(home_of(pair.plain), "create_recurrent_attention_mask", lambda **_: None)
    assert not any(pair.step("left") for _ in range(2))


@needs_packing
@pytest.mark.slow
@pytest.mark.parametrize("room", [2**40, 40_000, 0])
def test_lora_under_checkpointing(room, build, pair_of, monkeypatch):
    peft = pytest.importorskip("peft")
    replaying.Card(monkeypatch, room)
    config = peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False)
    pair = pair_of(peft.get_peft_model(build(), config), True)
    assert [pair.step(form) for form in FORMS * 2][3:] == [2, 2, 2], str(pair.report)
    assert not pair.report.calls(RULE).declined


@needs_packing
@pytest.mark.parametrize("form", ["left", slow("right"), slow("packed")])
def test_both_kinds_of_layer_are_replayed(form, build, pair_of, kernel_device, monkeypatch):
    replaying.always(kernel_device, monkeypatch)
    wide = (
        {"linear_key_head_dim": 64, "linear_value_head_dim": 64} if kernel_device.index == 0 else {}
    )
    pair = pair_of(for_flash(build(**wide)), graphs=True)
    batches = itertools.cycle([(9, 4, 6), (5, 8, 7), (3, 9, 2)])
    steps = range(replay.WATCHED_PASSES + 4)
    backends = nn.attention.SDPBackend
    # cuDNN gives no zeros to the padding that predicts a row's first token.
    with nn.attention.sdpa_kernel(
        [backends.FLASH_ATTENTION, backends.EFFICIENT_ATTENTION, backends.MATH]
    ):
        assert [pair.step(form, next(batches), rule="CUDA graph") for _ in steps][-2:] == [2, 2]


def test_a_cache_gets_the_plain_state(build, pair_of):
    pair, logits = pair_of(), []
    tokens = real_batch("right", pair.device)["input_ids"]
    for model in (pair.plain, pair.fused):
        found, cache = [], None
        for part in tokens.split([5, 3, 1], 1):
            with torch.no_grad():
                output = model.eval()(part, past_key_values=cache, use_cache=True)
            cache = output.past_key_values
            found.append(output.logits)
        logits.append(torch.cat(found, 1))
    torch.testing.assert_close(*logits, rtol=1e-3, atol=1e-4)
    assert pair.fused_calls(RULE) == 4


@needs_packing
@pytest.mark.slow
def test_fp32_weights_under_autocast(pair_of):
    def run(model, batch):
        with torch.autocast(model.device.type, torch.float16):
            return outcome(model, batch)

    pair = pair_of()
    assert [pair.step(run=run, share=3e-2) for _ in range(2)] == [0, 2]
    assert not pair.report.calls(RULE).declined and not pair.report.calls("gated RMSNorm").declined


def test_training_with_a_cache_runs_on_the_kernels(pair_of):
    assert pair_of().step(rule=RULE, use_cache=True) == 2


def test_a_declared_function_must_pass_its_trial(build, pair_of, monkeypatch):
    model = build()
    redeclare(monkeypatch, model, by_tokens())
    assert pair_of(model).step(rule=RULE) == 2
    for wrong in (lambda o: o.clamp(-50, 50), lambda o: o.detach() / 2 + o / 2):
        redeclare(monkeypatch, model, by_tokens(wrong))
        pair = pair_of(model)
        assert pair.step(rule=RULE) == 0
        assert "other results than ours" in pair.report.left_alone["model.layers.0.linear_attn"]


@pytest.mark.parametrize("name", ["l2norm", "torch_chunk_gated_delta_rule"])
def test_a_later_patch_is_obeyed(name, pair_of, monkeypatch):
    pair = pair_of()
    assert pair.step(rule=RULE) == 2
    before = getattr(home_of(pair.plain), name)
    halved = lambda x, *args, **kwargs: before(x, *args, **kwargs) / 2  # noqa: E731
    swapped = lambda q, k, *args, **kwargs: before(k, q, *args, **kwargs)  # noqa: E731
    monkeypatch.setattr(home_of(pair.plain), name, halved if name == "l2norm" else swapped)
    assert pair.step(rule=RULE) == 1 and pair.declined("has changed", RULE)


def bounds_for(device):
    return {"cu_seq_lens_q": torch.tensor([0, 9, 13, 19], device=device, dtype=torch.int32)}


@pytest.mark.slow
def test_bounds_part_the_sequences_where_fla_would(build, pair_of, monkeypatch):
    kernel, model = by_tokens(), build()
    kernel.__module__ = "fla.ops.gated_delta_rule.chunk"
    ops = types.SimpleNamespace(
        gated_delta_rule=types.SimpleNamespace(chunk_gated_delta_rule=kernel)
    )
    monkeypatch.setitem(sys.modules, "fla", types.SimpleNamespace(ops=ops))
    hub = sys.modules["transformers.integrations.hub_kernels"]
    monkeypatch.setattr(hub, "_PACKAGE_SUPPORTED_DEVICES", {}, raising=False)
    redeclare(monkeypatch, model, by_tokens(), "fla")
    pair, bounds = pair_of(model), bounds_for(model.device)
    assert pair.step("packed", rule=RULE, **bounds) == 1 and pair.declined("fla has a", RULE)
    pair = pair_of(model.half())
    assert [pair.step("packed", rule=RULE, **bounds) for _ in range(2)] == [2, 2]


def test_without_fla_bounds_are_dropped_or_refused_as_before(build, kernel_device):
    plain = build()
    fused, batch = copy.deepcopy(plain), real_batch("packed", kernel_device)
    apex.fuse(fused)
    batch.update(bounds_for(kernel_device))
    try:
        expected = outcome(plain, batch)
    except ValueError:
        with pytest.raises(ValueError, match="packed sequences"):
            outcome(fused, batch)
    else:
        assert_alike(outcome(fused, batch), expected)


def test_counted_positions_are_not_searched_for_sequences(pair_of, monkeypatch):
    pair, masking = pair_of(), sys.modules["transformers.masking_utils"]
    search, searches = masking.find_packed_sequence_indices, []
    monkeypatch.setattr(
        masking, "find_packed_sequence_indices", lambda at: searches.append(at) or search(at)
    )
    batch = architectures.batch_for("qwen3_5_text", pair.device)
    found = outcome(pair.fused, batch)
    assert not searches
    assert_alike(found, outcome(pair.plain, batch))
    assert searches
