"""What both kinds of multi-head attention share. Tensors are [positions, batch, width]."""

from __future__ import annotations

import math
from typing import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from apex._attention.dot_product import as_bias, attend
from apex._attention.norm import layer_norm
from apex._core.checks import check_floating, refuse


def project(
    x: Tensor, weight: Tensor, bias: Tensor | None, heads: int, parts: int = 1
) -> Sequence[Tensor]:
    """Each part as [batch, heads, positions, d]. The weight's rows are ordered (head, part, d)."""
    check_floating("the input", x, "positions", "batch", "width")
    if x.shape[2] != weight.shape[-1]:
        refuse("the input", f"of width {weight.shape[-1]}", x)
    if heads < 1 or len(weight) % (heads * parts):
        raise RuntimeError(f"heads must divide the width {len(weight) // parts}, got {heads}")
    y = functional.linear(x, weight, bias).unflatten(2, (heads, parts, -1))
    return [part.permute(1, 2, 0, 3) for part in (y.unbind(3) if parts > 1 else [y.squeeze(3)])]


def attend_and_project(
    qkv: Sequence[Tensor],
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    use_time_mask: bool,
    additive: bool,
    p: float,
) -> Tensor:
    q, k, v = qkv
    if len(q) != len(k):
        raise RuntimeError(f"query and key must have one batch size, got {len(q)} and {len(k)}")
    if mask is None:
        y = attend(q, k, v, None, p)
    else:
        shape = (q.shape[2 if use_time_mask else 0], k.shape[2])
        if mask.shape != shape:
            name = "attn_mask" if use_time_mask else "key_padding_mask"
            refuse(name, f"of shape {shape}", mask)
        mask = mask[None, None] if use_time_mask else mask[:, None, None]
        added, hidden = as_bias(mask, additive and not use_time_mask, q.dtype)
        y = torch.where(hidden, q.new_zeros(()), attend(q, k, v, added, p))
    return functional.linear(y.permute(2, 0, 1, 3).flatten(2), weight, bias)


class Multihead(nn.Module):
    """A subclass names its parameters, and projects the inputs."""

    mask_additive = False
    out_proj_weight: Tensor
    out_proj_bias: Tensor | None

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float,
        bias: bool,
        include_norm_add: bool,
        impl: str,
        projections: Mapping[str, int],
    ) -> None:
        """`projections` has each weight's name, and its rows as a multiple of `embed_dim`."""
        super().__init__()
        # Apex asserts these two, and programs may catch that.
        if embed_dim % num_heads:
            raise AssertionError(f"num_heads must divide {embed_dim}, got {num_heads}")
        if impl not in ("fast", "default"):
            raise AssertionError(f"impl must be 'fast' or 'default', got {impl!r}")
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.dropout, self.bias, self.include_norm_add = dropout, bias, include_norm_add
        self.impl, self.scaling = impl, self.head_dim**-0.5
        rows = {name: n * embed_dim for name, n in {**projections, "out_proj_weight": 1}.items()}
        for name, count in rows.items():
            self.register_parameter(name, nn.Parameter(torch.empty(count, embed_dim)))
        for name, count in rows.items():
            vector = nn.Parameter(torch.empty(count)) if bias else None
            self.register_parameter(name.replace("weight", "bias"), vector)
        if include_norm_add and impl == "fast":
            self.lyr_nrm_gamma_weights = nn.Parameter(torch.empty(embed_dim))
            self.lyr_nrm_beta_weights = nn.Parameter(torch.empty(embed_dim))
        elif include_norm_add:
            self.lyr_nrm = nn.LayerNorm(embed_dim)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = math.sqrt(3 / self.embed_dim)
        for name, parameter in self.named_parameters():
            if parameter.dim() == 2:
                nn.init.uniform_(parameter, -bound, bound)
            else:
                nn.init.constant_(parameter, name in ("lyr_nrm_gamma_weights", "lyr_nrm.weight"))

    def _project(self, query: Tensor, key: Tensor) -> Sequence[Tensor]:
        raise NotImplementedError

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = False,
        attn_mask: Tensor | None = None,
        is_training: bool | None = None,
    ) -> tuple[Tensor, None]:
        """Nonzero means hidden in both masks. Dropout follows `is_training`, or else the mode."""
        if key_padding_mask is not None and attn_mask is not None:
            raise AssertionError("give key_padding_mask or attn_mask, but not both")
        is_training = self.training if is_training is None else is_training
        x, p = query, self.dropout if is_training else 0.0
        if self.include_norm_add:
            if self.impl == "fast":
                gain, shift = self.lyr_nrm_gamma_weights, self.lyr_nrm_beta_weights
            else:
                gain, shift = self.lyr_nrm.weight, self.lyr_nrm.bias
            x = layer_norm(query, (self.embed_dim,), gain, shift, 1e-5)
        output = attend_and_project(
            self._project(x, key),
            self.out_proj_weight,
            self.out_proj_bias,
            mask=key_padding_mask if attn_mask is None else attn_mask,
            use_time_mask=attn_mask is not None,
            additive=self.mask_additive,
            p=p,
        )
        return (query + functional.dropout(output, p) if self.include_norm_add else output), None
