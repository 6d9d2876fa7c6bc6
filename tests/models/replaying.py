"""Stands in for CUDA on the emulator: a replay runs the recorded function again."""

import contextlib
import gc
import itertools

import torch

from apex._models.proof import snapshot
from apex._models.tower import cuda


class Pool:
    def __init__(self, device, release):
        self.device, self.outputs = device, []

    def clear(self):
        self.outputs = []

    def recording(self):
        return contextlib.nullcontext()

    def record(self, function, layouts):
        recording = function.__self__
        inputs = [x if torch.is_tensor(x) else torch.ones(x[0], dtype=x[1]) for x in layouts]
        places = [None if x is given else x for x, given in zip(inputs, layouts)]
        if function == recording._forward or recording.recomputes:
            for tensor, blank in zip(inputs[::-1], recording.blanks(self.device)[::-1]):
                tensor.data.copy_(blank)
        outputs = [None if tensor is None else tensor.clone() for tensor in function(inputs)]
        self.outputs += [tensor for tensor in outputs if tensor is not None]

        def replay():
            with uncounted():
                found = function(
                    [x if own is None else x.clone() for x, own in zip(inputs, places)]
                )
            # As in a real pool, a graph leaves nothing of what the others have given.
            for tensor in (*self.outputs, *(x for x in places if x is not None)):
                tensor.fill_(torch.nan if tensor.is_floating_point() else 1)
            for place, tensor in zip(outputs, found):
                if place is not None:
                    place.copy_(tensor)

        def uncounted():
            return snapshot.uncounted(recording.call.layer)

        return cuda.Graph(places, replay, outputs)


def stopwatches(readings):
    """A class of stopwatches, each of which shows the next of `readings`."""

    class Stopwatch:
        has_stopped = False

        def __init__(self, device):
            self.reading = next(readings)

        def stop(self):
            self.has_stopped = True

        def milliseconds(self):
            assert self.has_stopped
            return self.reading

    return Stopwatch


class Card:
    """The memory that a tower sees. A step needs `need` bytes, and `room` more are free."""

    def __init__(self, monkeypatch, room=2**40, need=1000):
        self.room, self.need = room, need
        gc.collect()  # The graphs of earlier tests would count against the room.
        monkeypatch.setattr(cuda, "has_memory", lambda device: True)
        monkeypatch.setattr(cuda, "memory", self.state)
        monkeypatch.setattr(cuda, "reset_peak", lambda device: None)
        monkeypatch.setattr(cuda, "cap", lambda device, size: None)

    def state(self, device):
        return cuda.State(0, self.need, 0, self.need + self.room, 0, 2**60)


def install(monkeypatch):
    monkeypatch.setattr(cuda, "Pool", Pool)
    monkeypatch.setattr(cuda, "why_no_graphs", lambda: None)
    return Card(monkeypatch)


def always(device, monkeypatch, room=2**40):
    """Replay whatever can be, as if the host were the limit."""
    if device.type == "cpu":
        install(monkeypatch)
    monkeypatch.setattr(cuda, "marker", lambda device: lambda: True)
    monkeypatch.setattr(cuda, "Stopwatch", stopwatches(0.9**n for n in itertools.count()))
    return Card(monkeypatch, room)
