"""A layer's arguments as a list of tensors and a hashable form, and padding them to a length."""

from __future__ import annotations

from typing import Any, Iterator, NamedTuple, Sequence

import torch
from torch import Tensor

from apex._core.swap import is_plain
from apex._models import windows

_CONSTANTS = (bool, int, float, str, type(None), torch.dtype, torch.device)
# By a tensor's rank, the dimensions that may count positions. Rank 4 is an attention mask.
_POSITION_DIMS = {1: (0,), 2: (1,), 3: (1,), 4: (2, 3)}


class Declined(Exception):
    """A call is to run eagerly. The message is the reason, for the report."""


class Spec(NamedTuple):
    """A tensor's description. A size of None stands for the length of the sequences."""

    shape: tuple[int | None, ...]
    dtype: torch.dtype
    requires_grad: bool
    window: int  # The width with which a mask is marked, or 0.

    @property
    def is_mask(self) -> bool:
        return self.shape[2:] == (None, None)

    def shape_at(self, length: int) -> list[int]:
        return [length if size is None else size for size in self.shape]

    def blank(self, length: int, device: torch.device) -> Tensor:
        """Zeros, or a mask that hides nothing."""
        shows = self.is_mask and not self.dtype.is_floating_point
        return torch.full(self.shape_at(length), int(shows), dtype=self.dtype, device=device)

    def cut(self, tensor: Tensor, length: int) -> Tensor:
        """The first `length` positions."""
        for dim, size in enumerate(self.shape):
            if size is None and tensor.shape[dim] != length:
                tensor = tensor.narrow(dim, 0, length)
        return tensor

    def pad(self, tensor: Tensor, length: int, padded: int) -> Tensor:
        """Zeros follow each sequence. A mask hides them, and lets them see all, to avoid NaN."""
        if length == padded or None not in self.shape:
            return tensor
        result = self.blank(padded, tensor.device)
        if self.is_mask:
            hidden = torch.finfo(self.dtype).min if self.dtype.is_floating_point else 0
            result[:, :, :length, length:] = hidden
        self.cut(result, length).copy_(tensor)
        return result


def length_of(first: Any) -> int:
    """The length of the sequences in a layer's first argument, or 0 if it holds none."""
    return first.shape[1] if isinstance(first, Tensor) and first.dim() == 3 else 0


def bucket(length: int) -> int:
    """`length`, rounded up by at most 63 positions or a quarter."""
    step = max(64, 2 ** (max(length, 1).bit_length() - 1) // 4)
    return -(-length // step) * step


def flatten(value: Any, length: int, tensors: list[Tensor]) -> Any:
    """The form of `value`. Its tensors are appended to `tensors`."""
    kind = type(value)
    if kind in _CONSTANTS:
        return (kind, value)
    if kind is tuple or kind is list:
        return (kind, tuple([flatten(item, length, tensors) for item in value]))
    if kind is dict:
        return (kind, tuple([(key, flatten(item, length, tensors)) for key, item in value.items()]))
    if not is_plain(value) or (tensors and value.device != tensors[0].device):
        advice = "; call the model with use_cache=False" * ("Cache" in kind.__name__)
        raise Declined(
            f"a layer is given or returns a {kind.__name__} that is not ours to copy{advice}"
        )
    tensors.append(value)
    shape: list[Any] = list(value.shape)
    dims = _POSITION_DIMS.get(len(shape), ())
    if all(shape[dim] == length for dim in dims):
        for dim in dims:
            shape[dim] = None
    return (Spec, Spec(tuple(shape), value.dtype, value.requires_grad, windows.width_of(value)))


def unflatten(form: Any, tensors: Iterator[Tensor]) -> Any:
    kind, content = form
    if kind is Spec:
        return windows.marked(next(tensors), content.window)
    if kind is dict:
        return {key: unflatten(item, tensors) for key, item in content}
    return (
        kind([unflatten(item, tensors) for item in content]) if kind in (tuple, list) else content
    )


def specs_of(form: Any) -> Sequence[Spec]:
    kind, content = form
    if kind is Spec:
        return [content]
    items = (
        [item for _, item in content] if kind is dict else content if kind in (tuple, list) else ()
    )
    return [spec for item in items for spec in specs_of(item)]
