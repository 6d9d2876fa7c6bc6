"""The options of `apex.fuse`."""

from __future__ import annotations

import math
from typing import Any, NamedTuple


class Options(NamedTuple):
    """None leaves the choice to us, or to an earlier call for the same model."""

    loss: bool | None = None
    graphs: bool | None = None
    unpad: bool | None = None
    memory: float | str | bool | None = None
    exclude: Any = ()  # A tuple of names, once `after` has settled it.
    optimizer: bool | None = None
    fp8: bool | str | None = None

    def after(self, earlier: Options) -> Options:
        """These options, with those of an earlier call where they make no choice."""
        chosen: Any = (old if new is None else new for new, old in zip(self, earlier))
        return Options(*chosen)


def checked(
    loss: Any, graphs: Any, unpad: Any, memory: Any, exclude: Any, optimizer: Any, fp8: Any
) -> Options:
    switches = {"loss": loss, "graphs": graphs, "unpad": unpad, "optimizer": optimizer}
    for name, value in switches.items():
        if value is not None and not isinstance(value, bool):
            raise TypeError(f"{name} must be True or False, got {value!r}")
    is_size = type(memory) in (int, float) and 0 < memory < math.inf
    if not (is_size or memory is None or memory is False or memory == "least"):
        raise ValueError(f'memory must be a number of GiB, "least" or False, got {memory!r}')
    if not (fp8 is None or isinstance(fp8, bool) or (isinstance(fp8, str) and fp8 == "always")):
        raise ValueError(f'fp8 must be True, False or "always", got {fp8!r}')
    names = tuple(exclude) if isinstance(exclude, (list, tuple, set, frozenset)) else None
    if exclude is not None and (names is None or not all(isinstance(n, str) for n in names)):
        raise TypeError(f"exclude must be a list of names of modules or rules, got {exclude!r}")
    return Options(loss, graphs, unpad, memory, names, optimizer, fp8)
