"""Registers the custom operators through which torch.compile reaches our kernels.

`torch.library.custom_op` is not used: its wrappers triple the host time of a call.
"""

from __future__ import annotations

import functools
from typing import Any, Callable, NamedTuple

import torch

from apex._core import compat


class Definition(NamedTuple):
    name: str

    def register_autograd(self, backward: Callable[..., Any], setup_context: Any) -> None:
        torch.library.register_autograd(
            self.name, backward, setup_context=setup_context, lib=_library()
        )


@functools.lru_cache(maxsize=None)
def _library() -> Any:
    return torch.library.Library("apex", "FRAGMENT")


def define(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Definition:
    """Register `torch.ops.apex.<name>` for any device and strides. Needs `compat.HAS_CUSTOM_OP`.

    `run` must return new tensors, and may write only those that `schema` marks.
    """

    def traced(*args: Any, **kwargs: Any) -> Any:
        compat.introduce_to_inductor(getattr(torch.ops.apex, name).default)
        return fake(*args, **kwargs)

    _library().define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library().impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"apex::{name}", traced, lib=_library())
    return Definition(f"apex::{name}")
