"""The commands of the root's setup.py. They need no setuptools, whose versions differ on them."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import apex
from apex_build import flags, tools
from apex_build.errors import without_traceback
from apex_build.package import ROOT
from apex_build.toolchain import Toolchain

_COMMANDS = ("install", "develop", "bdist_wheel", "build", "build_ext", "clean")
_PIP_OPTIONS = ("prefix", "root")


def parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="setup.py", allow_abbrev=False)
    parser.add_argument("commands", nargs="+", choices=_COMMANDS)
    parser.add_argument("--version", action="version", version=apex.__version__)
    parser.add_argument("--user", action="store_true")
    parser.add_argument("-d", "--dist-dir", type=Path, default=ROOT.folder / "dist")
    for name in _PIP_OPTIONS:
        parser.add_argument(f"--{name}")
    # Accepted, and without effect here.
    parser.add_argument("-j", "--parallel", help=argparse.SUPPRESS)
    parser.add_argument(
        *("-q", "--quiet", "-v", "--verbose", "-i", "--inplace", "-f", "--force", "--all"),
        *sorted(flags.FLAGS - {"--parallel"}),
        action="store_true",
        help=argparse.SUPPRESS,
    )
    return parser.parse_intermixed_args(argv)


def main(argv: list[str]) -> None:
    args = parse(argv)
    given = [word for word in argv if word in flags.FLAGS]
    with without_traceback():
        if "bdist_wheel" in args.commands:
            tools.provide(tools.requirements(ROOT))
            from apex_build.distribute import wheelhouse

            toolchain = Toolchain.for_this_machine(ROOT.has_kernels)
            wheelhouse(args.dist_dir.resolve(), toolchain, flags.asked(given))
        if "install" in args.commands or "develop" in args.commands:
            _install(args, given)
        elif "bdist_wheel" not in args.commands:
            print("apex-kernels: nothing to do, since `pip install .` builds all there is")


def _install(args: argparse.Namespace, given: list[str]) -> None:
    options = [f"--{name}={getattr(args, name)}" for name in _PIP_OPTIONS if getattr(args, name)]
    options += ["--user"] if args.user else []
    options += [] if "install" in args.commands else ["--editable"]
    # As a variable, because a pip that predates this option then passes over it.
    environment = {**os.environ, "PIP_CONFIG_SETTINGS": f"--build-option={' '.join(given)}"}
    with tempfile.TemporaryDirectory() as scratch:
        pip = [*tools.pip(Path(scratch)), "install", "--verbose", "--no-build-isolation"]
        sys.exit(subprocess.call([*pip, *options, str(ROOT.folder)], env=environment))
