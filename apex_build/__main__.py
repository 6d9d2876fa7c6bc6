"""The commands behind the nox sessions, which install the NVRTC to build with."""

from __future__ import annotations

import argparse
from pathlib import Path

from apex_build import flags, tools
from apex_build.errors import without_traceback
from apex_build.generate import generated_files
from apex_build.package import ROOT
from apex_build.toolchain import Toolchain


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m apex_build", description=__doc__)
    parser.add_argument("command", choices=["wheelhouse", "release", "generate"])
    parser.add_argument("folder", type=Path, nargs="?", default=ROOT.folder / "dist")
    args = parser.parse_args()
    if args.command == "generate":
        for path, text in generated_files(ROOT).items():
            path.write_bytes(text.encode())
        return
    with without_traceback():
        tools.provide(tools.requirements(ROOT))
        from apex_build.distribute import release, wheelhouse

        if args.command == "release":
            release(args.folder.resolve())
        else:
            wheelhouse(args.folder.resolve(), Toolchain.for_other_machines(), flags.asked([]))


if __name__ == "__main__":
    main()
