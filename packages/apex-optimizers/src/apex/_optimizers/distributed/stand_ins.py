"""What `.grad` holds while the gradient itself is in a bucket.

With None there, code that clips gradients would find none, and code that drops them would leave no
trace. A stand-in refuses to be read, and shows whether it has been dropped or zeroed.
"""

from __future__ import annotations

import weakref
from typing import Any, Callable, Iterable

import torch
from torch import Tensor

from apex._core.compat import optimizers as native

_QUESTIONS = {"__get__", "size", "dim", "numel", "element_size", "is_floating_point", "is_complex"}
# `Module.zero_grad` and `Module.to` call these. The result stands for the same gradient.
_UNCHANGED = {"data", "detach", "detach_", "requires_grad_", "to", "cpu", "cuda"}


class StandIn(Tensor):
    """It has its parameter's shape, dtype and device, and one element of memory."""

    zeroed = False
    unscale: Callable[[], Any]

    def __repr__(self) -> str:  # type: ignore[override]
        return "<a gradient that DistributedFusedAdam holds>"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__name__
        if name in _UNCHANGED or (name == "__get__" and func.__self__.__name__ == "data"):
            if isinstance(args[0], cls):
                return args[0]
        elif name in _QUESTIONS or name == native.COMPARES_TENSOR_TYPES:
            return super().__torch_function__(func, types, args, kwargs)
        elif name == "__set__" and args[0] is args[1]:
            return None
        elif name == "zero_":
            args[0].zeroed = True
            return args[0]
        elif name == native.UNSCALES_GRADIENTS and all(isinstance(g, cls) for g in args[0]):
            return args[0][0].unscale()(*args[1:])
        raise RuntimeError(
            f"{name} cannot use this gradient, which DistributedFusedAdam holds in its buckets; "
            "call the optimizer's clip_grad_norm, grad_norm or unscale_grads instead"
        )


class StandIns:
    """Those of one optimizer. `unscale` is its method that serves a `GradScaler`'s `unscale_`."""

    def __init__(self, unscale: Callable[[Tensor, Tensor], None]) -> None:
        self._unscale = weakref.WeakMethod(unscale)
        # By the id of their parameter.
        self._made: dict[int, StandIn] = {}
        self.shown: dict[int, Tensor] = {}
        self._grads: dict[int, Any] = {}

    def __del__(self) -> None:
        self.withdraw_all()

    def show(self, params: Iterable[Tensor]) -> None:
        for param in params:
            key = id(param)
            if key not in self.shown and param.requires_grad and param.grad is None:
                if key not in self._made:
                    self._made[key] = self._make(param)
                self._made[key].zeroed = False
                param.grad = self._made[key]
                self.watch(param)

    def watch(self, param: Tensor) -> None:
        """Notice if `.grad`, which is a stand-in or a view of a bucket, is dropped."""
        self.shown[id(param)], self._grads[id(param)] = param, param.grad

    def is_discarded(self, param: Tensor) -> bool:
        grad = self._grads.get(id(param))
        return grad is not None and (param.grad is not grad or getattr(grad, "zeroed", False))

    def withdraw(self, param: Tensor) -> None:
        self.shown.pop(id(param), None)
        grad = self._grads.pop(id(param), None)
        if isinstance(grad, StandIn) and param.grad is grad:
            param.grad = None

    def withdraw_all(self) -> None:
        for param in list(self.shown.values()):
            self.withdraw(param)

    def _make(self, param: Tensor) -> StandIn:
        dtype = getattr(param, "grad_dtype", None) or param.dtype
        nothing = torch.full((), torch.nan, dtype=dtype, device=param.device)
        stand_in: Any = nothing.expand(param.shape).as_subclass(StandIn)
        stand_in.unscale = self._unscale
        return stand_in
