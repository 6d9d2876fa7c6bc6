"""Copies of fp32 weights in autocast's dtype, which serve every pass while a window is open.

Whoever opens a window knows that the weights stay as they are until it closes, as a trainer does
between two optimizer steps. A write through `.data` leaves no trace, so no copy is trusted longer.
"""

from __future__ import annotations

from typing import Any, Iterable

import torch
from torch import Tensor

from apex._core import compat, modes
from apex._core.compat.tensors import version_of

# By a weight's id: its copy, and its `_state` when that was made. Backward has other threads, so
# a window is the whole process's.
_open: dict[int, tuple[Tensor, Any]] = {}


def _state(weight: Tensor) -> tuple[Any, ...]:
    return version_of(weight), weight.data_ptr(), weight.shape


def _can_be_copied(weight: Tensor) -> bool:
    plain = weight.dtype is torch.float32 and modes.obstacle([weight]) is None
    return plain and not weight.is_inference() and weight.data_ptr() != 0


class Casts:
    """The copies of some weights. `with casts:` is a window, and so is `open` to `close`.

    A copy keeps its address from window to window, so that a CUDA graph may read it, until
    `release` or until its weight gets another shape or device. Weights that are not plain fp32
    tensors get none.
    """

    def __init__(self, weights: Iterable[Tensor], dtype: torch.dtype) -> None:
        self.dtype = dtype
        self._weights = {id(weight): weight for weight in weights}
        self._copies: dict[int, Tensor] = {}

    def _chosen(self) -> dict[int, Tensor]:
        return {key: weight for key, weight in self._weights.items() if _can_be_copied(weight)}

    @property
    def bytes(self) -> int:
        """The memory that the copies take from the first window on."""
        size = torch.finfo(self.dtype).bits // 8
        return size * sum(weight.numel() for weight in self._chosen().values())

    def open(self) -> None:
        """Cast every weight, on the current stream. Opening an open window casts again."""
        self.close()
        weights = self._chosen()
        self._copies = {key: copy for key, copy in self._copies.items() if key in weights}
        with torch.inference_mode(False), torch.no_grad():
            for key, weight in weights.items():
                copy = self._copies.get(key)
                if copy is None or copy.shape != weight.shape or copy.device != weight.device:
                    self._copies[key] = weight.new_empty(weight.shape, dtype=self.dtype)
            compat.copy_tensors([self._copies[key] for key in weights], list(weights.values()))
        _open.update({key: (self._copies[key], _state(one)) for key, one in weights.items()})

    def close(self) -> None:
        """Close it after the last backward, whose recomputations must find what forward found."""
        for key, copy in self._copies.items():
            if key in _open and _open[key][0] is copy:  # Else it is another window's.
                del _open[key]

    def release(self) -> None:
        """Close the window, and give up the memory. No graph that read it may run again."""
        self.close()
        self._copies = {}

    __del__ = release  # An id may pass to another tensor.

    def __enter__(self) -> None:
        self.open()

    def __exit__(self, *_: object) -> None:
        self.close()


def any_open() -> bool:
    """A trace would keep a copy for good, so no compiler, tracer or dispatch mode sees one."""
    return not compat.is_compiling() and bool(_open) and modes.is_plain_eager(())


def copy_of(weight: Any, dtype: torch.dtype) -> Tensor | None:
    """While `any_open`, the weight's copy in this dtype, unless the weight has visibly changed."""
    copy, state = _open.get(id(weight), (None, None))
    return copy if copy is not None and copy.dtype is dtype and state == _state(weight) else None
