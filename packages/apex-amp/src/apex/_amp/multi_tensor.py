"""Operations on many gradients or weights at once. None of them waits for the device."""

from __future__ import annotations

from typing import Any, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from apex._core import compat
from apex._core.compat import optimizers, training


def _batches(*lists: Sequence[Tensor]) -> Iterator[list[list[Tensor]]]:
    """Split the lists alike, into parts of one device and dtype: PyTorch fuses only those."""
    batches: dict[Any, list[int]] = {}
    for index, (first, last) in enumerate(zip(lists[0], lists[-1])):
        key = (first.device, first.dtype, last.dtype, type(first))
        batches.setdefault(key, []).append(index)
    for indices in batches.values():
        yield [[tensors[index] for index in indices] for tensors in lists]


def _values(tensor: Tensor) -> Tensor:
    return training.sparse_values(tensor) if tensor.is_sparse else tensor


@torch.no_grad()
def copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for batch in _batches(targets, sources):
        compat.copy_tensors(*batch)


@torch.no_grad()
def add(targets: Sequence[Tensor], terms: Sequence[Tensor]) -> None:
    for batch in _batches(targets, terms):
        training.add_all(*batch)


@torch.no_grad()
def multiply(tensors: Sequence[Tensor], factor: float) -> None:
    for (batch,) in _batches(list(map(_values, tensors))):
        training.multiply_all(batch, factor)


@torch.no_grad()
def widen(tensors: Sequence[Tensor]) -> list[Tensor]:
    """New fp32 copies."""
    copies = [
        tensor.float() if tensor.is_sparse else torch.empty_like(tensor, dtype=torch.float32)
        for tensor in tensors
    ]
    copy([new for new in copies if not new.is_sparse], [t for t in tensors if not t.is_sparse])
    return copies


def any_nonzero(tensors: Sequence[Tensor]) -> Tensor:
    """A flag for each tensor, of which there is at least one."""
    return torch.stack([_values(tensor).any().to(tensors[0].device) for tensor in tensors])


@torch.no_grad()
def zero_grads(params: Iterable[Tensor], set_to_none: bool) -> None:
    grads = []
    for param in params:
        grad = param.grad
        if grad is None:
            continue
        if set_to_none:
            param.grad = None
        elif grad.requires_grad:  # From a backward with create_graph.
            param.grad = torch.zeros_like(grad)
        elif grad.is_sparse:
            grad.zero_()
        else:
            grads.append(grad)
    for (batch,) in _batches(grads):
        optimizers.zero_all(batch)


@torch.no_grad()
def unscale_grads(params: Iterable[Tensor], scale: float | Tensor) -> list[Tensor]:
    """Divide gradients by `scale`. Returns flags that are 1 if an inf or a NaN was among them."""
    values = []
    for param in params:
        grad = param.grad
        if grad is None:
            continue
        if grad.is_sparse:  # Repeated indices can overflow only once they are summed.
            param.grad = grad = grad.coalesce()
            grad = _values(grad)
        values.append(torch.view_as_real(grad) if grad.is_complex() else grad)
    flags = []
    for (batch,) in _batches(values):
        like: dict[str, Any] = {"dtype": torch.float32, "device": batch[0].device}
        if isinstance(scale, Tensor):
            inverse = scale.reciprocal().to(**like)
        else:
            inverse = torch.full((), 1 / scale, **like)
        flags.append(torch.zeros((), **like))
        _unscale(batch, flags[-1], inverse)
    return flags


def _unscale(tensors: list[Tensor], flag: Tensor, inverse: Tensor) -> None:
    if flag.device.type not in compat.UNSCALING_DEVICES:
        finite = torch.stack([tensor.isfinite().all() for tensor in tensors])
        flag.copy_(~finite.all())
        for tensor in tensors:
            tensor.mul_(inverse)
    elif tensors[0].dtype == torch.bfloat16:  # PyTorch's CUDA kernel does not take it.
        wide = widen(tensors)
        training.unscale_all(wide, flag, inverse)
        copy(tensors, wide)
    else:
        training.unscale_all(tensors, flag, inverse)
