"""Refuses an index or a length that is out of range, without making the host wait for a GPU.

A kernel that reads the values anyway checks them itself, with `include/refuse.cuh`.
"""

from __future__ import annotations

import functools
import struct

import torch
from torch import Tensor

from apex._core import modes, range_plans
from apex._core.custom_operators import define_check
from apex._core.dispatch import report_fallback
from apex._core.errors import KernelUnavailable
from apex._core.gpu import Gpu, Kernel, get_gpu
from apex._core.tensors import ceil_div


def in_range(
    name: str,
    values: Tensor,
    low: int,
    high: int,
    *,
    exempt: int | None = None,
    max_step: int | None = None,
) -> Tensor:
    """`values`, which must be integers from `low` to `high`, or else equal to `exempt`.

    With `max_step`, each must also exceed the one before it by 0 to `max_step`. Compute with the
    result and not with `values`, or a compiler drops the check.

    The error says "<name> must be from 0 to 7, got 99". A CPU raises it. A GPU prints it and fails
    an assertion, after which no kernel runs. Where only PyTorch's own operators can run, as in an
    exported graph, one of them refuses an index.
    """
    if modes.sees_custom_operators((values,)):
        return _as_operator(values, name, low, high, exempt, max_step)  # type: ignore[no-any-return]
    if modes.is_traced() or not modes.is_plain_eager((values,)):
        return _by_indexing(values, low, high, exempt, max_step)
    return _eagerly(values, name, low, high, exempt, max_step)


def _eagerly(
    values: Tensor, name: str, low: int, high: int, exempt: int | None, max_step: int | None
) -> Tensor:
    if modes.on_nvidia_gpu(values):
        try:
            read = (values if values.dtype is torch.int32 else values.long()).contiguous()
            count, read = read.numel(), read.resolve_neg()
            _kernel(get_gpu(read.get_device()), read.dtype).launch(
                ceil_div(count, range_plans.THREADS), read.data_ptr(), count, low, high,
                -1 if max_step is None else max_step, exempt is not None, exempt or 0,
                *_words(name),
            )  # fmt: skip
            return values
        except KernelUnavailable as error:
            report_fallback("check_range", error)
    if values.device.type != "cpu":
        return _by_indexing(values, low, high, exempt, max_step)
    bad, *found = _judged(values, low, high, exempt, max_step)
    if bad.any():
        value, least, most = [int(each[bad][0]) for each in found]
        raise RuntimeError(f"{name} must be from {least} to {most}, got {value}")
    return values


@functools.lru_cache(maxsize=None)
def _kernel(gpu: Gpu, dtype: torch.dtype) -> Kernel:
    return gpu.load(range_plans.VARIANTS["i32" if dtype is torch.int32 else "i64"])


@functools.lru_cache(maxsize=None)
def _words(name: str) -> tuple[int, ...]:
    size = 8 * range_plans.NAME_WORDS
    return struct.unpack(f"{range_plans.NAME_WORDS}Q", name.encode()[: size - 1].ljust(size, b"\0"))


def _judged(
    values: Tensor, low: int, high: int, exempt: int | None, max_step: int | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Flat: whether each value is bad, the value, and the least and the most that it may be."""
    flat = values.reshape(-1).long()
    least, most = torch.zeros_like(flat) + low, torch.zeros_like(flat) + high
    if max_step is not None:
        # Under tracing a limit may be a tensor on the CPU, which `clamp` would refuse.
        before = flat[:-1].maximum(least[1:]).minimum(most[1:])
        least = torch.cat((least[:1], before))
        most = torch.cat((most[:1], (before + max_step).minimum(most[1:])))
    bad = (flat < least) | (flat > most)
    return bad if exempt is None else bad & (flat != exempt), flat, least, most


def _by_indexing(
    values: Tensor, low: int, high: int, exempt: int | None, max_step: int | None
) -> Tensor:
    """Each value is fetched from its own place, but a bad one from beyond the last."""
    bad, flat, _, _ = _judged(values, low, high, exempt, max_step)
    places = torch.ones_like(flat).cumsum(0) - 1 + bad * flat.shape[0]
    found = flat.gather(0, places)  # If this fails, a label, an index or a length is out of range.
    return found.to(values.dtype).reshape(values.shape)


_as_operator = define_check(
    "in_range",
    "(Tensor values, str name, SymInt low, SymInt high, SymInt? exempt, SymInt? max_step)",
    _eagerly,
)
