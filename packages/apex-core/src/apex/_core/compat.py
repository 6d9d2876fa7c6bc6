"""The one place that knows what differs between PyTorch versions."""

from __future__ import annotations

import sys
from typing import Any, Callable, Sequence

import torch
from torch import Tensor

TORCH_VERSION = tuple(int(part) for part in str(torch.__version__).split(".")[:2])
HAS_CUSTOM_OP = hasattr(getattr(torch, "library", None), "custom_op")


def _never() -> bool:
    return False


def _public_current_stream(index: int) -> int:
    return int(torch.cuda.current_stream(index).cuda_stream)


def _dynamo_is_compiling() -> bool:
    return "torch._dynamo" in sys.modules and bool(torch._dynamo.is_compiling())


_compiler: Any = getattr(torch, "compiler", None)

# The handle of the current stream of a device index.
current_stream: Callable[[int], int] = getattr(
    torch._C, "_cuda_getCurrentRawStream", _public_current_stream
)
# True under torch.compile and under torch.export.
is_compiling: Callable[[], bool] = getattr(
    _compiler, "is_compiling", _dynamo_is_compiling if TORCH_VERSION >= (2, 0) else _never
)
# True inside torch.func's vmap, grad and the like.
in_function_transform: Callable[[], bool] = getattr(
    torch._C, "_are_functorch_transforms_active", _never
)


def is_exporting() -> bool:
    """True under torch.export and the ONNX exporter (told apart from PyTorch 2.7 on).

    `torch.compiler.is_exporting()` will not do: PyTorch 2.11 traces it as True in torch.compile.
    """
    return getattr(_compiler, "_is_exporting_flag", False)


def introduce_to_inductor(operator: Any) -> None:
    """Register what Inductor would register on first meeting `operator`.

    Before PyTorch 2.13 it also formats a log message there, which spells out every path to each
    argument. At the end of a deep residual network, that takes hours.
    """
    lowering: Any = sys.modules.get("torch._inductor.lowering")
    if TORCH_VERSION >= (2, 13) or lowering is None or operator in lowering.lowerings:
        return
    constraint = lowering.constrain_to_fx_strides
    if hasattr(lowering, "tag_to_layout_constraint"):
        tag = lowering.get_layout_constraint_tag(operator, with_default=True)
        constraint = lowering.tag_to_layout_constraint(tag)
    lowering.make_fallback(operator, layout_constraint=constraint, warn=False)


def autocast_dtype(device_type: str) -> torch.dtype | None:
    """The dtype that autocast casts to on this kind of device, or None while it is off."""
    if TORCH_VERSION >= (2, 4):
        known = device_type in ("cuda", "cpu") or torch.amp.is_autocast_available(device_type)
        if known and torch.is_autocast_enabled(device_type):
            return torch.get_autocast_dtype(device_type)
    elif device_type == "cuda" and torch.is_autocast_enabled():
        return torch.get_autocast_gpu_dtype()
    elif device_type == "cpu" and torch.is_autocast_cpu_enabled():
        return torch.get_autocast_cpu_dtype()
    return None


def is_dtensor(value: object) -> bool:
    """Whether `value` is a DTensor, without importing the distributed package."""
    for name in ("torch.distributed.tensor", "torch.distributed._tensor"):
        kind = getattr(sys.modules.get(name), "DTensor", None)
        if kind is not None:
            return isinstance(value, kind)
    return False


def dtensor_api() -> Any:
    """The module that has `DTensor` and its placements, once `is_dtensor` has met one."""
    public = sys.modules.get("torch.distributed.tensor")
    return public if hasattr(public, "DTensor") else sys.modules["torch.distributed._tensor"]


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


# Whether `torch._fused_adam_`, `_fused_adamw_` and `_fused_sgd_` take CPU tensors.
HAS_FUSED_CPU_OPTIMIZERS = TORCH_VERSION >= (2, 4)


def metadata_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A quick test of whether as many tensors match these in all but address and values."""
    guards = getattr(getattr(torch._C, "_dynamo", None), "guards", None)
    if (
        guards is not None
        and TORCH_VERSION >= (2, 1)
        and len(set(map(id, tensors))) == len(tensors)
    ):
        # Ten times as fast as Python, but it never passes a tensor that is given twice.
        guard = guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        return guard.check
    expected = list(map(_metadata, tensors))
    return lambda *others: list(map(_metadata, others)) == expected


def _metadata(tensor: Any) -> tuple[Any, ...] | None:
    if not isinstance(tensor, Tensor) or tensor.layout is not torch.strided:
        return None
    return type(tensor), tensor.dtype, tensor.device, tensor.shape, tensor.stride()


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
HAS_CPU_FP16_AUTOCAST = TORCH_VERSION >= (2, 2)
# The kinds of device on which `torch._amp_foreach_non_finite_check_and_unscale_` runs.
UNSCALING_DEVICES = ("cuda", "cpu") if TORCH_VERSION >= (2, 3) else ("cuda",)
# Keywords that keep DistributedDataParallel from broadcasting weights, where it has any.
DDP_WITHOUT_BROADCAST: dict[str, Any] = {"init_sync": False} if TORCH_VERSION >= (2, 7) else {}


def set_autocast(device_type: str, dtype: torch.dtype | None) -> None:
    """Make this thread autocast to `dtype` from now on, or stop if that is None."""
    if TORCH_VERSION >= (2, 4):
        torch.set_autocast_enabled(device_type, dtype is not None)
        if dtype is not None:
            torch.set_autocast_dtype(device_type, dtype)
    elif device_type == "cuda":
        torch.set_autocast_enabled(dtype is not None)
        if dtype is not None:
            torch.set_autocast_gpu_dtype(dtype)
    else:
        torch.set_autocast_cpu_enabled(dtype is not None)
        if dtype is not None:
            torch.set_autocast_cpu_dtype(dtype)


def copy_tensors(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy pair by pair. Lists of one dtype and device each take a few launches in all."""
    if targets and TORCH_VERSION >= (2, 4):  # Earlier ones misread lists that differ in dtype.
        torch._foreach_copy_(targets, sources)
    else:
        for target, source in zip(targets, sources):
            target.copy_(source)


def allow_loading(kind: type) -> None:
    """Let `torch.load` rebuild objects of this class, also where it loads only weights."""
    if TORCH_VERSION >= (2, 4):
        torch.serialization.add_safe_globals([kind])


def running_ddp() -> Any:
    """The DistributedDataParallel whose forward is running, or None. Always None before 2.0."""
    return getattr(torch.nn.parallel.DistributedDataParallel, "_active_ddp_module", None)


def has_matmul_out_dtype(tensor: Tensor) -> bool:
    """Whether `torch.addmm` takes `out_dtype` on this device: 16-bit factors, an fp32 result."""
    if TORCH_VERSION < (2, 9) or not tensor.is_cuda or torch.version.hip is not None:
        return False
    return torch.cuda.get_device_capability(tensor.device) >= (8, 0)


_optimizer_module: Any = sys.modules["torch.optim.optimizer"]


def step_is_observed(optimizer: Any) -> bool:
    """Whether a hook, a profiler or the compiler needs PyTorch's wrapper around `step`."""
    try:
        return bool(
            is_compiling()
            or optimizer._optimizer_step_pre_hooks
            or optimizer._optimizer_step_post_hooks
            or _optimizer_module._global_optimizer_pre_hooks
            or _optimizer_module._global_optimizer_post_hooks
            or torch.autograd._profiler_enabled()
        )
    except AttributeError:
        return True


def _has_address(tensor: Tensor) -> bool:
    try:
        tensor.data_ptr()
    except RuntimeError:
        return False
    return True


# False for a batched gradient, which has no memory of its own.
has_storage: Callable[[Tensor], bool] = getattr(torch._C, "_has_storage", _has_address)
