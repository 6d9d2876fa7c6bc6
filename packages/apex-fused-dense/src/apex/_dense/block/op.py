"""The operators of all blocks. They differ in little but their names and examples."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable, NamedTuple, Sequence

from torch import Tensor

from apex._core import modes
from apex._core.declare import Needs, Operator
from apex._dense.activations import FROM_INPUT, GELU_ERF, GELU_TANH, NONE, RELU, SIGMOID, SILU
from apex._dense.block import passes
from apex._dense.block.layer import read_layers
from apex._dense.block.weights import FOUR_BIT, FP8, FP8_WITH_COPY, Operand
from apex._dense.checks import CASTABLE, check_input, describe
from apex._dense.four_bit import FourBitWeight
from apex._dense.steps import plain
from apex._dense.steps.planned import Routine


class Options(NamedTuple):
    """A block takes x, and then each layer's weight and its bias or None."""

    activations: tuple[int, ...]  # One for each layer of a chain, or that of the gate.
    casting: bool = False  # Parameters may have another dtype than x.
    gated: bool = False  # The layers are gate, up and down, or the first two packed into one.
    parallel: bool = False  # Three layers all read x, and each has a result.
    recompute: bool = False
    transposed: bool = False  # Weights are [in, out].
    # With a scale for each, a layer's bias is followed by its adapter's A and B, and by the mask
    # of its dropout, or None.
    scales: tuple[float, ...] = ()
    # Unless all weights are plain, the numbers that `weights.flatten` gives for each, whose
    # tensors then stand in the weight's place.
    formats: tuple[int, ...] = ()


ONE_LAYER = Options((NONE,))
TANH_PAIR = Options((GELU_TANH, NONE))


def require_of_layer(
    options: Options, x: Tensor, index: int, count: int, name: str, tensor: Any, *wanted: Any
) -> Any:
    """The shape of a tensor of layer `index`, which must have this shape and one of these dtypes.

    A size of None stands for any.
    """
    shape, dtypes = wanted
    coded = isinstance(tensor, FourBitWeight)  # Its own tensors are checked one by one.
    if coded or (
        isinstance(tensor, Tensor) and tensor.dtype in dtypes and tensor.device == x.device
    ):
        found = tensor.shape
        unlike = [size for size, given in zip(shape, found) if size is not None and size != given]
        if len(found) == len(shape) and not unlike:
            return found
    if options.gated:
        name = f"{'down' if index == count - 1 else ('gate', 'up')[index]}_{name}"
    elif count > 1:
        name, dot, part = name.partition(".")
        name += (
            (str(index + 1) if options.activations[0] in FROM_INPUT else f"_{index}") + dot + part
        )
    sizes = ", ".join(["n" if size is None else str(size) for size in shape])
    sizes += "," * (len(shape) == 1)
    raise RuntimeError(
        f"{name} must be {' or '.join(map(str, dtypes))} of shape ({sizes}) "
        f"on {x.device}, for an input of shape {tuple(x.shape)}; got {describe(tensor)}"
    )


def _requiring(*place: Any) -> Any:
    """PyTorch 2.1 cannot trace a `partial`."""
    return lambda *others: require_of_layer(*place, *others)


def check_adapter(require: Any, x: Tensor, a: Any, b: Any, rows: int, cols: int) -> None:
    dtypes = CASTABLE if x.dtype in CASTABLE else (x.dtype,)
    require("lora_b", b, (rows, require("lora_a", a, (None, cols), dtypes)[0]), dtypes)


def output_width(options: Options, x: Tensor, *parameters: Any) -> int:
    """Raises unless the arguments fit."""
    check_input("input", x)
    dtypes, width = CASTABLE if options.casting else (x.dtype,), x.shape[-1]
    layers = read_layers(options, [Operand(tensor, None) for tensor in parameters])
    for index, layer in enumerate(layers):
        require, rows = _requiring(options, x, index, len(layers)), None
        if options.parallel:
            width = x.shape[-1]
        elif options.gated and index == 1 and len(layers) == 3:
            rows, width = width, x.shape[-1]
        elif options.gated and index == 1:
            if width % 2:
                raise RuntimeError(
                    "without up_weight, gate_weight holds both layers, and must have an even "
                    f"number of rows; got {width}"
                )
            width = width // 2
        layer.weight.check(require, (width, rows) if options.transposed else (rows, width), dtypes)
        rows = layer.weight.rows()
        if layer.bias.value is not None:
            require("bias", layer.bias.value, (rows,), dtypes)
        if layer.adapter is not None:
            check_adapter(require, x, layer.adapter.a.value, layer.adapter.b.value, rows, width)
        width = rows
    return width


def check(options: Options, x: Tensor, *parameters: Any) -> Options:
    output_width(options, x, *parameters)
    return options


def _cast(options: Options, x: Tensor, parameters: Sequence[Any]) -> list[Any]:
    operands = [Operand(tensor, None) for tensor in parameters]
    for layer in read_layers(options, operands):
        for factor in layer.factors():
            factor.value = factor.value.to(x.dtype)
    return [x, *[operand.value for operand in operands]]


def _needs_own_backward(options: Options) -> bool:
    """Autograd would keep a hidden tensor or a decoded weight, and would round no gradient."""
    narrow = [kind for kind in options.formats if kind in (FOUR_BIT, FP8, FP8_WITH_COPY)]
    return options.recompute or len(narrow) > 0


def reference(options: Options, x: Tensor, *parameters: Any) -> Any:
    inputs = _cast(options, x, parameters)
    outputs = passes.forward(plain, options, (None,) * len(inputs), *inputs)
    return tuple(outputs[: passes.result_count(options)]) if options.parallel else outputs[0]


def extras(options: Options, needs: Needs, *inputs: Any) -> Sequence[Any]:
    return passes.forward(plain, options, needs, *inputs)[passes.result_count(options) :]


def reference_backward(options: Options, needs: Needs, *tensors: Any) -> Sequence[Any]:
    count = passes.result_count(options)
    grads, saved = tensors[:count], tensors[count:]
    if modes.is_differentiated(saved):  # Autograd does not know how the extras came about.
        inputs = _cast(options, saved[0], saved[1 : len(needs)])
        saved = tuple(passes.saves(options, inputs, passes.forward(plain, options, needs, *inputs)))
    gradients = passes.backward(plain, options, needs, *grads, *saved)
    return [None if gradient is None else gradient.contiguous() for gradient in gradients]


def _declare(
    name: str, examples: Callable[[Any], Any], inline: bool = False, results: str = "y"
) -> Operator:
    return Operator(
        name,
        Options,
        inputs="x *parameters",
        results=results,
        check=check,
        reference=reference,
        extras=extras,
        forward=partial(Routine, passes.forward),
        backward=partial(Routine, passes.backward),
        saves=passes.saves,
        reference_backward=reference_backward,
        examples=examples,
        inline=inline,
        products=True,
        anywhere=_needs_own_backward,
    )


def _layer(sample: Any, rows: int, cols: int, bias: bool = True) -> tuple[Any, ...]:
    return sample(rows, cols, scale=0.25), sample(rows) if bias else None


def _adapted(sample: Any, rows: int, cols: int) -> tuple[Any, ...]:
    adapter = sample(8, cols, scale=0.25), sample(rows, 8, scale=0.25)
    return *_layer(sample, rows, cols), *adapter


dense_gelu_dense = _declare(
    "dense_gelu_dense",
    lambda s: [
        (TANH_PAIR, s(2, 3, 8), *_layer(s, 16, 8), *_layer(s, 8, 16)),
        (
            Options((GELU_ERF, NONE), recompute=True, transposed=True),
            s(3, 8),
            s(8, 16),
            None,
            s(16, 8),
            s(8),
        ),
    ],
)
# A compiler can see into a single product, and fuse what lies around it.
dense = _declare("dense", lambda s: [(ONE_LAYER, s(2, 3, 8), *_layer(s, 16, 8))], inline=True)
mlp = _declare(
    "mlp",
    lambda s: [(Options((RELU, SIGMOID)), s(3, 8), *_layer(s, 16, 8), *_layer(s, 8, 16))],
)
swiglu = _declare(
    "swiglu",
    lambda s: [
        (Options((SILU,), gated=True), s(2, 3, 8), *_layer(s, 32, 8), *_layer(s, 8, 16, bias=False))
    ],
)
lora = _declare(
    "lora",
    lambda s: [(Options((NONE,), scales=(0.5,)), s(2, 3, 8), *_adapted(s, 16, 8), None)],
)
projections = _declare(
    "projections",
    lambda s: [
        (
            Options((NONE,), parallel=True, scales=(0.5, 1.0, 0.5)),
            s(2, 3, 16),
            *(*_adapted(s, 16, 16), None),
            *(*_layer(s, 8, 16), None, None, None),
            *(*_adapted(s, 8, 16), None),
        )
    ],
    inline=True,
    results="q k v",
)
