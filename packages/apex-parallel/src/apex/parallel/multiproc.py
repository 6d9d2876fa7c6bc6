"""`python -m apex.parallel.multiproc script.py ...` runs a script once for each GPU.

Each process is given `--world-size` and `--rank`. Ranks above 0 print to `GPU_<rank>.log`. On a
machine without a GPU, the script's own `--world-size` says how many processes to start.
"""

from __future__ import annotations

import argparse
import contextlib
import subprocess
import sys
import time

import torch


def main(command: list[str]) -> int:
    """Returns 0, or the status of the first process that failed, having stopped the others."""
    parser = argparse.ArgumentParser(
        prog="python -m apex.parallel.multiproc script.py", add_help=False, allow_abbrev=False
    )
    parser.add_argument("--world-size", type=int, default=0)
    parser.add_argument("--rank", type=int)
    given, rest = parser.parse_known_args(command)
    world_size = torch.cuda.device_count() or given.world_size
    if not rest:
        parser.error("name the script to run")
    if world_size < 1:
        parser.error("there is no GPU: give --world-size to run on the CPU")
    with contextlib.ExitStack() as stack:
        workers = []
        for rank in range(world_size):
            log = stack.enter_context(open(f"GPU_{rank}.log", "w")) if rank else None
            place = ["--world-size", str(world_size), "--rank", str(rank)]
            worker = subprocess.Popen([sys.executable, *rest, *place], stdout=log)
            workers.append(stack.enter_context(worker))
            stack.callback(worker.terminate)
        while True:
            statuses = [worker.poll() for worker in workers]
            if any(statuses) or None not in statuses:
                return next((status for status in statuses if status), 0)
            time.sleep(0.1)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
