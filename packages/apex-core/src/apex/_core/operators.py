"""Registers the custom operators through which torch.compile reaches our kernels."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import torch

from apex._core import compat


def define(
    name: str,
    schema: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    mutates: Sequence[str] = (),
) -> Any:
    """Register `torch.ops.apex.<name>` for any device and strides. Needs `compat.HAS_CUSTOM_OP`.

    Returns the definition, on which autograd can be registered.
    """

    def traced(*args: Any, **kwargs: Any) -> Any:
        compat.introduce_to_inductor(getattr(torch.ops.apex, name).default)
        return fake(*args, **kwargs)

    operator = torch.library.custom_op(f"apex::{name}", run, mutates_args=mutates, schema=schema)
    operator.register_fake(traced)
    return operator
