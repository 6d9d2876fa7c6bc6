"""The loss scale, and the overflow checks that steer it.

A check leaves a flag on the device. Flags are read together, when the host first needs one, which
is normally in `step()`. Until then the scale is worked out on the device, so that gradient
accumulation and several losses still cost one wait a step.
"""

from __future__ import annotations

import itertools
from typing import Any, Iterable

import torch
from torch import Tensor

from apex._amp.options import parse_loss_scale, positive_number
from apex._core import compat

# The least scale unless one is given: the smallest normal fp16 number.
DEFAULT_FLOOR = 2.0**-14
# A loop that never steps must not pile up flags.
_MOST_UNREAD = 1024


class Check:
    """Whether one backward pass overflowed. `overflow` is None until `read_checks` has run."""

    def __init__(self, scaler: LossScaler, flag: Tensor) -> None:
        self.scaler, self.flag = scaler, flag
        self.overflow: bool | None = None


class Deferred:
    """The flag of a pass whose gradients stay on their rank for now.

    If it moved the scale at once, ranks would go on to reduce gradients of different scales.
    """

    def __init__(self, scaler: LossScaler) -> None:
        self.scaler, self.flag = scaler, scaler._overflow_buf.reshape(1) != 0
        self._check: Check | None = None

    def check(self) -> Check:
        if self._check is None:
            self._check = self.scaler._check_only(self.flag)
        return self._check


_unread: list[Check] = []


def read_checks(*others: Tensor | None) -> list[list[bool] | None]:
    """Bring every scaler up to date, with one wait for the device.

    Returns the flags in each of `others`, or None where reading them would take another wait.
    """
    checks = _unread[:]
    flags = [check.flag for check in checks]
    readable = [t is not None and (bool(checks) or t.device.type == "cpu") for t in others]
    flags += [t.reshape(-1) for t, read in zip(others, readable) if read and t is not None]
    if not flags:
        return [None] * len(others)
    flags = [flag.to(flags[0].device) for flag in flags]
    found = iter((flags[0] if len(flags) == 1 else torch.cat(flags)).tolist())
    del _unread[: len(checks)]
    for check, flag in zip(checks, found):
        check.overflow = bool(flag)
        check.scaler._advance(check.overflow)
    return [
        list(itertools.islice(found, t.numel())) if read and t is not None else None
        for t, read in zip(others, readable)
    ]


class LossScaler:
    """A fixed loss scale, or with `"dynamic"` one that follows the gradients.

    A dynamic scale is divided by `scale_factor` at each overflow, and multiplied by it after
    `scale_window` backward passes without one.
    """

    __module__ = "apex.amp.scaler"  # The name in checkpoints.

    def __init__(
        self,
        loss_scale: float | str,
        init_scale: float = 2.0**16,
        scale_factor: float = 2.0,
        scale_window: int = 2000,
        min_loss_scale: float | None = None,
        max_loss_scale: float = 2.0**24,
    ) -> None:
        loss_scale = parse_loss_scale(loss_scale)
        self._max_loss_scale = positive_number("max_loss_scale", max_loss_scale)
        if min_loss_scale is not None and not 0 <= min_loss_scale <= self._max_loss_scale:
            raise ValueError(
                f"min_loss_scale must lie between 0 and max_loss_scale ({max_loss_scale}), "
                f"got {min_loss_scale}"
            )
        if not scale_factor > 1:
            raise ValueError(f"scale_factor must be greater than 1, got {scale_factor}")
        if not scale_window >= 1:
            raise ValueError(f"scale_window must be at least 1, got {scale_window}")
        self.dynamic = loss_scale == "dynamic"
        start = min(positive_number("init_scale", init_scale), self._max_loss_scale)
        self._scale = start if self.dynamic else float(loss_scale)
        self._count = 0
        self._window = scale_window
        self._scale_factor = scale_factor
        self._min_loss_scale = min_loss_scale
        self._forced = False
        self._latest: Check | None = None
        self._buffer: Tensor | None = None
        self._device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        # The scale and count on the device, ahead of the host's, and the flags that they lack.
        self._ahead: tuple[Tensor, Tensor] | None = None
        self._unapplied: list[Tensor] = []

    def loss_scale(self) -> float:
        return self._loss_scale

    def clear_overflow_state(self) -> None:
        self._has_overflow = False
        if self._buffer is not None:
            self._buffer.zero_()

    def update_scale(self) -> bool:
        """Act on what was found since `clear_overflow_state`. True if the step must be skipped."""
        check = self._check()
        read_checks()
        return bool(check.overflow)

    @property
    def _loss_scale(self) -> float:
        read_checks()
        return self._scale

    @_loss_scale.setter
    def _loss_scale(self, value: float) -> None:
        read_checks()
        self._scale = positive_number("loss_scale", value)

    @property
    def _unskipped(self) -> int:
        read_checks()
        return self._count

    @_unskipped.setter
    def _unskipped(self, value: int) -> None:
        read_checks()
        self._count = int(value)

    @property
    def _scale_seq_len(self) -> int:
        return self._window

    @_scale_seq_len.setter
    def _scale_seq_len(self, value: int) -> None:
        read_checks()
        self._window = value

    @property
    def _has_overflow(self) -> bool:
        read_checks()
        return self._forced or bool(self._latest and self._latest.overflow)

    @_has_overflow.setter
    def _has_overflow(self, value: bool) -> None:
        self._forced, self._latest = bool(value), None

    @property
    def _overflow_buf(self) -> Tensor:
        if self._buffer is None:
            self._buffer = torch.zeros(1, dtype=torch.int32, device=self._device)
        return self._buffer

    @_overflow_buf.setter
    def _overflow_buf(self, value: Tensor) -> None:
        self._buffer = value

    @property
    def _floor(self) -> float:
        return self._min_loss_scale or min(DEFAULT_FLOOR, self._max_loss_scale)

    def _note(self, flags: Iterable[Tensor]) -> None:
        """Gather the flags of an unscaling."""
        for flag in flags:
            if self._buffer is None:
                self._device = flag.device
            buffer = self._overflow_buf
            torch.logical_or(buffer, flag.to(buffer.device), out=buffer)

    def _check(self) -> Check:
        """`update_scale`, without waiting for the answer."""
        if len(_unread) >= _MOST_UNREAD:
            read_checks()
        flag = self._overflow_buf.reshape(1) != 0
        self._latest = check = Check(self, flag.fill_(True) if self._forced else flag)
        _unread.append(check)
        self._unapplied.append(check.flag)
        return check

    def _check_only(self, flag: Tensor) -> Check:
        self.clear_overflow_state()
        self._note([flag])
        return self._check()

    def _advance(self, overflow: bool) -> None:
        self._ahead, self._unapplied = None, []
        self._count = 0 if overflow else self._count + 1
        if self.dynamic and overflow:
            self._scale = max(self._scale / self._scale_factor, self._floor)
        elif self.dynamic and self._count >= self._window:
            self._scale = min(self._scale * self._scale_factor, self._max_loss_scale)
            self._count = 0

    def _current_scale(self) -> float | Tensor:
        """`loss_scale()`, without waiting: the rule of `_advance`, run on the device."""
        if not self.dynamic:
            return self._scale
        for flag in self._unapplied:
            overflow = flag[0]
            scale, count = self._ahead or (
                torch.full((), self._scale, dtype=torch.float32, device=flag.device),
                torch.full((), self._count, device=flag.device),
            )
            count = (count + 1) * ~overflow
            grow = count >= self._window
            lower = (scale / self._scale_factor).clamp(min=self._floor)
            higher = (scale * self._scale_factor).clamp(max=self._max_loss_scale)
            self._ahead = lower.where(overflow, higher.where(grow, scale)), count * ~grow
        self._unapplied = []
        return self._scale if self._ahead is None else self._ahead[0]

    def __getstate__(self) -> dict[str, Any]:
        """Plain values, under the names that Apex's checkpoints use."""
        names = (
            "dynamic _loss_scale _unskipped _scale_seq_len _scale_factor "
            "_min_loss_scale _max_loss_scale"
        )
        return {name: getattr(self, name) for name in names.split()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        LossScaler.__init__(self, "dynamic")
        for name in self.__getstate__().keys() & state.keys():
            setattr(self, name, state[name])


compat.allow_loading(LossScaler)
