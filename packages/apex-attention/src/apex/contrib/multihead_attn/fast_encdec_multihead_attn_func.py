"""`EncdecMultiheadAttn` as a function."""

from __future__ import annotations

from torch import Tensor

from apex._attention.multihead import attend_and_project, project


def fast_encdec_attn_func(
    use_time_mask: bool,
    is_training: bool,
    heads: int,
    inputs_q: Tensor,
    inputs_kv: Tensor,
    input_weights_q: Tensor,
    input_weights_kv: Tensor,
    output_weights: Tensor,
    pad_mask: Tensor | None,
    dropout_prob: float,
) -> Tensor:
    """With `use_time_mask`, the mask is [queries, keys], and else [batch, keys]."""
    q = project(inputs_q, input_weights_q, None, heads)
    kv = project(inputs_kv, input_weights_kv, None, heads, 2)
    p = dropout_prob if is_training else 0.0
    return attend_and_project(
        [*q, *kv], output_weights, None, pad_mask, use_time_mask, additive=False, p=p
    )
