"""Whatever reads a packed batch's results gets what the plain model gives."""

import copy
import functools
import gc

import pytest
import torch
from torch.nn import functional

import apex
from tests.models import replaying
from tests.models.architectures import assert_alike, build, outcome
from tests.models.packed import FORMS, Pair, needs_packing, real_batch

pytestmark = [needs_packing, pytest.mark.filterwarnings("ignore::apex.FallbackWarning")]


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {"loss": loss.detach(), **{name: p.grad for name, p in model.named_parameters()}}


class Pooling(torch.nn.Module):
    """Reads its backbone's result with `read`, which a test may change between steps."""

    def __init__(self, name, device, read):
        super().__init__()
        self.backbone, self.read = build(name, device).base_model, read

    def forward(self, input_ids, attention_mask, labels):
        hidden = self.backbone(input_ids, attention_mask=attention_mask).last_hidden_state
        return self.read(hidden, attention_mask.bool()).sin().sum()


def pooled(model, batch):
    return gradients(model, model(**batch))


def without_gradients(model, batch):
    with torch.no_grad():
        loss = model(**batch)
    return {"loss": loss, "again": loss}


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, dy):
        return 2 * dy


def written(hidden, real):
    part = hidden[:, 1:]
    hidden += 1
    return part


def last_tokens(hidden, real):
    return hidden[torch.arange(len(real)), real.sum(1) - 1]


REAL_READS = {
    "first token": lambda hidden, real: hidden[:, 0],
    "last token": last_tokens,
    "by the mask": lambda hidden, real: hidden[real],
    "shifted and cast": lambda hidden, real: (hidden[..., :-1, :].float() * 2)[real[:, 1:]],
    "flattened": lambda hidden, real: functional.gelu(hidden).flatten(0, 1)[real.flatten()],
}
OTHER_READS = {
    "mean": lambda hidden, real: hidden.mean(1),
    "last column": lambda hidden, real: hidden[:, -1] * 1,
    "the padding": lambda hidden, real: hidden[~real].square(),
    "one feature": lambda hidden, real: hidden[..., 0],
    "transposed": lambda hidden, real: hidden.transpose(1, 2),
    "own Function": lambda hidden, real: Doubled.apply(hidden),
    "in place": written,
    "after a step": lambda hidden, real: functional.gelu(hidden).sum(1) + hidden[:, 0],
}


@pytest.mark.parametrize("run", [pooled, without_gradients])
@pytest.mark.parametrize("read", REAL_READS)
def test_reads_of_real_tokens_stay_packed(kernel_device, read, run):
    pair = Pair(Pooling("llama", kernel_device, REAL_READS[read]), kernel_device)
    assert [pair.step(run=run) for _ in range(2)] == [0, 2]


@pytest.mark.parametrize("run", [pooled, without_gradients])
@pytest.mark.parametrize("at_first", [True, False], ids=["at first", "later"])
@pytest.mark.parametrize("read", OTHER_READS)
def test_any_other_read_gets_the_plain_values(kernel_device, read, at_first, run):
    pair = Pair(Pooling("llama", kernel_device, last_tokens), kernel_device)
    if not at_first:
        pair.step(run=run)
    pair.each(lambda model: setattr(model, "read", OTHER_READS[read]))
    assert [pair.step(run=run) for _ in range(2)] == [0 if at_first else 2, 0]
    assert pair.declined("padded positions are read")


def test_a_write_to_a_copy_that_stands_for_a_view_is_refused(kernel_device):
    pair = Pair(Pooling("llama", kernel_device, last_tokens), kernel_device)
    pair.step(run=without_gradients)
    pair.fused.read = lambda hidden, real: (hidden[:, 0].zero_(), hidden[real])[1]
    with pytest.raises(RuntimeError, match="changed in place"):
        pair.step(run=without_gradients)


@pytest.mark.parametrize("name", ["llama", "bert"])
@pytest.mark.parametrize("form", ["right", "left"])
def test_labels_on_padding(kernel_device, name, form):
    pair, labels = Pair(name, kernel_device), real_batch(form, kernel_device)["input_ids"]
    found = [pair.step(form), pair.step(form, labels=labels), pair.step(form)]
    assert found == [0, 0, 2] and pair.declined("labels on its padding")


def test_a_batch_without_labels_or_with_an_empty_row(kernel_device):
    pair = Pair("llama", kernel_device)
    ignored = torch.full((3, 9), -100, device=kernel_device)
    found = [pair.step(labels=ignored, num_items_in_batch=1) for _ in range(2)]
    assert found == [0, 2] and pair.step(lengths=(5, 0, 1), num_items_in_batch=1) == 2


def test_logits_that_are_read_later(kernel_device):
    def with_logits(model, batch):
        output = model(**batch)
        return gradients(model, output.loss + output.logits.square().mean())

    pair = Pair("llama", kernel_device)
    assert [pair.step(), pair.step(run=with_logits), pair.step()] == [0, 2, 0]


def test_a_gradient_at_padding_never_reaches_a_hook_in_two_parts(kernel_device):
    pair = Pair("llama", kernel_device)
    assert [pair.step(), pair.step()] == [0, 2]
    pair.fused.model.embed_tokens.weight.register_hook(lambda gradient: gradient.clamp(-1, 1))
    output = pair.fused(**real_batch("right", kernel_device))
    with pytest.raises(RuntimeError, match="in two parts"):
        (output.loss + output.logits.square().mean()).backward()


@pytest.mark.parametrize("is_view", [False, True])
def test_a_write_to_selected_tokens(kernel_device, is_view):
    def read(hidden, real):
        part = hidden[:, 0] if is_view else last_tokens(hidden, real)
        part *= 2
        return part + hidden[:, 1]

    pair = Pair(Pooling("llama", kernel_device, read), kernel_device)
    assert [pair.step(run=without_gradients) for _ in range(2)] == [0, 0 if is_view else 2]


def test_padding_is_never_computed_from_later_weights(kernel_device):
    pair, batch = Pair("llama", kernel_device), real_batch("right", kernel_device)
    pair.step()
    logits = pair.fused(**batch).logits
    pair.fused.model.layers[0].mlp.up_proj.weight.data.mul_(2)
    with pytest.raises(RuntimeError, match="has changed since"):
        logits.detach()


def test_evaluation_gets_real_logits(kernel_device):
    def evaluated(model, batch):
        with torch.no_grad():
            output = model.eval()(**batch)
        assert type(output.logits) is torch.Tensor
        model.train()
        return {"loss": output.loss, "logits": output.logits}

    pair = Pair("llama", kernel_device)
    assert [pair.step(run=run) for run in (outcome, evaluated, evaluated, outcome)] == [0, 0, 0, 2]


def test_hidden_states_and_their_gradients(kernel_device):
    def of_states(model, batch):
        output = model(**batch, output_hidden_states=True)
        (grad,) = torch.autograd.grad(output.loss, output.hidden_states[1])
        return {"loss": output.loss, "states": torch.stack(output.hidden_states), "grad": grad}

    pair = Pair("llama", kernel_device)
    found = [pair.step(run=run) for run in (outcome, of_states, of_states, outcome, outcome)]
    assert found[:3] == [0, 0, 0] and found[4] == 2


@pytest.mark.parametrize(("form", "unpad"), [("right", None), ("right", True), ("packed", None)])
def test_router_losses(kernel_device, form, unpad):
    def with_routers(model, batch):
        output = model(**batch)
        real = batch.get("attention_mask", torch.ones_like(batch["labels"])).flatten()
        logits = torch.stack(output.router_logits) * real[:, None]
        return {**gradients(model, output.loss), "routers": logits.detach()}

    pair = Pair("mixtral", kernel_device, changes={"router_aux_loss_coef": 1.0}, unpad=unpad)
    packed = [pair.step(form, run=with_routers) for _ in range(2)][1]
    assert packed == (0 if (form, unpad) == ("right", None) else 2)


@pytest.mark.parametrize("where", ["layers.1", "layers.1.mlp", "norm"])
def test_a_later_hook_sees_the_padded_batch(kernel_device, where):
    pair = Pair("llama", kernel_device)
    assert [pair.step(), pair.step()] == [0, 2]
    mixed = lambda module, args, y: y + y.mean(1, keepdim=True)  # noqa: E731
    pair.each(lambda model: model.model.get_submodule(where).register_forward_hook(mixed))
    assert [pair.step(), pair.step()][1] == 0


def test_a_mask_with_a_hole_or_a_pattern_of_its_own(kernel_device):
    pair = Pair("llama", kernel_device)
    holed = real_batch("right", kernel_device)["attention_mask"]
    holed[0, 3] = 0
    prefix = torch.ones(3, 1, 9, 9, dtype=torch.bool, device=kernel_device).tril()
    prefix[..., :3] = True
    assert [pair.step(attention_mask=mask) for mask in (holed, holed, prefix, prefix)] == [0] * 4
    assert pair.declined("more than padding")


def test_a_promise_gives_zeros(kernel_device):
    masked = lambda hidden, real: (hidden * real[..., None]).sum(1)  # noqa: E731
    pair = Pair(Pooling("bert", kernel_device, masked), kernel_device, unpad=True)
    assert [pair.step(run=pooled) for _ in range(2)] == [0, 2]
    batch = real_batch("right", kernel_device)
    for _ in range(2):
        hidden = pair.fused.backbone(batch["input_ids"], batch["attention_mask"])[0]
        hidden[:, 0].sum().backward()
    assert not hidden[batch["attention_mask"] == 0].any()


def test_a_promise_that_is_broken_from_the_start_is_declined(kernel_device):
    pair = Pair(Pooling("bert", kernel_device, OTHER_READS["mean"]), kernel_device, unpad=True)
    assert [pair.step(run=pooled) for _ in range(3)] == [0] * 3 and pair.declined("despite")


@pytest.mark.parametrize("kernel_device", ["emulated"], indirect=True)
@pytest.mark.emulated
def test_a_promise_that_is_broken_later_raises(kernel_device):
    pair = Pair(Pooling("bert", kernel_device, last_tokens), kernel_device, unpad=True)
    pair.step(run=pooled)
    pair.fused.read = lambda hidden, real: hidden.mean(1) * torch.inf
    pooled(pair.fused, real_batch("right", kernel_device))  # A loss scale's overflow is no breach.
    pair.fused.read = OTHER_READS["mean"]
    with pytest.raises(RuntimeError, match="gradients at padding"):
        pair.step(run=pooled)


def test_adapters_switched_off_and_on(kernel_device):
    peft = pytest.importorskip("peft")
    adapters = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    pair = Pair(peft.get_peft_model(build("qwen3", kernel_device), adapters), kernel_device)

    def as_reference(model, batch):
        with model.disable_adapter():
            loss = model(**batch).loss.detach()
        return {"loss": loss, "again": loss}

    found = [pair.step(run=run) for _ in range(3) for run in (outcome, as_reference)]
    assert found[-2:] == [2, 2]


@pytest.mark.parametrize("form", FORMS)
def test_bf16_is_as_close_to_fp32_as_the_plain_model_is(cuda, form):
    pair = Pair(build("gemma3_text", cuda, max_position_embeddings=512).bfloat16(), cuda)
    batch = real_batch(form, cuda, (300, 41, 170))
    if form == "left":  # What a query without keys gets differs among PyTorch's own kernels.
        batch["labels"][:, 1:][batch["attention_mask"][:, :-1] == 0] = -100
    exact = outcome(copy.deepcopy(pair.plain).float(), batch)

    def error(found):
        return sum((found[key].float() - exact[key]).square().sum() for key in exact).sqrt()

    errors = [error(outcome(model, batch)) for model in (pair.plain, pair.fused, pair.fused)]
    assert pair.fused_calls("unpad") == 2 and errors[2] <= 2 * errors[0]


def test_it_is_off_unless_asked_for(kernel_device):
    for options in ({"loss": None}, {"unpad": False}, {"exclude": ["unpad"]}):
        pair = Pair("llama", kernel_device, **options)
        assert [pair.step(), pair.step()] == [0, 0]
    model, batch = build("llama", kernel_device), real_batch("right", kernel_device)
    expected = outcome(model, batch)
    assert "does nothing here" in str(apex.fuse(model.lm_head, unpad=True))
    assert_alike(outcome(model, batch), expected)


def test_the_first_layer_is_pruned_after_fusing(kernel_device):
    pair = Pair("llama", kernel_device, changes={"num_hidden_layers": 3})
    pair.each(lambda model: model.model.layers.__delitem__(0))
    gc.collect()
    for _ in range(2):
        pair.step()


@pytest.mark.parametrize("through", ["packing", "memory"])
def test_a_layer_writes_to_a_dict_that_it_is_given(kernel_device, monkeypatch, through):
    model = build("llama", kernel_device)

    class Layer(type(model.model.layers[0])):
        def forward(self, hidden_states, attention_mask=None, extra=None, **more):
            y = super().forward(hidden_states, attention_mask, **more)
            extra[self.self_attn.layer_idx] = y.square().mean()
            return y

    for layer in model.model.layers:
        layer.__class__ = Layer
    if through == "memory":
        replaying.Card(monkeypatch)
        model.gradient_checkpointing_enable({"use_reentrant": False})

    def run(model, batch):
        extra = {}
        return gradients(model, model(**batch, extra=extra).loss + sum(extra.values()))

    Pair(model, kernel_device, loss=through == "packing" or None).step(run=run)


@pytest.mark.parametrize("name", ["llama", "gemma"])
def test_like_layers_with_adapters_share_one_proof(kernel_device, monkeypatch, name):
    peft = pytest.importorskip("peft")
    monkeypatch.setattr("apex._models.tower.packing.proofs._MOST_PROOFS", 2)  # The first differs.
    model = peft.get_peft_model(
        build(name, kernel_device, num_hidden_layers=4),
        peft.LoraConfig(target_modules="all-linear"),
    )
    pair = Pair(model, kernel_device)
    assert [pair.step(), pair.step()] == [0, 4]


@pytest.mark.parametrize("is_late", [False, True])
def test_a_call_of_a_layers_own_sees_the_padded_batch(kernel_device, is_late, monkeypatch):
    model = build("llama", kernel_device)
    kind = type(model.model.layers[0])
    plain = kind.__call__

    @functools.wraps(plain)
    def smeared(layer, x, *args, **kwargs):
        return plain(layer, x + x.cumsum(1), *args, **kwargs)

    early = is_late and Pair(model, kernel_device)
    monkeypatch.setattr(kind, "__call__", smeared)
    pair = early or Pair(model, kernel_device)
    assert pair.step() + pair.step() == 0 and (is_late or pair.declined("__call__"))
