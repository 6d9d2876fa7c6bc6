"""Which mode PyTorch is in. `apex._core.modes` draws the conclusions."""

from __future__ import annotations

import contextlib
import sys
from typing import Any, Callable, ContextManager, Iterator

import torch
from torch.autograd import forward_ad

from apex._core.compat.names import TORCH_VERSION, Private

_DYNAMO_IS_COMPILING = Private("torch._dynamo:is_compiling", since=(2, 0), until=(2, 3))
_DYNAMO_FRAME = Private(
    "torch._dynamo.symbolic_convert:InstructionTranslator.current_tx", since=(2, 4), until=(2, 13)
)
_EXPORT_FLAG = Private("torch.compiler:_is_exporting_flag", since=(2, 7), until=(2, 13))
_TRANSFORMS = Private("torch._C:_are_functorch_transforms_active", since=(1, 13))
_MODE_COUNT = Private("torch._C:_len_torch_dispatch_stack", since=(1, 13))
_ONLY_MODE = Private("torch._C:_get_torch_dispatch_mode", until=(1, 13))
_KEY = Private("torch._C:DispatchKey", since=(2, 1))
_KEY_INCLUDED = Private("torch._C:_dispatch_tls_is_dispatch_key_included", since=(2, 1))
_EXCLUDE_KEY = Private("torch._C:_SetExcludeDispatchKeyGuard", since=(2, 4))
_PAUSE_MODES = Private("torch.utils._python_dispatch:_disable_current_modes", since=(2, 0))
_DUAL_LEVEL = Private("torch.autograd.forward_ad:_current_level")

tracing_state: Callable[[], object] = Private("torch._C:_get_tracing_state").function()
_GRAPH_TASK = Private("torch._C:_current_graph_task_id", since=(2, 0))
_graph_task = _GRAPH_TASK.function()
_TOP_HOOKS = Private("torch._C._autograd:_top_saved_tensors_default_hooks", since=(2, 8))
_top_hooks = _TOP_HOOKS.function()
_forward_ad_is_enabled = Private("torch._C:_is_fwd_grad_enabled", since=(2, 0)).function()
_is_checkpoint_valid = Private("torch.autograd:_is_checkpoint_valid").function()
_set_tracing_state = Private("torch._C:_set_tracing_state").function()


def _is_compiling_before_2_3() -> bool:
    loaded = TORCH_VERSION >= (2, 0) and "torch._dynamo" in sys.modules
    return loaded and bool(torch._dynamo.is_compiling())


# True under torch.compile and under torch.export.
is_compiling: Callable[[], bool] = (
    torch.compiler.is_compiling if TORCH_VERSION >= (2, 3) else _is_compiling_before_2_3
)
# True inside torch.func's vmap, grad and the like.
in_function_transform: Callable[[], bool] = (
    _TRANSFORMS.function() if _TRANSFORMS.expected else lambda: False
)


def constant_for_dynamo(function: Any) -> Any:
    """Dynamo runs a function with this mark, and keeps the result, where it would else trace it.

    The public decorator that sets the mark imports Dynamo, which takes seconds.
    """
    function._dynamo_marked_constant = True
    return function


@constant_for_dynamo
def compiles_a_transform() -> bool:
    """`in_function_transform`, in a form that every Dynamo can call."""
    return in_function_transform()


@constant_for_dynamo
def _export_is_running(in_dynamo: bool) -> bool:
    if _EXPORT_FLAG.expected and _EXPORT_FLAG.get():
        return True
    if in_dynamo:
        return bool(_DYNAMO_FRAME.get()().export)
    return not _EXPORT_FLAG.expected and is_compiling()  # Only export set that flag then.


def is_exporting() -> bool:
    """True under torch.export and the ONNX exporter. Needs PyTorch 2.4.

    Before PyTorch 2.13 the public function is missing, or traces as True in torch.compile too.
    """
    if TORCH_VERSION >= (2, 13):
        return bool(torch.compiler.is_exporting())
    return bool(_export_is_running(torch.compiler.is_dynamo_compiling()))


def in_forward_ad() -> bool:
    """True inside `forward_ad.dual_level`, where any tensor may carry a tangent."""
    return bool(forward_ad._current_level >= 0)


dispatch_mode_count = (_ONLY_MODE if _ONLY_MODE.expected else _MODE_COUNT).function()
_key_included = _KEY_INCLUDED.function()
_PRE_DISPATCH = _KEY.get().PreDispatch if _KEY.expected else None


def in_dispatch_mode() -> bool:
    """True while a `TorchDispatchMode` expects to see every operator."""
    return bool(dispatch_mode_count())


def in_early_dispatch_mode() -> bool:
    """The same for a mode above autograd, such as that of `make_fx(pre_dispatch=True)`."""
    return _KEY.expected and bool(_key_included(_PRE_DISPATCH))


def in_backward() -> bool:
    """Always False before PyTorch 2.0."""
    return _GRAPH_TASK.expected and bool(_graph_task() != -1)


def in_function() -> bool:
    """True inside the forward of an autograd Function, and in inference mode."""
    return not _forward_ad_is_enabled()


def accumulates_gradients() -> bool:
    """Whether the running backward pass writes every `.grad`, as `autograd.grad` does not."""
    return bool(_is_checkpoint_valid())


def has_saved_tensor_hooks() -> bool:
    """Needs PyTorch 2.0. Before 2.8, only trying to forbid them tells."""
    if _TOP_HOOKS.expected:
        return _top_hooks(True) is not None
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("hooks are set"):
            return False
    except RuntimeError:
        return True


@contextlib.contextmanager
def tracing_paused() -> Iterator[None]:
    """Hide a block from `torch.jit.trace`, under which sizes are tensors."""
    state = tracing_state()
    _set_tracing_state(None)
    try:
        yield
    finally:
        _set_tracing_state(state)


def dispatch_modes_paused() -> ContextManager[Any]:
    """Hide a block from dispatch modes, of which some expect to see the same steps twice."""
    if _PAUSE_MODES.expected and in_dispatch_mode():
        return _PAUSE_MODES.get()()  # type: ignore[no-any-return]
    return contextlib.nullcontext()


@contextlib.contextmanager
def autograd_restored() -> Iterator[None]:
    """Let autograd record inside a custom operator, where the dispatcher has switched it off."""
    with contextlib.ExitStack() as stack:
        for key in ("AutogradFunctionality", "AutogradOther", "ADInplaceOrView"):
            if _EXCLUDE_KEY.expected and not torch.is_inference_mode_enabled():
                stack.enter_context(_EXCLUDE_KEY.get()(getattr(_KEY.get(), key), False))
        yield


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
