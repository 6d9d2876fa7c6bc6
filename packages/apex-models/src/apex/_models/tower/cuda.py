"""All that a tower asks of CUDA: graphs, memory, copies, random numbers and timing."""

from __future__ import annotations

import contextlib
import functools
import warnings
import weakref
from types import SimpleNamespace
from typing import Any, Callable, Iterator, NamedTuple, Sequence

import torch
from torch import Tensor

from apex._core import compat
from apex._models.proof.conduct import without_collections

Function = Callable[[Sequence[Tensor]], Sequence[Any]]
LONG = 4096  # From here on, cuDNN's attention on whole rows gains more than its planning costs.
HAS_MEMORY_PLANS = compat.TORCH_VERSION >= (2, 5)

_pools: weakref.WeakSet[Pool] = weakref.WeakSet()
_anchors: list[Any] = []
_caps: dict[torch.device, float] = {}  # As fractions of the card.
_fractions: dict[torch.device, float] = {}  # What each device allowed before our cap.


class Graph(NamedTuple):
    """Write `inputs`, call `replay`, and copy `outputs` before any other graph of the pool runs."""

    inputs: Sequence[Any]  # None for one that was recorded as a tensor.
    replay: Callable[[], None]
    outputs: Sequence[Any]


class Pool:
    """Records graphs. What one frees, those recorded after it may use."""

    def __init__(self, device: torch.device, release: Callable[[], None]) -> None:
        """`release` has its owner give the graphs up."""
        self.device, self.release = device, weakref.WeakMethod(release)  # type: ignore[arg-type]
        self.size = 0  # In bytes.
        self._graphs: list[Any] = []
        _pools.add(self)

    def clear(self) -> None:
        """Destroy the graphs, and give their memory back."""
        torch.cuda.synchronize(self.device)
        self.size = 0
        while self._graphs:
            self._graphs.pop().reset()

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Work on the stream that records."""
        torch.cuda.synchronize(self.device)
        if not self._graphs:
            _anchor_workspaces(self.device)
            make_room()
        before, stream = torch.cuda.memory_reserved(self.device), _stream(self.device, "recording")
        try:
            # A collection might destroy somebody's graph or event in a capture.
            with without_collections(), torch.cuda.stream(stream), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The CUDA Graph is empty")
                yield
        finally:
            torch.cuda.synchronize(self.device)
            self.size += max(0, torch.cuda.memory_reserved(self.device) - before)

    def record(self, function: Function, layouts: Sequence[Any]) -> Graph:
        """Capture `function`. Each of its inputs is given as a tensor, or by shape and dtype."""
        graph = torch.cuda.CUDAGraph()
        pool = self._graphs[0].pool() if self._graphs else torch.cuda.graph_pool_handle()
        # Other threads, such as a data loader's or NCCL's, may go on using CUDA.
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        try:
            inputs = [
                x if isinstance(x, Tensor) else torch.empty(x[0], dtype=x[1], device=self.device)
                for x in layouts
            ]
            outputs = function(inputs)
        finally:
            self._end(graph, pool)
        self._graphs.append(graph)
        places = [None if x is given else _borrowed(x) for x, given in zip(inputs, layouts)]
        return Graph(places, graph.replay, list(map(_borrowed, outputs)))

    def _end(self, graph: Any, pool: Any) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            graph.reset()
            compat.abandon_capture(self.device.index, pool)
            # A spoilt capture leaves the random generator recording, until another capture ends.
            empty = torch.cuda.CUDAGraph()
            empty.capture_begin(capture_error_mode="thread_local")
            empty.capture_end()
            _stream.cache_clear()
            raise


@functools.lru_cache(maxsize=None)
def _stream(device: torch.device, purpose: str) -> Any:
    return torch.cuda.Stream(device)


def _anchor_workspaces(device: torch.device) -> None:
    """Have cuBLAS allocate its workspaces for recording in a pool that nothing reuses or frees.

    Graphs point to them, and `torch.compile(mode="reduce-overhead")` takes them from PyTorch.
    """

    def multiply() -> None:
        x = torch.ones(16, 16, device=device, requires_grad=True)
        y = torch.nn.functional.linear(x @ x, x, x[0])
        y.register_hook(lambda dy: torch.nn.functional.linear(dy, dy, dy[0]))
        torch.autograd.grad(y.sum(), x)  # Backward has a thread, and so workspaces, of its own.

    graph = torch.cuda.CUDAGraph()
    with torch.enable_grad(), torch.autocast("cuda", enabled=False):
        multiply()  # No handle can be made during a capture.
        torch.cuda.synchronize(device)
        with torch.cuda.stream(_stream(device, "recording")):
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                multiply()
            finally:
                graph.capture_end()
    _anchors.append(graph)


def pooled(device: torch.device) -> int:
    """The bytes that graphs hold."""
    return sum(pool.size for pool in _pools if pool.device == device)


def release_pools(device: torch.device) -> bool:
    """Tells whether there were any."""
    releases = [pool.release() for pool in _pools if pool.device == device and pool.size]
    for release in filter(None, releases):
        release()
    return bool(releases)


class State(NamedTuple):
    """A device's memory, in bytes."""

    allocated: int
    peak: int
    reserved: int
    free: int
    total: int
    allowed: float  # To this process.


def has_memory(device: torch.device) -> bool:
    return device.type == "cuda"


def memory(device: torch.device) -> State:
    counts, (free, total) = (
        torch.cuda.memory_stats_as_nested_dict(device),
        torch.cuda.mem_get_info(device),
    )
    allocated, reserved = counts["allocated_bytes"]["all"], counts["reserved_bytes"]["all"]
    return State(
        allocated["current"],
        allocated["peak"],
        reserved["current"],
        free,
        total,
        _fraction(device) * total,
    )


def _fraction(device: torch.device) -> float:
    if compat.TORCH_VERSION < (2, 7):  # It cannot be read.
        return _caps.get(device, 1.0)
    return torch.cuda.get_per_process_memory_fraction(device)


def reset_peak(device: torch.device) -> None:
    torch.cuda.reset_peak_memory_stats(device)


def cap(device: torch.device, size: float) -> None:
    """PyTorch then gives cached memory back before it would reserve more than `size`."""
    total = torch.cuda.get_device_properties(device).total_memory
    fraction = min(size / total, _fractions.setdefault(device, _fraction(device)))
    if _caps.get(device) != fraction:
        _caps[device] = fraction
        torch.cuda.set_per_process_memory_fraction(fraction, device)
        make_room()


def lift_caps() -> None:
    _caps.clear()
    while _fractions:
        device, fraction = _fractions.popitem()
        torch.cuda.set_per_process_memory_fraction(fraction, device)


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Without making the host wait."""
    if device.type != "cuda" or is_capturing():
        return tensor.to(device)
    return tensor.contiguous().pin_memory().to(device, non_blocking=True)


def copy_aside(target: Tensor, source: Tensor) -> Callable[[], None]:
    """Copy on another stream, after all that is queued. The result has this one wait for it."""
    device = target.device if target.is_cuda else source.device
    if device.type != "cuda":
        target.copy_(source)
        return lambda: None
    side, main = _stream(device, "copies"), torch.cuda.current_stream(device)
    side.wait_stream(main)
    with torch.cuda.stream(side):
        target.copy_(source, non_blocking=True)
    return functools.partial(main.wait_event, side.record_event())


def autocast_without_cache(device: torch.device, dtype: Any = ...) -> Any:
    """By default, the present one. A cached cast of a weight would outlive our run."""
    dtype = compat.autocast_dtype(device.type) if dtype is ... else dtype
    return torch.autocast(
        device.type, dtype or torch.bfloat16, dtype is not None, cache_enabled=False
    )


def _borrowed(tensor: Tensor | None) -> Any:
    """The same memory, without keeping it from the graphs that are recorded next."""
    if tensor is None or not tensor.numel():
        return None if tensor is None else torch.empty_like(tensor)
    storage = tensor.untyped_storage()
    layout = {"shape": (storage.nbytes(),), "typestr": "|u1", "data": (storage.data_ptr(), False)}
    memory = torch.as_tensor(
        SimpleNamespace(__cuda_array_interface__={**layout, "version": 2}), device=tensor.device
    )
    return memory.view(tensor.dtype).as_strided(
        tensor.shape, tensor.stride(), tensor.storage_offset()
    )


def make_room() -> None:
    """Release cached memory, since neither a pool nor eager steps can use the other's."""
    torch.cuda.empty_cache()


def random_state(device: torch.device) -> Tensor:
    return _generator(device).get_state()


def set_random_state(device: torch.device, state: Tensor) -> None:
    _generator(device).set_state(state)


def _generator(device: torch.device) -> torch.Generator:
    return (
        torch.cuda.default_generators[device.index]
        if device.type == "cuda"
        else torch.default_generator
    )


@contextlib.contextmanager
def random_numbers_from(device: torch.device, state: Tensor | None = None) -> Iterator[None]:
    """Draw from `state`, or from where the generator is, and then put the generator back."""
    before = random_state(device)
    try:
        set_random_state(device, before if state is None else state)
        yield
    finally:
        set_random_state(device, before)


def marker(device: torch.device) -> Callable[[], bool]:
    """A test of whether the GPU has finished all that is queued by now."""
    return torch.cuda.current_stream(device).record_event().query  # type: ignore[no-any-return]


class Stopwatch:
    """Runs from when the GPU has finished all that is queued by now, and likewise until `stop`."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.current_stream(device)
        self._start, self._end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._start.record(self._stream)
        self.has_stopped = False

    def stop(self) -> None:
        self._end.record(self._stream)
        self.has_stopped = True

    def milliseconds(self) -> float:
        self._end.synchronize()
        return float(self._start.elapsed_time(self._end))


def why_no_graphs() -> str | None:
    if not (torch.cuda.is_available() and compat.TORCH_VERSION >= (2, 5)):
        return "it needs an NVIDIA GPU and PyTorch 2.5"
    if torch.cuda.get_allocator_backend() != "native":
        return "it needs PyTorch's own allocator; take `backend` out of PYTORCH_CUDA_ALLOC_CONF"
    return None


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and bool(torch.cuda.is_current_stream_capturing())
