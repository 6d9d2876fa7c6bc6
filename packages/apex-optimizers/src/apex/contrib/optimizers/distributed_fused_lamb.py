"""LAMB with its state split over the ranks, as MLPerf's BERT and RNN-T drive it."""

from __future__ import annotations

from typing import Any, Callable, Iterable

import torch
from torch import Tensor

from apex._core import compat
from apex._core.compat import training
from apex._core.compat.tensors import version_of
from apex._optimizers import rules
from apex._optimizers.controls import CLIP_EPS, Controls
from apex._optimizers.counts import MISSED
from apex._optimizers.distributed import checkpoints, weights
from apex._optimizers.distributed.base import ShardedOptimizer
from apex._optimizers.distributed.buckets import Kind, Master
from apex._optimizers.distributed.gradients import Gradients
from apex._optimizers.distributed.grid import Grid, world_size
from apex._optimizers.shards import index_tensor
from apex._optimizers.statements import Moments

__all__ = ["DistributedFusedLAMB"]

_BUCKET_MB = 100.0
_SHARD_KEYS = ("fp32_p", "fp32_m", "fp32_v")


class DistributedFusedLAMB(ShardedOptimizer):
    """`FusedLAMB` on fp32 masters, in place of a data-parallel wrapper.

    After the last backward pass, call `set_global_scale` if the loss was scaled, then `step`, then
    clear `.grad`. State is split over `dwu_group_size` consecutive ranks, by default a node's GPUs.
    A step whose gradients are not finite is skipped on every rank, and sets `_overflow_buf`.

    A positive `max_grad_norm` clips the averaged gradient, or without `clip_after_ar` each rank's
    own. `e5m2_allgather` rounds the model's weights to 8 bits, and `skip_allgather` leaves each
    rank with only its own shard's new weights. The rate is whichever of `_lr` and a group's `lr`
    was written last. The options that tune Apex's communication have no effect.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        bias_correction: bool = True,
        grad_averaging: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        max_grad_norm: float = 0.0,
        adam_w_mode: bool = True,
        use_nvlamb: bool = False,
        step_supports_amp_scaling: bool = True,
        overlap_reductions: bool = True,
        dwu_group_size: int = 0,
        dwu_num_blocks: int = 4,
        dwu_num_chunks: int = 4,
        dwu_num_rs_pg: int = 1,
        dwu_num_ar_pg: int = 4,
        dwu_num_ag_pg: int = 0,
        fused_norm: bool = False,
        e5m2_allgather: bool = False,
        verbose: bool = False,
        clip_after_ar: bool = True,
        full_ar: bool = False,
        set_param_views_to_flat_buffer: bool = False,
        skip_allgather: bool = False,
        fuse_scale: bool = False,
        param_order: Any = None,
        nccl_allgather_channels: int = 0,
    ) -> None:
        if e5m2_allgather and not hasattr(torch, "float8_e5m2"):
            raise RuntimeError("e5m2_allgather needs PyTorch 2.1 or newer")
        ranks, gpus = world_size(), torch.cuda.device_count()
        shards = dwu_group_size or (gpus if gpus and ranks % gpus == 0 else ranks)
        if shards < 1 or ranks % shards:
            raise ValueError(f"dwu_group_size must divide {ranks}, the ranks, got {dwu_group_size}")
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "grad_averaging": grad_averaging,
            "max_grad_norm": max_grad_norm,
        }
        self.adam_w_mode, self.use_nvlamb = adam_w_mode, use_nvlamb
        super().__init__(params, defaults, Grid.of_consecutive(shards))
        self._step_supports_amp_scaling = step_supports_amp_scaling
        self._e5m2_allgather, self._skip_allgather = e5m2_allgather, skip_allgather
        self._clip_after_ar = clip_after_ar
        self._gradients = Gradients(self._grid, self.device, True, False, depth=2)
        self._step = torch.zeros(1, dtype=torch.int32, device=self.device)
        self._overflow_buf = torch.zeros_like(self._step)
        self._lr = self._scalar(self.param_groups[0]["lr"]).clone()
        # For each group: the rate in use, and `lr` and `_lr` as the last step saw them.
        self._rates: list[Tensor] = []
        self._note_new_groups()
        self._global_scale: Any = None
        self._norm: Tensor | None = None
        self._reduced = self._broadcast = False
        self._stamps: list[tuple[int, int] | None] = []

    @property
    def global_scale(self) -> Any:
        return self._global_scale

    @property
    def L2_grad_norm(self) -> Tensor | None:
        """The norm of the last averaged gradient, which still has the loss scale in it."""
        return self._norm

    def set_global_scale(self, global_scale: float | Tensor) -> None:
        """Say what the loss is multiplied by."""
        self._global_scale = global_scale

    def set_is_accumulation_step(self, is_accumulation_step: bool) -> None:
        """Does nothing: gradients add up in `.grad` until `complete_reductions`."""

    def set_last_step(self, last_step: bool) -> None:
        """Does nothing: an absent gradient always counts as zero."""

    def complete_reductions(self) -> None:
        """Average `.grad` over the ranks, and leave it as it is. `step` does this if need be."""
        self._reduce(None)
        self._stamps = self._current_stamps()

    def step(self, closure: Callable[[], Any] | None = None, grad_scaler: Any = None) -> Any:
        """Update the weights on all ranks. Returns what `closure` returns, if given."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        scaled = grad_scaler is not None and grad_scaler.is_enabled()
        compat.outside_compiler(self._update)(grad_scaler if scaled else None)
        return loss

    def state_dict(self, *, gather: bool = False) -> dict[str, Any]:  # type: ignore[override]
        """This rank's shard. With `gather`, a collective, whole tensors for any number of ranks."""
        self._init_all()
        if gather:
            return checkpoints.save(self, int(self._step))
        rows = [weights.read(slot) for bucket in self._buckets for slot in bucket.own_slots]
        nothing = self._lr.new_empty(0, dtype=torch.float32)
        flats = [torch.cat([nothing, *(row[at] for row in rows)]) for at in range(3)]
        state: dict[str, Any] = {"step": self._step.clone(), **dict(zip(_SHARD_KEYS, flats))}
        missed = self._pauses.so_far(self._step)
        state.update({MISSED: missed} if any(missed) else {})
        return {**state, "shard": self._shard(), "layout": self._layout()}

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the state and the model's weights. All ranks call it."""
        self._init_all()
        if "format" in state_dict:
            self._step.fill_(checkpoints.load(self, state_dict))
            return
        slots = [slot for bucket in self._buckets for slot in bucket.own_slots]
        sizes = [len(slot.piece()) for slot in slots]
        found = [state_dict.get("shard"), *(len(state_dict.get(key, ())) for key in _SHARD_KEYS)]
        if found != [self._shard(), *[sum(sizes)] * 3]:
            raise ValueError(
                f"state_dict must be shard {self._shard()}, of {sum(sizes)} elements, got shard "
                f"{found[0]}, of {found[1]}; state_dict(gather=True) fits any number of ranks"
            )
        if state_dict.get("layout") != self._layout():
            raise ValueError(
                "state_dict must be of parameters with the same groups, sizes and mix of dtypes, "
                "since those set its order; state_dict(gather=True) fits any dtypes"
            )
        if "step" not in state_dict:
            raise ValueError(f"state_dict must have step, got {list(state_dict)}")
        flats = [state_dict[key].to(self.device, torch.float32) for key in _SHARD_KEYS]
        for slot, *state in zip(slots, *(flat.split(sizes) for flat in flats)) if slots else ():
            master = weights.write(slot, state)
            if slot.param.requires_grad:
                slot.piece().copy_(weights.to_weights(slot.kind, master))
        self._step.fill_(int(state_dict["step"]))
        self._pauses.restore(state_dict.get(MISSED, ()), state_dict["step"])
        self._share_weights()

    def _steps_taken(self) -> Any:
        return getattr(self, "_step", 0)

    def _lazy_init_stage1(self) -> None:
        """Give every rank the weights of the first, once."""
        if not self._broadcast:
            self._broadcast = True
            self._broadcast_params()

    def _lazy_init_stage2(self) -> None:
        """Make the state."""
        self._lazy_init_stage1()
        self._init_all()

    def _init_all(self) -> None:
        params = self._unplaced()
        if params:
            self._place(params, list(map(self._kind, params)), _BUCKET_MB)

    def _kind(self, param: Tensor) -> Kind:
        sync = torch.float8_e5m2 if self._e5m2_allgather else param.dtype
        redundant = param.dtype is sync is torch.float32
        master = Master.PARAMETER if redundant else Master.COPY
        return Kind(torch.float32, param.dtype, sync, param.dtype, master)

    def _shard(self) -> str:
        return f"{self._grid.rank + 1} of {self._grid.shards}"

    def _layout(self) -> list[list[int]]:
        """The same on every rank, so that all refuse a checkpoint together."""
        slots = self._slots.values()
        return [[s.group_id, s.param_id, s.bucket_id, *s.fragment.bucket_range] for s in slots]

    def _scalar(self, value: Any) -> Tensor:
        if isinstance(value, Tensor):
            return value.detach().to(self.device, torch.float32).reshape(())
        return torch.full((), value, dtype=torch.float32, device=self.device)

    def _scale(self, scaler: Any) -> Tensor:
        """The factor that is still in `.grad`."""
        if self._global_scale is None:
            scaled = scaler is not None and not self._unscaled_by(scaler)
            return self._scalar(training.loss_scale(scaler) if scaled else 1.0)
        scale = self._scalar(self._global_scale)
        return (
            scale / self._scalar(training.loss_scale(scaler))
            if self._unscaled_by(scaler)
            else scale
        )

    def _current_stamps(self) -> list[tuple[int, int] | None]:
        grads = [param.grad for param in self._members]
        return [None if grad is None else (id(grad), version_of(grad)) for grad in grads]

    def _unscaled_by(self, scaler: Any) -> bool:
        return scaler is not None and training.scaler_stage(scaler, self) != "READY"

    @torch.no_grad()
    def _reduce(self, scaler: Any) -> None:
        self._lazy_init_stage2()
        gradients = self._gradients
        gradients.clear()
        slots = [s for p, s in self._slots.items() if p.requires_grad and p.grad is not None]
        for slot in slots:
            gradients.add(slot, slot.param.grad)
        if not self._clip_after_ar:
            local = list(map(gradients.view, slots))
            norm, scale = self._sum_of_squares(local).sqrt() + CLIP_EPS, self._scale(scaler)
            factors = [
                (limit * scale / norm).clamp(max=1.0) if limit > 0 else 1.0
                for limit in map(_limit, self.param_groups)
            ]
            for slot, grad in zip(slots, local):
                grad.mul_(factors[slot.group_id])
        gradients.reduce()
        squares = self._sum_of_squares(self._own_gradients(self._slots))
        self._norm = self._grid.sum_over_shards(squares).sqrt()
        self._overflow_buf.copy_(~self._norm.isfinite())
        self._reduced = True

    @torch.no_grad()
    def _update(self, scaler: Any) -> None:
        moments = [Moments.of(group, self.adam_w_mode) for group in self.param_groups]
        # `complete_reductions` may have come before `unscale_`, or clipped without the scale.
        blind = scaler is not None and self._global_scale is None and not self._clip_after_ar
        if not self._reduced or blind or self._unscaled_by(scaler):
            self._reduce(scaler)
        elif any(new not in (None, old) for new, old in zip(self._current_stamps(), self._stamps)):
            raise RuntimeError(
                "a gradient has changed since complete_reductions, which the step would miss; "
                "call complete_reductions again, or leave it to step"
            )
        assert self._norm is not None
        self._pauses.follow(self._step)
        work = list(weights.work(self._buckets, self._gradients.piece, self._pauses.missed))
        skip, inverse = self._overflow_buf, self._scale(scaler).reciprocal()
        if scaler is not None:
            training.record_overflow(scaler, self, {self.device: skip.float()})
        self._step += 1 - skip
        self._reduced = False
        norm, controls = self._norm * inverse, []
        for group, rate in zip(self.param_groups, self._current_rates()):
            limit = _limit(group) if self._clip_after_ar else 0.0
            clipping = (norm if limit > 0 else None, limit, CLIP_EPS)
            controls.append(Controls(rate, self._step, inverse, *clipping, skip=skip))

        # The trust ratios need the norms of whole tensors, whose pieces several ranks may hold.
        numbers = {param: number for number, param in enumerate(self._slots)}
        squares = torch.zeros(2, len(numbers), dtype=torch.float32, device=self.device)
        columns = [index_tensor([numbers[s.param] for s in w.slots], self.device) for w in work]
        for part, own in zip(work, columns):
            at = part.group_id
            norms = rules.LAMB_MOMENTS.norms(part.batch, part.counted(controls[at]), *moments[at])
            squares.index_copy_(1, own, norms.square().float())
        whole = self._grid.sum_over_shards(squares).sqrt_()
        for part, own in zip(work, columns):
            at = part.group_id
            adapt = bool(self.use_nvlamb) or moments[at].decay != 0
            norms = whole.index_select(1, own)
            rules.LAMB_WEIGHTS(part.batch, part.counted(controls[at]), *norms, adapt, *moments[at])
            part.finish(skip)
        if not self._skip_allgather:
            self._share_weights()

    def _note_new_groups(self) -> None:
        for group in self.param_groups[len(self._rates) :]:
            self._rates.append(torch.stack([*[self._scalar(group["lr"])] * 2, self._lr]))

    def _current_rates(self) -> list[Tensor]:
        """Writes are told by comparing on the device, where MLPerf's scheduler computes `_lr`."""
        self._lr = self._scalar(self._lr)
        self._note_new_groups()
        for group, record in zip(self.param_groups, self._rates):
            own, (rate, old_own, old_shared) = self._scalar(group["lr"]), record
            rate = torch.where(own != old_own, own, rate)
            record[:2] = torch.stack([torch.where(self._lr != old_shared, self._lr, rate), own])
        self._lr.copy_(self._rates[0][0])
        for record in self._rates:
            record[2] = self._lr
        return [record[0] for record in self._rates]


def _limit(group: dict[str, Any]) -> float:
    return float(group["max_grad_norm"] or 0)
