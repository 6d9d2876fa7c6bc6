"""Tells `DistributedFusedAdam` of each gradient that backward accumulates."""

from __future__ import annotations

import functools
import weakref
from typing import Any, Callable

from torch import Tensor

from apex._core.compat import training
from apex._core.compat.optimizers import before_accumulation

# By the id of their parameter.
_installed: weakref.WeakValueDictionary[int, GradientHook] = weakref.WeakValueDictionary()


class GradientHook:
    """Lives as long as its optimizer, or until a newer one takes the parameter over."""

    def __init__(self, optimizer: Any, param: Tensor, group_id: int, param_id: int) -> None:
        self.optimizer = weakref.proxy(optimizer)
        self.run = optimizer._make_post_backward_hook(param, group_id, param_id)
        (self.node,) = training.accumulators([param])
        self.handle = self.node.register_hook(functools.partial(_fire, weakref.ref(self)))
        self.param = param
        before_accumulation(param, self.node, _preparation(weakref.ref(self)))
        if id(param) in _installed:
            _installed[id(param)].handle.remove()
        _installed[id(param)] = self


def _preparation(reference: weakref.ref[GradientHook]) -> Callable[..., None]:
    def prepare(*_: Any) -> None:
        hook = reference()
        if hook is not None:
            hook.optimizer._make_room(hook.param)

    return prepare


def _fire(reference: weakref.ref[GradientHook], *arguments: Any) -> None:
    hook = reference()
    if hook is not None:
        hook.optimizer._expect_gradient()
        hook.run(*arguments)
