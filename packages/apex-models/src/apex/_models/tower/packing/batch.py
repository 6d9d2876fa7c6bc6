"""What travels through a layer in place of its mask, once the tokens stand in one row."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple, Optional, Tuple

from torch import Tensor
from torch.nn import functional

from apex._fuse.rule import Unproven, public

KERNEL = "apex.attention:varlen_attention"
# How many tokens before and after itself a token sees in its sequence. None stands for all.
Reach = Tuple[Optional[int], Optional[int]]


class Size(NamedTuple):
    """All that the kernels of a packed pass depend on."""

    tokens: int
    sequences: int
    longest: int  # No sequence is longer.

    def holds(self, other: Size) -> bool:
        """Whether `other` fits, with further sequences for the spare tokens."""
        spare = -((other.tokens - self.tokens) // self.longest)
        fits = self.tokens >= other.tokens and self.longest >= other.longest
        return fits and self.sequences >= other.sequences + spare


@dataclass(eq=False)
class Batch:
    """It is an argument and never a global, so that a recomputed layer finds its own."""

    bounds: Tensor  # Where each sequence starts, and where the last one ends.
    size: Size
    reach: Reach | None  # None where the model passed no mask, so that attention decides.
    blind: Tensor | None = None  # Marks the tokens that see nothing, not even themselves.

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, dropout: float, causal: bool, scale: float | None
    ) -> Tensor:
        """Of heads as `scaled_dot_product_attention` takes and gives them."""
        left, right = self.reach or (None, 0 if causal else None)
        window = None if left is None and not right else (left, right)
        y: Tensor = public(KERNEL)(
            *[x.squeeze(0).transpose(0, 1) for x in (q, k, v)], self.bounds, self.size.longest,
            causal=right == 0, window=window, dropout=dropout, scale=scale, check_bounds=False,
        )  # fmt: skip
        if self.blind is not None:
            y = y.masked_fill(self.blind[:, None, None], 0)
        return y.transpose(0, 1).unsqueeze(0)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Code that hands its mask straight to PyTorch's attention needs no edit."""
        if func is not functional.scaled_dot_product_attention:
            raise Unproven(f"a layer uses its mask in {getattr(func, '__name__', func)}")
        q, k, v, batch, *options = sdpa_arguments(*args, **(kwargs or {}))
        if not isinstance(batch, Batch) or batch.reach is None or options[1]:
            raise Unproven("a layer's attention takes another course without a mask")
        return batch.attend(q, k, v, *options)


def sdpa_arguments(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> tuple[Any, ...]:
    return query, key, value, attn_mask, dropout_p, is_causal, scale
