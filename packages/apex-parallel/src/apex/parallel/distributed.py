"""Data parallelism over the default process group, with one process for each GPU."""

from __future__ import annotations

import math
import weakref
from typing import Any, Iterable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn

import apex
from apex._core import compat
from apex._parallel import collectives
from apex._parallel.collectives import Reduction, flat_dist_call, flatten, unflatten
from apex._parallel.gradients import GradientReducer

__all__ = ["DistributedDataParallel", "Reducer", "flat_dist_call", "flatten", "unflatten"]

_disabled: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()


def _not_reducing() -> list[nn.Module]:
    """apex.amp asks this, so that what it unscales meanwhile is reduced later."""
    return list(_disabled)


class DistributedDataParallel(nn.Module):
    """Gives every rank the parameters of rank 0, then reduces gradients in each backward pass.

    With f as `gradient_predivide_factor`, each gradient becomes the sum over ranks of `grad / f`,
    times `f / world_size` if `gradient_average`. `allreduce_always_fp32` sums in fp32.

    Reduction overlaps backward, in buckets of `message_size` elements, and the same parameters
    must get gradients in every pass. `delay_allreduce` waits for the end of backward and lifts that
    rule. `retain_allreduce_buffers` also waits, and leaves gradients as views of
    `allreduce_buffers`. `broadcast_buffers` gives every rank the buffers of rank 0, now and before
    each training forward. Inputs are not moved. The options for triggers, streams, communicators
    and `prof` have no effect.
    """

    def __init__(
        self,
        module: nn.Module,
        message_size: int = 10000000,
        delay_allreduce: bool = False,
        shared_param: Any = None,
        allreduce_trigger_params: Any = None,
        retain_allreduce_buffers: bool = False,
        allreduce_always_fp32: bool = False,
        num_allreduce_streams: int = 1,
        allreduce_communicators: Any = None,
        gradient_average: bool = True,
        gradient_predivide_factor: float = 1.0,
        gradient_average_split_factor: float | None = None,
        prof: bool = False,
        broadcast_buffers: bool = False,
    ) -> None:
        super().__init__()
        if shared_param is not None:
            raise ValueError(f"shared_param must be None, got {shared_param!r}: sharing just works")
        if delay_allreduce and (allreduce_trigger_params is not None or num_allreduce_streams > 1):
            raise ValueError(
                "delay_allreduce=True goes with neither allreduce_trigger_params nor "
                "num_allreduce_streams above 1"
            )
        if not 0 < gradient_predivide_factor < math.inf:
            raise ValueError(
                f"gradient_predivide_factor must be positive, got {gradient_predivide_factor}"
            )
        collectives.require_process_group("DistributedDataParallel")
        if dist.get_backend() == "nccl":
            for name, param in module.named_parameters():
                if not param.is_cuda:
                    raise AssertionError(f"with NCCL, {name} must be on CUDA, got {param.device}")
        if gradient_average_split_factor is not None:
            apex.deprecated_warning(
                "gradient_average_split_factor has no effect: use gradient_predivide_factor"
            )
        self.module = module
        self.world_size = float(dist.get_world_size())
        self.broadcast_buffers = broadcast_buffers
        overlap = not (delay_allreduce or retain_allreduce_buffers)
        self._gradients = GradientReducer(
            Reduction(gradient_average, gradient_predivide_factor, allreduce_always_fp32),
            max(message_size, 1) if overlap else None,
            retain_allreduce_buffers,
        )
        collectives.broadcast_parameters(module)
        if broadcast_buffers:
            self._broadcast_buffers()
        self._gradients.watch(module)

    @property
    def allreduce_buffers(self) -> list[Tensor]:
        """With `retain_allreduce_buffers`, the last pass's gradients: one tensor for each dtype."""
        return self._gradients.buffers

    def disable_allreduce(self) -> None:
        """Leave the gradients of the backward passes that follow on their own rank."""
        self._gradients.enabled = False
        _disabled.add(self)

    def enable_allreduce(self) -> None:
        """Reduce again. The next pass includes what was accumulated meanwhile."""
        self._gradients.enabled = True
        _disabled.discard(self)

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        compat.outside_compiler(self._prepare)()
        outputs = self.module(*inputs, **kwargs)
        compat.outside_compiler(self._gradients.watch_outputs)(outputs)
        return outputs

    def _prepare(self) -> None:
        if torch.is_grad_enabled():  # Evaluation may run on one rank alone.
            self._gradients.watch(self.module)
            if self.broadcast_buffers and self.module.training:
                self._broadcast_buffers()

    def _broadcast_buffers(self) -> None:
        # Through `.data`, since the graph of an earlier forward may have saved them.
        flat_dist_call([buffer.data for buffer in self.module.buffers()], dist.broadcast, (0,))

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        """PyTorch's casts and moves come here. The next call may be straight to `module`."""
        result = super()._apply(*args, **kwargs)
        self._gradients.watch(self.module, alone=True)
        return result

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not self._gradients.enabled:
            _disabled.add(self)
        self._gradients.watch(self.module)


class Reducer:
    """Averages over the ranks when `reduce()` is called, and at no other time.

    Given a module, it broadcasts the parameters of rank 0 and will average their gradients.
    Given tensors, in iterables nested to any depth, it will average those.
    """

    def __init__(self, module_or_grads_list: nn.Module | Iterable[Any]) -> None:
        collectives.require_process_group("Reducer")
        self.module: nn.Module | None = None
        self.grads: list[Tensor] = []
        if isinstance(module_or_grads_list, nn.Module):
            self.module = module_or_grads_list
            collectives.broadcast_parameters(self.module)
        else:
            self.grads = list(_nested_tensors(module_or_grads_list))

    def reduce(self) -> None:
        if self.module is None:
            flat_dist_call(self.grads, dist.all_reduce)
        else:
            Reduction().apply([p for p in self.module.parameters() if p.requires_grad])


def _nested_tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Iterable) and not isinstance(value, (str, bytes)):
        for item in value:
            yield from _nested_tensors(item)
    elif value is not None:
        raise TypeError(f"module_or_grads_list must hold tensors, got {type(value).__name__}")
