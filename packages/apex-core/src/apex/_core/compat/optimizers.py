"""What the optimizers need of PyTorch's internals."""

from __future__ import annotations

from typing import Any, Callable, Iterable

import torch
from torch import Tensor

from apex._core.compat.names import TORCH_VERSION, Private
from apex._core.compat.tensors import is_dtensor

flatten = Private("torch._utils:_flatten_dense_tensors").function()
unflatten = Private("torch._utils:_unflatten_dense_tensors").function()
zero_all = Private("torch:_foreach_zero_").function()

# The names under which a tensor subclass meets `GradScaler.unscale_`, and a part of `Module.to`.
UNSCALES_GRADIENTS = "_amp_foreach_non_finite_check_and_unscale_"
COMPARES_TENSOR_TYPES = "_has_compatible_shallow_copy_type"

# Whether these three take CPU tensors.
HAS_FUSED_CPU_OPTIMIZERS = TORCH_VERSION >= (2, 4)
fused_adam = Private("torch:_fused_adam_", since=(2, 4)).function()
fused_adamw = Private("torch:_fused_adamw_", since=(2, 4)).function()
fused_sgd = Private("torch:_fused_sgd_", since=(2, 4)).function()


def load_hooks(optimizer: Any, when: str) -> Iterable[Callable[..., Any]]:
    """The hooks that run "pre" or "post" `load_state_dict`."""
    if TORCH_VERSION < (2, 1):
        return ()
    return list(getattr(optimizer, f"_optimizer_load_state_dict_{when}_hooks").values())


def check_gradients(scaler: Any, optimizer: Any) -> tuple[Tensor | None, list[Tensor]]:
    """A `GradScaler`'s scale, or None once it has unscaled, and each device's overflow flag."""
    record, scale = scaler._per_optimizer_states[id(optimizer)], None
    if record["stage"].name == "READY":
        scaler._check_inf_per_device(optimizer)
        scale = scaler._get_scale_async()
    return scale, list(record["found_inf_per_device"].values())


def before_accumulation(param: Tensor, node: Any, hook: Callable[..., None]) -> Any:
    """Have `hook` run before `node` adds to `param.grad`. Returns its handle."""
    if TORCH_VERSION >= (1, 13):
        return node.register_prehook(hook)
    trainable = param.requires_grad
    handle = param.requires_grad_().register_hook(torch.utils.hooks.unserializable_hook(hook))
    param.requires_grad_(trainable)
    return handle


def collective_counter(group: Any, device: torch.device) -> Callable[[], int] | None:
    """What counts the collectives that this rank has started in `group`, if its backend does."""
    backend = group._get_backend(device) if TORCH_VERSION >= (2, 0) else group
    counter: Callable[[], int] = backend._get_sequence_number_for_group
    try:
        counter()
    except RuntimeError:
        return None
    return counter


def local(tensor: Any) -> Tensor:
    """This rank's shard of a DTensor, or else the tensor. `to_local` would enter autograd."""
    shard: Tensor = (
        tensor if type(tensor) is Tensor or not is_dtensor(tensor) else tensor._local_tensor
    )
    return shard


def arrived(tensor: Any) -> Any:
    """The DTensor `tensor`, once the collective that made it has ended."""
    if hasattr(tensor._local_tensor, "wait"):
        tensor._local_tensor = tensor._local_tensor.wait()
    return tensor
