"""What amp keeps for one optimizer: gradients set aside during backward, and pending skips."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from apex._amp import edits, multi_tensor, wrappers
from apex._amp.held import Held
from apex._amp.masters import MasterWeights
from apex._amp.options import HALF_DTYPES
from apex._amp.scaler import Check, Deferred, LossScaler, read_checks
from apex._amp.state import world_size
from apex._amp.strays import Strays
from apex._core import compat
from apex._core.compat import training

# The stashes of the `scale_loss` blocks that have not ended.
in_blocks: list[Stash] = []


class Stash:
    """An optimizer's `_amp_stash`."""

    def __init__(self, optimizer: Any, weights: MasterWeights | None) -> None:
        self.optimizer, self.weights = optimizer, weights
        self.lazy_init_called = False
        # True from `set_aside` to `unscale`, which `delay_unscale` stretches over several blocks.
        self.params_have_scaled_gradients = False
        self.scale: float | Tensor | None = None
        self.strays = Strays(self._is_stray)
        # Whether the unscaled gradients wait for a later pass to reduce them across ranks.
        self.unreduced = False
        self.deferred: list[Deferred] = []
        self._last_pass_unreduced: bool | None = None
        self._by_hand = self._searched = False
        self._held = Held((), {})
        self._unmastered: list[Tensor] = []
        self._checks: list[Check] = []

    def lazy_init(self) -> None:
        self.lazy_init_called = True
        if self.weights is not None:
            self.weights.refresh()

    def prepare(self) -> None:
        """As a block begins."""
        self.lazy_init()
        self.strays.watch(self._plain() + ([] if self.weights is None else self.weights.halves))
        if self.weights is not None:
            self.weights.agree_across_ranks()
        if not self._searched:
            self._searched = True
            wrappers.search()

    def prepare_by_hand(self) -> None:
        """For a client that scales the loss itself, and then calls `unscale`."""
        self.prepare()
        self.set_aside()
        self._by_hand = True

    def set_aside(self, claimed: set[int] | None = None) -> None:
        """Put away the gradients held so far, so that only new ones are unscaled.

        `claimed` has the ids of the parameters that another optimizer sees to, and gains ours.
        """
        if self.params_have_scaled_gradients:
            self._held.drop_discarded()
            return
        params, half_of = self._plain(), {}
        if claimed is not None:
            params = [param for param in params if id(param) not in claimed]
            claimed.update(map(id, params))
        self._unmastered = params
        if self.weights is not None:
            self.weights.before_pass()
            # A stray gradient stays in sight, so that it is either cleared or refused.
            halves = [half for half in self.weights.halves if id(half) not in self.strays.found]
            multi_tensor.zero_grads(halves, set_to_none=True)
            params, half_of = params + self.weights.masters, self.weights.half_of
        self._held = Held(params, half_of)
        self.params_have_scaled_gradients = True

    def begin_pass(self, handed_over: set[int]) -> None:
        """From within a backward pass, after `set_aside`."""
        assert self.scale is not None
        self._last_pass_unreduced = wrappers.leave_unreduced(self.strays.watched)
        if self.unreduced and not self._last_pass_unreduced:
            self._held.hand_over(self.scale, handed_over)
        if self._held:  # Twice, to come after the wrappers that finish their reduction then.
            mark = self._held.mark
            training.after_this_backward(lambda: training.after_this_backward(mark))

    def unscale(self, scaler: LossScaler) -> None:
        """Leave each gradient as what was held, plus what is new divided by the scale."""
        if not self.params_have_scaled_gradients:
            self.lazy_init()
            self._unmastered = self._plain()
            self.strays.forget()  # The client has scaled them.
        self._held.drop_discarded()
        params = self._unmastered
        if self.weights is not None:
            self.weights.take_grads()
            params = params + self.weights.masters
        scale = scaler._current_scale() if self.scale is None else self.scale
        flags = multi_tensor.unscale_grads(params, scale)
        scaler._note(flags)
        # Until FSDP2 reduces gradients, it keeps them to itself.
        withheld = not flags and world_size() > 1 and any(map(compat.is_dtensor, params))
        if self._last_pass_unreduced is not None:
            self.unreduced = self._last_pass_unreduced or withheld
        self._held.add_back()
        self._end_backward()

    def put_back(self) -> None:
        """Undo `set_aside`, and drop whatever a failed backward left."""
        if self.params_have_scaled_gradients:
            self._held.drop_discarded()
            masters = [] if self.weights is None else self.weights.masters + self.weights.halves
            self._held.put_back(self._unmastered + masters)
            self._end_backward()
        self.scale = None

    def _end_backward(self) -> None:
        self._stop_scaling()
        if self.weights is not None:
            self.weights.note_grads()

    def _stop_scaling(self) -> None:
        self._held, self.scale, self._last_pass_unreduced = Held((), {}), None, None
        self.params_have_scaled_gradients = self._by_hand = self.strays.expected = False

    def forget(self) -> None:
        """The gradients are about to be cleared."""
        by_hand = self._by_hand
        self._stop_scaling()
        self.strays.forget()
        self.unreduced, self.deferred, self._by_hand = False, [], by_hand

    def _is_stray(self, param: Tensor) -> bool:
        scaling = [stash for stash in in_blocks if stash.params_have_scaled_gradients]
        if self._by_hand or self in scaling:
            return False
        if self in in_blocks or self.params_have_scaled_gradients:
            return True
        if self.weights is not None and param.dtype in HALF_DTYPES:
            return True
        return bool(scaling) and not any(id(param) in stash.strays.watched for stash in scaling)

    def before_step(self) -> None:
        """Refuse stray or edited gradients, and update the masters. It shares the step's wait."""
        self.lazy_init()
        self.settle()
        stray = self.strays.uncleared()
        differing = None if self.weights is None else self.weights.before_step()
        edited, written = (None, False) if self.weights is None else self.weights.edited_grads()
        found, changed, read = read_checks(stray, differing, edited)
        if stray is not None and (found[0] if found else stray.item()):
            raise RuntimeError(
                "step() found gradients that did not come from the scaled loss of this optimizer: "
                "call backward on what `with amp.scale_loss(loss, optimizers)` yields, inside the "
                "block, and name there each optimizer that it reaches. Or call zero_grad after "
                "a backward pass that is not meant for this optimizer"
            )
        if edited is not None and (read[0] if read else written and edited.item()):
            raise RuntimeError(edits.MESSAGE)
        self.strays.forget()
        if self.weights is not None:
            self.weights.follow_values(changed)

    def expect(self, check: Check) -> None:
        """Skip the next step if `check` turns out to be an overflow."""
        self._checks = [old for old in self._checks if old.overflow is not False] + [check]

    def take_overflow(self) -> Check | None:
        """The last overflow since this was last asked."""
        self.settle()
        read_checks()
        checks, self._checks = self._checks, []
        return next((check for check in reversed(checks) if check.overflow), None)

    def settle(self) -> None:
        """No pass will reduce the gradients now, so this rank's own overflows count."""
        deferred, self.deferred = self.deferred, []
        for each in deferred:
            self.expect(each.check())

    @property
    def already_patched(self) -> bool:
        """Whether the next step will be skipped."""
        read_checks()
        return any(check.overflow for check in self._checks) or any(d.flag for d in self.deferred)

    @already_patched.setter
    def already_patched(self, value: bool) -> None:
        if not value:
            self._checks, self.deferred = [], []
        elif not self.already_patched:
            raise ValueError("already_patched can only be set to False, which cancels a skip")

    @property
    def all_fp16_params(self) -> list[Tensor]:
        if self.weights is not None:
            return self.weights.halves
        return [param for param in self._params() if param.dtype in HALF_DTYPES]

    @property
    def all_fp32_params(self) -> list[Tensor]:
        return [param for param in self._params() if param.dtype not in HALF_DTYPES]

    def __getattr__(self, name: str) -> Any:
        """The lists that exist only with master weights."""
        weights = vars(self).get("weights")
        if weights is None or name not in _MASTER_LISTS:
            raise AttributeError(f"this optimizer's _amp_stash has no attribute {name!r}")
        self.lazy_init()
        return getattr(weights, _MASTER_LISTS[name])

    def _plain(self) -> list[Tensor]:
        return self._params() if self.weights is None else self.weights.plain

    def _params(self) -> list[Tensor]:
        return [param for group in self.optimizer.param_groups for param in group["params"]]


_MASTER_LISTS = {
    "all_fp32_from_fp16_params": "masters",
    "all_fp32_from_fp32_params": "plain",
    "fp16_groups": "half_groups",
    "fp32_from_fp16_groups": "master_groups",
    "fp32_from_fp32_groups": "plain_groups",
}
