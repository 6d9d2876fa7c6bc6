"""Which kernel variant serves which problem. Needs no PyTorch.

Lengths only ever choose among a few fixed layouts, so a changing one soon stops compiling.
"""

from __future__ import annotations

import functools
from pathlib import Path
from typing import NamedTuple

from apex._core.variant import ITEM_SIZES, Variant

KERNELS = Path(__file__).with_name("kernels")
# Columns are ints in the kernels, which also form indices a little past a row's end.
MAX_COLS = 2**31 - 2**20
SCALE_BLOCK = 2048
ROTARY_HEADS = 2

cached = functools.lru_cache(maxsize=1024)


class Plan(NamedTuple):
    """A variant whose blocks take `rows` rows each, or one of the `tiles` parts of those."""

    variant: Variant
    rows: int = 1
    tiles: int = 1

    def blocks(self, rows: int) -> int:
        return -(-rows // self.rows) * self.tiles


class Loss(NamedTuple):
    dtype: str
    cols: int
    smoothed: bool = False
    weighted: bool = False


class Softmax(NamedTuple):
    dtype: str
    cols: int
    causal: bool = False
    masked: bool = False


def vector_length(dtype: str) -> int:
    return 16 // ITEM_SIZES[dtype]


def _loss_variant(name: str, parameters: str, loss: Loss, threads: int, **rest: int) -> Variant:
    return Variant.of(
        (KERNELS if name == "in_place" else KERNELS.with_name("cross_entropy"))
        / f"cross_entropy_{name}.cu",
        parameters,
        threads=threads,
        T=loss.dtype,
        SMOOTHED=loss.smoothed,
        WEIGHTED=loss.smoothed and loss.weighted,
        **rest,
    )


@cached
def loss_forward(loss: Loss) -> Plan:
    threads, batch = 256, 4
    row_threads = 32 if loss.cols <= 1024 * vector_length(loss.dtype) else threads
    variant = _loss_variant(
        "forward", "PPPPPPP qqq i f", loss, threads, ROW_THREADS=row_threads, BATCH=batch
    )
    return Plan(variant, threads // row_threads)


@cached
def loss_backward(loss: Loss) -> Plan:
    threads, batch = 256, 2
    # A row's first tile starts up to seven vectors early, on a 128-byte line.
    vectors = loss.cols // vector_length(loss.dtype) + 7
    row_threads = 32 if vectors <= 2048 else threads
    variant = _loss_variant(
        "backward", "PPPPPPP qqqq i I f", loss, threads, ROW_THREADS=row_threads, BATCH=batch
    )
    return Plan(variant, threads // row_threads, -(-vectors // (row_threads * batch)))


@cached
def loss_in_place(loss: Loss, max_shared_bytes: int) -> Variant:
    vectors = loss.cols // vector_length(loss.dtype)
    # Two blocks on an SM take turns to wait, but a row that needs all its shared memory is better
    # off with that: on an H100, 128256 classes take 1.06 times the floor in place of 1.32.
    threads, blocks = (1024, 1) if 16 * vectors > 0.6 * max_shared_bytes else (512, 2)
    stash = (max_shared_bytes // blocks - 1024) // (16 * threads)
    if vectors <= 1024:
        threads, stash = 128, 8
    return _loss_variant(
        "in_place",
        "PPPPPPP qq i f",
        loss,
        threads,
        shared_bytes=16 * threads * stash,
        STASH=stash,
        BATCH=2 if loss.smoothed else 4,
    )


@cached
def scale_gradient(source: str, target: str) -> Variant:
    path = KERNELS / "scale_gradient.cu"
    return Variant.of(path, "PPP q", threads=SCALE_BLOCK // 8, SOURCE=source, TARGET=target)


def _softmax_layout(softmax: Softmax) -> tuple[int, int, bool]:
    """Threads of a row, vectors of a thread, and whether a row is longer than those hold."""
    vectors = max(16, -(-softmax.cols // vector_length(softmax.dtype)))
    capacity = 1 << (vectors - 1).bit_length()
    if capacity > 4096:
        return 512, 4, True
    row_threads = min(512, max(16, capacity // 4))
    return row_threads, capacity // row_threads, False


def _softmax_plan(name: str, parameters: str, softmax: Softmax, **rest: bool) -> Plan:
    row_threads, vectors, long = _softmax_layout(softmax)
    threads = max(128, row_threads)
    variant = Variant.of(
        KERNELS / f"softmax_{name}.cu",
        parameters,
        threads=threads,
        T=softmax.dtype,
        ROW_THREADS=row_threads,
        VECTORS=vectors,
        LONG=long,
        RAGGED=softmax.cols % vector_length(softmax.dtype) != 0,
        CAUSAL=softmax.causal,
        **rest,
    )
    return Plan(variant, threads // row_threads)


@cached
def softmax_forward(softmax: Softmax) -> Plan:
    return _softmax_plan("forward", "PPP QQQ 3q ii f", softmax, MASKED=softmax.masked)


@cached
def softmax_backward(softmax: Softmax) -> Plan:
    return _softmax_plan("backward", "PPP QQ i f", softmax)


@cached
def rotary(dtype: str, table: str, angles: bool, vector: int) -> Variant:
    return Variant.of(
        KERNELS / "rotary.cu",
        "PPPPPPP 4q 4q Qq IIII iii",
        threads=256,
        T=dtype,
        TABLE=table,
        ANGLES=angles,
        VEC=vector,
        HEADS=ROTARY_HEADS,
    )
