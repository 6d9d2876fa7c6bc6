"""An operator states its checks, its reference and its launches. Its every mode follows from those.

`docs/architecture.md` has an example, and the table of what runs when.
"""

from __future__ import annotations

from typing import Any, Callable, Iterable, Sequence

import torch
from torch import Tensor

from apex._core import compat, launches, modes
from apex._core.compat import state
from apex._core.custom_operators import CustomOperators
from apex._core.dispatch import CALLS, report_fallback
from apex._core.errors import KernelUnavailable
from apex._core.functions import eager_function
from apex._core.launches import Launch
from apex._core.options import field_types, plain

# For each input, the dtype of the gradient that is due to it, or None.
Needs = Sequence[Any]
# Any of them may be None, but for an operator's first input.
Tensors = Sequence[Any]


class Operator:
    """A differentiable operator. Call it as `operator(options, *inputs)`.

    It returns its result, or a tuple if it has several. Its *outputs* are its results, and then
    its *extras*, which forward makes for backward alone. No output may be an input, or a view.

    `Options`       A NamedTuple of all that is not a tensor. A plain tuple may stand for one.
    `inputs`        Their names. The last may be `*name`, for any number.
    `results`       Their names.
    `constants`     The inputs that get no gradient, and the results that pass none on.
    `first_only`    The inputs that reach only the first result, and get no gradient without it.
    `check`         `(options, *inputs) -> options`. Reads metadata only. It raises, or returns the
                    options with defaults and dtypes settled, which is how all below get them.
    `reference`     `(options, *inputs) -> result or results`, in differentiable PyTorch.
    `extras`        `(options, needs, *inputs) -> extras`, in PyTorch.
    `forward`       `(options, needs, *inputs)`. Loads kernels and fixes the grid, or raises
                    `KernelUnavailable`. It keeps no tensor or address, since it serves all inputs
                    of the same shapes, strides and dtypes. Its `run(*inputs)` returns the outputs,
                    with the strides that `reference` and `extras` give them. An extra may be None
                    if `needs` does not call for it.
    `backward`      `(options, needs, *grads, *saved)`, likewise. There is a gradient for each
                    result that is not a constant; of several, some may be None. Its
                    `run(*grads, *saved)` returns each input's gradient, or None if not needed.
                    The outputs among `saved` begin on a 16-byte boundary.
    `saves`         `(options, inputs, outputs) -> saved`. By default, the inputs and the extras.
    `reference_backward`  `(options, needs, *grads, *saved) -> gradients`, in differentiable
                    PyTorch. Needed only if `saved` does not begin with the inputs, or if
                    `backward` makes gradients that are not contiguous.
    `shapes`        `(options, needs, *inputs) -> outputs`, all empty. It tells a compiler of them,
                    in place of a reference whose loops would fix the sizes.
    `examples`      `(sample) -> (options, *inputs), ...`, for the doctor and the shared test.
    `inline`        torch.compile gets the reference, to fuse with its neighbours.
    `products`      It holds matrix products. Autocast is then off inside, and a dispatch mode
                    gets the reference, whose products it may count or keep.
    `anywhere`      `(options) -> bool`. Whether to launch on other devices and in fp64 too, which
                    launches that are made of PyTorch calls and `Operation`s can do. Such a call
                    is never inlined.
    `consumes`      `backward` overwrites the extras. A second backward gets None for each.
    """

    def __init__(
        self,
        name: str,
        Options: Any,
        *,
        inputs: str,
        results: str,
        constants: str = "",
        first_only: str = "",
        check: Callable[..., Any],
        reference: Callable[..., Any],
        extras: Callable[..., Tensors] | None = None,
        forward: Callable[..., Any],
        backward: Callable[..., Any],
        saves: Callable[[Any, Tensors, Tensors], Tensors] | None = None,
        reference_backward: Callable[..., Tensors] | None = None,
        shapes: Callable[..., Tensors] | None = None,
        examples: Callable[[Any], Iterable[tuple[Any, ...]]],
        inline: bool = False,
        products: bool = False,
        anywhere: Callable[[Any], bool] | None = None,
        consumes: bool = False,
    ) -> None:
        self.name, self.Options, self.examples = name, Options, examples
        self.types = field_types(Options)
        self.inputs, self.results = tuple(inputs.split()), tuple(results.split())
        self.constants, self.count = tuple(constants.split()), len(self.results)
        self.first_only = [self.inputs.index(name) for name in first_only.split()]
        self.check, self.reference, self.extras = check, reference, extras
        self.Forward, self.Backward = forward, backward
        self.saves, self.reference_backward = saves, reference_backward
        self.shapes = shapes
        self.inline, self.products = inline, products
        self.anywhere, self.consumes = anywhere, consumes
        self.calls, self.backward_calls = CALLS[name], CALLS[f"{name}_backward"]
        self.custom: Any = CustomOperators(self) if compat.HAS_CUSTOM_OP else None
        self.apply = compat.bare_apply(eager_function(self))

    def __call__(self, options: Any, *inputs: Any) -> Any:
        launch = None if state.is_compiling() else launches.find(self, options, inputs)
        if launch is None:
            return self._first_call(options, inputs)
        self.calls.kernel += 1
        if launch.recorded:
            found = self.apply(launch, *inputs)
            return (found, *launch.absent) if launch.absent else found
        outputs = launch.run(*inputs)
        return outputs[0] if self.count == 1 else tuple(outputs[: self.count])

    def _first_call(self, given: Any, inputs: Tensors) -> Any:
        options = self.checked(given, inputs)
        needs = self.needs(inputs) if torch.is_grad_enabled() else (None,) * len(inputs)
        if self._is_watched(options, inputs):
            outputs = self.custom.forward(options, needs, inputs)
        else:
            launch, inputs = self._launch(self, given, options, needs, inputs, False)
            if launch is None:
                return self._without_autocast(self.reference, inputs[0], options, *inputs)
            if launch.recorded:
                found = self.apply(launch, *inputs)
                return (found, *launch.absent) if launch.absent else found
            outputs = launch.run(*inputs)
        return self.returned(outputs)

    def checked(self, options: Any, inputs: Tensors) -> Any:
        """The settled options of a call that is valid."""
        if state.is_compiling() or not state.tracing_state():
            return self.check(self.Options(*options), *inputs)
        with state.tracing_paused():
            return self.check(self.Options(*options), *inputs)

    def needs(self, inputs: Tensors) -> tuple[Any, ...]:
        """Refuses a constant that expects a gradient, which would never come."""
        needs = tuple([t.dtype if t is not None and t.requires_grad else None for t in inputs])
        for name, need in zip(self.inputs, needs):
            if need is not None and name in self.constants:
                raise RuntimeError(f"{name} requires a gradient, but gets none here; detach it")
        return needs

    def possible_needs(self, inputs: Tensors) -> tuple[Any, ...]:
        """`needs`, if every input that can get a gradient required one."""
        return tuple(
            [None if t is None or self.is_constant(at) else t.dtype for at, t in enumerate(inputs)]
        )

    def saved(self, options: Any, inputs: Tensors, outputs: Tensors) -> Tensors:
        if self.saves is None:
            return (*inputs, *outputs[len(self.results) :])
        return self.saves(options, inputs, outputs)

    def forward(self, options: Any, needs: Needs, inputs: Tensors) -> Tensors:
        """The outputs of a valid call with settled options, outside autograd."""
        if torch.is_grad_enabled():
            inputs = [None if tensor is None else tensor.detach() for tensor in inputs]
        return self.outputs(options, needs, inputs)

    def outputs(self, options: Any, needs: Needs, inputs: Tensors) -> Tensors:
        """The same with nothing detached, so that a graph that is being compiled stays whole."""
        if self._is_watched(options, inputs):
            return self.custom.forward(options, needs, inputs)  # type: ignore[no-any-return]
        return self.run_forward(options, needs, inputs)

    def backward(self, options: Any, needs: Needs, tensors: Tensors, owner: Any = None) -> Tensors:
        """The inputs' gradients, from the results' gradients and then what forward saved."""
        if state.is_compiling():
            # Dynamo cannot follow autograd through the reference, so it gets the operator anywhere.
            derived = self.reference_backward is None and self.custom is not None
            watched = derived or self._is_watched(options, self._saved_first(tensors))
        elif modes.is_differentiated(tensors):
            return self.reference_gradients(options, needs, *tensors)
        else:
            watched = self._is_watched(options, tensors)
        if watched:
            return self.custom.backward(options, needs, tensors)  # type: ignore[no-any-return]
        return self.run_backward(options, needs, tensors, owner)

    def run_forward(self, options: Any, needs: Needs, inputs: Tensors) -> Tensors:
        """`forward` by the launch or the reference, as inside the custom operator."""
        launch, inputs = self._launch(self, (options, needs), options, needs, inputs, False)
        if launch is None:
            return self.reference_outputs(options, needs, inputs)
        return launch.run(*inputs)

    def run_backward(
        self, options: Any, needs: Needs, given: Tensors, owner: Any = None
    ) -> Tensors:
        """The same for `backward`. The launch is kept under `owner`, if there is one."""
        owner, key = (self.backward_calls, (options, needs)) if owner is None else (owner, None)
        launch, tensors = self._launch(owner, key, options, needs, given, True)
        if launch is None:
            return self.reference_gradients(options, needs, *tensors)
        return launch.run(*tensors)

    def _saved_first(self, tensors: Tensors) -> Tensors:
        """In a Function's backward, Dynamo 2.6 forbids asking whether a gradient `is_cuda`."""
        count = len(self.differentiable(self.results))
        return (*tensors[count:], *tensors[:count])

    def _is_watched(self, options: Any, tensors: Tensors) -> bool:
        """Whether a compiler or a dispatch mode is to see this call as one custom operator."""
        if self.custom is None:
            return False
        due = modes.takes_kernels(_first(tensors))
        if state.is_compiling():
            insists = self.anywhere is not None and self.anywhere(options)
            due = insists or (due and not self.inline)
            return due and modes.compiles_custom_operators(tensors)
        watched = due and not self.products and state.in_dispatch_mode()
        return watched and modes.obstacle(tensors) is None

    def _launch(
        self, owner: Any, key: Any, options: Any, needs: Needs, tensors: Tensors, backward: bool
    ) -> tuple[Launch | None, Tensors]:
        """A launch and the tensors to give it. Without a launch, the reference is to run."""
        if state.is_compiling():
            return None, tensors
        first = _first(tensors)
        due = modes.takes_kernels(first)
        launch = launches.find(owner, key, tensors)
        if launch is None and (due or (self.anywhere is not None and self.anywhere(options))):
            try:
                tensors = modes.in_memory(tensors)
                options = self.Options(*plain(self.types, options)) if due else options
                run = (self.Backward if backward else self.Forward)(options, needs, *tensors).run
            except KernelUnavailable as error:
                if due:
                    report_fallback(self.name + "_backward" * backward, error)
            else:
                run = launches.without_autocast(run, first) if self.products else run
                if backward and due:  # Inputs may lie anywhere, and every launch expects that.
                    start = len(self.differentiable(self.results)) + len(needs) * (not self.saves)
                    run = launches.aligning(run, start, tensors)
                launch = Launch(options, needs, run)
                if due:
                    launches.add(owner, key, tensors, launch)
        calls = self.backward_calls if backward else self.calls
        if due and launch is not None:
            calls.kernel += 1
        else:
            calls.pytorch += 1
        return launch, tensors

    def _without_autocast(self, function: Callable[..., Any], first: Tensor, *args: Any) -> Any:
        if not self.products or modes.autocast_dtype(first) is None:
            return function(*args)
        with torch.autocast(first.device.type, enabled=False):
            return function(*args)

    def reference_outputs(self, options: Any, needs: Needs, inputs: Tensors) -> Tensors:
        """What `Forward.run` returns, in PyTorch."""
        found = self._without_autocast(self.reference, inputs[0], options, *inputs)
        results = (found,) if len(self.results) == 1 else found
        if self.extras is None:
            return results
        return (*results, *self._without_autocast(self.extras, inputs[0], options, needs, *inputs))

    def reference_gradients(self, options: Any, needs: Needs, *tensors: Any) -> Tensors:
        """What `Backward.run` returns, in PyTorch that can be differentiated further."""
        function = self.reference_backward or self._through_reference
        gradients: Tensors = self._without_autocast(
            function, _first(self._saved_first(tensors)), options, needs, *tensors
        )
        return gradients

    def input_gradients(self, options: Any, needs: Needs, *tensors: Any) -> Tensors:
        """The same from the results' gradients and then the inputs, whatever `saves` says."""
        gradients: Tensors = self._without_autocast(
            self._through_reference, _first(tensors), options, needs, *tensors
        )
        return gradients

    def _through_reference(self, options: Any, needs: Needs, *tensors: Any) -> Tensors:
        count = len(self.differentiable(self.results))
        grads, inputs = tensors[:count], tensors[count : count + len(needs)]
        further = torch.is_grad_enabled()
        with torch.enable_grad(), state.autograd_restored():
            inputs = tuple(_alias(t, further) if need else t for t, need in zip(inputs, needs))
            found = self.reference(options, *inputs)
            results = self.differentiable((found,) if len(self.results) == 1 else found)
            pairs = [(y, dy) for y, dy in zip(results, grads) if dy is not None and y.requires_grad]
            leaves = [tensor for tensor, need in zip(inputs, needs) if need]
            ys, dys = zip(*pairs) if pairs else ((), ())
            found = torch.autograd.grad(ys, leaves, dys, create_graph=further, allow_unused=True)
        gradients = (torch.zeros_like(t) if g is None else g for t, g in zip(leaves, found))
        return [next(gradients).contiguous() if need else None for need in needs]

    def returned(self, outputs: Tensors) -> Any:
        """What a call returns of these outputs."""
        return outputs[0] if len(self.results) == 1 else tuple(outputs[: len(self.results)])

    def is_constant(self, place: int) -> bool:
        """Whether the input in this place gets no gradient."""
        return place < len(self.inputs) and self.inputs[place] in self.constants

    def differentiable(self, outputs: Tensors) -> Tensors:
        """Of one value for each output, those of the results that pass a gradient on."""
        return [value for name, value in zip(self.results, outputs) if name not in self.constants]


def _first(tensors: Tensors) -> Tensor:
    for tensor in tensors:
        if tensor is not None:
            return tensor  # type: ignore[no-any-return]
    raise AssertionError("a call has at least one tensor")


def _alias(tensor: Tensor, further: bool) -> Tensor:
    """An alias keeps one input's gradient from including a path through another input."""
    if tensor.requires_grad and (further or state.in_function_transform() or state.in_forward_ad()):
        return tensor.view_as(tensor)
    return tensor.detach().requires_grad_()
