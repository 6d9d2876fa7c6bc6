"""The kernel variants of the focal loss, which depend on the dtype alone. Needs no PyTorch."""

from __future__ import annotations

from pathlib import Path
from typing import Iterator, NamedTuple

from apex._core.variant import ITEM_SIZES, Variant

_FOLDER = Path(__file__).parent
_THREADS, _BATCH = 128, 4


class Plan(NamedTuple):
    variant: Variant
    elements: int  # Of a block.


def _plan(name: str, parameters: str, dtype: str, rounds: int) -> Plan:
    source = _FOLDER / f"focal_loss_{name}.cu"
    variant = Variant.of(source, parameters, threads=_THREADS, T=dtype, BATCH=_BATCH, ROUNDS=rounds)
    return Plan(variant, _THREADS * _BATCH * rounds * 16 // ITEM_SIZES[dtype])


def forward(dtype: str) -> Plan:
    return _plan("forward", "PPPP q ii fff", dtype, rounds=8)


def backward(dtype: str) -> Plan:
    return _plan("backward", "PPPPP q ii fff", dtype, rounds=2)


def prebuilt(arch: int) -> Iterator[Variant]:
    for dtype in ("f32", "f16"):
        yield from (forward(dtype).variant, backward(dtype).variant)
