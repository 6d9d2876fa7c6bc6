"""Sorts the arguments of an old `step` by group and parameter."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

from torch import Tensor


class Row(NamedTuple):
    grad: Tensor
    param: Tensor
    # Receives the new weights, rounded.
    output: Tensor | None


def rows_by_group(
    groups: Sequence[dict[str, Any]], grads: Any, output_params: Any
) -> list[list[Row]]:
    """The parameters that have a gradient, in `grads` or else in `.grad`, each once."""
    result = []
    lists = _by_group("grads", grads, groups), _by_group("output_params", output_params, groups)
    for group, given, outputs in zip(groups, *lists):
        rows: dict[int, Row] = {}
        for param, grad, output in zip(group["params"], given, outputs):
            grad = param.grad if grad is None else grad
            # An empty output stands for none, and the parameter itself is written anyway.
            unused = output is None or not output.numel() or output.data_ptr() == param.data_ptr()
            if grad is not None:
                rows.setdefault(id(param), Row(grad, param, None if unused else output))
        result.append(list(rows.values()))
    return result


def _by_group(name: str, value: Any, groups: Sequence[dict[str, Any]]) -> list[list[Any]]:
    sizes = [len(group["params"]) for group in groups]
    if value is None:
        return [[None] * size for size in sizes]
    entries = list(value)
    flat = all(entry is None or isinstance(entry, Tensor) for entry in entries)
    lists = [entries] if flat else list(map(list, entries))
    if list(map(len, lists)) != sizes:
        raise ValueError(
            f"{name} must have a list for each group, of {sizes} tensors, "
            f"got {list(map(len, lists))}"
        )
    return lists
