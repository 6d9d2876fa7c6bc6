"""Muon."""

from __future__ import annotations

from typing import Any, Container, Iterable, Sequence

from torch import Tensor

from apex._optimizers import groups, muon, rules
from apex._optimizers.base import Group, Part
from apex._optimizers.clipping import Clipping
from apex._optimizers.controls import Controls
from apex._optimizers.statements import Moments
from apex._optimizers.storage import MOMENTS

__all__ = ["FusedMuon"]

_ADAMW_DEFAULTS = {"betas": (0.9, 0.999), "eps": 1e-8, "bias_correction": True}


class FusedMuon(Clipping):
    """The rule of `torch.optim.Muon`, for the weights of hidden layers. Apex does not have it.

        b = momentum * b + (1 - momentum) * g
        u = momentum * b + (1 - momentum) * g if nesterov else b
        p = p - lr * (r * orthogonalize(u / max(|u|, eps)) + weight_decay * p)

    `orthogonalize` is `ns_steps` steps of x = (a + b * A + c * A^2) x, where A = x x^T and a, b, c
    are `ns_coefficients`. By `adjust_lr_fn`, r is sqrt(max(1, rows / cols)) for None and
    "original", 0.2 * sqrt(max(rows, cols)) for "match_rms_adamw", and sqrt(rows / cols) for
    "spectral_unclamped".

    In a group with `stacked=True`, the last two dimensions of a weight are matrices that each get
    their own update, as those of experts should. With `stacked=False` a weight is one matrix with a
    row for each output channel, as a convolution's is. That is the default, but a weight of three
    dimensions could be either, so its group must say.

    A group with `use_muon=False` takes AdamW, with its own `betas` and `eps` or else those of
    `torch.optim.AdamW`. The options after `adjust_lr_fn` are `FusedAdam`'s, except that Muon's
    momentum has 16 bits under `state_bits=8`.
    """

    _STATE = ("momentum_buffer",)
    _OPTIONS = ("max_grad_norm", "grad_norm")

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        set_grad_none: bool = True,
        capturable: bool = False,
        max_grad_norm: float | None = None,
        master_weights: bool = False,
        stochastic_rounding: bool = False,
        state_bits: int | str = 32,
        remainder_bits: int | None = None,
    ) -> None:
        for name, value in (("lr", lr), ("momentum", momentum), ("weight_decay", weight_decay)):
            if value < 0:
                raise ValueError(f"{name} must not be negative, got {value}")
        super().__init__(
            params,
            {
                "lr": lr,
                "weight_decay": weight_decay,
                "momentum": momentum,
                "nesterov": nesterov,
                "ns_coefficients": ns_coefficients,
                "eps": eps,
                "ns_steps": ns_steps,
                "adjust_lr_fn": adjust_lr_fn,
                "use_muon": True,
            },
            set_grad_none=set_grad_none,
            capturable=capturable,
            max_grad_norm=max_grad_norm,
            master_weights=master_weights,
            stochastic_rounding=stochastic_rounding,
            state_bits=state_bits,
            remainder_bits=remainder_bits,
        )

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict) and not param_group.get("use_muon", True):
            for key, default in _ADAMW_DEFAULTS.items():
                param_group.setdefault(key, default)
        super().add_param_group(param_group)

    def _state_keys(self, group: Group) -> tuple[str, ...]:
        return self._STATE if group["use_muon"] else MOMENTS

    def _option_keys(self, group: Group) -> Container[str]:
        return self.defaults if group["use_muon"] else ("lr", "weight_decay", *_ADAMW_DEFAULTS)

    def _needs_count(self, group: Group) -> bool:
        return not group["use_muon"]

    def _adopt(self, group: Group) -> None:
        self._check(group)
        super()._adopt(group)

    def _check(self, group: Group) -> None:
        super()._check(group)
        if not group["use_muon"]:
            return
        steps, adjust = group["ns_steps"], group["adjust_lr_fn"]
        if not (isinstance(steps, int) and 0 <= steps < 100):
            raise ValueError(f"ns_steps must be an int from 0 to 99, got {steps!r}")
        if not groups.are_numbers(group["ns_coefficients"], 3):
            raise ValueError(
                f"ns_coefficients must be three numbers, got {group['ns_coefficients']!r}"
            )
        if adjust not in list(muon.RATE_FACTORS):
            raise ValueError(
                f"adjust_lr_fn must be one of {list(muon.RATE_FACTORS)}, got {adjust!r}"
            )
        for param in group["params"]:
            dims = param.dim()
            if dims == 3 and group.get("stacked") is None:
                raise ValueError(
                    f"a weight of shape {tuple(param.shape)} may be a stack of matrices or a "
                    "convolution's, so its group must say; give it stacked=True for experts, or "
                    "stacked=False for a Conv1d"
                )
            if dims < 2:
                raise ValueError(
                    f"Muon needs parameters of two or more dimensions, got one of shape "
                    f"{tuple(param.shape)}; put it in a group with use_muon=False"
                )

    def _load_options(self, current: Group, saved: Group) -> None:
        wanted = "ns_steps" if current["use_muon"] else "betas"
        if wanted not in saved or saved.get("use_muon", current["use_muon"]) != current["use_muon"]:
            raise ValueError(
                f"a group of state_dict must be for use_muon={current['use_muon']}, as this "
                f"optimizer's is, got one with {list(saved)}; it may be another optimizer's"
            )
        if not saved.pop("decoupled_weight_decay", True) and saved.get("weight_decay"):
            raise ValueError(
                "state_dict was saved with decoupled_weight_decay=False, but a group with "
                "use_muon=False takes AdamW; go on with FusedAdam(adam_w_mode=False)"
            )
        saved["use_muon"] = current["use_muon"]
        if not current["use_muon"]:
            saved.setdefault("bias_correction", True)

    def _update(self, group: Group, parts: Sequence[Part], controls: Controls) -> None:
        controls, bits = self._clipped(group, controls), self._bits(group)
        for part in parts:
            if group["use_muon"]:
                muon.step(part, controls, group, bits)
            else:
                rules.adam(part.batch, part.counted(controls), Moments.of(group, True), bits, False)
