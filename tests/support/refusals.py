"""Tests a refused index on a GPU, which then serves its process no more: each runs in a new one."""

import os
import subprocess
import sys
from pathlib import Path

_PROGRAM = """
import torch
from {module} import {name} as run
run(torch.device("cuda", 0), *{arguments!r})
torch.cuda.synchronize()
"""


def assert_refused_on_gpu(words, function, *arguments):
    """`function(device, *arguments)` prints `words`, and ends in a failed assertion."""
    names = {"module": function.__module__, "name": function.__name__, "arguments": arguments}
    ended = subprocess.run(
        [sys.executable, "-c", _PROGRAM.format(**names)],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "APEX_STRICT": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    output = ended.stdout + ended.stderr
    assert ended.returncode != 0 and "an index or a length is out of range" in output, output
    assert ended.stdout.count(f"apex: {words}") == 1, output
