"""Connects a declared operator to autograd: in eager calls, and under Apex's Function classes."""

from __future__ import annotations

from typing import Any, Sequence

import torch

from apex._core import compat, launches, modes
from apex._core.compat import state
from apex._core.launches import Launch

_EXPORT_REMEDY = " To train, pass strict=False, or use the module or the plain function."


@state.constant_for_dynamo
def refuse_export(what: str, remedy: str = "") -> None:
    """Dynamo runs this as it is, and so does not hide the words."""
    raise RuntimeError(
        f"torch.export would drop the gradient of {what}. For inference, export under "
        f"torch.no_grad().{remedy}"
    )


def apply_across_ranks(function: Any, what: str, *args: Any) -> Any:
    """`function.apply(*args)`, for a backward that communicates, which no exported graph holds."""
    tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
    if modes.is_exporting() and modes.is_differentiated(tensors):
        refuse_export(what)
    return function.apply(*args)


def _describe(tensors: Sequence[Any]) -> list[Any]:
    return [None if t is None else (tuple(t.shape), t.dtype, t.device) for t in tensors]


def eager_function(operator: Any) -> Any:
    """The operator's autograd Function for eager calls. A profiler shows its name."""
    count, consumes = len(operator.results), operator.consumes
    saves = operator.saves or operator.saved
    constants = [at for at, name in enumerate(operator.results) if name in operator.constants]

    def forward(ctx: Any, launch: Launch, *inputs: Any) -> Any:
        outputs = launch.run(*inputs)
        ctx.launch = launch
        if consumes:
            saved, ctx.extras = inputs, outputs[count:]
        else:
            saved = saves(launch.options, inputs, outputs)
        ctx.save_for_backward(*saved)
        if launch.saved is None:
            launch.absent = (None,) * (count - 1) * all(y is None for y in outputs[1:count])
            launch.saved = _describe(saved)
        if count == 1 or launch.absent:
            return outputs[0]
        ctx.set_materialize_grads(False)
        if constants:
            ctx.mark_non_differentiable(
                *[outputs[at] for at in constants if outputs[at] is not None]
            )
        return tuple(outputs[:count])

    def backward(ctx: Any, *grads: Any) -> Any:
        made, saved = ctx.launch, ctx.saved_tensors
        grads += made.absent
        tensors = (*(operator.differentiable(grads) if constants else grads), *saved)
        if consumes:
            tensors, ctx.extras = (*tensors, *ctx.extras), (None,) * len(ctx.extras)
        launch = None if state.is_compiling() else launches.find(made, None, tensors)
        if launch is not None:
            operator.backward_calls.kernel += 1
            return (None, *launch.run(*tensors))
        if all(grad is None for grad in grads):
            return (None,) * (1 + len(made.needs))
        # Autograd has checked the gradients, but the `data` of a saved tensor may be another now.
        for found, expected in zip(_describe(saved), made.saved):
            if found != expected:
                raise RuntimeError(
                    f"a tensor that {operator.name} saved for backward had the shape, dtype and "
                    f"device {expected}, and now has {found}; change it only after backward"
                )
        gradients = list(operator.backward(made.options, made.needs, tensors, made))
        # No launch is kept for such a call. Zeros would let an optimizer decay an unused weight.
        for place in operator.first_only if grads[0] is None else ():
            gradients[place] = None
        return (None, *gradients)

    name = "Apex" + operator.name.title().replace("_", "")
    members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(name, (torch.autograd.Function,), members)


class PublicFunction(torch.autograd.Function):
    """The base of Apex's Function classes, whose methods call `record` and `differentiate`.

    `apply` calls the operator itself, and so works in every mode. Only Dynamo and other people's
    subclasses, which both need a real `ctx`, go through autograd's own `apply`.
    """

    @classmethod
    def apply(cls, *args: Any, **kwargs: Any) -> Any:
        if cls.__module__.startswith("apex."):
            return cls.forward(None, *args, **kwargs)
        return super().apply(*args, **kwargs)


def record(ctx: Any, operator: Any, options: Any, *inputs: Any) -> Any:
    """The forward of a `PublicFunction`."""
    if ctx is None:
        return operator(options, *inputs)
    options, needs = operator.checked(options, inputs), _needs(ctx, operator, inputs)
    if state.is_compiling():
        # Where Dynamo sees no gradient due, as under torch.func, it inlines this and never calls
        # backward, so nothing may be detached.
        outputs = list(operator.outputs(options, needs, inputs))
        # It can lose the gradient of an output that a no-op, such as `contiguous`, returned.
        outputs[0] = outputs[0].clone()
    else:
        outputs = list(operator.forward(options, needs, inputs))
        outputs[0] = outputs[0].detach()  # A view could not be changed in place.
    ctx.save_for_backward(*operator.saved(options, inputs, outputs))
    ctx.apex_call = (tuple(options), needs)
    return operator.returned(outputs)


def _needs(ctx: Any, operator: Any, inputs: Sequence[Any]) -> Any:
    """A subclass may pass on `weight + 1` or a cast, which do not show that a gradient is due."""
    needs = operator.needs(inputs)
    if state.is_compiling() and not compat.HAS_CUSTOM_OP:  # Such a Dynamo's `ctx` may not tell.
        return needs
    if sum(ctx.needs_input_grad) <= len([need for need in needs if need]):
        return needs
    return operator.possible_needs(inputs)


def differentiate(ctx: Any, operator: Any, *grads: Any) -> Sequence[Any]:
    """The gradient of each of the operator's inputs, from what `record` kept."""
    if modes.is_exporting():  # Strict export looks at backward if a gradient is due, and drops it.
        refuse_export(f"the autograd Function of {operator.name}", _EXPORT_REMEDY)
    options, needs = ctx.apex_call
    gradients = operator.backward(operator.Options(*options), needs, (*grads, *ctx.saved_tensors))
    return tuple(gradients)
