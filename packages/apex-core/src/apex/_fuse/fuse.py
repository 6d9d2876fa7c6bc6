"""`apex.fuse`: shows every module of a model to every rule, in one order."""

from __future__ import annotations

import difflib
from typing import Any, Sequence

from torch import nn
from torch.nn.utils import parametrize

from apex._core.family import how_to_install, installed_families, resolve
from apex._core.settings import switch
from apex._fuse import swap
from apex._fuse.options import Options
from apex._fuse.report import FuseReport
from apex._fuse.rule import Edit, Replacement, Rule, Unproven, Wrapper, public
from apex._fuse.rules import inline_mlp, mlp, norm

RULES = (*norm.RULES, *mlp.RULES, inline_mlp.RULE)


def _extension() -> Any:
    """The module with the `fuse` and `unfuse` of the family that knows more, if it is installed."""
    paths = [family.extends_fuse for family in installed_families() if family.extends_fuse]
    return resolve(paths[0]) if paths else None


def require_module(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"model must be a torch.nn.Module, got {type(model).__name__}. "
            "With apex-models installed, it may also be a transformers Trainer."
        )


def fuse(target: Any, options: Options) -> FuseReport:
    report, extension = FuseReport(), _extension()
    if not switch("APEX_FUSE", default=True):
        report.notes.append("APEX_FUSE=0 is set, so apex.fuse does nothing")
    elif extension is not None:
        extension.fuse(target, options, report)
    else:
        require_module(target)
        for name in ("loss", "graphs", "unpad", "memory", "optimizer", "fp8"):
            if getattr(options, name):
                remedy = how_to_install("apex-models")
                raise ModuleNotFoundError(f"the option {name} needs apex-models. {remedy}")
        apply_rules(target, RULES, options.after(earlier_options(target)), report)
    return report


def unfuse(target: Any) -> None:
    extension = _extension()
    (restore if extension is None else extension.unfuse)(target)


def compare(*arguments: Any) -> Any:
    extension = _extension()
    if extension is None:
        remedy = how_to_install("apex-models")
        raise ModuleNotFoundError(f"apex.compare needs apex-models. {remedy}")
    return extension.compare(*arguments)


def restore(model: nn.Module) -> None:
    require_module(model)
    for module in model.modules():
        swap.apply(module, None)


def earlier_options(model: nn.Module) -> Options:
    """Those with which the outermost part of `model` has been fused, if one has."""
    fusions = filter(None, map(swap.fusion_of, model.modules()))
    return next((fusion.options for fusion in fusions), Options())


def check_exclusions(model: nn.Module, rules: Sequence[str], exclude: Sequence[str]) -> None:
    known = [*rules, *(name for name, _ in model.named_modules(remove_duplicate=False))]
    for name in sorted(set(exclude).difference(known)):
        close = difflib.get_close_matches(name, known, 1)
        raise ValueError(
            f"exclude has {name!r}, which is no name in model.named_modules() and none of the "
            f"rules {', '.join(dict.fromkeys(rules))}." + f" Did you mean {close}?" * bool(close)
        )


def _was_excluded(module: nn.Module) -> bool:
    """By the marks on its parts, since its name changes when a library wraps the model."""
    fusion, children = swap.fusion_of(module), list(module.children())
    if fusion is not None:
        return not fusion.offers
    return bool(children) and all(map(_was_excluded, children))


def apply_rules(
    model: nn.Module, rules: Sequence[Rule], options: Options, report: FuseReport
) -> None:
    """Modules that have been fused before start afresh."""
    named = dict(model.named_modules(remove_duplicate=False))
    excluded = {id(m) for name in named.keys() & options.exclude for m in named[name].modules()}
    if options.exclude and options.exclude == earlier_options(model).exclude:
        excluded.update(id(module) for module in named.values() if _was_excluded(module))
    rules = [rule for rule in rules if rule.name not in options.exclude]
    modules = [(name, m) for name, m in model.named_modules() if swap.class_forward(m) is not None]
    # Inner modules come first, since what a layer gains depends on what became of its norms.
    for name, module in reversed(modules):
        offers = {} if id(module) in excluded else _offers(name, module, rules, report)
        is_marked = offers or (id(module) in excluded and next(module.children(), None) is None)
        base = swap.base_of(module)
        swap.apply(module, swap.Fusion(base, offers, name, report, options) if is_marked else None)
        listed = [rule for rule, offer in offers.items() if getattr(offer, "listed", True)]
        if listed:
            report.swapped[name] = ", ".join(listed)
    moved = {swap.base_of(module) for _, module in modules if swap.fusion_of(module)}
    for _, module in modules:  # Like layers must share a class, by which FSDP's policies find them.
        if type(module) in moved and next(module.children(), None) is not None:
            swap.apply(module, None, moves=True)
    for outcomes in (report.swapped, report.left_alone):
        outcomes.update({name: outcomes.pop(name) for name, _ in modules if name in outcomes})


def _offers(name: str, module: Any, rules: Sequence[Rule], report: FuseReport) -> dict[str, Any]:
    """Those that the module can take. The others' reasons go into the report."""
    offers: dict[str, Any] = {}
    reasons: dict[str, str | None] = {}
    for rule in rules:
        try:
            offer = rule.offer(module)
        except Unproven as reason:
            reasons[rule.name] = str(reason)
        except Exception as error:  # No model is so odd that it cannot stay as it is.
            reasons[rule.name] = f"the rule {rule.name} failed on it with {error!r}"
        else:
            is_replaced = any(isinstance(other, Replacement) for other in offers.values())
            if offer is not None and (isinstance(offer, Wrapper) or not is_replaced):
                offers[rule.name] = offer
    forward, edits = swap.class_forward(module), swap.edits_of(offers)
    # PyTorch's own layers choose among fast paths of their own.
    is_pytorchs = (getattr(forward, "__module__", None) or "").startswith("torch.")
    outcomes = {} if is_pytorchs else swap.edited(forward, edits)[1]
    reasons.update(outcomes)
    for rule in rules:
        offer = offers.get(rule.name)
        if isinstance(offer, Edit) and outcomes.get(rule.name, "") is not None:
            del offers[rule.name]
        elif offer is not None:
            try:
                _check(module, rule, offer)
            except Unproven as reason:
                del offers[rule.name]
                reasons[rule.name] = str(reason)
    for why in filter(None, reasons.values()):
        report.leave_alone(name, type(module).__name__, str(why))
    return offers


def _check(module: nn.Module, rule: Rule, offer: Any) -> None:
    for path in rule.needs:
        public(path)
    if not isinstance(offer, Wrapper) or offer.forward is not None:
        swap.check_forward(module)
    if isinstance(offer, Replacement) and parametrize.is_parametrized(module):
        raise Unproven("it is parametrized")
