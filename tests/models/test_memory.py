"""Every memory plan gives the same gradients, and keeps what its room allows."""

import pytest
import torch

import apex
from apex._fuse.rule import Unproven
from apex._fuse.swap import fusion_of
from apex._models.tower import cuda
from apex._models.tower.memory import kept, plan
from apex._models.tower.replay import replay
from tests.models import replaying
from tests.models.architectures import assert_alike, build, outcome
from tests.models.packed import FORMS, Pair, needs_packing, real_batch

pytestmark = [needs_packing, pytest.mark.filterwarnings("ignore::FutureWarning")]
ROOMS = {"all": 2**40, "some": 150_000, "attention": 20_000, "none": 0}
DROPOUT = {"attn_pdrop": 0.3, "resid_pdrop": 0.3}


def memory_of(pair):
    return fusion_of(pair.fused.model.layers[0]).offers["memory"].call.__self__.memory


def seeded(model, batch):
    torch.manual_seed(1)
    return {**outcome(model, batch), "next": torch.rand(1, device=batch["labels"].device)}


@pytest.fixture
def recomputed(monkeypatch):
    """For each layer that is recomputed, whether it had kept attention's result."""
    found, recompute = [], kept.Kept.recompute
    monkeypatch.setattr(
        kept.Kept, "recompute", lambda self: (found.append(bool(self._attentions)), recompute(self))
    )
    return found


def test_an_optimizers_state_is_not_needed_twice(kernel_device, monkeypatch):
    card, pair = replaying.Card(monkeypatch), Pair("llama", kernel_device, checkpoints=True)
    pair.step()
    assert card.need == 1000  # Then the update allocates 4,000 bytes for good, and 300 for a while.
    monkeypatch.setattr(cuda, "memory", lambda device: cuda.State(4000, 4300, 0, 2**40, 0, 2**60))
    pair.step()
    assert memory_of(pair)._need[0] == 1000


@pytest.mark.parametrize(
    "passes, of_update, recomputes, least",
    [(1, 0, False, 1400), (1, 600, False, 1700), (2, 0, False, 2000), (1, 0, True, 2000)],
)
def test_what_layers_save_is_not_needed_beside_their_graphs(
    monkeypatch, passes, of_update, recomputes, least
):
    def card(allocated, peak, free=2**40):
        monkeypatch.setattr(cuda, "memory", lambda _: cuda.State(allocated, peak, 0, free, 0, free))

    replaying.Card(monkeypatch)
    monkeypatch.setattr(plan, "_SLACK", 1)
    memory, call = plan.Memory(None, 0), (torch.device("cpu"), plan.Extent(8, 8), 2, recomputes)
    y = torch.ones((), requires_grad=True)
    card(0, 0)
    plans = [memory.begin(*call) for _ in range(passes)]
    card(800, 1000)
    plans[-1].measurement.await_backward(y)
    (2 * y).backward()
    card(1000 - of_update, 1000)
    memory.begin(*call)
    card(0, 0, least + 1)
    assert memory.recomputed_in_graphs(*call) == 2 * recomputes
    card(0, 0, least - 1)
    with pytest.raises(Unproven, match="too little free memory"):
        memory.recomputed_in_graphs(*call)


@pytest.mark.parametrize("room", ROOMS)
def test_the_room_decides_what_is_recomputed(kernel_device, monkeypatch, recomputed, room):
    card, sizes, measure = replaying.Card(monkeypatch, 0), [], kept.Kept.sizes
    monkeypatch.setattr(kept.Kept, "sizes", lambda self: sizes.append(measure(self)) or sizes[-1])
    pair = Pair("llama", kernel_device, checkpoints=True)
    assert [pair.step(rule="memory") for _ in range(2)] == [0, 0] and recomputed == [False] * 4
    recomputed.clear()
    whole, attention = sizes[-1]
    card.room = {"some": whole + attention, "attention": 2 * attention}.get(room, ROOMS[room])
    expected = {"all": [], "some": [True], "attention": [True] * 2, "none": [False] * 2}[room]
    assert pair.step(rule="memory") == 2 - len(expected) and recomputed == expected


@pytest.mark.parametrize("form", FORMS)
def test_dropout_repeats_under_every_plan(kernel_device, monkeypatch, form):
    card, found = replaying.Card(monkeypatch), []
    monkeypatch.setattr(plan, "TILE", 8)
    for card.room, memory in [*((room, None) for room in ROOMS.values()), (0, False)]:
        pair = Pair("gpt2", kernel_device, True, DROPOUT, memory=memory)
        found.append([seeded(pair.fused, real_batch(form, kernel_device)) for _ in range(2)][1])
    for other in found[1:]:
        assert_alike(other, found[0], 1e-5)


def test_a_longer_batch_is_planned_anew(kernel_device, monkeypatch):
    replaying.Card(monkeypatch, room=400_000, need=400_000)
    pair = Pair("llama", kernel_device, checkpoints=True)
    lengths = [(9, 4, 6), (9, 4, 6), (40, 4, 30), (9, 4, 6)]
    assert [pair.step(lengths=each, rule="memory") for each in lengths][:3] == [0, 2, 0]


@pytest.mark.parametrize("lora", [False, True])
def test_least_offloads_and_tiles(kernel_device, monkeypatch, lora):
    replaying.Card(monkeypatch)
    monkeypatch.setattr(plan, "TILE", 8)
    model = build("llama", kernel_device)
    if lora:
        peft = pytest.importorskip("peft")
        model = peft.get_peft_model(
            model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        )
    pair, copies, copy_aside = Pair(model, kernel_device, memory="least"), [], cuda.copy_aside
    monkeypatch.setattr(cuda, "copy_aside", lambda *pair: copies.append(1) or copy_aside(*pair))
    assert [pair.step() for _ in range(2)] == [0, 2] and len(copies) >= 6
    # Only forward finishes each of the 3 tiles. The layer's recomputation stops before them.
    assert pair.step(rule="SwiGLU") == 2 * 3


@pytest.mark.parametrize("room", ["all", "some"])
def test_a_forward_that_runs_out_keeps_less(kernel_device, monkeypatch, recomputed, room):
    replaying.Card(monkeypatch, ROOMS[room])
    pair, failures, attention = Pair("gpt2", kernel_device, True, DROPOUT), [], kept.attention

    def running_out(*args):
        if failures and failures.pop():
            raise torch.cuda.OutOfMemoryError
        return attention(*args)

    monkeypatch.setattr(kept, "attention", running_out)
    batch = real_batch("right", kernel_device)
    expected = [seeded(pair.fused, batch) for _ in range(2)][1]
    failures[:], recomputed[:] = [True, False], []
    assert_alike(seeded(pair.fused, batch), expected, 1e-5)
    assert not failures and recomputed == [False] * (1 if room == "all" else 2)


def test_backward_twice_and_a_write_in_between(kernel_device, monkeypatch):
    def twice(model, batch):
        model.zero_grad()
        loss = model(**batch).loss
        loss.backward(retain_graph=True)
        loss.backward()
        return {"loss": loss, **{name: p.grad for name, p in model.named_parameters()}}

    replaying.Card(monkeypatch, ROOMS["some"])
    pair = Pair("llama", kernel_device, checkpoints=True)
    assert [pair.step(run=twice) for _ in range(2)] == [0, 2]
    loss = pair.fused(**real_batch("right", kernel_device)).loss
    with torch.no_grad():
        pair.fused.model.layers[1].mlp.up_proj.weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_other_checkpointing_is_left_alone(kernel_device, monkeypatch):
    replaying.Card(monkeypatch)
    pair = Pair("llama", kernel_device)
    pair.fused.gradient_checkpointing_enable({"use_reentrant": False, "preserve_rng_state": False})
    assert [pair.step(rule="memory") for _ in range(2)] == [0, 0] and pair.step() == 2
    assert pair.declined("does more than recompute", "memory")


@pytest.mark.parametrize("plan_name", ["all", "some", "least"])
@pytest.mark.parametrize("form", FORMS)
def test_replay_of_real_batches(kernel_device, monkeypatch, form, plan_name):
    card = replaying.always(kernel_device, monkeypatch)
    memory = "least" if plan_name == "least" else None
    pair = Pair("qwen3", kernel_device, True, graphs=True, memory=memory)
    for extra in range(replay.WATCHED_PASSES + 1):
        pair.step(form, (9 + extra, 4, 6))
    if plan_name == "some":  # One layer's worth, beside the optimizer's state.
        values = sum(weight.numel() for weight in pair.fused.parameters())
        card.room = 8 * values + 1.5 * memory_of(pair).layer_bytes(64)
    before = pair.fused_calls("memory")
    found = [pair.step(form, lengths, rule="CUDA graph") for lengths in ((20, 3, 9), (5, 30, 2))]
    assert found == [2, 2], str(pair.report)
    assert pair.fused_calls("memory") - before == {"all": 4, "some": 2, "least": 0}[plan_name]


def test_a_replayed_recomputation_draws_the_same_dropout(kernel_device, monkeypatch):
    replaying.always(kernel_device, monkeypatch)
    found = []
    for memory in (None, "least"):
        pair = Pair("gpt2", kernel_device, True, {"resid_pdrop": 0.3}, graphs=True, memory=memory)
        for extra in range(replay.WATCHED_PASSES + 2):
            result = seeded(pair.fused, real_batch("right", kernel_device, (9 + extra, 4, 6)))
        assert pair.report.graphs.replayed == 2
        found.append(result)
    assert_alike(*found, 1e-5)


def test_evaluation_gets_the_graphs_memory_back(cuda, monkeypatch):
    from apex._models.tower import cuda as device

    card = replaying.always(cuda, monkeypatch)
    pair = Pair("llama", cuda, True, graphs=True)
    for extra in range(replay.WATCHED_PASSES + 2):
        pair.step(lengths=(9 + extra, 4, 6))
    for card.room, stays in ((2**40, True), (0, False)):
        with torch.no_grad():
            pair.fused(**real_batch("right", cuda))
        assert bool(device.pooled(cuda)) == stays
    assert pair.step(rule="CUDA graph") == 0


@pytest.mark.large
@pytest.mark.slow
def test_random_lengths_under_a_cap(cuda):
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 4, "head_dim": 64}
    model = build("llama", cuda, **sizes, max_position_embeddings=2048).bfloat16()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    report = apex.fuse(model, loss=True, graphs=True, memory=0.75)
    optimizer, peaks = apex.optimizers.FusedAdam(model.parameters(), 1e-5), []
    try:
        for step in range(2000):
            lengths = (500 * (0.7 * torch.randn(8)).exp()).clamp(16, 2048).long().tolist()
            model(**real_batch("right", cuda, lengths)).loss.backward()
            optimizer.step(), optimizer.zero_grad()
            if step % 500 == 499:
                peaks.append(torch.cuda.max_memory_reserved() / 2**30)
                torch.cuda.reset_peak_memory_stats()
    finally:
        apex.unfuse(model)
    print(peaks, report)
    assert (
        max(peaks[1:]) <= 0.75 and report.calls("memory").fused and report.calls("memory").declined
    )
