"""Gives one module what its rules have offered, and leaves everything else about it as it was.

The module moves to a subclass of the same name, of which each class has one, since libraries tell
like layers by their class. All else that is ours stands in one attribute, its `Fusion`.
"""

from __future__ import annotations

import copy
import functools
from operator import itemgetter
from types import BuiltinFunctionType, MethodType
from typing import Any, Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from apex._core import compat, modes
from apex._core.compat.modules import REPLICATE
from apex._core.compat.state import dispatch_modes_paused, is_compiling
from apex._fuse.proof import source
from apex._fuse.report import FuseReport
from apex._fuse.rule import Edit, Replacement, Unproven, Wrapper, is_plain, why_not_plain

KEY = "_apex"
_FUNCTIONAL = vars(functional)
# Our kernels stand for these, which a module's code looks up only as it runs.
_functions = itemgetter("dropout", "gelu", "layer_norm", "linear", "relu", "silu")
# DeepSpeed's `linear` computes the same.
_HOMES = ("torch.nn.functional", "torch._jit_internal", "deepspeed.", "apex.")


class Fusion:
    """A module's offers by their rules' names, and the functions that they add up to.

    One without offers marks a module that the user has excluded, which no neighbour joins.
    """

    __slots__ = (
        "call", "forward", "name", "offers", "options", "original", "original_call", "part",
        "report",
    )  # fmt: skip

    def __init__(
        self, base: Any, offers: Mapping[str, Any], name: str, report: FuseReport, options: Any
    ) -> None:
        self.offers, self.name, self.report, self.options = offers, name, report, options
        self.original, self.original_call, self.part = base.forward, base.__call__, None
        self.forward = edited(base.forward, edits_of(offers))[0] or base.forward
        self.call: Any = None
        for rule, offer in offers.items():
            if isinstance(offer, Replacement):
                self.forward, self.part = _replaced(rule, offer, base.forward, report), offer.part
        for offer in dict.fromkeys(offers.values()):  # Rules may share a wrapper.
            if isinstance(offer, Wrapper) and offer.forward is not None:
                self.forward = functools.partial(offer.forward, self.forward)
            if isinstance(offer, Wrapper) and offer.call is not None:
                self.call = functools.partial(offer.call, self.call or base.__call__)

    def __reduce__(self) -> Any:
        """For a class that pickles or copies itself in a way of its own."""
        return (tuple, ())


def fusion_of(module: Any) -> Fusion | None:
    return module.__dict__.get(KEY) or None  # type: ignore[no-any-return]


def is_bare(module: nn.Module) -> bool:
    """Whether a rule may do the work of a call in the module's place: no hook, and not excluded."""
    fusion = module.__dict__.get(KEY)
    return not (compat.call_is_observed(module) or (fusion and not fusion.offers))


def part_of(module: Any, *inputs: Any) -> Any:
    """What the module's own rule says that a call would do, if it would do nothing else."""
    fusion = module.__dict__.get(KEY)
    if not fusion or fusion.part is None or compat.call_is_observed(module):
        return None
    return fusion.part(module, *inputs)


def count(module: Any, rule: str, reason: str | None = None, calls: int = 1) -> None:
    """Note that a call of `module` ran fused under `rule`, or why it did not."""
    fusion = module.__dict__.get(KEY)
    if fusion:
        fusion.report.outcomes[rule, reason] += calls


def base_of(module: nn.Module) -> Any:
    """The class that the module had when it was first fused, or else its present one."""
    return getattr(type(module), "_apex_base", type(module))


def class_forward(module: nn.Module) -> Any:
    """The `forward` that the module has without us. The class of a scripted module has none."""
    forward = getattr(type(module), "forward", None)
    base = getattr(forward, "_apex_base", None)
    return forward if base is None else base.forward


def probe(module: nn.Module, *inputs: Tensor) -> Tensor:
    """What the original `forward` gives for them, unseen by autograd and by dispatch modes."""
    with torch.no_grad(), dispatch_modes_paused():
        y: Tensor = class_forward(module)(module, *inputs)
    torch.clear_autocast_cache()  # It may now hold copies of weights that pass no gradient on.
    return y


def edits_of(offers: Mapping[str, Any]) -> tuple[tuple[str, Edit], ...]:
    return tuple(item for item in offers.items() if isinstance(item[1], Edit))


@functools.lru_cache(maxsize=1024)
def edited(forward: Any, edits: tuple[tuple[str, Edit], ...]) -> tuple[Any, dict[str, str | None]]:
    """The edited copy or None, and for each edit that found its kind, its objection or None."""
    outcomes: dict[str, str | None] = {}

    def edit(definition: Any, namespace: dict[str, Any]) -> bool:
        for rule, (rewrite, facts, _) in edits:
            try:
                if rewrite(definition, namespace, *facts):
                    outcomes[rule] = None
            except Unproven as reason:
                outcomes[rule] = str(reason)
        return None in outcomes.values()

    helpers = {f"_apex_{helper.__name__}": helper for _, each in edits for helper in each.helpers}
    return source.rewritten(forward, edit, helpers) if edits else None, outcomes


def _replaced(rule: str, offer: Replacement, original: Any, report: FuseReport) -> Any:
    fast, outcomes, fused = offer.forward, report.outcomes, (rule, None)

    def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        try:
            if offer.any_arguments:
                result = fast(module, *args, **kwargs)
            elif len(args) + len(kwargs) == 1:
                x = args[0] if args else kwargs.get(original.__code__.co_varnames[1])
                if not is_plain(x):
                    raise Unproven(why_not_plain(x))
                result = fast(module, x)
            else:
                raise Unproven("it is called with more than its input")
        except Unproven as reason:
            outcomes[rule, str(reason)] += 1
        else:
            outcomes[fused] += 1
            return result
        return original(module, *args, **kwargs)

    return forward


def _methods(module: nn.Module) -> list[str]:
    """A library that wraps `forward` keeps the method under another name."""
    return [
        name
        for name, value in vars(module).items()
        if isinstance(value, MethodType)
        and value.__self__ is module
        and value.__func__ is type(module).forward
    ]


def check_forward(module: nn.Module) -> None:
    """Raises unless a new `forward` would be called."""
    # Only the wrapper of `device_map` is known to look the method up for each call.
    if "forward" in vars(module) and {"forward", "_old_forward"}.isdisjoint(_methods(module)):
        owner = source.home(vars(module)["forward"]).partition(".")[0] or "another library"
        advice = "; call apex.fuse before Accelerator.prepare" * (owner in ("accelerate", "torch"))
        if fusion_of(module) is None:  # Else it wraps our method, which finds the new `Fusion`.
            raise Unproven(f"{owner} has replaced its forward{advice}")


def apply(module: nn.Module, fusion: Fusion | None, moves: bool = False) -> None:
    """Give `module` this fusion in place of any that it has. None restores the module.

    With `moves`, it takes the subclass all the same.
    """
    if fusion is None:
        vars(module).pop(KEY, None)
    else:
        vars(module)[KEY] = fusion
    base, methods = base_of(module), _methods(module)
    kind = _subclass(base) if fusion or moves else base
    # FSDP2 or a parametrization may have derived a class from ours, which then has to stay.
    if type(module) is not kind and type(module) in (base, _subclass(base)):
        module.__class__ = kind
        vars(module).update(dict.fromkeys(methods, MethodType(kind.forward, module)))


@functools.lru_cache(maxsize=8)
def _are_pytorchs(functions: tuple[Any, ...]) -> bool:
    return all(
        isinstance(each, BuiltinFunctionType) or source.home(each).startswith(_HOMES)
        for each in functions
    )


@functools.lru_cache(maxsize=None)
def _subclass(base: Any) -> Any:
    """A compiler or a tracer gets the original steps, which it can fuse with their neighbours."""

    @functools.wraps(base.forward)
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        fusion = None if modes.is_traced() else self.__dict__.get(KEY)
        if fusion and base.forward is fusion.original:
            if _are_pytorchs(_functions(_FUNCTIONAL)):
                return fusion.forward(self, *args, **kwargs)
            for rule in fusion.offers:
                count(self, rule, "a function of torch.nn.functional has been replaced")
        return base.forward(self, *args, **kwargs)

    def __call__(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        fusion = None if is_compiling() else self.__dict__.get(KEY)
        is_wrapped = fusion and fusion.call is not None and base.__call__ is fusion.original_call
        if is_wrapped and not modes.is_traced() and _are_pytorchs(_functions(_FUNCTIONAL)):
            return fusion.call(self, *args, **kwargs)  # type: ignore[union-attr]
        return base.__call__(self, *args, **kwargs)

    def own_state(self: nn.Module) -> Any:
        state = getattr(base, "__getstate__", vars)(self)
        return {k: v for k, v in state.items() if k != KEY} if isinstance(state, dict) else state

    def __reduce_ex__(self: nn.Module, protocol: int) -> Any:
        """A pickle holds the original class, so it opens without us."""
        return (object.__new__, (base,), own_state(self), *base.__reduce_ex__(self, 2)[3:])

    def __deepcopy__(self: nn.Module, memo: dict[int, Any]) -> nn.Module:
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(own_state(self), memo))
        fusion = fusion_of(self)
        if fusion is not None:
            vars(twin)[KEY] = fusion
        return twin

    def replicate(self: nn.Module) -> nn.Module:
        """`nn.DataParallel` makes its replicas anew in each step, too often to prove them."""
        replica: nn.Module = getattr(base, REPLICATE)(self)
        apply(replica, None)
        return replica

    vars(forward)["_apex_base"] = base
    members: dict[str, Any] = {"forward": forward, "__call__": __call__, REPLICATE: replicate}
    members.update(__module__=base.__module__, __qualname__=base.__qualname__, _apex_base=base)
    if all(
        getattr(base, name) is getattr(object, name) for name in ("__reduce__", "__reduce_ex__")
    ):
        members["__reduce_ex__"] = __reduce_ex__
        if not hasattr(base, "__deepcopy__"):
            members["__deepcopy__"] = __deepcopy__
    return type(base)(base.__name__, (base,), members)
