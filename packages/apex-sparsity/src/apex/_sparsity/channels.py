"""Finds the dimensions of a model's tensors that must share one order of channels.

Such a set is a space. Its order has the length of the greatest common divisor of its widths, and is
repeated along each of them. Whatever is not known to be safe fixes the order of its
spaces. A trace has no shapes, so convolutions are taken to have a batch dimension.
"""

from __future__ import annotations

import math
import operator
from typing import Any, Iterable, NamedTuple

from torch import Tensor, fx, nn

from apex._sparsity import operations as known
from apex._sparsity.sharing import unshared
from apex._sparsity.tracing import stock_class, target_of

_VIEWS = ("view", "reshape")


class Space:
    """A node of a union-find forest. A block of 1 leaves nothing to reorder."""

    def __init__(self, block: int) -> None:
        self.block = block
        self.parent: Space | None = None

    def root(self) -> Space:
        space = self
        while space.parent is not None:
            space = space.parent
        return space

    def join(self, other: Space) -> None:
        ours, theirs = self.root(), other.root()
        if ours is not theirs:
            theirs.parent, ours.block = ours, math.gcd(ours.block, theirs.block)

    def fix(self) -> None:
        self.root().block = 1


class Value(NamedTuple):
    """What is known of a tensor in the graph."""

    space: Space
    axis: int = 0  # Of the channels, counted from the end, or 0 if it is unknown.
    # After a flatten this is only a lower bound, which the layer that reads it must confirm.
    width: int = 0
    is_matrix: bool = False
    in_tuple: bool = False  # The tensor is the first of attention's two results.

    @property
    def channels_are_second(self) -> bool:
        return self.axis < -1 or self.is_matrix


def spaces(
    model: nn.Module, graphs: Iterable[fx.Graph], fixed: Iterable[Tensor]
) -> list[tuple[int, list[tuple[Tensor, int]]]]:
    """The block and the (tensor, dimension) pairs of each space that can be reordered."""
    walk = _Walk(model)
    for graph in graphs:
        for node in graph.nodes:
            walk.visit(node)
    pinned = [*fixed, *walk.read_directly]
    for module in model.modules():
        if module not in walk.understood:
            pinned += _own(module)
        if module in walk.opaque:
            pinned += [*module.parameters(), *module.buffers()]
    named = {*model.parameters(), *model.buffers()}
    free = named & unshared([*named, *pinned])
    for (tensor, _), space in walk.slots.items():
        if tensor not in free:
            space.fix()
    members: dict[Space, list[tuple[Tensor, int]]] = {}
    for slot, space in walk.slots.items():
        members.setdefault(space.root(), []).append(slot)
    return [(space.block, slots) for space, slots in members.items() if space.block > 1]


def _own(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(recurse=False), *module.buffers(recurse=False)]


def _argument(node: fx.Node, place: int, name: str, default: Any = None) -> Any:
    return node.args[place] if place < len(node.args) else node.kwargs.get(name, default)


def _asks_for_shape(node: fx.Node) -> bool:
    if node.target is getattr:
        return node.args[1] in ("shape", "ndim", "dtype", "device")
    return node.op == "call_method" and node.target in ("size", "dim")


def _shape_of(shape: Any) -> Any:
    """The t of `t.shape` or `t.size()`, or None."""
    if isinstance(shape, fx.Node) and _asks_for_shape(shape) and not shape.kwargs:
        rest = shape.args[1:]
        if rest == ("shape",) or (shape.target == "size" and not rest):
            return shape.args[0]
    return None


def _size_of(size: Any, dim: int) -> Any:
    """The t of `t.size(dim)`, `t.size()[dim]` or `t.shape[dim]`, or None."""
    if not isinstance(size, fx.Node) or size.args[1:] != (dim,):
        return None
    if size.target is operator.getitem:
        return _shape_of(size.args[0])
    return size.args[0] if size.target == "size" else None


class _Walk:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.values: dict[Any, Value] = {}
        # For a node, the earliest one that is known to have the same batch size.
        self.batches: dict[Any, fx.Node] = {}
        self.slots: dict[tuple[Tensor, int], Space] = {}
        self.understood: set[nn.Module] = set()
        self.opaque: set[nn.Module] = set()
        self.read_directly: list[Tensor] = []

    def visit(self, node: fx.Node) -> None:
        inputs, value = [self.values[source] for source in node.all_input_nodes], None
        target: Any = node.target
        if _asks_for_shape(node):
            value = Value(Space(1))
        elif target is operator.getitem and inputs[0].in_tuple and node.args[1] in (0, 1):
            value = Value(Space(1)) if node.args[1] else inputs[0]._replace(in_tuple=False)
        elif node.op == "get_attr":
            found = target_of(self.model, node)
            if isinstance(found, nn.Module):
                self.opaque.add(found)
            elif isinstance(found, Tensor):
                self.read_directly.append(found)
        elif node.op == "call_module":
            module = self.model.get_submodule(target)
            value = self._module(node, module, inputs)
            if value is None:
                self.opaque.add(module)
            self.understood.update(module.modules())
        elif node.op in ("call_function", "call_method") and inputs:
            value = self._function(node, target, inputs)
        if value is None:
            for given in inputs:
                given.space.fix()
        self.values[node] = value or Value(Space(1))
        sources = node.all_input_nodes[: 1 if target in _VIEWS else None]
        batches = {self.batches[source] for source in sources}
        kept = value is not None and value.axis < -1 and len(batches) == 1
        self.batches[node] = batches.pop() if kept else node

    def _hold(self, space: Space, dim: int, *tensors: Tensor | None) -> None:
        for tensor in tensors:
            if tensor is not None:
                self.slots.setdefault((tensor, dim), Space(tensor.shape[dim])).join(space)

    def _read(self, x: Value, axis: int, width: int, dim: int, *tensors: Tensor | None) -> None:
        self._hold(x.space, dim, *tensors)
        if (x.axis, x.width, x.in_tuple) != (axis, width, False):
            x.space.fix()

    def _write(self, axis: int, weight: Tensor, dim: int, bias: Any, groups: int = 1) -> Value:
        space = Space(weight.shape[dim] // groups)
        self._hold(space, dim, weight)
        self._hold(space, 0, bias)
        return Value(space, axis, weight.shape[dim])

    def _module(self, node: fx.Node, module: Any, inputs: list[Value]) -> Value | None:
        kind = stock_class(module)
        if kind is nn.MultiheadAttention:
            return self._attention(node, module)
        if len(inputs) != 1:
            return None
        x = inputs[0]
        if kind is nn.Linear:
            self._read(x, -1, module.in_features, 1, module.weight)
            return self._write(-1, module.weight, 0, module.bias)._replace(is_matrix=x.is_matrix)
        if kind is nn.Embedding:
            x.space.fix()
            return self._write(-1, module.weight, 1, None)
        if kind in known.CONVOLUTIONS:
            axis, width = known.CONVOLUTIONS[kind], module.in_channels
            if module.groups == width == module.out_channels:
                self._read(x, axis, width, 0, module.weight, module.bias)
                return Value(x.space, axis, width)
            self._read(x, axis, width, 1, module.weight)
            return self._write(axis, module.weight, 0, module.bias, module.groups)
        if kind in known.TRANSPOSED_CONVOLUTIONS and module.groups == 1:
            axis = known.TRANSPOSED_CONVOLUTIONS[kind]
            self._read(x, axis, module.in_channels, 0, module.weight)
            return self._write(axis, module.weight, 1, module.bias)
        if kind is nn.Flatten:
            return _flattened(x, module.start_dim, module.end_dim)
        if kind is nn.PReLU and module.num_parameters == 1:
            return x
        if (
            (kind in known.ALONG_SECOND and x.channels_are_second)
            or (kind in known.ALONG_LAST and x.axis == -1 and len(module.normalized_shape) == 1)
            or known.INSTANCE_NORMS.get(kind) == x.axis
        ):
            for tensor in _own(module):
                if tensor.dim():
                    self._read(x, x.axis, len(tensor), 0, tensor)
            return x
        return self._function(node, kind, inputs)

    def _attention(self, node: fx.Node, module: Any) -> Value:
        sources = [_argument(node, *place) for place in enumerate(("query", "key", "value"))]
        for source, letter in zip(sources, "qkv"):
            weight = module.in_proj_weight
            weight = getattr(module, f"{letter}_proj_weight") if weight is None else weight
            self._read(self.values.get(source, Value(Space(1))), -1, weight.shape[1], 1, weight)
        masks = [*node.args[3:], *(v for k, v in node.kwargs.items() if k.endswith("mask"))]
        for mask in masks:
            if isinstance(mask, fx.Node):
                self.values[mask].space.fix()
        projection = module.out_proj
        return self._write(-1, projection.weight, 0, projection.bias)._replace(in_tuple=True)

    def _function(self, node: fx.Node, target: Any, inputs: list[Value]) -> Value | None:
        x = inputs[0]
        if any(value.in_tuple for value in inputs) or "out" in node.kwargs:
            return None
        if target in known.ELEMENTWISE and all(value[1:3] == x[1:3] for value in inputs):
            return _joined(inputs, x.width)
        if target in known.CONCATENATIONS and isinstance(node.args and node.args[0], (list, tuple)):
            parts, dim = [self.values[part] for part in node.args[0]], _argument(node, 1, "dim")  # type: ignore[union-attr]
            along_channels = dim == x.axis or (dim == 1 and x.channels_are_second)
            if along_channels and all(part.axis == x.axis for part in parts):
                return _joined(parts, sum(part.width for part in parts))
        if node.op == "call_method" and target in _VIEWS:
            return self._view(node, x)
        if len(inputs) != 1:
            return None
        if known.POOLS.get(target) == x.axis or (target in known.RESIZES and x.axis < -1):
            return x
        if target in known.FLATTENS:
            return _flattened(x, _argument(node, 1, "start_dim"), _argument(node, 2, "end_dim", -1))
        if target in known.MEANS and x.axis < -1:
            dims, rank = _argument(node, 1, "dim"), 1 - x.axis
            dims = dims if isinstance(dims, (list, tuple)) else [dims or 0]
            if sorted(dim % rank for dim in dims) == list(range(2, rank)):
                keeps = _argument(node, 2, "keepdim") or node.kwargs.get("keepdims")
                return x if keeps else _flattened(x, 1, -1)
        return None

    def _view(self, node: fx.Node, x: Value) -> Value | None:
        """A flatten, or a new shape for the positions alone, as between `Conv2d` and `Conv1d`."""
        source, *sizes = node.args
        if len(sizes) == 1 and isinstance(sizes[0], (list, tuple)):
            sizes = list(sizes[0])
        if sizes[1:] == [-1]:
            return _flattened(x, 1, -1) if _size_of(sizes[0], 0) is source else None

        def is_as_wide(other: Any) -> bool:
            value = self.values.get(other)
            return value is not None and value.axis < -1 and value.width == x.width

        if x.axis >= -1 or not sizes:
            return None
        if len(sizes) == 1:
            like = _shape_of(sizes[0])
            axis = self.values[like].axis if is_as_wide(like) else 0
        else:
            like = _size_of(sizes[0], 0)
            fits = sizes[1] == x.width or is_as_wide(_size_of(sizes[1], 1))
            axis = 1 - len(sizes) if fits else 0
        same_batch = self.batches.get(like) is self.batches[source]
        return x._replace(axis=axis) if axis < -1 and same_batch else None


def _joined(values: list[Value], width: int) -> Value:
    for value in values:
        values[0].space.join(value.space)
    return values[0]._replace(width=width, is_matrix=all(value.is_matrix for value in values))


def _flattened(x: Value, start: Any, end: Any) -> Value | None:
    if (start, end) == (2, -1) and x.axis < -1:
        return x._replace(axis=-2)
    return x._replace(axis=-1, is_matrix=True) if (start, end) == (1, -1) else None
