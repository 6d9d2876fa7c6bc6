"""Counts the paths that calls take, reports fallbacks, and dispatches steps outside autograd."""

from __future__ import annotations

import warnings
from collections import defaultdict
from typing import Any, Callable, Generic, TypeVar

from apex import FallbackWarning
from apex._core import compat, modes
from apex._core.errors import KernelUnavailable
from apex._core.settings import switch

Result = TypeVar("Result")


class Calls:
    """How many eager calls under one name have taken each path."""

    kernel = 0
    pytorch = 0


CALLS: dict[str, Calls] = defaultdict(Calls)
_reported: set[tuple[str, str]] = set()


class Operation(Generic[Result]):
    """A step outside autograd, such as one that writes in place, as a kernel and in PyTorch.

    Both have one signature, and are called positionally. The first argument is a tensor, and its
    device decides. `kernel` may still decline by raising `KernelUnavailable`, so it must load all
    its kernels before it writes anything. Compilers, tracers and dispatch modes see `fallback`.
    """

    def __init__(
        self,
        name: str,
        kernel: Callable[..., Result],
        fallback: Callable[..., Result],
    ) -> None:
        self.name = name
        self.kernel = kernel
        self.fallback = fallback
        self.calls = CALLS[name]

    def __call__(self, *args: Any) -> Result:
        if compat.is_compiling():
            return self.fallback(*args)
        if modes.takes_kernels(args[0]):
            try:
                modes.require_memory(args)
                result = self.kernel(*args)
            except KernelUnavailable as error:
                report_fallback(self.name, error)
            else:
                self.calls.kernel += 1
                return result
        self.calls.pytorch += 1
        return self.fallback(*args)


def report_fallback(name: str, error: KernelUnavailable) -> None:
    """Warn once for each operation and cause, or fail under `APEX_STRICT`."""
    if error.expected:
        return
    if switch("APEX_STRICT"):
        # Not a KernelUnavailable, which an enclosing operation would catch.
        raise RuntimeError(f"{name} has no kernel, and APEX_STRICT is set: {error}") from error
    if (name, str(error)) not in _reported:
        _reported.add((name, str(error)))
        message = f"{name} runs on plain PyTorch, which is slower: {error}"
        warnings.warn(message, FallbackWarning, stacklevel=3)


def call_counts() -> dict[str, dict[str, int]]:
    return {name: dict(vars(calls)) for name, calls in CALLS.items() if vars(calls)}
