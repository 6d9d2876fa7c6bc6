"""The GPT of `gpt.py`, built from apex-kernels."""

from __future__ import annotations

from gpt import GPT, Config, Parts
from torch import Tensor

import apex
from apex.contrib.xentropy import SoftmaxCrossEntropyLoss, fused_linear_cross_entropy
from apex.normalization import FusedLayerNorm


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return SoftmaxCrossEntropyLoss.apply(logits, targets, 0.0, -100, True).mean()


# `GPT(config, APEX_PARTS)` uses only names that NVIDIA Apex has too.
APEX_PARTS = Parts(norm=FusedLayerNorm, cross_entropy=cross_entropy)
if hasattr(apex, "fused_dense"):  # An install beside CUDA 11.3 or older leaves this family out.
    APEX_PARTS = APEX_PARTS._replace(
        linear=apex.fused_dense.FusedDense, mlp=apex.fused_dense.FusedDenseGeluDense
    )


class FusedGPT(GPT):
    """Also adds each residual inside the next norm, and never holds all the logits."""

    def __init__(self, config: Config) -> None:
        super().__init__(config, APEX_PARTS)

    def forward(self, batch: Tensor) -> Tensor:
        stream = self.embed(batch[:, :-1])
        norms = [block.attention_norm for block in self.blocks] + [self.norm]
        x = norms[0](stream)
        for block, next_norm in zip(self.blocks, norms[1:]):
            x, stream = block.mlp_norm(block.attention(x), stream)
            x, stream = next_norm(block.mlp(x), stream)
        return fused_linear_cross_entropy(x, self.tokens.weight, batch[:, 1:])
