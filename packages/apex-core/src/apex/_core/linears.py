"""Recognizes the layers whose calls a swap may replace by its own products."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from apex._core import compat
from apex._core.equivalence import Recognizer
from apex._core.swap import swap_of
from apex._core.terms import Term, attribute_name, given, match, unknown

_PLAIN_TYPES = (Tensor, nn.Parameter)


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    transposed: bool  # The weight is [in, out], as in GPT-2.


_x, _weight, _bias = given(), unknown("weight"), unknown("bias")
_PLAIN = _x.derive("linear", _x, _weight, _bias)
_product = _x.derive("addmm", _bias, _x.view(-1, _x.size(-1)), _weight)
_TRANSPOSED = _product.view(_x.size()[:-1] + (unknown("width"),))  # noqa: RUF005


def _interpret(term: Term) -> tuple[str, str | None, int | None] | None:
    """The names of the weight and the bias, and the output's width if the weight is transposed."""
    found = match(_PLAIN, term) or match(_TRANSPOSED, term)
    weight = found and attribute_name(found["weight"])
    if not (found and weight) or (found["bias"] is not None and not attribute_name(found["bias"])):
        return None
    return weight, attribute_name(found["bias"]), found.get("width")


_recognize = Recognizer(_interpret)


def _names(module: nn.Module) -> tuple[str, str | None, int | None] | None:
    """A proof reads the weight, which would run a parametrization once more."""
    return None if is_parametrized(module) else _recognize(module)


# The usual layer is proven once, and not for each instance in each call.
_USUAL = (
    nn.Linear.forward
    if _names(nn.Linear(1, 1, device="meta")) == ("weight", "bias", None)
    else None
)


def is_linear(module: nn.Module) -> bool:
    return _names(module) is not None


def linear_of(module: Any) -> Linear | None:
    """The parameters of a layer whose call would apply them, and do nothing else."""
    if type(module) is nn.Linear and nn.Linear.forward is _USUAL:
        table, others = compat.parameter_table(module), vars(module)
        weight, bias = table.get("weight"), table.get("bias", False)
        plain = type(weight) in _PLAIN_TYPES and (bias is None or type(bias) in _PLAIN_TYPES)
        if plain and "weight" not in others and "bias" not in others and weight.dim() == 2:  # type: ignore[union-attr]
            return None if compat.call_is_observed(module) else Linear(weight, bias, False)  # type: ignore[arg-type]
    if not isinstance(module, nn.Module) or swap_of(module) or compat.call_is_observed(module):
        return None
    names = _names(module)
    if names is None:
        return None
    weight_name, bias_name, width = names
    weight = getattr(module, weight_name, None)
    # A layer that had no bias may have been given one, which `_names` notices.
    bias = getattr(module, bias_name, False) if bias_name else None
    if type(weight) not in _PLAIN_TYPES or not (bias is None or type(bias) in _PLAIN_TYPES):
        return None
    if weight.dim() != 2 or width not in (None, weight.shape[1]):  # type: ignore[union-attr]
        return None
    return Linear(weight, bias, width is not None)  # type: ignore[arg-type]
