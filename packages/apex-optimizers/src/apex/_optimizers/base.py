"""What all optimizer classes share: gathering tensors, state, step counts and loss scaling."""

from __future__ import annotations

import functools
from itertools import repeat
from typing import Any, Callable, ClassVar, Container, Iterable, List, Optional, Sequence

import torch
from torch import Tensor

from apex._core import compat
from apex._core.compat.optimizers import zero_all
from apex._optimizers import checkpoints, counts, groups, rates, rules, storage
from apex._optimizers.controls import Controls
from apex._optimizers.engine import Batch
from apex._optimizers.gather import Gatherer, Part
from apex._optimizers.groups import Group as Group
from apex._optimizers.layout import HALF_DTYPES
from apex._optimizers.loss_scale import read_loss_scale
from apex._optimizers.narrow import CODED_MOMENTS, REMAINDERS, SCALES
from apex._optimizers.storage import MASTER, Bits

Closure = Optional[Callable[[], Any]]
Marks = Optional[List[Any]]

_DEFAULTS = Controls()


class FusedOptimizer(torch.optim.Optimizer):
    """A subclass names its state and its options, and implements `_update`.

    No tensor of `param_groups` or `state` is remembered from one step to the next, so a caller may
    replace any part of them.
    """

    # The keys of a parameter's state, in the order of the rule's lists.
    _STATE: ClassVar[tuple[str, ...]]
    # Its attributes that a copy must keep.
    _OPTIONS: ClassVar[tuple[str, ...]] = ()
    # Whether the rule depends on the step count.
    _COUNTS_STEPS: ClassVar[bool] = True
    # Whether it heeds a group's `max_grad_norm`.
    _CLIPS: ClassVar[bool] = False
    # Whether it has `state_bits` and `remainder_bits`.
    _NARROWS: ClassVar[bool] = False

    # Tells state that was cleared from state that was never made.
    _had_state = False
    # Whether state has been loaded since the last step.
    _just_loaded = False
    # Whether it has counted steps before it had any state.
    _idled = False
    # Whether some parameter may have missed steps of its group.
    _uneven = False
    # A pickle may lack these.
    state_bits: Bits = 32
    remainder_bits: int | None = None
    _rate_links: tuple[rates.Link, ...] = ()

    def __init__(
        self,
        params: Iterable[Any],
        defaults: Group,
        *,
        set_grad_none: bool,
        master_weights: bool,
        stochastic_rounding: bool,
        amsgrad: bool = False,
        capturable: bool = False,
        state_bits: Bits = 32,
        remainder_bits: int | None = None,
    ) -> None:
        if amsgrad:
            raise RuntimeError(
                f"{type(self).__name__} has no AMSGrad variant; pass amsgrad=False, "
                "or use torch.optim.Adam"
            )
        storage.check_options(state_bits, remainder_bits, master_weights, stochastic_rounding)
        self.state_bits = state_bits
        self.remainder_bits = int(remainder_bits) if remainder_bits else None
        self.set_grad_none = set_grad_none
        self.master_weights = master_weights
        self.stochastic_rounding = stochastic_rounding
        self.capturable = capturable
        # Masters that were asked for before their parameter's first step.
        self._early_masters: dict[Tensor, Tensor] = {}
        super().__init__(params, defaults)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        return self.__dict__.get("_step_supports_amp_scaling", self.capturable)

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, value: bool) -> None:
        self.__dict__["_step_supports_amp_scaling"] = value

    @functools.cached_property
    def _dummy_overflow_buf(self) -> Tensor:
        """A flag for subclasses that call `amp_C` themselves."""
        devices = [p.device for group in self.param_groups for p in group["params"]]
        device = min(devices, key=lambda device: device.type == "cpu", default=None)
        return torch.zeros(1, dtype=torch.int32, device=device)

    def step(self, closure: Closure = None) -> Any:
        """Update every parameter that has a gradient. Returns what `closure` returns, if given."""
        return self._run(closure, None)

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        """PyTorch wraps `step` with this. Its own wrapper takes longer than our launches do."""
        observed = torch.optim.Optimizer.profile_hook_step(func)

        @functools.wraps(func)
        def step(self: FusedOptimizer, *args: Any, **kwargs: Any) -> Any:
            return (observed if compat.step_is_observed(self) else func)(self, *args, **kwargs)

        return step

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """Drop the gradients or fill them with zeros. By default `set_grad_none` decides."""
        params = [param for group in self.param_groups for param in group["params"]]
        if self.set_grad_none if set_to_none is None else set_to_none:
            for param in params:
                param.grad = None
            return
        grads = [param.grad for param in params if param.grad is not None]
        if grads and all(type(g) is Tensor and not (g.requires_grad or g.is_sparse) for g in grads):
            zero_all(grads)  # PyTorch's method would launch a kernel for each.
        else:
            super().zero_grad(False)

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        given = group["lr"]
        try:
            groups.check_heeded(self, group, self._CLIPS, self._NARROWS)
            self._carry_count(group)
            self._adopt(group)
        except Exception:
            self.param_groups.pop()
            raise
        self._rate_links = (*self._rate_links, *rates.link(given, group["lr"]))

    def _carry_count(self, group: Group) -> None:
        """Parameters that move to a new group with their moments must keep their count too."""
        states = [self.state.get(param) or {} for param in group["params"]]
        keys = (storage.MOMENTS[0], CODED_MOMENTS[0])
        moments = (state[key] for state in states for key in keys if state.get(key) is not None)
        if "step" in group or not self._debiases(group) or all(map(storage.is_zero, moments)):
            return
        steps = {int(other["step"]) for other in self.param_groups if "step" in other}
        if len(steps) != 1:
            raise ValueError(
                "a new group of parameters that have been trained must have the 'step' of the "
                f"group that they come from, since the other groups have counted {sorted(steps)}"
            )
        (group["step"],) = steps

    def state_dict(self) -> dict[str, Any]:
        rates.follow(self._rate_links)
        checkpoint = super().state_dict()
        for group in checkpoint.get("param_groups", ()) if self._was_cleared() else ():
            self._restart(group)  # These are copies. The state may yet be put back.
        checkpoints.export(checkpoint)
        return checkpoint

    def load_state_dict(self, state_dict: dict[str, Any], *, drop_masters: bool = False) -> None:
        """Resume from a checkpoint, or raise `ValueError` and change nothing if it does not fit.

        If it has masters or remainders and this optimizer has no such option, the option is turned
        on, unless `drop_masters` says to leave them out.
        """
        checkpoints.load(self, state_dict, drop_masters)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._just_loaded = self._has_state()
        self._had_state = self._just_loaded or state.get("_had_state", False)
        self._idled = state.get("_idled", False)
        self._uneven = self._uneven or any(
            isinstance(own, dict) and counts.MISSED in own for own in self.state.values()
        )

    def __getstate__(self) -> dict[str, Any]:
        shared = ("set_grad_none", "master_weights", "stochastic_rounding", "capturable")
        private = ("_early_masters", "_rate_links", "_had_state", "_idled")
        names = (*shared, "state_bits", "remainder_bits", *private, *self._OPTIONS)
        return {**super().__getstate__(), **{name: getattr(self, name) for name in names}}

    def _update(self, group: Group, parts: Sequence[Part], controls: Controls) -> None:
        """Apply the rule to the parts of one group."""
        raise NotImplementedError

    def _inspect(self, parts: Sequence[Part], controls: Controls) -> Controls:
        """Look at the gradients of all groups, before any is updated."""
        return controls

    def _check(self, group: Group) -> None:
        """Raise if the rule cannot run with the group's values."""
        keys = self._option_keys(group)
        groups.check_types(group, keys)
        groups.check_values(group, keys)
        if self._NARROWS and "state_bits" in group:
            storage.check_bits(group["state_bits"])

    def _option_keys(self, group: Group) -> Container[str]:
        return self.defaults

    def _needs_count(self, group: Group) -> bool:
        return self._COUNTS_STEPS

    def _debiases(self, group: Group) -> bool:
        return bool(group.get("bias_correction")) and self._needs_count(group)

    def _bits(self, group: Group) -> Bits:
        return group.get("state_bits", self.state_bits) if self._NARROWS else 32

    def _counts(self, group: Group) -> bool:
        """Stochastic rounding draws its noise from the count."""
        rounds = self.stochastic_rounding or self._bits(group) != 32
        return rounds or self.capturable or self._needs_count(group)

    def _state_keys(self, group: Group) -> tuple[str, ...]:
        return self._STATE

    def _held_keys(self, group: Group, param: Tensor, state: Container[str]) -> tuple[str, ...]:
        """The keys of the tensors that a step needs for `param`, in the order of their lists."""
        keys = CODED_MOMENTS if SCALES in state else self._state_keys(group)
        if self.master_weights and param.dtype in HALF_DTYPES:
            return (MASTER, *keys)
        if self.remainder_bits and param.dtype in HALF_DTYPES:
            return (*keys, REMAINDERS[self.remainder_bits])
        return keys

    def _takes_codes(self, group: Group, param: Tensor) -> bool:
        adam = self._bits(group) == 8 and self._state_keys(group) == storage.MOMENTS
        return adam and storage.takes_codes(param)

    def _split(self, group: Group, params: Sequence[Tensor], states: Sequence[Any]) -> Marks:
        """Give different marks to the parameters that must be in different parts, if any."""
        marks = None
        if self.master_weights or self.remainder_bits:
            marks = [p.dtype in HALF_DTYPES for p in params]
        if self._bits(group) != 8:
            return marks
        return [2 * (SCALES in state) + half for state, half in zip(states, marks or repeat(0))]

    def _load_options(self, current: Group, saved: Group) -> None:
        """Check that the group `saved`, from a checkpoint, is one of this rule."""
        checkpoints.check_rule(self, saved)

    def _restore(self, group: Group, states: Sequence[dict[str, Any]]) -> None:
        """Check and complete a group from a checkpoint, given the state of each parameter.

        `states` is empty if the checkpoint has no state at all.
        """

    def _restart(self, group: Group) -> None:
        """Forget what the group holds of earlier steps."""
        if "step" in group:
            group["step"] = torch.zeros_like(group["step"]) if torch.is_tensor(group["step"]) else 0

    def _prime(self, group: Group) -> None:
        """Give the group all that a step would, but no history."""
        self._count(group, torch.ones(()) if self.capturable else True, False)

    def _adopt(self, group: Group) -> None:
        """Bring a new or restored group into the form that `step` keeps it in."""
        groups.check_options(self, group)
        storage.check_bits(self._bits(group))
        groups.check_values(group, self._option_keys(group))
        if self.capturable and group["params"]:
            self._check(group)
            for key in group.keys() & groups.DEVICE_SCALARS:
                group[key] = groups.on_device(key, group[key], group["params"][0].device)
        elif "step" in group and not self.capturable:
            group["step"] = int(group["step"])

    def _run(self, closure: Closure, grad_scaler: Any) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        compat.outside_compiler(self._step)(grad_scaler)
        return loss

    def _step(self, grad_scaler: Any) -> None:
        rates.follow(self._rate_links)
        if self._was_cleared():
            self._had_state = self._idled = False
            for group in self.param_groups:
                self._restart(group)
        gatherer, work = Gatherer(self), []
        for seed, group in enumerate(self.param_groups):
            if group["params"]:
                self._check(group)
                work.append((seed, group, gatherer.parts(group)))
        everything = [part for _, _, parts in work for part in parts]
        on_gpu = any(part.batch.layout.on_gpu for part in everything)
        capturing = on_gpu and torch.cuda.is_current_stream_capturing()
        if capturing:
            self._check_capture(bool(gatherer.created))
        absentees = {} if gatherer.is_complete() else self._absentees(gatherer, work, capturing)
        # All input has been checked. From here on things change.
        self._uneven = gatherer.uneven or bool(absentees)
        self._idled = self._idled or not everything
        for param, entries in gatherer.created:
            self.state.setdefault(param, {}).update(entries)
            self._early_masters.pop(param, None)
        if self._just_loaded:
            self._drop_spare_bits()
        shared = read_loss_scale(self, grad_scaler) if self.capturable else _DEFAULTS
        shared = self._inspect(everything, shared)
        if everything and not self._had_state:
            self._had_state = True
            if gatherer.created and _only_makes_state(self.param_groups, everything):
                for _, group, _ in work:
                    self._prime(group)
                return
        for seed, group, parts in work:
            step = self._count(group, shared.skip, capturing)
            if seed in absentees:
                absent, present = absentees[seed]
                counts.miss(absent, present, step, shared.skip)
            rounding = seed if self.stochastic_rounding else None
            self._update(group, parts, shared.for_group(group["lr"], step, rounding))

    def _absentees(
        self, gatherer: Gatherer, work: Sequence[Any], capturing: bool
    ) -> dict[int, Any]:
        """For each group in which some miss this step, their states and those of the others."""
        found = {}
        captured = [step for _, step in self.__dict__.get("_captured", ())]
        for at, group, parts in work:
            absent, present = gatherer.absentees(group, parts)
            if absent:
                found[at] = absent, present
            if capturing or any(step is group.get("step") for step in captured):
                joined = any(group is other for other in gatherer.joined)
                if joined or counts.needs_new_tensors(absent, present):
                    raise counts.graph_error(self)
        return found

    def _drop_spare_bits(self) -> None:
        """Loading kept masters and remainders in case the model would yet be loaded or cast."""
        self._just_loaded = False
        for group in self.param_groups if self.master_weights or self.remainder_bits else ():
            for param in group["params"]:
                storage.drop_spare_bits(self.state.get(param) or {}, param, self.master_weights)

    def _missing_state(self, group: Group, param: Tensor, known: Group) -> dict[str, Any]:
        coded = storage.MOMENTS[0] not in known and self._takes_codes(group, param)
        keys = self._held_keys(group, param, [SCALES] if coded else known)
        bits = self._bits(group)
        return {key: self._new_state(param, key, bits) for key in keys if key not in known}

    def _new_state(self, param: Tensor, key: str, bits: Bits = 32) -> Tensor:
        if key != MASTER:
            return storage.zeros(key, param, bits)
        early = self._early_masters.get(param)
        return storage.master(self.state.get(param) or {}, param) if early is None else early

    def _master_groups(self) -> list[dict[str, list[Tensor | None]]]:
        def master(param: Tensor) -> Tensor | None:
            if not self.master_weights:
                return None
            if param.dtype not in HALF_DTYPES:
                return param.detach()
            found = self.state.get(param, {}).get(MASTER)
            if found is None:
                found = self._early_masters[param] = self._new_state(param, MASTER)
            return found

        return [{"params": list(map(master, group["params"]))} for group in self.param_groups]

    def _count(self, group: Group, skip: Any, capturing: bool) -> Any:
        """Advance the group's step count, unless `skip`, and return it."""
        if not self._counts(group):
            return 1
        if not self.capturable:
            group["step"] = group.get("step", 0) + (not skip)
            return group["step"]
        device = group["params"][0].device
        for key in groups.DEVICE_SCALARS:
            value = group.get(key, 0)
            if not (capturing or (isinstance(value, Tensor) and value.device == device)):
                group[key] = groups.on_device(key, value, device)
        if capturing:  # The graph reads these for as long as it lives, even once they are replaced.
            self.__dict__.setdefault("_captured", []).append((group["lr"], group["step"]))
        return group["step"].add_(1 if skip is None else skip.to(device).logical_not().reshape(()))

    def _has_state(self) -> bool:
        """A caller may keep anything in `state`, under keys that are not parameters."""
        return any(isinstance(key, Tensor) and own for key, own in self.state.items())

    def _was_cleared(self) -> bool:
        return self._had_state and not self._has_state()

    def _check_capture(self, creates_state: bool) -> None:
        name = type(self).__name__
        if not self.capturable and any(map(self._counts, self.param_groups)):
            raise RuntimeError(
                f"this {name} counts its steps on the host, so a CUDA graph would repeat one step "
                "for ever; use FusedAdam(capturable=True), FusedMuon(capturable=True) or "
                "FusedMixedPrecisionLamb"
            )
        steps = [group.get("step") for group in self.param_groups if group["params"]]
        if creates_state or (self.capturable and not all(map(torch.is_tensor, steps))):
            raise RuntimeError(
                f"{name} makes its state in its first step, which a CUDA graph would repeat; "
                "take one step before capturing"
            )


def gradient_norm(parts: Sequence[Part], scale: float | Tensor) -> Tensor:
    """The L2 norm of the gradients of `parts`, of which there is at least one, times `scale`."""
    grads = [grad for part in parts for grad in part.batch.given[0]]
    return rules.total_norm(Batch([grads], ("grads",)), scale)


def _only_makes_state(param_groups: Sequence[Group], parts: Sequence[Part]) -> bool:
    """Whether a first step has only zeros as rates and gradients.

    That is how `torch.distributed.checkpoint` makes state. If it counted, taking a checkpoint
    before the first step would change the run.
    """
    idle = all(groups.on_host(group["lr"]) == 0 for group in param_groups)
    return idle and storage.is_zero(gradient_norm(parts, 1.0))
