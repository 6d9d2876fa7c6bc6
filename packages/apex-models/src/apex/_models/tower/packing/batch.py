"""What travels through a layer in place of its mask, once the tokens stand in one row."""

from __future__ import annotations

import threading
from dataclasses import dataclass
from typing import Any, NamedTuple, Optional, Sequence, Tuple

import torch
from torch import Tensor
from torch.nn import functional

from apex._core import modes
from apex._fuse.rule import Unproven, public
from apex._models.tower import cuda
from apex._models.tower.packing.shared_keys import Gathered

_IS_FUSED = "apex.attention:varlen_attention_is_fused"
KERNEL = "apex.attention:varlen_attention"
# How many tokens before and after itself a token sees in its sequence. None stands for all.
Reach = Tuple[Optional[int], Optional[int]]
# That of a layer which carries a state, where its sequences may not be attention's. See `carried`.
ALONG_ROWS: Reach = (-1, 0)
_BY_TOKEN = ((slice(None), slice(None), None), (..., None))


class Size(NamedTuple):
    """All that the kernels of a packed pass depend on."""

    tokens: int
    sequences: int
    longest: int  # No sequence is longer.
    keys: int = 0  # If sequences share tokens: their lengths' sum, in which those count each time.

    @property
    def bounds(self) -> int:
        return self.sequences + 1

    def holds(self, other: Size) -> bool:
        """Whether `other` fits, with further sequences for the spare tokens and keys."""
        spare = max(self.tokens - other.tokens, self.keys - other.keys)
        fits = (
            self.tokens >= other.tokens
            and self.keys >= other.keys
            and self.longest >= other.longest
        )
        return fits and self.sequences >= other.sequences - (-spare // self.longest)


# The tensors of a `Batch`, and the member of `Size` that gives the length of each.
TENSORS = {"bounds": "bounds", "blind": "tokens", "keys": "keys", "key_bounds": "bounds"}
TENSORS.update(uses="keys", first_uses="tokens")


@dataclass(eq=False)
class Batch:
    """It is an argument and never a global, so that a recomputed layer finds its own."""

    bounds: Tensor  # Where each sequence starts, and where the last one ends.
    size: Size
    reach: Reach | None  # None where the model passed no mask, so that attention decides.
    blind: Tensor | None = None  # Marks the tokens that see nothing, not even themselves.
    # If sequences share tokens: the token of each key, and where each sequence's keys start.
    keys: Tensor | None = None
    key_bounds: Tensor | None = None
    uses: Tensor | None = None  # The keys' places, sorted by their tokens.
    first_uses: Tensor | None = None  # Where each token's start among them.
    # If the keys are an encoder's states, which `key_bounds` divides: their rows, and their length.
    encoded: tuple[int, int] | None = None

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        dropout: float,
        causal: bool,
        scale: float | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Of heads as `scaled_dot_product_attention` takes and gives them."""
        left, right = self.reach or (None, 0 if causal else None)
        window = None if left is None and not right else (left, right)
        (q, k, v), longest = (x.squeeze(0).transpose(0, 1) for x in (q, k, v)), self.size.longest
        apart: dict[str, Any] = {}
        if self.keys is not None:
            k, v = (Gathered.apply(x, self.keys, self.uses, self.first_uses) for x in (k, v))
        if self.key_bounds is not None:
            longest_key = self.encoded[1] if self.encoded else longest
            apart = {"key_bounds": self.key_bounds, "longest_key": longest_key}
        if cuda.is_capturing():
            dtype, width = modes.autocast_dtype(q) or q.dtype, max(q.shape[2], v.shape[2])
            traits = {"dropout": dropout, "window": bool(window), "key_bounds": bool(apart)}
            if not public(_IS_FUSED)(q.device, dtype, width, sinks=sinks is not None, **traits):
                raise Unproven(
                    "its attention waits for the GPU, since flash attention cannot serve it"
                )
        y: Tensor = public(KERNEL)(
            q, k, v, self.bounds, longest, causal=right == 0, window=window, dropout=dropout,
            scale=scale, sinks=sinks, check_bounds=False, **apart,
        )  # fmt: skip
        if self.blind is not None:
            y = y.masked_fill(self.blind[:, None, None], 0)
        return y.transpose(0, 1).unsqueeze(0)

    def require_rows(self) -> None:
        if self.reach not in (None, ALONG_ROWS) or self.key_bounds is not None:
            raise Unproven("a layer uses attention's mask for something else")

    def carry(
        self, run: Any, by_token: Sequence[Tensor], others: Sequence[Tensor], keeps_zeros: bool
    ) -> Tensor:
        """`run(bounds)`, a causal step that carries a state through each sequence.

        A proof looks at its tensors. The result is shaped as the first, and if it `keeps_zeros`,
        zeros at the start of that give zeros, and leave no trace in the state.
        """
        self.require_rows()
        return run(self.bounds)  # type: ignore[no-any-return]

    def is_blank(self, value: Any) -> bool:
        """Whether `value` is one of a proof's tensors, which have no values."""
        return False

    def masked(self, x: Tensor) -> Tensor:
        """`x` [1, tokens, channels] with zeros at the padding, or `x` itself if there is none."""
        return x if self.blind is None else x.masked_fill(self.blind[:, None], 0)

    def __getitem__(self, key: Any) -> _Factor:
        """A layer that carries a state multiplies its input by its mask."""
        is_simple = type(key) is tuple and not any(isinstance(part, Tensor) for part in key)
        if not (is_simple and key in _BY_TOKEN):
            raise Unproven("a layer needs its own mask")
        self.require_rows()
        return _Factor(self)

    def fill_bounds(self) -> None:
        """With any sequences that fit."""
        starts = torch.arange(self.size.bounds, device=self.bounds.device) * self.size.longest
        self.bounds.copy_(starts.clamp(max=self.size.tokens))
        if self.key_bounds is not None:
            self.key_bounds.copy_(
                self.encoded_bounds() if self.encoded else starts.clamp(max=self.size.keys)
            )

    def encoded_bounds(self) -> Tensor:
        rows, length = self.encoded  # type: ignore[misc]
        counts = torch.arange(self.size.bounds, dtype=torch.int32, device=self.bounds.device)
        return counts.clamp_(max=rows).mul_(length)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Code that hands its mask straight to PyTorch's attention needs no edit."""
        if func is not functional.scaled_dot_product_attention:
            raise Unproven(f"a layer uses its mask in {getattr(func, '__name__', func)}")
        q, k, v, batch, *options = sdpa_arguments(*args, **(kwargs or {}))
        if not isinstance(batch, Batch) or batch.reach is None or options[1]:
            raise Unproven("a layer's attention takes another course without a mask")
        return batch.attend(q, k, v, *options)


class _Absent(threading.local):
    batch: Batch | None = None


absent = _Absent()  # In the thread of a proof that runs a layer without a mask, what stands for it.


def or_absent(mask: Any) -> Any:
    return absent.batch if mask is None else mask


class _Factor:
    """Stands for a mask's flag for each token, with which nothing can be done but multiplying."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch

    def __mul__(self, x: Tensor) -> Tensor:
        return self._batch.masked(x)

    __rmul__ = __mul__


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
