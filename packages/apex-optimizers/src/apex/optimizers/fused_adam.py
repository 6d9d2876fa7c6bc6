"""Adam and AdamW."""

from __future__ import annotations

from typing import Any, Iterable, Sequence

import torch
from torch import Tensor

import amp_C
from apex._optimizers import notes, rules, storage
from apex._optimizers.base import Closure, Group, Part
from apex._optimizers.checkpoints import LOW_BITS
from apex._optimizers.clipping import Clipping
from apex._optimizers.controls import Controls
from apex._optimizers.layout import HALF_DTYPES
from apex._optimizers.narrow import CODED_MOMENTS, SCALES
from apex._optimizers.statements import Moments

__all__ = ["FusedAdam"]


class FusedAdam(Clipping):
    """AdamW, or with `adam_w_mode=False` Adam with an L2 penalty.

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g^2
        p = p - lr * ((m / c1) / (sqrt(v / c2) + eps) + weight_decay * p)

    where c = 1 - beta^t under `bias_correction`, else 1, and t counts the steps in which p has had
    a gradient. Without `adam_w_mode` the decay term is added to g instead. Unlike in PyTorch's
    AdamW, `weight_decay` defaults to 0.

    `capturable` keeps each group's `lr` and `step` on the device, for CUDA graphs, and lets a
    `GradScaler` unscale and skip inside the step. `max_grad_norm` clips the gradients of all groups
    together, as `torch.nn.utils.clip_grad_norm_` would, but leaves `.grad` as it is; their norm
    before clipping is then in `grad_norm`.

    `state_bits=16` holds m and v in bf16, and 8 in a byte each; both round stochastically.
    "auto" is 16 for each weight that is bf16 when its state is made, and else 32. A group may have
    its own `state_bits`.

    `remainder_bits`, 16 or 8, keeps so many more bits of each bf16 weight, in place of a master
    copy. `apex.optimizers` describes the other options.
    """

    _STATE = ("exp_avg", "exp_avg_sq")
    _OPTIONS = ("adam_w_mode", "max_grad_norm", "grad_norm")

    multi_tensor_adam = staticmethod(amp_C.multi_tensor_adam)
    multi_tensor_adam_capturable = staticmethod(amp_C.multi_tensor_adam_capturable)
    multi_tensor_adam_capturable_master = staticmethod(amp_C.multi_tensor_adam_capturable_master)

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
        *,
        max_grad_norm: float | None = None,
        stochastic_rounding: bool = False,
        state_bits: int | str = 32,
        remainder_bits: int | None = None,
    ) -> None:
        self.adam_w_mode = int(bool(adam_w_mode))
        super().__init__(
            params,
            {
                "lr": lr,
                "bias_correction": bias_correction,
                "betas": betas,
                "eps": eps,
                "weight_decay": weight_decay,
            },
            amsgrad=amsgrad,
            set_grad_none=set_grad_none,
            capturable=capturable,
            max_grad_norm=max_grad_norm,
            master_weights=master_weights,
            stochastic_rounding=stochastic_rounding,
            state_bits=state_bits,
            remainder_bits=remainder_bits,
        )

    @property
    def param_groups_master(self) -> list[dict[str, list[Tensor | None]]]:
        """Each parameter's master, or None without `master_weights`. An fp32 one is its own."""
        return self._master_groups()

    def step(
        self,
        closure: Closure = None,
        grads: None = None,
        output_params: None = None,
        scale: None = None,
        grad_norms: None = None,
        grad_scaler: Any = None,
    ) -> Any:
        """Update every parameter that has a gradient. Returns what `closure` returns, if given."""
        if any(old is not None for old in (grads, output_params, scale, grad_norms)):
            raise RuntimeError(
                "step takes no grads, output_params, scale or grad_norms; "
                "it reads each parameter's .grad, so call step()"
            )
        return self._run(closure, grad_scaler)

    def torch_state_dict(self, *, drop_masters: bool = False) -> dict[str, Any]:
        """A checkpoint for `torch.optim.AdamW`, or without `adam_w_mode` for `torch.optim.Adam`.

        It shares the moments, unless they have 8 bits. PyTorch has no masters or remainders. So
        cast the model to fp32 first, and this call moves them into its weights, or else pass
        `drop_masters` to leave them out.
        """
        params = [param for group in self.param_groups for param in group["params"]]
        exact = [p for p in params if not self.state.get(p, {}).keys().isdisjoint(LOW_BITS)]
        if not drop_masters and any(param.dtype in HALF_DTYPES for param in exact):
            raise ValueError(
                "PyTorch's Adam has no master weights or remainders, without which 16-bit weights "
                "lose small updates; call model.float() first, or pass drop_masters=True"
            )
        if not all(group["bias_correction"] for group in self.param_groups):
            raise ValueError("PyTorch's Adam always corrects bias, got bias_correction=False")
        for param in () if drop_masters else exact:
            storage.drop_spare_bits(self.state[param], param, self.master_weights)
        checkpoint = super().state_dict()  # A subclass's own may be this method.
        state, groups = {}, []
        for saved, current in zip(checkpoint["param_groups"], self.param_groups):
            group: Group = dict(
                saved, amsgrad=False, maximize=False, foreach=None, capturable=False
            )
            note = notes.take(group)
            del group["bias_correction"]
            group.update(lr=float(group["lr"]), decoupled_weight_decay=bool(self.adam_w_mode))
            step = int(group.pop("step", 0))
            for name, param, missed in zip(group["params"], current["params"], note.missed):
                own = checkpoint["state"].get(name)
                if own:
                    own = {**own, **storage.decoded(own, param)} if SCALES in own else own
                    state[name] = {k: own[k] for k in own if k not in (*LOW_BITS, *CODED_MOMENTS)}
                    count = max(step - missed, 0)
                    state[name]["step"] = torch.tensor(count, dtype=torch.float32, device="cpu")
            groups.append(group)
        return {"state": state, "param_groups": groups}

    def _restore(self, group: Group, states: Sequence[dict[str, Any]]) -> None:
        decoupled = group.pop("decoupled_weight_decay", self.adam_w_mode)
        if bool(decoupled) != bool(self.adam_w_mode) and group.get("weight_decay"):
            raise ValueError(
                f"state_dict was saved with decoupled_weight_decay={decoupled}; "
                f"to go on with that rule, build FusedAdam with adam_w_mode={decoupled}"
            )
        group.setdefault("bias_correction", True)
        if "grad_averaging" in group:  # LAMB's limit is on by default, and was not meant for Adam.
            group.pop("max_grad_norm", None)

    def _update(self, group: Group, parts: Sequence[Part], controls: Controls) -> None:
        controls, unscale = self._clipped(group, controls), isinstance(controls.scale, Tensor)
        moments = Moments.of(group, bool(self.adam_w_mode))
        if not moments.averaging:  # A key of LAMB's, in a shared group.
            moments = moments._replace(averaging=True)
        for part in parts:
            rules.adam(part.batch, part.counted(controls), moments, self._bits(group), unscale)
