"""A tower is a list of like layers. It knows where a *pass* through them begins and ends.

Outside a layer's hooks it packs the batch. Inside them, where sharded weights are whole, it replays
the layer or runs it under the memory plan.
"""

from __future__ import annotations

import functools
import threading
import weakref
from typing import Any, Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from apex._core import modes
from apex._core.compat import state
from apex._core.compat.modules import hooks_of
from apex._fuse.rule import Unproven, is_plain, why_not_plain
from apex._fuse.swap import count
from apex._models.libraries import diffusers, transformers
from apex._models.tower import cuda
from apex._models.tower.arguments import flatten
from apex._models.tower.memory import plan as memory
from apex._models.tower.packing import packing
from apex._models.tower.packing.padded import Padded
from apex._models.tower.packing.passes import Pass
from apex._models.tower.replay.replay import Replay


def find(module: nn.Module) -> Iterator[list[nn.Module]]:
    """The outermost lists that hold several composite modules of one kind."""
    children = list(module.children())
    if isinstance(module, (nn.ModuleList, nn.Sequential)) and len(children) > 1:
        alike = len({type(child).__name__ for child in children}) == 1
        composite = all(next(child.children(), None) is not None for child in children)
        if composite and (alike or all(map(transformers.can_checkpoint, children))):
            yield children
            return
    for child in children:
        yield from find(child)


class _Pass:
    def __init__(self, place: int) -> None:
        self.first = self.place = place
        self.packing: Pass | str = ""  # Or why there is none.
        self.plan: memory.Plan | None = None
        self.padded = 1  # The batch's positions.
        self.replay: Replay | None = None  # The one that has been told of this pass.
        self.is_inside = False
        self.is_ours_to_plan = False  # Whether we checkpoint the present layer in the user's place.
        self.manner: Any = None  # What decides how the present layer's call reaches its `forward`.


class _Thread(threading.local):
    current: _Pass | None = None
    handed: nn.Module | None = None  # The layer whose checkpointing its model is leaving to us.


def _trains(layer: nn.Module) -> bool:
    return layer.training and torch.is_grad_enabled()


def _only_recomputes(function: Any) -> bool:
    return transformers.is_plain_checkpointing(function) or diffusers.is_checkpointing(function)


def _directly(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


class Tower:
    """Each of its three parts is there if its rule is."""

    def __init__(self, layers: Sequence[nn.Module], limit: Any, trained: int) -> None:
        self._layers = [weakref.ref(layer) for layer in layers]
        self._places = {id(layer): place for place, layer in enumerate(layers)}
        self._limit, self._thread = limit, _Thread()
        self.memory = memory.Memory(limit, trained)
        self.plans_memory = False
        self.packing: packing.Packing | None = None
        # By whether gradients are on. A reference pass may come between a forward and its backward.
        self.replays: dict[bool, Replay] = {}

    @property
    def replay(self) -> Replay | None:
        return self.replays.get(torch.is_grad_enabled())

    def call(
        self, inner: Callable[..., Any], layer: nn.Module, /, *args: Any, **kwargs: Any
    ) -> Any:
        place = self._places.get(id(layer))
        # A copy of a layer finds no place, and runs as it would outside a tower.
        if place is None or self._layers[place]() is not layer or not (args or kwargs):
            return inner(layer, *args, **kwargs)
        outer = current = self._thread.current
        if current is None or place <= current.place or state.in_backward():
            current = self._thread.current = _Pass(place)
        current.place, current.is_inside = place, True
        own = vars(layer)
        checkpointing = own.get(transformers.CHECKPOINTING)
        current.is_ours_to_plan = self._thread.handed is layer or (
            self.plans_memory
            and self._takes_over(layer, transformers.checkpointing_of(layer), args, kwargs)
        )
        if current.is_ours_to_plan and checkpointing is not None:
            own[transformers.CHECKPOINTING] = _directly
        try:
            return self._packed(current, inner, layer, args, kwargs)
        except BaseException:
            place = len(self._layers) - 1
            raise
        finally:
            current.is_inside = False
            if checkpointing is not None:
                own[transformers.CHECKPOINTING] = checkpointing
            if place == len(self._layers) - 1 or state.in_backward():
                self._thread.current = outer if outer is not None and outer.is_inside else None

    def checkpoint(self, function: Callable[..., Any], layer: nn.Module, *args: Any) -> Any:
        """Stands for `function(layer, *args)`, with which a model checkpoints a layer itself."""
        place = self._places.get(id(layer))
        is_own = place is not None and self._layers[place]() is layer
        if not (is_own and self._takes_over(layer, function, args, {})):
            return function(layer, *args)
        self._thread.handed = layer
        try:
            return layer(*args)
        finally:
            self._thread.handed = None

    def _takes_over(self, layer: nn.Module, function: Any, args: Any, kwargs: Any) -> bool:
        if not _trains(layer):
            return False
        x = args[0] if args else None
        if function is None and not self._limit:
            return False
        inside = (hook for part in layer.modules() if part is not layer for hook in hooks_of(part))
        if not (is_plain(x) or isinstance(x, Padded)) or not cuda.has_memory(x.device):  # type: ignore[union-attr]
            reason = why_not_plain(x, None)
        elif function is None and any(map(transformers.is_cache, (*args, *kwargs.values()))):
            reason = "a layer is given a cache; set model.config.use_cache = False"
        elif function is not None and not _only_recomputes(function):
            reason = "its checkpointing does more than recompute"
        elif modes.is_checkpointing() or not modes.is_plain_eager(()) or cuda.is_capturing():
            reason = "a hook for saved tensors, a dispatch mode or a CUDA graph is watching"
        elif (
            torch.distributed.is_available()
            and torch.distributed.is_initialized()
            and (not all(map(transformers.is_recorder, inside)))
        ):
            reason = "hooks inside a layer may talk to other ranks, which must all recompute alike"
        else:
            return True
        count(layer, memory.RULE, reason)
        return False

    def _packed(self, current: _Pass, inner: Any, layer: nn.Module, args: Any, kwargs: Any) -> Any:
        if current.place == current.first and args and isinstance(args[0], Tensor):
            current.padded = max(1, args[0].shape[:-1].numel())
        if self.packing is None:
            return inner(layer, *args, **kwargs)
        if current.place == current.first:
            given = flatten(args, kwargs, layer)
            fit = self.replay.fit if self.replay else None
            try:
                layers = [each() for each in self._layers]
                if None in layers:
                    raise Unproven("a layer has been removed; call apex.fuse again")
                current.packing = self.packing.begin(layers, given, fit)
            except Unproven as reason:
                current.packing = str(reason)
        if isinstance(current.packing, str):
            count(layer, self.packing.rule, current.packing)
            return inner(layer, *args, **kwargs)
        again = functools.partial(self._again, current, inner, layer)
        return current.packing.call(current.place, inner, layer, args, kwargs, again)

    def _again(self, current: _Pass, inner: Any, layer: nn.Module, rows: Tensor) -> Any:
        """A function that replays a packed layer, if one was replayed that was called like it.

        It skips what lies between `call` and `forward`, so no unknown code may stand there.
        """
        further, reach, held = current.packing.running  # type: ignore[union-attr,misc]
        is_bare = not hooks_of(layer) and transformers.is_plain_call(inner)
        current.manner = is_bare and (current.is_ours_to_plan, transformers.manner_of(layer))
        manner, like = further.replayed.get(reach, (None, None))
        if not is_bare or manner != current.manner or self.replay is None:
            return None
        return self.replay.again(current.place, layer, rows, like, held)

    def forward(
        self, inner: Callable[..., Any], layer: nn.Module, /, *args: Any, **kwargs: Any
    ) -> Any:
        current = self._thread.current
        if current is None or not current.is_inside or self._layers[current.place]() is not layer:
            return inner(layer, *args, **kwargs)
        packed = None if isinstance(current.packing, str) else current.packing
        size = packed.size if packed else None
        x = args[0] if args else next(iter(kwargs.values()))
        if self.replay is not current.replay:  # Gradients may be switched between two layers.
            current.replay = self.replay
            self._begin_replay(current, layer, (args, kwargs), size, x)

        def eager() -> Any:
            plan = self._plan(current, layer, x)
            if current.is_ours_to_plan and plan is not None:
                found = plan.run(inner, layer, flatten(args, kwargs), True)
            else:
                found = inner(layer, *args, **kwargs)
            if plan is not None and plan.measurement is not None:
                plan.measurement.await_backward(found)
            return found

        def examined() -> Any:
            return packed.forward(eager, inner, layer, args, kwargs) if packed else eager()

        if self.replay is None:
            return examined()
        is_least = self._limit == "least" and current.is_ours_to_plan
        stow = self._plan(current, layer, x).stow if is_least else None  # type: ignore[union-attr]
        running = packed and packed.running
        found, replayed = self.replay.call(
            current.place, layer, inner, examined, (args, kwargs), size, stow
        )
        if running and replayed and current.manner:
            running.further.replayed[running.reach] = current.manner, replayed
        return found

    def _begin_replay(
        self, current: _Pass, layer: nn.Module, given: Any, size: Any, x: Any
    ) -> None:
        assert self.replay is not None

        def recomputed(tokens: int, share: float) -> int:
            if not torch.is_grad_enabled():
                return self.memory.check_forward_graphs(x.device, tokens * x[0, 0].nbytes)
            extent, layers = memory.Extent(tokens, max(tokens, current.padded)), len(self._layers)
            ours = current.is_ours_to_plan
            least = round(layers * (1 - share)) * ours
            return max(least, self.memory.recomputed_in_graphs(x.device, extent, layers, ours))

        self.replay.begin(current.place, layer, given, size, recomputed)
        training = self.replays[True]
        is_other = training.recordings and is_plain(x) and not _trains(layer)
        # What evaluation or generation will need is unknown. Each of their passes looks again.
        if is_other and 2 * cuda.pooled(x.device) > self.memory.capacity(x.device):
            training.release()

    def _plan(self, current: _Pass, layer: nn.Module, x: Any) -> memory.Plan | None:
        """Without checkpointing, a plan only measures what replay needs to know."""
        plans = current.is_ours_to_plan
        is_due = current.plan is None and (plans or (self.replay and _trains(layer)))
        is_due = is_due and is_plain(x) and cuda.has_memory(x.device)
        if is_due and not (state.in_backward() or cuda.is_capturing()):
            extent = memory.Extent(max(1, x.shape[:-1].numel()), current.padded)
            current.plan = self.memory.begin(x.device, extent, len(self._layers), plans)
        return current.plan
