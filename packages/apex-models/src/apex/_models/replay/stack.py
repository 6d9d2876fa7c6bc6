"""Decides, for each call of a model's layers, whether to watch it, replay it or run it eagerly.

A *pass* is one run through the layers. Passes whose first layer gets arguments of one form share a
`Route`. A few are watched, and then the route is recorded, once for each bucket of lengths.
"""

from __future__ import annotations

from collections import Counter
from typing import Any, Callable

import torch
from torch import Tensor, nn

from apex._core import modes
from apex._core.compat.tensors import version_of
from apex._core.swap import is_plain
from apex._models.replay import cuda, node
from apex._models.replay.arguments import Declined, bucket, flatten, length_of
from apex._models.replay.call import Call, Recording, random_numbers_from
from apex._models.replay.snapshot import settings
from apex._models.replay.trial import Trial

# The first loads kernels, the second fills the allocator, the third lets the host get ahead, the
# fourth shows the usual pace, and the last two show what a layer does.
WATCHED_PASSES = 6
MOST_ROUTES = 8
MOST_RECORDINGS = 24


class Route:
    """What the watched passes did."""

    def __init__(self) -> None:
        self.calls: dict[int, Call] = {}  # By the layer's place.
        self.passes = 0
        self.lengths: Counter[int] = Counter()
        self.refusal: str | None = None
        self.busy_length = 0  # One that kept the GPU busy. At half of it, we look again.
        self.waits: Counter[bool] = Counter()  # For each layer, whether the GPU was idle.

    def refuse_as_busy(self, reason: str) -> None:
        self.refusal, self.busy_length = reason, min(self.lengths)


class Statistics:
    """How many calls of layers were replayed, and why the others were not."""

    def __init__(self) -> None:
        self.replayed = 0
        self.eager: Counter[str] = Counter()

    def __str__(self) -> str:
        lines = [f"replayed {self.replayed} calls of layers as CUDA graphs"]
        lines += [f"ran {count} eagerly: {reason}" for reason, count in self.eager.most_common()]
        return "\n  ".join(lines)


class Stack:
    """The replay of one model. It refers to the layers only while it has routes."""

    def __init__(self) -> None:
        self.statistics = Statistics()
        self._routes: dict[Any, Route] = {}
        self._recordings: dict[tuple[Route, int], dict[int, Recording]] = {}
        self._pool: cuda.Pool | None = None
        self._tickets = node.Tickets()
        self._watched_passes = WATCHED_PASSES
        self._largest = 0  # The elements of the largest first argument that was recorded.
        self._trial: Trial | None = None  # While all passes have the newest route, and one length.
        # Of the present pass: the last layer's place, the route and its settings, and the graphs
        # or the reason why there are none.
        self._place = 2**31
        self._route: Route | None = None
        self._settings: Any = None
        self._graphs: dict[int, Recording] | str = ""

    def call(
        self, place: int, layer: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        try:
            first = _first_argument(layer, args, kwargs)
            length, tensors = length_of(first), []  # type: ignore[var-annotated]
            begins, self._place = place <= self._place, place
            if begins:
                self._route, self._graphs = None, "an earlier layer could not be replayed"
            form = flatten((args, kwargs), length, tensors)
            if begins:
                self._begin((place, form), first, length)
            if self._trial is not None and not self._trial.fits(place, length):
                self._trial = None
            route = self._route
            if route is None or route.passes > self._watched_passes:
                recording = self._recording(place, form, first, length)
        except Declined as reason:
            self.statistics.eager[str(reason)] += 1
            return forward(layer, *args, **kwargs)
        if route is not None and route.passes <= self._watched_passes:
            self.statistics.eager["the first calls are watched"] += 1
            found = self._watch(route, place, layer, forward, form, tensors, (args, kwargs))
        else:
            self.statistics.replayed += 1
            found = node.replay(self._tickets.issue(recording, length), tensors)
        if begins and route is not None and self._trial is not None:
            self._trial.time(found, replayed=route.passes > self._watched_passes)
        return found

    def _recording(self, place: int, form: Any, first: Tensor, length: int) -> Recording:
        if isinstance(self._graphs, str):
            raise Declined(self._graphs)
        recording = self._graphs.get(place)
        if recording is None or recording.call.form != form or settings(first) != self._settings:
            raise Declined("a layer is called otherwise than when it was watched")
        if length != recording.length and not (
            recording.call.takes_padding and length < recording.length
        ):
            raise Declined("the layers differ in their length")
        if not recording.call.snapshot.holds():
            self._start_again()
            raise Declined(self._graphs)
        return recording

    def _start_again(self) -> None:
        """Watch twice as long each time, so that a model that keeps changing is seldom recorded."""
        self._routes.clear()
        self._watched_passes *= 2
        self._route, self._graphs = None, "a layer's weights, hooks or attributes have changed"

    def _begin(self, key: Any, first: Tensor, length: int) -> None:
        trial, self._trial = self._trial, None
        if self._tickets.are_due():
            self._graphs = "the backward of an earlier forward is still to come"
            return
        self._settings = settings(first)
        if any(route not in self._routes.values() for route, _ in self._recordings):
            self._forget_recordings()
        if (key, self._settings) not in self._routes and len(self._routes) == MOST_ROUTES:
            self._graphs = f"the arguments take more than {MOST_ROUTES} forms"
            return
        route = self._routes.get((key, self._settings))
        if route is None or 0 < length <= route.busy_length / 2:
            route = self._routes[key, self._settings] = Route()
            trial = Trial(route)
        self._route = route
        route.passes += 1
        route.lengths[length] += 1
        if route.passes == self._watched_passes - 1 and route.waits[False] > route.waits[True]:
            route.refuse_as_busy("the GPU does not wait for the host, so graphs would gain nothing")
        if trial is not None and trial.route is route and trial.fits(self._place, length):
            if not trial.is_over():
                self._trial = trial
            elif trial.is_lost():
                route.refuse_as_busy("replayed passes were no faster than eager ones")
                self._forget_recordings()
                cuda.make_room()
        if route.passes > self._watched_passes:
            try:
                self._graphs = self._graphs_for(route, first, length)
            except Declined as reason:
                self._graphs = str(reason)

    def _graphs_for(self, route: Route, first: Tensor, length: int) -> dict[int, Recording]:
        if route.refusal is not None:
            raise Declined(route.refusal)
        if len(route.lengths) > 1 and all(call.takes_padding for call in route.calls.values()):
            length, elements = bucket(length), first.numel() // length * bucket(length)
        elif route.lengths[length] > 1:
            elements = first.numel()
        else:
            raise Declined("the length is new, and padding would change the results")
        graphs = self._recordings.get((route, length))
        if graphs is None:
            if not all(call.snapshot.holds() for call in route.calls.values()):
                self._start_again()
                raise Declined(self._graphs)
            # Smaller graphs fit into the memory of larger ones, but not the other way round.
            if elements > self._largest:
                self._forget_recordings()
                self._largest = elements
            if len(self._recordings) == MOST_RECORDINGS:
                raise Declined(f"{MOST_RECORDINGS} other shapes have been recorded")
            graphs = self._recordings[route, length] = self._record(route, first.device, length)
        return graphs

    def _forget_recordings(self) -> None:
        self._recordings.clear()
        if self._pool is not None:
            self._pool.clear()

    def _record(self, route: Route, device: torch.device, length: int) -> dict[int, Recording]:
        if self._pool is None or self._pool.device != device:
            self._forget_recordings()
            self._pool = cuda.Pool(device)
        pool = self._pool
        graphs = {place: Recording(call, length) for place, call in sorted(route.calls.items())}
        # At a further length, one layer of each kind will do to warm up.
        kinds = {(type(each.call.layer), each.call.form): each for each in graphs.values()}
        is_new = all(known is not route for known, _ in self._recordings)
        try:
            with random_numbers_from(device), pool.recording():
                for recording in (graphs if is_new else kinds).values():  # type: ignore[attr-defined]
                    recording.warm_up()
                cuda.make_room()
                for recording in graphs.values():
                    recording.record_forward(pool)
                for recording in reversed(graphs.values()):
                    recording.record_backward(pool)
            return graphs
        except Exception as error:
            cause = str(error).partition("\n")[0][:200]
            route.refusal = f"recording failed with {type(error).__name__}: {cause}"
        graphs.clear(), kinds.clear()  # type: ignore[func-returns-value]
        self._forget_recordings()
        raise Declined(route.refusal)

    def _watch(
        self,
        route: Route,
        place: int,
        layer: nn.Module,
        forward: Any,
        form: Any,
        tensors: Any,
        given: Any,
    ) -> Any:
        """Run a call eagerly, and note in `route` how it went."""
        first, is_last = tensors[0], route.passes == self._watched_passes
        length, call = length_of(first), route.calls.get(place)
        try:
            if route.passes >= self._watched_passes - 1 and route.refusal is None:
                if settings(first) != self._settings:
                    raise Declined("the layers differ in their device or their autocast")
                if call is None or not is_last:
                    call = route.calls[place] = Call(layer, forward, form, first.device)
                elif not call.snapshot.holds():
                    raise Declined("a layer changes its own attributes from call to call")
        except Declined as reason:
            route.refusal = str(reason)
        versions = list(map(version_of, tensors))
        has_begun = cuda.marker(first.device)
        found = forward(layer, *given[0], **given[1])
        if route.passes == self._watched_passes - 2:
            route.waits[has_begun()] += 1
        if call is None or route.refusal is not None:
            return found
        try:
            call.result = flatten(found, length, [])
            if (
                versions != list(map(version_of, tensors))
                or not call.snapshot.buffers_are_unwritten()
            ):
                raise Declined("a layer writes to its arguments or its buffers")
            if not call.snapshot.holds():
                raise Declined("a layer changes its own attributes from call to call")
            if is_last:
                call.takes_padding = call.form == form and call.ignores_padding(tensors, length)
        except Declined as reason:
            route.refusal = str(reason)
        return found


def _first_argument(layer: nn.Module, args: Any, kwargs: Any) -> Tensor:
    """Raises unless this is an ordinary training call."""
    first: Any = args[0] if args else next(iter(kwargs.values()), None)
    if not is_plain(first) or not first.is_floating_point() or not first.numel():
        raise Declined("a layer's input is not a plain floating-point tensor on an NVIDIA GPU")
    if not (layer.training and torch.is_grad_enabled()):
        raise Declined("the model is evaluating, or gradients are off")
    if modes.is_checkpointing():
        raise Declined("gradient checkpointing or a hook for saved tensors is on")
    if cuda.is_capturing() or not modes.is_plain_eager([first]):
        raise Declined("a dispatch mode or another CUDA graph is watching")
    if not (first.requires_grad or any(weight.requires_grad for weight in layer.parameters())):
        raise Declined("a layer needs no gradient")
    return first  # type: ignore[no-any-return]
