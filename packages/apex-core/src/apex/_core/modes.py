"""The one place that decides, from PyTorch's mode and a call's tensors, whether a kernel may run.

A kernel reads and writes raw memory, so nothing in PyTorch sees what it does.
"""

from __future__ import annotations

from typing import Any, Callable, Sequence

import torch
from torch import Tensor

from apex._core.compat import HAS_CUSTOM_OP, state, tensors
from apex._core.errors import KernelUnavailable

_IS_ROCM = torch.version.hip is not None  # Its tensors call themselves CUDA tensors too.
PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_TRACING_TYPES = ("FakeTensor", "FunctionalTensor")


def on_nvidia_gpu(tensor: Tensor) -> bool:
    return tensor.is_cuda and not _IS_ROCM


def takes_kernels(tensor: Tensor) -> bool:
    """Whether kernels are due for a call whose first tensor this is."""
    return on_nvidia_gpu(tensor) and tensor.dtype is not torch.float64


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """The dtype that autocast casts to on the tensor's device, or None while it is off."""
    return state.autocast_dtype("cuda" if tensor.is_cuda else tensor.device.type)


def is_traced() -> bool:
    """Whether a compiler, a tracer or a transform is following the call, step by step."""
    return bool(
        state.is_compiling()
        or state.tracing_state()
        or state.in_function_transform()
        or state.in_forward_ad()
    )


def is_checkpointing() -> bool:
    """Whether this forward runs again in backward, or hands what it saves to a hook."""
    return state.in_backward() or state.has_saved_tensor_hooks()


def is_recomputing() -> bool:
    """Whether autograd records an eager forward inside a backward, as checkpointing makes it."""
    return not state.is_compiling() and state.in_backward() and torch.is_grad_enabled()


def is_plain_eager(values: Sequence[Any]) -> bool:
    """Whether PyTorch would compute with these tensors' memory, unseen by any mode."""
    return obstacle(values) is None and not state.in_dispatch_mode()


def obstacle(values: Sequence[Any]) -> KernelUnavailable | None:
    """Why only PyTorch's own operators can serve an eager call with these arguments, if so."""
    if state.tracing_state() or state.in_early_dispatch_mode():
        return KernelUnavailable("a trace holds standard operators", expected=True)
    if state.in_function_transform():
        return KernelUnavailable("kernels cannot run inside a torch.func transform")
    if state.in_forward_ad():
        return KernelUnavailable("kernels have no forward-mode derivatives")
    for value in values:
        if not isinstance(value, Tensor):
            continue
        kind = type(value)
        if kind not in PLAIN_TYPES and kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:
            traced = kind.__name__ in _TRACING_TYPES
            if not (traced and state.in_dispatch_mode()):
                cause = f"kernels cannot address the memory of a {kind.__name__}"
                return KernelUnavailable(cause, "Pass plain tensors.", expected=traced)
        elif value.is_nested or value.layout is not torch.strided:
            return KernelUnavailable("kernels take no sparse or nested tensors")
        elif not tensors.has_storage(value):
            return KernelUnavailable("kernels cannot take batched gradients", expected=True)
    return None


def hides_values(value: Any) -> bool:
    """Whether this is a tensor that PyTorch negates or zeroes only as it is read."""
    return isinstance(value, Tensor) and (value.is_neg() or tensors.is_zero_tensor(value))


def in_memory(values: Sequence[Any]) -> list[Any]:
    """`values`, with copies of the tensors that hide theirs. Raises if no kernel may run."""
    _require_eager(values)
    return [value.clone() if hides_values(value) else value for value in values]


def require_memory(values: Sequence[Any]) -> None:
    """The same for a kernel that writes in place, to which a copy is of no use."""
    given = [value for value in values if isinstance(value, Tensor)]
    _require_eager(given)
    if any(map(hides_values, given)):
        raise KernelUnavailable("a tensor's memory does not hold its values", expected=True)


def _require_eager(values: Sequence[Any]) -> None:
    found = obstacle(values)
    if found is not None:
        raise found
    if state.in_dispatch_mode():
        raise KernelUnavailable("a dispatch mode sees every step", expected=True)


def is_differentiated(given: Sequence[Any]) -> bool:
    """Whether autograd records what is done with these tensors, of which any may be None."""
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in given)


def compiles_custom_operators(given: Sequence[Any]) -> bool:
    """Whether the graph that is being compiled or exported may hold our operators."""
    if state.is_exporting() or state.compiles_a_transform() or state.in_forward_ad():
        return False
    plain = [tensor is None or type(tensor) in PLAIN_TYPES for tensor in given]
    return all(plain) or not torch.compiler.is_dynamo_compiling()


def is_exporting() -> bool:
    """Whether torch.export follows this call. Before PyTorch 2.4 that cannot be told."""
    return HAS_CUSTOM_OP and state.is_compiling() and state.is_exporting()


def sees_custom_operators(given: Sequence[Any]) -> bool:
    """Whether a compiler or a dispatch mode follows this call, and takes operators of ours."""
    if not HAS_CUSTOM_OP:
        return False
    if state.is_compiling():
        return compiles_custom_operators(given)
    return state.in_dispatch_mode() and obstacle(given) is None


def call_guard(given: Sequence[Tensor]) -> Callable[..., bool]:
    """A quick test of whether other tensors, in the mode of that time, may run as these do now.

    It leaves grad mode, forward-mode AD and dispatch modes to its caller.
    """
    if tensors.HAS_TENSOR_GUARDS and len(set(map(id, given))) == len(given):
        return tensors.tensor_guard(given)

    def describe(*others: Tensor) -> Any:
        if obstacle(others) or any(map(hides_values, others)):
            return None
        return autocast_dtype(others[0]), [(tensors.metadata(t), t.requires_grad) for t in others]

    expected = describe(*given)
    return lambda *others: describe(*others) == expected
