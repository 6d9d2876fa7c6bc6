"""Layer-wise adaptive rate control around any optimizer."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor

from apex._core.compat import training
from apex._parallel.collectives import batches


class LARC(torch.optim.Optimizer):
    """Rescales each gradient, in place, before `optimizer` steps.

    With λ the group's weight decay, `g ← a·(g + λp)`, where `a = trust_coefficient·‖p‖ /
    (‖g‖ + λ‖p‖ + eps)`. With `clip`, `a ← min(a / lr, 1)`. Where `‖p‖` is 0, `a` is 1. The inner
    optimizer, `optim`, then steps without weight decay. All state is the inner optimizer's.
    """

    # The norms need unscaled gradients, even if the inner optimizer could unscale them itself.
    _step_supports_amp_scaling = False

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        trust_coefficient: float = 0.02,
        clip: bool = True,
        eps: float = 1e-8,
    ) -> None:
        if not trust_coefficient > 0:
            raise ValueError(f"trust_coefficient must be positive, got {trust_coefficient}")
        if not eps >= 0:
            raise ValueError(f"eps must be at least 0, got {eps}")
        if getattr(optimizer, "_reduces_gradients", False):
            raise ValueError(
                "optimizer must leave reduced gradients in .grad, got a "
                f"{type(optimizer).__name__}; use apex.optimizers under a data-parallel wrapper"
            )
        self.optim = optimizer
        self.trust_coefficient = trust_coefficient
        self.clip = clip
        self.eps = eps

    def __getattr__(self, name: str) -> Any:
        if name == "optim" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.optim, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("state", "param_groups", "defaults"):
            setattr(self.optim, name, value)
        else:
            super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("optim", "trust_coefficient", "clip", "eps")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def __repr__(self) -> str:
        return f"LARC({self.optim!r})"

    def state_dict(self) -> dict[str, Any]:
        return self.optim.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optim.load_state_dict(state_dict)

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self.optim.zero_grad(*args, **kwargs)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optim.add_param_group(param_group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Evaluate `closure` once, if there is one, and return its result after the step."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        groups = self.optim.param_groups
        for group in groups:
            if any(param.grad is not None and param.grad.is_sparse for param in group["params"]):
                raise RuntimeError("LARC needs dense gradients, got a sparse one")
        for group in groups:
            params = [param for param in group["params"] if param.grad is not None]
            for indices in batches(params):
                self._rescale([params[index] for index in indices], group)
        decays = [(group, group["weight_decay"]) for group in groups if "weight_decay" in group]
        for group, _ in decays:
            group["weight_decay"] = 0
        try:
            self.optim.step()
        finally:
            for group, decay in decays:
                group["weight_decay"] = decay
        return loss

    @torch.no_grad()
    def _rescale(self, params: list[Any], group: dict[str, Any]) -> None:
        grads = [param.grad for param in params]
        decay = group.get("weight_decay", 0)
        param_norms = _norms(params)
        update_norms = _norms(grads) + decay * param_norms
        rates = self.trust_coefficient * param_norms / (update_norms + self.eps)
        if self.clip:
            rates = (rates / group["lr"]).clamp(max=1)
        rates.masked_fill_((param_norms == 0) | (update_norms == 0), 1)
        if decay:
            training.add_all(grads, params, alpha=decay)
        for grad, rate in zip(grads, rates.unbind()):
            grad.mul_(rate)


def _norms(tensors: list[Tensor]) -> Tensor:
    if tensors[0].element_size() > 2:
        return torch.stack(training.norms_of(tensors))
    return torch.stack([torch.linalg.vector_norm(t, dtype=torch.float32) for t in tensors])
