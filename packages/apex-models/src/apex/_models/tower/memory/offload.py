"""Keeps the inputs of a pass's layers in the host's memory, between forward and backward."""

from __future__ import annotations

import torch
from torch import Tensor

from apex._models.tower import cuda


class Stowed:
    """A layer's input. The copies run beside the next layer's work, in either direction."""

    def __init__(self, x: Tensor, before: Stowed | None) -> None:
        self._device, self._before = x.device, before
        self._host = torch.empty_like(x, device="cpu", pin_memory=x.is_cuda)
        # On the device while it is being sent, and again once it has been asked for.
        self._x: Tensor | None = x.detach()
        self._wait = cuda.copy_aside(self._host, self._x)
        if before is not None:
            before.let_go()

    def let_go(self) -> None:
        """The stream waits, and not the host, so the allocator may reuse the memory at once."""
        self._wait()
        self._x = None

    def _ask(self) -> None:
        if self._x is None:
            self._x = torch.empty_like(self._host, device=self._device)
            self._wait = cuda.copy_aside(self._x, self._host)

    def fetch(self) -> Tensor:
        self._ask()
        x = self._x
        self.let_go()
        if self._before is not None:
            self._before._ask()
        return x  # type: ignore[return-value]

    def __del__(self) -> None:
        if getattr(self, "_wait", None) and self._x is not None:
            self._wait()
