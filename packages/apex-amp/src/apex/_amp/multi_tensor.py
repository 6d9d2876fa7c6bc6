"""Operations on many gradients or weights at once. Only `were_cleared` waits for the device."""

from __future__ import annotations

from typing import Any, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from apex._core import compat
from apex._core.compat import optimizers, training

# The elements that `follow` takes at a time, which bounds its temporary memory.
CHUNK = 2**24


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


@torch.no_grad()
def magnitudes(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The sum of the absolute values of each."""
    values = list(map(_values, tensors))
    found: dict[int, Tensor] = {}
    for (batch,) in _batches(values):
        found.update(zip(map(id, batch), training.norms_of(batch, 1)))
    return [found[id(value)] for value in values]


@torch.no_grad()
def wide_magnitudes(tensors: Sequence[Tensor]) -> list[Tensor]:
    """`magnitudes` of 16-bit tensors, summed in fp32, where scaled gradients do not overflow."""
    values = [_values(_local(tensor)) for tensor in tensors]
    if compat.TORCH_VERSION < (2, 5):
        return [value.abs().sum(dtype=torch.float32) for value in values]
    found: dict[int, Tensor] = {}
    for (batch,) in _batches(values):
        found.update(zip(map(id, batch), training.norms_of(batch, 1, dtype=torch.float32)))
    return [found[id(value)] for value in values]


def stacked(numbers: Sequence[Tensor]) -> Tensor:
    """One vector of tensors without dimensions, of which there is at least one."""
    device = numbers[0].device
    return torch.stack([each if each.device == device else each.to(device) for each in numbers])


def any_nonzero(tensors: Sequence[Any]) -> Tensor:
    """A flag for each tensor, of which there is at least one."""
    return stacked(magnitudes(list(map(_local, tensors)))) != 0


def sign_zeros(grads: Sequence[Tensor]) -> None:
    """Make the first element of each -0 if it is 0, and leave the versions as they are.

    Clearing then shows even in a gradient of zeros: it gives +0, and clipping or reducing does not.
    """
    for (batch,) in _batches(list(map(_first, grads))):
        training.multiply_all(batch, -1.0)
        training.add_all(batch, 0.0)
        training.multiply_all(batch, -1.0)


def were_cleared(grads: Sequence[Any]) -> list[bool]:
    if not grads:
        return []
    # The reciprocal of -0 is negative.
    signed = stacked([(_first(grad).float().reciprocal() < 0).any() for grad in grads])
    flags: list[bool] = (~(any_nonzero(grads) | signed)).tolist()
    return flags


def _first(grad: Tensor) -> Tensor:
    values = _values(_local(grad.data))
    values = torch.view_as_real(values) if values.is_complex() else values
    return values.as_strided((min(values.numel(), 1),), (1,))


def _local(tensor: Any) -> Any:
    return tensor.to_local() if compat.is_dtensor(tensor) else tensor


@torch.no_grad()
def differ(halves: Sequence[Tensor], masters: Sequence[Tensor]) -> Tensor:
    """A flag for each master that does not round to its 16-bit weight, or is not finite."""
    rounded = [torch.empty_like(half) for half in halves]
    copy(rounded, masters)
    for batch in _batches(rounded, halves):
        training.add_all(*batch, alpha=-1)
    return stacked(magnitudes(rounded)) != 0


@torch.no_grad()
def follow(halves: Sequence[Tensor], masters: Sequence[Tensor], spared: Sequence[Tensor]) -> None:
    """Copy to each master the elements that it does not round to, unless its flag is set."""
    for batch in _batches(halves, spared, masters):
        start = size = 0
        for end, half in enumerate(batch[0], 1):
            size += half.numel()
            if size >= CHUNK or end == len(batch[0]):
                _follow_chunk(*[part[start:end] for part in batch])
                start, size = end, 0


def _follow_chunk(halves: list[Tensor], spared: list[Tensor], masters: list[Tensor]) -> None:
    new, old = optimizers.flatten(halves), optimizers.flatten(masters)
    sizes = [half.numel() for half in halves]
    keep = torch.cat([flag.to(new.device).expand(size) for flag, size in zip(spared, sizes)])
    pieces = old.where(keep | (old.to(new.dtype) == new), new.float()).split(sizes)
    copy(masters, [piece.view(master.shape) for piece, master in zip(pieces, masters)])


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
