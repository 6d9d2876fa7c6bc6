"""The one place that chooses between a kernel and plain PyTorch."""

from __future__ import annotations

import operator
import warnings
from typing import Any, Callable, Generic, TypeVar

import torch
from torch import Tensor

from apex import FallbackWarning
from apex._core import compat
from apex._core.errors import KernelUnavailable
from apex._core.settings import switch

Result = TypeVar("Result")

# ROCm's tensors call themselves CUDA tensors too.
on_nvidia_gpu: Callable[[Tensor], bool] = (
    (lambda tensor: False)
    if getattr(torch.version, "hip", None)
    else operator.attrgetter("is_cuda")
)

_operations: list[Operation[Any]] = []
_reported: set[tuple[str, str]] = set()
# Argument types that are known not to hide their memory behind `__torch_dispatch__`.
_plain_types: set[type] = {Tensor, torch.nn.Parameter}


class Operation(Generic[Result]):
    """An operation with two implementations of one signature, called positionally.

    The first argument is a tensor, and its device decides. `kernel` may still decline by raising
    `KernelUnavailable`, so it must load all its kernels before it writes anything. `compiled`
    stands in for `kernel` under torch.compile: it calls a registered custom operator. Without it,
    and for export and tracing, the graph gets the standard operators of `fallback`.
    """

    def __init__(
        self,
        name: str,
        kernel: Callable[..., Result],
        fallback: Callable[..., Result],
        compiled: Callable[..., Result] | None = None,
    ) -> None:
        self.name = name
        self.kernel = kernel
        self.fallback = fallback
        self.compiled = compiled if compat.HAS_CUSTOM_OP else None
        self.kernel_calls = 0
        self.fallback_calls = 0
        _operations.append(self)

    def __call__(self, *args: Any) -> Result:
        first = args[0]
        if compat.is_compiling():
            if self.compiled is not None and _takes_kernels(first) and not compat.is_exporting():
                return self.compiled(*args)
            return self.fallback(*args)
        if on_nvidia_gpu(first) and first.dtype is not torch.float64 and not _is_jit_tracing():
            try:
                if not _plain_types.issuperset(map(type, args)) or compat.in_function_transform():
                    _require_memory(args)
                result = self.kernel(*args)
            except KernelUnavailable as error:
                report_fallback(self.name, error)
            else:
                self.kernel_calls += 1
                return result
        self.fallback_calls += 1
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
    counts: dict[str, dict[str, int]] = {}
    for operation in _operations:
        for path, calls in (
            ("kernel", operation.kernel_calls),
            ("pytorch", operation.fallback_calls),
        ):
            if calls:
                by_path = counts.setdefault(operation.name, {})
                by_path[path] = by_path.get(path, 0) + calls
    return counts


_is_jit_tracing: Callable[[], object] = torch._C._get_tracing_state


def _takes_kernels(tensor: Tensor) -> bool:
    nvidia = tensor.is_cuda and torch.version.hip is None
    return nvidia and tensor.dtype is not torch.float64


def _require_memory(args: tuple[Any, ...]) -> None:
    """Decline tensors that have no memory of their own for a kernel to address."""
    if compat.in_function_transform():
        raise KernelUnavailable("kernels cannot run inside a torch.func transform")
    for kind in map(type, args):
        if issubclass(kind, Tensor) and kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:
            raise KernelUnavailable(
                f"kernels cannot address the memory of a {kind.__name__}",
                "Pass plain tensors.",
                expected=kind.__name__ in ("FakeTensor", "FunctionalTensor"),  # Export's own.
            )
        _plain_types.add(kind)
