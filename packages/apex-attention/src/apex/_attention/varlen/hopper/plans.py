"""The kernels' variants, and how a call is cut into tasks. Needs no PyTorch."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from apex._core.settings import Choice
from apex._core.variant import Variant

PATH = Choice("APEX_ATTENTION", ("auto", "pytorch"))
ARCH, WIDTHS, PART = 90, (64, 128, 256), 64
_HERE = Path(__file__).parent
_SHARED_BYTES, _ROWS_BYTES = 227 * 1024, 224 * 1024  # In all, and for the held and passing rows.
_SCHEDULE = Variant.of(_HERE / "attention_schedule.cu", "PPPP iiiiii", threads=1024)


def serves(width: int) -> bool:
    """Narrower heads run as the next of `WIDTHS`, since the copy engine pads them with zeros."""
    return width % 8 == 0 and width <= WIDTHS[-1]


def key_height(width: int) -> int:
    """The rows of a tile of keys."""
    return PART if width > 128 else 2 * PART


def variants(dtype: str, width: int, capped: bool) -> list[Variant]:
    """The schedule, forward, the queries' backward, and that of the keys."""
    width = next(full for full in WIDTHS if full >= width)
    buffers = 1 if width == 256 else 2

    def variant(name: str, maps: int, held_rows: int, step: int) -> Variant:
        slots = (_ROWS_BYTES // (2 * width) - buffers * held_rows) // step
        portable = Variant.of(
            _HERE / f"attention_{name}.cu",
            f"PPP iiiiii {'T' * maps} ff",
            threads=384,
            shared_bytes=_SHARED_BYTES,
            T=dtype,
            WIDTH=width,
            CAPPED=capped,
            STEP=step,
            BUFFERS=buffers,
            SLOTS=min(slots, 8),
        )
        return replace(portable, only_arch=ARCH)

    step = 128 if width == 64 and not capped else 64  # As many as the registers hold.
    return [
        _SCHEDULE,
        variant("forward", 4, 2 * PART, 64 if width == 256 else 128),
        variant("queries_backward", 6, 4 * PART, step),
        variant("keys_backward", 6, 2 * key_height(width), step),
    ]


def heads_of_a_key_task(group: int, tiles: float, sms: int) -> int:
    """How many of a key head's `group` of query heads one task sums, given all key heads' `tiles`.

    With fewer, there are enough tasks to keep the GPU busy, but their results must be added up.
    """
    fitting = (n for n in range(group, 1, -1) if group % n == 0 and tiles * group / n >= 2.5 * sms)
    return next(fitting, 1)
