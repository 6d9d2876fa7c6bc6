from __future__ import annotations

from typing import Any

from apex._core.errors import KernelUnavailable


class Forward:
    def __init__(self, *_: Any) -> None:
        raise KernelUnavailable("the delta rule has no kernel for these inputs", expected=True)


Backward = Forward
