"""Runs a function on stand-ins for tensors, to learn the polynomial in each channel of its results.

A stand-in has as many channels as the real tensor, and each is a variable. Its other axes have
names in place of sizes, and a step may only broadcast along those. So the answer holds for any
batch, and for any way to spell the steps.
"""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any, Callable, Dict, FrozenSet, Hashable, NamedTuple, NoReturn, Sequence, Tuple

import torch
from torch import Tensor

from apex._core.compat.state import dispatch_modes_paused
from apex._fuse.proof.symbolic import Opaque, Run
from apex._fuse.proof.terms import Symbol, Term

# A variable is (input, channel), and an axis is (input, place). A complex channel counts as two.
Polynomial = Dict[Tuple[Tuple[int, int], ...], complex]
Names = Tuple[FrozenSet[Tuple[int, int]], ...]
_UNWRITTEN: Polynomial = {((-1, -1),): 1}


class Blank(NamedTuple):
    """What a run may know of a tensor."""

    rank: int
    channels: int
    dtype: torch.dtype


class _Secret:
    """A size or a device, which a function can pass on and learn nothing from."""

    def __init__(self, names: frozenset[tuple[int, int]] = frozenset()) -> None:
        self.names = names

    def _refuse(self, *args: Any) -> NoReturn:
        raise Opaque

    __bool__ = __eq__ = __repr__ = _refuse


_DEVICE = _Secret()


class Channels(Symbol):
    """`names` holds, for each leading axis, the inputs' axes that have been broadcast to it.

    In `sizes` those count as 1. `values` has a polynomial for each element, in order.
    """

    names: Names
    sizes: tuple[int, ...]
    values: list[Polynomial]
    dtype: torch.dtype

    def __init__(self, names: Names, sizes: Sequence[int], values: Any, dtype: torch.dtype) -> None:
        super().__init__(Term(("input",)))
        while names and not names[-1]:
            names = names[:-1]
        vars(self).update(names=names, sizes=tuple(sizes), values=values, dtype=dtype)
        vars(self).update(ndim=len(sizes), device=_DEVICE, is_new=False)
        secret = [_Secret(axis) if axis else 1 for axis in names]
        vars(self)["shape"] = (*secret, *sizes[len(names) :])

    def derive(self, name: str, *args: Any, **kwargs: Any) -> Any:
        for argument in args:
            for x in argument if isinstance(argument, (tuple, list)) else [argument]:
                if isinstance(x, Channels):
                    vars(x)["is_new"] = False
        result = _STEPS[name](*args, **kwargs)
        for y in result if isinstance(result, tuple) else [result]:
            if isinstance(y, Channels):
                vars(y)["run"] = self.run
                if y.dtype not in self.run.dtypes:
                    raise Opaque
        return result

    def __bool__(self) -> bool:
        raise Opaque

    def __setitem__(self, index: Any, value: Channels) -> None:  # type: ignore[override]
        """Only a new tensor, of which there is no view yet, may be written to."""
        names, places = _selected(self, index)
        is_alike = places.shape == value.sizes and _owners(self.names) == _owners(value.names)
        if not (self.is_new and is_alike and names[: len(self.names)] == self.names):
            raise Opaque
        for place, polynomial in zip(places.flatten().tolist(), value.values):
            self.values[place] = polynomial
        vars(self)["names"] = _united([self, value])


def _owners(names: Names) -> list[Any]:
    """The first input on an axis gives it its size, and later ones may have 1 there."""
    return [min(axis) if axis else 1 for axis in names]


def _places(x: Channels, start: int = 0) -> Tensor:
    return torch.arange(start, start + len(x.values), device="cpu").view(x.sizes)


def _picked(values: Sequence[Polynomial], places: Tensor) -> list[Polynomial]:
    return [values[place] for place in places.flatten().tolist()]


def _moved(x: Channels, places: Any, names: Names | None = None) -> Any:
    if not isinstance(places, Tensor):
        return tuple(_moved(x, each) for each in places)
    return Channels(names or x.names, places.shape, _picked(x.values, places), x.dtype)


def _united(xs: Sequence[Channels]) -> Names:
    rank = max(x.ndim for x in xs)
    aligned = [(frozenset(),) * (rank - x.ndim) + x.names for x in xs]
    columns = itertools.zip_longest(*aligned, fillvalue=frozenset())
    return tuple(frozenset().union(*column) for column in columns)


def _inner(x: Channels, dim: int, more: int = 0) -> int:
    """`dim`, which must lie after all named axes."""
    dim += (x.ndim + more) * (dim < 0)
    if dim < len(x.names):
        raise Opaque
    return dim


def _selected(x: Channels, index: Any) -> tuple[Names, Tensor]:
    parts = list(index) if isinstance(index, tuple) else [index]
    if not all(part is None or part is ... or type(part) in (int, slice) for part in parts):
        raise Opaque
    at = parts.index(...) if ... in parts else len(parts)
    count = sum(part is not None and part is not ... for part in parts)
    parts[at : at + 1] = [slice(None)] * (x.ndim - count)
    names: list[Any] = []
    left = list(x.names)
    for part in parts:
        if left and part is not None and part != slice(None):
            raise Opaque
        names.append(left.pop(0) if left and part is not None else frozenset())
    return tuple(names), _places(x)[tuple(parts)]


def _getitem(x: Channels, index: Any) -> Any:
    names, places = _selected(x, index)
    return _moved(x, places, names)


def _unsqueeze(x: Channels, dim: int) -> Any:
    return _getitem(x, (*[slice(None)] * (dim + (x.ndim + 1) * (dim < 0)), None))


def _reshape(x: Channels, *sizes: Any) -> Any:
    sizes = tuple(sizes[0]) if isinstance(sizes[0], (tuple, list)) else sizes
    kept = [min(size.names) if isinstance(size, _Secret) else size for size in sizes]
    if kept[: len(x.names)] != _owners(x.names):
        raise Opaque
    return _moved(x, _places(x).reshape(*[1] * len(x.names), *sizes[len(x.names) :]))


def _flatten(x: Channels, start_dim: int = 0, end_dim: int = -1) -> Any:
    return _moved(x, _places(x).flatten(_inner(x, start_dim), end_dim))


def _unflatten(x: Channels, dim: int, sizes: Any) -> Any:
    return _moved(x, _places(x).unflatten(_inner(x, dim), sizes))


def _along(name: str, x: Channels, amount: Any, dim: int = 0) -> Any:
    return _moved(x, getattr(_places(x), name)(amount, _inner(x, dim)))


def _repeat_interleave(x: Channels, repeats: int, dim: int) -> Any:
    return _along("repeat_interleave", x, repeats, dim)


def _unbind(x: Channels, dim: int = 0) -> Any:
    return _moved(x, _places(x).unbind(_inner(x, dim)))


def _join(function: Any, xs: Sequence[Channels], dim: int = 0) -> Channels:
    dim = min(_inner(x, dim, function is torch.stack) for x in xs)
    starts = itertools.accumulate([0, *(len(x.values) for x in xs)])
    places = function([_places(x, start) for x, start in zip(xs, starts)], dim)
    values = _picked([value for x in xs for value in x.values], places)
    dtype = functools.reduce(torch.promote_types, [x.dtype for x in xs])
    return Channels(_united(xs), places.shape, values, dtype)


def _sum(a: Polynomial, b: Polynomial, factor: complex = 1) -> Polynomial:
    """A term that cancels stays, since it may still make a NaN."""
    return {**a, **{key: a.get(key, 0) + factor * value for key, value in b.items()}}


def _product(a: Polynomial, b: Polynomial) -> Polynomial:
    total: Polynomial = {}
    for (left, first), (right, second) in itertools.product(a.items(), b.items()):
        total = _sum(total, {tuple(sorted(left + right)): first * second})
    return total


def _combine(function: Callable[..., Polynomial], a: Channels, b: Channels) -> Channels:
    left, right = torch.broadcast_tensors(_places(a), _places(b))
    names = _united([a, b])
    if math.prod(left.shape[: len(names)]) != 1:
        raise Opaque
    values = list(map(function, _picked(a.values, left), _picked(b.values, right)))
    return Channels(names, left.shape, values, torch.promote_types(a.dtype, b.dtype))


def _neg(x: Channels) -> Channels:
    return Channels(x.names, x.sizes, [_sum({}, value, -1) for value in x.values], x.dtype)


def _to(x: Channels, *args: Any, dtype: Any = None, device: Any = _DEVICE) -> Channels:
    for target in (*args, device):
        if target is not _DEVICE:
            dtype = target.dtype if isinstance(target, Channels) else target
    dtype = dtype or x.dtype
    if dtype is not x.dtype and not (dtype.is_floating_point and x.dtype.is_floating_point):
        raise Opaque
    return Channels(x.names, x.sizes, x.values, dtype)


def _view_as_complex(x: Channels) -> Channels:
    if x.sizes[-1] != 2 or x.dtype is not torch.float32:
        raise Opaque
    values = [_sum(a, b, 1j) for a, b in zip(x.values[::2], x.values[1::2])]
    return Channels(x.names, x.sizes[:-1], values, torch.complex64)


def _view_as_real(x: Channels) -> Channels:
    if x.dtype is not torch.complex64:
        raise Opaque
    values = [
        {key: (factor * unit).real for key, factor in value.items() if (factor * unit).real}
        for value in x.values
        for unit in (1, -1j)
    ]
    return Channels(x.names, (*x.sizes, 2), values, torch.float32)


def _empty_like(x: Channels) -> Channels:
    empty = Channels(x.names, x.sizes, [_UNWRITTEN] * len(x.values), x.dtype)
    vars(empty)["is_new"] = True
    return empty


_STEPS: dict[str, Callable[..., Any]] = {
    "add": functools.partial(_combine, _sum),
    "sub": functools.partial(_combine, functools.partial(_sum, factor=-1)),
    "mul": functools.partial(_combine, _product),
    "neg": _neg,
    "getitem": _getitem,
    "unsqueeze": _unsqueeze,
    "reshape": _reshape,
    "view": _reshape,
    "flatten": _flatten,
    "unflatten": _unflatten,
    "chunk": functools.partial(_along, "chunk"),
    "split": functools.partial(_along, "split"),
    "repeat_interleave": _repeat_interleave,
    "unbind": _unbind,
    "cat": functools.partial(_join, torch.cat),
    "stack": functools.partial(_join, torch.stack),
    "to": _to,
    "type_as": _to,
    "float": functools.partial(_to, dtype=torch.float32),
    "contiguous": _to,
    "view_as_complex": _view_as_complex,
    "view_as_real": _view_as_real,
    "empty_like": _empty_like,
    "dim": lambda x: x.ndim,
    "size": lambda x, dim=slice(None): x.shape[dim],
}


def _stand_in(place: int, blank: Blank, run: ChannelRun) -> Channels:
    names = tuple(frozenset([(place, axis)]) for axis in range(blank.rank - 1))
    values: list[Polynomial] = [
        {((place, 2 * at),): 1, ((place, 2 * at + 1),): 1j}
        if blank.dtype.is_complex
        else {((place, at),): 1}
        for at in range(blank.channels)
    ]
    x = Channels(names, (*[1] * len(names), blank.channels), values, blank.dtype)
    vars(x)["run"] = run
    run.dtypes.add(blank.dtype)
    return x


class ChannelRun(Run):
    """`returned` is what the function gave, or None. The inputs are numbered as they come.

    Its last arguments go by the names in `keywords`. Each is a constant, a `Blank`, or a tuple.
    """

    def __init__(
        self, function: Any, arguments: Sequence[Hashable], keywords: Sequence[str]
    ) -> None:
        self.returned: Any = None
        # A cast to one of these, or to an input's dtype, counts as mere rounding.
        self.dtypes = {torch.float32, torch.float64, torch.complex64}
        self._arguments, self._keywords = arguments, keywords
        with dispatch_modes_paused():
            super().__init__(function, 0)

    def _follow_path(self, function: Any, *unused: Any) -> None:
        self._untried.pop()
        places = itertools.count()

        def given(value: Any) -> Any:
            if isinstance(value, Blank):
                return _stand_in(next(places), value, self)
            return tuple(map(given, value)) if isinstance(value, tuple) else value

        values = list(map(given, self._arguments))
        count = len(values) - len(self._keywords)
        named = dict(zip(self._keywords, values[count:]))
        self.returned = self.callable(function)(*values[:count], **named)

    def decide(self) -> bool:
        raise Opaque

    def callable(self, function: Any) -> Callable[..., Any]:
        return function if function is torch.promote_types else super().callable(function)  # type: ignore[no-any-return]
