"""Lets attention skip the keys outside a sliding window, which a mask would only hide.

A mask that is known to be a plain window is *marked* with its width. An attention call with such a
mask is made as a causal one without a mask, and flash attention is told of the window.
"""

from __future__ import annotations

import ast
import contextlib
import inspect
from typing import Any, Callable

import torch
from torch import Tensor
from torch.nn import functional

from apex._core import modes
from apex._core.compat import attention
from apex._core.compat.tensors import version_of
from apex._core.swap import Unproven, is_plain
from apex._models import source

_INTERFACE = "transformers.integrations.sdpa_attention"


def measure(mask: Tensor) -> int:
    """How many keys each query sees, up to its own, or 0 for any other mask. Waits for the GPU."""
    if mask.dtype is not torch.bool or mask.dim() != 4 or mask.shape[2] != mask.shape[3]:
        return 0
    width = int(mask[0, 0, -1].sum())
    window = torch.ones_like(mask[0, 0]).tril_().triu_(1 - width)
    return width if torch.equal(mask, window.expand_as(mask)) else 0


def marked(mask: Tensor, width: int) -> Tensor:
    if width:
        vars(mask)["_apex_window"] = (width, id(mask), version_of(mask))
    return mask


def width_of(mask: Any) -> int:
    """That of a marked mask that has not been copied or written to since, or else 0."""
    mark = getattr(mask, "_apex_window", None)
    return int(mark[0]) if mark and mark[1:] == (id(mask), version_of(mask)) else 0


class _Queries:
    """Stands for the queries. All that can be done with them is causal attention."""

    def __init__(self, q: Tensor, width: int) -> None:
        self.shape, self._q, self._width = q.shape, q, width

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not functional.scaled_dot_product_attention:
            raise Unproven
        return cls._attend(*args, **(kwargs or {}))

    def _attend(
        self,
        k: Tensor,
        v: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        tensors = self._q, k, v
        if attn_mask is not None or dropout_p or not is_causal or not modes.is_plain_eager(tensors):
            raise Unproven
        if modes.autocast_dtype(k) not in (None, k.dtype):
            raise Unproven
        if not attention.takes_window(*tensors, enable_gqa):
            raise Unproven
        return attention.attend_in_window(*tensors, self._width, scale)


def _is_unpatched(interface: Any) -> bool:
    """Anyone else's attention may use the mask in a way of its own."""
    is_pytorchs = inspect.isbuiltin(functional.scaled_dot_product_attention)
    return is_pytorchs and source.is_from(interface, _INTERFACE)


def attend(interface: Callable[..., Any], module: Any, *tensors: Any, **options: Any) -> Any:
    q, k, v, mask = tensors
    width = width_of(mask)
    fits = width and is_plain(q) and is_plain(k) and mask.shape[2:] == (q.shape[2], k.shape[2])
    if fits and _is_unpatched(interface):
        # Any other use of the queries raises one of these.
        with contextlib.suppress(Unproven, AttributeError, TypeError):
            return interface(module, _Queries(q, width), k, v, None, **options)
    return interface(module, *tensors, **options)


def has_window(module: Any) -> bool:
    """This decides only whether it is worth looking at the module's masks."""
    of_config = getattr(getattr(module, "config", None), "sliding_window", None)
    width = getattr(module, "sliding_window", of_config)
    return type(width) is int and width > 0 and getattr(module, "is_causal", False) is True


def rewrite(definition: ast.FunctionDef) -> bool:
    changed = False
    for call in list(ast.walk(definition)):
        if isinstance(call, ast.Call) and not any(isinstance(a, ast.Starred) for a in call.args):
            bare = ast.Call(call.func, call.args, [])
            if source.match("attention_interface(self, Q, K, V, MASK)", bare):
                call.func, call.args = source.fill("_apex_attend", call), [call.func, *call.args]
                changed = True
    return changed


HELPERS = {"_apex_attend": attend}
