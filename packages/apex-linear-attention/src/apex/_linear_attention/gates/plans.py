"""The gates' kernels. Needs no PyTorch."""

from __future__ import annotations

from pathlib import Path

from apex._core.variant import Variant

_HERE = Path(__file__).parent
THREADS, HEADS, ROWS = 256, 16, 32


def forward(a: str, log_rate: str, shift: str) -> Variant:
    source = _HERE / "delta_gates_forward.cu"
    return Variant.of(source, "PPPPPP qqq i", threads=THREADS, T=a, R=log_rate, S=shift)


def backward(a: str, log_rate: str, shift: str) -> Variant:
    return Variant.of(
        _HERE / "delta_gates_backward.cu", "PPPPPPPPP qqq i", threads=THREADS,
        T=a, R=log_rate, S=shift, HEADS=HEADS, ROWS=ROWS,
    )  # fmt: skip
