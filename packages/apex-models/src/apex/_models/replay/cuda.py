"""All that replay asks of CUDA: graphs that share a pool of memory, random numbers and timing."""

from __future__ import annotations

import contextlib
import gc
import warnings
from types import SimpleNamespace
from typing import Any, Callable, Iterator, NamedTuple, Sequence

import torch
from torch import Tensor

from apex._core import compat

Function = Callable[[Sequence[Tensor]], Sequence[Any]]


class Graph(NamedTuple):
    """Write `inputs`, call `replay`, and copy `outputs` before any other graph of the pool runs."""

    inputs: Sequence[Tensor]
    replay: Callable[[], None]
    outputs: Sequence[Any]


class Pool:
    """Records graphs. What one frees, those recorded after it may use."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = torch.cuda.Stream(device)
        self._graphs: list[Any] = []

    def clear(self) -> None:
        """Destroy the graphs, and give their memory back."""
        torch.cuda.synchronize(self.device)
        while self._graphs:
            self._graphs.pop().reset()

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Work on the stream that records. Waiting for the GPU raises, and so spoils no capture."""
        torch.cuda.synchronize(self.device)
        mode, collects = torch.cuda.get_sync_debug_mode(), gc.isenabled()
        gc.disable()  # A collection might destroy somebody's graph or event in a capture.
        try:
            with torch.cuda.stream(self._stream), warnings.catch_warnings():
                warnings.filterwarnings(
                    "ignore", "Synchronization debug mode|The CUDA Graph is empty"
                )
                torch.cuda.set_sync_debug_mode("error")
                yield
        finally:
            torch.cuda.set_sync_debug_mode(mode)
            if collects:
                gc.enable()
            torch.cuda.synchronize(self.device)

    def record(self, function: Function, layouts: Sequence[tuple[Any, torch.dtype]]) -> Graph:
        """Capture `function` of tensors with these shapes and dtypes."""
        graph = torch.cuda.CUDAGraph()
        pool = self._graphs[0].pool() if self._graphs else torch.cuda.graph_pool_handle()
        # Other threads, such as a data loader's or NCCL's, may go on using CUDA.
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        try:
            inputs = [torch.empty(size, dtype=kind, device=self.device) for size, kind in layouts]
            outputs = function(inputs)
        finally:
            self._end(graph, pool)
        self._graphs.append(graph)
        places: list[Any] = [_borrowed(tensor) for tensor in inputs]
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
            self._stream = torch.cuda.Stream(self.device)
            raise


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
    return torch.cuda.default_generators[device.index].get_state()


def set_random_state(device: torch.device, state: Tensor) -> None:
    torch.cuda.default_generators[device.index].set_state(state)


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


def is_available() -> bool:
    return torch.cuda.is_available() and compat.TORCH_VERSION >= (2, 5)


def is_capturing() -> bool:
    return bool(torch.cuda.is_current_stream_capturing())
