"""One call of `torch.distributed` for many tensors."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable, Iterable, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from apex._core import compat
from apex._core.compat import optimizers, training

# apex.amp reads this attribute of a parameter, and then gives every rank the same master weights.
_REPLICATED = "_apex_replicated"


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    """A 1-D tensor with the elements of all `tensors`. It may alias the only one."""
    return optimizers.flatten(list(tensors))


def unflatten(flat: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Views of `flat` in the shapes of `tensors`."""
    pieces = flat.split([tensor.numel() for tensor in tensors])
    return [piece.view(tensor.shape) for piece, tensor in zip(pieces, tensors)]


def batches(tensors: Sequence[Tensor]) -> Iterator[list[int]]:
    """The indices of tensors that can share a flat buffer. A sparse one stays alone."""
    groups: dict[Any, list[int]] = {}
    for index, tensor in enumerate(tensors):
        key = index if tensor.is_sparse else (tensor.device, tensor.dtype)
        groups.setdefault(key, []).append(index)
    return iter(groups.values())


@torch.no_grad()
def flat_dist_call(
    tensors: Iterable[Tensor], call: Callable[..., Any], extra_args: Sequence[Any] | None = None
) -> None:
    """Apply the collective `call(tensor, *extra_args)` in place. `all_reduce` then averages."""
    listed = list(tensors)
    for indices in batches(listed):
        batch = [listed[index] for index in indices]
        flat = batch[0] if batch[0].is_sparse else flatten(batch)
        if flat.is_sparse and call is dist.all_reduce and not extra_args:
            flat.copy_(_sparse_sum(flat))
        else:
            call(flat, *(extra_args or ()))
        if call is dist.all_reduce:
            flat.div_(dist.get_world_size())
        if not flat.is_sparse:
            copy_out(flat, batch)


def _sparse_sum(tensor: Tensor) -> Tensor:
    """The sum over ranks. NCCL reduces no sparse tensor, so each rank gathers the others' rows."""
    tensor = tensor.coalesce()
    indices, values = tensor.indices().t(), tensor.values()
    counts = torch.cat(_gathered(indices.new_full((1,), len(values)))).tolist()
    parts = []
    for rows in (indices, values):
        padded = rows.new_zeros(max(*counts, 1), *rows.shape[1:])
        padded[: len(rows)] = rows
        parts.append(torch.cat([part[:count] for part, count in zip(_gathered(padded), counts)]))
    return training.sparse_tensor(parts[0].t(), parts[1], tensor.shape).coalesce()


def _gathered(tensor: Tensor) -> list[Tensor]:
    parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, tensor)
    return parts


def copy_out(flat: Tensor, tensors: list[Tensor]) -> None:
    compat.copy_tensors(tensors, unflatten(flat, tensors))


def require_process_group(user: str) -> None:
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError(f"{user} must come after torch.distributed.init_process_group")


def broadcast_parameters(module: nn.Module) -> None:
    params = list(module.parameters())
    flat_dist_call(params, dist.broadcast, (0,))
    for param in params:
        setattr(param, _REPLICATED, True)


def true_on_any_rank(flags: list[bool], device: torch.device) -> list[bool]:
    """A collective. It waits for the device only if some flag is False here."""
    counts = torch.tensor(flags, dtype=torch.int32).to(device, non_blocking=True)
    dist.all_reduce(counts)
    return flags if all(flags) else [count > 0 for count in counts.tolist()]


def _fill_missing_gradients(params: list[Tensor]) -> None:
    """Make zeros, dense or sparse, where only other ranks have a gradient.

    A collective. It waits for the device only if some gradient is missing here.
    """
    grads = [param.grad for param in params]
    present = [grad is not None for grad in grads]
    sparse_dims = [g.sparse_dim() if g is not None and g.is_sparse else 0 for g in grads]
    sums = torch.tensor([present, sparse_dims], dtype=torch.int32)
    sums = sums.to(params[0].device, non_blocking=True)
    dist.all_reduce(sums)
    if all(present):
        return
    for param, ranks, total in zip(params, *sums.tolist()):
        if param.grad is None and ranks:
            zeros = torch.zeros_like(param)
            param.grad = zeros.to_sparse(total // ranks) if total else zeros


@dataclass(frozen=True)
class Reduction:
    """Sums `grad / predivide` over the ranks; with `average`, times `predivide / world size`."""

    average: bool = True
    predivide: float = 1.0
    in_fp32: bool = False

    def start(self, buffer: Tensor) -> torch.futures.Future[Tensor]:
        """Reduce `buffer` in place. The future yields it."""
        widen = self.in_fp32 and buffer.element_size() < 4
        sent = buffer.float() if widen else buffer
        if self.predivide != 1:
            sent.div_(self.predivide)
        divisor = dist.get_world_size() / self.predivide if self.average else 1

        def finish(total: Tensor) -> Tensor:
            if divisor != 1:
                total.div_(divisor)
            return buffer.copy_(total) if widen or buffer.is_sparse else buffer

        if buffer.is_sparse:
            future: torch.futures.Future[Tensor] = torch.futures.Future()
            future.set_result(finish(_sparse_sum(sent)))
            return future
        # `value` raises if the collective failed.
        work = dist.all_reduce(sent, async_op=True)
        return work.get_future().then(lambda done: finish(done.value()[0]))

    @torch.no_grad()
    def apply(self, params: list[Tensor], keep_buffers: bool = False) -> list[Tensor]:
        """Reduce each gradient that some rank has. Returns the flat buffers, if they are kept."""
        if not params:
            return []
        _fill_missing_gradients(params)
        params = [param for param in params if param.grad is not None]
        grads: list[Any] = [param.grad for param in params]
        buffers = []
        for indices in batches(grads):
            batch = [grads[index] for index in indices]
            if batch[0].is_sparse:
                self.start(batch[0]).wait()
            elif keep_buffers:
                buffers.append(self.start(flatten(batch)).wait())
                batch = unflatten(buffers[-1], batch)
            else:
                copy_out(self.start(flatten(batch)).wait(), batch)
            for index, grad in zip(indices, batch):
                params[index].grad = grad
        return buffers
