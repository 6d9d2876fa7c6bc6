"""Attention over packed sequences, as a function and as a module."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor, nn

from apex._attention import packed
from apex._core.checks import refuse
from apex._core.compat import outside_compiler


class FMHAFun:
    @staticmethod
    def apply(
        qkv: Tensor,
        cu_seqlens: Tensor,
        p_dropout: float,
        max_s: int,
        is_training: bool,
        zero_tensors: bool = False,
    ) -> Tensor:
        """Turn qkv [total, 3, heads, d] into [total, heads, d].

        Sequence i has the rows from `cu_seqlens[i]` to before `cu_seqlens[i + 1]`, and at most
        `max_s` of them. Any rows after the last are zeros, in result and gradient, whatever
        `zero_tensors` says.
        """
        p = p_dropout if is_training else 0.0
        return outside_compiler(packed.attention)(qkv, cu_seqlens, p, max_s)  # type: ignore[no-any-return]


class FMHA(nn.Module):
    """`FMHAFun` for a BERT configuration. The result is [total, hidden_size]."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.p_dropout = config.attention_probs_dropout_prob
        self.h, self.hidden_size = config.num_attention_heads, config.hidden_size
        self.d = self.hidden_size // self.h
        if self.hidden_size % self.h:
            raise AssertionError(
                f"num_attention_heads must divide {self.hidden_size}, got {self.h}"
            )

    def forward(
        self,
        qkv: Tensor,
        cu_seqlens: Tensor,
        max_s: int,
        is_training: bool | None = None,
        zero_tensors: bool = False,
    ) -> Tensor:
        if all(math.prod(qkv.shape[at:]) != 3 * self.hidden_size for at in range(qkv.dim())):
            refuse("qkv", f"of shape [total, {3 * self.hidden_size}]", qkv)
        is_training = self.training if is_training is None else is_training
        qkv = qkv.reshape(-1, 3, self.h, self.d)
        out = FMHAFun.apply(qkv, cu_seqlens, self.p_dropout, max_s, is_training, zero_tensors)
        return out.flatten(1)
