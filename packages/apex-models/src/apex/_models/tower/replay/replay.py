"""Decides, for each call of a tower's layers, whether to watch it, replay it or run it eagerly.

A few passes of each `Route` are watched, and then it is recorded.
"""

from __future__ import annotations

import functools
from typing import Any, Callable, NamedTuple, Sequence

import torch
from torch import Tensor, nn

from apex._core import casts, compat, modes
from apex._fuse.report import GRAPH_RULE
from apex._fuse.rule import Unproven, is_plain
from apex._fuse.swap import count, fusion_of
from apex._models.libraries import transformers
from apex._models.proof.snapshot import Snapshot, uncounted
from apex._models.tower import cuda
from apex._models.tower.arguments import flatten
from apex._models.tower.memory.plan import RULE as MEMORY
from apex._models.tower.packing.batch import Size
from apex._models.tower.replay import node
from apex._models.tower.replay.call import Form, Recording, describe
from apex._models.tower.replay.inputs import SharedInputs
from apex._models.tower.replay.route import Route
from apex._models.tower.replay.trial import Trial

# The first loads kernels, the second fills the allocator, the next two show the usual pace, and the
# last two show what a layer does.
WATCHED_PASSES = 6
MOST_ROUTES = 24
MOST_RECORDINGS = 64
_CHANGED = "a layer's weights, hooks or attributes have changed"


def settings(x: Tensor) -> tuple[Any, ...]:
    """The switches that choose a layer's kernels."""
    switches = torch.backends.cuda
    return (
        x.device,
        compat.autocast_dtype(x.device.type),
        compat.matmul_uses_tf32(),
        torch.are_deterministic_algorithms_enabled(),
        switches.flash_sdp_enabled(),
        switches.mem_efficient_sdp_enabled(),
        switches.cudnn_sdp_enabled(),
        casts.any_open(),
    )


def _layout(x: Tensor) -> tuple[Any, ...]:
    return x.shape, x.dtype, x.requires_grad


class Replayed(NamedTuple):
    """What later layers of the pass may take over from a call."""

    replay: Replay
    form: Form
    layout: tuple[Any, ...]  # That of its input.
    further: Sequence[Tensor]
    stow: Any


class Replay:
    """That of one tower. It refers to the layers only while it has routes."""

    def __init__(self, known_code_only: bool) -> None:
        self._known_code_only, self._watched = known_code_only, WATCHED_PASSES
        self._routes: list[Route] = []  # The latest first.
        self._packed: Route | None = None  # That of the latest packed pass.
        self._needed: Size | None = None
        self._shares = False  # Whether that pass had shared tokens.
        self.recordings: dict[tuple[Route, Size | None], dict[int, Recording]] = {}
        self._pool: cuda.Pool | None = None
        self._tickets, self._shared = node.Tickets(), SharedInputs()
        self._largest = 0  # The most tokens that have been recorded.
        self._trial: Trial | None = None  # While all passes have the newest route, and one size.
        # Of the present pass: its route, its settings, and its graphs or why there are none.
        self._route: Route | None = None
        self._settings: Any = None
        self._graphs: dict[int, Recording] | str = ""

    def fit(self, size: Size) -> Size | None:
        """The size to pack a batch to, so that it can be replayed."""
        route, self._needed = self._packed, size
        if route is None or route not in self._routes or bool(size.keys) != self._shares:
            return None
        return route.ladder.fit(size) if route.is_due else None

    def begin(
        self,
        place: int,
        layer: nn.Module,
        given: Any,
        size: Size | None,
        plan: Callable[[int, float], int],
    ) -> None:
        """`plan(tokens, share)` tells how many layers such graphs must recompute.

        Of checkpointed layers they keep at most that share, so that rare batches reserve no more.
        """
        self._route, trial, self._trial = None, self._trial, None
        self._shared.forget()
        try:
            form, tensors = _checked(layer, given, size)
            if self._tickets.are_due():
                raise Unproven("the backward of an earlier forward is still to come")
            self._settings, tokens = settings(tensors[0]), tensors[0].shape[:-1].numel()
            route = self._route = self._find((place, form, self._settings), tokens)
            if size is not None:
                self._packed, self._shares = route, bool(size.keys)
                if route.is_watching and self._needed is not None:
                    route.ladder.note(self._needed)
            trial = Trial(route) if route.passes == 1 else trial
            if trial is not None and trial.route is route and trial.fits(place, tokens):
                if not trial.is_over():
                    self._trial = trial
                elif trial.is_lost():
                    route.refuse_as_busy("replayed passes were no faster than eager ones", tokens)
                    self.release()
            if route.is_watching:
                raise Unproven("the first calls are watched")
            self._graphs = self._graphs_for(route, size, tokens, tensors[0].device, plan)
        except Unproven as reason:
            self._graphs = str(reason)

    def _find(self, key: Any, tokens: int) -> Route:
        if any(route not in self._routes for route, _ in self.recordings):
            self._forget_recordings()
        route = next((route for route in self._routes if route.key == key), None)
        if route is not None:
            self._routes.remove(route)
        if route is None or tokens <= route.busy_tokens / 2:
            route = Route(key, self._watched, self._known_code_only)
        self._routes.insert(0, route)
        if len(self._routes) > MOST_ROUTES:
            recorded = {known for known, _ in self.recordings}
            self._routes.remove(next((r for r in self._routes[::-1] if r not in recorded), route))
        route.begin()
        return route

    def call(
        self,
        place: int,
        layer: nn.Module,
        forward: Any,
        eager: Callable[[], Any],
        given: Any,
        size: Any,
        stow: Any,
    ) -> tuple[Any, Replayed | None]:
        """`eager` runs the layer under the memory plan, and `forward` as it is."""
        route, trial = self._route, self._trial
        if route is None or (route.refusal is not None and not route.is_watching and trial is None):
            count(layer, GRAPH_RULE, str(self._graphs))
            return eager(), None
        try:
            form, tensors = _checked(layer, given, size)
            if settings(tensors[0]) != self._settings:
                raise Unproven("the layers differ in their device or their autocast")
            if trial is not None and not trial.fits(place, tensors[0].shape[:-1].numel()):
                trial = self._trial = None
            recording = None if route.is_watching else self._recording(place, form)
        except Unproven as reason:
            count(layer, GRAPH_RULE, str(reason))
            route = None
        if route is None:
            return eager(), None
        if recording is None:
            found = route.watch(place, layer, forward, eager, given, size)
            count(layer, GRAPH_RULE, str(self._graphs))
        else:
            found = self._replay(recording, tensors, stow)
        if trial is not None and place == route.key[0]:
            trial.time(found, replayed=recording is not None)
        if recording is None:
            return found, None
        return found, Replayed(self, form, _layout(tensors[0]), tensors[1:], stow)

    def again(
        self, place: int, layer: nn.Module, x: Any, like: Replayed, held: Snapshot
    ) -> Callable[[], Any] | None:
        """The replay of a call that differs from `like` in its layer and its input alone."""
        if like.replay is not self or self._route is None:
            return None
        try:
            _check_modes(layer, x, True)
            if _layout(x) != like.layout or settings(x) != self._settings:
                return None
            recording = self._recording(place, like.form, held)
        except Unproven:
            return None
        return functools.partial(self._replay, recording, [x, *like.further], like.stow)

    def _replay(self, recording: Recording, tensors: Sequence[Tensor], stow: Any) -> Any:
        found = node.replay(self._tickets.issue(recording), tensors, stow)
        outcomes = fusion_of(recording.call.layer).report.outcomes  # type: ignore[union-attr]
        for outcome, calls in recording.outcomes:
            outcomes[outcome] += calls
        return found

    def _recording(self, place: int, form: Form, held: Snapshot | None = None) -> Recording:
        if isinstance(self._graphs, str):
            raise Unproven(self._graphs)
        recording = self._graphs.get(place)
        if recording is None or recording.call.form != form:
            raise Unproven("a layer is called otherwise than when it was watched")
        if not recording.call.holds(held):
            self._start_again()
            raise Unproven(_CHANGED)
        return recording

    def _start_again(self) -> None:
        """Watch twice as long each time, so that a model that keeps changing is seldom recorded."""
        self._routes.clear()
        self._watched *= 2
        self._route, self._graphs = None, _CHANGED

    def _graphs_for(
        self, route: Route, size: Size | None, tokens: int, device: torch.device, plan: Any
    ) -> dict[int, Recording]:
        if route.refusal is not None:
            raise Unproven(route.refusal)
        if (route, size) in self.recordings:
            return self.recordings[route, size]
        sizes: Sequence[Any] = [None] if size is None else route.ladder.rungs
        if size not in sizes:
            raise Unproven("the batch is larger than those that were recorded")
        if not all(call.holds() for call in route.calls.values()):
            self._start_again()
            raise Unproven(_CHANGED)
        most = tokens if size is None else sizes[-1].tokens
        # Smaller graphs fit into the memory of larger ones, but not the other way round.
        if (
            most > self._largest
            or (size is not None and any(known is route for known, _ in self.recordings))
            or self._pool is None
            or self._pool.device != device
        ):
            self._forget_recordings()
            self._largest, self._pool = most, cuda.Pool(device, self.release)
        if len(self.recordings) + len(sizes) > MOST_RECORDINGS:
            raise Unproven("too many other shapes have been recorded")
        try:
            recomputed = [
                plan(tokens, 1.0)
                if each is None
                else plan(each.tokens, min(1.0, route.ladder.usual / each.tokens))
                for each in sizes
            ]
            for each, layers in reversed(list(zip(sizes, recomputed))):
                self.recordings[route, each] = self._record(route, each, layers)
            cuda.make_room()  # Warming up has filled the cache.
            return self.recordings[route, size]
        except Unproven as reason:
            route.refusal = str(reason)
        except Exception as error:
            cause = str(error).partition("\n")[0][:200]
            route.refusal = f"recording failed with {type(error).__name__}: {cause}"
        self._forget_recordings()
        raise Unproven(route.refusal)

    def _record(self, route: Route, size: Size | None, recomputed: int) -> dict[int, Recording]:
        pool, calls = (
            self._pool,
            sorted((at, call) for at, call in route.calls.items() if call.outcomes is not None),
        )
        assert pool is not None
        graphs = {
            at: Recording(call, size, rank < recomputed, self._shared, pool.device)
            for rank, (at, call) in enumerate(calls)
        }
        for each in graphs.values():
            counted = [item for item in each.call.outcomes.items() if item[0][0] != MEMORY]
            if any(rule == MEMORY for rule, _ in each.call.outcomes):
                counted.append(((MEMORY, "it is recomputed" if each.recomputes else None), 1))
            each.outcomes = [*counted, ((GRAPH_RULE, None), 1)]
        # At a further size, one layer of each kind will do to warm up.
        is_new = all(known is not route for known, _ in self.recordings)
        kinds = {(type(each.call.layer), repr(each.call.form)): each for each in graphs.values()}
        with cuda.random_numbers_from(pool.device), uncounted(calls[0][1].layer):
            for recording in (graphs if is_new else kinds).values():  # type: ignore[attr-defined]
                recording.warm_up(recording.blanks(pool.device))
            with pool.recording():
                for recording in graphs.values():
                    recording.record_forward(pool)
                for recording in reversed(graphs.values()) if torch.is_grad_enabled() else ():
                    recording.record_backward(pool)
        return graphs

    def _forget_recordings(self) -> None:
        self.recordings.clear()
        self._tickets.void()
        self._shared = SharedInputs()
        if self._pool is not None:
            self._pool.clear()

    def release(self) -> None:
        """Give the graphs' memory back. A backward that is still due runs its layers again."""
        if self.recordings:
            self._forget_recordings()
            self._routes = [route for route in self._routes if route.refusal is not None]
            self._watched *= 1 if self._routes else 2
            self._route, self._graphs = None, "the graphs' memory was needed for something else"
            cuda.make_room()


def _checked(layer: nn.Module, given: Any, size: Size | None) -> tuple[Form, list[Tensor]]:
    arguments = flatten(*given, deep=True)
    _check_modes(layer, arguments.leaves[0] if arguments.leaves else None, size is not None)
    return describe(arguments, size)


def _check_modes(layer: nn.Module, first: Any, is_packed: bool) -> None:
    """Raises unless this is an ordinary training call, or a packed one without gradients."""
    if not is_plain(first) or not first.is_floating_point() or not first.numel():
        raise Unproven("a layer's input is not a plain floating-point tensor on an NVIDIA GPU")
    trains = torch.is_grad_enabled()
    if not (layer.training if trains else is_packed):  # Such as a reference model's pass.
        raise Unproven("the model is evaluating, or gradients are off")
    if modes.is_checkpointing():
        raise Unproven("a hook for saved tensors is on, or checkpointing that is not ours to plan")
    if cuda.is_capturing() or not modes.is_plain_eager([first]):
        raise Unproven("a dispatch mode or another CUDA graph is watching")
    if transformers.records().keys() - {"hidden_states"}:
        raise Unproven("outputs from inside the layers are being recorded")
    if trains and not first.requires_grad and not any(w.requires_grad for w in layer.parameters()):
        raise Unproven("a layer needs no gradient")
