"""A packed layer's result in the shape of the padded batch, as long as nobody needs the padding.

It serves the reads that provably touch kept tokens only: the next layer, steps that work on each
token's values, selections of tokens, and our loss. Any other read gets the plain values.
"""

from __future__ import annotations

import functools
import weakref
from operator import attrgetter
from typing import Any, Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from apex._core import compat
from apex._core.compat import state, subclasses
from apex._core.compat.modules import tree_flatten, tree_map
from apex._core.compat.tensors import has_gradient_hooks, leaves_behind, version_of
from apex._models.tower import cuda

_METADATA = frozenset(
    """
    __len__ __hash__ _version device dim dtype element_size get_device is_complex is_cpu is_cuda
    is_floating_point is_inference is_meta is_nested is_sparse layout ndim nelement numel
    requires_grad shape size
    """.split()
)
_TOKENWISE = {functional.dropout, functional.gelu, functional.relu, functional.silu, torch.tanh}
_TOKENWISE |= {functional.linear, Tensor.bfloat16, Tensor.float, Tensor.half, Tensor.to}  # type: ignore[arg-type]
_SCALINGS = ("__mul__", "__rmul__", "__truediv__", "div", "mul")
_RESHAPES = (Tensor.contiguous, Tensor.flatten, Tensor.reshape, Tensor.view)
_GRADIENT_WATCHERS = (Tensor.register_hook, Tensor.retain_grad, torch.autograd.grad)


class Family:
    """One layer's result, and all that has been derived from it without reading the padding."""

    def __init__(self, on_read: Callable[[str, bool], None], shares: bool = False) -> None:
        """`on_read` is told what needed the values, and whether it may want their gradient."""
        self.on_read, self.was_read = on_read, False
        self.shares = shares  # Whether a row may stand for several positions.
        self.members: list[weakref.ref[Held]] = []
        self._copies: list[tuple[Tensor, int]] = []

    def note_copy(self, tensor: Tensor) -> None:
        """`tensor` stands for a view, so writing to it should change the members."""
        self._copies.append((tensor, version_of(tensor)))

    def check_copies(self) -> None:
        if any(version_of(tensor) != version for tensor, version in self._copies):
            raise RuntimeError(
                "a part of a layer's result was changed in place while apex.fuse ran the batch "
                "without its padding; fuse with unpad=False"
            )

    def read(self, cause: str, watches: bool = False) -> None:
        """Give values to all members at once, since one of them may be changed next."""
        self.on_read(cause, watches)
        self.check_copies()
        self.was_read = True
        with state.autograd_restored():
            for held in [ref() for ref in self.members]:
                if held is not None and held.whole is None:
                    held.whole, held.compute = held.compute(), None


class Held:
    """Kept apart from the tensor, whose node in the autograd graph needs it."""

    def __init__(
        self,
        family: Family,
        index: Tensor,
        rows: Any = None,
        compute: Any = None,
        whole: Any = None,
    ) -> None:
        """Either `rows` and how to `compute` the whole, or the `whole`, in a watched pass."""
        self.family, self.rows, self.compute, self.whole = family, rows, compute, whole
        self.index = index  # On the host: each position's row, or -1.
        source = rows if whole is None else whole
        self.shape = index.shape + source.shape[-1:]
        self.device, self.dtype = source.device, source.dtype
        # Whether a gradient can reach the rows without passing the whole.
        self.was_bypassed = False
        # If features have been added to make it: to which member, and the same step on the whole.
        self.origin: tuple[weakref.ref[Held], Callable[[Tensor], Tensor]] | None = None
        self._version = None if whole is None else version_of(whole)
        family.members.append(weakref.ref(self))

    def take_whole(self) -> Any:
        if self._version not in (None, version_of(self.whole)):
            self.family.on_read("a write to a part of them", True)
        return self.whole

    def take_rows(self) -> Any:
        self.family.check_copies()
        self.was_bypassed = True
        return self.rows

    def gather(self, index: Tensor) -> Tensor:
        rows = self.take_rows()
        picked = rows.index_select(0, cuda.upload(index.flatten(), rows.device))
        return picked.view(*index.shape, rows.shape[1])  # type: ignore[no-any-return]


def merged(rows: Tensor, index: Tensor, plain: Tensor) -> Tensor:
    """`plain`, but with the rows where there are any, since their dropout has been drawn."""
    places = (index.flatten() >= 0).nonzero().flatten()
    picked = rows.index_select(0, index.flatten()[places].to(rows.device))
    flat = plain.reshape(-1, plain.shape[-1]).index_copy(0, places.to(rows.device), picked)
    return flat.view(plain.shape)


def _once_for_each_row(everywhere: Tensor, index: Tensor, features: Tensor) -> Any:
    """`index` and `features` without repeats, or None if the copies of a token get unlike ones."""
    rows, among = index.unique(return_inverse=True)
    if features.requires_grad or int(torch.isin(everywhere, rows).sum()) != len(index):
        return None
    among = cuda.upload(among, features.device)
    once = features.new_empty(len(rows), features.shape[1]).index_copy_(0, among, features)
    return (rows, once) if torch.equal(once[among], features) else None


def padded(held: Held) -> Padded:
    tensor: Padded = _stand(held, held.rows if held.whole is None else held.whole)
    return tensor


def with_modes(function: Callable[[], Any], device: torch.device) -> Callable[[], Any]:
    """`function`, made to run later under the present autocast and grad mode."""
    grad, cast = torch.is_grad_enabled(), compat.autocast_dtype(device.type)

    def later() -> Any:
        with torch.set_grad_enabled(grad), torch.autocast(device.type, cast, cast is not None):
            return function()

    return later


class Padded(Tensor):
    held: Held
    # Each layer asks for these often, and `__torch_function__` is slow.
    shape: Any = property(attrgetter("held.shape"))
    device: Any = property(attrgetter("held.device"))
    dtype: Any = property(attrgetter("held.dtype"))

    def dim(self) -> int:
        return len(self.held.shape)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Padded(shape={tuple(self.shape)}, dtype={self.dtype})"

    def whole(self, cause: str, watches: bool = False) -> Tensor:
        """The plain tensor that this stands for."""
        with subclasses.functions_disabled():
            if version_of(self):
                raise RuntimeError(
                    "a Function has written to a layer's result in place, while apex.fuse held it "
                    "back; fuse with unpad=False"
                )
        self.held.family.read(cause, watches)
        return self.held.whole  # type: ignore[no-any-return]

    def map(self, function: Callable[[Tensor], Tensor]) -> Any:
        """`function`, which treats each token's values on their own."""
        held = self.held
        if held.whole is not None:
            found = function(held.take_whole())
            if held.family.was_read or found is held.whole:
                return found if held.family.was_read else self
            return padded(Held(held.family, held.index, whole=found))
        rows = function(held.take_rows())
        if rows is held.rows:
            return self
        compute = with_modes(lambda: merged(rows, held.index, function(held.whole)), rows.device)
        return padded(Held(held.family, held.index, rows, compute))

    def added(self, places: Tensor, features: Tensor, function: Callable[[Tensor], Tensor]) -> Any:
        """`function`, which adds `features` at these places of the flattened batch, on the host."""
        held, index = self.held, self.held.index.flatten()[places]
        fits = not (held.family.was_read or bool((index < 0).any()))
        addition = fits and (index, features)
        if fits and held.family.shares:
            addition = _once_for_each_row(held.index, index, features)
        if not addition:
            return function(self.whole("features that are added to shared tokens or padding"))
        index, features = addition
        if held.whole is not None:
            found = Held(held.family, held.index, whole=function(held.take_whole()))
        else:
            rows = held.take_rows().index_add(0, cuda.upload(index, held.device), features)
            compute = with_modes(lambda: function(held.whole), held.device)
            found = Held(held.family, held.index, rows, compute)
        found.origin = weakref.ref(held), function
        return padded(found)

    def filled(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """`function`, which overwrites all the padding."""
        held = self.held
        is_watched = held.whole is not None
        return function(held.take_whole() if is_watched else held.gather(held.index.clamp(min=0)))

    def _select(self, function: Callable[[Tensor], Tensor], index: Tensor) -> Any:
        """`function`, which picks and arranges tokens as `index` shows."""
        held, is_complete = self.held, bool((index >= 0).all())
        if held.whole is not None:
            found = function(held.take_whole())
            return found if is_complete else padded(Held(held.family, index, whole=found))
        if is_complete:
            found = held.gather(index)
            # The same step on the index shows whether it makes a view.
            if len({each.untyped_storage().data_ptr() for each in (index, held.index)}) == 1:
                held.family.note_copy(found)
            return found
        compute = with_modes(lambda: function(held.whole), self.device)
        return padded(Held(held.family, index, held.take_rows(), compute))

    def tokens_at(self, places: Tensor) -> Tensor:
        """The rows of a matrix at these places, which are on the host."""
        index = self.held.index[places]
        if self.held.whole is None and bool((index >= 0).all()):
            return self.held.gather(index)
        is_complete = bool((index >= 0).all())
        whole = self.held.take_whole() if is_complete else self.whole("a label on padding")
        return whole.index_select(0, cuda.upload(places, whole.device))  # type: ignore[no-any-return]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return compat.outside_compiler(cls._call)(func, args, kwargs or {})

    @staticmethod
    def _call(func: Any, args: Any, kwargs: Any) -> Any:
        name = getattr(func, "__name__", "")
        name = getattr(func.__self__, "__name__", "") if name == "__get__" else name
        if name == "_version" and args[0].held.whole is not None:
            return version_of(args[0].held.whole)
        if name in _METADATA:
            with subclasses.functions_disabled():
                return func(*args, **kwargs)
        first: Any = args[0] if args else None
        others = tree_flatten((args[1:], kwargs))[0]
        alone = isinstance(first, Padded) and not any(isinstance(x, Padded) for x in others)
        # A Function's result must be a plain tensor, or its own backward would be passed by.
        if alone and not first.held.family.was_read and not state.in_function():

            def function(x: Tensor) -> Any:
                return func(x, *args[1:], **kwargs)

            scales = name in _SCALINGS and all(type(x) in (int, float) for x in others)
            if (func in _TOKENWISE or scales) and _stays(first, func, others):
                return first.map(function)
            if func is Tensor.masked_fill and not kwargs and _hides_padding(first, *args[1:]):
                return first.filled(function)
            index = _moved(first, func, args[1:], kwargs)
            if func is Tensor.__getitem__ and index is not None and _is_same(index, first.held):
                return first
            if index is not None:
                return first._select(function, index)

        def value_of(item: Any) -> Any:
            if not isinstance(item, Padded):
                return item
            whole = item.whole(name, func in _GRADIENT_WATCHERS)
            if func in _GRADIENT_WATCHERS and item.held.was_bypassed:
                raise RuntimeError(
                    f"{name} came after apex.fuse had gone on without the padding, so it would "
                    "miss a gradient; fuse with unpad=False"
                )
            return whole

        args, kwargs = tree_map(value_of, (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Only code below Python's functions gets here, and its gradient arrives at `_Stand`."""

        def value_of(item: Any) -> Any:
            return item.whole(str(func)).detach() if isinstance(item, Padded) else item

        args, kwargs = tree_map(value_of, (args, kwargs or {}))
        return func(*args, **kwargs)


def _stays(x: Padded, func: Any, others: Sequence[Any]) -> bool:
    """Whether a token-wise step leaves `x` as it is, and keeps its result a row on this device."""
    if func is Tensor.to:
        return all(isinstance(v, (torch.dtype, bool)) or v is None or v == x.device for v in others)
    if func is functional.linear:
        return bool(others[0].dim() == 2 and all(v is None or v.dim() == 1 for v in others[1:]))
    in_place = func in (functional.dropout, functional.relu, functional.silu) and others[-1] is True
    draws = func is functional.dropout and others[0] and others[1]
    return not (in_place or (draws and x.held.family.shares))


def _hides_padding(x: Padded, flags: Any, value: Any) -> bool:
    """Of the arguments of `masked_fill`. It waits for the GPU."""
    is_plain = type(flags) is Tensor and type(value) in (int, float)
    if not (is_plain and flags.dtype is torch.bool and flags.shape == (*x.shape[:-1], 1)):
        return False
    return bool(flags[..., 0].cpu()[x.held.index < 0].all())


def _is_same(index: Tensor, held: Held) -> bool:
    """Whether a selection is a view of everything."""
    layouts = [(x.data_ptr(), x.shape, x.stride()) for x in (index, held.index)]
    return layouts[0] == layouts[1]


def _moved(x: Padded, func: Any, args: Any, kwargs: Any) -> Tensor | None:
    """The index of `func(x, ...)`, if that moves whole tokens and nothing else."""
    index = x.held.index
    if func in _RESHAPES:
        shadow = func(torch.empty(x.shape, dtype=x.dtype, device="meta"), *args, **kwargs)
        is_alike = shadow.dtype is x.dtype and shadow.shape[-1] == x.shape[-1]
        return index.reshape(shadow.shape[:-1]) if is_alike else None
    if func is torch.ops.aten.slice.Tensor and args and args[0] % x.dim() < index.dim():
        return func(index, args[0] % x.dim(), *args[1:], **kwargs)  # type: ignore[no-any-return]
    if func is not Tensor.__getitem__:
        return None
    keys = list(args[0]) if isinstance(args[0], tuple) else [args[0]]
    if not all(key is ... or isinstance(key, (int, slice, Tensor)) for key in keys):
        return None
    flags = [k for k in keys if isinstance(k, Tensor) and k.dtype in (torch.bool, torch.uint8)]
    axes = sum(key is not ... for key in keys) + sum(flag.dim() - 1 for flag in flags)
    if keys and (axes == x.dim() or (keys[-1] is not ... and any(key is ... for key in keys))):
        last = keys.pop()
        if not isinstance(last, slice) or last != slice(None):
            return None
    return index[tuple(key.cpu() if isinstance(key, Tensor) else key for key in keys)]


def _is_watched(result: Tensor) -> bool:
    """Whether anyone could tell a second backward from `result` from a part of the first."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return True
    return any(map(has_gradient_hooks, leaves_behind(result)))


@functools.lru_cache(maxsize=8)
def _shadow(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


class _Stand(torch.autograd.Function):
    """Its backward runs only if a `Padded` has itself been handed to another node."""

    @staticmethod
    def forward(ctx: Any, held: Held, source: Tensor) -> Any:
        ctx.held = held
        ctx.set_materialize_grads(False)
        tensor = subclasses.wrapper(Padded, _shadow(held.shape, held.dtype), source.device)
        tensor.held = held
        return tensor

    @staticmethod
    def backward(ctx: Any, dy: Any) -> Any:  # type: ignore[override]
        held = ctx.held
        if dy is None or held.rows is None:
            return None, dy
        index = held.index.to(dy.device)
        kept = index >= 0
        of_padding = dy.masked_fill(kept[..., None], 0)
        if of_padding.any():
            if not state.accumulates_gradients():
                raise RuntimeError(
                    "autograd.grad reached padding that apex.fuse skipped; fuse with unpad=False"
                )
            held.family.read("a gradient")
            if _is_watched(held.whole):
                raise RuntimeError(
                    "a gradient has reached padding that apex.fuse skipped. It would arrive in two "
                    "parts, which hooks and other ranks do not expect; fuse with unpad=False"
                )
            torch.autograd.backward(held.whole, of_padding, retain_graph=True)
        return None, torch.zeros_like(held.rows).index_add_(0, index[kept], dy[kept])


_stand = compat.bare_apply(_Stand)
