"""Notices any change to what a layer's Python code could read, which a proof took for granted."""

from __future__ import annotations

import contextlib
import copy
import enum
import functools
import operator
import re
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType
from typing import Any, Iterator, Sequence

import torch
from torch import Tensor, nn

from apex._core import compat
from apex._core.compat.modules import PARAMETERS, hooks_of
from apex._core.compat.subclasses import functions_disabled
from apex._core.compat.tensors import version_of
from apex._fuse.proof import source
from apex._fuse.proof.symbolic import CONSTANTS
from apex._fuse.rule import Unproven
from apex._fuse.swap import KEY, Fusion, fusion_of
from apex._models.libraries import bitsandbytes, transformers
from apex._models.proof.conduct import is_known

_INERT = (*CONSTANTS, bytes, complex, frozenset, range, slice, enum.Enum, re.Pattern)
_INERT += (BuiltinFunctionType, ModuleType, Fusion, property, staticmethod, classmethod)  # type: ignore[assignment]
_MOST_CONTAINERS = 100_000
_LARGEST_BUFFER = 2**22


def check_hooks(layer: nn.Module) -> None:
    """Raises if anything but the modules' own code runs inside `layer`."""
    inner = (hook for module in layer.modules() if module is not layer for hook in hooks_of(module))
    if compat.has_global_module_hooks() or not all(map(transformers.is_recorder, inner)):
        raise Unproven("a module inside a layer has a hook, or a forward of its own")


def _own(layer: nn.Module) -> dict[str, Any]:
    """Its attributes, but for the one that changes while it is called."""
    return {**vars(layer), transformers.CHECKPOINTING: None}


class Snapshot:
    """Copies of every dict, list and set that a layer or the globals of its code lead to.

    That covers hooks, adapters, `training`, configurations and replaced modules alike. Of the
    parameters, which sharding swaps, it knows only which are there. The rest is left to `Weights`.
    """

    def __init__(self, layer: nn.Module, reads: Sequence[tuple[Any, str, bool]]) -> None:
        check_hooks(layer)
        self.tensors: list[Tensor] = []  # Those that it leads to, and that are no parameters.
        self._modules, self._attributes = list(layer.modules())[1:], _own(layer)
        self._containers: list[Any] = []
        self._fields: list[tuple[Any, str]] = []
        self._collect(layer, [table[name] for table, name, follow in reads if follow])
        # Most are tables without a hook, which are quicker to ask than to compare.
        self._empty = [each for each in self._containers if not each]
        self._containers = list(filter(None, self._containers))
        self._copies = [
            c.copy() if isinstance(c, (list, set)) else dict(c) for c in self._containers
        ]
        self._rests: dict[Snapshot, Snapshot] = {}
        named = {(id(table), name): table for table, name, _ in reads}
        self._tables, self._names = list(named.values()), [name for _, name in named]
        self._weights = [vars(module)[PARAMETERS] for module in layer.modules()]
        self._values, self._present = self._read(), self._presence()

    def _presence(self) -> list[bool]:
        return [weight is not None for table in self._weights for weight in table.values()]

    def _read(self) -> list[Any]:
        fields = [getattr(owner, name, None) for owner, name in self._fields]
        return [*map(dict.get, self._tables, self._names), *fields, *map(type, self._modules)]

    def _collect(self, layer: nn.Module, waiting: list[Any]) -> None:
        # The layer's own hooks run outside its `forward`.
        skipped = (KEY, PARAMETERS, "forward")
        waiting += [v for k, v in _own(layer).items() if "_hook" not in k and k not in skipped]
        waiting += type(layer).__mro__
        packed = list(filter(bitsandbytes.is_packed, layer.parameters()))
        self._fields += [(weight, bitsandbytes.STATE) for weight in packed]
        waiting += [getattr(weight, bitsandbytes.STATE, None) for weight in packed]
        seen = {id(layer), *(id(vars(module)[PARAMETERS]) for module in self._modules)}
        held = []  # An id stands for its object only while that lives.
        while waiting:
            value = waiting.pop()
            if id(value) not in seen and not isinstance(value, _INERT):
                seen.add(id(value))
                held.append(value)
                waiting += self._parts(value)
            if len(self._containers) > _MOST_CONTAINERS:
                raise Unproven("a layer's attributes lead to too many objects to watch")

    def _parts(self, value: Any) -> Sequence[Any]:
        """Begin to watch `value`, and return what it leads to."""
        if isinstance(value, Tensor):
            self.tensors.append(value)
            return ()
        if isinstance(value, tuple):
            return value
        if isinstance(value, (dict, list, set)):
            self._containers.append(value)
            return list(value.values() if isinstance(value, dict) else value)
        if isinstance(value, MethodType):
            return value.__self__, value.__func__
        if isinstance(value, functools.partial):
            return value.func, value.args, value.keywords
        if isinstance(value, FunctionType):
            own = not is_known(source.home(value))
            return (*(value.__closure__ or ()), value.__defaults__, vars(value)) if own else ()
        if isinstance(value, type):
            return self._parts_of_class(value)
        kind = type(value)
        if isinstance(value, CellType):
            slots = ["cell_contents"]
        elif kind is object or kind.__module__.startswith(
            ("torch.distributed", "logging", "_thread")
        ):
            return ()
        elif _is_written_in_python(kind):
            slots = [name for each in kind.__mro__ for name in _slots(each)]
        elif kind.__module__.partition(".")[0] == "torch" and kind is not torch.Generator:
            return ()
        else:
            raise Unproven(f"a layer can reach a {kind.__name__}, whose changes we could not see")
        self._fields += [(value, name) for name in slots]
        fields = []
        for name in slots:
            with contextlib.suppress(AttributeError, ValueError):  # It is empty.
                fields.append(getattr(value, name))
        return getattr(value, "__dict__", None), *fields, *kind.__mro__

    def _parts_of_class(self, kind: type) -> Sequence[Any]:
        if kind.__module__.partition(".")[0] in ("builtins", "torch"):
            self._fields += [(kind, "forward")] * issubclass(kind, nn.Module)
            return ()
        self._containers.append(vars(kind))
        members = [v for k, v in vars(kind).items() if not k.startswith(("__", "_abc_"))]
        data = [v for v in members if isinstance(v, FunctionType) or not hasattr(v, "__get__")]
        return () if is_known(kind.__module__) else data

    def _beyond(self, other: Snapshot) -> Snapshot:
        """The part of this one that `other` does not watch. Both must hold."""
        rest, known = copy.copy(self), set(map(id, (*other._containers, *other._empty)))
        rest._empty = [each for each in self._empty if id(each) not in known]
        pairs = [pair for pair in zip(self._containers, self._copies) if id(pair[0]) not in known]
        rest._containers, rest._copies = [a for a, _ in pairs], [b for _, b in pairs]
        fields = {(id(owner), name) for owner, name in other._fields}
        rest._fields = [each for each in self._fields if (id(each[0]), each[1]) not in fields]
        named = set(zip(map(id, other._tables), other._names))
        reads = [
            pair for pair in zip(self._tables, self._names) if (id(pair[0]), pair[1]) not in named
        ]
        rest._tables, rest._names = [a for a, _ in reads], [b for _, b in reads]
        rest._modules, rest._weights, rest._present, rest._rests = [], [], [], {}
        rest._values = rest._read()
        return rest

    def holds(self, layer: nn.Module, held: Snapshot | None = None) -> bool:
        """`held` is another one of the layer, which has just been found to hold."""
        if held is not None:
            if held not in self._rests:
                if not self.holds(layer):
                    return False
                self._rests[held] = self._beyond(held)
            return self._rests[held].holds(layer)
        try:
            same = not any(self._empty) and self._containers == self._copies
            same = same and _own(layer) == self._attributes and self._presence() == self._present
            same = same and all(map(operator.is_, self._read(), self._values))
        except (RuntimeError, ValueError):  # One tensor or array was compared with another.
            return False
        return same and not compat.has_global_module_hooks()

    def restore(self, layer: nn.Module) -> None:
        """Undo what a run of ours has left in attributes, lists and dicts."""
        function = vars(layer).get(transformers.CHECKPOINTING)
        own = {**self._attributes, transformers.CHECKPOINTING: function}
        if function is None:
            del own[transformers.CHECKPOINTING]
        pairs = [*zip(self._containers, self._copies), *((each, ()) for each in self._empty)]
        for container, content in (*pairs, (vars(layer), own)):
            if isinstance(container, (dict, list, set)):
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(content)
        for table, name, value in zip(self._tables, self._names, self._values):
            table[name] = value


def _is_written_in_python(kind: type) -> bool:
    native = any(isinstance(vars(k).get("__new__"), BuiltinFunctionType) for k in kind.__mro__[:-1])
    return not native and any({"__dict__", "__slots__"} & vars(k).keys() for k in kind.__mro__)


def _slots(kind: type) -> list[str]:
    return [
        name for name, member in vars(kind).items() if type(member).__name__ == "member_descriptor"
    ]


class Weights:
    """The places of a layer's tensors, whose addresses a graph has recorded."""

    def __init__(self, layer: nn.Module, snapshot: Snapshot) -> None:
        self._tables = [vars(module)[PARAMETERS] for module in layer.modules()]
        self._places = [(t, name, value) for t in self._tables for name, value in t.items()]
        self._held = [value for table in self._tables for value in table.values()]
        known = {id(weight): weight for weight in layer.parameters()}
        self.trained = [weight for weight in known.values() if weight.requires_grad]
        if any(tensor.requires_grad for tensor in snapshot.tensors):
            raise Unproven("a layer holds a tensor that needs a gradient, beside its parameters")
        self._others = snapshot.tensors
        self.tensors = [*known.values(), *self._others]
        self._addresses, self._described = self._locate(), self._describe()

    def buffers(self) -> list[Tensor]:
        """Those that are small enough to copy, so that a write through `.data` shows."""
        small = [tensor for tensor in self.tensors if tensor.numel() <= _LARGEST_BUFFER]
        # As bytes, because four-bit codes that are stored as floats may spell NaN.
        return [t.data.view(torch.uint8) if t.stride()[-1:] == (1,) else t for t in small]

    def _locate(self) -> list[int]:
        with functions_disabled():  # A four-bit Parameter's are slow.
            return list(map(Tensor.data_ptr, self.tensors))

    def _describe(self) -> list[Any]:
        with functions_disabled():
            return [(t.dtype, t.shape, t.stride(), t.requires_grad) for t in self.tensors]

    def are_in_place(self) -> bool:
        """Whether every tensor still has the memory that it had."""
        return self._locate() == self._addresses

    def hold(self) -> bool:
        held = [value for table in self._tables for value in table.values()]
        same = len(held) == len(self._held) and all(map(operator.is_, held, self._held))
        return same and self.are_in_place() and self._describe() == self._described

    @contextlib.contextmanager
    def aliased(self) -> Iterator[list[nn.Parameter]]:
        """Give the layer other Parameters in the same memory, for as long as the block lasts.

        They have no hooks, and no node in the autograd graph that belongs to another stream.
        """
        aliases = {id(weight): nn.Parameter(weight.detach()) for weight in self.trained}
        places = [place for place in self._places if id(place[2]) in aliases]
        try:
            for table, name, weight in places:
                table[name] = aliases[id(weight)]
            yield list(aliases.values())
        finally:
            for table, name, weight in places:
                table[name] = weight


def versions(tensors: Sequence[Tensor]) -> list[int]:
    """Tensors from inference mode have none. Outside that mode they cannot be written."""
    return [0 if tensor.is_inference() else version_of(tensor) for tensor in tensors]


@contextlib.contextmanager
def uncounted(layer: nn.Module) -> Iterator[None]:
    """Keep runs that the user did not ask for out of the report."""
    outcomes = fusion_of(layer).report.outcomes  # type: ignore[union-attr]
    before = outcomes.copy()
    try:
        yield
    finally:
        outcomes.clear()
        outcomes.update(before)
