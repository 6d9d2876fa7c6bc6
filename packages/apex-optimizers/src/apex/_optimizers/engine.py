"""The multi-tensor engine: applies a rule to parallel lists of tensors of any kind."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor

from apex._core import compat
from apex._core.dispatch import Operation
from apex._optimizers import eager, launcher, shards
from apex._optimizers.controls import Controls
from apex._optimizers.job import Job
from apex._optimizers.layout import Bucket, Lists, known_layout, memory_order, new_layout
from apex._optimizers.plans import Spec


class Batch:
    """Parallel lists of tensors, checked. `names` are for error messages.

    For an update rule the lists are gradients, weights, then state. With `model`, one more list
    receives the new weights, rounded: `"w"` overwrites it, while `"u"` first takes over into the
    weights any of its elements that were changed from outside. `state` has the positions of the
    lists that an optimizer owns, and that autograd therefore has not saved.

    A list that is named by a key of `narrow.py` has that format. Remainders take the place of the
    model's list, with `"u"`.

    A batch serves one step: no tensor may be moved while it is in use.
    """

    def __init__(
        self, lists: Lists, names: Sequence[str], model: str = "", state: range = range(0)
    ) -> None:
        self.names = names
        self.model = model
        self.state = state
        self.given = self.lists = lists
        self.addresses: dict[int, bytes] = {}
        layout = known_layout(lists, names)
        if layout is None and any(map(shards.has_dtensor, lists)):
            self.lists = shards.local_lists(lists, names)
            layout = known_layout(self.lists, names)
        self.layout = layout or new_layout(self.lists, names)

    def __len__(self) -> int:
        return len(self.lists[0])

    def require_writable(self, roles: str) -> None:
        for at, index in self.layout.expanded.items():
            if roles[at] in "wu":
                raise RuntimeError(
                    f"{self.names[at]}[{index}] is written, so its elements must not share memory, "
                    f"got strides {self.lists[at][index].stride()}; clone it"
                )


class Rule:
    """An elementwise operation over a batch: a kernel, and its statement in PyTorch."""

    def __init__(
        self, spec: Spec, statement: eager.Statement, shortcut: eager.Shortcut | None = None
    ) -> None:
        self.spec = spec
        # The tensors before the job are a sample, from which the operation picks its path.
        self._operation: Operation[None] = Operation(
            spec.name,
            lambda *sample_and_job: launcher.launch(sample_and_job[-1]),
            lambda *sample_and_job: eager.apply(statement, shortcut, sample_and_job[-1]),
        )

    def __call__(self, batch: Batch, controls: Controls, *arguments: Any) -> None:
        self._run(batch, controls, arguments, None)

    def norms(self, batch: Batch, controls: Controls, *arguments: Any) -> Tensor:
        """Apply a rule that takes norms to a batch that is not empty.

        Returns a row for each norm and a column for each tensor, on the first GPU among them.
        """
        kinds = dict.fromkeys((b.device, b.compute_dtype) for b in batch.layout.buckets)
        allocate = torch.empty if len(batch.layout.buckets) == 1 else torch.zeros
        outputs = {
            (device, dtype): allocate((self.spec.norms, len(batch)), dtype=dtype, device=device)
            for device, dtype in kinds
        }
        self._run(batch, controls, arguments, outputs)
        norms, *others = sorted(outputs.values(), key=lambda part: part.device.type == "cpu")
        for other in others:
            norms = norms + other.to(norms.device)
        if batch.given is not batch.lists:
            norms = shards.combine_norms(norms, batch.given[0], self.spec.max_norm)
        return norms

    def _run(
        self,
        batch: Batch,
        controls: Controls,
        arguments: tuple[Any, ...],
        outputs: dict[tuple[torch.device, torch.dtype], Tensor] | None,
    ) -> None:
        spec, model = self.spec, batch.model
        if model and spec.roles[1] in "r-":
            model = spec.roles[1] if model == "u" else "-"
        roles = spec.roles + model
        if batch.layout.expanded:
            batch.require_writable(roles)
        rounds = controls.seed is not None and spec.roles[1] == "u"
        buckets = batch.layout.buckets
        for bucket in buckets:
            lists, addresses = batch.lists, batch.addresses
            if len(buckets) > 1:
                lists = [list(map(tensors.__getitem__, bucket.indices)) for tensors in lists]
                addresses = {}
            stochastic = rounds and bucket.dtypes[1] is torch.bfloat16
            norms = outputs[bucket.device, bucket.compute_dtype] if outputs else None
            job = Job(spec, bucket, lists, addresses, model, stochastic, controls, arguments, norms)
            if bucket.flat:
                self._operation(*[tensors[0] for tensors in lists], job)
            else:
                self._run_on_copies(job, roles)
        for at, (role, given, local) in enumerate(zip(roles, batch.given, batch.lists)):
            if role in "wu" and at not in batch.state:
                compat.mark_written(local if given is local else [*given, *local])

    def _run_on_copies(self, job: Job, roles: str) -> None:
        """Pair elements by index where memory orders differ, copying one position at a time."""
        for index, size, *row in zip(job.bucket.indices, job.bucket.sizes, *job.lists):
            views = [tensor.detach() for tensor in row]
            if all(view.shape == views[0].shape for view in views):
                order = memory_order(views[min(1, len(views) - 1)])  # The weights', if any.
                views = [view.permute(order) for view in views]
            dense = [view.contiguous() for view in views]
            single = Bucket(job.bucket.device, job.bucket.dtypes, flat=True)
            single.indices, single.sizes = [index], [size]
            lists = [[copy] for copy in dense]
            self._operation(*dense, job._replace(bucket=single, lists=lists, addresses={}))
            for role, view, copy in zip(roles, views, dense):
                if role in "wu" and copy is not view:
                    view.copy_(copy)
