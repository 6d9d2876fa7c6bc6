"""Attention within each of many sequences that lie end to end, without padding or a mask."""

from apex._attention.varlen.op import (
    varlen_attention,
    varlen_attention_is_fused,
    varlen_attention_is_own,
)

__all__ = ["varlen_attention", "varlen_attention_is_fused", "varlen_attention_is_own"]
