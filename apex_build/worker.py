"""The command that ninja runs, as a script: `worker.py NVRTC JOB` compiles a batch of variants."""

from __future__ import annotations

import pickle
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "packages/apex-core/src"))

import apex
from apex._core import cache, registry
from apex._core.errors import CompileError
from apex._core.nvrtc import Nvrtc


def main(library: str, job: str) -> None:
    nvrtc = Nvrtc(library)
    with open(job, "rb") as file, registry.unguarded():
        apex.__path__[:] = pickle.load(file)  # A family may have its own kind of variant.
        batch = pickle.load(file)
    for variant, target, path, log_path in batch:
        try:
            compiled = nvrtc.compile(variant, target)
        except CompileError as error:
            sys.exit(str(error))
        cache.write_entry(log_path, compiled.log.encode())
        cache.write_entry(path, compiled.image, mode=0o644)


if __name__ == "__main__":
    main(*sys.argv[1:])
