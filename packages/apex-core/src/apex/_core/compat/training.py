"""What training loops need of PyTorch's private parts: backward, scalers and collectives."""

from __future__ import annotations

from typing import Any, Callable, Iterable

import torch
from torch import Tensor

from apex._core.compat.names import TORCH_VERSION, Private

# What PyTorch's pickles call to make a tensor.
TENSOR_REBUILDER = ("torch._utils", "_rebuild_tensor_v2")
HAS_MEM_POOLS = TORCH_VERSION >= (2, 7)
HAS_SYMMETRIC_POOLS = TORCH_VERSION >= (2, 9)

add_all = Private("torch:_foreach_add_").function()
multiply_all = Private("torch:_foreach_mul_").function()
norms_of = Private("torch:_foreach_norm").function()
unscale_all = Private("torch:_amp_foreach_non_finite_check_and_unscale_").function()
# The stored values of a sparse tensor, coalesced or not.
sparse_values = Private("torch:Tensor._values").function()
# The base of all batch norms, and of no instance norm.
BatchNorm: Any = Private("torch.nn.modules.batchnorm:_BatchNorm").get()
SyncBatchNormFunction: Any = Private("torch.nn.modules._functions:SyncBatchNorm").get()

_after_saving = Private("torch.nn:Module._register_state_dict_hook").function()
_before_loading = Private("torch.nn:Module._register_load_state_dict_pre_hook").function()
_queue_callback = Private("torch.autograd:Variable._execution_engine.queue_callback").function()
_current_node = Private("torch._C:_current_autograd_node", since=(2, 0)).function()


def sparse_tensor(indices: Tensor, values: Tensor, shape: Any) -> Tensor:
    """Of indices that are known to be valid. New PyTorch warns unless it is told so."""
    options: dict[str, Any] = {"check_invariants": False} if TORCH_VERSION >= (2, 0) else {}
    return torch.sparse_coo_tensor(indices, values, shape, **options)


def hook_state_dict(module: Any, saving: Callable[..., Any], loading: Callable[..., Any]) -> None:
    """Once. It goes through the base class: scripted modules run hooks, but hide the methods."""
    if saving not in module._state_dict_hooks.values():
        _after_saving(module, saving)
        _before_loading(module, loading, True)


def accumulators(params: Iterable[Tensor]) -> list[Any]:
    """The nodes that write `.grad`. One lives while it is held, and its dtype and device stay."""
    nodes = []
    with torch.inference_mode(False), torch.enable_grad():
        for param in params:
            trainable = param.requires_grad
            view: Any = param.requires_grad_().expand_as(param)
            nodes.append(view.grad_fn.next_functions[0][0])
            param.requires_grad_(trainable)
    return nodes


def after_accumulating(param: Tensor, callback: Callable[..., None]) -> Any:
    """Have `callback` run whenever backward writes `param.grad`, while the result is held."""
    if TORCH_VERSION >= (2, 1):
        return param.register_post_accumulate_grad_hook(callback)  # type: ignore[no-untyped-call]
    (node,) = accumulators([param])
    return node, node.register_hook(callback)


def after_this_backward(callback: Callable[[], Any]) -> None:
    """From within a backward pass, have `callback` run when it ends."""
    _queue_callback(callback)


def after_outermost_backward(callback: Callable[[], Any]) -> None:
    """The same, but not for the passes that reentrant checkpointing runs within another.

    Before PyTorch 2.0 those cannot be told apart.
    """

    def at_end() -> None:
        enclosing = _current_node() if TORCH_VERSION >= (2, 0) else None
        later = [node for node, _ in enclosing.next_functions if node] if enclosing else []
        if not later:
            callback()
            return

        def resume(*_: Any) -> None:
            after_this_backward(handle.remove)
            after_outermost_backward(callback)

        handle = later[0].register_hook(resume)

    after_this_backward(at_end)


def note_step(optimizer: Any) -> None:
    """Tell schedulers that `step` was called, though it was skipped or done on its behalf."""
    if TORCH_VERSION >= (2, 4):
        optimizer._opt_called = True
    elif hasattr(optimizer, "_step_count"):
        optimizer._step_count = max(optimizer._step_count, 1)


def loss_scale(scaler: Any) -> Tensor:
    """A `GradScaler`'s scale, on its device."""
    scale: Tensor | None = scaler._get_scale_async()
    if scale is None:
        raise RuntimeError("the scaler has no scale yet; call scaler.scale(loss) first")
    return scale


def scaler_stage(scaler: Any, optimizer: Any) -> str:
    """`"READY"`, `"UNSCALED"` or `"STEPPED"`."""
    return str(scaler._per_optimizer_states[id(optimizer)]["stage"].name)


def recorded_overflows(scaler: Any, optimizer: Any) -> dict[torch.device, Tensor]:
    return dict(scaler._per_optimizer_states[id(optimizer)]["found_inf_per_device"])


def record_overflow(scaler: Any, optimizer: Any, found: dict[torch.device, Tensor]) -> None:
    """Leave the scaler as its own `unscale_` would."""
    record = scaler._per_optimizer_states[id(optimizer)]
    record.update(found_inf_per_device=dict(found), stage=type(record["stage"]).UNSCALED)


def uses_nccl(group: Any) -> bool:
    describe = "get_backend_config" if TORCH_VERSION >= (2, 1) else "get_backend"
    return "nccl" in str(getattr(torch.distributed, describe)(group))


def has_flat_collectives(group: Any, device: torch.device) -> bool:
    """Whether the next two functions work for this group, on this device."""
    if device.type == "cpu":
        return TORCH_VERSION >= (2, 4) and torch.distributed.get_backend(group) == "gloo"
    return uses_nccl(group)


def reduce_scatter(shard: Tensor, flat: Tensor, **options: Any) -> Any:
    name = _renamed("_reduce_scatter_base", "reduce_scatter_tensor", "reduce_scatter_single")
    return getattr(torch.distributed, name)(shard, flat, **options)


def all_gather(flat: Tensor, shard: Tensor, **options: Any) -> Any:
    name = _renamed("_all_gather_base", "all_gather_into_tensor", "all_gather_single")
    return getattr(torch.distributed, name)(flat, shard, **options)


def _renamed(*names: str) -> str:
    """PyTorch has renamed these collectives twice, and warns of the older names."""
    return names[(TORCH_VERSION >= (1, 13)) + (TORCH_VERSION >= (2, 13))]


def backend_of(group: Any, device: torch.device) -> Any:
    return group._get_backend(device)
