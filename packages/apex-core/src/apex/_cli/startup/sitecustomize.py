"""Python imports this as it starts, in each process under `apex run`.

It waits for transformers' `Trainer` to be imported, and until then loads nothing of note. The
interpreter may be any, and need not have apex-kernels.
"""

from __future__ import annotations

import atexit
import importlib
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

# `run.py` sets these. The file of that name exists for as long as no trainer has been fused.
_OPTIONS = os.environ.get("APEX_RUN_OPTIONS", "{}")
_TOP, _, _WAITING = os.environ.get("APEX_RUN_TOP", "").partition(" ")


def _hook(module: ModuleType) -> None:
    try:
        autostart = importlib.import_module("apex._models.autostart")
    except ImportError as error:
        print(f"apex run: {sys.executable} cannot fuse trainers: {error}", file=sys.stderr)
    else:
        autostart.install(module.Trainer, _OPTIONS, _stop_waiting)


class _Finder:
    """Lets the other finders find the trainer's module, and calls `_hook` once it has run."""

    is_searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "transformers.trainer" or self.is_searching:
            return None
        self.is_searching = True
        try:
            spec: Any = importlib.import_module("importlib.util").find_spec(name)
        finally:
            self.is_searching = False
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_hook(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # A loader may serve other modules too.
                    _hook(module)

            spec.loader.exec_module = execute_and_hook
        return spec  # type: ignore[no-any-return]


def _stop_waiting() -> bool:
    """Whether this is the first call, in any of the processes."""
    try:
        os.remove(_WAITING)
    except OSError:
        return False
    return True


def _say_if_unused() -> None:
    if str(os.getpid()) == _TOP and _stop_waiting():
        print("apex run: nothing was fused, since no transformers Trainer trained", file=sys.stderr)


def _run_the_hidden_module() -> None:
    """The system or the user may have a `sitecustomize` too."""
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    this = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _Finder())
    if str(os.getpid()) == _TOP:
        os.close(os.open(_WAITING, os.O_CREAT, 0o600))
        atexit.register(_say_if_unused)
    _run_the_hidden_module()
