"""The custom operators through which torch.compile and dispatch modes reach a declared operator.

`torch.library.custom_op` is not used: its wrappers triple the host time of a call.
"""

from __future__ import annotations

import functools
from typing import Any, Callable, Sequence

import torch
from torch import Tensor

from apex._core import compat, modes
from apex._core.compat.state import in_forward_ad

# A schema's word for each annotation that a field of `Options` may have.
_SCHEMA_TYPES = {
    "bool": "bool",
    "int": "SymInt",
    "float": "float",
    "str": "str",
    "torch.dtype": "ScalarType",
    "tuple[int, ...]": "SymInt[]",
    "tuple[float, ...]": "float[]",
    "tuple[bool, ...]": "bool[]",
}
# A list in a schema holds neither dtypes nor None, so `needs` travel as places in this one.
_NEEDS = (None, torch.float32, torch.float16, torch.bfloat16, torch.float64)


@functools.lru_cache(maxsize=None)
def _library(namespace: str) -> Any:
    return torch.library.Library(namespace, "FRAGMENT")


def define_adapter(name: str, schema: str, run: Callable[..., Any]) -> Any:
    """Register `torch.ops.apex.<name>` as another spelling of what `run` calls, and return it.

    It has the shapes and the autograd of those calls. Before PyTorch 2.4 there is none.
    """
    if not compat.HAS_CUSTOM_OP:
        return None
    _library("apex").define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library("apex").impl(name, run, "CompositeImplicitAutograd")
    return getattr(torch.ops.apex, name)


def define_step(name: str, schema: str, step: Callable[..., None]) -> Callable[..., None]:
    """`step`, which writes to tensors in place, and which torch.compile calls as it is.

    The compiler sees it as `torch.ops.apex_kernels.<name>`, whose schema marks what is written.
    """
    if not compat.HAS_CUSTOM_OP:
        return step
    library = _library("apex_kernels")
    library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    library.impl(name, lambda *tensors: step(*tensors), "CompositeExplicitAutograd")
    defined = getattr(torch.ops.apex_kernels, name).default
    torch.library.register_fake(
        defined, lambda *tensors: compat.introduce_to_inductor(defined), lib=library
    )

    def call(*tensors: Tensor) -> None:
        due = compat.is_compiling() and modes.takes_kernels(tensors[0])
        if due and modes.compiles_custom_operators(tensors):
            with torch.no_grad():
                defined(*tensors)
        else:
            step(*tensors)

    return call


def define_check(name: str, arguments: str, check: Callable[..., Tensor]) -> Any:
    """`torch.ops.apex_kernels.<name>`: a copy of the first argument, once `check` has passed it.

    Before PyTorch 2.4 there is none.
    """
    if not compat.HAS_CUSTOM_OP:
        return None
    library = _library("apex_kernels")
    library.define(f"{name}{arguments} -> Tensor", tags=(torch.Tag.pt2_compliant_tag,))
    defined = getattr(torch.ops.apex_kernels, name).default

    def run(*args: Any) -> Tensor:
        return check(*args).clone(memory_format=torch.contiguous_format)

    def traced(tensor: Tensor, *args: Any) -> Tensor:
        compat.introduce_to_inductor(defined)
        return tensor.new_empty(tensor.shape)

    library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(defined, traced, lib=library)
    return defined


class CustomOperators:
    """`torch.ops.apex_kernels.<name>_forward` and `_backward`, which only core calls by name."""

    def __init__(self, operator: Any) -> None:
        self._operator = operator
        fields = [
            f"{_SCHEMA_TYPES[kind]}{'?' * optional} {name}"
            for name, (kind, optional) in operator.types.items()
        ]
        arguments = ", ".join(["Tensor[] tensors", "bool[] given", "int[] needs", *fields])
        self._schema = f"({arguments}) -> Tensor[]"
        self._forward = self._define("forward", self._run_forward, self._fake_forward)
        self._backward = self._define("backward", self._run_backward, self._fake_backward)
        torch.library.register_autograd(
            self._forward,
            self._differentiate,
            setup_context=self._save,
            lib=_library("apex_kernels"),
        )

    def forward(self, options: Any, needs: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
        """The outputs, of which the results are differentiable in the inputs that `needs` marks."""
        if in_forward_ad():
            return list(self._operator.reference_outputs(options, needs, inputs))
        return _unmarked(self._forward(*_arguments(options, needs, inputs)))

    def backward(self, options: Any, needs: Sequence[Any], tensors: Sequence[Any]) -> list[Any]:
        return _spread(self._backward(*_arguments(options, needs, tensors)), needs)

    def _define(self, direction: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
        name, library = f"{self._operator.name}_{direction}", _library("apex_kernels")
        library.define(name + self._schema, tags=(torch.Tag.pt2_compliant_tag,))
        defined = getattr(torch.ops.apex_kernels, name).default

        def traced(*args: Any) -> Any:
            compat.introduce_to_inductor(defined)
            return fake(*self._parse(*args))

        library.impl(name, lambda *args: run(*self._parse(*args)), "CompositeExplicitAutograd")
        torch.library.register_fake(defined, traced, lib=library)
        return defined

    def _parse(self, present: Any, given: Any, needs: Any, *fields: Any) -> tuple[Any, Any, Any]:
        options = self._operator.Options(*[tuple(f) if type(f) is list else f for f in fields])
        return options, tuple([_NEEDS[need] for need in needs]), _spread(present, given)

    def _run_forward(self, options: Any, needs: Any, inputs: list[Any]) -> list[Tensor]:
        if in_forward_ad():  # PyTorch would drop the tangents in silence.
            raise RuntimeError(
                f"this graph holds the kernels of {self._operator.name}, which have no "
                "forward-mode derivative; differentiate the function itself, or export it"
            )
        return _marked(self._operator.run_forward(options, needs, inputs), inputs[0])

    def _fake_forward(self, options: Any, needs: Any, inputs: list[Any]) -> list[Tensor]:
        if self._operator.shapes is not None:
            return _marked(self._operator.shapes(options, needs, *inputs), inputs[0])
        with torch.no_grad():
            return _marked(self._operator.reference_outputs(options, needs, inputs), inputs[0])

    def _run_backward(self, options: Any, needs: Any, tensors: list[Any]) -> list[Tensor]:
        operator = self._operator
        if operator.consumes:  # An operator may not write to its arguments.
            start = len(operator.differentiable(operator.results)) + len(needs)
            tensors[start:] = [
                None if extra is None else extra.clone() for extra in tensors[start:]
            ]
        gradients = operator.run_backward(options, needs, tensors)
        return _distinct([each for each, need in zip(gradients, needs) if need], tensors)

    def _fake_backward(self, options: Any, needs: Any, tensors: list[Any]) -> list[Tensor]:
        operator = self._operator
        if operator.reference_backward is not None:
            gradients = operator.reference_gradients(options, needs, *tensors)
            return _distinct([each for each, need in zip(gradients, needs) if need], tensors)
        inputs = tensors[len(operator.differentiable(operator.results)) :]
        return [tensor.new_empty(tensor.shape) for tensor, need in zip(inputs, needs) if need]

    def _save(self, ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
        operator = self._operator
        options, needs, tensors = self._parse(*inputs)
        possible = zip(operator.possible_needs(tensors), tensors)
        due = tuple([need if need and tensor.requires_grad else None for need, tensor in possible])
        # A traced graph holds the needs of its example, for which forward may have kept too little.
        ctx.unforeseen = any(now and not then for now, then in zip(due, needs))
        ctx.call, ctx.given = (options, due if ctx.unforeseen else needs), inputs[1]
        saved = tensors if ctx.unforeseen else operator.saved(options, tensors, _unmarked(output))
        ctx.save_for_backward(*saved)
        passed_on = [id(y) for y in operator.differentiable(output) if not _is_mark(y)]
        ctx.mark_non_differentiable(*[y for y in output if id(y) not in passed_on])
        ctx.set_materialize_grads(False)

    def _differentiate(self, ctx: Any, grads: list[Any]) -> tuple[Any, ...]:
        options, needs = ctx.call
        grads = self._operator.differentiable(grads)
        tensors = (*grads, *ctx.saved_tensors)
        if all(grad is None for grad in grads):
            gradients = [None] * len(needs)
        elif ctx.unforeseen:
            gradients = self._operator.input_gradients(options, needs, *tensors)
        elif modes.is_differentiated(tensors) or modes.obstacle(tensors):
            gradients = self._operator.reference_gradients(options, needs, *tensors)
        else:
            gradients = self.backward(options, needs, tensors)
        present = [gradient for gradient, given in zip(gradients, ctx.given) if given]
        # PyTorch takes an empty list for one of tensors, and wants one back.
        return (present, None, None, *[[] if field == () else None for field in options])


def _arguments(options: Any, needs: Sequence[Any], tensors: Sequence[Any]) -> list[Any]:
    return [
        [tensor for tensor in tensors if tensor is not None],
        [tensor is not None for tensor in tensors],
        [_NEEDS.index(need) for need in needs],
        *[list(field) if isinstance(field, tuple) else field for field in options],
    ]


def _spread(present: Sequence[Tensor], given: Sequence[Any]) -> list[Any]:
    remaining = list(present)
    return [remaining.pop(0) if there else None for there in given]


def _marked(outputs: Sequence[Any], like: Tensor) -> list[Tensor]:
    """An operator cannot return None, so an empty vector of bools marks its place."""
    return [like.new_empty(0, dtype=torch.bool) if t is None else t for t in outputs]


def _is_mark(tensor: Tensor) -> bool:
    return tensor.dtype is torch.bool and tensor.dim() == 1 and tensor.numel() == 0


def _unmarked(outputs: Sequence[Tensor]) -> list[Any]:
    return [None if _is_mark(tensor) else tensor for tensor in outputs]


def _distinct(tensors: list[Tensor], given: list[Any]) -> list[Tensor]:
    """Eager autograd takes one tensor as the gradient of two inputs, but a compiler does not."""
    return [
        t.clone() if any(t is u for u in (*given, *tensors[:at])) else t
        for at, t in enumerate(tensors)
    ]
