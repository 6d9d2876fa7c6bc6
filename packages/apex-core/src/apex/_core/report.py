"""Our distributions, and what a build made of each family, which the meta wheel records."""

from __future__ import annotations

import json
from importlib import metadata
from typing import NamedTuple

META_NAME = "apex-kernels"
CORE_NAME = "apex-kernels-core"
ALIAS_NAME = "apex"
REPORT_FILE = "build-report.json"


class Outcome(NamedTuple):
    version: str | None  # None if the family was left out.
    detail: str  # What its wheel holds, or why there is none.
    remedy: str = ""
    log: str = ""
    selected: bool = True

    def summary(self) -> str:
        if self.version is None:
            return f"left out: {self.detail}. {self.remedy}".strip()
        return f"built {self.version} ({self.detail})"


class Report(NamedTuple):
    compiler: str
    families: dict[str, Outcome]  # By distribution.
    notes: list[str]

    def table(self) -> str:
        rows = [f"{name:<22}{outcome.summary()}" for name, outcome in self.families.items()]
        return "\n".join([f"{'compiler':<22}{self.compiler or 'none'}", *rows, *self.notes])

    def to_json(self) -> str:
        families = {name: outcome._asdict() for name, outcome in self.families.items()}
        return json.dumps({**self._asdict(), "families": families}, indent=1)


def distribution(name: str) -> metadata.Distribution | None:
    # Before Python 3.10, "apex" may also match a folder such as apex-kernels-0.1.dist-info.
    for found in metadata.distributions(name=name):
        if (found.metadata["Name"] or "").lower().replace("_", "-") == name:
            return found
    return None


def other_apex() -> metadata.Distribution | None:
    """The installed distribution named `apex`, unless it is ours, which requires `META_NAME`."""
    found = distribution(ALIAS_NAME)
    is_ours = found is not None and any(r.startswith(META_NAME) for r in found.requires or ())
    return None if is_ours else found


def installed_report() -> Report:
    """The installed meta-package's report; an empty one if families were installed by name."""
    try:
        text = metadata.distribution(META_NAME).read_text(f"extra_metadata/{REPORT_FILE}")
        found = json.loads(text or "")
        families = {
            name: Outcome(**{key: fields[key] for key in Outcome._fields if key in fields})
            for name, fields in found["families"].items()
        }
        return Report(found["compiler"], families, found["notes"])
    except (metadata.PackageNotFoundError, ValueError, KeyError, TypeError):
        return Report("", {}, [])
