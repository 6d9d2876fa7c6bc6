"""The steps of `plain.py` on kernels. They take `Array`s, and add their launches to a program."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, Callable, Sequence

import torch

from apex._core import modes
from apex._core.gpu import get_gpu
from apex._core.tensors import ceil_div, type_name, widest_vector
from apex._core.variant import Variant
from apex._dense.activations import FROM_INPUT, GELU_TANH, NONE, RELU, UNSHAPED
from apex._dense.adapters import launch as adapters
from apex._dense.family import BACKWARD_PATH, FORWARD_PATH
from apex._dense.four_bit import coded_arguments
from apex._dense.products import choose, cublaslt
from apex._dense.products.hopper import coded
from apex._dense.products.hopper import launch as hopper
from apex._dense.products.hopper.plans import ACTIVATE, GATE, THROUGH_ACTIVATION, THROUGH_GATE
from apex._dense.products.multiply import product
from apex._dense.steps import plain, plans
from apex._dense.steps.program import Array, Program

# The library needs the rows of a stored z to be a multiple of this, and may not say so in time.
_AUX_MULTIPLE = 8


class Routine:
    """An operator's `Forward` or `Backward`, from `statement(steps, options, needs, *tensors)`.

    The tensors in the places `rows_apart` are read where they lie if only their rows lie apart.
    """

    def __init__(
        self,
        statement: Callable[..., Any],
        options: Any,
        needs: Any,
        *tensors: Any,
        rows_apart: Sequence[int] = (),
    ) -> None:
        def in_pytorch(*given: Any) -> Sequence[Any]:
            # Autograd forbids changing a view in place if a Function made it.
            results = statement(plain, options, needs, *given)
            return [None if result is None else result.detach() for result in results]

        self.run: Callable[..., Sequence[Any]] = in_pytorch
        # The gradient of an unused result is None.
        if tensors[0] is not None and modes.takes_kernels(tensors[0]):
            program = Program(tensors, rows_apart)
            steps = Planned(program, tensors[0].get_device())
            program.finish(statement(steps, options, needs, *program.inputs), in_pytorch)
            self.run = program.run


class Planned:
    def __init__(self, program: Program, device: int) -> None:
        self.program, self.device = program, device
        self._product = partial(product, program, device)

    def _own(self, left: Array, rights: Sequence[Array], *epilogue: int, **arrays: Any) -> bool:
        """Add our own product, if the rule chooses it and it takes these arrays."""
        setting = BACKWARD_PATH if "dz" in arrays else FORWARD_PATH
        use = choose.own_product(self.device, setting, left.cols, rights[0].cols)
        return use is not None and hopper.product(
            self.program, self.device, left, rights, *epilogue, least_use=use, **arrays
        )

    def _like(self, array: Array, cols: int | None = None) -> Array:
        shape = array.shape if cols is None else (*array.shape[:-1], cols)
        return self.program.new(shape, array.dtype)

    def launch(self, variant: Variant, blocks: int, arrays: Sequence[Any], *rest: int) -> None:
        self.program.add(partial(get_gpu(self.device).load(variant).launch, blocks), arrays, *rest)

    def _tiled(
        self,
        make: Callable[..., plans.Plan],
        activation: int,
        over: Array,
        *strides: int,
        shape: Any = (),
    ) -> tuple[Callable[..., None], int]:
        """A function that launches an elementwise kernel on its arrays, and the grid's groups."""
        vec = widest_vector(4 if over.dtype is torch.float32 else 8, over.cols)
        for stride in strides:
            vec = widest_vector(vec, stride)
        plan = make(type_name(over.dtype), vec, activation, *([shape != UNSHAPED] if shape else []))
        return self.tiled(plan, vec, over, *strides, *shape)

    def tiled(
        self, plan: plans.Plan, vec: int, over: Array, *strides: int
    ) -> tuple[Callable[..., None], int]:
        variant, tiling = plan
        strips, groups, shift = tiling.grid(
            over.rows, over.cols, vec, get_gpu(self.device).sm_count
        )
        rest = (*strides, over.rows, over.cols, strips, groups, shift)
        return lambda *arrays: self.launch(variant, strips * groups, arrays, *rest), groups

    def _convert(self, pairs: Sequence[tuple[Array, Array]]) -> None:
        """Copy each source to its target. Pairs of the same dtypes share launches."""
        for dtypes in dict.fromkeys((source.dtype, target.dtype) for source, target in pairs):
            alike = [pair for pair in pairs if (pair[0].dtype, pair[1].dtype) == dtypes]
            for start in range(0, len(alike), plans.CAST_SLOTS):
                sources, targets = zip(*alike[start : start + plans.CAST_SLOTS])
                unused = [None] * (plans.CAST_SLOTS - len(sources))
                variant = plans.cast_parameters(*map(type_name, dtypes))
                blocks, table = plans.cast_grid([math.prod(array.shape) for array in sources])
                self.launch(variant, blocks, (*sources, *unused, *targets, *unused), *table)

    def cast(self, parameters: Sequence[Array], dtype: torch.dtype) -> Array:
        rooms = [plans.cast_room(math.prod(parameter.shape)) for parameter in parameters]
        vector = self.program.new((sum(rooms),), dtype)
        self._convert(
            [(p, self.part(vector, sum(rooms[:at]), p.shape)) for at, p in enumerate(parameters)]
        )
        return vector

    def part(self, vector: Array, start: int, shape: tuple[int, ...]) -> Array:
        return vector._replace(shape=shape, strides=(shape[-1], 1), start=start)

    def precast(self, weight: Array, copy: Array) -> Array:
        return copy

    def stacked(self, parts: Sequence[Array]) -> Array:
        return parts[0]._replace(shape=(sum(part.rows for part in parts), parts[0].cols))

    def unstacked(self, matrix: Array, parts: Sequence[tuple[int, Any]]) -> list[Any]:
        copies, pairs, start = [], [], 0
        for rows, dtype in parts:
            source = self.part(matrix, start * matrix.cols, (rows, matrix.cols))
            copies.append(dtype and self.program.new(source.shape, dtype))
            pairs += [(source, copies[-1])] if dtype else []
            start += rows
        self._convert(pairs)
        return copies

    def columns(self, x: Array, start: int, count: int) -> Array:
        return x.columns(start, count)

    def masked(self, x: Array, mask: Array, onto: Any = None, *, spare: bool = False) -> Array:
        out: Array = onto or (x if spare else self._like(x))
        self._tiled(plans.apply_mask, NONE, x)[0](x, mask, onto, out)
        return out

    def decode(self, weight: Any, dtype: torch.dtype) -> Array:
        out, nested = self.program.new(weight.shape, dtype), weight.nested
        variant = plans.decode_four_bit(type_name(weight.dtype), type_name(dtype), bool(nested))
        size, per_block = out.rows * out.cols, 8 * plans.DECODE_THREADS * plans.DECODE_BATCH
        arrays, shifts = coded_arguments(weight)
        self.launch(variant, ceil_div(size, per_block), (*arrays, out), size, *shifts)
        return out

    def linear(
        self, x: Array, weight: Array, bias: Any = None, *, scale: float = 1.0, onto: Any = None
    ) -> Array:
        y: Array = self._like(x, weight.rows) if onto is None else onto
        self._product(x, weight.t(), y, bias=bias, scale=scale, add=onto is not None)
        return y

    def decodes_in_product(self, x: Array, weight: Any, turned: bool) -> bool:
        return coded.choice(self.device, x, weight, turned) is not None

    def coded_linear(
        self, x: Array, weight: Any, turned: bool, bias: Any, term: Any, onto: Any
    ) -> Array:
        chosen = coded.choice(self.device, x, weight, turned)
        narrow = term and (term[0], term[1].t())
        if term and not (chosen and coded.takes_term(narrow, turned)):
            narrow, bias, onto = None, None, self.linear(term[0], term[1], bias, onto=onto)
        if chosen is None:
            matrix = self.decode(weight, x.dtype)
            return self.linear(x, matrix.t() if turned else matrix, bias, onto=onto)
        y: Array = onto or self._like(x, weight.shape[turned])
        arrays = {"term": narrow, "bias": bias}
        coded.product(self.program, self.device, chosen, x, weight, y, add=bool(onto), **arrays)
        return y

    def beside(self, left: Any, x: Array, weight: Array, scale: float, room: int) -> Array:
        before: Array = left or self._like(x, room).columns(0, 0)
        self._product(x, weight.t(), before.columns(before.cols, weight.rows), scale=scale)
        return before.columns(0, before.cols + weight.rows)

    def through_b(self, parts: Sequence[Any], scale: float, dtype: torch.dtype) -> Any:
        return adapters.through_b(self.program, self.device, parts, scale, dtype)

    def last(self, product: Callable[[], Array], x: Array, cols: int) -> Array:
        self.program.begin_last()
        return product()

    def outer(self, dz: Array, x: Array, dtype: torch.dtype) -> Array:
        """An fp32 result leaves the product unrounded."""
        shape = (dz.cols, x.cols)
        out = self.program.new(shape, dtype if dtype is x.dtype else torch.float32)
        self._product(dz.t(), x, out)
        if out.dtype is dtype:
            return out
        narrow = self.program.new(shape, dtype)
        self._convert([(out, narrow)])
        return narrow

    def column_sums(self, dz: Array, dtype: torch.dtype) -> Any:
        return self.activation_backward(dz, None, NONE, dtype, spare=True)[1]

    def activate(self, z: Array, activation: int, *, spare: bool = False) -> Array:
        a = z if spare else self._like(z)
        self._tiled(plans.activation_forward, activation, z)[0](z, a)
        return a

    def linear_activation(
        self, x: Array, weight: Array, bias: Any, activation: int, *, keep: bool, terms: Any = ()
    ) -> tuple[Array, Any]:
        cols = weight.rows
        a, z = self._like(x, cols), self._like(x, cols) if keep else None
        narrow = [(low, b.t()) for low, b in terms]
        if activation in FROM_INPUT and self._own(
            x, [weight.t()], ACTIVATE, activation, bias=bias, z=[z] * keep, h=a, terms=narrow
        ):
            return a, z
        if terms:
            z = self.linear(x, weight, onto=self.linear(terms[0][0], terms[0][1], bias))
            return self.activate(z, activation, spare=not keep), z if keep else None
        # The width counts without `keep` too, so that evaluation rounds as training does.
        offered = activation == RELU or (activation == GELU_TANH and not cols % _AUX_MULTIPLE)
        if offered and choose.activation_epilogue(self.device, x.dtype, activation):
            code = cublaslt.RELU if activation == RELU else cublaslt.GELU | cublaslt.AUX * keep
            if self._product(x, weight.t(), a, bias=bias, epilogue=code, aux=z):
                return a, z
        z = self.linear(x, weight, bias)
        return self.activate(z, activation, spare=not keep), z if keep else None

    def activation_backward(
        self,
        da: Array,
        saved: Any,
        activation: int,
        bias_type: Any,
        *,
        again: bool = False,
        spare: bool = False,
    ) -> tuple[Array, Any, Any]:
        launch, groups = self._tiled(plans.activation_backward, activation, da)
        dz, a = da if spare else self._like(da), self._like(da) if again else None
        if bias_type is None:
            launch(da, saved, dz, a, None)
            return dz, None, a
        partials = self.program.new((groups, da.cols), torch.float32)
        launch(da, saved, dz, a, partials)
        return dz, self._add_rows(partials, bias_type), a

    def _add_rows(self, partials: Array, dtype: torch.dtype) -> Array:
        sums = self.program.new((partials.cols,), dtype)
        blocks = ceil_div(partials.cols, plans.GRADIENT_COLUMNS)
        self.launch(
            plans.bias_gradient(type_name(dtype)), blocks, (partials, sums), *partials.shape
        )
        return sums

    def through_activation(
        self,
        dy: Array,
        weight: Array,
        saved: Array,
        activation: int,
        bias_type: Any,
        *,
        again: bool,
        terms: Any = (),
    ) -> tuple[Array, Any, Any]:
        dz, a, partials = self._like(saved), self._like(saved) if again else None, None
        if bias_type is not None:
            partials = self.program.new((hopper.partial_rows(dy.rows), dz.cols), torch.float32)
        if activation in FROM_INPUT and self._own(
            dy,
            [weight],
            THROUGH_ACTIVATION,
            activation,
            z=[saved],
            dz=[dz],
            h=a,
            partials=partials,
            terms=terms,
        ):
            return dz, partials and self._add_rows(partials, bias_type), a
        offered = activation == GELU_TANH and not (terms or saved.cols % _AUX_MULTIPLE)
        chosen = offered and choose.gelu_gradient_epilogue(self.device, dy.dtype, dy.cols)
        if chosen and self._product(dy, weight, dz, epilogue=cublaslt.DGELU, aux=saved):
            return dz, None, self.activate(saved, activation) if again else None
        onto = self.linear(terms[0][0], terms[0][1].t()) if terms else None
        da = self.linear(dy, weight.t(), onto=onto)
        return self.activation_backward(da, saved, activation, bias_type, again=again, spare=True)

    def gate(
        self, both: Sequence[Array], activation: int, *, spare: bool = False, shape: Any = UNSHAPED
    ) -> Array:
        gate, up = halves(both)
        h = gate if spare and len(both) == 2 else self._like(gate)
        strides = gate.strides[0], up.strides[0]
        self._tiled(plans.gate_forward, activation, h, *strides, shape=shape)[0](gate, up, h)
        return h

    def linear_gate(
        self, x: Array, weights: Sequence[Array], terms: Any, activation: int, *, keep: bool
    ) -> tuple[Array, Sequence[Any]]:
        both, rights = [self._like(x, w.rows) for w in weights], halves([w.t() for w in weights])
        h = self._like(x, rights[0].cols)
        arrays: dict[str, Any] = {"z": halves(both) if keep else (), "h": h}
        if terms:
            lows = terms[0][0], terms[-1][0]
            arrays["terms"] = list(zip(lows, halves([b.t() for _, b in terms])))
        if not self._own(x, rights, GATE, activation, **arrays):
            nothing: list[Any] = [None] * len(weights)
            ontos = [self.linear(low, b) for low, b in terms] or nothing
            both = [self.linear(x, weight, onto=onto) for weight, onto in zip(weights, ontos)]
            h = self.gate(both, activation, spare=not keep)
        return h, both if keep else [None] * len(both)

    def through_gate(
        self,
        dy: Array,
        weight: Array,
        terms: Any,
        both: Sequence[Array],
        activation: int,
        *,
        again: bool,
    ) -> tuple[list[Array], Any]:
        grads, h = list(map(self._like, both)), self._like(dy, weight.cols) if again else None
        arrays = {"z": halves(both), "dz": halves(grads), "h": h, "terms": terms}
        if self._own(dy, [weight], THROUGH_GATE, activation, **arrays):
            return grads, h
        onto = self.linear(terms[0][0], terms[0][1].t()) if terms else None
        dh = self.linear(dy, weight.t(), onto=onto)
        return self.gate_backward(dh, both, activation, again=again, spare=True)

    def gate_backward(
        self,
        dh: Array,
        both: Sequence[Array],
        activation: int,
        *,
        again: bool = False,
        spare: bool = False,
        shape: Any = UNSHAPED,
    ) -> tuple[list[Array], Any]:
        grads = [dh, self._like(dh)] if spare and len(both) == 2 else list(map(self._like, both))
        (gate, up), (dgate, dup) = halves(both), halves(grads)
        h = self._like(dh) if again else None
        strides = gate.strides[0], up.strides[0], dgate.strides[0]
        launch, _ = self._tiled(plans.gate_backward, activation, dh, *strides, shape=shape)
        launch(dh, gate, up, dgate, dup, h)
        return grads, h


def halves(both: Sequence[Array]) -> Sequence[Array]:
    if len(both) == 2:
        return both
    width = both[0].cols // 2
    return both[0].columns(0, width), both[0].columns(width, width)
