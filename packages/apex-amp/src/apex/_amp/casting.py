"""O1: `torch.autocast`, left on in the thread that asked for it.

Autocast's cache of weights stays off. It would outlive changes to them, and a copy made under
`no_grad` would cut a later use off from its gradient.
"""

from __future__ import annotations

import contextlib
import threading
import warnings
from typing import Any, Iterator

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from apex._core import compat


class _Thread(threading.local):
    suspended = False


thread = _Thread()
active: Handle | None = None


class Handle:
    """The casting that is in force, as `_amp_state.handle` and the result of `amp.init`."""

    def __init__(self, device_type: str, dtype: torch.dtype, enabled: bool = True) -> None:
        self.device_type, self.dtype = device_type, dtype
        self._enabled = enabled
        self._undo = contextlib.ExitStack()

    def is_active(self) -> bool:
        return active is self and not thread.suspended

    @contextlib.contextmanager
    def scale_loss(self, loss: Tensor, optimizer: Any) -> Iterator[Tensor]:
        if self._enabled:
            raise RuntimeError(
                "a handle cannot scale a loss: call amp.initialize, then use amp.scale_loss"
            )
        yield loss

    def _clear_cache(self) -> None:
        torch.clear_autocast_cache()

    def _activate(self, allow_banned: bool = False) -> None:
        global active
        deactivate()
        kind, undo = self.device_type, self._undo
        undo.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        undo.callback(compat.set_autocast, kind, None)
        undo.callback(compat.set_autocast, kind, _DEFAULT_DTYPES[kind])
        if kind == "cuda":
            undo.enter_context(_allowing_fp32_cross_entropy(allow_banned))
        active = self
        self._turn_on()

    def _deactivate(self) -> None:
        global active
        if active is self:
            active = None
            self._undo.close()

    def _turn_on(self, *_: Any) -> None:
        torch.set_autocast_cache_enabled(False)
        compat.set_autocast(self.device_type, self.dtype)


_DEFAULT_DTYPES = {"cuda": torch.float16, "cpu": torch.bfloat16}


def check_supported(device_type: str, dtype: torch.dtype) -> None:
    if device_type not in _DEFAULT_DTYPES:
        raise RuntimeError(f"O1 needs a model on CUDA or the CPU, got one on {device_type}")
    if (device_type, dtype) == ("cpu", torch.float16) and not compat.HAS_CPU_FP16_AUTOCAST:
        raise RuntimeError(
            "this PyTorch cannot autocast to fp16 on the CPU: pass half_dtype=torch.bfloat16"
        )


def deactivate() -> None:
    if active is not None:
        active._deactivate()


@contextlib.contextmanager
def switched(on: bool) -> Iterator[None]:
    """Switch all casting off in this thread, or back on, and restore it afterwards."""
    handle, was_suspended = active, thread.suspended
    before = None if handle is None else compat.autocast_dtype(handle.device_type)
    thread.suspended = not on
    if handle is not None and on:
        handle._turn_on()
    elif handle is not None:
        compat.set_autocast(handle.device_type, None)
    try:
        yield
    finally:
        thread.suspended = was_suspended
        if handle is not None and handle is active:
            compat.set_autocast(handle.device_type, before)


def disable_casts() -> contextlib.AbstractContextManager[None]:
    """Suspend O1's casts in this thread. It nests, and does nothing at the other levels."""
    return switched(on=False)


@contextlib.contextmanager
def for_backward(loss: Tensor) -> Iterator[None]:
    """Keep autocast away from PyTorch's own gradient formulas, but not from those in Python.

    The first must run in the dtype that their forward had. The second were written on the
    assumption that `half @ float` works in backward, as it did in forward.
    """
    handle = active
    if handle is None or compat.autocast_dtype(handle.device_type) is None:
        yield
        return
    nodes = _python_nodes(loss)
    if nodes and not compat.HAS_NODE_PREHOOK:
        yield
        return
    # The engine restores the thread's autocast state after each node.
    hooks = [node.register_prehook(handle._turn_on) for node in nodes]
    compat.set_autocast(handle.device_type, None)
    try:
        yield
    finally:
        if handle is active:
            compat.set_autocast(handle.device_type, handle.dtype)
        for hook in hooks:
            hook.remove()


def _python_nodes(loss: Tensor) -> list[Any]:
    nodes: list[Any] = [] if loss.grad_fn is None else [loss.grad_fn]
    seen = {None, *nodes}
    for node in nodes:
        for source, _ in node.next_functions:
            if source not in seen:
                seen.add(source)
                nodes.append(source)
    return [node for node in nodes if isinstance(node, BackwardCFunction)]


@contextlib.contextmanager
def _allowing_fp32_cross_entropy(allow_half: bool) -> Iterator[None]:
    """CUDA autocast refuses `binary_cross_entropy` even in fp32, where it is safe and much used."""

    def rule(
        input: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = 1
    ) -> Tensor:
        if input.element_size() == 2 and not allow_half:
            raise NotImplementedError(
                f"binary_cross_entropy needs fp32 probabilities under O1, got {input.dtype}: use "
                "binary_cross_entropy_with_logits, or call float() on the logits before sigmoid"
            )
        tensors = (
            t.float() if t is not None and t.element_size() == 2 else t
            for t in (input, target, weight)
        )
        with torch.autocast("cuda", enabled=False):
            return torch.ops.aten.binary_cross_entropy(*tensors, reduction)

    from torch.library import Library

    library = Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PyTorch announces that its own rule is replaced.
        library.impl("binary_cross_entropy", rule, "AutocastCUDA")
    try:
        yield
    finally:
        del library  # PyTorch's rule returns when the library is freed.
