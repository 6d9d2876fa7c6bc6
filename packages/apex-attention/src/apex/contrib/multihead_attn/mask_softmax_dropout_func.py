"""The middle of attention, for programs that do the products themselves."""

from __future__ import annotations

from torch import Tensor
from torch.nn import functional

from apex._attention.dot_product import as_bias
from apex._core.checks import check_floating, refuse


def fast_mask_softmax_dropout_func(
    is_training: bool,
    heads: int,
    inputs: Tensor,
    pad_mask: Tensor | None,
    mask_additive: bool,
    dropout_prob: float,
) -> Tensor:
    """dropout(softmax(inputs + mask)), for [batch * heads, queries, keys] and [batch, keys]."""
    check_floating("inputs", inputs, "batch * heads", "queries", "keys")
    if pad_mask is None:
        weights = inputs.softmax(-1)
    else:
        shape = (len(inputs) // heads, inputs.shape[2])
        if pad_mask.shape != shape:
            refuse("pad_mask", f"of shape {shape}", pad_mask)
        added, hidden = as_bias(pad_mask[:, None, None], mask_additive, inputs.dtype)
        scores = inputs.unflatten(0, (shape[0], heads)) + added
        weights = (scores.softmax(-1) * ~hidden).flatten(0, 1)
    return functional.dropout(weights.to(inputs.dtype), dropout_prob, is_training)
