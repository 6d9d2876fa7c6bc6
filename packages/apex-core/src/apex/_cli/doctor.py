"""Says what works, what does not and why, and the command that mends it."""

from __future__ import annotations

import contextlib
import platform
import sys
import textwrap
from typing import Any, Callable, Iterator, NamedTuple

from apex._cli import installation, trial
from apex._cli.installation import Problem
from apex._core import cache, driver, registry
from apex._core.errors import DriverError, KernelUnavailable
from apex._core.facts import Facts, interpreter_facts
from apex._core.family import entry_points, how_to_install, module_table
from apex._core.libraries import nvrtc_candidates, torch_folder
from apex._core.nvrtc import find_nvrtc
from apex._core.report import ALIAS_NAME, CORE_NAME, Outcome, installed_report
from apex._core.settings import switch

_LOG_LINES = 12


class Status(NamedTuple):
    state: str  # "kernels", "fallback", "python" (the family has no kernels), "absent" or "broken"
    why: str
    remedy: str = ""
    trouble: bool = False
    log: str = ""


def diagnose() -> dict[str, Any]:
    """All that the doctor finds, as `--json` prints it."""
    report, installed = installed_report(), entry_points()
    versions = {name: found.version for name, found in installation.our_distributions().items()}
    results = trial.run(list(installed))
    torch = results[trial.TORCH]
    gpus, driver_version = _gpus()
    nvrtc, nvrtc_version = _nvrtc()
    facts = interpreter_facts()._replace(nvrtc=nvrtc_version, arch=gpus[0][1] if gpus else None)

    families = {}
    for name in sorted({*module_table().values(), *(f"apex-{name}" for name in installed)}):
        short = name[len("apex-") :]
        if short in installed:
            status = _installed(short, facts, torch, results.get(short))
        else:
            status = _not_installed(name, report.families.get(name))
        families[short] = {"version": versions.get(name), **status._asdict()}

    problems = [*_torch_problems(torch, bool(gpus)), *_bad_settings(), *installation.problems()]
    return {
        "ok": not problems and not any(family["trouble"] for family in families.values()),
        "version": versions.get(CORE_NAME),
        "alias": versions.get(ALIAS_NAME),
        "python": f"{platform.python_version()} ({sys.executable})",
        "torch": torch.get("version"),
        "torch_cuda": torch.get("cuda"),
        "nvrtc": nvrtc,
        "driver_cuda": driver_version,
        "gpus": [{"name": name, "compute_capability": str(arch / 10)} for name, arch in gpus],
        "families": families,
        "problems": [problem._asdict() for problem in problems],
        "build_notes": report.notes,
    }


def render(diagnosis: dict[str, Any]) -> str:
    gpus = [f"{gpu['name']} ({gpu['compute_capability']})" for gpu in diagnosis["gpus"]]
    cuda = f"CUDA {diagnosis['torch_cuda']}" if diagnosis["torch_cuda"] else "without CUDA"
    rows = {
        "apex-kernels": diagnosis["version"] or "not installed; running from source",
        "Python": diagnosis["python"],
        "PyTorch": diagnosis["torch"] and f"{diagnosis['torch']}, {cuda}",
        "NVRTC": diagnosis["nvrtc"],
        "Driver": diagnosis["driver_cuda"] and f"CUDA {diagnosis['driver_cuda']}",
        "GPU": ", ".join(dict.fromkeys(gpus)),
    }
    if diagnosis["alias"]:
        rows[ALIAS_NAME] = f"{diagnosis['alias']}, our own alias of apex-kernels"
    lines = [*(f"{label:<18}{value or 'none'}" for label, value in rows.items()), ""]
    for name, family in diagnosis["families"].items():
        lines.append(f"{name:<18}{family['state']:<10}{family['why']}")
        details = [*family["log"].splitlines()[:_LOG_LINES], family["remedy"]]
        lines += [textwrap.indent(line, " " * 28) for line in details if line]
    lines += [f"\nNote from the build: {note}" for note in diagnosis["build_notes"]]
    lines += [f"\nProblem: {p['what']}.\n  {p['remedy']}" for p in diagnosis["problems"]]
    return "\n".join([*lines, "", "No trouble found." if diagnosis["ok"] else "Trouble found."])


def _not_installed(name: str, outcome: Outcome | None) -> Status:
    if outcome is None or outcome.version is not None:
        return Status("absent", "not installed", how_to_install(name))
    why = f"left out of the build: {outcome.detail}"
    return Status("absent", why, outcome.remedy, outcome.selected, outcome.log)


def _installed(
    name: str, facts: Facts, torch: dict[str, Any], result: dict[str, Any] | None
) -> Status:
    try:
        from apex._core import guards  # Needs `packaging`, which may be missing too.

        with registry.unguarded():
            family = entry_points()[name].load()
    except Exception as error:
        why = f"{type(error).__name__}: {error}"
        return Status("broken", why, installation.reinstall_command(), trouble=True)
    unmet = guards.first_unmet(family.guards, facts)
    if unmet is not None and guards.blocks_import(family.guards, facts):
        return Status("absent", unmet.reason, unmet.remedy, trouble=True)
    if result is None:
        return Status("broken", "PyTorch does not work", trouble=True)
    if "error" in result:
        why = f"its self-test failed: {result['error']}"
        return Status("broken", why, installation.reinstall_command(), trouble=True)
    if family.prebuilt is None:
        return Status("python", "works, and has no kernels of its own")
    if not torch["sees_gpu"]:
        return Status("fallback", "works on plain PyTorch, which sees no NVIDIA GPU")
    if result["fallbacks"] or not result["launched"]:
        if unmet is not None:
            return Status("fallback", unmet.reason, unmet.remedy, trouble=True)
        return Status("fallback", [*result["fallbacks"], "no kernel launched"][0], trouble=True)
    return Status("kernels", "launched " + ", ".join(result["launched"]))


def _torch_problems(torch: dict[str, Any], has_gpu: bool) -> Iterator[Problem]:
    if torch_folder() is None:
        yield Problem("PyTorch is not installed", "Run: pip install torch")
    elif "error" in torch:
        what = f"PyTorch does not import: {torch['error']}"
        yield Problem(what, "Run: pip install --force-reinstall torch")
    elif has_gpu and torch["cuda"] is None:
        what = "there is an NVIDIA GPU, but PyTorch was built without CUDA"
        yield Problem(what, "Install a CUDA build of PyTorch, as pytorch.org describes.")
    elif has_gpu and not torch["sees_gpu"]:
        what = f"PyTorch cannot use the GPU ({torch['warning'] or 'it gives no reason'})"
        yield Problem(what, "Update the driver, or install a PyTorch built for an older CUDA.")


def _bad_settings() -> Iterator[Problem]:
    """A self-test on prebuilt kernels never reads these, but a job would."""
    readers: list[Callable[[], object]] = [
        lambda: list(nvrtc_candidates()),
        lambda: switch("APEX_STRICT"),
        lambda: switch("APEX_FUSE", default=True),
        lambda: switch("APEX_NO_JIT"),
        cache.named_folder,
    ]
    for point in entry_points().values():
        with contextlib.suppress(Exception), registry.unguarded():  # `_installed` reports that.
            readers += point.load().settings
    for read in readers:
        try:
            read()
        except ValueError as error:
            yield Problem(str(error), "Correct that variable, or unset it.")


def _gpus() -> tuple[list[tuple[str, int]], str | None]:
    """The GPUs, and the newest CUDA that their driver runs."""
    try:
        version = driver.query("cuDriverGetVersion")
        return driver.devices(), f"{version // 1000}.{version % 1000 // 10}"
    except (KernelUnavailable, DriverError):
        return [], None


def _nvrtc() -> tuple[str, str | None]:
    """A line that describes it, and its version."""
    try:
        nvrtc = find_nvrtc()
    except (KernelUnavailable, ValueError) as error:
        return str(error), None
    version = "{}.{}".format(*nvrtc.version)
    return f"{version} ({nvrtc.path})", version
