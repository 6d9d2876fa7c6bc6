"""What both `FP16_Optimizer`s of 2019 share: loss scaling around an old optimizer's `step`."""

from __future__ import annotations

import inspect
import math
from itertools import compress
from typing import Any, Callable, ClassVar, Mapping, Sequence

import torch
from torch import Tensor

from apex._core.compat import training
from apex._core.compat.tensors import version_of
from apex._optimizers import rules
from apex._optimizers.engine import Batch
from apex._optimizers.legacy import adam

_DYNAMIC = {"init_scale": 2**16, "scale_factor": 2, "scale_window": 1000}


class LossScalingWrapper:
    """A subclass makes the masters of a group, and lists the gradients and weights of a step."""

    # The attribute that has the masters, which is also their key in a checkpoint.
    _MASTERS: ClassVar[str]
    # Those of the model's weights when they last agreed with the masters. A pickle may lack them.
    _versions: Sequence[int] = ()
    # The masters' norms at that time. A write through `.data` shows only in the values, and these
    # tell whether it was to a master.
    _norms: Tensor | None = None

    def __init__(
        self,
        init_optimizer: Any,
        static_loss_scale: float = 1.0,
        dynamic_loss_scale: bool = False,
        dynamic_loss_args: Mapping[str, float] | None = None,
        verbose: bool = True,
    ) -> None:
        unknown = sorted(set(dynamic_loss_args or ()) - set(_DYNAMIC))
        if unknown:
            raise ValueError(f"dynamic_loss_args may have {list(_DYNAMIC)}, got {unknown}")
        dynamic = {**_DYNAMIC, **(dynamic_loss_args or {})}
        scale = dynamic["init_scale"] if dynamic_loss_scale else static_loss_scale
        if not 0 < scale < math.inf:
            raise ValueError(f"the loss scale must be a positive number, got {scale}")
        takes = inspect.getfullargspec(inspect.unwrap(init_optimizer.step))
        if "grad_norms" not in takes.args + takes.kwonlyargs and takes.varkw is None:
            raise TypeError(
                "init_optimizer's step must take grads, output_params, scale and grad_norms, as "
                f"FusedAdam's does; wrap a {type(init_optimizer).__name__} in "
                "apex.fp16_utils.FP16_Optimizer"
            )
        params = [param for group in init_optimizer.param_groups for param in group["params"]]
        if any(map(init_optimizer.state.get, params)):
            raise ValueError(
                "init_optimizer must have no state, which masters could not take over from its "
                "parameters; wrap it first and call the wrapper's load_state_dict, or to drop the "
                "state, call init_optimizer.state.clear()"
            )
        for param in params:
            init_optimizer.state.pop(param, None)
        self.optimizer, self.verbose = init_optimizer, verbose
        self.dynamic_loss_scale, self.cur_scale, self.cur_iter = dynamic_loss_scale, scale, 0
        if dynamic_loss_scale:
            self.last_overflow_iter = -1
            self.scale_factor, self.scale_window = dynamic["scale_factor"], dynamic["scale_window"]
        self.fp16_groups = [list(group["params"]) for group in init_optimizer.param_groups]
        for group, masters in zip(init_optimizer.param_groups, self._make_masters()):
            group["params"] = masters
        self._note_agreement()

    @property
    def state(self) -> Any:
        return self.optimizer.state

    @state.setter
    def state(self, value: Any) -> None:
        self.optimizer.state = value

    @property
    def param_groups(self) -> Any:
        return self.optimizer.param_groups

    @param_groups.setter
    def param_groups(self, value: Any) -> None:
        self.optimizer.param_groups = value

    def backward(self, loss: Tensor) -> None:
        """Back-propagate the loss times `cur_scale`."""
        (loss.float() * self.cur_scale).backward()

    def zero_grad(self, set_grads_to_None: bool = True) -> None:
        """Drop the model's gradients, or fill them with zeros."""
        for params in self.fp16_groups:
            for param in params:
                if param.grad is not None:
                    param.grad = None if set_grads_to_None else param.grad.detach().zero_()

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> None:
        """Update masters and model, unless a gradient is not finite. `closure` is not called."""
        self._follow_model()
        grads, outputs = self._step_lists()
        norms = [float(norm) for norm in list(map(_norm, grads))]
        overflow, scale = not all(map(math.isfinite, norms)), self.cur_scale
        if not overflow and _is_todays_adam(self.optimizer):
            adam.step(self.optimizer, grads, outputs, scale, norms)
        elif not overflow:
            self.optimizer.step(grads=grads, output_params=outputs, scale=scale, grad_norms=norms)
        training.note_step(self.optimizer)
        self._update_scale(overflow)
        if not overflow:
            self._after_step()
        elif self.verbose:
            print(f"Gradient overflow. Skipping this step; the loss scale is {self.cur_scale}")
        if not overflow:
            self._note_agreement()

    def state_dict(self) -> dict[str, Any]:
        """The loss scale, the inner optimizer's state, and the masters."""
        self._follow_model()
        names = (*_scale_attributes(self.dynamic_loss_scale), self._MASTERS)
        state = {name: getattr(self, name) for name in names}
        return {**state, "optimizer_state_dict": self.optimizer.state_dict()}

    @torch.no_grad()
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore what `state_dict` gave. Load the model's weights too."""
        names = _scale_attributes(state_dict.get("dynamic_loss_scale", False))
        missing = [
            n for n in (*names, self._MASTERS, "optimizer_state_dict") if n not in state_dict
        ]
        if missing:
            raise ValueError(f"state_dict must come from this class, but lacks {missing}")
        ours, saved = (
            _leaves(x) for x in (getattr(self, self._MASTERS), state_dict[self._MASTERS])
        )
        shapes = [[tuple(master.shape) for master in masters] for masters in (ours, saved)]
        if shapes[0] != shapes[1]:
            raise ValueError(f"{self._MASTERS} must have the shapes {shapes[0]}, got {shapes[1]}")
        if _is_todays_adam(self.optimizer):
            adam.load(self.optimizer, state_dict["optimizer_state_dict"])
        else:
            self.optimizer.load_state_dict(state_dict["optimizer_state_dict"])
        for name in names:
            setattr(self, name, state_dict[name])
        for master, values in zip(ours, saved):
            master.copy_(values)
        # Until the next step, the masters count as written.
        self._versions, self._norms = self._current_versions(), None

    def __getstate__(self) -> dict[str, Any]:
        self._follow_model()
        return {
            key: value for key, value in vars(self).items() if key not in ("_versions", "_norms")
        }

    def _current_versions(self) -> list[int]:
        return [version_of(param) for params in self.fp16_groups for param in params]

    @torch.no_grad()
    def _follow_model(self) -> None:
        """A weight that was changed from outside, as by loading the model, replaces its master."""
        versions = self._current_versions()
        pairs = self._pairs()
        if versions == self._versions:
            if self._norms is None:
                return
            rounded = [master.to(param.dtype, copy=True) for param, master in pairs]
            training.add_all(rounded, [param for param, _ in pairs], alpha=-1)
            untouched = _magnitudes([master for _, master in pairs]) == self._norms
            pairs = list(compress(pairs, (untouched & (_magnitudes(rounded) != 0)).tolist()))
        for param, master in pairs:
            master.copy_(master.where(master.to(param.dtype) == param, param.to(master)))
        if pairs:
            self._note_agreement()

    def _pairs(self) -> list[tuple[Tensor, Tensor]]:
        """Each weight, and its master or its part of one."""
        pairs = []
        for params, masters in zip(self.fp16_groups, getattr(self, self._MASTERS)):
            if isinstance(masters, Tensor):
                masters = masters.split([param.numel() for param in params]) if params else ()
            for param, master in zip(params, masters):
                pairs.append(
                    (param, master if master.shape == param.shape else master.view_as(param))
                )
        return pairs

    @torch.no_grad()
    def _note_agreement(self) -> None:
        masters = [master for _, master in self._pairs()]
        self._versions = self._current_versions()
        self._norms = _magnitudes(masters) if masters else None

    def _make_masters(self) -> list[list[Tensor]]:
        """What each group of the inner optimizer is to hold."""
        raise NotImplementedError

    def _step_lists(self) -> tuple[list[list[Any]], list[list[Tensor]]]:
        """For each master, its gradient and the tensor that receives its new values."""
        raise NotImplementedError

    def _after_step(self) -> None:
        pass

    def _update_scale(self, skip: bool) -> None:
        if self.dynamic_loss_scale:
            if skip:
                self.cur_scale = max(self.cur_scale / self.scale_factor, 1)
                self.last_overflow_iter = self.cur_iter
            elif (self.cur_iter - self.last_overflow_iter) % self.scale_window == 0:
                self.cur_scale *= self.scale_factor
        self.cur_iter += 1


def _is_todays_adam(optimizer: Any) -> bool:
    """The scripts of 2019 ask for `apex.optimizers.FusedAdam`, and mean the rule that it had."""
    return inspect.unwrap(type(optimizer).step).__module__ == "apex.optimizers.fused_adam"


def _scale_attributes(dynamic: bool) -> tuple[str, ...]:
    always = ("dynamic_loss_scale", "cur_scale", "cur_iter")
    return (*always, "last_overflow_iter", "scale_factor", "scale_window") if dynamic else always


def _norm(grads: Sequence[Tensor | None]) -> Tensor | float:
    present = [grad for grad in grads if grad is not None]
    return rules.total_norm(Batch([present], ("grads",))) if present else 0.0


def _magnitudes(tensors: list[Tensor]) -> Tensor:
    return torch.stack([norm.to(tensors[0].device) for norm in training.norms_of(tensors, 1)])


def _leaves(nested: Any) -> list[Tensor]:
    return [nested] if isinstance(nested, Tensor) else [t for x in nested for t in _leaves(x)]
