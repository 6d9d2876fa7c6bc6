"""`graphs=True` against an eager twin: each situation is either replayed rightly or declined."""

import copy
import itertools
import pickle
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import apex
from apex._core.compat import TORCH_VERSION
from apex._fuse.swap import fusion_of
from apex._models.tower import cuda
from apex._models.tower.cuda import Stopwatch
from apex._models.tower.replay import ladder, replay, trial
from tests.models import architectures, replaying
from tests.models.architectures import assert_alike, batch_for, outcome
from tests.models.packed import Pair, for_flash, needs_packing

pytestmark = pytest.mark.skipif(TORCH_VERSION < (2, 5), reason="replay needs PyTorch 2.5")
WIDTH = 64


@pytest.fixture(autouse=True)
def the_host_is_the_limit(monkeypatch):
    monkeypatch.setattr(cuda, "marker", lambda device: lambda: True)
    ever_faster = (0.9**count for count in itertools.count())
    monkeypatch.setattr(cuda, "Stopwatch", replaying.stopwatches(ever_faster))


@pytest.fixture
def gpu(kernel_device, monkeypatch):
    if kernel_device.type == "cpu":
        replaying.install(monkeypatch)
    return kernel_device


class Layer(nn.Module):
    """Causal: each position sees the mean of those before it that the mask shows."""

    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)
        self.dropout, self.gains = nn.Dropout(0.0), {"mix": 1.0}

    def forward(self, x, mask=None, positions=None):
        h = self.dropout(self.linear(self.norm(x)))
        h = h if positions is None else h * positions[..., None].cos()
        mixed = h.cumsum(1) if mask is None else mask[:, 0].to(h.dtype) @ h
        return x + self.gains["mix"] * mixed.tanh()


class Bidirectional(Layer):
    def forward(self, x):
        return x + self.linear(self.norm(x)).mean(1, keepdim=True)


class KnowsItsLength(Layer):
    def forward(self, x):
        return x + self.linear(self.norm(x)) * x.shape[1] / 8


class Bounded(Layer):
    """On a GPU, an index that is out of range would end the process."""

    def forward(self, x):
        assert x.shape[1] <= 8
        return super().forward(x)


class Schedule:
    value = 1.0

    def read(self):
        return self.value


class Scheduled(Layer):
    def __init__(self):
        super().__init__()
        self.strength = Schedule().read

    def forward(self, x):
        return super().forward(x) * self.strength()


class Waiting(Layer):
    def forward(self, x):
        return super().forward(x) * (1 + x.detach().abs().max().item() / 100)


class Counting(Layer):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * (1 + self.calls / 100)


class Averaging(Layer):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        return super().forward(x) + self.total.add_(0.1)


class Model(nn.Module):
    checkpointing = None

    def __init__(self, kind):
        super().__init__()
        self.layers = nn.ModuleList(kind() for _ in range(3))

    def forward(self, x, **keywords):
        for layer in self.layers:
            if self.checkpointing is None:
                x = layer(x, **keywords)
            else:
                x = checkpoint(layer, x, use_reentrant=self.checkpointing)
        return x


class Twins:
    """An eager model and a replayed one, to which the same things are done."""

    def __init__(self, device, kind=Layer, change=None, **keywords):
        self.device, self.seed = device, 0
        self.eager = Model(kind).to(device)
        if change is not None:
            change(self.eager)
        self.fused = copy.deepcopy(self.eager)
        apex.fuse(self.eager)
        self.report = apex.fuse(self.fused, graphs=True)
        self.counts = self.report.graphs
        for _ in range(replay.WATCHED_PASSES + 1):
            self.step(**keywords)

    def each(self, change):
        for model in (self.eager, self.fused):
            change(model)

    def x(self, length=8):
        return torch.randn(2, length, WIDTH, device=self.device, requires_grad=True)

    def compare(self, procedure, share=2e-4):
        """Returns how many calls of layers were replayed."""
        self.seed, found, before = self.seed + 1, [], self.counts.replayed
        for model in (self.fused, self.eager):
            torch.manual_seed(self.seed)
            model.zero_grad()
            results = dict(enumerate(procedure(model)))
            found.append({**results, **{name: p.grad for name, p in model.named_parameters()}})
        assert_alike(*found, share=share)
        return self.counts.replayed - before

    def step(self, length=8, share=2e-4, keywords=dict):
        def procedure(model):
            x = self.x(length)
            y = model(x, **keywords())
            y.sin().sum().backward()
            return [y, x.grad, torch.rand(1, device=self.device)]

        return self.compare(procedure, share)

    def recordings(self):
        return (
            fusion_of(self.fused.layers[0])
            .offers["CUDA graph"]
            .call.__self__.replays[True]
            .recordings
        )

    def declined(self, text):
        return any(text in reason for reason in self.counts.eager)


def test_replay_begins_after_a_few_calls(gpu):
    twins = Twins(gpu)
    assert twins.step() == 3 and twins.counts.eager == {"the first calls are watched": 18}
    assert "replayed 6 calls" in str(twins.counts)


def test_buckets_are_few_and_close():
    buckets = {length: ladder.bucket(length) for length in range(1, 8193)}
    assert all(0 <= size - length < max(64, length / 16) for length, size in buckets.items())
    assert len(set(buckets.values())) == 64


@pytest.mark.parametrize("kind", [Layer, Bidirectional, KnowsItsLength])
def test_each_length_of_a_layer_without_a_proof_has_its_own_graphs(gpu, kind):
    twins = Twins(gpu, kind)
    lengths = (8, *[5] * (replay.WATCHED_PASSES + 1), 8)
    assert [twins.step(length) for length in lengths] == [3, *[0] * replay.WATCHED_PASSES, 3, 3]


def test_batches_of_one_length_are_never_made_longer(gpu):
    assert Twins(gpu, Bounded).step() == 3


def test_the_owner_of_a_method_is_watched(gpu):
    twins = Twins(gpu, Scheduled)
    twins.each(lambda model: setattr(model.layers[0].strength.__self__, "value", 2.0))
    assert twins.step() == 0


def test_the_graphs_are_bounded(gpu, monkeypatch):
    monkeypatch.setattr(replay, "MOST_RECORDINGS", 2)
    twins = Twins(gpu, Bidirectional)
    found = [
        [twins.step(length) for _ in range(replay.WATCHED_PASSES + 1)][-1] for length in (5, 4, 5)
    ]
    assert found == [3, 0, 3]


def test_new_values_in_masks_and_positions(gpu):
    def keywords(length=8):
        mask = torch.rand(2, 1, length, length, device=gpu) < 0.5
        return {"mask": mask, "positions": torch.randint(9, (2, length), device=gpu).float()}

    twins = Twins(gpu, keywords=keywords)
    assert [twins.step(keywords=keywords) for _ in range(3)] == [3] * 3
    assert twins.step() == 0


def drop_half(model):
    for layer in model.layers:
        layer.dropout.p = 0.5


def test_dropout_draws_the_eager_numbers(gpu):
    twins = Twins(gpu, change=drop_half)
    assert twins.step() == twins.step() == 3


def test_autocast(gpu):
    twins = Twins(gpu)
    twins.each(
        lambda model: setattr(
            model, "forward", torch.autocast(gpu.type, torch.bfloat16)(model.forward)
        )
    )
    for _ in range(replay.WATCHED_PASSES + 2):
        twins.each(lambda model: model.layers[0].linear.weight.detach().mul_(1.1))
        replayed = twins.step(share=2e-2)
    assert replayed == 3


def test_accumulation_and_outputs_kept_across_steps(gpu):
    def procedure(model):
        kept = []
        for _ in range(3):
            kept.append(model(twins.x()))
            kept[-1].sin().sum().backward()
        return kept

    twins = Twins(gpu)
    assert twins.compare(procedure) == 9


def test_a_result_that_is_not_used_gives_no_gradient(gpu, monkeypatch):
    class TwoStreams(Layer):
        def forward(self, x, y):
            return x + self.norm(x + y), y + self.linear(y)

    def forward(model, x):
        y = x * 2
        for layer in model.layers:
            x, y = layer(x, y)
        return x

    monkeypatch.setattr(Model, "forward", forward)
    twins = Twins(gpu, TwoStreams)
    assert twins.step() == 3 and twins.fused.layers[2].linear.weight.grad is None


def test_two_forwards_before_one_backward(gpu):
    def procedure(model):
        first, second = model(twins.x()), model(twins.x())
        (first * second).sum().backward()
        return [first, second]

    twins = Twins(gpu)
    assert twins.compare(procedure) == 3 and twins.declined("still to come")
    twins.fused(twins.x())  # Its result is dropped, so no backward will come.
    assert twins.step() == 3


def partly_frozen(model, x):
    for place, layer in enumerate(model.layers):
        with torch.set_grad_enabled(place > 0):
            x = layer(x)
    return x


def after_dropped_layers(model, x):
    """A pass that lacks its last layers, and then one that lacks its first."""
    with torch.no_grad():
        model.layers[0](x)
    return model.layers[2](model.layers[1](x))


@pytest.mark.parametrize("run", [partly_frozen, after_dropped_layers])
def test_a_second_forward_that_begins_without_gradients(gpu, run):
    def procedure(model):
        first, second = model(twins.x()), run(model, twins.x())
        (first * second).sum().backward()
        return [first, second]

    twins = Twins(gpu)
    assert twins.compare(procedure) == 3 and twins.declined("still to come")


def test_backward_twice_and_second_derivatives(gpu):
    def twice(model):
        y = model(twins.x())
        y.sin().sum().backward(retain_graph=True)
        model(twins.x()).sum().backward()
        y.cos().sum().backward()
        return [y]

    def second(model):
        x = twins.x()
        (dx,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
        dx.square().sum().backward()
        return [dx, x.grad]

    twins = Twins(gpu, change=drop_half)
    assert (twins.compare(twice), twins.compare(second, 2e-3), twins.step()) == (6, 3, 3)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_is_declined(gpu, reentrant):
    twins = Twins(gpu)
    twins.each(lambda model: setattr(model, "checkpointing", reentrant))
    assert twins.step() == 0 and twins.declined("checkpointing")


def test_evaluation_and_back(gpu):
    twins = Twins(gpu, change=drop_half)
    twins.each(nn.Module.eval)
    assert twins.step() == 0
    twins.each(nn.Module.train)
    assert twins.step() == 3


def test_hooks_on_layers_and_on_weights_run_once(gpu):
    def hook(model):
        model.layers[1].register_forward_hook(lambda layer, args, y: 2 * y)
        model.layers[1].linear.weight.register_hook(lambda grad: 3 * grad)

    twins = Twins(gpu)
    twins.each(hook)
    assert twins.step() == twins.step() == 3


def rebind(layer):
    layer.linear.weight = nn.Parameter(2 * layer.linear.weight.detach())


def move(layer):
    layer.linear.weight.data = 2 * layer.linear.weight.data


CHANGES = {
    "rebound": rebind,
    "moved": move,
    "frozen": lambda layer: layer.linear.weight.requires_grad_(False),
    "attribute": lambda layer: layer.gains.update(mix=2.0),
    "module": lambda layer: setattr(layer, "dropout", nn.Tanh()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_layer_is_recorded_again(gpu, change):
    twins = Twins(gpu)
    twins.each(lambda model: CHANGES[change](model.layers[1]))
    replayed = [twins.step() for _ in range(2 * replay.WATCHED_PASSES + 2)]
    assert (replayed[0], replayed[1], replayed[-1]) == (1, 0, 3), str(twins.counts)


def test_loaded_weights_need_no_new_graph(gpu):
    twins, state = Twins(gpu), Model(Layer).state_dict()
    twins.each(lambda model: model.load_state_dict(state))
    assert twins.step() == 3


def test_a_weight_that_moves_before_backward(gpu):
    def procedure(model):
        y = model(twins.x())
        weight = model.layers[1].linear.weight
        old, weight.data = weight.data, weight.data.clone()
        old.fill_(torch.nan) if model is twins.fused else None
        y.sin().sum().backward()
        return [y]

    twins = Twins(gpu)
    with pytest.raises(RuntimeError, match="has changed between its forward and this backward"):
        twins.compare(procedure)


def test_hooks_inside_a_layer_are_declined(gpu):
    twins = Twins(gpu)
    twins.each(lambda model: model.layers[0].linear.register_forward_hook(lambda m, x, y: 2 * y))
    assert sum(twins.step() for _ in range(2 * replay.WATCHED_PASSES + 2)) == 0
    assert twins.declined("has a hook")


@pytest.mark.parametrize(("kind", "reason"), [(Counting, "own attributes"), (Averaging, "buffers")])
def test_side_effects_are_declined(gpu, kind, reason):
    twins = Twins(gpu, kind)
    assert twins.step() == 0 and twins.declined(reason)


def test_a_forward_that_waits_for_the_gpu_is_declined(cuda):
    twins = Twins(cuda, Waiting)
    assert twins.step() == 0 and twins.declined("recording failed")


@pytest.mark.parametrize("fault", ["memory", "spoilt"])
def test_a_failed_capture_leaves_the_process_usable(cuda, fault):
    class Failing(Layer):
        def forward(self, x):
            if torch.cuda.is_current_stream_capturing():
                x.new_empty(2**40) if fault == "memory" else torch.cuda.current_stream().query()
            return super().forward(x)

    twins = Twins(cuda, Failing, change=drop_half)
    assert twins.step() == 0 and twins.declined("recording failed")
    assert Twins(cuda, change=drop_half).step() == 3
    reserved = torch.cuda.memory_reserved()
    torch.empty(2**30, dtype=torch.uint8, device=cuda)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= reserved


def test_a_busy_gpu_gets_no_graphs(gpu, monkeypatch):
    monkeypatch.setattr(cuda, "marker", lambda device: lambda: False)
    twins = Twins(gpu)
    assert twins.step() == 0 and twins.declined("would gain nothing")
    monkeypatch.setattr(cuda, "marker", lambda device: lambda: True)
    assert [twins.step(length) for length in (5, *[4] * 7)] == [0] * 7 + [3]


def timed_twins(device, monkeypatch, *replayed, change=None):
    """The best watched pass takes 10 ms, and the replayed ones as given."""
    readings = iter([900, 14, 12, 10, 11, 30, *replayed, *[0.5**count for count in range(20)]])
    monkeypatch.setattr(cuda, "Stopwatch", replaying.stopwatches(readings))
    return Twins(device, change=change)


@pytest.mark.parametrize("replayed", [(12, 10.5, 10.5), (10, 10, 10)], ids=["slower", "tied"])
def test_graphs_that_gain_nothing_are_dropped(gpu, monkeypatch, replayed):
    twins = timed_twins(gpu, monkeypatch, *replayed, change=drop_half)
    assert [twins.step() for _ in range(4)] == [3, 3, 0, 0] and twins.declined("no faster")
    assert not twins.recordings()
    assert [twins.step(4) for _ in range(replay.WATCHED_PASSES + 5)][-5:] == [3] * 5


def test_one_faster_replay_keeps_the_graphs(gpu, monkeypatch):
    twins = timed_twins(gpu, monkeypatch, 40, 9.5, 40, 40, 40, 40)
    assert [twins.step() for _ in range(6)] == [3] * 6


@pytest.mark.parametrize("unlike", ["longer", "two forwards"])
def test_only_like_passes_are_compared(gpu, monkeypatch, unlike):
    def two_forwards(model):
        (model(twins.x()) * model(twins.x())).sum().backward()
        return []

    twins = timed_twins(gpu, monkeypatch, *[40] * 6)
    first = twins.step(64) if unlike == "longer" else twins.compare(two_forwards)
    assert [first, *[twins.step() for _ in range(4)]] == [3 * (unlike != "longer"), 3, 3, 3, 3]


def test_passes_whose_later_layers_differ_are_not_compared(gpu, monkeypatch):
    readings = iter([10] * replay.WATCHED_PASSES + [40] * 6)
    monkeypatch.setattr(cuda, "Stopwatch", replaying.stopwatches(readings))
    model = Model(Layer).to(gpu)
    counts = apex.fuse(model, graphs=True).graphs
    for length in (3, *[8] * (replay.WATCHED_PASSES + 4)):
        x = model.layers[0](torch.randn(2, 8, WIDTH, device=gpu))
        model.layers[1](x[:, :length].contiguous()).sum().backward()
    assert counts.replayed == 2 * 5, counts


def test_a_forward_without_a_backward_is_not_timed(gpu, monkeypatch):
    twins = timed_twins(gpu, monkeypatch, 40, 1, 40)
    twins.fused(twins.x())
    assert [twins.step(), twins.step()] == [3, 0]


@pytest.mark.parametrize("slower", ["eager", "replayed"])
def test_the_faster_way_is_found_on_the_gpus_clock(cuda, monkeypatch, slower):
    class Idling(Layer):
        def forward(self, x):
            if slower == "eager":
                time.sleep(0.05)
            elif torch.cuda.is_current_stream_capturing():
                torch.cuda._sleep(10**8)  # Cycles.
            return super().forward(x)

    monkeypatch.setattr("apex._models.tower.cuda.Stopwatch", Stopwatch)
    twins = Twins(cuda, Idling)
    replayed = [twins.step() for _ in range(trial.TIMED_REPLAYS + 1)]
    assert (replayed[0], replayed[-1]) == (3, 3 if slower == "eager" else 0)


def test_copies_and_pickles_run_eagerly(gpu):
    twins, x = Twins(gpu), torch.randn(2, 8, WIDTH, device=gpu)
    stored, before = pickle.dumps(twins.fused), twins.counts.replayed
    for other in (copy.deepcopy(twins.fused), pickle.loads(stored)):
        torch.testing.assert_close(other(x), twins.eager(x), rtol=1e-3, atol=1e-3)
    assert b"apex._" not in stored and twins.counts.replayed == before


def test_without_a_gpu_the_report_says_so(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "graphs=True does nothing here" in str(apex.fuse(Model(Layer), graphs=True))


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
def test_distributed_wrappers(cuda, wrapper, tmp_path):
    from torch import distributed
    from torch.distributed.fsdp import fully_shard

    eager = Model(Layer).to(cuda)
    fused = model = copy.deepcopy(eager)
    report = apex.fuse(fused, graphs=True)
    distributed.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        if wrapper == "ddp":
            model = nn.parallel.DistributedDataParallel(fused)
        else:
            list(map(fully_shard, [*fused.layers, fused]))
        for _ in range(replay.WATCHED_PASSES + 3):
            x, found = torch.randn(2, 8, WIDTH, device=cuda), []
            for called, owner in ((model, fused), (eager, eager)):
                owner.zero_grad()
                called(x).sin().sum().backward()
                grads = {name: weight.grad for name, weight in owner.named_parameters()}
                found.append(
                    {k: g.to_local() if hasattr(g, "to_local") else g for k, g in grads.items()}
                )
            assert_alike(*found)
    finally:
        distributed.destroy_process_group()
    assert bool(report.graphs.replayed) == (wrapper == "ddp")


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "gpt2", "bert"])
def test_transformers_models_on_padded_batches(gpu, name):
    model = architectures.build(name, gpu, max_position_embeddings=128)
    model = for_flash(model) if name == "gemma3_text" else model
    share = 2e-2 if model.dtype is torch.float16 else 2e-4
    fused = copy.deepcopy(model)
    report = apex.fuse(fused, loss=True, graphs=True)
    for length in (*[9] * (replay.WATCHED_PASSES + 2), 12, 7):
        batch = batch_for(name, gpu, length, padded=True)
        assert_alike(outcome(fused, batch), outcome(model, batch), share)
    assert report.graphs.replayed == 6, str(report)


def _scale_input(layer):
    layer.register_forward_pre_hook(lambda _, args: (args[0] * 2, *args[1:]))


def _rebind(layer):
    layer.mlp.up_proj.weight = nn.Parameter(layer.mlp.up_proj.weight * 2)


LATER_CHANGES = {
    "nothing": lambda layer: None,
    "an attribute": lambda layer: setattr(layer.self_attn, "scaling", 0.3),
    "a hook": _scale_input,
    "an inner hook": lambda layer: _scale_input(layer.mlp),
    "a weight": _rebind,
    "frozen": lambda layer: layer.requires_grad_(False),
}


@needs_packing
@pytest.mark.parametrize("change", LATER_CHANGES)
def test_a_layer_that_follows_a_like_one_is_still_checked(gpu, change, monkeypatch):
    """Such layers take a shorter way, and share the memory of their tables, which alternate."""
    kinds = ["sliding_attention", "full_attention"] * 2
    model = architectures.build("gemma3_text", gpu, num_hidden_layers=4, layer_types=kinds)
    pair, short, again = Pair(for_flash(model), gpu, True, graphs=True), [], replay.Replay.again

    def counted(*arguments):
        short.append(again(*arguments))
        return short[-1]

    monkeypatch.setattr(replay.Replay, "again", counted)
    assert [pair.step(rule="CUDA graph") for _ in range(8)][-1] == 4, pair.report
    assert len(short) == 2 and all(short)
    pair.each(lambda model: LATER_CHANGES[change](model.model.layers[2]))
    assert (pair.step("right", (4, 9, 6), rule="CUDA graph") == 4) == (change == "nothing")


@needs_packing
@pytest.mark.slow
def test_a_batch_beyond_those_seen_recomputes_some_layers(gpu):
    pair = Pair(for_flash(architectures.build("llama", gpu)), gpu, True, graphs=True)
    for lengths in [(42, 40, 38), (9, 4, 6)] * 4:
        pair.step(lengths=lengths)
    for lengths, recomputed in [((42, 40, 38), 0), ((46, 44, 42), 1)]:
        assert pair.step(lengths=lengths, rule="CUDA graph") == 2
        assert pair.report.calls("memory").declined["it is recomputed"] == recomputed


def test_adapters_switched_off_and_on(gpu):
    peft = pytest.importorskip("peft")
    adapters = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(architectures.build("llama", gpu), adapters)
    fused, batch = copy.deepcopy(model), batch_for("llama", gpu)
    report = apex.fuse(fused, loss=True, graphs=True)
    for _ in range(replay.WATCHED_PASSES + 2):
        assert_alike(outcome(fused, batch), outcome(model, batch))
        with fused.disable_adapter(), model.disable_adapter(), torch.no_grad():
            torch.testing.assert_close(fused(**batch).loss, model(**batch).loss)
    assert report.graphs.replayed == 4, report
    for each in (fused, model):
        each.merge_adapter()
        each.get_input_embeddings().requires_grad_()
    assert_alike(outcome(fused, batch), outcome(model, batch))


STRENGTH, EXTRA = [1.0], []


class Slotted:
    __slots__ = ("value",)


def reading(read, **members):
    """A layer whose result is scaled by `read(layer)`."""
    forward = lambda self, x, **_: Layer.forward(self, x) * read(self)  # noqa: E731
    return type("Reading", (Layer,), {"forward": forward, **members})


def give(name, make):
    return lambda model: [setattr(layer, name, make()) for layer in model.layers]


def slotted():
    held = Slotted()
    held.value = 1.0
    return held


def closure():
    value = 1.0

    def change():
        nonlocal value
        value = 2.0

    return reading(lambda layer: value), None, lambda model: change()


HOST_STATE = {
    "global": lambda: (
        reading(lambda layer: STRENGTH[0]),
        None,
        lambda model: STRENGTH.insert(0, 2.0),
    ),
    "class attribute": lambda: (
        reading(lambda layer: layer.gain, gain=1.0),
        None,
        lambda model: setattr(type(model.layers[0]).__mro__[1], "gain", 2.0),
    ),
    "closure": closure,
    "slots": lambda: (
        reading(lambda layer: layer.held.value),
        give("held", slotted),
        lambda model: setattr(model.layers[0].held, "value", 2.0),
    ),
    "array": lambda: (
        reading(lambda layer: float(layer.held[0])),
        give("held", lambda: numpy.ones(1)),
        lambda model: model.layers[0].held.fill(2),
    ),
}


@pytest.mark.parametrize("name", HOST_STATE)
def test_state_on_the_host_is_never_frozen(gpu, name):
    kind, prepare, change = HOST_STATE[name]()
    twins = Twins(gpu, kind, prepare)
    assert twins.step() == (0 if name == "array" else 3)
    twins.each(change)
    assert twins.step() == 0
    STRENGTH[:] = [1.0]


@pytest.mark.parametrize("draw", [random.random, numpy.random.rand, time.perf_counter])
def test_numbers_from_the_host_are_declined(gpu, draw):
    twins = Twins(gpu, reading(lambda layer: 1 + 0 * draw()))
    assert twins.step() == 0 and (twins.declined("on the host") or twins.declined("clock"))


def test_a_draw_from_the_cpus_generator_is_declined(cuda):
    twins = Twins(cuda, reading(lambda layer: 2.0 if torch.rand(1) > 0.5 else 1.0))
    assert twins.step() == 0 and twins.declined("on the host")


class Appending(Layer):
    def forward(self, x, extra):
        extra.append(x.square().mean())
        return super().forward(x)


class Logging(Layer):
    def forward(self, x):
        EXTRA.append(1)
        return super().forward(x)


class Smoothing(Averaging):
    def forward(self, x):
        self.total.data.lerp_(x.detach().mean(), 0.1)
        return Layer.forward(self, x) + self.total


def test_side_effects_are_neither_lost_nor_repeated(gpu):
    twins = Twins(gpu, Appending, keywords=lambda: {"extra": []})
    assert twins.step(keywords=lambda: {"extra": []}) == 0 and twins.declined("its arguments")
    assert Twins(gpu, Smoothing).step() == 0
    EXTRA.clear()
    assert Twins(gpu, Logging).step() == 0 and len(EXTRA) == 2 * 3 * (replay.WATCHED_PASSES + 2)


def test_a_layer_with_a_collective_never_runs_again(gpu, tmp_path):
    from torch import distributed

    class Talking(Layer):
        def forward(self, x):
            distributed.all_reduce(torch.ones(1))
            return super().forward(x)

    distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        twins = Twins(gpu, Talking)
        assert twins.step() == 0 and twins.declined("other ranks")
    finally:
        distributed.destroy_process_group()


def test_other_threads_may_use_the_gpu_during_a_recording(cuda):
    def prefetch():
        with torch.cuda.stream(torch.cuda.Stream()):
            while not done.is_set():
                assert torch.ones(8).to(cuda).sum().item() == 8

    done = threading.Event()
    with ThreadPoolExecutor(1) as thread:
        prefetching = thread.submit(prefetch)
        try:
            replayed = Twins(cuda).step()
        finally:
            done.set()
    assert replayed == 3 and prefetching.result() is None


def test_another_allocator_gets_no_graphs(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: "cudaMallocAsync")
    assert "PYTORCH_CUDA_ALLOC_CONF" in str(apex.fuse(Model(Layer), graphs=True))


def test_graphs_outlive_the_workspaces_that_pytorch_knows(cuda):
    twins = Twins(cuda)
    held = torch.cuda.memory_reserved()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    pools = {segment["segment_pool_id"] for segment in torch.cuda.memory_snapshot()}
    assert twins.step() == 3 and held and len(pools - {(0, 0)}) >= 2


def test_idle_recorders_stop_nothing(gpu):
    model = architectures.build("llama", gpu)
    fused, batch = copy.deepcopy(model), batch_for("llama", gpu)
    report = apex.fuse(fused, loss=True, graphs=True)
    fused(**batch, output_hidden_states=True, output_attentions=True)
    for _ in range(replay.WATCHED_PASSES + 1):
        assert_alike(outcome(fused, batch), outcome(model, batch))
    assert report.graphs.replayed == 2, str(report)


def test_each_tower_replays_on_its_own(gpu):
    model = nn.ModuleDict({"vision": Model(Layer), "text": Model(Layer)}).to(gpu)
    model.vision.layers[0].linear.register_forward_hook(lambda module, args, y: y)
    report = apex.fuse(model, graphs=True)
    for _ in range(replay.WATCHED_PASSES + 1):
        model.text(model.vision(torch.randn(2, 8, WIDTH, device=gpu))).sum().backward()
    assert report.graphs.replayed == 3
