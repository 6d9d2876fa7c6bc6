"""Runs code on tensors without values, one of whose sizes is a symbol. Needs PyTorch 2.8."""

from __future__ import annotations

import contextlib
import logging
from typing import Any, Callable, Iterator, Sequence

import torch
from torch import Tensor

from apex._core.compat.names import Private

_FAKE_MODE = Private("torch._subclasses.fake_tensor:FakeTensorMode", since=(2, 8))
_DISPATCH_MODE = Private("torch.utils._python_dispatch:TorchDispatchMode", since=(2, 8))
# Some of PyTorch's composite operators, as they are written in C++, would fix the symbol.
_IN_PYTHON = Private("torch._dispatch.python:enable_python_dispatcher", since=(2, 8))
_SCHEMA = Private("torch:ops.aten.add.Tensor._schema", since=(2, 8))
HAS_SYMBOLS = _FAKE_MODE.expected


class Symbolic:
    """`count` stands for any size from 2 up."""

    def __init__(self, hint: int) -> None:
        from torch.fx.experimental import symbolic_shapes as shapes

        self._facts = shapes.ShapeEnv()
        self._mode = _FAKE_MODE.get()(shape_env=self._facts, allow_non_fake_inputs=True)
        self._dynamic: Any = shapes.StatelessSymbolicContext([shapes.DimDynamic.DYNAMIC])
        self.count = self.another(hint)
        # Without a GPU, the first thread to enter lends PyTorch an object for good.
        with self._mode:
            pass

    def another(self, hint: int) -> Any:
        """A size of the same kind, which is independent of the others."""
        sample = torch.empty(hint, device="meta")
        return self._mode.from_tensor(sample, symbolic_context=self._dynamic).shape[0]

    def empty(self, shape: Sequence[Any], like: Tensor) -> Tensor:
        with self._mode:
            return torch.empty(shape, dtype=like.dtype, device=like.device)

    def tests(self) -> list[str]:
        """What the code has asked about such a size, and has taken a branch on."""
        return [str(guard.expr) for guard in self._facts.guards]

    @contextlib.contextmanager
    def running(self, step: Callable[..., Any]) -> Iterator[None]:
        """Each operator goes through `step(operator, args, kwargs)`, and touches no memory."""

        class Steps(_DISPATCH_MODE.get()):  # type: ignore[misc]
            @classmethod
            def _should_skip_dynamo(cls) -> bool:
                return False  # Skipping it would import it, which takes seconds.

            def __torch_dispatch__(
                self, op: Any, types: Any, args: Any = (), kwargs: Any = None
            ) -> Any:
                return step(op, args, kwargs or {})

        log = logging.getLogger(type(self._mode).__module__)  # It logs what it then raises.
        was_disabled, log.disabled = log.disabled, True
        try:
            with _IN_PYTHON.get()(), self._mode, Steps():
                yield
        finally:
            log.disabled = was_disabled


def is_symbol(value: Any) -> bool:
    return isinstance(value, (torch.SymInt, torch.SymFloat)) and not value.node.expr.is_number


def formula_of(size: Any) -> Any:
    """A size in a form that can be compared without taking a branch."""
    return size.node.expr if isinstance(size, torch.SymInt) else size


def arguments_of(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """All arguments of a call by their names."""
    defaults = {each.name: each.default_value for each in operator._schema.arguments}
    return {**defaults, **dict(zip(defaults, args)), **kwargs}


def writes(operator: Any) -> bool:
    return bool(operator._schema.is_mutable)
