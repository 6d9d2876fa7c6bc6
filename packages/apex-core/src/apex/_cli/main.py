"""The command line."""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path

from apex._cli import caching, check, doctor, run
from apex._core import cache
from apex._core.errors import KernelUnavailable


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(prog="python -m apex", description="Looks after apex-kernels.")
    commands = top.add_subparsers(dest="command", required=True)

    meaning = "start a command in which every transformers Trainer is fused"
    run.add_arguments(commands.add_parser("run", help=meaning, allow_abbrev=False))

    command = commands.add_parser("doctor", help="try every family; exit with 1 on trouble")
    command.add_argument("--json", action="store_true", help="print JSON instead of text")

    command = commands.add_parser("check", help="list the Apex names that a program needs")
    command.add_argument("paths", nargs="+", type=Path, metavar="PATH", help="a file or a folder")

    command = commands.add_parser("warmup", help="compile the common kernels into the cache")
    command.add_argument("families", nargs="*", metavar="FAMILY", help="default: all installed")
    command.add_argument(
        "--arch",
        metavar="LIST",
        help="such as '8.0;9.0' (default: TORCH_CUDA_ARCH_LIST, else this machine's GPUs)",
    )
    command.add_argument("--shared", action="store_true", help="let other users read the cache")

    command = commands.add_parser("cache", help="show or clear the cache")
    command.add_argument("action", nargs="?", choices=["show", "clear"], default="show")
    return top


def main(argv: list[str] | None = None) -> int:
    args = parser().parse_args(argv)
    if args.command == "run":
        return run.run(args)
    if args.command == "doctor":
        diagnosis = doctor.diagnose()
        print(json.dumps(diagnosis, indent=2) if args.json else doctor.render(diagnosis))
        return 0 if diagnosis["ok"] else 1
    try:
        if args.command == "check":
            return 0 if check.run(args.paths) else 1
        cache.named_folder()  # Raises if the setting is wrong.
        if args.command == "warmup":
            caching.warm_up(args.families, args.arch, args.shared)
        elif args.action == "clear":
            caching.clear()
        else:
            caching.show()
    except (KernelUnavailable, OSError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0
