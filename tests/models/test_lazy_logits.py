"""Whatever a model does with its logits, `loss=True` gives the plain loss and gradients."""

import copy
import io
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import apex
from apex._core.compat import TORCH_VERSION, subclasses
from apex._models.head import lazy_logits
from apex.contrib import xentropy

pytestmark = pytest.mark.skipif(not subclasses.HAS_WRAPPERS, reason="needs PyTorch 2.1")
CLASSES = 24


def plain(logits, labels, **options):
    return functional.cross_entropy(logits.reshape(-1, CLASSES), labels.reshape(-1), **options)


class Model(nn.Module):
    """The least that `loss=True` asks of a model. Its head is tied, and has a bias."""

    def __init__(self, loss=plain):
        super().__init__()
        self.embedding, self.head, self.loss = nn.Embedding(CLASSES, 8), nn.Linear(8, CLASSES), loss
        self.head.weight = self.embedding.weight

    def get_output_embeddings(self):
        return self.head

    def forward(self, tokens, labels=None):
        logits = self.head(self.embedding(tokens).sin())
        return None if labels is None else self.loss(logits, labels), logits


def batch(device, length=100):
    tokens, labels = torch.randint(CLASSES, (2, 3, length), device=device)
    labels[:, length // 3 :] = -100
    return tokens, labels


def twins(device, loss=plain):
    model = Model(loss).to(device)
    twin = copy.deepcopy(model)
    return model, twin, apex.fuse(model, loss=True)


def step(model, tokens, labels):
    loss = model(tokens, labels=labels.clone())[0]
    return loss, *torch.autograd.grad(loss.sum(), list(model.parameters()))


@pytest.fixture
def fused_calls(monkeypatch):
    """The options of each fused loss."""
    calls = []

    def spy(*args, **options):
        calls.append(options)
        return xentropy.fused_linear_cross_entropy(*args, **options)

    public, name = lazy_logits.public, lazy_logits.FUSED_LOSS
    monkeypatch.setattr(lazy_logits, "public", lambda n: spy if n == name else public(n))
    return calls


def shifted(z, y):
    return plain(z.float(), functional.pad(y, (0, 1), value=-100)[..., 1:].contiguous())


def changed_labels(z, y):
    y[:, -60:] = 1
    return plain(z, y)


# Each with whether the count of the labels bounds that of the targets.
FUSED = {
    "shifted labels": (shifted, True),
    "shifted logits": (lambda z, y: plain(z[..., :-1, :].contiguous(), y[:, 1:]), True),
    "scale and cap": (lambda z, y: plain(torch.tanh(z * 3 / 2.0) * -1.5 / 0.5, y), True),
    "options": (lambda z, y: plain(z, y, reduction="none", label_smoothing=0.1), True),
    "weights": (lambda z, y: plain(z, y, weight=torch.arange(24.0, device=y.device)), True),
    "two losses": (lambda z, y: plain(z, y) + plain(z[:2] * 2, y[:2]), True),
    "checkpointed": (lambda z, y: checkpoint(plain, z.tanh(), y, use_reentrant=False), True),
    "other labels": (lambda z, y: plain(z, y.clamp(min=0)), False),
    "changed labels": (changed_labels, False),
    "padded labels": (lambda z, y: plain(z, functional.pad(y[:, :30], (0, 70))), False),
}


@pytest.mark.parametrize("name", FUSED)
def test_known_steps_build_no_logits(device, name, fused_calls):
    loss, bounded = FUSED[name]
    model, twin, report = twins(device, loss)
    tokens, labels = batch(device)
    torch.testing.assert_close(step(model, tokens, labels), step(twin, tokens, labels))
    most = fused_calls[0]["max_targets"]
    assert most in ((96, 99) if bounded else (None,))  # A shift drops each row's first label.
    assert report.swapped == {"": "loss without logits"} and not report.left_alone


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, dy):
        return dy / 2


def hooked(z, y):
    z.register_hook(lambda grad: grad * 3)
    return plain(z, y)


def masked(z, y):
    doubled = z * 2
    z[..., 3] = -5.0
    return plain(z, y) + plain(doubled, y)


def changed_through_a_view(z, y):
    rows = z.view(-1, CLASSES)
    z.transpose(0, 1)[4:].mul_(3)
    return plain(rows, y)


def scaled_unseen(z, y):
    z.data.mul_(2)
    return plain(z, y)


UNKNOWN = {
    "sum": lambda z, y: plain(z + torch.arange(CLASSES, device=y.device), y),
    "tensor factor": lambda z, y: plain(z * y[0, :CLASSES], y),
    "two caps": lambda z, y: plain(z.tanh().tanh(), y),
    "fewer classes": lambda z, y: functional.cross_entropy(z[0, :, :5], y[0].clamp(max=4)),
    "classes second": lambda z, y: functional.cross_entropy(z.transpose(1, 2), y),
    "soft targets": lambda z, y: functional.cross_entropy(z[:1].view(-1, CLASSES), z[1].softmax(1)),
    "z loss": lambda z, y: plain(z.tanh(), y) + z.logsumexp(-1).square().mean(),
    "fp64": lambda z, y: plain(z.double(), y),
    "detached": lambda z, y: plain(z.detach(), y) + plain(z, y),
    "own Function": lambda z, y: plain(Halved.apply(z), y),
    "as a list": lambda z, y: plain(z, y) * z.tolist()[0][0][0],
    "hook": hooked,
    "in place": masked,
    "in place through a view": changed_through_a_view,
    "in place through data": scaled_unseen,
}


@pytest.mark.parametrize("name", UNKNOWN)
def test_any_other_step_gets_real_logits(real_device, name, request):
    request.applymarker(pytest.mark.no_launch)
    model, twin, report = twins(real_device, UNKNOWN[name])
    tokens, labels = batch(real_device)
    with pytest.warns(apex.FallbackWarning, match="needs the logits for"):
        torch.testing.assert_close(step(model, tokens, labels), step(twin, tokens, labels))
    assert "needs the logits" in report.left_alone[""]


@pytest.mark.parametrize("autocast", [False, True])
def test_the_loss_keeps_its_dtype(device, autocast):
    model, twin, _ = twins(device)
    tokens, labels = batch(device)
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        found = [step(m if autocast else m.bfloat16(), tokens, labels) for m in (model, twin)]
    torch.testing.assert_close(*found, rtol=0.03, atol=0.004)


def test_returned_logits_are_built_on_demand_until_backward(device):
    model, twin, _ = twins(device)
    tokens, labels = batch(device)
    found = []
    for each in (model, twin):
        loss, logits = each(tokens, labels=labels)
        (loss + logits.float().square().mean()).backward()
        found.append([logits.detach(), each.head.weight.grad, each.head.bias.grad])
    torch.testing.assert_close(*found)
    loss, logits = model(tokens, labels)
    loss.backward()
    assert "LazyLogits" in repr(logits) and logits.shape == (3, 100, CLASSES)
    with pytest.raises(RuntimeError, match="Use them before backward"):
        logits.argmax(-1)


@pytest.mark.parametrize("write", ["fused optimizer", "data"])
def test_logits_never_come_from_later_weights(real_device, write):
    if write != "data" and real_device.type == "cpu" and TORCH_VERSION < (2, 4):
        pytest.skip("this PyTorch has no fused AdamW for the CPU")
    model, _, _ = twins(real_device)
    tokens, labels = batch(real_device)
    model(tokens, labels)[0].backward()
    kept = model(tokens, labels)[1]
    if write == "data":
        model.head.weight.data[5] += 1
    else:
        torch.optim.AdamW(model.parameters(), lr=0.1, fused=True).step()
    with pytest.raises(RuntimeError, match="their weights may have changed"):
        kept.detach()


def test_a_later_loss_never_comes_from_later_weights(host_device):
    model, _, _ = twins(host_device)
    tokens, labels = batch(host_device)
    kept = model(tokens, labels)[1]
    model.head.weight.data[5] += 1
    with pytest.raises(Exception, match="rows changed before its loss"):
        plain(kept, labels)


@pytest.mark.parametrize(
    "watch",
    [
        lambda loss, logits: logits.register_hook(lambda grad: 2 * grad),
        lambda loss, logits: logits.retain_grad(),
        lambda loss, logits: torch.autograd.grad(loss + logits.sum(), logits),
    ],
    ids=["hook", "retain_grad", "grad"],
)
def test_a_gradient_that_would_pass_the_logits_by_is_refused(device, watch):
    with pytest.raises(RuntimeError, match="would not see its gradient"):
        watch(*twins(device)[0](*batch(device)))


@pytest.mark.parametrize("backward", [False, True])
def test_a_step_leaves_nothing_behind(backward):
    model, _, _ = twins("cpu", FUSED["scale and cap"][0])
    tokens, labels = batch("cpu")
    loss, logits = model(tokens, labels=labels)
    hidden = weakref.ref(logits.head.layer[0])
    del logits
    if backward:  # Programs often keep their losses.
        loss.backward()
    else:
        del loss
    assert hidden() is None


def test_other_calls_get_real_logits(fused_calls):
    model, _, _ = twins("cpu")
    tokens, labels = batch("cpu")
    with torch.no_grad():
        found = [model(tokens, labels)]
    found += [model(tokens), model.eval()(tokens, labels)]
    assert not fused_calls and all(type(logits) is torch.Tensor for _, logits in found)


def test_copies_and_pickles(fused_calls):
    model, twin, _ = twins("cpu")
    tokens, labels = batch("cpu")
    expected, file = step(twin, tokens, labels), io.BytesIO()
    torch.testing.assert_close(step(model, tokens, labels), expected)
    torch.testing.assert_close(step(copy.deepcopy(model), tokens, labels), expected)
    torch.save(model, file)
    assert b"apex" not in file.getvalue() and len(fused_calls) == 2
    assert apex.fuse(model, loss=True).swapped == {"": "loss without logits"}


def test_a_failing_call_leaves_the_head_as_it_was():
    model, _, _ = twins("cpu")
    tokens, labels = batch("cpu")
    with pytest.raises(RuntimeError, match="target must be"):
        model(tokens, labels=labels[:2])
    assert "forward" not in vars(model.head)


def test_the_report_says_why_a_loss_is_left_alone():
    model, twin, report = twins("cpu")
    for each in (model, twin):
        each.head.register_forward_hook(lambda module, args, logits: logits + 1)
    assert "its head has a hook" in apex.fuse(twin, loss=True).left_alone[""]
    tokens, labels = batch("cpu")
    with pytest.warns(apex.FallbackWarning, match="its head has a hook"):
        torch.testing.assert_close(step(model, tokens, labels), step(twin, tokens, labels))
    assert "its head has a hook" in report.left_alone[""]
    model, _, report = twins("cpu")
    model.get_output_embeddings = lambda: nn.Linear(8, CLASSES)
    with pytest.warns(apex.FallbackWarning, match="its head was not called"):
        step(model, tokens, labels)
    assert "no module takes `labels`" in str(apex.fuse(nn.Linear(2, 2), loss=True))


@pytest.mark.parametrize("part", ["model", "loss"])
def test_compiling_on_top(part):
    model, twin, _ = twins("cpu", shifted)
    tokens, labels = batch("cpu")
    torch.compiler.reset()
    if part == "model":
        model = torch.compile(model, backend="aot_eager", fullgraph=True)
    else:
        model.loss = torch.compile(shifted, backend="aot_eager")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", apex.FallbackWarning)
        torch.testing.assert_close(step(model, tokens, labels), step(twin, tokens, labels))


def test_a_cuda_graph_serves_any_number_of_targets(cuda):
    model, twin, _ = twins(cuda)
    tokens, labels = batch(cuda)
    step(model, tokens, labels)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = step(model, tokens, labels)
    labels.clamp_(min=0)
    graph.replay()
    torch.testing.assert_close(found, step(twin, tokens, labels))
