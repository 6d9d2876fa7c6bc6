"""Whole-number division."""

from __future__ import annotations

from apex._core import lacking

__all__ = ["divide", "ensure_divisibility"]
__getattr__ = lacking.explained(__name__)


def ensure_divisibility(numerator: int, denominator: int) -> None:
    if numerator % denominator:
        raise AssertionError(f"{numerator} must be a multiple of {denominator}")


def divide(numerator: int, denominator: int) -> int:
    """The quotient, which must be whole."""
    ensure_divisibility(numerator, denominator)
    return numerator // denominator
