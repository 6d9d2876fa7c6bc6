"""Dropout joins its sum and norm, and a norm adds the gradient that goes around it."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import apex
from apex._models.rules import dropout
from apex.normalization import add_branch, normalize, normalize_and_pass
from tests.models import layers
from tests.models.architectures import assert_alike, batch_for, build, outcome
from tests.models.layers import WIDTH


@pytest.fixture(autouse=True)
def small_sums_take_kernels(monkeypatch):
    monkeypatch.setattr(dropout, "LEAST_WITHOUT_NORM", 0)


def our_masks(x, p=0.5, training=True, inplace=False):
    return add_branch(x, torch.zeros_like(x), dropout=p) if training and p else x


class Tail(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.dropout = nn.Linear(WIDTH, WIDTH), nn.Dropout(0.3)

    def forward(self, x):
        y = self.inner(x).sin()
        y = self.dropout(y)
        return y, x


class Decorated(Tail):
    forward = layers.doubled(Tail.forward)  # It repeats the tuple.


class Functional(Tail):
    def __init__(self):
        super().__init__()
        self.norm, self.dropout_rate, self.tail = nn.LayerNorm(WIDTH), 0.2, Tail()

    def forward(self, x):
        h = nn.functional.dropout(self.inner(x), p=self.dropout_rate, training=self.training)
        h = x + h
        h = self.norm(h)
        return h + self.dropout(x.sin())


class Asking(Functional):
    def forward(self, x):
        h, *_ = self.tail(x)
        return self.norm(h + x)


class AskingDecorated(Asking):
    def __init__(self):
        super().__init__()
        self.tail = Decorated()


class Reusing(Functional):
    def forward(self, x):
        h = self.dropout(self.inner(x))
        return self.norm(h + x) * h


class Viewing(Functional):
    def forward(self, x):
        x = x.transpose(0, 1)
        x = x + self.dropout(self.inner(x))
        return x.transpose(0, 1).view(-1, WIDTH)


def step(module, x, run=lambda module, x: module(x)):
    torch.manual_seed(1)
    module.zero_grad()
    x = x.clone().requires_grad_()
    y = run(module, x)
    y.sin().sum().backward()
    return {"loss": y, "x": x.grad, **{name: p.grad for name, p in module.named_parameters()}}


@pytest.mark.no_launch
@pytest.mark.parametrize(
    ("kind", "calls"),
    [(Functional, 2), (Asking, 1), (AskingDecorated, 0), (Reusing, 0), (Viewing, 0)],
)
def test_spellings(kernel_device, monkeypatch, kind, calls):
    plain, x = kind().to(kernel_device), torch.randn(3, 5, WIDTH, device=kernel_device)
    fused = copy.deepcopy(plain)
    report, found = apex.fuse(fused), step(fused, x)
    assert report.calls("dropout").fused == calls
    for reentrant in (False, True):
        again = step(fused, x, lambda *args, r=reentrant: checkpoint(*args, use_reentrant=r))
        assert_alike(again, found, 1e-6)
    assert_alike(step(copy.deepcopy(fused).eval(), x), step(copy.deepcopy(plain).eval(), x))
    monkeypatch.setattr(functional, "dropout", our_masks if calls else functional.dropout)
    assert_alike(found, step(plain, x))


@pytest.mark.parametrize("hooked", ["tail", "tail.dropout", "norm"])
def test_a_hook_sees_the_dropout_and_changes_no_mask(kernel_device, hooked):
    """Reentrant checkpointing would not notice if its second pass drew another."""
    module, seen = Asking().to(kernel_device), []
    x = torch.randn(30, WIDTH, device=kernel_device)
    apex.fuse(module)

    def run(module, x):
        with module.get_submodule(hooked).register_forward_hook(lambda _, args, y: seen.append(y)):
            return checkpoint(module, x, use_reentrant=True)

    assert_alike(step(module, x, run), step(module, x))
    zeros = ((seen[0][0] if hooked == "tail" else seen[0]) == 0).float().mean().item()
    assert zeros == pytest.approx(0.3 * (hooked != "norm"), abs=0.05)


def test_exclusion_keeps_pytorchs_masks(kernel_device):
    plain, x = Asking().to(kernel_device), torch.randn(3, WIDTH, device=kernel_device)
    fused = copy.deepcopy(plain)
    apex.fuse(fused, exclude=["dropout"])
    assert_alike(step(fused, x), step(plain, x))


@pytest.mark.parametrize(
    ("name", "rate"),
    [("bert", "hidden_dropout_prob"), ("gpt2", "resid_pdrop"), ("vit", "hidden_dropout_prob")],
)
def test_architectures(kernel_device, monkeypatch, name, rate):
    plain, batch = build(name, kernel_device, **{rate: 0.2}), batch_for(name, kernel_device)
    for path, module in plain.named_modules():
        if path.endswith("embeddings.dropout"):
            module.p = 0.0
    fused = copy.deepcopy(plain)
    report = apex.fuse(fused)
    torch.manual_seed(1)
    found = outcome(fused, batch)
    assert report.calls("dropout") == (2 * plain.config.num_hidden_layers, {})
    monkeypatch.setattr(functional, "dropout", our_masks)
    torch.manual_seed(1)
    assert_alike(found, outcome(plain, batch))


def test_whispers_sums_on_both_sides_of_a_branch(kernel_device, monkeypatch):
    whisper = pytest.importorskip("transformers.models.whisper.modeling_whisper")
    sizes = {"d_model": WIDTH, "decoder_attention_heads": 2, "decoder_ffn_dim": WIDTH}
    config = whisper.WhisperConfig(**sizes, dropout=0.2, attn_implementation="sdpa")
    plain = whisper.WhisperDecoderLayer(config, 0).to(kernel_device)
    fused, x = copy.deepcopy(plain), torch.randn(2, 5, WIDTH, device=kernel_device)
    report = apex.fuse(fused)

    def run(layer, x):
        y = layer(x, encoder_hidden_states=x.cos())
        return y[0] if isinstance(y, tuple) else y

    found = step(fused, x, run)
    assert report.calls("dropout") == (3, {})
    monkeypatch.setattr(functional, "dropout", our_masks)
    assert_alike(found, step(plain, x, run))


class PreNorm(layers.Block):
    def forward(self, x):
        around = x
        x = self.norm(x)
        return around + self.inner(x)


class Nested(layers.Block):
    def forward(self, x):
        x = x + self.inner(self.norm(x))
        return x


class Detaching(layers.Block):
    def forward(self, x):
        y = self.norm(x)
        return x + self.inner(y).detach()


class Showing(layers.Block):
    def forward(self, x):
        y = self.norm(x)
        self.shown = x
        return x + self.inner(y)


@pytest.mark.parametrize(
    ("kind", "calls"), [(PreNorm, 1), (Nested, 1), (Detaching, 1), (Showing, 0)]
)
def test_the_gradient_around_a_norm(kernel_device, kind, calls):
    plain, x = kind().to(kernel_device), torch.randn(3, WIDTH, device=kernel_device)
    fused = copy.deepcopy(plain)
    report = apex.fuse(fused)
    assert_alike(step(fused, x), step(plain, x))
    assert report.calls("residual gradient").fused == calls


def test_hidden_states_get_their_whole_gradients(kernel_device):
    plain, batch, found = build("llama", kernel_device), batch_for("llama", kernel_device), []
    fused = copy.deepcopy(plain)
    report = apex.fuse(fused)
    for model in (fused, plain):
        output = model(**batch, output_hidden_states=True)
        found.append(
            [*output.hidden_states, *torch.autograd.grad(output.loss, output.hidden_states)]
        )
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-4)
    assert report.calls("residual gradient").fused == plain.config.num_hidden_layers


@pytest.mark.parametrize("offset", [0, 1])
def test_passing_the_input_on_has_second_derivatives(device, offset):
    x = torch.randn(3 * WIDTH + 1, device=device, requires_grad=True)
    weight, found = torch.randn(WIDTH, device=device, requires_grad=True), []
    for function in (normalize_and_pass, lambda x, weight: (normalize(x, weight), x)):
        y, same = function(x[offset:][: 3 * WIDTH].view(3, WIDTH), weight)
        loss = (y + same).sin().sum()
        first = torch.autograd.grad(loss, (x, weight), retain_graph=True)
        (again,) = torch.autograd.grad(loss, x, create_graph=True)
        found.append([y, same, *first, *torch.autograd.grad(again.square().sum(), (x, weight))])
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-3)
