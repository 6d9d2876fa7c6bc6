"""The rules that act on a whole pass. Each switches on its part of the layer's tower."""

from __future__ import annotations

from typing import Any, Callable

from torch import nn

from apex._core.compat.symbols import HAS_SYMBOLS
from apex._fuse.options import Options
from apex._fuse.parts.linear import has_rule
from apex._fuse.parts.norm import formula_of
from apex._fuse.report import GRAPH_RULE, FuseReport, Graphs
from apex._fuse.rule import Edit, Rule, Unproven, Wrapper
from apex._fuse.rules import mlp
from apex._fuse.swap import class_forward
from apex._models.libraries import diffusers, transformers
from apex._models.rules.linear_attention import steps as linear_attention
from apex._models.tower import cuda, tower
from apex._models.tower.arguments import parameters_of
from apex._models.tower.memory import handover, plan, tiles
from apex._models.tower.packing import batch, packing, passes, prompts, scope
from apex._models.tower.replay.replay import Replay

NAMES = (passes.WINDOW, passes.UNPAD, prompts.RULE, plan.RULE, GRAPH_RULE)


def _takes_mask(layer: nn.Module) -> bool:
    forward = class_forward(layer)
    return forward is not None and transformers.MASK_ARGUMENT in parameters_of(forward)


def _packing_of(owner: tower.Tower, layer: nn.Module) -> packing.Packing:
    if not HAS_SYMBOLS:
        raise Unproven("packing needs PyTorch 2.8 or newer")
    owner.packing = owner.packing or packing.Packing()
    owner.packing.has_sinks |= any(map(transformers.has_sinks, layer.modules()))
    owner.packing.carries |= any(has_rule(m, linear_attention.NAME) for m in layer.modules())
    return owner.packing


def rules_for(
    model: nn.Module, options: Options, is_trainers: bool, report: FuseReport
) -> list[Rule]:
    lists = list(tower.find(model))
    trained = sum(
        p.numel() for p in model.parameters() if p.requires_grad and not nn.parameter.is_lazy(p)
    )
    towers: dict[int, tower.Tower] = {}
    for layers in lists:
        towers.update(dict.fromkeys(map(id, layers), tower.Tower(layers, options.memory, trained)))
    inside = {id(module) for layers in lists for layer in layers for module in layer.modules()}
    windowed = {
        id(towers[id(ls[0])])
        for ls in lists
        if any(transformers.has_window(m) for each in ls for m in each.modules())
    }
    handed = {id(layer) for layer in diffusers.checkpointed_layers(model)}
    packs = any(_takes_mask(layers[0]) for layers in lists)

    def for_layers(offer: Callable[[tower.Tower, Any], Any]) -> Callable[[Any], Wrapper | None]:
        def for_module(module: Any) -> Wrapper | None:
            owner = towers.get(id(module))
            return Wrapper(owner.call, owner.forward) if owner and offer(owner, module) else None

        return for_module

    @for_layers
    def window(owner: tower.Tower, layer: nn.Module) -> bool:
        if id(owner) in windowed and _takes_mask(layer):
            _packing_of(owner, layer).windows = True
        return bool(owner.packing and owner.packing.windows)

    @for_layers
    def unpad_layer(owner: tower.Tower, layer: nn.Module) -> bool:
        if _takes_mask(layer):
            found = _packing_of(owner, layer)
            found.unpads, found.promised = True, bool(options.unpad)
        return _takes_mask(layer)

    def unpad(module: nn.Module) -> Wrapper | None:
        if id(module) in inside or not packs:
            return unpad_layer(module)
        if module is model:
            return Wrapper(scope.enclose, listed=False)
        return Wrapper(scope.by_token, listed=False) if formula_of(module) else None

    @for_layers
    def share(owner: tower.Tower, layer: nn.Module) -> bool:
        if owner.packing is not None and owner.packing.unpads:
            owner.packing.shares = any(vars(m).get("is_causal") is True for m in layer.modules())
        return bool(owner.packing and owner.packing.shares)

    @for_layers
    def memory_of_layer(owner: tower.Tower, layer: nn.Module) -> bool:
        owner.plans_memory = transformers.can_checkpoint(layer)
        return owner.plans_memory or id(layer) in handed

    def memory(module: nn.Module) -> Edit | Wrapper | None:
        if diffusers.checkpoints_layers(module) and id(module) not in towers:
            return handover.EDIT
        if (
            options.memory
            and id(module) in inside
            and id(module) not in towers
            and mlp.is_mlp(module)
        ):
            return Wrapper(forward=tiles.in_tiles, listed=False)
        return memory_of_layer(module)

    @for_layers
    def graphs(owner: tower.Tower, layer: nn.Module) -> bool:
        if not owner.replays:
            owner.replays = {grad: Replay(options.graphs is None) for grad in (False, True)}
        return True

    rules = [Rule(passes.WINDOW, window, [batch.KERNEL])]
    unpads = options.unpad
    if unpads is None:
        unpads = is_trainers or options.loss or options.graphs
    if unpads:
        rules += [
            Rule(passes.UNPAD, unpad, [batch.KERNEL]),
            Rule(prompts.RULE, share, [batch.KERNEL]),
        ]
    if options.unpad and not packs:
        report.notes.append(
            "unpad=True does nothing here: no list of like layers takes an attention_mask"
        )
    if options.memory is not False and cuda.HAS_MEMORY_PLANS:
        rules.append(Rule(plan.RULE, memory))
    if options.memory and not (
        cuda.HAS_MEMORY_PLANS
        and any(transformers.can_checkpoint(ls[0]) or id(ls[0]) in handed for ls in lists)
    ):
        report.notes.append(
            "memory does nothing here: it needs PyTorch 2.5, and layers that can be checkpointed"
        )
    if options.graphs or (options.graphs is None and is_trainers):
        objection = cuda.why_no_graphs() or ("the model has no list of like layers" * (not lists))
        if not objection:
            rules.append(Rule(GRAPH_RULE, graphs))
            report.graphs = Graphs(report)
        elif options.graphs:
            report.notes.append(f"graphs=True does nothing here: {objection}")
    return rules
