"""Logits that are computed only if something other than cross entropy needs their values.

They stand in the autograd graph as real logits would, so whatever a model does with them is right.
A few operations are only noted: views of whole rows, casts, scalar factors and one tanh. Any other
builds the real logits. Cross entropy of noted operations alone runs fused with the head, and
their `argmax` a few rows at a time.
"""

from __future__ import annotations

import math
import weakref
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from apex._core import compat, modes
from apex._core.compat import subclasses
from apex._core.compat.tensors import version_of
from apex._core.compat.training import after_this_backward
from apex._core.ranges import in_range
from apex._fuse.rule import public
from apex._models.head import targets
from apex._models.libraries import fsdp
from apex._models.tower import cuda
from apex._models.tower.packing.padded import Padded

FUSED_LOSS = "apex.contrib.xentropy:fused_linear_cross_entropy"
_aten = torch.ops.aten
_CHUNK = 2**26  # The logits that `argmax` holds at a time.
# These reach the values without an operator, so they are called on the real logits.
_RAW = {"data_ptr", "numpy", "storage", "tolist", "untyped_storage"}
_RAW |= {"__array__", "__deepcopy__", "__dlpack__", "__reduce_ex__"}
# After these, the logits' gradient may be watched or cut off, so a loss must pass through them.
_WATCHING = {"detach_", "grad_fn", "register_hook", "requires_grad_", "retain_grad"}


class Head:
    """One call of a linear layer, and what has become of its logits."""

    def __init__(self, x: Tensor, weight: Tensor, bias: Tensor | None, sharded: list[Any]) -> None:
        self.layer: Any = (x, weight, bias)
        self.device, self.autocast = x.device, modes.autocast_dtype(x)
        self.dtype = x.dtype if x.dtype is torch.float64 else self.autocast or x.dtype
        self.versions = self._versions()
        # Fused optimizers and writes to `.data` change no version, but they change this.
        self.sample = self._sample()
        self.sharded = sharded  # The modules of FSDP2 that the call leaves before the loss.
        self.before_backward: list[Callable[..., Any]] = []
        self.members: list[weakref.ref[_Values]] = []
        self.watched = self.is_bypassed = False  # The latter, once a fused loss has been taken.
        self.built_for: str | None = None  # What needed the values.
        self.has_returned = False  # Whether the model's call has, so that the user's code has run.
        self.records = torch.is_grad_enabled()
        self.on_loss: Callable[[], None] = lambda: None  # For a loss that is taken after the call.

    def logits(self) -> Tensor:
        logits: Tensor = _Linear.apply(self, *self.layer)
        return logits

    def _versions(self) -> list[int]:
        return [version_of(tensor) for tensor in self.layer if tensor is not None]

    def _sample(self) -> Tensor:
        _, weight, bias = self.layer
        with torch.no_grad():
            return weight[:, 0].clone() if bias is None else torch.cat((weight[:, 0], bias))

    def expire(self, _: Any) -> None:
        """Some optimizers change weights without a trace, so none is trusted after backward."""
        after_this_backward(lambda: setattr(self, "layer", None))

    def is_current(self) -> bool:
        """False once the layer may have changed. FSDP frees the memory of a gathered weight."""
        if self.layer is None:
            return False
        for module in self.sharded:
            module.unshard()
        return self.layer[1].untyped_storage().nbytes() > 0 and self._versions() == self.versions

    def watch(self, name: str, hook: Any) -> None:
        """A hook that only waits for backward to begin can move to the fused loss."""
        if name == "register_hook" and fsdp.is_hook(hook) and not self.is_bypassed:
            self.before_backward.append(hook)
        elif name in ("grad", "register_hook", "retain_grad") and self.is_bypassed:
            if not fsdp.only_waits(hook):
                raise RuntimeError(
                    f"apex.fuse(loss=True) took the loss without these logits, so {name} would not "
                    "see its gradient. Fuse with loss=False."
                )
        else:
            self.watched = True

    def product(self) -> Tensor:
        x, *others = self.layer
        x = x.whole("the logits") if isinstance(x, Padded) else x
        layer: Any = [None if t is None else t.detach().to(self.dtype) for t in (x, *others)]
        return functional.linear(*layer).contiguous()

    def likeliest(self, form: _Form) -> Tensor:
        """Each row's `argmax`. The steps run as they were written, since rounding makes ties."""
        self._check_current()
        x, *others = self.layer
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            x = x.whole("the logits") if isinstance(x, Padded) else x
            for view in form.views:
                x = view(x)
            weight, bias = others[0].to(self.dtype), others[1]
            bias = bias if bias is None else bias.to(self.dtype)
            found = []
            for rows in x.reshape(-1, x.shape[-1]).split(max(1, _CHUNK // len(weight))):
                logits = functional.linear(rows.to(self.dtype), weight, bias)
                for step in form.steps:
                    logits = step(logits)
                found.append(logits.argmax(-1))
        return torch.cat(found).view(x.shape[:-1])

    def _check_current(self) -> None:
        if not (self.is_current() and torch.allclose(self._sample(), self.sample, 0, 0, True)):
            raise RuntimeError(
                "apex.fuse(loss=True) did not compute these logits, and their weights may have "
                "changed since. Use them before backward (logits.detach() keeps them), or fuse "
                "with loss=False."
            )

    def check_later(self) -> None:
        """The check of the sample, where it must not make the host wait."""
        changed = ~torch.isclose(self._sample(), self.sample, 0, 0, True)
        in_range("the number of the head's rows changed before its loss", changed.sum(), 0, 0)

    def build(self, cause: str) -> None:
        """Give values to all of its logits at once, since one of them may be changed next."""
        if self.built_for is not None:
            return
        self._check_current()
        members = [member for member in (ref() for ref in self.members) if member is not None]
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            for member in members:
                member.tensor = member.compute()
        for member in members:
            member.compute = None
        self.built_for = cause


class _Values:
    """Kept apart from the lazy tensor, since autograd may save a tensor in its own graph."""

    tensor: Tensor

    def __init__(self, head: Head, compute: Any) -> None:
        self.compute = compute
        head.members.append(weakref.ref(self))


class _Form(NamedTuple):
    """`outer * tanh(inner * z)`, or `inner * z` without `outer`, for the head's result z."""

    inner: float = 1.0
    outer: float | None = None
    # Applied to the head's input, these select and arrange the same rows.
    views: tuple[Callable[[Tensor], Tensor], ...] = ()
    steps: tuple[Callable[[Tensor], Tensor], ...] = ()  # Those that change each value.


def _note(form: _Form, func: Any, shadow: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The form and the shadow of `func(logits, *args)`, or None if it needs the values."""
    if func in (_aten.alias.default, _aten.detach.default):
        return form, shadow
    if func in (_aten.view.default, _aten._unsafe_view.default, _aten.slice.Tensor):
        view = func(shadow, *args)
        if view.shape[-1:] != shadow.shape[-1:]:
            return None
        if func is not _aten.slice.Tensor:
            form = form._replace(
                views=(*form.views, lambda x: x.reshape(*view.shape[:-1], x.shape[-1]))
            )
        elif view.shape != shadow.shape:
            form = form._replace(views=(*form.views, lambda x: func(x, *args)))
        return form, view
    dtype = kwargs.get("dtype") or shadow.dtype
    if func in (_aten.clone.default, _aten._to_copy.default):
        order = kwargs.get("memory_format") or torch.preserve_format
        if dtype not in (shadow.dtype, torch.float32) or order is torch.channels_last:
            return None
    elif func is _aten.tanh.default and form.outer is None:
        form = form._replace(outer=1.0)
    elif func in (_aten.mul.Tensor, _aten.div.Tensor) and type(args[0]) in (int, float):
        if not 0 < abs(args[0]) < math.inf:
            return None
        factor = args[0] if func is _aten.mul.Tensor else 1 / args[0]
        if form.outer is None:
            form = form._replace(inner=form.inner * factor)
        else:
            form = form._replace(outer=form.outer * factor)
    else:
        return None
    form = form._replace(steps=(*form.steps, lambda logits: func(logits, *args, **kwargs)))
    return form, torch.empty(shadow.shape, dtype=dtype, device="meta")


class LazyLogits(Tensor):
    head: Head
    shadow: Tensor  # A tensor without data that has its shape, strides and dtype.
    form: _Form
    tracked: bool  # Whether autograd has followed every step from the head to here.
    held: _Values

    def __new__(cls, head: Head, shadow: Tensor, form: _Form, tracked: bool, compute: Any) -> Any:
        logits = subclasses.wrapper(cls, shadow, head.device)
        logits.head, logits.shadow, logits.form, logits.tracked = head, shadow, form, tracked
        logits.held = _Values(head, compute)
        return logits

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyLogits(shape={tuple(self.shadow.shape)}, dtype={self.shadow.dtype})"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return compat.outside_compiler(cls._call)(func, types, args, kwargs or {})

    @classmethod
    def _call(cls, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        name = getattr(func, "__name__", "")
        name = getattr(func.__self__, "__name__", "") if name in ("__get__", "__set__") else name
        first = args[0] if args and isinstance(args[0], LazyLogits) else None
        if first is not None and func is functional.cross_entropy:
            loss = _fused_loss(*args, **kwargs)
            if loss is not None:
                return loss
        if func is torch.autograd.grad:
            for wanted in args[1]:
                if isinstance(wanted, LazyLogits):
                    wanted.head.watch(name, None)
        with subclasses.functions_disabled():
            if first is not None:
                if name in _WATCHING:
                    first.head.watch(name, args[-1])
                elif name in _RAW or (name in ("data", "detach") and first.head.records):
                    first.head.build(name)
                    args = (first.held.tensor, *args[1:]) if name in _RAW else args
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0] if args else None
        if isinstance(first, LazyLogits) and first.head.built_for is None:
            if func is _aten.argmax.default and args[1:2] in ((-1,), (first.shadow.dim() - 1,)):
                found = first.head.likeliest(first.form)
                return found.unsqueeze(-1) if any(args[2:]) else found
            stays = kwargs.get("device") in (None, first.head.device)
            noted = _note(first.form, func, first.shadow, *args[1:], **kwargs) if stays else None
            if noted is not None:
                (form, shadow), source, rest = noted, first.held, args[1:]
                followed = torch.is_grad_enabled() and func is not _aten.detach.default
                tracked = first.tracked and (followed or not first.head.records)
                return cls(
                    first.head, shadow, form, tracked, lambda: func(source.tensor, *rest, **kwargs)
                )

        def value_of(item: Any) -> Any:
            if type(item) in (list, tuple):
                return type(item)(map(value_of, item))
            if isinstance(item, LazyLogits):
                item.head.build(str(func))
                return item.held.tensor
            return item

        result = func(*value_of(args), **{key: value_of(item) for key, item in kwargs.items()})
        if isinstance(first, LazyLogits) and first.held.tensor.shape != first.shadow.shape:
            raise RuntimeError(f"{func} changed the logits' shape in place; fuse with loss=False")
        return result


class _Linear(torch.autograd.Function):
    """Its backward runs only if something beside the fused loss has used the logits."""

    @staticmethod
    def forward(ctx: Any, head: Head, x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, weight)
        shadow = torch.empty(*x.shape[:-1], len(weight), dtype=head.dtype, device="meta")
        return LazyLogits(head, shadow, _Form(), True, head.product)

    @staticmethod
    def backward(ctx: Any, dlogits: Any) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        if dlogits is None:
            return None, None, None, None
        (x, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        rows = dlogits.flatten(0, -2)
        return (
            None,
            dlogits @ weight.to(rows.dtype) if needs[1] else None,
            rows.t() @ x.flatten(0, -2).to(rows.dtype) if needs[2] else None,
            rows.sum(0) if needs[3] else None,
        )


def _fused_loss(
    logits: LazyLogits, target: Tensor, weight: Tensor | None = None, **options: Any
) -> Tensor | None:
    """`cross_entropy` of these arguments, or None if it needs the real logits."""
    head, (inner, outer, views, _) = logits.head, logits.form
    others_given = [options.pop(name, None) is not None for name in ("size_average", "reduce")]
    usual = logits.dim() == 2 and target.dtype is torch.int64 and not any(others_given)
    intact = logits.tracked and head.built_for is None and not head.watched and head.is_current()
    if not (usual and intact and version_of(logits) == 0) or isinstance(target, LazyLogits):
        return None
    if head.has_returned:
        head.check_later()
    x, layer_weight, bias = head.layer
    for view in views:
        x = view(x)
    (target, on_host), ignored = targets.plain_and_copy(target), options.get("ignore_index", -100)
    most = places = None
    if isinstance(x, Padded) and target.shape == x.shape[:1]:
        on_host = target.cpu() if on_host is None else on_host
        x, target, places = targets.labelled(x, on_host, ignored)
    elif on_host is not None:
        most = int((on_host != ignored).sum())
    if outer is not None:
        inner, options["softcap"] = inner * outer, abs(outer)
    options.update(class_weight=weight, logit_scale=inner, max_targets=most)
    with torch.autocast(x.device.type, head.autocast, enabled=head.autocast is not None):
        loss: Tensor = public(FUSED_LOSS)(x, layer_weight, target, bias, **options)
    head.is_bypassed = True
    for hook in (head.expire, *head.before_backward) if loss.requires_grad else ():
        loss.register_hook(hook)
    if places is not None and loss.dim():
        places = cuda.upload(places, loss.device)
        loss = loss.new_zeros(len(logits)).index_copy(0, places, loss[: len(places)])
    return loss.to(logits.dtype) if modes.autocast_dtype(x) is None else loss
