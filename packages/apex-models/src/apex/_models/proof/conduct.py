"""Watches one real call of a layer, to learn whose code it runs and what else it touches.

A layer may be run once more, or replayed without its Python, only if this finds no objection.
"""

from __future__ import annotations

import contextlib
import gc
import random
import sys
import sysconfig
import time
from types import CodeType, FrameType, ModuleType
from typing import Any, Callable, Iterator, Sequence

import torch

# The libraries whose layers we have read. Their globals are constants and functions.
KNOWN = frozenset(
    """
    accelerate apex bitsandbytes diffusers huggingface_hub kernels packaging peft timm torch
    transformers trl typing_extensions
    """.split()
)
# What these call is their own business: our kernels' runtime, imports and logs.
_CLOSED = ("apex._core.", "importlib", "logging", "warnings", "_frozen_importlib")
_STANDARD = sysconfig.get_paths()["stdlib"]
_CLOCKS = (time.time, time.monotonic, time.perf_counter)


def is_known(module: str | None) -> bool:
    return (module or "").partition(".")[0] in KNOWN


def _is_standard(code: CodeType) -> bool:
    name = code.co_filename
    return name.startswith(("<frozen", _STANDARD)) and "-packages" not in name


def _host_numbers(device: torch.device) -> list[Any]:
    """The states of the generators that a graph would not draw from again."""
    states: list[Any] = [random.getstate()]
    if device.type != "cpu":
        states.append(torch.get_rng_state().tolist())
    if "numpy.random" in sys.modules:
        _, keys, *rest = sys.modules["numpy.random"].get_state()
        states += [keys.tobytes(), rest]
    return states


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    collects = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collects:
            gc.enable()


def note_reads(reads: Sequence[tuple[dict[str, Any], str, Any]]) -> None:
    """Tells whoever is watching of the globals that replaced code would have read."""


class Conduct:
    def __init__(self) -> None:
        self.objection: str | None = None
        self.stranger: str | None = None  # A Python module that ran, and that is not `KNOWN`.
        self.has_own_backward = False  # Whether such code has a say in the gradients.
        # The globals that the model's code names, and whether a stranger names them.
        self.reads: list[tuple[dict[str, Any], str, bool]] = []
        self._codes: dict[CodeType, dict[str, Any]] = {}
        self._closed: FrameType | None = None

    def watch(self, call: Callable[[], Any], device: torch.device) -> Any:
        """The result of `call`."""
        if sys.getprofile() is not None:
            self.objection = "a Python profiler is running, beside which a layer cannot be watched"
            return call()
        before = _host_numbers(device)
        with without_collections():  # One would run anybody's code.
            sys.setprofile(self._see)
            try:
                found = call()
            finally:
                sys.setprofile(None)
        if before != _host_numbers(device):
            self.objection = "a layer draws random numbers on the host"
        for code, namespace in self._codes.items():
            self._judge(code, namespace)
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        if self.has_own_backward and distributed:
            self.objection = "a layer has a backward of its own, which may talk to other ranks"
        return found

    def _see(self, frame: FrameType, event: str, argument: Any) -> None:
        if self._closed is not None:
            if event == "return" and frame is self._closed:
                self._closed = None
            return
        module = frame.f_globals.get("__name__") or ""
        if event == "call" and module.startswith(_CLOSED):
            self._closed = frame
        elif event == "call" and frame.f_code is note_reads.__code__:
            self.reads += [(table, name, False) for table, name, _ in frame.f_locals["reads"]]
        elif event == "call":
            self._codes[frame.f_code] = frame.f_globals
            name, caller = frame.f_code.co_name, frame.f_back and frame.f_back.f_globals
            if name == "register_hook" and caller:
                self.has_own_backward |= not is_known(caller.get("__name__"))
        elif event == "c_call" and argument.__name__ == "apply":  # That of an autograd Function.
            kind = argument.__self__
            self.has_own_backward |= isinstance(kind, type) and not is_known(kind.__module__)
        elif event == "c_call" and argument in _CLOCKS:
            is_models = not (is_known(module) or _is_standard(frame.f_code))
            self.objection = "a layer reads the clock" if is_models else self.objection

    def _judge(self, code: CodeType, namespace: dict[str, Any]) -> None:
        module = namespace.get("__name__") or ""
        if module.startswith("torch.distributed"):
            self.objection = "a layer talks to other ranks, so it must run as often as theirs"
        if module.partition(".")[0] in ("apex", "torch") or _is_standard(code):
            return
        if module.startswith("namedtuple_"):  # The constructor that Python writes for such a class.
            return
        is_strange = not is_known(module)
        self.stranger = module if is_strange else self.stranger
        waiting, seen = [(namespace, is_strange)], {id(namespace)}
        for table, follow in waiting:  # `F.silu` names an attribute of a module.
            for name in filter(table.__contains__, code.co_names):
                value = table[name]
                self.reads.append((table, name, follow))
                if isinstance(value, ModuleType) and id(vars(value)) not in seen:
                    seen.add(id(vars(value)))
                    is_own = not is_known(value.__name__) and _is_users(value)
                    waiting.append((vars(value), follow and is_own))


def _is_users(module: ModuleType) -> bool:
    return not (vars(module).get("__file__") or _STANDARD).startswith(_STANDARD)
