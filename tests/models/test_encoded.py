"""A decoder that attends to an encoder is packed and replayed, and matches its plain twin."""

import itertools

import pytest
import torch
from torch import nn

from apex._models.tower import cuda
from apex._models.tower.replay import replay
from tests.models import media, replaying
from tests.models.architectures import VOCABULARY, outcome
from tests.models.packed import Pair, for_flash, needs_packing

pytestmark = [needs_packing, pytest.mark.filterwarnings("ignore::FutureWarning")]
FRAMES, GRAPH = 6, "CUDA graph"
BOTH_TOWERS = [(2, 4)] * 3  # Only the decoder is packed.


@pytest.fixture(autouse=True)
def exact_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def transcribing(mask=False):
    """The labels of a batch are the text of random clips."""

    def run(model, batch):
        labels, weight = batch["labels"], next(model.parameters())
        random = torch.Generator().manual_seed(labels.numel())
        clips = torch.randn(len(labels), 8, 2 * FRAMES, generator=random).to(weight)
        masks = {"decoder_attention_mask": batch["attention_mask"]} if mask else {}
        return outcome(model, {"input_features": clips, "labels": labels, **masks})

    return run


def whisper(device, monkeypatch, change=None, checkpoints=False, **options):
    replaying.always(device, monkeypatch)
    model = for_flash(media.build("whisper", device))
    if change is not None:
        change(model)
    return Pair(model, device, checkpoints, **{"graphs": True, **options})


def replays(pair, rows=3, lengths=(9, 7, 8, 10), mask=False):
    """How many layers each of the last steps has packed, and how many it has replayed."""
    counts = []
    for length in itertools.islice(itertools.cycle(lengths), replay.WATCHED_PASSES + 5):
        batch = (length, *[4] * (rows - 1))
        graphs = pair.fused_calls(GRAPH)
        packed = pair.step("right", batch, transcribing(mask))
        counts.append((packed, pair.fused_calls(GRAPH) - graphs))
    return counts[-3:]


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, id="plain"),
        pytest.param({"checkpoints": True, "memory": "least"}, id="least"),
        pytest.param({"checkpoints": True}, id="checkpointed", marks=pytest.mark.slow),
    ],
)
def test_labels_of_changing_length_are_replayed(kernel_device, monkeypatch, options):
    pair = whisper(kernel_device, monkeypatch, **options)
    assert replays(pair) == BOTH_TOWERS, str(pair.report)


def test_a_frozen_encoders_states_are_read_anew_in_each_step(kernel_device, monkeypatch):
    pair = whisper(kernel_device, monkeypatch, lambda model: model.freeze_encoder())
    assert replays(pair) == [(2, 2)] * 3, str(pair.report)


@pytest.mark.slow
def test_a_decoders_padding_is_skipped(kernel_device, monkeypatch):
    pair = whisper(kernel_device, monkeypatch)
    assert replays(pair, mask=True) == BOTH_TOWERS, str(pair.report)


def test_as_many_labels_as_states(kernel_device, monkeypatch):
    pair = whisper(kernel_device, monkeypatch, graphs=False)
    run = transcribing(mask=True)
    assert [pair.step("right", (n, 4, 2), run) for n in (FRAMES, FRAMES, 9)] == [0, 2, 2]


@pytest.mark.slow
def test_as_many_tokens_as_states_are_not_replayed(kernel_device, monkeypatch):
    pair = whisper(kernel_device, monkeypatch)
    assert replays(pair, rows=4, lengths=(5, 6)) != BOTH_TOWERS
    assert pair.declined("would be taken for", GRAPH), str(pair.report)


def test_whole_rows_stay_as_they_are_without_graphs(kernel_device, monkeypatch):
    pair = whisper(kernel_device, monkeypatch, graphs=False)
    assert [pair.step("right", (n, 4), transcribing()) for n in (9, 7, 8, 5)] == [0] * 4


def test_padding_on_the_left_is_kept(kernel_device, monkeypatch):
    pair = whisper(kernel_device, monkeypatch, graphs=False)
    assert [pair.step("left", run=transcribing(mask=True)) for _ in range(2)] == [0, 0]
    assert pair.declined("is not one sequence"), str(pair.report)


@pytest.mark.slow
def test_a_forward_that_hides_behind_the_encoder_is_replayed(kernel_device, monkeypatch):
    pair = whisper(kernel_device, monkeypatch)
    waits_in_backward = lambda: not torch.is_grad_enabled()  # noqa: E731
    monkeypatch.setattr(cuda, "marker", lambda device: waits_in_backward)
    assert replays(pair) == BOTH_TOWERS, str(pair.report)


def test_states_from_inference_mode(kernel_device, monkeypatch):
    def run(model, batch):
        with torch.inference_mode():
            states = torch.ones(len(batch["labels"]), FRAMES, 64).cumsum(2).sin().to(model.dtype)
            states = states.to(kernel_device)
        with torch.no_grad():
            found = model(encoder_outputs=(states,), labels=batch["labels"])
            return {"loss": found.loss, "logits": found.logits + 0}

    pair = whisper(kernel_device, monkeypatch)
    assert [pair.step("right", (n, 4), run) for n in (9, 7, 8)] == [0] * 3
    assert pair.declined("from inference mode"), str(pair.report)


def test_a_decoder_that_is_causal_only_without_a_mask(kernel_device, monkeypatch):
    """Moonshine's. Large embeddings hide the difference from a comparison of results."""
    transformers = pytest.importorskip("transformers", "5")
    sides, counts = ("encoder", "decoder"), ("hidden_layers", "attention_heads")
    config = transformers.MoonshineConfig(
        **{f"{side}_num_{name}": 2 for side in sides for name in counts},
        **{"vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 64},
        **{"pad_token_id": 0, "use_cache": False},
    )
    torch.manual_seed(0)
    model = transformers.MoonshineForConditionalGeneration(config).to(kernel_device).train()
    model.model.decoder.embed_tokens.weight.data *= 1e4
    clips = torch.randn(2, 3500, device=kernel_device)

    def run(model, batch):
        return outcome(model, {"input_values": clips, "labels": batch["labels"]})

    replaying.always(kernel_device, monkeypatch)
    pair = Pair(model, kernel_device, graphs=True)
    assert [pair.step("right", (n, 4), run) for n in (9, 7, 8)] == [0] * 3
    assert pair.declined("another course"), str(pair.report)


def bart(device):
    transformers = pytest.importorskip("transformers", "5")
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 64}
    config = transformers.BartConfig(
        **{f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sizes.items()},
        **{"vocab_size": VOCABULARY, "d_model": 32, "dropout": 0.0, "use_cache": False},
    )
    torch.manual_seed(0)
    return transformers.BartForConditionalGeneration(config).to(device).train()


@pytest.mark.parametrize("is_padded", [False, True])
def test_rows_that_begin_alike_keep_their_own_states(kernel_device, is_padded):
    def run(model, batch):
        real = batch["attention_mask"]
        labels = torch.full_like(real, 5).masked_fill(real == 0, -100)
        ids = torch.arange(3, 18, device=real.device).view(3, 5)
        source = {"input_ids": ids, "attention_mask": (ids % 5 != 2).long() if is_padded else None}
        return outcome(model, {**source, "labels": labels, "decoder_attention_mask": real})

    pair = Pair(bart(kernel_device), kernel_device, loss=False, unpad=True)
    counts = [pair.step(lengths=(30, 20, 25), run=run) for _ in range(3)]
    assert counts[-1] == 2, str(pair.report)  # The encoder's layers, or else the decoder's.
    assert pair.declined("under a mask") == is_padded, str(pair.report)
    assert not pair.fused_calls("shared prompt")


class Trapped(nn.Module):
    """Wraps a layer's attention to the encoder. Its gate is 0, so results show no difference."""

    def __init__(self, attention, trap):
        super().__init__()
        self.attention, self.trap, self.gate = attention, trap, nn.Parameter(torch.zeros(()))

    def forward(self, x, key_value_states, attention_mask, **others):
        def attend(states, mask=attention_mask):
            return self.attention(x, key_value_states=states, attention_mask=mask)[0]

        trapped = self.trap(attend, x, key_value_states)
        return attend(key_value_states) + self.gate * trapped, None


TRAPS = {
    "none": lambda attend, x, states: attend(states.tanh()),
    "their mean": lambda attend, x, states: states.mean(1, keepdim=True),
    "their running sum": lambda attend, x, states: attend(states.cumsum(1)),
    "some of them": lambda attend, x, states: attend(states[:, ::2]),
    "their count": lambda attend, x, states: x * states.shape[1],
    "one for each token": lambda attend, x, states: x + states,
    "its own tokens": lambda attend, x, states: attend(x),
    "no mask": lambda attend, x, states: attend(states, None),
}


@pytest.mark.parametrize("name", TRAPS)
def test_layers_that_do_more_with_the_states(kernel_device, monkeypatch, name):
    def change(model):
        for layer in model.model.decoder.layers:
            layer.encoder_attn = Trapped(layer.encoder_attn, TRAPS[name]).to(kernel_device)

    pair = whisper(kernel_device, monkeypatch, change, graphs=False)
    counts = [pair.step("right", (FRAMES, 4, 2), transcribing(mask=True)) for _ in range(2)]
    assert counts == [0, 2 * (name == "none")], str(pair.report)


class Asking(Trapped):
    """Its trap depends on whether there is a mask."""

    def forward(self, x, key_value_states, attention_mask, **others):
        y = self.attention(x, key_value_states=key_value_states, attention_mask=attention_mask)[0]
        return y + self.gate * self.trap(x, y, attention_mask is None), None


QUESTIONS = {
    "none": lambda x, y, is_absent: x.sin() if is_absent else torch.sin(x),
    "another step": lambda x, y, is_absent: x.sin() if is_absent else x.cos(),
    "another number": lambda x, y, is_absent: x * (1 + is_absent),
    "another tensor": lambda x, y, is_absent: x if is_absent else y,
    "no gradient": lambda x, y, is_absent: x if is_absent else x.detach(),
}


@pytest.mark.parametrize("name", QUESTIONS)
def test_layers_that_ask_whether_there_is_a_mask(kernel_device, monkeypatch, name):
    def change(model):
        for layer in model.model.decoder.layers:
            layer.encoder_attn = Asking(layer.encoder_attn, QUESTIONS[name]).to(kernel_device)

    pair = whisper(kernel_device, monkeypatch, change, graphs=False)
    counts = [pair.step("right", (FRAMES, 4, 2), transcribing(mask=True)) for _ in range(2)]
    assert counts == [0, 2 * (name == "none")], str(pair.report)
    assert pair.declined("another course") == (name != "none"), str(pair.report)
