"""Results recorded from NVIDIA Apex. `tests/data/README.md` describes the cases."""

import copy
import functools
import importlib
from pathlib import Path

import pytest
import torch


@functools.lru_cache(maxsize=None)
def _all_cases():
    return torch.load(Path(__file__).parents[1] / "data" / "apex-2026-07.pt")


def cases(kind, *prefixes):
    """Parameters for the cases of `kind` whose target starts with one of `prefixes`."""
    found = [
        pytest.param(case, id=f"{number}-{case['target']}")
        for number, case in enumerate(_all_cases())
        if case["kind"] == kind and case["target"].startswith(prefixes)
    ]
    assert found, f"no recorded {kind} case for {prefixes}"
    return found


def resolve(target):
    """The object that a dotted path names."""
    module, _, name = target.rpartition(".")
    try:
        return getattr(importlib.import_module(module), name)
    except ModuleNotFoundError:
        if "." not in module:
            raise
        return getattr(resolve(module), name)


def copy_to(value, device):
    """A deep copy with every tensor on `device`."""
    if isinstance(value, torch.Tensor):
        return value.to(device, copy=True)
    if isinstance(value, dict):
        return {key: copy_to(item, device) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(copy_to(item, device) for item in value)
    return copy.deepcopy(value)
