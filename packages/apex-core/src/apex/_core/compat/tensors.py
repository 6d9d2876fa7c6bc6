"""What PyTorch knows about a tensor, and does not say in public."""

from __future__ import annotations

import sys
from typing import Any, Callable, Sequence

import torch
from torch import Tensor

from apex._core.compat.names import Private

is_view: Callable[[Tensor], bool] = Private("torch:Tensor._is_view").function()
# True for the zeros that autograd sends without allocating them.
is_zero_tensor: Callable[[Tensor], bool] = Private("torch:Tensor._is_zerotensor").function()

_VERSION = Private("torch:Tensor._version")
_HAS_STORAGE = Private("torch._C:_has_storage", since=(2, 0))
_TENSOR_GUARDS = Private("torch._C:_dynamo.guards.TensorGuards", since=(2, 1))
_EARLY_DTENSOR = "torch.distributed._tensor"  # Where DTensor was until PyTorch 2.5.
HAS_TENSOR_GUARDS = _TENSOR_GUARDS.expected


def version_of(tensor: Tensor) -> int:
    """How often the tensor has been written in place."""
    return tensor._version


def has_accumulation_hooks(tensor: Tensor) -> bool:
    """Such hooks run once `.grad` is complete, and usually step an optimizer."""
    return bool(getattr(tensor, "_post_accumulate_grad_hooks", None))


def leaves_behind(result: Tensor) -> list[Tensor]:
    """The tensors into whose `.grad` a backward from `result` would add."""
    if result.grad_fn is None:
        return [result] * result.requires_grad
    nodes: list[Any] = [result.grad_fn]
    seen = {None, *nodes}
    for node in nodes:
        new = {source for source, _ in node.next_functions} - seen
        nodes += new
        seen |= new
    return [node.variable for node in nodes if type(node).__name__ == "AccumulateGrad"]


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor.retains_grad or has_accumulation_hooks(tensor))


def indices_of_lookup(node: Any) -> Tensor:
    """Those that an embedding's node in the autograd graph has saved."""
    return node._saved_indices  # type: ignore[no-any-return]


def is_scaling(node: Any) -> bool:
    """Whether a node multiplies its first input by one constant number."""
    if type(node).__name__ != "MulBackward0" or node.next_functions[1][0] is not None:
        return False
    return bool(node._saved_other.numel() == 1)


def _has_address(tensor: Tensor) -> bool:
    try:
        tensor.data_ptr()
    except RuntimeError:
        return False
    return True


# False for a batched gradient and for a sparse tensor, which have no memory of their own.
has_storage: Callable[[Tensor], bool] = (
    _HAS_STORAGE.function() if _HAS_STORAGE.expected else _has_address
)


_EMPTY_ON_GPU = Private("torch._C:_dynamo.guards._empty_strided_cuda", since=(2, 4))
_empty_on_gpu = _EMPTY_ON_GPU.function()


def allocator(like: Tensor) -> Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]:
    """`like.new_empty_strided` for use at once, in a call that launches kernels.

    On the current GPU it is Inductor's own function, which skips the dispatcher.
    """
    quick = _EMPTY_ON_GPU.expected and type(like) is Tensor and like.is_cuda
    if quick and like.get_device() == torch.cuda.current_device():
        return _empty_on_gpu  # type: ignore[no-any-return]
    return lambda shape, strides, dtype: like.new_empty_strided(shape, strides, dtype=dtype)


def is_dtensor(value: object) -> bool:
    """Whether `value` is a DTensor, without importing the distributed package."""
    for name in ("torch.distributed.tensor", _EARLY_DTENSOR):
        kind = getattr(sys.modules.get(name), "DTensor", None)
        if kind is not None:
            return isinstance(value, kind)
    return False


def dtensor_api() -> Any:
    """The module that has `DTensor` and its placements, once `is_dtensor` has met one."""
    public = sys.modules.get("torch.distributed.tensor")
    return public if hasattr(public, "DTensor") else sys.modules[_EARLY_DTENSOR]


def metadata_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A quick test of whether as many tensors match these in all but address and values."""
    if HAS_TENSOR_GUARDS and len(set(map(id, tensors))) == len(tensors):
        return tensor_guard(tensors)
    expected = list(map(metadata, tensors))
    return lambda *others: list(map(metadata, others)) == expected


def tensor_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """torch.compile's own guard, which is ten times as fast as Python.

    It never passes a tensor that is given twice. It also compares `requires_grad` and the dispatch
    keys, the thread's included, so it fails once autocast, a tracer or a transform has begun or
    ended. It does not notice every dispatch mode.
    """
    guard = _TENSOR_GUARDS.get()(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    check: Callable[..., bool] = guard.check
    return check


def metadata(tensor: Any) -> tuple[Any, ...] | None:
    if not isinstance(tensor, Tensor) or tensor.layout is not torch.strided:
        return None
    return type(tensor), tensor.dtype, tensor.device, tensor.shape, tensor.stride()
