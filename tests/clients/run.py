"""Runs one program, in a process of its own because clients look for Apex as they import."""

import importlib
import sys
from pathlib import Path

import torch

import apex
from apex._core.family import module_table


def hide_apex():
    for name in [*sys.modules, *module_table()]:
        if name.startswith("apex.") or name in module_table():
            sys.modules.pop(name, None)
        if "." not in name and name in module_table():
            sys.modules[name] = None
    sys.modules["apex"] = None


def main(program, device, folder, side):
    with_apex = side == "with"
    if not with_apex:
        hide_apex()
    torch.manual_seed(0)
    module = importlib.import_module(f"tests.clients.programs.{program}")
    findings = module.main(torch.device(device), Path(folder), with_apex)
    findings["paths"] = apex.paths() if with_apex else {}
    torch.save(findings, Path(folder) / "findings.pt")


if __name__ == "__main__":
    main(*sys.argv[1:])
