"""Reduces a module's gradients in every backward pass that reaches them.

PyTorch's DistributedDataParallel reduces once for each call of its own forward. Programs written
for Apex run several backward passes for one forward, and call submodules directly. So PyTorch's
wrapper gets an empty module with the same parameters, and is called when a backward pass begins.
It must know which parameters to expect: the first pass finds that out, and is reduced at its end.
"""

from __future__ import annotations

import functools
import gc
import weakref
from collections import Counter
from collections.abc import Mapping
from typing import Any, Iterator

import torch
from torch import Tensor, nn

from apex._core import compat
from apex._core.compat import training
from apex._parallel.collectives import Reduction, true_on_any_rank


class _Holder(nn.Module):
    def __init__(self, params: list[Tensor]) -> None:
        super().__init__()
        self.params = nn.ParameterList(params)

    def forward(self, unused: None) -> None:
        """Does nothing. Being called through the wrapper makes that expect a backward pass."""


class _Pass:
    """One backward pass. Only the autograd engine holds it, so one that fails leaves no trace."""

    def __init__(self, owner: GradientReducer) -> None:
        self.owner = owner
        self.arrivals: Counter[int] = Counter()
        self.thawed = self.done = False

    def __call__(self) -> None:
        self.done = True
        if self.arrivals or self.thawed:
            self.owner.finish(self.arrivals)


class GradientReducer:
    """`bucket_elements` is None if reduction must wait for the end of backward."""

    def __init__(
        self, reduction: Reduction, bucket_elements: int | None, keep_buffers: bool
    ) -> None:
        self.reduction, self.bucket_elements = reduction, bucket_elements
        self.keep_buffers = keep_buffers
        self.enabled = True
        self.buffers: list[Tensor] = []
        self._names: list[str] = []
        self._params: list[Tensor] = []
        self._frozen: list[Tensor] = []
        self._hooks: list[tuple[Any, Any]] = []
        self._frozen_hooks: list[tuple[Any, Any]] = []
        self._pass: weakref.ref[_Pass] | None = None
        self._expected: set[int] | None = None
        self._engine: Any = None
        self._engine_running = False

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has the settings. It finds its own parameters in `watch`."""
        settings = (self.reduction, self.bucket_elements, self.keep_buffers)
        return type(self), settings, {"enabled": self.enabled}

    def watch(self, module: nn.Module, alone: bool = False) -> None:
        """Follow the module's trainable parameters. Unless `alone`, all ranks must call it."""
        everything = list(module.named_parameters())
        named = {name: p for name, p in everything if p.requires_grad}
        self._watch_frozen([p for _, p in everything if not p.requires_grad])
        # A cast gives a parameter a new node, even if a second one brings its dtype back.
        nodes = training.accumulators(named.values())
        failed = self._engine_running and self._current_pass() is None
        if nodes != [node for node, _ in self._hooks] or failed:
            self._drop_engine()
            self._names, self._params = list(named), list(named.values())
            self._hook(nodes)
        elif self._expected and not (alone or self._engine or self._current_pass()):
            self._build_engine([self._params[index] for index in sorted(self._expected)])

    def watch_outputs(self, outputs: Any) -> None:
        """Begin a pass at the outputs, so that it outlasts the inner passes of checkpointing."""
        for tensor in _tensors(outputs):
            if tensor.grad_fn is not None:
                tensor.register_hook(self._on_output_gradient)

    def finish(self, arrivals: Counter[int]) -> None:
        # A module that is called directly may have been unfrozen since `watch` last saw it.
        thawed = [param for param in self._frozen if param.requires_grad]
        if self._engine_running:
            self._check_unchanged(set(arrivals))
            self._engine_running = False
            self.reduction.apply(thawed)
            return
        self.buffers = self.reduction.apply(self._params + thawed, self.keep_buffers)
        if self.bucket_elements is None or not arrivals:
            return
        # Buckets take each gradient once, and dense.
        sparse = any(param.grad is not None and param.grad.is_sparse for param in self._params)
        flags = [index in arrivals for index in range(len(self._params))]
        flags.append(sparse or max(arrivals.values()) > 1)
        *arrived, irregular = true_on_any_rank(flags, self._params[0].device)
        if irregular:
            self.bucket_elements = None
        else:
            self._expected = {index for index, anywhere in enumerate(arrived) if anywhere}

    def _watch_frozen(self, frozen: list[Tensor]) -> None:
        """They may be unfrozen before the module is called directly, and all others frozen."""
        if list(map(id, frozen)) == list(map(id, self._frozen)):
            return
        for _, hook in self._frozen_hooks:
            hook.remove()
        self._frozen = frozen
        able = [p for p in frozen if p.is_floating_point() and not p.is_inference()]
        callback = functools.partial(_on_gradient, weakref.ref(self), None)
        nodes = training.accumulators(able)
        self._frozen_hooks = [(node, node.register_hook(callback)) for node in nodes]

    def _hook(self, nodes: list[Any]) -> None:
        for _, hook in self._hooks:
            hook.remove()
        self._hooks = []
        for index, node in enumerate(nodes):
            # Unlike a tensor's hook, this node's runs only if `.grad` is really written.
            callback = functools.partial(_on_gradient, weakref.ref(self), index)
            self._hooks.append((node, node.register_hook(callback)))

    def _build_engine(self, params: list[Tensor]) -> None:
        assert self.bucket_elements is not None
        if len({param.device for param in params}) > 1:
            self.bucket_elements = self._expected = None
            return
        megabytes = self.bucket_elements * params[0].element_size() / 2**20
        with torch.inference_mode(False), torch.enable_grad():
            self._engine = nn.parallel.DistributedDataParallel(
                _Holder(params), bucket_cap_mb=megabytes, **compat.DDP_WITHOUT_BROADCAST
            )
        self._engine.register_comm_hook(
            self.reduction, lambda reduction, bucket: reduction.start(bucket.buffer())
        )

    def _drop_engine(self) -> None:
        had_engine = self._engine is not None
        self._engine, self._expected, self._engine_running = None, None, False
        if had_engine:
            gc.collect()  # Its hooks go only when it is freed.

    def _current_pass(self) -> _Pass | None:
        current = None if self._pass is None else self._pass()
        return None if current is None or current.done else current

    def _begin(self) -> _Pass:
        current = self._current_pass()
        if current is None:
            current = _Pass(self)
            self._pass = weakref.ref(current)
            training.after_this_backward(current)
        return current

    def _on_output_gradient(self, grad: Tensor) -> None:
        if self.enabled:
            self._begin()

    def on_gradient(self, index: int | None) -> None:
        """`index` is None for a parameter that was frozen when `watch` last saw it."""
        if not self.enabled:
            return
        if index is None:
            self._begin().thawed = True
            return
        arrivals = self._begin().arrivals
        if not arrivals and self._engine is not None:
            # Our hook is older than the engine's, which therefore runs next and sees this gradient.
            self._engine_running = True
            with torch.enable_grad():
                self._engine(None)
        arrivals[index] += 1

    def _check_unchanged(self, arrived: set[int]) -> None:
        assert self._expected is not None
        remedy = "If that may change between steps, pass delay_allreduce=True."
        new, missing = arrived - self._expected, self._expected - arrived
        if new:
            raise KeyError(f"{self._names[min(new)]} got a gradient, but none before. {remedy}")
        if missing:
            raise RuntimeError(f"{self._names[min(missing)]} got no gradient this time. {remedy}")


def _on_gradient(owner: weakref.ref[GradientReducer], index: int | None, *_: Any) -> None:
    reducer = owner()
    if reducer is not None:
        reducer.on_gradient(index)


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping):
        yield from _tensors(list(value.values()))
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from _tensors(item)
    elif hasattr(value, "__dataclass_fields__"):
        yield from _tensors([getattr(value, name, None) for name in value.__dataclass_fields__])
