"""The one package that knows private PyTorch names, and what differs between its versions."""

from __future__ import annotations

import sys
from typing import Any, Callable, Sequence

import torch
from torch import Tensor

from apex._core.compat.names import TORCH_VERSION as TORCH_VERSION
from apex._core.compat.names import Private
from apex._core.compat.state import autocast_dtype as autocast_dtype
from apex._core.compat.state import in_function_transform as in_function_transform
from apex._core.compat.state import is_compiling as is_compiling
from apex._core.compat.state import is_exporting as is_exporting
from apex._core.compat.state import set_autocast as set_autocast
from apex._core.compat.tensors import dtensor_api as dtensor_api
from apex._core.compat.tensors import has_storage as has_storage
from apex._core.compat.tensors import is_dtensor as is_dtensor
from apex._core.compat.tensors import metadata_guard as metadata_guard

HAS_CUSTOM_OP = TORCH_VERSION >= (2, 4)

# The handle of the current stream of a device index. A build without CUDA has no such function.
current_stream: Callable[[int], int] = Private(
    "torch._C:_cuda_getCurrentRawStream", since=(2, 0) if torch.version.cuda else (99, 0)
).function()
if TORCH_VERSION < (2, 0):

    def current_stream(index: int) -> int:
        return int(torch.cuda.current_stream(index).cuda_stream)


_INDUCTOR = "torch._inductor.lowering"
_LOWERINGS = Private(f"{_INDUCTOR}:lowerings", since=(2, 4), until=(2, 13))
_MAKE_FALLBACK = Private(f"{_INDUCTOR}:make_fallback", since=(2, 4), until=(2, 13))
_TRACED_STRIDES = Private(f"{_INDUCTOR}:constrain_to_fx_strides", since=(2, 4), until=(2, 8))
_CONSTRAINT = Private(f"{_INDUCTOR}:tag_to_layout_constraint", since=(2, 8), until=(2, 13))
_LAYOUT_TAG = Private("torch._library.utils:get_layout_constraint_tag", since=(2, 8), until=(2, 13))
_DISABLE_DYNAMO = Private("torch._dynamo:disable", since=(2, 0))


def introduce_to_inductor(operator: Any) -> None:
    """Register what Inductor would register on first meeting `operator`.

    Before PyTorch 2.13 it also formats a log message there, which spells out every path to each
    argument. At the end of a deep residual network, that takes hours.
    """
    if not _LOWERINGS.expected or _INDUCTOR not in sys.modules or operator in _LOWERINGS.get():
        return
    if _CONSTRAINT.expected:
        constraint = _CONSTRAINT.get()(_LAYOUT_TAG.get()(operator, with_default=True))
    else:
        constraint = _TRACED_STRIDES.get()
    _MAKE_FALLBACK.get()(operator, layout_constraint=constraint, warn=False)


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python wrapper, which serves `setup_context` and torch.func."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def mark_written(tensors: Sequence[Tensor]) -> None:
    """Tell autograd that a kernel wrote these tensors, so that it notices stale saved values."""
    if TORCH_VERSION >= (2, 5):
        torch.autograd.graph.increment_version(tensors)
        return
    with torch.no_grad():
        for tensor in tensors:
            # An empty view shares the version counter, and filling it launches nothing.
            tensor.detach().as_strided((0,), (1,)).zero_()


def outside_compiler(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, made to run as it is between the graphs if torch.compile is tracing."""
    return torch._dynamo.disable(function) if is_compiling() else function


def matmul_uses_tf32() -> bool:
    """Whether PyTorch lets fp32 matrix products on a GPU round their inputs to TF32."""
    if TORCH_VERSION >= (2, 9):  # Reading the older flag raises once the newer one has been set.
        return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")
    return bool(torch.backends.cuda.matmul.allow_tf32)


# Whether a node of the autograd graph takes a hook that runs before it.
HAS_NODE_PREHOOK = TORCH_VERSION >= (1, 13)
# Earlier ones may give garbage for the exact GELU on a CPU, if its gradient is not contiguous.
HAS_SOUND_CPU_GELU = TORCH_VERSION >= (2, 6)
HAS_CPU_FP16_AUTOCAST = TORCH_VERSION >= (2, 2)
# The kinds of device on which `torch._amp_foreach_non_finite_check_and_unscale_` runs.
UNSCALING_DEVICES = ("cuda", "cpu") if TORCH_VERSION >= (2, 3) else ("cuda",)
# Keywords that keep DistributedDataParallel from broadcasting weights, where it has any.
DDP_WITHOUT_BROADCAST: dict[str, Any] = {"init_sync": False} if TORCH_VERSION >= (2, 7) else {}


_foreach_copy_ = Private("torch:_foreach_copy_", since=(2, 4)).function()
_foreach_mul = Private("torch:_foreach_mul").function()


def copy_tensors(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy pair by pair. Lists of one dtype and device each take a few launches in all."""
    if targets and TORCH_VERSION >= (2, 4):  # Earlier ones misread lists that differ in dtype.
        _foreach_copy_(targets, sources)
    else:
        for target, source in zip(targets, sources):
            target.copy_(source)


def clone_tensors(tensors: list[Tensor]) -> list[Tensor]:
    """A list of one floating-point dtype and device takes a few launches, and one call."""
    return _foreach_mul(tensors, 1)  # type: ignore[no-any-return]


def allow_loading(kind: type) -> None:
    """Let `torch.load` rebuild objects of this class, also where it loads only weights."""
    if TORCH_VERSION >= (2, 4):
        torch.serialization.add_safe_globals([kind])


_RUNNING_DDP = Private("torch.nn.parallel:DistributedDataParallel._active_ddp_module", since=(2, 0))


def running_ddp() -> Any:
    """The DistributedDataParallel whose forward is running, or None. Always None before 2.0."""
    return _RUNNING_DDP.get() if _RUNNING_DDP.expected else None


def has_matmul_out_dtype(tensor: Tensor) -> bool:
    """Whether `torch.addmm` takes `out_dtype` on this device: 16-bit factors, an fp32 result."""
    if TORCH_VERSION < (2, 9) or not tensor.is_cuda or torch.version.hip is not None:
        return False
    return torch.cuda.get_device_capability(tensor.device) >= (8, 0)


_profiler_enabled = Private("torch.autograd:_profiler_enabled").function()
_GLOBAL_STEP_HOOKS = [
    Private(f"torch.optim.optimizer:_global_optimizer_{when}_hooks", since=(2, 0))
    for when in ("pre", "post")
]
_step_hook_tables = [name.get() for name in _GLOBAL_STEP_HOOKS if name.expected]


def step_is_observed(optimizer: Any) -> bool:
    """Whether a hook, a profiler or the compiler needs PyTorch's wrapper around `step`."""
    if TORCH_VERSION < (2, 0) or is_compiling() or any(_step_hook_tables) or _profiler_enabled():
        return True
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


_GLOBAL_MODULE_HOOKS = [
    Private(f"torch.nn.modules.module:_global_{kind}_hooks", since)
    for kind, since in (
        ("forward_pre", (1, 12)),
        ("forward", (1, 12)),
        ("backward_pre", (2, 0)),
        ("backward", (1, 12)),
    )
]
_module_hook_tables = [name.get() for name in _GLOBAL_MODULE_HOOKS if name.expected]


def parameter_table(module: torch.nn.Module) -> dict[str, Any]:
    """The module's own parameters by name, None included. Reading one as an attribute is slower."""
    return module._parameters


def call_is_observed(module: torch.nn.Module) -> bool:
    """Whether calling `module` runs anything but its class's `forward`, such as a hook."""
    if module._forward_pre_hooks or module._forward_hooks or module._backward_hooks:
        return True
    if TORCH_VERSION >= (2, 0) and module._backward_pre_hooks:
        return True
    return "forward" in module.__dict__ or any(_module_hook_tables)


# `(a, b, ends)`: one launch for many products, whose rows or whose inner dimension `ends` divides.
grouped_mm: Callable[..., Tensor] = Private("torch:_grouped_mm", since=(2, 9)).function()


def has_grouped_mm(weights: Tensor, arch: int) -> bool:
    """Whether `grouped_mm` has a kernel for a stack of matrices like this one, on such a GPU."""
    count, rows, cols = weights.shape
    fits = weights.dtype is torch.bfloat16 and count < 1024 and rows % 8 == cols % 8 == 0
    return fits and weights.is_cuda and TORCH_VERSION >= (2, 9) and arch // 10 in (9, 10)


_NEVER = (99, 0)
_END_POOL = [
    Private(f"torch._C:_cuda_{name}", since if torch.version.cuda else _NEVER, until)
    for name, since, until in (
        ("endAllocateCurrentStreamToPool", (2, 5), (2, 8)),
        ("endAllocateToPool", (2, 8), _NEVER),
    )
]
_RELEASE_POOL = Private("torch._C:_cuda_releasePool", (2, 5) if torch.version.cuda else _NEVER)


def abandon_capture(index: int, pool: Any) -> None:
    """After a spoilt capture the allocator goes on serving its pool, and so frees nothing."""
    end = next(name for name in _END_POOL if name.expected).get()
    try:
        end(index, pool)
    except RuntimeError:  # PyTorch has seen to it.
        return
    _RELEASE_POOL.get()(index, pool)


def has_global_module_hooks() -> bool:
    return any(_module_hook_tables)
