"""Attention from a decoder to an encoder."""

from __future__ import annotations

from typing import Sequence

from torch import Tensor

from apex._attention.multihead import Multihead, project


class EncdecMultiheadAttn(Multihead):
    """Takes keys and values from `key`. Rows of `in_proj_weight_kv` are (head, k/v, channel)."""

    in_proj_weight_q: Tensor
    in_proj_weight_kv: Tensor
    in_proj_bias_q: Tensor | None
    in_proj_bias_kv: Tensor | None

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = False,
        include_norm_add: bool = False,
        impl: str = "fast",
    ) -> None:
        projections = {"in_proj_weight_q": 1, "in_proj_weight_kv": 2}
        super().__init__(embed_dim, num_heads, dropout, bias, include_norm_add, impl, projections)

    def _project(self, query: Tensor, key: Tensor) -> Sequence[Tensor]:
        return [
            *project(query, self.in_proj_weight_q, self.in_proj_bias_q, self.num_heads),
            *project(key, self.in_proj_weight_kv, self.in_proj_bias_kv, self.num_heads, 2),
        ]
