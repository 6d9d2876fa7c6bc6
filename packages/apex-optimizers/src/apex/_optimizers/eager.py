"""The PyTorch path: applies a rule's statement to a bucket. `kernels/update.cuh` is its twin."""

from __future__ import annotations

import ctypes
from typing import Any, Callable, Optional, Sequence

import torch
from torch import Tensor

from apex._optimizers import narrow
from apex._optimizers.job import Job
from apex._optimizers.rounding import round_stochastically, state_noise, weight_noise

# Given the scalars, a 1-D piece of each list and the rule's arguments, changes in place the lists
# that the rule writes. Returns the piece's parts of the rule's norms, if it has any.
Statement = Callable[..., Optional[Sequence[Tensor]]]
# Does a whole job with one of PyTorch's fused operators and returns True, or declines.
Shortcut = Callable[[Job, "Scalars"], bool]

# Pieces keep a statement's temporaries small, and on a CPU within the cache.
_CPU_PIECE = 2**18
_DEVICE_PIECE = 2**24


class Scalars:
    """A job's controls, as numbers where reading them costs no sync, and else as 0-dim tensors."""

    def __init__(self, job: Job) -> None:
        self.device, self.dtype = job.bucket.device, job.bucket.compute_dtype
        controls = job.controls
        self.lr = self._read(controls.lr, self.dtype)
        self.step = self._read(controls.step, torch.int64)
        self.scale = self._read(controls.scale, self.dtype)
        self.skip: Any = False if controls.skip is None else self._read(controls.skip, torch.bool)
        self.flag = controls.flag
        self.clip: Any = 1.0
        if controls.norm is not None:
            norm = controls.norm + controls.clip_eps
            limit = controls.max_norm
            clipped = ~(norm <= limit) if controls.clip_eps else norm > limit
            self.clip = self._read(limit / norm, self.dtype)
            clipped = self._read(clipped, torch.bool)
            if isinstance(clipped, Tensor):
                self.clip = self.clip.masked_fill(~clipped, 1.0)
            elif not clipped:
                self.clip = 1.0

    def rounded(self, beta: float) -> float:
        """`beta` as the arithmetic holds it, so that 1 - beta is the kernel's."""
        return beta if self.dtype is torch.float64 else ctypes.c_float(beta).value

    def debias(self, beta: float, enabled: bool) -> Any:
        """1 / (1 - beta^step)."""
        if not enabled:
            return 1.0
        if isinstance(self.step, Tensor):
            return (1 - beta ** self.step.to(self.dtype)).reciprocal()
        correction = 1 - beta**self.step
        return 1 / correction if correction else float("inf")

    def flag_non_finite(self, values: Tensor) -> None:
        if self.flag is not None:
            self.flag.masked_fill_(~values.isfinite().all(), 1)

    def _read(self, value: Any, dtype: torch.dtype) -> Any:
        if not isinstance(value, Tensor):
            return value
        value = value.detach().reshape(())
        if "cpu" in (value.device.type, self.device.type):
            return value.to(dtype).item()
        return value.to(self.device, dtype)


def is_one(factor: Any) -> bool:
    return not isinstance(factor, Tensor) and factor == 1


def times(values: Tensor, factor: Any) -> Tensor:
    """The product, which may be `values` itself."""
    return values if is_one(factor) else values * factor


def apply(statement: Statement, shortcut: Shortcut | None, job: Job) -> None:
    scalars = Scalars(job)
    if scalars.skip is True and job.norms is None:
        return
    if shortcut is not None and shortcut(job, scalars):
        return
    length = _CPU_PIECE if job.bucket.device.type == "cpu" else _DEVICE_PIECE
    arguments = [
        value.to(scalars.device, scalars.dtype).flatten() if isinstance(value, Tensor) else value
        for value in job.arguments
    ]
    for index, size, *row in zip(job.bucket.indices, job.bucket.sizes, *job.lists):
        own = [value[index] if isinstance(value, Tensor) else value for value in arguments]
        flat = [tensor.detach().as_strided((tensor.numel(),), (1,)) for tensor in row]
        parts = []
        for start in range(0, size, length):
            pieces = flat if size <= length else [narrow.piece(t, start, length) for t in flat]
            parts.append(_apply_to_piece(statement, job, scalars, pieces, own, index, start))
        if job.norms is not None:
            job.norms[:, index] = _merge(parts, job.spec.max_norm) if parts else 0.0
    if job.norms is not None and job.controls.flag is not None:
        scalars.flag_non_finite(job.norms[:, job.bucket.indices])


def _apply_to_piece(
    statement: Statement,
    job: Job,
    scalars: Scalars,
    pieces: Sequence[Tensor],
    arguments: Sequence[Any],
    index: int,
    start: int,
) -> Any:
    roles = job.spec.roles
    skip: Any = scalars.skip
    may_skip = isinstance(skip, Tensor) or skip
    work = [
        piece.to(scalars.dtype, copy=may_skip)
        if role != "-" and piece.is_floating_point()
        else piece
        for role, piece in zip(roles, pieces)
    ]
    if job.spec.state_bits == 8:
        work[2:] = narrow.decode_moments(*pieces[2:5])
    model = pieces[-1]
    if job.model in ("r", "u") and not model.is_floating_point():
        work[1] = narrow.join_weights(work[1], model)
    elif job.model in ("r", "u"):
        work[1] = torch.where(work[1].to(model.dtype) == model, work[1], model.to(scalars.dtype))
    parts = statement(scalars, *work, *arguments)
    _round(job, pieces, work, (job.controls.seed or 0, scalars.step, index, start))
    if isinstance(skip, Tensor) or not skip:
        for role, piece, result in zip(roles + job.model, pieces, work):
            if role in "wu" and result is not piece:
                if may_skip:
                    result = torch.where(skip, piece, result.to(piece.dtype))
                piece.copy_(result)
    return parts


def _round(job: Job, pieces: Sequence[Tensor], work: list[Tensor], place: tuple[Any, ...]) -> None:
    """Turn the results in `work` into what the lists are to hold."""
    if job.spec.state_bits == 8:
        work[2:] = narrow.encode_moments(work[2], work[3], state_noise(work[2], *place))
    elif job.spec.state_bits == 16:
        noise = state_noise(work[2], *place)
        for at, bits in zip(range(2, len(work)), (noise & 0xFFFF, noise >> 16)):
            if pieces[at].dtype is torch.bfloat16:
                work[at] = narrow.round_to_bf16(work[at].float(), bits.int())
    if job.model == "u" and not pieces[-1].is_floating_point():
        rounding = (weight_noise(work[1], *place) >> 24).int() if job.stochastic else 0x80
        work[1], remainders = narrow.split_weights(work[1].float(), pieces[-1].dtype, rounding)
        work.append(remainders)
        return
    if job.stochastic:
        work[1] = round_stochastically(work[1], *place)
    if job.model:
        work.append(work[1])


def _merge(parts: Sequence[Sequence[Tensor]], max_norm: bool) -> Tensor:
    stacked = torch.stack([torch.stack(list(part)) for part in parts])
    return stacked.amax(0) if max_norm else stacked.sum(0).sqrt_()
