"""`SelfMultiheadAttn` as a function."""

from __future__ import annotations

from torch import Tensor

from apex._attention.multihead import attend_and_project, project


def fast_self_attn_func(
    use_time_mask: bool,
    is_training: bool,
    heads: int,
    inputs: Tensor,
    input_weights: Tensor,
    output_weights: Tensor,
    input_biases: Tensor | None,
    output_biases: Tensor | None,
    pad_mask: Tensor | None,
    mask_additive: bool,
    dropout_prob: float,
) -> Tensor:
    """With `use_time_mask`, the mask is [queries, keys], and else [batch, keys]."""
    qkv = project(inputs, input_weights, input_biases, heads, 3)
    p = dropout_prob if is_training else 0.0
    return attend_and_project(
        qkv, output_weights, output_biases, pad_mask, use_time_mask, mask_additive, p
    )
