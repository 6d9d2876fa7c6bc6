"""Batches as people make them, and a check of a fused model against its plain twin."""

import copy

import pytest
import torch

import apex
from apex._core.compat import TORCH_VERSION
from tests.models.architectures import VOCABULARY, assert_alike, build, outcome

needs_packing = pytest.mark.skipif(TORCH_VERSION < (2, 8), reason="packing needs PyTorch 2.8")
FORMS = ("right", "left", "packed")


def real_batch(form, device, lengths=(9, 4, 6)):
    sizes = torch.tensor(lengths)
    generator = torch.Generator().manual_seed(sum(lengths))
    at = torch.arange(max(lengths)).expand(len(lengths), -1)
    real = (at.flip(1) if form == "left" else at) < sizes[:, None]
    tokens = torch.randint(3, VOCABULARY, at.shape, generator=generator) * real
    labels = tokens.where(real, -100)
    if form == "packed":
        batch = {"input_ids": tokens[real], "position_ids": at[real], "labels": labels[real]}
        return {name: tensor[None].to(device) for name, tensor in batch.items()}
    batch = {"input_ids": tokens, "attention_mask": real.long(), "labels": labels}
    return {name: tensor.to(device) for name, tensor in batch.items()}


def for_flash(model):
    """On a GPU, only flash attention runs windows and shared prompts in a graph, in 16 bits."""
    return model.half() if next(model.parameters()).is_cuda else model


class Pair:
    """`options` are those of `apex.fuse`."""

    def __init__(self, model, device, checkpoints=False, changes=None, **options):
        self.plain = build(model, device, **changes or {}) if isinstance(model, str) else model
        self.device, self.fused = device, copy.deepcopy(self.plain)
        if checkpoints:
            self.fused.gradient_checkpointing_enable({"use_reentrant": False})
        self.report = apex.fuse(self.fused, **{"loss": True, **options})

    def each(self, change):
        for model in (self.plain, self.fused):
            change(model)

    def step(self, form="right", lengths=(9, 4, 6), run=outcome, rule="unpad", share=None, **more):
        """Compares what `run` gives, and returns how many calls `rule` ran fused."""
        batch, before = {**real_batch(form, self.device, lengths), **more}, self.fused_calls(rule)
        share = share or (2e-2 if next(self.plain.parameters()).element_size() == 2 else 2e-4)
        assert_alike(run(self.fused, batch), run(self.plain, batch), share)
        return self.fused_calls(rule) - before

    def fused_calls(self, rule):
        return self.report.calls(rule).fused

    def declined(self, text, rule="unpad"):
        return any(text in reason for reason in self.report.calls(rule).declined)
