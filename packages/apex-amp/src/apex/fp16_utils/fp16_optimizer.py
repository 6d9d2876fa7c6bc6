"""Master weights and loss scaling as a wrapper around an optimizer."""

from __future__ import annotations

import copy
from typing import Any, Callable, Mapping, NoReturn

import torch
from torch import Tensor

from apex._amp import multi_tensor
from apex._amp.masters import MasterWeights
from apex._amp.optimizer import refuse_sharded
from apex._amp.options import HALF_DTYPES
from apex._amp.strays import Strays
from apex.amp.scaler import LossScaler


class FP16_Optimizer:
    """Trains fp32 masters in place of the 16-bit parameters of `init_optimizer`.

    Call its `backward(loss)` where you would call `loss.backward()`. With `dynamic_loss_scale`,
    `dynamic_loss_args` are the keywords of `apex.amp.scaler.LossScaler`.
    """

    def __init__(
        self,
        init_optimizer: torch.optim.Optimizer,
        static_loss_scale: float = 1.0,
        dynamic_loss_scale: bool = False,
        dynamic_loss_args: Mapping[str, Any] | None = None,
        verbose: bool = True,
    ) -> None:
        if hasattr(init_optimizer, "_amp_stash"):
            raise RuntimeError("init_optimizer must not have gone through amp.initialize")
        refuse_sharded(init_optimizer)
        for group in init_optimizer.param_groups:
            for param in group["params"]:
                if param.requires_grad and not param.is_floating_point():
                    raise TypeError(f"parameters must have a floating dtype, got {param.dtype}")
        if dynamic_loss_scale:
            self.loss_scaler = LossScaler("dynamic", **(dynamic_loss_args or {}))
        else:
            self.loss_scaler = LossScaler(static_loss_scale)
        self.optimizer = init_optimizer
        self.dynamic_loss_scale = dynamic_loss_scale
        self.verbose = verbose
        self.overflow = False
        self.first_closure_call_this_step = True
        self._weights = MasterWeights(init_optimizer)
        self._weights.refresh()
        # What the gradients of the 16-bit parameters, and of the others, are now multiplied by.
        self._half_scale = self._plain_scale = 1.0
        self._strays = Strays(self._is_stray)
        self._strays.watch(self._weights.halves + self._weights.plain)
        self.maybe_print(f"FP16_Optimizer made {len(self._weights.masters)} fp32 master weights")

    def maybe_print(self, msg: str) -> None:
        if self.verbose:
            print(msg)

    @property
    def loss_scale(self) -> float:
        return self.loss_scaler.loss_scale()

    @loss_scale.setter
    def loss_scale(self, value: float) -> None:
        self.loss_scaler._loss_scale = value

    @property
    def state(self) -> Any:
        return self.optimizer.state

    @state.setter
    def state(self, value: Any) -> None:
        self.optimizer.state = value

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups

    @param_groups.setter
    def param_groups(self, value: list[dict[str, Any]]) -> None:
        self.optimizer.param_groups = value

    @property
    def fp16_groups(self) -> list[list[Tensor]]:
        return self._weights.half_groups

    @property
    def fp32_from_fp16_groups(self) -> list[list[Tensor]]:
        return self._weights.master_groups

    @property
    def fp32_from_fp32_groups(self) -> list[list[Tensor]]:
        return self._weights.plain_groups

    def zero_grad(self, set_grads_to_None: bool = False) -> None:
        weights = self._weights
        multi_tensor.zero_grads(weights.halves + weights.masters + weights.plain, set_grads_to_None)
        self._strays.forget()

    def backward(
        self, loss: Tensor, update_master_grads: bool = True, retain_graph: bool = False
    ) -> None:
        """Back-propagate the scaled loss, adding to the gradients of earlier calls."""
        weights, scale = self._weights, self.loss_scale
        weights.refresh()
        for params, held in (weights.halves, self._half_scale), (weights.plain, self._plain_scale):
            if held != scale:
                multi_tensor.multiply([p.grad for p in params if p.grad is not None], scale / held)
        self._half_scale = self._plain_scale = scale
        self._strays.watch(weights.halves + weights.plain)
        self._strays.uncleared()  # New gradients would hide that the old were cleared.
        self._strays.expected = True
        try:
            (loss.float() * scale).backward(retain_graph=retain_graph)
        finally:
            self._strays.expected = False
        if update_master_grads:
            self._update_master_grads()

    def update_master_grads(self) -> None:
        """Give the masters the model's gradients, unscaled. Sets `overflow` and moves the scale."""
        self._strays.forget()  # The caller may have scaled a loss by hand.
        self._update_master_grads()

    def _update_master_grads(self) -> None:
        weights, scaler, scale = self._weights, self.loss_scaler, self.loss_scale
        weights.refresh()
        weights.take_grads()
        scaler.clear_overflow_state()
        scaler._note(multi_tensor.unscale_grads(weights.masters + weights.plain, scale))
        weights.edits.note(weights.halves, weights.masters)
        self._half_scale, self._plain_scale = scale, 1.0
        self.overflow = scaler.update_scale()

    def clip_master_grads(self, max_norm: float, norm_type: float = 2) -> Tensor | int:
        """Clip the unscaled gradients and return their norm, or -1 after an overflow."""
        if self.overflow:
            return -1
        params = [param for group in self.param_groups for param in group["params"]]
        return torch.nn.utils.clip_grad_norm_(params, max_norm, norm_type)

    def inspect_master_grad_data(self) -> list[list[Tensor | None]] | None:
        """The unscaled gradients of each group, or None after an overflow."""
        if self.overflow:
            return None
        return [
            [None if param.grad is None else param.grad.detach() for param in group["params"]]
            for group in self.param_groups
        ]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the masters and the model, unless the gradients overflowed.

        A `closure` must call `zero_grad` and `backward`. It is repeated while it overflows.
        """
        if closure is None and self._strays.uncleared():
            raise RuntimeError(
                "step() found gradients that did not come from this optimizer's backward: call "
                "optimizer.backward(loss) in place of loss.backward(), or zero_grad after a "
                "backward pass that is not meant for this optimizer"
            )
        if closure is None and self.overflow:
            self._report("Skipping this step")
            return None
        edited = self._weights.edited_grads()[0] if closure is None else None
        if edited is not None and edited.item():
            raise RuntimeError(
                "step() found that gradients of 16-bit weights have changed since their master "
                "weights took them, which the step would not heed: clip with clip_master_grads, "
                "or call update_master_grads after the change"
            )
        differing = self._weights.differing()
        self._weights.follow_values(None if differing is None else differing.tolist())
        if closure is None:
            result = self.optimizer.step()
        else:
            try:
                result = self.optimizer.step(lambda: self._evaluate(closure))
            finally:
                self.first_closure_call_this_step = True
        self._weights.to_model()
        return result

    def state_dict(self) -> dict[str, Any]:
        """The scaler, the inner optimizer's state and the masters."""
        return {
            "loss_scaler": copy.copy(self.loss_scaler),
            "dynamic_loss_scale": self.dynamic_loss_scale,
            "overflow": self.overflow,
            "first_closure_call_this_step": self.first_closure_call_this_step,
            "optimizer_state_dict": self.optimizer.state_dict(),
            "fp32_from_fp16": [list(group) for group in self.fp32_from_fp16_groups],
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore what `state_dict` gave. The model's own weights are left as they are."""
        saved = state_dict["fp32_from_fp16"]
        found, expected = (
            [[tuple(master.shape) for master in group] for group in groups]
            for groups in (saved, self.fp32_from_fp16_groups)
        )
        if found != expected:
            raise ValueError(f"the saved masters must have the shapes {expected}, got {found}")
        self.optimizer.load_state_dict(state_dict["optimizer_state_dict"])
        self.loss_scaler = copy.copy(state_dict["loss_scaler"])
        self.dynamic_loss_scale = state_dict["dynamic_loss_scale"]
        self.overflow = state_dict["overflow"]
        self.first_closure_call_this_step = state_dict["first_closure_call_this_step"]
        self._weights.follow_model()
        with torch.no_grad():
            for master, value in zip(self._weights.masters, (v for group in saved for v in group)):
                master.copy_(value)

    def __getstate__(self) -> NoReturn:
        raise RuntimeError("an FP16_Optimizer cannot be pickled: save its state_dict() instead")

    def _is_stray(self, param: Tensor) -> bool:
        return param.dtype in HALF_DTYPES or self._plain_scale != 1

    def _evaluate(self, closure: Callable[[], Any]) -> Any:
        if not self.first_closure_call_this_step:
            self._weights.to_model()
        self.first_closure_call_this_step = False
        while True:
            scale = self.loss_scale
            loss = closure()
            if not self.overflow:
                return loss
            if self.loss_scale >= scale:
                raise RuntimeError(f"the closure's gradients overflow even at loss scale {scale}")
            self._report("Evaluating the closure again")

    def _report(self, action: str) -> None:
        self.maybe_print(f"Gradient overflow. {action}; the loss scale is now {self.loss_scale}")
