"""Stands in for CUDA graphs on the emulator: a replay runs the recorded function again."""

import contextlib

import torch

from apex._models.replay import cuda


class Pool:
    def __init__(self, device):
        self.device, self.outputs = device, []

    def clear(self):
        self.outputs = []

    def recording(self):
        return contextlib.nullcontext()

    def record(self, function, layouts):
        inputs = [torch.ones(size, dtype=dtype) for size, dtype in layouts]
        outputs = [None if tensor is None else tensor.clone() for tensor in function(inputs)]
        self.outputs += [tensor for tensor in outputs if tensor is not None]

        def replay():
            found = function([tensor.clone() for tensor in inputs])
            # As in a real pool, a graph leaves nothing of what the others have given.
            for tensor in (*self.outputs, *inputs):
                tensor.fill_(torch.nan if tensor.is_floating_point() else 1)
            for place, tensor in zip(outputs, found):
                if place is not None:
                    place.copy_(tensor)

        return cuda.Graph(inputs, replay, outputs)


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


def install(monkeypatch):
    for name, value in {
        "Pool": Pool,
        "is_available": lambda: True,
        "is_capturing": lambda: False,
        "random_state": lambda device: torch.get_rng_state(),
        "set_random_state": lambda device, state: torch.set_rng_state(state),
    }.items():
        monkeypatch.setattr(cuda, name, value)
