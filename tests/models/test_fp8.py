"""`apex.fuse(model, fp8=...)`: which layers it takes, and that all else goes on working."""

import copy
import types
import weakref

import pytest
import torch

import apex
from apex._models.rules.fp8_weights import copies_in
from tests.models import replaying
from tests.models.architectures import build, outcome
from tests.models.packed import needs_packing, real_batch

pytest.importorskip("apex.fused_dense")
peft = pytest.importorskip("peft")
FP8, GRAPH = "FP8", "CUDA graph"


def llama(device, lora=False, **options):
    model = build("llama", device)
    if lora:
        options = {"r": 16, "init_lora_weights": False, "target_modules": "all-linear", **options}
        model = peft.get_peft_model(model, peft.LoraConfig(**options))
    return model


def fused(model, **options):
    twin = copy.deepcopy(model)
    return twin, apex.fuse(twin, **{"fp8": "always", **options})


def distance(found, expected):
    """Of all gradients together."""
    assert [name for name in found if (found[name] is None) != (expected[name] is None)] == []
    pairs = [(found[n], g) for n, g in expected.items() if g is not None and n != "loss"]
    ours, theirs = (torch.cat([g.flatten() for g in side]) for side in zip(*pairs))
    return float((ours - theirs).norm() / theirs.norm())


def assert_same(found, expected):
    """On a GPU, attention's backward sums in any order, which may flip a rounding."""
    assert torch.equal(found["loss"], expected["loss"])
    assert distance(found, expected) <= 0.02 * found["loss"].is_cuda


def marked(report):
    return {name.split(".")[-1] for name, rules in report.swapped.items() if FP8 in rules}


@pytest.mark.parametrize(
    "name, layers",
    [("llama", 14), ("lora", 14), ("gpt2", 8), pytest.param("bert", 12, marks=pytest.mark.slow)],
)
def test_every_layer_is_rounded_and_the_checkpoint_stays(kernel_device, name, layers):
    model = llama(kernel_device, True) if name == "lora" else build(name, kernel_device)
    (twin, report), batch = fused(model), real_batch("right", kernel_device)
    assert 0.01 < distance(outcome(twin, batch), outcome(model, batch)) < 0.3
    assert report.calls(FP8).fused == layers
    states = twin.state_dict(), model.state_dict()
    assert list(states[0]) == list(states[1]) and all(
        map(torch.equal, *(s.values() for s in states))
    )
    with torch.no_grad():  # As a reference model's pass, which must round alike.
        loss = twin(**batch).loss
    assert report.calls(FP8).fused == 2 * layers
    torch.testing.assert_close(loss, twin(**batch).loss, rtol=2e-3, atol=0)
    apex.fuse(twin, fp8=False)
    assert distance(outcome(twin, batch), outcome(model, batch)) < 1e-3


class Mixture(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.router = torch.nn.Linear(32, 16)
        self.experts = torch.nn.ModuleList(torch.nn.Linear(32, 32) for _ in range(16))


def test_heads_routers_and_adapters_stay_as_they_are():
    layers = torch.nn.ModuleList([Mixture(), Mixture()])
    model = torch.nn.ModuleDict({"layers": layers, "head": torch.nn.Linear(32, 64)})
    assert marked(apex.fuse(model, fp8="always")) == set(map(str, range(16)))
    model.config = types.SimpleNamespace(vocab_size=32)
    assert not marked(apex.fuse(model, fp8="always"))
    assert marked(fused(llama("cpu", True, use_dora=True))[1]) == {"base_layer"}
    report = fused(llama("cpu"), exclude=["model.layers.0", "model.layers.1.mlp"])[1]
    assert marked(report) == {"q_proj", "k_proj", "v_proj", "o_proj"}


@pytest.mark.parametrize("kind", [torch.nn.ModuleDict, None])
def test_routers_that_count_the_experts_themselves_or_have_them_by_name(kind):
    layers = torch.nn.ModuleList([Mixture(), Mixture()])
    for layer in layers:
        layer.router = torch.nn.Sequential(layer.router)
        if kind is None:
            layer.router.num_experts, layer.experts = 16, layer.experts[0]
        else:
            layer.experts = kind(layer.experts.named_children())
    swapped = apex.fuse(layers, fp8="always").swapped
    assert swapped and not [name for name in swapped if "router" in name]


def test_an_earlier_choice_stays_but_does_not_spread():
    both = torch.nn.ModuleDict({"teacher": llama("cpu"), "student": llama("cpu")})
    apex.fuse(both.teacher, fp8="always")
    assert marked(apex.fuse(both.teacher))
    with pytest.raises(ValueError, match="only a part of this model has been fused with FP8"):
        apex.fuse(both)
    assert type(both.student.model.norm) is type(llama("cpu").model.norm)
    assert marked(apex.fuse(both, exclude=["student"]))
    assert not marked(apex.fuse(both, fp8=False)) and not marked(apex.fuse(both))


def test_a_reference_that_was_scored_beforehand_is_refused(tmp_path):
    transformers = pytest.importorskip("transformers")
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[])
    arguments.precompute_ref_log_probs = True
    with pytest.raises(ValueError, match="precompute_ref_log_probs"):
        apex.fuse(transformers.Trainer(llama("cpu"), arguments), fp8="always")


def test_narrow_layers_stay_and_the_report_says_so(kernel_device):
    model, batch = llama(kernel_device), real_batch("right", kernel_device)
    twin, report = fused(model, fp8=True)
    assert "too narrow" in report.left_alone["model.layers.0.mlp.up_proj"] and not marked(report)
    assert_same(outcome(twin, batch), outcome(fused(model, fp8=False)[0], batch))


def test_the_option_says_where_it_does_nothing(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.warns(UserWarning, match="fp8=True does nothing here: FP8 needs an NVIDIA GPU"):
        report = fused(llama("cpu"), fp8=True)[1]
    assert "does nothing" in str(report) and not marked(report)
    with pytest.warns(UserWarning, match="no list of like layers") as caught:
        apex.fuse(torch.nn.Linear(16, 16), fp8="always")
    assert caught[0].filename == __file__
    with pytest.raises(ValueError, match="fp8 must be"):
        apex.fuse(torch.nn.Linear(16, 16), fp8="yes")


@needs_packing
def test_packing_and_a_read_of_the_padding(kernel_device):
    model, batch = llama(kernel_device, True), real_batch("right", kernel_device)
    (packed, report), padded = fused(model, loss=True), fused(model)[0]
    found = [outcome(packed, batch) for _ in range(2)][-1]
    assert report.calls("unpad").fused == 2 and distance(found, outcome(padded, batch)) < 0.1
    states = [m(**batch, output_hidden_states=True).hidden_states[1] + 0 for m in (packed, padded)]
    assert (states[0] - states[1]).norm() < 0.05 * states[1].norm()


@pytest.mark.parametrize("lora", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("memory", [pytest.param(False, marks=pytest.mark.slow), "least"])
def test_a_recomputed_layer_gives_the_same_bits(kernel_device, monkeypatch, lora, memory):
    replaying.Card(monkeypatch)
    model, batch = llama(kernel_device, lora), real_batch("right", kernel_device)
    expected = outcome(fused(model)[0], batch)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    twin, report = fused(model, memory=memory)
    assert_same(outcome(twin, batch), expected)
    assert report.calls(FP8).fused > 14


@pytest.mark.slow
@pytest.mark.parametrize("room, memory", [(2**40, None), (2**40, "least"), (10**4, None)])
def test_frozen_weights_get_copies_only_where_there_is_room(
    kernel_device, monkeypatch, room, memory
):
    replaying.Card(monkeypatch, room)
    model, batch = llama(kernel_device, True), real_batch("right", kernel_device, (4, 4))
    twin = fused(model)[0]
    expected = outcome(twin, batch)
    assert not list(copies_in(twin))  # Without checkpointing, nothing could give way to them.
    model.gradient_checkpointing_enable({"use_reentrant": False})
    twin = fused(model, memory=memory)[0]
    assert_same(outcome(twin, batch), expected)
    copies = list(map(weakref.ref, copies_in(twin)))
    assert len(copies) == 14 * (room > 10**4 and not memory)
    apex.unfuse(twin)
    assert [each for each in copies if each() is not None] == []


def merge_adapter(model):
    """The base is then all that there is, and stays so when the adapter applies again."""
    model.merge_adapter()
    for module in model.modules():
        getattr(module, "merged_adapters", []).clear()


def average_weights(model):
    other = copy.deepcopy(model)
    for weight in other.parameters():
        weight.data.neg_().mul_(0.5)
    for weight, theirs in zip(model.parameters(), other.parameters()):
        weight.data.lerp_(theirs.data, 0.2)


def sync_reference(model):
    callbacks, other = pytest.importorskip("trl.trainer.callbacks"), copy.deepcopy(model)
    for weight in other.parameters():
        weight.data.mul_(0.3)
    callbacks.SyncRefModelCallback._sync_target_model(other, model, 0.6)


@needs_packing
@pytest.mark.parametrize(
    "write",
    [
        merge_adapter,
        *[pytest.param(w, marks=pytest.mark.slow) for w in (average_weights, sync_reference)],
    ],
)
def test_replay_sees_a_write_through_data(kernel_device, monkeypatch, write):
    replaying.always(kernel_device, monkeypatch)
    model, batch = llama(kernel_device, True), real_batch("right", kernel_device, (6, 6))
    twin, report = fused(model, graphs=True, unpad=False)
    twin.gradient_checkpointing_enable({"use_reentrant": False})
    for _ in range(8):
        before = {
            name: value if value is None else value.clone()
            for name, value in outcome(twin, batch).items()
        }
    assert report.calls(GRAPH).fused and len(list(copies_in(twin))) == 14
    assert_same(before, outcome(fused(model)[0], batch))
    for each in (twin, model):
        write(each)
    found = outcome(twin, batch)
    assert_same(found, outcome(fused(model)[0], batch))
    assert distance(found, before) > 0.2


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_four_bit_bases(kernel_device):
    from tests.models.test_four_bit import qlora

    with torch.compiler.set_stance("force_eager"):
        model, batch = qlora(kernel_device), real_batch("right", kernel_device)
        twin, report = fused(model)
        assert 0.01 < distance(outcome(twin, batch), outcome(model, batch)) < 0.3
    assert report.calls(FP8) == (14, {})
