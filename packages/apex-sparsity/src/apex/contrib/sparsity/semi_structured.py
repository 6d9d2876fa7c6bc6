"""Hands a pruned model to PyTorch's sparse matrix products."""

from __future__ import annotations

import torch
from torch import Tensor, nn

import apex._sparsity  # noqa: F401


@torch.no_grad()
def to_semi_structured(model: nn.Module) -> list[str]:
    """Compress the weights of pruned `nn.Linear` layers for inference, and return their names.

    A layer stays dense unless it has at most two nonzero weights in every four, and its outputs and
    inputs are multiples of 32 and 64. The others must be fp16 or bf16, and on a GPU.
    """
    if not hasattr(torch.sparse, "to_sparse_semi_structured"):
        raise RuntimeError(f"semi-structured tensors need PyTorch 2.1, got {torch.__version__}")
    layers = {
        name: module
        for name, module in model.named_modules()
        if type(module) is nn.Linear and _is_compressible(module.weight)
    }
    for name, layer in layers.items():
        if not layer.weight.is_cuda or layer.weight.dtype not in (torch.float16, torch.bfloat16):
            raise ValueError(
                f"the weight of {name!r} must be float16 or bfloat16 on a GPU, got "
                f"{layer.weight.dtype} on {layer.weight.device}; call model.cuda().half() first"
            )
    weights = [
        torch.sparse.to_sparse_semi_structured(layer.weight.detach().contiguous())
        for layer in layers.values()
    ]
    for layer, weight in zip(layers.values(), weights):
        layer.weight = nn.Parameter(weight, requires_grad=False)
    return list(layers)


def _is_compressible(weight: Tensor) -> bool:
    if type(weight) is not nn.Parameter or weight.shape[0] % 32 or weight.shape[1] % 64:
        return False
    return bool(((weight != 0).reshape(-1, 4).sum(1) <= 2).all())
