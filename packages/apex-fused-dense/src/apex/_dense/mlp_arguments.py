"""Translates between Apex's order of an MLP's tensors (weights, then biases) and a chain's."""

from __future__ import annotations

from typing import Sequence, TypeVar

from apex._dense.settings import NONE, RELU, SIGMOID, Settings

Item = TypeVar("Item")


def chain_settings(bias: int, activation: int, count: int) -> Settings:
    """For `count` tensors: the input, the weights, and the biases if there are any."""
    if bias not in (0, 1):
        raise RuntimeError(f"bias must be 0 or 1, got {bias!r}")
    if activation not in (NONE, RELU, SIGMOID):
        raise RuntimeError(
            f"activation must be 0 (none), 1 (relu) or 2 (sigmoid), got {activation!r}"
        )
    each = 2 if bias else 1
    if count < 2 or (count - 1) % each:
        biases = ", then as many biases" if bias else ""
        raise RuntimeError(
            f"an MLP takes its input, then one or more weights{biases}; got {count} tensors"
        )
    return Settings((int(activation),) * ((count - 1) // each))


def by_layer(items: Sequence[Item], bias: int, absent: Item) -> list[Item]:
    """Put each layer's bias, or `absent`, after its weight."""
    layers = len(items) // 2 if bias else len(items)
    biases = items[layers:] if bias else [absent] * layers
    return [item for pair in zip(items, biases) for item in pair]


def by_kind(grads: Sequence[Item], bias: int) -> list[Item]:
    """The gradients of the input and of a chain's parameters, in Apex's order."""
    return [grads[0], *grads[1::2], *(grads[2::2] if bias else ())]
