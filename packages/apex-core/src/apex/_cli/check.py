"""Says which of the Apex names in a code base work here, and what to do about the others."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import sys
import warnings
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from apex._cli import scan
from apex._core.family import entry_points, module_table, why_absent
from apex._core.lacking import LACKING, advice

PRESENT, NOT_INSTALLED, LACKS = "present", "not installed", "lacking"


class Verdict(NamedTuple):
    name: str
    state: str
    remedy: str = ""


_families = functools.lru_cache(maxsize=None)(entry_points)


def run(paths: list[Path]) -> bool:
    """Print the findings. True if every file was read, and every name is present."""
    uses, unread, count = _read(paths)
    # `python -m` puts the working folder first, where a module of the program could pass for ours.
    sys.path[:] = [entry for entry in sys.path if entry not in ("", os.getcwd())]
    places: dict[Verdict, dict[str, None]] = {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name, where in uses.items():
            places.setdefault(judge(name), {}).update(dict.fromkeys(where))
    for verdict in sorted(places, key=lambda v: (v.state != PRESENT, v.state, v.name)):
        # A module that is only the way to another name needs no line of its own.
        if verdict.state == PRESENT and any(v.name.startswith(f"{verdict.name}.") for v in places):
            continue
        first, *others = places[verdict]
        more = f" and {len(others)} more" if others else ""
        print(f"{verdict.state:<15}{verdict.name}  ({first}{more})")
        if verdict.remedy:
            print(f"{'':<15}  {verdict.remedy}")
    for reason in unread:
        print(f"{'not read':<15}{reason}")
    missing = sum(verdict.state != PRESENT for verdict in places)
    print(f"Files read: {count}. Not read: {len(unread)}. Names that do not work: {missing}.")
    return not missing and not unread


def judge(name: str) -> Verdict:
    """Follows `name` through our modules, which it imports, to the first thing that is not one."""
    if advice(name) is not None:
        listed = max((row for row in LACKING if f"{name}.".startswith(f"{row}.")), key=len)
        return Verdict(listed, LACKS, LACKING[listed])
    for module, distribution in module_table().items():
        if f"{name}.".startswith(f"{module}.") and distribution[len("apex-") :] not in _families():
            return Verdict(name, NOT_INSTALLED, (why_absent(module) or "").partition(": ")[2])
    return resolve(name)


def resolve(name: str) -> Verdict:
    """The verdict of importing alone, whatever the tables say."""
    found: object = None
    namesake: object = None  # In its package, an object may take the place of a submodule.
    reached: list[str] = []
    for part in name.split("."):
        # What lies inside a class, or inside a module that ours merely imports, is not judged.
        if reached and not (isinstance(found, ModuleType) and found.__name__ == ".".join(reached)):
            break
        reached.append(part)
        so_far = ".".join(reached)
        try:
            found, namesake = importlib.import_module(so_far), getattr(found, part, None)
        except ImportError as error:
            if error.name not in (None, so_far):
                raise ValueError(f"{so_far} does not import ({error}); ask the doctor") from None
            with contextlib.suppress(AttributeError, ImportError):
                found = getattr(found, part)
                continue
            if part in (*dir(namesake), *getattr(type(namesake), "__annotations__", ())):
                break
            remedy = "We know of no replacement. Check the spelling, and docs/moving-from-apex.md."
            return Verdict(so_far, LACKS, remedy if error.name else str(error))
    return Verdict(".".join(reached), PRESENT)


def _read(paths: list[Path]) -> tuple[dict[str, list[str]], list[str], int]:
    """Where each of Apex's names is used, why some files were not read, and how many were."""
    tops = {name.partition(".")[0] for name in (*module_table(), *LACKING)}
    uses: dict[str, list[str]] = {}
    unread: list[str] = []
    count = 0
    own: set[str] = set()
    for path in paths:
        if not path.exists():
            raise ValueError(f"there is no file or folder {path}")
        for file in scan.source_files(path, lambda error: unread.append(str(error))):
            try:
                tree = scan.parse(file, unread.append)
                names = sorted(scan.used_names(tree), key=lambda use: use[1])
            except (OSError, SyntaxError, ValueError, RecursionError) as error:
                unread.append(f"{file}: {error}")
                continue
            count += 1
            own.update([file.stem, file.parent.name])
            for name, line in names:
                if name.partition(".")[0] in tops:
                    where = f"{file}, cell {line}" if scan.is_notebook(file) else f"{file}:{line}"
                    uses.setdefault(name, []).append(where)
    if not count and not unread:
        raise ValueError(f"there is no Python source in {', '.join(map(str, paths))}")
    # A module such as `syncbn` may well be the program's own.
    own &= set(LACKING)
    return {n: at for n, at in uses.items() if n.partition(".")[0] not in own}, unread, count
