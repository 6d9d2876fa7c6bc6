"""One layer, called with arguments of one form: trying it with padding, and recording it."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from apex._core import compat
from apex._models.replay import cuda
from apex._models.replay.arguments import Declined, flatten, specs_of, unflatten
from apex._models.replay.snapshot import Snapshot

# How far a padded result may lie from the plain one, in roundings: the two may use other kernels.
_ROUNDINGS = 32


@contextlib.contextmanager
def random_numbers_from(device: torch.device, state: Tensor | None = None) -> Iterator[None]:
    """Draw from `state`, or from where the generator is, and then put the generator back."""
    before = cuda.random_state(device)
    try:
        cuda.set_random_state(device, before if state is None else state)
        yield
    finally:
        cuda.set_random_state(device, before)


class Call:
    """`form` is that of the arguments, and `result` that of what the layer returns."""

    def __init__(
        self, layer: nn.Module, forward: Callable[..., Any], form: Any, device: torch.device
    ) -> None:
        self.layer, self.forward, self.form, self.device = layer, forward, form, device
        self.snapshot = Snapshot(layer)
        self.autocast = compat.autocast_dtype(device.type)
        self.specs = specs_of(form)
        self.result: Any = None
        self.takes_padding = False

    def run(self, tensors: Sequence[Tensor], length: int) -> list[Tensor]:
        """The layer's results, under the autocast that it was called with."""
        args, kwargs = unflatten(self.form, iter(tensors))
        dtype = self.autocast or torch.bfloat16
        # A cached cast of a weight would be made once, outside the graph.
        with torch.autocast(
            self.device.type, dtype, self.autocast is not None, cache_enabled=False
        ):
            found = self.forward(self.layer, *args, **kwargs)
        results: list[Tensor] = []
        form = flatten(found, length, results)
        if torch.is_grad_enabled() and form != self.result:
            raise Declined("the form of a layer's result changes with the length")
        return results

    def padded(self, tensors: Sequence[Tensor], length: int, padded: int) -> list[Tensor]:
        return [spec.pad(tensor, length, padded) for spec, tensor in zip(self.specs, tensors)]

    def cut(self, results: Sequence[Tensor], length: int) -> list[Tensor]:
        return [spec.cut(result, length) for spec, result in zip(specs_of(self.result), results)]

    def ignores_padding(self, tensors: Sequence[Tensor], length: int) -> bool:
        """Whether the real results depend neither on what pads them, nor on being padded.

        The trial cuts the batch short and pads it back, since a longer one may be too long.
        """
        if length < 2 or any(spec.shape[1:2] != (None,) for spec in specs_of(self.result)):
            return False
        short = length * 3 // 4

        def results(inputs: Sequence[Tensor], size: int) -> list[Tensor]:
            with random_numbers_from(self.device):
                return self.cut(self.run(inputs, size), short)

        with torch.no_grad(), random_numbers_from(self.device):
            plain = [spec.cut(t, short).contiguous() for spec, t in zip(self.specs, tensors)]
            quiet, noisy = (self.padded(plain, short, length) for _ in range(2))
            for spec, tensor in zip(self.specs, noisy):
                if tensor.dim() == 3 and spec.shape[1] is None and tensor.is_floating_point():
                    tensor[:, short:].normal_()
            try:
                if not all(map(torch.equal, results(quiet, length), results(noisy, length))):
                    return False
                with _evaluating(self.layer):  # Dropout would draw other masks for other shapes.
                    return all(map(_is_close, results(quiet, length), results(plain, short)))
            except Exception:  # It takes no other length, and may say so with any error.
                return False

    def recompute(
        self, tensors: Sequence[Tensor], grads: Sequence[Tensor], length: int, padded: int
    ) -> list[Any]:
        """The gradients of the tensors and of the trained weights, without a graph."""
        further = torch.is_grad_enabled()
        with torch.enable_grad():
            # Aliases keep one input's gradient from including a path through another input.
            tensors = [tensor.view_as(tensor) for tensor in tensors]
            with contextlib.nullcontext(None) if further else self.snapshot.aliased() as weights:
                results = self.cut(self.run(self.padded(tensors, length, padded), padded), length)
            leaves = [*tensors, *(self.snapshot.trained if weights is None else weights)]
            return _gradients(results, leaves, grads, further)


class Recording:
    """A call's two graphs at one length. Backward is recorded after all later layers' graphs."""

    def __init__(self, call: Call, length: int) -> None:
        self.call, self.length = call, length
        self.results = specs_of(call.result)

    def _forward(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        leaves = [
            t.detach().requires_grad_(s.requires_grad) for t, s in zip(tensors, self.call.specs)
        ]
        with torch.enable_grad(), self.call.snapshot.aliased() as weights:
            results = self.call.run(leaves, self.length)
        self._unfinished = results, [*leaves, *weights]
        return [result.detach() for result in results]

    def _backward(self, grads: Sequence[Tensor]) -> Sequence[Any]:
        (results, leaves), self._unfinished = self._unfinished, ((), ())  # type: ignore[assignment]
        with torch.autocast(self.call.device.type, enabled=False):
            return _gradients(results, leaves, grads, False)

    def warm_up(self) -> None:
        """Run once, so that libraries load kernels and make plans before any capture."""
        blanks = [spec.blank(self.length, self.call.device) for spec in self.call.specs]
        self._backward([torch.zeros_like(result) for result in self._forward(blanks)])

    def record_forward(self, pool: cuda.Pool) -> None:
        layouts = [(spec.shape_at(self.length), spec.dtype) for spec in self.call.specs]
        self.forward = pool.record(self._forward, layouts)

    def record_backward(self, pool: cuda.Pool) -> None:
        layouts = [(spec.shape_at(self.length), spec.dtype) for spec in self.results]
        self.backward = pool.record(self._backward, layouts)


def _gradients(
    results: Sequence[Tensor], leaves: Sequence[Tensor], grads: Sequence[Tensor], further: bool
) -> list[Any]:
    """One for each leaf: None if it needs none, or has no part in the results."""
    ys, dys = zip(*[(y, dy) for y, dy in zip(results, grads) if y.requires_grad])
    wanted = [leaf for leaf in leaves if leaf.requires_grad]
    found = iter(torch.autograd.grad(ys, wanted, dys, create_graph=further, allow_unused=True))
    return [next(found) if leaf.requires_grad else None for leaf in leaves]


@contextlib.contextmanager
def _evaluating(layer: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in layer.modules()}
    try:
        for module in modes:
            module.training = False
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def _is_close(found: Tensor, plain: Tensor) -> bool:
    if not found.is_floating_point():
        return torch.equal(found, plain)
    # Under autocast or TF32 an fp32 result is no more exact than a 16-bit one.
    coarse = compat.autocast_dtype(found.device.type) or found.dtype
    rounding = max(torch.finfo(coarse).eps / 16, 1e-5)
    return bool((found - plain).float().norm() <= _ROUNDINGS * rounding * plain.float().norm())
