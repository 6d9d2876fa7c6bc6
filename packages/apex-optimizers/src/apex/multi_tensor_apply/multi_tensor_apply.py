"""The class of `multi_tensor_applier`."""

from __future__ import annotations

from typing import Any, Callable

__all__ = ["MultiTensorApply"]


class MultiTensorApply:
    """Calls `op(chunk_size, noop_flag_buffer, tensor_lists, *args)`.

    It is always `available`, since `amp_C` comes with it.
    """

    available = True
    warned = False

    def __init__(self, chunk_size: int) -> None:
        self.chunk_size = chunk_size

    def check_avail(self) -> None:
        """Raise if `available` has been switched off."""
        if not self.available:
            raise RuntimeError("MultiTensorApply.available is False; set it to True to use it")

    def __call__(
        self, op: Callable[..., Any], noop_flag_buffer: Any, tensor_lists: Any, *args: Any
    ) -> Any:
        self.check_avail()
        return op(self.chunk_size, noop_flag_buffer, tensor_lists, *args)
