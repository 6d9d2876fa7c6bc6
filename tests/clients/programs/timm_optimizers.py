"""timm's optimizer factory: each fused name, beside timm's own version of the same rule."""

import timm.optim
import torch

from tests.clients.programs.common import class_of, flat

# name: (timm's own name, options for both, options that make Apex's rule the same as timm's)
RULES = {
    "fusedadamw": ("adamw", {"weight_decay": 0.1, "eps": 1e-4}, {}),
    "fusedsgd": ("sgd", {"weight_decay": 0.1}, {}),
    "fusedlamb": ("lamb", {"weight_decay": 0.1, "eps": 1e-4}, {}),
    "fusednovograd": (
        "novograd",
        {"weight_decay": 0.1, "betas": (0.95, 0.98), "grad_averaging": False},
        {"bias_correction": False, "reg_inside_moment": True},
    ),
}


def main(device, folder, with_apex):
    values, classes = {}, []
    for name, (own_name, shared, apex_only) in RULES.items():
        model = timm.layers.Mlp(16, 32).to(device)
        options = {**shared, **apex_only} if with_apex else shared
        optimizer = timm.optim.create_optimizer_v2(
            model, name if with_apex else own_name, lr=1e-2, **options
        )
        for batch in torch.randn(5, 8, 16).to(device):
            optimizer.zero_grad()
            model(batch).square().sum().backward()
            optimizer.step()
        values[name] = flat(model.parameters())
        classes.append(class_of(optimizer))
    return {"values": values, "classes": classes}
