"""This family's part in `apex.fuse`: all rules in their order, and trainers."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

from apex._fuse import fuse as engine
from apex._fuse.options import Options
from apex._fuse.parts.linear import FP8
from apex._fuse.report import FuseReport
from apex._models.compare import compare
from apex._models.head import loss
from apex._models.libraries import diffusers, transformers, trl
from apex._models.rules import (
    attention,
    attention_copies,
    attention_parts,
    concatenation,
    dropout,
    experts,
    fork,
    four_bit,
    fp8,
    gated_norm,
    insertions,
    lora,
    masks,
    modulation,
    narrowing,
    patch_embedding,
    processors,
    projections,
    residual,
    rotary,
    sinks,
)
from apex._models.rules.linear_attention import rule as linear_attention
from apex._models.tower import cuda
from apex._models.tower import rules as tower
from apex._models.trainer import attachment, losses, optimizer, waits, window

RULES = (
    gated_norm.RULE,  # Without its gate, such a module may pass for a plain norm.
    *engine.RULES,
    *experts.RULES,
    four_bit.RULE,
    lora.RULE,
    patch_embedding.RULE,
    concatenation.RULE,
    modulation.RULE,
    residual.RULE,
    dropout.RULE,
    fork.RULE,
    processors.RULE,
    rotary.RULE,
    *projections.RULES,
    linear_attention.RULE,
    masks.RULE,
    insertions.RULE,
    attention_parts.RULE,
    attention_copies.RULE,
    attention.RULE,
    sinks.RULE,
    narrowing.RULE,
)
RULE_NAMES = (*(rule.name for rule in RULES), FP8, loss.NAME, *tower.NAMES)


def _fuse_model(model: Any, options: Options, is_trainers: bool, report: FuseReport) -> None:
    rules = [*RULES, *fp8.rules_for(model, options, report)]
    if options.loss or (options.loss is None and is_trainers):
        rules.append(loss.rule_for(model, report))
    rules += tower.rules_for(model, options, is_trainers, report)
    engine.apply_rules(model, rules, options, report)
    diffusers.register_blocks(model)


def _fuse_reference(trainer: Any, options: Options, report: FuseReport) -> None:
    """It must round as the model does. Its calls count in the same report."""
    reference = trl.reference_of(trainer)
    if reference is None:
        return
    swapped, left_alone, notes = report.swapped, report.left_alone, report.notes
    report.swapped, report.left_alone, report.notes = {}, {}, []
    _fuse_model(reference, options, True, report)
    for known, new in ((swapped, report.swapped), (left_alone, report.left_alone)):
        known.update({f"ref_model.{name}".rstrip("."): text for name, text in new.items()})
    report.swapped, report.left_alone, report.notes = swapped, left_alone, notes


def fuse(target: Any, options: Options, report: FuseReport) -> None:
    is_trainer = transformers.is_trainer(target)
    model = target.model if is_trainer else target
    engine.require_module(model)
    if options.optimizer and not is_trainer:
        raise ValueError("optimizer=True needs a transformers Trainer, but a model was given")
    engine.check_exclusions(
        model, [*RULE_NAMES, optimizer.NAME, window.NAME], options.exclude or ()
    )
    earlier = engine.earlier_options(model)
    options = fp8.settled(target, model, options.after(earlier), options.fp8)
    if options.memory != earlier.memory:
        cuda.lift_caps()
    _fuse_model(model, options, is_trainer, report)
    if not is_trainer:
        return
    attachment.detach(target)
    _fuse_reference(target, options, report)
    if options.optimizer is not False and optimizer.NAME not in options.exclude:
        optimizer.fuse(target, bool(options.optimizer), report)
    if options.loss is not False and loss.NAME not in options.exclude:
        losses.fuse(target)
    if not options.memory and window.NAME not in options.exclude:
        window.fuse(target, report)
    waits.fuse(target)
    make_model = target.call_model_init

    def make_fused_model(*args: Any, **kwargs: Any) -> Any:
        model = make_model(*args, **kwargs)
        notes = list(report.notes)
        _fuse_model(model, options, True, report)
        report.notes[:] = notes
        return model

    attachment.attach(target, target, "call_model_init", make_fused_model)


def unfuse(target: Any) -> None:
    is_trainer = transformers.is_trainer(target)
    engine.restore(target.model if is_trainer else target)
    cuda.lift_caps()
    if is_trainer:
        attachment.detach(target)
        if trl.reference_of(target) is not None:
            engine.restore(target.ref_model)


EXTENSION = SimpleNamespace(fuse=fuse, unfuse=unfuse, compare=compare)
