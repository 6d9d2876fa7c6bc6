"""Follows, through a layer's proof, which tensors are zero at the padding whatever the weights are.

Padding before a sequence may be skipped by a step that carries a state only if that state stays
zero. A bias spoils this even while it is zero, since the padding adds to its gradient.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from apex._core.compat.modules import tree_flatten
from apex._core.compat.tensors import version_of
from apex._fuse.rule import Unproven

# Their results are zero where their first argument is.
_LINEAR = frozenset(
    """
    _to_copy _unsafe_view alias clone detach expand mm native_dropout permute reshape select slice
    split split_with_sizes squeeze t transpose unbind unsqueeze view
    """.split()
)


class Zeros:
    def __init__(self) -> None:
        self._known: dict[int, Tensor] = {}
        self._aliases: list[tuple[Tensor, int]] = []

    def __contains__(self, value: Any) -> bool:
        return id(value) in self._known

    def add(self, tensor: Tensor) -> Tensor:
        return self._known.setdefault(id(tensor), tensor)

    def masked(self, x: Tensor) -> Tensor:
        """`x` times the mask. On a batch without padding that is `x` itself, and no copy."""
        y = self.add(x.clone())
        self._aliases += [(each, version_of(each)) for each in (x, y)]
        return y

    def check_unwritten(self) -> None:
        if any(version_of(tensor) != version for tensor, version in self._aliases):
            raise Unproven("a layer writes to what it has multiplied by its mask")

    def follow(self, name: str, args: Any, result: Any, writes: bool) -> None:
        """Of one step that treats tokens one by one."""
        if not self._known or not args:
            return
        if name in ("mul", "mul_"):
            is_zero = any(map(self.__contains__, args[:2]))
        elif name in ("add", "add_", "cat"):
            is_zero = all(map(self.__contains__, args[0] if name == "cat" else args[:2]))
        else:
            is_zero = name in _LINEAR and args[0] in self
        results = tree_flatten(result)[0][: 1 if name == "native_dropout" else None]
        if is_zero:
            for tensor in results:
                self.add(tensor)
        elif writes and any(map(self.__contains__, results)):
            self._known.clear()  # Any of them may be a view of it.
