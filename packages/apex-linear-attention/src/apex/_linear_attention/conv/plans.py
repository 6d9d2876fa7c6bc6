"""The convolution's kernels and their grids. Needs no PyTorch."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from apex._core.variant import Variant

_HERE = Path(__file__).parent
WIDEST = 8


class Tile(NamedTuple):
    """A block has `warps` runs of `steps` tokens, and each thread at most `vec` channels."""

    vec: int
    steps: int
    group: int
    warps: int


FORWARD, BACKWARD = Tile(4, 16, 8, 4), Tile(4, 56, 4, 2)


class Plan(NamedTuple):
    variant: Variant
    vec: int
    rows: int  # The tokens of a block.


def _plan(
    name: str, parameters: str, tile: Tile, overlap: int, channels: int, **constants: str | int
) -> Plan:
    bits = channels | tile.vec
    vec = bits & -bits
    constants.update(VEC=vec, STEPS=tile.steps, GROUP=tile.group)
    source, threads = _HERE / f"causal_conv_{name}.cu", 32 * tile.warps
    variant = Variant.of(source, parameters, threads=threads, shared_bytes=0, **constants)
    return Plan(variant, vec, tile.warps * (tile.steps - overlap))


def forward(x: str, weight: str, channels: int, width: int, silu: bool) -> Plan:
    return _plan(
        "forward", "PPPPP q iiii", FORWARD, 0, channels, T=x, W=weight, WIDTH=width, SILU=silu
    )


def backward(x: str, weight: str, channels: int, width: int, silu: bool, trains: bool) -> Plan:
    return _plan(
        "backward", "PPPPPPPP qq iiii", BACKWARD, width - 1, channels,
        T=x, W=weight, WIDTH=width, SILU=silu, TRAINS=trains,
    )  # fmt: skip
