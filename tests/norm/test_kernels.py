"""Each way of laying a row over threads, and each option, against fp64."""

import pytest

from tests.norm.oracle import BF16, F16, F32, check


@pytest.mark.parametrize(
    ("rows", "cols", "centered", "dtype"),
    [
        (70, 5, True, F32),
        (900, 128, False, BF16),
        (150, 768, True, BF16),
        (50, 1000, True, F16),
        (41, 4096, False, F32),
        (45, 4097, True, BF16),
        (9, 40000, True, BF16),
        (9, 32771, False, F32),
        (10, 140001, True, BF16),
    ],
)
def test_widths(device, rows, cols, centered, dtype):
    check(device, rows, cols, centered, dtype)


@pytest.mark.parametrize(
    "options",
    [
        {"x": BF16, "weight": F32, "residual": F32},
        {"x": F32, "y": BF16, "zero_centered": True, "memory_efficient": True},
        {"x": F16, "weight": None, "bias": F32, "residual": F16},
    ],
    ids=str,
)
def test_options(device, options):
    check(device, 37, 768, True, **options)
