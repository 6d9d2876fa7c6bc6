"""`python -m apex run`: starts a command whose Python processes fuse every `Trainer`."""

from __future__ import annotations

import argparse
import importlib.util
import json
import math
import os
import secrets
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

_STARTUP = str(Path(__file__).absolute().with_name("startup"))
_SWITCHES = {
    "loss": "compute the loss without building the logits",
    "graphs": "replay the layers as CUDA graphs",
    "unpad": "skip the padding, and promise that padded positions are not used",
    "optimizer": "also replace bitsandbytes' 8-bit AdamW, whose checkpoints differ from ours",
    "fp8": "run the layers' large products in FP8, which rounds more coarsely",
}


def _memory(text: str) -> str | float:
    try:
        if text == "least" or 0 < float(text) < math.inf:
            return text if text == "least" else float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a positive number of GiB or 'least', got {text!r}")


def add_arguments(command: argparse.ArgumentParser) -> None:
    """A flag that is not given leaves that option of `apex.fuse` at its default."""
    for name, meaning in _SWITCHES.items():
        command.add_argument(f"--{name}", action="store_const", const=True, help=meaning)
        command.add_argument(f"--no-{name}", action="store_const", const=False, dest=name)
    command.add_argument(
        "--memory", type=_memory, metavar="GIB", help="reserve at most so much, or 'least'"
    )
    command.add_argument(
        "--no-memory",
        action="store_const",
        const=False,
        dest="memory",
        help="leave checkpointing as it is",
    )
    command.add_argument(
        "--exclude", action="append", metavar="NAME", help="leave this out; may be repeated"
    )
    command.add_argument(
        "--compare",
        action="store_const",
        const=True,
        help="before training, print time, memory and differences of a plain and a fused step",
    )
    command.add_argument(
        "words", nargs=argparse.REMAINDER, metavar="COMMAND", help="a program, or a .py file"
    )


def run(args: argparse.Namespace) -> int:
    """Become the command, which so gets every signal, and whose exit status is the caller's."""
    words = args.words[1:] if args.words[:1] == ["--"] else args.words
    if not words or not words[0]:
        return _fail("give a command, as in `apex run python train.py`", 2)
    if importlib.util.find_spec("apex._models") is None:
        return _fail("this needs the family apex-models, which is not installed", 1)
    if words[0].endswith(".py") and os.path.isfile(words[0]):
        words = [sys.executable, *words]

    given = {name: getattr(args, name) for name in (*_SWITCHES, "memory", "exclude", "compare")}
    waiting = os.path.join(tempfile.gettempdir(), f"apex-run-{secrets.token_hex(8)}")
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, (_STARTUP, os.environ.get("PYTHONPATH")))),
        "APEX_RUN_OPTIONS": json.dumps({k: v for k, v in given.items() if v is not None}),
        "APEX_RUN_TOP": f"{os.getpid()} {waiting}",
    }
    try:
        if sys.platform == "win32":  # There a process cannot be replaced.
            signal.signal(signal.SIGINT, lambda *_: None)  # The console tells the command itself.
            return subprocess.call(words, env=environment)
        for number in (
            signal.SIGPIPE,
            signal.SIGXFSZ,
        ):  # Python ignores these, and that would last.
            signal.signal(number, signal.SIG_DFL)
        os.execvpe(words[0], words, environment)
    except OSError as error:
        status = 127 if isinstance(error, FileNotFoundError) else 126  # As a shell has them.
        return _fail(f"cannot start {words[0]}: {error.strerror}", status)


def _fail(message: str, status: int) -> int:
    print(f"error: {message}", file=sys.stderr)
    return status
