"""Runs PyTorch and the families' self-tests in a child process, which may crash or hang."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import warnings
from typing import Any

TORCH = "torch"
_MARK = "apex-trial "
_TIMEOUT_SECONDS = 300


def run(families: list[str]) -> dict[str, dict[str, Any]]:
    """The result of `TORCH`, and of each family if PyTorch works. A failed one has an `error`."""
    results: dict[str, dict[str, Any]] = {}
    left = [TORCH, *families]
    while left and "error" not in results.get(TORCH, {}):
        output, ending = _child(left)
        result: dict[str, Any] = {}
        for line in output.splitlines():
            if _MARK in line:
                result = results[left.pop(0)] = json.loads(line.partition(_MARK)[2])
        # After an error the child starts nothing more, so its death is not the next one's fault.
        if left and ending and "error" not in result:
            results[left.pop(0)] = {"error": ending}
    return results


def _child(names: list[str]) -> tuple[str, str]:
    """What the child printed, and how it died if it did."""
    # As a script, so that PyTorch is judged even if `import apex` fails.
    start = "import runpy, sys; runpy.run_path(sys.argv.pop(1), run_name='__main__')"
    try:
        done = subprocess.run(
            [sys.executable, "-c", start, __file__, *names],
            env={**os.environ, "APEX_STRICT": "0"},
            capture_output=True,
            timeout=_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired as late:
        return (late.stdout or b"").decode(errors="replace"), "it did not finish"
    output = done.stdout.decode(errors="replace")
    if done.returncode == 0 and _MARK in output:
        return output, ""
    last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    return output, f"the process died with status {done.returncode}. {last_line}".strip()


def _try_torch() -> dict[str, Any]:
    import torch

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        sees_gpu = torch.cuda.is_available() and torch.version.cuda is not None
    return {
        "version": str(torch.__version__),
        "cuda": torch.version.cuda,
        "sees_gpu": sees_gpu,
        "warning": " ".join(str(warning.message) for warning in caught),
    }


def _try_family(name: str) -> dict[str, Any]:
    import torch

    from apex import FallbackWarning
    from apex._core import gpu
    from apex._core.family import entry_points, resolve
    from apex._core.samples import check_first_example

    def launches() -> dict[gpu.Kernel, int]:
        return {k: k.launches for device in gpu.opened.values() for k in device.kernels.values()}

    family = entry_points()[name].load()
    device = torch.device("cuda:0" if _try_torch()["sees_gpu"] else "cpu")
    before = launches()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if family.self_test is not None:
            resolve(family.self_test)(device)
        elif family.operators:
            check_first_example(resolve(family.operators[0]), device)
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    launched = [kernel for kernel, count in launches().items() if count > before.get(kernel, 0)]
    return {
        "launched": sorted({f"{kernel.variant.name} ({kernel.origin})" for kernel in launched}),
        "fallbacks": [str(w.message) for w in caught if w.category is FallbackWarning],
    }


def _main(names: list[str]) -> None:
    for name in names:
        try:
            result = _try_torch() if name == TORCH else _try_family(name)
        except Exception as error:
            result = {"error": f"{type(error).__name__}: {error}"}
        print(_MARK + json.dumps(result), flush=True)
        if "error" in result:
            return  # A CUDA error sticks to its process, so the rest get a new one.


if __name__ == "__main__":
    _main(sys.argv[1:])
