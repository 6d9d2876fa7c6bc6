"""The kernel variants of `ranges.in_range`, for families to prebuild. Needs no PyTorch."""

from __future__ import annotations

from pathlib import Path

from apex._core.variant import Variant

NAME_WORDS = 12  # Of 8 bytes each.
THREADS = 256
_SOURCE = Path(__file__).with_name("check_range.cu")

VARIANTS = {
    index: Variant.of(
        _SOURCE, f"P qqqqqq {NAME_WORDS}Q", threads=THREADS, INDEX=index, NAME_WORDS=NAME_WORDS
    )
    for index in ("i32", "i64")
}
