"""Apex's low-level masked softmax of [batch, heads, queries, keys] scores, without autograd."""

from __future__ import annotations

from torch import Tensor

from apex._transformer import adapters
from apex._transformer.softmax.op import Scale, arguments, softmax
from scaled_softmax_cuda import backward

__all__ = ["backward", "forward", "get_batch_per_block"]


def forward(input: Tensor, mask: Tensor, scale_factor: Scale) -> Tensor:
    """`mask` is bool or uint8, broadcasts to `input`, and hides where it is 1."""
    return adapters.without_autograd(softmax, *arguments(input, mask, scale_factor))


def get_batch_per_block(query_seq_len: int, key_seq_len: int, batches: int, attn_heads: int) -> int:
    """Apex's value, for clients that test divisibility by it. Every shape works here."""
    return adapters.batch_per_block(key_seq_len)
