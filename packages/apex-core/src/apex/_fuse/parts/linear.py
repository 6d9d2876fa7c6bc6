"""Recognizes the layers whose calls a rule may replace by its own products."""

from __future__ import annotations

import contextlib
import threading
from typing import Any, Iterator, NamedTuple, Sequence

import torch
from torch import Tensor, nn

from apex._core import compat
from apex._core.compat.state import in_function
from apex._core.modes import PLAIN_TYPES
from apex._fuse.proof.recognizer import Recognizer
from apex._fuse.proof.terms import Term, attribute_name, given, match, unknown
from apex._fuse.swap import fusion_of, is_bare, part_of

# The rules whose modules say what their calls would do, as a `Dense`.
LORA, FOUR_BITS = "LoRA", "four bits"
# The rule that marks a layer for FP8 products. Its `part` gives a weight that format.
FP8 = "FP8"
# Up to here bitsandbytes decodes inside its product, and so moves a ninth of the bytes.
_FEW_TOKENS = 64


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    transposed: bool  # The weight is [in, out], as in GPT-2.


class Dense(NamedTuple):
    """A call of a layer, with or without an adapter. The dense functions take the first six."""

    weight: Any  # A tensor, a `FourBitWeight`, or an `Fp8Weight` of either.
    bias: Tensor | None
    a: Tensor | None
    b: Tensor | None
    scale: float
    dropout: float
    transposed: bool
    compute: torch.dtype  # That of its products.
    result: torch.dtype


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


_names = Recognizer(_interpret)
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
        plain = type(weight) in PLAIN_TYPES and (bias is None or type(bias) in PLAIN_TYPES)
        if plain and "weight" not in others and "bias" not in others and weight.dim() == 2:  # type: ignore[union-attr]
            return None if compat.call_is_observed(module) else Linear(weight, bias, False)  # type: ignore[arg-type]
    if not isinstance(module, nn.Module) or not is_bare(module):
        return None
    return parameters_of(module)


def parameters_of(module: nn.Module) -> Linear | None:
    """Those that the layer's `forward` applies, whatever its hooks do."""
    names = _names(module)
    if names is None:
        return None
    weight_name, bias_name, width = names
    weight = getattr(module, weight_name, None)
    # A layer that had no bias may have been given one, which `_names` notices.
    bias = getattr(module, bias_name, False) if bias_name else None
    if type(weight) not in PLAIN_TYPES or not (bias is None or type(bias) in PLAIN_TYPES):
        return None
    if weight.dim() != 2 or width not in (None, weight.shape[1]):  # type: ignore[union-attr]
        return None
    return Linear(weight, bias, width is not None)  # type: ignore[arg-type]


class _Pause(threading.local):
    """While it is on, marked layers keep their ordinary products."""

    is_on = False

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        before, self.is_on = self.is_on, True
        try:
            yield
        finally:
            self.is_on = before


fp8_pause = _Pause()


def in_format(module: nn.Module, weight: Any) -> Any:
    """What the dense functions are to get for this layer's weight."""
    fusion = fusion_of(module)
    if fusion is None or FP8 not in fusion.offers or fp8_pause.is_on:
        return weight
    return fusion.offers[FP8].part(module, weight)


def formatted_linear_of(module: Any) -> Linear | None:
    """`linear_of`, with its weight `in_format`."""
    linear = linear_of(module)
    if linear is None or fusion_of(module) is None:
        return linear
    return Linear(in_format(module, linear.weight), *linear[1:])


def stored(weight: Any) -> Any:
    """The tensor or the `FourBitWeight` behind a weight that is `in_format`."""
    return weight if isinstance(weight, (Tensor, tuple)) else weight.stored


def has_rule(module: nn.Module, rule: str) -> bool:
    fusion = fusion_of(module)
    return fusion is not None and rule in fusion.offers


def is_dense(module: nn.Module) -> bool:
    """Whether it is a linear layer of any format, with or without an adapter."""
    return has_rule(module, LORA) or has_rule(module, FOUR_BITS) or is_linear(module)


def needs_no_backward() -> bool:
    """Gradients are also off in the first pass of reentrant checkpointing, which is repeated."""
    return not torch.is_grad_enabled() and (torch.is_inference_mode_enabled() or not in_function())


def has_few_tokens(x: Tensor) -> bool:
    """Whether this call is like a step of generation."""
    return needs_no_backward() and x.shape[:-1].numel() <= _FEW_TOKENS


def dense_of(module: Any, dtype: torch.dtype, cast: Any, few: bool) -> Dense | None:
    """What stands for a call on `dtype` under this autocast. `few` is from `has_few_tokens`."""
    fusion = fusion_of(module)
    if fusion is not None and (LORA in fusion.offers or FOUR_BITS in fusion.offers):
        return part_of(module, dtype, cast, few)  # type: ignore[no-any-return]
    linear = linear_of(module) if fusion is None else formatted_linear_of(module)
    if linear is None:
        return None
    dtype = cast if cast and dtype is not torch.float64 else dtype
    return Dense(linear.weight, linear.bias, None, None, 1.0, 0.0, linear.transposed, dtype, dtype)


def fit_one_node(layers: Sequence[Dense | None]) -> bool:
    first = layers[0]
    for layer in layers:
        if layer is None or layer.transposed or layer.compute is not first.compute:  # type: ignore[union-attr]
            return False
    return True


def in_dtype(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype is dtype else x.to(dtype)
