"""Rows that begin alike share those tokens, and only where no result can tell."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from apex._core.dispatch import CALLS
from apex._models.tower.packing import prompts, sequences
from apex._models.tower.packing.shared_keys import Gathered
from apex._models.tower.replay import replay
from apex.attention import varlen_attention_is_own
from tests.models import replaying
from tests.models.architectures import VOCABULARY, build, outcome
from tests.models.packed import Pair, for_flash, needs_packing, real_batch

pytestmark = needs_packing
RULE = "shared prompt"


def answers(device, form="right", lengths=(9, 7, 8), prompt=5):
    """Keywords for `Pair.step`."""
    batch = real_batch(form, device, lengths)
    real, tokens = batch["attention_mask"].bool(), batch["input_ids"]
    at = real.cumsum(1) - 1
    tokens = tokens.where(~real | (at >= prompt), 3 + at % (VOCABULARY - 3))
    more = {"position_ids": at.clamp(min=0)} if form == "left" else {}
    labels = tokens.where(real, -100)
    return {"form": form, "lengths": lengths, "input_ids": tokens, "labels": labels, **more}


def shared(pair, count=2, **batch):
    return [pair.step(rule=RULE, **batch) for _ in range(count)][-1]


@given(st.lists(st.lists(st.integers(0, 1), min_size=4, max_size=4), min_size=1, max_size=6))
def test_each_beginning_stands_once(rows):
    sharing = prompts.by_ids(sequences.rows(len(rows), 4), torch.tensor(rows))
    beginnings = [tuple(row[: end + 1]) for row in rows for end in range(4)]
    pairs = set(zip(beginnings, sharing.rows.tolist()))
    assert len(pairs) == len(set(beginnings)) == sum(sharing.lengths) == sharing.rows.max() + 1


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "gpt2", "qwen2_moe"])
@pytest.mark.parametrize("form", ["right", "left"])
def test_loss_and_every_gradient(kernel_device, name, form):
    assert shared(Pair(name, kernel_device), **answers(kernel_device, form)) == 2


@pytest.mark.parametrize("prompt", [5, 8])
def test_rows_without_padding_and_equal_rows(kernel_device, prompt):
    batch = answers(kernel_device, lengths=(8, 8, 8), prompt=prompt)
    assert shared(Pair("llama", kernel_device), **batch) == 2


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_lora_with_checkpointing(kernel_device, monkeypatch):
    peft = pytest.importorskip("peft")
    replaying.Card(monkeypatch, 0)
    model = peft.get_peft_model(
        build("llama", kernel_device), peft.LoraConfig(init_lora_weights=False)
    )
    assert shared(Pair(model, kernel_device, checkpoints=True), **answers(kernel_device)) == 2


def test_other_positions_are_not_shared(kernel_device):
    pair, batch = Pair("llama", kernel_device), answers(kernel_device, "left")
    del batch["position_ids"]
    assert shared(pair, **batch) == 0 and pair.declined("positions", RULE)


def test_equal_ids_with_other_inputs_are_not_shared(kernel_device):
    def with_images(module, args, x):
        return x + torch.arange(len(x), device=x.device)[:, None, None]

    pair = Pair(build("llama", kernel_device), kernel_device)
    pair.each(lambda model: model.model.embed_tokens.requires_grad_(False))
    pair.each(lambda model: model.model.embed_tokens.register_forward_hook(with_images))
    assert shared(pair, **answers(kernel_device)) == 0 and pair.declined("their inputs", RULE)


def test_a_gradient_of_the_inputs_is_not_shared(kernel_device):
    def attributed(model, batch):
        kept = []
        with model.model.embed_tokens.register_forward_hook(lambda m, args, x: kept.append(x)):
            loss = model(**batch).loss
        return {"loss": loss, "inputs": torch.autograd.grad(loss, kept)[0]}

    pair = Pair("llama", kernel_device)
    assert shared(pair, run=attributed, **answers(kernel_device)) == 0
    assert pair.declined("gradient of the layers' input", RULE)


def test_dropout_and_router_losses_are_not_shared(kernel_device):
    batch = answers(kernel_device, lengths=(8, 8, 8))
    pair = Pair("mixtral", kernel_device)
    assert shared(pair, **batch) == 0 and pair.declined("router", RULE)
    pair, batch = Pair("gpt2", kernel_device, changes={"resid_pdrop": 0.5}), answers(kernel_device)
    inputs = {
        **real_batch("right", kernel_device, batch["lengths"]),
        "input_ids": batch["input_ids"],
    }
    for _ in range(2):
        outcome(pair.fused, inputs)
    assert pair.fused_calls("unpad") == 2 and pair.declined("random", RULE)
    assert not pair.fused_calls(RULE)


@pytest.mark.parametrize("lengths", [(9, 7, 8), (8, 8, 8)])
def test_attention_that_looks_ahead_is_not_shared(kernel_device, lengths):
    pair = Pair("llama", kernel_device, changes={"is_causal": False})
    assert shared(pair, 3, **answers(kernel_device, lengths=lengths)) == 0


def test_recurrent_state_is_not_shared(kernel_device):
    kinds = {"layer_types": ["linear_attention", "full_attention"]}
    assert shared(Pair("qwen3_5_text", kernel_device, changes=kinds), **answers(kernel_device)) == 0


def test_shared_and_reference_passes_are_replayed(kernel_device, monkeypatch):
    def with_reference(model, batch):
        with torch.no_grad():
            return {"loss": model(**batch).float().square().sum(), "again": torch.ones(())}

    class Scoring(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.backbone = build("llama", kernel_device).model

        def forward(self, input_ids, attention_mask, labels):
            return self.backbone(input_ids, attention_mask)[0][labels != -100].sin()

    replaying.always(kernel_device, monkeypatch)
    for model, run in (
        (build("llama", kernel_device), outcome),
        (Scoring().eval(), with_reference),
    ):
        pair = Pair(for_flash(model), kernel_device, graphs=True)
        for extra in range(replay.WATCHED_PASSES + 3):
            found = pair.step(
                run=run, rule="CUDA graph", **answers(kernel_device, lengths=(9 + extra % 4, 7, 8))
            )
        assert found == 2 and pair.fused_calls(RULE) == 2 * (replay.WATCHED_PASSES + 2), str(
            pair.report
        )


def test_shared_prompts_run_on_our_attention_in_graphs(cuda, monkeypatch):
    if not varlen_attention_is_own(cuda, torch.float16, 128):
        pytest.skip("needs compute capability 9.0")
    replaying.always(cuda, monkeypatch)
    model = build("llama", cuda, head_dim=128, max_position_embeddings=512).half()
    pair, before = Pair(model, cuda, graphs=True), CALLS["varlen_attention"].kernel
    for extra in range(replay.WATCHED_PASSES + 3):
        batch = answers(cuda, lengths=(300 + extra % 4, 170, 215), prompt=150)
        found = pair.step(rule="CUDA graph", **batch)
    assert found == 2 and pair.fused_calls(RULE), str(pair.report)
    assert CALLS["varlen_attention"].kernel > before


def test_a_hook_before_the_layers_sees_each_rows_gradient(kernel_device):
    ids = torch.randint(3, VOCABULARY, (3, 12), device=kernel_device)
    ids[1:, :8] = ids[0, :8]

    def run(model, batch):
        kept = []
        with model.transformer.drop.register_forward_hook(lambda _, x, y: kept.append(y)):
            loss = model(**batch).loss
        return {"loss": loss.detach(), "inputs": torch.autograd.grad(loss, kept)[0]}

    pair = Pair("gpt2", kernel_device)
    for _ in range(2):
        pair.step(run=run, input_ids=ids, labels=ids, attention_mask=torch.ones_like(ids))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("width", [3, 1096])
def test_a_token_gets_the_gradients_of_all_its_keys(device, dtype, width):
    keys = torch.randint(9, (40,), generator=torch.Generator().manual_seed(width)) * 2
    counts = keys.bincount(minlength=17 + width % 2)
    tables = [each.to(device) for each in (keys, keys.argsort(), counts.cumsum(0) - counts)]
    x = torch.randn(len(counts), 1, width, device=device, dtype=dtype, requires_grad=True)
    dy = torch.randn(40, 1, width, device=device, dtype=dtype)
    Gathered.apply(x, *tables).backward(dy)
    expected = torch.zeros(x.shape, dtype=torch.float64).index_add_(0, keys, dy.cpu().double())
    torch.testing.assert_close(x.grad.cpu(), expected.to(dtype))
