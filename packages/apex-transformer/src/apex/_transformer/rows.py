"""What the plans of kernels that work row by row have in common. Needs no PyTorch.

Lengths only ever choose among a few fixed layouts, so a changing one soon stops compiling.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from apex._core.errors import KernelUnavailable
from apex._core.variant import ITEM_SIZES, Variant

# Columns are ints in the kernels, which also form indices a little past a row's end.
MAX_COLS = 2**31 - 2**20

cached = functools.lru_cache(maxsize=1024)


class RowPlan(NamedTuple):
    """A variant whose blocks take `rows` rows each, or one of the `tiles` parts of those."""

    variant: Variant
    rows: int = 1
    tiles: int = 1

    def blocks(self, rows: int) -> int:
        return -(-rows // self.rows) * self.tiles


def vector_length(dtype: str) -> int:
    return 16 // ITEM_SIZES[dtype]


def require_indexable(what: str, size: int) -> None:
    """Send a dimension that the kernels cannot count to the reference."""
    if size > MAX_COLS:
        raise KernelUnavailable(f"kernels take at most {MAX_COLS} {what}", "Split the tensor.")
