"""Runs benchmark suites: every module of `benchmarks/suites` has a `run(bench)`."""

from __future__ import annotations

import argparse
import importlib
import os
import pkgutil
from pathlib import Path

import torch

from benchmarks.harness import PEERS, Bench

SUITES = [module.name for module in pkgutil.iter_modules([str(Path(__file__).with_name("suites"))])]
WHOLE_STEPS = ("finetunes", "gpt", "models")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)} (default: all)")
    parser.add_argument("--only", default="", metavar="REGEX", help="run only matching cases")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--kernels", action="store_true", help="list each call's kernels")
    parser.add_argument("--warm-up", action="store_true", help="only fill the compilers' caches")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    tuning = parser.add_argument_group("for the suite finetunes")
    tuning.add_argument(
        "--start", action="store_true", help="time 100 steps with empty caches, and 100 later ones"
    )
    tuning.add_argument(
        "--unsloth",
        type=lambda text: Path(text).resolve(),
        metavar="FOLDER",
        help="time Unsloth too, which is installed there with the versions that it needs",
    )
    args = parser.parse_args()
    for suite in set(args.suites) - set(SUITES):
        parser.error(f"there is no suite {suite!r}; choose from {', '.join(SUITES)}")
    return args


def main() -> None:
    args = parse_arguments()
    os.environ["APEX_STRICT"] = "1"
    machine = f"PyTorch {torch.__version__}"
    if torch.cuda.is_available() and not args.warm_up:
        machine += f", {torch.cuda.get_device_name()}"
    print(machine, flush=True)
    options = args.only, args.peers, args.warm_up, args.kernels, args.start, args.unsloth
    bench = Bench(*options, args.json, machine)
    # Once the profiler has run, every launch costs more host time, so whole steps go first.
    for name in sorted(args.suites or SUITES, key=lambda name: name not in WHOLE_STEPS):
        suite = importlib.import_module(f"benchmarks.suites.{name}")
        if getattr(suite, "NEEDS_GPU", True) and not torch.cuda.is_available():
            print(f"{name}: skipped, since it needs an NVIDIA GPU")
            continue
        torch.manual_seed(0)
        suite.run(bench)
        bench.save()


if __name__ == "__main__":
    main()
