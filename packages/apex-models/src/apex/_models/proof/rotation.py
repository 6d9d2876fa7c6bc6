"""Proves that a function is a rotary embedding, and finds which of our kernel's forms it has."""

from __future__ import annotations

import itertools
from types import FunctionType
from typing import Any, Hashable, NamedTuple, Sequence

import torch

from apex._models.proof.channels import Blank, ChannelRun, Channels, Polynomial

_MOST_PROOFS = 256
_MOST_CHANNELS = 1024


class Table(NamedTuple):
    """Where a function takes its cosines or its sines from."""

    place: int  # Among its tensors.
    entries: slice | None  # Of the last axis, on which a complex number counts as two. None is all.
    negated: bool


class Rotation(NamedTuple):
    """The function rotates its first `rotated` tensors, and returns them in that order."""

    rotated: int
    returns: tuple[bool, ...] | None  # For each of a tuple of results, whether it is not None.
    dtype: torch.dtype  # Of the results.
    cos: Table
    sin: Table
    axes: tuple[int, ...]  # Those of a rotated tensor along which the tables' leading ones run.
    form: dict[str, Any]  # The kernel's options.


def _table(entries: Sequence[Any], blanks: Sequence[Blank]) -> Table | None:
    """`entries` are ((input, channel), factor)."""
    (place, start), factor = entries[0]
    step = entries[1][0][1] - start if entries[1:] else 1
    wanted = [((place, start + at * step), factor) for at in range(len(entries))]
    if step < 1 or factor not in (1, -1) or list(entries) != wanted:
        return None
    is_all = len(entries) == blanks[place].channels and not blanks[place].dtype.is_complex
    return Table(place, None if is_all else slice(start, wanted[-1][0][1] + 1, step), factor == -1)


def _factors(value: Polynomial, place: int, count: int) -> dict[int, Any]:
    """For each of two channels of the input in `place`, the table's entry that multiplies it."""
    found = {
        key[0][1]: (key[1], factor)
        for key, factor in value.items()
        if len(key) == 2 and key[0][0] == place and key[1][0] >= count
    }
    return found if len(found) == len(value) == 2 else {}


def _channels(pair: int, gap: int) -> tuple[int, int]:
    low = pair + pair // gap * gap
    return low, low + gap


def _form(y: Channels, place: int, count: int, blanks: Sequence[Blank]) -> Any:
    """The two tables and the kernel's options."""
    turned = [at for at, value in enumerate(y.values) if value != {((place, at),): 1}]
    half, first = len(turned) // 2, turned[0] if turned else 0
    is_one_end = first in (0, len(y.values) - len(turned))
    if not (half and is_one_end and turned == list(range(first, first + 2 * half))):
        return None
    factors = [_factors(y.values[at], place, count) for at in turned]
    if not all(factors) or factors[0].keys() not in [other.keys() for other in factors[1:]]:
        return None
    before = max(factors[0]) - first
    after = next(at for at in range(1, 2 * half) if factors[at].keys() == factors[0].keys())
    if before not in (1, after) or half % after:
        return None
    cos, sin = [None] * (2 * half), [None] * (2 * half)
    for pair in range(half):
        (a, b), (low, high) = [first + at for at in _channels(pair, before)], _channels(pair, after)
        if not factors[low].keys() == factors[high].keys() == {a, b}:
            return None
        entry, factor = factors[low][b]
        cos[low], cos[high] = factors[low][a], factors[high][b]
        sin[low], sin[high] = (entry, -factor), factors[high][a]  # type: ignore[call-overload]
    pairs = [_channels(pair, after) for pair in range(half)]
    per_pair = all((cos[low], sin[low]) == (cos[high], sin[high]) for low, high in pairs)
    order = [low for low, _ in pairs] if per_pair else range(2 * half)
    tables = [_table([entries[at] for at in order], blanks) for entries in (cos, sin)]
    form = {
        "pairs": "adjacent" if after == 1 else "halves" if before > 1 else "adjacent_to_halves",
        "sections": 1 if after == 1 else half // after,
        "per_pair": per_pair,
        "last": first > 0,
    }
    return (*tables, form) if all(tables) else None


def _axes(y: Channels, place: int, tables: Sequence[Table], blanks: Sequence[Blank]) -> Any:
    """None unless each token and head of the input stays where it was, and the tables are alike."""
    rank, first = blanks[place].rank, tables[0].place
    axes = tuple(at for at, names in enumerate(y.names) if first in dict(names))
    wanted = [{(place, at)} for at in range(rank - 1)]
    for table, (axis, at) in itertools.product(tables, enumerate(axes if len(axes) < rank else ())):
        wanted[min(at, rank - 2)].add((table.place, axis))
    is_whole = all(blanks[table.place].rank == len(axes) + 1 for table in tables)
    shape = (*[1] * (rank - 1), blanks[place].channels)
    return axes if is_whole and (list(y.names), y.sizes) == (wanted, shape) else None


def _interpret(returned: Any, blanks: Sequence[Blank]) -> Rotation | None:
    is_tuple = type(returned) is tuple
    results = [y for y in (returned if is_tuple else [returned]) if y is not None]
    returns = tuple(y is not None for y in returned) if is_tuple else None
    count, found = len(results), []
    if count not in (1, 2) or count >= len(blanks) or blanks[0].rank not in (3, 4):
        return None
    for place, y in enumerate(results):
        form: Any = _form(y, place, count, blanks) if isinstance(y, Channels) else None
        axes = form and _axes(y, place, form[:2], blanks)
        if not axes or blanks[place] != blanks[0]:
            return None
        found.append(Rotation(count, returns, y.dtype, form[0], form[1], axes, form[2]))
    return found[0] if found[0] == found[-1] else None


def _blanks(arguments: Any) -> list[Blank]:
    if isinstance(arguments, Blank):
        return [arguments]
    return [b for each in arguments for b in _blanks(each)] if isinstance(arguments, tuple) else []


_known: dict[Hashable, tuple[Any, ChannelRun, Rotation | None]] = {}


def rotation_of(function: Any, arguments: tuple[Any, ...], keywords: tuple[str, ...]) -> Any:
    """The `Rotation` that such a call is now, or None. `ChannelRun` describes the arguments."""
    if type(function) is not FunctionType or function.__closure__ or function.__kwdefaults__:
        return None
    # A function that is defined inside a `forward` is a new object in each call.
    key = id(function.__code__), id(function.__globals__), function.__defaults__
    try:
        known = _known.get((key, arguments, keywords))
    except TypeError:  # A default cannot be hashed.
        return None
    if known is not None and known[1].holds():
        return known[2]
    blanks = _blanks(arguments)
    if any(blank.channels > _MOST_CHANNELS for blank in blanks):
        return None
    run = ChannelRun(function, arguments, keywords)
    rotation, run.returned = _interpret(run.returned, blanks), None
    if len(_known) >= _MOST_PROOFS:
        _known.clear()
    _known[key, arguments, keywords] = (function.__code__, function.__globals__), run, rotation
    return rotation


def can_rotate(function: Any, arguments: Sequence[Any], keywords: tuple[str, ...]) -> bool:
    """Whether it is a rotation for some small tensors in the places that have `...`."""
    places = sum(argument is ... for argument in arguments)
    if places < 2 or type(function) is not FunctionType:
        return False
    kinds = (8, torch.float32), (4, torch.float32), (4, torch.complex64)
    for count, ranks, kind in itertools.product(
        (2, 1), ((4, 3), (4, 2), (3, 2), (4, 4), (3, 3)), kinds
    ):
        table = Blank(ranks[1], *kind)
        is_pair = places == count + 1 and not table.dtype.is_complex
        given = itertools.chain(
            [Blank(ranks[0], 8, torch.float32)] * count,
            [(table, table)] if is_pair else [table, table],
            itertools.repeat(Blank(3, 2, torch.int64)),  # Positions on two axes.
        )
        tried = tuple(next(given) if argument is ... else argument for argument in arguments)
        if _interpret(ChannelRun(function, tried, keywords).returned, _blanks(tried)):
            return True
    return False
