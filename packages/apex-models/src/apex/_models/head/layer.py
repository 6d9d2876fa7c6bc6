"""Finds a model's head, and has it give lazy logits during one call of the model."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional

from apex._core import compat, modes
from apex._fuse import swap
from apex._fuse.parts.linear import dense_of, in_dtype
from apex._fuse.rule import Unproven
from apex._models.head.lazy_logits import Head
from apex._models.libraries import fsdp, peft
from apex._models.tower.packing.padded import Padded


def _path(module: nn.Module, head: nn.Module) -> list[nn.Module]:
    """The modules from a child of `module` down to `head`, which is usually the last one."""
    for child in reversed(list(module.children())):
        below = [] if child is head else _path(child, head)
        if below or child is head:
            return [child, *below]
    return []


def _is_plain(head: Any) -> bool:
    return isinstance(head, nn.Linear) and swap.class_forward(head) is nn.Linear.forward


def find(model: Any) -> tuple[Any, list[nn.Module]]:
    """The head, and the modules around it that FSDP2 shards. Both may change after the swap."""
    head = model.get_output_embeddings()
    if not (_is_plain(head) or peft.wraps_linear(head)):
        kind = type(head)
        raise Unproven(f"its head is a {kind.__module__}.{kind.__name__}, not a plain Linear")
    if not all(swap.is_bare(part) or compat.call_is_observed(part) for part in head.modules()):
        raise Unproven("its head is excluded")
    observed = list(filter(compat.call_is_observed, _path(model, head)))
    inside = (compat.call_is_observed(part) for part in head.modules() if part is not head)
    if "forward" in vars(head) or any(inside) or not all(map(fsdp.is_sharded, observed)):
        raise Unproven("its head has a hook, which may move the weight or read the logits")
    return head, observed


@contextlib.contextmanager
def lazy(layer: Any, sharded: list[nn.Module]) -> Iterator[list[Head]]:
    """Gives the list of the layer's calls whose logits are lazy."""
    heads: list[Head] = []
    records = torch.is_grad_enabled()

    def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        tensors = [t for t in (input, weight, bias) if t is not None]
        if modes.is_traced() or torch.is_grad_enabled() != records or not _are_plain(tensors):
            return functional.linear(input, weight, bias)
        heads.append(Head(input, weight, bias, sharded))
        return heads[-1].logits()

    def forward(input: Tensor) -> Any:
        if _is_plain(layer):
            return linear(input, layer.weight, layer.bias)
        del vars(layer)["forward"]
        try:
            dense = dense_of(layer, input.dtype, modes.autocast_dtype(input), False)
            if dense is not None and dense.a is not None and not dense.transposed:
                return in_dtype(linear(*_as_one_product(input, dense)), dense.result)
            with _Products(linear, layer.weight.shape):
                return layer.forward(input)
        finally:
            vars(layer)["forward"] = forward

    vars(layer)["forward"] = forward
    try:
        yield heads
    finally:
        vars(layer).pop("forward", None)
        forward = None  # type: ignore[assignment]  # It refers to itself, and so would keep `heads`.


def _as_one_product(x: Tensor, layer: Any) -> tuple[Any, ...]:
    """A LoRA layer is a linear one whose input has the adapter's few values too."""
    dtype = layer.compute

    def widened(x: Tensor) -> Tensor:
        low = functional.linear(functional.dropout(x.to(dtype), layer.dropout), layer.a.to(dtype))
        return torch.cat((x.to(dtype), low * layer.scale), -1)

    weight = torch.cat((layer.weight.to(dtype), layer.b.to(dtype)), 1)
    return x.map(widened) if isinstance(x, Padded) else widened(x), weight, layer.bias


class _Products(getattr(torch.overrides, "TorchFunctionMode", object)):  # type: ignore[misc]
    """Hands the products with a weight of the head's shape to `linear`, whoever has made it."""

    def __init__(self, linear: Callable[..., Tensor], shape: torch.Size) -> None:
        super().__init__()
        self._linear, self._shape = linear, shape

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.linear:
            weight = args[1] if len(args) > 1 else kwargs["weight"]
            func = self._linear if weight.shape == self._shape else func
        return func(*args, **kwargs)


def _are_plain(tensors: list[Tensor]) -> bool:
    """Whether these make a valid call of a linear layer, which autograd alone follows."""
    x, weight = tensors[:2]
    plain = tensors[isinstance(x, Padded) :]
    if any(type(t) not in modes.PLAIN_TYPES for t in plain) or modes.obstacle(plain):
        return False
    if x.device != weight.device or x.device.type not in ("cuda", "cpu"):
        return False
    alike = modes.autocast_dtype(x) is not None or x.dtype is weight.dtype
    return alike and x.dim() > 1 and x.shape[-1] == weight.shape[1]
