"""The classic loop on a real network."""

import math

import pytest
import torch
from torch.nn import functional

from apex import amp
from tests.amp.loops import assert_same, backward

CLASSES, STEPS, PLANTED = 10, 80, 60


def train(device, level):
    """Tells noisy copies of ten patterns apart. Returns the losses, and the skipped steps."""
    torch.manual_seed(0)
    models = pytest.importorskip("torchvision.models")
    model = models.resnet50(num_classes=CLASSES, zero_init_residual=True).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.002, momentum=0.9)
    amp.initialize(model, optimizer, opt_level=level, max_loss_scale=2.0**12, verbosity=0)
    patterns = functional.interpolate(torch.randn(CLASSES, 3, 8, 8, device=device), size=64)
    losses, skipped = [], []
    for step in range(STEPS):
        labels = torch.randint(CLASSES, (64,), device=device)
        images = patterns[labels] + 2 * torch.randn(64, 3, 64, 64, device=device)
        loss = functional.cross_entropy(model(images), labels)
        before = [param.detach().clone() for param in model.parameters()]
        optimizer.zero_grad()
        if step == PLANTED and level != "O0":
            hook = model.layer2[1].conv2.weight.register_hook(lambda grad: grad + math.inf)
            backward(loss, optimizer)
            hook.remove()
        else:
            backward(loss, optimizer)
        optimizer.step()
        losses.append(loss.item())
        if torch.equal(model.fc.weight, before[-2]):
            assert_same(list(model.parameters()), before)
            skipped.append(step)
    return torch.tensor(losses).view(-1, 10).mean(1), skipped


def test_resnet50_converges_like_fp32_and_skips_a_planted_overflow(cuda):
    expected, _ = train(cuda, "O0")
    print("O0", expected)
    assert expected[-1] < expected[0] / 10
    for level in ("O1", "O2"):
        losses, skipped = train(cuda, level)
        print(level, losses)
        assert skipped == [PLANTED] and amp.state_dict()["loss_scaler0"]["loss_scale"] == 2**11
        torch.testing.assert_close(losses, expected, rtol=0.1, atol=0.02)
