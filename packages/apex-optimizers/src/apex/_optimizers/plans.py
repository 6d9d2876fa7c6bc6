"""Each kernel's signature and launch choices. Needs no PyTorch."""

from __future__ import annotations

import struct
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Sequence

from apex._core.variant import Variant

KERNELS = Path(__file__).with_name("kernels")
MAX_LISTS = 6
FINISH_CAPACITY = 256
# What is left of 4 KiB of kernel parameters after the scalars.
_TABLE_BYTES = 3936
_CONTROLS = "PPPPPP fifffI"
_MOMENTS = "ffiffii"


class Spec(NamedTuple):
    """A multi-tensor kernel.

    `roles` has a letter for each list: `r` read, `w` written, `u` updated, `-` untouched.
    `parameters` are the codes of the kernel's own scalars, and it takes `norms` norms a tensor.
    With `state_bits` of 16 it rounds bf16 state stochastically, and with 8 it holds two moments as
    two lists of codes and one of scales.
    """

    name: str
    roles: str
    parameters: str = ""
    norms: int = 0
    max_norm: bool = False
    state_bits: int = 32


ADAM = Spec("adam", "ruuu", _MOMENTS)
ADAM_UNSCALING = ADAM._replace(roles="uuuu")
ADAM_16 = ADAM._replace(state_bits=16)
ADAM_8 = ADAM._replace(roles="ruuuu", state_bits=8)
SGD = Spec("sgd", "ruu", "fffiii")
SGD_PLAIN = SGD._replace(roles="ru-")
ADAGRAD = Spec("adagrad", "ruu", "ffi")
LION = Spec("lion", "ruu", "fff")
NOVOGRAD = Spec("novograd", "ruu", "P" + _MOMENTS)
LAMB_MOMENTS = Spec("lamb_moments", "rruu", _MOMENTS, norms=2)
LAMB_WEIGHTS = Spec("lamb_weights", "-urr", "PPi" + _MOMENTS)
LAMB_STAGE1 = Spec("lamb_stage1", "rruuw", "P" + _MOMENTS, norms=2)
LAMB_STAGE2 = Spec("lamb_stage2", "ru", "PPi")
MUON_MOMENTUM = Spec("muon_momentum", "r-u", "ff", norms=1)
MUON_DIRECTION = Spec("muon_direction", "rrw", "Pfff")
L2_NORMS = Spec("tensor_norms", "r", norms=1)
MAX_NORMS = L2_NORMS._replace(max_norm=True)
SCALE = Spec("scale_tensors", "rw")
SCALE_WITH_NORMS = SCALE._replace(norms=1)
AXPBY = Spec("axpby", "rrw", "ffii")
CLIP = Spec("clip_tensors", "u")

UPDATE_SCALE = Variant.of(KERNELS / "update_scale.cu", "PPPP ddii", threads=1)


@dataclass(frozen=True)
class TableVariant(Variant):
    """A variant whose leading parameters, of the codes `table`, are passed packed, as one bytes."""

    table: str = ""

    @classmethod
    def around(cls, table: str, rest: Variant) -> TableVariant:
        packed = f"{struct.calcsize(table)}s {rest.parameters}"
        return cls(
            rest.source, packed, rest.threads, rest.shared_bytes, rest.constants, table=table
        )

    def text(self) -> str:
        codes = f"{self.table} {self.parameters.partition(' ')[2]}"
        return Variant(self.source, codes, self.threads, self.shared_bytes, self.constants).text()


class Tiling(NamedTuple):
    """A block has `threads` threads, and each moves `groups` vectors of `vec` elements a list."""

    threads: int
    vec: int
    groups: int


class Plan(NamedTuple):
    """A variant whose blocks take `tile` elements, and whose launches take `capacity` tensors."""

    variant: Variant
    tile: int
    capacity: int


def choose_tiling(spec: Spec, types: Sequence[str]) -> Tiling:
    vec = 4 if "f32" in types else 8
    if spec.name == "tensor_norms":
        return Tiling(256, vec, 4)
    if spec.state_bits == 8:  # On an H100, 8% faster than blocks of 256.
        return Tiling(128, vec, 2)
    with_masters = len(types) > len(spec.roles) and types[1] == "f32" and spec.state_bits == 32
    if with_masters or (spec in (ADAM, SGD) and set(types) == {"f32"}):  # 0.5% faster on an H100.
        return Tiling(1024, vec, 1)
    return Tiling(256, vec, 2)


def plan(spec: Spec, types: Sequence[str], model: str = "", stochastic: bool = False) -> Plan:
    """`model` is the role of one more list, the 16-bit copy of master weights, or remainders."""
    roles = spec.roles + model
    remainder = {"i16": 16, "i8": 8}.get(types[-1], 0) if model else 0
    threads, vec, groups = choose_tiling(spec, types)
    capacity = _TABLE_BYTES // (8 * len(roles) + 16)
    table = f"{len(roles) * capacity}P {capacity}q {capacity}i {capacity}i"
    padded = [*types, *["f32"] * (MAX_LISTS - len(types))]
    variant = Variant.of(
        KERNELS / f"{spec.name}.cu",
        f"P {_CONTROLS} {spec.parameters}",
        threads=threads,
        shared_bytes=0,
        VEC=vec,
        GROUPS=groups,
        LISTS=len(roles),
        CAPACITY=capacity,
        READS=sum(1 << at for at, role in enumerate(roles) if role in "ru"),
        WRITES=sum(1 << at for at, role in enumerate(roles) if role in "wu"),
        MODEL=bool(model) and not remainder,
        REMAINDER=remainder,
        STATE_BITS=spec.state_bits,
        STOCHASTIC=stochastic,
        NORMS=spec.norms,
        MAX_NORM=spec.max_norm,
        **{f"T{at}": name for at, name in enumerate(padded)},
    )
    return Plan(TableVariant.around(table, variant), threads * vec * groups, capacity)


def finish_variant(spec: Spec) -> Variant:
    variant = Variant.of(
        KERNELS / "finish_norms.cu",
        "PPP i",
        threads=512,
        CAPACITY=FINISH_CAPACITY,
        NORMS=spec.norms,
        MAX_NORM=spec.max_norm,
    )
    return TableVariant.around(f"{FINISH_CAPACITY + 1}i {FINISH_CAPACITY}i", variant)
