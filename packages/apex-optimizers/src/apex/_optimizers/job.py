"""What the engine hands to either of its two paths."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from apex._optimizers.controls import Controls
from apex._optimizers.layout import Bucket, Lists
from apex._optimizers.plans import Spec


class Job(NamedTuple):
    """One rule, applied to one bucket."""

    spec: Spec
    bucket: Bucket
    # The bucket's tensors: dense, and at each position in the same memory order.
    lists: Lists
    # The packed addresses of those lists that have been read in this step, by their position.
    addresses: dict[int, bytes]
    # The role of the last list if it is the model's copy of master weights, else "".
    model: str
    stochastic: bool
    controls: Controls
    # The rule's own scalars. A tensor among them has an element for each position in the batch.
    arguments: tuple[Any, ...]
    # Receives the rule's norms, in a column for each position in the batch.
    norms: Tensor | None
