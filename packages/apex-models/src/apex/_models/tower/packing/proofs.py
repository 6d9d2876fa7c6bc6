"""Which of a tower's layers may run packed, in the state that they are in now."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Iterator, NamedTuple

import torch
from torch import Tensor, nn

from apex._core import compat
from apex._core.compat.modules import tree_flatten
from apex._fuse.parts.linear import FP8, fp8_pause, has_rule
from apex._fuse.proof.symbolic import CONSTANTS
from apex._fuse.rule import Unproven
from apex._fuse.swap import KEY
from apex._models.libraries import bitsandbytes, peft, transformers
from apex._models.proof import tokens
from apex._models.proof.conduct import Conduct
from apex._models.proof.snapshot import Snapshot, uncounted, versions
from apex._models.tower import cuda
from apex._models.tower.arguments import Arguments
from apex._models.tower.packing.layout import Layout

# A layer goes back and forth between a few states: training, evaluation, adapters switched off.
_MOST_STATES = 6
_MOST_PROOFS = 48  # Each takes a few tenths of a second.
_ROUNDINGS = 4  # How far a token's packed result may lie from the plain one.


class _Verdict(NamedTuple):
    form: Any
    snapshot: Snapshot
    objection: str | None
    unshared: str | None  # Why tokens with equal inputs might differ in their results.


class Proofs:
    def __init__(self) -> None:
        self._verdicts: dict[int, list[_Verdict]] = {}  # By the layer's place.
        self._objections: list[tuple[Any, Any]] = []  # By what layers have in common.
        self.rounded_to: set[torch.dtype] = set()  # Inside layers, whatever their results have.

    def is_known(self, place: int, layer: nn.Module, form: Any = None) -> _Verdict | None:
        """None if the layer must be examined. Raises `Unproven` if it has been, in vain."""
        for verdict in self._verdicts.get(place, ()):
            if (form is None or verdict.form == form) and verdict.snapshot.holds(layer):
                if verdict.objection is not None:
                    raise Unproven(verdict.objection)
                return verdict
        return None

    def examine(
        self,
        place: int,
        layer: nn.Module,
        form: Any,
        call: Callable[[], Any],
        forward: Callable[..., Any],
        arguments: tuple[Arguments, Arguments],
        layout: Layout,
    ) -> tuple[Any, str | None, str | None]:
        """The result of `call`, which is the user's, and any objections to packing and sharing.

        `arguments` are its own, and the packed ones.
        """
        conduct, given = Conduct(), arguments[0].tensors()
        before, numbers = versions(given), cuda.random_state(layout.device)
        found = conduct.watch(call, layout.device)
        draws = not torch.equal(numbers, cuda.random_state(layout.device))
        unshared = "a layer draws random numbers, as dropout does" if draws else None
        self.rounded_to.update(bitsandbytes.compute_dtypes(layer))
        if any(has_rule(module, FP8) for module in layer.modules()):
            self.rounded_to.add(torch.float8_e4m3fn)
        try:
            snapshot = Snapshot(layer, conduct.reads)
        except Unproven as reason:
            return found, str(reason), None
        objection = conduct.objection
        if conduct.has_own_backward:
            objection = "a layer has a backward of its own, which may mix its tokens"
        if versions(given) != before:
            objection = "a layer writes to its arguments"
        if objection is None:
            reads = [
                (name, id(table[name])) for table, name, _ in conduct.reads if conduct.stranger
            ]
            with uncounted(layer):
                objection, looks_ahead = self._objection(
                    layer, (form, reads), forward, arguments, layout, snapshot
                )
            unshared = "a layer's attention is not causal" if looks_ahead else unshared
        verdicts = self._verdicts.get(place, [])
        self._verdicts[place] = [_Verdict(form, snapshot, objection, unshared), *verdicts][
            :_MOST_STATES
        ]
        return found, objection, unshared

    def _objection(
        self,
        layer: Any,
        form: Any,
        forward: Any,
        arguments: Any,
        layout: Layout,
        snapshot: Snapshot,
    ) -> tuple[str | None, bool]:
        """With whether a token may see later ones.

        Like layers share a proof. That of a layer which uses its number serves no other.
        """
        packed, grad = arguments[1], form[0][0]
        for any_number in (True, False):
            key = (form, _signature(layer, any_number))
            known = [objection for other, objection in self._objections if other == key]
            if not known and len(self._objections) >= _MOST_PROOFS:
                return "its layers or their arguments keep changing", True
            if not known:
                try:
                    by_token = [layout.has_tokens(leaf) for leaf in arguments[0].leaves]
                    by_token[packed.mask_at] = False
                    run = lambda leaves: packed.call(forward, layer, leaves)  # noqa: E731
                    mask = arguments[0].leaves[packed.mask_at]
                    how = grad, any_number, None if mask is None else mask.is_floating_point()
                    ahead = tokens.prove(layer, run, packed, by_token, *how)
                    _check_unchanged(layer, snapshot)
                    _compare(layer, forward, arguments, layout)
                    _check_unchanged(layer, snapshot)
                    known = [(None, ahead)]
                except Unproven as reason:
                    known = [(str(reason), True)]
                    if not snapshot.holds(layer):
                        snapshot.restore(layer)
                self._objections.append((key, known[0]))
            if known[0][0] != tokens.USES_NUMBER:
                break
        return known[0]  # type: ignore[no-any-return]


def _check_unchanged(layer: nn.Module, snapshot: Snapshot) -> None:
    if not snapshot.holds(layer):
        raise Unproven("a layer records something, or changes its own attributes")


def _signature(layer: nn.Module, any_number: bool) -> Any:
    """Equal for layers whose code takes the same course."""
    numbers = {(id(module), name) for module, name in tokens.numbers_of(layer) if any_number}

    def described(value: Any) -> Any:
        if isinstance(value, CONSTANTS):
            return type(value), value
        if isinstance(value, Tensor):
            return type(value), value.shape, value.dtype, value.requires_grad
        if isinstance(value, dict):
            return [(key, described(item)) for key, item in value.items()]
        if isinstance(value, (list, tuple, set)):
            return list(map(described, value))
        if isinstance(value, nn.Module):
            return type(value)
        if isinstance(value, functools.partial):
            return described((value.func, value.args, value.keywords))
        if type(value).__module__.partition(".")[0] in ("transformers", "bitsandbytes", "peft"):
            return type(value), [item for item in vars(value).items() if type(item[1]) in CONSTANTS]
        return getattr(value, "__func__", value)

    def is_read(module: nn.Module, name: str) -> bool:
        outside = (
            name in (KEY, transformers.CHECKPOINTING) or "_hook" in name or "composable" in name
        )
        is_note = name == peft.NOTES and peft.is_lora(module)
        return not (outside or is_note) and (id(module), name) not in numbers

    return [
        (
            type(module),
            [(k, described(v)) for k, v in vars(module).items() if is_read(module, k)],
        )
        for module in layer.modules()
    ]


def _own(leaf: Any) -> Any:
    """A trial must not write to the model's tables."""
    return leaf.copy() if transformers.is_table(leaf) else leaf


def _compare(layer: nn.Module, forward: Any, arguments: Any, layout: Layout) -> None:
    """A second guard, on the real batch."""
    device = layout.device
    records = {name: len(entries) for name, entries in transformers.records().items()}
    try:
        numbers, cast = cuda.random_numbers_from(device), cuda.autocast_without_cache(device)
        with torch.no_grad(), numbers, cast, _evaluating(layer), fp8_pause():
            plain, packed = (
                first_tensor(each.call(forward, layer, list(map(_own, each.leaves))))
                for each in arguments
            )
    finally:
        for name, count in records.items():
            del transformers.records()[name][count:]
    count = layout.count
    sighted = slice(None) if layout.sequences.blind is None else ~layout.sequences.blind
    packed, plain = packed[0, :count][sighted], layout.pack(plain)[0, :count][sighted]
    if not is_close(packed, plain, *bitsandbytes.compute_dtypes(layer)):
        raise Unproven("a layer's results changed when it was tried without its padding")


def first_tensor(result: Any) -> Tensor:
    return next(leaf for leaf in tree_flatten(result)[0] if isinstance(leaf, Tensor))


def is_close(found: Tensor, plain: Tensor, *rounded_to: torch.dtype) -> bool:
    """Token by token, but for the few that a router may have rounded to other experts."""
    # Under autocast or TF32 an fp32 result is no more exact than a 16-bit one.
    coarse = compat.autocast_dtype(found.device.type) or found.dtype
    rounding = max(torch.finfo(dtype).eps for dtype in (coarse, *rounded_to))
    rounding = max(rounding, 1e-3 if compat.matmul_uses_tf32() else 1e-4)
    errors, sizes = ((x.float()).norm(dim=-1) for x in (found - plain, plain))
    return bool((errors <= _ROUNDINGS * rounding * sizes).float().mean() >= 0.9)


@contextlib.contextmanager
def _evaluating(layer: nn.Module) -> Iterator[None]:
    """Dropout would draw other masks for other shapes."""
    modes = {module: module.training for module in layer.modules()}
    try:
        for module in modes:
            module.training = False
        yield
    finally:
        for module, training in modes.items():
            module.training = training
