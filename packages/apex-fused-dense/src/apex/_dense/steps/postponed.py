"""Lets checkpointing skip a block's last product, whose result backward does not read.

PyTorch ends a recomputation as soon as the last tensor has been saved. Its own operators save
before they compute, but a Function saves afterwards. So a recomputed block returns its result
unwritten, autograd saves, and the product runs only if that has not ended the pass.
"""

from __future__ import annotations

import threading
from typing import Any, Callable

import torch
from torch import Tensor


class _Waiting(threading.local):
    products: list[Callable[[], Any]] | None = None  # A list while a block may add to it.


waiting = _Waiting()


def call(operator: Any, options: Any, x: Tensor, *parameters: Any) -> Any:
    """`operator(options, x, *parameters)`, for a call that `modes.is_recomputing`."""
    products = waiting.products = []
    try:
        y = operator(options, x, *parameters)
    finally:
        waiting.products = None
    for product in products:
        with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
            product()
    return y
