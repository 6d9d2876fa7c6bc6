"""The kernel that adds up the partial sums of a parameter's gradient. Needs no PyTorch."""

from __future__ import annotations

from pathlib import Path

from apex._core.variant import Variant

COLUMNS = 16  # A block sums so many.
_SOURCE = Path(__file__).with_name("column_sums.cu")


def variant(first: str, second: str) -> Variant:
    """For one or two tables, whose sums have these types."""
    return Variant.of(_SOURCE, "PPP ii", threads=256, FIRST=first, SECOND=second, COLUMNS=COLUMNS)
