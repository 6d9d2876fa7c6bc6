"""The runtime's exceptions."""

from __future__ import annotations


class KernelUnavailable(RuntimeError):
    """No kernel can serve this call. Raised before anything is written, so a fallback is safe.

    `expected` marks the fallbacks that are by design (fp64), which neither warn nor fail.
    """

    def __init__(self, cause: str, remedy: str = "", *, expected: bool = False) -> None:
        super().__init__(f"{cause}. {remedy}".strip())
        self.expected = expected


class CompileError(KernelUnavailable):
    """NVRTC rejected a kernel. The message holds its log."""


class DriverError(RuntimeError):
    """A CUDA driver call failed."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status
