"""`apex.compare`: forward and backward of one batch, fused and plain."""

from __future__ import annotations

import contextlib
import gc
import math
import statistics
import time
from typing import Any, Callable, Iterator, Mapping, NamedTuple

import torch
from torch import Tensor, nn

import apex
from apex._core.compat.tensors import has_accumulation_hooks, leaves_behind
from apex._fuse import swap
from apex._fuse.fuse import require_module
from apex._fuse.report import FuseReport
from apex._models.libraries import transformers, trl
from apex._models.tower import cuda
from apex._models.tower.replay.replay import WATCHED_PASSES
from apex._models.trainer import rehearsal


class Run(NamedTuple):
    milliseconds: float  # The median of the timed steps.
    peak_gib: float | None  # Reserved on the GPU.
    loss: float


class Comparison(NamedTuple):
    plain: Run
    fused: Run
    gradient_difference: float  # The norm of the difference, over that of the plain gradients.
    report: FuseReport

    def __str__(self) -> str:
        lines = [f"{'':6}{'ms':>10}{'peak GiB':>10}{'loss':>12}"]
        for name, (milliseconds, peak, loss) in (("plain", self.plain), ("fused", self.fused)):
            memory = "-" if peak is None else f"{peak:.2f}"
            lines.append(f"{name:6}{milliseconds:10.1f}{memory:>10}{loss:12.6f}")
        lines.append(
            f"Forward and backward run {self.plain.milliseconds / self.fused.milliseconds:.2f} "
            f"times as fast. The losses differ by {abs(self.plain.loss - self.fused.loss):.1e}, "
            f"and the gradients by {self.gradient_difference:.1e} of their norm."
        )
        return "\n".join(lines)


def compare(target: Any, batch: Any, steps: int, options: dict[str, Any]) -> Comparison:
    if type(steps) is not int or steps < 1:
        raise ValueError(f"steps must be a positive int, got {steps!r}")
    is_trainer = transformers.is_trainer(target)
    model = target.model if is_trainer else target
    require_module(model)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    if not weights:
        raise ValueError("the model has no parameter that requires a gradient")
    if any(map(has_accumulation_hooks, weights)):
        raise ValueError(
            "apex.compare must leave the weights as they are, but they have hooks that may update "
            "them in backward; compare before those are registered"
        )
    if batch is None and not is_trainer:
        raise ValueError("batch must be given for a model; only a trainer has batches of its own")
    if is_trainer and not transformers.has_whole_weights(target):
        raise ValueError("apex.compare needs whole weights, but this trainer shards them")
    models = nn.ModuleList([model, trl.reference_of(target) if is_trainer else None])  # type: ignore[list-item]
    held = [each for each in vars(target).values() if is_trainer and isinstance(each, nn.Module)]
    involved = nn.ModuleList([model, *held])
    with _left_as_it_was(models), _figures_kept(involved), contextlib.ExitStack() as stack:
        _switch_dropout_off(models, stack)
        model.train()
        if is_trainer:
            target, loss_of = stack.enter_context(rehearsal.of(target, batch))
            options = {**options, "optimizer": False}
        else:
            loss_of = lambda: _loss_of(model, batch)  # noqa: E731
        loss_of = stack.enter_context(_other_gradients_kept(loss_of, weights))
        report = apex.fuse(target, **options)
        # Graphs are recorded after the watched passes, and then have a trial.
        warm = WATCHED_PASSES + 4 if weights[0].is_cuda else 1
        with _figures_kept(involved):
            fused, ours = _run(loss_of, weights, warm, steps)
        apex.unfuse(target)
        plain, theirs = _run(loss_of, weights, 1 + weights[0].is_cuda, steps)
    error = math.sqrt(sum(float((a.float() - b).norm()) ** 2 for a, b in zip(ours, theirs)))
    size = math.sqrt(sum(float(b.float().norm()) ** 2 for b in theirs))
    return Comparison(plain, fused, error / size if size else math.inf if error else 0.0, report)


def _loss_of(model: nn.Module, batch: Any) -> Tensor:
    if isinstance(batch, Mapping):
        output = model(**batch)
    else:
        output = model(*batch) if isinstance(batch, (tuple, list)) else model(batch)
    loss = output.get("loss") if isinstance(output, Mapping) else output
    loss = loss[0] if isinstance(loss, tuple) else loss
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise ValueError(
            "the model must return its loss for this batch: alone, first in a tuple, or under the "
            "key 'loss'. A transformers model needs labels for that."
        )
    return loss


def _run(
    loss_of: Callable[[], Tensor], weights: list[Any], warm: int, steps: int
) -> tuple[Run, list[Tensor]]:
    """Also gives the last step's gradients, on the host."""
    device, times = weights[0].device, []
    gc.collect()
    for step in range(warm + steps):
        for weight in weights:
            weight.grad = None
        if device.type == "cuda":
            torch.cuda.synchronize(device)
            if step == warm:
                torch.cuda.empty_cache()
                cuda.reset_peak(device)
        start = time.perf_counter()
        loss = loss_of()
        loss.backward()
        value = loss.item()  # It waits for backward too.
        times.append(1000 * (time.perf_counter() - start))
        del loss
        torch.clear_autocast_cache()  # The caller's autocast would keep its casts for all steps.
    peak = torch.cuda.max_memory_reserved(device) / 2**30 if device.type == "cuda" else None
    found = [torch.zeros(()) if w.grad is None else w.grad.to_dense().cpu() for w in weights]
    return Run(statistics.median(times[warm:]), peak, value), found


@contextlib.contextmanager
def _other_gradients_kept(
    loss_of: Callable[[], Tensor], weights: list[Any]
) -> Iterator[Callable[[], Tensor]]:
    """A loss may train more than the model, such as a temperature. The first one shows what."""
    known, is_first = set(map(id, weights)), True

    def watched() -> Tensor:
        nonlocal is_first
        loss = loss_of()
        for leaf in leaves_behind(loss) if is_first else ():
            if id(leaf) not in known:
                stack.callback(setattr, leaf, "grad", leaf.grad)
                leaf.grad = None
        is_first = False
        return loss

    with contextlib.ExitStack() as stack:
        yield watched


def _switch_dropout_off(model: nn.Module, stack: contextlib.ExitStack) -> None:
    """Rates stand in dropout modules, in other modules' attributes, and in configurations."""
    for module in model.modules():
        for owner in (module, vars(module).get("config")):
            for name, rate in list(getattr(owner, "__dict__", {}).items()):
                is_rate = "drop" in name or (name == "p" and "Drop" in type(owner).__name__)
                if is_rate and type(rate) is float and 0 < rate <= 1:
                    stack.callback(vars(owner).__setitem__, name, rate)
                    vars(owner)[name] = 0.0


@contextlib.contextmanager
def _left_as_it_was(model: nn.Module) -> Iterator[None]:
    """A model that was fused gets the same fusions back, with their report and all they know."""
    modules = [(m, swap.fusion_of(m), type(m), m.training) for m in model.modules()]
    gradients = [(weight, weight.grad) for weight in model.parameters()]
    gpus = sorted({weight.get_device() for weight in model.parameters() if weight.is_cuda})
    try:
        with rehearsal.random_state_kept(gpus), torch.enable_grad():
            yield
    finally:
        for module, fusion, kind, training in modules:
            swap.apply(module, fusion, moves=kind is not swap.base_of(module))
            module.training = training
        for weight, gradient in gradients:
            weight.grad = gradient


@contextlib.contextmanager
def _figures_kept(model: nn.Module) -> Iterator[None]:
    """A forward may count its calls or keep a running mean, in a buffer or in an attribute."""
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    places = [
        (module, name, value)
        for module in model.modules()
        for name, value in (*vars(module).items(), *module.named_buffers(recurse=False))
        if value is None or isinstance(value, (int, float, Tensor))
    ]
    try:
        yield
    finally:
        for module, name, value in places:
            if getattr(module, name, None) is not value:
                setattr(module, name, value)
        with torch.no_grad():
            for buffer, before in buffers:
                if buffer.shape == before.shape and not torch.equal(buffer, before):
                    buffer.copy_(before)
