"""Self-attention."""

from __future__ import annotations

from typing import Sequence

from torch import Tensor

from apex._attention.multihead import Multihead, project


class SelfMultiheadAttn(Multihead):
    """Reads only `query`. The rows of `in_proj_weight` are ordered (head, q/k/v, channel).

    Args:
        include_norm_add: Return query + dropout(attention(LayerNorm(query))).
        impl: Decides only the names of the norm's parameters.
        mask_additive: Add `key_padding_mask` to the scores.
    """

    in_proj_weight: Tensor
    in_proj_bias: Tensor | None

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = False,
        include_norm_add: bool = False,
        impl: str = "fast",
        separate_qkv_params: bool = False,
        mask_additive: bool = False,
    ) -> None:
        separate = {"q_weight": 1, "k_weight": 1, "v_weight": 1}
        projections = separate if separate_qkv_params else {"in_proj_weight": 3}
        super().__init__(embed_dim, num_heads, dropout, bias, include_norm_add, impl, projections)
        self.separate_qkv_params, self.mask_additive = separate_qkv_params, mask_additive

    def _project(self, query: Tensor, key: Tensor) -> Sequence[Tensor]:
        if not self.separate_qkv_params:
            return project(query, self.in_proj_weight, self.in_proj_bias, self.num_heads, 3)
        layers = [(getattr(self, f"{x}_weight"), getattr(self, f"{x}_bias")) for x in "qkv"]
        return [project(query, weight, bias, self.num_heads)[0] for weight, bias in layers]
