"""fp32 master weights, which stand in for an optimizer's 16-bit parameters."""

from __future__ import annotations

import itertools
import weakref
from typing import Any, Mapping

import torch
import torch.distributed as dist
from torch import Tensor, nn

from apex._amp import multi_tensor
from apex._amp.edits import Edits, stamp
from apex._amp.options import HALF_DTYPES
from apex._amp.state import world_size
from apex._core.compat.tensors import version_of

# The attribute of a parameter that is known to be the same on every rank. apex.parallel sets it.
REPLICATED = "_apex_replicated"

_all: weakref.WeakSet[MasterWeights] = weakref.WeakSet()


def offer(param: Tensor, values: Tensor) -> None:
    """`values` are about to be rounded into `param`. Let its master keep them whole."""
    for weights in _all:
        weights.offer(param, values)


class MasterWeights:
    """The masters of one optimizer.

    The model stays the truth: wherever a weight was changed so that its master no longer rounds
    to it, the master follows. A write through `.data` shows only in the values, and may as well
    have been to the master. A master's magnitude, noted whenever we write to it, tells which.
    """

    def __init__(self, optimizer: Any, precise: Mapping[Tensor, Tensor] | None = None) -> None:
        self.optimizer = optimizer
        self.halves: list[Tensor] = []
        self.masters: list[Tensor] = []
        # The same and the parameters that need no master, group by group. Frozen ones are left out.
        self.half_groups: list[list[Tensor]] = []
        self.master_groups: list[list[Tensor]] = []
        self.plain_groups: list[list[Tensor]] = []
        self.plain: list[Tensor] = []
        self.master_of: dict[Tensor, Tensor] = {}
        self.half_of: dict[Tensor, Tensor] = {}
        self._magnitudes: list[Tensor] = []
        self._precise = dict(precise or {})  # Values from before the cast, until masters exist.
        self._frozen: list[Tensor] = []
        self._layout: list[list[int]] | None = None
        self._versions: list[int] = []
        self._noted: list[tuple[Tensor, Tensor, int, tuple[int, int]]] = []
        self.edits = Edits()
        self._uncleared: set[Tensor] = set()
        self._edited: tuple[Tensor | None, bool] = None, False
        self._restored = self._unverified = self._agreed = False
        _all.add(self)

    def refresh(self) -> None:
        """Swap masters into the groups for parameters that are new, or newly trainable."""
        thawed = any(param.requires_grad for param in self._frozen)
        if not thawed and self._layout == self._current_layout():
            return
        self.follow_model()
        half_of, noted = dict(self.half_of), dict(zip(self.masters, self._magnitudes))
        self.half_groups, self.master_groups, self.plain_groups, self._frozen = [], [], [], []
        for group in self.optimizer.param_groups:
            params = group["params"]
            halves, masters = [], []
            plain: list[Tensor] = []
            for index, param in enumerate(params):
                if param.requires_grad and param.dtype in HALF_DTYPES:
                    params[index] = self._adopt(param)
                    half_of[params[index]] = param
                if params[index] in half_of:
                    halves.append(half_of[params[index]])
                    masters.append(params[index])
                else:
                    (plain if param.requires_grad else self._frozen).append(param)
            self.half_groups.append(halves)
            self.master_groups.append(masters)
            self.plain_groups.append(plain)
        self.halves = [half for halves in self.half_groups for half in halves]
        self.masters = [master for masters in self.master_groups for master in masters]
        self.plain = [param for plain in self.plain_groups for param in plain]
        self.master_of = dict(zip(self.halves, self.masters))
        self.half_of = dict(zip(self.masters, self.halves))
        fresh = zip(self.masters, multi_tensor.magnitudes(self.masters))
        self._magnitudes = [noted.get(master, magnitude) for master, magnitude in fresh]
        self._layout = self._current_layout()
        self._precise.clear()
        self._note_versions()

    def follow_model(self) -> None:
        """Take up what was written to the model's weights since they last had the masters'."""
        for index, (half, version) in enumerate(zip(self.halves, self._versions)):
            if version_of(half) != version:
                _follow(half, self.masters[index])
                (self._magnitudes[index],) = multi_tensor.magnitudes([self.masters[index]])
        self._note_versions()

    def differing(self) -> Tensor | None:
        """A flag on the device for each master that `follow_values` must look at."""
        self.follow_model()
        return multi_tensor.differ(self.halves, self.masters) if self.halves else None

    @torch.no_grad()
    def follow_values(self, flags: list[bool] | None) -> None:
        """Take up writes through `.data`. Without the flags of `differing`, look at all masters."""
        if not self.halves or (flags is not None and not any(flags)):
            return
        noted = multi_tensor.stacked(self._magnitudes)
        now = multi_tensor.stacked(multi_tensor.magnitudes(self.masters))
        written = noted.view(torch.int32) != now.view(torch.int32)  # NaN must equal itself.
        chosen = flags or [True] * len(self.halves)
        lists = (self.halves, self.masters, written.unbind())
        multi_tensor.follow(*[list(itertools.compress(each, chosen)) for each in lists])
        # A master that was written to must still count as such if this step is skipped.
        now = multi_tensor.stacked(multi_tensor.magnitudes(self.masters))
        self._magnitudes = list(noted.where(written, now).unbind())

    def to_model(self) -> None:
        multi_tensor.copy(self.halves, self.masters)
        self._magnitudes = multi_tensor.magnitudes(self.masters)
        self._note_versions()

    def take_grads(self) -> None:
        """Give each master an fp32 copy of its weight's gradient, or None."""
        pairs = [(master, half.grad) for master, half in zip(self.masters, self.halves)]
        copies = iter(multi_tensor.widen([grad for _, grad in pairs if grad is not None]))
        for master, grad in pairs:
            master.grad = None if grad is None else next(copies)

    def note_grads(self) -> None:
        """Remember which of the model's gradients stand for the masters'."""
        self._noted = []
        for half, master in zip(self.halves, self.masters):
            if master.grad is not None:
                if half.grad is None:  # Only an earlier pass reached it. Leave something to clear.
                    half.grad = master.grad.to(half.dtype)
                self._noted.append((half, master, id(master.grad), stamp(half.grad)))
        self._uncleared = {half for half, *_ in self._noted}
        self.edits.note(self.halves, self.masters)

    def edited_grads(self) -> tuple[Tensor | None, bool]:
        """See `Edits.found`. It covers all passes whose gradients the masters still hold."""
        flag, written = self.edits.found(self.halves, self.masters, self._uncleared)
        earlier, was_written = self._edited
        if earlier is None or not self._uncleared:
            return flag, written
        return earlier if flag is None else flag | earlier.to(flag.device), written or was_written

    def before_pass(self) -> None:
        """The model's gradients are about to make way for new ones."""
        self.follow_cleared_grads()
        self._edited = self.edited_grads() if self._uncleared else (None, False)

    def follow_cleared_grads(self) -> None:
        """Clear the masters' gradients where `model.zero_grad()` has cleared the model's.

        It waits for the device only if one of the model's gradients has been written to.
        """
        written, noted, self._noted = [], self._noted, []
        for half, master, own, old in noted:
            if id(master.grad) != own:  # The caller has taken it over.
                continue
            if half.grad is None:
                master.grad = None
                self._uncleared.discard(half)
                continue
            self._noted.append((half, master, own, stamp(half.grad)))
            if stamp(half.grad) != old:
                written.append((half.grad, master))
        flags = multi_tensor.were_cleared([grad for grad, _ in written])
        cleared = [master for (_, master), gone in zip(written, flags) if gone]
        multi_tensor.zero_grads(cleared, set_to_none=False)
        self._uncleared.difference_update(self.half_of.get(master, master) for master in cleared)

    def drop_grads(self) -> None:
        self._noted, self._uncleared, self._edited = [], set(), (None, False)
        for master in self.masters:
            master.grad = None

    @torch.no_grad()
    def offer(self, param: Tensor, values: Tensor) -> None:
        target = self.master_of.get(param, self._precise.get(param))
        if target is None or (self._agreed and world_size() > 1):
            return
        # Values that were saved from 16-bit weights must not displace restored masters.
        if not torch.equal(values.to(param.dtype).to(values.dtype), values):
            target.copy_(values)

    def check_saved(self, saved: list[list[Tensor | None]]) -> None:
        """`saved` has an entry for each parameter of each group."""
        for number, (group, values) in enumerate(zip(self.optimizer.param_groups, saved)):
            for index, (param, value) in enumerate(zip(group["params"], values)):
                if value is not None and value.shape != param.shape:
                    raise ValueError(
                        f"the saved master of parameter {index} in group {number} must have shape "
                        f"{tuple(param.shape)}, got {tuple(value.shape)}"
                    )

    def saved(self) -> list[list[Tensor | None]]:
        masters = set(self.masters)
        return [
            [param.detach() if param in masters else None for param in group["params"]]
            for group in self.optimizer.param_groups
        ]

    @torch.no_grad()
    def restore(self, saved: list[list[Tensor | None]]) -> None:
        """Load what `saved()` gave. The model's weights may be loaded before or after this."""
        self.follow_model()
        masters = set(self.masters)
        for group, values in zip(self.optimizer.param_groups, saved):
            for param, value in zip(group["params"], values):
                if value is not None and param in masters:
                    param.copy_(value)
                    self._restored = True
        self._unverified = True

    def before_step(self) -> Tensor | None:
        """Returns `differing()`. By now the model has been loaded too, if it ever will be."""
        if self._unverified:
            self._versions, self._unverified = [-1] * len(self.halves), False
        self.follow_cleared_grads()
        return self.differing()

    @torch.no_grad()
    def agree_across_ranks(self) -> None:
        """Once, before the first backward: keep the masters of replicas from drifting apart.

        Ranks that agree on the 16-bit weights, say after a broadcast, need not agree on the bits
        that were rounded away. Replicas take rank 0's. Where we cannot tell who holds a copy of a
        weight, those bits are dropped.
        """
        if self._agreed:
            return
        self._agreed = True
        if world_size() == 1:
            return
        for half, master in zip(self.halves, self.masters):
            if getattr(half, REPLICATED, False):
                dist.broadcast(master.detach(), 0)
                _follow(half, master)
            elif not self._restored:
                master.copy_(half)
        self._magnitudes = multi_tensor.magnitudes(self.masters)

    @torch.no_grad()
    def _adopt(self, half: Tensor) -> Tensor:
        master = nn.Parameter(half.detach().float())
        if half in self._precise and self._precise[half].shape == half.shape:
            master.copy_(self._precise.pop(half))
            _follow(half, master)
        state = self.optimizer.state
        if half in state:
            state[master] = {key: _widened(value) for key, value in state.pop(half).items()}
        return master

    def _current_layout(self) -> list[list[int]]:
        return [list(map(id, group["params"])) for group in self.optimizer.param_groups]

    def _note_versions(self) -> None:
        self._versions = [version_of(half) for half in self.halves]


@torch.no_grad()
def _follow(half: Tensor, master: Tensor) -> None:
    master.copy_(master.where(master.to(half.dtype) == half, half.float()))


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in HALF_DTYPES else value
