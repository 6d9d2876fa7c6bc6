"""Casts a model's weights, and what goes into and comes out of it."""

from __future__ import annotations

import copy
import functools
import types
import warnings
from collections import OrderedDict
from typing import Any, Callable, Mapping

import torch
import torch.distributed as dist
from torch import Tensor, nn

from apex._amp import casting, masters, wrappers
from apex._amp.containers import call_with_casts, cast_all
from apex._amp.options import HALF_DTYPES
from apex._core import compat, modes
from apex._core.compat import training

# What torch.export and `inspect` read of a function.
_OF_A_FUNCTION = frozenset(
    "__annotations__ __code__ __defaults__ __globals__ __kwdefaults__ __name__ __qualname__".split()
)
_REPLICATE = "_replicate_for_data_parallel"


def convert_module(module: nn.Module, dtype: torch.dtype) -> None:
    """Cast the module's own floating parameters, gradients and buffers in place."""
    for param in module.parameters(recurse=False):
        if param.is_floating_point():
            param.data = param.data.to(dtype)
            if param.grad is not None:
                param.grad = param.grad.to(dtype)
    for buffer in module.buffers(recurse=False):
        if buffer.is_floating_point():
            buffer.data = buffer.data.to(dtype)


def convert_modules(
    network: nn.Module, dtype: torch.dtype, spare: Callable[[nn.Module], bool]
) -> None:
    for module in network.modules():
        if not spare(module):
            convert_module(module, dtype)
            if isinstance(module, nn.RNNBase):
                module.flatten_parameters()


def cast_weights(model: nn.Module, dtype: torch.dtype, keep_batchnorm: bool) -> None:
    convert_modules(model, dtype, lambda m: keep_batchnorm and isinstance(m, training.BatchNorm))
    if dtype in HALF_DTYPES:
        for module in model.modules():
            training.hook_state_dict(module, _widen_entries, _offer_entries)


def _widen_entries(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for name, own in (*module._parameters.items(), *module._buffers.items()):
        entry = state.get(prefix + name)
        # With keep_vars the caller, such as the tracer, needs the very tensors.
        if isinstance(entry, Tensor) and entry is not own and entry.dtype in HALF_DTYPES:
            state[prefix + name] = entry.float()


def _offer_entries(module: nn.Module, state: Mapping[str, Any], prefix: str, *_: Any) -> None:
    for name, param in module._parameters.items():
        entry = state.get(prefix + name)
        if param is not None and isinstance(entry, Tensor) and entry.shape == param.shape:
            masters.offer(param, entry)


class Forward:
    """Stands in for a model's `forward`. Unlike a closure, it follows copies of the model."""

    def __init__(
        self, model: nn.Module, inputs: torch.dtype | None, outputs: torch.dtype | None, o1: bool
    ) -> None:
        self.model = model
        forward: Any = model.forward
        self.inner: Any = forward.inner if type(forward) is Forward else forward
        self.inputs, self.outputs, self.o1 = inputs, outputs, o1
        self.on_gpu = any(param.is_cuda for param in model.parameters())
        self.under_ddp = False
        self.__doc__ = self.inner.__doc__

    def install(self) -> None:
        attributes = vars(self.model)
        attributes.update({"forward": self, _REPLICATE: functools.partial(_replicate, self)})
        attributes.pop("__getstate__", None)
        if self.inputs is None and self.outputs is None:
            attributes["__getstate__"] = functools.partial(_state, self)

    def __getattr__(self, name: str) -> Any:
        if name not in _OF_A_FUNCTION:
            raise AttributeError(f"forward has no attribute {name!r}")
        return getattr(self.inner, name)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """For `inspect.signature`."""
        return self.inner

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not modes.is_traced():
            self._look_for_ddp()
        if self.inputs is None:
            result = self._run(*args, **kwargs)
        else:
            visit = _warn if self.on_gpu else None
            result = call_with_casts(self._run, args, kwargs, self.inputs, visit)
        return result if self.outputs is None else cast_all(result, self.outputs)

    def _run(self, /, *args: Any, **kwargs: Any) -> Any:
        handle = casting.active
        if self.o1 and handle is not None and not casting.thread.suspended:
            # Autocast is a property of a thread, and this may be any thread.
            with torch.autocast(handle.device_type, handle.dtype, cache_enabled=False):
                return self.inner(*args, **kwargs)
        return self.inner(*args, **kwargs)

    def _look_for_ddp(self) -> None:
        ddp = compat.running_ddp()
        if ddp is None:
            return
        wrappers.pytorch_wrappers.add(ddp)
        if self.inputs is not None and not self.under_ddp and ddp.process_group is dist.group.WORLD:
            self.under_ddp = True
            for param in ddp.parameters():
                setattr(param, masters.REPLICATED, True)


def _replicate(forward: Forward) -> nn.Module:
    """`DataParallel` copies a module's attributes, which would leave `forward` on the original."""
    model = forward.model
    replica = getattr(type(model), _REPLICATE)(model)
    twin = object.__new__(Forward)
    vars(twin).update(vars(forward), model=replica, o1=forward.o1 and not casting.thread.suspended)
    if isinstance(forward.inner, types.MethodType) and forward.inner.__self__ is model:
        twin.inner = types.MethodType(forward.inner.__func__, replica)
    twin.install()
    return replica


class _State(dict):  # type: ignore[type-arg]
    """A model's attributes. Copies keep ours; a file does not, and so opens without us."""

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        return copy.deepcopy(dict(self), memo)

    def __reduce__(self) -> tuple[Any, ...]:
        kept = {
            key: value for key, value in self.items() if key not in ("__getstate__", _REPLICATE)
        }
        forward = kept.get("forward")
        if isinstance(forward, Forward):
            kept["forward"] = forward.inner
            if getattr(forward.inner, "__func__", None) is type(forward.model).forward:
                del kept["forward"]
        return OrderedDict, (), None, None, iter(kept.items())


def _state(forward: Forward) -> Any:
    """The `__getstate__` of a model whose `forward` only carries autocast to other threads."""
    state = getattr(type(forward.model), "__getstate__", vars)(forward.model)
    return _State(state) if isinstance(state, dict) else state


def _warn(tensor: Tensor) -> None:
    if not tensor.is_cuda and not modes.is_traced():
        warnings.warn(f"a model on CUDA got a floating input on {tensor.device}", stacklevel=2)
