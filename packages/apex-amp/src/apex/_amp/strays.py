"""Notices gradients that reach an optimizer's parameters where amp cannot unscale them."""

from __future__ import annotations

import functools
import weakref
from typing import Any, Callable, Iterable

from torch import Tensor

from apex._amp import multi_tensor
from apex._core.compat import training


class Strays:
    """`is_stray`, a bound method, judges each gradient that arrives while none is `expected`."""

    def __init__(self, is_stray: Callable[[Tensor], bool]) -> None:
        self._is_stray = weakref.WeakMethod(is_stray)
        self.expected = False
        self.watched: dict[int, tuple[Tensor, Any]] = {}
        self.found: dict[int, Tensor] = {}
        self._uncleared: Tensor | None = None

    def watch(self, params: Iterable[Tensor]) -> None:
        for param in params:
            if id(param) not in self.watched and param.requires_grad:
                callback = functools.partial(_on_gradient, weakref.ref(self), id(param))
                self.watched[id(param)] = param, training.after_accumulating(param, callback)

    def on_gradient(self, key: int) -> None:
        is_stray, param = self._is_stray(), self.watched[key][0]
        if is_stray is not None and is_stray(param):
            self.found[key], self._uncleared = param, None

    def uncleared(self) -> Tensor | None:
        """A flag on the device, set unless the gradients were zero at this or an earlier call."""
        self.found = {key: param for key, param in self.found.items() if param.grad is not None}
        if not self.found:
            return None
        grads: list[Any] = [param.grad for param in self.found.values()]
        flag = multi_tensor.any_nonzero(grads).any()
        self._uncleared = flag if self._uncleared is None else flag & self._uncleared.to(flag)
        return self._uncleared

    def forget(self) -> None:
        self.found, self._uncleared = {}, None


def _on_gradient(owner: weakref.ref[Strays], key: int, *_: Any) -> None:
    strays = owner()
    if strays is not None and not strays.expected:
        strays.on_gradient(key)
