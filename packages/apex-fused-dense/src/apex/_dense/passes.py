"""A block's forward and backward pass, for any leading dimensions and without autograd.

Products run in the dtype of x. Parameters of another dtype are cast here, so that their gradients
can come out of the product in that dtype, with no pass to cast them back.
"""

from __future__ import annotations

from typing import Sequence

from torch import Tensor

from apex._dense import chain, steps, swiglu
from apex._dense.settings import Settings
from apex._dense.steps import Tensors, Wanted


def forward(
    x: Tensor, parameters: Tensors, settings: Settings, needs: Sequence[bool], whole: bool
) -> tuple[Tensor, Tensors]:
    """Return y, and what backward needs: the weights that were cast, then the block's own entries.

    `needs` says which of x and the parameters will want a gradient. With `whole`, every z that is
    saved includes its bias.
    """
    cast = steps.cast(x, parameters)
    with steps.in_own_dtype(x):
        run = swiglu.forward if settings.gated else chain.forward
        y, saved = run(steps.as_matrix(x), cast, settings, needs, whole)
    copies = [None if new is old else new for new, old in zip(cast[::2], parameters[::2])]
    return steps.shaped_like(y, x), (*copies, *saved)


def backward(
    dy: Tensor,
    x: Tensor,
    y: Tensor | None,
    weights: Tensors,
    saved: Tensors,
    settings: Settings,
    wanted: Wanted,
) -> list[Tensor | None]:
    """Return the gradients of x and of each parameter. `y` is given if `chain.needs_output`."""
    weights = [old if new is None else new for new, old in zip(saved, weights)]
    with steps.in_own_dtype(x):
        grads = (swiglu.backward if settings.gated else chain.backward)(
            steps.as_matrix(dy).contiguous(),
            steps.as_matrix(x),
            None if y is None else steps.as_matrix(y),
            weights,
            saved[len(weights) :],
            settings,
            wanted,
        )
    if grads[0] is not None and x.dim() != 2:
        grads[0] = grads[0].view(x.shape)
    return grads


def gradient_types(x: Tensor, parameters: Tensors, needs: Sequence[bool]) -> Wanted:
    pairs = zip((x, *parameters), needs)
    return [tensor.dtype if needed and tensor is not None else None for tensor, needed in pairs]
