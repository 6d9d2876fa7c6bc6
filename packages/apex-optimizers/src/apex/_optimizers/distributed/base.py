"""What the sharded optimizers share: their ranks, their buckets, and the norm of the gradients."""

from __future__ import annotations

from typing import Any, Iterable, Iterator, NoReturn, Sequence

import torch
from torch import Tensor

from apex._core import compat
from apex._core.overlap import overlapping
from apex._optimizers import groups, rules
from apex._optimizers.controls import Controls
from apex._optimizers.distributed import buckets, weights
from apex._optimizers.distributed.buckets import Dtypes, Kind, Member, Slot, StateBucket
from apex._optimizers.distributed.gradients import Gradients
from apex._optimizers.distributed.grid import Grid
from apex._optimizers.distributed.pauses import Pauses
from apex._optimizers.engine import Batch
from apex._optimizers.layout import FLOAT_DTYPES, memory_order


class ShardedOptimizer(torch.optim.Optimizer):
    """A subclass sets `_gradients`, and lays parameters out with `_place` when it first must."""

    _gradients: Gradients
    # amp's and LARC's wrappers, which would edit each rank's `.grad` or swap masters in, refuse it.
    _reduces_gradients = True

    def __init__(self, params: Iterable[Any], defaults: dict[str, Any], grid: Grid) -> None:
        self._grid = grid
        self._members: dict[Tensor, Member] = {}
        self._slots: dict[Tensor, Slot] = {}
        self._param_buffers: dict[Dtypes, Tensor] = {}
        self._pauses = Pauses()
        super().__init__(params, defaults)
        if not self._members:
            raise ValueError("params must hold at least one parameter, got only empty groups")
        self.device = next(self.parameters()).device
        self._buckets: list[StateBucket] = []

    def parameters(self) -> Iterator[Tensor]:
        """All parameters, group by group."""
        return (param for group in self.param_groups for param in group["params"])

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        group_id, params = len(self.param_groups) - 1, self.param_groups[-1]["params"]
        try:
            self._check_group(self.param_groups[-1])
            if len(set(params)) < len(params):
                raise ValueError(f"group {group_id} must list each parameter once")
            for param_id, param in enumerate(params):
                _check(param, f"parameter {param_id} of group {group_id}", next(self.parameters()))
            self._check_apart()
        except Exception:
            self.param_groups.pop()
            raise
        self._members.update((p, Member(p, group_id, at)) for at, p in enumerate(params))
        self._pauses.join(params, self._steps_taken())

    def __getstate__(self) -> NoReturn:
        raise TypeError(f"a {type(self).__name__} belongs to its ranks; save its state_dict()")

    def _steps_taken(self) -> Any:
        """The count of all groups, which is 0 until the subclass has made its own."""
        raise NotImplementedError

    def _check_apart(self) -> None:
        """Different ranks would update the two, and each would overwrite the other's result."""
        params = list(self.parameters())
        shapes = [tuple(params[at].shape) for at in overlapping(params)]
        if shapes:
            raise ValueError(
                f"parameters must not share memory, got such ones of the shapes {shapes}; "
                "to tie weights, use one Parameter in both places"
            )

    def _check_group(self, group: dict[str, Any]) -> None:
        groups.check_types(group, self.defaults)
        groups.check_values(group, self.defaults)
        groups.check_options(self, group)
        if group.get("max_grad_norm") and "max_grad_norm" not in self.defaults:
            raise ValueError("a group must not have max_grad_norm; call clip_grad_norm instead")
        groups.check_heeded(self, group, clips=True)

    def _broadcast_params(self) -> None:
        self._grid.broadcast(map(buckets.flat_view, self.parameters()))

    def _unplaced(self) -> list[Tensor]:
        """The parameters without state, in the order that backward tends to reach them."""
        if len(self._slots) == len(self._members):
            return []
        return [param for param in reversed(self._members) if param not in self._slots]

    def _place(self, params: Sequence[Tensor], kinds: Sequence[Kind], cap_mb: float) -> None:
        """Make new buckets and state for `params`, and take their masters."""
        members = [self._members[param] for param in params]
        for param, group_id, param_id in members:
            _check(param, f"parameter {param_id} of group {group_id}", self)
        offsets, first = buckets.buffer_sizes(self._buckets), len(self._buckets)
        for kind, lot in buckets.fill(members, kinds, cap_mb * 2**20):
            offset = offsets.get(kind[:3], 0)
            bucket = StateBucket(len(self._buckets), kind, lot, offset, self._grid)
            offsets[kind[:3]] = offset + bucket.bucket_size
            self._buckets.append(bucket)
            for slot in bucket.own_slots:
                weights.take_master(slot)
            for slot in bucket.slots:
                self._slots[slot.param] = slot
                self.state[slot.param]["fragments"] = [slot.fragment]
        self._gradients.extend(self._buckets[first:])
        self._param_buffers.clear()

    def _sum_of_squares(self, tensors: list[Tensor]) -> Tensor:
        if not tensors:
            return torch.zeros((), dtype=torch.float32, device=self.device)
        return rules.L2_NORMS.norms(Batch([tensors], ("grads",)), Controls()).square().sum().float()

    def _own_gradients(self, params: Iterable[Tensor]) -> list[Tensor]:
        slots = [self._slots[param] for param in params if param.requires_grad]
        return [self._gradients.piece(slot) for slot in slots if slot.fragment.in_local_shard]

    def _share_weights(self) -> None:
        for bucket in self._buckets if self._grid.shards > 1 else ():
            weights.share(bucket, self._grid, self._param_buffers.get(bucket.dtypes()))


def _check(param: Tensor, name: str, beside: Any) -> None:
    if hasattr(param, "_fp8_dtype") or param.dtype not in FLOAT_DTYPES:
        kind = "FP8" if hasattr(param, "_fp8_dtype") else param.dtype
        raise RuntimeError(f"{name} must be float32, float16, bfloat16 or float64, got {kind}")
    if compat.is_dtensor(param):
        raise RuntimeError(f"{name} is already sharded; use apex.optimizers for a DTensor")
    if param.device != beside.device:
        raise RuntimeError(f"{name} must be on {beside.device} with the rest, got {param.device}")
    if param.is_sparse or not param.detach().permute(memory_order(param)).is_contiguous():
        raise RuntimeError(f"{name} must be dense, and without gaps in its memory; clone it")
