"""One layer, called with arguments of one form, and its recording as two graphs."""

from __future__ import annotations

import contextlib
import math
from typing import Any, Callable, NamedTuple, Sequence

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from apex._core.compat.tensors import leaves_behind
from apex._fuse.rule import Unproven, is_plain
from apex._models.libraries.bitsandbytes import is_packed
from apex._models.proof.conduct import Conduct
from apex._models.proof.snapshot import Snapshot, Weights
from apex._models.tower import cuda
from apex._models.tower.arguments import Arguments, check_versioned, constant, flatten
from apex._models.tower.packing.batch import TENSORS, Batch, Size
from apex._models.tower.replay.inputs import SharedInputs


class Spec(NamedTuple):
    """A tensor's description. In a packed pass, a size may be the name of a member of `Size`."""

    shape: tuple[Any, ...]
    dtype: torch.dtype
    requires_grad: bool

    def layout(self, size: Size | None) -> tuple[list[int], torch.dtype]:
        return [getattr(size, n) if isinstance(n, str) else n for n in self.shape], self.dtype


class Form(NamedTuple):
    """All about a call's arguments, or about its result, but for its tensors' values."""

    nesting: Any
    leaves: list[Any]
    specs: list[Spec]

    def filled(self, tensors: Sequence[Tensor], size: Any) -> Arguments:
        given, leaves = iter(tensors), []
        for kind, value in self.leaves:
            if kind is Batch:
                reach, encoded, names, own_size = value
                held = dict(zip(names, given))
                value = Batch(size=own_size or size, reach=reach, encoded=encoded, **held)
            leaves.append(next(given) if kind is Tensor else value)
        return Arguments(leaves, self.nesting)


def describe(given: Arguments, size: Size | None) -> tuple[Form, list[Tensor]]:
    """With a `size`, the form serves packed passes of other sizes too."""
    leaves: list[Any] = []
    specs, tensors = [], []

    def add(tensor: Tensor, shape: tuple[Any, ...]) -> None:
        if size is not None and shape[:2] in ((1, size.tokens), (size.tokens,)):
            shape = (1, "tokens", *shape[2:]) if len(shape) > 1 else ("tokens",)
        specs.append(Spec(shape, tensor.dtype, tensor.requires_grad))
        tensors.append(tensor)

    for leaf in given.leaves:
        if isinstance(leaf, Batch):
            held = {
                name: getattr(leaf, name) for name in TENSORS if getattr(leaf, name) is not None
            }
            if size and leaf.encoded and math.prod(leaf.encoded) == size.tokens:
                raise Unproven("an encoder's states would be taken for the decoder's tokens")
            own_size = None if size else leaf.size
            leaves.append((Batch, (leaf.reach, leaf.encoded, tuple(held), own_size)))
            for name, tensor in held.items():
                add(tensor, (TENSORS[name],) if size else tuple(tensor.shape))
        elif is_plain(leaf) and not (tensors and leaf.device != tensors[0].device):
            check_versioned(leaf)
            leaves.append((Tensor, None))
            add(leaf, tuple(leaf.shape))
        else:
            leaves.append(constant(leaf))
    return Form(given.nesting, leaves, specs), tensors


def describe_result(found: Any, size: Size | None) -> tuple[Form, list[Tensor]]:
    return describe(flatten([found], {}, deep=True), size)


class Call:
    def __init__(
        self,
        layer: nn.Module,
        forward: Callable[..., Any],
        form: Form,
        result: Form,
        conduct: Conduct,
    ) -> None:
        self.layer, self.forward, self.form, self.result = layer, forward, form, result
        self.snapshot = Snapshot(layer, conduct.reads)
        self.weights = Weights(layer, self.snapshot)
        if not all(is_plain(t.data if is_packed(t) else t) for t in self.weights.tensors):
            raise Unproven("a layer holds a tensor that is sharded, quantized or not on the GPU")
        self.outcomes: Any = None  # What its rules count in one call.
        self.autocast: torch.dtype | None = None
        self.trains = torch.is_grad_enabled()

    def holds(self, held: Snapshot | None = None) -> bool:
        """`held` is another snapshot of the layer, which has just been found to hold."""
        return self.snapshot.holds(self.layer, held) and self.weights.hold()

    def run(self, tensors: Sequence[Tensor], size: Size | None) -> list[Tensor]:
        """The layer's results, under the autocast that it was called with."""
        with cuda.autocast_without_cache(tensors[0].device, self.autocast):
            found = self.form.filled(tensors, size).call(self.forward, self.layer)
        form, results = describe_result(found, size)
        if form != self.result:
            raise Unproven("the form of a layer's result changes")
        return results

    def recompute(
        self, tensors: Sequence[Tensor], grads: Sequence[Tensor], size: Size | None
    ) -> list[Any]:
        """The gradients of the tensors and of the trained weights, without a graph."""
        further = torch.is_grad_enabled()
        with torch.enable_grad():
            # Aliases keep one input's gradient from including a path through another input.
            tensors = [tensor.view_as(tensor) for tensor in tensors]
            with contextlib.nullcontext(None) if further else self.weights.aliased() as weights:
                results = self.run(tensors, size)
            leaves = [*tensors, *(self.weights.trained if weights is None else weights)]
            return _gradients(results, leaves, grads, further)


class Recording:
    """A call's two graphs at one size. Backward is recorded after all later layers' graphs.

    If it `recomputes`, forward keeps nothing, and backward takes the arguments again.
    """

    def __init__(
        self, call: Call, size: Size | None, recomputes: bool, inputs: SharedInputs, device: Any
    ) -> None:
        self.call, self.size, self.recomputes = call, size, recomputes
        self.outcomes: list[Any] = []  # What a replay adds to the report's counts.
        self._arguments = [spec.layout(size) for spec in call.form.specs]
        self._results = [spec.layout(size) for spec in call.result.specs]
        self.shared = {  # By their place among the arguments.
            at: inputs.input(at, *self._arguments[at], device)
            for at, spec in enumerate(call.form.specs)
            if at and size is not None and not spec.requires_grad
        }

    def _run(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        pairs = zip(tensors, self.call.form.specs)
        leaves = [tensor.detach().requires_grad_(spec.requires_grad) for tensor, spec in pairs]
        with torch.set_grad_enabled(self.call.trains), self.call.weights.aliased() as weights:
            results = self.call.run(leaves, self.size)
        if self.call.trains:
            self._unfinished = results, [*leaves, *weights]
        return [result.detach() for result in results]

    def _forward(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        if not self.recomputes:
            return self._run(tensors)
        # With gradients on, so that the same kernels run as in the recomputation.
        with saved_tensors_hooks(lambda tensor: None, lambda nothing: nothing):
            results = self._run(tensors)
        del self._unfinished
        return results

    def _backward(self, tensors: Sequence[Tensor]) -> Sequence[Any]:
        grads = tensors[: len(self._results)]
        if self.recomputes:
            self._run(tensors[len(grads) :])
        results, leaves = vars(self).pop("_unfinished")
        places = {id(leaf): at for at, leaf in enumerate(leaves)}
        # For each result, the places of the leaves that lead to it.
        self._behind = [{places.get(id(leaf)) for leaf in leaves_behind(y)} for y in results]
        with torch.autocast(grads[0].device.type, enabled=False):
            return _gradients(results, leaves, grads, False)

    def warm_up(self, tensors: Sequence[Tensor]) -> None:
        """Run once, so that libraries load kernels and make plans before any capture."""
        grads = [torch.zeros_like(result) for result in self._forward(tensors)]
        if self.call.trains:
            self._backward([*grads, *tensors[: len(tensors) * self.recomputes]])

    def blanks(self, device: torch.device) -> list[Tensor]:
        """Valid arguments without a meaning."""
        tensors = [torch.zeros(shape, dtype=kind, device=device) for shape, kind in self._arguments]
        for leaf in self.call.form.filled(tensors, self.size).leaves:
            if isinstance(leaf, Batch):
                leaf.fill_bounds()
            elif isinstance(leaf, Tensor) and leaf.dtype is not torch.int64:
                leaf.fill_(1)
        return tensors

    def record_forward(self, pool: cuda.Pool) -> None:
        self.forward = pool.record(self._forward, self._inputs())

    def record_backward(self, pool: cuda.Pool) -> None:
        inputs = self._results + self._inputs() * self.recomputes
        self.backward = pool.record(self._backward, inputs)

    def _inputs(self) -> list[Any]:
        shared, pairs = self.shared, enumerate(self._arguments)
        return [shared[at].tensor if at in shared else layout for at, layout in pairs]

    def write(self, graph: cuda.Graph, grads: Sequence[Tensor], given: Sequence[Tensor]) -> None:
        """Backward reads the shared arguments too, where forward has saved them."""
        for at, each in self.shared.items():
            each.write(given[at])
        for place, tensor in zip(graph.inputs, (*grads, *given)):
            if place is not None:
                place.zero_() if tensor is None else place.copy_(tensor)

    def gradients(self, grads: Sequence[Any]) -> Sequence[Any]:
        """Those of the last backward. What leads only to unused results gets none, and no zeros."""
        if all(dy is not None for dy in grads):
            return self.backward.outputs
        used = set().union(*(each for each, dy in zip(self._behind, grads) if dy is not None))
        return [grad if at in used else None for at, grad in enumerate(self.backward.outputs)]


def _gradients(
    results: Sequence[Tensor], leaves: Sequence[Tensor], grads: Sequence[Tensor], further: bool
) -> list[Any]:
    """One for each leaf: None if it needs none, or has no part in the results."""
    used = [(y, dy) for y, dy in zip(results, grads) if y.requires_grad and dy is not None]
    if not used:
        return [None] * len(leaves)
    ys, dys = zip(*used)
    wanted = [leaf for leaf in leaves if leaf.requires_grad]
    found = iter(torch.autograd.grad(ys, wanted, dys, create_graph=further, allow_unused=True))
    return [next(found) if leaf.requires_grad else None for leaf in leaves]
