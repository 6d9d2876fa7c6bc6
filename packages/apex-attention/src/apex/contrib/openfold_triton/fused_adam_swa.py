"""Adam, a copy of the weights to compute with, and their running average, in one pass."""

from __future__ import annotations

import enum
from itertools import chain, repeat
from typing import Any, Callable, Iterable, Sequence

import torch
from torch import Tensor

from apex._attention.adam_swa.step import Scalars, Step

# In a parameter's state, how many of the group's steps it has had no gradient in, if any.
_MISSED = "missed_steps"


@enum.unique
class AdamMathType(enum.Enum):
    """`ApexAdamW` decays the weights directly. The other two add the decay to the gradient."""

    ApexAdam = 0
    ApexAdamW = 1
    PyTorchAdam = 2


class FusedAdamSWA(torch.optim.Optimizer):
    """Updates `params` from the gradients of `compute_params`, and then copies them there.

    The first step also copies them to `swa_params`, and each later one moves those towards them by
    1 - `swa_decay_rate`. A step leaves a tensor without a gradient as it is, and does not count in
    that tensor's bias correction.
    """

    _steps: Sequence[Step] = ()

    def __init__(
        self,
        params: Iterable[Tensor],
        compute_params: Iterable[Tensor],
        swa_params: Iterable[Tensor],
        swa_decay_rate: float,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_math_mode: AdamMathType = AdamMathType.PyTorchAdam,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
    ) -> None:
        if amsgrad or capturable or master_weights:
            raise NotImplementedError("FusedAdamSWA has no amsgrad, capturable or master_weights")
        if not 0 <= swa_decay_rate <= 1:
            raise ValueError(f"swa_decay_rate must be from 0 to 1, got {swa_decay_rate}")
        if not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas must be at least 0 and less than 1, got {betas}")
        if not eps >= 0:
            raise ValueError(f"eps must not be negative or NaN, got {eps}")
        params, compute_params, swa_params = list(params), list(compute_params), list(swa_params)
        for name, others in (("compute_params", compute_params), ("swa_params", swa_params)):
            if [p.shape for p in params] != [other.shape for other in others]:
                raise ValueError(f"{name} must have as many tensors as params, of the same shapes")
        if [p.dtype for p in params] != [average.dtype for average in swa_params]:
            raise ValueError("swa_params must have the dtypes of params")
        self.adam_math_mode = AdamMathType(adam_math_mode)
        defaults = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps}
        super().__init__(params, {**defaults, "weight_decay": weight_decay})
        self.compute_param_groups: list[dict[str, Any]] = [{"params": compute_params}]
        self.swa_param_groups: list[dict[str, Any]] = [{"params": swa_params, "n_averaged": 0}]
        self.swa_decay_rate = swa_decay_rate
        self.set_grad_none = set_grad_none

    @classmethod
    def from_optim(
        cls,
        adam_optimizer: torch.optim.Optimizer,
        fp32_params: Iterable[Tensor],
        bf16_params: Iterable[Tensor],
        swa_params: Iterable[Tensor],
        swa_decay_rate: float,
    ) -> FusedAdamSWA:
        """Take over the settings, moments and step of a `torch.optim.Adam` with one group."""
        group, fp32_params = adam_optimizer.param_groups[0], list(fp32_params)
        if len(adam_optimizer.param_groups) != 1 or group.get("maximize"):
            raise ValueError("adam_optimizer must have one parameter group, and must not maximize")
        if [p.shape for p in group["params"]] != [p.shape for p in fp32_params]:
            raise ValueError("fp32_params must match the parameters of adam_optimizer in shape")
        states = [adam_optimizer.state.get(p, {}) for p in group["params"]]
        most = max((int(state["step"]) for state in states if state), default=0)
        settings = {key: group[key] for key in ("lr", "betas", "eps", "weight_decay", "amsgrad")}
        if group.get("decoupled_weight_decay") or isinstance(adam_optimizer, torch.optim.AdamW):
            settings["adam_math_mode"] = AdamMathType.ApexAdamW
        optimizer = cls(fp32_params, bf16_params, swa_params, swa_decay_rate, **settings)
        optimizer.param_groups[0]["step"] = most
        for p, state in zip(fp32_params, states):
            if state:
                optimizer.state[p] = {key: state[key].to(p) for key in ("exp_avg", "exp_avg_sq")}
                if int(state["step"]) < most:
                    optimizer.state[p][_MISSED] = most - int(state["step"])
        return optimizer

    def step(  # type: ignore[override]
        self,
        closure: Callable[[], Any] | None = None,
        grad_clip_scale: float | Tensor | None = None,
    ) -> Any:
        """Gradients count as multiplied by `grad_clip_scale`, but stay as they are."""
        if len(self.param_groups) != 1:
            raise RuntimeError(f"FusedAdamSWA takes one group, got {len(self.param_groups)}")
        loss = None if closure is None else closure()
        scale = 1.0 if grad_clip_scale is None else grad_clip_scale
        scale = scale.reshape(()) if isinstance(scale, Tensor) else float(scale)
        group, averages = self.param_groups[0], self.swa_param_groups[0]
        lots, absent = self._lots()
        if lots:
            # A lot keeps its tables for as long as its tensors stay.
            self._steps = [
                old if old is not None and old.serves(lists) else Step(lists)
                for lists, old in zip(lots.values(), chain(self._steps, repeat(None)))
            ]
            step = group.get("step", 0) + 1
            with torch.no_grad():
                for run, missed in zip(self._steps, lots):
                    run(scale, self._scalars(max(step - missed, 1)))
                for p, average in absent:
                    if self.state.get(p):
                        self.state[p][_MISSED] = self.state[p].get(_MISSED, 0) + 1
                    if not averages["n_averaged"]:
                        average.copy_(p)
            group["step"] = step
            averages["n_averaged"] += 1
        return loss

    def _lots(self) -> tuple[dict[int, list[list[Tensor]]], list[tuple[Tensor, Tensor]]]:
        """The lists of a `Step` by the steps that they have missed, and the skipped tensors."""
        groups = (self.param_groups, self.swa_param_groups, self.compute_param_groups)
        lists = [group[0]["params"] for group in groups]
        grads, absent = [copy.grad for copy in lists[2]], []
        if any(grad is not None and grad.is_sparse for grad in grads):
            raise RuntimeError("FusedAdamSWA takes dense gradients, got a sparse one")
        if any(grad is None for grad in grads):
            absent = [(p, average) for p, average, grad in zip(*lists[:2], grads) if grad is None]
            lists = [[t for t, grad in zip(ts, grads) if grad is not None] for ts in lists]
        late = self.param_groups[0].get("step", 0) if any(self.state.values()) else 0
        states = [self.state[p] for p in lists[0]]
        for p, state in zip(lists[0], states):
            if not state:
                state.update(exp_avg=torch.zeros_like(p), exp_avg_sq=torch.zeros_like(p))
                state.update({_MISSED: late} if late else {})
        moments = [[state[key] for state in states] for key in ("exp_avg", "exp_avg_sq")]
        lists = [lists[0], *moments, *lists[1:]]
        if set(map(len, states)) == {len(moments)}:
            return {0: lists}, absent
        lots: dict[int, list[int]] = {}
        for at, state in enumerate(states):
            lots.setdefault(state.get(_MISSED, 0), []).append(at)
        return {n: [[ts[at] for at in lot] for ts in lists] for n, lot in lots.items()}, absent

    def _scalars(self, step: int) -> Scalars:
        group = self.param_groups[0]
        (beta1, beta2), lr, decay = group["betas"], float(group["lr"]), group["weight_decay"]
        decoupled, debias = self.adam_math_mode is AdamMathType.ApexAdamW, group["bias_correction"]
        keep = self.swa_decay_rate if self.swa_param_groups[0]["n_averaged"] else 0.0
        return Scalars(
            rate1=1 - beta1,
            rate2=1 - beta2,
            eps=group["eps"],
            coupled_decay=0.0 if decoupled else decay,
            shrink=1 - lr * decay if decoupled else 1.0,
            step_size=lr / (1 - beta1**step) if debias else lr,
            debias2=1 / (1 - beta2**step) if debias else 1.0,
            keep=keep,
            take=1 - keep,
        )

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        for p in (*self.param_groups[0]["params"], *self.compute_param_groups[0]["params"]):
            if self.set_grad_none if set_to_none is None else set_to_none:
                p.grad = None
            elif p.grad is not None:
                p.grad = p.grad.detach().zero_()

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "n_averaged": self.swa_param_groups[0]["n_averaged"]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.swa_param_groups[0]["n_averaged"] = state_dict.get("n_averaged", 0)

    def __getstate__(self) -> dict[str, Any]:
        ours = "compute_param_groups swa_param_groups swa_decay_rate adam_math_mode set_grad_none"
        return {**super().__getstate__(), **{name: getattr(self, name) for name in ours.split()}}
