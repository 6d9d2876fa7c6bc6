"""Formulas as terms, in one spelling, and matching them against formulas with unknowns.

Two terms are equal if their formulas differ only in rounding: in the order of sums and products,
and in casts to fp32 or to the dtype of a tensor.
"""

from __future__ import annotations

import itertools
import math
from typing import Any, Callable, Dict, Iterator, NoReturn

import torch

Bindings = Dict[str, Any]

# The parameters of some functions after the first, with their defaults.
_PARAMETERS: dict[str, dict[str, Any]] = {
    "cat": {"dim": 0},
    "chunk": {"chunks": None, "dim": 0},
    "clamp": {"min": None, "max": None},
    "dropout": {"p": 0.5, "training": True, "inplace": False},
    "gelu": {"approximate": "none"},
    "layer_norm": {"normalized_shape": None, "weight": None, "bias": None, "eps": 1e-5},
    "linear": {"weight": None, "bias": None},
    "mean": {"dim": None, "keepdim": False},
    "relu": {"inplace": False},
    "rms_norm": {"normalized_shape": None, "weight": None, "eps": None},
    "silu": {"inplace": False},
    "unsqueeze": {"dim": None},
}


class Term(tuple):  # type: ignore[type-arg]
    """The name of a step, followed by its arguments."""

    def parts(self) -> Iterator[Term]:
        """This term, and all that are inside it."""
        yield self
        for argument in self[1:]:
            if isinstance(argument, Term):
                yield from argument.parts()


def term_of(value: Any) -> Any:
    if isinstance(value, Symbol):
        return value.term
    if isinstance(value, slice):
        return Term(("slice", *map(term_of, (value.start, value.stop, value.step))))
    if isinstance(value, (tuple, list)) and not isinstance(value, Term):
        return Term(("tuple", *map(term_of, value)))
    return value


def _spell(name: str, args: list[Any], keywords: dict[str, Any]) -> Any:
    """The term of a step whose arguments are terms."""
    for parameter, default in list(_PARAMETERS.get(name, {}).items())[len(args) - 1 :]:
        args.append(keywords.pop(parameter, default))
    if name == "to" and list(keywords) == ["dtype"]:
        args.append(keywords.pop("dtype"))
    if keywords:
        return Term((name, *args, *[Term(("keyword", *pair)) for pair in sorted(keywords.items())]))
    x, last = args[0], args[-1]
    widens = last is torch.float32 or (isinstance(last, Term) and last[0] == "dtype")
    if name in ("float", "type_as") or (name == "to" and len(args) == 2 and widens):
        return x
    if name == "square" or (name == "pow" and last in (2, 3)):
        return _spell("mul", [x] * (2 if name == "square" else int(last)), {})
    if name == "pow" and last == -0.5:
        return Term(("rsqrt", x))
    if name == "truediv" and isinstance(last, Term) and last[0] == "sqrt":
        return _spell("mul", [x, Term(("rsqrt", last[1]))], {})
    if name == "mean" and args[1] == ("tuple", -1):
        args[1] = -1
    if name in ("add", "mul"):
        nested = (arg[1:] if isinstance(arg, Term) and arg[0] == name else [arg] for arg in args)
        args = sorted(itertools.chain.from_iterable(nested), key=repr)
    return Term((name, *args))


def _step(name: str, reflected: bool = False) -> Callable[..., Symbol]:
    if reflected:
        return lambda self, other: self.derive(name, other, self)
    return lambda self, *others: self.derive(name, self, *others)


class Symbol:
    """Stands for a tensor, or for its shape or dtype. `run` is told of each step and each test."""

    def __init__(self, term: Term, run: Any = None) -> None:
        vars(self).update(term=term, run=run)

    def derive(self, name: str, *args: Any, **kwargs: Any) -> Symbol:
        keywords = {keyword: term_of(value) for keyword, value in kwargs.items()}
        term = _spell(name, list(map(term_of, args)), keywords)
        if self.run is not None:
            self.run.note(name, term)
        return Symbol(term, self.run)

    def __getattr__(self, name: str) -> Any:
        if name == "ndim" and self._has_rank(self.term):
            return self.run.rank
        if name in ("dtype", "shape", "ndim"):
            return self.derive(name, self)
        if name == "values" and self.term[0] == "max":
            return self[0]
        if not callable(getattr(torch.Tensor, name)):
            self._refuse()
        return lambda *args, **kwargs: self.derive(name, self, *args, **kwargs)

    def __bool__(self) -> bool:
        return bool(self.run.decide())

    def __iter__(self) -> Iterator[Symbol]:
        if self.term[0] == "shape" and self._has_rank(self.term[1]):
            return (self[place] for place in range(self.run.rank))
        if self.term[0] != "chunk":
            self._refuse()
        return (self[place] for place in range(self.term[2]))

    def _has_rank(self, term: Term) -> bool:
        """Whether the run knows the rank of its inputs, and `term` shares it."""
        steps = {part[0] for part in term.parts()}
        return bool(self.run and self.run.rank) and steps <= {"input", "mul", "sigmoid", "silu"}

    def _refuse(self, *args: Any) -> NoReturn:
        raise TypeError("a formula has no such step")

    __add__, __radd__, __mul__, __rmul__ = (
        _step(n, r) for n in ("add", "mul") for r in (False, True)
    )
    __sub__, __rsub__, __neg__, __pow__ = (
        _step("sub"),
        _step("sub", True),
        _step("neg"),
        _step("pow"),
    )
    __truediv__, __floordiv__, __getitem__ = _step("truediv"), _step("floordiv"), _step("getitem")
    __eq__, __ne__, __lt__, __gt__ = _step("eq"), _step("ne"), _step("lt"), _step("gt")  # type: ignore[assignment]
    # Python would else take `*=` for `*`.
    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ipow__ = __ifloordiv__ = _refuse
    __setattr__ = __setitem__ = _refuse


def given(place: int = 0) -> Symbol:
    """The function's input in this place, for writing a formula."""
    return Symbol(Term(("input", place)))


def unknown(name: str) -> Symbol:
    """Matches any one term or constant, and the same one wherever it stands."""
    return Symbol(Term(("unknown", name)))


def match(formula: Any, term: Any) -> Bindings | None:
    """What the unknowns of `formula` must be for it to equal `term`, if anything will do."""
    return next(_matches(term_of(formula), term, {}), None)


def _matches(formula: Any, term: Any, bound: Bindings) -> Iterator[Bindings]:
    if not isinstance(formula, Term):
        numbers = isinstance(formula, (int, float)) and isinstance(term, (int, float))
        if math.isclose(formula, term, rel_tol=1e-7) if numbers else formula == term:
            yield bound
    elif formula[0] == "unknown":
        if bound.get(formula[1], term) == term:
            yield {**bound, formula[1]: term}
    elif isinstance(term, Term) and (term[0], len(term)) == (formula[0], len(formula)):
        orders = itertools.permutations(term[1:]) if term[0] in ("add", "mul") else [term[1:]]
        for order in orders:
            yield from _all_match(formula[1:], order, bound)


def _all_match(formulas: Any, terms: Any, bound: Bindings) -> Iterator[Bindings]:
    if not formulas:
        yield bound
        return
    for more in _matches(formulas[0], terms[0], bound):
        yield from _all_match(formulas[1:], terms[1:], more)


def attribute_name(term: Any) -> str | None:
    """The name of the module's tensor that `term` is, if it is one."""
    return str(term[1]) if isinstance(term, Term) and term[0] == "attribute" else None
