"""Real ranks on loopback. They are started once, and run whatever function a test sends."""

import datetime
import multiprocessing.connection
import os
import sys
import traceback

import pytest
import torch
import torch.distributed as dist

from tests.amp.loops import reset_amp

TIMEOUT_SECONDS = 90
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


class Ranks:
    """`ranks(function, *args)` calls it on every rank, and returns the list of results."""

    def __init__(self, size, backend, folders):
        self.size, self.backend, self.folders = size, backend, folders
        self.workers = []

    def __call__(self, function, *args):
        if not self.workers:
            self.start()
        for _, pipe in self.workers:
            pipe.send((function, args))
        results, waiting = {}, {pipe: rank for rank, (_, pipe) in enumerate(self.workers)}
        while waiting:
            ready = multiprocessing.connection.wait(waiting, TIMEOUT_SECONDS)
            try:
                failure, result = ready[0].recv() if ready else ("it did not finish", None)
            except EOFError:
                failure = "its process died"
            rank = waiting.pop(ready[0]) if ready else min(waiting.values())
            if failure:
                self.stop()  # The others may be stuck in a collective.
                pytest.fail(f"rank {rank}: {failure}", pytrace=False)
            results[rank] = result
        return [results[rank] for rank in range(self.size)]

    def start(self):
        context, store = (
            multiprocessing.get_context("spawn"),
            self.folders.mktemp("ranks") / "store",
        )
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            arguments = (theirs, rank, self.size, self.backend, str(store))
            process = context.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self.workers.append((process, ours))

    def stop(self):
        for process, pipe in self.workers:
            process.kill()
            process.join()
            pipe.close()
        self.workers = []


def _serve(pipe, rank, size, backend, store):
    os.environ.update(GLOO_SOCKET_IFNAME=LOOPBACK, NCCL_SOCKET_IFNAME=LOOPBACK, APEX_STRICT="1")
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    timeout = datetime.timedelta(seconds=TIMEOUT_SECONDS)
    dist.init_process_group(
        backend, store=dist.FileStore(store, size), rank=rank, world_size=size, timeout=timeout
    )
    while True:
        try:
            function, args = pipe.recv()
        except EOFError:
            return
        try:
            torch.manual_seed(0)
            pipe.send((None, function(*args)))
        except BaseException:
            pipe.send((traceback.format_exc(), None))
        reset_amp()


def mine(batch, sizes=None):
    """This rank's rows: an equal share, or as many as `sizes` says."""
    pieces = batch.chunk(dist.get_world_size()) if sizes is None else batch.split(sizes)
    return pieces[dist.get_rank()]


def assert_same_on_all_ranks(tensors):
    for tensor in tensors:
        first = tensor.detach().clone()
        dist.broadcast(first, 0)
        torch.testing.assert_close(tensor.detach(), first, rtol=0, atol=0)
